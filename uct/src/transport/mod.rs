//! The transports, and the contract between each of them and the core.
//!
//! To add one, give it a row in `rucx_ucs::config::TransportInfo`'s table, a folder here, and an
//! entry in `COMPONENTS`.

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

#[cfg(test)]
mod tests {
    use rucx_ucs::config::TransportInfo;

    #[test]
    fn every_transport_of_the_table_has_one_component() {
        let implemented = super::COMPONENTS.iter().flat_map(|it| it.transports).copied();
        let named = TransportInfo::all().iter().map(TransportInfo::name);
        assert_eq!(Vec::from_iter(implemented), Vec::from_iter(named));
    }
}
