//! The messages of shrinks that have come to a worker, from any other worker.
#![allow(unsafe_code)]

use std::collections::VecDeque;

use rucx_ucp::EndpointId;
use rucx_ucp::raw::{Core, Data, Posted};

use super::fabric::{MAX_RECORD, SHRINK, outcome_of};

/// More than any rank sends in a round. Beyond it the oldest go, which are of rounds that are over.
const KEPT_PER_RANK: usize = 8;

/// It must outlive the core that it is used with.
pub(crate) struct Inbox {
    ranks: usize,
    receiving: Vec<(Posted, EndpointId, Vec<u8>)>,
    received: VecDeque<(EndpointId, Vec<u8>)>,
}

impl Inbox {
    pub(crate) fn new(ranks: usize) -> Self {
        Self { ranks, receiving: Vec::new(), received: VecDeque::new() }
    }

    /// The messages that have arrived whole, each with the endpoint that it came over.
    pub(crate) fn take(&mut self, core: &mut Core) -> VecDeque<(EndpointId, Vec<u8>)> {
        self.receive(core);
        std::mem::take(&mut self.received)
    }

    /// Moves messages out of the worker, which then forgets the senders that have left.
    pub(super) fn collect(&mut self, core: &mut Core) {
        self.receive(core);
        self.received.drain(..self.received.len().saturating_sub(KEPT_PER_RANK * self.ranks));
    }

    fn receive(&mut self, core: &mut Core) {
        while let Ok(Some((message, info))) = core.claim(SHRINK.into()) {
            let sender = core.message(message).map(|message| message.endpoint);
            let (Ok(sender), true) = (sender, info.len <= self.ranks * MAX_RECORD) else {
                core.release_message(message);
                continue;
            };
            let mut buffer = vec![0; info.len];
            // SAFETY: `receiving` keeps the buffer until the receive has ended, or the core is gone.
            let posted =
                unsafe { core.recv_message(message, Data::host(buffer.as_mut_ptr(), info.len)) };
            self.receiving.extend(posted.map(|posted| (posted, sender, buffer)));
        }
        self.receiving.retain_mut(|(posted, sender, buffer)| {
            let Some(outcome) = outcome_of(core, posted) else { return true };
            if outcome.error.is_none() {
                self.received.push_back((*sender, std::mem::take(buffer)));
            }
            false
        });
    }
}
