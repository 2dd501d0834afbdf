//! Requests that are awaited, given callbacks, or shared between threads.

use std::pin::pin;
use std::sync::mpsc::channel;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use rucx_testkit::{patience, until, watchdog};
use rucx_ucc::{Group, InPlace, ReduceOp, Status};

use crate::{A_HOST_EACH, ONE_HOST, near_and_far, ranks};

/// An executor that polls only when it is woken.
fn block_on<F: IntoFuture>(future: F) -> F::Output {
    struct Unpark(Thread);

    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }

    let (mut future, waker) =
        (pin!(future.into_future()), Arc::new(Unpark(thread::current())).into());
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => thread::park(),
        }
    }
}

#[test]
fn collectives_messages_and_groups_can_be_awaited() {
    near_and_far(2, |c| {
        block_on(async {
            for count in [1, 100_000, 1, 1] {
                let (result, sums) = c.all_reduce(InPlace, vec![1_u32; count], ReduceOp::Sum).await;
                assert!(result.is_ok() && sums == vec![2; count]);
                let receive = c.recv_tagged(vec![0_u32; count], None, 0).start();
                c.send_tagged(sums, 1 - c.rank(), 0).await.0.unwrap();
                assert_eq!(receive.await.0.unwrap().rank, 1 - c.rank());
                let mut group = Group::new();
                group.add(c.barrier()).add(c.recv_tagged(vec![0_u8], None, 1));
                group.add(c.send_tagged(vec![0_u8], 1 - c.rank(), 1));
                group.start().await.unwrap();
            }
        });
    });
}

#[test]
fn a_future_wakes_the_task_that_polled_it_last_and_ends_on_a_failure() {
    let _watchdog = watchdog();
    let ranks = ranks(2, ONE_HOST);
    let mut request = ranks[0].barrier().start();
    assert!(pin!(&mut request).poll(&mut Context::from_waker(Waker::noop())).is_pending());
    thread::scope(|scope| {
        let awaited = scope.spawn(|| block_on(request));
        // Long enough for it to park, as a rule.
        thread::sleep(Duration::from_millis(20));
        ranks[1].abort();
        assert_eq!(awaited.join().unwrap().unwrap_err().cause(), "rank 1 aborted the communicator");
    });
}

#[test]
fn a_callback_runs_once_however_the_request_ends() {
    let _watchdog = watchdog();
    let [zero, one] = ranks(2, ONE_HOST).try_into().unwrap();
    let (sender, ended) = channel();
    let report = |name: &'static str| {
        let sender = sender.clone();
        move |result: rucx_ucc::Result<()>| {
            sender.send((name, result.err().map(|it| it.status()))).unwrap()
        }
    };
    let next = || ended.recv_timeout(patience()).unwrap();

    let barrier = zero.barrier().start();
    barrier.on_completion(|_| panic!("this harms no other callback"));
    barrier.on_completion(report("success"));
    one.barrier().wait(patience()).unwrap();
    assert_eq!(next(), ("success", None));
    barrier.on_completion(report("ended before"));
    assert_eq!(ended.try_recv(), Ok(("ended before", None)));

    zero.send(vec![0_u8], 9).start().on_completion(report("refused"));
    assert_eq!(next(), ("refused", Some(Status::InvalidParam)));
    zero.recv(vec![0_u8], 1).start().on_completion(report("withdrawn"));
    assert_eq!(next(), ("withdrawn", Some(Status::Canceled)));

    zero.send_tagged(vec![0_u8; 1 << 20], 1, 0).start().on_completion(report("dropped"));
    one.barrier().start().on_completion(report("failed"));
    drop(zero);
    let mut last = [next(), next()];
    last.sort_by_key(|&(name, _)| name);
    assert_eq!(
        last,
        [("dropped", Some(Status::Canceled)), ("failed", Some(Status::ConnectionReset))]
    );
    drop((sender, one));
    assert!(ended.recv().is_err());
}

#[test]
fn a_callback_runs_while_another_wait_goes_on_and_can_issue_what_that_needs() {
    let _watchdog = watchdog();
    for transports in [ONE_HOST, A_HOST_EACH] {
        let [zero, one] = <[_; 2]>::try_from(ranks(2, transports)).unwrap().map(Arc::new);
        let (answer, own) = (one.recv_tagged(vec![0_u32], 0, 1).start(), zero.clone());
        zero.all_reduce(InPlace, vec![1_u32], ReduceOp::Sum).start().then(move |(result, sum)| {
            result.and(own.send_tagged(&sum, 1, 1).wait(patience())).unwrap();
        });
        thread::scope(|scope| {
            scope.spawn(|| zero.barrier().wait(patience()).unwrap());
            thread::sleep(Duration::from_millis(20));
            one.all_reduce(InPlace, &mut [2_u32], ReduceOp::Sum).wait(patience()).unwrap();
            assert_eq!(answer.wait(patience()).1, [3]);
            one.barrier().wait(patience()).unwrap();
        });
    }
}

#[test]
fn the_callback_of_a_group_waits_for_all_its_communicators() {
    let _watchdog = watchdog();
    let (first, second) = (ranks(2, ONE_HOST), ranks(2, ONE_HOST));
    let (mut group, calls) = (Group::new(), Arc::new(Mutex::new(Vec::new())));
    group.add(first[0].barrier()).add(second[0].barrier());
    let (request, log) = (group.start(), calls.clone());
    request.on_completion(move |result| log.lock().unwrap().push(result.is_ok()));
    first[1].barrier().wait(patience()).unwrap();
    until("the first barrier", || first[0].async_error().is_ok());
    assert!(request.result().is_none() && calls.lock().unwrap().is_empty());
    second[1].barrier().wait(patience()).unwrap();
    until("the callback", || *calls.lock().unwrap() == [true]);
}

#[test]
fn several_threads_can_wait_for_one_request_and_others_for_theirs() {
    let _watchdog = watchdog();
    let ranks = ranks(2, ONE_HOST);
    let receives = [0, 1].map(|tag| ranks[0].recv_tagged(vec![0_u8; 9], 1, tag).start());
    thread::scope(|scope| {
        let waiters = receives.each_ref().map(|receive| {
            [(); 2].map(|()| scope.spawn(|| receive.finish(patience()).unwrap().count))
        });
        for (tag, waiters) in waiters.into_iter().enumerate().rev() {
            thread::sleep(Duration::from_millis(5));
            ranks[1].send_tagged(&vec![0_u8; tag + 1], 0, tag as u64).wait(patience()).unwrap();
            assert_eq!(waiters.map(|waiter| waiter.join().unwrap()), [tag + 1; 2]);
        }
    });
}

#[test]
fn what_outlasts_start_and_test_goes_on_in_the_background() {
    let _watchdog = watchdog();
    let ranks = ranks(2, ONE_HOST);
    // Many times, so that some find the progress thread in its back-off.
    for round in 0..200 {
        let early =
            ranks[0].all_reduce(InPlace, vec![round], ReduceOp::Sum).start_and_test(Duration::ZERO);
        assert!(early.result().is_none());
        let late = ranks[1].all_reduce(InPlace, vec![1], ReduceOp::Sum).start_and_test(patience());
        assert!(late.test());
        if round % 2 == 0 {
            until("the progress thread", || early.test());
        }
        assert_eq!(early.wait(patience()).1, [round + 1]);
    }
}

#[test]
fn a_blocking_call_in_a_callback_drives_its_communicator() {
    for transports in [ONE_HOST, A_HOST_EACH] {
        let mut ranks = ranks(2, transports);
        let (one, zero) = (ranks.pop().unwrap(), Arc::new(ranks.pop().unwrap()));
        let ((ended, outcome), own) = (channel(), zero.clone());
        zero.recv(vec![0_u8], 1).start().then(move |_| {
            let mut second = [0_u8];
            ended.send(own.recv(&mut second, 1).wait(patience()).map(|_| second)).unwrap();
        });
        one.send(&[1_u8], 0).wait(patience()).unwrap();
        // The callback has gone to sleep by the end of this.
        thread::sleep(Duration::from_millis(30));
        one.send(&[2_u8], 0).wait(patience()).unwrap();
        assert_eq!(outcome.recv_timeout(patience()).unwrap().unwrap(), [2]);
    }
}
