//! Many communicators on one worker: what they cost, and that each lives and fails alone.

use std::thread;
use std::time::Duration;

use rucx_testkit::{Errno, Log, Usage, group, libc, patience, restrict, spawn, until, watchdog};
use rucx_ucc::{Builder, Communicator, Context, InPlace, ReduceOp, Status, ranks_to_blame};

use crate::reference::{Case, Collective};
use crate::{A_HOST_EACH, ONE_HOST, context, each, join, near_and_far};

fn duplicate(communicator: &Communicator) -> Communicator {
    communicator.split(Some(0), 0, patience()).unwrap().unwrap()
}

/// Two communicators of two ranks, on the same two workers.
fn two_pairs(context: &Context) -> [Vec<Communicator>; 2] {
    [(); 2].map(|()| Builder::new(context).all_in_process(2, patience()).unwrap())
}

#[test]
fn five_hundred_communicators_share_the_connections_and_one_thread() {
    group(3, (), |mut member, ()| {
        restrict::descriptors(1024);
        let context = context("all");
        let world = join(&mut member, &context);
        world.barrier().start().wait(patience()).unwrap();
        let level = Usage::now();
        let mut make = |index| match index % 25 {
            0 => join(&mut member, &context),
            _ => duplicate(&world),
        };
        let all = Vec::from_iter((0..500).map(&mut make));
        let sum = |(communicator, index): (&Communicator, u32)| {
            communicator.all_reduce(InPlace, vec![index], ReduceOp::Sum).start()
        };
        // Each rank starts them in another order.
        let mut order = Vec::from_iter(all.iter().zip(0..));
        order.rotate_left(100 * world.rank());
        let requests = Vec::from_iter(order.iter().copied().map(sum));
        for (request, (_, index)) in requests.into_iter().zip(order) {
            let (result, sum) = request.wait(patience());
            assert_eq!((result.map_err(|error| error.to_string()), sum), (Ok(()), vec![3 * index]));
        }
        until("the bootstraps to end", || {
            let now = Usage::now();
            now.threads <= level.threads && now.descriptors <= level.descriptors + 500 / 8
        });
        for communicator in &all {
            assert_eq!(communicator.local_ranks(), [0, 1, 2]);
            let mut large = [1_u64; 600];
            communicator.all_reduce(InPlace, &mut large, ReduceOp::Sum).wait(patience()).unwrap();
            assert_eq!(large[599], 3);
        }
        drop(all);
        until("the descriptors to close", || Usage::now().descriptors <= level.descriptors);
        world.barrier().wait(patience()).unwrap();
    });
}

#[test]
fn an_abort_in_mid_transfer_frees_its_buffers_and_leaves_the_others_alone() {
    let mut rng = rucx_testkit::rng();
    for transports in [ONE_HOST, A_HOST_EACH] {
        let context = context(transports);
        let kept = Builder::new(&context).all_in_process(2, patience()).unwrap();
        for aborting in [0, 1, 0, 1, 0, 1] {
            let doomed = Builder::new(&context).all_in_process(2, patience()).unwrap();
            let transfers = [&doomed, &kept].map(|pair| {
                (
                    pair[0].send(vec![7_u8; 8 << 20], 1).start(),
                    pair[1].recv(vec![0_u8; 8 << 20], 0).start(),
                )
            });
            thread::sleep(Duration::from_micros(rng.u64(..3000)));
            doomed[aborting].abort();
            let [(lost_send, lost_recv), (send, recv)] = transfers;
            let ((sent, _), (received, mut buffer)) =
                (lost_send.wait(patience()), lost_recv.wait(patience()));
            buffer.fill(9);
            for error in [sent.err(), received.err()].into_iter().flatten() {
                assert_eq!(error.cause(), format!("rank {aborting} aborted the communicator"));
            }
            send.wait(patience()).0.unwrap();
            let (result, bytes) = recv.wait(patience());
            assert!(result.is_ok() && bytes == vec![7; 8 << 20], "{result:?}");
            assert!(buffer == vec![9; 8 << 20]);
        }
    }
}

#[test]
fn threads_use_fail_and_drop_their_own_communicators_at_once() {
    near_and_far(2, |world| {
        let parents = [(); 4].map(|()| duplicate(&world));
        thread::scope(|scope| {
            for (index, parent) in parents.iter().enumerate() {
                scope.spawn(move || {
                    for round in index..index + 12 {
                        let own = duplicate(parent);
                        // Some threads are asleep while others work.
                        thread::sleep(Duration::from_millis((round + own.rank()) as u64 % 3));
                        Case::new(Collective::AllReduce, [3, 20_000][round % 2]).check(&own);
                        parent.barrier().start().wait(patience()).unwrap();
                        if round % 3 == own.rank() {
                            own.abort();
                        } else if round % 3 < 2 {
                            let error = own.barrier().wait(patience()).unwrap_err();
                            assert_eq!(ranks_to_blame(&error), [round % 3], "{error}");
                            assert_ne!(error.status(), Status::TimedOut);
                        }
                    }
                });
            }
        });
        world.barrier().wait(patience()).unwrap();
    });
}

#[test]
fn a_rank_that_leaves_one_communicator_is_missed_there_and_nowhere_else() {
    for (transports, len) in
        [(ONE_HOST, 0), (ONE_HOST, 8 << 20), (A_HOST_EACH, 0), (A_HOST_EACH, 8 << 20)]
    {
        let _watchdog = watchdog();
        let [kept, mut ended] = two_pairs(&context(transports));
        ended[1].send(&[5_u8], 0).wait(patience()).unwrap();
        let unmatched = (len > 0).then(|| ended[0].send(vec![0_u8; len], 1).start());
        ended.pop();
        let error = match unmatched {
            Some(send) => send.wait(patience()).0.unwrap_err(),
            None => {
                let mut last = [0_u8];
                ended[0].recv(&mut last, 1).wait(patience()).unwrap();
                assert_eq!(last, [5]);
                ended[0].recv(&mut last, 1).wait(patience()).unwrap_err()
            }
        };
        assert_eq!(error.cause(), "rank 1 has left the communicator");
        assert_eq!(ended[0].shrink(&[], patience()).unwrap().size(), 1);
        each(kept, |communicator| Case::new(Collective::AllReduce, 5).check(&communicator));
    }
}

#[test]
fn messages_that_nobody_receives_hold_up_only_their_own_communicator() {
    for transports in [ONE_HOST, A_HOST_EACH] {
        let config = context(transports).config().clone().with("UNEXPECTED_LIMIT", "1M").unwrap();
        let [other, flooded] = two_pairs(&Context::new(config).unwrap());
        let sends = Vec::from_iter((0..3000_u32).map(|n| flooded[0].send(vec![n; 100], 1).start()));
        let barrier = || {
            let first = other[0].barrier().start();
            other[1].barrier().wait(patience()).and(first.wait(patience())).unwrap();
            other[1].async_error().unwrap();
        };
        until("a window of messages to leave", || {
            barrier();
            sends[300].test()
        });
        (0..100).for_each(|_| barrier());
        assert!(!sends[1000].test(), "more than the limit is waiting");
        let message = other[0].send(vec![1_u8], 1).start();
        other[1].recv(&mut [0_u8], 0).wait(patience()).and(message.wait(patience()).0).unwrap();
        for n in 0..3000 {
            let mut numbers = [0_u32; 100];
            flooded[1].recv(&mut numbers, 0).wait(patience()).unwrap();
            assert_eq!(numbers, [n; 100]);
        }
    }
}

#[test]
fn ranks_that_both_send_before_they_receive_never_run_out_of_credit() {
    let config = context(ONE_HOST).config().clone().with("UNEXPECTED_LIMIT", "1M").unwrap();
    let ranks = Builder::new(&Context::new(config).unwrap()).all_in_process(2, patience());
    each(ranks.unwrap(), |communicator| {
        let other = 1 - communicator.rank();
        for _ in 0..2000 {
            communicator.send(&[0_u8; 500], other).wait(patience()).unwrap();
            communicator.recv(&mut [0_u8; 500], other).wait(patience()).unwrap();
        }
    });
}

#[test]
fn the_messages_of_dropped_communicators_are_freed() {
    spawn((), |_, ()| {
        let context = context(ONE_HOST);
        let kept = Builder::new(&context).all_in_process(2, patience()).unwrap();
        let round = |index: usize| {
            let pair = Builder::new(&context).all_in_process(2, patience()).unwrap();
            let sends = Vec::from_iter((0..200).map(|_| pair[0].send(vec![1_u8; 2000], 1).start()));
            until("the messages to leave", || pair[1].async_error().is_ok() && sends[199].test());
            pair.get(index % 3).into_iter().for_each(Communicator::abort);
        };
        (0..10).for_each(round);
        let level = rucx_testkit::heap_bytes();
        (0..100).for_each(round);
        assert!(rucx_testkit::heap_bytes() < level + (16 << 20), "40 MB were sent");
        drop(kept);
    })
    .join_long();
}

#[test]
fn shrinks_that_leave_out_a_live_rank_keep_no_worker_or_thread_each() {
    spawn((), |_, ()| {
        let context = context(ONE_HOST);
        let mut kept = Vec::new();
        let mut shrink = || {
            let mut pair = Builder::new(&context).all_in_process(2, patience()).unwrap();
            let (outsider, old) = (pair.remove(1), pair.remove(0));
            kept.push((old.shrink(&[1], patience()).unwrap(), outsider));
        };
        shrink();
        let level = Usage::now();
        (0..40).for_each(|_| shrink());
        until("the counts to settle", || {
            kept.iter().for_each(|(_, outsider)| drop(outsider.async_error()));
            let now = Usage::now();
            now.threads <= level.threads + 1 && now.descriptors <= level.descriptors + 10
        });
        for (_, outsider) in &kept[..3] {
            assert_eq!(outsider.shrink(&[], patience()).unwrap_err().status(), Status::Rejected);
        }
    })
    .join_long();
}

#[test]
fn ranks_of_one_host_that_cannot_share_memory_warn_once_unless_that_was_asked_for() {
    for case in [("all", false, 0), ("all", true, 1), (A_HOST_EACH, true, 0)] {
        let case = (case.0.to_owned(), case.1, case.2);
        group(3, case, |mut member, (transports, is_refused, expected): (String, bool, usize)| {
            let log = Log::install();
            if is_refused && member.rank == 1 {
                restrict::refuse(&[libc::SYS_memfd_create], Errno::EPERM);
            }
            let world = join(&mut member, &context(&transports));
            Case::new(Collective::AllReduce, 5000).check(&duplicate(&world));
            let mut warnings = log.take_events();
            warnings.retain(|event| event.is_warning && event.target.starts_with("rucx_ucc"));
            assert_eq!(member.all_gather(&warnings.len()), [0, expected, 0]);
        });
    }
}
