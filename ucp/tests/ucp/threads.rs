//! Shared workers, the progress thread, tokio, and sleeping.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;
use std::time::{Duration, Instant};

use rucx_testkit::{patience, pattern, rdma, watchdog};
use rucx_ucp::*;

use crate::harness::*;

crate::on_every_transport!(
    threads_share_a_worker,
    a_packer_can_forward_the_data_of_a_handler,
    a_handler_can_pass_its_messages_to_another_thread,
    a_progress_thread_serves_a_passive_target,
    a_signal_wakes_a_sleeping_target,
    tokio_drives_a_worker_and_sleeps_when_idle,
);

/// Two shared workers and an endpoint from each to the other.
fn shared(case: &str) -> [Endpoint<Shared>; 2] {
    let a = context(case, 0).shared_worker().unwrap();
    if case == "self" {
        let endpoint = a.connect(&a.address()).unwrap();
        return [endpoint.clone(), endpoint];
    }
    let b = context(case, 1).shared_worker().unwrap();
    [a.connect(&b.address()).unwrap(), b.connect(&a.address()).unwrap()]
}

/// Long enough for a waiter to have gone to sleep.
fn doze() {
    thread::sleep(Duration::from_millis(3));
}

fn a_handler_can_pass_its_messages_to_another_thread(case: &str) {
    let ([client, server], count) = (&shared(case), rdma::rounds(500, 10) as u64);
    let (sender, messages) = std::sync::mpsc::sync_channel(0);
    server.worker().set_handler(1, move |message| sender.send(message).unwrap());
    let _progress = [client, server].map(|it| it.worker().spawn_progress_thread().unwrap());
    for seed in 0..count {
        drop(client.send_message(1, &seed.to_le_bytes(), pattern::bytes(seed, 1000)).start());
    }
    for seed in 0..count {
        let (message, mut bytes) = (messages.recv_timeout(patience()).unwrap(), [0; 1000]);
        message.read(0, &mut bytes).unwrap();
        pattern::check(&bytes, seed);
        pattern::check(message.data().unwrap(), seed);
        assert_eq!(message.header(), seed.to_le_bytes());
    }
}

fn a_packer_can_forward_the_data_of_a_handler(case: &str) {
    struct Forward(Message<Shared>);

    impl Packer for Forward {
        fn packed_len(&self) -> usize {
            self.0.data_len()
        }

        fn pack(&mut self, offset: usize, fragment: &mut [u8]) -> Result<usize> {
            fragment.copy_from_slice(&self.0.data().unwrap()[offset..][..fragment.len()]);
            Ok(fragment.len())
        }

        fn unpack(&mut self, _: usize, _: &[u8]) -> Result<()> {
            Err(Status::Unsupported.into())
        }
    }

    let [client, server] = &shared(case);
    server.worker().set_handler(1, |message| {
        let endpoint = message.endpoint().clone();
        drop(endpoint.send_message(2, b"", Packed::new(Forward(message))).start());
    });
    let _progress = server.worker().spawn_progress_thread().unwrap();
    drop(client.send_message(1, b"", pattern::bytes(2, 3000)).start());
    pattern::check(client.worker().next_message(2).wait(patience()).unwrap().data().unwrap(), 2);
}

fn threads_share_a_worker(case: &str) {
    let [client, server] = &shared(case);
    let lens = || (0..rdma::rounds(40, 4)).map(|round| [8, 3000, 0, 300_000][round % 4]);
    thread::scope(|threads| {
        for tag in [10, 20, 30] {
            threads.spawn(move || {
                let mut buffer = vec![0_u8; 300_000];
                for _ in lens() {
                    let len = server.recv(tag, &mut buffer).wait(patience()).unwrap().len;
                    server.send(tag + 1, &buffer[..len]).wait(patience()).unwrap();
                }
            });
            threads.spawn(move || {
                for len in lens() {
                    (len == 0).then(doze);
                    client.send(tag, pattern::bytes(tag, len)).wait(patience()).unwrap();
                    let echo = client
                        .worker()
                        .block_on(patience(), client.recv(tag + 1, vec![0_u8; len]))
                        .unwrap();
                    assert_eq!(echo.0.unwrap().len, len);
                    pattern::check(&echo.1, tag);
                }
            });
        }
    });
}

fn a_progress_thread_serves_a_passive_target(case: &str) {
    let [client, server] = shared(case);
    let thread = server.worker().spawn_progress_thread().unwrap();
    server.worker().set_handler(1, |message| {
        assert!(!message.header().is_empty(), "the progress thread outlives this");
        drop(message.endpoint().send(7, message.header().to_vec()).start());
    });
    let region = server.worker().context().expose(vec![0; large()], Access::ALL).unwrap();
    doze();
    client
        .put(pattern::bytes(1, large()), &region.key(), 0)
        .acknowledged()
        .wait(patience())
        .unwrap();
    pattern::check(&contents(&region), 1);
    if case != "self" {
        client.send_message(1, b"", b"").wait(patience()).unwrap();
    }
    client.send_message(1, b"echo", b"").wait(patience()).unwrap();
    assert_eq!(client.recv(7, &mut [0_u8; 4]).wait(patience()).unwrap().len, 4);

    // What is posted while the thread sleeps is seen through by it.
    doze();
    drop(server.send(8, pattern::bytes(2, large())).start());
    client.recv(8, vec![0_u8; large()]).wait(patience()).unwrap();
    drop(thread);
}

fn a_signal_wakes_a_sleeping_target(case: &str) {
    let [client, server] = shared(case);
    let context = server.worker().context();
    for region in [
        context.expose(vec![0; 16], Access::ALL).unwrap(),
        context.allocate(16, Access::ALL).unwrap(),
    ] {
        let (key, _watchdog) = (region.key(), watchdog());
        thread::scope(|threads| {
            threads.spawn(|| {
                doze();
                client
                    .put(b"payload!", &key, 8)
                    .signal(AtomicOp::Add(1), &key, 0)
                    .wait(patience())
                    .unwrap();
            });
            server
                .worker()
                .wait_until(Deadline::NEVER, || region.atomic_u64(0).unwrap().load(SeqCst) == 1)
                .unwrap();
            assert_eq!(&contents(&region)[8..], b"payload!");
        });
    }
}

fn tokio_drives_a_worker_and_sleeps_when_idle(case: &str) {
    let polls = &*Box::leak(Box::new(AtomicUsize::new(0)));
    let ([client, server], _watchdog) = (shared(case), watchdog());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
    for endpoint in [&client, &server].into_iter().take(if case == "self" { 1 } else { 2 }) {
        let mut driver = Box::pin(endpoint.worker().clone().drive());
        runtime.spawn(std::future::poll_fn(move |context| {
            polls.fetch_add(1, SeqCst);
            driver.as_mut().poll(context)
        }));
    }
    let echo = runtime.spawn(async move {
        for _ in 0..3 {
            let message = server.claim(1).await?;
            let (_, bytes) = message.recv(vec![0_u8; message.info().len]).await;
            server.send(2, bytes).await.0?;
        }
        server.flush().await
    });
    let polls_in_a_pause = async || {
        let before = polls.load(SeqCst);
        tokio::task::spawn_blocking(|| thread::sleep(Duration::from_millis(50))).await.unwrap();
        polls.load(SeqCst) - before
    };
    runtime.block_on(async {
        for len in [large(), 8, 0] {
            client.send(1, pattern::bytes(1, len)).await.0.unwrap();
            pattern::check(&client.recv(2, vec![0_u8; len]).await.1, 1);
            // Late acknowledgements and retransmissions may keep the drivers busy for a while.
            let start = Instant::now();
            while polls_in_a_pause().await >= 50 {
                assert!(start.elapsed() < patience(), "the driver spins");
            }
        }
        echo.await.unwrap().unwrap();
    });
}

#[test]
fn a_store_through_a_mapping_and_a_signaller_wake_a_sleeper() {
    let ([client, server], _watchdog) = (shared("shm"), watchdog());
    let region = server.worker().context().allocate(8, Access::ALL).unwrap();
    let mapping = client.map(&region.key()).wait(patience()).unwrap();
    let (signaller, flag) = (server.worker().signaller(), AtomicBool::new(false));
    thread::scope(|threads| {
        let sleeper = threads.spawn(|| {
            server
                .worker()
                .wait_until(Deadline::NEVER, || region.atomic_u64(0).unwrap().load(SeqCst) == 1)
        });
        doze();
        mapping.atomic_u64(0).unwrap().store(1, SeqCst);
        client.wake_peer().unwrap();
        sleeper.join().unwrap().unwrap();

        threads
            .spawn(|| server.worker().wait_until(Deadline::NEVER, || flag.load(SeqCst)).unwrap());
        doze();
        flag.store(true, SeqCst);
        signaller.signal();
    });
}

#[test]
fn a_sleeper_sees_what_a_slow_callback_or_handler_on_another_thread_has_changed() {
    let [client, server] = shared("shm");
    let (worker, calls) = (server.worker(), Arc::new(AtomicUsize::new(0)));
    let _thread = worker.spawn_progress_thread().unwrap();
    let count_slowly = |calls: Arc<AtomicUsize>| {
        move || {
            doze();
            calls.fetch_add(1, SeqCst);
        }
    };
    let in_handler = count_slowly(calls.clone());
    worker.set_handler(1, move |_| in_handler());
    let _watchdog = watchdog();
    // Either thread may get the message, so there are several rounds.
    for round in 0..20 {
        if round % 2 == 0 {
            let in_callback = count_slowly(calls.clone());
            server.recv(7, vec![0_u8; 8]).start().then(move |_| in_callback());
        }
        thread::scope(|threads| {
            threads.spawn(|| worker.wait_until(Deadline::NEVER, || calls.load(SeqCst) > round));
            doze();
            match round % 2 {
                0 => client.send(7, &[0_u8; 8]).wait(patience()).unwrap(),
                _ => client.send_message(1, &[], &[0_u8; 8]).wait(patience()).unwrap(),
            }
        });
    }
    assert_eq!(calls.load(SeqCst), 20);
}
