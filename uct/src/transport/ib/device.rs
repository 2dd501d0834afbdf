//! An open RDMA device with its protection domain. Every other verbs object keeps one alive.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int};
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::{fmt, io};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use rucx_sys as sys;
use rucx_ucs::fork::Origin;
use rucx_ucs::{Config, Error, Result, Status};

use super::error::{check, created};
use super::fork;

const AMAZON: u32 = 0x1d0f;

/// A device's name, and the device or why it cannot be used.
type Found = (String, Result<Arc<Device>>);

/// An open device and the one protection domain that rucx uses on it.
pub(crate) struct Device {
    name: String,
    is_efa: bool,
    limits: sys::ibv_device_attr,
    domain: NonNull<sys::ibv_pd>,
    context: OpenContext,
}

struct OpenContext {
    raw: NonNull<sys::ibv_context>,
    origin: Origin,
}

// SAFETY: libibverbs lets any thread use a context and a protection domain at any time.
unsafe impl Send for Device {}
// SAFETY: as for `Send`.
unsafe impl Sync for Device {}

/// Whether a device has atomic operations, and with respect to what they are atomic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Atomics {
    None,
    /// Only against this device's other atomics.
    Device,
    /// Also against the CPU's.
    Global,
}

/// Something that a device reports outside its completion queues.
#[derive(Clone, Debug)]
pub(crate) enum DeviceEvent {
    /// The port went down or came up, or its addresses changed. Peers may be out of reach now.
    PortChanged,
    /// The queue pair with this number went into the error state.
    QueuePairFailed(u32, Error),
    /// The failed queue pair will take nothing more from its shared receive queue.
    QueuePairDrained(u32),
    /// The device or the interface's queues are unusable.
    Broken(Error),
}

/// The object that an event concerns.
#[derive(Clone, Copy, Debug)]
pub(super) enum EventTarget {
    Nobody,
    Device,
    Port(u8),
    /// The owner of the completion queue or shared receive queue at this address.
    Queue(usize),
}

impl Device {
    /// Opens every device. The error says why there is no device at all.
    pub(crate) fn open_all(config: &Config) -> Result<Vec<Found>> {
        sys::load().map_err(|error| Error::new(Status::NoDevice, error.to_string()))?;
        let mut count = 0;
        // SAFETY: the library is loaded.
        let list = unsafe { sys::ibv_get_device_list(&mut count) };
        if list.is_null() {
            let source = io::Error::last_os_error();
            let cause = match source.kind() {
                io::ErrorKind::Unsupported => {
                    "the kernel has no RDMA support; load ib_uverbs".into()
                }
                _ => format!("cannot list RDMA devices: {source}"),
            };
            return Err(Error::new(Status::NoDevice, cause));
        }
        if count > 0 && config.ib_fork_init() {
            fork::prepare();
        }
        // SAFETY: the list has `count` devices. Those that we open outlive it.
        let devices = unsafe {
            let devices = std::slice::from_raw_parts(list, count as usize).iter();
            let opened = devices
                .map(|&device| {
                    let name = text(sys::ibv_get_device_name(device));
                    (name.clone(), Self::open(device, name).map(Arc::new))
                })
                .collect();
            sys::ibv_free_device_list(list);
            opened
        };
        if count == 0 {
            let cause = "libibverbs finds no RDMA device; a container needs /dev/infiniband";
            return Err(Error::new(Status::NoDevice, cause));
        }
        Ok(devices)
    }

    /// # Safety
    ///
    /// `device` is in a list that has not been freed.
    unsafe fn open(device: *mut sys::ibv_device, name: String) -> Result<Self> {
        // SAFETY: the caller vouches for `device`, and `context` is checked before it is used.
        unsafe {
            let unsupported = |what| {
                let cause = format!("{name} is {what}; tcp can use its network interface");
                Error::new(Status::Unsupported, cause)
            };
            let unknown = "neither InfiniBand, RoCE nor EFA";
            let is_efa = match (*device).transport_type {
                sys::IBV_TRANSPORT_IB => false,
                // Older releases of rdma-core call EFA's transport unknown.
                sys::IBV_TRANSPORT_UNSPECIFIED | sys::IBV_TRANSPORT_UNKNOWN => true,
                sys::IBV_TRANSPORT_IWARP => {
                    return Err(unsupported("an iWARP adapter, which connects only by librdmacm"));
                }
                _ => return Err(unsupported(unknown)),
            };
            let opened = sys::ibv_open_device(device);
            let raw = created(opened, format_args!("open {name}"))?;
            let context = OpenContext { raw, origin: Origin::here() };
            set_non_blocking(BorrowedFd::borrow_raw((*opened).async_fd))?;
            let mut limits = sys::ibv_device_attr::default();
            check(sys::ibv_query_device(opened, &mut limits), format_args!("query {name}"))?;
            if is_efa && limits.vendor_id != AMAZON {
                return Err(unsupported(unknown));
            }
            let domain = sys::ibv_alloc_pd(opened);
            let domain = created(domain, format_args!("make a protection domain on {name}"))?;
            Ok(Self { name, is_efa, limits, domain, context })
        }
    }

    /// Such as `mlx5_0`.
    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn limits(&self) -> &sys::ibv_device_attr {
        &self.limits
    }

    /// Amazon's adapter has datagram queue pairs but no reliable ones. It signals every send,
    /// completes sends in any order, and keeps a queue pair running when one fails.
    #[inline]
    pub(crate) fn is_efa(&self) -> bool {
        self.is_efa
    }

    pub(crate) fn atomics(&self) -> Atomics {
        match self.limits.atomic_cap {
            sys::IBV_ATOMIC_HCA => Atomics::Device,
            sys::IBV_ATOMIC_GLOB => Atomics::Global,
            _ => Atomics::None,
        }
    }

    /// Whether this is a forked child. It shares the device with its parent, which still uses it.
    pub(crate) fn is_inherited(&self) -> bool {
        self.context.is_inherited()
    }

    /// Calls a verb that destroys an `object` of this device, and logs a failure.
    pub(super) fn destroy(&self, object: &str, verb: impl FnOnce() -> c_int) {
        self.context.destroy(object, verb);
    }

    /// How many interrupt vectors completion queues can be spread over.
    pub(super) fn interrupt_vectors(&self) -> usize {
        // SAFETY: the context is open, and this field never changes.
        unsafe { (*self.context()).num_comp_vectors }.max(1) as usize
    }

    pub(super) fn context(&self) -> *mut sys::ibv_context {
        self.context.raw.as_ptr()
    }

    pub(super) fn protection_domain(&self) -> *mut sys::ibv_pd {
        self.domain.as_ptr()
    }

    /// Takes the next asynchronous event. It is acknowledged at once, so no destroy waits for it.
    pub(super) fn next_event(&self) -> Option<(EventTarget, DeviceEvent)> {
        let mut raw = sys::ibv_async_event::default();
        // SAFETY: the context is open. An event's type says which member of its union is set, and
        // the object there cannot be destroyed before the acknowledgement.
        unsafe {
            if sys::ibv_get_async_event(self.context(), &mut raw) != 0 {
                return None;
            }
            let what = text(sys::ibv_event_type_str(raw.event_type));
            let error = |status| Error::new(status, format!("{} reports: {what}", self.name));
            let queue_pair =
                || (EventTarget::Queue((*raw.element.qp).send_cq.addr()), (*raw.element.qp).qp_num);
            let event = match raw.event_type {
                sys::IBV_EVENT_PORT_ERR
                | sys::IBV_EVENT_PORT_ACTIVE
                | sys::IBV_EVENT_LID_CHANGE
                | sys::IBV_EVENT_GID_CHANGE
                | sys::IBV_EVENT_PKEY_CHANGE => {
                    let port = raw.element.port_num as u8;
                    rucx_ucs::log!(info, "{}:{port}: {what}", self.name);
                    (EventTarget::Port(port), DeviceEvent::PortChanged)
                }
                sys::IBV_EVENT_QP_FATAL
                | sys::IBV_EVENT_QP_REQ_ERR
                | sys::IBV_EVENT_QP_ACCESS_ERR => {
                    let (target, number) = queue_pair();
                    (target, DeviceEvent::QueuePairFailed(number, error(Status::EndpointFailure)))
                }
                sys::IBV_EVENT_QP_LAST_WQE_REACHED => {
                    let (target, number) = queue_pair();
                    (target, DeviceEvent::QueuePairDrained(number))
                }
                kind @ (sys::IBV_EVENT_CQ_ERR
                | sys::IBV_EVENT_SRQ_ERR
                | sys::IBV_EVENT_DEVICE_FATAL) => {
                    rucx_ucs::log!(error, "{}: {what}", self.name);
                    let target = match kind {
                        sys::IBV_EVENT_CQ_ERR => EventTarget::Queue(raw.element.cq.addr()),
                        sys::IBV_EVENT_SRQ_ERR => EventTarget::Queue(raw.element.srq.addr()),
                        _ => EventTarget::Device,
                    };
                    (target, DeviceEvent::Broken(error(Status::LinkFailure)))
                }
                _ => {
                    rucx_ucs::log!(debug, "{}: {what}", self.name);
                    (EventTarget::Nobody, DeviceEvent::PortChanged)
                }
            };
            sys::ibv_ack_async_event(&mut raw);
            Some(event)
        }
    }
}

/// Readable while there is an asynchronous event.
impl AsFd for Device {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the context owns the descriptor, and is open for as long as `self` lives.
        unsafe { BorrowedFd::borrow_raw((*self.context()).async_fd) }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: everything made in the domain holds the device, and so is gone.
        self.destroy("protection domain", || unsafe { sys::ibv_dealloc_pd(self.domain.as_ptr()) });
    }
}

impl OpenContext {
    fn is_inherited(&self) -> bool {
        self.origin.is_inherited()
    }

    fn destroy(&self, object: &str, verb: impl FnOnce() -> c_int) {
        if !self.is_inherited()
            && let Err(error) = check(verb(), format_args!("destroy a verbs object ({object})"))
        {
            rucx_ucs::log!(warn, "{error}");
        }
    }
}

impl Drop for OpenContext {
    fn drop(&mut self) {
        // SAFETY: this is the last field of the device to be dropped.
        self.destroy("device context", || unsafe { sys::ibv_close_device(self.raw.as_ptr()) });
    }
}

pub(super) fn set_non_blocking(descriptor: BorrowedFd<'_>) -> Result<()> {
    fcntl(descriptor, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))
        .map(drop)
        .map_err(|errno| Error::os("make a verbs descriptor non-blocking", errno))
}

/// # Safety
///
/// `pointer` is a C string.
pub(super) unsafe fn text(pointer: *const c_char) -> String {
    // SAFETY: the caller vouches for it.
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned()
}
