//! The host's half of the API for GPU kernels. There are no such kernels here, but counters in host
//! memory work.

use std::ffi::c_void;
use std::sync::atomic::{AtomicU64, Ordering};

use rucx_ucp::Result;

use crate::bindings::*;
use crate::boundary::{status, unsupported};
use crate::memory::check_memory_type;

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

unsafe fn counter<'a>(
    params: *const ucp_device_counter_params_t,
    place: *mut c_void,
) -> Result<&'a AtomicU64> {
    given!(params.mem_type if UCP_DEVICE_COUNTER_PARAMS_FIELD_MEM_TYPE)
        .map_or(Ok(()), check_memory_type)?;
    Ok(AtomicU64::from_ptr(place.cast()))
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_device_counter_init(
    _: ucp_worker_h,
    params: *const ucp_device_counter_params_t,
    place: *mut c_void,
) -> ucs_status_t {
    status(|| counter(params, place).map(|counter| counter.store(0, Ordering::Release)))
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_device_counter_read(
    _: ucp_worker_h,
    params: *const ucp_device_counter_params_t,
    place: *mut c_void,
) -> u64 {
    counter(params, place).map_or(0, |counter| counter.load(Ordering::Acquire))
}
