//! Active messages.

use std::ffi::{c_uint, c_void};
use std::ptr;

use rucx_ucp::raw::{ActiveHeader, MessageId, MessageInfo, SendMode};
use rucx_ucp::{Result, Status};

use crate::bindings::*;
use crate::boundary::{array, invalid, status, status_ptr};
use crate::datatype::Use;

use crate::operation::{Param, data};
use crate::request::Kind;
use crate::worker::Entered;

/// Travels with a message whose handler is to get an endpoint to reply on.
const WANTS_REPLY: u16 = 1;

#[derive(Clone, Copy)]
pub(crate) enum Handler {
    Current(ucp_am_recv_callback_t, *mut c_void),
    /// Of `ucp_worker_set_am_handler`, which knows neither headers nor rendezvous.
    Old(ucp_am_callback_t, *mut c_void),
}

/// Lies in front of the data that a program is lent, and leads back to its message.
#[repr(C, packed)]
pub(crate) struct Descriptor {
    message: MessageId,
    is_rendezvous: bool,
    /// Its handler is running, so the header must stay.
    is_in_handler: bool,
    /// The program has received or released it there.
    is_used: bool,
}

impl Descriptor {
    /// The pointer that the program knows the message by.
    pub(crate) unsafe fn lend(
        message: MessageId,
        info: &MessageInfo,
        is_in_handler: bool,
    ) -> *mut c_void {
        let (data, is_rendezvous) = (info.headroom_end.as_ptr().cast(), info.data.is_none());
        Self::of(data).write(Self { message, is_rendezvous, is_in_handler, is_used: false });
        data
    }

    fn of(data: *mut c_void) -> *mut Self {
        data.cast::<Self>().wrapping_sub(1)
    }

    pub(crate) unsafe fn release(entered: &Entered<'_>, data: *mut c_void) {
        let descriptor = Self::of(data);
        (*descriptor).is_used = true;
        if !(*descriptor).is_in_handler {
            let mut state = entered.state();
            state.core.release_message((*descriptor).message);
            state.rouse();
        }
    }
}

/// Runs a message's handler, and frees the message unless the handler keeps it.
pub(crate) unsafe fn deliver(entered: &Entered<'_>, id: u16, message: MessageId) {
    let mut state = entered.state();
    let Ok(info) = state.core.message(message) else { return };
    let handler = state.handlers.get(usize::from(id)).copied().flatten();
    let (mut recv_attr, mut reply_ep) = (0, ptr::null_mut());
    if info.flags & WANTS_REPLY != 0 {
        recv_attr = UCP_AM_RECV_ATTR_FIELD_REPLY_EP;
        let is_closed = state.core.is_connected(info.endpoint).is_err();
        reply_ep = state.endpoints.lend(entered.worker.handle(), info.endpoint, is_closed);
    }
    drop(state);
    recv_attr |=
        if info.data.is_some() { UCP_AM_RECV_ATTR_FLAG_DATA } else { UCP_AM_RECV_ATTR_FLAG_RNDV };

    let data = Descriptor::lend(message, &info, true);
    let verdict = match handler {
        Some(Handler::Current(Some(callback), arg)) => {
            let header = if info.header_len == 0 {
                ptr::null()
            } else {
                info.header.as_ptr().cast_const().cast()
            };
            let param = ucp_am_recv_param_t { recv_attr: recv_attr.into(), reply_ep };
            callback(arg, header, info.header_len, data, info.len, &raw const param)
        }
        Some(Handler::Old(Some(callback), arg)) if info.header_len == 0 && info.data.is_some() => {
            callback(arg, data, info.len, reply_ep, UCP_CB_PARAM_FLAG_DATA)
        }
        _ => {
            tracing::warn!("dropping an active message: id {id} has no handler that can take it");
            UCS_ERR_INVALID_PARAM
        }
    };
    let descriptor = Descriptor::of(data);
    match verdict {
        UCS_INPROGRESS if !(*descriptor).is_used => (*descriptor).is_in_handler = false,
        UCS_OK.. => entered.state().core.release_message(message),
        code => entered
            .state()
            .core
            .refuse_message(message, Status::from_code(code).unwrap_or(Status::IoError)),
    }
}

fn message_id(id: c_uint) -> Result<u16> {
    u16::try_from(id).map_err(|_| invalid("the id of an active message is at most 65535"))
}

/// Every handler gets whole messages and may keep their data, whatever its flags.
pub(crate) unsafe fn set_handler(worker: ucp_worker_h, id: u16, handler: Handler) {
    let entered = (*worker).enter();
    let handlers = &mut entered.state().handlers;
    handlers.resize(handlers.len().max(usize::from(id) + 1), None);
    handlers[usize::from(id)] = Some(handler);
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_worker_set_am_recv_handler(
    worker: ucp_worker_h,
    param: *const ucp_am_handler_param_t,
) -> ucs_status_t {
    status(|| {
        let id = given!(param.id if UCP_AM_HANDLER_PARAM_FIELD_ID);
        let callback = given!(param.cb if UCP_AM_HANDLER_PARAM_FIELD_CB);
        let (id, callback) =
            id.zip(callback).ok_or_else(|| invalid("a handler needs `id` and `cb`"))?;
        let arg = given!(param.arg if UCP_AM_HANDLER_PARAM_FIELD_ARG).unwrap_or_default();
        set_handler(worker, message_id(id)?, Handler::Current(callback, arg));
        Ok(())
    })
}

/// The header is always copied.
#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_am_send_nbx(
    ep: ucp_ep_h,
    id: c_uint,
    header: *const c_void,
    header_len: usize,
    buffer: *const c_void,
    count: usize,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    let given = Param::new(param);
    if header_len == 0
        && !given.has_flag(UCP_AM_SEND_FLAG_RNDV)
        && let Ok(id) = u16::try_from(id)
        && let Some(bytes) = given.immediate_span(buffer, count)
        && let Some(mut state) = (*(*ep).worker).unshared()
        && state.core.try_am_send((*ep).id, id, flags(given), bytes)
    {
        return ptr::null_mut();
    }
    send(ep, id, header, header_len, buffer, count, param)
}

#[inline(always)]
unsafe fn flags(param: Param) -> u16 {
    if param.has_flag(UCP_AM_SEND_FLAG_REPLY) { WANTS_REPLY } else { 0 }
}

#[inline(never)]
unsafe fn send(
    ep: ucp_ep_h,
    id: c_uint,
    header: *const c_void,
    header_len: usize,
    buffer: *const c_void,
    count: usize,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    status_ptr(|| {
        let param = Param::new(param);
        let mode = match [UCP_AM_SEND_FLAG_EAGER, UCP_AM_SEND_FLAG_RNDV]
            .map(|flag| param.has_flag(flag))
        {
            [false, false] => SendMode::Auto,
            [true, false] => SendMode::Eager,
            [false, true] => SendMode::Rendezvous,
            [true, true] => return Err(invalid("a message is either eager or sent by rendezvous")),
        };
        let header =
            ActiveHeader::new(message_id(id)?, flags(param), array(header.cast(), header_len));
        let data = data(buffer, count, param, Use::Source)?;
        (*ep).enter().submit(param, Kind::Send, |core| core.am_send((*ep).id, header, data, mode))
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_am_recv_data_nbx(
    worker: ucp_worker_h,
    lent: *mut c_void,
    buffer: *mut c_void,
    count: usize,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    status_ptr(|| {
        let (entered, descriptor, mut param) =
            ((*worker).enter(), Descriptor::of(lent), Param::new(param));
        let Descriptor { message, is_rendezvous, is_in_handler, is_used } = *descriptor;
        if is_used {
            return Err(invalid("the data of this message has been received or released already"));
        }
        if is_rendezvous && param.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
            return Err(Status::NoResource.into());
        }
        // The message is ours from here on, even if the call fails.
        let data = data(buffer, count, param, Use::Destination)
            .inspect_err(|_| Descriptor::release(&entered, lent))?;
        (*descriptor).is_used = true;
        if is_rendezvous && count > 0 {
            // Programs count on it, though we may be able to copy the data at once.
            param = param.always_with_request();
        }
        entered.submit(param, Kind::DataReceive, |core| {
            if is_in_handler {
                core.copy_message(message, data)
            } else {
                core.recv_message(message, data)
            }
        })
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_am_data_release(worker: ucp_worker_h, data: *mut c_void) {
    Descriptor::release(&(*worker).enter(), data);
}
