//! Back-pressure: a receiver lets each peer send so many bytes of messages that it may have to keep.
//!
//! Every peer starts with the same credit, so nothing is exchanged before the first message. A
//! sender may start a message while it has any credit at all, and overdraws by at most that
//! message. The receiver grants more credit when half of a peer's window is spent. Once half the
//! budget is in use, it asks senders to use rendezvous. Once all of it is, it gives credit only to
//! peers with few unexpected messages. Since a new peer brings credit of its own, none is admitted
//! while peers that have left fill the budget.

/// What every peer may send before it has heard from the receiver.
const FIRST_WINDOW: usize = 256 << 10;
const MAX_WINDOW: usize = 8 << 20;
/// What a message costs beyond its bytes: its receive descriptor.
pub(crate) const DESCRIPTOR_COST: usize = 256;

/// A credit update from a receiver to a sender.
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

/// A sender's credit with one peer.
#[derive(Debug)]
pub(crate) struct TxCredits {
    credit: i64,
    pressure: Pressure,
}

impl Default for TxCredits {
    fn default() -> Self {
        Self { credit: FIRST_WINDOW as i64, pressure: Pressure::Low }
    }
}

impl TxCredits {
    #[inline]
    pub(crate) fn can_send(&self) -> bool {
        self.credit > 0
    }

    /// Messages under this length may be sent eagerly now.
    #[inline]
    pub(crate) fn eager_below(&self) -> usize {
        match self.pressure {
            _ if !self.can_send() => 0,
            Pressure::Low => usize::MAX,
            _ => DESCRIPTOR_COST / 4 + 1,
        }
    }

    /// Whether sending waits for the receiving application, and not just for its progress.
    pub(crate) fn is_stalled(&self) -> bool {
        !self.can_send() && self.pressure == Pressure::Full
    }

    #[inline]
    pub(crate) fn spend(&mut self, len: usize) {
        self.credit -= (len + DESCRIPTOR_COST) as i64;
    }

    pub(crate) fn accept(&mut self, grant: Grant) {
        self.credit = self.credit.saturating_add(grant.bytes.into());
        self.pressure = grant.pressure;
    }
}

/// The receiver's record of one peer.
#[derive(Debug)]
pub(crate) struct RxCredits {
    credit: i64,
    low_water: i64,
    held: usize,
    told: Pressure,
    /// Once the peer has disconnected: the bytes of its endpoint record, which stays while its messages do.
    overhead: Option<usize>,
}

impl Default for RxCredits {
    fn default() -> Self {
        let credit = FIRST_WINDOW as i64;
        Self { credit, low_water: credit / 2, held: 0, told: Pressure::Low, overhead: None }
    }
}

impl RxCredits {
    /// Notes the arrival of a message, and says whether it is time for [`Budget::review`].
    #[inline]
    pub(crate) fn charge(&mut self, len: usize) -> bool {
        self.credit -= (len + DESCRIPTOR_COST) as i64;
        self.credit < self.low_water
    }

    /// Whether the peer had no credit for the message that was just charged.
    pub(crate) fn was_overdrawn(&self, len: usize) -> bool {
        self.credit + (len + DESCRIPTOR_COST) as i64 <= 0
    }

    /// Whether the peer will send no more.
    #[inline(always)]
    pub(crate) fn has_departed(&self) -> bool {
        self.overhead.is_some()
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

    /// The highest pressure that a grant could report now.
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
    pub(crate) fn admits_peers(&self) -> bool {
        self.departed < self.largest_message()
    }

    /// Charges a kept message to the budget. `rx_credits` is `None` if its endpoint is gone.
    #[inline]
    pub(crate) fn hold(&mut self, rx_credits: Option<&mut RxCredits>, bytes: usize) {
        self.held += bytes;
        if rx_credits.as_ref().is_none_or(|rx_credits| rx_credits.overhead.is_some()) {
            self.departed += bytes;
        }
        rx_credits.into_iter().for_each(|rx_credits| rx_credits.held += bytes);
    }

    /// Undoes `hold`.
    #[inline]
    pub(crate) fn release(&mut self, rx_credits: Option<&mut RxCredits>, bytes: usize) {
        self.held -= bytes;
        if rx_credits.as_ref().is_none_or(|rx_credits| rx_credits.overhead.is_some()) {
            self.departed -= bytes;
        }
        rx_credits.into_iter().for_each(|rx_credits| rx_credits.held -= bytes);
    }

    /// Notes that a peer will send no more. While any of its messages are kept, `overhead` bytes count too.
    pub(crate) fn note_departure(&mut self, rx_credits: &mut RxCredits, overhead: usize) {
        if rx_credits.overhead.is_none() {
            let overhead = if rx_credits.holds_messages() { overhead } else { 0 };
            rx_credits.overhead = Some(overhead);
            self.departed += rx_credits.held + overhead;
        }
    }

    /// Forgets a peer that has left. Its messages count until they are released.
    pub(crate) fn close(&mut self, rx_credits: RxCredits) {
        self.departed -= rx_credits.overhead.unwrap_or(0);
    }

    /// The grant that is due to one of `peers` peers, if any.
    pub(crate) fn review(&self, rx_credits: &mut RxCredits, peers: usize) -> Option<Grant> {
        let window = if self.held < self.limit {
            (self.limit / 4 / peers.max(1)).clamp(FIRST_WINDOW, MAX_WINDOW)
        } else {
            FIRST_WINDOW.saturating_sub(rx_credits.held)
        } as i64;
        let (mut bytes, mut pressure) = (0, Pressure::Full);
        if window >= FIRST_WINDOW as i64 / 4 {
            pressure = self.pressure().min(Pressure::High);
            rx_credits.low_water = window / 2;
            if rx_credits.credit < rx_credits.low_water {
                bytes = u32::try_from(window - rx_credits.credit).unwrap_or(u32::MAX);
                rx_credits.credit += i64::from(bytes);
            }
        }
        let news = std::mem::replace(&mut rx_credits.told, pressure) != pressure;
        (news || bytes > 0).then_some(Grant { bytes, pressure })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: usize = 8 << 20;

    #[derive(Default)]
    struct Peer {
        tx_credits: TxCredits,
        rx_credits: RxCredits,
    }

    impl Peer {
        /// Sends a message of `len` bytes, which the receiver keeps or consumes.
        fn send(&mut self, budget: &mut Budget, len: usize, kept: bool) -> bool {
            if !self.tx_credits.can_send() {
                return false;
            }
            let len = if self.tx_credits.eager_below() > len { len } else { 0 };
            self.tx_credits.spend(len);
            if kept {
                budget.hold(Some(&mut self.rx_credits), len + DESCRIPTOR_COST);
            }
            if self.rx_credits.charge(len) {
                assert!(!self.rx_credits.was_overdrawn(len));
                self.review(budget);
            }
            true
        }

        fn review(&mut self, budget: &Budget) {
            if let Some(grant) = budget.review(&mut self.rx_credits, 4) {
                self.tx_credits.accept(grant);
            }
        }
    }

    #[test]
    fn a_flood_turns_into_envelopes_then_stalls_and_resumes_when_drained() {
        let (mut budget, mut peer) = (Budget::new(LIMIT), Peer::default());
        while peer.tx_credits.eager_below() > 4096 {
            assert!(peer.send(&mut budget, 4096, true));
        }
        assert!((LIMIT / 2..LIMIT).contains(&budget.held()));
        while peer.send(&mut budget, 4096, true) {}
        assert!(peer.tx_credits.is_stalled() && peer.rx_credits.told == Pressure::Full);
        assert!((LIMIT..LIMIT * 5 / 4).contains(&budget.held()));

        budget.release(Some(&mut peer.rx_credits), budget.held());
        peer.review(&budget);
        assert!(peer.tx_credits.can_send() && peer.tx_credits.eager_below() > 4096);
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
        let mut rx_credits = RxCredits::default();
        assert!(rx_credits.charge(FIRST_WINDOW) && !rx_credits.was_overdrawn(FIRST_WINDOW));
        assert!(rx_credits.charge(0) && rx_credits.was_overdrawn(0));
    }
}
