//! Tagged messages.

use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::ptr;

use rucx_ucp::raw::{Data, MessageId, Posted, SendMode};
use rucx_ucp::{MemoryKind, Selector, Span};

use crate::bindings::*;
use crate::boundary::{returned, status_ptr};
use crate::datatype::Use;
use crate::operation::{Param, post_buffer, post_inline};
use crate::state::request::{Kind, Request};
use crate::state::worker::{Entered, State};

/// With these attributes a receive needs more than its buffer's address and length.
const NOT_PLAIN_RECEIVE: ucp_op_attr_t = UCP_OP_ATTR_FIELD_MEMH | UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL;

#[inline(never)]
unsafe fn send(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    tag: ucp_tag_t,
    param: *const ucp_request_param_t,
    mode: SendMode,
) -> ucs_status_ptr_t {
    post_buffer(
        (*ep).worker,
        (buffer, count, Use::Source),
        param,
        Kind::Send,
        #[inline(always)]
        move |core, data| core.tag_send((*ep).id, tag, data, mode),
    )
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_tag_send_nbx(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    tag: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    post_inline(
        (*ep).worker,
        (buffer, count),
        param,
        #[inline(always)]
        |core, bytes| core.tag_send_inline((*ep).id, tag, bytes),
    )
    .unwrap_or_else(|| send(ep, buffer, count, tag, param, SendMode::Auto))
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_tag_send_sync_nbx(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    tag: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    send(ep, buffer, count, tag, param, SendMode::Synchronous)
}

/// The functions that it ends in are `extern "C"` too, so that they cannot unwind and are tail calls.
#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_tag_recv_nbx(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    tag: ucp_tag_t,
    mask: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    let Some(room) = Param::new(param).plain_span(buffer, count, NOT_PLAIN_RECEIVE) else {
        return receive(worker, buffer, count, tag, mask, param);
    };
    let Some(entered) = (*worker).enter_unshared() else {
        return receive_bytes(worker, buffer, room.len(), tag, mask, param);
    };
    let mut state = entered.state();
    if state.core.has_messages() {
        drop(state);
        return receive_unexpected(worker, buffer, room.len(), tag, mask, param);
    }
    let posted = post(&entered, &mut state, room, (tag, mask), Param::new(param));
    drop(state);
    posted.unwrap_or_else(|| receive_bytes(worker, buffer, room.len(), tag, mask, param))
}

/// Posts a receive that no waiting message matches, unless that takes memory or must wake a thread.
#[inline(always)]
unsafe fn post(
    entered: &Entered<'_>,
    state: &mut State,
    room: Span<'static>,
    pattern: (u64, u64),
    param: Param,
) -> Option<*mut c_void> {
    if state.has_sleepers() || !state.core.has_room_for_recv() {
        return None;
    }
    let room = room.as_host()?;
    let handle = param.request().or_else(|| state.requests.pop())?;
    state.core.post_recv_into(pattern, room, Request::record(handle));
    entered.begin_request(handle, param, Kind::TagReceive);
    Some(handle)
}

/// Receives into `len` bytes of host memory, on a worker with no lock that has messages waiting.
#[inline(never)]
unsafe extern "C" fn receive_unexpected(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    len: usize,
    tag: ucp_tag_t,
    mask: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    let (entered, given) = ((*worker).assume_entered(), Param::new(param));
    let room = Span::from_raw_parts(buffer.cast(), len, MemoryKind::Host);
    let mut state = entered.state();
    let Some(message) = state.core.find_message(Selector::masked(tag, mask)) else {
        let posted = post(&entered, &mut state, room, (tag, mask), given);
        drop(state);
        return posted.unwrap_or_else(|| receive_bytes(worker, buffer, len, tag, mask, param));
    };
    let mut data = ManuallyDrop::new(Data::contiguous(room));
    let Some(outcome) = state.core.recv_message_inline(message, &mut data) else {
        drop(state);
        return receive_bytes(worker, buffer, len, tag, mask, param);
    };
    returned(entered.conclude(state, given, Kind::TagReceive, Ok(Posted::Done(outcome))))
}

/// As [`receive`], into `len` bytes of host memory, whatever the datatype of `param`.
#[inline(never)]
unsafe extern "C" fn receive_bytes(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    len: usize,
    tag: ucp_tag_t,
    mask: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    status_ptr(|| {
        (*worker).enter().submit(Param::new(param), Kind::TagReceive, |core| {
            core.tag_recv(Selector::masked(tag, mask), Data::host(buffer.cast(), len))
        })
    })
}

#[inline(never)]
unsafe extern "C" fn receive(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    tag: ucp_tag_t,
    mask: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    post_buffer(
        worker,
        (buffer, count, Use::Destination),
        param,
        Kind::TagReceive,
        #[inline(always)]
        move |core, data| core.tag_recv(Selector::masked(tag, mask), data),
    )
}

/// The handle of a message is its id.
#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_tag_probe_nb(
    worker: ucp_worker_h,
    tag: ucp_tag_t,
    mask: ucp_tag_t,
    remove: c_int,
    info: *mut ucp_tag_recv_info_t,
) -> ucp_tag_message_h {
    let (entered, selector) = ((*worker).enter(), Selector::masked(tag, mask));
    let core = &mut entered.state().core;
    let found = if remove == 0 { core.probe(selector) } else { core.claim(selector) };
    let Ok(Some((message, found))) = found else { return ptr::null_mut() };
    info.write(ucp_tag_recv_info_t { sender_tag: found.tag, length: found.len });
    ptr::without_provenance_mut(message.to_bits() as usize)
}

#[unsafe(no_mangle)]
#[inline(never)]
pub(crate) unsafe extern "C" fn ucp_tag_msg_recv_nbx(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    message: ucp_tag_message_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    let message = MessageId::from_bits(message.addr() as u64);
    post_buffer(
        worker,
        (buffer, count, Use::Destination),
        param,
        Kind::TagReceive,
        move |core, data| core.recv_message(message, data),
    )
}
