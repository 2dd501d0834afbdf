//! The tables that tell the kernels what to do. Making them needs no GPU.
//!
//! The rows of a batch are taken in passes, each of which fits the buffer of ranks. A pass's work
//! is cut into an equal share for each multiprocessor, and a share is a list of tasks.

use std::ops::Range;

use zerocopy::{Immutable, IntoBytes};

use crate::Indexer;
use crate::Result;
use crate::error::{require, try_with_capacity};
use crate::problem::Problem;

/// The warps in a block of the scoring kernel, and so the most rows in a task.
pub(super) const SCORE_WARPS: usize = 8;
/// The keys that a warp scores at once. A page holds whole tiles.
pub(super) const TILE: usize = 16;
/// The best rank of each group of so many keys is stored too.
pub(super) const GROUP: usize = 8;
/// A row's ranks are padded to a multiple of this, so that the groups' ranks form whole groups.
const ROW_UNIT: usize = GROUP * GROUP;
/// The most ranks in a pass of more than one row.
pub(crate) const PASS_RANKS: usize = 1 << 24;

/// A query token, used or not.
#[derive(Clone, Copy, Immutable, IntoBytes)]
#[repr(C)]
pub(super) struct Row {
    /// The sequence's first key in `k`, or 0 if the keys are paged.
    first_key: u64,
    /// The sequence's first entry in [`Schedule::pages`].
    first_page: u64,
    /// Where its ranks start in the buffer.
    first_rank: u64,
    /// How many keys it sees.
    keys: u32,
    offset: i32,
}

impl Row {
    fn ranks(&self) -> usize {
        (self.keys as usize).next_multiple_of(ROW_UNIT)
    }

    fn shares_keys_with(&self, other: &Self) -> bool {
        (self.first_key, self.first_page) == (other.first_key, other.first_page)
            && self.keys.min(other.keys) > 0
    }
}

/// Some keys of neighbouring rows. In a step, each warp scores one tile for one row.
#[derive(Clone, Copy, Immutable, IntoBytes)]
#[repr(C)]
pub(super) struct Task {
    first_row: u32,
    rows: u32,
    first_step: u32,
    end_step: u32,
}

/// One launch of each kernel.
#[derive(Clone, Debug)]
pub(super) struct Pass {
    pub(super) rows: Range<usize>,
    /// Its entries in [`Schedule::first_tasks`], one for each block of the scoring kernel.
    pub(super) shares: Range<usize>,
}

pub(crate) struct Schedule {
    pub(super) rows: Vec<Row>,
    pub(super) tasks: Vec<Task>,
    /// Each share's first task, and then the number of tasks.
    pub(super) first_tasks: Vec<u32>,
    /// The used entries of the block table, after a 0 for keys that are not paged.
    pub(super) pages: Vec<i32>,
    pub(super) passes: Vec<Pass>,
    /// The ranks in the largest pass.
    pub(crate) ranks: usize,
}

impl Schedule {
    pub(crate) fn new(indexer: &Indexer, problem: &Problem<'_>, processors: usize) -> Result<Self> {
        let rows = problem.rows();
        require!(rows < 1 << 31, Shape, "q", "has {rows} tokens, expected fewer than 2^31");
        let mut schedule = Self {
            rows: try_with_capacity("plan", rows)?,
            tasks: Vec::new(),
            first_tasks: Vec::new(),
            pages: vec![0],
            passes: Vec::new(),
            ranks: 0,
        };
        let (lengths, mut first_row, mut ranks) = (&problem.lengths, 0, 0);
        for (number, sequence) in lengths.sequences().enumerate() {
            let (first_key, first_page) = match problem.keys.paging {
                None => (lengths.keys.start(number) as u64, 0),
                Some(paging) => {
                    let first_page = schedule.pages.len() as u64;
                    schedule.pages.extend(paging.used_pages(number, sequence.keys));
                    (0, first_page)
                }
            };
            for query in 0..lengths.queries.room(number) {
                let (at, keys) = (schedule.rows.len(), sequence.visible(indexer, query) as u32);
                let row =
                    Row { first_key, first_page, first_rank: 0, keys, offset: problem.offset(at) };
                if ranks > 0 && ranks + row.ranks() > PASS_RANKS {
                    schedule.add_pass(first_row..at, processors);
                    (first_row, ranks) = (at, 0);
                }
                schedule.rows.push(Row { first_rank: ranks as u64, ..row });
                ranks += row.ranks();
                schedule.ranks = schedule.ranks.max(ranks);
            }
        }
        schedule.add_pass(first_row..rows, processors);
        schedule.first_tasks.push(schedule.tasks.len() as u32);
        Ok(schedule)
    }

    fn add_pass(&mut self, rows: Range<usize>, processors: usize) {
        let sequences = self.rows[rows.clone()].chunk_by(Row::shares_keys_with);
        let neighbours = sequences.flat_map(|rows| rows.chunks(SCORE_WARPS)).map(|rows| {
            let ranks = rows.iter().map(Row::ranks).max().unwrap_or(0);
            (rows.len() as u32, ranks.div_ceil(SCORE_WARPS / rows.len() * TILE) as u32)
        });
        let share =
            neighbours.clone().map(|(_, steps)| steps).sum::<u32>().div_ceil(processors as u32);
        let (first_share, mut first_row, mut room) = (self.first_tasks.len(), rows.start as u32, 0);
        for (rows, steps) in neighbours {
            let mut first_step = 0;
            while first_step < steps {
                if room == 0 {
                    self.first_tasks.push(self.tasks.len() as u32);
                    room = share;
                }
                let end_step = steps.min(first_step + room);
                self.tasks.push(Task { first_row, rows, first_step, end_step });
                (room, first_step) = (room - (end_step - first_step), end_step);
            }
            first_row += rows;
        }
        self.passes.push(Pass { rows, shares: first_share..self.first_tasks.len() });
    }

    /// For each row, how often the scoring kernel comes to each of its tiles.
    #[cfg(test)]
    pub(crate) fn visits(&self) -> Vec<Vec<u8>> {
        let mut visits: Vec<_> = self.rows.iter().map(|row| vec![0; row.ranks() / TILE]).collect();
        for pass in &self.passes {
            let [first, end] = [pass.shares.start, pass.shares.end].map(|at| self.first_tasks[at]);
            for task in &self.tasks[first as usize..end as usize] {
                let tiles = SCORE_WARPS / task.rows as usize;
                let rows = task.first_row as usize..(task.first_row + task.rows) as usize;
                assert!(pass.rows.start <= rows.start && rows.end <= pass.rows.end);
                for row in &mut visits[rows] {
                    let tiles_so_far = row.iter_mut().take(task.end_step as usize * tiles);
                    tiles_so_far.skip(task.first_step as usize * tiles).for_each(|n| *n += 1);
                }
            }
        }
        visits
    }
}
