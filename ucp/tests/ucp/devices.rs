//! Device buffers of the wrong back end, and devices that stop copying.

use std::sync::Arc;

use rucx_ucp::device::{Device, DeviceBuffer, FaultingDevice};
use rucx_ucp::{MemoryKind, Status};

use crate::harness::{Pair, large, status};

/// Both contexts share a back end, which is returned in its two guises.
fn faulting_pair(case: &str) -> (Pair, Arc<FaultingDevice>, Arc<dyn Device>) {
    let (pair, device) = (Pair::connected(case), Arc::new(FaultingDevice::default()));
    for worker in [&pair.a, &pair.b] {
        worker.context().set_device(device.clone()).unwrap();
    }
    (pair, device.clone(), device)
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
