//! The side that reads: it posts receives, and asks for their bytes in the same order.

use std::collections::VecDeque;

use rucx_ucs::wire::random;
use rucx_ucs::{Error, Result, Status};

use super::control::{Control, WindowRange};
use super::{READS, log_failure};
use crate::SpanMut;
use crate::transport::ib::{DataQueuePair, LOW_24_BITS, Piece, QueuePair, Slot};
use crate::transport::rc::tx_pools::TxPools;
use crate::transport::{Events, Pieces};

/// Where a read's bytes land.
pub(crate) enum Destination<'a> {
    Registered(&'a [Piece]),
    /// In a buffer of the pool, from which they are copied to the pieces.
    Copied(Slot, Pieces),
}

struct Read {
    token: u64,
    range: WindowRange,
    copy: Option<(Slot, Pieces)>,
}

#[derive(Default)]
pub(crate) struct Reader {
    // Dropped first, since it may write to the reads' buffers.
    queue_pair: Option<DataQueuePair>,
    generation: u32,
    /// The first packet sequence number, until the server has answered.
    unconnected: Option<u32>,
    reads: VecDeque<Read>,
    /// How many of them the server has been asked for.
    requested: usize,
    /// An `Open` or a `Close`. Each makes an earlier one needless.
    notice: Option<Control>,
}

impl Reader {
    pub(crate) fn has_room(&self) -> bool {
        self.reads.len() < READS
    }

    /// Starts a read for which there is room. The destination must stay valid until the token completes.
    #[allow(unsafe_code)]
    pub(crate) fn start(
        &mut self,
        main: &QueuePair,
        (range, destination): (WindowRange, Destination<'_>),
        token: u64,
        pools: &mut TxPools,
    ) -> Result<()> {
        let buffer;
        let (pieces, copy) = match destination {
            Destination::Registered(pieces) => (pieces, None),
            Destination::Copied(slot, pieces) => {
                buffer = [pools.buffers.piece(&slot, range.len as usize)];
                (&buffer[..], Some((slot, pieces)))
            }
        };
        // SAFETY: the token completes, and the slot goes back, only once the receive has completed
        // or the queue pair is dropped.
        let posted = self.queue_pair(main).and_then(|it| unsafe { it.post_receive(pieces) });
        match (&posted, copy) {
            (Ok(()), copy) => self.reads.push_back(Read { token, range, copy }),
            (Err(_), Some((slot, _))) => pools.buffers.give_back(slot),
            (Err(_), None) => {}
        }
        posted
    }

    fn queue_pair(&mut self, main: &QueuePair) -> Result<&mut DataQueuePair> {
        let queue_pair = match self.queue_pair.take() {
            Some(queue_pair) => queue_pair,
            None => {
                let made = DataQueuePair::beside(main, 1, READS)?;
                let sequence = u32::from_ne_bytes(random()?) & LOW_24_BITS;
                let (generation, queue_pair) = (self.generation.wrapping_add(1), made.number());
                (self.generation, self.unconnected) = (generation, Some(sequence));
                self.notice = Some(Control::Open { generation, queue_pair, sequence });
                made
            }
        };
        Ok(self.queue_pair.insert(queue_pair))
    }

    pub(super) fn on_opened(
        &mut self,
        generation: u32,
        peer: u32,
        pools: &mut TxPools,
        events: &mut Events,
    ) {
        if let Some(queue_pair) = &mut self.queue_pair
            && let Some(sequence) = self.unconnected.take_if(|_| generation == self.generation)
            && let Err(error) = queue_pair.connect(peer & LOW_24_BITS, sequence)
        {
            self.fail(error, pools, events);
        }
    }

    pub(super) fn on_failed(&mut self, generation: u32, pools: &mut TxPools, events: &mut Events) {
        if generation == self.generation && self.queue_pair.is_some() {
            let cause = "the peer did not send the bytes; their window may have been closed";
            self.fail(Error::new(Status::InvalidAddr, cause), pools, events);
        }
    }

    pub(super) fn poll(&mut self, pools: &mut TxPools, events: &mut Events) {
        while let (Some(queue_pair), Some(oldest)) = (&mut self.queue_pair, self.reads.front()) {
            match queue_pair.next_completion() {
                Ok(None) => return,
                Ok(Some(it)) if it.len() == oldest.range.len as usize && self.requested > 0 => {}
                Ok(Some(_)) => {
                    let cause = "the peer sent other bytes than were asked for";
                    return self.fail(Error::new(Status::IoError, cause), pools, events);
                }
                Err(error) => return self.fail(error, pools, events),
            }
            let Some(Read { token, copy, .. }) = self.reads.pop_front() else { return };
            self.requested -= 1;
            let copied = copy.map_or(Ok(()), |(slot, mut pieces)| {
                let copied = SpanMut::scatter(&mut pieces, pools.buffers.bytes(&slot).into());
                pools.buffers.give_back(slot);
                copied
            });
            events.complete(token, copied.map(|()| 0));
        }
    }

    pub(crate) fn cancel(&mut self, token: u64, pools: &mut TxPools, events: &mut Events) {
        self.poll(pools, events);
        if self.reads.iter().any(|read| read.token == token) {
            let cause = "this read, or another on its queue pair, was cancelled";
            self.fail(Error::new(Status::Canceled, cause), pools, events);
        }
    }

    fn fail(&mut self, error: Error, pools: &mut TxPools, events: &mut Events) {
        log_failure(&error);
        for token in self.drop_queue_pair(pools) {
            events.complete(token, Err(error.clone()));
        }
    }

    /// Takes every buffer back, and returns the reads' tokens.
    pub(super) fn drop_queue_pair(&mut self, pools: &mut TxPools) -> Vec<u64> {
        (self.queue_pair, self.unconnected, self.requested) = (None, None, 0);
        self.notice = Some(Control::Close);
        let end = |Read { token, copy, .. }| {
            copy.into_iter().for_each(|(slot, _)| pools.buffers.give_back(slot));
            token
        };
        self.reads.drain(..).map(end).collect()
    }

    pub(super) fn peek_control(&self) -> Option<Control> {
        let next = self.reads.get(self.requested).filter(|_| self.unconnected.is_none());
        self.notice.or(next.map(|read| Control::Read(read.range)))
    }

    pub(super) fn pop_control(&mut self) {
        if self.notice.take().is_none() {
            self.requested += 1;
        }
    }

    pub(super) fn is_busy(&self) -> bool {
        !self.reads.is_empty()
    }

    pub(super) fn arm(&mut self) -> bool {
        !self.is_busy() || self.queue_pair.as_mut().is_none_or(DataQueuePair::arm)
    }
}
