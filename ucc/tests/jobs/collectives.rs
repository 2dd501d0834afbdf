//! Every collective gives the result of scalar code.

use std::sync::Mutex;

use rucx_testkit::{Rng, group, patience};
use rucx_ucc::{Communicator, ErrorClass, InPlace, ReduceOp, Status, f16};

use crate::reference::Collective::{AllGather, Broadcast, Reduce, ReduceScatter};
use crate::reference::{COLLECTIVES, Case, Memory, check_every_collective, check_every_reduction};
use crate::{A_HOST_EACH, ONE_HOST, context, each, join, near_and_far, ranks};

#[test]
fn one_to_nine_processes_get_every_type_and_operation_right() {
    for size in 1..=9 {
        group(size, (), |mut member, ()| {
            let communicator = join(&mut member, &context(ONE_HOST));
            assert_eq!(communicator.local_ranks(), Vec::from_iter(0..member.size));
            check_every_reduction(&communicator, &[3, 4201]);
            let large = if member.size <= 3 { 140_001 } else { 9001 };
            check_every_collective(&communicator, Memory::Heap, &[0, 1, large]);
        });
    }
}

#[test]
fn one_to_nine_hosts_get_every_type_and_operation_right() {
    for size in 1..=9 {
        each(ranks(size, A_HOST_EACH), |communicator| {
            assert_eq!(communicator.local_ranks(), [communicator.rank()]);
            check_every_reduction(&communicator, &[if size % 2 == 0 { 3 } else { 4500 }]);
            check_every_collective(&communicator, Memory::Heap, &[1, 17_001]);
        });
    }
}

#[test]
fn allocated_buffers_work_alone_and_beside_ordinary_ones() {
    for size in [2, 3, 5] {
        group(size, (), |mut member, ()| {
            let communicator = join(&mut member, &context(ONE_HOST));
            check_every_collective(&communicator, Memory::Allocated, &[0, 5, 9001]);
            if member.size == 2 {
                check_every_collective(&communicator, Memory::Allocated, &[300_001]);
            }
            check_every_collective(&communicator, Memory::Mixed, &[9001]);
        });
    }
}

#[test]
fn counts_around_every_threshold_work() {
    near_and_far(2, |communicator| {
        let edges = [10, 256, 512, 1024, 16_384, 32_768, 65_536]
            .into_iter()
            .flat_map(|edge| [edge, edge + 1]);
        for count in edges {
            COLLECTIVES
                .into_iter()
                .for_each(|collective| Case::new(collective, count).check(&communicator));
        }
    });
}

#[test]
fn buffers_larger_than_a_segment_and_the_cache_work() {
    each(ranks(2, ONE_HOST), |communicator| {
        Case::new(AllGather, (2 << 20) + 3).check(&communicator)
    });
    each(ranks(3, A_HOST_EACH), |communicator| {
        for (collective, count) in
            [(Broadcast, 1_100_003), (Reduce, 1_100_003), (ReduceScatter, 400_003)]
        {
            Case { root: 1, ..Case::new(collective, count) }.check(&communicator);
        }
    });
}

/// The "Zero length" scenario.
#[test]
fn nothing_can_be_reduced_with_the_most_verbose_logging() {
    for transports in [ONE_HOST, A_HOST_EACH] {
        group(2, transports.to_owned(), |mut member, transports| {
            let context = context(&transports);
            rucx_ucs::log_to_stderr(
                context.config().clone().with("LOG_LEVEL", "trace").unwrap().log_level(),
            );
            let communicator = join(&mut member, &context);
            for memory in [Memory::Heap, Memory::Allocated, Memory::Registered] {
                check_every_collective(&communicator, memory, &[0]);
            }
            let registered = communicator.register(Vec::<f32>::new()).unwrap();
            let window = communicator.register_window(&registered, patience()).unwrap();
            communicator.all_reduce(InPlace, &*window, ReduceOp::Average).wait(patience()).unwrap();
            assert_eq!(window.write(0, &[1.0]).unwrap_err().status(), Status::OutOfRange);
        });
    }
}

/// Sums numbers that round differently in each order.
pub(crate) fn inexact_sums(communicator: &Communicator) -> Vec<u32> {
    let mut rng = Rng::with_seed(communicator.rank() as u64);
    let mut sums = Vec::new();
    for count in [100, 3000, 50_000] {
        let mut numbers =
            Vec::from_iter((0..count).map(|_| rng.f32() * 10_f32.powi(rng.i32(-3..4))));
        numbers[0] = f32::from_bits(0x7fc0_0001 + communicator.rank() as u32);
        communicator.all_reduce(InPlace, &mut numbers, ReduceOp::Sum).wait(patience()).unwrap();
        sums.extend(numbers.into_iter().map(f32::to_bits));
    }
    sums
}

#[test]
fn all_ranks_get_the_same_bits_in_every_run() {
    for transports in [ONE_HOST, A_HOST_EACH] {
        let results = Mutex::new(Vec::new());
        for _ in 0..2 {
            each(ranks(5, transports), |communicator| {
                let sums = inexact_sums(&communicator);
                results.lock().unwrap().push(sums);
            });
        }
        let results = results.into_inner().unwrap();
        assert!(results.len() == 10 && results.iter().all(|sums| *sums == results[0]));
    }
}

#[test]
fn partial_sums_of_16_bit_floats_neither_round_nor_overflow() {
    near_and_far(4, |communicator| {
        for count in [1, 40_000] {
            let mut numbers =
                vec![
                    f16::from_f32([60_000.0, 60_000.0, -60_000.0, 32.0][communicator.rank()]);
                    count
                ];
            communicator.all_reduce(InPlace, &mut numbers, ReduceOp::Sum).wait(patience()).unwrap();
            assert!(numbers.iter().all(|&sum| sum == f16::from_f32(60_032.0)));
        }
    });
}

#[test]
fn all_to_all_v_moves_ranges_of_any_length_to_any_place() {
    near_and_far(4, |communicator| {
        let (rank, size) = (communicator.rank(), communicator.size());
        let len = |from: usize, to: usize| [0, 1, 700, 90_000][(from + 2 * to + from * to) % 4];
        let value = |from: usize, to: usize| (10 * from + to) as u64;
        // Backwards, and with gaps.
        let ranges = |len: &dyn Fn(usize) -> usize| {
            Vec::from_iter(
                (0..size).map(|peer| (size - peer) * 100_000..(size - peer) * 100_000 + len(peer)),
            )
        };
        let (sent, received) = (ranges(&|to| len(rank, to)), ranges(&|from| len(from, rank)));
        let [mut input, mut output, mut expected] = [0; 3].map(|_| vec![u64::MAX; 500_000]);
        for peer in 0..size {
            input[sent[peer].clone()].fill(value(rank, peer));
            expected[received[peer].clone()].fill(value(peer, rank));
        }
        communicator.all_to_all_v(&input, &sent, &mut output, &received).wait(patience()).unwrap();
        assert!(output == expected);
    });
}

#[test]
fn a_barrier_holds_until_the_last_rank_arrives() {
    for transports in [ONE_HOST, A_HOST_EACH] {
        let ranks = ranks(3, transports);
        let early = [ranks[0].barrier().start(), ranks[1].barrier().start()];
        assert!(early.iter().all(|request| !request.test_until(patience() / 1000)));
        ranks[2].barrier().wait(patience()).unwrap();
        early.into_iter().for_each(|request| request.wait(patience()).unwrap());
    }
}

#[test]
fn a_wrong_argument_is_named_and_does_no_harm() {
    each(ranks(2, ONE_HOST), |communicator| {
        let refused = |result: rucx_ucc::Result<()>, cause: &str| {
            let error = result.unwrap_err();
            assert!(error.cause().contains(cause), "{error}");
            assert_eq!(ErrorClass::of(&error), ErrorClass::InvalidArgument);
            assert_eq!(communicator.last_error().unwrap().cause(), error.cause());
        };
        let (c, sum, array) =
            (&communicator, ReduceOp::Sum, communicator.allocate::<i32>(8).unwrap());
        let part = |range| array.slice(range).unwrap();
        refused(
            c.all_reduce(&[1; 3], &mut [0; 4], sum).wait(patience()),
            "the input has 3 elements",
        );
        refused(c.all_gather(&[1; 3], &mut [0; 7]).wait(patience()), "no multiple of 2");
        refused(c.broadcast(InPlace, &mut [0], 2).wait(patience()), "root 2");
        refused(c.send(&[0], 5).wait(patience()), "peer 5");
        refused(c.send::<u8, _>(InPlace, 0).wait(patience()), "in place");
        refused(c.all_to_all(InPlace, &mut [0; 2]).wait(patience()), "in place");
        refused(c.all_reduce(part(0..4), part(1..5), sum).wait(patience()), "overlap");
        refused(
            c.all_to_all_v(&[0; 2], &[0..1, 1..3], &mut [0; 2], &[0..1, 1..2]).wait(patience()),
            "1..3",
        );
        refused(c.all_to_all_v(&[0; 2], &[], &mut [0; 2], &[]).wait(patience()), "0 ranges for 2");
        refused(c.all_gather_v(&[0], &mut [0], &[1]).wait(patience()), "1 counts for 2 ranks");
        refused(
            c.all_gather_v(&[0], &mut [0; 3], &[1, 1]).wait(patience()),
            "the output has 3 elements, but the counts need 2",
        );
        refused(
            c.reduce_scatter_v(InPlace, &mut [0; 3], &[usize::MAX, 4], sum).wait(patience()),
            "the buffer has 3 elements",
        );
        refused(c.all_gather_v(part(1..3), part(0..4), &[2, 2]).wait(patience()), "overlap");
        refused(
            c.all_reduce(InPlace, &mut [0.0_f32], ReduceOp::BitXor).wait(patience()),
            "the type f32 has no bitwise xor",
        );

        // NCCL's way of saying "in place".
        let own = part(4 * c.rank()..4 * c.rank() + 4);
        own.write(0, &[c.rank() as i32 + 1; 4]).unwrap();
        c.all_gather(own, &array).wait(patience()).unwrap();
        assert_eq!(array.to_vec().unwrap(), [1, 1, 1, 1, 2, 2, 2, 2]);
    });
}
