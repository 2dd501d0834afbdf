//! Byte streams.

use std::ffi::{c_uint, c_void};
use std::ptr;

use rucx_ucp::raw::{Fill, Posted};

use crate::active::Descriptor;
use crate::bindings::*;
use crate::boundary::status_ptr;
use crate::datatype::{Use, element};
use crate::operation::{Param, data};
use crate::state::request::Kind;

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_stream_send_nbx(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    status_ptr(|| {
        let param = Param::new(param);
        let data = data(buffer, count, param, Use::Source)?;
        (*ep).enter().submit(param, Kind::Send, |core| core.stream_send((*ep).id, data))
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_stream_recv_nbx(
    ep: ucp_ep_h,
    buffer: *mut c_void,
    count: usize,
    len: *mut usize,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    status_ptr(|| {
        let param = Param::new(param);
        let data = data(buffer, count, param, Use::Destination)?;
        let fill = if param.has_flag(UCP_STREAM_RECV_FLAG_WAITALL) {
            Fill::All
        } else {
            Fill::Multiple(param.datatype().and_then(element).unwrap_or(1))
        };
        (*ep).enter().submit(param, Kind::StreamReceive, |core| {
            let posted = core.stream_recv((*ep).id, data, fill)?;
            if let (Posted::Done(outcome), false) = (&posted, len.is_null()) {
                len.write(outcome.len);
            }
            Ok(posted)
        })
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_stream_recv_data_nb(
    ep: ucp_ep_h,
    len: *mut usize,
) -> ucs_status_ptr_t {
    status_ptr(|| {
        let entered = (*ep).enter();
        let core = &mut entered.state().core;
        let Some(piece) = core.stream_take((*ep).id)? else { return Ok(ptr::null_mut()) };
        let info = core.message(piece)?;
        len.write(info.len);
        Ok(Descriptor::write(piece, &info, false))
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_stream_data_release(ep: ucp_ep_h, data: *mut c_void) {
    Descriptor::release(&(*ep).enter(), data);
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_stream_worker_poll(
    worker: ucp_worker_h,
    ready: *mut ucp_stream_poll_ep_t,
    room: usize,
    _flags: c_uint,
) -> isize {
    let entered = (*worker).enter();
    let mut state = entered.state();
    let mut count = 0;
    while count < room
        && let Some(id) = state.core.next_readable_stream()
    {
        let Some(ep) = state.endpoints.get(id) else { continue };
        let user_data = (*ep).user_data.get();
        ready.add(count).write(ucp_stream_poll_ep_t { ep, user_data, flags: 0, reserved: [0; _] });
        count += 1;
    }
    count as isize
}
