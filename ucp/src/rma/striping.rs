//! Striping an adapter's own reads and writes over several rails.
//!
//! The rails take turns with equal strides of a transfer. They have no order among them, so a fence
//! or a signal behind a striped access waits for a flush of each rail that was written on.

use rucx_ucs::Result;
use rucx_uct::{Core as Uct, EndpointId as LaneId, MemoryKind, Span};
use smallvec::SmallVec;

use super::state::Paths;
use crate::endpoint::lane::STRIPE_FROM;
use crate::endpoint::route::Route;
use crate::endpoint::state::blocked;
use crate::ids::{EndpointId, RequestId};
use crate::request::record::{Purpose, Role, UctOp};
use crate::worker::state::State;

/// Short enough that scattered pieces keep every rail's queue in use.
const MAX_STRIDE: usize = 1 << 20;

/// Connections, each with its transport.
pub(super) type Rails = SmallVec<[(LaneId, usize); 8]>;

impl State {
    /// Dials the rails for a native access of `len` bytes, and gives the paths that it may take.
    pub(super) fn native_paths(
        &mut self,
        uct: &mut Uct,
        endpoint: EndpointId,
        len: usize,
    ) -> Paths {
        self.consider_striping(uct, endpoint, len);
        let has_stripes = self.endpoint(endpoint).is_ok_and(|it| !it.stripes.is_empty());
        if len >= STRIPE_FROM && has_stripes { Paths::STRIPED } else { Paths::NATIVE }
    }

    /// The rails for a native transfer: of the adapters that reach its key and have its buffer
    /// registered, those nearest to the buffer. There is at least one.
    pub(super) fn choose_rails(
        &mut self,
        uct: &mut Uct,
        (endpoint, route): (EndpointId, Route),
        id: RequestId,
    ) -> Result<Rails> {
        let main = Rails::from_slice(&[(route.lane, route.transport)]);
        let request = self.requests.live(id).ok_or_else(blocked)?;
        let (len, is_recv, extra) = (request.end, request.role == Role::Recv, request.extra());
        if len < STRIPE_FROM
            || extra.plan.must_copy
            || !is_recv && !extra.plan.paths.has(Paths::UNORDERED)
        {
            return Ok(main);
        }
        let (key, is_first) = (extra.key.clone().ok_or_else(blocked)?, extra.plan.issued == 0);
        let (kind, mut rails) = (request.data.kind(), main.clone());
        for lane in self.endpoint(endpoint)?.stripes.iter().filter_map(|&it| self.lanes.get(it)) {
            if rails.iter().all(|rail| rail.1 != lane.transport) && uct.reaches(lane.id, &key) {
                rails.push((lane.id, lane.transport));
            }
        }
        if rails.len() == 1 {
            return Ok(main);
        }
        let gpu = match kind {
            MemoryKind::Device(ordinal) => self.transports.gpu_path(&self.context, ordinal),
            _ => None,
        };
        let closeness = |rail: &(LaneId, usize)| self.transports[rail.1].closeness(gpu.as_deref());
        let nearest = rails.iter().map(closeness).max();
        rails.retain(|rail| Some(closeness(rail)) == nearest);

        let knows = |state: &Self, piece, rail: &(LaneId, usize)| {
            state.transports[rail.1].domain.is_attached(piece)
        };
        let mut piece = self.next_piece(id)?;
        if is_first && !rails.iter().all(|rail| knows(self, piece, rail)) {
            let domains =
                Vec::from_iter(rails.iter().map(|it| self.transports[it.1].domain.clone()));
            self.use_cache(&Vec::from_iter(&domains), id, len);
            piece = self.next_piece(id)?;
        }
        rails.retain(|rail| knows(self, piece, rail));
        Ok(if rails.is_empty() { main } else { rails })
    }

    /// The local memory at which a transfer goes on.
    fn next_piece(&mut self, id: RequestId) -> Result<Span<'static>> {
        let (request, mut piece) = (self.requests.live(id).ok_or_else(blocked)?, Span::from(&[]));
        let position = request.extra().plan.issued;
        request.data.walk(position..request.end, |first| {
            piece = first;
            Ok(false)
        })?;
        Ok(piece)
    }

    /// Hands the next piece to the rail whose turn it is, and says whether that was the last.
    pub(super) fn issue_on_rail(
        &mut self,
        uct: &mut Uct,
        (main, rails): (LaneId, &Rails),
        id: RequestId,
    ) -> Result<bool> {
        let request = self.requests.live(id).ok_or_else(blocked)?;
        let (is_put, end, position) =
            (request.role == Role::Put, request.end, request.extra().plan.issued);
        let (turn, until) = stride_at(position, end, rails.len());
        let (lane, transport) = rails[turn];
        let is_last = self.issue_piece(uct, (lane, transport), id, until)?;
        if end >= STRIPE_FROM {
            let issued = self.requests.live(id).ok_or_else(blocked)?.extra().plan.issued;
            let rail = self.lanes.get_mut(lane).ok_or_else(blocked)?;
            rail.bulk_bytes += (issued - position) as u64;
            rail.striped_writes += u64::from(is_put && lane != main);
        }
        Ok(is_last)
    }

    /// Makes a request wait until the native writes on a stripe are in the target's memory.
    pub(super) fn confirm_stripe(
        &mut self,
        uct: &mut Uct,
        id: RequestId,
        lane: LaneId,
    ) -> Result<()> {
        let dirty = self.lanes.get(lane).filter(|it| it.striped_writes > it.striped_confirmed);
        let Some(count) = dirty.map(|it| it.striped_writes) else { return Ok(()) };
        let uct_op = UctOp { request: id, lane, purpose: Purpose::FlushStripe(count) };
        if let rucx_uct::Posted::Done(_) =
            self.post_uct_op(uct_op, |_, token| uct.flush(lane, token))?
        {
            self.lanes.get_mut(lane).ok_or_else(blocked)?.striped_confirmed = count;
        }
        Ok(())
    }
}

/// Which of `rails` has the byte at `position` of a transfer of `len` bytes, and where its stride ends.
fn stride_at(position: usize, len: usize, rails: usize) -> (usize, usize) {
    if rails == 1 {
        return (0, len);
    }
    let strides = len.div_ceil(rails * MAX_STRIDE) * rails;
    let stride = len.div_ceil(strides).next_multiple_of(4096);
    (position / stride % rails, len.min((position / stride + 1) * stride))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rails_get_equal_shares_of_any_length() {
        for (len, rails) in [(1 << 20, 8), ((5 << 20) + 1, 4), (64 << 20, 3), (9 << 20, 1)] {
            let (mut shares, mut position) = (vec![0; rails], 0);
            while position < len {
                let (rail, until) = stride_at(position, len, rails);
                shares[rail] += until - position;
                position = until;
            }
            assert!(
                shares.iter().all(|share| share.abs_diff(len / rails) < len / rails / 20),
                "{shares:?}"
            );
        }
    }
}
