//! Requests. The pointer that a program holds is the end of ours and the start of its own space.

use std::alloc::{self, Layout};
use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicI8, Ordering};

use rucx_ucp::raw::{Outcome, RequestId};
use rucx_ucp::{Result, Status, Width};

use crate::bindings::*;
use crate::boundary::{copy_text, invalid, report, status};
use crate::worker::Entered;

pub(crate) const MAX_DESCRIPTION: usize = 256;
const ALIGNMENT: usize = 16;

/// What an operation yields, and so which kind of callback it has.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Kind {
    Send,
    TagReceive,
    StreamReceive,
    DataReceive,
    /// An atomic, with the place for the old value.
    Fetch(*mut c_void, Width),
}

pub(crate) type Callback = ucp_request_param_t__bindgen_ty_1;

pub(crate) struct Request {
    pub(crate) worker: ucp_worker_h,
    pub(crate) id: RequestId,
    pub(crate) kind: Kind,
    pub(crate) callback: Callback,
    pub(crate) user_data: *mut c_void,
    pub(crate) info: ucp_tag_recv_info_t,
    /// Any thread may read this without the worker's lock, and `info` once it is final.
    pub(crate) status: AtomicI8,
    /// The program has let go of it, so it is in the pool, or returns there when it completes.
    pub(crate) is_released: bool,
}

impl Request {
    /// What a program that brings its own request leaves in front of it.
    pub(crate) const SIZE: usize = size_of::<Self>().next_multiple_of(ALIGNMENT);

    #[inline(always)]
    pub(crate) fn of(handle: *mut c_void) -> *mut Self {
        handle.wrapping_byte_sub(Self::SIZE).cast()
    }
}

/// The program's part of each request.
#[derive(Clone, Copy)]
pub(crate) struct UserSpace {
    pub(crate) len: usize,
    pub(crate) init: ucp_request_init_callback_t,
    pub(crate) cleanup: ucp_request_cleanup_callback_t,
}

/// A worker's requests. Their user space is initialised once and keeps its contents between uses.
pub(crate) struct Pool {
    free: Vec<*mut c_void>,
    all: Vec<*mut c_void>,
    layout: Layout,
    user_space: UserSpace,
}

impl Pool {
    pub(crate) fn new(user_space: UserSpace) -> Result<Self> {
        let layout =
            Layout::from_size_align(user_space.len.saturating_add(Request::SIZE), ALIGNMENT)
                .map_err(|_| invalid("request_size is too large"))?;
        Ok(Self { free: Vec::new(), all: Vec::new(), layout, user_space })
    }

    #[inline(always)]
    pub(crate) unsafe fn take(&mut self) -> Result<*mut c_void> {
        self.free.pop().map_or_else(|| self.grow(), Ok)
    }

    #[cold]
    unsafe fn grow(&mut self) -> Result<*mut c_void> {
        let start = alloc::alloc_zeroed(self.layout);
        if start.is_null() {
            return Err(Status::NoMemory.into());
        }
        let handle = start.add(Request::SIZE).cast();
        self.user_space.init.inspect(|init| init(handle));
        self.all.push(handle);
        Ok(handle)
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        for &handle in &self.all {
            // SAFETY: `grow` made it with this layout, and the program is done with the worker.
            unsafe {
                self.user_space.cleanup.inspect(|cleanup| cleanup(handle));
                alloc::dealloc(Request::of(handle).cast(), self.layout);
            }
        }
    }
}

/// Stores what an atomic has fetched.
#[inline(always)]
pub(crate) unsafe fn store_word(place: *mut c_void, width: Width, word: u64) {
    match width {
        Width::U32 => place.cast::<u32>().write_unaligned(word as u32),
        Width::U64 => place.cast::<u64>().write_unaligned(word),
    }
}

/// Records the outcome and runs the callback.
#[inline(always)]
pub(crate) unsafe fn complete(entered: &Entered<'_>, handle: *mut c_void, outcome: Outcome) {
    let request = Request::of(handle);
    let Request { kind, callback, user_data, is_released, .. } = *request;
    let Outcome { word, len, error, .. } = outcome;
    let status = error.map_or(UCS_OK, |error| report(&error));
    if let (Kind::Fetch(place, width), UCS_OK) = (kind, status) {
        store_word(place, width, word);
    }
    let info = ucp_tag_recv_info_t { sender_tag: word, length: len };
    (*request).info = info;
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
        entered.state().requests.free.push(handle);
    }
}

#[inline(always)]
unsafe fn release(handle: *mut c_void, keeps_callback: bool) {
    let request = Request::of(handle);
    let entered = (*(*request).worker).enter();
    // MPICH releases the first send to a new process twice, unless that completes at once.
    if std::mem::replace(&mut (*request).is_released, true) {
        return;
    }
    if ucp_request_check_status(handle) != UCS_INPROGRESS {
        entered.state().requests.free.push(handle);
    } else if !keeps_callback {
        (*request).callback.send = None;
    }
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
        info.write((*Request::of(request)).info);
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
        len.write((*Request::of(request)).info.length);
    }
    status
}

/// Only a tagged receive that has not matched is cancelled; anything else takes its course.
#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_request_cancel(worker: ucp_worker_h, handle: *mut c_void) {
    let entered = (*worker).enter();
    let Request { id, kind: Kind::TagReceive, .. } = *Request::of(handle) else { return };
    entered.state().core.cancel_receive(id);
    let outcome = entered.state().core.take(id);
    outcome.into_iter().for_each(|outcome| complete(&entered, handle, outcome));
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
