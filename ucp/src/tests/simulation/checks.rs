//! The promises that a run checks.
#![allow(unsafe_code)]

use rucx_testkit::pattern;

use super::calls::{CLASS_BITS, STREAM};
use super::run::{Kind, Operation, READABLE, Run};
use crate::Status;
use crate::raw::{MessageId, Outcome, SendMode};

/// Fills each buffer when its operation is over. A later read spoils a message, and a write shows.
const POISON: u8 = 0xee;

impl Operation {
    pub(super) fn is_send(&self) -> bool {
        matches!(self.kind, Kind::TagSend { .. } | Kind::ActiveSend { .. } | Kind::Write { .. })
    }

    pub(super) fn has_succeeded(&self) -> bool {
        self.status == Some(Status::Ok)
    }

    pub(super) fn is_pending_on(&self, host: usize, peer: usize) -> bool {
        (self.host, self.peer, self.status) == (host, Some(peer), None)
    }

    /// Whether this is a receive that `send` would match.
    fn accepts(&self, send: &Self) -> bool {
        let (Kind::TagRecv { class: wanted }, Kind::TagSend { class, .. }) =
            (&self.kind, &send.kind)
        else {
            return false;
        };
        (send.peer == Some(self.host) && wanted.is_none_or(|wanted| wanted == *class))
            && self.peer.is_none_or(|peer| peer == send.host)
    }
}

impl Run {
    pub(super) fn indices(&self, wanted: impl Fn(&Operation) -> bool) -> Vec<usize> {
        (0..self.operations.len()).filter(|&index| wanted(&self.operations[index])).collect()
    }

    pub(super) fn on_outcome(&mut self, index: usize, outcome: Outcome) {
        let status = outcome.error.as_ref().map_or(Status::Ok, |error| error.status());
        self.network.note(format_args!("#{index} ends: {:?}, {} B", outcome.error, outcome.len));
        let (posted, operation) = (self.operations.len(), &mut self.operations[index]);
        assert!(operation.status.replace(status).is_none(), "#{index} has completed twice");
        (operation.word, operation.posted_before_end) = (outcome.word, posted);
        match status {
            Status::Ok => self.check_success(index, &outcome),
            Status::MessageTruncated => {
                self.note_receipt(index, (outcome.word >> CLASS_BITS) as usize)
            }
            _ => self.check_failure(index, status),
        }
        self.operations[index].buffer.fill(POISON);
    }

    fn check_success(&mut self, index: usize, outcome: &Outcome) {
        let Operation { host, peer, ref kind, ref buffer, .. } = self.operations[index];
        match kind.clone() {
            Kind::TagRecv { .. } | Kind::ActiveRecv { .. } => {
                let send = match *kind {
                    Kind::ActiveRecv { send } => send,
                    _ => (outcome.word >> CLASS_BITS) as usize,
                };
                assert_eq!(
                    outcome.len,
                    self.operations[send].buffer.len(),
                    "the length of #{send}"
                );
                pattern::check(&buffer[..outcome.len], send as u64);
                self.note_receipt(index, send);
            }
            Kind::Read { .. } => {
                let own = &mut self.hosts[host].peers[peer.unwrap()];
                pattern::check_at(&buffer[..outcome.len], STREAM, own.stream_read);
                own.stream_read += outcome.len;
                own.has_stream_ended = outcome.len == 0;
                if outcome.len == 0 {
                    let is_cut = |it: &Operation| {
                        (Some(it.host), it.peer) == (peer, Some(host)) && self.is_missing(it)
                    };
                    let lost =
                        self.indices(|it| matches!(it.kind, Kind::Write { .. }) && is_cut(it));
                    assert_eq!(lost, [], "a stream has ended cleanly without these");
                }
            }
            Kind::Get { offset } => pattern::check_at(buffer, READABLE, offset),
            Kind::Put { acknowledged: true, .. } => self.check_in_memory(index),
            Kind::FetchAdd => {
                let is_same = |it: &Operation| {
                    (&it.kind, it.peer, it.word) == (kind, peer, outcome.word) && it.has_succeeded()
                };
                assert_eq!(self.indices(is_same), [index], "these have fetched the same value");
            }
            // A loss is reported once, and a failed flush may have been that report.
            Kind::Flush { .. } | Kind::Close if self.hosts[host].has_failed_flush => {}
            Kind::Flush { covers } => covers.into_iter().for_each(|it| self.confirm(it)),
            Kind::Close => {
                let on_endpoint = |it: &Operation| (it.host, it.peer) == (host, peer);
                let covers = self
                    .indices(|it| on_endpoint(it) && !matches!(it.kind, Kind::ActiveRecv { .. }));
                covers.into_iter().for_each(|it| self.confirm(it));
            }
            _ => {}
        }
    }

    /// Checks an operation that a flush or a close has waited for.
    fn confirm(&mut self, index: usize) {
        let Operation { host, peer, status, ref kind, .. } = self.operations[index];
        assert!(status.is_some(), "a flush or a close has not waited for #{index}");
        // A peer that has ended the connection in good order wants nothing more.
        let is_wanted = !self.hosts[peer.unwrap()].peers[host].is_aborted;
        if matches!(kind, Kind::Put { .. }) && status == Some(Status::Ok) && is_wanted {
            self.check_in_memory(index);
        }
        self.operations[index].is_confirmed = true;
    }

    fn check_in_memory(&self, index: usize) {
        let Operation { peer: Some(peer), kind: Kind::Put { offset, .. }, ref buffer, .. } =
            self.operations[index]
        else {
            return;
        };
        let mut bytes = vec![0; buffer.len()];
        self.hosts[peer].writable.read(offset, &mut bytes).unwrap();
        assert!(bytes == pattern::bytes(index as u64, bytes.len()), "#{index} is not in memory");
    }

    fn check_failure(&mut self, index: usize, status: Status) {
        let Operation { host, peer, ref kind, is_cancelled, .. } = self.operations[index];
        let own = &mut self.hosts[host];
        own.has_failed_flush |= matches!(kind, Kind::Flush { .. });
        let is_disturbed = match peer {
            Some(peer) => own.peers[peer].is_disturbed,
            None => own.peers.iter().any(|it| it.is_disturbed),
        };
        if let (Kind::Read { takes_any: true }, Some(peer), false) = (kind, peer, is_cancelled) {
            own.peers[peer].has_stream_ended = true;
        }
        let (has_closed, has_peer_closed) = peer.map_or((false, false), |peer| {
            (self.hosts[host].peers[peer].is_closed, self.hosts[peer].peers[host].is_closed)
        });
        let is_receive = matches!(kind, Kind::TagRecv { .. } | Kind::Read { .. });
        let has_reason = match status {
            Status::Canceled if is_cancelled || is_receive && has_closed => true,
            // Two closes that wait for each other take their messages back.
            Status::Canceled => self.operations[index].is_send() && has_closed && has_peer_closed,
            Status::NotConnected => is_receive && has_peer_closed,
            _ => false,
        };
        assert!(has_reason || is_disturbed, "#{index} has failed with {status:?} for no reason");
    }

    pub(super) fn on_active_message(&mut self, host: usize, message: MessageId) {
        let info = self.hosts[host].core.message(message).unwrap();
        let send = usize::from(info.flags);
        // SAFETY: the worker holds the message, which has not been released.
        let header = unsafe { std::slice::from_raw_parts(info.header.as_ptr(), info.header_len) };
        pattern::check(header, !(send as u64));
        let own = &mut self.hosts[host];
        let last = own.peers[self.operations[send].host].last_active.replace(send);
        assert!(last < Some(send), "#{send} has arrived after {last:?}");
        own.active_messages.push(message);
        self.check_fence(send);
    }

    fn note_receipt(&mut self, receive: usize, send: usize) {
        let earlier = self.operations[send].received_by.replace(receive);
        assert_eq!(earlier, None, "#{send} has been received again");
        let (receive, message) = (&self.operations[receive], &self.operations[send]);
        let is_active = receive.kind == Kind::ActiveRecv { send };
        assert!(is_active || receive.accepts(message), "#{send} has matched the wrong receive");
        self.check_fence(send);
    }

    fn check_fence(&self, send: usize) {
        let Operation { host, peer, fence, .. } = self.operations[send];
        for (index, it) in self.operations[..fence].iter().enumerate() {
            let is_disturbed = self.hosts[host].peers[peer.unwrap()].is_disturbed;
            if (it.host, it.peer) == (host, peer) && !it.is_cancelled && !is_disturbed {
                self.check_in_memory(index);
            }
        }
    }

    /// With all at rest, only a receive, or what waits for one on a living peer, may be pending.
    pub(super) fn check_at_rest(&self) {
        let hangs = |it: &Operation| {
            let is_closing = |host, peer| {
                self.operations
                    .iter()
                    .any(|it| it.kind == Kind::Close && it.is_pending_on(host, peer))
            };
            let may_wait = match (&it.kind, it.peer) {
                (_, Some(peer)) if self.hosts[peer].is_dead => false,
                (Kind::TagRecv { .. } | Kind::Read { .. }, _) => true,
                (Kind::Close, Some(peer)) => !is_closing(peer, it.host),
                _ => it.is_send(),
            };
            it.status.is_none() && !self.hosts[it.host].is_dead && !may_wait
        };
        assert_eq!(self.indices(hangs), [], "these hang");
    }

    /// Whether a send has succeeded, and its bytes have not been received.
    fn is_missing(&self, send: &Operation) -> bool {
        let is_received = match send.kind {
            Kind::Write { position } => {
                let read = self.hosts[send.peer.unwrap()].peers[send.host].stream_read;
                send.buffer.is_empty() || read >= position + send.buffer.len()
            }
            _ => send.received_by.is_some(),
        };
        send.is_send() && send.has_succeeded() && !is_received
    }

    /// Once all that waited has been received.
    pub(super) fn check_delivery(&self) {
        let is_receive =
            |it: &Operation| matches!(it.kind, Kind::TagRecv { .. } | Kind::Read { .. });
        let hangs =
            |it: &Operation| it.status.is_none() && !self.hosts[it.host].is_dead && !is_receive(it);
        assert_eq!(self.indices(hangs), [], "these hang, though every message has been received");

        for (index, send) in self.operations.iter().enumerate().filter(|(_, it)| it.is_send()) {
            let (sender, receiver) = (&self.hosts[send.host], &self.hosts[send.peer.unwrap()]);
            let (forth, back) = (&sender.peers[send.peer.unwrap()], &receiver.peers[send.host]);
            let is_unwanted = receiver.is_dead
                || back.is_aborted
                || matches!(send.kind, Kind::Write { .. }) && (back.is_closed || back.is_broken);
            let may_be_lost = is_unwanted || forth.is_broken && !send.is_confirmed;
            assert!(may_be_lost || !self.is_missing(send), "#{index} has succeeded, and is lost");
            let is_withdrawn = send.status == Some(Status::Canceled) && !forth.is_disturbed;
            assert!(
                !is_withdrawn || send.received_by.is_none(),
                "#{index} was cancelled, and has arrived"
            );
            if let (Some(receive), false) = (send.received_by, receiver.has_requeued) {
                self.check_order(index, receive);
            }
        }
    }

    /// No receive that would have accepted an earlier message of the same sender has passed it over.
    fn check_order(&self, send: usize, receive: usize) {
        let is_overtaken = |it: &Operation| {
            it.host == self.operations[send].host
                && self.operations[receive].accepts(it)
                && it.received_by.is_some_and(|later| later > receive)
        };
        let overtaken = self.operations[..send].iter().position(is_overtaken);
        assert_eq!(overtaken, None, "#{send} has overtaken this");
        if let Kind::TagSend { mode: SendMode::Synchronous, .. } = self.operations[send].kind {
            let posted_by_then = self.operations[send].posted_before_end;
            let is_early = self.operations[send].has_succeeded() && posted_by_then <= receive;
            assert!(!is_early, "#{send} is synchronous, and has succeeded before its match");
        }
    }

    /// Once every endpoint has been closed.
    pub(super) fn check_nothing_is_left(&self) {
        let hangs = |it: &Operation| it.status.is_none() && !self.hosts[it.host].is_dead;
        assert_eq!(self.indices(hangs), [], "these have outlived their endpoints");
        let poison =
            vec![POISON; self.operations.iter().map(|it| it.buffer.len()).max().unwrap_or(0)];
        let is_touched = |it: &Operation| it.status.is_some() && !poison.starts_with(&it.buffer);
        assert_eq!(self.indices(is_touched), [], "these buffers were written to after their end");
        for host in self.living() {
            let core = &self.hosts[host].core;
            let left = [
                ("endpoints", core.state.endpoints.len()),
                ("requests", core.state.requests.len()),
                ("uct operations", core.state.uct_ops.len()),
                ("descriptors", core.state.store.messages.len()),
                ("traced requests", core.state.traces.follows_requests().into()),
                ("bytes", core.unexpected_bytes()),
            ];
            assert!(left.iter().all(|it| it.1 == 0), "host {host} still has {left:?}");
        }
        assert_eq!(self.network.open_ends(), 0, "connections are left open");
    }
}
