//! Ending an operation early: at the user's wish, at a deadline, or with an error.

use rucx_ucs::{Error, Status};
use rucx_uct::Core as Uct;

use super::outcome::Outcome;
use super::record::{CompletionTarget, Purpose, Request, Role, Stage};
use crate::buffer::data::Data;
use crate::endpoint::control::Control;
use crate::ids::{EndpointId, RequestId};
use crate::tag::posted::identify;
use crate::wire;
use crate::worker::state::{Core, State};

impl Core {
    /// Asks for an operation to be cancelled. It then either fails with
    /// [`Canceled`](Status::Canceled) and has had no effect, or takes its normal course. Cancelling
    /// a send whose RTS has been sent needs the peer's progress.
    pub fn cancel(&mut self, id: RequestId) {
        let (state, uct) = (&mut self.state, &mut self.uct);
        let Some(request) = state.requests.live(id) else { return };
        if request.is_untouched() {
            state.terminate(uct, id, Status::Canceled.into());
        } else if matches!(request.role, Role::TagSend(_))
            && (request.stage == Stage::AwaitingRtr || request.awaited > 0)
        {
            let (endpoint, control) =
                (request.endpoint, Control::new(wire::WITHDRAW, id.to_bits(), &request.word));
            state.send_control(uct, endpoint, control);
        }
    }

    /// As [`cancel`](Self::cancel), if the request is a receive or a read.
    pub fn cancel_receive(&mut self, id: RequestId) {
        if self.state.requests.live(id).is_some_and(|request| request.stage == Stage::Posted) {
            self.cancel(id);
        }
    }

    /// Takes the outcome now. An operation that is not over fails with `reason`, which is extended
    /// to say whether it may have had an effect, and its buffer is free on return.
    ///
    /// This needs nothing from the peer. On an adapter it may cost the connection, and then first
    /// waits until the completed sends have left. A message that is arriving is dropped, unless its
    /// receive is [requeued](Self::requeue) first.
    pub fn abandon(&mut self, id: RequestId, reason: Error) -> Outcome {
        if let Some(request) = self.state.requests.live(id) {
            let effect = match request.role {
                Role::Recv if request.is_untouched() => "no message has matched",
                _ if request.is_untouched() => "the operation has had no effect",
                Role::Recv | Role::Get => "what was arriving is lost",
                _ => "delivery is unknown",
            };
            let error = Error::new(reason.status(), format!("{reason}; {effect}"));
            self.state.terminate(&mut self.uct, id, error);
            self.state.abort_if_closed_by(&mut self.uct, id);
        }
        self.take(id).unwrap_or_else(|| reason.into())
    }
}

impl State {
    /// The program may have dropped a get's request, and rely on a flush to learn of its refusal.
    pub(crate) fn note_refused_get(&mut self, id: RequestId, endpoint: EndpointId, error: &Error) {
        if let Some(request) = self.requests.live(id)
            && request.role == Role::Get
            && !request.is_batch()
            && !matches!(request.target, CompletionTarget::Kept | CompletionTarget::Watched(_))
            && matches!(error.status(), Status::InvalidAddr | Status::OutOfRange | Status::Rejected)
            && let Some(owner) = self.endpoints.get_mut(endpoint.0)
        {
            owner.rma.fault.get_or_insert_with(|| error.clone());
        }
    }

    /// Fails a request now, wherever it is, and tells the peer whatever it would otherwise wait for.
    #[cold]
    pub(crate) fn terminate(&mut self, uct: &mut Uct, id: RequestId, error: Error) {
        let notice = self.abort_notice(id, error.status());
        let Some(&mut Request { endpoint, .. }) = self.requests.live(id) else { return };
        self.note_refused_get(id, endpoint, &error);
        let Some(request) = self.requests.live(id) else { return };
        let tears_stream = (request.stage, request.role) == (Stage::Sending, Role::StreamSend);
        let is_end_of_stream =
            request.role == Role::StreamRecv(true) && error.status() == Status::NotConnected;
        request.error = Some(error).filter(|_| !is_end_of_stream);
        let (stage, role, is_held) = (request.stage, request.role, request.holds > 0);
        let receipt = std::mem::take(&mut request.receipt);
        let has_read = matches!(role, Role::StreamRecv(_)) && request.len > 0;
        let read = has_read.then(|| {
            (std::mem::replace(&mut request.data, Data::empty()), std::mem::take(&mut request.len))
        });
        if role == Role::Put {
            self.withdraw_put(endpoint, id);
        }
        if is_held {
            let its_own = |index| self.uct_ops.at(index).filter(|(_, uct_op)| uct_op.request == id);
            for (token, uct_op) in self.uct_ops_by_request.collect(id.index(), its_own) {
                if matches!(
                    uct_op.purpose,
                    Purpose::Send | Purpose::Move | Purpose::Window | Purpose::Receive { .. }
                ) {
                    uct.cancel(uct_op.lane, token.to_bits());
                }
            }
        }
        if stage == Stage::Posted {
            self.expected.remove(id.0.into(), identify(&mut self.requests));
        }
        if let Some(owner) = self.endpoints.get_mut(endpoint.0) {
            owner.dequeue(id, stage, role);
            self.schedule(endpoint);
        }
        if let Some((mut data, len)) = read {
            self.unread(endpoint, receipt, &mut data, len);
        }
        self.complete(id);
        if has_read {
            self.feed_readers(endpoint);
        }
        if tears_stream {
            let cause = "a write was given up partway, after which the stream cannot go on";
            self.fail_endpoint(endpoint, Error::new(Status::IoError, cause), Some(0));
        }
        if let Some(control) = notice {
            self.send_control(uct, endpoint, control);
        }
    }
}
