//! Connections that were closed before the peer's adapter had acknowledged their completed sends.
//!
//! That happens while packets are lost, or while a busy peer has no receive buffer. The queue pair
//! then stays, with none of the caller's memory, and the goodbye waits for it. What arrives meanwhile
//! is discarded.

use std::time::Duration;

use rucx_ucs::{Error, spawn_without_signals};

use super::Rc;
use super::connection::Connection;
use crate::Directions;
use crate::transport::ib::{Completion, ExitGuard};
use crate::transport::{Events, Transport};

const CHECK_PAUSE: Duration = Duration::from_millis(5);

impl Rc {
    pub(super) fn linger(
        &mut self,
        mut connection: Connection,
        cause: &Error,
        events: &mut Events,
    ) {
        self.by_number.remove(&connection.number);
        connection.destroy_windows(events);
        connection.detach_requests();
        connection.report_failures(cause, events);
        self.lingering.push(connection);
    }

    /// Takes a completion that is no open connection's.
    #[cold]
    pub(super) fn complete_lingering(&mut self, completion: &Completion, events: &mut Events) {
        if ExitGuard::take_completion(completion.id()) {
            return;
        }
        let mut lingering = self.lingering.iter_mut();
        if let Some(connection) = lingering.find(|it| it.number == completion.queue_pair()) {
            connection.complete(&mut self.pools, completion, events);
        }
    }

    /// Ends the connections that have nothing left to wait for.
    #[cold]
    pub(super) fn review_lingering(&mut self, events: &mut Events) {
        let (pools, is_broken) = (&mut self.pools, self.broken.is_some());
        let is_over = |it: &mut Connection| is_broken || !it.flush_copies(pools);
        for mut connection in Vec::from_iter(self.lingering.extract_if(.., is_over)) {
            let is_idle = connection.is_drained() && connection.begin_drain(&mut self.pools);
            let queue_pair = connection.take_queue_pair().filter(|_| is_idle);
            self.retire_queue_pair(queue_pair);
            connection.abandon_requests(&mut self.pools, events);
            connection.close_link();
        }
    }

    /// Serves the lingering connections of an interface that is gone.
    pub(super) fn linger_on_thread(mut self: Box<Self>) {
        if self.lingering.is_empty() || self.queues.device().is_inherited() {
            return;
        }
        let serve = move || {
            while !self.lingering.is_empty() {
                std::thread::sleep(CHECK_PAUSE);
                self.progress(Directions::all(), &mut Events::default());
            }
        };
        if let Err(error) = spawn_without_signals("rucx-linger", serve) {
            rucx_ucs::log!(warn, %error, "closed an rc connection before all was delivered");
        }
    }
}
