//! Windows without the adapter's help: each read is a two-sided transfer, which needs only local keys.
//!
//! The reader posts its buffer to a data queue pair, and names the bytes in a control message on the
//! connection. The server checks them against its open windows, and sends them. Such a read
//! copies nothing, but needs the server's progress.
//!
//! A posted buffer comes back only with its queue pair. So either side may drop its end, which fails
//! the reads in flight and leaves the connection alone. The next read makes a new pair.

mod control;
mod reader;
mod server;

use std::collections::VecDeque;

use rucx_ucs::Error;

pub(super) use self::control::{Control, WindowRange};
use self::reader::Reader;
use self::server::Server;
use crate::transport::Events;
use crate::transport::ib::QueuePair;

/// How many reads one connection has in flight.
const READS: usize = 32;

/// Both directions of one connection.
#[derive(Default)]
pub(super) struct TwoSided {
    pub(super) reader: Reader,
    pub(super) server: Server,
    /// What the peer has sent. Each took a credit.
    pub(super) inbox: VecDeque<Control>,
}

impl TwoSided {
    /// Takes completions, and acts on the peer's control messages.
    pub(super) fn progress(&mut self, main: &QueuePair, events: &mut Events) {
        self.reader.poll(events);
        self.server.poll();
        for control in self.inbox.drain(..) {
            match control {
                Control::Open { generation, queue_pair, sequence } => {
                    self.server.on_open(main, generation, queue_pair, sequence)
                }
                Control::Read(range) => self.server.on_read(range),
                Control::Close => self.server.drop_queue_pair(),
                Control::Opened { generation, queue_pair } => {
                    self.reader.on_opened(generation, queue_pair, events)
                }
                Control::Failed { generation } => self.reader.on_failed(generation, events),
            }
        }
        self.server.report_closed(events);
    }

    /// The next control message for the peer. It stays the next until [`pop_control`](Self::pop_control).
    pub(super) fn peek_control(&self) -> Option<Control> {
        self.server.notice.or_else(|| self.reader.peek_control())
    }

    pub(super) fn pop_control(&mut self) {
        if self.server.notice.take().is_none() {
            self.reader.pop_control();
        }
    }

    pub(super) fn is_busy(&self) -> bool {
        self.reader.is_busy() || self.server.is_busy() || self.peek_control().is_some()
    }

    /// Asks for an event at the next completion. False if there is work already.
    pub(super) fn arm(&mut self) -> bool {
        self.inbox.is_empty() && self.reader.arm() && self.server.arm()
    }

    /// Ends the read or the window that has this token, if there is one.
    pub(super) fn cancel(&mut self, token: u64, events: &mut Events) {
        self.reader.cancel(token, events);
        self.server.cancel(token);
        self.server.report_closed(events);
    }

    /// Closes every window, and returns the tokens of the reads that have not ended.
    pub(super) fn shut_down(mut self, events: &mut Events) -> Vec<u64> {
        self.reader.poll(events);
        self.server.close_all(events);
        self.reader.drop_queue_pair()
    }
}

fn log_failure(error: &Error) {
    rucx_ucs::log!(debug, %error, "two-sided reads have failed");
}
