//! What an interface says about itself is true, and what it cannot use is refused with a reason.

use rucx_uct::*;

use crate::harness::{Case, Pair, Side, assert_fails};

crate::group!(attributes:
    the_suite_covers_every_capability,
    limits_and_lengths_agree_with_capabilities,
    what_it_lacks_is_refused,
    an_unknown_transport_or_device_lists_those_that_exist,
    a_damaged_or_foreign_address_is_refused,
);

pub(crate) fn the_suite_covers_every_capability(case: Case<'_>) {
    let side = Side::open(case, 0);
    let has_peers = side.has(Capabilities::PEER_FAILURE);
    let has_atomics = !(side.attributes.atomics32 | side.attributes.atomics64).is_empty();
    let has_immediates = side.has(Capabilities::PUT_IMMEDIATE);
    let has_rma = side
        .attributes
        .capabilities
        .iter_names()
        .any(|(name, _)| name.starts_with("PUT") || name.starts_with("GET"));
    let groups = [
        ("connections", has_peers),
        ("failure", has_peers),
        ("rma", has_rma),
        ("atomics", has_atomics),
        ("immediates", has_immediates),
        ("signalling", has_peers && (has_atomics || has_immediates)),
    ];
    let called_for: Vec<_> = groups.iter().filter(|group| group.1).map(|group| group.0).collect();
    assert_eq!(case.groups, called_for);
    assert_eq!(has_peers, case.transport() != "self");
}

pub(crate) fn limits_and_lengths_agree_with_capabilities(case: Case<'_>) {
    use Capabilities as C;
    let mut side = Side::open(case, 0);
    let attributes = side.attributes.clone();
    for (limits, [short, bcopy, zcopy]) in [
        (attributes.am, [C::AM_SHORT, C::AM_BCOPY, C::AM_ZCOPY]),
        (attributes.put, [C::PUT_SHORT, C::PUT_BCOPY, C::PUT_ZCOPY]),
        (attributes.get, [C::GET_SHORT, C::GET_BCOPY, C::GET_ZCOPY]),
    ] {
        let offered = [limits.max_short > 0, limits.max_bcopy > 0, limits.max_zcopy > 0];
        assert_eq!(offered, [short, bcopy, zcopy].map(|form| side.has(form)), "{limits:?}");
        if side.has(zcopy) {
            assert!(limits.min_zcopy <= limits.max_zcopy && limits.max_iov > 0, "{limits:?}");
            assert!(limits.alignment.is_power_of_two() && limits.mtu > 0, "{limits:?}");
        }
    }
    assert!(side.has(C::AM_SHORT | C::AM_BCOPY | C::PENDING | C::EVENTS));
    assert_eq!(attributes.tag, TagLimits::default(), "no transport matches tags");
    let has_atomics = !(attributes.atomics32 | attributes.atomics64).is_empty();
    assert_eq!(has_atomics, attributes.capabilities.intersects(C::ATOMIC_CPU | C::ATOMIC_DEVICE));
    assert!(attributes.bandwidth > 0.0 && attributes.overhead_ns > 0.0);
    assert!(attributes.latency_ns >= 0.0 && attributes.latency_growth_ns >= 0.0);

    assert_eq!(side.address().device_bytes().len(), attributes.device_address_len);
    assert_eq!(side.address().interface_bytes().len(), attributes.interface_address_len);
    let endpoint = side.core.create_endpoint(side.interface);
    assert_eq!(endpoint.is_ok(), side.has(C::CONNECT_TO_ENDPOINT));
    let packed = endpoint.map(|endpoint| side.core.endpoint_address(endpoint).unwrap().to_bytes());
    assert_eq!(packed.map_or(0, |bytes| bytes.len()), attributes.endpoint_address_len);

    let domain = side.domain().attributes();
    assert!(side.domain().resources().contains(side.core.resource(side.interface).unwrap()));
    assert!(domain.memory_kinds.contains(MemoryKinds::HOST) && !domain.local_cpus.is_empty());
    assert_eq!(side.expose_target(1).len(), domain.packed_key_len);
    assert!(side.context.allocate(domain.max_allocation.saturating_add(1)).is_err());
}

pub(crate) fn what_it_lacks_is_refused(case: Case<'_>) {
    use Capabilities as C;
    let mut pair = Pair::new(case);
    let key = pair.target(8);
    let (near, local) = (&mut pair.near, &mut [0; 8]);
    let word = near.operand(0, 8);
    // SAFETY: `perform` waits for each completion.
    let outcomes = unsafe {
        [
            (C::PUT_SHORT, near.retry(|core, to| core.put_short(to, local, &key, 0)).map(|()| 0)),
            (
                C::PUT_BCOPY,
                near.retry(|core, to| core.put_bcopy(to, &[word.span()], &key, 0)).map(|()| 0),
            ),
            (
                C::PUT_ZCOPY,
                near.perform(|core, to, token| {
                    core.put_zcopy(to, &[word.span()], &key, 0, None, Some(token))
                }),
            ),
            (
                C::PUT_IMMEDIATE,
                near.perform(|core, to, token| {
                    core.put_zcopy(to, &[word.span()], &key, 0, Some(1), Some(token))
                }),
            ),
            (
                C::GET_SHORT,
                near.retry(|core, to| core.get_short(to, &mut *local, &key, 0)).map(|()| 0),
            ),
            (
                C::GET_BCOPY,
                near.perform(|core, to, token| {
                    core.get_bcopy(to, &mut [word.span_mut()], &key, 0, token)
                }),
            ),
            (
                C::GET_ZCOPY,
                near.perform(|core, to, token| {
                    core.get_zcopy(to, &mut [word.span_mut()], &key, 0, token)
                }),
            ),
        ]
    };
    let check = |offered: bool, outcome: Result<u64>| match offered {
        true => drop(outcome.unwrap()),
        false => drop(assert_fails(outcome, Status::Unsupported)),
    };
    outcomes.into_iter().for_each(|(capability, outcome)| check(near.has(capability), outcome));
    for (op, width) in crate::atomics::every_operation(1, 0) {
        let outcome =
            near.perform(|core, to, token| core.atomic(to, op, width, &key, 0, Some(token)));
        check(near.attributes.atomics(width).contains(op.kind()), outcome);
    }
    let mapped = near.retry(|core, to| core.map(to, &key)).map(|_| 0);
    check(near.domain().attributes().flags.contains(DomainFlags::RKEY_PTR), mapped);
    if !near.has(C::AM_ZCOPY) {
        assert_fails(near.try_send(crate::harness::Form::Zcopy, 0, 8), Status::Unsupported);
    }
    pair.assert_usable();
}

pub(crate) fn an_unknown_transport_or_device_lists_those_that_exist(case: Case<'_>) {
    let mut side = Side::open(case, 0);
    let resource = side.core.resource(side.interface).unwrap().to_string();
    for options in [
        InterfaceOptions::new("nonsense"),
        InterfaceOptions::new(case.transport()).device("nonsense"),
    ] {
        let error = assert_fails(side.core.open_interface(options), Status::NoDevice).to_string();
        assert!(error.contains("nonsense") && error.contains(&resource), "{error}");
    }
}

pub(crate) fn a_damaged_or_foreign_address_is_refused(case: Case<'_>) {
    let mut pair = Pair::new(case);
    let bytes = pair.far((), |far, ()| far.address().to_bytes());
    for len in 0..bytes.len() {
        assert_fails(Address::from_bytes(&bytes[..len]), Status::InvalidAddr);
    }
    assert_fails(Address::from_bytes(&pair.far(8, Side::expose_target)), Status::InvalidAddr);

    let near = &mut pair.near;
    // Damaged addresses are only examined: dialling one might reach another host.
    for damaged in 0..bytes.len() {
        let mut bytes = bytes.clone();
        bytes[damaged] ^= 0xff;
        let checked = Address::from_bytes(&bytes)
            .and_then(|address| near.core.check_reachable(near.interface, &address));
        if let Err(error) = checked {
            assert!(matches!(error.status(), Status::InvalidAddr | Status::Unreachable), "{error}");
        }
    }
    let other = near.core.open_interface("self").unwrap();
    let foreign = near.core.address(other).unwrap().clone();
    assert_fails(near.core.check_reachable(near.interface, &foreign), Status::Unreachable);
    assert_fails(
        near.core.connect(near.interface, &foreign, &ConnectOptions::new()),
        Status::Unreachable,
    );
    pair.assert_usable();
}
