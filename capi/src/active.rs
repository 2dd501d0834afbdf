//! Active messages.

use std::ffi::{c_uint, c_void};
use std::ptr;

use rucx_ucp::raw::{ActiveHeader, InPlace, MessageId, MessageInfo, SendMode};
use rucx_ucp::{EndpointId, Result, Status};

use crate::bindings::*;
use crate::boundary::{array, invalid, status, status_ptr};
use crate::datatype::Use;
use crate::operation::{Param, data, post_buffer, post_inline};
use crate::state::am_handler::{Handler, Transient};
use crate::state::request::Kind;
use crate::state::worker::Entered;

/// Travels with a message whose handler is to get an endpoint to reply on.
const WANTS_REPLY: u16 = 1;

/// What a handler is told besides the message's bytes.
#[inline(always)]
unsafe fn recv_param(
    entered: &Entered<'_>,
    endpoint: EndpointId,
    flags: u16,
) -> ucp_am_recv_param_t {
    if flags & WANTS_REPLY == 0 {
        return ucp_am_recv_param_t { recv_attr: 0, reply_ep: ptr::null_mut() };
    }
    let mut state = entered.state();
    let is_closed = state.core.is_connected(endpoint).is_err();
    let reply_ep = state.endpoints.for_reply(entered.worker.handle(), endpoint, is_closed);
    ucp_am_recv_param_t { recv_attr: UCP_AM_RECV_ATTR_FIELD_REPLY_EP.into(), reply_ep }
}

/// Runs the handler of a message that is still in its transport. As in UCX, the data then lacks
/// `UCP_AM_RECV_ATTR_FLAG_DATA`, and cannot be kept.
#[inline(always)]
pub(crate) unsafe fn deliver_in_place(
    entered: &Entered<'_>,
    Transient(callback, arg): Transient,
    message: InPlace,
) {
    let InPlace { endpoint, flags, header, header_len, len, .. } = message;
    let (param, data) =
        (recv_param(entered, endpoint, flags), header.add(header_len).cast_mut().cast());
    let header = if header_len == 0 { ptr::null() } else { header.cast() };
    if callback.is_some_and(|it| {
        it(arg, header, header_len, data, len, &raw const param) == UCS_INPROGRESS
    }) {
        warn_of_kept_data();
    }
}

#[cold]
fn warn_of_kept_data() {
    tracing::error!(
        "a handler has kept data that lacked UCP_AM_RECV_ATTR_FLAG_DATA; set it with UCP_AM_FLAG_PERSISTENT_DATA"
    );
}

/// The header in front of the data pointer that a program gets, which identifies its message.
#[repr(C, packed)]
pub(crate) struct Descriptor {
    message: MessageId,
    is_rendezvous: bool,
    /// Its handler is running, so the header must stay.
    is_in_handler: bool,
    /// The program has received or released the data.
    is_used: bool,
}

impl Descriptor {
    /// Writes the descriptor, and returns the data pointer by which the program names the message.
    pub(crate) unsafe fn write(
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
            state.wake_sleepers();
        }
    }
}

/// Runs a message's handler, and frees the message unless the handler keeps it.
pub(crate) unsafe fn deliver(entered: &Entered<'_>, id: u16, message: MessageId) {
    let state = entered.state();
    let Ok(info) = state.core.message(message) else { return };
    let handler = state.handlers.get(usize::from(id)).copied().flatten();
    drop(state);
    let mut param = recv_param(entered, info.endpoint, info.flags);
    let place =
        if info.data.is_some() { UCP_AM_RECV_ATTR_FLAG_DATA } else { UCP_AM_RECV_ATTR_FLAG_RNDV };
    param.recv_attr |= u64::from(place);

    let data = Descriptor::write(message, &info, true);
    let returned = match handler {
        Some(
            Handler::Persistent(Some(callback), arg)
            | Handler::Transient(Transient(Some(callback), arg)),
        ) => {
            let header = if info.header_len == 0 {
                ptr::null()
            } else {
                info.header.as_ptr().cast_const().cast()
            };
            callback(arg, header, info.header_len, data, info.len, &raw const param)
        }
        Some(Handler::Legacy(Some(callback), arg))
            if info.header_len == 0 && info.data.is_some() =>
        {
            callback(arg, data, info.len, param.reply_ep, UCP_CB_PARAM_FLAG_DATA)
        }
        _ => {
            tracing::warn!("dropping an active message: id {id} has no handler that can take it");
            UCS_ERR_INVALID_PARAM
        }
    };
    let descriptor = Descriptor::of(data);
    match returned {
        UCS_INPROGRESS if !(*descriptor).is_used => (*descriptor).is_in_handler = false,
        UCS_OK.. => entered.state().core.release_message(message),
        code => entered
            .state()
            .core
            .refuse_message(message, Status::from_code(code).unwrap_or(Status::IoError)),
    }
}

#[inline(always)]
fn message_id(id: c_uint) -> Result<u16> {
    u16::try_from(id).map_err(|_| invalid("the id of an active message is at most 65535"))
}

/// Every handler gets whole messages, whatever its flags.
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
        let flags = given!(param.flags if UCP_AM_HANDLER_PARAM_FIELD_FLAGS).unwrap_or(0);
        let needs_copy = flags & UCP_AM_FLAG_PERSISTENT_DATA != 0 || (*worker).aligns_messages;
        let handler = if needs_copy || callback.is_none() {
            Handler::Persistent(callback, arg)
        } else {
            Handler::Transient(Transient(callback, arg))
        };
        set_handler(worker, message_id(id)?, handler);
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
    post_inline(
        (*ep).worker,
        (buffer, count),
        param,
        #[inline(always)]
        |core, bytes| {
            let (id, param) = (u16::try_from(id).ok()?, Param::new(param));
            let header = ActiveHeader::new(id, flags(param), array(header.cast(), header_len));
            (!param.has_flag(UCP_AM_SEND_FLAG_RNDV)).then(
                #[inline(always)]
                || core.am_send_inline((*ep).id, header, bytes),
            )?
        },
    )
    .unwrap_or_else(|| send(ep, id, header, header_len, buffer, count, param))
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
    post_buffer(
        (*ep).worker,
        (buffer, count, Use::Source),
        param,
        Kind::Send,
        #[inline(always)]
        move |core, data| {
            let has = |flag| Param::new(param).has_flag(flag);
            let mode = match (has(UCP_AM_SEND_FLAG_EAGER), has(UCP_AM_SEND_FLAG_RNDV)) {
                (false, false) => SendMode::Auto,
                (true, false) => SendMode::Eager,
                (false, true) => SendMode::Rendezvous,
                (true, true) => {
                    return Err(invalid("a message is either eager or sent by rendezvous"));
                }
            };
            let flags = flags(Param::new(param));
            let header =
                ActiveHeader::new(message_id(id)?, flags, array(header.cast(), header_len));
            core.am_send((*ep).id, header, data, mode)
        },
    )
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_am_recv_data_nbx(
    worker: ucp_worker_h,
    data_desc: *mut c_void,
    buffer: *mut c_void,
    count: usize,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    status_ptr(|| {
        let (entered, descriptor, mut param) =
            ((*worker).enter(), Descriptor::of(data_desc), Param::new(param));
        let Descriptor { message, is_rendezvous, is_in_handler, is_used } = *descriptor;
        if is_used {
            return Err(invalid("the data of this message has been received or released already"));
        }
        if is_rendezvous && param.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
            return Err(Status::NoResource.into());
        }
        // The message is ours from here on, even if the call fails.
        let data = data(buffer, count, param, Use::Destination)
            .inspect_err(|_| Descriptor::release(&entered, data_desc))?;
        (*descriptor).is_used = true;
        if is_rendezvous && count > 0 {
            // Programs expect a request for a rendezvous, even if the data can be copied at once.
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
