//! Situations that users run into, each written once and run on every layer and transport.
//!
//! A case is a layer, a transport and any settings, such as `ucp tcp FAILURE_TIMEOUT=2s`. The test
//! process only coordinates: each side is a [`peer::Peer`], a child process that runs that layer.

mod access;
mod containers;
mod contract;
mod crashes;
mod forks;
mod host_program;
mod layers;
mod limits;
mod networks;
mod outages;
mod peer;
mod relayed;
mod sites;
mod timeouts;

/// Makes a `#[test]` of each function for each case of a set, in a sandbox unless it needs RDMA.
macro_rules! run {
    // Each RDMA case takes ten seconds in the guest, so a test names the few that it needs.
    (everywhere $(and $($rdma:ident)+)?: $($test:ident),* $(,)?) => {
        crate::run!([uct_shm uct_tcp ucp_shm ucp_tcp ucc_shm ucc_tcp xfer_shm xfer_tcp
            bootstrap_tcp $($($rdma)+)?]: $($test),*);
    };
    (over_tcp: $($test:ident),* $(,)?) => {
        crate::run!([uct_tcp ucp_tcp ucc_tcp xfer_tcp bootstrap_tcp]: $($test),*);
    };
    // The layers that choose a transport themselves.
    (by_default: $($test:ident),* $(,)?) => {
        crate::run!([ucp_all ucc_all xfer_all]: $($test),*);
    };
    (@one $test:ident [$($case:ident)*]) => {
        mod $test {$(
            #[test]
            fn $case() {
                let case = stringify!($case).replace('_', " ");
                if crate::layers::needs_rdma(&case) {
                    rucx_testkit::require_rdma!();
                    super::$test(&case);
                } else {
                    rucx_testkit::sandbox(case, |case| super::$test(&case));
                }
            }
        )*}
    };
    ($cases:tt: $($test:ident),* $(,)?) => {
        $(crate::run!(@one $test $cases);)*
    };
}
use run;
