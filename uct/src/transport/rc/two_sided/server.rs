//! The side that has the windows: it sends what the reader asks for, if an open window holds it.

use std::collections::VecDeque;

use rucx_ucs::{Error, Result, Status};
use rustc_hash::FxHashMap;

use super::control::{Control, WindowRange};
use super::{READS, log_failure};
use crate::Span;
use crate::transport::Events;
use crate::transport::ib::{DataQueuePair, LOW_24_BITS, Piece, QueuePair};

/// A reader may ask for more before its acknowledgement of earlier sends is here.
const SENDS: usize = 2 * READS;

struct Window {
    token: u64,
    memory: Span<'static>,
    local_key: u32,
}

#[derive(Default)]
pub(crate) struct Server {
    queue_pair: Option<DataQueuePair>,
    generation: u32,
    /// The open windows by their numbers, and their numbers by their tokens.
    windows: FxHashMap<u32, Window>,
    numbers: FxHashMap<u64, u32>,
    last_number: u32,
    /// The token of each send's window, oldest first.
    sends: VecDeque<u64>,
    /// The tokens of closed windows. Each completes once no send names it.
    closed: Vec<u64>,
    /// An `Opened` or a `Failed`. Each makes an earlier one needless.
    pub(super) notice: Option<Control>,
}

impl Server {
    pub(crate) fn open_windows(&self) -> usize {
        self.windows.len()
    }

    /// Returns the window's number. The memory must stay valid until the token completes.
    pub(crate) fn open(&mut self, memory: Span<'static>, local_key: u32, token: u64) -> u32 {
        // Numbers are not reused soon, so a late read cannot reach a later window.
        loop {
            self.last_number = self.last_number.wrapping_add(1);
            if !self.windows.contains_key(&self.last_number) {
                break;
            }
        }
        self.windows.insert(self.last_number, Window { token, memory, local_key });
        self.numbers.insert(token, self.last_number);
        self.last_number
    }

    /// Refuses further reads of the window, if the token has one.
    pub(crate) fn close(&mut self, token: u64) {
        if let Some(number) = self.numbers.remove(&token) {
            self.windows.remove(&number);
            self.closed.push(token);
        }
    }

    /// As `close`, and ends the sends from the window too.
    pub(super) fn cancel(&mut self, token: u64) {
        self.close(token);
        self.poll();
        if self.sends.contains(&token) {
            self.fail(&Error::new(Status::Canceled, "a window was cancelled while it was read"));
        }
    }

    pub(super) fn close_all(&mut self, events: &mut Events) {
        self.drop_queue_pair();
        self.numbers.clear();
        self.closed.extend(self.windows.drain().map(|(_, window)| window.token));
        self.report_closed(events);
    }

    pub(super) fn report_closed(&mut self, events: &mut Events) {
        for token in self.closed.extract_if(.., |token| !self.sends.contains(token)) {
            events.complete(token, Ok(0));
        }
    }

    pub(super) fn on_open(&mut self, main: &QueuePair, generation: u32, peer: u32, sequence: u32) {
        self.drop_queue_pair();
        self.generation = generation;
        let made = DataQueuePair::beside(main, SENDS, 1).and_then(|mut made| {
            made.connect(peer & LOW_24_BITS, sequence & LOW_24_BITS).map(|()| made)
        });
        match made {
            Ok(made) => {
                self.notice = Some(Control::Opened { generation, queue_pair: made.number() });
                self.queue_pair = Some(made);
            }
            Err(error) => self.fail(&error),
        }
    }

    pub(super) fn on_read(&mut self, range: WindowRange) {
        if let Err(error) = self.send(range) {
            self.fail(&error);
        }
    }

    fn send(&mut self, WindowRange { window, address, len }: WindowRange) -> Result<()> {
        // With no queue pair, a `Failed` is already on its way to the reader.
        let Some(queue_pair) = &mut self.queue_pair else { return Ok(()) };
        let allowed = self.windows.get(&window).and_then(|window| {
            let offset = address.checked_sub(window.memory.as_ptr().addr() as u64)?;
            Some((window, window.memory.get(offset.try_into().ok()?, len as usize)?))
        });
        let Some((window, bytes)) = allowed else {
            return Err(Error::new(Status::InvalidAddr, "no open window holds the bytes"));
        };
        if self.sends.len() == SENDS {
            return Err(Error::new(Status::ExceedsLimit, "too many sends are unacknowledged"));
        }
        queue_pair.post_send(Piece::new(bytes.as_ptr(), len, window.local_key))?;
        self.sends.push_back(window.token);
        Ok(())
    }

    pub(super) fn poll(&mut self) {
        while let Some(queue_pair) = self.queue_pair.as_mut().filter(|_| !self.sends.is_empty()) {
            match queue_pair.next_completion() {
                Ok(Some(_)) => drop(self.sends.pop_front()),
                Ok(None) => return,
                Err(error) => self.fail(&error),
            }
        }
    }

    fn fail(&mut self, error: &Error) {
        log_failure(error);
        self.drop_queue_pair();
        self.notice = Some(Control::Failed { generation: self.generation });
    }

    pub(super) fn drop_queue_pair(&mut self) {
        self.queue_pair = None;
        self.sends.clear();
    }

    pub(super) fn is_busy(&self) -> bool {
        !self.sends.is_empty() || !self.closed.is_empty()
    }

    pub(super) fn arm(&mut self) -> bool {
        self.sends.is_empty() || self.queue_pair.as_mut().is_none_or(DataQueuePair::arm)
    }
}
