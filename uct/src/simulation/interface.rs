//! The transport of a simulated host.

use rucx_ucs::{Error, Result, Status};

use super::connection::{End, Item, Message, Report, join};
use super::state::{SimLink, State, reset};
use super::{Network, Style};
use crate::link::Opaque;
use crate::sync::lock;
use crate::transport::{Arrival, Events, PerEndpoint, Pieces, Remote, Transport};
use crate::{Directions, EndpointId, Event, Handoff, MemoryKind, Posted, RemoteKey, Span, SpanMut};

pub(super) struct SimInterface {
    network: Network,
    connections: PerEndpoint<Connection>,
    current: Option<Message>,
    /// The messages that this round may still deliver.
    budget: u32,
}

struct Connection {
    link: SimLink,
    stream: Option<Stream>,
    /// Why the link has ended.
    link_error: Option<Error>,
}

/// The rest of a streamed message, on its way to a destination.
struct Stream {
    message: Message,
    position: usize,
    /// What has not been filled yet.
    destination: Pieces,
    token: u64,
}

impl Stream {
    /// Stores up to `most` more bytes.
    fn advance(&mut self, most: usize) {
        let end = self.message.arriving.min(self.position + most);
        while self.position < end && !self.destination.is_empty() {
            let mut piece = self.destination.remove(0);
            let len = piece.len().min(end - self.position);
            let bytes = &self.message.bytes[self.position..][..len];
            piece.copy_from(bytes.into()).expect("the piece has room");
            self.position += len;
            let rest = piece.len() - len;
            self.destination.insert_many(0, piece.get(len, rest).filter(|_| rest > 0));
        }
    }

    fn is_stuck(&self) -> bool {
        self.position == self.message.arriving
    }
}

impl Connection {
    fn can_deliver(&self, end: &End) -> bool {
        self.stream.is_none() && !end.inbox.is_empty()
    }

    /// Whether the link has ended, and all that will ever arrive has been delivered.
    fn is_drained(&self, end: &End) -> bool {
        self.link_error.is_some()
            && end.has_peer_stopped
            && self.stream.as_ref().map_or(end.inbox.is_empty(), Stream::is_stuck)
    }

    fn has_work(&self, end: &End) -> bool {
        !end.reports.is_empty()
            || self.stream.as_ref().is_some_and(|stream| !stream.is_stuck())
            || self.can_deliver(end)
            || self.is_drained(end)
    }
}

impl SimInterface {
    pub(super) fn new(network: Network) -> Self {
        Self { network, connections: PerEndpoint::default(), current: None, budget: 0 }
    }

    /// Sends an item if there is room, and opens its operation if it has a token.
    fn post(
        &mut self,
        endpoint: EndpointId,
        item: Item,
        operation: Option<(u64, Pieces)>,
    ) -> Result<Handoff> {
        let (index, state) =
            (self.connections.require(endpoint)?.link.end, &mut *lock(&self.network.0));
        let is_unlucky = state.rng.u8(..100) < state.options.refusal_percent;
        if !matches!(item, Item::Flush(_)) && (is_unlucky || !state.has_room(index)) {
            state.ends[index].was_refused = true;
            state.note(format_args!("  end {index} refuses"));
            return Err(Status::NoResource.into());
        }
        if let Item::Message(message) | Item::Zcopy(message, ..) = &item {
            let Message { id, header, bytes, .. } = message;
            state.note(format_args!("  end {index} sends {id}, {header:#x}, {} B", bytes.len()));
            state.ends[index].undelivered_messages += 1;
        }
        let (is_ring, end) = (state.options.style == Style::Ring, &mut state.ends[index]);
        end.operations.extend(operation);
        end.has_unflushed_puts |= matches!(item, Item::Put { .. });
        if matches!(item, Item::Zcopy(..)) || !end.queue.is_empty() || !is_ring && state.rng.bool()
        {
            let is_counted = matches!(item, Item::Message(_));
            end.queue.push_back((item, is_counted));
            return Ok(Handoff::Queued);
        }
        end.send(item);
        if is_ring {
            state.carry(index);
        }
        Ok(Handoff::Done)
    }
}

fn report(endpoint: EndpointId, end: &mut End, events: &mut Events) {
    for report in end.reports.drain(..) {
        events.push(match report {
            Report::Sent => Event::Sent { endpoint, count: 1 },
            Report::Completed(token, result) => Event::Completed { token, result },
            Report::Writable => Event::Writable { endpoint },
        });
    }
}

impl Transport for SimInterface {
    fn notice(&mut self, endpoint: EndpointId, link: Opaque, _: &mut Events) {
        let link = *link.downcast().expect("the only notice is the link");
        self.connections.insert(endpoint, Connection { link, stream: None, link_error: None });
    }

    fn peer_gone(&mut self, endpoint: EndpointId, error: Error, _: &mut Events) {
        if let Some(connection) = self.connections.get_mut(endpoint) {
            connection.link_error = Some(error);
        }
    }

    fn has_undelivered(&mut self, endpoint: EndpointId) -> bool {
        (self.connections.get_mut(endpoint))
            .is_some_and(|it| lock(&self.network.0).ends[it.link.end].undelivered_messages > 0)
    }

    fn close(&mut self, endpoint: EndpointId, cause: &Error, events: &mut Events) {
        let Some(connection) = self.connections.remove(endpoint) else { return };
        let (index, mut state) = (connection.link.end, lock(&self.network.0));
        report(endpoint, &mut state.ends[index], events);
        let tokens = state.ends[index].operations.drain(..).map(|operation| operation.0);
        for token in tokens.chain(connection.stream.as_ref().map(|stream| stream.token)) {
            events.complete(token, Err(cause.clone()));
        }
        state.close(index, (cause.status() != Status::Canceled).then(reset));
    }

    fn progress(&mut self, _: Directions, events: &mut Events) -> bool {
        let (State { ends, rng, .. }, mut has_work) = (&mut *lock(&self.network.0), false);
        for (endpoint, connection) in self.connections.iter_mut() {
            let end = &mut ends[connection.link.end];
            if !connection.has_work(end) {
                continue;
            }
            (has_work, self.budget) = (true, 1 << rng.u32(..5));
            report(endpoint, end, events);
            if let Some(stream) = &mut connection.stream {
                stream.advance(rng.usize(1..=stream.message.bytes.len()));
            }
            if let Some(stream) = connection.stream.take_if(|it| it.destination.is_empty()) {
                events.complete(stream.token, Ok(0));
            }
            if let Some(error) =
                connection.link_error.as_ref().filter(|_| connection.is_drained(end))
            {
                events.down(endpoint, if end.was_cut_late { reset() } else { error.clone() });
            }
        }
        has_work
    }

    fn next_message(&mut self, events: &mut Events) {
        let state = &mut *lock(&self.network.0);
        let ready =
            self.connections.iter_mut().filter(|(_, it)| it.can_deliver(&state.ends[it.link.end]));
        let ready: Vec<_> = ready.map(|(endpoint, it)| (endpoint, it.link.end)).collect();
        let Some((endpoint, index)) = state.rng.choice(ready).filter(|_| self.budget > 0) else {
            return;
        };
        self.budget -= 1;
        self.current = state.ends[index].inbox.pop_front();
        if let Some(&Message { id, header, ref bytes, resident, .. }) = self.current.as_ref() {
            state.note(format_args!("  end {index} delivers {id}, {header:#x}"));
            let (len, resident) = (bytes.len(), bytes[..resident].into());
            events.present(Arrival { endpoint, id, header, len, resident });
        }
    }

    fn receive_rest(
        &mut self,
        endpoint: EndpointId,
        destination: Pieces,
        token: u64,
    ) -> Result<Posted> {
        let message = self.current.take().ok_or(Status::NoMessage)?;
        let stream = Stream { position: message.resident, message, destination, token };
        self.connections.require(endpoint)?.stream = Some(stream);
        Ok(Posted::InProgress)
    }

    fn redirect_rest(&mut self, endpoint: EndpointId, token: u64, destination: SpanMut<'static>) {
        let stream = self.connections.get_mut(endpoint).and_then(|it| it.stream.as_mut());
        if let Some(stream) = stream.filter(|stream| stream.token == token) {
            let (len, rest) =
                (destination.len(), stream.destination.iter().map(SpanMut::len).sum());
            stream.destination = destination.get(len - rest, rest).into_iter().collect();
        }
    }

    fn arm(&mut self, _: &mut Events) -> Result<bool> {
        let state = lock(&self.network.0);
        Ok(!self.connections.iter_mut().any(|(_, it)| it.has_work(&state.ends[it.link.end])))
    }

    fn am_bcopy(
        &mut self,
        endpoint: EndpointId,
        id: u8,
        header: u64,
        payload: &[Span<'_>],
        _: usize,
    ) -> Result<Handoff> {
        self.post(endpoint, Item::Message(Message::new(id, header, payload)), None)
    }

    fn am_zcopy(
        &mut self,
        endpoint: EndpointId,
        id: u8,
        header: u64,
        prefix: &[u8],
        payload: &[Span<'static>],
        token: u64,
    ) -> Result<Posted> {
        let item = Item::Zcopy(Message::new(id, header, &[prefix.into()]), payload.to_vec(), token);
        self.post(endpoint, item, Some((token, Pieces::new()))).map(|_| Posted::InProgress)
    }

    fn put_bcopy(
        &mut self,
        endpoint: EndpointId,
        source: &[Span<'_>],
        remote: Remote<'_>,
    ) -> Result<()> {
        let item =
            Item::Put { region: remote.key.id(), offset: remote.offset, bytes: join(source) };
        self.post(endpoint, item, None).map(drop)
    }

    fn get(
        &mut self,
        endpoint: EndpointId,
        destination: Pieces,
        Remote { key, offset, len }: Remote<'_>,
        _: bool,
        token: u64,
    ) -> Result<Posted> {
        let item = Item::Get { region: key.id(), offset, len, token };
        self.post(endpoint, item, Some((token, destination))).map(|_| Posted::InProgress)
    }

    fn reaches(&mut self, _: EndpointId, key: &RemoteKey) -> bool {
        self.network.options().style == Style::Adapter && key.kind() == MemoryKind::Host
    }

    fn flush(&mut self, endpoint: EndpointId, token: u64) -> Result<Posted> {
        let index = self.connections.require(endpoint)?.link.end;
        let is_settled = {
            let end = &mut lock(&self.network.0).ends[index];
            !std::mem::take(&mut end.has_unflushed_puts)
                && end.undelivered_messages == 0
                && end.operations.is_empty()
        };
        if is_settled {
            return Ok(Posted::Done(0));
        }
        self.post(endpoint, Item::Flush(token), Some((token, Pieces::new())))?;
        Ok(Posted::InProgress)
    }

    fn cancel(&mut self, endpoint: EndpointId, token: u64, events: &mut Events) {
        let Some(connection) = self.connections.get_mut(endpoint) else { return };
        let State { ends, rng, .. } = &mut *lock(&self.network.0);
        let end = &mut ends[connection.link.end];
        let is_it = |(item, _): &(Item, bool)| matches!(item, Item::Zcopy(.., it) if *it == token);
        if let Some(index) = end.queue.iter().position(is_it) {
            end.withdraw(index, rng.bool());
        }
        if connection.stream.take_if(|stream| stream.token == token).is_some() {
            events.complete(token, Err(Status::Canceled.into()));
        }
        end.complete(token, Err(Status::Canceled.into()));
    }
}
