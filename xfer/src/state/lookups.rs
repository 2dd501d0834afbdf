//! The look-ups of peers' memory that are in progress.

use rucx_ucp::{Error, Result, Status};
use rucx_ucs::table::Id;

use super::{State, Work};
use crate::{ConnectionState, RemoteMemory};

impl State {
    pub(super) fn admit_lookup(&mut self, id: Id) {
        self.lookups.insert(id);
        self.advance_lookup(id);
    }

    /// Checks every look-up again if a list or a connection has changed, and says whether it did.
    pub(super) fn advance_lookups(&mut self) -> bool {
        let are_due = std::mem::take(&mut self.lookups_are_due) && !self.lookups.is_empty();
        if are_due {
            let ids = Vec::from_iter(self.lookups.iter().copied());
            ids.into_iter().for_each(|id| self.advance_lookup(id));
        }
        are_due
    }

    /// At its deadline, a look-up settles for what the peer last said.
    pub(super) fn time_out_lookup(&mut self, id: Id) {
        let Some(command) = self.jobs.get(id).map(|job| &job.command) else { return };
        let (peer, Work::Find { query, .. }) = (&command.peer, &command.work) else { return };
        let timed_out = |cause| Error::new(Status::TimedOut, cause);
        let found = if self.is_connecting(peer) {
            Err(timed_out(format!("the connection to {peer} is not up yet")))
        } else {
            self.peer_memories(peer).and_then(|memories| {
                let missing = || timed_out(format!("{peer} has registered no memory {query}"));
                memories.find(query).cloned().ok_or_else(missing)
            })
        };
        self.finish_lookup(id, found);
    }

    fn advance_lookup(&mut self, id: Id) {
        if let Some(found) = self.poll_lookup(id) {
            self.finish_lookup(id, found);
        }
    }

    fn poll_lookup(&mut self, id: Id) -> Option<Result<RemoteMemory>> {
        let command = &self.jobs.get(id)?.command;
        let (peer, &Work::Find { sync, .. }) = (self.names.resolve(&command.peer), &command.work)
        else {
            return None;
        };
        if self.is_connecting(&peer) {
            return None;
        }
        let endpoint = match self.open_connection(&peer) {
            Ok((endpoint, _)) => endpoint,
            Err(error) => return Some(Err(error)),
        };
        let number = match sync {
            Some((asked, number)) if asked == endpoint => number,
            _ => self.sync(&peer),
        };
        let Work::Find { query, sync } = &mut self.jobs.get_mut(id)?.command.work else {
            return None;
        };
        *sync = Some((endpoint, number));
        let (_, memories) = self.peers.get(&peer)?.open_connection(&peer).ok()?;
        (memories.synced >= number).then(|| memories.find(query))?.cloned().map(Ok)
    }

    fn is_connecting(&self, peer: &str) -> bool {
        matches!(
            self.connection(peer),
            ConnectionState::ConnectPending | ConnectionState::Connecting
        )
    }

    fn finish_lookup(&mut self, id: Id, found: Result<RemoteMemory>) {
        let Some(job) = self.jobs.get(id) else { return };
        let result = found.map(|memory| _ = job.command.outcome.found.set(memory));
        self.finish(id, result);
    }
}
