//! The side that reads: it posts receives, and asks for their bytes in the same order.

use std::collections::VecDeque;
use std::sync::Once;

use rucx_ucs::wire::random;
use rucx_ucs::{Error, Result, Status};

use super::control::{Control, WindowRange};
use super::{READS, log_failure};
use crate::transport::Events;
use crate::transport::ib::{DataQueuePair, LOW_24_BITS, Piece, QueuePair};

struct Read {
    token: u64,
    range: WindowRange,
}

#[derive(Default)]
pub(crate) struct Reader {
    queue_pair: Option<DataQueuePair>,
    generation: u32,
    /// The first packet sequence number, until the server has answered.
    unconnected: Option<u32>,
    reads: VecDeque<Read>,
    /// How many of them the server has been asked for.
    requested: usize,
    /// An `Open` or a `Close`. Each makes an earlier one needless.
    notice: Option<Control>,
    /// Why either side could not make its queue pair. The connection then does without such reads.
    unavailable: Option<Error>,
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
        range: WindowRange,
        destination: &[Piece],
        token: u64,
    ) -> Result<()> {
        if let Some(error) = &self.unavailable {
            return Err(error.clone());
        }
        let queue_pair = match self.queue_pair(main) {
            Ok(queue_pair) => queue_pair,
            Err(error) => return Err(self.give_up(error)),
        };
        // SAFETY: the token completes only once the receive has completed or the queue pair is dropped.
        unsafe { queue_pair.post_receive(destination) }?;
        self.reads.push_back(Read { token, range });
        Ok(())
    }

    fn give_up(&mut self, error: Error) -> Error {
        static WARNED: Once = Once::new();
        WARNED.call_once(|| rucx_ucs::log!(warn, "large messages on rc are copied: {error}"));
        self.unavailable.insert(error).clone()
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

    pub(super) fn on_opened(&mut self, generation: u32, peer: u32, events: &mut Events) {
        if let Some(queue_pair) = &mut self.queue_pair
            && let Some(sequence) = self.unconnected.take_if(|_| generation == self.generation)
            && let Err(error) = queue_pair.connect(peer & LOW_24_BITS, sequence)
        {
            let error = self.give_up(error);
            self.fail(error, events);
        }
    }

    pub(super) fn on_failed(&mut self, generation: u32, events: &mut Events) {
        if generation != self.generation || self.queue_pair.is_none() {
            return;
        }
        let error = if self.unconnected.is_some() {
            self.give_up(Error::new(
                Status::Unsupported,
                "the peer cannot make a further queue pair",
            ))
        } else {
            let cause = "the peer did not send the bytes; their window may have been closed";
            Error::new(Status::InvalidAddr, cause)
        };
        self.fail(error, events);
    }

    pub(super) fn poll(&mut self, events: &mut Events) {
        while let (Some(queue_pair), Some(oldest)) = (&mut self.queue_pair, self.reads.front()) {
            match queue_pair.next_completion() {
                Ok(None) => return,
                Ok(Some(it)) if it.len() == oldest.range.len as usize && self.requested > 0 => {}
                Ok(Some(_)) => {
                    let cause = "the peer sent other bytes than were asked for";
                    return self.fail(Error::new(Status::IoError, cause), events);
                }
                Err(error) => return self.fail(error, events),
            }
            events.complete(oldest.token, Ok(0));
            self.reads.pop_front();
            self.requested -= 1;
        }
    }

    pub(crate) fn cancel(&mut self, token: u64, events: &mut Events) {
        self.poll(events);
        if self.reads.iter().any(|read| read.token == token) {
            let cause = "this read, or another on its queue pair, was cancelled";
            self.fail(Error::new(Status::Canceled, cause), events);
        }
    }

    fn fail(&mut self, error: Error, events: &mut Events) {
        log_failure(&error);
        for token in self.drop_queue_pair() {
            events.complete(token, Err(error.clone()));
        }
    }

    /// Takes every buffer back, and returns the reads' tokens.
    pub(super) fn drop_queue_pair(&mut self) -> Vec<u64> {
        (self.queue_pair, self.unconnected, self.requested) = (None, None, 0);
        self.notice = Some(Control::Close);
        self.reads.drain(..).map(|read| read.token).collect()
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
