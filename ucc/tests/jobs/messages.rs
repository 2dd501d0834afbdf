//! Sends and receives, groups, and requests.

use std::sync::Arc;

use rucx_testkit::{patience, until, watchdog};
use rucx_ucc::{
    Communicator, DataType, ErrorClass, Group, InPlace, ReduceOp, Status, View, ViewMut,
};
use rucx_ucp::device::DeviceBuffer;

use crate::{A_HOST_EACH, ONE_HOST, near_and_far, ranks};

/// Too large to be sent before it is received.
const LARGE: usize = 1 << 20;

pub(crate) fn check_ring(communicator: &Communicator, count: usize) {
    let (rank, size) = (communicator.rank(), communicator.size());
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let mine = vec![rank as u32; count];
    let (mut from_previous, mut from_self, mut total) = (vec![9; count], vec![9; count], [1_i64]);
    let mut inner = Group::new();
    inner
        .add(communicator.recv(&mut from_previous, previous))
        .add(communicator.recv(&mut from_self, rank));
    let mut outer = Group::new();
    outer.add(communicator.send(&mine, next)).add(communicator.send(&mine, rank));
    outer.add(communicator.all_reduce(InPlace, &mut total, ReduceOp::Sum)).nest(inner);
    outer.wait(patience()).unwrap();
    assert!(from_previous == vec![previous as u32; count] && from_self == mine);
    assert_eq!(total, [size as i64]);
}

pub(crate) fn check_on_device(communicator: &Communicator) {
    let (rank, size) = (communicator.rank(), communicator.size());
    let upload = |byte| {
        DeviceBuffer::from_slice(communicator.context().device().unwrap(), 0, &vec![byte; LARGE])
            .unwrap()
    };
    let (input, mut output) = (upload(rank as u8), upload(9));
    let mut ring = Group::new();
    ring.add(communicator.send(View::new(input.span(), DataType::U8), (rank + 1) % size));
    ring.add(
        communicator.recv(ViewMut::new(output.span_mut(), DataType::U8), (rank + size - 1) % size),
    );
    ring.wait(patience()).unwrap();
    assert!(output.to_vec().unwrap() == vec![((rank + size - 1) % size) as u8; LARGE]);

    let ranges = Vec::from_iter((0..size).map(|peer| 1000 * peer..1000 * (peer + 1)));
    let (from, to) =
        (View::new(input.span(), DataType::U8), ViewMut::new(output.span_mut(), DataType::U8));
    communicator.all_to_all_v(from, &ranges, to, &ranges).wait(patience()).unwrap();
    let received = output.to_vec().unwrap();
    assert!(
        ranges.into_iter().enumerate().all(|(peer, range)| received[range] == [peer as u8; 1000])
    );
}

#[test]
fn a_ring_in_nested_groups_does_not_deadlock() {
    for size in [1, 2, 5] {
        near_and_far(size, |communicator| {
            [0, 1, LARGE].into_iter().for_each(|count| check_ring(&communicator, count))
        });
    }
}

#[test]
fn messages_between_two_ranks_keep_their_order_empty_ones_too() {
    near_and_far(2, |communicator| {
        for (value, count) in [LARGE, 0, 1, 0, 5000].into_iter().enumerate() {
            let mut numbers = vec![value as f64; count];
            if communicator.rank() == 0 {
                communicator.send(&numbers, 1).wait(patience()).unwrap();
            } else {
                numbers.fill(-1.0);
                communicator.recv(&mut numbers, 0).wait(patience()).unwrap();
                assert!(numbers == vec![value as f64; count]);
            }
        }
    });
}

#[test]
fn requests_run_in_the_order_of_issue_with_nobody_waiting() {
    let _watchdog = watchdog();
    for transports in [ONE_HOST, A_HOST_EACH] {
        let ranks = ranks(3, transports);
        let issue = |communicator: &Communicator| {
            let array = communicator.allocate::<u64>(50_000).unwrap();
            array.write(0, &[1; 50_000]).unwrap();
            // Each works on the result of the one before, and their requests are dropped.
            (0..4).for_each(|_| {
                drop(communicator.all_reduce(InPlace, array.clone(), ReduceOp::Sum).start())
            });
            communicator.reduce(array, vec![0; 50_000], ReduceOp::Sum, 0).start()
        };
        let mut requests = vec![issue(&ranks[0]), issue(&ranks[1])];
        assert_eq!(ErrorClass::of(&ranks[0].async_error().unwrap_err()), ErrorClass::InProgress);
        requests.push(issue(&ranks[2]));
        until("the requests to end by themselves", || {
            requests.iter().all(|request| request.test())
        });
        let (result, (_, sums)) = requests.swap_remove(0).wait(patience());
        result.unwrap();
        assert!(sums == [3_u64.pow(5); 50_000]);
        ranks[0].async_error().unwrap();
    }
}

#[test]
fn one_thread_drives_all_ranks_with_a_group() {
    let _watchdog = watchdog();
    let ranks = ranks(4, ONE_HOST);
    let arrays = Vec::from_iter(
        ranks.iter().map(|communicator| communicator.register(vec![2_i32; LARGE]).unwrap()),
    );
    let product = || {
        let mut group = Group::new();
        for (communicator, array) in ranks.iter().zip(&arrays) {
            group.add(communicator.all_reduce(InPlace, array.clone(), ReduceOp::Product));
        }
        group
    };
    product().wait(patience()).unwrap();
    product().start().wait(patience()).unwrap();
    assert!(arrays.iter().all(|array| array.to_vec().unwrap() == vec![1 << 16; LARGE]));
}

#[test]
fn a_group_with_a_wrong_argument_issues_nothing() {
    let ranks = ranks(2, ONE_HOST);
    let mut group = Group::new();
    group.add(ranks[0].barrier()).add(ranks[0].send(&[1_u8], 7));
    assert_eq!(group.wait(patience()).unwrap_err().status(), Status::InvalidParam);
    ranks[0].async_error().unwrap();
}

#[test]
fn a_dropped_or_forgotten_request_keeps_its_buffer_from_others() {
    let ranks = ranks(2, ONE_HOST);
    let array = ranks[1].register(vec![0_u8; LARGE]).unwrap();
    drop(ranks[1].recv(array.clone(), 0).start());
    std::mem::forget(ranks[1].recv(vec![0_u8; LARGE], 0).start());
    let (busy, array) = array.deregister().unwrap_err().into_parts();
    assert_eq!(busy.status(), Status::Busy);

    let bystander = vec![7_u8; LARGE];
    for value in [1, 2] {
        ranks[0].send(vec![value as u8; LARGE], 1).wait(patience()).unwrap();
    }
    ranks[1].finalize(patience()).unwrap();
    let mut array = Some(array);
    until("the dropped request's buffer to be freed", || {
        match array.take().unwrap().deregister() {
            Ok(received) => received == vec![1; LARGE],
            Err(busy) => array.replace(busy.into_parts().1).is_some(),
        }
    });
    assert!(bystander == vec![7; LARGE]);
}

#[test]
fn two_threads_can_wait_on_one_communicator() {
    let _watchdog = watchdog();
    let [zero, one] = <[_; 2]>::try_from(ranks(2, ONE_HOST)).unwrap().map(Arc::new);
    let waiters = [0; 2].map(|_| {
        let zero = zero.clone();
        std::thread::spawn(move || (0..100).for_each(|_| zero.barrier().wait(patience()).unwrap()))
    });
    for round in 0..200 {
        if round % 50 == 0 {
            // Long enough for both to fall asleep.
            std::thread::sleep(patience() / 4000);
        }
        one.barrier().wait(patience()).unwrap();
    }
    waiters.into_iter().for_each(|waiter| waiter.join().unwrap());
}

#[test]
fn a_receive_that_is_given_up_leaves_its_message_first_in_line() {
    for (transports, len) in [(ONE_HOST, 2), (ONE_HOST, LARGE), (crate::A_HOST_EACH, LARGE)] {
        let ranks = ranks(2, transports);
        let receive = || ranks[1].recv(vec![0_u8; len], 0).start();
        // Before any message: one that is posted, and one that waits behind it. Neither holds up a send.
        let (posted, queued) = (ranks[1].recv(vec![0_f32; 7], 0).start(), receive());
        assert!(!posted.test_until(std::time::Duration::from_millis(2)));
        drop((queued, posted));
        ranks[1].send(&[9_u8], 0).wait(patience()).unwrap();
        ranks[0].recv(&mut [0_u8], 1).wait(patience()).unwrap();

        let sends = [1, 2, 3, 4, 5].map(|value| ranks[0].send(vec![value as u8; len], 1).start());
        // After their messages have arrived, and once more after one has been requeued.
        let (first, second) = (receive(), receive());
        assert!(second.test_until(patience()));
        drop((first, second));
        drop(receive());
        for value in 1..=5 {
            // From the third on, while the message is arriving.
            drop(receive());
            let (result, bytes) = receive().wait(patience());
            assert!(result.is_ok() && bytes == vec![value; len], "{result:?}, not message {value}");
        }
        sends.into_iter().for_each(|send| send.wait(patience()).0.unwrap());
    }
}

#[test]
fn a_requeued_message_reaches_a_device_and_is_checked_like_any_other() {
    let ranks = ranks(2, ONE_HOST);
    let device = rucx_ucp::device::for_tests();
    ranks[1].context().set_device(device.clone()).unwrap();
    let requeue = || {
        ranks[0].send(b"kv", 1).wait(patience()).unwrap();
        assert!(
            ranks[1].recv(ranks[1].allocate::<u8>(2).unwrap(), 0).start().test_until(patience())
        );
    };
    requeue();
    let mut buffer = DeviceBuffer::from_slice(&device, 0, b"..").unwrap();
    let view = rucx_ucc::ViewMut::new(buffer.span_mut(), rucx_ucc::DataType::U8);
    ranks[1].recv(view, 0).wait(patience()).unwrap();
    assert_eq!(buffer.to_vec().unwrap(), b"kv");
    requeue();
    let error = ranks[1].recv(&mut [0_u8; 3], 0).wait(patience()).unwrap_err();
    assert!(error.cause().ends_with("sent 2 of u8, but rank 1 expected 3 of u8"), "{error}");
}
