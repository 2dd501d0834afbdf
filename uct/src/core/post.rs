//! Posting operations. Each is checked here, once for all transports, against the interface's
//! limits and the key; an error leaves the endpoint as it was.
#![allow(unsafe_code)]

use rucx_ucs::{Error, Result, Status};

use super::connect::refusal;
use super::{Core, Interface, State};
use crate::transport::{Pieces, Remote, Transport};
use crate::{
    Access, AtomicOp, Capabilities, EndpointId, Handoff, Limits, Mapping, Posted, RemoteKey, Span,
    SpanMut, Width,
};

/// No transport's `max_short` is below this, so no limit needs looking up for a payload this long.
const MIN_SHORT_LIMIT: usize = 64;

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
        let sent = (payload.len() <= MIN_SHORT_LIMIT).then(
            #[inline(always)]
            || self.try_am_bcopy(endpoint, id, header, payload.into()),
        );
        match sent.flatten() {
            Some(handoff) => Ok(handoff),
            None => self.checked_am_short(endpoint, id, header, payload),
        }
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
        interface.backend.am_bcopy(endpoint, id, header, &[payload.into()], payload.len())
    }

    /// [`am_bcopy`](Self::am_bcopy) of one piece, for callers that queue what is refused and so need no
    /// error. After `None` nothing has been sent, and `am_bcopy` says why.
    #[inline(always)]
    pub fn try_am_bcopy(
        &mut self,
        endpoint: EndpointId,
        id: u8,
        header: u64,
        payload: Span<'_>,
    ) -> Option<Handoff> {
        self.bcopy_backend(endpoint, payload.len())?.am_send(
            endpoint,
            id,
            header,
            payload.as_host()?,
        )
    }

    /// Sends a header and a copy of `payload`, its pieces joined.
    #[inline(always)]
    pub fn am_bcopy(
        &mut self,
        endpoint: EndpointId,
        id: u8,
        header: u64,
        payload: &[Span<'_>],
    ) -> Result<Handoff> {
        let len = host_len(payload.iter().copied())?;
        match self.bcopy_backend(endpoint, len) {
            Some(backend) => backend.am_bcopy(endpoint, id, header, payload, len),
            None => Err(self.refuse_bcopy(endpoint, len)),
        }
    }

    /// The transport of an endpoint that can send a copy of `len` bytes.
    #[inline(always)]
    fn bcopy_backend(&mut self, endpoint: EndpointId, len: usize) -> Option<&mut dyn Transport> {
        let route = self.routes.get(endpoint.index())?;
        let is_allowed = route.endpoint == endpoint && len < route.bcopy_below as usize;
        // Fetching the line after this send would take it from the peer.
        self.events.reply_line = None;
        is_allowed.then(|| self.backends.at(route.interface.into()))
    }

    #[cold]
    fn refuse_bcopy(&mut self, endpoint: EndpointId, len: usize) -> Error {
        match self.ready(endpoint) {
            Ok(it) => it.refuse(Capabilities::AM_BCOPY, len, it.attributes.am.max_bcopy),
            Err(error) => error,
        }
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
        // SAFETY: the caller keeps the memory until the transport has released it.
        let payload = unsafe { Span::detach_all(payload) };
        interface.backend.am_zcopy(endpoint, id, header, prefix, payload, token)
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
        interface.backend.put_bcopy(endpoint, &[source.into()], remote)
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
        interface.backend.put_bcopy(endpoint, source, remote(key, offset, len, Access::WRITE)?)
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
        // SAFETY: the caller keeps the memory until the transport has released it.
        let source = unsafe { Span::detach_all(source) };
        interface.backend.put_zcopy(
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
        interface.backend.get(endpoint, pieces, remote, false, 0).map(drop)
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
        // SAFETY: the caller keeps the memory until the transport has released it.
        interface.backend.get(endpoint, unsafe { detach(destination) }, remote, false, token)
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
        // SAFETY: the caller keeps the memory until the transport has released it.
        interface.backend.get(endpoint, unsafe { detach(destination) }, remote, true, token)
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
        interface.backend.atomic(
            endpoint,
            op,
            width,
            Remote { key, offset, len: width.bytes() },
            token,
        )
    }

    /// Whether this endpoint's put, get and atomics can use `key`. False until it is connected.
    pub fn reaches(&mut self, endpoint: EndpointId, key: &RemoteKey) -> bool {
        self.ready(endpoint).is_ok_and(|interface| interface.backend.reaches(endpoint, key))
    }

    /// Lets the peer read `memory`, which is attached to the interface's adapter, and nothing beside
    /// it. The key works on this connection alone, and on those of `others`, which is an earlier
    /// result for the same memory. The peer may use it after any later message on this endpoint, or
    /// once a later flush has completed.
    ///
    /// Where the adapter cannot bind a window to the memory, this worker serves the peer's
    /// `get_zcopy` in its `progress`. The peer's flushes and fences do not cover such gets, and one
    /// may fail alone.
    ///
    /// The token completes, with success, when the peer's access has ended: soon after
    /// [`close_window`](Self::close_window), or when it is cancelled or the connection ends.
    ///
    /// # Safety
    ///
    /// The memory and its registration must stay valid until the token completes or is cancelled,
    /// or the endpoint is closed.
    pub unsafe fn open_window(
        &mut self,
        endpoint: EndpointId,
        memory: Span<'_>,
        others: Option<&RemoteKey>,
        token: u64,
    ) -> Result<RemoteKey> {
        let mut key = others.cloned().unwrap_or_else(|| RemoteKey::of_windows(memory));
        // SAFETY: the caller keeps the memory until the transport has released it.
        let memory = unsafe { Span::detach_all(std::slice::from_ref(&memory)) }[0];
        self.ready(endpoint)?.backend.open_window(endpoint, memory, &mut key, token).map(|()| key)
    }

    /// Starts to close a window. A read that comes too late fails, and may fail the connection.
    pub fn close_window(&mut self, endpoint: EndpointId, token: u64) {
        if let Some(entry) = self.endpoints.get(endpoint.0).filter(|entry| entry.attached) {
            self.backends.of(entry.interface).close_window(endpoint, token);
        }
    }

    /// Maps a peer's allocation into this process. The first call for a key fails with `NoResource`
    /// while the peer's async context is asked for it.
    pub fn map(&mut self, endpoint: EndpointId, key: &RemoteKey) -> Result<Mapping> {
        self.ready(endpoint)?.backend.map(endpoint, key)
    }

    /// The allocation, if [`map`](Self::map) would give it now. This never asks the peer.
    pub fn mapped(&mut self, endpoint: EndpointId, key: &RemoteKey) -> Option<Mapping> {
        self.ready(endpoint).ok()?.backend.mapped(endpoint, key).cloned()
    }

    /// Wakes the peer's worker if it sleeps, so that it sees earlier puts, and stores through a mapping.
    #[inline]
    pub fn wake_peer(&mut self, endpoint: EndpointId) -> Result<()> {
        self.ready(endpoint)?.backend.wake_peer(endpoint);
        Ok(())
    }

    /// Completes once the endpoint's earlier puts and atomics are in the target's memory, its gets
    /// are done, and the peer's host has its messages. Messages need no `progress` of the peer's.
    pub fn flush(&mut self, endpoint: EndpointId, token: u64) -> Result<Posted> {
        if matches!(self.endpoint(endpoint)?.state, State::Connecting | State::Unbound) {
            return Ok(Posted::Done(0));
        }
        self.ready(endpoint)?.backend.flush(endpoint, token)
    }

    /// Makes the endpoint's earlier operations take effect before its later ones.
    pub fn fence(&mut self, endpoint: EndpointId) -> Result<()> {
        if matches!(self.endpoint(endpoint)?.state, State::Connecting | State::Unbound) {
            return Ok(());
        }
        self.ready(endpoint)?.backend.fence(endpoint)
    }

    /// Lets the transport stage the operations that follow, until [`end_batch`](Self::end_batch).
    /// `progress`, `flush` and `arm` post what is staged too.
    pub fn begin_batch(&mut self, endpoint: EndpointId) -> Result<()> {
        self.ready(endpoint)?.backend.batch(endpoint, true)
    }

    /// Posts the staged operations with one doorbell.
    pub fn end_batch(&mut self, endpoint: EndpointId) -> Result<()> {
        self.ready(endpoint)?.backend.batch(endpoint, false)
    }

    /// Releases an operation's buffers now, without the peer's help. Unless it has completed
    /// already, it completes with [`Status::Canceled`], and may or may not take effect. On an
    /// adapter this fails the connection, so it first waits until the copied operations have left.
    pub fn cancel(&mut self, endpoint: EndpointId, token: u64) {
        self.wake_sleepers();
        if let Some(entry) = self.endpoints.get(endpoint.0).filter(|entry| entry.attached) {
            self.backends.of(entry.interface).cancel(endpoint, token, &mut self.events);
        }
    }

    /// Cancels a get if it waits for the peer's progress, as one through a [window](Self::open_window)
    /// may. Other such gets fail with it, but the connection goes on. Any other operation is left alone.
    pub fn recall(&mut self, endpoint: EndpointId, token: u64) {
        self.wake_sleepers();
        if let Some(entry) = self.endpoints.get(endpoint.0).filter(|entry| entry.attached) {
            self.backends.of(entry.interface).recall(endpoint, token, &mut self.events);
        }
    }

    /// The interface of an endpoint that can send.
    #[inline(always)]
    fn ready(&mut self, endpoint: EndpointId) -> Result<Ready<'_>> {
        let route = self.routes.get(endpoint.index());
        let route = route.filter(|route| route.endpoint == endpoint && route.bcopy_below > 0);
        match route.and_then(|route| Some((route, self.interfaces.at_mut(route.interface.into())?)))
        {
            Some((route, interface)) => {
                Ok(Ready { interface, backend: self.backends.at(route.interface.into()) })
            }
            None => Err(refusal(self.endpoints.get(endpoint.0))),
        }
    }
}

/// An interface and its transport.
struct Ready<'a> {
    interface: &'a Interface,
    backend: &'a mut dyn Transport,
}

impl std::ops::Deref for Ready<'_> {
    type Target = Interface;

    #[inline(always)]
    fn deref(&self) -> &Interface {
        self.interface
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
#[inline(always)]
fn host_len<'a>(pieces: impl Iterator<Item = Span<'a>>) -> Result<usize> {
    let mut sum = 0_usize;
    for piece in pieces {
        piece.require_host()?;
        sum = sum.saturating_add(piece.len());
    }
    Ok(sum)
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
