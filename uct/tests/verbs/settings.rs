//! The settings that concern adapters.

use rucx_testkit::require_rdma;
use rucx_uct::{AtomicOp, Capabilities, Config, InterfaceOptions, Result, Status, Width};

use crate::side::{RECORDED, Side, drive};

fn side(port: &str, name: &str, value: &str) -> Result<Side> {
    Side::open(Config::default().with(name, value)?, InterfaceOptions::new("rc").device(port))
}

#[test]
fn atomics_can_be_turned_off() {
    let [here, there] = require_rdma!().map(|port| side(port, "IB_ATOMICS", "no").unwrap());
    let attributes = here.interface.attributes();
    assert!(attributes.atomics64.is_empty());
    assert!(
        !attributes.capabilities.intersects(Capabilities::ATOMIC_DEVICE | Capabilities::ATOMIC_CPU)
    );
    let (endpoint, word) = (here.connect(there.interface.address()), there.region(vec![0; 8]));
    let error = endpoint.atomic_post(AtomicOp::Add(1), Width::U64, &word.key(), 0).unwrap_err();
    assert_eq!(error.status(), Status::Unsupported);
}

#[test]
fn a_gid_index_is_used_or_refused_with_those_that_exist() {
    let ports = require_rdma!();
    let error = side(ports[0], "IB_GID_INDEX", "255").err().unwrap();
    assert!(
        error.status() == Status::InvalidParam && error.cause().contains("has GIDs [0"),
        "{error:?}"
    );

    // The other side follows, from all the GIDs that it has.
    let (here, there) = (side(ports[0], "IB_GID_INDEX", "0").unwrap(), Side::new("rc", ports[1]));
    let endpoint = here.connect(there.interface.address());
    endpoint.am_short(RECORDED, 0, &[]).unwrap();
    drive(&[&here, &there], "the message", || there.messages() == 1);
}

#[test]
fn naming_only_an_adapter_leaves_the_control_connection_every_route() {
    let [port, _] = require_rdma!();
    let (named, any) = (side(port, "NET_DEVICES", port).unwrap(), Side::new("rc", port));
    assert_eq!(
        named.interface.attributes().device_address_len,
        any.interface.attributes().device_address_len
    );
}
