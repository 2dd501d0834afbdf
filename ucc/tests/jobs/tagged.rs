//! Tagged sends and receives, outside the order of issue.

use std::time::Duration;

use rucx_testkit::{patience, rng, watchdog};
use rucx_ucc::{
    Builder, Communicator, Config, Context, DataType, ErrorClass, Group, InPlace, ReduceOp, Status,
    View, ViewMut, ranks_to_blame,
};

use crate::device::upload;
use crate::failure::with_child;
use crate::{A_HOST_EACH, ONE_HOST, device, each, near_and_far, ranks};

/// Too large to be sent before it is received.
const LARGE: usize = 1 << 20;

fn pairs() -> impl Iterator<Item = [Communicator; 2]> {
    [ONE_HOST, A_HOST_EACH].into_iter().map(|transports| ranks(2, transports).try_into().unwrap())
}

/// Every rank receives from any rank, and then sends to the one `distance` ahead.
pub(crate) fn check_tagged_ring(c: &Communicator, distance: usize, count: usize) {
    let (to, from) =
        ((c.rank() + distance) % c.size(), (c.rank() + c.size() - distance) % c.size());
    let receive = c.recv_tagged(vec![9_u16; count], None, 0).start();
    let send = c.send_tagged(vec![c.rank() as u16; count], to, 0).start();
    let (received, numbers) = receive.wait(patience());
    let received = received.unwrap();
    assert_eq!((received.rank, received.count), (from, count));
    assert!(numbers == vec![from as u16; count]);
    send.wait(patience()).0.unwrap();
}

#[test]
fn a_receive_and_then_a_send_on_every_rank_do_not_deadlock() {
    for size in [1, 2, 3] {
        near_and_far(size, |c| {
            [0, 1, 20_000, LARGE].into_iter().for_each(|count| check_tagged_ring(&c, 1, count));
        });
    }
}

#[test]
fn messages_and_collectives_do_not_hold_each_other_up() {
    let _watchdog = watchdog();
    for [zero, one] in pairs() {
        let receive = zero.recv_tagged(vec![0_u8], 1, 1).start();
        let send = zero.send_tagged(vec![5_u8; LARGE], 1, 2).start();
        let mut group = Group::new();
        group.add(zero.barrier()).add(one.barrier());
        group.add(zero.send(&[6_u8], 1)).add(one.recv(vec![0_u8], 0));
        group.wait(patience()).unwrap();
        assert!(!receive.test() && !send.test());
        assert_eq!(zero.async_error().unwrap_err().status(), Status::InProgress);

        let barrier = one.barrier().start();
        let (mut bytes, mut group) = (vec![0_u8; LARGE], Group::new());
        group.add(one.send_tagged(&[4_u8], 0, 1)).add(one.recv_tagged(&mut bytes, 0, 2));
        group.wait(patience()).unwrap();
        assert!(bytes == vec![5; LARGE] && receive.wait(patience()).1 == [4] && !barrier.test());
        zero.barrier().wait(patience()).and(send.finish(patience())).unwrap();
        barrier.wait(patience()).unwrap();
    }
}

#[test]
fn messages_match_by_tag_and_sender_in_the_order_of_sending() {
    let (mut rng, tags) = (rng(), [0, 1, 1 << 32, u64::MAX]);
    let message = |_| (tags[rng.usize(..4)], [1, 3, 5000, 40_000][rng.usize(..4)]);
    let messages = Vec::from_iter((0..60).map(message));
    let mut receives = Vec::from_iter(messages.iter().flat_map(|&(tag, _)| [(1, tag), (2, tag)]));
    rng.shuffle(&mut receives);
    near_and_far(3, |c| {
        if c.rank() > 0 {
            let send = |(index, &(tag, count))| {
                c.send_tagged(vec![(100 * c.rank() + index) as u32; count], 0, tag).start()
            };
            let sends = Vec::from_iter(messages.iter().enumerate().map(send));
            c.barrier().wait(patience()).unwrap();
            return sends.into_iter().for_each(|send| send.wait(patience()).0.unwrap());
        }
        // Half are posted early, and half once the messages are on their way.
        let receive =
            |&(from, tag): &(usize, u64)| c.recv_tagged(vec![0_u32; 40_001], from, tag).start();
        let mut requests = Vec::from_iter(receives[..60].iter().map(receive));
        c.barrier().wait(patience()).unwrap();
        requests.extend(receives[60..].iter().map(receive));
        for (place, request) in requests.into_iter().enumerate() {
            let (from, tag) = receives[place];
            let earlier = receives[..place].iter().filter(|&&other| other == (from, tag)).count();
            let mut with_tag = messages.iter().enumerate().filter(|(_, message)| message.0 == tag);
            let (index, &(_, count)) = with_tag.nth(earlier).unwrap();
            let (received, numbers) = request.wait(patience());
            assert_eq!(received.unwrap().count, count);
            assert!(numbers[..count] == vec![(100 * from + index) as u32; count]);
            assert!(numbers[count..] == vec![0; 40_001 - count]);
        }
    });
}

#[test]
fn a_receive_from_any_rank_tells_the_sender() {
    near_and_far(4, |c| {
        if c.rank() > 0 {
            return c
                .send_tagged(&vec![c.rank() as u8; c.rank() * 60_000], 0, 3)
                .wait(patience())
                .unwrap();
        }
        let mut senders = [0; 3].map(|_| {
            let mut bytes = vec![0_u8; 200_000];
            let received = c.recv_tagged(&mut bytes, None, 3).wait(patience()).unwrap();
            assert!(bytes[..received.count] == vec![received.rank as u8; received.rank * 60_000]);
            received.rank
        });
        senders.sort_unstable();
        assert_eq!(senders, [1, 2, 3]);
    });
}

#[test]
fn a_sender_without_credit_waits_but_a_later_tag_gets_through() {
    let _watchdog = watchdog();
    let config = Config::default().with("TLS", ONE_HOST).unwrap();
    let context = Context::new(config.with("UNEXPECTED_LIMIT", "1M").unwrap()).unwrap();
    let ranks = Builder::new(&context).all_in_process(2, patience()).unwrap();
    // Twice, since the credit must come back.
    for _ in 0..2 {
        let send = |index| ranks[0].send_tagged(vec![index as u8; 4000], 1, 1).start();
        let sends = Vec::from_iter((0..200).map(send));
        let last = ranks[0].send_tagged(vec![7_u8], 1, 2).start();
        ranks[1].recv_tagged(&mut [0_u8], 0, 2).wait(patience()).unwrap();
        last.wait(patience()).0.unwrap();
        assert!(sends[20].test_until(patience()) && !sends[199].test());
        for (index, send) in sends.into_iter().enumerate() {
            let mut bytes = [0_u8; 4000];
            ranks[1].recv_tagged(&mut bytes, 0, 1).wait(patience()).unwrap();
            assert!(send.wait(patience()).0.is_ok() && bytes == [index as u8; 4000]);
        }
        // The credits travel ahead of this message.
        ranks[1].send_tagged(&[0_u8], 0, 3).wait(patience()).unwrap();
        ranks[0].recv_tagged(&mut [0_u8], 1, 3).wait(patience()).unwrap();
    }
}

#[test]
fn a_receive_that_is_dropped_or_cancelled_loses_no_message() {
    let _watchdog = watchdog();
    for ([zero, one], len) in pairs().zip([2, LARGE]).chain(pairs().zip([LARGE, 2])) {
        let receive = || one.recv_tagged(vec![0_u8; len], None, 4).start();
        drop(receive());
        let cancelled = receive();
        assert!(cancelled.cancel() && !cancelled.cancel());
        assert_eq!(cancelled.wait(patience()).0.unwrap_err().status(), Status::Canceled);

        let sends =
            [1, 2, 3, 4, 5].map(|value| zero.send_tagged(vec![value as u8; len], 1, 4).start());
        let (first, second) = (receive(), receive());
        assert!(first.test_until(patience()) && second.test_until(patience()) && !first.cancel());
        drop((second, first));
        for value in 1..=5 {
            // From the third on, perhaps while the message is arriving.
            drop(receive());
            drop(receive());
            let (result, bytes) = receive().wait(patience());
            assert!(result.is_ok() && bytes == vec![value; len], "{result:?}, not message {value}");
        }
        sends.into_iter().for_each(|send| send.wait(patience()).0.unwrap());
    }
}

#[test]
fn a_message_that_is_too_long_or_of_another_type_fails_both_ranks() {
    let _watchdog = watchdog();
    for ([zero, one], (count, data_type)) in pairs().zip([(LARGE, DataType::U8), (4, DataType::I8)])
    {
        let send = zero.send_tagged(vec![1_u8; count], 1, 0).start();
        let mut bytes = [0_u8; 4];
        let view = ViewMut::new((&mut bytes[..]).into(), data_type);
        let error = one.recv_tagged(view, 0, 0).wait(patience()).unwrap_err();
        let cause = format!("rank 0 sent {count} of u8, but rank 1 expected 4 of {data_type}");
        assert!(error.cause().ends_with(&cause) && bytes == [0; 4], "{error}");
        assert_eq!(zero.barrier().wait(patience()).unwrap_err().cause(), error.cause());
        assert_eq!(send.wait(patience()).0.is_ok(), count < LARGE);
    }
}

#[test]
fn a_death_ends_every_pending_message_and_names_the_rank() {
    for transports in [ONE_HOST, A_HOST_EACH] {
        let (survivors, mut child) = with_child(1, transports, |mut parent, c| {
            let _never_received = c.send_tagged(vec![0_u8; LARGE], 3, 9).start();
            parent.barrier();
            parent.barrier();
        });
        let from_victim = survivors[0].recv_tagged(vec![0_u8], 1, 0).start();
        let to_victim = survivors[0].send_tagged(vec![0_u8; LARGE], 1, 0).start();
        let from_any = survivors[1].recv_tagged(vec![0_u8], None, 0).start();
        child.barrier();
        child.kill();
        let errors = [
            from_victim.finish(patience()).unwrap_err(),
            to_victim.finish(patience()).unwrap_err(),
            from_any.finish(patience()).unwrap_err(),
            survivors[2].recv_tagged(vec![0_u8; LARGE], 1, 9).wait(patience()).unwrap_err(),
        ];
        for error in errors {
            assert!(error.cause().contains("rank 1 has died"), "{error}");
            assert_eq!(
                (ErrorClass::of(&error), ranks_to_blame(&error)),
                (ErrorClass::Remote, &[1][..])
            );
        }
    }
}

#[test]
fn an_abort_or_a_deadline_ends_the_messages_of_every_rank() {
    let _watchdog = watchdog();
    for ([zero, one], aborts) in pairs().zip([true, false]).chain(pairs().zip([false, true])) {
        let sends =
            [&zero, &one].map(|c| c.send_tagged(vec![0_u8; LARGE], 1 - c.rank(), 1).start());
        let receive = zero.recv_tagged(vec![0_u8], 1, 2).start();
        let cause = if aborts {
            zero.abort();
            "rank 0 aborted the communicator"
        } else {
            receive.finish(Duration::ZERO).unwrap_err();
            "timed out waiting for rank 1"
        };
        assert!(sends[0].test() && receive.test());
        // Its message has been announced, and then taken back.
        let late = one.recv_tagged(vec![0_u8; LARGE], 0, 1).wait(patience());
        assert_eq!(late.unwrap_err().cause(), cause);
        assert!(sends.iter().all(|send| send.finish(patience()).unwrap_err().cause() == cause));
    }
}

#[test]
fn a_rank_that_leaves_fails_only_the_messages_that_need_it() {
    let _watchdog = watchdog();
    for transports in [ONE_HOST, A_HOST_EACH] {
        let [zero, one, two] = ranks(3, transports).try_into().unwrap();
        let has_left = |error: rucx_ucc::Error| error.cause() == "rank 1 has left the communicator";
        let receive = zero.recv_tagged(vec![0_u8], 1, 1).start();
        let send = zero.send_tagged(vec![0_u8; LARGE], 1, 1).start();
        let from_any = zero.recv_tagged(vec![0_u8], None, 2).start();
        one.send_tagged(&[8_u8], 0, 3).wait(patience()).unwrap();
        // A receive that has matched nothing does not turn the drop into an abort.
        let unmatched = one.recv_tagged(vec![0_u8], None, 4).start();
        drop(one);
        assert_eq!(unmatched.finish(patience()).unwrap_err().status(), Status::Canceled);
        assert!(has_left(receive.finish(patience()).unwrap_err()));
        assert!(has_left(send.finish(patience()).unwrap_err()));
        assert!(has_left(zero.send_tagged(&[0_u8], 1, 0).wait(patience()).unwrap_err()));

        let mut last_words = [0_u8];
        zero.recv_tagged(&mut last_words, 1, 3).wait(patience()).unwrap();
        assert!(last_words == [8] && !from_any.test());
        drop(two);
        let error = from_any.finish(patience()).unwrap_err();
        assert_eq!(error.cause(), "every other rank has left the communicator");
        zero.destroy(patience()).unwrap();
    }
}

#[test]
fn finalize_waits_for_tagged_messages() {
    let _watchdog = watchdog();
    for [zero, one] in pairs() {
        drop(zero.send_tagged(vec![3_u8; LARGE], 1, 0).start());
        let receive = one.recv_tagged(vec![0_u8; LARGE], 0, 0).start();
        zero.destroy(patience()).unwrap();
        let (result, bytes) = receive.wait(patience());
        assert!(result.is_ok() && bytes == vec![3; LARGE], "{result:?}");
    }
}

#[test]
fn communicators_on_one_worker_keep_their_tagged_messages_apart() {
    near_and_far(2, |c| {
        let (twin, peer) = (c.split(Some(0), 0, patience()).unwrap().unwrap(), 1 - c.rank());
        let mut numbers = [0_u8; 2];
        c.send_tagged(&[1_u8], peer, 0).wait(patience()).unwrap();
        twin.send_tagged(&[2_u8], peer, 0).wait(patience()).unwrap();
        twin.recv_tagged(&mut numbers[1], None, 0).wait(patience()).unwrap();
        c.recv_tagged(&mut numbers[0], None, 0).wait(patience()).unwrap();
        c.all_reduce(InPlace, &mut numbers, ReduceOp::Sum).wait(patience()).unwrap();
        assert_eq!(numbers, [2, 4]);
    });
}

#[test]
fn tagged_messages_leave_and_reach_a_device() {
    for transports in [ONE_HOST, A_HOST_EACH] {
        each(device::ranks(2, transports), |c| {
            for len in [3, LARGE] {
                let (peer, input) = (1 - c.rank(), upload(&c, &vec![c.rank() as u8; len]));
                let mut output = upload(&c, &vec![9; len + 1]);
                let mut group = Group::new();
                group.add(c.recv_tagged(ViewMut::new(output.span_mut(), DataType::U8), peer, 0));
                group.add(c.send_tagged(View::new(input.span(), DataType::U8), peer, 0));
                group.wait(patience()).unwrap();
                assert!(output.to_vec().unwrap() == [vec![peer as u8; len], vec![9]].concat());
            }
        });
    }
}
