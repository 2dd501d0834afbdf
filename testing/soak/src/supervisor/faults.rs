//! Killing, ending and stopping nodes, and cutting hosts off. At most one stop and one cut last at a time.

use std::time::Duration;

use super::Supervisor;
use super::activity::{Activity, Fault};
use super::cluster::{HOSTS, NEVER_KILLED, SLOTS};
use crate::protocol::{FAILURE_TIMEOUT, Incarnation, Kind, now};

const MEAN_BETWEEN_KILLS: Duration = Duration::from_millis(850);
const MEAN_BETWEEN_STOPS: Duration = Duration::from_secs(4);
const MEAN_BETWEEN_CUTS: Duration = Duration::from_secs(12);
/// How long after a cut a connection may still fail because of it, through a lost keepalive probe
/// or ARP request.
const LATE_FAILURE_TIME: Duration = Duration::from_secs(4);

#[derive(Default)]
pub(super) struct Faults {
    next_kill: Duration,
    next_stop: Duration,
    next_cut: Duration,
    /// The stopped node, and when it goes on.
    stop: Option<(Incarnation, Duration)>,
    cut: Option<Cut>,
    /// The host that was cut off last, and until when that may still cause failures.
    last_cut: Option<(usize, Duration)>,
    /// The node that is to exit as soon as it can.
    pub(super) exiting: Option<Incarnation>,
}

struct Cut {
    host: usize,
    /// Otherwise the host drops what arrives.
    is_link_down: bool,
    ends_at: Duration,
    /// A long cut also lasts until each of these activities has noticed it.
    must_notice: Vec<u64>,
}

impl Faults {
    /// Records in a new activity the faults that are in force.
    pub(super) fn apply_to(&self, activity: &mut Activity, run_time: Duration) {
        let recent_cut = self.last_cut.filter(|&(_, end)| run_time < end).map(|(host, _)| host);
        let cuts = self.cut.iter().map(|cut| cut.host).chain(recent_cut).map(Fault::Cut);
        for fault in cuts.chain(self.stop.map(|(incarnation, _)| Fault::Stop(incarnation))) {
            activity.record_fault(now(), fault);
        }
    }

    pub(super) fn are_over(&self) -> bool {
        self.stop.is_none() && self.cut.is_none()
    }
}

impl Supervisor {
    /// Starts the faults that are due.
    pub(super) fn start_faults(&mut self) {
        let is_ready = self.cluster.nodes.iter().all(|node| node.ready.is_some());
        if self.run_time >= self.faults.next_cut && self.faults.cut.is_none() && is_ready {
            self.cut();
        }
        if self.run_time >= self.faults.next_stop && self.faults.stop.is_none() {
            self.stop();
        }
        if self.run_time >= self.faults.next_kill {
            self.kill();
        }
    }

    /// Ends the faults whose time is up.
    pub(super) fn end_faults(&mut self) {
        if let Some((incarnation, _)) =
            self.faults.stop.take_if(|&mut (_, end)| self.run_time >= end)
        {
            self.cluster.nodes[incarnation.slot].child.resume();
            self.faults.next_stop = self.about(MEAN_BETWEEN_STOPS);
        }
        let is_unaware = |id: &u64| {
            let members = self.activities.get(id).map_or(&[][..], Activity::callers);
            members.iter().any(|member| !member.is_over() && member.failures.is_empty())
        };
        let is_over =
            |cut: &mut Cut| self.run_time >= cut.ends_at && !cut.must_notice.iter().any(is_unaware);
        if let Some(Cut { host, is_link_down, .. }) = self.faults.cut.take_if(is_over) {
            match is_link_down {
                true => self.cluster.hosts[host].set_link("eth0", true),
                false => self.cluster.hosts[host].unsilence(),
            }
            self.faults.last_cut = Some((host, self.run_time + LATE_FAILURE_TIME));
            self.faults.next_cut = self.about(MEAN_BETWEEN_CUTS) + LATE_FAILURE_TIME;
        }
    }

    /// Leaves the first activities time to start.
    pub(super) fn schedule_first_faults(&mut self) {
        let start = Duration::from_secs(2);
        (self.faults.next_kill, self.faults.next_stop) = (start, start + self.about(start));
        self.faults.next_cut = start + self.about(start);
    }

    fn kill(&mut self) {
        let slot = self.rng.usize(..SLOTS);
        let incarnation = self.cluster.nodes[slot].incarnation;
        if !NEVER_KILLED.contains(&slot) && self.can_replace(incarnation) {
            self.replace(incarnation, Fault::Kill(incarnation));
            self.summary.kills += 1;
            self.faults.next_kill = self.about(MEAN_BETWEEN_KILLS);
        }
    }

    /// Has the node that is ready for it exit, unless it is stopped or has been killed meanwhile.
    pub(super) fn let_exit(&mut self) {
        let Some(incarnation) = self.faults.exiting else { return };
        let is_stopped = self.faults.stop.is_some_and(|(stopped, _)| stopped == incarnation);
        if !is_stopped && self.can_replace(incarnation) {
            self.replace(incarnation, Fault::Exit(incarnation));
            self.summary.exits += 1;
        }
    }

    /// A process that starts with its link down would have no address to offer, ever.
    fn can_replace(&self, incarnation: Incarnation) -> bool {
        !self
            .faults
            .cut
            .as_ref()
            .is_some_and(|cut| cut.is_link_down && cut.host == incarnation.host())
    }

    fn replace(&mut self, incarnation: Incarnation, fault: Fault) {
        let at = now();
        for report in self.cluster.replace(incarnation.slot, fault == Fault::Exit(incarnation)) {
            self.on_report(incarnation, report);
        }
        self.faults.stop.take_if(|&mut (stopped, _)| stopped == incarnation);
        self.faults.exiting.take_if(|exiting| *exiting == incarnation);
        self.record_fault(at, fault);
        self.cancel_waits_for(incarnation);
    }

    fn stop(&mut self) {
        let node = &mut self.cluster.nodes[self.rng.usize(..SLOTS)];
        let (at, incarnation) = (now(), node.incarnation);
        node.child.stop();
        // Some outlast the failure timeout.
        self.faults.stop = Some((incarnation, self.about(FAILURE_TIMEOUT)));
        self.record_fault(at, Fault::Stop(incarnation));
        self.summary.stops += 1;
    }

    fn cut(&mut self) {
        let (at, host, is_link_down) = (now(), self.rng.usize(..HOSTS), self.rng.bool());
        match is_link_down {
            true => self.cluster.hosts[host].set_link("eth0", false),
            false => self.cluster.hosts[host].silence(),
        }
        self.record_fault(at, Fault::Cut(host));
        let is_long = self.summary.cuts.is_multiple_of(2);
        let is_affected = |activity: &Activity| {
            // The members of a departure make no call for much of the time.
            activity.kind != Kind::Departure
                && activity.is_connected()
                && activity.faults.contains(&(at, Fault::Cut(host)))
        };
        let must_notice =
            self.activities.iter().filter(|(_, activity)| is_long && is_affected(activity));
        let must_notice = must_notice.map(|(&id, _)| id).collect();
        let ends_at = self.about(FAILURE_TIMEOUT / 4);
        self.faults.cut = Some(Cut { host, is_link_down, ends_at, must_notice });
        self.summary.cuts += 1;
    }

    pub(super) fn record_fault(&mut self, at: Duration, fault: Fault) {
        self.activities.values_mut().for_each(|activity| activity.record_fault(at, fault));
    }

    /// A random moment that lies `mean` ahead on average.
    fn about(&mut self, mean: Duration) -> Duration {
        self.run_time + mean.mul_f64(2.0 * self.rng.f64())
    }
}
