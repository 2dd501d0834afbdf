//! The requests in one send queue, numbered in order, and which of them are signalled.
//!
//! A completion ends its own request and all before it, so most need none. A request is signalled
//! if its caller asks, once in a quarter of the queue, and if somebody waits for it while no other
//! signal is under way. A request whose end needs no action has no record, and a run of such requests
//! ends in one step. No I/O happens here.

use std::collections::VecDeque;
use std::ops::Range;

/// How soon a request's completion is needed.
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
    /// Each behind its request's number.
    records: VecDeque<(u64, T)>,
    /// The numbers of the oldest request and of the next.
    oldest: u64,
    next: u64,
    /// One past the newest request that is signalled, and one past the newest that is waited for.
    signalled_until: u64,
    awaited_until: u64,
    signal_period: u64,
}

impl<T> Outstanding<T> {
    pub(super) fn new(depth: usize) -> Self {
        let signal_period = (depth as u64 / 4).max(1);
        Self {
            records: VecDeque::new(),
            oldest: 0,
            next: 0,
            signalled_until: 0,
            awaited_until: 0,
            signal_period,
        }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        (self.next - self.oldest) as usize
    }

    /// How many requests have ended.
    #[inline]
    pub(super) fn ended(&self) -> u64 {
        self.oldest
    }

    /// The number that the next request gets.
    #[inline]
    pub(super) fn next_number(&self) -> u64 {
        self.next
    }

    /// Enters a request, and says whether to signal it.
    #[inline(always)]
    pub(super) fn push(&mut self, record: Option<T>, urgency: Urgency) -> bool {
        if let Some(record) = record {
            self.records.push_back((self.next, record));
        }
        self.next += 1;
        let until = self.next;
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
        let signalled = self.awaited_until > self.signalled_until
            && (count > 1 || (count == 1 && !self.is_signal_under_way()));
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
        ((position as usize) < self.len()).then(|| self.oldest + u64::from(position))
    }

    /// Takes the oldest request with its record, or else all those before the first that has one.
    /// Their numbers are below `until`.
    #[inline]
    pub(super) fn pop_before(&mut self, until: u64) -> Option<(Range<u64>, Option<T>)> {
        let (start, until) = (self.oldest, until.min(self.next));
        if start >= until {
            return None;
        }
        let record = self.records.pop_front_if(|record| record.0 == start).map(|record| record.1);
        self.oldest = match record {
            Some(_) => start + 1,
            None => self.records.front().map_or(until, |record| record.0.min(until)),
        };
        Some((start..self.oldest, record))
    }

    /// Every request's number, and its record.
    pub(super) fn iter(&self) -> impl Iterator<Item = (u64, Option<&T>)> {
        let mut records = self.records.iter().peekable();
        let with_record =
            move |number| (number, records.next_if(|it| it.0 == number).map(|it| &it.1));
        (self.oldest..self.next).map(with_record)
    }

    pub(super) fn records_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.records.iter_mut().map(|record| &mut record.1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Posts one request alone, and says whether it is signalled.
    fn post(outstanding: &mut Outstanding<()>, urgency: Urgency) -> bool {
        outstanding.push(None, urgency) | outstanding.signal_before_post(1)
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
        assert_eq!(outstanding.pop_before(1), Some((0..1, None)));
        assert_eq!(outstanding.pop_before(1), None);
        assert!(outstanding.lacks_signal() && !outstanding.is_signal_under_way());
        assert!(post(&mut outstanding, Urgency::Never));
        assert!(!outstanding.lacks_signal());
    }

    #[test]
    fn a_batch_has_one_signal_if_any_of_it_is_waited_for() {
        for (first, signalled) in [(Urgency::Soon, true), (Urgency::Never, false)] {
            let mut outstanding = Outstanding::<()>::new(256);
            assert!(!outstanding.push(None, first) && !outstanding.push(None, Urgency::Never));
            assert_eq!(outstanding.signal_before_post(2), signalled);
        }
    }

    #[test]
    fn requests_without_records_end_in_runs() {
        let mut outstanding = Outstanding::new(256);
        for record in [None, None, Some('a'), Some('b'), None, None, None] {
            outstanding.push(record, Urgency::Never);
        }
        let recorded = outstanding.iter().filter_map(|(number, record)| record.map(|_| number));
        assert_eq!(Vec::from_iter(recorded), [2, 3]);
        let ended = Vec::from_iter(std::iter::from_fn(|| outstanding.pop_before(6)));
        assert_eq!(ended, [(0..2, None), (2..3, Some('a')), (3..4, Some('b')), (4..6, None)]);
        assert_eq!(outstanding.pop_before(u64::MAX), Some((6..7, None)));
        assert_eq!(outstanding.len(), 0);
    }

    #[test]
    fn low_bits_find_their_request_across_the_wrap() {
        let start = u64::from(u32::MAX);
        let mut outstanding = Outstanding {
            oldest: start,
            next: start,
            signalled_until: start,
            ..Outstanding::new(8)
        };
        post(&mut outstanding, Urgency::Now);
        post(&mut outstanding, Urgency::Now);
        let found = [u32::MAX - 1, u32::MAX, 0, 1].map(|bits| outstanding.find(bits));
        assert_eq!(found, [None, Some(start), Some(start + 1), None]);
    }
}
