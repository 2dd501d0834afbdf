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
            crate::on_every_transport!(@each [shm "shm" tcp "tcp" rc "rc" ud "ud"] [$($test)*]);
        }
    };
    ($($test:ident),* $(,)?) => {
        crate::on_every_transport!(@each [loopback "self" shm "shm" tcp "tcp" rc "rc" ud "ud"] [$($test)*]);
    };
    (@each [$($module:ident $name:literal)*] $tests:tt) => {
        $(crate::on_every_transport!(@one $module $name $tests);)*
    };
    (@one $module:ident $name:literal [$($test:ident)*]) => {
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
use on_every_transport;
