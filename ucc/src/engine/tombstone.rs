//! A tombstone keeps the outcome of a shrink after the old communicator is dropped, for as long as
//! its successor lives.
//!
//! A rank that was left out may be alive, and shrink later. If it found the others gone, it would
//! take them for dead and go on alone. So their workers keep the decision, and reply to that rank
//! with it.

use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::worker::{Client, KeptAnswer};

#[derive(Default)]
pub(crate) struct Tombstone(Mutex<State>);

#[derive(Default)]
struct State {
    answer: Vec<u8>,
    has_outsider: bool,
    kept: Option<KeptAnswer>,
}

impl Tombstone {
    /// Sets the answer to any message, and whether it leaves out a rank that may be alive.
    pub(crate) fn set(&self, answer: Vec<u8>, has_outsider: bool) {
        let mut state = self.lock();
        state.answer = answer;
        state.has_outsider |= has_outsider;
    }

    /// If so, later successors keep it too. If not, it serves only members that lack the decision.
    pub(crate) fn has_outsider(&self) -> bool {
        self.lock().has_outsider
    }

    /// Answers for `client`, which is about to leave.
    pub(super) fn take_over(&self, client: &Client) {
        let mut state = self.lock();
        state.kept = Some(client.keep_answer(std::mem::take(&mut state.answer)));
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
