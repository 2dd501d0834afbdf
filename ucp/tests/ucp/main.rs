//! What ucp promises, written once and run over every transport.
#![allow(unsafe_code, reason = "registering foreign memory is unsafe")]

mod active;
mod adapters;
mod cancel;
mod closing;
mod connections;
mod costs;
mod delivery;
mod device_ipc;
mod device_order;
mod devices;
mod failure;
mod flood;
mod futures;
mod harness;
mod hosts;
mod logging;
mod model;
mod ordering;
mod passive;
mod registration;
mod rma;
mod scale;
mod streams;
mod tags;
mod threads;
mod unwinding;

#[global_allocator]
static ALLOCATOR: rucx_testkit::CountingAllocator = rucx_testkit::CountingAllocator;

/// Makes a `#[test]` of each function for each transport. `connections:` leaves `self` out.
macro_rules! on_every_transport {
    (connections: $($test:ident),* $(,)?) => {
        mod connected {
            use super::*;
            rucx_ucs::transport_table!(crate::transport_modules, (connections $($test)*));
        }
    };
    ($($test:ident),* $(,)?) => {
        rucx_ucs::transport_table!(crate::transport_modules, (all $($test)*));
    };
}
use on_every_transport;

/// Makes a module of the tests for each row of the table.
macro_rules! transport_modules {
    ($tests:tt: $([$($module:ident $name:literal $_ucx:tt)*])*) => {
        $($(crate::transport_modules!($module $name $tests);)*)*
    };
    (loopback $name:literal (connections $($test:ident)*)) => {};
    ($module:ident $name:literal ($_scope:ident $($test:ident)*)) => {
        mod $module {$(
            #[test]
            fn $test() {
                if crate::harness::needs_rdma($name) {
                    rucx_testkit::require_rdma!();
                }
                super::$test($name);
            }
        )*}
    };
}
use transport_modules;
