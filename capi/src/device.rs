//! The host's half of the API for GPU kernels. There are no such kernels here, but counters work.

use std::ffi::c_void;
use std::sync::atomic::{AtomicU64, Ordering};

use rucx_ucp::{MemoryKind, Result};

use crate::bindings::*;
use crate::boundary::{status, unsupported};
use crate::gpu;

const LISTS: &str = "memory lists for GPU kernels";

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_device_local_mem_list_create(
    _: *const ucp_device_mem_list_params_t,
    _: *mut ucp_device_local_mem_list_h,
) -> ucs_status_t {
    status(|| Err(unsupported(LISTS)))
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_device_remote_mem_list_create(
    _: *const ucp_device_mem_list_params_t,
    _: *mut ucp_device_remote_mem_list_h,
) -> ucs_status_t {
    status(|| Err(unsupported(LISTS)))
}

/// No list can exist.
#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_device_get_mem_list_length(_: *const c_void) -> u32 {
    0
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_device_mem_list_release(_: *mut c_void) {}

/// The counter, unless it is on a GPU.
unsafe fn on_host<'a>(
    params: *const ucp_device_counter_params_t,
    place: *mut c_void,
) -> Result<Option<&'a AtomicU64>> {
    let given = given!(params.mem_type if UCP_DEVICE_COUNTER_PARAMS_FIELD_MEM_TYPE);
    Ok((gpu::kind_of(place, given)? == MemoryKind::Host).then(|| AtomicU64::from_ptr(place.cast())))
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_device_counter_init(
    _: ucp_worker_h,
    params: *const ucp_device_counter_params_t,
    place: *mut c_void,
) -> ucs_status_t {
    status(|| match on_host(params, place)? {
        Some(counter) => {
            counter.store(0, Ordering::Release);
            Ok(())
        }
        None => gpu::store(place, &mut [0; 8]),
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_device_counter_read(
    _: ucp_worker_h,
    params: *const ucp_device_counter_params_t,
    place: *mut c_void,
) -> u64 {
    let mut word = [0; 8];
    let read = on_host(params, place).and_then(|counter| match counter {
        Some(counter) => Ok(counter.load(Ordering::Acquire)),
        None => gpu::load(place, &mut word).map(|()| u64::from_ne_bytes(word)),
    });
    read.unwrap_or(0)
}
