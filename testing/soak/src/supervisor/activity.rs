//! The record of one activity, and the check of its outcome. No I/O happens here.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::protocol::{Event, Incarnation, Kind, Received};

/// Something that was done to an activity.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fault {
    Kill(Incarnation),
    /// The process called `exit`, with its connections open.
    Exit(Incarnation),
    Stop(Incarnation),
    /// The host drops all that arrives, or has its link taken down.
    Cut(usize),
    /// A member closed or aborted before the activity is over.
    Quit(Incarnation),
    /// The whole machine stalled.
    Stall,
}

#[derive(Debug)]
pub(super) struct Member {
    pub(super) incarnation: Incarnation,
    pub(super) connected_at: Option<Duration>,
    pub(super) failures: Vec<(Duration, String)>,
    pub(super) is_dead: bool,
    /// Present once the member has ended.
    delivered: Option<Received>,
    succeeded: BTreeSet<u32>,
    /// The successes that a flush or a close has covered.
    flushed: BTreeSet<u32>,
    cancelled: BTreeSet<u32>,
    /// Whether it has had an error that is no clean end.
    has_seen_failure: bool,
    /// The last number of each burst. A burst starts when the one before has completed.
    burst_ends: BTreeSet<u32>,
    signalled: u64,
}

impl Member {
    pub(super) fn is_over(&self) -> bool {
        self.is_dead || self.delivered.is_some()
    }
}

#[derive(Debug)]
pub(super) struct Activity {
    pub(super) kind: Kind,
    pub(super) members: Vec<Member>,
    pub(super) faults: Vec<(Duration, Fault)>,
    /// When a member last reported, in the supervisor's run time.
    pub(super) last_event: Duration,
}

/// The counts from verifying an activity.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Audit {
    /// Successes that were found again at the receiver.
    pub(super) confirmed: usize,
    /// Unflushed sends that were in the kernel when their tcp connection ended, by what ended it.
    pub(super) lost_to_cuts: usize,
    pub(super) lost_to_kills: usize,
}

impl Activity {
    pub(super) fn new(kind: Kind, incarnations: &[Incarnation], last_event: Duration) -> Self {
        let member = |&incarnation| Member {
            incarnation,
            connected_at: None,
            failures: Vec::new(),
            is_dead: false,
            delivered: None,
            succeeded: BTreeSet::new(),
            flushed: BTreeSet::new(),
            cancelled: BTreeSet::new(),
            has_seen_failure: false,
            burst_ends: BTreeSet::new(),
            signalled: 0,
        };
        Self {
            kind,
            members: incarnations.iter().map(member).collect(),
            faults: Vec::new(),
            last_event,
        }
    }

    pub(super) fn has(&self, incarnation: Incarnation) -> bool {
        self.members.iter().any(|member| member.incarnation == incarnation)
    }

    pub(super) fn crosses_hosts(&self) -> bool {
        self.members
            .iter()
            .any(|member| member.incarnation.host() != self.members[0].incarnation.host())
    }

    /// Records a fault, if it concerns this activity.
    pub(super) fn record_fault(&mut self, at: Duration, fault: Fault) {
        let is_concerned = match fault {
            Fault::Kill(incarnation)
            | Fault::Exit(incarnation)
            | Fault::Stop(incarnation)
            | Fault::Quit(incarnation) => self.has(incarnation),
            Fault::Cut(host) => {
                self.crosses_hosts()
                    && self.members.iter().any(|member| member.incarnation.host() == host)
            }
            Fault::Stall => true,
        };
        if is_concerned {
            self.faults.push((at, fault));
        }
        for member in &mut self.members {
            member.is_dead |=
                [Fault::Kill, Fault::Exit].map(|end| end(member.incarnation)).contains(&fault);
        }
    }

    pub(super) fn record(&mut self, incarnation: Incarnation, at: Duration, event: Event) {
        let member = self.members.iter_mut().find(|member| member.incarnation == incarnation);
        let member = member.expect("only members report");
        match event {
            Event::Connected => member.connected_at = Some(at),
            Event::Sent { last, succeeded, cancelled } => {
                member.burst_ends.insert(last);
                member.succeeded.extend(succeeded);
                member.cancelled.extend(cancelled);
            }
            Event::Signalled(count) => member.signalled = count,
            Event::Quitting(at) => self.record_fault(at, Fault::Quit(incarnation)),
            Event::Flushed => member.flushed.clone_from(&member.succeeded),
            Event::Failed { at, error, is_clean_end } => {
                member.failures.push((at, error));
                member.has_seen_failure |= !is_clean_end;
            }
            Event::Ended(delivered) => member.delivered = Some(delivered),
            Event::Address(_) | Event::ReadyToExit | Event::Succeeded { .. } => {}
        }
    }

    pub(super) fn is_over(&self) -> bool {
        self.members.iter().all(Member::is_over)
    }

    /// The members that use a connection. The target of transfers has none of its own.
    pub(super) fn callers(&self) -> &[Member] {
        if self.kind == Kind::Transfers { &self.members[..1] } else { &self.members }
    }

    pub(super) fn is_connected(&self) -> bool {
        self.callers().iter().all(|member| member.connected_at.is_some())
    }

    /// Checks that each failure of an ended activity had a cause, and that nothing was lost.
    pub(super) fn verify(&self) -> Result<Audit, String> {
        for member in &self.members {
            for (at, error) in &member.failures {
                if !self.faults.iter().any(|&(when, fault)| when <= *at && self.explains(fault)) {
                    return Err(format!(
                        "{:?} failed without an injected fault: {error}",
                        member.incarnation
                    ));
                }
            }
        }
        let mut audit = Audit::default();
        if let ([first, second], false) = (&self.members[..], self.kind == Kind::Job) {
            self.compare(first, second, &mut audit)?;
            self.compare(second, first, &mut audit)?;
        }
        Ok(audit)
    }

    /// Whether `fault` may cause a failure. A stopped peer is alive, so it may only make connecting
    /// time out.
    fn explains(&self, fault: Fault) -> bool {
        !matches!(fault, Fault::Stop(_) | Fault::Stall) || !self.is_connected()
    }

    /// Compares what one member has sent with what the other has received.
    fn compare(&self, sender: &Member, receiver: &Member, audit: &mut Audit) -> Result<(), String> {
        let Some(Received { received, signals }) = &receiver.delivered else { return Ok(()) };
        let complain = |what: String| Err(format!("from {:?}, {what}", sender.incarnation));
        let has_messages = self.kind != Kind::Transfers;
        let distinct = BTreeSet::from_iter(received.iter().copied());
        if distinct.len() < received.len() {
            return complain(format!("something arrived twice: {received:?}"));
        }
        if has_messages && !received.is_sorted() {
            return complain(format!("messages arrived out of command: {received:?}"));
        }
        if let Some(number) = distinct.intersection(&sender.cancelled).next() {
            return complain(format!("message {number} was cancelled, and arrived"));
        }
        // One increment may have been under way at a failure.
        if *signals > sender.signalled + u64::from(sender.is_dead || !sender.failures.is_empty()) {
            return complain(format!("{} signals arrived as {signals}", sender.signalled));
        }
        let has_happened = |fault| self.faults.iter().any(|&(_, other)| other == fault);
        if has_happened(Fault::Quit(receiver.incarnation))
            || has_messages && receiver.connected_at.is_none()
        {
            return Ok(());
        }
        if *signals < sender.signalled {
            return complain(format!("{signals} of {} flushed signals arrived", sender.signalled));
        }
        let lost = Vec::from_iter(sender.succeeded.difference(&distinct));
        let was_cut = self.faults.iter().any(|(_, fault)| matches!(fault, Fault::Cut(_)));
        // In a session, other threads send on during the exit. And an exit does not wait for ever.
        let has_left_early = has_happened(Fault::Exit(sender.incarnation))
            && (self.kind == Kind::Session || has_happened(Fault::Stop(receiver.incarnation)));
        let was_severed = has_messages
            && self.crosses_hosts()
            && (was_cut || has_happened(Fault::Kill(sender.incarnation)) || has_left_early);
        if let Some(&&first) = lost.first() {
            // Within a burst, the data of a large message may follow the messages after it.
            let is_tail = distinct.last() <= sender.burst_ends.range(first..).next();
            if !(was_severed && is_tail) || sender.flushed.contains(&first) {
                return complain(format!("{lost:?} succeeded, and never arrived"));
            }
            if !receiver.has_seen_failure {
                return complain(format!(
                    "{lost:?} never arrived, and the receiver saw a clean end"
                ));
            }
        }
        audit.confirmed += sender.succeeded.len() - lost.len() + sender.signalled as usize;
        *if was_cut { &mut audit.lost_to_cuts } else { &mut audit.lost_to_kills } += lost.len();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SENDER: Incarnation = Incarnation { slot: 0, number: 1 };
    const LOCAL: Incarnation = Incarnation { slot: 1, number: 2 };
    const REMOTE: Incarnation = Incarnation { slot: 2, number: 3 };
    const START: Duration = Duration::ZERO;

    /// A session in which messages 1 to 3 and two signals succeeded, and message 4 was cancelled.
    fn session(receiver: Incarnation, received: &[u32], signals: u64) -> Activity {
        let mut session = Activity::new(Kind::Session, &[SENDER, receiver], START);
        let delivered = Received { received: received.into(), signals };
        for (incarnation, event) in [
            (SENDER, Event::Connected),
            (receiver, Event::Connected),
            (SENDER, Event::Sent { last: 1, succeeded: vec![1], cancelled: vec![] }),
            (SENDER, Event::Sent { last: 4, succeeded: vec![2, 3], cancelled: vec![4] }),
            (SENDER, Event::Signalled(2)),
            (receiver, Event::Ended(delivered)),
        ] {
            session.record(incarnation, START, event);
        }
        session
    }

    #[test]
    fn each_kind_of_wrong_delivery_is_named() {
        assert_eq!(session(LOCAL, &[1, 2, 3], 2).verify().unwrap().confirmed, 5);
        for (received, signals, complaint) in [
            (&[1, 2][..], 2, "never arrived"),
            (&[1, 2, 2, 3], 2, "twice"),
            (&[1, 3, 2], 2, "out of command"),
            (&[1, 2, 3, 4], 2, "was cancelled"),
            (&[1, 2, 3], 1, "1 of 2 flushed"),
            (&[1, 2, 3], 3, "arrived as 3"),
        ] {
            let verdict = session(LOCAL, received, signals).verify().unwrap_err();
            assert!(verdict.contains(complaint), "{verdict}");
        }
    }

    /// Verifies the activity after `fault`, and an error at the receiver.
    fn verify_after(
        mut activity: Activity,
        fault: Fault,
        is_clean_end: bool,
    ) -> Result<Audit, String> {
        activity.record_fault(START, fault);
        let failure = Event::Failed { at: START, error: "gone".into(), is_clean_end };
        activity.record(activity.members[1].incarnation, START, failure);
        activity.verify()
    }

    #[test]
    fn a_killed_sender_loses_only_its_last_messages_and_only_over_tcp() {
        let killed = |receiver, received: &[u32]| {
            verify_after(session(receiver, received, 2), Fault::Kill(SENDER), false)
        };
        assert_eq!(killed(REMOTE, &[1]).unwrap().lost_to_kills, 2);
        assert_eq!(killed(REMOTE, &[1, 3]).unwrap().lost_to_kills, 1);
        assert!(killed(REMOTE, &[2, 3]).is_err() && killed(LOCAL, &[1]).is_err());
    }

    #[test]
    fn nothing_excuses_the_loss_of_what_was_flushed_or_a_clean_end_after_a_loss() {
        for fault in [Fault::Kill(SENDER), Fault::Cut(0)] {
            let verdict = verify_after(session(REMOTE, &[1], 2), fault, true).unwrap_err();
            assert!(verdict.contains("clean end"), "{verdict}");
            let mut flushed = session(REMOTE, &[1], 2);
            flushed.record(SENDER, START, Event::Flushed);
            assert!(verify_after(flushed, fault, false).is_err());
        }
    }

    #[test]
    fn an_exit_loses_nothing_to_a_busy_receiver() {
        let exited = |received: &[u32]| {
            let departure = Activity { kind: Kind::Departure, ..session(REMOTE, received, 2) };
            verify_after(departure, Fault::Exit(SENDER), false)
        };
        assert!(exited(&[1, 2, 3]).is_ok() && exited(&[1, 2]).is_err());
    }

    #[test]
    fn a_failure_needs_an_earlier_cause_and_a_stop_is_none() {
        let failed_after = |seconds, fault| {
            let mut session = session(LOCAL, &[1, 2, 3], 2);
            let failure = Event::Failed {
                at: Duration::from_secs(2),
                error: "reset".into(),
                is_clean_end: false,
            };
            session.record(LOCAL, START, failure);
            session.record_fault(Duration::from_secs(seconds), fault);
            session.verify().is_ok()
        };
        assert!(failed_after(1, Fault::Kill(SENDER)) && !failed_after(3, Fault::Kill(SENDER)));
        for fault in [Fault::Stop(SENDER), Fault::Stall, Fault::Cut(0), Fault::Kill(REMOTE)] {
            assert!(!failed_after(1, fault), "{fault:?}");
        }
    }
}
