//! Set-ups that the benchmark programs share.

pub mod protocol;

use std::time::Duration;

use rucx_uct::{Context, Endpoint, Interface, Result, Worker};

/// How long any step of a set-up may take.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// Lifts the limit on descriptors as far as it may go, for set-ups with both ends of many
/// connections in one process.
pub fn allow_many_descriptors() {
    use nix::sys::resource::{Resource::RLIMIT_NOFILE, getrlimit, setrlimit};
    // If this fails, the connection that needs more says so.
    let _ = getrlimit(RLIMIT_NOFILE).and_then(|(_, most)| setrlimit(RLIMIT_NOFILE, most, most));
}

/// A worker with peers that have each sent it a message, and are silent since.
#[derive(Debug)]
pub struct IdlePeers {
    interface: Interface,
    _peers: Vec<Endpoint>,
}

impl IdlePeers {
    /// Connects `count` peers over `transport`.
    pub fn connect(transport: &str, count: usize) -> Result<Self> {
        allow_many_descriptors();
        let context = Context::from_env()?;
        let (ours, theirs) = (context.worker()?, context.worker()?);
        let interface = ours.open_interface(transport)?;
        let their_interface = theirs.open_interface(transport)?;
        let received = std::rc::Rc::new(std::cell::Cell::new(0));
        let counter = received.clone();
        interface.set_handler(0, move |_| counter.set(counter.get() + 1));
        let connect = |number| {
            let peer = their_interface.connect(interface.address())?;
            theirs.retry(PATIENCE, || peer.am_short(0, 0, &[]))?;
            ours.wait_until(PATIENCE, || received.get() == number).map(|()| peer)
        };
        let peers: Vec<_> = (1..=count).map(connect).collect::<Result<_>>()?;
        // A peer is polled as active for a while after its last message, and a single peer stays
        // active. Put every run in the same state, whether or not the waits above slept.
        let idle = || (0..500_000).for_each(|_| _ = ours.progress());
        idle();
        if let Some(peer) = peers.last() {
            theirs.retry(PATIENCE, || peer.am_short(0, 0, &[]))?;
            ours.wait_until(PATIENCE, || received.get() > count)?;
        }
        idle();
        Ok(Self { interface, _peers: peers })
    }

    /// The worker that they are connected to.
    #[inline]
    pub fn worker(&self) -> &Worker {
        self.interface.worker()
    }
}
