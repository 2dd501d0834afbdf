//! Device buffers of the wrong back end, devices that stop copying, and ones that only adapters reach.

use std::num::NonZeroUsize;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rucx_testkit::pattern;
use rucx_ucp::device::{CopyQueue, Device, DeviceBuffer, DmaBuf, FaultingDevice, Placement};
use rucx_ucp::{MemoryKind, Result, Span, SpanMut, Status};

use crate::harness::{Pair, large, status};

/// Both contexts share a back end, which is returned in its two guises.
fn faulting_pair(case: &str) -> (Pair, Arc<FaultingDevice>, Arc<dyn Device>) {
    let (pair, device) = (Pair::connected(case), Arc::new(FaultingDevice::default()));
    for worker in [&pair.a, &pair.b] {
        worker.context().set_device(device.clone()).unwrap();
    }
    (pair, device.clone(), device)
}

/// Claims that heap memory is on a device, which an adapter can register and nothing can copy. Its
/// dma-bufs are none, so the adapter refuses them.
#[derive(Debug, Default)]
struct OnlyForAdapters {
    dma_bufs: AtomicUsize,
}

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

    fn dma_buf(&self, _: Span<'_>) -> Result<Option<DmaBuf>> {
        self.dma_bufs.fetch_add(1, Relaxed);
        Ok(Some(DmaBuf::new(std::fs::File::open("/dev/null").unwrap().into(), 0)))
    }
}

#[test]
fn a_large_message_goes_from_device_to_device_through_the_adapters_alone() {
    rucx_testkit::require_rdma!();
    let (pair, device) = (Pair::connected("rc"), Arc::new(OnlyForAdapters::default()));
    for worker in [&pair.a, &pair.b] {
        worker.context().set_device(device.clone()).unwrap();
    }
    let mut tensors = [pattern::bytes(1, large()), vec![0; large()]];
    // SAFETY: the tensors are left alone until both requests have ended.
    let [source, room] = tensors.each_mut().map(|tensor| unsafe {
        SpanMut::from_raw_parts(tensor.as_mut_ptr(), tensor.len(), MemoryKind::Device(0))
    });
    let (receive, send) = (pair.b.recv(1, room).start(), pair.to_b.send(1, source).start());
    pair.ok(receive);
    pair.ok(send);
    pattern::check(&tensors[1], 1);
    assert_eq!(device.dma_bufs.load(Relaxed), 2);
}

#[test]
fn a_buffer_never_reaches_another_back_end() {
    let other: Arc<dyn Device> = Arc::new(FaultingDevice::default());
    for len in [8, large()] {
        let (pair, _, own) = faulting_pair("shm");
        let buffer = |device| DeviceBuffer::from_slice(device, 0, &vec![1; len]).unwrap();
        let receive = pair.b.recv(1, buffer(&other)).start();
        let _send = pair.to_b.send(1, vec![2_u8; len]).start();
        let (received, foreign) = pair.wait(receive);
        assert!(foreign.to_vec().unwrap() == vec![1; len]);

        // The mistake is not held against the context's own buffers.
        let receive = pair.b.recv(2, buffer(&own)).start();
        pair.ok(pair.to_b.send(2, vec![3_u8; len]).start());
        assert!(pair.ok(receive).1.to_vec().unwrap() == vec![3; len]);

        let _receive = pair.b.recv(3, vec![0_u8; len]).start();
        let sent = pair.wait(pair.to_b.send(3, foreign).start()).0;
        for error in [received.unwrap_err(), sent.unwrap_err()] {
            assert_eq!(error.status(), Status::InvalidParam);
            assert!(error.cause().contains("another back end"), "{error}");
        }
    }
}

#[test]
fn a_stuck_copy_times_out_and_keeps_its_memory_until_it_ends() {
    for is_send in [true, false] {
        let (pair, faulting, device) = faulting_pair("shm FAILURE_TIMEOUT=1s");
        let buffer = DeviceBuffer::from_slice(&device, 0, &[1; 64]).unwrap();
        let address = buffer.span().as_ptr();
        faulting.set_stuck(true);
        let (error, buffer) = if is_send {
            let (result, buffer) = pair.wait(pair.to_b.send(1, buffer).start());
            (result.unwrap_err(), buffer)
        } else {
            pair.ok(pair.to_b.send(1, vec![2_u8; 64]).start());
            let (result, buffer) = pair.wait(pair.b.recv(1, buffer).start());
            (result.unwrap_err(), buffer)
        };
        assert_eq!(error.status(), Status::TimedOut);
        assert!(error.cause().contains("faulting device 0"), "{error}");
        assert_eq!(status(buffer.to_vec()), Status::TimedOut);
        drop(buffer);
        assert_eq!(device.kind_of(address), MemoryKind::Device(0));

        // Host memory is not affected.
        let receive = pair.a.recv(2, vec![0_u8; 2]).start();
        pair.ok(pair.to_a.send(2, b"ok").start());
        assert_eq!(pair.ok(receive).1, b"ok");

        faulting.set_stuck(false);
        rucx_testkit::until("the copy to end, and its memory to be freed", || {
            DeviceBuffer::from_slice(&device, 0, &[]).is_ok()
                && device.kind_of(address) == MemoryKind::Host
        });

        // The same workers can use the device again.
        let receive =
            pair.b.recv(3, DeviceBuffer::from_slice(&device, 0, &[0; 64]).unwrap()).start();
        pair.ok(pair.to_b.send(3, DeviceBuffer::from_slice(&device, 0, &[3; 64]).unwrap()).start());
        assert_eq!(pair.ok(receive).1.to_vec().unwrap(), [3; 64]);
    }
}
