//! Outages shorter than the failure timeout, and packet loss. They are not recorded as faults, so
//! any failure that they cause fails the soak.

use std::time::Duration;

use super::Supervisor;
use super::cluster::HOSTS;
use crate::protocol::SURVIVABLE_TIMEOUTS;

const LOSS_PERCENT: u8 = 20;
const LOSS_TIME: Duration = Duration::from_secs(4);
/// The time in which connections hear from their peers again, so that two outages do not add up.
const RECOVERY: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Outages {
    /// When the last disturbance ended, or the current one ends.
    end: Duration,
    /// The host that drops packets.
    host: Option<usize>,
}

impl Outages {
    pub(super) fn are_over(&self) -> bool {
        self.host.is_none()
    }
}

impl Supervisor {
    /// Starts an outage or a period of loss, by turns, if one is due.
    pub(super) fn start_outage(&mut self) {
        let is_due = |it: &&mut Outages| it.are_over() && self.run_time >= it.end + RECOVERY;
        let Some(outages) = self.outages.as_mut().filter(is_due) else { return };
        let host = self.rng.usize(..HOSTS);
        let length = if self.summary.losses > self.summary.outages {
            self.summary.outages += 1;
            self.cluster.hosts[host].silence();
            // The rest of the timeout is for a supervisor that is late to end it.
            SURVIVABLE_TIMEOUTS[0].mul_f64(0.4 + 0.4 * self.rng.f64())
        } else {
            self.summary.losses += 1;
            self.cluster.hosts[host].lose(LOSS_PERCENT);
            LOSS_TIME
        };
        *outages = Outages { end: self.run_time + length, host: Some(host) };
    }

    pub(super) fn end_outage(&mut self) {
        if let Some(outages) = &mut self.outages
            && let Some(host) = outages.host.take_if(|_| self.run_time >= outages.end)
        {
            self.cluster.hosts[host].unsilence();
        }
    }
}
