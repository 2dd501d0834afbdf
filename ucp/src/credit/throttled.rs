//! The throttled peers, and which of them may get credit again after memory was freed.

use rustc_hash::FxHashSet;
use smallvec::SmallVec;

use super::balance::Pressure;
use crate::ids::EndpointId;

#[derive(Default)]
pub(crate) struct Throttled {
    endpoints: FxHashSet<EndpointId>,
    /// The peers that have had a message freed since the last review.
    relieved: FxHashSet<EndpointId>,
    /// The highest pressure that any peer has been sent since all were last reviewed.
    worst: Pressure,
}

impl Throttled {
    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.endpoints.is_empty()
    }

    /// Records the pressure that a peer has been sent.
    pub(crate) fn record(&mut self, id: EndpointId, pressure: Pressure) {
        if pressure == Pressure::Low {
            self.remove(id);
        } else {
            self.endpoints.insert(id);
            self.worst = self.worst.max(pressure);
        }
    }

    pub(crate) fn remove(&mut self, id: EndpointId) {
        self.endpoints.remove(&id);
    }

    #[inline(never)]
    pub(crate) fn relieve(&mut self, id: EndpointId) {
        if self.endpoints.contains(&id) {
            self.relieved.insert(id);
        }
    }

    /// The peers to review, now that the whole budget is at this pressure.
    pub(crate) fn take_due(&mut self, pressure: Pressure) -> SmallVec<[EndpointId; 16]> {
        if pressure >= self.worst {
            return self.relieved.drain().collect();
        }
        self.relieved.clear();
        self.worst = pressure;
        self.endpoints.iter().copied().collect()
    }
}
