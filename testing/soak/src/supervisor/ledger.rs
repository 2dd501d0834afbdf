//! The record of one activity, and the verdict on it. No I/O happens here.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::protocol::{Kind, Life, News, Receipt};

/// Something that was done to an activity.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fault {
    Kill(Life),
    /// The process called `exit`, with its connections open.
    Exit(Life),
    Stop(Life),
    /// The host drops all that arrives, or has its link taken down.
    Cut(usize),
    /// A member closed or aborted in mid-course.
    Quit(Life),
    /// The whole machine stood still.
    Stall,
}

#[derive(Debug)]
pub(super) struct Member {
    pub(super) life: Life,
    pub(super) up_since: Option<Duration>,
    pub(super) failures: Vec<(Duration, String)>,
    pub(super) is_dead: bool,
    /// There once it has ended.
    receipt: Option<Receipt>,
    succeeded: BTreeSet<u32>,
    /// Those of them that a flush or a close has covered.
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
        self.is_dead || self.receipt.is_some()
    }
}

#[derive(Debug)]
pub(super) struct Activity {
    pub(super) kind: Kind,
    pub(super) members: Vec<Member>,
    pub(super) faults: Vec<(Duration, Fault)>,
    /// When a member was last heard of, on the supervisor's own clock.
    pub(super) last_news: Duration,
}

/// What the verdict has compared.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Audit {
    /// Successes that were found again at the receiver.
    pub(super) confirmed: usize,
    /// Unflushed sends that were in the kernel when their tcp connection ended, by what ended it.
    pub(super) lost_to_cuts: usize,
    pub(super) lost_to_kills: usize,
}

impl Activity {
    pub(super) fn new(kind: Kind, lives: &[Life], last_news: Duration) -> Self {
        let member = |&life| Member {
            life,
            up_since: None,
            failures: Vec::new(),
            is_dead: false,
            receipt: None,
            succeeded: BTreeSet::new(),
            flushed: BTreeSet::new(),
            cancelled: BTreeSet::new(),
            has_seen_failure: false,
            burst_ends: BTreeSet::new(),
            signalled: 0,
        };
        Self { kind, members: lives.iter().map(member).collect(), faults: Vec::new(), last_news }
    }

    pub(super) fn has(&self, life: Life) -> bool {
        self.members.iter().any(|member| member.life == life)
    }

    pub(super) fn crosses_hosts(&self) -> bool {
        self.members.iter().any(|member| member.life.host() != self.members[0].life.host())
    }

    /// Records a fault, if it concerns this activity.
    pub(super) fn suffer(&mut self, at: Duration, fault: Fault) {
        let is_concerned = match fault {
            Fault::Kill(life) | Fault::Exit(life) | Fault::Stop(life) | Fault::Quit(life) => {
                self.has(life)
            }
            Fault::Cut(host) => {
                self.crosses_hosts() && self.members.iter().any(|member| member.life.host() == host)
            }
            Fault::Stall => true,
        };
        if is_concerned {
            self.faults.push((at, fault));
        }
        for member in &mut self.members {
            member.is_dead |=
                [Fault::Kill, Fault::Exit].map(|end| end(member.life)).contains(&fault);
        }
    }

    pub(super) fn record(&mut self, life: Life, at: Duration, news: News) {
        let member = self.members.iter_mut().find(|member| member.life == life);
        let member = member.expect("only members report");
        match news {
            News::Up => member.up_since = Some(at),
            News::Sent { last, succeeded, cancelled } => {
                member.burst_ends.insert(last);
                member.succeeded.extend(succeeded);
                member.cancelled.extend(cancelled);
            }
            News::Signalled(count) => member.signalled = count,
            News::Quitting(at) => self.suffer(at, Fault::Quit(life)),
            News::Flushed => member.flushed.clone_from(&member.succeeded),
            News::Failed { at, error, is_clean_end } => {
                member.failures.push((at, error));
                member.has_seen_failure |= !is_clean_end;
            }
            News::Ended(receipt) => member.receipt = Some(receipt),
            News::Invitation(_) | News::ReadyToExit | News::Did { .. } => {}
        }
    }

    pub(super) fn is_over(&self) -> bool {
        self.members.iter().all(Member::is_over)
    }

    /// The members that use a connection. The target of transfers has none of its own.
    pub(super) fn callers(&self) -> &[Member] {
        if self.kind == Kind::Transfers { &self.members[..1] } else { &self.members }
    }

    pub(super) fn has_met(&self) -> bool {
        self.callers().iter().all(|member| member.up_since.is_some())
    }

    /// The verdict on an activity that is over.
    pub(super) fn judge(&self) -> Result<Audit, String> {
        for member in &self.members {
            for (at, error) in &member.failures {
                if !self.faults.iter().any(|&(when, fault)| when <= *at && self.explains(fault)) {
                    return Err(format!("{:?} failed for no reason: {error}", member.life));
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

    /// A peer that stands still is alive, so that fails only a meeting, which has a deadline.
    fn explains(&self, fault: Fault) -> bool {
        !matches!(fault, Fault::Stop(_) | Fault::Stall) || !self.has_met()
    }

    /// Sets what one member says it has sent against what the other has received.
    fn compare(&self, sender: &Member, receiver: &Member, audit: &mut Audit) -> Result<(), String> {
        let Some(Receipt { received, signals }) = &receiver.receipt else { return Ok(()) };
        let complain = |what: String| Err(format!("from {:?}, {what}", sender.life));
        let has_messages = self.kind != Kind::Transfers;
        let distinct = BTreeSet::from_iter(received.iter().copied());
        if distinct.len() < received.len() {
            return complain(format!("something arrived twice: {received:?}"));
        }
        if has_messages && !received.is_sorted() {
            return complain(format!("messages arrived out of order: {received:?}"));
        }
        if let Some(number) = distinct.intersection(&sender.cancelled).next() {
            return complain(format!("message {number} was cancelled, and arrived"));
        }
        // One increment may have been under way at a failure.
        if *signals > sender.signalled + u64::from(sender.is_dead || !sender.failures.is_empty()) {
            return complain(format!("{} signals arrived as {signals}", sender.signalled));
        }
        let has_happened = |fault| self.faults.iter().any(|&(_, other)| other == fault);
        if has_happened(Fault::Quit(receiver.life)) || has_messages && receiver.up_since.is_none() {
            return Ok(());
        }
        if *signals < sender.signalled {
            return complain(format!("{signals} of {} flushed signals arrived", sender.signalled));
        }
        let lost = Vec::from_iter(sender.succeeded.difference(&distinct));
        let was_cut = self.faults.iter().any(|(_, fault)| matches!(fault, Fault::Cut(_)));
        // In a session, other threads send on during the exit. And an exit does not wait for ever.
        let has_left_early = has_happened(Fault::Exit(sender.life))
            && (self.kind == Kind::Session || has_happened(Fault::Stop(receiver.life)));
        let was_severed = has_messages
            && self.crosses_hosts()
            && (was_cut || has_happened(Fault::Kill(sender.life)) || has_left_early);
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

    const SENDER: Life = Life { slot: 0, number: 1 };
    const NEIGHBOUR: Life = Life { slot: 1, number: 2 };
    const STRANGER: Life = Life { slot: 2, number: 3 };
    const START: Duration = Duration::ZERO;

    /// A session in which messages 1 to 3 and two signals succeeded, and message 4 was cancelled.
    fn session(receiver: Life, received: &[u32], signals: u64) -> Activity {
        let mut session = Activity::new(Kind::Session, &[SENDER, receiver], START);
        let receipt = Receipt { received: received.into(), signals };
        for (life, news) in [
            (SENDER, News::Up),
            (receiver, News::Up),
            (SENDER, News::Sent { last: 1, succeeded: vec![1], cancelled: vec![] }),
            (SENDER, News::Sent { last: 4, succeeded: vec![2, 3], cancelled: vec![4] }),
            (SENDER, News::Signalled(2)),
            (receiver, News::Ended(receipt)),
        ] {
            session.record(life, START, news);
        }
        session
    }

    #[test]
    fn each_kind_of_wrong_delivery_is_named() {
        assert_eq!(session(NEIGHBOUR, &[1, 2, 3], 2).judge().unwrap().confirmed, 5);
        for (received, signals, complaint) in [
            (&[1, 2][..], 2, "never arrived"),
            (&[1, 2, 2, 3], 2, "twice"),
            (&[1, 3, 2], 2, "out of order"),
            (&[1, 2, 3, 4], 2, "was cancelled"),
            (&[1, 2, 3], 1, "1 of 2 flushed"),
            (&[1, 2, 3], 3, "arrived as 3"),
        ] {
            let verdict = session(NEIGHBOUR, received, signals).judge().unwrap_err();
            assert!(verdict.contains(complaint), "{verdict}");
        }
    }

    /// The verdict once `fault` has struck, and the receiver has had an error.
    fn judge_after(
        mut activity: Activity,
        fault: Fault,
        is_clean_end: bool,
    ) -> Result<Audit, String> {
        activity.suffer(START, fault);
        let failure = News::Failed { at: START, error: "gone".into(), is_clean_end };
        activity.record(activity.members[1].life, START, failure);
        activity.judge()
    }

    #[test]
    fn a_killed_sender_loses_only_its_last_messages_and_only_over_tcp() {
        let killed = |receiver, received: &[u32]| {
            judge_after(session(receiver, received, 2), Fault::Kill(SENDER), false)
        };
        assert_eq!(killed(STRANGER, &[1]).unwrap().lost_to_kills, 2);
        assert_eq!(killed(STRANGER, &[1, 3]).unwrap().lost_to_kills, 1);
        assert!(killed(STRANGER, &[2, 3]).is_err() && killed(NEIGHBOUR, &[1]).is_err());
    }

    #[test]
    fn nothing_excuses_the_loss_of_what_was_flushed_or_a_clean_end_after_a_loss() {
        for fault in [Fault::Kill(SENDER), Fault::Cut(0)] {
            let verdict = judge_after(session(STRANGER, &[1], 2), fault, true).unwrap_err();
            assert!(verdict.contains("clean end"), "{verdict}");
            let mut flushed = session(STRANGER, &[1], 2);
            flushed.record(SENDER, START, News::Flushed);
            assert!(judge_after(flushed, fault, false).is_err());
        }
    }

    #[test]
    fn an_exit_loses_nothing_to_a_busy_receiver() {
        let exited = |received: &[u32]| {
            let departure = Activity { kind: Kind::Departure, ..session(STRANGER, received, 2) };
            judge_after(departure, Fault::Exit(SENDER), false)
        };
        assert!(exited(&[1, 2, 3]).is_ok() && exited(&[1, 2]).is_err());
    }

    #[test]
    fn a_failure_needs_an_earlier_cause_and_a_stop_is_none() {
        let failed_after = |seconds, fault| {
            let mut session = session(NEIGHBOUR, &[1, 2, 3], 2);
            let failure = News::Failed {
                at: Duration::from_secs(2),
                error: "reset".into(),
                is_clean_end: false,
            };
            session.record(NEIGHBOUR, START, failure);
            session.suffer(Duration::from_secs(seconds), fault);
            session.judge().is_ok()
        };
        assert!(failed_after(1, Fault::Kill(SENDER)) && !failed_after(3, Fault::Kill(SENDER)));
        for fault in [Fault::Stop(SENDER), Fault::Stall, Fault::Cut(0), Fault::Kill(STRANGER)] {
            assert!(!failed_after(1, fault), "{fault:?}");
        }
    }
}
