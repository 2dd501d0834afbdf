//! The root: a thread that admits ranks, relays their messages and reports ranks that disconnect.
//!
//! It stops listening once all ranks have joined, and ends when the last has gone.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use crossbeam::channel::{self, Receiver};
use nix::poll::{PollFd, PollFlags};

use super::connection::{self, Connection, Kind, Message, protocol_error};
use super::join::JoinRequest;
use super::{BUDGET, MAX_RANKS};
use crate::net::{self, Acceptor, Client, Credentials, Encoded, Frame, ListenSocket, Outbox};
use crate::{AsyncContext, AsyncMode, Config, Error, Result, Status, spawn_without_signals};

/// How long a root waits for its first rank, so that an unused id does not keep a thread for ever.
const UNUSED_LIFETIME: Duration = Duration::from_secs(24 * 3600);

pub(super) fn start(socket: ListenSocket, credentials: Credentials, config: &Config) -> Result<()> {
    let root = Root::new(socket, credentials, config)?;
    spawn_without_signals("rucx-bootstrap", move || root.run()).map(drop)
}

/// The acceptor, which runs on the root's thread.
struct Listening {
    _acceptor: Acceptor,
    events: AsyncContext,
    /// Authenticated clients, or the error that no file descriptor is left for one.
    arrivals: Receiver<Result<Client>>,
}

enum Slot {
    /// The rank has not joined; these messages wait for it.
    Empty(Outbox),
    Taken(Rank),
    Gone,
}

struct Rank {
    connection: Connection,
    /// Whether the rank is in the root's process. Its exit ends the root, so it is served last.
    shares_process: bool,
    said_goodbye: bool,
}

pub(super) struct Root {
    listening: Option<Listening>,
    failure_timeout: Duration,
    /// One for each rank, once the first rank has given their number.
    slots: Vec<Slot>,
}

impl Root {
    pub(super) fn new(
        socket: ListenSocket,
        credentials: Credentials,
        config: &Config,
    ) -> Result<Self> {
        let (events, (admit, arrivals)) =
            (AsyncContext::new(AsyncMode::Poll)?, channel::unbounded());
        let fail = admit.clone();
        let _acceptor = Acceptor::builder(credentials, config)
            .on_exhaustion(move |error| drop(fail.send(Err(error.clone()))))
            .start(&events, socket, move |_, client| drop(admit.send(Ok(client))))?;
        let listening = Some(Listening { _acceptor, events, arrivals });
        Ok(Self { listening, failure_timeout: config.failure_timeout(), slots: Vec::new() })
    }

    fn run(mut self) {
        let expires = Instant::now() + UNUSED_LIFETIME;
        while self.ranks().next().is_some() || (self.slots.is_empty() && Instant::now() < expires) {
            if let Err(error) = self.run_once(self.slots.is_empty().then_some(expires)) {
                return self.fail(&error);
            }
        }
    }

    /// Tells every rank why the job cannot start, also those that wait to be accepted.
    fn fail(&mut self, error: &Error) {
        crate::log!(error, "the bootstrap's root failed: {error}");
        if let Some(Listening { events, arrivals, .. }) = &self.listening {
            _ = (0..MAX_RANKS).find(|_| events.poll() == 0);
            arrivals.try_iter().flatten().for_each(|mut client| client.channel.refuse(error));
        }
        self.send_to_all(&Frame::encode_refusal(error));
        self.flush();
    }

    fn ranks(&self) -> impl Iterator<Item = (usize, &Rank)> {
        self.slots.iter().enumerate().filter_map(|(index, slot)| match slot {
            Slot::Taken(rank) => Some((index, rank)),
            _ => None,
        })
    }

    pub(super) fn run_once(&mut self, expires: Option<Instant>) -> Result<()> {
        let (indices, mut sockets): (Vec<_>, Vec<_>) = self
            .ranks()
            .map(|(index, rank)| ((index, rank.connection.due()), rank.connection.interest()))
            .unzip();
        let acceptor = self.listening.as_ref().map(|listening| listening.events.as_fd());
        sockets.extend(acceptor.map(|fd| PollFd::new(fd, PollFlags::POLLIN)));
        let due = indices.iter().filter_map(|&(_, due)| due).min();
        let mut ready = connection::wait(&mut sockets, expires.into(), due)?.into_iter();

        let now = Instant::now();
        for ((index, due), is_ready) in indices.into_iter().zip(&mut ready) {
            if (is_ready || due.is_some_and(|due| due <= now))
                && let Err(error) = self.serve(index)
            {
                crate::log!(debug, "rank {index} has gone: {error}");
                self.remove_rank(index);
            }
        }
        if let Some(listening) = self.listening.as_ref().filter(|_| ready.next() == Some(true)) {
            listening.events.poll();
        }
        while let Some(arrival) = self.listening.as_ref().and_then(|it| it.arrivals.try_recv().ok())
        {
            self.admit(arrival?);
            // Stop listening before the last answer is sent, so that the next job can reuse the
            // address.
            let is_vacant = |slot: &Slot| matches!(slot, Slot::Empty(_));
            if !self.slots.is_empty() && !self.slots.iter().any(is_vacant) {
                self.listening = None;
            }
        }
        self.flush();
        Ok(())
    }

    /// Gives a client the rank that it asks for, or refuses it with the reason.
    fn admit(&mut self, Client { mut channel, request, .. }: Client) {
        let claim = channel.watchdog(self.failure_timeout).and_then(|watchdog| {
            let join_request = JoinRequest::parse(&request.bytes)?;
            Ok((self.claim_slot(&join_request)?, join_request, watchdog))
        });
        match claim {
            Ok((waiting, JoinRequest { member, process }, watchdog)) => {
                // A rank on another host may have the same pid. Its drop then only waits longer.
                let shares_process = process == std::process::id();
                channel.outbox.push(Frame::encode(
                    net::Kind::Answer,
                    &[&[shares_process.into()]],
                    0,
                ));
                channel.outbox.append(waiting);
                let connection = Connection::new(channel, watchdog);
                let rank = Rank { connection, shares_process, said_goodbye: false };
                self.slots[member.rank as usize] = Slot::Taken(rank);
            }
            Err(error) => {
                crate::log!(debug, "the bootstrap refused a client: {error}");
                channel.refuse(&error);
            }
        }
    }

    /// The messages that wait for the rank, if its slot is free.
    fn claim_slot(&mut self, JoinRequest { member, .. }: &JoinRequest) -> Result<Outbox> {
        let (rank, size) = (member.rank as usize, member.size as usize);
        if self.slots.is_empty() {
            self.slots.resize_with(size, || Slot::Empty(Outbox::default()));
        }
        if size != self.slots.len() {
            let others = self.slots.len();
            let cause = format!("rank {rank} counts {size} ranks, but the others count {others}");
            return Err(Error::new(Status::InvalidParam, cause));
        }
        match &mut self.slots[rank] {
            Slot::Empty(waiting) => Ok(std::mem::take(waiting)),
            _ => Err(Error::new(Status::AlreadyExists, format!("rank {rank} has joined already"))),
        }
    }

    /// Relays what rank `from` has sent.
    fn serve(&mut self, from: usize) -> Result<()> {
        while let Slot::Taken(rank) = &mut self.slots[from]
            && let Some(message) = rank.connection.receive()?
        {
            let targets = match message.kind {
                _ if rank.said_goodbye => return Err(protocol_error()),
                // Acknowledgements pile up only for a rank that sends without waiting for them.
                _ if rank.connection.outbox().cost() > 2 * BUDGET => return Err(protocol_error()),
                Kind::Goodbye => {
                    rank.said_goodbye = true;
                    self.send_to_all(&Message::encode(Kind::Gone, from as u32, 1, &[]));
                    continue;
                }
                Kind::Message => message.rank as usize..message.rank as usize + 1,
                Kind::Part => 0..self.slots.len(),
                _ => return Err(protocol_error()),
            };
            let targets = self.slots.get_mut(targets).ok_or_else(protocol_error)?;
            let mut outboxes: Vec<_> = targets.iter_mut().filter_map(Slot::outbox).collect();
            let status = if outboxes.is_empty() {
                Status::NotConnected
            } else if outboxes.iter().any(|outbox| outbox.cost() > BUDGET) {
                Status::ExceedsLimit
            } else {
                let relayed =
                    Message::encode(message.kind, from as u32, message.tag, &message.body);
                outboxes.iter_mut().for_each(|outbox| outbox.push(relayed.clone()));
                Status::Ok
            };
            if let Some(outbox) = self.slots[from].outbox() {
                outbox.push(Message::encode_ack(status));
            }
        }
        Ok(())
    }

    fn remove_rank(&mut self, index: usize) {
        if let Slot::Taken(rank) = std::mem::replace(&mut self.slots[index], Slot::Gone)
            && !rank.said_goodbye
        {
            self.send_to_all(&Message::encode(Kind::Gone, index as u32, 0, &[]));
        }
    }

    fn send_to_all(&mut self, message: &Encoded) {
        self.slots.iter_mut().filter_map(Slot::outbox).for_each(|it| it.push(message.clone()));
    }

    /// Writes to ranks in other processes first. A rank in this process is released only once their
    /// queues are empty, since its exit ends the root.
    fn flush(&mut self) {
        let mut others_are_served = true;
        for slot in &mut self.slots {
            if let Slot::Taken(Rank { connection, shares_process: false, .. }) = slot {
                connection.flush();
                others_are_served &= connection.is_flushed();
            }
        }
        for slot in &mut self.slots {
            if let Slot::Taken(Rank { connection, shares_process: true, said_goodbye }) = slot {
                let may_leave = *said_goodbye && others_are_served;
                if may_leave {
                    connection.queue(Message::encode_ack(Status::Ok));
                }
                connection.flush();
                if may_leave {
                    *slot = Slot::Gone;
                }
            }
        }
    }
}

impl Slot {
    /// Where messages for this rank go, unless it has gone.
    fn outbox(&mut self) -> Option<&mut Outbox> {
        match self {
            Self::Empty(waiting) => Some(waiting),
            Self::Taken(rank) if !rank.said_goodbye => Some(rank.connection.outbox()),
            _ => None,
        }
    }
}
