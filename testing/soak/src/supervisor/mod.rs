//! Runs the soak: phases of traffic and faults, each followed by a check for leaks.
//!
//! Timeouts leave out the time for which the whole machine stalls, so a stall is not reported as a
//! hang.

mod activity;
mod cluster;
mod faults;
mod leaks;
mod outages;
mod summary;
mod traffic;

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;
use std::{process, thread};

use rucx_testkit::{Rng, patience};

use self::activity::{Activity, Fault};
use self::cluster::{Cluster, SLOTS};
use self::faults::Faults;
use self::leaks::History;
use self::outages::Outages;
use self::summary::Summary;
use crate::Options;
use crate::protocol::{
    CONNECT_TIMEOUT, Command, FAILURE_TIMEOUT, Incarnation, Report, Resources, SURVIVABLE_TIMEOUTS,
    now,
};

const LOAD_TIME: Duration = Duration::from_secs(45);
/// How often activities and faults may start.
const TICK: Duration = Duration::from_millis(20);
/// A longer gap between two ticks means that the machine has stalled.
const STALL: Duration = Duration::from_millis(500);
/// While an activity has been silent for this long, no fault starts, since a kill would end a hang.
const OVERDUE: Duration = Duration::from_secs(5);

struct Supervisor {
    rng: Rng,
    cluster: Cluster,
    faults: Faults,
    /// If present, these take the place of the faults.
    outages: Option<Outages>,
    activities: BTreeMap<u64, Activity>,
    /// Pairs in which one node may have called `connect` more often than the other, so that
    /// endpoints made by address no longer pair up.
    out_of_step: HashSet<(Incarnation, Incarnation)>,
    /// The answers to the latest [`Command::Measure`].
    resources_by_slot: [Option<Resources>; SLOTS],
    history: History,
    summary: Summary,
    /// The time since the start, less the stalls.
    run_time: Duration,
    last_tick: Duration,
}

pub(crate) fn run(options: &Options) {
    let timeouts =
        if options.survivable { SURVIVABLE_TIMEOUTS } else { [FAILURE_TIMEOUT, CONNECT_TIMEOUT] };
    let mut supervisor = Supervisor {
        rng: Rng::with_seed(options.seed),
        cluster: Cluster::start(timeouts),
        faults: Faults::default(),
        outages: options.survivable.then(Outages::default),
        activities: BTreeMap::new(),
        out_of_step: HashSet::new(),
        resources_by_slot: [None; SLOTS],
        history: History::default(),
        summary: Summary::default(),
        run_time: Duration::ZERO,
        last_tick: now(),
    };
    let start = now();
    let verdict = supervisor.soak(options);
    println!("\nSeed {}, {} s: {}", options.seed, (now() - start).as_secs(), supervisor.summary);
    println!("{}", supervisor.history);
    if let Err(complaint) = verdict {
        eprintln!("FAILED at {:?}: {complaint}", now());
        drop(supervisor);
        process::exit(1);
    }
    println!("The soak has passed.");
}

impl Supervisor {
    fn soak(&mut self, options: &Options) -> Result<(), String> {
        let (start, length) = (now(), Duration::from_secs(options.seconds));
        self.schedule_first_faults();
        loop {
            let end = (now() + LOAD_TIME).min(start + length);
            self.run_load(end)?;
            self.check_for_leaks()?;
            let Summary { activities, kills, .. } = self.summary;
            eprintln!("{} s: {activities} activities, {kills} kills", (now() - start).as_secs());
            if now() >= start + length {
                return if options.check_times { self.summary.check_times() } else { Ok(()) };
            }
        }
    }

    /// Goes on beyond `end` if need be, until each kind of traffic and of fault has been seen.
    fn run_load(&mut self, end: Duration) -> Result<(), String> {
        let give_up = self.run_time + LOAD_TIME + 2 * patience();
        while now() < end || self.summary.missing_coverage(self.outages.is_some()).is_some() {
            if let Some(missing_coverage) = self
                .summary
                .missing_coverage(self.outages.is_some())
                .filter(|_| self.run_time > give_up)
            {
                return Err(format!("the soak has not seen {missing_coverage}"));
            }
            self.start_activities();
            let is_overdue = |activity: &Activity| self.run_time > activity.last_event + OVERDUE;
            if !self
                .activities
                .values()
                .any(|activity| activity.is_connected() && is_overdue(activity))
            {
                if self.outages.is_some() { self.start_outage() } else { self.start_faults() }
            }
            self.tick()?;
        }
        Ok(())
    }

    /// Lets every activity end, and waits until each node holds no more than at its start.
    fn check_for_leaks(&mut self) -> Result<(), String> {
        while !(self.activities.is_empty()
            && self.faults.are_over()
            && self.outages.as_ref().is_none_or(Outages::are_over))
        {
            self.tick()?;
        }
        let give_up = self.run_time + patience();
        loop {
            self.resources_by_slot = [None; SLOTS];
            self.cluster.command_all(&Command::Measure);
            while self.resources_by_slot.iter().any(Option::is_none) {
                if self.run_time > give_up + patience() {
                    return Err(format!(
                        "a node hangs while releasing its resources: {:?}",
                        self.resources_by_slot
                    ));
                }
                self.tick()?;
            }
            let resources_by_slot =
                self.resources_by_slot.map(|resources| resources.expect("all have answered"));
            let leak =
                self.cluster.nodes.iter().zip(resources_by_slot).find_map(|(node, resources)| {
                    let (_, start) = node.ready.as_ref().expect("it has answered");
                    let complain = || {
                        format!(
                            "{:?} holds {resources:?}, and at first {start:?}",
                            node.incarnation
                        )
                    };
                    (!leaks::is_at_baseline(&resources, start)).then(complain)
                });
            match leak {
                Some(leak) if self.run_time > give_up => {
                    let sockets = self.cluster.hosts.iter().map(|host| host.run("ss", "-tanpoe"));
                    return Err(format!(
                        "{leak}\n{resources_by_slot:?}\n{}",
                        String::from_iter(sockets)
                    ));
                }
                Some(_) => {}
                None => {
                    return (0..SLOTS)
                        .try_for_each(|slot| self.history.add(slot, resources_by_slot[slot]));
                }
            }
        }
    }

    /// Handles reports for one tick, verifies the activities that have ended, and looks for hangs.
    fn tick(&mut self) -> Result<(), String> {
        let end = now() + TICK;
        while let Some(left) = end.checked_sub(now()).filter(|left| left.as_millis() > 0) {
            for (incarnation, report) in self.cluster.reports(left)? {
                self.on_report(incarnation, report);
            }
        }
        let before = std::mem::replace(&mut self.last_tick, now());
        let gap = self.last_tick - before;
        if gap > STALL {
            self.record_fault(before, Fault::Stall);
        }
        self.run_time += gap.min(STALL);
        self.end_faults();
        self.end_outage();
        self.let_exit();
        self.retire_activities()?;

        let hangs = |activity: &Activity| self.run_time > activity.last_event + patience();
        let Some(hung) = self.activities.iter().find(|(_, activity)| hangs(activity)) else {
            return Ok(());
        };
        self.cluster.command_all(&Command::Explain);
        thread::sleep(Duration::from_secs(1));
        Err(format!("an operation has not completed in {:?}: {hung:?}", patience()))
    }

    fn on_report(&mut self, incarnation: Incarnation, report: Report) {
        match report {
            // The final reports of a node that has been replaced may include this.
            Report::Ready { .. }
                if self.cluster.nodes[incarnation.slot].incarnation != incarnation => {}
            Report::Ready { address, resources } => {
                self.cluster.nodes[incarnation.slot].ready = Some((address, resources));
            }
            Report::Resources(resources) => {
                self.resources_by_slot[incarnation.slot] = Some(resources)
            }
            Report::Event(id, event) => self.on_event(incarnation, id, event),
        }
    }
}
