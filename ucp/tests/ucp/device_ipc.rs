//! Device memory between two processes, which on CUDA and `shm` moves by IPC.

use std::sync::Arc;

use rucx_testkit::{Process, patience, pattern, require_root, restrict};
use rucx_ucp::device::{self, Device, DeviceBuffer};
use rucx_ucp::*;

use crate::harness::{Far, contents, status};

const CASES: [&str; 3] = ["shm", "tcp", "shm,cuda_copy"];
const LEN: usize = (3 << 20) + 5;

fn give_device(context: &Context) -> Arc<dyn Device> {
    let _ = context.set_device(device::for_tests());
    context.device().unwrap().clone()
}

fn filled(context: &Context, seed: u64, len: usize) -> DeviceBuffer {
    DeviceBuffer::from_slice(&give_device(context), 0, &pattern::bytes(seed, len)).unwrap()
}

/// The key of a region of the child's device memory.
fn expose(far: &mut Far, seed: u64, len: usize) -> RemoteKey {
    let packed = far.call((seed, len), |side, (seed, len)| {
        let mut buffer = filled(&side.worker.context(), seed, len);
        let (start, kind) = (buffer.span_mut().as_mut_ptr(), buffer.span().kind());
        // SAFETY: the side drops its regions before its buffers.
        let region = unsafe { side.worker.context().expose_raw(start, len, kind, Access::ALL) };
        side.regions.push(region.unwrap());
        side.buffers.push(buffer);
        side.regions.last().unwrap().key().to_bytes()
    });
    RemoteKey::from_bytes(&packed).unwrap()
}

fn by_ipc(endpoint: &Endpoint) -> u64 {
    endpoint.info().unwrap().counters.by_device_ipc
}

fn has_ipc(far: &Far, case: &str) -> bool {
    case == "shm" && give_device(&far.worker.context()).name() == "cuda"
}

/// Whether this process has any IPC handle open, by the thread that closes them.
fn has_open_handles() -> bool {
    let name = |task: std::fs::DirEntry| std::fs::read_to_string(task.path().join("comm")).ok();
    let tasks = std::fs::read_dir("/proc/self/task").unwrap();
    tasks.flatten().filter_map(name).any(|name| name.trim() == "rucx-cuda-ipc")
}

#[test]
fn messages_reach_a_device_the_heap_and_scattered_buffers() {
    for case in CASES {
        let mut far = Far::new(case);
        let context = far.worker.context();
        let sends = [1, 2, 3].map(|tag| far.endpoint.send(tag, filled(&context, tag, LEN)).start());
        let count = far.call((), |side, ()| {
            let room = |len| filled(&side.worker.context(), 0, len);
            let whole = side.endpoint.recv(1, room(LEN)).start().wait(patience());
            pattern::check(&whole.1.to_vec().unwrap(), whole.0.unwrap().tag);
            let mut heap = vec![0_u8; LEN];
            side.endpoint.recv(2, &mut heap).wait(patience()).unwrap();
            pattern::check(&heap, 2);
            let pieces = Vectored([1, 0, 70_000, 13, 5, 4096, LEN / 2].map(room).into());
            let (result, Vectored(pieces)) = side.endpoint.recv(3, pieces).start().wait(patience());
            assert_eq!(status(result), Status::MessageTruncated);
            pattern::check(&Vec::from_iter(pieces.iter().flat_map(|it| it.to_vec().unwrap())), 3);
            by_ipc(&side.endpoint)
        });
        sends.into_iter().for_each(|send| send.wait(patience()).0.unwrap());
        assert_eq!(count, if has_ipc(&far, case) { 2 } else { 0 }, "{case}");
    }
}

#[test]
fn scattered_puts_and_gets_agree_with_a_model() {
    for case in CASES {
        let mut far = Far::new(case);
        let (key, mut model) = (expose(&mut far, 1, LEN), pattern::bytes(1, LEN));
        let (context, mut rng) = (far.worker.context(), rucx_testkit::Rng::with_seed(7));
        for (count, most) in [(1, LEN), (3, 400_000), (3000, 700), (40, 20_000)] {
            let mut place = |index: usize| Extent {
                offset: (index * (LEN / count) + rng.usize(..=LEN / count - most)) as u64,
                len: rng.usize(most / 2..=most),
            };
            let mut extents = Vec::from_iter((0..count).map(&mut place));
            rng.shuffle(&mut extents);
            let len: usize = extents.iter().map(|extent| extent.len).sum();
            let parts = [len / 3, len - len / 3];
            let bytes = parts.map(|len| pattern::bytes(len as u64, len)).concat();
            let source = Vectored(parts.map(|len| filled(&context, len as u64, len)).into());
            far.endpoint.put_vectored(source, &key, &extents).wait(patience()).unwrap();
            far.endpoint.fence().unwrap();
            let get = far.endpoint.get_vectored(filled(&context, 0, len), &key, &extents);
            let (result, back) = get.start().wait(patience());
            assert!(result.is_ok() && back.to_vec().unwrap() == bytes, "{case}: {result:?}");
            extents.iter().fold(0, |done, &Extent { offset, len }| {
                model[offset as usize..][..len].copy_from_slice(&bytes[done..][..len]);
                done + len
            });
        }
        far.call(model, |side, model: Vec<u8>| assert!(side.buffers[0].to_vec().unwrap() == model));
        assert_eq!(by_ipc(&far.endpoint), if has_ipc(&far, case) { 8 } else { 0 }, "{case}");
    }
}

#[test]
fn a_revoked_region_refuses_accesses_and_is_let_go() {
    Process::new()
        .spawn((), |_, ()| {
            let mut far = Far::new("shm");
            let (key, context) = (expose(&mut far, 1, LEN), far.worker.context());
            let mut buffer = filled(&context, 2, LEN);
            far.endpoint.put(&buffer, &key, 0).wait(patience()).unwrap();
            // A new thread has no name until it has run, and an idle handle is closed.
            rucx_testkit::until("a get to leave a handle open, if it goes by IPC", || {
                far.endpoint.get(&mut buffer, &key, 0).wait(patience()).unwrap();
                has_open_handles() == has_ipc(&far, "shm")
            });
            far.call((), |side, ()| (side.regions.clear(), side.buffers.clear()));
            let get = far.endpoint.get(&mut buffer, &key, 0).wait(patience());
            let put = far.endpoint.put(&buffer, &key, 0).acknowledged().wait(patience());
            assert_eq!([status(get), status(put)], [Status::InvalidAddr; 2]);
            // Nobody waits for this put, so the flush must tell.
            drop(far.endpoint.put(buffer, &key, 0).start());
            assert_eq!(status(far.endpoint.flush().wait(patience())), Status::InvalidAddr);
            rucx_testkit::until("both sides to close their handles", || {
                !far.call((), |_, ()| has_open_handles()) && !has_open_handles()
            });
        })
        .join();
}

#[test]
fn a_stable_key_that_was_used_while_revoked_goes_by_ipc_once_it_works_again() {
    let mut far = Far::new("shm");
    expose(&mut far, 1, LEN);
    let expose_stably = |far: &mut Far| {
        let packed = far.call((), |side, ()| {
            let (context, all) = (side.worker.context(), side.buffers[0].span_mut());
            let (start, kind, key) =
                (all.as_mut_ptr(), all.kind(), KeyKind::Stable { allocation: 0 });
            // SAFETY: the side drops its regions before its buffers.
            let region = unsafe { context.expose_raw_with(start, LEN, kind, Access::ALL, key) };
            side.regions = vec![region.unwrap()];
            side.regions[0].key().to_bytes()
        });
        RemoteKey::from_bytes(&packed).unwrap()
    };
    let (key, mut buffer) = (expose_stably(&mut far), filled(&far.worker.context(), 2, LEN));
    let mut access = |far: &Far| {
        let get = far.endpoint.get(&mut buffer, &key, 0).wait(patience());
        (get, far.endpoint.put(&buffer, &key, 0).acknowledged().wait(patience()))
    };
    far.call((), |side, ()| side.regions.clear());
    let (get, put) = access(&far);
    assert_eq!([status(get), status(put)], [Status::InvalidAddr; 2]);

    expose_stably(&mut far);
    let (get, put) = access(&far);
    get.and(put).unwrap();
    pattern::check(&buffer.to_vec().unwrap(), 1);
    assert_eq!(by_ipc(&far.endpoint), if has_ipc(&far, "shm") { 2 } else { 0 });
}

#[test]
fn a_new_buffer_at_an_old_address_is_not_read_through_the_old_handle() {
    let mut far = Far::new("shm");
    for seed in 1..6 {
        let send = far.endpoint.send(seed, filled(&far.worker.context(), seed, LEN)).start();
        far.call(seed, |side, seed| {
            let mut room = filled(&side.worker.context(), 0, LEN);
            side.endpoint.recv(seed, &mut room).wait(patience()).unwrap();
            pattern::check(&room.to_vec().unwrap(), seed);
        });
        send.wait(patience()).0.unwrap();
    }
}

#[test]
fn a_peers_allocation_takes_and_gives_device_memory_with_no_device_of_its_own() {
    const LEN: usize = (20 << 20) + 9;
    let mut far = Far::new("shm");
    let packed = far.call((), |side, ()| {
        side.regions.push(side.worker.context().allocate(LEN + 3, Access::ALL).unwrap());
        side.regions[0].key().to_bytes()
    });
    let (key, context) = (RemoteKey::from_bytes(&packed).unwrap(), far.worker.context());
    // The short ones are staged until the long one has pinned the mapping.
    for (seed, len) in [(1, 100), (2, LEN), (3, 100), (4, LEN)] {
        far.endpoint.put(filled(&context, seed, len), &key, 3).wait(patience()).unwrap();
        far.call((seed, len), |side, (seed, len): (u64, usize)| {
            pattern::check(&contents(&side.regions[0])[3..][..len], seed);
        });
        let (result, back) =
            far.endpoint.get(filled(&context, 0, len), &key, 3).start().wait(patience());
        result.unwrap();
        pattern::check(&back.to_vec().unwrap(), seed);
    }
    far.call((), |side, ()| drop(side.regions.pop().unwrap().revoke().unwrap()));
    let put = far.endpoint.put(filled(&context, 5, LEN), &key, 3).acknowledged().wait(patience());
    assert_eq!(status(put), Status::InvalidAddr);
}

#[test]
fn another_user_gets_no_handle() {
    require_root!();
    let mut child = Process::new().spawn((), |mut parent, ()| {
        // The other user may not be able to read the driver's folder.
        device::Cuda::has_driver();
        restrict::user(54_321);
        let worker = crate::harness::context("shm", 1).worker().unwrap();
        let address: String = parent.exchange(&worker.address().to_string());
        let endpoint = worker.connect(&address.parse().unwrap()).unwrap();
        let key = RemoteKey::from_bytes(&parent.recv::<Vec<u8>>()).unwrap();
        let mut room = filled(&worker.context(), 0, LEN);
        endpoint.recv(1, &mut room).wait(patience()).unwrap();
        endpoint.put(&room, &key, 0).acknowledged().wait(patience()).unwrap();
        endpoint.get(&mut room, &key, 0).wait(patience()).unwrap();
        pattern::check(&room.to_vec().unwrap(), 1);
        parent.send(&(by_ipc(&endpoint), has_open_handles()));
    });
    let worker = crate::harness::context("shm", 0).worker().unwrap();
    let address: String = child.exchange(&worker.address().to_string());
    let (endpoint, context) =
        (worker.connect(&address.parse().unwrap()).unwrap(), worker.context());
    let mut target = filled(&context, 0, LEN);
    let (start, kind) = (target.span_mut().as_mut_ptr(), target.span().kind());
    // SAFETY: the buffer outlives the region.
    let region = unsafe { context.expose_raw(start, LEN, kind, Access::ALL) }.unwrap();
    child.send(&region.key().to_bytes());
    endpoint.send(1, filled(&context, 1, LEN)).wait(patience()).unwrap();
    assert_eq!(child.recv_while::<(u64, bool)>(|| _ = worker.progress()), (0, false));
}
