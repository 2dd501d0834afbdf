//! The limits and habits of other adapters, as the verbs shim imitates them.

use rucx_testkit::verbs_shim::{self, count};
use rucx_testkit::{Log, Process, patience, rdma, require_rdma};
use rucx_uct::{Access, Config, Context, InterfaceOptions, MemoryKind, Result, Status};

use crate::TRANSPORTS;
use crate::side::{RECORDED, Side, contents, drive, fill, pair};

/// Runs `body` in `process`, with the two ports.
fn run(process: Process, body: impl Fn([&'static str; 2]) + Copy) {
    process.spawn((), move |_, ()| body(rdma::ports().unwrap())).join_long();
}

fn side(transport: &str, port: &str, settings: &[(&str, &str)]) -> Result<Side> {
    let config =
        settings.iter().try_fold(Config::default(), |it, &(name, value)| it.with(name, value))?;
    Side::open(config, InterfaceOptions::new(transport).device(port))
}

/// Sends a message of `len` bytes over a new connection.
fn deliver(here: &Side, there: &Side, len: usize) {
    let (endpoint, before) = (here.connect(there.interface.address()), there.messages());
    endpoint.am_short(RECORDED, 0, &vec![1; len]).unwrap();
    drive(&[here, there], "the message", || there.messages() > before);
}

#[test]
fn an_adapter_that_refuses_without_errno_gets_as_much_inline_as_it_takes() {
    require_rdma!();
    run(verbs_shim::process("broadcom"), |ports| {
        let [here, there] = pair("rc", ports);
        // The header has 10 bytes.
        for (len, inline_bytes) in [(86, 96), (87, 0)] {
            let before = count("inline_bytes");
            deliver(&here, &there, len);
            assert_eq!(count("inline_bytes") - before, inline_bytes);
        }
    });
}

#[test]
fn the_first_full_partition_is_used_unless_another_is_named() {
    require_rdma!();
    run(verbs_shim::process("connectx-ib"), |ports| {
        for transport in TRANSPORTS {
            let [here, there] = pair(transport, ports);
            deliver(&here, &there, 0);
            assert_eq!(count("last_partition_index"), 1);

            let [near, far] = ports.map(|it| side(transport, it, &[("IB_PKEY", "0x2")]).unwrap());
            for (peer, reason) in [(&there, "different partitions"), (&far, "limited members")] {
                let endpoint = near.interface.connect(peer.interface.address());
                let error = endpoint.and_then(|it| it.wait_connected(patience())).unwrap_err();
                assert!(error.to_string().contains(reason), "{error}");
            }
            let error = side(transport, ports[0], &[("IB_PKEY", "0x9")]).err().unwrap();
            assert!(error.status() == Status::InvalidParam && error.cause().contains("0x8001"));
        }
    });
}

#[test]
fn packets_carry_the_service_level_and_traffic_class_of_ucx() {
    require_rdma!();
    run(verbs_shim::process("connectx-roce"), |ports| {
        let chosen = [("IB_SL", "5"), ("IB_TRAFFIC_CLASS", "160")];
        for transport in TRANSPORTS {
            for (settings, marks) in [(&[][..], [0, 106]), (&chosen, [5, 160])] {
                let [here, there] = ports.map(|port| side(transport, port, settings).unwrap());
                deliver(&here, &there, 0);
                assert_eq!(["last_service_level", "last_traffic_class"].map(count), marks);
            }
        }
    });
}

#[test]
fn fork_protection_starts_before_any_registration_and_only_where_it_is_needed() {
    require_rdma!();
    run(verbs_shim::process("soft-roce").env("VERBS_SHIM_OLD_KERNEL", "1"), |ports| {
        // The shim refuses the call once something is registered.
        let _sides = pair("rc", ports).map(|side| side.region(vec![0; 1]));
        assert_eq!(count("fork_inits"), 1);
    });
    run(verbs_shim::process("soft-roce").env("VERBS_SHIM_OLD_KERNEL", "1"), |[port, _]| {
        let log = Log::install();
        let warnings = || {
            log.take_events()
                .iter()
                .filter(|it| it.is_warning && it.text.contains("RDMAV_FORK_SAFE"))
                .count()
        };
        let unprotected = side("rc", port, &[("IB_FORK_INIT", "no")]).unwrap();
        let _region = unprotected.region(vec![0; 1]);
        assert_eq!((count("fork_inits"), warnings()), (0, 0));
        Side::new("rc", port);
        assert_eq!(warnings(), 1);
    });
    run(verbs_shim::process("soft-roce"), |[port, _]| {
        Side::new("rc", port);
        assert_eq!(count("fork_inits"), u64::from(!rucx_sys::fork_init_is_unneeded()));
    });
}

#[test]
#[allow(unsafe_code)]
fn a_flush_reads_back_from_a_gpu_unless_a_message_has_followed_the_write() {
    require_rdma!();
    run(verbs_shim::process("soft-roce"), |ports| {
        let [here, there] = pair("rc", ports);
        let endpoint = here.connect(there.interface.address());
        let start = vec![0u8; 64].leak().as_mut_ptr();
        let reads_back = |access, then_message| {
            // SAFETY: the memory is never freed, and only the adapter touches it.
            let region =
                unsafe { there.context.expose_raw(start, 64, MemoryKind::Device(0), access) };
            let region = region.unwrap();
            there.interface.domain().attach(&region).unwrap();
            endpoint.put_short(&[1; 4], &region.key(), 60).unwrap();
            if then_message {
                endpoint.am_short(RECORDED, 0, &[]).unwrap();
            }
            endpoint.flush(patience()).unwrap();
            count("last_read_address") == start.addr() as u64 + 63
        };
        assert!(reads_back(Access::ALL, false));
        assert!(!reads_back(Access::ALL, true) && !reads_back(Access::WRITE, false));
    });
}

#[test]
#[allow(unsafe_code)]
fn a_gpu_region_may_be_revoked_on_a_flag_in_another_region() {
    require_rdma!();
    run(verbs_shim::process("soft-roce"), |ports| {
        let [here, there] = pair("rc", ports);
        let (endpoint, flag) = (here.connect(there.interface.address()), there.region(vec![0]));
        let start = vec![0u8; 64].leak().as_mut_ptr();
        // SAFETY: the memory is never freed, and only the adapter touches it.
        let data =
            unsafe { there.context.expose_raw(start, 64, MemoryKind::Device(0), Access::ALL) };
        let data = data.unwrap();
        there.interface.domain().attach(&data).unwrap();
        endpoint.put_short(&[1; 4], &data.key(), 60).unwrap();
        endpoint.put_short(&[1], &flag.key(), 0).unwrap();
        drive(&[&here, &there], "the flag", || contents(&flag) == [1]);
        assert_eq!(count("last_read_address"), start.addr() as u64 + 63);
        drop(data);
        endpoint.flush(patience()).unwrap();
    });
}

#[test]
fn a_datagram_queue_pair_gets_all_its_buffers_back_at_each_restart() {
    const COUNT: usize = 60;
    require_rdma!();
    run(verbs_shim::process("connectx-roce").env("VERBS_SHIM_REFUSE_EVERY", "13"), |ports| {
        let [here, there] = pair("ud", ports);
        let endpoint = here.connect(there.interface.address());
        let registrations = count("registrations");
        let before = count("posted_receives");
        for sent in 1..=COUNT {
            endpoint.am_short(RECORDED, 0, &[]).unwrap();
            drive(&[&here, &there], "the message", || there.messages() == sent);
        }
        // A pool has 128 buffers at first, of which a few may be in use.
        let (resets, posted) = (count("resets"), count("posted_receives") - before);
        assert!(resets >= 5 && posted >= 120 * resets, "{posted} buffers in {resets} resets");
        assert_eq!(count("registrations"), registrations);
    });
}

#[test]
fn without_a_shared_receive_queue_each_connection_has_buffers_for_as_long_as_it_lasts() {
    require_rdma!();
    run(verbs_shim::process("no-srq"), |ports| {
        let [here, there] = pair("rc", ports);
        let endpoint = here.connect(there.interface.address());
        // The peer's worker has not polled yet.
        let credits = fill(|header| endpoint.am_short(RECORDED, header, &[]));
        let target = there.region(vec![0]);
        endpoint.put_short(&[9], &target.key(), 0).unwrap();
        endpoint.flush(patience()).unwrap();
        assert_eq!(contents(&target), [9]);
        drive(&[&here, &there], "every message", || there.messages() == credits);

        let connected = count("locked_bytes");
        endpoint.close();
        let rings = 2 * 64 * 8192;
        drive(&[&here, &there], "the buffers to go", || count("locked_bytes") + rings < connected);
    });
}

#[test]
fn efa_offers_ud_alone_and_iwarp_is_named_as_unusable() {
    require_rdma!();
    run(verbs_shim::process("efa"), |[port, _]| {
        let context = Context::new(Config::default()).unwrap();
        assert!(context.find_resource("ud", Some(port)).is_ok());
        assert!(context.find_resource("rc", None).is_err());
    });
    run(verbs_shim::process("iwarp"), |[port, _]| {
        let unusable = Context::new(Config::default()).unwrap().unusable_devices();
        let (name, why) = &unusable[0];
        assert!(port.starts_with(name) && why.cause().contains("iWARP"), "{unusable:?}");
    });
}
