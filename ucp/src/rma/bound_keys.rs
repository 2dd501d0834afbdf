//! The keys that are bound to a mapping, so that an access through one is a load or a store.

use rucx_uct::{Mapping, RegionId, RemoteKey};

use crate::ids::EndpointId;

/// A direct-mapped cache, by one of the random bytes of a region's id.
#[derive(Default)]
pub(crate) struct BoundKeys(Vec<Option<BoundKey>>);

struct BoundKey {
    endpoint: EndpointId,
    region: RegionId,
    mapping: Mapping,
}

impl BoundKeys {
    #[inline(always)]
    pub(crate) fn get(&self, endpoint: EndpointId, key: &RemoteKey) -> Option<&Mapping> {
        let bound = self.0.get(place_of(key))?.as_ref()?;
        (bound.endpoint == endpoint && bound.region == key.id()).then_some(&bound.mapping)
    }

    pub(crate) fn set(&mut self, endpoint: EndpointId, key: &RemoteKey, mapping: Option<Mapping>) {
        self.0.resize_with(self.0.len().max(place_of(key) + 1), || None);
        self.0[place_of(key)] =
            mapping.map(|mapping| BoundKey { endpoint, region: key.id(), mapping });
    }

    /// Lets go of the mappings of an endpoint that has ended.
    pub(crate) fn remove(&mut self, endpoint: EndpointId) {
        self.0.iter_mut().for_each(|bound| _ = bound.take_if(|it| it.endpoint == endpoint));
    }
}

#[inline(always)]
fn place_of(key: &RemoteKey) -> usize {
    key.id().to_bytes()[8].into()
}
