//! Device memory: the test device's, or with `RUCX_TEST_DEVICE=cuda` a GPU's.
#![allow(unsafe_code, reason = "registering foreign memory is unsafe")]

use std::num::NonZeroUsize;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use rucx_testkit::{patience, pattern, rdma, require_rdma};
use rucx_xfer::device::{CopyQueue, Device, Event, Placement};
use rucx_xfer::{MemoryKind, MemoryOptions, Piece, Protocol, Result, Status, Storage};

use crate::harness::{Backing, Setup};

crate::on_every_protocol!(
    a_large_transfer_goes_from_device_to_device_and_back,
    foreign_device_memory_is_registered_by_its_true_kind,
    a_cancelled_read_leaves_device_memory_alone,
    a_transfer_waits_for_its_device_event_and_lets_others_pass,
);

fn a_large_transfer_goes_from_device_to_device_and_back(setup: Setup) {
    let (pair, len) = (setup.pair(), rdma::rounds(19 << 20, 700 << 10) + 3);
    let bytes = pattern::bytes(4, len);
    let (source, back) =
        (pair.local(Backing::Device, &bytes), pair.local(Backing::Device, &vec![0; len]));
    let (memory, remote) = pair.remote("m", Backing::Device, &vec![0; len + 1]);
    assert_eq!((source.kind(), remote.kind()), (MemoryKind::Device(0), MemoryKind::Device(0)));
    let out = pair.near.write(pair.peer(), [Piece::new(source.at(0), remote.at(1), len)]);
    let request = out.notify("written").start().unwrap();
    pair.far.wait_notification(patience()).unwrap();
    assert!(memory.to_vec().unwrap()[1..] == bytes);
    request.wait(patience()).unwrap();
    pair.near
        .read(pair.peer(), [Piece::new(back.at(0), remote.at(1), len)])
        .wait(patience())
        .unwrap();
    let Storage::Device(buffer) = back.deregister().unwrap() else { panic!("it was on a device") };
    assert!(buffer.to_vec().unwrap() == bytes);
}

fn foreign_device_memory_is_registered_by_its_true_kind(setup: Setup) {
    let pair = setup.pair();
    let Storage::Device(mut tensor) = pair.setup.storage(&pair.far, Backing::Device, b"........")
    else {
        panic!("it was to be on a device")
    };
    let start = tensor.span_mut().as_mut_ptr();
    // SAFETY: the tensor outlives the registration, and lends no reference.
    let register =
        |kind| unsafe { pair.far.register_raw(start, 8, kind, MemoryOptions::named("t")) };
    assert_eq!(register(MemoryKind::Host).unwrap_err().status(), Status::InvalidParam);
    let memory = register(MemoryKind::Device(0)).unwrap();
    let local = pair.local(Backing::Heap, b"kv");
    let remote = pair.near.find_memory(pair.peer(), "t", patience()).unwrap();
    let place = remote.at_address(start.addr() as u64 + 3).unwrap();
    pair.near.write(pair.peer(), [Piece::new(local.at(0), place, 2)]).wait(patience()).unwrap();
    assert!(matches!(memory.deregister().unwrap(), Storage::Foreign));
    assert_eq!(tensor.to_vec().unwrap(), b"...kv...");
}

fn a_cancelled_read_leaves_device_memory_alone(setup: Setup) {
    let (pair, len) = (setup.pair(), rdma::rounds(8 << 20, 256 << 10));
    let (_memory, remote) = pair.remote("m", Backing::Heap, &vec![1; len]);
    let local = pair.local(Backing::Device, &vec![0; len]);
    let read = pair.near.read(pair.peer(), [Piece::new(local.at(0), remote.at(0), len)]);
    let request = read.start().unwrap();
    std::thread::sleep(std::time::Duration::from_millis(2));
    let outcome = request.cancel();
    let at_the_end = local.to_vec().unwrap();
    assert!(outcome.is_err() || at_the_end == vec![1; len]);
    // On an adapter the connection may be gone instead, after which nothing arrives either.
    let _ = pair.near.fence(pair.peer()).wait(patience());
    assert!(local.to_vec().unwrap() == at_the_end);
}

fn a_transfer_waits_for_its_device_event_and_lets_others_pass(setup: Setup) {
    #[derive(Debug, Default)]
    struct Manual(AtomicBool);

    impl Event for Manual {
        fn is_done(&self) -> Result<bool> {
            Ok(self.0.load(SeqCst))
        }
    }

    let (pair, event) = (setup.pair(), Arc::new(Manual::default()));
    let local = pair.local(Backing::Heap, b"..b");
    let (memory, remote) = pair.remote("m", Backing::Device, b"---");
    let write = |at, len| {
        pair.near.write(pair.peer(), [Piece::new(local.at(at), remote.at(at as u64), len)])
    };
    let request = write(0, 2).after(event.clone()).start().unwrap();
    write(2, 1).wait(patience()).unwrap();
    assert_eq!(memory.to_vec().unwrap(), b"--b");
    local.write(0, b"aa").unwrap();
    event.0.store(true, SeqCst);
    request.wait(patience()).unwrap();
    assert_eq!(memory.to_vec().unwrap(), b"aab");
}

/// Claims that all memory is on a device, which an adapter can register and nothing can copy.
#[derive(Debug)]
struct OnlyForAdapters;

// SAFETY: it allocates nothing.
unsafe impl Device for OnlyForAdapters {
    fn name(&self) -> &str {
        "only for adapters"
    }

    fn kind_of(&self, _: *const u8) -> MemoryKind {
        MemoryKind::Device(0)
    }

    fn allocate(&self, _: NonZeroUsize, _: Placement) -> Result<NonNull<u8>> {
        Err(Status::Unsupported.into())
    }

    unsafe fn free(&self, _: NonNull<u8>, _: NonZeroUsize, _: Placement) {}

    fn open_queue(&self, _: u16) -> Result<Box<dyn CopyQueue>> {
        Err(Status::Unsupported.into())
    }
}

#[test]
fn memory_that_the_adapter_registers_is_never_staged() {
    let setup = Setup::new(Protocol::RoceDevice, Some(require_rdma!()));
    let (pair, len) = (setup.on_device(Arc::new(OnlyForAdapters)).pair(), 20_000);
    let mut tensors = [pattern::bytes(5, len), vec![0; len], vec![0; len]];
    let mut engines =
        [(&pair.near, "source"), (&pair.far, "middle"), (&pair.near, "back")].into_iter();
    let memories = tensors.each_mut().map(|tensor| {
        let (engine, name) = engines.next().unwrap();
        let (kind, options) = (MemoryKind::Device(0), MemoryOptions::named(name));
        // SAFETY: the tensors are left alone until they are deregistered.
        unsafe { engine.register_raw(tensor.as_mut_ptr(), len, kind, options) }.unwrap()
    });
    let remote = pair.near.find_memory(pair.peer(), "middle", patience()).unwrap();
    let pieces = |local: usize| {
        [(0, len - 8, 8), (8, 0, len - 8)].map(|(here, there, len)| {
            Piece::new(memories[local].at(here), remote.at(there as u64), len)
        })
    };
    pair.near.write(pair.peer(), pieces(0)).wait(patience()).unwrap();
    pair.near.read(pair.peer(), pieces(2)).wait(patience()).unwrap();
    memories.into_iter().for_each(|memory| drop(memory.deregister().unwrap()));
    pattern::check(&tensors[2], 5);
}

#[test]
fn a_buffer_of_another_back_end_is_handed_back() {
    let engine = Setup::new(Protocol::Shm, None).engine(0);
    let other: Arc<dyn Device> = Arc::new(rucx_xfer::device::FaultingDevice::default());
    let buffer = rucx_xfer::device::DeviceBuffer::from_slice(&other, 0, b"kv").unwrap();
    let (error, storage) =
        engine.register(buffer, MemoryOptions::private()).unwrap_err().into_parts();
    assert!(error.status() == Status::InvalidParam && error.cause().contains("another back end"));
    assert!(matches!(storage, Storage::Device(buffer) if buffer.to_vec().unwrap() == b"kv"));
}
