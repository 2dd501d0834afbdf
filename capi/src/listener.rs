//! Listeners, their connection requests, and C's socket addresses.

use std::net::SocketAddr;

use nix::sys::socket::{SockaddrIn, SockaddrIn6, SockaddrLike, SockaddrStorage};
use rucx_ucp::Result;
use rucx_ucp::raw::{ConnectionRequest, ListenerId};

use crate::bindings::*;
use crate::boundary::{into_handle, invalid, report, status};
use crate::state::worker::Entered;

pub(crate) struct Listener {
    worker: ucp_worker_h,
    id: ListenerId,
    address: SocketAddr,
    handler: Handler,
}

#[derive(Clone, Copy)]
enum Handler {
    /// The program accepts or rejects each connection request.
    Request(ucp_listener_conn_handler_t),
    /// Every connection request is accepted.
    Accept(ucp_listener_accept_handler_t),
}

pub(crate) unsafe fn read_socket_address(address: ucs_sock_addr_t) -> Result<SocketAddr> {
    // Programs often give the size of a `sockaddr_storage`, or of a bare `sockaddr`.
    match address.addr.as_ref().map(|start| start.sa_family.into()) {
        Some(libc::AF_INET) => {
            Ok(SockaddrIn::from(address.addr.cast::<libc::sockaddr_in>().read_unaligned()).into())
        }
        Some(libc::AF_INET6) => {
            Ok(SockaddrIn6::from(address.addr.cast::<libc::sockaddr_in6>().read_unaligned()).into())
        }
        _ => Err(invalid("a socket address must be IPv4 or IPv6")),
    }
}

pub(crate) fn socket_address(address: SocketAddr) -> libc::sockaddr_storage {
    let address = SockaddrStorage::from(address);
    // SAFETY: all zeros is a `sockaddr_storage`, which has room for any address.
    unsafe {
        let mut storage: libc::sockaddr_storage = std::mem::zeroed();
        (&raw mut storage).cast::<u8>().copy_from(address.as_ptr().cast(), address.len() as usize);
        storage
    }
}

/// Passes a connection request to the listener's handler.
pub(crate) unsafe fn on_connection_request(entered: &Entered<'_>, request: ConnectionRequest) {
    let Some(listener) = entered.state().listeners.get(&request.listener()).copied() else {
        return;
    };
    match (*listener).handler {
        Handler::Request(ucp_listener_conn_handler_t { cb: Some(callback), arg }) => {
            callback(into_handle(request), arg)
        }
        Handler::Accept(ucp_listener_accept_handler_t { cb: Some(callback), arg }) => {
            let accepted = entered.state().core.accept(request.outlast_outages(true));
            let worker = entered.worker.handle();
            match accepted.map(|id| entered.state().endpoints.get_or_make(worker, id)) {
                Ok(ep) => {
                    (*ep).handles_failure.set(true);
                    (*ep).is_owned.set(true);
                    callback(ep, arg);
                }
                Err(error) => _ = report(&error),
            }
        }
        _ => request.reject("the listener has no handler"),
    }
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_listener_create(
    worker: ucp_worker_h,
    params: *const ucp_listener_params_t,
    listener: *mut ucp_listener_h,
) -> ucs_status_t {
    status(|| {
        let address = given!(params.sockaddr if UCP_LISTENER_PARAM_FIELD_SOCK_ADDR);
        let address =
            read_socket_address(address.ok_or_else(|| invalid("a listener needs `sockaddr`"))?)?;
        let on_request = given!(params.conn_handler if UCP_LISTENER_PARAM_FIELD_CONN_HANDLER);
        let on_accept = given!(params.accept_handler if UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER);
        let handler = (on_request.map(Handler::Request).xor(on_accept.map(Handler::Accept)))
            .ok_or_else(|| invalid("a listener needs either `conn_handler` or `accept_handler`"))?;
        let entered = (*worker).enter();
        let mut state = entered.state();
        let (id, address) = state.core.listen(address)?;
        listener.write(into_handle(Listener { worker, id, address, handler }));
        state.listeners.insert(id, *listener);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_listener_destroy(listener: ucp_listener_h) {
    let entered = (*(*listener).worker).enter();
    let (mut state, listener) = (entered.state(), Box::from_raw(listener));
    state.listeners.remove(&listener.id);
    state.core.stop_listening(listener.id);
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_listener_query(
    listener: ucp_listener_h,
    attr: *mut ucp_listener_attr_t,
) -> ucs_status_t {
    answer!(attr.sockaddr if UCP_LISTENER_ATTR_FIELD_SOCKADDR => socket_address((*listener).address));
    UCS_OK
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_listener_reject(
    _: ucp_listener_h,
    request: ucp_conn_request_h,
) -> ucs_status_t {
    Box::from_raw(request).reject("the server rejected the connection");
    UCS_OK
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_conn_request_query(
    request: ucp_conn_request_h,
    attr: *mut ucp_conn_request_attr_t,
) -> ucs_status_t {
    let client_id = (*request).private_data().try_into().map_or(0, u64::from_le_bytes);
    answer!(attr.client_address if UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR => socket_address((*request).peer_addr()));
    answer!(attr.client_id if UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID => client_id);
    UCS_OK
}
