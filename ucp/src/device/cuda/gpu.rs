//! What the process keeps for each GPU that it uses.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use rucx_sys::cuda as sys;
use rucx_ucs::{Error, Result, Status};

use super::pointer::Pointer;
use super::{error, ordering};
use crate::device::Placement;

/// A GPU's primary context.
#[derive(Debug)]
pub(super) struct Gpu {
    pub(super) ordinal: u16,
    context: Arc<sys::Context>,
    copy_kernel: OnceLock<Option<sys::Kernel>>,
}

fn in_use() -> MutexGuard<'static, Vec<Arc<Gpu>>> {
    static IN_USE: Mutex<Vec<Arc<Gpu>>> = Mutex::new(Vec::new());
    IN_USE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Initialises the driver, and counts the GPUs.
pub(super) fn count() -> Result<usize> {
    let mut count = 0;
    // SAFETY: `count` is writable.
    unsafe { sys::cuInit(0).and_then(|()| sys::cuDeviceGetCount(&mut count)) }
        .map_err(|failure| error(failure).with_status(Status::NoDevice))?;
    Ok(count as usize)
}

/// Makes sure that the allocation of `pointer` is never [read stale](ordering).
pub(super) fn prepare(pointer: &Pointer) -> Result<()> {
    // SAFETY: a `Gpu` retains its primary context.
    unsafe { ordering::prepare(pointer, Gpu::get(pointer.ordinal())?.context()) }
}

impl Gpu {
    /// The GPU with this ordinal. Its context is created if the program has not done so.
    pub(super) fn get(ordinal: u16) -> Result<Arc<Self>> {
        let find = |gpus: &mut Vec<Arc<Self>>| {
            gpus.retain(|gpu| gpu.ordinal != ordinal || gpu.is_intact());
            gpus.iter().find(|gpu| gpu.ordinal == ordinal).cloned()
        };
        if let Some(gpu) = find(&mut in_use()) {
            return Ok(gpu);
        }
        // The lock is not held here, since this waits for the GPU.
        let gpu = Arc::new(Self::open(ordinal)?);
        let mut gpus = in_use();
        Ok(find(&mut gpus).unwrap_or_else(|| gpus.push_mut(gpu).clone()))
    }

    /// Staging memory is portable, so any GPU in use will do for it.
    pub(super) fn serving(placement: Placement) -> Result<Arc<Self>> {
        let ordinal = match placement {
            Placement::Device(ordinal) | Placement::Managed(ordinal) => ordinal,
            Placement::Staging => in_use().last().map_or(0, |gpu| gpu.ordinal),
        };
        Self::get(ordinal)
    }

    fn open(ordinal: u16) -> Result<Self> {
        let count = count()?;
        if usize::from(ordinal) >= count {
            let cause = format!("there is no GPU {ordinal}: this machine has {count}");
            return Err(Error::new(Status::NoDevice, cause));
        }
        let context = sys::Context::retain(ordinal).map_err(error)?;
        // SAFETY: the context has just been retained.
        unsafe { ordering::prepare_context(context.raw()) }?;
        Ok(Self { ordinal, context: Arc::new(context), copy_kernel: OnceLock::new() })
    }

    /// See [`sys::Context::is_intact`].
    pub(super) fn is_intact(&self) -> bool {
        self.context.is_intact()
    }

    pub(super) fn context(&self) -> sys::CUcontext {
        self.context.raw()
    }

    /// Its PCI address, as sysfs writes it.
    pub(super) fn pci_address(&self) -> Option<String> {
        let get = |attribute| self.context.attribute(attribute).ok();
        Some(format!(
            "{:04x}:{:02x}:{:02x}.0",
            get(sys::CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID)?,
            get(sys::CU_DEVICE_ATTRIBUTE_PCI_BUS_ID)?,
            get(sys::CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID)?
        ))
    }

    /// Runs `action` with this context current. Every poll comes here, so it does not ask whether
    /// that is intact.
    pub(super) fn enter<T>(&self, action: impl FnOnce() -> sys::Result<T>) -> Result<T> {
        // SAFETY: the context is retained.
        unsafe { sys::enter(self.context(), action) }.map_err(error)
    }

    /// Has `destroy` give `what` back to the driver, unless that is gone already.
    pub(super) fn release(&self, what: &str, destroy: impl FnOnce() -> sys::Result) {
        if self.is_intact()
            && let Err(error) = self.enter(destroy)
        {
            rucx_ucs::log!(debug, %error, "cannot release {what}");
        }
    }

    /// The kernel of `copy.cu`, unless the driver cannot compile it.
    pub(super) fn copy_kernel(&self) -> Option<&sys::Kernel> {
        let load =
            || sys::Module::load(&self.context, include_str!("copy.ptx"))?.kernel(c"rucx_copy");
        let warn = |error: &sys::Error| {
            rucx_ucs::log!(
                warn,
                "each piece of GPU memory is copied by a call of its own: {error}"
            );
        };
        self.copy_kernel.get_or_init(|| load().inspect_err(warn).ok()).as_ref()
    }
}
