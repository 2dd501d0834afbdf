//! Starting activities, forwarding their members' events, and retiring them.

use super::Supervisor;
use super::activity::Activity;
use super::cluster::{NEVER_KILLED, SLOTS};
use crate::protocol::{Assignment, Command, Event, Incarnation, Kind, Notice, now};

const JOBS: usize = 2;

impl Supervisor {
    /// Starts at most one activity of each kind, among nodes that are picked at random.
    pub(super) fn start_activities(&mut self) {
        let nodes = self.cluster.nodes.iter().filter(|node| node.ready.is_some());
        let mut incarnations = Vec::from_iter(nodes.map(|node| node.incarnation));
        self.rng.shuffle(&mut incarnations);
        let &[first, ref others @ ..] = &incarnations[..] else { return };
        // Left to chance, only one pair in five would use shm.
        let prefers_same_host = self.rng.u8(..3) == 0;
        let is_fit = |other: &&Incarnation| !prefers_same_host || other.host() == first.host();
        let Some(&second) = others.iter().find(is_fit) else { return };

        if !self.running(Kind::Session).any(|session| session.has(first) && session.has(second)) {
            self.begin(Kind::Session, &[first, second]);
        }
        // An engine has one queue of completions, and one of notifications.
        let is_in_the_way = |transfers: &Activity| {
            transfers.members[0].incarnation == first || transfers.members[1].incarnation == second
        };
        if !self.running(Kind::Transfers).any(is_in_the_way) {
            self.begin(Kind::Transfers, &[first, second]);
        }
        if self.running(Kind::Departure).next().is_none() {
            self.begin(Kind::Departure, &[first, second]);
        }
        // A job that has lost a member before it connected only waits for its deadline.
        let is_alive =
            |job: &&Activity| job.is_connected() || job.members.iter().all(|it| !it.is_over());
        if self.running(Kind::Job).filter(is_alive).count() < JOBS {
            incarnations.truncate(self.rng.usize(2..=SLOTS));
            let pair = [first, second];
            self.begin(Kind::Job, if prefers_same_host { &pair } else { &incarnations });
        }
    }

    fn running(&self, kind: Kind) -> impl Iterator<Item = &Activity> {
        self.activities.values().filter(move |activity| activity.kind == kind)
    }

    fn begin(&mut self, kind: Kind, members: &[Incarnation]) {
        self.summary.activities += 1;
        let (id, seed) = (self.summary.activities, self.rng.u64(..));
        let by_address = kind == Kind::Session
            && self.rng.bool()
            && !self.out_of_step.contains(&(members[0], members[1]));
        let exits = kind == Kind::Departure
            && self.outages.is_none()
            && !NEVER_KILLED.contains(&members[1].slot)
            && (self.summary.exits == 0 || self.rng.u8(..6) == 0);
        // The activity is recorded before the commands are sent, since a member may fail at once
        // from a fault that is in force.
        let mut activity = Activity::new(kind, members, self.run_time);
        self.faults.apply_to(&mut activity, self.run_time);
        self.activities.insert(id, activity);
        for (rank, &incarnation) in members.iter().enumerate() {
            let peer = by_address.then(|| &self.cluster.nodes[members[1 - rank].slot]);
            let address = peer.and_then(|peer| Some(peer.ready.as_ref()?.0.clone()));
            let assignment = Assignment {
                activity: id,
                kind,
                seed,
                members: members.into(),
                rank,
                address,
                exits,
            };
            self.cluster.command(incarnation, &Command::Begin(assignment));
        }
    }

    pub(super) fn on_event(&mut self, incarnation: Incarnation, id: u64, event: Event) {
        let activity = self.activities.get_mut(&id).expect("it lasts until all its members end");
        match &event {
            Event::Address(bytes) => {
                for member in &activity.members[1..] {
                    let command = Command::Pass(id, Notice::Address(bytes.clone()));
                    self.cluster.command(member.incarnation, &command);
                }
            }
            Event::Succeeded { work, count, bytes, transport } => {
                self.summary.count(*work, transport, *count, *bytes);
            }
            Event::ReadyToExit => self.faults.exiting = Some(incarnation),
            _ => {}
        }
        let has_ended = matches!(event, Event::Ended(_));
        activity.last_event = self.run_time;
        activity.record(incarnation, now(), event);
        if has_ended {
            self.cancel_waits_for(incarnation);
        }
    }

    /// Cancels the members that wait for `incarnation` without a connection to it, in each activity
    /// that it has left. Members with a connection must detect the failure themselves.
    pub(super) fn cancel_waits_for(&mut self, incarnation: Incarnation) {
        for (&id, activity) in &self.activities {
            let Some(member) =
                activity.members.iter().find(|member| member.incarnation == incarnation)
            else {
                continue;
            };
            let waits_for_it = matches!(activity.kind, Kind::Transfers | Kind::Departure);
            if member.is_over() && (member.connected_at.is_none() || waits_for_it) {
                for other in activity.members.iter().filter(|other| !other.is_over()) {
                    self.cluster.command(other.incarnation, &Command::Pass(id, Notice::Cancel));
                }
            }
        }
    }

    /// Verifies and removes the activities that are over.
    pub(super) fn retire_activities(&mut self) -> Result<(), String> {
        for (id, activity) in self.activities.extract_if(.., |_, activity| activity.is_over()) {
            let audit = activity.verify().map_err(|why| format!("{why}\n{id}: {activity:?}"))?;
            self.summary.add(&activity, audit);
            if let (Kind::Session, [first, second], false) =
                (activity.kind, &activity.members[..], activity.is_connected())
            {
                self.out_of_step.extend([
                    (first.incarnation, second.incarnation),
                    (second.incarnation, first.incarnation),
                ]);
            }
        }
        Ok(())
    }
}
