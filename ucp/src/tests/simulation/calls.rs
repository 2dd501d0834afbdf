//! The calls that a run makes.
#![allow(unsafe_code)]

use rucx_testkit::pattern;

use super::run::{Faults, Kind, Operation, Run, pick};
use crate::endpoint::state::Claim;
use crate::raw::{
    ActiveHeader, Atomic, Core, Data, EndpointId, Fill, MessageId, Place, Posted, PutOptions,
    RequestId, Requeued, SendMode,
};
use crate::request::record::Stage;
use crate::{AtomicOp, Selector, Status, Width};

/// A tag is the index of its send, and then this many bits that receives select by.
pub(super) const CLASS_BITS: u32 = 1;
/// The pattern of every stream.
pub(super) const STREAM: u64 = u64::MAX - 1;

impl Run {
    pub(super) fn call_anything(&mut self) {
        let living = self.living();
        let host = living[self.rng.usize(..living.len())];
        let peer = (host + self.rng.usize(1..self.hosts.len())) % self.hosts.len();
        let (is_open, choice) = (!self.hosts[host].peers[peer].is_closed, self.rng.u8(..120));
        let (most, class) = (self.most, self.rng.u64(..1 << CLASS_BITS));
        let bound = pick(&mut self.rng, [1, 100, most, most]);
        let len = if self.rng.u8(..4) == 0 { bound } else { self.rng.usize(..=bound) };
        let mode = self.mode(len);
        match choice {
            0..22 => {
                let class = self.rng.bool().then_some(class);
                let peer = (is_open && self.rng.u8(..3) == 0).then_some(peer);
                let capacity = if self.rng.u8(..10) == 0 { len } else { most };
                self.post(host, peer, Kind::TagRecv { class }, capacity);
            }
            22..28 => _ = self.receive_active_message(host),
            28..44 if self.faults >= Faults::Cancels => self.cancel_one(host, choice >= 34),
            44 | 45 if self.faults == Faults::Failures => self.break_link(host, peer),
            46 if self.faults == Faults::Failures && living.len() > 1 => self.kill(host),
            47 if self.faults == Faults::Failures && living.len() > 1 => self.exit(host),
            47..50 => self.flush(host, None),
            98..102 => _ = self.receive_unexpected(host),
            _ if !is_open => {}
            50 if self.faults == Faults::Failures => self.abort(host, peer),
            51..55 => self.close(host, peer, choice == 51 && self.faults >= Faults::Cancels),
            55 => self.release(host, peer),
            56..63 => self.flush(host, Some(peer)),
            63..67 => self.fence(host, peer),
            67..75 => self.post(host, Some(peer), Kind::ActiveSend { mode }, len),
            75..81 => {
                let position = self.hosts[host].peers[peer].stream_written;
                self.hosts[host].peers[peer].stream_written += len;
                self.post(host, Some(peer), Kind::Write { position }, len);
            }
            81..85 => _ = self.read(host, peer, choice < 83, len.max(1)),
            85..92 if self.hosts[peer].written + len <= self.hosts[peer].writable.len() => {
                let (offset, acknowledged) = (self.hosts[peer].written, choice < 87);
                self.hosts[peer].written += len;
                self.post(host, Some(peer), Kind::Put { offset, acknowledged }, len);
            }
            92..96 => self.post(host, Some(peer), Kind::Get { offset: most - len }, len),
            96..98 => self.post(host, Some(peer), Kind::FetchAdd, 0),
            _ => self.post(host, Some(peer), Kind::TagSend { class, mode }, len),
        }
        self.take_events(host);
    }

    fn mode(&mut self, len: usize) -> SendMode {
        // A receiver ends the connection over a longer eager message than it may keep.
        let eager = if len < 1 << 20 { SendMode::Eager } else { SendMode::Auto };
        let auto = SendMode::Auto;
        pick(&mut self.rng, [auto, auto, eager, eager, SendMode::Rendezvous, SendMode::Synchronous])
    }

    /// The endpoint of `host` for `peer`, which is made on first use.
    fn endpoint(&mut self, host: usize, peer: usize) -> EndpointId {
        let address = self.hosts[peer].address.clone();
        let own = &mut self.hosts[host];
        *own.peers[peer].endpoint.get_or_insert_with(|| {
            self.network.note(format_args!("host {host} connects to {peer}"));
            own.core.connect(&address, &Default::default()).unwrap()
        })
    }

    fn post(&mut self, host: usize, peer: Option<usize>, kind: Kind, len: usize) {
        self.post_with(host, peer, kind, len, MessageId::NONE);
    }

    fn post_with(
        &mut self,
        host: usize,
        peer: Option<usize>,
        kind: Kind,
        len: usize,
        message: MessageId,
    ) {
        let (index, mut buffer) = (self.operations.len(), vec![0; len]);
        match kind {
            Kind::TagSend { .. } | Kind::ActiveSend { .. } | Kind::Put { .. } => {
                pattern::fill(&mut buffer, index as u64);
            }
            Kind::Write { position } => pattern::fill_at(&mut buffer, STREAM, position),
            _ => {}
        }
        let endpoint =
            peer.filter(|_| message == MessageId::NONE).map(|it| self.endpoint(host, it));
        let (to, target) = (endpoint.unwrap_or_default(), &self.hosts[peer.unwrap_or(host)]);
        let (writable, readable) = (target.writable.key(), target.readable.key());
        self.network.note(format_args!("#{index}: host {host} to {peer:?}: {kind:?}, {len} B"));
        let (start, core) = (buffer.as_mut_ptr(), &mut self.hosts[host].core);
        // SAFETY: the run keeps the buffer for longer than its workers, and uses it only once the
        // operation is over.
        let posted = unsafe {
            let cut = if self.rng.u8(..4) == 0 { len / 3 } else { 0 };
            let pieces = [Data::host(start, cut), Data::host(start.add(cut), len - cut)];
            let data = Data::concat(pieces.into_iter().skip(usize::from(cut == 0)));
            match kind {
                Kind::TagSend { class, mode } => {
                    core.tag_send(to, (index as u64) << CLASS_BITS | class, data, mode)
                }
                Kind::ActiveSend { mode } => {
                    let header = pattern::bytes(!(index as u64), pick(&mut self.rng, [0, 8, 700]));
                    core.am_send(to, ActiveHeader::new(0, index as u16, &header), data, mode)
                }
                Kind::Write { .. } => core.stream_send(to, data),
                Kind::TagRecv { class } => {
                    let of_class = |class| Selector::masked(class, (1 << CLASS_BITS) - 1);
                    core.tag_recv(class.map_or(Selector::ANY, of_class).tied_to(to), data)
                }
                Kind::ActiveRecv { .. } => core.recv_message(message, data),
                Kind::Read { takes_any } => {
                    core.stream_recv(to, data, if takes_any { Fill::Any } else { Fill::All })
                }
                Kind::Put { offset, acknowledged } => {
                    let options = PutOptions { acknowledged, signal: None };
                    core.put(to, data, &writable, Place::At(offset as u64), options)
                }
                Kind::Get { offset } => core.get(to, data, &readable, Place::At(offset as u64)),
                Kind::FetchAdd => {
                    core.atomic(to, Atomic::new(&writable, 0, AtomicOp::Add(1), Width::U64), true)
                }
                Kind::Flush { .. } if peer.is_none() => core.flush_all(),
                Kind::Flush { .. } => core.flush(to),
                Kind::Close => core.close(to),
            }
        };
        self.operations.push(Operation {
            host,
            peer,
            kind,
            buffer,
            request: RequestId::NONE,
            status: None,
            word: 0,
            posted_before_end: 0,
            is_cancelled: false,
            is_given_up: false,
            fence: peer.map_or(0, |peer| self.hosts[host].peers[peer].fence),
            is_confirmed: false,
            received_by: None,
        });
        // What has ended during the call has ended before it.
        self.take_events(host);
        match posted {
            Ok(Posted::Pending(request)) => {
                self.operations[index].request = request;
                self.hosts[host].core.watch(request, index as u64);
            }
            Ok(Posted::Done(outcome)) => self.on_outcome(index, outcome),
            Err(error) => self.on_outcome(index, error.into()),
        }
    }

    fn flush(&mut self, host: usize, peer: Option<usize>) {
        let is_covered = |it: &Operation| {
            let is_open = it.peer.is_some_and(|peer| !self.hosts[host].peers[peer].is_closed);
            let is_access = matches!(it.kind, Kind::Put { .. } | Kind::Get { .. } | Kind::FetchAdd);
            (it.host == host && is_open && (peer.is_none() || it.peer == peer))
                && (is_access || it.is_send() && it.has_succeeded())
        };
        let covers = self.indices(is_covered);
        self.post(host, peer, Kind::Flush { covers }, 0);
    }

    fn fence(&mut self, host: usize, peer: usize) {
        let endpoint = self.endpoint(host, peer);
        self.network.note(format_args!("host {host} fences {peer}"));
        if self.hosts[host].core.fence(endpoint).is_ok() {
            self.hosts[host].peers[peer].fence = self.operations.len();
        }
    }

    fn close(&mut self, host: usize, peer: usize, hands_over: bool) {
        let endpoint = self.endpoint(host, peer);
        if hands_over {
            self.network.note(format_args!("host {host} hands its messages over to {peer}"));
            self.allow_failures(host, peer);
            self.hosts[host].core.hand_over_unmatched(endpoint);
        }
        self.hosts[host].peers[peer].is_closed = true;
        self.post(host, Some(peer), Kind::Close, 0);
    }

    fn release(&mut self, host: usize, peer: usize) {
        let endpoint = self.endpoint(host, peer);
        self.network.note(format_args!("host {host} releases its endpoint to {peer}"));
        self.hosts[host].peers[peer].is_closed = true;
        self.hosts[host].core.release(endpoint);
    }

    /// Posts a read, unless the stream has one or has ended.
    fn read(&mut self, host: usize, peer: usize, takes_any: bool, len: usize) -> bool {
        let is_read =
            |it: &Operation| it.is_pending_on(host, peer) && matches!(it.kind, Kind::Read { .. });
        let own = &self.hosts[host].peers[peer];
        let is_free =
            !(own.is_closed || own.has_stream_ended || self.operations.iter().any(is_read));
        if is_free {
            self.post(host, Some(peer), Kind::Read { takes_any }, len);
        }
        is_free
    }

    fn receive_active_message(&mut self, host: usize) -> bool {
        let Some(message) = self.hosts[host].active_messages.pop() else { return false };
        let info = self.hosts[host].core.message(message).unwrap();
        let send = usize::from(info.flags);
        let peer = Some(self.operations[send].host);
        self.post_with(host, peer, Kind::ActiveRecv { send }, info.len, message);
        // One whose sender has gone is still held after its receive has been refused.
        if self.operations.last().is_some_and(|it| it.status.is_some()) {
            self.hosts[host].core.release_message(message);
        }
        true
    }

    fn receive_unexpected(&mut self, host: usize) -> bool {
        let before = self.operations.len();
        while self.hosts[host].core.probe(Selector::ANY).unwrap().is_some() {
            self.post(host, None, Kind::TagRecv { class: None }, self.most);
        }
        self.operations.len() > before
    }

    pub(super) fn receive_active_messages(&mut self) -> bool {
        self.living().into_iter().filter(|&host| self.receive_active_message(host)).count() > 0
    }

    /// Posts a receive or a read wherever one may get something, and says whether there was such a place.
    pub(super) fn receive_what_waits(&mut self) -> bool {
        let mut has_posted = self.receive_active_messages();
        for index in self.indices(|it| it.kind == Kind::Read { takes_any: false }) {
            self.cancel(index);
        }
        for host in self.living() {
            has_posted |= self.receive_unexpected(host);
            for peer in 0..self.hosts.len() {
                has_posted |= self.discard_unclaimed_stream(host, peer);
                let unread = self.hosts[peer].peers[host].stream_written
                    - self.hosts[host].peers[peer].stream_read;
                has_posted |= unread > 0 && self.read(host, peer, true, unread);
            }
        }
        has_posted
    }

    /// Once a host's own endpoint has ended, the peer's connection makes a second, which a run never claims.
    fn discard_unclaimed_stream(&mut self, host: usize, peer: usize) -> bool {
        let worker = self.hosts[peer].address.worker_id();
        let own = &mut self.hosts[host];
        let second = own.core.state.endpoints.iter().find(|(_, it)| {
            (it.claim, it.peer_worker) == (Claim::Unclaimed, worker)
                && it.rx_credits.holds_messages()
        });
        let second =
            second.map(|(id, _)| EndpointId(id)).filter(|_| own.peers[peer].endpoint.is_some());
        let piece = second.and_then(|id| own.core.stream_take(id).ok().flatten());
        piece.map(|piece| own.core.release_message(piece)).is_some()
    }

    fn cancel(&mut self, index: usize) {
        let operation = &mut self.operations[index];
        let host = operation.host;
        if operation.status.is_none() && !self.hosts[host].is_dead {
            self.network.note(format_args!("#{index} is cancelled"));
            operation.is_cancelled = true;
            self.hosts[host].core.cancel(operation.request);
            self.take_events(host);
        }
    }

    fn cancel_one(&mut self, host: usize, at_once: bool) {
        // Without a write, the position of later bytes in the stream would be unknown.
        let pending = self.indices(|it| {
            (it.host == host && it.status.is_none() && !it.is_cancelled)
                && !matches!(it.kind, Kind::Write { .. } | Kind::ActiveRecv { .. })
        });
        match self.rng.choice(pending) {
            Some(index) if at_once => self.give_up(index),
            Some(index) => self.cancel(index),
            None => {}
        }
    }

    /// Gives up a receive that is in the middle of its message, which a random call would seldom meet.
    pub(super) fn give_up_matched(&mut self, host: usize) {
        let is_matched = |it: &Operation| {
            let request = || self.hosts[host].core.state.requests.get(it.request);
            (it.host == host && !it.is_cancelled && matches!(it.kind, Kind::TagRecv { .. }))
                && request().is_some_and(|request| request.stage != Stage::Posted)
        };
        if let Some(index) = self.operations.iter().position(is_matched) {
            self.give_up(index);
            self.take_events(host);
        }
    }

    /// Takes an operation's buffer back at once, as a wait does whose deadline has passed.
    fn give_up(&mut self, index: usize) {
        let host = self.operations[index].host;
        let (operation, core) = (&mut self.operations[index], &mut self.hosts[host].core);
        let (request, peer, is_close) =
            (operation.request, operation.peer, operation.kind == Kind::Close);
        let requeued = core.requeue(request);
        self.network.note(format_args!("#{index} is given up; requeued: {requeued:?}"));
        operation.is_cancelled = true;
        self.hosts[host].has_requeued |= requeued != Requeued::No;
        let outcome = match requeued {
            Requeued::Draining => return,
            Requeued::Now => crate::Error::from(Status::Canceled).into(),
            Requeued::No => {
                if let Some(peer) = peer.filter(|_| is_close || operation.is_send()) {
                    self.hosts[host].peers[peer].is_aborted |= is_close;
                    self.allow_failures(host, peer);
                }
                self.hosts[host].core.abandon(request, Status::Canceled.into())
            }
        };
        self.operations[index].is_given_up = true;
        self.on_outcome(index, outcome);
    }

    fn allow_failures(&mut self, host: usize, peer: usize) {
        self.hosts[host].peers[peer].is_disturbed = true;
        self.hosts[peer].peers[host].is_disturbed = true;
    }

    fn note_break(&mut self, host: usize, peer: usize) {
        self.allow_failures(host, peer);
        self.hosts[host].peers[peer].is_broken = true;
        self.hosts[peer].peers[host].is_broken = true;
    }

    fn break_link(&mut self, host: usize, peer: usize) {
        self.network.note(format_args!("the network fails between {host} and {peer}"));
        self.note_break(host, peer);
        self.network.break_one([host, peer]);
    }

    fn kill(&mut self, host: usize) {
        self.network.note(format_args!("host {host} dies"));
        (0..self.hosts.len()).for_each(|peer| self.note_break(host, peer));
        self.hosts[host].is_dead = true;
        self.network.kill(host);
    }

    /// Drops a worker with no close, which must lose none of the sends that have completed.
    fn exit(&mut self, host: usize) {
        self.network.note(format_args!("host {host} exits"));
        for peer in 0..self.hosts.len() {
            self.allow_failures(host, peer);
            self.hosts[host].peers[peer].is_aborted = true;
        }
        let idle = self.network.add_host(Default::default()).unwrap().into();
        self.hosts[host].core = Core::new(&idle, &Default::default()).unwrap();
        self.hosts[host].is_dead = true;
    }

    fn abort(&mut self, host: usize, peer: usize) {
        let endpoint = self.endpoint(host, peer);
        self.network.note(format_args!("host {host} aborts its endpoint to {peer}"));
        self.allow_failures(host, peer);
        let own = &mut self.hosts[host];
        (own.peers[peer].is_closed, own.peers[peer].is_aborted) = (true, true);
        own.core.abort(endpoint);
        self.take_events(host);
        let is_left = |it: &Operation| {
            it.is_pending_on(host, peer) && !matches!(it.kind, Kind::ActiveRecv { .. })
        };
        assert_eq!(self.indices(is_left), [], "these have outlived the abort of their endpoint");
    }

    pub(super) fn close_everything(&mut self) {
        (0..self.operations.len()).for_each(|index| self.cancel(index));
        for host in self.living() {
            for peer in 0..self.hosts.len() {
                let own = &self.hosts[host].peers[peer];
                if own.endpoint.is_some() && !own.is_closed {
                    self.close(host, peer, false);
                }
            }
        }
        self.settle();
    }
}
