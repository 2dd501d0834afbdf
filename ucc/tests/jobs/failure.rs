//! Ranks that die, stop, abort or disagree. The deadlines are generous: a wait that ends in any
//! other way than by its deadline was ended by the news.

use std::num::NonZeroUsize;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use rucx_testkit::{Channel, Child, patience, spawn, until, watchdog};
use rucx_ucc::{
    Builder, Communicator, DataType, Error, ErrorClass, Group, InPlace, MemoryKind, ReduceOp,
    SpanMut, Status, UniqueId, ViewMut, ranks_to_blame,
};
use rucx_ucp::device::{CopyQueue, Device, DeviceBuffer, FaultingDevice, Placement};

use crate::reference::{Case, Collective};
use crate::{A_HOST_EACH, ONE_HOST, context, each, near_and_far, ranks};

/// Ranks 0 to 3. The `victim` is a child process that runs `role`, and the rest are returned.
pub(crate) fn with_child(
    victim: usize,
    transports: &str,
    role: impl Fn(Channel, Communicator) + Copy,
) -> (Vec<Communicator>, Child) {
    let id = UniqueId::create(context(transports).config()).unwrap();
    let child = spawn(
        (id.to_bytes().to_vec(), victim, transports.to_owned()),
        move |parent, (id, rank, transports): (Vec<u8>, usize, String)| {
            let id = UniqueId::from_bytes(&id).unwrap();
            role(
                parent,
                Builder::new(&context(&transports)).join(&id, rank, 4, patience()).unwrap(),
            );
        },
    );
    let builder = Builder::new(&context(transports));
    let survivors = thread::scope(|scope| {
        let (builder, id) = (&builder, &id);
        let joins = (0..4)
            .filter(|&rank| rank != victim)
            .map(|rank| scope.spawn(move || builder.join(id, rank, 4, patience())));
        Vec::from_iter(joins).into_iter().map(|join| join.join().unwrap().unwrap()).collect()
    });
    (survivors, child)
}

/// All-reduces until that fails, and calls `once` after the first round.
fn reduce_until_failure(communicator: &Communicator, count: usize, once: impl FnOnce()) -> Error {
    let (input, mut output, mut once) = (vec![1_i32; count], vec![0; count], Some(once));
    loop {
        match communicator.all_reduce(&input, &mut output, ReduceOp::Sum).wait(patience()) {
            Ok(()) => assert!(output.iter().step_by(61).all(|&sum| sum == 4)),
            Err(error) => return error,
        }
        output.fill(0);
        once.take().into_iter().for_each(|once| once());
    }
}

fn keep_reducing(mut parent: Channel, communicator: Communicator) {
    let count = parent.recv();
    reduce_until_failure(&communicator, count, || parent.send(&()));
}

fn regroup(communicator: &Communicator, excluded: &[usize], missing: usize) {
    let smaller = communicator.shrink(excluded, patience()).unwrap();
    let rank = communicator.rank() - usize::from(communicator.rank() > missing);
    assert_eq!((smaller.rank(), smaller.size()), (rank, 3));
    Case::new(Collective::AllReduce, 20_000).check(&smaller);
}

#[test]
fn every_survivor_names_the_dead_rank_and_they_regroup_without_being_told_which() {
    for (transports, victim, count) in
        [(ONE_HOST, 0, 2), (ONE_HOST, 2, 500_000), (A_HOST_EACH, 3, 2), (A_HOST_EACH, 0, 500_000)]
    {
        let (survivors, mut child) = with_child(victim, transports, keep_reducing);
        child.send(&count);
        thread::scope(|scope| {
            scope.spawn(|| {
                each(survivors, |communicator| {
                    let error = reduce_until_failure(&communicator, count, || {});
                    assert!(error.status().is_peer_failure(), "{error:?}");
                    assert_eq!(
                        (ErrorClass::of(&error), ranks_to_blame(&error)),
                        (ErrorClass::Remote, &[victim][..])
                    );
                    assert!(error.cause().contains(&format!("rank {victim} has died")), "{error}");
                    assert_eq!(
                        communicator.barrier().wait(patience()).unwrap_err().cause(),
                        error.cause()
                    );
                    regroup(&communicator, &[], victim);
                });
            });
            child.recv::<()>();
            child.kill();
        });
    }
}

#[test]
fn an_idle_rank_hears_of_a_death_when_it_asks() {
    let (survivors, mut child) =
        with_child(1, ONE_HOST, |mut parent, _communicator| parent.barrier());
    survivors[0].async_error().unwrap();
    child.kill();
    until("the news", || survivors[0].async_error().is_err());
    assert_eq!(ranks_to_blame(&survivors[0].last_error().unwrap()), [1]);
}

/// The "Abort with a rank missing" scenario.
#[test]
fn abort_needs_no_other_rank_and_the_survivors_regroup() {
    for (transports, is_killed, count) in
        [ONE_HOST, A_HOST_EACH].into_iter().flat_map(|transports| {
            [(transports, false, 2), (transports, false, 500_000), (transports, true, 500_000)]
        })
    {
        let _watchdog = watchdog();
        let (survivors, mut child) = with_child(3, transports, keep_reducing);
        child.send(&count);
        thread::scope(|scope| {
            let reducing = survivors.iter().map(|communicator| {
                scope.spawn(move || {
                    let error = reduce_until_failure(communicator, count, || {});
                    regroup(communicator, &[3], 3);
                    error
                })
            });
            let reducing = Vec::from_iter(reducing);
            child.recv::<()>();
            if is_killed {
                child.kill()
            } else {
                child.stop()
            }
            survivors[0].abort();
            for (rank, error) in
                reducing.into_iter().map(|thread| thread.join().unwrap()).enumerate()
            {
                let is_expected = match ranks_to_blame(&error) {
                    [0] if rank == 0 => error.status() == Status::Canceled,
                    [0] => {
                        error.cause() == "rank 0 aborted the communicator"
                            && error.status().is_peer_failure()
                    }
                    blamed => is_killed && blamed == [3] && error.status().is_peer_failure(),
                };
                assert!(is_expected, "rank {rank} over {transports}: {error:?}");
            }
        });
    }
}

#[test]
fn abort_ends_every_pending_request_and_hands_its_buffers_back() {
    for transports in [ONE_HOST, A_HOST_EACH] {
        let ranks = ranks(2, transports);
        let send = ranks[0].send(vec![1_u8; 8 << 20], 1).start();
        let queued = ranks[0].all_reduce(vec![1_u8; 3], vec![0; 3], ReduceOp::Max).start();
        ranks[0].abort();
        assert!(send.test() && queued.test());
        let (result, buffer) = send.wait(Duration::ZERO);
        assert_eq!((result.unwrap_err().status(), buffer.len()), (Status::Canceled, 8 << 20));
        assert_eq!(queued.wait(Duration::ZERO).0.unwrap_err().status(), Status::Canceled);
        let late = ranks[1].recv(buffer, 0).wait(patience()).unwrap_err();
        assert_eq!(ranks_to_blame(&late), [0], "{late}");
    }
}

#[test]
fn a_timeout_names_the_ranks_that_it_waited_for() {
    let ranks = ranks(5, ONE_HOST);
    let waiting = ranks[2].barrier().start();
    let error = ranks[0].barrier().wait(Duration::from_millis(20)).unwrap_err();
    assert_eq!(
        (error.status(), error.cause()),
        (Status::TimedOut, "timed out waiting for ranks 1, 3-4")
    );
    assert_eq!(ranks_to_blame(&waiting.wait(patience()).unwrap_err()), [1, 3, 4]);

    let ranks = crate::ranks(2, A_HOST_EACH);
    let error = ranks[1].recv(&mut [0_u8], 0).wait(Duration::from_millis(20)).unwrap_err();
    assert_eq!(error.cause(), "timed out waiting for rank 0");
}

/// Rank `odd` passes something else, in each way and at a small and a large size.
pub(crate) fn check_disagreements(parent: &Communicator, odd: usize) {
    let sum = ReduceOp::Sum;
    for count in [4, 100_000] {
        let f32s = |count| (count, DataType::F32, sum);
        let ways = [
            (f32s(count + 1), format!("count {}", count + 1), format!("count {count}")),
            (f32s(2 * count), format!("count {}", 2 * count), format!("count {count}")),
            (f32s(0), "count 0".into(), format!("count {count}")),
            ((count, DataType::I32, sum), "type i32".into(), "type f32".into()),
            ((count, DataType::F32, ReduceOp::Max), "operation max".into(), "operation sum".into()),
        ];
        for (other, theirs, ours) in ways {
            let communicator = parent.split(Some(0), 0, patience()).unwrap().unwrap();
            // No rank may fail while another is still finishing the split.
            parent.barrier().wait(patience()).unwrap();
            let (count, data_type, op) = if parent.rank() == odd { other } else { f32s(count) };
            let mut bytes = vec![1; 4 * count + 64];
            let buffer = ViewMut::new((&mut bytes[..4 * count]).into(), data_type);
            let error = communicator.all_reduce(InPlace, buffer, op).wait(patience()).unwrap_err();
            assert_eq!(
                (error.status(), ErrorClass::of(&error)),
                (Status::InvalidParam, ErrorClass::InvalidUsage),
                "{error}"
            );
            assert!(ranks_to_blame(&error).contains(&odd), "{error}");
            assert!(error.cause().contains(&format!("rank {odd} passed {theirs}")), "{error}");
            assert!(error.cause().contains(&ours), "{error}");
            assert!(bytes == vec![1; bytes.len()]);
        }
    }
}

/// The "Ranks disagree" scenario.
#[test]
fn ranks_that_disagree_all_hear_both_values() {
    near_and_far(4, |communicator| check_disagreements(&communicator, 2));
}

#[test]
fn different_collectives_or_roots_are_an_error_on_every_rank() {
    near_and_far(3, |communicator| {
        let error = match communicator.rank() {
            1 => communicator.barrier().wait(patience()),
            _ => communicator.broadcast(InPlace, vec![0_u8; 1 << 20], 0).wait(patience()),
        };
        let cause = error.unwrap_err().to_string();
        assert!(
            cause.contains("rank 1 called barrier") && cause.contains("called broadcast"),
            "{cause}"
        );
    });
    near_and_far(2, |communicator| {
        let error = communicator
            .broadcast(InPlace, &mut [0_u8], communicator.rank())
            .wait(patience())
            .unwrap_err();
        assert!(error.cause().contains("root 0") && error.cause().contains("root 1"), "{error}");
    });
}

#[test]
fn a_receive_of_another_count_or_type_is_an_error() {
    for (count, data_type) in [(999, DataType::F32), (1001, DataType::F32), (1000, DataType::U32)] {
        let ranks = ranks(2, ONE_HOST);
        let _send = ranks[0].send(vec![0_f32; 1000], 1).start();
        let mut bytes = vec![0; 4 * count];
        let error = ranks[1]
            .recv(ViewMut::new((&mut bytes).into(), data_type), 0)
            .wait(patience())
            .unwrap_err();
        let cause = format!(
            "the ranks disagree: rank 0 sent 1000 of f32, but rank 1 expected {count} of {data_type}"
        );
        assert_eq!(error.cause(), cause);
    }
}

#[test]
fn a_panic_in_a_group_fails_every_communicator_before_its_buffers_go() {
    #[derive(Debug)]
    struct Panicking;

    // SAFETY: it never returns any memory.
    #[allow(unsafe_code)]
    unsafe impl Device for Panicking {
        fn name(&self) -> &str {
            "panicking"
        }
        fn kind_of(&self, _: *const u8) -> MemoryKind {
            MemoryKind::Host
        }
        fn allocate(&self, _: NonZeroUsize, _: Placement) -> rucx_ucc::Result<NonNull<u8>> {
            panic!("the back end is broken")
        }
        unsafe fn free(&self, _: NonNull<u8>, _: NonZeroUsize, _: Placement) {}
        fn open_queue(&self, _: u16) -> rucx_ucc::Result<Box<dyn CopyQueue>> {
            panic!("the back end is broken")
        }
    }

    let _watchdog = watchdog();
    let (bystanders, broken) = (ranks(2, ONE_HOST), ranks(1, ONE_HOST).remove(0));
    broken.context().set_device(Arc::new(Panicking)).unwrap();
    let mut on_device = [0_u8; 8];
    // SAFETY: the back end panics before it copies anything.
    #[allow(unsafe_code)]
    let on_device =
        unsafe { SpanMut::from_raw_parts(on_device.as_mut_ptr(), 8, MemoryKind::Device(0)) };
    let mut borrowed = [0_u8; 8];
    let mut group = Group::new();
    group.add(bystanders[0].recv(&mut borrowed, 1));
    group.add(broken.broadcast(InPlace, ViewMut::new(on_device, DataType::U8), 0));
    catch_unwind(AssertUnwindSafe(|| group.wait(patience()))).unwrap_err();
    for communicator in [&bystanders[0], &broken] {
        assert_eq!(ErrorClass::of(&communicator.async_error().unwrap_err()), ErrorClass::Internal);
    }
}

#[test]
fn foreign_buffers_are_refused_and_a_stuck_back_end_fails_the_collective() {
    let _watchdog = watchdog();
    let config = rucx_ucc::Config::default().with("FAILURE_TIMEOUT", "1s").unwrap();
    let context = rucx_ucc::Context::new(config.with("TLS", ONE_HOST).unwrap()).unwrap();
    let [own, other] = [(); 2].map(|()| Arc::new(FaultingDevice::default()));
    context.set_device(own.clone()).unwrap();
    let alone = Builder::new(&context).all_in_process(1, patience()).unwrap().remove(0);
    let reduce = |device: Arc<dyn Device>| {
        let mut buffer = DeviceBuffer::from_slice(&device, 0, &[1; 8]).unwrap();
        own.set_stuck(true);
        let view = ViewMut::new(buffer.span_mut(), DataType::U8);
        let error = alone.all_reduce(InPlace, view, ReduceOp::Sum).wait(patience()).unwrap_err();
        own.set_stuck(false);
        (error.status(), ErrorClass::of(&error))
    };
    assert_eq!(reduce(other), (Status::InvalidParam, ErrorClass::InvalidArgument));
    assert_eq!(reduce(own.clone()), (Status::TimedOut, ErrorClass::Device));
}
