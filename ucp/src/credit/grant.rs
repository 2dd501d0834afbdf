//! Charging messages to their senders, and sending and accepting credits.

use rucx_ucs::Result;
use rucx_uct::Core as Uct;

use super::balance::{Grant, Pressure};
use crate::endpoint::control::Control;
use crate::endpoint::state::Endpoint;
use crate::ids::EndpointId;
use crate::wire;
use crate::worker::state::State;

impl State {
    pub(crate) fn on_credit(&mut self, id: EndpointId, bytes: u32, pressure: u8) -> Result<()> {
        let levels = [Pressure::Low, Pressure::High, Pressure::Full];
        let pressure = *levels
            .get(usize::from(pressure))
            .ok_or_else(|| wire::violation("a credit grant with an unknown pressure level"))?;
        if let Some(endpoint) = self.endpoints.get_mut(id.0) {
            endpoint.tx_credits.accept(Grant { bytes, pressure });
            endpoint.review_route();
            self.schedule(id);
        }
        Ok(())
    }

    /// Charges `cost` bytes of credit for a message with `len` bytes of data, and calls `look` with
    /// its endpoint. `None` means that the message broke the protocol, which has ended the
    /// connection.
    #[inline(always)]
    pub(crate) fn charge<T>(
        &mut self,
        uct: &mut Uct,
        id: EndpointId,
        (cost, len): (usize, usize),
        look: impl FnOnce(&mut Endpoint) -> T,
    ) -> Option<T> {
        let endpoint = self.endpoints.get_mut(id.0)?;
        let seen = look(endpoint);
        (!endpoint.charge(cost, len) || self.review_charge(uct, id, cost)).then_some(seen)
    }

    /// Grants credit after [`Endpoint::charge`] has asked for a review. False means that the message
    /// broke the protocol, which has ended the connection.
    #[cold]
    #[inline(never)]
    pub(crate) fn review_charge(&mut self, uct: &mut Uct, id: EndpointId, cost: usize) -> bool {
        let violation = match self.endpoints.get(id.0) {
            Some(endpoint) if endpoint.assembly.is_some() => {
                "a new message before the previous one's last fragment"
            }
            Some(endpoint) if endpoint.rx_credits.was_overdrawn(cost) => {
                "a message that it had no credit for"
            }
            _ => {
                self.grant_credit(uct, id);
                return true;
            }
        };
        self.end_endpoint(uct, id, wire::violation(violation));
        false
    }

    #[inline(never)]
    fn grant_credit(&mut self, uct: &mut Uct, id: EndpointId) {
        if self.store.budget.held() > self.store.warn_at {
            rucx_ucs::log!(
                warn,
                bytes = self.store.budget.held(),
                "unexpected messages are piling up; set RUCX_UNEXPECTED_LIMIT to make senders wait"
            );
            self.store.warn_at = usize::MAX;
        }
        let peers = self.endpoints.len();
        let Some(endpoint) = self.endpoints.get_mut(id.0) else { return };
        let Some(grant) = self.store.budget.review(&mut endpoint.rx_credits, peers) else { return };
        self.throttled.record(id, grant.pressure);
        self.send_control(
            uct,
            id,
            Control::new(wire::CREDIT, grant.bytes.into(), &(grant.pressure as u8)),
        );
    }

    pub(crate) fn review_throttled(&mut self, uct: &mut Uct) {
        for id in self.throttled.take_due(self.store.budget.pressure()) {
            self.grant_credit(uct, id);
        }
    }
}
