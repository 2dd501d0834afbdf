//! Operations that are over within the call, with no request.
//!
//! Each either does all of its work and says so, or changes nothing, and the general path is next.
//! They are not inlined, and take and return scalars, which keeps them and their callers tight.

use std::marker::PhantomData;

use rucx_uct::{Access, MemoryKind, RemoteKey, Span, SpanMut};

use super::data::writable;
use super::{Atomic, Core, EndpointId, Receipt, wire};
use crate::{Counters, Selector, TagInfo};

/// The receives in a row that may take their message from its ring. The next one waits for
/// `progress`, so that a peer that never pauses cannot keep the worker from everything else.
pub(super) const DIRECT_RECEIVES: u32 = 256;

/// Host memory as two words, which a call passes in registers.
#[derive(Clone, Copy)]
struct Host<'a>(*const u8, usize, PhantomData<Span<'a>>);

impl<'a> Host<'a> {
    #[inline(always)]
    fn of(span: Span<'a>) -> Option<Self> {
        (span.kind() == MemoryKind::Host).then_some(Self(span.as_ptr(), span.len(), PhantomData))
    }

    #[inline(always)]
    fn span(self) -> Span<'a> {
        // SAFETY: these are the parts of a span of host memory with this lifetime.
        unsafe { Span::from_raw_parts(self.0, self.1, MemoryKind::Host) }
    }
}

/// The same, for writing.
struct HostMut<'a>(Host<'a>);

impl<'a> HostMut<'a> {
    #[inline(always)]
    fn of(span: SpanMut<'a>) -> Option<Self> {
        Host::of(span.as_span()).map(Self)
    }

    #[inline(always)]
    fn span(self) -> SpanMut<'a> {
        // SAFETY: it was made from a writable span, which it has consumed.
        unsafe { writable(self.0.span()) }
    }
}

impl Core {
    /// The quickest case of [`tag_send`](Self::tag_send) alone. False means that nothing was sent.
    #[inline(always)]
    #[doc(hidden)]
    pub fn try_tag_send(&mut self, endpoint: EndpointId, tag: u64, data: Span<'_>) -> bool {
        self.try_send(endpoint, wire::TAG, tag, data)
    }

    /// The quickest case of [`am_send`](Self::am_send) alone, for a message with no header.
    #[inline(always)]
    #[doc(hidden)]
    pub fn try_am_send(
        &mut self,
        endpoint: EndpointId,
        id: u16,
        flags: u16,
        data: Span<'_>,
    ) -> bool {
        let word = zerocopy::transmute!(wire::ActiveWord { id, flags, header_len: 0 });
        self.try_send(endpoint, wire::ACTIVE, word, data)
    }

    #[inline(always)]
    pub(super) fn try_send(&mut self, id: EndpointId, kind: u8, word: u64, data: Span<'_>) -> bool {
        Host::of(data).is_some_and(|data| self.send_to_ring(id, kind, word, data))
    }

    #[inline(never)]
    fn send_to_ring(&mut self, id: EndpointId, kind: u8, word: u64, data: Host<'_>) -> bool {
        let (data, len) = (data.span(), data.span().len());
        if let Some(endpoint) = self.state.endpoints.get_mut(id.0)
            && let Some(route) = endpoint.clear_route(len)
            && len < route.whole_below
            && self.net.try_am_bcopy(route.lane, kind, word, data)
        {
            endpoint.count_sent(len, len);
            return true;
        }
        false
    }

    /// The quickest case of [`tag_recv`](Self::tag_recv) alone: takes the message straight from the
    /// ring of the peer that sent the last one. `None` means that nothing was received.
    #[inline(always)]
    #[doc(hidden)]
    pub fn try_tag_recv(&mut self, selector: Selector, buffer: SpanMut<'_>) -> Option<TagInfo> {
        let state = &self.state;
        if state.direct_receives_left == 0
            || !state.expected.is_empty()
            || !state.unexpected.is_empty()
        {
            return None;
        }
        let (tag, len) = self.take_from_ring(&selector, HostMut::of(buffer)?);
        (len != usize::MAX).then_some(TagInfo { tag, len })
    }

    /// The receipt for the message that [`try_tag_recv`](Self::try_tag_recv) has just taken.
    #[inline(always)]
    pub(super) fn last_receipt(&mut self) -> Receipt {
        let state = &mut self.state;
        let id = state.last_sender.map_or(EndpointId::NONE, |(_, id)| id);
        let endpoint = state.endpoints.get(id.0);
        endpoint.map_or(Receipt::NONE, |it| Receipt::tagged(id, it, &mut state.arrivals))
    }

    /// The length is `usize::MAX` if there is no message to take.
    #[inline(never)]
    fn take_from_ring(&mut self, selector: &Selector, buffer: HostMut<'_>) -> (u64, usize) {
        let (Self { state, net }, mut buffer) = (self, buffer.span());
        if let Some((lane, id)) = state.last_sender
            && let Some((envelope, payload)) = net.take_next(
                lane,
                #[inline(always)]
                |envelope| {
                    envelope.id == wire::TAG
                        && envelope.len <= buffer.len()
                        && selector.pattern().accepts(envelope.header, id.to_bits())
                        && matches!(
                            state.endpoints.get_mut(id.0).map(
                                #[inline(always)]
                                |it| it.try_admit(envelope.len, envelope.len)
                            ),
                            Some(true)
                        )
                },
            )
        {
            state.direct_receives_left -= 1;
            assert!(buffer.try_copy_from(payload), "it fits, and both are host memory");
            return (envelope.header, envelope.len);
        }
        // The receive that is posted next need not look again.
        state.direct_receives_left = 0;
        (0, usize::MAX)
    }

    /// The quickest case of [`put`](Self::put) alone, into a mapped allocation.
    #[inline(always)]
    #[doc(hidden)]
    pub fn try_put(
        &mut self,
        endpoint: EndpointId,
        data: Span<'_>,
        key: &RemoteKey,
        offset: u64,
    ) -> bool {
        key.is_mappable()
            && Host::of(data).is_some_and(|it| self.put_mapped(endpoint, it, key, offset))
    }

    #[inline(never)]
    fn put_mapped(
        &mut self,
        endpoint: EndpointId,
        data: Host<'_>,
        key: &RemoteKey,
        offset: u64,
    ) -> bool {
        let data = data.span();
        self.access_mapped(
            endpoint,
            key,
            offset,
            data.len(),
            Access::WRITE,
            #[inline(always)]
            |mut remote| remote.try_copy_from(data),
        )
        .map(|counters| counters.bytes_put += data.len() as u64)
        .is_some()
    }

    /// The quickest case of [`get`](Self::get) alone, from a mapped allocation.
    #[inline(always)]
    #[doc(hidden)]
    pub fn try_get(
        &mut self,
        endpoint: EndpointId,
        buffer: SpanMut<'_>,
        key: &RemoteKey,
        offset: u64,
    ) -> bool {
        key.is_mappable()
            && HostMut::of(buffer).is_some_and(|it| self.get_mapped(endpoint, it, key, offset))
    }

    #[inline(never)]
    fn get_mapped(
        &mut self,
        endpoint: EndpointId,
        buffer: HostMut<'_>,
        key: &RemoteKey,
        offset: u64,
    ) -> bool {
        let mut buffer = buffer.span();
        let len = buffer.len();
        self.access_mapped(
            endpoint,
            key,
            offset,
            len,
            Access::READ,
            #[inline(always)]
            |remote| buffer.try_copy_from(remote.as_span()),
        )
        .map(|counters| counters.bytes_got += len as u64)
        .is_some()
    }

    /// The quickest case of [`atomic`](Self::atomic) alone, on a mapped allocation. Gives the old value.
    #[inline(never)]
    #[doc(hidden)]
    pub fn try_atomic(&mut self, endpoint: EndpointId, atomic: &Atomic<'_>) -> Option<u64> {
        let (&Atomic { key, offset, op, width }, mut old) = (atomic, 0);
        let apply = |mut word: SpanMut<'_>| word.apply(op, width).map(|word| old = word).is_ok();
        self.access_mapped(endpoint, key, offset, width.bytes(), Access::ATOMIC, apply)?.atomics +=
            1;
        // The update has been made, whatever has become of the peer.
        let _ = self.wake_peer(endpoint);
        Some(old)
    }

    /// Runs `access` on a range of a peer's allocation, if that is mapped and nothing must come first.
    #[inline(always)]
    fn access_mapped(
        &mut self,
        id: EndpointId,
        key: &RemoteKey,
        offset: u64,
        len: usize,
        right: Access,
        access: impl FnOnce(SpanMut<'_>) -> bool,
    ) -> Option<&mut Counters> {
        let endpoint = self.state.endpoints.get_mut(id.0)?;
        let lane = endpoint.open_route()?.lane;
        let is_allowed =
            key.access().contains(right) && offset.checked_add(len as u64)? <= key.len();
        if !(is_allowed && key.is_mappable() && endpoint.rma.is_clear_for_native()) {
            return None;
        }
        let mapping = self.net.mapping(lane, key)?;
        // After a revocation meanwhile, the general path fails too, and says why.
        if !access(mapping.span_mut().get(offset as usize, len)?) || mapping.is_revoked() {
            return None;
        }
        endpoint.rma.note_native(right != Access::READ);
        Some(&mut endpoint.counters)
    }
}
