//! The deprecated calls of `ucp_compat.h`, in terms of the current ones. Both MPIs still use many.

use std::ffi::{c_uint, c_void};
use std::mem::{transmute, zeroed};

use crate::active::{set_handler, ucp_am_send_nbx};
use crate::bindings::*;
use crate::boundary::status_of;
use crate::datatype::contiguous;
use crate::endpoint::ucp_ep_close_nbx;
use crate::request::{ucp_request_check_status, ucp_request_free};
use crate::rma::{
    ucp_atomic_op_nbx, ucp_ep_flush_nbx, ucp_get_nbx, ucp_put_nbx, ucp_worker_flush_nbx,
};
use crate::state::am_handler::Handler;
use crate::state::request::Callback;
use crate::stream::{ucp_stream_recv_nbx, ucp_stream_send_nbx};
use crate::tag::{ucp_tag_msg_recv_nbx, ucp_tag_recv_nbx, ucp_tag_send_nbx, ucp_tag_send_sync_nbx};
use crate::worker::ucp_worker_progress;

/// Builds a `ucp_request_param_t`. An old callback travels as the user data of one that calls it.
struct Params(ucp_request_param_t);

fn plain() -> Params {
    // SAFETY: every field is a number, a pointer or an optional function.
    Params(unsafe { zeroed() })
}

fn typed(datatype: ucp_datatype_t) -> Params {
    Params(ucp_request_param_t { datatype, ..plain().0 }).with(UCP_OP_ATTR_FIELD_DATATYPE)
}

impl Params {
    fn with(mut self, bits: ucp_op_attr_t) -> Self {
        self.0.op_attr_mask |= bits;
        self
    }

    fn flags(self, flags: u32) -> Self {
        Self(ucp_request_param_t { flags, ..self.0 }).with(UCP_OP_ATTR_FIELD_FLAGS)
    }

    fn request(self, request: *mut c_void) -> Self {
        Self(ucp_request_param_t { request, ..self.0 }).with(UCP_OP_ATTR_FIELD_REQUEST)
    }

    fn reply(self, reply_buffer: *mut c_void) -> Self {
        Self(ucp_request_param_t { reply_buffer, ..self.0 }).with(UCP_OP_ATTR_FIELD_REPLY_BUFFER)
    }

    fn callback(self, cb: Callback, old: Option<*mut c_void>) -> Self {
        let Some(user_data) = old else { return self };
        Self(ucp_request_param_t { cb, user_data, ..self.0 })
            .with(UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA)
    }

    fn on_send(self, old: ucp_send_callback_t) -> Self {
        unsafe extern "C" fn call(request: *mut c_void, status: ucs_status_t, old: *mut c_void) {
            transmute::<*mut c_void, ucp_send_callback_t>(old).inspect(|old| old(request, status));
        }
        self.callback(Callback { send: Some(call) }, old.map(|old| old as _))
    }

    /// The old receives always give a request.
    fn on_tag(self, old: ucp_tag_recv_callback_t) -> Self {
        unsafe extern "C" fn call(
            request: *mut c_void,
            status: ucs_status_t,
            info: *const ucp_tag_recv_info_t,
            old: *mut c_void,
        ) {
            let mut info = *info;
            transmute::<*mut c_void, ucp_tag_recv_callback_t>(old)
                .inspect(|old| old(request, status, &raw mut info));
        }
        self.callback(Callback { recv: Some(call) }, old.map(|old| old as _))
            .with(UCP_OP_ATTR_FLAG_NO_IMM_CMPL)
    }

    fn on_stream(self, old: ucp_stream_recv_callback_t) -> Self {
        unsafe extern "C" fn call(
            request: *mut c_void,
            status: ucs_status_t,
            len: usize,
            old: *mut c_void,
        ) {
            transmute::<*mut c_void, ucp_stream_recv_callback_t>(old)
                .inspect(|old| old(request, status, len));
        }
        self.callback(Callback { recv_stream: Some(call) }, old.map(|old| old as _))
    }
}

/// Lets an operation run on with no request, until a flush.
unsafe fn implicit(request: ucs_status_ptr_t) -> ucs_status_t {
    let status = status_of(request);
    if status == UCS_INPROGRESS {
        ucp_request_free(request);
    }
    status
}

unsafe fn block_on(worker: ucp_worker_h, request: ucs_status_ptr_t) -> ucs_status_t {
    if status_of(request) != UCS_INPROGRESS {
        return status_of(request);
    }
    while ucp_request_check_status(request) == UCS_INPROGRESS {
        ucp_worker_progress(worker);
    }
    let status = ucp_request_check_status(request);
    ucp_request_free(request);
    status
}

/// Exports functions that are one expression each.
macro_rules! shims {
    ($(fn $name:ident($($parameter:ident: $type:ty),*) $(-> $result:ty)? = $body:expr;)*) => {$(
        #[unsafe(no_mangle)]
        pub(crate) unsafe extern "C" fn $name($($parameter: $type),*) $(-> $result)? {
            $body
        }
    )*};
}

// Short names, so that a signature fits on a line.
type Ep = ucp_ep_h;
type Worker = ucp_worker_h;
type Key = ucp_rkey_h;
type Source = *const c_void;
type Place = *mut c_void;
type Type = ucp_datatype_t;
type OnSend = ucp_send_callback_t;
type OnTag = ucp_tag_recv_callback_t;
type Code = ucs_status_t;
type Started = ucs_status_ptr_t;

shims! {
    fn ucp_ep_close_nb(ep: Ep, mode: c_uint) -> Started = {
        let flags = if mode == UCP_EP_CLOSE_MODE_FORCE { UCP_EP_CLOSE_FLAG_FORCE } else { 0 };
        ucp_ep_close_nbx(ep, &plain().flags(flags).0)
    };
    fn ucp_disconnect_nb(ep: Ep) -> Started = ucp_ep_close_nbx(ep, &plain().0);
    fn ucp_ep_destroy(ep: Ep) = _ = block_on((*ep).worker, ucp_ep_close_nbx(ep, &plain().0));

    fn ucp_ep_flush(ep: Ep) -> Code = block_on((*ep).worker, ucp_ep_flush_nbx(ep, &plain().0));
    fn ucp_ep_flush_nb(ep: Ep, _flags: c_uint, cb: OnSend) -> Started =
        ucp_ep_flush_nbx(ep, &plain().on_send(cb).0);
    fn ucp_worker_flush(worker: Worker) -> Code =
        block_on(worker, ucp_worker_flush_nbx(worker, &plain().0));
    fn ucp_worker_flush_nb(worker: Worker, _flags: c_uint, cb: OnSend) -> Started =
        ucp_worker_flush_nbx(worker, &plain().on_send(cb).0);

    fn ucp_tag_send_nb(
        ep: Ep, from: Source, count: usize, of: Type, tag: u64, cb: OnSend
    ) -> Started = ucp_tag_send_nbx(ep, from, count, tag, &typed(of).on_send(cb).0);
    fn ucp_tag_send_sync_nb(
        ep: Ep, from: Source, count: usize, of: Type, tag: u64, cb: OnSend
    ) -> Started = ucp_tag_send_sync_nbx(ep, from, count, tag, &typed(of).on_send(cb).0);
    fn ucp_tag_send_nbr(
        ep: Ep, from: Source, count: usize, of: Type, tag: u64, request: Place
    ) -> Code = status_of(ucp_tag_send_nbx(ep, from, count, tag, &typed(of).request(request).0));
    fn ucp_tag_recv_nb(
        worker: Worker, to: Place, count: usize, of: Type, tag: u64, mask: u64, cb: OnTag
    ) -> Started = ucp_tag_recv_nbx(worker, to, count, tag, mask, &typed(of).on_tag(cb).0);
    fn ucp_tag_recv_nbr(
        worker: Worker, to: Place, count: usize, of: Type, tag: u64, mask: u64, request: Place
    ) -> Code = {
        let params = typed(of).request(request).on_tag(None);
        status_of(ucp_tag_recv_nbx(worker, to, count, tag, mask, &params.0)).min(UCS_OK)
    };
    fn ucp_tag_msg_recv_nb(
        worker: Worker, to: Place, count: usize, of: Type, message: ucp_tag_message_h, cb: OnTag
    ) -> Started = ucp_tag_msg_recv_nbx(worker, to, count, message, &typed(of).on_tag(cb).0);

    fn ucp_worker_set_am_handler(
        worker: Worker, id: u16, cb: ucp_am_callback_t, arg: Place, _flags: u32
    ) -> Code = {
        set_handler(worker, id, Handler::Legacy(cb, arg));
        UCS_OK
    };
    fn ucp_am_send_nb(
        ep: Ep, id: u16, from: Source, count: usize, of: Type, cb: OnSend, flags: c_uint
    ) -> Started = {
        let params = typed(of).on_send(cb).flags(flags | UCP_AM_SEND_FLAG_EAGER);
        ucp_am_send_nbx(ep, id.into(), std::ptr::null(), 0, from, count, &params.0)
    };

    fn ucp_stream_send_nb(
        ep: Ep, from: Source, count: usize, of: Type, cb: OnSend, _flags: c_uint
    ) -> Started = ucp_stream_send_nbx(ep, from, count, &typed(of).on_send(cb).0);
    fn ucp_stream_recv_nb(
        ep: Ep, to: Place, count: usize, of: Type, cb: ucp_stream_recv_callback_t, len: *mut usize,
        flags: c_uint
    ) -> Started = ucp_stream_recv_nbx(ep, to, count, len, &typed(of).on_stream(cb).flags(flags).0);

    fn ucp_put_nb(ep: Ep, from: Source, len: usize, at: u64, key: Key, cb: OnSend) -> Started =
        ucp_put_nbx(ep, from, len, at, key, &plain().on_send(cb).0);
    fn ucp_put_nbi(ep: Ep, from: Source, len: usize, at: u64, key: Key) -> Code =
        implicit(ucp_put_nbx(ep, from, len, at, key, &plain().0));
    fn ucp_put(ep: Ep, from: Source, len: usize, at: u64, key: Key) -> Code =
        block_on((*ep).worker, ucp_put_nbx(ep, from, len, at, key, &plain().0));
    fn ucp_get_nb(ep: Ep, to: Place, len: usize, at: u64, key: Key, cb: OnSend) -> Started =
        ucp_get_nbx(ep, to, len, at, key, &plain().on_send(cb).0);
    fn ucp_get_nbi(ep: Ep, to: Place, len: usize, at: u64, key: Key) -> Code =
        implicit(ucp_get_nbx(ep, to, len, at, key, &plain().0));
    fn ucp_get(ep: Ep, to: Place, len: usize, at: u64, key: Key) -> Code =
        block_on((*ep).worker, ucp_get_nbx(ep, to, len, at, key, &plain().0));

    fn ucp_atomic_post(
        ep: Ep, opcode: ucp_atomic_post_op_t, value: u64, size: usize, at: u64, key: Key
    ) -> Code = {
        let opcode = match opcode {
            UCP_ATOMIC_POST_OP_ADD => UCP_ATOMIC_OP_ADD,
            UCP_ATOMIC_POST_OP_AND => UCP_ATOMIC_OP_AND,
            UCP_ATOMIC_POST_OP_OR => UCP_ATOMIC_OP_OR,
            UCP_ATOMIC_POST_OP_XOR => UCP_ATOMIC_OP_XOR,
            _ => UCP_ATOMIC_OP_LAST,
        };
        status_of(atomic(ep, opcode, value, (at, key), typed(contiguous(size))))
    };
    // The fetching operations have the numbers of the current ones.
    fn ucp_atomic_fetch_nb(
        ep: Ep, opcode: ucp_atomic_fetch_op_t, value: u64, old: Place, size: usize, at: u64,
        key: Key, cb: OnSend
    ) -> Started = {
        atomic(ep, opcode, value, (at, key), typed(contiguous(size)).reply(old).on_send(cb))
    };

    fn ucp_atomic_add32(ep: Ep, add: u32, at: u64, key: Key) -> Code =
        status_of(atomic(ep, UCP_ATOMIC_OP_ADD, add.into(), (at, key), typed(contiguous(4))));
    fn ucp_atomic_add64(ep: Ep, add: u64, at: u64, key: Key) -> Code =
        status_of(atomic(ep, UCP_ATOMIC_OP_ADD, add, (at, key), typed(contiguous(8))));
    fn ucp_atomic_fadd32(ep: Ep, add: u32, at: u64, key: Key, old: *mut u32) -> Code =
        fetch(ep, UCP_ATOMIC_OP_ADD, add, (at, key), old);
    fn ucp_atomic_fadd64(ep: Ep, add: u64, at: u64, key: Key, old: *mut u64) -> Code =
        fetch(ep, UCP_ATOMIC_OP_ADD, add, (at, key), old);
    fn ucp_atomic_swap32(ep: Ep, new: u32, at: u64, key: Key, old: *mut u32) -> Code =
        fetch(ep, UCP_ATOMIC_OP_SWAP, new, (at, key), old);
    fn ucp_atomic_swap64(ep: Ep, new: u64, at: u64, key: Key, old: *mut u64) -> Code =
        fetch(ep, UCP_ATOMIC_OP_SWAP, new, (at, key), old);
    fn ucp_atomic_cswap32(
        ep: Ep, expected: u32, new: u32, at: u64, key: Key, old: *mut u32
    ) -> Code = {
        old.write(new);
        fetch(ep, UCP_ATOMIC_OP_CSWAP, expected, (at, key), old)
    };
    fn ucp_atomic_cswap64(
        ep: Ep, expected: u64, new: u64, at: u64, key: Key, old: *mut u64
    ) -> Code = {
        old.write(new);
        fetch(ep, UCP_ATOMIC_OP_CSWAP, expected, (at, key), old)
    };
}

unsafe fn atomic(
    ep: Ep,
    opcode: ucp_atomic_op_t,
    value: u64,
    (at, key): (u64, Key),
    params: Params,
) -> Started {
    // A narrow operand is the low half, which comes first.
    ucp_atomic_op_nbx(ep, opcode, value.to_le_bytes().as_ptr().cast(), 1, at, key, &params.0)
}

unsafe fn fetch<T: Into<u64>>(
    ep: Ep,
    opcode: ucp_atomic_op_t,
    value: T,
    target: (u64, Key),
    old: *mut T,
) -> Code {
    let params = typed(contiguous(size_of::<T>())).reply(old.cast());
    block_on((*ep).worker, atomic(ep, opcode, value.into(), target, params))
}
