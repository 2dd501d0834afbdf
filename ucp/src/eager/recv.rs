//! Receiving a message that has more than a tag and bytes: one in fragments, a synchronous one,
//! or the RTS of a rendezvous. A traced message comes this way too.
#![allow(unsafe_code)]

use rucx_ucs::{Error, Result, Status};
use rucx_uct::{Core as Uct, Span};
use zerocopy::transmute;

use super::assembly::{Assembly, Destination};
use crate::am::header::{HANDLE_AT_ONCE_FROM, MAX_HEADER};
use crate::descriptor::record::{Arrival, Class, DataState};
use crate::endpoint::close_state::Unmatched;
use crate::ids::{EndpointId, RequestId};
use crate::request::receipt::Receipt;
use crate::request::record::Stage;
use crate::rndv::source::Source;
use crate::trace::Envelope;
use crate::wire;
use crate::worker::event::Event;
use crate::worker::state::State;

const MAX_KEY: usize = 1024;
/// No buffer is longer, and sums of such lengths cannot overflow.
const MAX_LEN: usize = 1 << 56;
impl State {
    pub(crate) fn on_start(
        &mut self,
        uct: &mut Uct,
        endpoint: EndpointId,
        kind: u8,
        word: u64,
        payload: Span<'_>,
    ) -> Result<()> {
        let active: wire::ActiveWord = transmute!(word);
        let (class, header_len) = match kind {
            wire::TAG | wire::TAG_START => (Class::Tagged, 0),
            _ => (Class::Active, active.header_len as usize),
        };
        let (start, mut bytes) = match kind {
            wire::TAG | wire::ACTIVE => {
                let len = payload.len().wrapping_sub(header_len);
                (wire::Start { len, ..Default::default() }, payload)
            }
            _ => wire::split::<wire::Start>(payload)?,
        };
        let (is_rndv, key_len) = (start.is_rndv != 0, start.key_len as usize);
        if header_len > MAX_HEADER
            || start.len > MAX_LEN
            || key_len > MAX_KEY
            || is_rndv && start.sender == 0
        {
            return Err(wire::violation("a message header whose lengths are invalid"));
        }
        let mut source = None;
        if key_len > 0 {
            let key = &mut [0; MAX_KEY][..key_len];
            bytes = wire::split_into(bytes, key)?;
            source = Some(Source::unpack(&start, key)?);
        }
        let len = header_len + if is_rndv { 0 } else { start.len };
        let is_tagged = class == Class::Tagged;
        let Some(is_dialled) =
            self.charge(uct, endpoint, (len, start.len), |it| it.pairing.is_dialled())
        else {
            return Ok(());
        };
        let receipt = match is_tagged {
            true => Receipt::tagged(endpoint, is_dialled, &mut self.arrivals),
            false => Receipt::NONE,
        };
        let name = self.endpoints.get(endpoint.0).filter(|it| it.is_traced).map(|owner| {
            self.traces.arrived(owner, Envelope { is_tagged, word, len: start.len, is_rndv })
        });
        let matched = is_tagged.then(|| self.take_receive(word, endpoint)).flatten();
        let destination = if let Some(id) = matched {
            name.into_iter().for_each(|name| self.traces.matched(id, name));
            self.attach(id, endpoint, word, start.len, receipt);
            if is_rndv {
                self.begin_rendezvous(uct, id, start.sender, source);
                return Ok(());
            }
            self.acknowledge(uct, endpoint, start.sender, id);
            Destination::Receive(id)
        } else {
            let data_state = if is_rndv { DataState::AtSender } else { DataState::Arriving };
            let (header_len, len, sender) = (header_len as u32, start.len, start.sender);
            let (id, descriptor) = self.add_descriptor(Arrival {
                endpoint,
                class,
                word,
                header_len,
                len,
                data_state,
                sender,
            })?;
            (descriptor.receipt, descriptor.source) = (receipt, source.map(Box::new));
            name.into_iter().for_each(|name| self.traces.keep(id, name));
            if class == Class::Tagged {
                self.unexpected.push(id.0, word, endpoint.to_bits(), receipt.order());
            }
            Destination::RecvDescriptor(id)
        };
        self.assemble(uct, endpoint, Assembly { destination, filled: 0, len }, bytes)
    }

    /// Binds a posted receive to the message that it has matched.
    pub(crate) fn attach(
        &mut self,
        id: RequestId,
        endpoint: EndpointId,
        tag: u64,
        len: usize,
        receipt: Receipt,
    ) {
        let Some(request) = self.requests.live(id) else { return };
        (request.stage, request.word, request.len) = (Stage::Assembling, tag, len);
        request.receipt = receipt;
        if let Some(owner) = self.endpoints.get_mut(endpoint.0) {
            owner.requests += usize::from(request.endpoint == EndpointId::NONE);
            request.endpoint = endpoint;
            self.requests.list_under(endpoint, id);
        }
    }

    pub(crate) fn on_more(
        &mut self,
        uct: &mut Uct,
        endpoint: EndpointId,
        bytes: Span<'_>,
    ) -> Result<()> {
        let assembly = self.endpoints.get(endpoint.0).and_then(|endpoint| endpoint.assembly);
        self.assemble(
            uct,
            endpoint,
            assembly
                .ok_or_else(|| wire::violation("a fragment with no first fragment before it"))?,
            bytes,
        )
    }

    fn assemble(
        &mut self,
        uct: &mut Uct,
        endpoint: EndpointId,
        assembly: Assembly,
        bytes: Span<'_>,
    ) -> Result<()> {
        let Assembly { destination, filled, len } = assembly;
        let slot = &mut self.endpoints.get_mut(endpoint.0).ok_or(Status::NotConnected)?.assembly;
        if bytes.len() > len - filled {
            *slot = Some(assembly);
            return Err(wire::violation("more bytes than it announced"));
        }
        let is_last = filled + bytes.len() == len;
        *slot = (!is_last).then_some(Assembly { filled: filled + bytes.len(), ..assembly });
        match destination {
            Destination::Receive(id) => {
                // SAFETY: `on_start` took the request from the matcher, which holds only receives.
                unsafe { self.unpack(uct, id, filled, bytes) };
                if is_last {
                    self.finish(id);
                    self.pause_if_none_posted(uct);
                }
            }
            Destination::RecvDescriptor(id) => {
                let Some(descriptor) = self.store.messages.get_mut(id.0) else { return Ok(()) };
                descriptor.fill(filled, bytes)?;
                if is_last && descriptor.data_state == DataState::Arriving {
                    descriptor.data_state = DataState::Complete;
                }
                if is_last && descriptor.class == Class::Active {
                    let word: wire::ActiveWord = transmute!(descriptor.word);
                    self.events.push_back(Event::Message { id: word.id, message: id });
                    if len >= HANDLE_AT_ONCE_FROM {
                        uct.pause();
                    }
                } else if is_last && descriptor.receiver != RequestId::NONE {
                    self.complete_from_descriptor(id);
                    self.free_message(id);
                }
                let owner = self.endpoints.get(endpoint.0);
                if is_last && owner.is_some_and(|owner| owner.unmatched != Unmatched::Keep) {
                    self.schedule(endpoint);
                }
            }
        }
        Ok(())
    }

    /// Drops the message that is arriving in fragments, and fails the receive that has matched it.
    pub(crate) fn abort_assembly(&mut self, uct: &mut Uct, endpoint: EndpointId, error: &Error) {
        let Some(assembly) =
            self.endpoints.get_mut(endpoint.0).and_then(|endpoint| endpoint.assembly.take())
        else {
            return;
        };
        let receiver = match assembly.destination {
            Destination::Receive(id) => id,
            Destination::RecvDescriptor(id) => {
                let receiver = self
                    .store
                    .messages
                    .get(id.0)
                    .map_or(RequestId::NONE, |descriptor| descriptor.receiver);
                self.unexpected.remove(id.0);
                self.free_message(id);
                receiver
            }
        };
        self.terminate(uct, receiver, error.clone());
    }
}
