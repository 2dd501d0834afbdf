//! The engine's promises, on every protocol.

mod callbacks;
mod callers;
mod connections;
mod devices;
mod faults;
mod harness;
mod memory;
mod names;
mod notifications;
mod ordering;
mod transfers;

/// Runs each named function, which takes a [`harness::Setup`], once per protocol.
macro_rules! on_every_protocol {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use rucx_xfer::Protocol;

            use crate::harness::Setup;

            #[test]
            fn shm() {
                super::$test(Setup::new(Protocol::Shm, None));
            }

            #[test]
            fn tcp() {
                super::$test(Setup::new(Protocol::Tcp, None));
            }

            #[test]
            fn rc() {
                super::$test(Setup::new(Protocol::RoceHost, Some(rucx_testkit::require_rdma!())));
            }
        }
    )*};
}
use on_every_protocol;
