//! A run: threads take the plan's tasks, score their keys a tile at a time, and write the best.

use std::mem;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use half::bf16;

use crate::error::require;
use crate::kernel::{MAX_TILE_KEYS, MAX_VECTORS, RawKeys};
use crate::plan::{BLOCK_QUERIES, Block, Task};
use crate::pool::lock;
use crate::problem::Problem;
use crate::select::{Candidate, Selector};
use crate::workspace::{Merge, Scratch};
use crate::{Indexer, Plan, Result, Workspace};

/// The caller's output buffers, checked.
pub(crate) struct Outputs<'a> {
    topk: usize,
    indices: &'a mut [i32],
    values: Option<&'a mut [bf16]>,
}

impl<'a> Outputs<'a> {
    pub(crate) fn check(
        indexer: &Indexer,
        rows: usize,
        indices: &'a mut [i32],
        values: Option<&'a mut [bf16]>,
    ) -> Result<Self> {
        let topk = indexer.topk;
        let check_len = |name, len| {
            require!(
                len == rows.saturating_mul(topk),
                Shape,
                name,
                "has {len} elements, expected {topk} for each of {rows} queries"
            );
            Ok(())
        };
        check_len("sparse_indices", indices.len())?;
        indexer.check_values_given(values.is_some())?;
        if let Some(values) = &values {
            check_len("sparse_values", values.len())?;
        }
        Ok(Self { topk, indices, values })
    }

    fn write(&mut self, row: usize, best: &[Candidate], offset: i32) {
        let span = row * self.topk..(row + 1) * self.topk;
        let (used, rest) = self.indices[span.clone()].split_at_mut(best.len());
        used.iter_mut().zip(best).for_each(|(index, key)| *index = key.position() + offset);
        rest.fill(-1);
        if let Some(values) = &mut self.values {
            let (used, rest) = values[span].split_at_mut(best.len());
            used.iter_mut().zip(best).for_each(|(value, key)| *value = key.score());
            rest.fill(bf16::NEG_INFINITY);
        }
    }
}

pub(crate) fn run(
    plan: &Plan,
    problem: &Problem<'_>,
    workspace: &mut Workspace,
    mut outputs: Outputs<'_>,
) {
    let rows = &problem.lengths.queries;
    for (number, sequence) in plan.sequences.iter().enumerate() {
        for query in 0..rows.room(number) {
            if sequence.visible(&plan.indexer, query) == 0 {
                outputs.write(rows.start(number) + query, &[], 0);
            }
        }
    }
    let Workspace { scratch, merges, pool, .. } = workspace;
    merges.iter_mut().for_each(|merge| merge.block = None);
    let run = Run {
        plan,
        problem,
        next_task: AtomicUsize::new(0),
        merges: Mutex::new(merges),
        outputs: Mutex::new(outputs),
    };
    let helpers = plan.indexer.threads.min(plan.tasks.len()).saturating_sub(1);
    pool.run(helpers, &|thread| run.work(&mut lock(&scratch[thread])));
}

/// What the threads of a run share.
struct Run<'a, 'o> {
    plan: &'a Plan,
    problem: &'a Problem<'a>,
    next_task: AtomicUsize,
    merges: Mutex<&'a mut [Merge]>,
    outputs: Mutex<Outputs<'o>>,
}

impl<'a> Run<'a, '_> {
    fn work(&self, scratch: &mut Scratch) {
        while let Some(first) = self.take_task(|_| true) {
            let block = &first.block;
            self.enter(block, scratch);
            let (mut next, mut keys_scored) = (Some(first), 0);
            while let Some(task) = next {
                self.score(task, scratch);
                keys_scored += task.keys.len();
                // A thread works on at most one shared block at a time, so there are fewer open
                // merges than threads.
                next = self.take_task(|task| task.block == *block);
            }
            if keys_scored == block.keys || self.merge(block, keys_scored, &mut scratch.selectors) {
                self.write(block, &mut scratch.selectors);
            }
        }
    }

    /// The next task, if there is one and it is wanted.
    fn take_task(&self, is_wanted: impl Fn(&Task) -> bool) -> Option<&'a Task> {
        let tasks = &self.plan.tasks;
        let advance = |next: usize| tasks.get(next).is_some_and(&is_wanted).then_some(next + 1);
        let taken = self.next_task.try_update(Ordering::Relaxed, Ordering::Relaxed, advance);
        taken.ok().map(|number| &tasks[number])
    }

    /// The rows of the block's queries, in the inputs and the outputs.
    fn rows(&self, block: &Block) -> impl Iterator<Item = usize> {
        let start = self.problem.lengths.queries.start(block.sequence);
        start + block.queries.start..start + block.queries.end
    }

    fn enter(&self, block: &Block, scratch: &mut Scratch) {
        for (slot, row) in self.rows(block).enumerate() {
            self.plan.routines.decode_query(self.problem.query(row), &mut scratch.queries[slot]);
            scratch.selectors[slot].reset(self.plan.indexer.topk);
        }
    }

    fn score(&self, task: &Task, scratch: &mut Scratch) {
        let (routines, block) = (&self.plan.routines, &task.block);
        let Scratch { tile, queries, selectors } = scratch;
        let mut visible = [0; BLOCK_QUERIES];
        for (keys, query) in visible.iter_mut().zip(block.queries.clone()) {
            *keys = self.plan.sequences[block.sequence].visible(&self.plan.indexer, query);
        }
        let mut scores = [0; MAX_TILE_KEYS];
        let locate = |first, ahead| self.locate_tile(task, first + ahead * routines.tile_keys());
        // The raw keys are double-buffered: once a tile is decoded, its slot takes the tile after
        // next.
        let mut tiles = [0, 1].map(|ahead| locate(task.keys.start, ahead));
        for (number, first) in task.keys.clone().step_by(routines.tile_keys()).enumerate() {
            let raw = &mut tiles[number % 2];
            (routines.decode)(raw, tile);
            *raw = locate(first, 2);
            // The first query that scores a tile prefetches the tile after next, since the next one
            // would not arrive in time.
            let mut upcoming = &raw[..];
            for ((query, selector), visible) in queries.iter().zip(&mut *selectors).zip(visible) {
                let keys = visible.saturating_sub(first).min(routines.tile_keys());
                if keys > 0 {
                    (routines.score)(query, tile, mem::take(&mut upcoming), &mut scores);
                    selector.offer(&scores[..keys], first);
                }
            }
        }
    }

    /// The task's keys for each vector of the tile that starts at position `first`.
    fn locate_tile(&self, task: &Task, first: usize) -> [RawKeys<'a>; MAX_VECTORS] {
        let (problem, routines) = (self.problem, &self.plan.routines);
        let end = task.keys.end.min(first + routines.tile_keys());
        let mut vectors = [RawKeys::default(); MAX_VECTORS];
        for (vector, position) in vectors.iter_mut().zip((first..end).step_by(routines.lanes)) {
            let count = routines.lanes.min(end - position);
            *vector = problem.keys.locate(&problem.lengths, task.block.sequence, position, count);
        }
        vectors
    }

    /// Merges in this thread's part of a shared block. If it was the last part, returns true and
    /// leaves the best keys of the whole block in `selectors`.
    fn merge(&self, block: &Block, keys_scored: usize, selectors: &mut Vec<Selector>) -> bool {
        let mut merges = lock(&self.merges);
        let Some(merge) = merges.iter_mut().find(|merge| merge.block.as_ref() == Some(block))
        else {
            let merge = merges.iter_mut().find(|merge| merge.block.is_none());
            let merge = merge.expect("each open merge waits for a different thread");
            (merge.block, merge.keys_scored) = (Some(block.clone()), keys_scored);
            mem::swap(&mut merge.selectors, selectors);
            return false;
        };
        for (merged, part) in merge.selectors.iter_mut().zip(&selectors[..block.queries.len()]) {
            merged.absorb(part);
        }
        merge.keys_scored += keys_scored;
        let is_complete = merge.keys_scored == block.keys;
        if is_complete {
            merge.block = None;
            mem::swap(&mut merge.selectors, selectors);
        }
        is_complete
    }

    fn write(&self, block: &Block, selectors: &mut [Selector]) {
        for (row, selector) in self.rows(block).zip(selectors) {
            let best = selector.finish();
            lock(&self.outputs).write(row, best, self.problem.offset(row));
        }
    }
}
