//! Killing, ending and stopping nodes, and cutting hosts off. At most one stop and one cut last at a time.

use std::time::Duration;

use super::Supervisor;
use super::cluster::{ELDERS, HOSTS, SLOTS};
use super::ledger::{Activity, Fault};
use crate::protocol::{FAILURE_TIMEOUT, Kind, Life, now};

const MEAN_BETWEEN_KILLS: Duration = Duration::from_millis(850);
const MEAN_BETWEEN_STOPS: Duration = Duration::from_secs(4);
const MEAN_BETWEEN_CUTS: Duration = Duration::from_secs(12);
/// How long after a cut a connection may still fail of it, by a probe or a look-up that was lost.
const AFTERMATH: Duration = Duration::from_secs(4);

#[derive(Default)]
pub(super) struct Faults {
    next_kill: Duration,
    next_stop: Duration,
    next_cut: Duration,
    /// The stopped node, and when it goes on.
    stop: Option<(Life, Duration)>,
    cut: Option<Cut>,
    /// The host that was cut off last, and the end of the aftermath.
    healed: Option<(usize, Duration)>,
    /// The node that is to exit as soon as it can.
    pub(super) leaver: Option<Life>,
}

struct Cut {
    host: usize,
    /// Otherwise the host drops what arrives.
    is_link_down: bool,
    heals_at: Duration,
    /// A long cut also lasts until each of these activities has noticed it.
    witnesses: Vec<u64>,
}

impl Faults {
    /// Tells a new activity of the faults that are in force.
    pub(super) fn apply_to(&self, activity: &mut Activity, awake: Duration) {
        let aftermath = self.healed.filter(|&(_, end)| awake < end).map(|(host, _)| host);
        let cuts = self.cut.iter().map(|cut| cut.host).chain(aftermath).map(Fault::Cut);
        for fault in cuts.chain(self.stop.map(|(life, _)| Fault::Stop(life))) {
            activity.suffer(now(), fault);
        }
    }

    pub(super) fn are_over(&self) -> bool {
        self.stop.is_none() && self.cut.is_none()
    }
}

impl Supervisor {
    /// Starts the faults that are due.
    pub(super) fn hurt(&mut self) {
        let is_ready = self.cluster.nodes.iter().all(|node| node.ready.is_some());
        if self.awake >= self.faults.next_cut && self.faults.cut.is_none() && is_ready {
            self.cut();
        }
        if self.awake >= self.faults.next_stop && self.faults.stop.is_none() {
            self.stop();
        }
        if self.awake >= self.faults.next_kill {
            self.kill();
        }
    }

    /// Ends the faults whose time is up.
    pub(super) fn heal(&mut self) {
        if let Some((life, _)) = self.faults.stop.take_if(|&mut (_, end)| self.awake >= end) {
            self.cluster.nodes[life.slot].child.resume();
            self.faults.next_stop = self.about(MEAN_BETWEEN_STOPS);
        }
        let is_unaware = |id: &u64| {
            let members = self.activities.get(id).map_or(&[][..], Activity::callers);
            members.iter().any(|member| !member.is_over() && member.failures.is_empty())
        };
        let is_over =
            |cut: &mut Cut| self.awake >= cut.heals_at && !cut.witnesses.iter().any(is_unaware);
        if let Some(Cut { host, is_link_down, .. }) = self.faults.cut.take_if(is_over) {
            match is_link_down {
                true => self.cluster.hosts[host].set_link("eth0", true),
                false => self.cluster.hosts[host].unsilence(),
            }
            self.faults.healed = Some((host, self.awake + AFTERMATH));
            self.faults.next_cut = self.about(MEAN_BETWEEN_CUTS) + AFTERMATH;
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
        let life = self.cluster.nodes[slot].life;
        if !ELDERS.contains(&slot) && self.can_replace(life) {
            self.replace(life, Fault::Kill(life));
            self.summary.kills += 1;
            self.faults.next_kill = self.about(MEAN_BETWEEN_KILLS);
        }
    }

    /// Has the node that is ready for it exit, unless it is stopped or has been killed meanwhile.
    pub(super) fn let_exit(&mut self) {
        let Some(life) = self.faults.leaver else { return };
        let is_stopped = self.faults.stop.is_some_and(|(stopped, _)| stopped == life);
        if !is_stopped && self.can_replace(life) {
            self.replace(life, Fault::Exit(life));
            self.summary.exits += 1;
        }
    }

    /// A process that starts with its link down would have no address to offer, ever.
    fn can_replace(&self, life: Life) -> bool {
        !self.faults.cut.as_ref().is_some_and(|cut| cut.is_link_down && cut.host == life.host())
    }

    fn replace(&mut self, life: Life, fault: Fault) {
        let at = now();
        for report in self.cluster.replace(life.slot, fault == Fault::Exit(life)) {
            self.hear(life, report);
        }
        self.faults.stop.take_if(|&mut (stopped, _)| stopped == life);
        self.faults.leaver.take_if(|leaver| *leaver == life);
        self.inflict(at, fault);
        self.call_off_for(life);
    }

    fn stop(&mut self) {
        let node = &mut self.cluster.nodes[self.rng.usize(..SLOTS)];
        let (at, life) = (now(), node.life);
        node.child.stop();
        // Some outlast the failure timeout.
        self.faults.stop = Some((life, self.about(FAILURE_TIMEOUT)));
        self.inflict(at, Fault::Stop(life));
        self.summary.stops += 1;
    }

    fn cut(&mut self) {
        let (at, host, is_link_down) = (now(), self.rng.usize(..HOSTS), self.rng.bool());
        match is_link_down {
            true => self.cluster.hosts[host].set_link("eth0", false),
            false => self.cluster.hosts[host].silence(),
        }
        self.inflict(at, Fault::Cut(host));
        let is_long = self.summary.cuts.is_multiple_of(2);
        let is_witness = |activity: &Activity| {
            // The members of a departure make no call for much of the time.
            activity.kind != Kind::Departure
                && activity.has_met()
                && activity.faults.contains(&(at, Fault::Cut(host)))
        };
        let witnesses =
            self.activities.iter().filter(|(_, activity)| is_long && is_witness(activity));
        let witnesses = witnesses.map(|(&id, _)| id).collect();
        let heals_at = self.about(FAILURE_TIMEOUT / 4);
        self.faults.cut = Some(Cut { host, is_link_down, heals_at, witnesses });
        self.summary.cuts += 1;
    }

    pub(super) fn inflict(&mut self, at: Duration, fault: Fault) {
        self.activities.values_mut().for_each(|activity| activity.suffer(at, fault));
    }

    /// A random moment that lies `mean` ahead on average.
    fn about(&mut self, mean: Duration) -> Duration {
        self.awake + mean.mul_f64(2.0 * self.rng.f64())
    }
}
