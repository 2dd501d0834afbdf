//! The receiving half: drops duplicates, buffers out-of-order messages, and builds
//! acknowledgements.

use std::collections::VecDeque;

use super::header::{Acknowledgement, Stamp};
use super::{Pool, WINDOW, distance};

#[derive(Debug)]
pub(super) struct Receiver {
    next: u32,
    /// Bit `n` is set if `kept` holds message `next + n`.
    early: u64,
    /// The early messages, in order.
    kept: VecDeque<Vec<u8>>,
    echo: u32,
    owes_acknowledgement: bool,
}

impl Receiver {
    pub(super) fn new(first: u32) -> Self {
        let echo = first.wrapping_sub(1);
        Self { next: first, early: 0, kept: VecDeque::new(), echo, owes_acknowledgement: false }
    }

    pub(super) fn next(&self) -> u32 {
        self.next
    }

    pub(super) fn owes_acknowledgement(&self) -> bool {
        self.owes_acknowledgement
    }

    pub(super) fn acknowledge(&mut self) -> Acknowledgement {
        self.owes_acknowledgement = false;
        Acknowledgement { next: self.next, early: self.early, echo: self.echo }
    }

    /// Returns true if the caller is to deliver `message` now.
    pub(super) fn handle_message(&mut self, stamp: Stamp, message: &[u8], pool: &mut Pool) -> bool {
        // A duplicate is acknowledged too: it may mean that our acknowledgement was lost.
        self.owes_acknowledgement = true;
        if distance(self.echo, stamp.serial) > 0 {
            self.echo = stamp.serial;
        }
        let ahead = stamp.sequence.wrapping_sub(self.next);
        if ahead as usize >= WINDOW || self.early & (1 << ahead) != 0 {
            return false;
        }
        if ahead == 0 {
            self.advance();
            return true;
        }
        if pool.early_budget > 0 {
            pool.early_budget -= 1;
            let before = self.early & ((1 << ahead) - 1);
            self.kept.insert(before.count_ones() as usize, pool.copy(message));
            self.early |= 1 << ahead;
        }
        false
    }

    pub(super) fn poll_early(&mut self, pool: &mut Pool) -> Option<Vec<u8>> {
        if self.early & 1 == 0 {
            return None;
        }
        self.advance();
        pool.early_budget += 1;
        self.kept.pop_front()
    }

    pub(super) fn close(self, pool: &mut Pool) {
        pool.early_budget += self.kept.len();
    }

    fn advance(&mut self) {
        self.next = self.next.wrapping_add(1);
        self.early >>= 1;
        self.owes_acknowledgement = true;
    }
}
