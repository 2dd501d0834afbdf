//! Requests and their pool. The program's handle points to the end of our [`Request`], where its own
//! `request_size` bytes start.

use std::alloc::{self, Layout};
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::atomic::AtomicI8;

use rucx_ucp::raw::{Completion, Outcome};
use rucx_ucp::{Result, Status, Width};

use crate::bindings::*;
use crate::boundary::invalid;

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
    /// The first field, so that the core's pointer to it also points to the request. The core writes
    /// it at completion.
    pub(crate) outcome: MaybeUninit<Completion>,
    pub(crate) worker: ucp_worker_h,
    pub(crate) kind: Kind,
    pub(crate) callback: Callback,
    pub(crate) user_data: *mut c_void,
    /// Any thread may read this without the worker's lock, and `outcome` once it is final.
    pub(crate) status: AtomicI8,
    /// The program has released it, so it is in the pool, or returns there when it completes.
    pub(crate) is_released: bool,
}

impl Request {
    /// The bytes that a program must reserve in front of a request that it allocates itself.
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
    pub(crate) unsafe fn info(handle: *mut c_void) -> ucp_tag_recv_info_t {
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
    pub(crate) unsafe fn give(&mut self, handle: *mut c_void) {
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
