//! The memory and the threads that runs reuse.

use std::fmt;
use std::sync::Mutex;

use crate::kernel::{Query, Tile};
use crate::plan::{BLOCK_QUERIES, Block};
use crate::pool::Pool;
use crate::select::Selector;
use crate::{Plan, Result};

/// All that the size of a workspace depends on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Needs {
    pub(crate) threads: usize,
    /// The queries in the largest block.
    pub(crate) queries: usize,
    pub(crate) query_words: usize,
    pub(crate) topk: usize,
}

impl Plan {
    pub(crate) fn needs(&self) -> Needs {
        let longest = self.sequences.iter().map(|sequence| sequence.queries).max();
        Needs {
            threads: self.indexer.threads,
            queries: longest.unwrap_or(0).min(BLOCK_QUERIES),
            query_words: self.routines.query_words(self.heads),
            topk: self.indexer.topk,
        }
    }
}

impl Needs {
    pub(crate) fn bytes(self) -> usize {
        let selectors = self.queries * Selector::bytes(self.topk);
        let queries = self.queries * Query::bytes(self.query_words);
        self.threads * (size_of::<Mutex<Scratch>>() + queries + selectors)
            + self.merges() * (size_of::<Merge>() + selectors)
    }

    /// A merge stays open only while another thread still works on its block.
    fn merges(self) -> usize {
        self.threads.saturating_sub(1)
    }

    fn union(self, other: Self) -> Self {
        Self {
            threads: self.threads.max(other.threads),
            queries: self.queries.max(other.queries),
            query_words: self.query_words.max(other.query_words),
            topk: self.topk.max(other.topk),
        }
    }

    fn selectors(self) -> Vec<Selector> {
        (0..self.queries).map(|_| Selector::new(self.topk)).collect()
    }
}

/// One thread's memory: a tile of decoded keys, and a block's decoded queries and their best keys.
pub(crate) struct Scratch {
    pub(crate) tile: Tile,
    pub(crate) queries: Vec<Query>,
    pub(crate) selectors: Vec<Selector>,
}

/// Where threads that share a block put their best keys together.
pub(crate) struct Merge {
    /// The block that is being merged here, if any.
    pub(crate) block: Option<Block>,
    pub(crate) keys_scored: usize,
    pub(crate) selectors: Vec<Selector>,
}

/// The memory and the sleeping threads that [`Plan::run`] uses.
///
/// One workspace serves any number of plans, a run at a time. More keys never need a larger one.
pub struct Workspace {
    held: Needs,
    pub(crate) scratch: Vec<Mutex<Scratch>>,
    pub(crate) merges: Vec<Merge>,
    pub(crate) pool: Pool,
}

impl Workspace {
    /// Allocates [`Plan::workspace_bytes`], and starts all but one of the plan's threads.
    pub fn new(plan: &Plan) -> Result<Self> {
        let (held, pool) = Default::default();
        let mut workspace = Self { held, scratch: Vec::new(), merges: Vec::new(), pool };
        workspace.reserve(plan)?;
        Ok(workspace)
    }

    /// Grows, if it must, to serve `plan` as well.
    pub fn reserve(&mut self, plan: &Plan) -> Result<()> {
        if self.fits(plan) {
            return Ok(());
        }
        let needs = self.held.union(plan.needs());
        self.pool.grow(needs.threads - 1)?;
        let scratch = || Scratch {
            tile: Tile::new(),
            queries: (0..needs.queries).map(|_| Query::new(needs.query_words)).collect(),
            selectors: needs.selectors(),
        };
        let merge = || Merge { block: None, keys_scored: 0, selectors: needs.selectors() };
        self.scratch = (0..needs.threads).map(|_| Mutex::new(scratch())).collect();
        self.merges = (0..needs.merges()).map(|_| merge()).collect();
        self.held = needs;
        Ok(())
    }

    pub(crate) fn fits(&self, plan: &Plan) -> bool {
        self.held.union(plan.needs()) == self.held
    }
}

impl fmt::Debug for Workspace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Workspace")
            .field("threads", &self.held.threads)
            .field("bytes", &self.held.bytes())
            .finish()
    }
}
