//! Starting activities, passing their members' news on, and retiring them.

use super::Supervisor;
use super::cluster::{ELDERS, SLOTS};
use super::ledger::Activity;
use crate::protocol::{Kind, Life, News, Note, Order, Part, now};

const JOBS: usize = 2;

impl Supervisor {
    /// Starts at most one activity of each kind, among nodes that are picked at random.
    pub(super) fn start_activities(&mut self) {
        let nodes = self.cluster.nodes.iter().filter(|node| node.ready.is_some());
        let mut lives = Vec::from_iter(nodes.map(|node| node.life));
        self.rng.shuffle(&mut lives);
        let &[first, ref others @ ..] = &lives[..] else { return };
        // Left to chance, only one pair in five would use shm.
        let prefers_neighbour = self.rng.u8(..3) == 0;
        let is_fit = |other: &&Life| !prefers_neighbour || other.host() == first.host();
        let Some(&second) = others.iter().find(is_fit) else { return };

        if !self.running(Kind::Session).any(|session| session.has(first) && session.has(second)) {
            self.begin(Kind::Session, &[first, second]);
        }
        // An engine has one queue of completions, and one of notifications.
        let is_in_the_way = |transfers: &Activity| {
            transfers.members[0].life == first || transfers.members[1].life == second
        };
        if !self.running(Kind::Transfers).any(is_in_the_way) {
            self.begin(Kind::Transfers, &[first, second]);
        }
        if self.running(Kind::Departure).next().is_none() {
            self.begin(Kind::Departure, &[first, second]);
        }
        // A job that has lost a member before it met only waits for its deadline.
        let is_alive =
            |job: &&Activity| job.has_met() || job.members.iter().all(|it| !it.is_over());
        if self.running(Kind::Job).filter(is_alive).count() < JOBS {
            lives.truncate(self.rng.usize(2..=SLOTS));
            let pair = [first, second];
            self.begin(Kind::Job, if prefers_neighbour { &pair } else { &lives });
        }
    }

    fn running(&self, kind: Kind) -> impl Iterator<Item = &Activity> {
        self.activities.values().filter(move |activity| activity.kind == kind)
    }

    fn begin(&mut self, kind: Kind, members: &[Life]) {
        self.summary.activities += 1;
        let (id, seed) = (self.summary.activities, self.rng.u64(..));
        let by_address = kind == Kind::Session
            && self.rng.bool()
            && !self.out_of_step.contains(&(members[0], members[1]));
        let exits = kind == Kind::Departure
            && self.outages.is_none()
            && !ELDERS.contains(&members[1].slot)
            && (self.summary.exits == 0 || self.rng.u8(..6) == 0);
        // Before the orders, since a member may fail at once from a fault that is in force.
        let mut activity = Activity::new(kind, members, self.awake);
        self.faults.apply_to(&mut activity, self.awake);
        self.activities.insert(id, activity);
        for (rank, &life) in members.iter().enumerate() {
            let peer = by_address.then(|| &self.cluster.nodes[members[1 - rank].slot]);
            let address = peer.and_then(|peer| Some(peer.ready.as_ref()?.0.clone()));
            let part =
                Part { activity: id, kind, seed, members: members.into(), rank, address, exits };
            self.cluster.order(life, &Order::Begin(part));
        }
    }

    pub(super) fn hear_news(&mut self, life: Life, id: u64, news: News) {
        let activity = self.activities.get_mut(&id).expect("it lasts until all its members end");
        match &news {
            News::Invitation(bytes) => {
                for member in &activity.members[1..] {
                    let order = Order::Pass(id, Note::Invitation(bytes.clone()));
                    self.cluster.order(member.life, &order);
                }
            }
            News::Did { work, count, bytes, transport } => {
                self.summary.count(*work, transport, *count, *bytes);
            }
            News::ReadyToExit => self.faults.leaver = Some(life),
            _ => {}
        }
        let has_ended = matches!(news, News::Ended(_));
        activity.last_news = self.awake;
        activity.record(life, now(), news);
        if has_ended {
            self.call_off_for(life);
        }
    }

    /// Frees those that wait for `life` with no connection to it, wherever its part is over. All
    /// others must find out for themselves.
    pub(super) fn call_off_for(&mut self, life: Life) {
        for (&id, activity) in &self.activities {
            let Some(member) = activity.members.iter().find(|member| member.life == life) else {
                continue;
            };
            let waits_for_it = matches!(activity.kind, Kind::Transfers | Kind::Departure);
            if member.is_over() && (member.up_since.is_none() || waits_for_it) {
                for other in activity.members.iter().filter(|other| !other.is_over()) {
                    self.cluster.order(other.life, &Order::Pass(id, Note::CalledOff));
                }
            }
        }
    }

    /// Judges the activities that are over.
    pub(super) fn retire_activities(&mut self) -> Result<(), String> {
        for (id, activity) in self.activities.extract_if(.., |_, activity| activity.is_over()) {
            let audit = activity.judge().map_err(|why| format!("{why}\n{id}: {activity:?}"))?;
            self.summary.add(&activity, audit);
            if let (Kind::Session, [first, second], false) =
                (activity.kind, &activity.members[..], activity.has_met())
            {
                self.out_of_step.extend([(first.life, second.life), (second.life, first.life)]);
            }
        }
        Ok(())
    }
}
