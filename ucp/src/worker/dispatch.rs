//! Dispatching uct's messages and events to the protocols.
#![allow(unsafe_code)]

use rucx_ucs::{Result, Status};
use rucx_uct::{Core as Uct, Envelope, Event};

use super::protocol::{Incoming, Protocol};
use super::state::State;
use crate::am::in_place::InPlace;
use crate::buffer::data::unbound;
use crate::eager::protocol::Eager;
use crate::endpoint::control::Control;
use crate::ids::EndpointId;
use crate::ids::RequestId;
use crate::request::record::{Role, Stage};
use crate::rma::protocol::Rma;
use crate::rndv::protocol::Rendezvous;
use crate::stream::protocol::Streams;
use crate::wire;

/// Defines the three functions that find the [`Protocol`] of a message or of a request.
macro_rules! protocols {
    ($($protocol:ty { messages: $kinds:pat, requests: $requests:pat $(,)? })*) => {
        impl State {
            #[inline(always)]
            fn on_message(&mut self, uct: &mut Uct, message: Incoming<'_>) -> Result<()> {
                match message.kind {
                    $($kinds => <$protocol>::on_message(self, uct, message),)*
                    _ => self.on_control(uct, message),
                }
            }

            pub(crate) fn progress_request(
                &mut self,
                uct: &mut Uct,
                endpoint: EndpointId,
                id: RequestId,
            ) -> Option<Result<()>> {
                let request = self.requests.live(id)?;
                match request.data.is_ready() {
                    Ok(true) => {}
                    // An event cannot wake the worker, so it is polled.
                    Ok(false) => {
                        self.schedule(endpoint);
                        return None;
                    }
                    Err(error) => return Some(Err(error)),
                }
                Some(match (request.role, request.stage) {
                    $($requests => <$protocol>::progress(self, uct, endpoint, id),)*
                })
            }

            pub(crate) fn abort_notice(&self, id: RequestId, status: Status) -> Option<Control> {
                let request = self.requests.get(id)?;
                match (request.role, request.stage) {
                    $($requests => <$protocol>::abort(request, id, status),)*
                }
            }
        }
    };
}

protocols! {
    Eager {
        messages: wire::TAG | wire::ACTIVE | wire::TAG_START..=wire::ABORT,
        requests: (Role::TagSend(_) | Role::ActiveSend(_), Stage::Queued | Stage::Sending),
    }
    Rendezvous {
        messages: wire::RTR | wire::DATA | wire::WITHDRAW,
        requests: (Role::TagSend(_) | Role::ActiveSend(_) | Role::Recv, _),
    }
    Rma {
        messages: wire::PUT..=wire::WAKE,
        requests: (Role::Put | Role::Get | Role::Atomic | Role::Serve | Role::Flush | Role::Parent, _),
    }
    Streams { messages: wire::STREAM, requests: (Role::StreamSend | Role::StreamRecv(_), _) }
}

impl State {
    /// Handles a message. An active one is returned with its handler if it can stay in place, and
    /// `handler_for` gives one.
    #[inline(always)]
    pub(super) fn on_envelope<H>(
        &mut self,
        uct: &mut Uct,
        envelope: Envelope,
        handler_for: impl FnOnce(u16, usize) -> Option<H>,
    ) -> Option<(H, InPlace)> {
        let id = self.lanes.untraced_endpoint(envelope.endpoint);
        match self.endpoints.get_mut(id.0).filter(|_| envelope.resident == envelope.len) {
            Some(owner) if envelope.id == wire::TAG => {
                let (needs_review, is_dialled) =
                    (owner.charge(envelope.len, envelope.len), owner.pairing.is_dialled());
                if !needs_review || self.review_charge(uct, id, envelope.len) {
                    self.on_tag(uct, id, is_dialled);
                }
            }
            Some(_) if envelope.id == wire::ACTIVE => return self.on_active(uct, id, handler_for),
            _ => self.dispatch(uct),
        }
        None
    }

    #[inline(never)]
    pub(super) fn on_event(&mut self, uct: &mut Uct, event: Event) {
        match event {
            Event::Accepted { endpoint } => self.on_accepted(uct, endpoint),
            Event::Connected { endpoint } => self.on_connected(uct, endpoint),
            Event::Writable { endpoint } => self
                .schedule(self.lanes.get(endpoint).map_or(EndpointId::NONE, |lane| lane.endpoint)),
            Event::Sent { endpoint, count } => self.on_sent(endpoint, count),
            Event::Answered { endpoint, answer } => {
                self.on_out_of_band_answer(uct, endpoint, &answer)
            }
            Event::Completed { token, result } => self.on_completed(uct, token, result),
            Event::Disconnected { endpoint, error } => self.on_disconnected(uct, endpoint, error),
            Event::Notified => (self.has_socket_events, self.has_deferred_work) = (true, true),
            _ => {}
        }
    }

    /// Hands the message that is being delivered to its protocol, and ends the connection if that
    /// cannot handle it. Whole messages on a traced lane go to the eager protocol, which logs them.
    #[inline(never)]
    fn dispatch(&mut self, uct: &mut Uct) {
        let Envelope { endpoint: lane, id: kind, header: word, len, .. } = uct.envelope();
        let Some(id) = self.lanes.get(lane).map(|lane| lane.endpoint) else { return };
        // SAFETY: handlers read the payload before anything that could close its connection.
        let payload = unsafe { unbound(uct.payload()) };
        let handled = if payload.len() < len && kind != wire::DATA {
            Err(wire::violation("a streamed message that is not data"))
        } else {
            self.on_message(uct, Incoming { endpoint: id, lane, kind, word, len, payload })
        };
        if let Err(error) = handled {
            self.end_endpoint(uct, id, error);
        }
    }

    /// Handles the messages that are about an endpoint or any request, and belong to no protocol.
    #[inline(never)]
    fn on_control(&mut self, uct: &mut Uct, message: Incoming<'_>) -> Result<()> {
        let Incoming { endpoint: id, kind, word, payload, .. } = message;
        match kind {
            wire::REPLY => self.on_reply(uct, id, word, wire::split(payload)?.0),
            wire::CREDIT => self.on_credit(id, word as u32, wire::split(payload)?.0)?,
            wire::RELEASE => self.on_release(uct, id),
            wire::CLOSE_FLAGS => self.on_close_flags(id, word),
            wire::FETCH_UNMATCHED => self.on_fetch_unmatched(id),
            wire::KEPT => self.on_kept(id, word),
            wire::IPC_QUERY..=wire::IPC_PINNED => self.on_ipc_message(uct, message)?,
            _ => return Err(wire::violation("an unknown kind of message")),
        }
        Ok(())
    }
}
