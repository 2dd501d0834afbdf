//! What is logged. A program's subscriber runs in the middle of operations, and cannot upset them.

use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use rucx_testkit::{Errno, libc, patience, restrict};
use rucx_ucp::{Config, Context};
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

static EVENTS: AtomicUsize = AtomicUsize::new(0);

/// As one that prints does, once its pipe is closed.
struct Panicking;

impl Subscriber for Panicking {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn event(&self, _: &Event<'_>) {
        EVENTS.fetch_add(1, SeqCst);
        std::panic::resume_unwind(Box::new(()));
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

#[test]
fn a_subscriber_that_panics_loses_only_its_events() {
    let child = rucx_testkit::spawn((), |_, ()| {
        tracing::subscriber::set_global_default(Panicking).unwrap();
        for transport in ["shm", "tcp"] {
            let context = Context::new(Config::default().with("TLS", transport).unwrap()).unwrap();
            let (near, far) = (context.worker().unwrap(), context.worker().unwrap());
            let endpoint = near.connect(&far.address()).unwrap();
            endpoint.send(1, b"first").wait(patience()).unwrap();
            assert_eq!(far.recv(1, &mut [0_u8; 8]).wait(patience()).unwrap().len, 5);
            drop(far);
            while endpoint.send(1, &vec![0_u8; 100_000]).wait(patience()).is_ok() {}
            endpoint.disconnected().wait(patience()).unwrap();
        }
        assert!(EVENTS.load(SeqCst) >= 4);
    });
    child.join();
}

static WARNINGS: Mutex<Vec<String>> = Mutex::new(Vec::new());

struct Recording;

impl Subscriber for Recording {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        *metadata.level() <= tracing::Level::WARN
    }

    fn event(&self, event: &Event<'_>) {
        WARNINGS.lock().unwrap().push(format!("{event:?}"));
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

#[test]
fn falling_back_to_a_slower_transport_gives_one_warning_with_the_cause() {
    let child = rucx_testkit::spawn((), |_, ()| {
        tracing::subscriber::set_global_default(Recording).unwrap();
        let context = Context::new(Config::default().with("TLS", "shm,tcp").unwrap()).unwrap();
        let (near, far) = (context.worker().unwrap(), context.worker().unwrap());
        let connect_thrice = |worker: &rucx_ucp::Worker| {
            for _ in 0..3 {
                worker.connect(&far.address()).unwrap().connected().wait(patience()).unwrap();
            }
            std::mem::take(&mut *WARNINGS.lock().unwrap())
        };
        assert_eq!(connect_thrice(&near), [""; 0]);

        restrict::refuse(&[libc::SYS_memfd_create], Errno::EPERM);
        let failed_dials = connect_thrice(&near);
        let failed_opening = connect_thrice(&context.worker().unwrap());
        for warnings in [failed_dials, failed_opening] {
            let [warning] = &warnings[..] else { panic!("{warnings:?}") };
            assert!(warning.contains("shm") && warning.contains("EPERM"), "{warning}");
        }
    });
    child.join();
}
