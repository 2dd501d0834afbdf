//! When device memory is read and written: after events, before flags, and never after its return.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use rucx_testkit::pattern;
use rucx_ucp::device::{Device, DeviceBuffer, Direction, Event, StagingBuffer};
use rucx_ucp::*;

use crate::harness::{Pair, contents, large, status};

crate::on_every_transport!(
    operations_wait_for_their_event,
    a_failed_event_fails_its_operation_alone,
    a_flag_behind_a_fence_finds_the_data_on_the_device,
    a_cancelled_receive_on_a_device_loses_no_message,
);

#[derive(Debug, Default)]
struct Manual {
    is_done: AtomicBool,
    has_failed: bool,
}

impl Event for Manual {
    fn is_done(&self) -> Result<bool> {
        if self.has_failed { Err(Status::IoError.into()) } else { Ok(self.is_done.load(SeqCst)) }
    }
}

fn filled(device: &Arc<dyn Device>, seed: u64, len: usize) -> DeviceBuffer {
    DeviceBuffer::from_slice(device, 0, &pattern::bytes(seed, len)).unwrap()
}

/// The buffer must outlive the region.
fn expose(worker: &Worker, buffer: &mut DeviceBuffer) -> Region {
    let span = buffer.span_mut();
    // SAFETY: each caller declares its buffer before its region.
    unsafe { worker.context().expose_raw(span.as_mut_ptr(), span.len(), span.kind(), Access::ALL) }
        .unwrap()
}

fn spin(pair: &Pair) {
    (0..200).for_each(|_| _ = pair.a.progress() + pair.b.progress());
}

fn operations_wait_for_their_event(case: &str) {
    for len in [8, large()] {
        let ((pair, device), event) = (Pair::with_device(case), Arc::new(Manual::default()));
        pair.settle();
        let host = |worker: &Worker| worker.context().expose(vec![0; len], Access::ALL).unwrap();
        let (source, target, room) = (host(&pair.a), host(&pair.b), host(&pair.a));
        let all = |region: &Region| region.slice(0, len).unwrap();
        let send = pair.to_b.send(1, all(&source)).after(event.clone()).start();
        let next = pair.to_b.send(1, vec![0_u8; 1]).start();
        let put = pair
            .to_b
            .put(all(&source), &target.key(), 0)
            .acknowledged()
            .after(event.clone())
            .start();
        let first = pair.b.recv(1, filled(&device, 0, len)).start();
        let answer = pair.to_a.send(2, filled(&device, 2, len)).start();
        let receive = pair.to_b.recv(2, all(&room)).after(event.clone()).start();
        spin(&pair);
        assert!(!(send.is_done() || put.is_done() || first.is_done() || receive.is_done()));
        assert!(contents(&room) == vec![0; len]);

        source.write(0, &pattern::bytes(1, len)).unwrap();
        event.is_done.store(true, SeqCst);
        pattern::check(&pair.ok(first).1.to_vec().unwrap(), 1);
        pattern::check(&contents(&pair.ok(receive).1), 2);
        drop((pair.ok(send), pair.ok(next), pair.ok(put), pair.ok(answer)));
        pattern::check(&contents(&target), 1);
    }
}

fn a_failed_event_fails_its_operation_alone(case: &str) {
    let (pair, never) = (Pair::new(case), Arc::new(Manual::default()));
    let failed = Arc::new(Manual { has_failed: true, ..Manual::default() });
    let send = pair.to_b.send(1, b"no").after(failed.clone()).start();
    assert_eq!(status(pair.wait(send).0), Status::IoError);
    let receive = pair.b.recv(1, vec![0_u8; 3]).after(failed).start();
    assert_eq!(status(pair.wait(receive).0), Status::IoError);
    let send = pair.to_b.send(1, b"no").after(never.clone()).start();
    let receive = pair.b.recv(1, vec![0_u8; 3]).after(never).start();
    send.cancel();
    receive.cancel();
    assert_eq!([status(pair.wait(send).0), status(pair.wait(receive).0)], [Status::Canceled; 2]);
    let receive = pair.b.recv(1, vec![0_u8; 3]).start();
    pair.ok(pair.to_b.send(1, b"yes").start());
    assert_eq!(pair.ok(receive).1, b"yes");
}

fn a_flag_behind_a_fence_finds_the_data_on_the_device(case: &str) {
    let (pair, device) = Pair::with_device(case);
    let mut target = filled(&device, 0, 50_000);
    let (region, flag) =
        (expose(&pair.b, &mut target), pair.b.context().expose(vec![0], Access::ALL));
    let (key, flag) = (region.key(), flag.unwrap());
    for (seed, len) in [(1, 8), (2, 50_000), (3, 8), (4, 50_000)] {
        let from_host =
            (seed < 3).then(|| pair.to_b.put(pattern::bytes(seed, len), &key, 0).start());
        let from_device =
            (seed >= 3).then(|| pair.to_b.put(filled(&device, seed, len), &key, 0).start());
        pair.to_b.fence().unwrap();
        let flagged = pair.to_b.put(vec![seed as u8], &flag.key(), 0).start();
        pair.until(|| contents(&flag) == [seed as u8]);
        pattern::check(&target.to_vec().unwrap()[..len], seed);
        pair.ok(flagged);
        drop((from_host.map(|put| pair.ok(put)), from_device.map(|put| pair.ok(put))));
    }
}

fn a_cancelled_receive_on_a_device_loses_no_message(case: &str) {
    let (pair, device) = Pair::with_device(case);
    for rounds in 0..6 {
        let send = pair.to_b.send(1, filled(&device, rounds, large())).start();
        pair.get(pair.b.probe(1));
        let receive = pair.b.recv(1, filled(&device, 9, large())).start();
        (0..rounds).for_each(|_| _ = pair.b.progress() + pair.a.progress());
        drop(receive);
        let again = pair.b.recv(1, filled(&device, 9, large())).start();
        pattern::check(&pair.ok(again).1.to_vec().unwrap(), rounds);
        pair.ok(send);
    }
}

#[test]
fn revoking_a_region_waits_for_the_devices_copies_into_it() {
    for is_from_device in [false, true] {
        let (pair, device) = Pair::with_device("shm");
        let (mut target, len) = (filled(&device, 0, 20_000), 20_000);
        let region = expose(&pair.b, &mut target);
        pair.ok(pair.to_b.put(filled(&device, 1, len), &region.key(), 0).acknowledged().start());
        let (on_host, on_device) = (pattern::bytes(2, len), filled(&device, 2, len));
        let source = if is_from_device { on_device.span() } else { Span::from(&on_host) };
        pair.a
            .scope(rucx_testkit::patience(), |scope| {
                let put = pair.to_b.put(source, &region.key(), 0).start_in(scope);
                // One round takes the put in, and does not see its copy end.
                while pair.b.progress() == 0 {}
                drop(region);
                pattern::check(&target.to_vec().unwrap(), 2);
                pair.until(|| put.is_done());
                put.wait(rucx_testkit::patience()).0
            })
            .unwrap();
    }
}

#[test]
fn a_send_from_a_device_that_was_given_up_is_not_delivered() {
    let (pair, device) = Pair::with_device("shm");
    pair.settle();
    let sent = pair.to_b.send(1, filled(&device, 1, large())).wait(std::time::Duration::ZERO);
    assert_eq!(status(sent), Status::TimedOut);
    let receive = pair.b.recv(1, filled(&device, 0, large())).start();
    assert_eq!(status(pair.wait(receive).0), Status::Canceled);
}

#[test]
fn a_put_from_a_device_that_was_given_up_never_delivers_later_bytes() {
    for is_aborted in [false, true] {
        let (pair, device) = Pair::with_device("shm");
        let (mut target, mut source) = (filled(&device, 0, 20_000), filled(&device, 1, 20_000));
        let region = expose(&pair.b, &mut target);
        pair.ok(pair.to_b.put(filled(&device, 1, 20_000), &region.key(), 0).acknowledged().start());
        if is_aborted {
            let put = pair.to_b.put(source, &region.key(), 0).start();
            pair.to_b.abort();
            source = put.wait(rucx_testkit::patience()).1;
        } else {
            let _ = pair.to_b.put(&source, &region.key(), 0).wait(std::time::Duration::ZERO);
        }
        let mut staging = StagingBuffer::new(&device, 0, 20_000, rucx_testkit::patience()).unwrap();
        staging.span().unwrap().copy_from(Span::from(&pattern::bytes(2, 20_000))).unwrap();
        // SAFETY: the copy is waited for at once.
        unsafe { staging.start_copy(0, source.span_mut().as_span(), Direction::ToDevice) }.unwrap();
        staging.wait().unwrap();
        spin(&pair);
        drop(region);
        pattern::check(&target.to_vec().unwrap(), 1);
    }
}
