//! `libucp.so.0`: the UCP API of UCX 1.23, as a thin layer over [`rucx_ucp::raw`].
//!
//! ```sh
//! cargo xtask dist --prefix ~/rucx
//! ~/rucx/bin/rucx exec -- ucx_perftest -l -t tag_lat
//! ```
//!
//! UCX's headers document each function. Where they are silent it does what UCX does, as the C
//! programs in `tests/c` check on both libraries.
//!
//! # Safety
//!
//! Every `unsafe fn` here has one contract, which is the headers': handles are live and came from
//! this library, pointers are valid for what the header says, and a worker is used as its thread
//! mode allows. A caller's structure may be shorter than ours, so none is ever borrowed or copied
//! whole: fields are reached one by one, under their mask.
#![allow(unsafe_code, unsafe_op_in_unsafe_fn, reason = "one contract covers it all; see above")]

#[macro_use]
mod boundary;

mod active;
#[allow(dead_code, improper_ctypes, nonstandard_style, unreachable_pub, unused_imports)]
#[allow(clashing_extern_declarations, private_interfaces, clippy::all)]
#[rustfmt::skip]
mod bindings;
mod compat;
mod config;
mod context;
mod datatype;
mod device;
mod endpoint;
mod gpu;
mod idle;
mod key;
mod libucs;
mod listener;
mod memory;
mod operation;
mod registrations;
mod request;
mod rma;
mod rocm;
mod sgl;
mod state;
mod stream;
mod tag;
#[cfg(test)]
mod tests;
mod usage;
mod variadic;
mod wakeup;
mod worker;

/// What the headers' opaque types are here.
mod handles {
    pub(crate) use rucx_ucp::Config as ucp_config;
    pub(crate) use rucx_ucp::raw::ConnectionRequest as ucp_conn_request;

    pub(crate) use crate::context::Context as ucp_context;
    pub(crate) use crate::key::Key as ucp_rkey;
    pub(crate) use crate::listener::Listener as ucp_listener;
    pub(crate) use crate::memory::Memory as ucp_mem;
    pub(crate) use crate::state::endpoint::Endpoint as ucp_ep;
    pub(crate) use crate::state::worker::Worker as ucp_worker;
}
