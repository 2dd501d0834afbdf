//! The peers that have been told to hold back, and which of them freed memory may concern.

use rustc_hash::FxHashSet;
use smallvec::SmallVec;

use super::balance::Pressure;
use crate::ids::EndpointId;

#[derive(Default)]
pub(crate) struct Throttled {
    endpoints: FxHashSet<EndpointId>,
    /// Those of which a message has been freed since the last review.
    relieved: FxHashSet<EndpointId>,
    /// The worst that any has been told since all were last reviewed.
    worst: Pressure,
}

impl Throttled {
    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.endpoints.is_empty()
    }

    /// Notes what a peer has been told.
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

    /// Those to review, now that the whole budget is under this pressure.
    pub(crate) fn take_due(&mut self, pressure: Pressure) -> SmallVec<[EndpointId; 16]> {
        if pressure >= self.worst {
            return self.relieved.drain().collect();
        }
        self.relieved.clear();
        self.worst = pressure;
        self.endpoints.iter().copied().collect()
    }
}
