//! Memory that is registered with a device.

#![allow(unsafe_code)]

use std::os::fd::AsRawFd;
use std::ptr::NonNull;
use std::sync::Arc;

use rucx_sys as sys;
use rucx_ucs::Result;

use super::device::Device;
use super::error::{pinned, with_eviction};
use crate::DmaBuf;

bitflags::bitflags! {
    /// What the device may do with a region, besides read it for local sends.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct Permissions: u32 {
        const LOCAL_WRITE = sys::IBV_ACCESS_LOCAL_WRITE;
        const REMOTE_READ = sys::IBV_ACCESS_REMOTE_READ;
        // Verbs require local write access together with remote write or atomics.
        const REMOTE_WRITE = sys::IBV_ACCESS_REMOTE_WRITE | sys::IBV_ACCESS_LOCAL_WRITE;
        const REMOTE_ATOMIC = sys::IBV_ACCESS_REMOTE_ATOMIC | sys::IBV_ACCESS_LOCAL_WRITE;
        // With this permission, the kernel pins the pages for writing.
        const BIND_WINDOWS = sys::IBV_ACCESS_MW_BIND | sys::IBV_ACCESS_LOCAL_WRITE;
    }
}

/// A registration. Once it is dropped, the device touches the memory no more.
#[derive(Debug)]
pub(crate) struct MemoryRegion {
    raw: NonNull<sys::ibv_mr>,
    local_key: u32,
    remote_key: u32,
    permissions: Permissions,
    device: Arc<Device>,
}

// SAFETY: the region is only read after it is made, and any thread may deregister it.
unsafe impl Send for MemoryRegion {}
// SAFETY: as for `Send`.
unsafe impl Sync for MemoryRegion {}

impl MemoryRegion {
    /// # Safety
    ///
    /// The `len` bytes at `start` stay mapped until the region is dropped, and may meanwhile be
    /// accessed as `permissions` allow.
    pub(crate) unsafe fn register(
        device: &Arc<Device>,
        start: *mut u8,
        len: usize,
        permissions: Permissions,
    ) -> Result<Self> {
        let (domain, access) = (device.protection_domain(), permissions.bits() as i32);
        // SAFETY: the domain is live, and the caller vouches for the memory.
        with_eviction(|| unsafe {
            Self::new(device, sys::ibv_reg_mr(domain, start.cast(), len, access), len, permissions)
        })
    }

    /// As [`register`](Self::register), for memory that `dma_buf` holds.
    ///
    /// # Safety
    ///
    /// The same.
    pub(crate) unsafe fn register_dma_buf(
        device: &Arc<Device>,
        DmaBuf { fd, offset }: &DmaBuf,
        start: *mut u8,
        len: usize,
        permissions: Permissions,
    ) -> Result<Self> {
        let (domain, access) = (device.protection_domain(), permissions.bits() as i32);
        let (address, fd) = (start.addr() as u64, fd.as_raw_fd());
        // SAFETY: the domain is live, and the caller vouches for the memory.
        unsafe {
            Self::new(
                device,
                sys::ibv_reg_dmabuf_mr(domain, *offset, len, address, fd, access),
                len,
                permissions,
            )
        }
    }

    /// # Safety
    ///
    /// `raw` must be null or a new region of `device`.
    unsafe fn new(
        device: &Arc<Device>,
        raw: *mut sys::ibv_mr,
        len: usize,
        permissions: Permissions,
    ) -> Result<Self> {
        let raw = pinned(raw, len, format_args!("register memory with {}", device.name()))?;
        // SAFETY: the region was just made.
        let region = unsafe { raw.as_ref() };
        Ok(Self {
            raw,
            local_key: region.lkey,
            remote_key: region.rkey,
            permissions,
            device: device.clone(),
        })
    }

    pub(super) fn raw(&self) -> *mut sys::ibv_mr {
        self.raw.as_ptr()
    }

    pub(super) fn allows_windows(&self) -> bool {
        self.permissions.contains(Permissions::BIND_WINDOWS)
    }

    #[inline]
    pub(crate) fn local_key(&self) -> u32 {
        self.local_key
    }

    pub(crate) fn remote_key(&self) -> u32 {
        self.remote_key
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        // SAFETY: `self` owns the region. Its windows have been closed, so this fails only when
        // the device is gone, and that ends its access too.
        self.device.destroy("memory region", || unsafe { sys::ibv_dereg_mr(self.raw.as_ptr()) });
    }
}
