//! Tagged messages.
//!
//! Plain buffers have a path of their own, in which the buffer's description stays in registers.

use std::ffi::{c_int, c_void};
use std::ptr;

use rucx_ucp::Selector;
use rucx_ucp::raw::{Data, MessageId, SendMode};

use crate::bindings::*;
use crate::boundary::status_ptr;
use crate::datatype::{Use, data};
use crate::operation::Param;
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
    let Some(len) = param.plain_len(count) else {
        return send(ep, buffer, count, tag, param, SendMode::Auto);
    };
    status_ptr(move || {
        let entered = (*ep).enter();
        let mut state = entered.state();
        let posted =
            state.core.tag_send((*ep).id, tag, Data::host(buffer.cast(), len), SendMode::Auto);
        entered.conclude(state, param, Kind::Send, posted)
    })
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
    let (param, selector) = (Param::new(param), Selector::masked(tag, mask));
    let Some(len) = param.plain_len(count) else {
        return receive(worker, buffer, count, selector, param);
    };
    status_ptr(move || {
        let entered = (*worker).enter();
        let mut state = entered.state();
        let posted =
            state.core.tag_recv(Selector::masked(tag, mask), Data::host(buffer.cast(), len));
        entered.conclude(state, param, Kind::TagReceive, posted)
    })
}

#[inline(never)]
unsafe fn receive(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    selector: Selector,
    param: Param,
) -> ucs_status_ptr_t {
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
