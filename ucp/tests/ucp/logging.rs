//! A program's log subscriber runs in the middle of operations, and cannot upset them.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use rucx_testkit::patience;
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
