//! Splitting, suspending and ending a communicator.

use rucx_testkit::{Usage, group, patience};
use rucx_ucc::{Builder, ErrorClass, InPlace, ReduceOp, Staging, Status, UniqueId, ranks_to_blame};

use crate::reference::{Case, Collective};
use crate::{ONE_HOST, context, each, join, near_and_far, ranks};

#[test]
fn split_orders_each_colour_by_key_and_then_by_rank() {
    near_and_far(6, |communicator| {
        let rank = communicator.rank();
        let (color, key) =
            [(Some(7), 5), (Some(0), 0), (Some(7), -1), (None, 0), (Some(7), 5), (Some(0), 0)]
                [rank];
        if let Some(part) = communicator.split(color, key, patience()).unwrap() {
            let mut members = vec![0; part.size()];
            part.all_gather(&[rank as u8], &mut members).wait(patience()).unwrap();
            assert_eq!(members, if color == Some(7) { &[2, 0, 4][..] } else { &[1, 5] });
            assert_eq!(usize::from(members[part.rank()]), rank);
        } else {
            assert_eq!(rank, 3);
        }
        Case::new(Collective::AllReduce, 5).check(&communicator);
    });
}

#[test]
fn a_healthy_communicator_shrinks_and_goes_on_working() {
    near_and_far(4, |communicator| {
        for excluded in [0, 2] {
            if communicator.rank() != excluded {
                let smaller = communicator.shrink(&[excluded], patience()).unwrap();
                let rank = communicator.rank() - usize::from(communicator.rank() > excluded);
                assert_eq!((smaller.rank(), smaller.size()), (rank, 3));
                Case::new(Collective::AllGather, 5).check(&smaller);
            }
            Case::new(Collective::AllReduce, 5).check(&communicator);
        }
    });
}

#[test]
fn suspend_gives_the_buffers_back_until_resume() {
    group(2, (), |mut member, ()| {
        let communicator = join(&mut member, &context(ONE_HOST));
        assert_eq!(
            ErrorClass::of(&communicator.resume(patience()).unwrap_err()),
            ErrorClass::InvalidUsage
        );
        member.barrier();
        let idle = Usage::now().descriptors;
        for _ in 0..3 {
            Case::new(Collective::AllReduce, 100_000).check(&communicator);
            communicator.staged_buffer::<u8>(Staging::Send, 1 << 20).unwrap();
            communicator.suspend(patience()).unwrap();
            rucx_testkit::until("the buffers' descriptors to close", || {
                Usage::now().descriptors <= idle
            });
            assert!(
                communicator.barrier().wait(patience()).unwrap_err().cause().contains("suspended")
            );
            communicator.resume(patience()).unwrap();
        }
        member.barrier();
    });
}

#[test]
fn finalize_finishes_what_was_issued_and_refuses_the_rest() {
    near_and_far(2, |communicator| {
        let request = communicator.all_reduce(InPlace, vec![1_u32; 100_000], ReduceOp::Sum).start();
        communicator.finalize(patience()).unwrap();
        assert!(request.test());
        let refused = communicator.barrier().wait(patience()).unwrap_err();
        assert_eq!(ErrorClass::of(&refused), ErrorClass::InvalidUsage);
        communicator.destroy(patience()).unwrap();
        let (result, sums) = request.wait(patience());
        assert!(result.is_ok() && sums == [2; 100_000], "{result:?}");
    });
}

#[test]
fn a_rank_may_leave_right_after_its_last_collective() {
    for round in 0..12 {
        near_and_far(3, |communicator| {
            let collective =
                [Collective::Broadcast, Collective::Gather, Collective::AllReduce][round % 3];
            Case::new(collective, [1, 100_000][round % 2]).check(&communicator);
        });
    }
}

#[test]
fn a_rank_that_has_left_fails_only_those_who_need_it() {
    for transports in [ONE_HOST, crate::A_HOST_EACH] {
        let mut ranks = ranks(3, transports);
        ranks.pop();
        each(ranks, |communicator| {
            match communicator.rank() {
                0 => communicator.send(&[5_u8], 1).wait(patience()).unwrap(),
                _ => communicator.recv(&mut [0_u8], 0).wait(patience()).unwrap(),
            }
            match communicator.rank() {
                0 => communicator.recv(&mut [0_u8], 1).wait(patience()).unwrap(),
                _ => communicator.send(&[5_u8], 0).wait(patience()).unwrap(),
            }
            let error = communicator.barrier().wait(patience()).unwrap_err();
            assert_eq!(
                (error.status(), ranks_to_blame(&error)),
                (Status::NotConnected, &[2][..]),
                "{error}"
            );
        });
    }
}

#[test]
fn joining_names_a_wrong_rank_and_a_missing_one() {
    let builder = Builder::new(&context(ONE_HOST));
    let id = UniqueId::create(context(ONE_HOST).config()).unwrap();
    assert_eq!(
        ErrorClass::of(&builder.join(&id, 2, 2, patience()).unwrap_err()),
        ErrorClass::InvalidArgument
    );
    assert_eq!(
        ErrorClass::of(&builder.all_in_process(0, patience()).unwrap_err()),
        ErrorClass::InvalidArgument
    );
    let alone = builder.join(&id, 0, 2, patience() / 20).unwrap_err();
    assert!(alone.status() == Status::TimedOut && alone.cause().contains("rank 1"), "{alone}");
}

#[test]
fn a_rank_that_only_one_caller_excludes_is_left_out() {
    near_and_far(4, |communicator| {
        let excluded: &[usize] = if communicator.rank() == 2 { &[0] } else { &[] };
        if communicator.rank() == 0 {
            // On a loaded machine it may miss the answer, which waits for it only briefly.
            let error = communicator.shrink(excluded, patience() / 10).unwrap_err();
            assert!(matches!(error.status(), Status::Rejected | Status::TimedOut), "{error:?}");
        } else {
            let smaller = communicator.shrink(excluded, patience()).unwrap();
            assert_eq!((smaller.rank(), smaller.size()), (communicator.rank() - 1, 3));
        }
        communicator.barrier().wait(patience()).unwrap();
    });
}
