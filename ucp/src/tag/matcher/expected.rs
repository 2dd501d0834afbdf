//! The queue of posted receives.

use rucx_ucs::table::Id;

use super::chains::{Chains, MAX_LINEAR_SEARCH, Node};
use super::pattern::{Pattern, Shape};

/// Receives that wait for a message. Each is an `R`, which needs an id only to be hashed. So a
/// search takes a function that gives it one.
#[derive(Debug)]
pub(crate) struct Expected<R> {
    /// From `first` on, the receives that are newer than all in `chains`, in order.
    recent: Vec<(R, Pattern)>,
    first: usize,
    chains: Chains,
    /// Each shape in use in `chains`, with the number of receives that have it.
    shapes: Vec<(Shape, usize)>,
    posted: u64,
}

impl<R> Default for Expected<R> {
    fn default() -> Self {
        Self {
            recent: Vec::new(),
            first: 0,
            chains: Chains::default(),
            shapes: Vec::new(),
            posted: 0,
        }
    }
}

impl<R: Copy + PartialEq + From<Id> + TryInto<Id>> Expected<R> {
    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.first == self.recent.len() && self.chains.len == 0
    }

    /// Whether the next receive must make room.
    #[inline(always)]
    pub(crate) fn is_full(&self) -> bool {
        self.recent.len() == self.recent.capacity()
    }

    #[inline(always)]
    pub(crate) fn post(&mut self, receive: R, pattern: Pattern) {
        if self.is_full() {
            self.make_room();
        }
        self.post_within_capacity(receive, pattern);
    }

    #[inline(always)]
    pub(crate) fn post_within_capacity(&mut self, receive: R, pattern: Pattern) {
        assert!(!self.is_full());
        self.recent.push((receive, pattern));
    }

    #[cold]
    fn make_room(&mut self) {
        self.recent.drain(..std::mem::take(&mut self.first));
        self.recent.reserve(self.recent.len().max(64));
    }

    /// Removes the oldest receive of all, if it is not hashed and accepts this message.
    #[inline(always)]
    pub(crate) fn take_oldest(&mut self, tag: u64, source: u64) -> Option<R> {
        if self.chains.len > 0 {
            std::hint::cold_path();
            return None;
        }
        let &(oldest, _) = self.recent.get(self.first).filter(|it| it.1.accepts(tag, source))?;
        self.drop_first();
        Some(oldest)
    }

    /// Removes the oldest receive that accepts this message.
    #[inline(always)]
    pub(crate) fn take(
        &mut self,
        tag: u64,
        source: u64,
        identify: impl FnMut(R) -> Id,
    ) -> Option<R> {
        if self.chains.len > 0
            && let Some(id) = self.take_hashed(tag, source)
        {
            return Some(id.into());
        }
        self.take_recent(
            #[inline(always)]
            move |(_, pattern)| pattern.accepts(tag, source),
            identify,
        )
    }

    /// Removes a receive, unless it has matched.
    pub(crate) fn remove(&mut self, receive: R, identify: impl FnMut(R) -> Id) -> Option<R> {
        if self.first < self.recent.len()
            && let Some((newest, _)) = self.recent.pop_if(|it| it.0 == receive)
        {
            return Some(newest);
        }
        if receive.try_into().is_ok_and(|id| self.remove_hashed(id)) {
            return Some(receive);
        }
        self.take_recent(|it| it.0 == receive, identify)
    }

    #[inline(always)]
    fn take_recent(
        &mut self,
        wanted: impl Fn(&(R, Pattern)) -> bool,
        identify: impl FnMut(R) -> Id,
    ) -> Option<R> {
        let waiting = &mut self.recent[self.first..];
        let passed = waiting.iter().position(wanted).unwrap_or(waiting.len());
        let found = waiting.get(passed).map(|it| it.0);
        if passed > MAX_LINEAR_SEARCH {
            self.hash_oldest(passed, identify);
        } else if found.is_some() {
            (0..passed).rev().for_each(|place| waiting[place + 1] = waiting[place]);
        }
        found.inspect(|_| self.drop_first())
    }

    /// A queue that runs empty starts again at the front, whose memory is in the cache.
    #[inline(always)]
    fn drop_first(&mut self) {
        self.first += 1;
        if self.first == self.recent.len() {
            self.first = 0;
            self.recent.clear();
        }
    }

    #[cold]
    fn hash_oldest(&mut self, count: usize, mut identify: impl FnMut(R) -> Id) {
        for place in self.first..self.first + count {
            let (receive, pattern) = self.recent[place];
            self.hash(identify(receive), pattern);
        }
        self.first += count;
    }

    fn hash(&mut self, id: Id, pattern: Pattern) {
        self.posted += 1;
        self.chains.insert(id, pattern, self.posted);
        match self.shapes.iter_mut().find(|(shape, _)| *shape == pattern.shape()) {
            Some((_, count)) => *count += 1,
            None => self.shapes.push((pattern.shape(), 1)),
        }
    }

    #[cold]
    #[inline(never)]
    fn take_hashed(&mut self, tag: u64, source: u64) -> Option<Id> {
        let mut oldest: Option<&Node> = None;
        for &(shape, _) in &self.shapes {
            let accepts = |node: &Node| node.pattern.accepts(tag, source);
            let found = self.chains.find(shape.around(tag, source), accepts);
            if found.is_some_and(|node| oldest.is_none_or(|oldest| node.order < oldest.order)) {
                oldest = found;
            }
        }
        let id = oldest?.id;
        self.remove_hashed(id);
        Some(id)
    }

    #[inline]
    fn remove_hashed(&mut self, id: Id) -> bool {
        let Some(pattern) = self.chains.remove(id) else { return false };
        if let Some(position) = self.shapes.iter().position(|(shape, _)| *shape == pattern.shape())
        {
            self.shapes[position].1 -= 1;
            if self.shapes[position].1 == 0 {
                self.shapes.swap_remove(position);
            }
        }
        true
    }
}
