//! Closing a data socket without losing what was sent on it.
//!
//! Bytes that reach a closed socket have the kernel reset the connection and drop what it still
//! holds. So a socket with anything undelivered stays open on the async context, which writes the
//! rest and discards what comes, until all is delivered or the connection ends. A peer that is slow
//! to read is alive, so only the silence of its host ends this early.

use std::net::{Shutdown, TcpStream};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use rucx_ucs::fork::CloseOnFork;
use rucx_ucs::{AsyncContext, Interest, Result, Timer, Watch};

use super::outbox::Outbox;
use super::sys;

/// No event says that the kernel's queue has emptied. Checks start this far apart.
const CHECK_PAUSE: Duration = Duration::from_millis(1);
/// This long after the goodbye, the peer has heard it and stopped writing, so the kernel can be left
/// to deliver the rest. A context that ends sooner waits for that, or for the delivery.
const GOODBYE_TIME: Duration = Duration::from_millis(200);
/// The most reads in a row, so that a peer that keeps sending holds nobody up.
const MAX_READS: usize = 256;

struct Lingering {
    socket: Arc<CloseOnFork<TcpStream>>,
    outbox: Outbox,
    since: Instant,
    failure_timeout: Duration,
    /// The handlers own this state, so dropping them ends it.
    handlers: Option<(Watch, Timer)>,
}

/// `outbox` must hold no loans.
pub(super) fn close(
    events: &AsyncContext,
    socket: CloseOnFork<TcpStream>,
    outbox: Outbox,
    failure_timeout: Duration,
) {
    let (socket, since) = (Arc::new(socket), Instant::now());
    let mut state = Lingering { socket, outbox, since, failure_timeout, handlers: None };
    if state.attend()
        && let Err(error) = linger(events, state)
    {
        rucx_ucs::log!(warn, %error, "closed a tcp connection before all was delivered");
    }
}

fn linger(events: &AsyncContext, state: Lingering) -> Result<()> {
    let state = Arc::new(Mutex::new(state));
    let handler = || {
        let state = Arc::clone(&state);
        move || state.lock().unwrap_or_else(PoisonError::into_inner).step()
    };
    let mut locked = state.lock().unwrap_or_else(PoisonError::into_inner);
    let watch = events.watch(Arc::clone(&locked.socket), locked.interest(), handler())?;
    let timer = events.timer(handler());
    timer.fire_at(Instant::now() + CHECK_PAUSE);
    locked.handlers = Some((watch, timer));
    Ok(())
}

impl Lingering {
    fn step(&mut self) {
        let Some((watch, timer)) = self.handlers.take() else { return };
        if self.attend() && watch.set_interest(self.interest()).is_ok() {
            let pause = self.since.elapsed().min(self.failure_timeout).max(CHECK_PAUSE);
            timer.fire_at(Instant::now() + pause);
            self.handlers = Some((watch, timer));
        }
    }

    fn interest(&self) -> Interest {
        if self.outbox.is_written() { Interest::Read } else { Interest::ReadOrWrite }
    }

    /// Says whether there is a reason to stay.
    fn attend(&mut self) -> bool {
        self.outbox.write(&self.socket).is_ok()
            && self.discard_input()
            && (!self.outbox.is_written() || sys::has_undelivered(&self.socket))
            && !self.is_host_lost()
    }

    /// The kernel would go on trying for a quarter of an hour.
    fn is_host_lost(&self) -> bool {
        sys::silence(&self.socket).min(self.since.elapsed()) > self.failure_timeout
    }

    /// Says whether the peer's end is still open. Unread bytes would turn the close into a reset.
    fn discard_input(&self) -> bool {
        let mut scrap = [0; 16 << 10];
        for _ in 0..MAX_READS {
            match sys::read(&self.socket, &mut scrap) {
                Ok(Some(0)) | Err(_) => return false,
                Ok(Some(_)) => {}
                Ok(None) => break,
            }
        }
        true
    }
}

impl Drop for Lingering {
    fn drop(&mut self) {
        // It still has its handlers only if the context is ending.
        while self.handlers.is_some() && self.attend() && self.since.elapsed() < GOODBYE_TIME {
            std::thread::sleep(CHECK_PAUSE);
        }
        // A forked child may hold a copy. This fails only if the connection is gone already.
        _ = self.socket.shutdown(Shutdown::Write);
    }
}
