//! Registration, and the limit on locked memory.

use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous};
use rucx_testkit::{patience, pattern, rdma, require_rdma, restrict, spawn, until, verbs_shim};
use rucx_uct::{
    Access, Config, Context, Core, EndpointId, Envelope, Error, Event, EventSink, InterfaceOptions,
    MemoryKind, Posted, RemoteKey, Status,
};

use crate::TRANSPORTS;
use crate::side::{RECORDED, contents, drive, pair};

fn pinned_kibibytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let field = status.lines().find_map(|line| line.strip_prefix("VmPin:")).unwrap();
    field.split_whitespace().next().unwrap().parse().unwrap()
}

#[track_caller]
fn assert_blames_the_limit(error: &Error) {
    assert_eq!(error.status(), Status::ExceedsLimit, "{error}");
    for fact in ["bytes must be pinned", "RLIMIT_MEMLOCK is 65536", "ulimit -l"] {
        assert!(error.cause().contains(fact), "{error}");
    }
}

#[test]
fn a_low_locked_memory_limit_is_named_and_leaves_nothing_behind() {
    let [port, _] = require_rdma!();
    let child = spawn(port.to_owned(), |_, port: String| {
        restrict::locked_memory(64 << 10);
        let context = Context::new(Config::default()).unwrap();
        let worker = context.worker().unwrap();
        for &transport in TRANSPORTS {
            assert_blames_the_limit(
                &worker.open_interface(InterfaceOptions::new(transport).device(&port)).unwrap_err(),
            );
        }

        let region = context.expose(vec![0; 16 << 20], Access::ALL).unwrap();
        let key = region.key();
        let (adapter, _) = context.find_resource("rc", Some(&port)).unwrap();
        let error = adapter.attach(&region).unwrap_err();
        assert_blames_the_limit(&error);
        assert!(error.cause().contains("16777216 bytes"), "{error}");
        assert_eq!((region.key(), pinned_kibibytes()), (key, 0));

        for transport in ["shm", "tcp"] {
            worker.open_interface(transport).unwrap().domain().attach(&region).unwrap();
        }
        let small = context.expose(vec![0; 4096], Access::ALL).unwrap();
        adapter.attach(&small).unwrap();
        assert!(pinned_kibibytes() > 0);
        small.revoke().unwrap();
        assert_eq!(pinned_kibibytes(), 0);
    });
    child.join();
}

#[test]
fn eight_mebibytes_of_locked_memory_serve_both_ends_even_when_spent() {
    let ports = require_rdma!().map(str::to_owned);
    let child = spawn(ports, |_, ports: [String; 2]| {
        restrict::locked_memory(8 << 20);
        for &transport in TRANSPORTS {
            let [sender, receiver] = pair(transport, [&ports[0], &ports[1]]);
            // Proving the path takes locked memory for a moment.
            let endpoint = sender.connect(receiver.interface.address());
            // The pools cannot grow now.
            let _rest = sender.region(vec![0; ((8 << 10) - pinned_kibibytes() - 16) << 10]);
            let payload = vec![7; sender.interface.attributes().am.max_bcopy];
            let mut sent = 0;
            drive(&[&sender, &receiver], "every message", || {
                while sent < 200
                    && endpoint.am_bcopy(RECORDED, sent, &[payload.as_slice().into()]).is_ok()
                {
                    sent += 1;
                }
                receiver.messages() == 200
            });
            assert!(receiver.seen.borrow().headers.iter().copied().eq(0..200));
        }
    });
    child.join_long();
}

#[test]
fn memory_that_is_not_attached_is_refused_and_the_endpoint_goes_on() {
    let [here, there] = pair("rc", require_rdma!());
    let endpoint = here.connect(there.interface.address());
    let target = there.context.expose(vec![0; 512], Access::ALL).unwrap();
    assert!(!endpoint.reaches(&target.key()));
    assert_eq!(
        endpoint.put_short(&[1], &target.key(), 0).unwrap_err().status(),
        Status::InvalidAddr
    );

    there.interface.domain().attach(&target).unwrap();
    let refusal = endpoint.put_zcopy(vec![1u8; 512], &target.key(), 0).unwrap_err();
    assert!(refusal.error().cause().contains("attached"), "{}", refusal.error());

    let source = here.region(pattern::bytes(1, 512));
    endpoint.put_unsignalled(&source, &target.key(), 0).unwrap();
    endpoint.flush(patience()).unwrap();
    pattern::check(&contents(&target), 1);
}

#[test]
#[allow(unsafe_code)]
fn read_only_pages_can_be_exposed_for_reading() {
    let [here, there] = pair("rc", require_rdma!());
    let len = 4096.try_into().unwrap();
    // SAFETY: the new mapping is never unmapped, and only ever read.
    let source = unsafe {
        let start = mmap_anonymous(None, len, ProtFlags::PROT_READ, MapFlags::MAP_PRIVATE).unwrap();
        there
            .context
            .expose_raw(start.as_ptr().cast(), len.get(), MemoryKind::Host, Access::READ)
            .unwrap()
    };
    there.interface.domain().attach(&source).unwrap();
    let endpoint = here.connect(there.interface.address());
    let bytes =
        endpoint.get_bcopy(vec![1u8; 4096], &source.key(), 0).unwrap().wait(patience()).unwrap();
    assert_eq!(bytes, [0; 4096]);
}

#[test]
fn a_window_can_be_read_only_until_it_is_closed() {
    require_rdma!();
    // Soft-RoCE checks a read against the bounds of the registration, and not of the window.
    abuse_windows(&ABUSES[..rdma::rounds(3, 2)]);
}

#[test]
fn a_window_that_the_worker_serves_is_as_strict() {
    require_rdma!();
    verbs_shim::process("broadcom").spawn((), |_, ()| abuse_windows(&ABUSES)).join_long();
}

const ABUSES: [&str; 3] = ["after closing", "after cancelling", "beyond its end"];

#[allow(unsafe_code)]
fn abuse_windows(abuses: &[&str]) {
    let ports = require_rdma!();
    for &abuse in abuses {
        let reader = crate::side::Side::new("rc", ports[0]);
        let context = Context::new(Config::default()).unwrap();
        let (adapter, resource) = context.find_resource("rc", Some(ports[1])).unwrap();
        let region = context.expose(pattern::bytes(1, 4096), Access::empty()).unwrap();
        adapter.attach(&region).unwrap();
        let mut core = Core::new(&context).unwrap();
        let interface = core.open_interface(&resource).unwrap();
        let endpoint = reader.connect(core.address(interface).unwrap());
        let mut seen = Seen::default();
        until("the connection", || (core.progress(&mut seen), seen.accepted.is_some()).1);
        let (accepted, part) = (seen.accepted.unwrap(), region.span().slice(100, 200).unwrap());
        // SAFETY: the region outlives the core.
        let key = unsafe { core.open_window(accepted, part, None, 1) }.unwrap();
        if core.flush(accepted, 2).unwrap() == Posted::InProgress {
            until("the opening", || (core.progress(&mut seen), seen.completed.contains(&2)).1);
        }
        let read = |key: &RemoteKey, core: &mut Core| {
            let room = reader.region(vec![0; key.len() as usize]);
            let request = endpoint.get_zcopy(room.slice(0, room.len()).unwrap(), key, 0).unwrap();
            drive(&[&reader], "the read", || {
                core.progress(&mut Seen::default());
                request.is_done()
            });
            let result = request.wait(patience()).map_err(|failed| failed.error().status());
            result.map(|_| contents(&room))
        };
        assert_eq!(read(&key, &mut core).unwrap(), contents(&region)[100..300]);

        let mut packed = key.to_bytes();
        match abuse {
            // The length follows a mark, a version, a count, an id and an address.
            "beyond its end" => packed[28] += 1,
            "after closing" => core.close_window(accepted, 1),
            _ => core.cancel(accepted, 1),
        }
        if abuse != "beyond its end" {
            until("the closing", || (core.progress(&mut seen), seen.completed.contains(&1)).1);
        }
        assert!(read(&RemoteKey::from_bytes(&packed).unwrap(), &mut core).is_err(), "{abuse}");
    }
}

#[derive(Default)]
struct Seen {
    accepted: Option<EndpointId>,
    completed: Vec<u64>,
}

impl EventSink for Seen {
    fn message(&mut self, _: &mut Core, _: Envelope) {}

    fn event(&mut self, _: &mut Core, event: Event) {
        match event {
            Event::Accepted { endpoint } => self.accepted = Some(endpoint),
            Event::Completed { token, result: Ok(_) } => self.completed.push(token),
            _ => {}
        }
    }
}
