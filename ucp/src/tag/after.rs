//! Receives that wait for an event of a device before they are posted.
#![allow(unsafe_code)]

use std::sync::Arc;

use rucx_ucs::Result;
use rucx_uct::Core as Uct;

use super::selector::Selector;
use crate::buffer::data::Data;
use crate::device::{ContainedEvent, Event};
use crate::ids::{EndpointId, MessageId, RequestId};
use crate::request::outcome::Posted;
use crate::request::record::{Request, Role, Stage};
use crate::worker::state::{Core, State};

impl Core {
    /// As [`tag_recv`](Self::tag_recv), but the receive matches nothing until `event` has happened.
    ///
    /// # Safety
    ///
    /// See the [module](crate::raw#safety).
    pub unsafe fn tag_recv_after(
        &mut self,
        event: Arc<dyn Event>,
        selector: Selector,
        data: Data,
    ) -> Result<Posted> {
        let (state, event) = (&mut self.state, ContainedEvent::new(event));
        if event.is_done()? {
            // SAFETY: passed on to the caller.
            return unsafe { self.tag_recv(selector, data) };
        }
        state.check_queueing()?;
        // It belongs to no endpoint yet, so that a message which has arrived outlasts its sender.
        let id = state.add_request(Request::new(EndpointId::NONE, Role::Recv, Stage::Posted, data));
        state.devices.receives.push((id, selector, event));
        state.activate_devices();
        Ok(Posted::Pending(id))
    }
}

impl State {
    pub(crate) fn post_receives_that_are_due(&mut self, uct: &mut Uct) {
        for (id, selector, event) in std::mem::take(&mut self.devices.receives) {
            if self.requests.live(id).is_none() {
                continue;
            }
            match event.is_done() {
                Ok(false) => self.devices.receives.push((id, selector, event)),
                Ok(true) => self.post_late(uct, id, selector),
                Err(error) => self.terminate(uct, id, error),
            }
        }
    }

    fn post_late(&mut self, uct: &mut Uct, id: RequestId, selector: Selector) {
        if let Some(message) = self.unexpected.find(selector.pattern()).map(MessageId) {
            self.unexpected.remove(message.0);
            self.bind_to_descriptor(uct, id, message);
            return self.free_unless_awaited(message);
        }
        if let Err(error) = self.check_source(selector) {
            return self.terminate(uct, id, error);
        }
        if let Some((owner, request)) =
            self.endpoints.get_mut(selector.source.0).zip(self.requests.live(id))
        {
            (owner.requests, request.endpoint) = (owner.requests + 1, selector.source);
            self.requests.list_under(selector.source, id);
        }
        self.expected.post(id.0.into(), selector.pattern());
    }
}
