//! The queue of unexpected messages.

use std::cell::RefCell;

use rucx_ucs::table::Id;

use super::chains::{Chains, MAX_LINEAR_SEARCH, NONE, Node, VACANT, find, link, sort_last, unlink};
use super::pattern::{Pattern, Shape};

/// The most partial or tied shapes that waiting messages are hashed by. Each costs about 64 bytes for
/// a message.
const MAX_INDEXES: usize = 4;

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
        self.find_later(pattern.tag, pattern.mask, pattern.source)
    }

    /// It takes the pattern in registers, so that the caller need not build it in memory.
    #[inline(never)]
    fn find_later(&self, tag: u64, mask: u64, source: u64) -> Option<Id> {
        self.find_where(Pattern { tag, mask, source }, |_| true)
    }

    /// The oldest message that both `pattern` and `wanted` accept.
    #[inline]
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
