//! Tagged messages.
//!
//! What is over within the call has a path of its own, with no lock, request or error.

use std::ffi::{c_int, c_void};
use std::ptr;

use rucx_ucp::Selector;
use rucx_ucp::raw::{Data, MessageId, SendMode};

use crate::bindings::*;
use crate::boundary::status_ptr;
use crate::datatype::{Use, writable};
use crate::operation::{Param, data};
use crate::request::Kind;

#[inline(never)]
unsafe fn send(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    tag: ucp_tag_t,
    param: Param,
    mode: SendMode,
) -> ucs_status_ptr_t {
    status_ptr(|| {
        let data = data(buffer, count, param, Use::Source)?;
        (*ep).enter().submit(param, Kind::Send, |core| core.tag_send((*ep).id, tag, data, mode))
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_tag_send_nbx(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    tag: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    let param = Param::new(param);
    if let Some(bytes) = param.immediate_span(buffer, count)
        && let Some(mut state) = (*(*ep).worker).unshared()
        && state.core.try_tag_send((*ep).id, tag, bytes)
    {
        return ptr::null_mut();
    }
    send(ep, buffer, count, tag, param, SendMode::Auto)
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_tag_send_sync_nbx(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    tag: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    send(ep, buffer, count, tag, Param::new(param), SendMode::Synchronous)
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_tag_recv_nbx(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    tag: ucp_tag_t,
    mask: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    let given = Param::new(param);
    let Some(room) = given.plain_span(buffer, count) else {
        return receive(worker, buffer, count, tag, mask, param);
    };
    if !given.has(UCP_OP_ATTR_FIELD_REQUEST | UCP_OP_ATTR_FLAG_NO_IMM_CMPL)
        && let Some(mut state) = (*worker).unshared()
        && let Some(found) = state.core.try_tag_recv(Selector::masked(tag, mask), writable(room))
    {
        if let Some(info) = given.recv_info() {
            info.tag_info.write(ucp_tag_recv_info_t { sender_tag: found.tag, length: found.len });
        }
        return ptr::null_mut();
    }
    receive_plain(worker, buffer, room.len(), tag, mask, param)
}

/// Apart from the general case, the buffer's description stays in registers.
#[inline(never)]
unsafe fn receive_plain(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    len: usize,
    tag: ucp_tag_t,
    mask: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    status_ptr(move || {
        let entered = (*worker).enter();
        let mut state = entered.state();
        let posted =
            state.core.tag_recv(Selector::masked(tag, mask), Data::host(buffer.cast(), len));
        entered.conclude(state, Param::new(param), Kind::TagReceive, posted)
    })
}

#[inline(never)]
unsafe fn receive(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    tag: ucp_tag_t,
    mask: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    let (param, selector) = (Param::new(param), Selector::masked(tag, mask));
    status_ptr(|| {
        let data = data(buffer, count, param, Use::Destination)?;
        (*worker).enter().submit(param, Kind::TagReceive, |core| core.tag_recv(selector, data))
    })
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
pub(crate) unsafe extern "C" fn ucp_tag_msg_recv_nbx(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    message: ucp_tag_message_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    status_ptr(|| {
        let (param, message) = (Param::new(param), MessageId::from_bits(message.addr() as u64));
        let data = data(buffer, count, param, Use::Destination)?;
        (*worker).enter().submit(param, Kind::TagReceive, |core| core.recv_message(message, data))
    })
}
