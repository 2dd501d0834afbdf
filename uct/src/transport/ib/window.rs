//! Memory windows of type 2, which let one queue pair's peer read part of a registration.
//!
//! Binding and invalidating one are work requests, which cost far less than a registration.

#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;

use rucx_sys as sys;
use rucx_ucs::Result;

use super::device::Device;
use super::error::created;
use super::memory::MemoryRegion;
use crate::Span;

/// `IBV_DEVICE_MEM_WINDOW_TYPE_2A` and `IBV_DEVICE_MEM_WINDOW_TYPE_2B`.
const TYPE_2_FLAGS: u32 = 1 << 23 | 1 << 24;
/// The longest window that ConnectX adapters can bind.
const MAX_WINDOW_BYTES: usize = 1 << 31;

/// Once it is dropped, its key is invalid. No request that names it may be outstanding then.
#[derive(Debug)]
pub(crate) struct MemoryWindow {
    raw: NonNull<sys::ibv_mw>,
    key: u32,
    device: Arc<Device>,
}

// SAFETY: libibverbs lets any thread use a window.
unsafe impl Send for MemoryWindow {}

/// What a request needs to bind a window.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Binding(pub(super) sys::ibv_send_wr__bindgen_ty_4__bindgen_ty_1);

impl MemoryWindow {
    /// A device may have the flag while its provider library lacks the verbs.
    pub(super) fn is_supported(device: &Arc<Device>) -> bool {
        let limits = device.limits();
        limits.device_cap_flags & TYPE_2_FLAGS != 0
            && limits.max_mw > 0
            && Self::new(device).is_ok()
    }

    pub(crate) fn new(device: &Arc<Device>) -> Result<Self> {
        // SAFETY: the domain is live.
        let raw = unsafe { sys::ibv_alloc_mw(device.protection_domain(), sys::IBV_MW_TYPE_2) };
        let raw = created(raw, "make a memory window")?;
        // SAFETY: the window was just made.
        Ok(Self { raw, key: unsafe { raw.as_ref() }.rkey, device: device.clone() })
    }

    /// The registration with `domain` through which a window can open `memory`, if it has one.
    pub(crate) fn region_for(memory: Span<'_>, domain: u64) -> Option<&MemoryRegion> {
        let region = memory.pin(domain)?.registration.downcast_ref::<MemoryRegion>()?;
        (region.allows_windows() && (1..=MAX_WINDOW_BYTES).contains(&memory.len()))
            .then_some(region)
    }

    /// The key of the newest binding.
    pub(crate) fn key(&self) -> u32 {
        self.key
    }

    /// Gives a window that is not bound a new key, for reading `memory` in `region`.
    pub(crate) fn bind(&mut self, region: &MemoryRegion, memory: Span<'_>) -> Binding {
        // SAFETY: `self` owns the window. Providers read its old key here, and never update it.
        unsafe { self.raw.as_mut().rkey = self.key };
        // Only the low byte is ours to choose.
        self.key = self.key & !0xff | self.key.wrapping_add(1) & 0xff;
        let bind_info = sys::ibv_mw_bind_info {
            mr: region.raw(),
            addr: memory.as_ptr().addr() as u64,
            length: memory.len() as u64,
            mw_access_flags: sys::IBV_ACCESS_REMOTE_READ,
        };
        let (mw, rkey) = (self.raw.as_ptr(), self.key);
        Binding(sys::ibv_send_wr__bindgen_ty_4__bindgen_ty_1 { mw, rkey, bind_info })
    }
}

impl Drop for MemoryWindow {
    fn drop(&mut self) {
        // SAFETY: `self` owns the window.
        self.device.destroy("memory window", || unsafe { sys::ibv_dealloc_mw(self.raw.as_ptr()) });
    }
}
