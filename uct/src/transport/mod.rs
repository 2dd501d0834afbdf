//! The transports, and the contract between each of them and the core.
//!
//! To add one, give it a module here and a row in `rucx_ucs::transport_table!`.

mod contract;
#[cfg(fuzzing)]
pub(crate) mod fuzzing;
mod ib;
mod loopback;
mod per_endpoint;
mod rc;
mod shm;
mod tcp;
mod ud;

pub(crate) use contract::{
    Arrival, Component, Current, Domain, Events, Opened, Phase, Pieces, Remote, Report, Setup,
    Transport, unsupported,
};
pub(crate) use per_endpoint::PerEndpoint;

/// Makes a component of each transport with domains of its own, and one of all those on RDMA.
macro_rules! components {
    ([$($module:ident $name:literal $_ucx:tt)*] [$($rdma:ident $rdma_name:literal $_rdma_ucx:tt)*]) => {
        &[
            $(Component { transports: &[$name], discover: $module::discover },)*
            Component {
                transports: &[$($rdma_name),*],
                discover: |services| {
                    ib::discover(services, &[$(($rdma_name, $rdma::open, $rdma::attributes)),*])
                },
            },
        ]
    };
}

pub(crate) const COMPONENTS: &[Component] = rucx_ucs::transport_table!(components);
