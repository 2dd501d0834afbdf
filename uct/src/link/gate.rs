//! A listening socket that lets through only those who prove that they know the secret.
//!
//! Strangers cost a bounded number of descriptors, seconds and log lines, and running out of
//! descriptors never makes it spin.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::eventfd::{EfdFlags, EventFd};
use rucx_ucs::fork::{CloseOnFork, Origin};
use rucx_ucs::{Error, Interest, Result, Status, sleep_until_readable};

use super::channel::{Channel, Kind, MAX_BODY_BYTES, broken};
use super::handshake::{self, Secret, Ticket, WORD_BYTES};
use super::task::{Io, TaskRef, Tasks, after, first, next_poll};
use super::{Packet, lock, sys};

/// How many connections may be unproven at once.
pub(super) const MAX_UNPROVEN: usize = 64;
/// How long a connection is safe from eviction. Newcomers wait in the backlog meanwhile, so that a
/// burst of real peers does not evict itself.
const GRACE: Duration = Duration::from_millis(100);
/// How long to wait when `accept` fails for want of a resource.
const FAILURE_PAUSE: Duration = Duration::from_millis(50);
/// How many connections to take before other handlers get a turn.
const BATCH: usize = 32;

/// A dialler that has proved itself and awaits an answer.
pub(super) struct Caller {
    pub(super) channel: Channel,
    pub(super) request: Packet,
    pub(super) data_socket: Option<OwnedFd>,
}

type Admit = Box<dyn Fn(&Io, Caller) + Send + Sync>;

/// Whom a gate lets through, and to where.
pub(super) struct Rules {
    pub(super) secret: Secret,
    pub(super) timeout: Duration,
    /// Whether a caller opens a second connection.
    pub(super) data_socket: bool,
    pub(super) admit: Admit,
}

struct Gate {
    rules: Rules,
    /// By order of arrival.
    unproven: Mutex<BTreeMap<u64, (Instant, TaskRef)>>,
    awaited: Mutex<HashMap<Ticket, (TaskRef, Option<Channel>)>>,
    turned_away: AtomicU64,
    spare: Arc<Spare>,
}

/// Serves `listener` for as long as `tasks` lives.
pub(super) fn open(tasks: &Tasks, listener: Arc<OwnedFd>, rules: Rules) -> Result<()> {
    let (unproven, awaited, turned_away) = Default::default();
    let gate = Arc::new(Gate { rules, unproven, awaited, turned_away, spare: Spare::shared()? });
    let listener = CloseOnFork::new(listener);
    tasks.prepare(|io| gate.listen(io, listener)).wake();
    Ok(())
}

/// Runs a closure when dropped, which is how a cancelled task cleans up.
struct Finally<F: FnMut()>(F);

impl<F: FnMut()> Drop for Finally<F> {
    fn drop(&mut self) {
        self.0();
    }
}

impl Gate {
    async fn listen(self: Arc<Self>, io: Io, listener: CloseOnFork<Arc<OwnedFd>>) {
        let mut arrivals = 0;
        loop {
            if let Err(error) = io.ready(&listener, Interest::Read).await {
                self.log(&error);
                io.sleep(FAILURE_PAUSE).await;
            }
            for _ in 0..BATCH {
                self.wait_for_room(&io).await;
                match sys::accept(&listener) {
                    Ok(socket) => {
                        self.spare.restock();
                        arrivals += 1;
                        self.start(&io, arrivals, Channel::new(Arc::new(socket)));
                    }
                    Err(Errno::EAGAIN) => break,
                    // Its owner has shut it down.
                    Err(Errno::EINVAL) => return,
                    Err(Errno::ECONNABORTED | Errno::EINTR) => {}
                    Err(errno) => {
                        if !self.relieve(&listener, errno) {
                            io.sleep(FAILURE_PAUSE).await;
                        }
                        // At the limit `accept` fails even when nobody is waiting.
                        break;
                    }
                }
            }
        }
    }

    async fn wait_for_room(&self, io: &Io) {
        while lock(&self.unproven).len() >= MAX_UNPROVEN && self.oldest_evictable().is_none() {
            io.sleep(GRACE / 50).await;
        }
    }

    fn oldest_evictable(&self) -> Option<TaskRef> {
        let unproven = lock(&self.unproven);
        let (arrived, task) = unproven.values().next()?;
        (arrived.elapsed() >= GRACE).then(|| task.clone())
    }

    fn evict(&self) -> bool {
        let Some(task) = self.oldest_evictable() else { return false };
        self.log(&Error::new(Status::Busy, "it was the oldest of too many unfinished handshakes"));
        task.cancel();
        true
    }

    /// Deals with a failed `accept`, and says whether trying again at once makes sense.
    fn relieve(&self, listener: &OwnedFd, errno: Errno) -> bool {
        let error = Error::os("accept a connection", errno);
        if error.status() != Status::ExceedsLimit {
            self.log(&error);
            return false;
        }
        if !sleep_until_readable(listener.as_fd(), Duration::ZERO).unwrap_or(true) {
            return true;
        }
        self.evict()
            || self.spare.lend(|| {
                self.log(&error);
                sys::accept(listener).map(|it| Channel::new(Arc::new(it)).refuse(&error)).is_ok()
            })
    }

    fn start(self: &Arc<Self>, io: &Io, arrival: u64, channel: Channel) {
        if lock(&self.unproven).len() >= MAX_UNPROVEN {
            self.evict();
        }
        let task = io.prepare(|io| Arc::clone(self).serve(io, arrival, channel));
        lock(&self.unproven).insert(arrival, (Instant::now(), task.clone()));
        task.run();
    }

    async fn serve(self: Arc<Self>, io: Io, arrival: u64, mut channel: Channel) {
        let timeout = self.rules.timeout;
        let outcome = io.within(after(timeout), self.examine(&io, arrival, &mut channel)).await;
        let expired = || Error::new(Status::TimedOut, format!("no handshake within {timeout:?}"));
        match outcome.unwrap_or_else(|| Err(expired())) {
            Ok(Visit::Request(request, data_socket)) => {
                (self.rules.admit)(&io, Caller { channel, request, data_socket });
            }
            Ok(Visit::Attach(ticket)) => self.attach(&ticket, channel),
            // So ends each attempt of a dialler that found a quicker address.
            Err(error)
                if matches!(error.status(), Status::ConnectionReset | Status::NotConnected) => {}
            Err(error) => {
                self.log(&error);
                // Only a rucx peer can get this far, and it should hear why.
                if matches!(error.status(), Status::Unsupported | Status::ExceedsLimit) {
                    channel.refuse(&error);
                }
            }
        }
    }

    async fn examine(&self, io: &Io, arrival: u64, channel: &mut Channel) -> Result<Visit> {
        let unproven = Finally(|| drop(lock(&self.unproven).remove(&arrival)));
        let greeting = channel.receive(io, WORD_BYTES).await?;
        let kind = if greeting.kind == Kind::Attach { Kind::Attach } else { Kind::Hello };
        let word = greeting.expect(kind).ok().and_then(|packet| packet.bytes.try_into().ok());
        let word = word.ok_or_else(|| broken("sent a malformed greeting"))?;
        if kind == Kind::Attach {
            return Ok(Visit::Attach(word));
        }
        let transcript = handshake::challenge(channel, &self.rules.secret, &word)?;
        if !self.rules.data_socket {
            return Ok(Visit::Request(transcript.receive_request(io, channel).await?, None));
        }

        let ticket = transcript.ticket();
        lock(&self.awaited).insert(ticket, (io.task(), None));
        let _awaited = Finally(|| drop(lock(&self.awaited).remove(&ticket)));
        let request = transcript.receive_request(io, channel).await?;
        drop(unproven);
        let hang_up = async { Err(channel.receive(io, MAX_BODY_BYTES).await?.into_error()) };
        let data_socket = first(hang_up, self.data_socket(&ticket)).await?;
        Ok(Visit::Request(request, Some(data_socket)))
    }

    async fn data_socket(&self, ticket: &Ticket) -> Result<OwnedFd> {
        loop {
            let arrived = lock(&self.awaited).get_mut(ticket).and_then(|(_, data)| data.take());
            if let Some(mut channel) = arrived {
                channel.send(Kind::Attached, &[], &[])?;
                return channel.into_socket();
            }
            next_poll().await;
        }
    }

    fn attach(&self, ticket: &Ticket, channel: Channel) {
        let mut awaited = lock(&self.awaited);
        let Some((task, slot @ None)) = awaited.get_mut(ticket) else {
            return self.log(&broken("has a ticket that belongs to no handshake"));
        };
        *slot = Some(channel);
        let task = task.clone();
        drop(awaited);
        task.run();
    }

    /// Logs the 1st, 2nd, 4th, 8th… refusal.
    fn log(&self, error: &Error) {
        let count = self.turned_away.fetch_add(1, Relaxed) + 1;
        if count.is_power_of_two() {
            rucx_ucs::log!(warn, "turned a connection away ({count} so far): {error}");
        }
    }
}

/// What a connection turned out to be.
enum Visit {
    Request(Packet, Option<OwnedFd>),
    Attach(Ticket),
}

/// Descriptors that all gates hold in reserve, to tell diallers when the others are spent.
struct Spare(Mutex<Vec<EventFd>>, Origin);

impl Spare {
    /// More than one, because another thread may take the one that is lent. With none left,
    /// diallers wait until a descriptor is free, or their time is up.
    const COUNT: usize = 4;

    fn shared() -> Result<Arc<Self>> {
        static SHARED: Mutex<Weak<Spare>> = Mutex::new(Weak::new());
        let mut shared = lock(&SHARED);
        // A forked child's copy may be locked for ever.
        let ours = shared.upgrade().filter(|spare| !spare.1.is_inherited());
        let spare = ours.unwrap_or_else(|| Arc::new(Self(Mutex::default(), Origin::here())));
        *shared = Arc::downgrade(&spare);
        Self::refill(&mut lock(&spare.0)).map_err(|errno| Error::os("listen", errno))?;
        Ok(spare)
    }

    fn refill(held: &mut Vec<EventFd>) -> nix::Result<()> {
        while held.len() < Self::COUNT {
            held.push(EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?);
        }
        Ok(())
    }

    fn restock(&self) {
        _ = Self::refill(&mut lock(&self.0));
    }

    fn lend<T>(&self, work: impl FnOnce() -> T) -> T {
        let mut held = lock(&self.0);
        held.pop();
        let outcome = work();
        // What cannot be had now is tried again at the next loan or arrival.
        _ = Self::refill(&mut held);
        outcome
    }
}
