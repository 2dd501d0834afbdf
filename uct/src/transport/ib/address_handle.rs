//! The destination port of a datagram.

#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;

use rucx_sys as sys;
use rucx_ucs::Result;

use super::device::Device;
use super::error::created;
use super::path::Path;

/// The Q_Key of all our datagram queue pairs. Keys with the top bit set are privileged.
pub(super) const QUEUE_KEY: u32 = u32::from_be_bytes(*b"rucx");

#[derive(Debug)]
pub(crate) struct AddressHandle {
    raw: NonNull<sys::ibv_ah>,
    device: Arc<Device>,
}

// SAFETY: a handle never changes, and any thread may use or destroy it.
unsafe impl Send for AddressHandle {}
// SAFETY: as for `Send`.
unsafe impl Sync for AddressHandle {}

impl AddressHandle {
    /// On RoCE this looks up the peer's MAC address, which can take a second.
    pub(crate) fn new(device: &Arc<Device>, path: &Path) -> Result<Self> {
        // SAFETY: the domain is live.
        let raw = unsafe { sys::ibv_create_ah(device.protection_domain(), &mut path.attributes()) };
        let raw = created(raw, format_args!("reach {path} from {}", device.name()))
            .map_err(Path::as_unreachable)?;
        Ok(Self { raw, device: device.clone() })
    }

    #[inline]
    pub(super) fn raw(&self) -> *mut sys::ibv_ah {
        self.raw.as_ptr()
    }
}

impl Drop for AddressHandle {
    fn drop(&mut self) {
        // SAFETY: `self` owns the handle, and whoever posts with it keeps it until the completion.
        self.device.destroy("address handle", || unsafe { sys::ibv_destroy_ah(self.raw()) });
    }
}
