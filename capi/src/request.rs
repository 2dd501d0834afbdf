//! Requests. The pointer that a program holds is the end of ours and the start of its own space.

use std::alloc::{self, Layout};
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicI8, Ordering};

use rucx_ucp::raw::{Completion, Outcome, RequestId};
use rucx_ucp::{Result, Status, Width};

use crate::bindings::*;
use crate::boundary::{copy_text, invalid, report, status};
use crate::gpu;
use crate::worker::{Entered, Worker};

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

#[repr(C)]
pub(crate) struct Request {
    /// First, so that the core's pointer to it is one to the request. It is written when that ends.
    pub(crate) outcome: MaybeUninit<Completion>,
    pub(crate) worker: ucp_worker_h,
    pub(crate) id: RequestId,
    pub(crate) kind: Kind,
    pub(crate) callback: Callback,
    pub(crate) user_data: *mut c_void,
    /// Any thread may read this without the worker's lock, and `outcome` once it is final.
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

    /// Where the core is to write the outcome of the request with this handle.
    #[inline(always)]
    pub(crate) unsafe fn record(handle: *mut c_void) -> NonNull<Completion> {
        NonNull::new_unchecked(Self::of(handle).cast())
    }

    /// Stores the outcome of an operation that the core has no request for.
    #[inline(always)]
    pub(crate) unsafe fn set_outcome(handle: *mut c_void, outcome: Outcome) {
        let mut record = Completion::default();
        (record.word, record.len, record.error) = (outcome.word, outcome.len, outcome.error);
        Self::record(handle).write(record);
    }

    /// The tag and the length of a request that has ended.
    #[inline(always)]
    unsafe fn info(handle: *mut c_void) -> ucp_tag_recv_info_t {
        let record = Self::record(handle).as_ptr();
        ucp_tag_recv_info_t { sender_tag: (*record).word, length: (*record).len }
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
    /// The free ones, linked through `user_data`.
    free: *mut c_void,
    all: Vec<*mut c_void>,
    layout: Layout,
    user_space: UserSpace,
}

impl Pool {
    pub(crate) fn new(user_space: UserSpace) -> Result<Self> {
        let layout =
            Layout::from_size_align(user_space.len.saturating_add(Request::SIZE), ALIGNMENT)
                .map_err(|_| invalid("request_size is too large"))?;
        Ok(Self { free: std::ptr::null_mut(), all: Vec::new(), layout, user_space })
    }

    #[inline(always)]
    pub(crate) unsafe fn take(&mut self) -> Result<*mut c_void> {
        self.pop().map_or_else(|| self.grow(), Ok)
    }

    /// A request, unless one would have to be allocated.
    #[inline(always)]
    pub(crate) unsafe fn pop(&mut self) -> Option<*mut c_void> {
        let handle = NonNull::new(self.free)?.as_ptr();
        self.free = (*Request::of(handle)).user_data;
        Some(handle)
    }

    #[inline(always)]
    unsafe fn give(&mut self, handle: *mut c_void) {
        (*Request::of(handle)).user_data = std::mem::replace(&mut self.free, handle);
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
pub(crate) unsafe fn store_word(place: *mut c_void, width: Width, word: u64) -> Result<()> {
    match width {
        Width::U32 => gpu::store(place, &mut (word as u32).to_ne_bytes()),
        Width::U64 => gpu::store(place, &mut word.to_ne_bytes()),
    }
}

/// Ends a request whose outcome has been written, and runs its callback.
#[inline(always)]
pub(crate) unsafe fn complete(entered: &Entered<'_>, record: NonNull<Completion>) {
    let request = record.as_ptr().cast::<Request>();
    let needs_more = (*request).callback.send.is_some()
        || (*request).is_released
        || matches!((*request).kind, Kind::Fetch(..))
        || (*record.as_ptr()).error.is_some();
    if needs_more {
        return complete_with_callback(entered.worker, request);
    }
    (*request).status.store(UCS_OK, Ordering::Release);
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

/// Only a tagged receive that has not matched is cancelled; anything else takes its course.
#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_request_cancel(worker: ucp_worker_h, handle: *mut c_void) {
    let entered = (*worker).enter();
    let &Request { id, kind: Kind::TagReceive, .. } = &*Request::of(handle) else { return };
    entered.state().core.cancel_receive(id);
    entered.dispatch_completions();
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
