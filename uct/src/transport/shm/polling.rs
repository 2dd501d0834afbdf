//! Which rings `progress` looks at: those that were used lately, and those that a hint names.

use super::board::{Board, HINT_BITS, Owner};
use super::connection::Connection;
use super::words::Words;
use crate::EndpointId;
use crate::memory::Segment;
use crate::transport::{PerEndpoint, Quick};

pub(super) struct Poller {
    board: Board,
    owner: Owner,
    /// The endpoints' indices.
    polled: Vec<usize>,
    /// The place in `polled` of the ring whose turn it is.
    turn: usize,
    /// That ring may have been left unserved, so the next round starts with it.
    keeps_turn: bool,
    /// The rings that this round has not found empty yet.
    unvisited: usize,
    swept: usize,
}

impl Poller {
    pub(super) fn new(board: Segment) -> Self {
        Self {
            board: Board::new(board),
            owner: Owner::default(),
            polled: Vec::new(),
            turn: 0,
            keeps_turn: false,
            unvisited: 0,
            swept: 0,
        }
    }

    pub(super) fn add(&mut self, endpoint: EndpointId, connection: &mut Connection) {
        resume(&mut self.polled, endpoint, connection);
    }

    pub(super) fn remove(&mut self, endpoint: EndpointId) {
        self.polled.retain(|&other| other != endpoint.index());
    }

    #[inline(always)]
    pub(super) fn has_hints(&self) -> bool {
        self.owner.has_hints(&self.board)
    }

    /// Takes the hints, and starts a round at the first ring with news after the last one served.
    pub(super) fn begin_round(&mut self, connections: &mut PerEndpoint<Connection>) -> bool {
        if self.has_hints() {
            self.take_hints(connections);
        }
        for unvisited in (1..self.polled.len() + 1).rev() {
            if !(std::mem::take(&mut self.keeps_turn) && self.turn < self.polled.len()) {
                self.advance();
            }
            if let Some((_, connection)) =
                self.current().and_then(|index| connections.at_mut(index))
                && connection.has_news()
            {
                connection.expect_reply();
                self.unvisited = unvisited;
                return true;
            }
        }
        false
    }

    /// Finds the first ring with news after the last one served. Its turn lasts into the next round.
    #[inline(always)]
    pub(super) fn find_news(&mut self, connections: &mut PerEndpoint<Connection>) -> Quick {
        if let [only] = self.polled[..] {
            return match connections.at_mut(only) {
                Some((endpoint, connection)) if connection.has_news() => {
                    Quick::News(endpoint, true)
                }
                _ => Quick::Idle,
            };
        }
        for _ in 0..self.polled.len() {
            self.advance();
            if let Some((endpoint, connection)) =
                self.current().and_then(|index| connections.at_mut(index))
                && connection.has_news()
            {
                self.keeps_turn = true;
                return Quick::News(endpoint, false);
            }
        }
        Quick::Idle
    }

    /// The index of the ring whose turn it is.
    #[inline(always)]
    pub(super) fn current(&self) -> Option<usize> {
        self.polled.get(self.turn).copied()
    }

    /// Moves on from a ring that is empty, and says whether the round goes on.
    #[inline(always)]
    pub(super) fn pass_turn(&mut self) -> bool {
        let goes_on = self.unvisited > 1;
        if goes_on {
            self.unvisited -= 1;
            self.advance();
        }
        goes_on
    }

    #[inline(always)]
    fn advance(&mut self) {
        self.turn = if self.turn + 1 < self.polled.len() { self.turn + 1 } else { 0 };
    }

    #[cold]
    fn take_hints(&mut self, connections: &mut PerEndpoint<Connection>) {
        self.owner.take_hints(&self.board, |bit| {
            for index in (bit..connections.index_bound()).step_by(HINT_BITS) {
                if let Some((endpoint, connection)) = connections.at_mut(index) {
                    resume(&mut self.polled, endpoint, connection);
                }
            }
        });
    }

    /// Looks at one ring that is not polled, in case another peer has wiped its hint.
    pub(super) fn sweep(&mut self, connections: &mut PerEndpoint<Connection>) {
        self.swept = if self.swept + 1 < connections.index_bound() { self.swept + 1 } else { 0 };
        if let Some((endpoint, connection)) =
            connections.at_mut(self.swept).filter(|found| found.1.has_news())
        {
            resume(&mut self.polled, endpoint, connection);
        }
    }

    /// Stops polling the rings that were not used since the last call. A lone ring costs less to
    /// poll than to hint, and stays.
    pub(super) fn drop_idle(&mut self, connections: &mut PerEndpoint<Connection>) {
        if self.polled.len() > 1 {
            self.stop_polling(connections, |connection| !std::mem::take(&mut connection.was_used));
        }
    }

    /// Makes every peer ring for its next record. False if there is news already.
    pub(super) fn fall_asleep(&mut self, connections: &mut PerEndpoint<Connection>) -> bool {
        if self.begin_round(connections) {
            return false;
        }
        self.stop_polling(connections, |_| true);
        self.owner.fall_asleep(&self.board);
        self.polled.is_empty() && !self.has_hints()
    }

    pub(super) fn is_asleep(&self) -> bool {
        self.owner.is_asleep()
    }

    pub(super) fn wake_up(&mut self) {
        self.owner.wake_up(&self.board);
    }

    fn stop_polling(
        &mut self,
        connections: &mut PerEndpoint<Connection>,
        mut chosen: impl FnMut(&mut Connection) -> bool,
    ) {
        let mut needs_heavy_fence = false;
        for &index in &self.polled {
            let Some((_, connection)) = connections.at_mut(index) else { continue };
            if chosen(connection) {
                connection.return_credits();
                connection.is_polled = false;
                needs_heavy_fence |=
                    connection.receiver.stop_polling(&connection.segment, index % HINT_BITS);
            }
        }
        if needs_heavy_fence {
            self.board.heavy_fence();
        }
        self.polled.retain(|&index| {
            connections.at_mut(index).is_some_and(|(_, connection)| {
                if !connection.is_polled && connection.has_news() {
                    connection.is_polled = true;
                    connection.receiver.resume_polling(&connection.segment);
                }
                connection.is_polled
            })
        });
    }
}

fn resume(polled: &mut Vec<usize>, endpoint: EndpointId, connection: &mut Connection) {
    if !std::mem::replace(&mut connection.is_polled, true) {
        connection.receiver.resume_polling(&connection.segment);
        polled.push(endpoint.index());
    }
}
