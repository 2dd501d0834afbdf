//! Chooses which sockets to read.
//!
//! Epoll watches them all, except for one that keeps being the only one with input. That one is read
//! directly: it saves a system call for each message, and the kernel's wake-up of the epoll set.

use std::os::fd::{AsFd, BorrowedFd};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use rucx_ucs::{Error, Result};

use super::connection::{Connection, Watched};
use crate::EndpointId;

/// A socket is read directly after it alone has had input this many times in a row.
const STREAK: u32 = 16;
/// It goes back to epoll after this many empty reads in a row, unless it is the only socket.
const MAX_EMPTY_READS: u32 = 1024;

pub(super) struct Poller {
    epoll: Epoll,
    /// How many sockets are in `epoll`.
    watched: usize,
    direct: Option<EndpointId>,
    empty_reads: u32,
    streak: Option<(EndpointId, u32)>,
}

impl Poller {
    pub(super) fn new() -> Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC);
        let epoll = epoll.map_err(|errno| Error::os("open a tcp interface", errno))?;
        let epoll = Epoll(rucx_ucs::descriptors::move_high(epoll.0));
        Ok(Self { epoll, watched: 0, direct: None, empty_reads: 0, streak: None })
    }

    /// The connection that is read on every round, with no epoll event.
    #[inline]
    pub(super) fn direct(&self) -> Option<EndpointId> {
        self.direct
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.direct.is_none() && !self.watches_any()
    }

    #[inline]
    pub(super) fn watches_any(&self) -> bool {
        self.watched > 0
    }

    /// Hands a new connection, or the direct one, to epoll.
    pub(super) fn watch(&mut self, connection: &mut Connection) -> Result<()> {
        let event = event(connection, Watched::Input);
        self.epoll
            .add(&connection.socket.stream, event)
            .map_err(|errno| Error::os("watch a tcp socket", errno))?;
        connection.listing.watched = Watched::Input;
        self.watched += 1;
        self.direct.take_if(|direct| *direct == connection.endpoint);
        Ok(())
    }

    /// Stops looking at a socket. One that has ended would stay readable.
    pub(super) fn forget(&mut self, connection: &mut Connection) {
        self.direct.take_if(|direct| *direct == connection.endpoint);
        if std::mem::take(&mut connection.listing.watched) != Watched::Not {
            self.watched -= 1;
            if let Err(errno) = self.epoll.delete(&connection.socket.stream) {
                rucx_ucs::log!(warn, %errno, "cannot stop watching a tcp socket");
            }
        }
    }

    /// Says whether room to write is of interest too.
    pub(super) fn watch_room(&self, connection: &mut Connection, room: bool) {
        let wanted = if room { Watched::InputAndRoom } else { Watched::Input };
        if ![wanted, Watched::Not].contains(&connection.listing.watched) {
            match self.epoll.modify(&connection.socket.stream, &mut event(connection, wanted)) {
                Ok(()) => connection.listing.watched = wanted,
                Err(errno) => rucx_ucs::log!(warn, %errno, "cannot watch a tcp socket"),
            }
        }
    }

    /// The watched sockets that are ready. An event's data is its endpoint's index.
    pub(super) fn ready<'a>(&self, events: &'a mut [EpollEvent]) -> &'a [EpollEvent] {
        let count = self.epoll.wait(events, EpollTimeout::ZERO).unwrap_or(0);
        &events[..count]
    }

    /// Notes that epoll found input, and starts to read the socket directly if it has been the only
    /// active one for long enough.
    pub(super) fn note_input(&mut self, connection: &mut Connection) {
        let endpoint = connection.endpoint;
        let earlier =
            self.streak.filter(|streak| streak.0 == endpoint).map_or(0, |streak| streak.1);
        self.streak = Some((endpoint, earlier.saturating_add(1)));
        if earlier >= STREAK && self.direct.is_none() {
            self.forget(connection);
            (self.direct, self.empty_reads, self.streak) = (Some(endpoint), 0, None);
        }
    }

    /// Notes a direct read, and hands the socket back to epoll once it has gone quiet.
    #[inline]
    pub(super) fn note_direct_read(&mut self, connection: &mut Connection, found: bool) {
        self.empty_reads = if found || !self.watches_any() { 0 } else { self.empty_reads + 1 };
        if self.empty_reads >= MAX_EMPTY_READS && self.watch(connection).is_err() {
            self.empty_reads = 0;
        }
    }

    /// A worker that sleeps between messages gains nothing from direct reads.
    pub(super) fn note_sleep(&mut self) {
        self.streak = None;
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.0.as_fd()
    }
}

fn event(connection: &Connection, watched: Watched) -> EpollEvent {
    let mut flags = EpollFlags::EPOLLIN;
    flags.set(EpollFlags::EPOLLOUT, watched == Watched::InputAndRoom);
    EpollEvent::new(flags, connection.endpoint.index() as u64)
}
