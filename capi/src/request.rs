//! Completing requests, and the `ucp_request_*` functions.

use std::cell::RefMut;
use std::ffi::{c_int, c_void};
use std::ptr::NonNull;
use std::sync::atomic::Ordering;

use rucx_ucp::raw::Completion;
use rucx_ucp::{Result, Width};

use crate::bindings::*;
use crate::boundary::{copy_text, invalid, report, status};
use crate::gpu;
use crate::state::request::{Kind, Request};
use crate::state::worker::{Entered, State, Worker};

pub(crate) const MAX_DESCRIPTION: usize = 256;

impl Entered<'_> {
    /// Completes the requests that have ended. The state is free while their callbacks run.
    #[inline(always)]
    pub(crate) unsafe fn complete_requests<'a>(
        &'a self,
        mut state: RefMut<'a, State>,
    ) -> RefMut<'a, State> {
        while let Some(record) = state.core.next_completion() {
            if !try_complete(record) {
                drop(state);
                complete_with_callback(self.worker, record.as_ptr().cast());
                state = self.state();
            }
        }
        state
    }
}

/// Stores what an atomic has fetched.
#[inline(always)]
pub(crate) unsafe fn store_word(place: *mut c_void, width: Width, word: u64) -> Result<()> {
    match width {
        Width::U32 => gpu::store(place, &mut (word as u32).to_ne_bytes()),
        Width::U64 => gpu::store(place, &mut word.to_ne_bytes()),
    }
}

/// Ends a request whose outcome has been written, and runs its callback.
#[inline(always)]
pub(crate) unsafe fn complete(entered: &Entered<'_>, record: NonNull<Completion>) {
    if !try_complete(record) {
        complete_with_callback(entered.worker, record.as_ptr().cast());
    }
}

/// Ends a request that has succeeded, unless it needs more than its status.
#[inline(always)]
unsafe fn try_complete(record: NonNull<Completion>) -> bool {
    let request = record.as_ptr().cast::<Request>();
    let needs_more = (*request).callback.send.is_some()
        || (*request).is_released
        || matches!((*request).kind, Kind::Fetch(..))
        || (*record.as_ptr()).error.is_some();
    if !needs_more {
        (*request).status.store(UCS_OK, Ordering::Release);
    }
    !needs_more
}

#[inline(never)]
unsafe fn complete_with_callback(worker: &Worker, request: *mut Request) {
    let handle = request.byte_add(Request::SIZE).cast();
    let (Request { kind, callback, user_data, is_released, .. }, info) =
        (&*request, Request::info(handle));
    let (kind, callback, user_data, is_released) = (*kind, *callback, *user_data, *is_released);
    let mut status =
        (*Request::record(handle).as_ptr()).error.take().map_or(UCS_OK, |error| report(&error));
    if let (Kind::Fetch(place, width), UCS_OK) = (kind, status) {
        status =
            store_word(place, width, info.sender_tag).map_or_else(|it| report(&it), |()| UCS_OK);
    }
    // From here on the program may free or reuse the request, unless it has released it.
    (*request).status.store(status, Ordering::Release);
    match kind {
        Kind::TagReceive => callback.recv.map(|it| it(handle, status, &raw const info, user_data)),
        Kind::StreamReceive | Kind::DataReceive => {
            callback.recv_stream.map(|it| it(handle, status, info.length, user_data))
        }
        Kind::Send | Kind::Fetch(..) => callback.send.map(|it| it(handle, status, user_data)),
    };
    if is_released {
        worker.enter().state().requests.give(handle);
    }
}

#[inline(always)]
unsafe fn release(handle: *mut c_void, keeps_callback: bool) {
    #[inline(always)]
    unsafe fn release_in(entered: Entered<'_>, handle: *mut c_void, keeps_callback: bool) {
        let request = Request::of(handle);
        // MPICH releases the first send to a new process twice, unless that completes at once.
        if std::mem::replace(&mut (*request).is_released, true) {
            return;
        }
        if ucp_request_check_status(handle) != UCS_INPROGRESS {
            entered.state().requests.give(handle);
        } else if !keeps_callback {
            (*request).callback.send = None;
        }
    }

    let worker = &*(*Request::of(handle)).worker;
    worker.with_entered(
        #[inline(always)]
        move |entered| release_in(entered, handle, keeps_callback),
    );
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_request_free(request: *mut c_void) {
    release(request, false);
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_request_release(request: *mut c_void) {
    release(request, true);
}

/// UCX never implemented this either.
#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_request_alloc(_: ucp_worker_h) -> *mut c_void {
    std::ptr::null_mut()
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_request_check_status(request: *mut c_void) -> ucs_status_t {
    (*Request::of(request)).status.load(Ordering::Acquire)
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_request_is_completed(request: *mut c_void) -> c_int {
    (ucp_request_check_status(request) != UCS_INPROGRESS).into()
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_tag_recv_request_test(
    request: *mut c_void,
    info: *mut ucp_tag_recv_info_t,
) -> ucs_status_t {
    let status = ucp_request_check_status(request);
    if status != UCS_INPROGRESS {
        info.write(Request::info(request));
    }
    status
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_request_test(
    request: *mut c_void,
    info: *mut ucp_tag_recv_info_t,
) -> ucs_status_t {
    match (*Request::of(request)).kind {
        Kind::TagReceive if !info.is_null() => ucp_tag_recv_request_test(request, info),
        _ => ucp_request_check_status(request),
    }
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_stream_recv_request_test(
    request: *mut c_void,
    len: *mut usize,
) -> ucs_status_t {
    let status = ucp_request_check_status(request);
    if status != UCS_INPROGRESS {
        len.write(Request::info(request).length);
    }
    status
}

/// Only a tagged receive that has not matched is cancelled; any other request runs to completion.
#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_request_cancel(worker: ucp_worker_h, handle: *mut c_void) {
    let entered = (*worker).enter();
    let is_receive = matches!((*Request::of(handle)).kind, Kind::TagReceive);
    if !is_receive || ucp_request_check_status(handle) != UCS_INPROGRESS {
        return;
    }
    entered.state().core.cancel_recorded_receive(Request::record(handle));
    entered.complete_requests(entered.state());
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_request_query(
    request: *mut c_void,
    attr: *mut ucp_request_attr_t,
) -> ucs_status_t {
    status(|| {
        if let Some(string) = given!(attr.debug_string if UCP_REQUEST_ATTR_FIELD_INFO_STRING) {
            let room = given!(attr.debug_string_size if UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE)
                .ok_or_else(|| invalid("debug_string needs debug_string_size"))?;
            let what = match (*Request::of(request)).kind {
                Kind::Send => "send",
                Kind::TagReceive => "tagged receive",
                Kind::StreamReceive => "stream receive",
                Kind::DataReceive => "active message receive",
                Kind::Fetch(..) => "atomic fetch",
            };
            copy_text(&format!("rucx {what}, host memory"), string, room);
        }
        answer!(attr.status if UCP_REQUEST_ATTR_FIELD_STATUS => ucp_request_check_status(request));
        answer!(attr.mem_type if UCP_REQUEST_ATTR_FIELD_MEM_TYPE => UCS_MEMORY_TYPE_HOST);
        Ok(())
    })
}
