//! What the soak has done, and how long failures took to surface, as Markdown.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use super::activity::{Activity, Audit, Fault};
use crate::protocol::{FAILURE_TIMEOUT, Kind, Work};

const SECOND: Duration = Duration::from_secs(1);
/// The kernel's rounding of its timers, and the 100 ms in which a node may make no call.
const ROUNDING: Duration = Duration::from_millis(400);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Cause {
    Kill,
    Cut,
}

impl Cause {
    fn bound(self) -> Duration {
        match self {
            Self::Kill => SECOND,
            Self::Cut => FAILURE_TIMEOUT + 2 * SECOND + ROUNDING,
        }
    }
}

#[derive(Default)]
pub(super) struct Summary {
    pub(super) activities: u64,
    pub(super) kills: usize,
    pub(super) exits: usize,
    pub(super) stops: usize,
    pub(super) cuts: usize,
    /// Outages shorter than the failure timeout, and periods of packet loss.
    pub(super) outages: usize,
    pub(super) losses: usize,
    audit: Audit,
    /// The operations that succeeded and their bytes, by transport.
    work: BTreeMap<(Work, String), (usize, usize)>,
    /// From a fault to a member's first error, in ascending order.
    delays: BTreeMap<(Cause, Kind, &'static str), Vec<Duration>>,
}

impl Summary {
    pub(super) fn count(&mut self, work: Work, transport: &str, count: usize, bytes: usize) {
        let total = self.work.entry((work, transport.into())).or_default();
        *total = (total.0 + count, total.1 + bytes);
    }

    pub(super) fn add(&mut self, activity: &Activity, audit: Audit) {
        self.audit.confirmed += audit.confirmed;
        self.audit.lost_to_cuts += audit.lost_to_cuts;
        self.audit.lost_to_kills += audit.lost_to_kills;
        // The receiver of a departure makes no call that could report a fault.
        if activity.kind == Kind::Departure {
            return;
        }
        let place = if activity.crosses_hosts() { "between hosts" } else { "on one host" };
        for member in activity.members.iter().filter(|_| activity.is_connected()) {
            let (Some(connected_at), Some(&(at, _))) =
                (member.connected_at, member.failures.first())
            else {
                continue;
            };
            // Only an error with one possible cause, in a process that was running, is timed.
            let mut faults = activity.faults.iter().filter(|&&(when, fault)| {
                let is_a_peers_stop =
                    matches!(fault, Fault::Stop(incarnation) if incarnation != member.incarnation);
                when <= at && (!is_a_peers_stop || activity.kind == Kind::Job)
            });
            let (cause, when) = match (faults.next(), faults.next()) {
                (Some(&(when, Fault::Kill(_))), None) => (Cause::Kill, when),
                (Some(&(when, Fault::Cut(_))), None) => (Cause::Cut, when),
                _ => continue,
            };
            if connected_at <= when {
                let delays = self.delays.entry((cause, activity.kind, place)).or_default();
                delays.insert(delays.partition_point(|&delay| delay < at - when), at - when);
            }
        }
    }

    /// A kind of traffic or of fault that the run must cover, and has not yet.
    pub(super) fn missing_coverage(&self, is_survivable: bool) -> Option<String> {
        use Work::*;
        for work in [Messages, Accesses, Collectives, Transfers, Departures, CancelledReceives] {
            for transport in ["shm", "tcp"] {
                let is_done = |((done, over), total): (&(Work, String), &(usize, usize))| {
                    *done == work && over.ends_with(transport) && total.0 > 0
                };
                if !self.work.iter().any(is_done) {
                    return Some(format!("{work:?} over {transport}"));
                }
            }
        }
        let counts = [
            ("a kill", self.kills),
            ("an exit", self.exits),
            ("a stop", self.stops),
            ("a cut", self.cuts),
        ];
        let survivable = [("an outage", self.outages), ("packet loss", self.losses)];
        let counts = if is_survivable { &survivable[..] } else { &counts };
        counts.iter().find(|(_, count)| *count == 0).map(|(fault, _)| fault.to_string())
    }

    pub(super) fn check_times(&self) -> Result<(), String> {
        for ((cause, kind, place), delays) in &self.delays {
            if let Some(slowest) = delays.last().filter(|&&slowest| slowest > cause.bound()) {
                return Err(format!("a {cause:?} took {slowest:.2?} to reach {kind:?} {place}"));
            }
        }
        Ok(())
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { activities, kills, exits, stops, cuts, audit, .. } = self;
        writeln!(
            f,
            "{activities} activities, {kills} kills, {exits} exits, {stops} stops, {cuts} cuts."
        )?;
        writeln!(f, "{} short outages, {} periods of loss.", self.outages, self.losses)?;
        writeln!(
            f,
            "{} successful operations were confirmed by their receivers.",
            audit.confirmed
        )?;
        let Audit { lost_to_cuts, lost_to_kills, .. } = audit;
        writeln!(
            f,
            "Unflushed sends that were lost, with an error at the receiver: {lost_to_cuts} to cuts, {lost_to_kills} to kills."
        )?;

        writeln!(f, "\n| Succeeded | Over | Count | MiB |\n|---|---|--:|--:|")?;
        for ((work, transport), (count, bytes)) in &self.work {
            writeln!(f, "| {work:?} | {transport} | {count} | {} |", bytes >> 20)?;
        }
        writeln!(f, "\n| Fault | Surfaced in | Count | Median | 99% | Slowest | Bound |")?;
        writeln!(f, "|---|---|--:|--:|--:|--:|--:|")?;
        for ((cause, kind, place), delays) in &self.delays {
            write!(f, "| {cause:?} | {kind:?} {place} | {} ", delays.len())?;
            for percent in [50, 99, 100] {
                let delay = delays[(delays.len() * percent).div_ceil(100) - 1];
                write!(f, "| {:.1} ms ", delay.as_secs_f64() * 1e3)?;
            }
            writeln!(f, "| {:?} |", cause.bound())?;
        }
        Ok(())
    }
}
