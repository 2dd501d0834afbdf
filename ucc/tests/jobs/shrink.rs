//! `shrink` among ranks that are late, stopped, dying or cut off: there is never a second communicator.

use std::thread;
use std::time::Duration;

use rucx_testkit::{Channel, Host, Process, patience, require_nft, sandbox, until, watchdog};
use rucx_ucc::{Builder, Communicator, Config, Context, Status, UniqueId, ranks_to_blame};

use crate::failure::with_child;
use crate::{A_HOST_EACH, ONE_HOST, each, near_and_far, ranks};

const BRIEFLY: Duration = Duration::from_millis(20);

/// The old ranks of a communicator's members. It fails unless the communicator works.
fn members(communicator: &Communicator, old_rank: usize) -> rucx_ucc::Result<Vec<u8>> {
    let mut members = vec![0; communicator.size()];
    communicator.all_gather(&[old_rank as u8], &mut members).wait(patience()).map(|()| members)
}

/// Shrinks and drops one communicator after another, as a program does, until one works.
fn recover(mut communicator: Communicator, old_rank: usize) -> (Communicator, Vec<u8>) {
    loop {
        communicator = communicator.shrink(&[], patience()).unwrap();
        if let Ok(members) = members(&communicator, old_rank) {
            return (communicator, members);
        }
    }
}

#[test]
fn a_late_rank_is_waited_for_however_often_the_others_give_up() {
    for late in [0, 2] {
        near_and_far(3, |communicator| {
            communicator.abort();
            if communicator.rank() == late {
                thread::sleep(5 * BRIEFLY);
            }
            let mut deadline = BRIEFLY;
            let next = loop {
                match communicator.shrink(&[], deadline) {
                    Ok(next) => break next,
                    Err(error) => assert_eq!(error.status(), Status::TimedOut, "{error}"),
                }
                deadline += deadline / 2;
            };
            // With so short a deadline, the ranks may have agreed and then failed to meet.
            let rank = communicator.rank();
            drop(communicator);
            assert_eq!(recover(next, rank).1, [0, 1, 2]);
        });
    }
}

/// The first ranks to get a communicator fail it, and drop the old one, while others are still meeting.
#[test]
fn a_failure_right_after_a_shrink_leaves_nobody_behind() {
    near_and_far(4, |mut communicator| {
        let rank = communicator.rank();
        for _ in 0..8 {
            communicator.abort();
            communicator = communicator.shrink(&[], patience()).unwrap();
            assert_eq!((communicator.rank(), communicator.size()), (rank, 4));
        }
        assert_eq!(recover(communicator, rank).1, [0, 1, 2, 3]);
    });
}

#[test]
fn shrinks_follow_each_other_with_nothing_in_between() {
    near_and_far(3, |communicator| {
        for _ in 0..4 {
            if communicator.rank() != 0 {
                assert_eq!(communicator.shrink(&[0], patience()).unwrap().size(), 2);
            }
        }
        communicator.barrier().wait(patience()).unwrap();
        let all = communicator.shrink(&[], patience()).unwrap();
        assert_eq!(members(&all, communicator.rank()).unwrap(), [0, 1, 2]);
    });
}

#[test]
fn a_rank_that_dies_during_the_shrink_is_left_out() {
    let shrink = |mut parent: Channel, communicator: Communicator| {
        parent.send(&());
        let _next = communicator.shrink(&[], patience());
        parent.recv::<()>();
    };
    let mut rng = rucx_testkit::rng();
    for (transports, victim) in [(ONE_HOST, 0), (ONE_HOST, 2), (A_HOST_EACH, 0), (A_HOST_EACH, 3)] {
        for delay in [0, rng.u64(..5_000), rng.u64(..30_000)] {
            let (survivors, mut child) = with_child(victim, transports, shrink);
            let expected = Vec::from_iter((0..4).filter(|&rank| rank != victim as u8));
            child.recv::<()>();
            thread::scope(|scope| {
                scope.spawn(|| {
                    each(survivors, |communicator| {
                        let rank = communicator.rank();
                        assert_eq!(recover(communicator, rank).1, expected);
                    });
                });
                thread::sleep(Duration::from_micros(delay));
                child.kill();
            });
        }
    }
}

#[test]
fn the_last_rank_goes_on_alone_when_the_others_have_died_or_left() {
    for transports in [ONE_HOST, A_HOST_EACH] {
        sandbox(transports.to_owned(), |transports: String| {
            let (mut survivors, mut child) =
                with_child(0, &transports, |mut parent, _kept| parent.barrier());
            // A rank counts as gone only if its port refuses, so no new listener may get that port.
            std::fs::write("/proc/sys/net/ipv4/ip_local_port_range", "20000 30000").unwrap();
            child.kill();
            let last = survivors.pop().unwrap();
            drop(survivors);
            assert_eq!(recover(last, 3).1, [3]);
        });
    }
}

#[test]
fn a_rank_that_was_excluded_while_stopped_does_not_go_on_alone() {
    for (transports, has_failed) in [(ONE_HOST, true), (A_HOST_EACH, true), (A_HOST_EACH, false)] {
        let _watchdog = watchdog();
        let (survivors, mut child) = with_child(0, transports, |mut parent, communicator| {
            parent.barrier();
            parent.recv::<()>();
            for _ in 0..2 {
                let error = communicator.shrink(&[], patience()).unwrap_err();
                assert_eq!(error.status(), Status::Rejected, "{error}");
            }
        });
        child.barrier();
        child.stop();
        let successors = std::sync::Mutex::new(Vec::new());
        each(survivors, |communicator| {
            if has_failed {
                communicator.abort();
            }
            let next = communicator.shrink(&[0], patience()).unwrap();
            drop(communicator);
            successors.lock().unwrap().push(next);
        });
        child.resume();
        child.send(&());
        child.join();
        each(successors.into_inner().unwrap(), |next| {
            assert_eq!(members(&next, next.rank() + 1).unwrap(), [1, 2, 3]);
        });
    }
}

#[test]
fn a_rank_that_never_shrinks_keeps_nothing_of_the_others_shrinks() {
    rucx_testkit::spawn((), |_, ()| {
        let ranks = ranks(2, ONE_HOST);
        let shrink = || {
            ranks[0].shrink(&[1], patience()).unwrap();
            ranks[1].async_error().unwrap();
        };
        let idle = rucx_testkit::Usage::now().descriptors;
        (0..40).for_each(|_| shrink());
        until("the descriptors to close", || {
            ranks[1].async_error().unwrap();
            rucx_testkit::Usage::now().descriptors <= idle
        });
        // The latest decision has survived those that were dropped.
        assert_eq!(ranks[1].shrink(&[], patience()).unwrap_err().status(), Status::Rejected);
    })
    .join();
}

/// Rank 0 is alone on one side of a cut, which drops what goes to host `deaf`: 0, or 1 for the others. The
/// deaf side times out first, and so resets its connections as a dead rank would. Each rank runs `role` once its communicator has failed,
/// with a function that all call to mend the cut. What it returns is kept until all have finished.
fn with_a_cut(
    size: usize,
    deaf: usize,
    role: impl Fn(Communicator, &mut dyn FnMut()) -> Communicator + Copy,
) {
    let run_rank = move |mut parent: Channel, (rank, size): (usize, usize)| {
        let config = Config::default().with("FAILURE_TIMEOUT", "2s").unwrap();
        if rank == 0 {
            parent.send(&UniqueId::create(&config).unwrap().to_bytes().to_vec());
        }
        let id = UniqueId::from_bytes(&parent.recv::<Vec<u8>>()).unwrap();
        let builder = Builder::new(&Context::new(config).unwrap());
        let communicator = builder.join(&id, rank, size, patience()).unwrap();
        let mut pause = || {
            parent.send(&());
            parent.recv::<()>();
        };
        pause();
        // The deaf side is heard at first, though it hears nothing.
        while communicator.barrier().wait(patience()).is_ok() {}
        let _kept = role(communicator, &mut pause);
        pause();
    };
    sandbox((size, deaf), move |(size, deaf): (usize, usize)| {
        let hosts = Host::pair();
        let start =
            |rank: usize| Process::new().on(&hosts[rank.min(1)]).spawn((rank, size), run_rank);
        let mut children = Vec::from_iter((0..size).map(start));
        let id: Vec<u8> = children[0].recv();
        children.iter_mut().for_each(|child| child.send(&id));
        for step in [Host::silence, Host::unsilence, |_: &Host| {}] {
            children.iter_mut().for_each(|child| child.recv::<()>());
            step(&hosts[deaf]);
            children.iter_mut().for_each(|child| child.send(&()));
        }
        children.into_iter().for_each(|child| child.join());
    });
}

#[test]
fn only_the_majority_goes_on_after_a_cut_even_once_it_is_mended() {
    require_nft!();
    with_a_cut(3, 1, |communicator, mend| match communicator.rank() {
        0 => {
            let error = communicator.shrink(&[], patience()).unwrap_err();
            assert_eq!((error.status(), ranks_to_blame(&error)), (Status::Unreachable, &[][..]));
            assert!(error.cause().contains("cannot reach ranks 1-2"), "{error}");
            mend();
            let error = communicator.shrink(&[], patience()).unwrap_err();
            assert_eq!(error.status(), Status::Rejected, "{error}");
            communicator
        }
        rank => {
            let (next, members) = recover(communicator, rank);
            assert_eq!(members, [1, 2]);
            mend();
            next
        }
    });
}

#[test]
fn equal_halves_wait_for_the_cut_to_be_mended() {
    require_nft!();
    with_a_cut(2, 0, |communicator, mend| {
        assert_eq!(communicator.shrink(&[], patience()).unwrap_err().status(), Status::Unreachable);
        mend();
        let rank = communicator.rank();
        let (next, members) = recover(communicator, rank);
        assert_eq!(members, [0, 1]);
        next
    });
}
