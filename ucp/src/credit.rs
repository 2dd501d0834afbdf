//! Back-pressure: a receiver lets each peer send so many bytes of messages that it may have to keep.
//!
//! Every peer starts with the same credit, so nothing is exchanged before the first message. A
//! sender may start a message while it has any credit at all, and overdraws by at most that message.
//! The receiver tops a peer up when half its window is spent. Once half the budget is in use it asks
//! for envelopes only, and once all of it is, it gives credit only to peers that it holds little for.
//! Since a new peer brings credit of its own, none is admitted while peers that have left fill the budget.

/// What every peer may send before it has heard from the receiver.
const FIRST_WINDOW: usize = 256 << 10;
const MAX_WINDOW: usize = 8 << 20;
/// What a message costs beyond its bytes: the receiver's record of it.
pub(crate) const ENVELOPE: usize = 256;

/// The receiver's word to a sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Grant {
    pub(crate) bytes: u32,
    pub(crate) pressure: Pressure,
}

/// How full the receiver's budget is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Pressure {
    #[default]
    Low,
    /// Send by rendezvous whatever is larger than an envelope.
    High,
    /// As `High`, and no credit will come until the application receives something.
    Full,
}

/// The sender's side.
#[derive(Debug)]
pub(crate) struct Allowance {
    credit: i64,
    pressure: Pressure,
}

impl Default for Allowance {
    fn default() -> Self {
        Self { credit: FIRST_WINDOW as i64, pressure: Pressure::Low }
    }
}

impl Allowance {
    #[inline]
    pub(crate) fn can_send(&self) -> bool {
        self.credit > 0
    }

    /// Whether a message of `len` bytes may travel with its envelope.
    #[inline]
    pub(crate) fn allows_eager(&self, len: usize) -> bool {
        len <= ENVELOPE / 4 || self.pressure == Pressure::Low
    }

    /// Whether sending waits for the receiving application, and not just for its progress.
    pub(crate) fn is_stalled(&self) -> bool {
        !self.can_send() && self.pressure == Pressure::Full
    }

    #[inline]
    pub(crate) fn spend(&mut self, len: usize) {
        self.credit -= (len + ENVELOPE) as i64;
    }

    pub(crate) fn accept(&mut self, grant: Grant) {
        self.credit = self.credit.saturating_add(grant.bytes.into());
        self.pressure = grant.pressure;
    }
}

/// The receiver's record of one peer.
#[derive(Debug)]
pub(crate) struct Account {
    credit: i64,
    low_water: i64,
    held: usize,
    told: Pressure,
    /// Once the peer has left: what is kept for it besides its messages.
    overhead: Option<usize>,
}

impl Default for Account {
    fn default() -> Self {
        let credit = FIRST_WINDOW as i64;
        Self { credit, low_water: credit / 2, held: 0, told: Pressure::Low, overhead: None }
    }
}

impl Account {
    /// Notes the arrival of a message, and says whether it is time for [`Budget::review`].
    #[inline]
    pub(crate) fn charge(&mut self, len: usize) -> bool {
        self.credit -= (len + ENVELOPE) as i64;
        self.credit < self.low_water
    }

    /// As `charge`, unless a review would then be due.
    #[inline(always)]
    pub(crate) fn try_charge(&mut self, len: usize) -> bool {
        let left = self.credit - (len + ENVELOPE) as i64;
        if left >= self.low_water {
            self.credit = left;
        }
        left >= self.low_water
    }

    /// Whether the peer had no credit for the message that was just charged.
    pub(crate) fn was_overdrawn(&self, len: usize) -> bool {
        self.credit + (len + ENVELOPE) as i64 <= 0
    }

    /// Whether any message from this peer is being kept.
    pub(crate) fn holds_messages(&self) -> bool {
        self.held > 0
    }
}

/// The memory that a worker spends on messages that its application has not taken yet.
#[derive(Debug)]
pub(crate) struct Budget {
    limit: usize,
    held: usize,
    /// The part of `held` whose senders have left, and the records of those senders.
    departed: usize,
}

impl Budget {
    pub(crate) fn new(limit: usize) -> Self {
        Self { limit, held: 0, departed: 0 }
    }

    pub(crate) fn held(&self) -> usize {
        self.held
    }

    /// The worst that a peer could be told now.
    pub(crate) fn pressure(&self) -> Pressure {
        match self.held {
            held if held < self.limit / 2 => Pressure::Low,
            held if held < self.limit => Pressure::High,
            _ => Pressure::Full,
        }
    }

    /// The largest single message that the worker will keep.
    pub(crate) fn largest_message(&self) -> usize {
        self.limit.max(4 * FIRST_WINDOW)
    }

    /// Whether `bytes` more stay within the limit.
    pub(crate) fn has_room_for(&self, bytes: usize) -> bool {
        self.held.saturating_add(bytes) <= self.limit
    }

    /// Whether a new peer may connect.
    #[expect(dead_code)]
    pub(crate) fn admits_peers(&self) -> bool {
        self.departed < self.largest_message()
    }

    /// Counts a message. The account is gone if its endpoint is.
    #[inline]
    pub(crate) fn hold(&mut self, account: Option<&mut Account>, bytes: usize) {
        self.held += bytes;
        if account.as_ref().is_none_or(|account| account.overhead.is_some()) {
            self.departed += bytes;
        }
        account.into_iter().for_each(|account| account.held += bytes);
    }

    /// Undoes `hold`.
    #[inline]
    pub(crate) fn release(&mut self, account: Option<&mut Account>, bytes: usize) {
        self.held -= bytes;
        if account.as_ref().is_none_or(|account| account.overhead.is_some()) {
            self.departed -= bytes;
        }
        account.into_iter().for_each(|account| account.held -= bytes);
    }

    /// Notes that a peer will send no more. If messages of its are kept, so are `overhead` bytes.
    pub(crate) fn note_departure(&mut self, account: &mut Account, overhead: usize) {
        if account.overhead.is_none() {
            let overhead = if account.holds_messages() { overhead } else { 0 };
            account.overhead = Some(overhead);
            self.departed += account.held + overhead;
        }
    }

    /// Forgets a peer that has left. Its messages count until they are released.
    pub(crate) fn close(&mut self, account: Account) {
        self.departed -= account.overhead.unwrap_or(0);
    }

    /// What to tell one of `peers` peers, if anything.
    pub(crate) fn review(&self, account: &mut Account, peers: usize) -> Option<Grant> {
        let window = if self.held < self.limit {
            (self.limit / 4 / peers.max(1)).clamp(FIRST_WINDOW, MAX_WINDOW)
        } else {
            FIRST_WINDOW.saturating_sub(account.held)
        } as i64;
        let (mut bytes, mut pressure) = (0, Pressure::Full);
        if window >= FIRST_WINDOW as i64 / 4 {
            pressure = self.pressure().min(Pressure::High);
            account.low_water = window / 2;
            if account.credit < account.low_water {
                bytes = u32::try_from(window - account.credit).unwrap_or(u32::MAX);
                account.credit += i64::from(bytes);
            }
        }
        let news = std::mem::replace(&mut account.told, pressure) != pressure;
        (news || bytes > 0).then_some(Grant { bytes, pressure })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: usize = 8 << 20;

    #[derive(Default)]
    struct Peer {
        allowance: Allowance,
        account: Account,
    }

    impl Peer {
        /// Sends a message of `len` bytes, which the receiver keeps or consumes.
        fn send(&mut self, budget: &mut Budget, len: usize, kept: bool) -> bool {
            if !self.allowance.can_send() {
                return false;
            }
            let len = if self.allowance.allows_eager(len) { len } else { 0 };
            self.allowance.spend(len);
            if kept {
                budget.hold(Some(&mut self.account), len + ENVELOPE);
            }
            if self.account.charge(len) {
                assert!(!self.account.was_overdrawn(len));
                self.review(budget);
            }
            true
        }

        fn review(&mut self, budget: &Budget) {
            if let Some(grant) = budget.review(&mut self.account, 4) {
                self.allowance.accept(grant);
            }
        }
    }

    #[test]
    fn a_flood_turns_into_envelopes_then_stalls_and_resumes_when_drained() {
        let (mut budget, mut peer) = (Budget::new(LIMIT), Peer::default());
        while peer.allowance.allows_eager(4096) {
            assert!(peer.send(&mut budget, 4096, true));
        }
        assert!((LIMIT / 2..LIMIT).contains(&budget.held()));
        while peer.send(&mut budget, 4096, true) {}
        assert!(peer.allowance.is_stalled() && peer.account.told == Pressure::Full);
        assert!((LIMIT..LIMIT * 5 / 4).contains(&budget.held()));

        budget.release(Some(&mut peer.account), budget.held());
        peer.review(&budget);
        assert!(peer.allowance.can_send() && peer.allowance.allows_eager(4096));
    }

    #[test]
    fn a_full_budget_does_not_stop_a_peer_whose_messages_are_received() {
        let (mut budget, mut flooder, mut other) =
            (Budget::new(LIMIT), Peer::default(), Peer::default());
        while flooder.send(&mut budget, 8, true) {}
        assert!((0..100_000).all(|_| other.send(&mut budget, 8, false)));
    }

    #[test]
    fn sending_without_credit_is_noticed() {
        let mut account = Account::default();
        assert!(account.charge(FIRST_WINDOW) && !account.was_overdrawn(FIRST_WINDOW));
        assert!(account.charge(0) && account.was_overdrawn(0));
    }
}
