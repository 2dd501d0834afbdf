//! Remote keys.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

use rucx_ucp::{EndpointId, RegionSlice, RemoteKey, Result};

use crate::bindings::*;
use crate::boundary::{give_bytes, into_handle, invalid, packed, status, unsupported};
use crate::idle::yield_if_idle;

pub(crate) struct Key {
    pub(crate) inner: RemoteKey,
    start: u64,
    worker: ucp_worker_h,
    endpoint: EndpointId,
    mapping: OnceLock<RegionSlice>,
}

impl Key {
    /// The offset of an address in the region. One below its start wraps, and fails the bounds check.
    #[inline(always)]
    pub(crate) fn offset(&self, address: u64) -> u64 {
        address.wrapping_sub(self.start)
    }

    /// Maps the region, which takes the connection and one round trip to the peer's async thread.
    unsafe fn map(&self) -> Option<&RegionSlice> {
        let mut is_new_wait = true;
        while self.mapping.get().is_none() && self.inner.is_mappable() {
            let entered = (*self.worker).enter();
            let mut state = entered.state();
            match state.core.map(self.endpoint, &self.inner).ok()? {
                Some(mapping) => _ = self.mapping.set(mapping),
                None => {
                    state.wake_sleepers();
                    // No callback runs here: events stay queued for `ucp_worker_progress`.
                    state.core.progress();
                    yield_if_idle(std::mem::take(&mut is_new_wait), || false);
                }
            }
        }
        self.mapping.get()
    }
}

#[inline(always)]
pub(crate) unsafe fn remote_key<'a>(key: ucp_rkey_h) -> Result<&'a Key> {
    key.as_ref().ok_or_else(|| invalid("a remote access needs a key"))
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_rkey_pack(
    _: ucp_context_h,
    handle: ucp_mem_h,
    buffer: *mut *mut c_void,
    len: *mut usize,
) -> ucs_status_t {
    status(|| give_bytes(&(*handle).packed_key(), buffer, len))
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_memh_pack(
    handle: ucp_mem_h,
    params: *const ucp_memh_pack_params_t,
    buffer: *mut *mut c_void,
    len: *mut usize,
) -> ucs_status_t {
    status(|| {
        let flags = given!(params.flags if UCP_MEMH_PACK_PARAM_FIELD_FLAGS).unwrap_or(0);
        if flags & u64::from(UCP_MEMH_PACK_FLAG_EXPORT) != 0 {
            return Err(unsupported("exported memory handles"));
        }
        give_bytes(&(*handle).packed_key(), buffer, len)
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_rkey_buffer_release(buffer: *mut c_void) {
    libc::free(buffer);
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_memh_buffer_release(
    buffer: *mut c_void,
    _: *const ucp_memh_buffer_release_params_t,
) {
    libc::free(buffer);
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_ep_rkey_unpack(
    ep: ucp_ep_h,
    buffer: *const c_void,
    key: *mut ucp_rkey_h,
) -> ucs_status_t {
    status(|| {
        let bytes = packed(buffer.cast(), RemoteKey::packed_len)?;
        key.write(into_handle(Key {
            inner: RemoteKey::from_bytes(bytes)?,
            start: u64::from_le_bytes(buffer.byte_add(bytes.len()).cast::<[u8; 8]>().read()),
            worker: (*ep).worker,
            endpoint: (*ep).id,
            mapping: OnceLock::new(),
        }));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_rkey_ptr(
    key: ucp_rkey_h,
    address: u64,
    pointer: *mut *mut c_void,
) -> ucs_status_t {
    let key = &*key;
    let Some(mapping) = key.map() else { return UCS_ERR_UNREACHABLE };
    let offset = key.offset(address) as usize;
    if offset >= mapping.len() {
        return UCS_ERR_INVALID_ADDR;
    }
    pointer.write(mapping.as_ptr().add(offset).cast());
    UCS_OK
}

/// Keys are equal only if they are for the same region, whatever `UCP_MEM_MAP_SYMMETRIC_RKEY` hints.
#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_rkey_compare(
    _: ucp_worker_h,
    first: ucp_rkey_h,
    second: ucp_rkey_h,
    params: *const ucp_rkey_compare_params_t,
    result: *mut c_int,
) -> ucs_status_t {
    status(|| {
        if (*params).field_mask != 0 || result.is_null() {
            return Err(invalid(
                "comparing keys takes no parameters, and needs a place for the result",
            ));
        }
        let [first, second] = [first, second].map(|key| (*key).inner.id().to_bytes());
        result.write(first.cmp(&second) as c_int);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_rkey_destroy(key: ucp_rkey_h) {
    drop(Box::from_raw(key));
}
