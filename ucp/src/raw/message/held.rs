//! Messages that the worker keeps until the application takes them, and what they cost their senders.

use std::ptr::NonNull;

use rucx_ucs::table::Table;
use rucx_ucs::{Error, Result, Status};
use rucx_uct::{MemoryKind, RemoteKey, Span, SpanMut};
use rustc_hash::FxHashMap;

use super::endpoint::Claim;
use super::pieces::Piece;
use super::pump::Control;
use super::roster::Roster;
use super::unmatched::Unmatched;
use super::{Core, Data, EndpointId, MessageId, MessageInfo, Net, Receipt, RequestId, State, wire};
use crate::WorkerOptions;
use crate::credit::{Budget, ENVELOPE};
use crate::pool::{self, Block, Pool};

/// A tagged message up to this length lies in its record.
const INLINE: usize = 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    Tagged,
    Active,
    Stream,
}

/// Where a message's data is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Presence {
    Arriving,
    Here,
    /// With the sender.
    Offered,
    /// It was with the sender, and has been asked for.
    Pulled,
}

enum Body {
    Inline([u8; INLINE]),
    /// The header, the headroom, and then the data at this offset.
    Block(Block, usize),
    /// A filler has the block, which is this large.
    Unfilled(usize),
}

pub(super) struct Held {
    pub(super) endpoint: EndpointId,
    pub(super) class: Class,
    pub(super) presence: Presence,
    pub(super) header_len: u32,
    pub(super) word: u64,
    pub(super) len: usize,
    /// The bytes at its end that a cancelled receive had no room for.
    pub(super) cut: usize,
    pub(super) receipt: Receipt,
    /// Of an active message that was offered: the message that has its data by now.
    pub(super) copy: MessageId,
    /// The sender's request, while that waits for the match.
    pub(super) sender: u64,
    /// The receive that matched it while it was arriving.
    pub(super) receiver: RequestId,
    /// Where the sender lets its data be read.
    pub(super) source: Option<Box<(RemoteKey, u64)>>,
    body: Body,
}

impl Held {
    /// A record with no room for bytes yet; [`State::hold`] adds that.
    #[inline(always)]
    pub(super) fn new(endpoint: EndpointId, class: Class, word: u64, len: usize) -> Self {
        let (presence, receiver, body) =
            (Presence::Here, RequestId::NONE, Body::Inline([0; INLINE]));
        Self {
            endpoint,
            class,
            presence,
            header_len: 0,
            word,
            len,
            cut: 0,
            receipt: Receipt::NONE,
            copy: MessageId::NONE,
            sender: 0,
            receiver,
            source: None,
            body,
        }
    }

    #[inline(always)]
    fn data_len(&self) -> usize {
        if matches!(self.presence, Presence::Arriving | Presence::Here) { self.len } else { 0 }
    }

    #[inline(always)]
    fn cost(&self) -> usize {
        match &self.body {
            Body::Inline(_) => ENVELOPE,
            Body::Block(block, _) => ENVELOPE + block.capacity(),
            Body::Unfilled(capacity) => ENVELOPE + capacity,
        }
    }

    /// The room for the data that came with the message. It is filled once the message is `Here`.
    #[inline(always)]
    pub(super) fn data(&mut self) -> SpanMut<'_> {
        let len = self.data_len();
        match &mut self.body {
            Body::Inline(bytes) => (&mut bytes[..len]).into(),
            // SAFETY: `hold` sized the block for this, and `consume` keeps the range within it.
            Body::Block(block, offset) => unsafe {
                SpanMut::from_raw_parts(block.as_ptr().add(*offset), len, MemoryKind::Host)
            },
            Body::Unfilled(_) => (&mut [][..]).into(),
        }
    }

    /// Stores the bytes at `position` of the header and the data, taken as one run.
    pub(super) fn fill(&mut self, position: usize, bytes: Span<'_>) -> Result<()> {
        let header_len = self.header_len as usize;
        let in_header = header_len.saturating_sub(position).min(bytes.len());
        if let (Body::Block(block, _), 1..) = (&self.body, in_header) {
            // SAFETY: `hold` put room for the header at the start of the block.
            let header =
                unsafe { SpanMut::from_raw_parts(block.as_ptr(), header_len, MemoryKind::Host) };
            header.slice(position, in_header)?.copy_from(bytes.slice(0, in_header)?)?;
        }
        let rest = bytes.slice(in_header, bytes.len() - in_header)?;
        self.data().slice(position.saturating_sub(header_len), rest.len())?.copy_from(rest)
    }

    /// Drops the first `count` bytes of a piece of a stream.
    pub(super) fn consume(&mut self, count: usize) {
        if let Body::Block(_, offset) = &mut self.body {
            *offset += count.min(self.len);
            self.len -= count.min(self.len);
            self.receipt = self.receipt.advanced(count);
        }
    }
}

pub(super) struct Store {
    pub(super) messages: Table<Held>,
    /// The messages whose senders wait for the match.
    awaiting_by_endpoint: Roster,
    pub(super) budget: Budget,
    pub(super) pool: Pool,
    /// The block of each filler. A message can so be freed while its data is arriving.
    filling: FxHashMap<RequestId, Block>,
    headroom: usize,
    alignment: usize,
    /// Where there is no limit: the amount that is worth a warning.
    warn_at: usize,
}

impl Store {
    pub(super) fn new(limit: usize, options: &WorkerOptions) -> Result<Self> {
        let (headroom, alignment) = (options.headroom, options.alignment.max(pool::ALIGNMENT));
        if !(options.alignment == 0 || options.alignment.is_power_of_two())
            || alignment.max(headroom) > 1 << 20
        {
            let cause =
                "the alignment must be a power of two, and it and the headroom at most 1 MiB";
            return Err(Error::new(Status::InvalidParam, cause));
        }
        let (limit, warn_at) =
            if options.unbounded { (usize::MAX, limit) } else { (limit, usize::MAX) };
        Ok(Self {
            messages: Table::default(),
            awaiting_by_endpoint: Roster::default(),
            budget: Budget::new(limit),
            pool: Pool::default(),
            filling: FxHashMap::default(),
            headroom,
            alignment,
            warn_at,
        })
    }

    /// The messages of an endpoint whose senders wait for the match, and that `wanted` accepts.
    pub(super) fn awaiting_match(
        &mut self,
        endpoint: EndpointId,
        wanted: impl Fn(&Held) -> bool,
    ) -> Vec<MessageId> {
        let all = self.awaiting_by_endpoint.collect(endpoint.index(), |index| {
            self.messages
                .at(index)
                .filter(|(_, held)| held.endpoint == endpoint && held.sender != 0)
        });
        all.into_iter().filter(|(_, held)| wanted(held)).map(|(id, _)| MessageId(id)).collect()
    }

    /// Moves the block of a filler that has ended to its message, if that is still held.
    pub(super) fn take_filled(&mut self, filler: RequestId, id: MessageId) -> Option<&Held> {
        let (block, held) = (self.filling.remove(&filler)?, self.messages.get_mut(id.0)?);
        (held.body, held.presence) = (Body::Block(block, 0), Presence::Here);
        Some(held)
    }

    #[inline(never)]
    fn make_room(&mut self, held: &Held) -> Result<Body> {
        let (len, most) = (held.data_len(), self.budget.largest_message());
        // A long piece of a stream is one that a cancelled read has put back.
        if len > most && held.class != Class::Stream {
            let cause = format!(
                "the peer sent {len} bytes eagerly, and RUCX_UNEXPECTED_LIMIT allows {most}"
            );
            return Err(Error::new(Status::ExceedsLimit, cause));
        }
        if held.class == Class::Tagged {
            return Ok(Body::Block(self.pool.take(len)?, 0));
        }
        let (block, offset) = self.take_block(held.header_len, len)?;
        Ok(Body::Block(block, offset))
    }

    /// A block for a header, the headroom and data, and the offset of the data.
    #[inline(always)]
    fn take_block(&mut self, header_len: u32, len: usize) -> Result<(Block, usize)> {
        let front = (header_len as usize + self.headroom).next_multiple_of(pool::ALIGNMENT);
        let block = self.pool.take(front + self.alignment - pool::ALIGNMENT + len)?;
        let padding = (block.as_ptr().addr() + front).wrapping_neg() & (self.alignment - 1);
        Ok((block, front + padding))
    }
}

impl Core {
    /// Describes a message that the worker holds.
    #[inline(always)]
    pub fn message(&self, id: MessageId) -> Result<MessageInfo> {
        let held = self.state.store.messages.get(id.0).ok_or_else(gone)?;
        let (header, headroom_end) = match &held.body {
            Body::Block(block, offset) => (block.as_ptr(), block.as_ptr().wrapping_add(*offset)),
            Body::Inline(_) | Body::Unfilled(_) => Default::default(),
        };
        let header = NonNull::new(header).unwrap_or(NonNull::dangling());
        let headroom_end = NonNull::new(headroom_end).unwrap_or(NonNull::dangling());
        let word: wire::ActiveWord = zerocopy::transmute!(held.word);
        Ok(MessageInfo {
            endpoint: held.endpoint,
            flags: if held.class == Class::Active { word.flags } else { 0 },
            header,
            header_len: held.header_len as usize,
            data: (held.presence == Presence::Here && held.class != Class::Tagged)
                .then_some(headroom_end),
            len: held.len + held.cut,
            headroom_end,
        })
    }

    /// Frees a message. If its send waits for a receive, that fails with `status`.
    pub fn refuse_message(&mut self, id: MessageId, status: Status) {
        self.state.refuse_message(&mut self.net, id, status);
    }

    /// Frees a message. If its data has not been received, it is dropped and its send succeeds.
    #[inline]
    pub fn release_message(&mut self, id: MessageId) {
        match self.state.store.messages.get(id.0) {
            Some(Held { class: Class::Active, sender: 0, receiver: RequestId::NONE, .. }) => {
                self.state.free_message(id)
            }
            _ => self.release_awaited(id),
        }
    }

    /// Releases a message that a sender, a receive or the matcher may know of.
    #[inline(never)]
    fn release_awaited(&mut self, id: MessageId) {
        let Some(held) =
            self.state.store.messages.get(id.0).filter(|held| held.receiver == RequestId::NONE)
        else {
            return;
        };
        let answer = match held.presence {
            _ if held.sender == 0 => None,
            Presence::Offered => {
                Some(Control::new(wire::PULL, held.sender, &wire::Pull::default()))
            }
            _ => Some(Control::reply(held.sender, Status::Ok, 0)),
        };
        if let Some(answer) = answer {
            self.state.tell(&mut self.net, held.endpoint, answer);
        }
        self.state.unexpected.remove(id.0);
        self.state.free_message(id);
    }
}

#[cold]
pub(super) fn gone() -> Error {
    Error::new(Status::NoElem, "the message has been received or released already")
}

impl State {
    /// Makes room for a message's bytes, and counts it against the budget.
    #[inline(always)]
    pub(super) fn hold(&mut self, mut held: Held) -> Result<(MessageId, &mut Held)> {
        if held.class != Class::Tagged || held.data_len() > INLINE {
            held.body = self.store.make_room(&held)?;
        }
        let endpoint = self.endpoints.get_mut(held.endpoint.0).ok_or(Status::NotConnected)?;
        self.store.budget.hold(Some(&mut endpoint.account), held.cost());
        if held.sender != 0 && held.class == Class::Tagged && endpoint.standoff.note_offer()
            || endpoint.unmatched != Unmatched::Keep
        {
            self.schedule(held.endpoint);
        }
        let (owner, awaits_match) = (held.endpoint, held.sender != 0);
        let id = MessageId(self.store.messages.insert(held));
        if awaits_match {
            self.store.awaiting_by_endpoint.assign(id.index(), owner.index());
        }
        Ok((id, self.store.messages.get_mut(id.0).ok_or(Status::NoElem)?))
    }

    /// Keeps a message that a receive has given back, whose endpoint may be gone.
    pub(super) fn hold_restored(&mut self, mut held: Held, block: Option<Block>) -> MessageId {
        if let Some(block) = block {
            held.body = Body::Block(block, 0);
        }
        let account = self.endpoints.get_mut(held.endpoint.0).map(|it| &mut it.account);
        self.store.budget.hold(account, held.cost());
        MessageId(self.store.messages.insert(held))
    }

    /// Keeps a message whose data `filler` takes in, and returns the buffer for that request.
    pub(super) fn hold_unfilled(
        &mut self,
        mut held: Held,
        filler: RequestId,
        block: Block,
    ) -> (MessageId, Data) {
        assert!(held.len <= block.capacity(), "the block was taken for this message");
        // SAFETY: the range is within the block, which stays in `filling` until the filler has ended.
        let room = unsafe { Data::host(block.as_ptr(), held.len) };
        (held.presence, held.body) = (Presence::Arriving, Body::Unfilled(block.capacity()));
        self.store.filling.insert(filler, block);
        (self.hold_restored(held, None), room)
    }

    /// Frees a message that no receive has. A send that waits for the match fails with `status`.
    pub(super) fn refuse_message(&mut self, net: &mut Net, id: MessageId, status: Status) {
        let held = self.store.messages.get(id.0).filter(|held| held.receiver == RequestId::NONE);
        let Some(&Held { endpoint, sender, .. }) = held else { return };
        if sender != 0 {
            self.tell(net, endpoint, Control::reply(sender, status, 0));
        }
        self.unexpected.remove(id.0);
        self.free_message(id);
    }

    /// Frees a message that has been received, unless the receive still waits for its data.
    #[inline(always)]
    pub(super) fn free_unless_awaited(&mut self, id: MessageId) {
        if self.store.messages.get(id.0).is_some_and(|held| held.receiver == RequestId::NONE) {
            self.free_message(id);
        }
    }

    #[cold]
    #[inline(never)]
    fn free_copy(&mut self, id: MessageId) {
        self.free_message(id);
    }

    /// Accounts for and keeps a whole active message, unless that takes more than a copy.
    #[inline(always)]
    pub(super) fn try_hold_active(
        &mut self,
        id: EndpointId,
        word: u64,
        header_len: u32,
        payload: Span<'_>,
    ) -> Option<MessageId> {
        let len = payload.len().checked_sub(header_len as usize)?;
        let (header, data) =
            (payload.part(0, header_len as usize), payload.part(header_len as usize, len));
        let (store, endpoint) = (&mut self.store, self.endpoints.get_mut(id.0)?);
        let (block, offset) = store.take_block(header_len, len).ok()?;
        if endpoint.unmatched != Unmatched::Keep || !endpoint.try_admit(payload.len(), len) {
            store.pool.give(block);
            return None;
        }
        for (bytes, at) in [(header, 0), (data, offset)] {
            // SAFETY: the block has room for the header at its start, and for the data at `offset`.
            let mut room = unsafe {
                SpanMut::from_raw_parts(block.as_ptr().add(at), bytes.len(), MemoryKind::Host)
            };
            assert!(room.try_copy_from(bytes), "a payload is in host memory");
        }
        store.budget.hold(Some(&mut endpoint.account), ENVELOPE + block.capacity());
        let held = Held {
            header_len,
            body: Body::Block(block, offset),
            ..Held::new(id, Class::Active, word, len)
        };
        Some(MessageId(store.messages.insert(held)))
    }

    #[inline(always)]
    pub(super) fn free_message(&mut self, id: MessageId) {
        let Some(held) = self.store.messages.remove(id.0) else { return };
        let mut endpoint = self.endpoints.get_mut(held.endpoint.0);
        self.store
            .budget
            .release(endpoint.as_mut().map(|endpoint| &mut endpoint.account), held.cost());
        if endpoint.is_some_and(|it| {
            (it.peer_has_released || it.has_ended)
                && it.claim == Claim::Unclaimed
                && !it.account.holds_messages()
                || it.claim == Claim::Closing
        }) {
            self.schedule(held.endpoint);
        }
        if !self.throttled.is_empty() {
            self.throttled.relieve(held.endpoint);
            (self.has_room, self.has_chores, self.activity) = (true, true, true);
        }
        if let Body::Block(block, _) = held.body {
            self.store.pool.give(block);
        }
        if held.copy != MessageId::NONE {
            self.free_copy(held.copy);
        }
    }

    /// Accounts for a message of `cost` bytes that has `len` bytes of data.
    #[inline(always)]
    pub(super) fn charge(
        &mut self,
        net: &mut Net,
        id: EndpointId,
        cost: usize,
        len: usize,
    ) -> Result<()> {
        let endpoint = self.endpoints.get_mut(id.0).ok_or(Status::NotConnected)?;
        if endpoint.assembly.is_some() {
            return Err(wire::violation("a message in the middle of another"));
        }
        endpoint.counters.messages_received += 1;
        endpoint.counters.bytes_received =
            endpoint.counters.bytes_received.wrapping_add(len as u64);
        if endpoint.account.charge(cost) {
            if endpoint.account.was_overdrawn(cost) {
                return Err(wire::violation("a message that it had no credit for"));
            }
            self.grant_credit(net, id);
        }
        Ok(())
    }

    #[inline(never)]
    fn grant_credit(&mut self, net: &mut Net, id: EndpointId) {
        if self.store.budget.held() > self.store.warn_at {
            rucx_ucs::log!(
                warn,
                bytes = self.store.budget.held(),
                "messages are piling up; set RUCX_UNEXPECTED_LIMIT to make senders wait"
            );
            self.store.warn_at = usize::MAX;
        }
        let peers = self.endpoints.len();
        let Some(endpoint) = self.endpoints.get_mut(id.0) else { return };
        let Some(grant) = self.store.budget.review(&mut endpoint.account, peers) else { return };
        self.throttled.tell(id, grant.pressure);
        self.tell(net, id, Control::new(wire::CREDIT, grant.bytes.into(), &(grant.pressure as u8)));
    }

    pub(super) fn review_throttled(&mut self, net: &mut Net) {
        for id in self.throttled.take_due(self.store.budget.pressure()) {
            self.grant_credit(net, id);
        }
    }

    /// Drops the unmatched offers of a peer that can no longer send their data.
    pub(super) fn drop_offers(&mut self, id: EndpointId) {
        for message in self.store.awaiting_match(id, |held| held.presence == Presence::Offered) {
            if self.unexpected.remove(message.0) {
                self.free_message(message);
            }
        }
    }
}
