//! Registering a request's buffer with adapters: through the cache, or for this operation alone.
#![allow(unsafe_code)]

use rucx_ucs::Result;
use rucx_uct::{Access, MemoryDomain, Region};

use crate::buffer::data::Data;
use crate::endpoint::state::blocked;
use crate::ids::RequestId;
use crate::worker::state::State;
use crate::worker::transports::REGION_ZCOPY_FROM;

/// As [`REGION_ZCOPY_FROM`], for a message whose send must first look its buffer up in the cache.
pub(crate) const CACHED_FROM: usize = 64 << 10;
/// The same where the memory must be registered for one operation.
pub(crate) const ONE_SHOT_REGISTER_FROM: usize = 256 << 10;

impl State {
    /// Registers a buffer that the adapter lacks if that is worth it, and otherwise marks the
    /// request for copying.
    pub(super) fn prepare_for_adapter(
        &mut self,
        domain: &MemoryDomain,
        id: RequestId,
    ) -> Result<()> {
        let request = self.requests.live(id).ok_or_else(blocked)?;
        // A receive may have far more room than its message needs.
        let (len, is_first) = (request.end, request.extra().registration.is_none());
        let is_new = request.data.as_contiguous().is_some_and(|span| !domain.is_attached(span));
        if is_new && len >= REGION_ZCOPY_FROM && self.use_cache(&[domain], id, len) {
            return Ok(());
        }
        let is_worth_it = is_new && is_first && len >= ONE_SHOT_REGISTER_FROM;
        let region = is_worth_it.then(|| self.register_buffer(domain, id, Access::empty()));
        // The request keeps the registration for as long as it keeps the span.
        let data = region.flatten().map(|region| Data::contiguous(region.span()));
        let request = self.requests.live(id).ok_or_else(blocked)?;
        match data {
            Some(data) => request.data = data,
            None => request.extra().plan.must_copy = true,
        }
        Ok(())
    }

    /// Cuts a request's contiguous buffer down to `len` bytes with a cached registration on each of
    /// `adapters`, and says whether it could.
    pub(crate) fn use_cache(
        &mut self,
        adapters: &[&MemoryDomain],
        id: RequestId,
        len: usize,
    ) -> bool {
        let Some(request) = self.requests.live(id) else { return false };
        let Some(span) = request.data.as_contiguous().and_then(|span| span.get(0, len)) else {
            return false;
        };
        // SAFETY: the poster lent the memory until completion, which drops the slice first. Only the
        // destination of a get or a receive is written to.
        let Some(slice) = (unsafe { self.context.uct().register_cached(span, adapters) }) else {
            return false;
        };
        request.data = Data::contiguous(slice.span());
        request.extra().cached.push(slice);
        true
    }

    /// Registers a request's contiguous buffer until the request completes.
    pub(crate) fn register_buffer(
        &mut self,
        domain: &MemoryDomain,
        id: RequestId,
        access: Access,
    ) -> Option<&Region> {
        let request = self.requests.live(id)?;
        let (span, slot) = (request.data.as_contiguous()?, &mut request.extra().registration);
        if slot.is_none() {
            // SAFETY: the poster lent the memory until completion, which drops the region first.
            // Peers get no right to write, and the adapter writes only to a get's destination.
            let region = unsafe {
                self.context.uct().expose_raw(
                    span.as_ptr().cast_mut(),
                    span.len(),
                    span.kind(),
                    access,
                )
            };
            let attached = self
                .context
                .prepare(span)
                .and(region)
                .and_then(|region| self.context.attach_to(domain, &region).map(|()| region));
            *slot = attached
                .inspect_err(|error| rucx_ucs::log!(debug, %error, "a large buffer will be copied"))
                .ok();
        }
        slot.as_ref()
    }
}
