//! The spans and events themselves, and the names that they give messages.

use std::fmt;

use rucx_ucs::unwind::contain;
use rucx_ucs::{Error, log};
use rustc_hash::FxHashMap;
use tracing::debug_span;
use tracing::field::{Empty, display};

use crate::endpoint::state::Endpoint;
use crate::ids::{EndpointId, MessageId, RequestId};
use crate::request::record::Role;
use crate::wire;

/// A message's id in trace events. It is not sent: both sides derive it from their counters.
#[derive(Clone, Copy)]
pub(crate) struct Name {
    /// The low bits of the workers' ids, and of the ordinal of the sender's endpoint.
    from: u32,
    to: u32,
    endpoint: u16,
    number: u64,
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:08x}-{:08x}.{}.{}", self.from, self.to, self.endpoint, self.number)
    }
}

/// What the events say of a message besides its name.
#[derive(Clone, Copy)]
pub(crate) struct Envelope {
    pub(crate) is_tagged: bool,
    pub(crate) word: u64,
    pub(crate) len: usize,
    pub(crate) is_rndv: bool,
}

impl Envelope {
    fn log(self, what: &str, name: Option<Name>, request: RequestId) {
        let active: wire::ActiveWord = zerocopy::transmute!(self.word);
        log!(
            trace,
            id = name.map(display),
            request = (request != RequestId::NONE).then(|| request.to_bits()),
            tag = self.is_tagged.then_some(self.word),
            handler = (!self.is_tagged).then_some(active.id),
            len = self.len,
            rendezvous = self.is_rndv.then_some(true),
            "{what}"
        );
    }
}

/// A `tracing` span that contains the panics of its subscriber.
struct Span(Option<tracing::Span>);

impl Span {
    const NONE: Self = Self(None);

    /// `None` if no subscriber wants it.
    #[inline]
    fn open(make: impl FnOnce() -> tracing::Span) -> Option<Self> {
        contain(|| Some(make()).filter(|span| !span.is_disabled()))?.map(|span| Self(Some(span)))
    }

    fn id(&self) -> Option<tracing::Id> {
        self.0.as_ref()?.id()
    }

    fn close(self, outcome: &dyn fmt::Display) {
        contain(|| self.0.as_ref().map(|span| span.record("outcome", display(outcome))));
    }
}

impl Drop for Span {
    fn drop(&mut self) {
        contain(|| drop(self.0.take()));
    }
}

struct Followed {
    name: Option<Name>,
    span: Span,
}

/// What a worker is tracing. It is all empty while no subscriber listens.
pub(crate) struct Traces {
    worker: u64,
    wireups: FxHashMap<EndpointId, Span>,
    requests: FxHashMap<RequestId, Followed>,
    /// The names of kept messages, by their index. An entry stays until its index is used again.
    kept: Vec<Option<(MessageId, Name)>>,
}

impl Traces {
    pub(crate) fn new(worker: u64) -> Self {
        let (wireups, requests, kept) = Default::default();
        Self { worker, wireups, requests, kept }
    }

    pub(crate) fn begin_wireup(&mut self, endpoint: EndpointId, peer: u64) {
        if !self.wireups.contains_key(&endpoint) {
            let span = Span::open(|| debug_span!("wire-up", peer, outcome = Empty));
            self.wireups.extend(span.map(|span| (endpoint, span)));
        }
    }

    /// The outcome is the transport or the error.
    pub(crate) fn end_wireup(&mut self, endpoint: EndpointId, outcome: &dyn fmt::Display) {
        self.wireups.remove(&endpoint).into_iter().for_each(|span| span.close(outcome));
    }

    #[inline]
    pub(crate) fn begin_flush(&mut self, request: RequestId, peer: u64) {
        let bits = request.to_bits();
        if let Some(span) =
            Span::open(|| debug_span!("flush", peer, request = bits, outcome = Empty))
        {
            self.follow(request).span = span;
            self.step(request, "flush posted");
        }
    }

    pub(crate) fn begin_rendezvous(&mut self, request: RequestId, side: &str, len: usize) {
        let id = || self.requests.get(&request).and_then(|it| it.name).map(display);
        if let Some(span) =
            Span::open(|| debug_span!("rendezvous", side, len, id = id(), outcome = Empty))
        {
            self.follow(request).span = span;
        }
    }

    /// A send has joined its endpoint's queue, and has no name until it leaves.
    #[cold]
    pub(crate) fn queued(&mut self, request: RequestId, envelope: Envelope) {
        self.follow(request);
        envelope.log("queued", None, request);
    }

    /// The endpoint has counted a message whose first fragment has left. With no request it is over.
    #[cold]
    pub(crate) fn sent(&mut self, endpoint: &Endpoint, request: RequestId, envelope: Envelope) {
        let name = Name {
            from: self.worker as u32,
            to: endpoint.peer_worker as u32,
            endpoint: endpoint.pairing.ordinal as u16,
            number: endpoint.counters.messages_sent,
        };
        envelope.log("sent", Some(name), request);
        match request {
            RequestId::NONE => log!(trace, id = %name, "send completed"),
            _ => self.follow(request).name = Some(name),
        }
    }

    /// The endpoint has counted a message whose first fragment has arrived.
    #[cold]
    pub(crate) fn arrived(&self, endpoint: &Endpoint, envelope: Envelope) -> Name {
        let name = Name {
            from: endpoint.peer_worker as u32,
            to: self.worker as u32,
            endpoint: endpoint.pairing.peer_ordinal() as u16,
            number: endpoint.counters.messages_received,
        };
        envelope.log("arrived", Some(name), RequestId::NONE);
        name
    }

    #[cold]
    pub(crate) fn keep(&mut self, message: MessageId, name: Name) {
        self.kept.resize(self.kept.len().max(message.index() + 1), None);
        self.kept[message.index()] = Some((message, name));
        log!(trace, id = %name, "stored as unexpected");
    }

    /// Zero unless a traced message has been kept.
    #[inline(always)]
    pub(crate) fn kept_bound(&self) -> usize {
        self.kept.len()
    }

    #[inline]
    pub(crate) fn name_of(&self, message: MessageId) -> Option<Name> {
        self.kept.get(message.index())?.filter(|it| it.0 == message).map(|it| it.1)
    }

    #[cold]
    pub(crate) fn matched(&mut self, request: RequestId, name: Name) {
        self.follow(request).name = Some(name);
        self.step(request, "matched");
    }

    /// A receive has taken a kept message within its call.
    #[cold]
    pub(crate) fn received(name: Name, error: Option<&Error>) {
        log!(trace, id = %name, error = error.map(display), "receive completed");
    }

    #[inline]
    pub(crate) fn step(&self, request: RequestId, what: &str) {
        if self.follows_requests() {
            self.requests.get(&request).into_iter().for_each(|it| it.log(request, what, None));
        }
    }

    #[inline(always)]
    pub(crate) fn follows_requests(&self) -> bool {
        !self.requests.is_empty()
    }

    #[cold]
    pub(crate) fn complete(&mut self, request: RequestId, role: Role, error: Option<&Error>) {
        if let Some(followed) = self.requests.remove(&request) {
            let what = match role {
                Role::Recv => "receive completed",
                Role::Flush => "flush completed",
                _ => "send completed",
            };
            followed.log(request, what, error);
            followed.span.close(error.map_or(&"ok", |error| error));
        }
    }

    fn follow(&mut self, request: RequestId) -> &mut Followed {
        self.requests.entry(request).or_insert(Followed { name: None, span: Span::NONE })
    }
}

impl Followed {
    #[cold]
    fn log(&self, request: RequestId, what: &str, error: Option<&Error>) {
        let (id, request, error) = (self.name.map(display), request.to_bits(), error.map(display));
        log!(trace, parent: self.span.id(), id, request, error, "{what}");
    }
}
