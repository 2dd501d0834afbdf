//! Endpoints: making, asking about, flushing and closing them, and their error handlers.

use std::ffi::{CString, c_char};

use rucx_ucp::raw::{Core, Outcome, Posted};
use rucx_ucp::{ConnectOptions, EndpointId, EndpointInfo, Error, Result, Status};

use crate::bindings::*;
use crate::boundary::{
    code, entity_name, invalid, print_report, read_address, status, status_ptr, text,
};
use crate::context::ucx_name;
use crate::listener::{read_socket_address, socket_address};
use crate::operation::Param;
use crate::state::endpoint::Endpoint;
use crate::state::request::Kind;
use crate::state::worker::Entered;

impl Endpoint {
    #[inline(always)]
    pub(crate) unsafe fn enter<'a>(&self) -> Entered<'a> {
        (*self.worker).enter()
    }

    unsafe fn info(&self) -> Result<EndpointInfo> {
        self.enter().state().core.endpoint_info(self.id)
    }

    unsafe fn apply_params(&self, params: *const ucp_ep_params_t) {
        self.is_owned.set(true);
        if let Some(handler) = given!(params.err_handler if UCP_EP_PARAM_FIELD_ERR_HANDLER) {
            self.handler.set(Some(handler));
        }
        if let Some(user_data) = given!(params.user_data if UCP_EP_PARAM_FIELD_USER_DATA) {
            self.user_data.set(user_data);
            // UCX keeps the two in one place, and its own example counts on that.
            self.handler
                .update(|it| it.map(|handler| ucp_err_handler_t { arg: user_data, ..handler }));
        }
        if let Some(name) = given!(params.name if UCP_EP_PARAM_FIELD_NAME) {
            self.texts.borrow_mut().get_or_insert_default().name = text(name);
        }
    }

    fn name(&self) -> String {
        let name = self.texts.borrow().as_ref().and_then(|texts| texts.name.clone());
        name.unwrap_or_else(|| format!("{self:p}"))
    }

    fn intern(&self, text: &str) -> *const c_char {
        let mut texts = self.texts.borrow_mut();
        let strings = &mut texts.get_or_insert_default().strings;
        let known = strings.iter().position(|string| string.as_bytes() == text.as_bytes());
        let index = known.unwrap_or_else(|| {
            strings.push(CString::new(text).unwrap_or_default());
            strings.len() - 1
        });
        strings[index].as_ptr()
    }
}

/// Tells the program that a connection has ended.
pub(crate) unsafe fn on_disconnected(entered: &Entered<'_>, id: EndpointId, error: &Error) {
    let Some(ep) = entered.state().endpoints.get(id) else { return };
    entered.state().endpoints.mark_disconnected(id);
    // In the default mode, programs end without waiting for each other.
    let has_left = error.status() == Status::NotConnected && !(*ep).handles_failure.get();
    (*ep).handles_failure.set(true);
    match (*ep).handler.get() {
        _ if has_left => {}
        Some(ucp_err_handler_t { cb: Some(callback), arg }) => {
            // The handler gets a status alone, which does not say why a peer cannot be reached.
            if error.status() == Status::Unreachable {
                tracing::warn!("endpoint {} has failed: {error}", (*ep).name());
            } else {
                tracing::info!("endpoint {} has ended: {error}", (*ep).name());
            }
            callback(arg, ep, code(error));
        }
        _ if code(error) == UCS_ERR_CONNECTION_RESET => {
            tracing::info!("endpoint {} has ended: {error}", (*ep).name())
        }
        _ => tracing::error!("endpoint {} has failed: {error}", (*ep).name()),
    }
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_ep_create(
    worker: ucp_worker_h,
    params: *const ucp_ep_params_t,
    ep: *mut ucp_ep_h,
) -> ucs_status_t {
    status(|| {
        let entered = (*worker).enter();
        let mut state = entered.state();
        let flags = given!(params.flags if UCP_EP_PARAM_FIELD_FLAGS).unwrap_or(0);
        let mode = given!(params.err_mode if UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE);
        let is_recoverable = mode.is_some_and(|mode| mode != UCP_ERR_HANDLING_MODE_NONE);
        let options = ConnectOptions::new().outlast_outages(!is_recoverable);
        let mut handles_failure = true;
        let id = if flags & UCP_EP_PARAMS_FLAGS_CLIENT_SERVER != 0 {
            let client_id =
                (flags & UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID != 0).then_some((*worker).client_id);
            dial(&mut state.core, params, options, client_id)?
        } else if let Some(request) = given!(params.conn_request if UCP_EP_PARAM_FIELD_CONN_REQUEST)
        {
            state.core.accept(Box::from_raw(request).outlast_outages(!is_recoverable))?
        } else if let Some(address) = given!(params.address if UCP_EP_PARAM_FIELD_REMOTE_ADDRESS) {
            handles_failure = is_recoverable;
            let options = options.no_loopback(flags & UCP_EP_PARAMS_FLAGS_NO_LOOPBACK != 0);
            // A lazy endpoint could not report its peer's failure, so these connect at once.
            if handles_failure || has_handler(params) {
                state.core.connect(&read_address(address)?, &options)?
            } else {
                state.core.connect_lazily(&read_address(address)?, &options)?
            }
        } else {
            return Err(invalid(
                "an endpoint needs an address, a socket address or a connection request",
            ));
        };
        state.wake_sleepers();
        let handle = state.endpoints.get_or_make(worker, id);
        (*handle).handles_failure.set(handles_failure);
        (*handle).apply_params(params);
        ep.write(handle);
        Ok(())
    })
}

unsafe fn has_handler(params: *const ucp_ep_params_t) -> bool {
    given!(params.err_handler if UCP_EP_PARAM_FIELD_ERR_HANDLER).is_some_and(|it| it.cb.is_some())
}

unsafe fn dial(
    core: &mut Core,
    params: *const ucp_ep_params_t,
    options: ConnectOptions,
    client_id: Option<u64>,
) -> Result<EndpointId> {
    let server = given!(params.sockaddr if UCP_EP_PARAM_FIELD_SOCK_ADDR);
    let server = read_socket_address(server.ok_or_else(|| invalid("a client needs `sockaddr`"))?)?;
    let mut options = options.private_data(client_id.unwrap_or(0).to_le_bytes());
    if let Some(local) = given!(params.local_sockaddr if UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR) {
        options = options.local_addr(read_socket_address(local)?);
    }
    core.dial(&server.to_string(), &options)
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_ep_modify_nb(
    ep: ucp_ep_h,
    params: *const ucp_ep_params_t,
) -> ucs_status_ptr_t {
    status_ptr(|| {
        let fixed = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
            | UCP_EP_PARAM_FIELD_SOCK_ADDR
            | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE;
        if (*params).field_mask & u64::from(fixed) != 0 {
            return Err(invalid("an endpoint's peer and error mode cannot change"));
        }
        let entered = (*ep).enter();
        (*ep).apply_params(params);
        if has_handler(params) {
            let mut state = entered.state();
            state.core.dial_now((*ep).id);
            state.wake_sleepers();
        }
        Ok(std::ptr::null_mut())
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_ep_close_nbx(
    ep: ucp_ep_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    status_ptr(|| {
        let (entered, id, param) = ((*ep).enter(), (*ep).id, Param::new(param));
        let is_forced = param.has_flag(UCP_EP_CLOSE_FLAG_FORCE);
        let mut state = entered.state();
        state.endpoints.free(id);
        let posted = if is_forced {
            state.core.abort(id);
            Ok(Posted::Done(Outcome::default()))
        } else {
            // UCX's close waits for no receive, and `MPI_Finalize` counts on that.
            state.core.hand_over_unmatched(id);
            state.core.close(id)
        };
        state.wake_sleepers();
        drop(state);
        // Programs free what their operations use as soon as the close is over.
        if !matches!(posted, Ok(Posted::Pending(_))) {
            entered.complete_requests(entered.state());
        }
        entered.submit(param.may_queue(), Kind::Send, |_| posted)
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_ep_query(
    ep: ucp_ep_h,
    attr: *mut ucp_ep_attr_t,
) -> ucs_status_t {
    let sockets = UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR | UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR;
    let mut lacks_sockets = false;
    let answered = status(|| {
        let (_entered, ep) = ((*ep).enter(), &*ep);
        answer!(attr.name if UCP_EP_ATTR_FIELD_NAME => entity_name(&ep.name()));
        answer!(attr.user_data if UCP_EP_ATTR_FIELD_USER_DATA => ep.user_data.get());
        if (*attr).field_mask & u64::from(sockets) != 0 {
            let ends = ep.info()?.sockets;
            lacks_sockets = ends.is_none();
            if let Some((local, remote)) = ends {
                answer!(attr.local_sockaddr if UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR => socket_address(local));
                answer!(attr.remote_sockaddr if UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR => socket_address(remote));
            }
        }
        if let Some(list) = given!(attr.transports if UCP_EP_ATTR_FIELD_TRANSPORTS) {
            let mut paths = ep.info()?.paths;
            paths.truncate(list.num_entries as usize);
            for (index, path) in paths.iter().enumerate() {
                // An entry is these two pointers, or as many of them as the program knows of.
                let names = [ucx_name(path.resource.transport), &path.resource.device]
                    .map(|name| ep.intern(name));
                let entry = list.entries.byte_add(index * list.entry_size).cast::<*const c_char>();
                entry.copy_from(
                    names.as_ptr(),
                    names.len().min(list.entry_size / size_of::<usize>()),
                );
            }
            (*attr).transports.num_entries = paths.len() as u32;
        }
        Ok(())
    });
    if lacks_sockets { UCS_ERR_NOT_CONNECTED } else { answered }
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_ep_print_info(ep: ucp_ep_h, stream: *mut libc::FILE) {
    let _entered = (*ep).enter();
    let body = (*ep).info().map_or_else(
        |error| error.to_string(),
        |info| format!("as UCX calls it: {}\n{info}", ucx_name(info.transport.unwrap_or("none"))),
    );
    print_report(stream, &format!("UCP endpoint {}", (*ep).name()), &body);
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_ep_evaluate_perf(
    ep: ucp_ep_h,
    param: *const ucp_ep_evaluate_perf_param_t,
    attr: *mut ucp_ep_evaluate_perf_attr_t,
) -> ucs_status_t {
    status(|| {
        let len = given!(param.message_size if UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE)
            .ok_or_else(|| invalid("an estimate needs `message_size`"))?;
        answer!(attr.estimated_time if UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME => (*ep).info()?.estimate(len).as_secs_f64());
        Ok(())
    })
}
