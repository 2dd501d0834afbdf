//! What communicators cost, and that they give it back.

use std::fs::File;

use rucx_testkit::{
    CountingAllocator, Usage, allocations, group, patience, restrict, spawn, until,
};
use rucx_ucc::{
    Builder, Communicator, Context, Deadline, ErrorClass, Group, InPlace, ReduceOp, Status,
};

use crate::{ONE_HOST, context, join};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

fn create_and_use(context: &Context) -> rucx_ucc::Result<Vec<Communicator>> {
    let ranks = Builder::new(context).all_in_process(2, patience())?;
    let mut buffers = [[1_u8; 9000]; 2];
    let mut group = Group::new();
    for (communicator, buffer) in ranks.iter().zip(&mut buffers) {
        group.add(communicator.all_reduce(InPlace, buffer, ReduceOp::Sum));
    }
    group.wait(patience())?;
    assert!(buffers == [[2; 9000]; 2]);
    Ok(ranks)
}

/// The "Descriptors come back" scenario.
#[test]
fn descriptors_threads_and_mappings_come_back() {
    spawn((), |_, ()| {
        restrict::descriptors(128);
        let context = context("all");
        create_and_use(&context).unwrap();
        let level = Usage::now();
        let is_level = || {
            let now = Usage::now();
            now.descriptors <= level.descriptors
                && now.threads <= level.threads
                && now.shared_mappings <= level.shared_mappings
        };
        (0..1000).for_each(|_| drop(create_and_use(&context).unwrap()));
        until("the counts to return to their level", is_level);

        // Each takes a descriptor for its staging memory.
        let mut held = Vec::new();
        let error = (0..128).find_map(|_| create_and_use(&context).map(|it| held.push(it)).err());
        let error = error.expect("128 descriptors have been enough for 128 communicators");
        assert_eq!(
            (error.status(), ErrorClass::of(&error)),
            (Status::ExceedsLimit, ErrorClass::System),
            "{error}"
        );
        assert!(error.cause().contains("ulimit -Hn"), "{error}");
        held.clear();
        until("the counts to return to their level", is_level);
        create_and_use(&context).unwrap();
    })
    .join_long();
}

/// The ranks race for the last descriptors, so each number is tried several times.
#[test]
fn ranks_that_run_out_of_descriptors_at_any_step_all_fail_and_say_so() {
    spawn((), |_, ()| {
        restrict::descriptors(128);
        let context = context("all");
        create_and_use(&context).unwrap();
        let mut failures = 0;
        for spare in (0..40).flat_map(|spare| [spare; 10]) {
            let mut taken = Vec::from_iter(std::iter::from_fn(|| File::open("/dev/null").ok()));
            taken.truncate(taken.len() - spare);
            // With no deadline, a rank that waits for one that has failed never returns.
            if let Err(error) = Builder::new(&context).all_in_process(2, Deadline::NEVER) {
                assert!(error.to_string().contains("RLIMIT_NOFILE is 128"), "{spare}: {error}");
                failures += 1;
            }
        }
        assert!((1..400).contains(&failures), "{failures} of 400 failed");
    })
    .join_long();
}

#[test]
fn joining_by_id_leaves_nothing_behind() {
    group(2, (), |mut member, ()| {
        restrict::descriptors(128);
        let context = context(ONE_HOST);
        let mut round = || join(&mut member, &context).barrier().wait(patience()).unwrap();
        round();
        let level = Usage::now();
        (0..150).for_each(|_| round());
        until("the counts to return to their level", || {
            let now = Usage::now();
            now.descriptors <= level.descriptors && now.threads <= level.threads
        });
    });
}

#[test]
fn blocking_collectives_on_one_host_allocate_nothing() {
    group(2, (), |mut member, ()| {
        let communicator = join(&mut member, &context(ONE_HOST));
        let mut numbers = vec![0_f32; 100_000];
        let mut round = || {
            for count in [2, 100_000] {
                communicator
                    .all_reduce(InPlace, &mut numbers[..count], ReduceOp::Sum)
                    .wait(patience())
                    .unwrap();
                communicator.all_gather(InPlace, &mut numbers[..count]).wait(patience()).unwrap();
            }
        };
        // A queue may grow whenever the timing is new. The ranks must stop together.
        until("a run in which no rank allocates", || {
            let mut most = [allocations(|| (0..20).for_each(|_| round())) as u64];
            communicator
                .all_reduce(InPlace, &mut most[..], ReduceOp::Max)
                .wait(patience())
                .unwrap();
            most == [0]
        });
        member.barrier();
    });
}

#[test]
fn threads_that_wait_do_not_wake_up() {
    let mut child = spawn((), |mut parent, ()| {
        let ranks = crate::ranks(2, ONE_HOST);
        let waiting = ranks[0].barrier().start();
        std::thread::scope(|scope| {
            for _ in 0..2 {
                scope.spawn(|| ranks[0].barrier().wait(patience()).unwrap());
            }
            parent.barrier();
            parent.barrier();
            (0..3).for_each(|_| ranks[1].barrier().wait(patience()).unwrap());
        });
        assert!(waiting.test());
    });
    child.barrier();
    let is_asleep = || {
        std::fs::read_dir(format!("/proc/{}/task", child.pid())).unwrap().all(|thread| {
            std::fs::read_to_string(thread.unwrap().path().join("stat"))
                .is_ok_and(|stat| stat.contains(") S "))
        })
    };
    until("a quiet spell", || {
        let before = Usage::sleeps(child.pid());
        std::thread::sleep(patience() / 200);
        is_asleep() && Usage::sleeps(child.pid()) == before
    });
    child.barrier();
    child.join();
}

#[test]
fn unfinished_requests_are_bounded() {
    let ranks = crate::ranks(2, ONE_HOST);
    let refused = (0..=1 << 16).map(|_| ranks[0].barrier().start()).find(|request| request.test());
    assert_eq!(refused.unwrap().wait(patience()).unwrap_err().status(), Status::NoResource);
    assert_eq!(ranks[0].async_error().unwrap_err().status(), Status::InProgress);
}
