use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use nix::sys::signal::Signal;

use super::*;
use crate::sleep_until_readable;

const PATIENCE: Duration = Duration::from_secs(20);

fn readable_socket() -> (Arc<UnixStream>, UnixStream) {
    let (near, mut far) = UnixStream::pair().unwrap();
    far.write_all(b"x").unwrap();
    (Arc::new(near), far)
}

fn on_its_thread<T: Send + 'static>(events: &AsyncContext, work: fn() -> T) -> T {
    let (tell, told) = channel();
    let timer = events.timer(move || tell.send(work()).unwrap());
    timer.fire_at(Instant::now());
    told.recv_timeout(PATIENCE).unwrap()
}

fn task_folder() -> PathBuf {
    std::fs::canonicalize("/proc/thread-self").unwrap()
}

fn eventually(condition: impl Fn() -> bool) {
    let end = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < end, "the condition never held");
        thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn poll_mode_runs_nothing_until_polled() {
    let events = AsyncContext::new(AsyncMode::Poll).unwrap();
    let (socket, _far) = readable_socket();
    let (reader, inner) = (Arc::clone(&socket), events.clone());
    let handler = move || assert_eq!(((&*reader).read(&mut [0]).unwrap(), inner.poll()), (1, 0));
    let watch = events.watch(socket, Interest::Read, handler).unwrap();
    assert!(sleep_until_readable(events.as_fd(), PATIENCE).unwrap());
    assert_eq!((events.poll(), events.poll()), (1, 0));
    watch.set_interest(Interest::Write).unwrap();
    assert!(sleep_until_readable(events.as_fd(), Duration::ZERO).unwrap());
    drop(watch);
    assert!(!sleep_until_readable(events.as_fd(), Duration::ZERO).unwrap());
}

#[test]
fn timers_fire_in_order_and_cancelled_ones_never() {
    let events = AsyncContext::new(AsyncMode::Poll).unwrap();
    let (tell, told) = channel();
    let start = Instant::now();
    let timers = [9, 3, 1, 6].map(|ms| {
        let (tell, due) = (tell.clone(), start + Duration::from_millis(ms));
        let timer = events.timer(move || tell.send((ms, Instant::now() >= due)).unwrap());
        timer.fire_at(due);
        timer
    });
    timers[2].cancel();
    let mut fired = 0;
    while fired < 3 {
        assert!(sleep_until_readable(events.as_fd(), PATIENCE).unwrap());
        fired += events.poll();
    }
    assert_eq!(Vec::from_iter(told.try_iter()), [(3, true), (6, true), (9, true)]);
    assert!(!sleep_until_readable(events.as_fd(), Duration::from_millis(5)).unwrap());
}

#[test]
fn a_timer_can_set_itself_again_and_remove_itself() {
    let events = AsyncContext::new(AsyncMode::Thread).unwrap();
    let (tell, told) = channel();
    let slot = Arc::new(Mutex::new(None::<Timer>));
    let (own, mut ticks) = (Arc::clone(&slot), 0);
    let timer = events.timer(move || {
        ticks += 1;
        tell.send(ticks).unwrap();
        let mut own = own.lock().unwrap();
        own.as_ref().unwrap().fire_at(Instant::now());
        own.take_if(|_| ticks == 3);
    });
    slot.lock().unwrap().insert(timer).fire_at(Instant::now());
    let ticks = [(); 4].map(|()| told.recv_timeout(PATIENCE));
    assert_eq!(ticks, [Ok(1), Ok(2), Ok(3), Err(RecvTimeoutError::Disconnected)]);
}

#[test]
fn a_handler_removed_earlier_in_the_round_does_not_run() {
    let events = AsyncContext::new(AsyncMode::Poll).unwrap();
    let watches = Arc::new(Mutex::new(Vec::new()));
    let _far_ends = [(); 2].map(|()| {
        let ((socket, far), all) = (readable_socket(), Arc::clone(&watches));
        let watch = events.watch(socket, Interest::Read, move || all.lock().unwrap().clear());
        watches.lock().unwrap().push(watch.unwrap());
        far
    });
    assert_eq!(events.poll(), 1);
}

#[test]
fn the_thread_blocks_all_but_faults_and_the_caller_keeps_its_mask() {
    use Signal::*;

    let before = SigSet::thread_get_mask().unwrap();
    let events = AsyncContext::new(AsyncMode::Thread).unwrap();
    assert_eq!(SigSet::thread_get_mask().unwrap(), before);
    let mask = on_its_thread(&events, || SigSet::thread_get_mask().unwrap());
    let open: Vec<_> = Signal::iterator().filter(|&signal| !mask.contains(signal)).collect();
    assert_eq!(open, [SIGILL, SIGTRAP, SIGBUS, SIGFPE, SIGKILL, SIGSEGV, SIGSTOP, SIGSYS]);
}

#[test]
fn the_thread_outlives_a_panic_and_then_sleeps() {
    let events = AsyncContext::new(AsyncMode::Thread).unwrap();
    let (socket, _far) = readable_socket();
    let _watch = events.watch(Arc::clone(&socket), Interest::Read, || panic!("on purpose"));
    eventually(|| Arc::strong_count(&socket) == 1);
    let folder = on_its_thread(&events, task_folder);
    let switches = || {
        let status = std::fs::read_to_string(folder.join("status")).unwrap();
        let lines = status.lines().filter(|it| it.contains("ctxt") || it.starts_with("State"));
        lines.collect::<String>()
    };
    eventually(|| {
        let before = switches();
        thread::sleep(Duration::from_millis(300));
        before.contains("sleeping") && switches() == before
    });
}

#[test]
fn the_thread_ends_with_the_last_handle_wherever_that_drops() {
    let events = AsyncContext::new(AsyncMode::Thread).unwrap();
    let folder = on_its_thread(&events, task_folder);
    drop(events);
    eventually(|| !folder.exists());

    let events = AsyncContext::new(AsyncMode::Thread).unwrap();
    let folder = on_its_thread(&events, task_folder);
    let mut last = Some(events.clone());
    let timer = events.timer(move || drop(last.take()));
    drop(events);
    timer.fire_at(Instant::now());
    eventually(|| !folder.exists());
}
