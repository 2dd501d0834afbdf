//! The state of a simulated network, and the choice of what happens next.

use std::fmt::{self, Write as _};
use std::sync::Arc;

use fastrand::Rng;
use rucx_ucs::{Error, Status};

use super::connection::{End, Item, Message, Report, join};
use super::{Network, Options, Style};
use crate::link::{LinkEvent, Peer};
use crate::memory::Registry;
use crate::sync::lock;
use crate::{Access, SpanMut};

/// Puts an event in a worker's mailbox.
pub(super) type Post = Arc<dyn Fn(LinkEvent) + Send + Sync>;

pub(super) struct State {
    pub(super) rng: Rng,
    pub(super) options: Options,
    pub(super) hosts: Vec<Host>,
    /// The two ends of a connection differ in the lowest bit of their index. The dialler's is even.
    pub(super) ends: Vec<End>,
    pub(super) dials: Vec<Dial>,
    pub(super) trace: String,
}

pub(super) struct Host {
    regions: Arc<Registry>,
    is_dead: bool,
    pub(super) worker: Option<Peer>,
    /// Dropped with the worker.
    pub(super) listener: Option<Listener>,
}

pub(super) struct Listener {
    pub(super) network: Network,
    pub(super) post: Post,
    pub(super) refusal: Option<Error>,
}

pub(super) struct Dial {
    pub(super) from: usize,
    pub(super) to: usize,
    pub(super) peer: Peer,
    pub(super) key: u128,
    pub(super) private_data: Vec<u8>,
    pub(super) is_broken: bool,
}

#[derive(Clone, Copy, Debug)]
enum Action {
    Answer,
    Announce,
    Dequeue,
    Carry,
    ReportRoom,
    ReportEnd,
}

type Mail = Vec<(Post, LinkEvent)>;

/// One end of a connection. Dropping it says goodbye.
#[derive(Debug)]
pub(super) struct SimLink {
    pub(super) network: Network,
    pub(super) end: usize,
}

impl SimLink {
    pub(super) fn id(&self) -> u64 {
        self.end as u64
    }
}

impl Drop for SimLink {
    fn drop(&mut self) {
        lock(&self.network.0).close(self.end, None);
    }
}

impl State {
    pub(super) fn new(seed: u64, options: Options) -> Self {
        let (hosts, ends, dials, trace) = Default::default();
        Self { rng: Rng::with_seed(seed), options, hosts, ends, dials, trace }
    }

    pub(super) fn add_host(&mut self, regions: Arc<Registry>) -> usize {
        self.hosts.push(Host { regions, is_dead: false, worker: None, listener: None });
        self.hosts.len() - 1
    }

    pub(super) fn note(&mut self, line: fmt::Arguments<'_>) {
        if self.options.keeps_trace {
            let _ = writeln!(self.trace, "{line}");
        }
    }

    pub(super) fn open_ends(&self) -> usize {
        self.ends.iter().filter(|end| !end.is_closed).count()
    }

    pub(super) fn has_room(&self, end: usize) -> bool {
        let (own, peer) = (&self.ends[end], &self.ends[end ^ 1]);
        own.queue.len() + own.wire.len() + peer.inbox.len() < self.options.capacity
    }

    /// Does one action, and returns what the workers must be told.
    pub(super) fn step(&mut self) -> Option<Mail> {
        let (action, index) = self.choose()?;
        self.note(format_args!("  {action:?} {index}"));
        let burst = 1 << self.rng.u32(..4);
        match action {
            Action::Answer => return Some(self.answer(index)),
            Action::Announce => return Some(self.announce(index, Vec::new())),
            Action::Dequeue => (0..burst).for_each(|_| self.ends[index].dequeue()),
            Action::Carry => (0..burst).for_each(|_| self.carry(index)),
            Action::ReportRoom => {
                self.ends[index].was_refused = false;
                self.ends[index].reports.push_back(Report::Writable);
            }
            Action::ReportEnd => {
                let end = &mut self.ends[index];
                let (host, error) = (end.host, end.unreported_end.take().flatten());
                end.is_down = true;
                return Some(self.mail(host, LinkEvent::Down { link: index as u64, error }));
            }
        }
        Some(Mail::new())
    }

    /// Picks one of the possible actions, weighted by the speed of its end.
    fn choose(&mut self) -> Option<(Action, usize)> {
        let (mut rng, mut chosen, mut total) = (self.rng.fork(), None, 0);
        let mut offer = |is_possible, action, index, weight| {
            if is_possible {
                total += weight;
                chosen = if rng.u32(..total) < weight { Some((action, index)) } else { chosen };
            }
        };
        (0..self.dials.len()).for_each(|index| offer(true, Action::Answer, index, 16));
        for (index, end) in self.ends.iter().enumerate() {
            let (is_open, speed) = (end.is_announced && !end.is_closed, end.speed);
            offer(!end.is_announced && !end.is_closed, Action::Announce, index, speed);
            offer(!end.queue.is_empty(), Action::Dequeue, index, speed);
            offer(!end.wire.is_empty(), Action::Carry, index, speed);
            let is_owed = is_open && end.was_refused;
            offer(is_owed && self.has_room(index), Action::ReportRoom, index, speed);
            offer(is_open && end.unreported_end.is_some(), Action::ReportEnd, index, speed);
        }
        chosen
    }

    fn answer(&mut self, index: usize) -> Mail {
        let Dial { from, to, peer, key, private_data, is_broken } = self.dials.remove(index);
        let target = &self.hosts[to];
        let refusal = match target.listener.as_ref().filter(|_| !target.is_dead && !is_broken) {
            Some(listener) => listener.refusal.clone(),
            None => Some(Error::new(Status::Unreachable, "the simulated dial has failed")),
        };
        if let Some(error) = refusal {
            return self.mail(from, LinkEvent::DialFailed { peer, key, error });
        }
        // This connection replaces the peer's own dial.
        self.dials.retain(|dial| (dial.from, dial.to, dial.key) != (to, from, key));
        for host in [from, to] {
            let speed = 1 << self.rng.u32(..6);
            self.ends.push(End { host, key, speed, ..End::default() });
        }
        let accepted = self.ends.len() - 1;
        self.note(format_args!(
            "  end {} of host {from}, end {accepted} of host {to}",
            accepted - 1
        ));
        self.announce(accepted, private_data)
    }

    fn announce(&mut self, index: usize, private_data: Vec<u8>) -> Mail {
        self.ends[index].is_announced = true;
        let End { host, key, .. } = self.ends[index];
        let (own, peer) = (&self.hosts[host], &self.hosts[self.ends[index ^ 1].host]);
        let (Some(listener), Some(peer)) = (&own.listener, peer.worker) else {
            self.close(index, Some(reset()));
            return Mail::new();
        };
        let link = SimLink { network: listener.network.clone(), end: index };
        let dialled = index.is_multiple_of(2);
        let (link, session) = (link.id(), Box::new(link));
        self.mail(host, LinkEvent::Simulated { peer, key, dialled, private_data, link, session })
    }

    fn mail(&self, host: usize, event: LinkEvent) -> Mail {
        let post = self.hosts[host].listener.as_ref().map(|listener| listener.post.clone());
        post.map(|post| (post, event)).into_iter().collect()
    }

    /// Moves the oldest item on an end's wire to the peer's host.
    pub(super) fn carry(&mut self, from: usize) {
        let Some(item) = self.ends[from].wire.pop_front() else { return };
        let [sender, receiver] = self.ends.get_disjoint_mut([from, from ^ 1]).expect("two ends");
        let regions = &self.hosts[receiver.host].regions;
        match item {
            _ if receiver.is_closed => {}
            Item::Message(message) => {
                sender.undelivered_messages -= usize::from(message.arriving == message.bytes.len());
                receiver.inbox.push_back(message);
            }
            Item::Put { region, offset, bytes } => {
                let write = |mut range: SpanMut<'_>| range.copy_from((&bytes).into());
                let target = regions.resolve(region, offset, bytes.len(), Access::WRITE);
                let fault = target.and_then(|target| target.write(write)).err();
                receiver.fault = receiver.fault.take().or(fault);
            }
            Item::Get { region, offset, len, token } => {
                let target = regions.resolve(region, offset, len, Access::READ);
                let bytes = target.and_then(|target| target.read(|range| Ok(join(&[range]))));
                receiver.send(Item::Answer(token, bytes));
            }
            Item::Flush(token) => {
                let result = receiver.fault.take().map_or(Ok(Vec::new()), Err);
                receiver.send(Item::Answer(token, result));
            }
            Item::Answer(token, result) => receiver.complete(token, result),
            Item::End => receiver.has_peer_stopped = true,
            Item::Zcopy(..) => unreachable!("it is copied when it leaves the queue"),
        }
    }

    /// Closes an end. What is on the wire still arrives, and with no `error` what is queued does too.
    pub(super) fn close(&mut self, index: usize, error: Option<Error>) {
        let end = &mut self.ends[index];
        if std::mem::replace(&mut end.is_closed, true) {
            return;
        }
        for (item, _) in std::mem::take(&mut end.queue) {
            if error.is_none() && !matches!(item, Item::Zcopy(..)) {
                end.send(item);
            }
        }
        end.send(Item::End);
        end.inbox.clear();
        self.note(format_args!("  end {index} closes: {error:?}"));
        self.ends[index ^ 1].note_end(error);
    }

    pub(super) fn break_one(&mut self, hosts: [usize; 2]) {
        let joins = |a, b| [a, b] == hosts || [b, a] == hosts;
        if let Some(dial) = self.dials.iter_mut().find(|dial| joins(dial.from, dial.to)) {
            return dial.is_broken = true;
        }
        let is_it = |&index: &usize| joins(self.ends[index].host, self.ends[index ^ 1].host);
        let candidates: Vec<_> = (0..self.ends.len()).filter(is_it).collect();
        if let Some(index) = self.rng.choice(candidates) {
            self.cut(index);
            self.cut(index ^ 1);
        }
    }

    pub(super) fn kill(&mut self, host: usize) {
        self.hosts[host].is_dead = true;
        self.dials.retain(|dial| dial.from != host);
        for index in 0..self.ends.len() {
            if self.ends[index].host == host {
                self.cut(index);
                self.close(index, Some(reset()));
            }
        }
    }

    /// Loses the newest items on an end's wire, and perhaps the tail of a streamed message.
    fn cut(&mut self, index: usize) {
        let end = &mut self.ends[index];
        if end.has_stopped && end.wire.is_empty() {
            return;
        }
        end.wire.retain(|item| !matches!(item, Item::End));
        if self.options.style != Style::Ring {
            end.wire.truncate(self.rng.usize(..=end.wire.len()));
        }
        if let Some(Item::Message(Message { resident, arriving, .. })) = end.wire.back_mut() {
            *arriving = self.rng.usize(*resident..=*arriving);
        }
        end.wire.push_back(Item::End);
        end.has_stopped = true;
        // A goodbye that has not been reported is lost too.
        let peer = &mut self.ends[index ^ 1];
        peer.unreported_end = None;
        peer.was_cut_late |= peer.is_down;
        peer.note_end(Some(reset()));
        self.note(format_args!("  the wire of end {index} is cut"));
    }
}

pub(super) fn reset() -> Error {
    Error::new(Status::ConnectionReset, "the simulated connection was reset")
}
