//! The requests in one send queue, numbered in order, and which of them are signalled.
//!
//! A completion ends its own request and all before it, so most need none. A request is signalled
//! if its caller asks, once in a quarter of the queue, and if somebody waits for it while no other
//! signal is under way. No I/O happens here.

use std::collections::VecDeque;

/// How soon the end of a request must be known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Urgency {
    /// Only when its slot is needed.
    Never,
    /// Without any further operation, but it may share a later request's completion.
    Soon,
    /// It gets a completion of its own.
    Now,
}

#[derive(Debug)]
pub(super) struct Outstanding<T> {
    requests: VecDeque<T>,
    /// The number of the oldest request.
    oldest: u64,
    /// One past the newest request that is signalled, and one past the newest that is waited for.
    signalled_until: u64,
    awaited_until: u64,
    signal_period: u64,
}

impl<T> Outstanding<T> {
    pub(super) fn new(depth: usize) -> Self {
        let signal_period = (depth as u64 / 4).max(1);
        Self {
            requests: VecDeque::new(),
            oldest: 0,
            signalled_until: 0,
            awaited_until: 0,
            signal_period,
        }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.requests.len()
    }

    /// How many requests have ended.
    #[inline]
    pub(super) fn ended(&self) -> u64 {
        self.oldest
    }

    /// The number that the next request gets.
    #[inline]
    pub(super) fn next_number(&self) -> u64 {
        self.oldest + self.requests.len() as u64
    }

    /// Enters a request, and says whether to signal it.
    #[inline(always)]
    pub(super) fn push(&mut self, request: T, urgency: Urgency) -> bool {
        self.requests.push_back(request);
        let until = self.next_number();
        if urgency != Urgency::Never {
            self.awaited_until = until;
        }
        let signalled =
            urgency == Urgency::Now || until - self.signalled_until >= self.signal_period;
        if signalled {
            self.signalled_until = until;
        }
        signalled
    }

    /// Called before the newest `count` requests are posted. Says whether to signal the last.
    #[inline]
    pub(super) fn signal_before_post(&mut self, count: usize) -> bool {
        let worth_it = count > 1 || (count == 1 && !self.is_signal_under_way());
        let signalled = worth_it && self.awaited_until > self.signalled_until;
        if signalled {
            self.signalled_until = self.next_number();
        }
        signalled
    }

    /// Notes that somebody waits for the requests before `number` to end.
    pub(super) fn await_until(&mut self, number: u64) {
        self.awaited_until = self.awaited_until.max(number);
    }

    /// Whether a request is waited for that no signal covers.
    #[inline]
    pub(super) fn lacks_signal(&self) -> bool {
        self.awaited_until > self.signalled_until.max(self.oldest)
    }

    #[inline]
    pub(super) fn is_signal_under_way(&self) -> bool {
        self.signalled_until > self.oldest
    }

    /// The number of the request in the queue that has these low bits.
    #[inline]
    pub(super) fn find(&self, low_bits: u32) -> Option<u64> {
        let position = low_bits.wrapping_sub(self.oldest as u32);
        ((position as usize) < self.requests.len()).then(|| self.oldest + u64::from(position))
    }

    /// Takes the oldest request and its number, if that is below `until`.
    #[inline]
    pub(super) fn pop_before(&mut self, until: u64) -> Option<(u64, T)> {
        let request = if self.oldest < until { self.requests.pop_front()? } else { return None };
        self.oldest += 1;
        Some((self.oldest - 1, request))
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = (u64, &mut T)> {
        (self.oldest..).zip(&mut self.requests)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Posts one request alone, and says whether it is signalled.
    fn post(outstanding: &mut Outstanding<()>, urgency: Urgency) -> bool {
        outstanding.push((), urgency) | outstanding.signal_before_post(1)
    }

    #[test]
    fn a_full_queue_always_has_a_signal_under_way() {
        for depth in 1..70 {
            let mut outstanding = Outstanding::new(depth);
            let signals = (0..depth).filter(|_| post(&mut outstanding, Urgency::Never)).count();
            assert!(
                outstanding.is_signal_under_way() && signals <= 7,
                "{signals} at depth {depth}"
            );
        }
    }

    #[test]
    fn messages_behind_a_signal_share_the_next() {
        let mut outstanding = Outstanding::new(256);
        assert_eq!([(); 3].map(|()| post(&mut outstanding, Urgency::Soon)), [true, false, false]);
        assert_eq!(outstanding.pop_before(1), Some((0, ())));
        assert_eq!(outstanding.pop_before(1), None);
        assert!(outstanding.lacks_signal() && !outstanding.is_signal_under_way());
        assert!(post(&mut outstanding, Urgency::Never));
        assert!(!outstanding.lacks_signal());
    }

    #[test]
    fn a_batch_has_one_signal_if_any_of_it_is_waited_for() {
        for (first, signalled) in [(Urgency::Soon, true), (Urgency::Never, false)] {
            let mut outstanding = Outstanding::new(256);
            assert!(!outstanding.push((), first) && !outstanding.push((), Urgency::Never));
            assert_eq!(outstanding.signal_before_post(2), signalled);
        }
    }

    #[test]
    fn low_bits_find_their_request_across_the_wrap() {
        let start = u64::from(u32::MAX);
        let mut outstanding =
            Outstanding { oldest: start, signalled_until: start, ..Outstanding::new(8) };
        post(&mut outstanding, Urgency::Now);
        post(&mut outstanding, Urgency::Now);
        let found = [u32::MAX - 1, u32::MAX, 0, 1].map(|bits| outstanding.find(bits));
        assert_eq!(found, [None, Some(start), Some(start + 1), None]);
    }
}
