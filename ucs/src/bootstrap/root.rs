//! The root: a thread that admits ranks, relays their frames and tells them who has gone.
//!
//! It stops listening once all ranks have joined, and ends when the last has gone.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};

use super::channel::{Channel, Encoded, Frame, Kind, Outbox, protocol_error};
use super::greeting::{self, Admitted, Credentials, Nonce};
use super::socket::{self, Listener};
use super::{BUDGET, MAX_MESSAGE, MAX_RANKS};
use crate::fork::CloseOnFork;
use crate::{Config, Error, Result, Status, spawn_without_signals};

/// Past this many unfinished greetings, the oldest is dropped.
const MAX_CALLERS: usize = 256;
/// The time that greetings have left once a caller must wait for one of their descriptors.
const GRACE: Duration = Duration::from_secs(1);
/// Descriptors in reserve, for telling callers why the root has failed when no other is left.
/// Another thread may take one as soon as it is released.
const SPARES: usize = 4;
/// How long a root waits for its first rank, so that an unused id does not cost a thread for ever.
const UNUSED_LIFETIME: Duration = Duration::from_secs(24 * 3600);

pub(super) fn start(listener: Listener, credentials: Credentials, config: &Config) -> Result<()> {
    let mut root = Root::new(listener, credentials, config);
    let spares = (0..SPARES)
        .map(|_| EventFd::from_flags(EfdFlags::EFD_CLOEXEC))
        .collect::<nix::Result<_>>()
        .map_err(|errno| Error::os("start the job's root", errno))?;
    spawn_without_signals("rucx-bootstrap", move || root.run(spares)).map(drop)
}

/// A connection that has not proved itself.
struct Caller {
    channel: Channel,
    nonce: Nonce,
    expires: Instant,
}

enum Seat {
    /// The rank has not joined; these frames wait for it.
    Empty(Outbox),
    Taken(Rank),
    Gone,
}

struct Rank {
    channel: Channel,
    /// Its exit takes the root along, so it hears everything last.
    shares_process: bool,
    said_goodbye: bool,
}

pub(super) struct Root {
    listener: Option<CloseOnFork<Listener>>,
    credentials: Credentials,
    config: Config,
    callers: VecDeque<Caller>,
    /// Whether accepting must wait until a caller has been seated or has gone.
    is_full: bool,
    /// One for each rank, once the first hello has given their number.
    seats: Vec<Seat>,
}

impl Root {
    pub(super) fn new(listener: Listener, credentials: Credentials, config: &Config) -> Self {
        Self {
            listener: Some(CloseOnFork::new(listener)),
            credentials,
            config: config.clone(),
            callers: VecDeque::new(),
            is_full: false,
            seats: Vec::new(),
        }
    }

    fn run(&mut self, spares: Vec<EventFd>) {
        let expires = Instant::now() + UNUSED_LIFETIME;
        while self.ranks().next().is_some() || (self.seats.is_empty() && Instant::now() < expires) {
            if let Err(error) = self.turn(self.seats.is_empty().then_some(expires)) {
                crate::log!(error, "the bootstrap's root failed: {error}");
                self.send_to_all(&Frame::encode_refusal(&error));
                self.flush();
                return self.refuse_callers(&error, spares);
            }
        }
    }

    fn refuse_callers(&mut self, error: &Error, mut spares: Vec<EventFd>) {
        self.callers.drain(..).for_each(|caller| refuse(caller.channel, error));
        let Some(listener) = &self.listener else { return };
        for _ in 0..MAX_RANKS + SPARES {
            match listener.accept(self.config.failure_timeout()) {
                Ok(socket) => refuse(Channel::new(socket), error),
                Err(failure) if failure.kind() != ErrorKind::WouldBlock => drop(spares.pop()),
                Err(_) => return,
            }
        }
    }

    fn ranks(&self) -> impl Iterator<Item = (usize, &Rank)> {
        self.seats.iter().enumerate().filter_map(|(index, seat)| match seat {
            Seat::Taken(rank) => Some((index, rank)),
            _ => None,
        })
    }

    pub(super) fn turn(&mut self, expires: Option<Instant>) -> Result<()> {
        let (indices, mut sockets): (Vec<_>, Vec<_>) =
            self.ranks().map(|(index, rank)| (index, rank.channel.interest())).unzip();
        sockets.extend(self.callers.iter().map(|caller| caller.channel.interest()));
        let listener = self.listener.as_ref().filter(|_| !self.is_full);
        sockets.extend(listener.map(|it| PollFd::new(it.as_fd(), PollFlags::POLLIN)));
        let deadline =
            self.callers.front().map(|caller| caller.expires).into_iter().chain(expires).min();
        let mut ready = socket::wait(&mut sockets, deadline.into())?.into_iter();

        for (index, _) in indices.into_iter().zip(&mut ready).filter(|&(_, ready)| ready) {
            if let Err(error) = self.serve(index) {
                crate::log!(debug, "rank {index} has gone: {error}");
                self.vacate(index);
            }
        }
        let (now, callers) = (Instant::now(), self.callers.len());
        for (caller, ready) in std::mem::take(&mut self.callers).into_iter().zip(&mut ready) {
            let waiting = if ready { self.hear(caller) } else { Some(caller) };
            self.callers.extend(waiting.filter(|caller| caller.expires > now));
        }
        self.is_full &= self.callers.len() == callers;
        // Before the last welcome goes out, so that a next job can listen in the same place.
        if !self.seats.is_empty() && !self.seats.iter().any(|seat| matches!(seat, Seat::Empty(_))) {
            self.listener = None;
            self.callers.clear();
        }
        if ready.next() == Some(true) {
            self.accept()?;
        }
        self.flush();
        Ok(())
    }

    fn accept(&mut self) -> Result<()> {
        let Some(listener) = &self.listener else { return Ok(()) };
        match listener.accept(self.config.failure_timeout()) {
            Ok(socket) => {
                let (challenge, nonce) = Credentials::challenge()?;
                let mut channel = Channel::new(socket);
                channel.queue(challenge);
                channel.flush();
                let expires = Instant::now() + self.config.connect_timeout();
                self.callers.push_back(Caller { channel, nonce, expires });
                self.callers.drain(..self.callers.len().saturating_sub(MAX_CALLERS));
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => {
                let error = Error::os("accept a rank", error);
                let is_spent = matches!(error.status(), Status::ExceedsLimit | Status::NoMemory);
                if is_spent && self.callers.is_empty() {
                    return Err(error);
                }
                // A caller may be a rank, and the others would wait for one that was turned away.
                if is_spent {
                    let soon = Instant::now() + GRACE;
                    self.callers.iter_mut().for_each(|it| it.expires = it.expires.min(soon));
                    self.is_full = true;
                }
            }
        }
        Ok(())
    }

    /// Reads a caller's hello. Returns the caller if that has not come yet.
    fn hear(&mut self, mut caller: Caller) -> Option<Caller> {
        caller.channel.flush();
        let Some(hello) = caller.channel.receive(greeting::LONGEST).ok()? else {
            return Some(caller);
        };
        let admitted = self.credentials.admit(&hello, &caller.nonce);
        let mut channel = caller.channel;
        match admitted.and_then(|admitted| Ok((self.claim_seat(&admitted)?, admitted))) {
            Ok((waiting, Admitted { member, shares_process, welcome })) => {
                channel.queue(welcome);
                channel.queue_all(waiting);
                let rank = Rank { channel, shares_process, said_goodbye: false };
                self.seats[member.rank as usize] = Seat::Taken(rank);
            }
            Err(error) => {
                crate::log!(debug, "the bootstrap refused a caller: {error}");
                refuse(channel, &error);
            }
        }
        None
    }

    /// The frames that wait for the rank, if its seat is free.
    fn claim_seat(&mut self, Admitted { member, .. }: &Admitted) -> Result<Outbox> {
        let (rank, size) = (member.rank as usize, member.size as usize);
        if self.seats.is_empty() {
            self.seats.resize_with(size, || Seat::Empty(Outbox::default()));
        }
        if size != self.seats.len() {
            let others = self.seats.len();
            let cause = format!("rank {rank} counts {size} ranks, but the others count {others}");
            return Err(Error::new(Status::InvalidParam, cause));
        }
        match &mut self.seats[rank] {
            Seat::Empty(waiting) => Ok(std::mem::take(waiting)),
            _ => Err(Error::new(Status::AlreadyExists, format!("rank {rank} has joined already"))),
        }
    }

    /// Relays what rank `from` has sent.
    fn serve(&mut self, from: usize) -> Result<()> {
        while let Seat::Taken(rank) = &mut self.seats[from]
            && let Some(frame) = rank.channel.receive(MAX_MESSAGE)?
        {
            let targets = match frame.kind {
                _ if rank.said_goodbye => return Err(protocol_error()),
                // Receipts pile up only for a rank that sends without awaiting them.
                _ if rank.channel.outbox.cost() > 2 * BUDGET => return Err(protocol_error()),
                Kind::Goodbye => {
                    rank.said_goodbye = true;
                    self.send_to_all(&Frame::encode(Kind::Gone, from as u32, 1, &[]));
                    continue;
                }
                Kind::Message => frame.rank as usize..frame.rank as usize + 1,
                Kind::Part => 0..self.seats.len(),
                _ => return Err(protocol_error()),
            };
            let targets = self.seats.get_mut(targets).ok_or_else(protocol_error)?;
            let mut outboxes: Vec<_> = targets.iter_mut().filter_map(Seat::outbox).collect();
            let status = if outboxes.is_empty() {
                Status::NotConnected
            } else if outboxes.iter().any(|outbox| outbox.cost() > BUDGET) {
                Status::ExceedsLimit
            } else {
                let relayed = Frame::encode(frame.kind, from as u32, frame.tag, &frame.body);
                outboxes.iter_mut().for_each(|outbox| outbox.push(relayed.clone()));
                Status::Ok
            };
            if let Some(outbox) = self.seats[from].outbox() {
                outbox.push(Frame::encode_receipt(status));
            }
        }
        Ok(())
    }

    fn vacate(&mut self, index: usize) {
        if let Seat::Taken(rank) = std::mem::replace(&mut self.seats[index], Seat::Gone)
            && !rank.said_goodbye
        {
            self.send_to_all(&Frame::encode(Kind::Gone, index as u32, 0, &[]));
        }
    }

    fn send_to_all(&mut self, frame: &Encoded) {
        self.seats.iter_mut().filter_map(Seat::outbox).for_each(|it| it.push(frame.clone()));
    }

    /// Writes to ranks in other processes, then to those here, which may leave once the others
    /// have all that is theirs.
    fn flush(&mut self) {
        let mut others_are_served = true;
        for seat in &mut self.seats {
            if let Seat::Taken(Rank { channel, shares_process: false, .. }) = seat {
                channel.flush();
                others_are_served &= channel.is_flushed();
            }
        }
        for seat in &mut self.seats {
            if let Seat::Taken(Rank { channel, shares_process: true, said_goodbye }) = seat {
                let may_leave = *said_goodbye && others_are_served;
                if may_leave {
                    channel.queue(Frame::encode_receipt(Status::Ok));
                }
                channel.flush();
                if may_leave {
                    *seat = Seat::Gone;
                }
            }
        }
    }
}

fn refuse(mut channel: Channel, error: &Error) {
    channel.queue(Frame::encode_refusal(error));
    channel.flush();
}

impl Seat {
    /// Where frames for this rank go, unless it has gone.
    fn outbox(&mut self) -> Option<&mut Outbox> {
        match self {
            Self::Empty(waiting) => Some(waiting),
            Self::Taken(rank) if !rank.said_goodbye => Some(&mut rank.channel.outbox),
            _ => None,
        }
    }
}
