//! What every transport must do, written once and run on each across real processes.
//!
//! A transport is one line at the end of this file: its name, any settings, and the groups of
//! tests that its capabilities call for. A test checks that the line leaves none out.
#![allow(unsafe_code, reason = "the zero-copy operations of `Core` are unsafe")]

mod atomics;
mod attributes;
mod connections;
mod costs;
mod failure;
mod handles;
mod harness;
mod hosts;
mod immediates;
mod messages;
mod rma;
mod signalling;

#[global_allocator]
static ALLOCATOR: rucx_testkit::CountingAllocator = rucx_testkit::CountingAllocator;

/// Defines a macro that makes a `#[test]` of each of a module's functions, for one transport.
macro_rules! group {
    ($module:ident: $($test:ident),* $(,)?) => {
        macro_rules! tests {
            () => {$(
                #[test]
                fn $test() {
                    if CASE.needs_rdma() {
                        rucx_testkit::require_rdma!();
                    }
                    crate::$module::$test(CASE);
                }
            )*};
        }
        pub(crate) use tests;
    };
}
use group;

macro_rules! conformance {
    ($($name:ident = $case:literal: $($group:ident)*;)*) => {
        $(mod $name {
            const CASE: crate::harness::Case<'_> =
                crate::harness::Case { spec: $case, groups: &[$(stringify!($group)),*] };

            crate::attributes::tests!();
            crate::messages::tests!();
            crate::handles::tests!();
            crate::costs::tests!();
            $(crate::$group::tests!();)*
        })*

        #[test]
        fn every_transport_has_a_line() {
            for name in rucx_ucs::config::TransportInfo::all().iter().map(|it| it.name()) {
                assert!([$($case),*].contains(&name), "{name} is not in the suite");
            }
        }
    };
}

conformance! {
    loopback = "self": rma atomics immediates;
    shm = "shm": connections failure rma atomics immediates signalling;
    tcp = "tcp": connections failure rma atomics immediates signalling;
    rc = "rc": connections failure rma atomics immediates signalling;
    rc_without_atomics = "rc IB_ATOMICS=no": connections failure rma immediates signalling;
    ud = "ud": connections failure;
}
