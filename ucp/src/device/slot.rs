//! The slot for a context's device back end, which may be set after its workers have been made.

use std::sync::{Arc, OnceLock};

use rucx_ucs::{Error, Result, Status};

use super::Device;

#[derive(Clone, Debug, Default)]
pub(crate) struct DeviceSlot(Arc<OnceLock<Arc<dyn Device>>>);

impl DeviceSlot {
    pub(crate) fn set(&self, device: Arc<dyn Device>) -> Result<()> {
        let taken = |_| Error::new(Status::AlreadyExists, "the context has a device already");
        self.0.set(device).map_err(taken)
    }

    pub(crate) fn get(&self) -> Result<&Arc<dyn Device>> {
        self.0.get().map_or_else(default, Ok)
    }
}

#[cfg(feature = "cuda")]
fn default<'a>() -> Result<&'a Arc<dyn Device>> {
    static CUDA: OnceLock<Arc<dyn Device>> = OnceLock::new();
    Ok(CUDA.get_or_init(|| Arc::new(super::Cuda::ON_DEMAND)))
}

#[cfg(not(feature = "cuda"))]
fn default<'a>() -> Result<&'a Arc<dyn Device>> {
    let cause = "device memory needs a back end: turn the feature `cuda` on, or call \
                 `Context::set_device`";
    Err(Error::new(Status::Unsupported, cause))
}
