//! The transports, and the contract between each of them and the core.
//!
//! To add one: a folder here, and a line in `COMPONENTS`.

mod contract;
#[cfg(fuzzing)]
pub(crate) mod fuzzing;
mod ib;
mod loopback;
mod per_endpoint;
mod rc;
mod shm;
#[cfg(feature = "simulation")]
pub mod simulation;
mod tcp;
mod ud;

pub(crate) use contract::{
    Arrival, Component, Current, Domain, Events, Opened, Phase, Pieces, Remote, Report, Setup,
    Transport, unsupported,
};
pub(crate) use per_endpoint::PerEndpoint;

pub(crate) const COMPONENTS: &[Component] = &[
    Component { transports: &["self"], discover: loopback::discover },
    Component { transports: &["shm"], discover: shm::discover },
    Component { transports: &["tcp"], discover: tcp::discover },
    Component {
        transports: &["rc", "ud"],
        discover: |services| {
            ib::discover(
                services,
                &[("rc", rc::open, rc::attributes), ("ud", ud::open, ud::attributes)],
            )
        },
    },
];
