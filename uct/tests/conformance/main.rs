//! What every transport must do, written once and run on each across real processes.
//!
//! Each transport of `rucx_ucs::transport_table!` runs every group of tests, unless `conformance!`
//! names it as lacking a capability. A test checks its groups against its attributes.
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

/// Makes a module of the tests for one case: a transport and any settings.
macro_rules! case {
    ($module:ident = $case:literal: $($group:ident)*) => {
        mod $module {
            const CASE: crate::harness::Case<'_> =
                crate::harness::Case { spec: $case, groups: &[$(stringify!($group)),*] };

            crate::attributes::tests!();
            crate::messages::tests!();
            crate::handles::tests!();
            crate::costs::tests!();
            $(crate::$group::tests!();)*
        }
    };
}

macro_rules! conformance {
    ($([$($module:ident $name:literal $_ucx:tt)*])*) => {
        $($(conformance!($module $name);)*)*
    };
    (loopback $name:literal) => {
        case!(loopback = $name: rma atomics immediates);
    };
    (ud $name:literal) => {
        case!(ud = $name: connections failure);
    };
    ($module:ident $name:literal) => {
        case!($module = $name: connections failure rma atomics immediates signalling);
    };
}

rucx_ucs::transport_table!(conformance);
case!(rc_without_atomics = "rc IB_ATOMICS=no": connections failure rma immediates signalling);
