//! Tag matching: the first posted receive takes the first message that arrived.
//!
//! Both queues are lists in order of age, since the oldest entry is nearly always the one wanted.
//! When a search has to skip many entries, they are hashed, in ordered chains. A message is then
//! looked up once for each distinct shape among the posted receives, and a receive once, whatever the
//! depth of the queues. Entries are stored by the index of their id, so queueing one allocates nothing.

use std::cell::RefCell;

use rucx_ucs::table::Id;

/// The `source` of a [`Pattern`] that takes messages from anyone. No id is zero.
pub(crate) const ANY_SOURCE: u64 = 0;

const NONE: u32 = u32::MAX;
const MIN_BUCKETS: usize = 64;
/// A search that has to pass more entries than this has them hashed.
const MAX_LINEAR_SEARCH: usize = 8;
/// The most partial or tied shapes that waiting messages are hashed by. Each costs about 64 bytes for
/// a message.
const MAX_INDEXES: usize = 4;

/// What a receive asks for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pattern {
    pub(crate) tag: u64,
    pub(crate) mask: u64,
    pub(crate) source: u64,
}

impl Pattern {
    #[inline]
    pub(crate) fn accepts(&self, tag: u64, source: u64) -> bool {
        (self.tag ^ tag) & self.mask == 0 && (self.source == ANY_SOURCE || self.source == source)
    }

    #[inline]
    fn shape(&self) -> Shape {
        Shape { mask: self.mask, is_tied: self.source != ANY_SOURCE }
    }
}

/// The parts of a message that a pattern looks at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Shape {
    mask: u64,
    is_tied: bool,
}

impl Shape {
    const WHOLE_TAG: Self = Self { mask: u64::MAX, is_tied: false };

    /// The pattern of this shape that accepts a message.
    #[inline]
    fn around(self, tag: u64, source: u64) -> Pattern {
        Pattern { tag, mask: self.mask, source: if self.is_tied { source } else { ANY_SOURCE } }
    }
}

#[derive(Clone, Copy, Debug)]
struct Links {
    previous: u32,
    next: u32,
}

#[derive(Clone, Copy, Debug)]
struct Node {
    id: Id,
    pattern: Pattern,
    order: u64,
    links: Links,
}

const VACANT: Node = Node {
    id: Id::from_bits(0),
    pattern: Pattern { tag: 0, mask: 0, source: ANY_SOURCE },
    order: 0,
    links: Links { previous: NONE, next: NONE },
};

#[inline(always)]
fn link(nodes: &mut [Node], head: &mut u32, index: u32) {
    let mut links = Links { previous: index, next: index };
    if *head == NONE {
        *head = index;
    } else {
        let tail = std::mem::replace(&mut nodes[*head as usize].links.previous, index);
        nodes[tail as usize].links.next = index;
        links = Links { previous: tail, next: *head };
    }
    nodes[index as usize].links = links;
}

#[inline(always)]
fn unlink(nodes: &mut [Node], head: &mut u32, index: u32) {
    let Links { previous, next } = nodes[index as usize].links;
    if next == index {
        *head = NONE;
        return;
    }
    nodes[previous as usize].links.next = next;
    nodes[next as usize].links.previous = previous;
    if *head == index {
        *head = next;
    }
}

/// Moves the last node of a ring to where its `order` belongs.
fn sort_last(nodes: &mut [Node], head: &mut u32, index: u32) {
    let order = nodes[index as usize].order;
    let later = find(nodes, *head, |node| node.order > order);
    let Some(mut later) = later.map(|node| node.id.index() as u32) else { return };
    unlink(nodes, head, index);
    link(nodes, &mut later, index);
    if *head == later {
        *head = index;
    }
}

#[inline]
fn find(nodes: &[Node], head: u32, mut wanted: impl FnMut(&Node) -> bool) -> Option<&Node> {
    let mut node = nodes.get(head as usize)?;
    while !wanted(node) {
        let next = node.links.next;
        if next == head {
            return None;
        }
        node = &nodes[next as usize];
    }
    Some(node)
}

/// Nodes hashed by their masked tag and their source, oldest first within a bucket.
#[derive(Debug)]
struct Chains {
    nodes: Vec<Node>,
    buckets: Vec<u32>,
    len: usize,
}

impl Default for Chains {
    fn default() -> Self {
        Self { nodes: Vec::new(), buckets: vec![NONE; MIN_BUCKETS], len: 0 }
    }
}

impl Chains {
    #[inline]
    fn bucket(&self, Pattern { tag, mask, source }: Pattern) -> usize {
        let source = source.wrapping_mul(0xd6e8_feb8_6659_fd93);
        let hash = ((tag & mask) ^ !mask ^ source).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (hash >> (u64::BITS - self.buckets.len().trailing_zeros())) as usize
    }

    #[inline]
    fn insert(&mut self, id: Id, pattern: Pattern, order: u64) {
        if id.index() >= self.nodes.len() || self.len >= self.buckets.len() {
            self.grow(id.index());
        }
        let node = &mut self.nodes[id.index()];
        (node.id, node.pattern, node.order) = (id, pattern, order);
        self.len += 1;
        let bucket = self.bucket(pattern);
        link(&mut self.nodes, &mut self.buckets[bucket], id.index() as u32);
    }

    /// Moves the node that was inserted last to where its `order` belongs.
    fn sort_last(&mut self, id: Id) {
        let bucket = self.bucket(self.nodes[id.index()].pattern);
        sort_last(&mut self.nodes, &mut self.buckets[bucket], id.index() as u32);
    }

    #[cold]
    fn grow(&mut self, index: usize) {
        if index >= self.nodes.len() {
            self.nodes.resize(index + 64, VACANT);
        }
        if self.len < self.buckets.len() {
            return;
        }
        let larger = vec![NONE; self.buckets.len() * 4];
        for mut head in std::mem::replace(&mut self.buckets, larger) {
            while head != NONE {
                let index = head;
                unlink(&mut self.nodes, &mut head, index);
                let bucket = self.bucket(self.nodes[index as usize].pattern);
                link(&mut self.nodes, &mut self.buckets[bucket], index);
            }
        }
    }

    #[inline]
    fn remove(&mut self, id: Id) -> Option<Pattern> {
        let node =
            self.nodes.get_mut(id.index()).filter(|node| node.id == id && id != VACANT.id)?;
        node.id = VACANT.id;
        let pattern = node.pattern;
        self.len -= 1;
        let bucket = self.bucket(pattern);
        unlink(&mut self.nodes, &mut self.buckets[bucket], id.index() as u32);
        Some(pattern)
    }

    #[inline]
    fn find(&self, pattern: Pattern, wanted: impl FnMut(&Node) -> bool) -> Option<&Node> {
        find(&self.nodes, self.buckets[self.bucket(pattern)], wanted)
    }
}

/// Receives that wait for a message.
#[derive(Debug, Default)]
pub(crate) struct Expected {
    /// From `first` on, the receives that are newer than all in `chains`, in order.
    recent: Vec<(Id, Pattern)>,
    first: usize,
    chains: Chains,
    /// Each shape in use in `chains`, with the number of receives that have it.
    shapes: Vec<(Shape, usize)>,
    posted: u64,
}

impl Expected {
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
    pub(crate) fn post(&mut self, id: Id, pattern: Pattern) {
        if self.is_full() {
            self.make_room();
        }
        self.post_within_capacity(id, pattern);
    }

    #[inline(always)]
    pub(crate) fn post_within_capacity(&mut self, id: Id, pattern: Pattern) {
        assert!(!self.is_full());
        self.recent.push((id, pattern));
    }

    #[cold]
    fn make_room(&mut self) {
        self.recent.drain(..std::mem::take(&mut self.first));
        self.recent.reserve(self.recent.len().max(256));
    }

    /// Removes the oldest receive that accepts this message.
    #[inline(always)]
    pub(crate) fn take(&mut self, tag: u64, source: u64) -> Option<Id> {
        if self.chains.len > 0
            && let Some(id) = self.take_hashed(tag, source)
        {
            return Some(id);
        }
        self.take_recent(
            #[inline(always)]
            move |_, pattern| pattern.accepts(tag, source),
        )
    }

    /// Removes a receive, and says whether it was still waiting.
    pub(crate) fn remove(&mut self, id: Id) -> bool {
        self.first < self.recent.len() && self.recent.pop_if(|newest| newest.0 == id).is_some()
            || self.remove_hashed(id)
            || self.take_recent(|other, _| other == id).is_some()
    }

    #[inline(always)]
    fn take_recent(&mut self, wanted: impl Fn(Id, &Pattern) -> bool) -> Option<Id> {
        let &(oldest, ref pattern) = self.recent.get(self.first)?;
        if wanted(oldest, pattern) {
            self.first += 1;
            return Some(oldest);
        }
        self.take_later(wanted)
    }

    #[cold]
    #[inline(never)]
    fn take_later(&mut self, wanted: impl Fn(Id, &Pattern) -> bool) -> Option<Id> {
        let waiting = &mut self.recent[self.first..];
        let found = waiting.iter().skip(1).position(|(id, pattern)| wanted(*id, pattern));
        let (passed, id) =
            found.map_or((waiting.len(), None), |it| (it + 1, Some(waiting[it + 1].0)));
        if passed > MAX_LINEAR_SEARCH {
            self.hash_oldest(passed);
        } else if id.is_some() {
            (0..passed).rev().for_each(|place| waiting[place + 1] = waiting[place]);
        }
        self.first += usize::from(id.is_some());
        id
    }

    #[cold]
    fn hash_oldest(&mut self, count: usize) {
        for place in self.first..self.first + count {
            self.hash(self.recent[place].0, self.recent[place].1);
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

/// Messages that wait for a receive.
#[derive(Debug)]
pub(crate) struct Unexpected {
    /// A ring, by the index of each id.
    nodes: Vec<Node>,
    oldest: u32,
    /// A search builds these through `&self`, since they are only a cache.
    indexes: RefCell<Indexes>,
}

/// The waiting messages again, hashed by the shapes whose searches were long. They are maintained
/// until no message waits.
#[derive(Debug, Default)]
struct Indexes {
    shapes: Vec<Shape>,
    /// One for each shape, and empty ones for reuse.
    chains: Vec<Chains>,
}

impl Indexes {
    #[cold]
    fn insert(&mut self, id: Id, tag: u64, source: u64, order: u64) {
        for (shape, chains) in self.shapes.iter().zip(&mut self.chains) {
            chains.insert(id, shape.around(tag, source), order);
        }
    }

    #[cold]
    fn remove(&mut self, id: Id) {
        self.chains.iter_mut().for_each(|chains| _ = chains.remove(id));
        if self.chains[0].len == 0 {
            self.shapes.clear();
        }
    }
}

impl Default for Unexpected {
    fn default() -> Self {
        Self { nodes: Vec::new(), oldest: NONE, indexes: RefCell::default() }
    }
}

impl Unexpected {
    /// Queues a message whose `order` is greater than that of any other.
    #[inline(always)]
    pub(crate) fn push(&mut self, id: Id, tag: u64, source: u64, order: u64) {
        if id.index() >= self.nodes.len() {
            self.nodes.resize(id.index() + 64, VACANT);
        }
        let node = &mut self.nodes[id.index()];
        (node.id, node.pattern.tag, node.pattern.source, node.order) = (id, tag, source, order);
        link(&mut self.nodes, &mut self.oldest, id.index() as u32);
        if !self.indexes.get_mut().shapes.is_empty() {
            self.indexes.get_mut().insert(id, tag, source, order);
        }
    }

    /// Queues a message ahead of those with a greater `order`.
    pub(crate) fn insert(&mut self, id: Id, tag: u64, source: u64, order: u64) {
        self.push(id, tag, source, order);
        sort_last(&mut self.nodes, &mut self.oldest, id.index() as u32);
        let Indexes { shapes, chains } = self.indexes.get_mut();
        chains.iter_mut().take(shapes.len()).for_each(|chains| chains.sort_last(id));
    }

    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.oldest == NONE
    }

    pub(crate) fn contains(&self, id: Id) -> bool {
        self.nodes.get(id.index()).is_some_and(|node| node.id == id)
    }

    /// The oldest message that `pattern` accepts.
    #[inline(always)]
    pub(crate) fn find(&self, pattern: Pattern) -> Option<Id> {
        let oldest = self.nodes.get(self.oldest as usize)?;
        if pattern.accepts(oldest.pattern.tag, oldest.pattern.source) {
            return Some(oldest.id);
        }
        self.find_where(pattern, |_| true)
    }

    /// The oldest message that both `pattern` and `wanted` accept.
    #[inline(never)]
    pub(crate) fn find_where(&self, pattern: Pattern, wanted: impl Fn(Id) -> bool) -> Option<Id> {
        let accepted =
            |node: &Node| pattern.accepts(node.pattern.tag, node.pattern.source) && wanted(node.id);
        let mut passed = 0;
        let stop = find(&self.nodes, self.oldest, |node| {
            passed += 1;
            passed > MAX_LINEAR_SEARCH || accepted(node)
        })?;
        if passed > MAX_LINEAR_SEARCH {
            self.find_hashed(pattern, &accepted)
        } else {
            Some(stop.id)
        }
    }

    fn find_hashed(&self, pattern: Pattern, accepted: &dyn Fn(&Node) -> bool) -> Option<Id> {
        let (Indexes { shapes, chains }, shape) =
            (&mut *self.indexes.borrow_mut(), pattern.shape());
        let position = shapes.iter().position(|&other| other == shape).unwrap_or(shapes.len());
        if position == shapes.len() {
            let partial = shapes.iter().filter(|&&other| other != Shape::WHOLE_TAG).count();
            if partial == MAX_INDEXES && shape != Shape::WHOLE_TAG {
                return find(&self.nodes, self.oldest, accepted).map(|node| node.id);
            }
            shapes.push(shape);
            chains.resize_with(chains.len().max(shapes.len()), Chains::default);
            find(&self.nodes, self.oldest, |&Node { id, pattern, order, .. }| {
                chains[position].insert(id, shape.around(pattern.tag, pattern.source), order);
                false
            });
        }
        chains[position].find(pattern, accepted).map(|node| node.id)
    }

    /// Removes a message, and says whether it was still waiting.
    #[inline(always)]
    pub(crate) fn remove(&mut self, id: Id) -> bool {
        let node = self.nodes.get_mut(id.index()).filter(|node| node.id == id && id != VACANT.id);
        let Some(node) = node else { return false };
        node.id = VACANT.id;
        unlink(&mut self.nodes, &mut self.oldest, id.index() as u32);
        if !self.indexes.get_mut().shapes.is_empty() {
            self.indexes.get_mut().remove(id);
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use rucx_testkit::{Rng, for_seeds};
    use rucx_ucs::table::Table;

    use super::*;

    fn random_pattern(rng: &mut Rng) -> Pattern {
        let mask = [u64::MAX, u64::MAX, u64::MAX, 0xff, 0x0f, 0xf0, 0][rng.usize(..7)];
        Pattern { tag: rng.u64(..200), mask, source: rng.u64(..3) }
    }

    /// A program passes this id when it receives the null message of a probe that found nothing.
    #[test]
    fn the_id_of_nothing_is_not_taken_for_a_vacant_node() {
        let (mut queue, mut ids) = (Unexpected::default(), Table::default());
        let [first, second] = [ids.insert(()), ids.insert(())];
        queue.push(first, 1, 1, 1);
        queue.push(second, 2, 1, 2);
        assert!(queue.remove(first) && !queue.remove(VACANT.id));
        assert_eq!(queue.find(VACANT.pattern), Some(second));
        assert!(queue.remove(second) && queue.find(VACANT.pattern).is_none());
    }

    #[test]
    fn posted_receives_match_like_a_list() {
        for_seeds(20, |rng| {
            let (mut queue, mut ids) = (Expected::default(), Table::default());
            let mut list: Vec<(Id, Pattern)> = Vec::new();
            for _ in 0..1500 {
                let (step, pattern) = (rng.u8(..8), random_pattern(rng));
                let (tag, source) = (pattern.tag, pattern.source + 1);
                if step < 5 {
                    let id = ids.insert(());
                    list.push((id, pattern));
                    queue.post(id, pattern);
                } else if step < 7 {
                    let position = list.iter().position(|entry| entry.1.accepts(tag, source));
                    let expected = position.map(|position| list.remove(position).0);
                    assert_eq!(queue.take(tag, source), expected);
                    expected.map(|id| ids.remove(id));
                } else if !list.is_empty() {
                    let (id, _) = list.remove(rng.usize(..list.len()));
                    assert!(queue.remove(id) && !queue.remove(id));
                    ids.remove(id);
                }
                assert_eq!(queue.is_empty(), list.is_empty());
            }
        });
    }

    #[test]
    fn waiting_messages_match_like_a_list() {
        for_seeds(20, |rng| {
            let (mut queue, mut ids) = (Unexpected::default(), Table::default());
            let mut list: Vec<(Id, u64, u64, u64)> = Vec::new();
            for step in 0..3000 {
                // The queue runs empty now and then, after which it is indexed anew.
                if step % 1000 == 999 {
                    list.drain(..).for_each(|(id, ..)| assert!(queue.remove(id)));
                }
                let pattern = random_pattern(rng);
                if rng.u8(..3) > 0 {
                    let id = ids.insert(());
                    list.push((id, pattern.tag, pattern.source + 1, step));
                    queue.push(id, pattern.tag, pattern.source + 1, step);
                    continue;
                }
                // A message that a cancelled receive puts back has its old place.
                if let Some(&(id, tag, source, order)) = rng.choice(&list) {
                    assert!(queue.remove(id) && !queue.contains(id));
                    queue.insert(id, tag, source, order);
                }
                let position = list.iter().position(|entry| pattern.accepts(entry.1, entry.2));
                let expected = position.map(|position| list.remove(position).0);
                assert_eq!(queue.find(pattern), expected);
                if let Some(id) = expected {
                    assert!(queue.remove(id) && !queue.remove(id));
                    ids.remove(id);
                }
            }
        });
    }
}
