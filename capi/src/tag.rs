//! Tagged messages.

use std::ffi::{c_int, c_void};
use std::ptr;

use rucx_ucp::Selector;
use rucx_ucp::raw::{Data, MessageId, Posted, SendMode};

use crate::bindings::*;
use crate::boundary::returned;
use crate::datatype::Use;
use crate::operation::{Param, post_buffer, post_inline};
use crate::state::request::{Kind, Request};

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

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_tag_recv_nbx(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    tag: ucp_tag_t,
    mask: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    let (given, selector) = (Param::new(param), Selector::masked(tag, mask));
    let unusual = UCP_OP_ATTR_FIELD_MEMH | UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL;
    if let Some(room) = given.plain_span(buffer, count, unusual)
        && let Some(entered) = (*worker).enter_unshared()
    {
        let mut state = entered.state();
        if let Some(message) = state.core.find_message(selector) {
            drop(state);
            return receive_found(worker, buffer, count, message, param, room.len());
        }
        if let Some(handle) = given.request().or_else(|| state.requests.pop()) {
            let (data, record) = (Data::contiguous(room), Request::record(handle));
            let Ok(id) = state.core.post_recv_into(selector, data, record) else {
                unreachable!("a receive from anyone that may queue is posted")
            };
            return entered.start_request(&mut state, handle, given, Kind::TagReceive, id);
        }
    }
    receive(worker, buffer, count, tag, mask, param)
}

/// Receives a message that has arrived into `len` bytes of host memory, on a worker with no lock.
#[inline(never)]
unsafe fn receive_found(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    message: MessageId,
    param: *const ucp_request_param_t,
    len: usize,
) -> ucs_status_ptr_t {
    if let Some(entered) = (*worker).enter_unshared() {
        let mut state = entered.state();
        let mut room = std::mem::ManuallyDrop::new(Data::host(buffer.cast(), len));
        if let Some(outcome) = state.core.recv_message_inline(message, &mut room) {
            return returned(entered.conclude(
                state,
                Param::new(param),
                Kind::TagReceive,
                Ok(Posted::Done(outcome)),
            ));
        }
    }
    ucp_tag_msg_recv_nbx(
        worker,
        buffer,
        count,
        ptr::without_provenance_mut(message.to_bits() as usize),
        param,
    )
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
