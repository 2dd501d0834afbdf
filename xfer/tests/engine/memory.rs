//! Replacing named memory, finding memory by address, and slices of private memory.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rucx_testkit::{patience, rdma};
use rucx_xfer::{MemoryKind, MemoryOptions, Piece, Protocol, Result, Status};

use crate::harness::{ANY_PORT, Backing, Setup, block_on};

crate::on_every_protocol!(
    replaced_memory_loses_its_name_and_serves_until_it_is_deregistered,
    a_name_that_is_being_replaced_is_always_found,
    memory_is_found_by_any_range_inside_it,
    a_slice_and_a_transfer_exclude_each_other,
);

fn status<T>(result: Result<T>) -> Option<Status> {
    result.err().map(|error| error.status())
}

fn replaced_memory_loses_its_name_and_serves_until_it_is_deregistered(setup: Setup) {
    let pair = setup.pair();
    let (local, (old, stale)) =
        (pair.local(Backing::Heap, &[0]), pair.remote("kv", Backing::Heap, &[1]));
    let new = pair.far.register(vec![2], MemoryOptions::named("kv").replace()).unwrap();
    let find = |deadline| pair.near.find_memory(pair.peer(), "kv", deadline);
    let read = |remote: &rucx_xfer::RemoteMemory| {
        let piece = Piece::new(local.at(0), remote.at(0), 1);
        pair.near.read(pair.peer(), [piece]).wait(patience()).map(|()| local.to_vec().unwrap()[0])
    };
    let fresh = find(patience()).unwrap();
    assert_eq!([read(&stale).unwrap(), read(&fresh).unwrap()], [1, 2]);
    assert!(fresh.is_current() && !stale.is_current());

    let late = pair.setup.engine(0);
    late.connect(pair.peer(), patience()).unwrap();
    for engine in [&pair.near, &late] {
        let memories = engine.remote_memories(pair.peer()).unwrap();
        assert!(memories.iter().map(|memory| memory.name()).eq([None, Some("kv")]));
    }

    old.deregister().unwrap();
    assert_eq!(read(&find(patience()).unwrap()).unwrap(), 2);
    assert_eq!(status(read(&stale)), Some(Status::InvalidAddr));
    let register = |options| pair.far.register(vec![3], options).map_err(|it| it.into_parts().0);
    assert_eq!(status(register(MemoryOptions::named("kv"))), Some(Status::AlreadyExists));
    let private = MemoryOptions::named("kv").access(rucx_xfer::Access::empty());
    for options in [MemoryOptions::default(), private] {
        assert_eq!(status(register(options.replace())), Some(Status::InvalidParam));
    }
    drop(new);
    register(MemoryOptions::named("kv").replace()).unwrap();
}

fn a_name_that_is_being_replaced_is_always_found(setup: Setup) {
    let (pair, is_over) = (setup.pair(), AtomicBool::new(false));
    let (mut current, _) = pair.remote("kv", Backing::Heap, &[0]);
    let last = rdma::rounds(300, 5);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Relaxed) {
                pair.near.find_memory(pair.peer(), "kv", Duration::ZERO).unwrap();
            }
        });
        for len in 2..=last {
            current =
                pair.far.register(vec![0; len], MemoryOptions::named("kv").replace()).unwrap();
        }
        let found = pair.near.find_memory(pair.peer(), "kv", patience());
        is_over.store(true, Relaxed);
        assert_eq!(found.unwrap().len(), last as u64);
    });
}

fn memory_is_found_by_any_range_inside_it(setup: Setup) {
    let (pair, mut tensor) = (setup.pair(), Vec::from_iter(0..100_u8));
    let start = tensor.as_mut_ptr();
    #[allow(unsafe_code)]
    // SAFETY: the ranges lie in `tensor`, which is not used again and outlives them.
    let [whole, _inner] = [(0, 100), (10, 20)].map(|(offset, len)| unsafe {
        let options = MemoryOptions::default();
        pair.far.register_raw(start.add(offset), len, MemoryKind::Host, options).unwrap()
    });
    let (local, base) = (pair.local(Backing::Heap, &[0; 4]), start.addr() as u64);
    let find =
        |offset, len, deadline| pair.near.find_memory_at(pair.peer(), base + offset, len, deadline);
    for (offset, len, expected) in [(0, 100, 100), (12, 4, 20), (28, 4, 100), (96, 4, 100)] {
        assert_eq!(find(offset, len, patience()).unwrap().len(), expected);
    }
    let (remote, here) = (find(50, 2, patience()).unwrap(), local.as_ptr().wrapping_add(2));
    let piece =
        Piece::new(local.at_address(here).unwrap(), remote.at_address(base + 50).unwrap(), 2);
    pair.near.read(pair.peer(), [piece]).wait(patience()).unwrap();
    assert_eq!(local.to_vec().unwrap(), [0, 0, 50, 51]);
    assert_eq!(status(local.at_address(here.wrapping_add(3))), Some(Status::OutOfRange));

    drop(whole);
    find(12, 4, patience()).unwrap();
    for (offset, len) in [(0, 1), (28, 4), (12, u64::MAX)] {
        let error = find(offset, len, Duration::ZERO).unwrap_err();
        assert!(error.cause().contains(&format!("{:#x}", base + offset)), "{error}");
    }
}

#[test]
fn a_look_up_is_awaited_until_the_memory_comes_or_the_peer_goes() {
    let pair = Setup::new(Protocol::Tcp, None).pair();
    let look_up = |name| pair.near.start_find_memory(pair.peer(), name, patience()).unwrap();
    let (coming, missing) = (look_up("kv"), look_up("never"));
    assert!(!coming.test_until(Duration::from_millis(5)));
    let memory = pair.far.register(vec![0; 8], MemoryOptions::named("kv")).unwrap();
    let address = block_on(coming).unwrap().address();
    assert_eq!(address, memory.as_ptr().addr() as u64);
    let by_address = pair.near.start_find_memory_at(pair.peer(), address, 8, patience());
    assert_eq!(block_on(by_address.unwrap()).unwrap().name(), Some("kv"));
    drop(pair.far);
    let error = block_on(missing).unwrap_err();
    assert!(error.cause().contains("has ended"), "{error}");
}

fn a_slice_and_a_transfer_exclude_each_other(setup: Setup) {
    let (engine, (mut target, peer)) = (setup.engine(0), setup.target(ANY_PORT, 64));
    engine.connect(&peer, patience()).unwrap();
    let remote = engine.find_memory(&peer, "cache", patience()).unwrap();
    for storage in [vec![0; 64].into(), engine.allocate(64).unwrap()] {
        let mut local = engine.register(storage, MemoryOptions::private()).unwrap();
        let prepared = engine.prepare(&peer, [(local.at(0), 64)], [(remote.at(0), 64)]).unwrap();
        target.stop();
        let described = prepared.read(&[0], &[0]).notify("keeps it open");
        assert_eq!(status(local.as_slice()), Some(Status::Busy));
        let started = described.start().unwrap();
        assert_eq!(status(local.as_mut_slice()), Some(Status::Busy));
        target.resume();
        started.wait(patience()).unwrap();

        let (first, second) = (local.as_slice().unwrap(), local.as_slice().unwrap());
        assert!(*first == rucx_testkit::pattern::bytes(1, 64) && first.as_ptr() == local.as_ptr());
        drop(first);
        assert_eq!(status(local.write(0, &[1])), Some(Status::Busy));
        assert_eq!(status(prepared.read(&[0], &[0]).start()), Some(Status::Busy));
        drop(second);

        let mut bytes = local.as_mut_slice().unwrap();
        bytes.fill(9);
        assert_eq!(status(prepared.write(&[0], &[0]).start()), Some(Status::Busy));
        drop(bytes);
        assert_eq!(local.to_vec().unwrap(), [9; 64]);
        prepared.read(&[0], &[0]).wait(patience()).unwrap();
        local.deregister().unwrap();
    }
}

#[test]
fn memory_that_others_can_change_or_a_device_holds_lends_no_slice() {
    let (pair, mut tensor) = (Setup::new(Protocol::Shm, None).pair(), [0_u8; 4]);
    #[allow(unsafe_code)]
    // SAFETY: `tensor` is not used again, and outlives the registration.
    let foreign = unsafe {
        pair.near.register_raw(tensor.as_mut_ptr(), 4, MemoryKind::Host, MemoryOptions::private())
    };
    let readable = MemoryOptions::default().access(rucx_xfer::Access::READ);
    let memories = [
        (foreign.unwrap(), "its owner"),
        (pair.near.register(vec![0; 4], readable).unwrap(), "peers can reach it"),
        (pair.local(Backing::Device, &[0; 4]), "on a device"),
    ];
    for (memory, cause) in &memories {
        assert!(memory.as_slice().unwrap_err().cause().contains(cause), "{cause}");
    }
    let shared = memories.map(|(memory, _)| memory.shared_slice());
    assert!(matches!(&shared, [None, Some(kept), None] if kept.write(0, &[1; 4]).is_ok()));
    assert!(pair.local(Backing::Heap, &[0; 4]).shared_slice().is_none());
    assert!(pair.local(Backing::Heap, &[]).as_mut_slice().unwrap().is_empty());
}
