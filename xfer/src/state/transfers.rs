//! A transfer's steps: its chunks, a few at a time; for a fence, a flush; then its notification.
#![allow(unsafe_code)]

use std::sync::Arc;

use rucx_ucp::raw::{Place, Posted, PutOptions};
use rucx_ucp::{EndpointId, Error, Result, Status};
use rucx_ucs::table::Id;

use super::connections::not_connected;
use super::{Job, Route, State, Work};
use crate::plan::{Chunk, Direction, Plan};
use crate::wire::{Fragment, Message};

/// What one transfer may have in flight. It keeps the link full, and lets other transfers in.
const WINDOW_BYTES: usize = 32 << 20;
const WINDOW_CHUNKS: usize = 128;
/// What one transfer issues before the engine turns to its other work.
const BURST_BYTES: usize = 1 << 20;

enum Step {
    Issued(usize),
    /// A completion or an acknowledgement will make it runnable again.
    Wait,
    /// It waits for a device's event, which must be polled.
    Poll,
    Done,
}

impl State {
    pub(super) fn admit_transfer(&mut self, id: Id) {
        if let Err(error) = self.place_transfer(id) {
            self.finish(id, Err(error));
        }
    }

    fn place_transfer(&mut self, id: Id) -> Result<()> {
        let Some(job) = self.jobs.get(id) else { return Ok(()) };
        let Work::Transfer { route, plan, notification, .. } = &job.command.work else {
            return Ok(());
        };
        let name = &*job.command.peer;
        let fragments = notification.as_ref().map_or(0, |bytes| Fragment::count(bytes.len()));
        if let Route::Caller(endpoint) = *route {
            let gone = || Error::new(Status::NotConnected, format!("the caller {name} has gone"));
            let inbound = self.inbound.get_mut(&endpoint).ok_or_else(gone)?;
            let place = Some((endpoint, inbound.transfers.push(id, fragments)));
            self.jobs.get_mut(id).into_iter().for_each(|job| job.place = place);
            self.update_caller(endpoint);
            return Ok(());
        }
        let peer = self
            .peers
            .get(name)
            .filter(|peer| !self.is_disconnecting(peer))
            .ok_or_else(|| not_connected(name))?;
        let (endpoint, _) = peer.open_connection(name)?;
        if matches!(*route, Route::Outbound(old) if old != endpoint) {
            let cause = format!("the connection to {name} that the notification came on has ended");
            return Err(Error::new(Status::NotConnected, cause));
        }
        if plan.as_ref().and_then(|plan| plan.connection).is_some_and(|old| old != endpoint) {
            let cause =
                format!("the remote memory is of an earlier connection to {name}: find it again");
            return Err(Error::new(Status::InvalidAddr, cause));
        }
        let Some(job) = self.jobs.get_mut(id) else { return Ok(()) };
        let Some(peer) = self.peers.get_mut(&job.command.peer) else { return Ok(()) };
        job.place = Some((endpoint, peer.transfers.push(id, fragments)));
        self.runnable.extend(peer.transfers.admit());
        Ok(())
    }

    pub(super) fn advance_transfer(&mut self, id: Id) {
        let mut issued = 0;
        while issued < BURST_BYTES {
            match self.step(id) {
                Ok(Step::Issued(bytes)) => issued += bytes,
                Ok(Step::Wait) => return,
                Ok(Step::Poll) => break,
                Ok(Step::Done) => return self.finish(id, Ok(())),
                Err(error) => return self.finish(id, Err(error)),
            }
        }
        self.runnable.push_back(id);
    }

    fn step(&mut self, id: Id) -> Result<Step> {
        let Some(job) = self.jobs.get_mut(id).filter(|job| !job.awaits_ack) else {
            return Ok(Step::Wait);
        };
        let (Some((endpoint, _)), Work::Transfer { plan, is_fence, notification, after, .. }) =
            (job.place, &mut job.command.work)
        else {
            return Ok(Step::Wait);
        };
        if let Some(event) = after {
            if !event.is_done()? {
                return Ok(Step::Poll);
            }
            *after = None;
        }
        if job.requests.len() >= WINDOW_CHUNKS
            || job.requests.iter().map(|request| request.1).sum::<usize>() >= WINDOW_BYTES
        {
            return Ok(Step::Wait);
        }
        if let Some(plan) = plan
            && let Some(Chunk { remote, extents, data, weight }) = plan.chunks.next()
        {
            let (key, place) = (&remote.key, Place::Extents(&extents));
            let acknowledged = PutOptions::ACKNOWLEDGED;
            // SAFETY: the data lies in regions, which are writable and free of references. The job's plan
            // keeps them until `finish`, which first abandons every request that has not completed.
            let posted = unsafe {
                match plan.direction {
                    Direction::Read => self.core.get(endpoint, data, key, place),
                    Direction::Write => self.core.put(endpoint, data, key, place, acknowledged),
                }
            };
            return self.track(id, posted?, weight);
        }
        if !job.requests.is_empty() {
            return Ok(Step::Wait);
        }
        if *is_fence {
            let oldest = self.peers.get(&job.command.peer).and_then(|peer| peer.transfers.oldest());
            if oldest != Some(id) {
                return Ok(Step::Wait);
            }
            *is_fence = false;
            let posted = self.core.flush(endpoint)?;
            return self.track(id, posted, 0);
        }
        let Some(bytes) = notification.take() else { return Ok(Step::Done) };
        job.awaits_ack = true;
        // All fragments are posted together, so those of two notifications never interleave.
        for fragment in Fragment::split(id.to_bits(), self.list_version().version, &bytes) {
            if let Some(request) = self.send(endpoint, &Message::Notify(fragment).to_bytes())? {
                self.track(id, Posted::Pending(request), 0)?;
            }
        }
        Ok(Step::Wait)
    }

    fn track(&mut self, id: Id, posted: Posted, bytes: usize) -> Result<Step> {
        match posted {
            Posted::Done(outcome) => drop(outcome.into_result()?),
            Posted::Pending(request) => {
                self.jobs
                    .get_mut(id)
                    .into_iter()
                    .for_each(|job| job.requests.push((request, bytes)));
                self.core.watch(request, id.to_bits());
            }
        }
        Ok(Step::Issued(bytes))
    }

    /// The peer's acknowledgement of a notification.
    pub(super) fn on_notified(&mut self, job: u64, connection: EndpointId, queued: bool) {
        let id = Id::from_bits(job);
        let waits =
            |job: &&mut Job| job.awaits_ack && job.place.is_some_and(|place| place.0 == connection);
        let Some(job) = self.jobs.get_mut(id).filter(waits) else { return };
        if !queued {
            let peer = &job.command.peer;
            let cause = format!(
                "{peer} refused the notification: it has too many unread ones, and must take some"
            );
            return self.finish(id, Err(Error::new(Status::ExceedsLimit, cause)));
        }
        // Every fragment has arrived, though ucp may not have completed its send yet.
        job.requests.drain(..).for_each(|(request, _)| self.core.detach(request));
        if let Some(peer) = self.outbound.get(&connection).and_then(|key| self.peers.get_mut(key)) {
            peer.statistics.notifications_sent += 1;
        }
        self.finish(id, Ok(()));
    }

    pub(super) fn retire_transfer(
        &mut self,
        name: &Arc<str>,
        place: Option<(EndpointId, u64)>,
        plan: Option<Plan>,
        succeeded: bool,
    ) {
        let Some(peer) = self.peers.get_mut(name) else { return };
        let statistics = &mut peer.statistics;
        match plan {
            Some(plan) if succeeded => {
                statistics.transfers += 1;
                statistics.pieces += plan.pieces as u64;
                statistics.ranges += plan.ranges as u64;
                match plan.direction {
                    Direction::Read => statistics.bytes_read += plan.bytes as u64,
                    Direction::Write => statistics.bytes_written += plan.bytes as u64,
                }
            }
            Some(_) => statistics.failed_transfers += 1,
            None => {}
        }
        let Some((_, number)) = place else { return };
        if !peer.transfers.remove(number) {
            return;
        }
        self.runnable.extend(peer.transfers.admit());
        match peer.transfers.oldest() {
            Some(oldest) => {
                let is_fence = self.jobs.get(oldest).is_some_and(|job| {
                    matches!(job.command.work, Work::Transfer { is_fence: true, .. })
                });
                self.runnable.extend(is_fence.then_some(oldest));
            }
            None => self.advance_connection(name),
        }
    }
}
