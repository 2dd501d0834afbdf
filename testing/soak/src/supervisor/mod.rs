//! Runs the soak: storms of traffic and faults, each followed by a calm in which leaks show.
//!
//! Its own clock stands still when the machine does, so a stall is never taken for a hang.

mod cluster;
mod faults;
mod ledger;
mod levels;
mod outages;
mod summary;
mod traffic;

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;
use std::{process, thread};

use rucx_testkit::{Rng, patience};

use self::cluster::{Cluster, SLOTS};
use self::faults::Faults;
use self::ledger::{Activity, Fault};
use self::levels::History;
use self::outages::Outages;
use self::summary::Summary;
use crate::Options;
use crate::protocol::{
    FAILURE_TIMEOUT, Level, Life, MEETING_TIMEOUT, Order, Report, SURVIVABLE_TIMEOUTS, now,
};

const STORM: Duration = Duration::from_secs(45);
/// How often activities and faults may start.
const TICK: Duration = Duration::from_millis(20);
/// A longer gap between two looks at the clock means that the machine stood still.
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
    /// The pairs of which one may have called `connect` more often than the other.
    out_of_step: HashSet<(Life, Life)>,
    /// The answers to the latest [`Order::Measure`].
    levels: [Option<Level>; SLOTS],
    history: History,
    summary: Summary,
    /// The time since the start, less the stalls.
    awake: Duration,
    last_look: Duration,
}

pub(crate) fn run(options: &Options) {
    let timeouts =
        if options.survivable { SURVIVABLE_TIMEOUTS } else { [FAILURE_TIMEOUT, MEETING_TIMEOUT] };
    let mut supervisor = Supervisor {
        rng: Rng::with_seed(options.seed),
        cluster: Cluster::start(timeouts),
        faults: Faults::default(),
        outages: options.survivable.then(Outages::default),
        activities: BTreeMap::new(),
        out_of_step: HashSet::new(),
        levels: [None; SLOTS],
        history: History::default(),
        summary: Summary::default(),
        awake: Duration::ZERO,
        last_look: now(),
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
            let end = (now() + STORM).min(start + length);
            self.storm(end)?;
            self.calm()?;
            let Summary { activities, kills, .. } = self.summary;
            eprintln!("{} s: {activities} activities, {kills} kills", (now() - start).as_secs());
            if now() >= start + length {
                return if options.check_times { self.summary.check_times() } else { Ok(()) };
            }
        }
    }

    /// Goes on beyond `end` if need be, until each kind of traffic and of fault has been seen.
    fn storm(&mut self, end: Duration) -> Result<(), String> {
        let give_up = self.awake + STORM + 2 * patience();
        while now() < end || self.summary.lack(self.outages.is_some()).is_some() {
            if let Some(lack) =
                self.summary.lack(self.outages.is_some()).filter(|_| self.awake > give_up)
            {
                return Err(format!("the soak has not seen {lack}"));
            }
            self.start_activities();
            let is_overdue = |activity: &Activity| self.awake > activity.last_news + OVERDUE;
            if !self.activities.values().any(|activity| activity.has_met() && is_overdue(activity))
            {
                if self.outages.is_some() { self.disturb() } else { self.hurt() }
            }
            self.tick()?;
        }
        Ok(())
    }

    /// Lets every activity end, and waits until each node holds no more than at its start.
    fn calm(&mut self) -> Result<(), String> {
        while !(self.activities.is_empty()
            && self.faults.are_over()
            && self.outages.as_ref().is_none_or(Outages::are_over))
        {
            self.tick()?;
        }
        let give_up = self.awake + patience();
        loop {
            self.levels = [None; SLOTS];
            self.cluster.order_all(&Order::Measure);
            while self.levels.iter().any(Option::is_none) {
                if self.awake > give_up + patience() {
                    return Err(format!("a node hangs in tidying up: {:?}", self.levels));
                }
                self.tick()?;
            }
            let levels = self.levels.map(|level| level.expect("all have answered"));
            let leak = self.cluster.nodes.iter().zip(levels).find_map(|(node, level)| {
                let (_, start) = node.ready.as_ref().expect("it has answered");
                let complain =
                    || format!("{:?} holds {level:?}, and at first {start:?}", node.life);
                (!levels::is_back(&level, start)).then(complain)
            });
            match leak {
                Some(leak) if self.awake > give_up => {
                    let sockets = self.cluster.hosts.iter().map(|host| host.run("ss", "-tanpoe"));
                    return Err(format!("{leak}\n{levels:?}\n{}", String::from_iter(sockets)));
                }
                Some(_) => {}
                None => {
                    return (0..SLOTS).try_for_each(|slot| self.history.add(slot, levels[slot]));
                }
            }
        }
    }

    /// Listens for one tick, and judges what has ended or hangs.
    fn tick(&mut self) -> Result<(), String> {
        let end = now() + TICK;
        while let Some(left) = end.checked_sub(now()).filter(|left| left.as_millis() > 0) {
            for (life, report) in self.cluster.reports(left)? {
                self.hear(life, report);
            }
        }
        let before = std::mem::replace(&mut self.last_look, now());
        let gap = self.last_look - before;
        if gap > STALL {
            self.inflict(before, Fault::Stall);
        }
        self.awake += gap.min(STALL);
        self.heal();
        self.end_disturbance();
        self.let_exit();
        self.retire_activities()?;

        let hangs = |activity: &Activity| self.awake > activity.last_news + patience();
        let Some(hung) = self.activities.iter().find(|(_, activity)| hangs(activity)) else {
            return Ok(());
        };
        self.cluster.order_all(&Order::Explain);
        thread::sleep(Duration::from_secs(1));
        Err(format!("an operation has not completed in {:?}: {hung:?}", patience()))
    }

    fn hear(&mut self, life: Life, report: Report) {
        match report {
            // The last words of a node that has been replaced may include this.
            Report::Ready { .. } if self.cluster.nodes[life.slot].life != life => {}
            Report::Ready { address, level } => {
                self.cluster.nodes[life.slot].ready = Some((address, level));
            }
            Report::Level(level) => self.levels[life.slot] = Some(level),
            Report::News(id, news) => self.hear_news(life, id, news),
        }
    }
}
