//! What every `_nbx` call shares: its parameters, and how its result becomes a status or a request.

use std::cell::RefMut;
use std::ffi::c_void;
use std::ptr;

use rucx_ucp::raw::{Core, Data, Outcome, Posted, RequestId};
use rucx_ucp::{MemoryKind, Result, Span};

use crate::bindings::*;
use crate::boundary::{code, invalid, status_ptr};
use crate::datatype::{Use, contiguous, element, scattered, span};
use crate::gpu::{self, MAY_BE_ON_GPU};
use crate::request;
use crate::state::request::{Callback, Kind, Request};
use crate::state::worker::{Entered, State};

/// With these attributes a send or an access skips the inline path. `memh` is not among them: as in
/// UCX, an operation that completes at once needs no memory handle.
pub(crate) const NOT_INLINE: ucp_op_attr_t =
    UCP_OP_ATTR_FLAG_NO_IMM_CMPL | UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL;

/// The caller's `ucp_request_param_t`.
#[derive(Clone, Copy)]
pub(crate) struct Param {
    mask: u32,
    raw: *const ucp_request_param_t,
}

macro_rules! optional_fields {
    ($($field:ident: $type:ty = $bit:ident;)*) => {$(
        #[inline(always)]
        pub(crate) unsafe fn $field(self) -> Option<$type> {
            self.has($bit).then(|| (*self.raw).$field)
        }
    )*};
}

impl Param {
    #[inline(always)]
    pub(crate) unsafe fn new(raw: *const ucp_request_param_t) -> Self {
        Self { mask: (*raw).op_attr_mask, raw }
    }

    /// Whether the mask has any of these bits.
    #[inline(always)]
    pub(crate) fn has(self, bits: ucp_op_attr_t) -> bool {
        self.mask & bits != 0
    }

    #[inline(always)]
    pub(crate) unsafe fn has_flag(self, flag: u32) -> bool {
        self.has(UCP_OP_ATTR_FIELD_FLAGS) && (*self.raw).flags & flag != 0
    }

    /// The buffer, if it is just bytes in host memory and none of the attributes `unless` is set.
    #[inline(always)]
    pub(crate) unsafe fn plain_span<'a>(
        self,
        start: *const c_void,
        count: usize,
        unless: ucp_op_attr_t,
    ) -> Option<Span<'a>> {
        let mut len = count;
        let mask = self.mask | gpu::detection();
        let slow_path_bits = unless | UCP_OP_ATTR_FIELD_MEMORY_TYPE | MAY_BE_ON_GPU;
        if mask & (slow_path_bits | UCP_OP_ATTR_FIELD_DATATYPE) != 0 {
            if mask & slow_path_bits != 0
                && (self.has(unless) || self.memory_type() != Some(UCS_MEMORY_TYPE_HOST))
            {
                return None;
            }
            if let Some(datatype) = self.datatype() {
                len = element(datatype)?.checked_mul(count)?;
            }
        }
        (len > 0).then(|| Span::from_raw_parts(start.cast(), len, MemoryKind::Host))
    }

    pub(crate) fn always_with_request(self) -> Self {
        Self { mask: self.mask | UCP_OP_ATTR_FLAG_NO_IMM_CMPL, ..self }
    }

    /// For flushing and closing, where UCX too ignores the demand to complete at once.
    pub(crate) fn may_queue(self) -> Self {
        Self { mask: self.mask & !UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL, ..self }
    }

    optional_fields! {
        request: *mut c_void = UCP_OP_ATTR_FIELD_REQUEST;
        cb: Callback = UCP_OP_ATTR_FIELD_CALLBACK;
        user_data: *mut c_void = UCP_OP_ATTR_FIELD_USER_DATA;
        datatype: ucp_datatype_t = UCP_OP_ATTR_FIELD_DATATYPE;
        reply_buffer: *mut c_void = UCP_OP_ATTR_FIELD_REPLY_BUFFER;
        memory_type: ucs_memory_type_t = UCP_OP_ATTR_FIELD_MEMORY_TYPE;
        recv_info: ucp_request_param_t__bindgen_ty_2 = UCP_OP_ATTR_FIELD_RECV_INFO;
        memh: ucp_mem_h = UCP_OP_ATTR_FIELD_MEMH;
        remote_datatype: ucp_datatype_t = UCP_OP_ATTR_FIELD_REMOTE_DATATYPE;
        remote: *const c_void = UCP_OP_ATTR_FIELD_REMOTE;
        remote_count: usize = UCP_OP_ATTR_FIELD_REMOTE_COUNT;
    }

    /// Returns the result of an operation that completed with no request.
    #[inline(always)]
    unsafe fn return_immediately(self, kind: Kind, outcome: Outcome) -> Result<*mut c_void> {
        let (word, length) = outcome.into_result()?;
        match (kind, self.recv_info()) {
            (Kind::Fetch(place, width), _) => request::store_word(place, width, word)?,
            (Kind::TagReceive, Some(info)) => {
                info.tag_info.write(ucp_tag_recv_info_t { sender_tag: word, length });
            }
            (Kind::DataReceive, Some(info)) => info.length.write(length),
            _ => {}
        }
        Ok(ptr::null_mut())
    }
}

#[inline(always)]
pub(crate) unsafe fn data(
    buffer: *const c_void,
    count: usize,
    param: Param,
    usage: Use,
) -> Result<Data> {
    let (datatype, given) = (param.datatype().unwrap_or(contiguous(1)), param.memory_type());
    let Some(element) = element(datatype) else {
        return scattered(buffer, count, datatype, (usage, given));
    };
    let len = element.checked_mul(count).ok_or_else(|| invalid("the buffer is too long"))?;
    Ok(Data::contiguous(span(buffer, len, param.memh(), given)?))
}

/// Takes the first step of a send or an access on plain host memory, on a worker with no lock.
/// `None` means that nothing has happened, and the operation is to be [posted](post_buffer).
#[inline(always)]
pub(crate) unsafe fn post_inline(
    worker: ucp_worker_h,
    (buffer, count): (*const c_void, usize),
    param: *const ucp_request_param_t,
    issue: impl FnOnce(&mut Core, Span<'_>) -> Option<RequestId>,
) -> Option<ucs_status_ptr_t> {
    let bytes = Param::new(param).plain_span(buffer, count, NOT_INLINE)?;
    let id = issue(&mut (*worker).enter_unshared()?.state().core, bytes)?;
    Some(if id == RequestId::NONE { ptr::null_mut() } else { track(worker, param, id) })
}

/// Makes the request for a send or an access that is still in progress, on a worker with no lock.
#[inline(never)]
unsafe fn track(
    worker: ucp_worker_h,
    param: *const ucp_request_param_t,
    id: RequestId,
) -> ucs_status_ptr_t {
    let entered = (*worker).assume_entered();
    status_ptr(|| entered.track(&mut entered.state(), Param::new(param), Kind::Send, id))
}

/// The body of a call that posts an operation on a buffer.
#[inline(always)]
pub(crate) unsafe fn post_buffer(
    worker: ucp_worker_h,
    (buffer, count, usage): (*const c_void, usize, Use),
    param: *const ucp_request_param_t,
    kind: Kind,
    post: impl FnOnce(&mut Core, Data) -> Result<Posted>,
) -> ucs_status_ptr_t {
    status_ptr(move || {
        let param = Param::new(param);
        let data = data(buffer, count, param, usage)?;
        (*worker).enter().submit(
            param,
            kind,
            #[inline(always)]
            |core| post(core, data),
        )
    })
}

impl Entered<'_> {
    /// Posts an operation, and gives its request, or null if it has completed and needs none.
    #[inline(always)]
    pub(crate) unsafe fn submit(
        &self,
        param: Param,
        kind: Kind,
        post: impl FnOnce(&mut Core) -> Result<Posted>,
    ) -> Result<*mut c_void> {
        let mut state = self.state();
        let posted = if param.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
            state.post_immediate_only(post)
        } else {
            post(&mut state.core)
        };
        self.conclude(state, param, kind, posted)
    }

    /// The second half of [`submit`](Self::submit).
    #[inline(always)]
    pub(crate) unsafe fn conclude(
        &self,
        mut state: RefMut<'_, State>,
        param: Param,
        kind: Kind,
        posted: Result<Posted>,
    ) -> Result<*mut c_void> {
        // Even a completed receive has freed credits, which a sleeping thread must return to the sender.
        if state.core.take_activity() {
            state.wake_sleepers();
        }
        match posted {
            Ok(Posted::Done(outcome)) if !param.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL) => {
                self.complete_in_call(param, kind, outcome)
            }
            Ok(Posted::Done(outcome)) => {
                drop(state);
                self.complete_at_once(param, kind, outcome)
            }
            Ok(Posted::Pending(id)) => self.track(&mut state, param, kind, id),
            Err(error) => self.complete_in_call(param, kind, error.into()),
        }
    }

    /// Makes the request for an operation that is still in progress.
    #[inline(always)]
    unsafe fn track(
        &self,
        state: &mut State,
        param: Param,
        kind: Kind,
        id: RequestId,
    ) -> Result<*mut c_void> {
        match param.request().map_or_else(|| state.requests.take(), Ok) {
            Ok(handle) => {
                self.begin_request(handle, param, kind);
                state.wake_sleepers();
                state.core.complete_into(id, Request::record(handle));
                Ok(handle)
            }
            Err(error) => param.return_immediately(kind, state.core.abandon(id, error)),
        }
    }

    /// Completes an operation during its call. The caller's own request gets the outcome too, since
    /// Open MPI ignores what a receive returns, and tests that request.
    #[inline(always)]
    pub(crate) unsafe fn complete_in_call(
        &self,
        param: Param,
        kind: Kind,
        outcome: Outcome,
    ) -> Result<*mut c_void> {
        // As in UCX, a send that succeeds at once leaves the caller's request untouched.
        let is_untouched = matches!(kind, Kind::Send) && outcome.error.is_none();
        if let Some(handle) = param.request().filter(|_| !is_untouched) {
            self.begin_request(handle, param, kind);
            (*Request::of(handle)).status = outcome.error.as_ref().map_or(UCS_OK, code).into();
            let mut recorded = Outcome::default();
            (recorded.word, recorded.len) = (outcome.word, outcome.len);
            Request::set_outcome(handle, recorded);
        }
        param.return_immediately(kind, outcome)
    }

    /// As in UCX, the callback runs before the program has seen the request.
    #[inline(never)]
    unsafe fn complete_at_once(
        &self,
        param: Param,
        kind: Kind,
        outcome: Outcome,
    ) -> Result<*mut c_void> {
        let handle = param.request().map_or_else(|| self.state().requests.take(), Ok)?;
        self.begin_request(handle, param, kind);
        Request::set_outcome(handle, outcome);
        request::complete(self, Request::record(handle));
        Ok(handle)
    }

    /// Writes all of a request but its outcome, which belongs to the core.
    #[inline(always)]
    pub(crate) unsafe fn begin_request(&self, handle: *mut c_void, param: Param, kind: Kind) {
        let request = Request::of(handle);
        (*request).worker = self.worker.handle();
        (*request).kind = kind;
        (*request).callback = param.cb().unwrap_or(Callback { send: None });
        (*request).user_data = param.user_data().unwrap_or_default();
        ((*request).status, (*request).is_released) = (UCS_INPROGRESS.into(), false);
    }
}

impl State {
    /// Posts an operation only if it is done with its buffer at once.
    #[cold]
    fn post_immediate_only(
        &mut self,
        post: impl FnOnce(&mut Core) -> Result<Posted>,
    ) -> Result<Posted> {
        self.core.refuse_to_queue(true);
        let posted = post(&mut self.core);
        self.core.refuse_to_queue(false);
        let Ok(Posted::Pending(id)) = posted else { return posted };
        // It is a message that the transport has taken a copy of.
        self.core.detach(id);
        self.wake_sleepers();
        Ok(Posted::Done(Outcome::default()))
    }
}
