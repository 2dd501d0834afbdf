//! A transport's own state for each of its endpoints.

use rucx_ucs::{Error, Result, Status};

use crate::EndpointId;

/// A map from endpoint to `T` that costs one index and one comparison.
pub(crate) struct PerEndpoint<T>(Vec<Option<Box<(EndpointId, T)>>>);

impl<T> Default for PerEndpoint<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> PerEndpoint<T> {
    pub(crate) fn insert(&mut self, endpoint: EndpointId, value: T) {
        if self.0.len() <= endpoint.index() {
            self.0.resize_with(endpoint.index() + 1, || None);
        }
        self.0[endpoint.index()] = Some(Box::new((endpoint, value)));
    }

    #[inline(always)]
    pub(crate) fn get_mut(&mut self, endpoint: EndpointId) -> Option<&mut T> {
        match self.at_mut(endpoint.index()) {
            Some((id, value)) if id == endpoint => Some(value),
            _ => None,
        }
    }

    /// Like `get_mut`, for an operation that the core has let through.
    #[inline]
    pub(crate) fn require(&mut self, endpoint: EndpointId) -> Result<&mut T> {
        self.get_mut(endpoint).ok_or_else(|| Error::from(Status::NotConnected))
    }

    /// The entry of the endpoint with this [index](EndpointId::index).
    #[inline]
    pub(crate) fn at_mut(&mut self, index: usize) -> Option<(EndpointId, &mut T)> {
        self.0.get_mut(index)?.as_deref_mut().map(|entry| (entry.0, &mut entry.1))
    }

    pub(crate) fn remove(&mut self, endpoint: EndpointId) -> Option<T> {
        self.0.get_mut(endpoint.index())?.take_if(|entry| entry.0 == endpoint).map(|entry| entry.1)
    }

    /// One more than the highest index in use, or more.
    pub(crate) fn index_bound(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = (EndpointId, &mut T)> {
        self.0.iter_mut().flatten().map(|entry| (entry.0, &mut entry.1))
    }
}
