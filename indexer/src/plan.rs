//! The plan: a batch cut into tasks that keep every thread busy until the end.
//!
//! Neighbouring queries form a block, so that each key is decoded once for all of them. A task is
//! a range of one block's keys. Threads take tasks in order, and tasks shrink as the work runs
//! out: early blocks go to one thread whole, while the last ones, or a lone long query, are shared.

use std::fmt;
use std::ops::Range;

use crate::error::{fault, require, try_with_capacity};
use crate::kernel::{MAX_TILE_KEYS, Routines};
use crate::lengths::{Lengths, Sequence};
use crate::problem::Problem;
use crate::{Indexer, Result};

/// The queries in a full block. Decoded, they take 256 KiB, and stay in the second-level cache.
pub(crate) const BLOCK_QUERIES: usize = 8;

/// The least work that is worth a task, in heads times keys: about 100 microseconds.
const MIN_TASK_WORK: usize = 64 * 768;

/// Neighbouring queries of one sequence.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Block {
    pub(crate) sequence: usize,
    pub(crate) queries: Range<usize>,
    /// How many keys the last query sees. No other sees more.
    pub(crate) keys: usize,
}

/// Some of a block's keys, starting on a tile.
#[derive(Clone, Debug)]
pub(crate) struct Task {
    pub(crate) block: Block,
    pub(crate) keys: Range<usize>,
}

/// How to share a batch among threads, and the workspace that this takes.
///
/// It serves all inputs with the heads and lengths that it was made for, such as every layer's in
/// one decoding step. It never affects a result.
#[derive(Clone)]
pub struct Plan {
    pub(crate) indexer: Indexer,
    pub(crate) routines: Routines,
    pub(crate) heads: usize,
    pub(crate) sequences: Vec<Sequence>,
    pub(crate) tasks: Vec<Task>,
}

impl Plan {
    pub(crate) fn new(indexer: &Indexer, heads: usize, lengths: &Lengths<'_>) -> Result<Self> {
        let routines = indexer.kernel.routines(indexer.quant_mode)?;
        let sequences: Vec<_> = lengths.sequences().collect();
        let tasks = cut_into_tasks(indexer, heads, &sequences)?;
        Ok(Self { indexer: *indexer, routines, heads, sequences, tasks })
    }

    pub(crate) fn check_made_for(&self, problem: &Problem<'_>) -> Result<()> {
        let (planned, given) = (self.heads, problem.heads);
        require!(planned == given, Plan, "plan", "is for {planned} heads, but q has {given}");
        let (planned, given) = (self.sequences.len(), problem.lengths.batch);
        require!(
            planned == given,
            Plan,
            "plan",
            "is for {planned} sequences, but there are {given}"
        );
        let pairs = self.sequences.iter().zip(problem.lengths.sequences());
        match pairs.enumerate().find(|(_, (planned, given))| *planned != given) {
            None => Ok(()),
            Some((number, (planned, given))) => Err(fault!(
                Plan,
                "plan",
                "is for {planned:?}, but sequence {number} is {given:?}; \
                 plan again when lengths change"
            )),
        }
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plan")
            .field("indexer", &self.indexer)
            .field("heads", &self.heads)
            .field("sequences", &self.sequences.len())
            .field("tasks", &self.tasks.len())
            .field("workspace_bytes", &self.workspace_bytes())
            .finish()
    }
}

/// The blocks of the queries that see any key.
fn blocks(indexer: &Indexer, sequences: &[Sequence]) -> impl Iterator<Item = Block> {
    let in_sequence = move |(number, sequence): (usize, &Sequence)| {
        let sequence = *sequence;
        (0..sequence.queries).step_by(BLOCK_QUERIES).map(move |first| {
            let queries = first..sequence.queries.min(first + BLOCK_QUERIES);
            Block { sequence: number, keys: sequence.visible(indexer, queries.end - 1), queries }
        })
    };
    sequences.iter().enumerate().flat_map(in_sequence).filter(|block| block.keys > 0)
}

fn cut_into_tasks(indexer: &Indexer, heads: usize, sequences: &[Sequence]) -> Result<Vec<Task>> {
    let most_blocks = sequences.iter().map(|sequence| sequence.queries.div_ceil(BLOCK_QUERIES));
    let mut tasks = try_with_capacity("plan", most_blocks.sum())?;
    let work_per_key = |block: &Block| block.queries.len() * heads;
    let mut work_left = blocks(indexer, sequences)
        .map(|block| (work_per_key(&block) * block.keys) as u128)
        .sum::<u128>();
    // A task is half of an even share of the remaining work, so that the other threads can make up
    // for a slow one.
    let shares = if indexer.threads == 1 { 1 } else { 2 * indexer.threads as u128 };
    for block in blocks(indexer, sequences) {
        let mut start = 0;
        while start < block.keys {
            let work = (work_left / shares).max(MIN_TASK_WORK as u128);
            let keys = work.div_ceil(work_per_key(&block) as u128).min(block.keys as u128) as usize;
            let end = block.keys.min(start + keys.next_multiple_of(MAX_TILE_KEYS));
            work_left -= (work_per_key(&block) * (end - start)) as u128;
            tasks.push(Task { block: block.clone(), keys: start..end });
            start = end;
        }
    }
    Ok(tasks)
}
