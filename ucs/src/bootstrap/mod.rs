//! How the ranks of a job find each other and swap addresses, before any transport is up.
//!
//! One process, the root, runs a thread that relays small messages between all ranks. It must
//! outlive their use of the bootstrap. Every call takes a deadline, and a failure names the ranks
//! that were missing or had died.
//!
//! A [`UniqueId`] admits whoever has it. A job that is found through a launcher's variables or at a
//! named port admits the same user on this host, and whoever proves the secret.
//!
//! ```
//! use std::time::Duration;
//! use rucx_ucs::Config;
//! use rucx_ucs::bootstrap::{Bootstrap, UniqueId};
//!
//! let (config, patience) = (Config::default(), Duration::from_secs(30));
//! let id = UniqueId::create(&config)?; // Hand `id.to_bytes()` to every rank.
//! let gather = |rank: usize| {
//!     let mut job = Bootstrap::join(&id, rank, 2, &config, patience)?;
//!     job.all_gather(&[rank as u8], patience)
//! };
//! std::thread::scope(|scope| {
//!     scope.spawn(|| gather(1));
//!     assert_eq!(gather(0).unwrap(), [[0], [1]]);
//! });
//! # Ok::<(), rucx_ucs::Error>(())
//! ```

mod connection;
mod discovery;
#[cfg(fuzzing)]
pub(crate) mod fuzzing;
mod id;
mod join;
mod launch;
mod ranks;
mod root;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use connection::{Connection, Kind, Message};
use discovery::{RootEndpoint, RootLocation};
pub use id::UniqueId;
use join::{Joined, Member};
pub use launch::Launch;
pub use ranks::Ranks;

use crate::fork::Origin;
use crate::net::{Credentials, Service};
use crate::{Config, Deadline, Error, Result, Status};

/// The most ranks in one job. The root needs a descriptor for each.
pub const MAX_RANKS: usize = 65_536;
/// The longest message, in bytes.
pub const MAX_MESSAGE: usize = 64 << 20;
/// The most bytes that may wait for one rank, at the root and again at the rank.
const BUDGET: usize = 256 << 20;
/// The memory that a queued message takes beyond its payload.
const MESSAGE_OVERHEAD: usize = 64;

/// The tag of a collective's messages, so that ranks that disagree on the call notice.
#[derive(Clone, Copy)]
enum Collective {
    Barrier,
    AllGather,
    Broadcast,
}

const COLLECTIVE_NAMES: [&str; 3] = ["barrier", "all-gather", "broadcast"];

/// One rank's membership of a job. Dropping it says goodbye.
///
/// In the root's process the drop also waits until the other ranks' sockets have taken all that the
/// root holds for them, however busy those ranks are. If the last call timed out, it waits only
/// for the connect timeout.
///
/// All ranks call the collectives in the same order. After one fails, all later ones do.
pub struct Bootstrap {
    rank: u32,
    size: u32,
    connection: Connection,
    /// If the root is in this process: how long a drop waits for it after a failure.
    linger: Option<Duration>,
    /// Whether the last call timed out. A drop then does not wait indefinitely either.
    has_timed_out: bool,
    /// Messages that no call has taken yet, by their kind and sender.
    inbox: HashMap<(Kind, u32), VecDeque<Message>>,
    inbox_bytes: usize,
    /// The root's acknowledgement of the last message sent, once it has arrived.
    ack: Option<Status>,
    /// Ranks that have disconnected, and whether each did so in good order.
    gone: HashMap<u32, bool>,
    root_failure: Option<Error>,
    collective_failure: Option<Error>,
    origin: Origin,
}

impl Bootstrap {
    /// Joins the job that `id` stands for, and waits until all `size` ranks have.
    pub fn join(
        id: &UniqueId,
        rank: usize,
        size: usize,
        config: &Config,
        deadline: impl Into<Deadline>,
    ) -> Result<Self> {
        let (member, deadline) = (Member::new(rank, size)?, deadline.into().start());
        let credentials = id.credentials(config);
        let joined = join::once(&id.targets(config)?, member, &credentials, config, deadline)?;
        Self::start(joined, member, config, deadline)
    }

    /// Joins the job whose rank 0 listens at `root`, and waits until all `size` ranks have.
    ///
    /// Rank 0 listens on that port of every interface, or of loopback alone if that is what
    /// `root` names. The others keep trying until it does.
    pub fn join_at(
        root: &[SocketAddr],
        rank: usize,
        size: usize,
        config: &Config,
        deadline: impl Into<Deadline>,
    ) -> Result<Self> {
        let job = config.job().unwrap_or("").to_owned();
        let root_location = RootLocation { place: RootEndpoint::Addresses(root.to_vec()), job };
        Self::join_root(&root_location, Member::new(rank, size)?, config, deadline.into().start())
    }

    /// Joins the job that `rucx run`, `torchrun`, `mpirun` or `srun` started this process in.
    ///
    /// Across hosts, `mpirun` does not say where rank 0 is; set `RUCX_ROOT` to its host.
    pub fn from_env(config: &Config, deadline: impl Into<Deadline>) -> Result<Self> {
        let deadline = deadline.into().start();
        let launch = Launch::from_env(config)?.ok_or_else(|| {
            let cause = "no launcher started this process; use `rucx run -n N`, mpirun, srun or \
                         torchrun, or set RUCX_RANK, RUCX_SIZE and RUCX_ROOT";
            Error::new(Status::NoElem, cause)
        })?;
        let member = Member::new(launch.rank(), launch.size())?;
        Self::join_root(&launch.root_location(config)?, member, config, deadline)
    }

    fn join_root(
        root_location: &RootLocation,
        member: Member,
        config: &Config,
        deadline: Deadline,
    ) -> Result<Self> {
        let credentials = Credentials::user(Service::Bootstrap, config).for_job(&root_location.job);
        let joined = if member.rank == 0 {
            let socket = root_location.listen(&credentials, config)?;
            let target = socket.target();
            root::start(socket, credentials.clone(), config)?;
            join::once(&[target], member, &credentials, config, deadline)?
        } else {
            join::until_listening(root_location, member, &credentials, config, deadline)?
        };
        Self::start(joined, member, config, deadline)
    }

    fn start(joined: Joined, member: Member, config: &Config, deadline: Deadline) -> Result<Self> {
        let mut job = Self {
            rank: member.rank,
            size: member.size,
            connection: joined.connection,
            linger: joined.shares_process.then(|| config.connect_timeout()),
            has_timed_out: false,
            inbox: HashMap::new(),
            inbox_bytes: 0,
            ack: Some(Status::Ok),
            gone: HashMap::new(),
            root_failure: None,
            collective_failure: None,
            origin: Origin::here(),
        };
        job.exchange(Collective::Barrier, Some(&[]), 0..member.size, deadline)
            .map_err(|error| error.context("cannot start the job"))?;
        Ok(job)
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.rank as usize
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size as usize
    }

    /// Sends `bytes` to rank `to`. It returns once the root has them, whatever `to` is doing.
    pub fn send(
        &mut self,
        to: usize,
        tag: u64,
        bytes: &[u8],
        deadline: impl Into<Deadline>,
    ) -> Result<()> {
        let to = Member::new(to, self.size())?.rank;
        self.post(Kind::Message, to, tag, bytes, deadline.into().start())
    }

    /// The oldest message with `tag` from rank `from`. After a timeout it may be called again.
    pub fn recv(
        &mut self,
        from: usize,
        tag: u64,
        deadline: impl Into<Deadline>,
    ) -> Result<Vec<u8>> {
        let from = Member::new(from, self.size())?.rank;
        let deadline = deadline.into().start();
        let mut message = None;
        self.wait(deadline, |job| {
            message = job.take(Kind::Message, from, |message| message.tag == tag);
            Vec::from_iter(message.is_none().then_some(from))
        })?;
        Ok(message.map(|message| message.body).unwrap_or_default())
    }

    /// Every rank's bytes, in the order of their ranks. Their lengths may differ.
    pub fn all_gather(
        &mut self,
        bytes: &[u8],
        deadline: impl Into<Deadline>,
    ) -> Result<Vec<Vec<u8>>> {
        self.collective(Collective::AllGather, Some(bytes), 0..self.size, deadline.into())
    }

    /// The `bytes` that rank `from` passes. Those of the other ranks are ignored.
    pub fn broadcast(
        &mut self,
        from: usize,
        bytes: &[u8],
        deadline: impl Into<Deadline>,
    ) -> Result<Vec<u8>> {
        let from = Member::new(from, self.size())?.rank;
        let mine = (from == self.rank).then_some(bytes);
        let parts = self.collective(Collective::Broadcast, mine, from..from + 1, deadline.into());
        Ok(parts?.swap_remove(0))
    }

    /// Returns once every rank has called it.
    pub fn barrier(&mut self, deadline: impl Into<Deadline>) -> Result<()> {
        self.collective(Collective::Barrier, Some(&[]), 0..self.size, deadline.into()).map(drop)
    }

    fn collective(
        &mut self,
        call: Collective,
        mine: Option<&[u8]>,
        senders: std::ops::Range<u32>,
        deadline: Deadline,
    ) -> Result<Vec<Vec<u8>>> {
        if let Some(failure) = &self.collective_failure {
            return Err(failure
                .clone()
                .context("the ranks are out of step, since an earlier collective failed"));
        }
        self.exchange(call, mine, senders, deadline.start()).map_err(|error| {
            let error = error.context(COLLECTIVE_NAMES[call as usize]);
            self.collective_failure.insert(error).clone()
        })
    }

    /// Sends `mine` to all ranks, this one included, and collects a part from each of `senders`.
    fn exchange(
        &mut self,
        call: Collective,
        mine: Option<&[u8]>,
        senders: std::ops::Range<u32>,
        deadline: Deadline,
    ) -> Result<Vec<Vec<u8>>> {
        if let Some(bytes) = mine {
            self.post(Kind::Part, self.rank, call as u64, bytes, deadline)?;
        }
        let mut missing: Vec<u32> = senders.clone().collect();
        self.wait(deadline, |job| {
            missing.retain(|&rank| !job.inbox.contains_key(&(Kind::Part, rank)));
            missing.clone()
        })?;
        let parts = senders.filter_map(|rank| self.take(Kind::Part, rank, |_| true));
        let checked = parts.map(|part| {
            if part.tag == call as u64 {
                return Ok(part.body);
            }
            let theirs = COLLECTIVE_NAMES.get(part.tag as usize).unwrap_or(&"something unknown");
            let cause = format!("rank {} called {theirs} instead", part.rank);
            Err(Error::new(Status::InvalidParam, cause))
        });
        checked.collect()
    }

    fn post(&mut self, kind: Kind, to: u32, tag: u64, bytes: &[u8], end: Deadline) -> Result<()> {
        if bytes.len() > MAX_MESSAGE {
            let cause = format!("{} bytes exceed the bootstrap's {MAX_MESSAGE}", bytes.len());
            return Err(Error::new(Status::ExceedsLimit, cause));
        }
        // An earlier call that timed out may still have an unacknowledged message.
        self.await_ack(end)?;
        (self.ack, self.has_timed_out) = (None, false);
        self.connection.queue(Message::encode(kind, to, tag, bytes));
        match self.await_ack(end)? {
            Status::Ok => Ok(()),
            Status::NotConnected => Err(self.rank_gone(to)),
            status => Err(over_budget("the receiver").with_status(status)),
        }
    }

    fn await_ack(&mut self, deadline: Deadline) -> Result<Status> {
        loop {
            if let Some(status) = self.ack {
                return Ok(status);
            }
            if !self.poll_once(deadline)? && self.ack.is_none() {
                return Err(Error::new(Status::TimedOut, "timed out waiting for the root"));
            }
        }
    }

    /// Reads until `missing` returns no rank.
    fn wait(
        &mut self,
        deadline: Deadline,
        mut missing: impl FnMut(&mut Self) -> Vec<u32>,
    ) -> Result<()> {
        let mut in_time = true;
        loop {
            let missing = missing(self);
            self.has_timed_out = !in_time && !missing.is_empty();
            if missing.is_empty() {
                return Ok(());
            }
            // Report a dead rank first: one that left in good order may only have reacted to that
            // death.
            let gone = missing.iter().filter_map(|rank| Some((*self.gone.get(rank)?, *rank)));
            if let Some((_, rank)) = gone.min() {
                return Err(self.rank_gone(rank));
            }
            let waiting =
                || format!("waiting for {}", Ranks::new(missing.iter().map(|&rank| rank as usize)));
            if !in_time {
                return Err(Error::new(Status::TimedOut, format!("timed out {}", waiting())));
            }
            in_time = self.poll_once(deadline).map_err(|error| error.context(waiting()))?;
        }
    }

    /// Polls the socket once, and queues the messages that arrived. Returns whether time is left.
    fn poll_once(&mut self, deadline: Deadline) -> Result<bool> {
        if let Some(failure) = &self.root_failure {
            return Err(failure.clone());
        }
        self.connection.flush();
        connection::wait(&mut [self.connection.interest()], deadline, self.connection.due())?;
        // Messages that came before a failure are still delivered.
        self.root_failure = self.receive_messages().err();
        Ok(!deadline.has_passed() || self.root_failure.is_some())
    }

    fn receive_messages(&mut self) -> Result<()> {
        let lost = |error: Error| error.context("lost the job's root (usually rank 0)");
        while self.inbox_bytes <= BUDGET {
            let Some(message) = self.connection.receive().map_err(lost)? else {
                return Ok(());
            };
            match message.kind {
                Kind::Message | Kind::Part if message.rank < self.size => {
                    self.inbox_bytes += message.body.len() + MESSAGE_OVERHEAD;
                    self.inbox.entry((message.kind, message.rank)).or_default().push_back(message);
                }
                Kind::Ack => self.ack = Some(message.status()),
                Kind::Gone if message.rank < self.size => {
                    self.gone.insert(message.rank, message.tag != 0);
                }
                _ => return Err(lost(connection::protocol_error())),
            }
        }
        Err(over_budget("this rank"))
    }

    fn take(
        &mut self,
        kind: Kind,
        from: u32,
        wanted: impl Fn(&Message) -> bool,
    ) -> Option<Message> {
        let queue = self.inbox.get_mut(&(kind, from))?;
        let message = queue.remove(queue.iter().position(wanted)?)?;
        if queue.is_empty() {
            self.inbox.remove(&(kind, from));
        }
        self.inbox_bytes -= message.body.len() + MESSAGE_OVERHEAD;
        Some(message)
    }

    fn rank_gone(&self, rank: u32) -> Error {
        match self.gone.get(&rank) {
            Some(true) => Error::new(Status::NotConnected, format!("rank {rank} has left")),
            _ => Error::new(Status::ConnectionReset, format!("rank {rank} has died")),
        }
    }
}

impl Drop for Bootstrap {
    fn drop(&mut self) {
        if self.origin.is_inherited() {
            return;
        }
        let was_idle = self.ack.take().is_some();
        self.connection.queue(Message::encode(Kind::Goodbye, self.rank, 0, &[]));
        self.connection.flush();
        let Some(linger) = self.linger.filter(|_| was_idle) else { return };
        let has_failed =
            self.has_timed_out || self.collective_failure.is_some() || std::thread::panicking();
        let deadline = if has_failed { Deadline::from(linger).start() } else { Deadline::NEVER };
        if let Err(error) = self.await_ack(deadline) {
            crate::log!(debug, "leaving the bootstrap with messages undelivered: {error}");
        }
    }
}

impl fmt::Debug for Bootstrap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Bootstrap(rank {} of {})", self.rank, self.size)
    }
}

fn over_budget(who: &str) -> Error {
    let cause = format!("{who} has {BUDGET} bytes of bootstrap messages that it has not received");
    Error::new(Status::ExceedsLimit, cause)
}
