//! One end of a simulated connection, and what travels between the two.
//!
//! An operation goes from the sender's queue to the wire, and from there to the peer's host.

use std::collections::VecDeque;

use rucx_ucs::{Error, Result};

use crate::transport::Pieces;
use crate::{RegionId, Span, SpanMut};

pub(super) struct Message {
    pub(super) id: u8,
    pub(super) header: u64,
    pub(super) bytes: Vec<u8>,
    /// How many of the bytes can be read during the delivery.
    pub(super) resident: usize,
    /// How many of the bytes arrive at all.
    pub(super) arriving: usize,
}

pub(super) enum Item {
    Message(Message),
    /// A message whose payload is in the sender's memory, which is read as late as possible.
    Zcopy(Message, Vec<Span<'static>>, u64),
    Put {
        region: RegionId,
        offset: u64,
        bytes: Vec<u8>,
    },
    Get {
        region: RegionId,
        offset: u64,
        len: usize,
        token: u64,
    },
    Flush(u64),
    /// The answer to a get or a flush.
    Answer(u64, Result<Vec<u8>>),
    /// Nothing follows.
    End,
}

/// What the next `progress` reports.
pub(super) enum Report {
    Sent,
    Completed(u64, Result<u64>),
    Writable,
}

#[derive(Default)]
pub(super) struct End {
    pub(super) host: usize,
    pub(super) key: u128,
    /// How likely its next event is, against those of other ends.
    pub(super) speed: u32,
    /// Whether its worker has been told of the connection.
    pub(super) is_announced: bool,
    /// Why the connection is over, until its worker is told. The inner `None` is a goodbye.
    pub(super) unreported_end: Option<Option<Error>>,
    pub(super) is_down: bool,
    /// Whether the wire was cut after the worker had been told of the end.
    pub(super) was_cut_late: bool,
    pub(super) is_closed: bool,

    /// Each item, and whether `Report::Sent` counts it.
    pub(super) queue: VecDeque<(Item, bool)>,
    pub(super) wire: VecDeque<Item>,
    /// Whether `Item::End` is on the wire or past it.
    pub(super) has_stopped: bool,
    pub(super) was_refused: bool,
    pub(super) undelivered_messages: usize,
    pub(super) has_unflushed_puts: bool,
    /// The tokens in progress, with the destination of each get.
    pub(super) operations: Vec<(u64, Pieces)>,
    pub(super) reports: VecDeque<Report>,

    pub(super) inbox: VecDeque<Message>,
    pub(super) has_peer_stopped: bool,
    /// Why this end refused one of the peer's puts, for the peer's next flush.
    pub(super) fault: Option<Error>,
}

impl Message {
    pub(super) fn new(id: u8, header: u64, pieces: &[Span<'_>]) -> Self {
        let bytes = join(pieces);
        Self { id, header, resident: bytes.len(), arriving: bytes.len(), bytes }
    }

    /// Adds bytes that are not resident.
    pub(super) fn followed_by(mut self, pieces: &[Span<'_>]) -> Self {
        self.bytes.extend_from_slice(&join(pieces));
        Self { arriving: self.bytes.len(), ..self }
    }
}

impl End {
    pub(super) fn send(&mut self, item: Item) {
        if !self.has_stopped {
            self.has_stopped = matches!(item, Item::End);
            self.wire.push_back(item);
        }
    }

    /// Moves the oldest queued operation to the wire.
    pub(super) fn dequeue(&mut self) {
        match self.queue.pop_front() {
            Some((Item::Zcopy(message, buffers, token), _)) => {
                self.send(Item::Message(message.followed_by(&buffers)));
                self.complete(token, Ok(Vec::new()));
            }
            Some((item, is_counted)) => {
                self.send(item);
                self.reports.extend(is_counted.then_some(Report::Sent));
            }
            None => {}
        }
    }

    /// Ends an operation, unless it has been cancelled.
    pub(super) fn complete(&mut self, token: u64, result: Result<Vec<u8>>) {
        if let Some(index) = self.operations.iter().position(|operation| operation.0 == token) {
            let (_, mut destination) = self.operations.remove(index);
            let stored = result.and_then(|it| SpanMut::scatter(&mut destination, (&it).into()));
            self.reports.push_back(Report::Completed(token, stored.map(|()| 0)));
        }
    }

    /// Releases the sender's memory in the queued zcopy at `index`, by dropping or by copying it.
    pub(super) fn withdraw(&mut self, index: usize, copies: bool) {
        match self.queue.remove(index) {
            Some((Item::Zcopy(message, buffers, _), _)) if copies => {
                self.queue.insert(index, (Item::Message(message.followed_by(&buffers)), false));
            }
            _ => self.undelivered_messages -= 1,
        }
    }

    /// Notes why the connection is over, unless that is known.
    pub(super) fn note_end(&mut self, error: Option<Error>) {
        if !self.is_down {
            self.unreported_end.get_or_insert(error);
        }
    }
}

pub(super) fn join(pieces: &[Span<'_>]) -> Vec<u8> {
    let mut bytes = vec![0; pieces.iter().map(Span::len).sum()];
    SpanMut::from(&mut bytes[..]).gather(pieces).expect("the core admits only host memory");
    bytes
}
