//! Posting operations. Each is checked here, once for all transports, against the interface's
//! limits and the key; a refusal leaves the endpoint as it was.
#![allow(unsafe_code)]

use rucx_ucs::{Error, Result, Status};

use super::connect::refusal;
use super::{Core, Interface, State};
use crate::transport::{Pieces, Remote, Transport, dispatch};
use crate::{
    Access, AtomicOp, Capabilities, EndpointId, Handoff, Limits, Posted, RegionSlice, RemoteKey,
    Span, SpanMut, Width,
};

/// The shortcut takes more than `am_short` may. Up to here, no limit needs looking up.
const SURELY_SHORT: usize = 1024;

impl Core {
    /// Sends a 64-bit header and a short payload to the handler `id`.
    #[inline(always)]
    pub fn am_short(
        &mut self,
        endpoint: EndpointId,
        id: u8,
        header: u64,
        payload: &[u8],
    ) -> Result<Handoff> {
        if self.try_am_short(endpoint, id, header, payload) {
            return Ok(Handoff::Done);
        }
        self.checked_am_short(endpoint, id, header, payload)
    }

    #[inline(always)]
    pub(crate) fn try_am_short(
        &mut self,
        endpoint: EndpointId,
        id: u8,
        header: u64,
        payload: &[u8],
    ) -> bool {
        payload.len() <= SURELY_SHORT && self.try_am_bcopy(endpoint, id, header, payload.into())
    }

    /// The quickest case of [`am_bcopy`](Self::am_bcopy) alone, with no call and no error to return.
    /// True means [`Handoff::Done`]. False means that nothing was sent, and that `am_bcopy` is next.
    #[doc(hidden)]
    #[inline(always)]
    pub fn try_am_bcopy(
        &mut self,
        endpoint: EndpointId,
        id: u8,
        header: u64,
        payload: Span<'_>,
    ) -> bool {
        let Some(home) = self.interfaces.at_mut(self.express) else { return false };
        dispatch!(&mut home.backend, transport => transport.try_am_bcopy(endpoint, id, header, payload))
    }

    /// The quickest case of [`map`](Self::map) alone: the allocation, if it is mapped already.
    /// Ask it [afterwards](RegionSlice::is_revoked) whether an access reached the peer.
    #[inline(always)]
    pub fn mapping(&mut self, endpoint: EndpointId, key: &RemoteKey) -> Option<&RegionSlice> {
        let home = self.interfaces.at_mut(self.express)?;
        dispatch!(&mut home.backend, transport => transport.mapping(endpoint, key))
    }

    #[inline(never)]
    fn checked_am_short(
        &mut self,
        endpoint: EndpointId,
        id: u8,
        header: u64,
        payload: &[u8],
    ) -> Result<Handoff> {
        let interface = self.ready(endpoint)?;
        interface.check(
            Capabilities::AM_SHORT,
            payload.len(),
            interface.attributes.am.max_short,
        )?;
        dispatch!(&mut interface.backend, transport => transport.am_short(endpoint, id, header, payload))
    }

    /// Sends a header and a copy of `payload`, its pieces joined.
    pub fn am_bcopy(
        &mut self,
        endpoint: EndpointId,
        id: u8,
        header: u64,
        payload: &[Span<'_>],
    ) -> Result<Handoff> {
        let interface = self.ready(endpoint)?;
        let len = host_len(payload.iter().copied())?;
        interface.check(Capabilities::AM_BCOPY, len, interface.attributes.am.max_bcopy)?;
        dispatch!(&mut interface.backend, transport => transport.am_bcopy(endpoint, id, header, payload, len))
    }

    /// Sends a header, a copy of `prefix`, and `payload` from where it lies. Completes once the
    /// message will arrive with no further call.
    ///
    /// # Safety
    ///
    /// If this returns [`Posted::InProgress`], the memory must stay valid and unchanged until the
    /// token completes, or is cancelled, or the endpoint is closed.
    pub unsafe fn am_zcopy(
        &mut self,
        endpoint: EndpointId,
        id: u8,
        header: u64,
        prefix: &[u8],
        payload: &[Span<'_>],
        token: u64,
    ) -> Result<Posted> {
        let interface = self.ready(endpoint)?;
        let limits = interface.attributes.am;
        if prefix.len() > limits.max_header {
            return Err(beyond("bytes of prefix", prefix.len(), limits.max_header));
        }
        interface.check_zcopy(
            Capabilities::AM_ZCOPY,
            &limits,
            prefix.len(),
            payload.iter().copied(),
        )?;
        // SAFETY: the caller keeps the memory until the transport has let go of it.
        let payload = unsafe { Span::detach_all(payload) };
        interface.backend.get().am_zcopy(endpoint, id, header, prefix, payload, token)
    }

    /// Writes a few bytes at `offset` of a peer's region. A flush says when they are there.
    #[inline]
    pub fn put_short(
        &mut self,
        endpoint: EndpointId,
        source: &[u8],
        key: &RemoteKey,
        offset: u64,
    ) -> Result<()> {
        let interface = self.ready(endpoint)?;
        interface.check(
            Capabilities::PUT_SHORT,
            source.len(),
            interface.attributes.put.max_short,
        )?;
        let remote = remote(key, offset, source.len(), Access::WRITE)?;
        dispatch!(&mut interface.backend, transport => transport.put_bcopy(endpoint, &[source.into()], remote))
    }

    /// Writes a copy of `source`, its pieces joined. A flush says when the bytes are there.
    #[inline]
    pub fn put_bcopy(
        &mut self,
        endpoint: EndpointId,
        source: &[Span<'_>],
        key: &RemoteKey,
        offset: u64,
    ) -> Result<()> {
        let interface = self.ready(endpoint)?;
        let len = host_len(source.iter().copied())?;
        interface.check(Capabilities::PUT_BCOPY, len, interface.attributes.put.max_bcopy)?;
        interface.backend.get().put_bcopy(
            endpoint,
            source,
            remote(key, offset, len, Access::WRITE)?,
        )
    }

    /// Writes `source` from where it lies. Completion means only that it may be reused; a flush says
    /// when the bytes are there. With no token the operation is unsignalled. With `immediate`, the
    /// peer gets [`Event::Immediate`](crate::Event::Immediate) once the bytes are there.
    ///
    /// # Safety
    ///
    /// If this returns [`Posted::InProgress`], the memory must stay valid and unchanged until the
    /// token completes or is cancelled, or the endpoint is closed or disconnected; with no token,
    /// until a later put or flush on the endpoint completes successfully.
    pub unsafe fn put_zcopy(
        &mut self,
        endpoint: EndpointId,
        source: &[Span<'_>],
        key: &RemoteKey,
        offset: u64,
        immediate: Option<u32>,
        token: Option<u64>,
    ) -> Result<Posted> {
        let interface = self.ready(endpoint)?;
        let needed =
            if immediate.is_some() { Capabilities::PUT_IMMEDIATE } else { Capabilities::PUT_ZCOPY };
        let len =
            interface.check_zcopy(needed, &interface.attributes.put, 0, source.iter().copied())?;
        // SAFETY: the caller keeps the memory until the transport has let go of it.
        let source = unsafe { Span::detach_all(source) };
        interface.backend.get().put_zcopy(
            endpoint,
            source,
            remote(key, offset, len, Access::WRITE)?,
            immediate,
            token,
        )
    }

    /// Reads from `offset` of a peer's region, at once.
    pub fn get_short<'a>(
        &mut self,
        endpoint: EndpointId,
        destination: impl Into<SpanMut<'a>>,
        key: &RemoteKey,
        offset: u64,
    ) -> Result<()> {
        let (interface, mut destination) = (self.ready(endpoint)?, destination.into());
        let len = host_len([destination.as_span()].into_iter())?;
        interface.check(Capabilities::GET_SHORT, len, interface.attributes.get.max_short)?;
        let remote = remote(key, offset, len, Access::READ)?;
        // SAFETY: a transport with `GET_SHORT` is done with the memory when it returns.
        let pieces = unsafe { detach(std::slice::from_mut(&mut destination)) };
        interface.backend.get().get(endpoint, pieces, remote, false, 0).map(drop)
    }

    /// Reads into any host memory, through the transport's own buffers if need be.
    ///
    /// # Safety
    ///
    /// If this returns [`Posted::InProgress`], the memory must stay valid and untouched until the
    /// token completes, or is cancelled, or the endpoint is closed.
    pub unsafe fn get_bcopy(
        &mut self,
        endpoint: EndpointId,
        destination: &mut [SpanMut<'_>],
        key: &RemoteKey,
        offset: u64,
        token: u64,
    ) -> Result<Posted> {
        let interface = self.ready(endpoint)?;
        let len = host_len(destination.iter().map(SpanMut::as_span))?;
        interface.check(Capabilities::GET_BCOPY, len, interface.attributes.get.max_bcopy)?;
        let remote = remote(key, offset, len, Access::READ)?;
        // SAFETY: the caller keeps the memory until the transport has let go of it.
        interface.backend.get().get(endpoint, unsafe { detach(destination) }, remote, false, token)
    }

    /// Reads straight into `destination`.
    ///
    /// # Safety
    ///
    /// As for [`get_bcopy`](Self::get_bcopy).
    pub unsafe fn get_zcopy(
        &mut self,
        endpoint: EndpointId,
        destination: &mut [SpanMut<'_>],
        key: &RemoteKey,
        offset: u64,
        token: u64,
    ) -> Result<Posted> {
        let interface = self.ready(endpoint)?;
        let pieces = destination.iter().map(SpanMut::as_span);
        let len =
            interface.check_zcopy(Capabilities::GET_ZCOPY, &interface.attributes.get, 0, pieces)?;
        let remote = remote(key, offset, len, Access::READ)?;
        // SAFETY: the caller keeps the memory until the transport has let go of it.
        interface.backend.get().get(endpoint, unsafe { detach(destination) }, remote, true, token)
    }

    /// Updates the word at `offset` of a peer's region, and wakes the peer if it sleeps and the
    /// transport can. With a token, completes with the word's old value.
    #[inline]
    pub fn atomic(
        &mut self,
        endpoint: EndpointId,
        op: AtomicOp,
        width: Width,
        key: &RemoteKey,
        offset: u64,
        token: Option<u64>,
    ) -> Result<Posted> {
        let interface = self.ready(endpoint)?;
        if !interface.attributes.atomics(width).contains(op.kind()) {
            return Err(interface.lacks(format_args!("{width:?} atomic {op:?}")));
        }
        key.check_atomic(offset, width)?;
        interface.backend.get().atomic(
            endpoint,
            op,
            width,
            Remote { key, offset, len: width.bytes() },
            token,
        )
    }

    /// Whether this endpoint's put, get and atomics can use `key`. False until it is connected.
    pub fn reaches(&mut self, endpoint: EndpointId, key: &RemoteKey) -> bool {
        self.ready(endpoint).is_ok_and(|interface| interface.backend.get().reaches(endpoint, key))
    }

    /// Maps a peer's allocation into this process. The first call for a key finds no resource
    /// while the peer's async context is asked for it.
    pub fn map(&mut self, endpoint: EndpointId, key: &RemoteKey) -> Result<RegionSlice> {
        self.ready(endpoint)?.backend.get().map(endpoint, key)
    }

    /// Wakes the peer's worker if it sleeps, so that it sees earlier puts, and stores through a mapping.
    #[inline]
    pub fn wake_peer(&mut self, endpoint: EndpointId) -> Result<()> {
        dispatch!(&mut self.ready(endpoint)?.backend, transport => transport.wake_peer(endpoint));
        Ok(())
    }

    /// Completes once the endpoint's earlier puts and atomics are in the target's memory, its gets
    /// are done, and the peer's host has its messages. Messages need no `progress` of the peer's.
    pub fn flush(&mut self, endpoint: EndpointId, token: u64) -> Result<Posted> {
        if matches!(self.endpoint(endpoint)?.state, State::Connecting | State::Unbound) {
            return Ok(Posted::Done(0));
        }
        self.ready(endpoint)?.backend.get().flush(endpoint, token)
    }

    /// Makes the endpoint's earlier operations take effect before its later ones.
    pub fn fence(&mut self, endpoint: EndpointId) -> Result<()> {
        if matches!(self.endpoint(endpoint)?.state, State::Connecting | State::Unbound) {
            return Ok(());
        }
        self.ready(endpoint)?.backend.get().fence(endpoint)
    }

    /// Lets the transport stage the operations that follow, until [`end_batch`](Self::end_batch).
    /// `progress`, `flush` and `arm` post what is staged too.
    pub fn begin_batch(&mut self, endpoint: EndpointId) -> Result<()> {
        self.ready(endpoint)?.backend.get().batch(endpoint, true)
    }

    /// Posts the staged operations with one doorbell.
    pub fn end_batch(&mut self, endpoint: EndpointId) -> Result<()> {
        self.ready(endpoint)?.backend.get().batch(endpoint, false)
    }

    /// Takes an operation's buffers back now, without the peer's help. Unless it has completed
    /// already, it completes with [`Status::Canceled`], and may or may not take effect. On an
    /// adapter this fails the connection.
    pub fn cancel(&mut self, endpoint: EndpointId, token: u64) {
        self.wake_sleepers();
        let attached = self.endpoints.get(endpoint.0).filter(|entry| entry.attached);
        if let Some(interface) =
            attached.and_then(|entry| self.interfaces.get_mut(entry.interface.0))
        {
            interface.backend.get().cancel(endpoint, token, &mut self.events);
        }
    }

    /// The interface of an endpoint that can send.
    #[inline(always)]
    fn ready(&mut self, endpoint: EndpointId) -> Result<&mut Interface> {
        match self.endpoints.get(endpoint.0) {
            Some(entry) if matches!(entry.state, State::Up) => {
                self.interfaces.at_mut(entry.interface.0.index()).ok_or_else(|| refusal(None))
            }
            entry => Err(refusal(entry)),
        }
    }
}

impl Interface {
    #[inline(always)]
    fn check(&self, needed: Capabilities, len: usize, most: usize) -> Result<()> {
        if self.attributes.capabilities.contains(needed) && len <= most {
            Ok(())
        } else {
            Err(self.refuse(needed, len, most))
        }
    }

    /// Checks a zcopy operation with `extra` copied bytes, and returns its length.
    fn check_zcopy<'a>(
        &self,
        needed: Capabilities,
        limits: &Limits,
        extra: usize,
        pieces: impl ExactSizeIterator<Item = Span<'a>>,
    ) -> Result<usize> {
        let count = pieces.len();
        let len = match self.has_adapter {
            true => pieces.fold(extra, |sum, piece| sum.saturating_add(piece.len())),
            false => host_len(pieces)?.saturating_add(extra),
        };
        self.check(needed, len, limits.max_zcopy)?;
        if count > limits.max_iov {
            return Err(beyond("pieces", count, limits.max_iov));
        }
        if len < limits.min_zcopy {
            let cause =
                format!("{len} bytes are too few for zcopy: the least is {}", limits.min_zcopy);
            return Err(Error::new(Status::InvalidParam, cause));
        }
        Ok(len)
    }

    #[cold]
    fn refuse(&self, needed: Capabilities, len: usize, most: usize) -> Error {
        let name = needed.iter_names().map(|(name, _)| name.to_lowercase()).collect::<String>();
        if self.attributes.capabilities.contains(needed) {
            beyond(&format!("bytes in {name} on {}", self.resource), len, most)
        } else {
            self.lacks(format_args!("{name}"))
        }
    }

    #[cold]
    fn lacks(&self, what: std::fmt::Arguments<'_>) -> Error {
        Error::new(Status::Unsupported, format!("{} has no {what}", self.resource))
    }
}

#[cold]
fn beyond(what: &str, count: usize, most: usize) -> Error {
    Error::new(Status::InvalidParam, format!("{count} {what} are too many: the limit is {most}"))
}

/// The total length of pieces that the CPU is to copy.
#[inline]
fn host_len<'a>(mut pieces: impl Iterator<Item = Span<'a>>) -> Result<usize> {
    pieces.try_fold(0usize, |sum, piece| {
        piece.require_host().map(|()| sum.saturating_add(piece.len()))
    })
}

#[inline]
fn remote(key: &RemoteKey, offset: u64, len: usize, rights: Access) -> Result<Remote<'_>> {
    key.check(offset, len, rights).map(|()| Remote { key, offset, len })
}

/// # Safety
///
/// As for [`SpanMut::detach`].
#[inline]
unsafe fn detach(pieces: &mut [SpanMut<'_>]) -> Pieces {
    // SAFETY: passed on to the caller.
    pieces.iter_mut().map(|piece| unsafe { piece.detach() }).collect()
}
