//! Rings of nodes in order of age, and a hash table of such rings.

use rucx_ucs::table::Id;

use super::pattern::{ANY_SOURCE, Pattern};

pub(super) const NONE: u32 = u32::MAX;
const MIN_BUCKETS: usize = 64;
/// A search that has to pass more entries than this has them hashed.
pub(super) const MAX_LINEAR_SEARCH: usize = 8;

#[derive(Clone, Copy, Debug)]
struct Links {
    previous: u32,
    next: u32,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Node {
    pub(super) id: Id,
    pub(super) pattern: Pattern,
    pub(super) order: u64,
    links: Links,
}

pub(super) const VACANT: Node = Node {
    id: Id::from_bits(0),
    pattern: Pattern { tag: 0, mask: 0, source: ANY_SOURCE },
    order: 0,
    links: Links { previous: NONE, next: NONE },
};

#[inline(always)]
pub(super) fn link(nodes: &mut [Node], head: &mut u32, index: u32) {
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
pub(super) fn unlink(nodes: &mut [Node], head: &mut u32, index: u32) {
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
pub(super) fn sort_last(nodes: &mut [Node], head: &mut u32, index: u32) {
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
pub(super) fn find(
    nodes: &[Node],
    head: u32,
    mut wanted: impl FnMut(&Node) -> bool,
) -> Option<&Node> {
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
pub(super) struct Chains {
    nodes: Vec<Node>,
    buckets: Vec<u32>,
    pub(super) len: usize,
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
    pub(super) fn insert(&mut self, id: Id, pattern: Pattern, order: u64) {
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
    pub(super) fn sort_last(&mut self, id: Id) {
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
    pub(super) fn remove(&mut self, id: Id) -> Option<Pattern> {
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
    pub(super) fn find(
        &self,
        pattern: Pattern,
        wanted: impl FnMut(&Node) -> bool,
    ) -> Option<&Node> {
        find(&self.nodes, self.buckets[self.bucket(pattern)], wanted)
    }
}
