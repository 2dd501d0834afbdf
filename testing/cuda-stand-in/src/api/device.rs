//! Initialisation, and what the GPUs are.

use std::ffi::{c_char, c_int, c_uint};

use super::Out;
use crate::driver::{self, lock};
use crate::error::{self, Error};
use crate::settings::Settings;

export! {
    fn cuInit(flags: c_uint) {
        Error::InvalidValue.unless(flags == 0)?;
        driver::init(|| {
            // SAFETY: the handler only stores a flag, and the library is never unloaded.
            unsafe { libc::pthread_atfork(None, None, Some(driver::forked)) };
        })
    }

    fn cuGetErrorString(code: c_int, text: Out<*const c_char>) {
        let known = error::describe(code);
        text.set(known.map_or(std::ptr::null(), |known| known.as_ptr()))?;
        Error::InvalidValue.unless(known.is_some())
    }

    fn cuDriverGetVersion(version: Out<c_int>) {
        let is_old = Settings::from_env().is_ok_and(|settings| settings.old_driver);
        version.set(if is_old { 12_000 } else { 12_040 })
    }

    fn cuDeviceGetCount(count: Out<c_int>) {
        count.set(lock()?.primaries.len() as c_int)
    }

    fn cuDeviceGet(device: Out<c_int>, ordinal: c_int) {
        lock()?.device(ordinal)?;
        device.set(ordinal)
    }

    fn cuDeviceGetName(name: *mut c_char, len: c_int, device: c_int) {
        lock()?.device(device)?;
        Error::InvalidValue.unless(!name.is_null() && len > 0)?;
        let text = b"rucx CUDA stand-in".iter().take(len as usize - 1).chain(&[0]);
        text.enumerate().try_for_each(|(i, &byte)| Out(name.wrapping_add(i)).set(byte as c_char))
    }

    fn cuDeviceGetUuid_v2(uuid: Out<[u8; 16]>, device: c_int) {
        let (driver, mut bytes) = (lock()?, *b"rucx stand-in #0");
        bytes[15] = driver.settings.visible[driver.device(device)?];
        uuid.set(bytes)
    }

    fn cuDeviceGetAttribute(value: Out<c_int>, attribute: c_int, device: c_int) {
        lock()?.device(device)?;
        value.set(match attribute {
            1 => 1024, // MAX_THREADS_PER_BLOCK
            10 => 32, // WARP_SIZE
            16 => 4, // MULTIPROCESSOR_COUNT
            // COMPUTE_CAPABILITY_MAJOR and _MINOR
            75 => 9,
            76 => 0,
            97 => super::kernel::MAX_SHARED_BYTES, // MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
            // UNIFIED_ADDRESSING, MANAGED_MEMORY, CONCURRENT_MANAGED_ACCESS,
            // CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM, MEMORY_POOLS_SUPPORTED,
            // GPU_DIRECT_RDMA_SUPPORTED and DMA_BUF_SUPPORTED
            41 | 83 | 89 | 91 | 115 | 116 | 124 => 1,
            2..=135 => 0,
            _ => return Err(Error::InvalidValue),
        })
    }

    fn cuDeviceCanAccessPeer(can: Out<c_int>, device: c_int, peer: c_int) {
        let driver = lock()?;
        let differ = driver.device(device)? != driver.device(peer)?;
        can.set((differ && !driver.settings.no_peer_access).into())
    }
}
