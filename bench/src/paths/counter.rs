//! What is counted, and when.
//!
//! Callgrind counts only inside [`count_instructions`], and starts a new file at each call of
//! [`dump_instructions`]. A line of output, `NAME OPERATIONS`, says what each file holds.

use std::hint::black_box;

use anyhow::Result;

/// A path's rounds. The first few also warm it up, and so cost more.
const ROUNDS: usize = 9;

#[inline(never)]
fn count_instructions(work: &mut dyn FnMut()) {
    work();
    // No tail call, or callgrind would see this function end early.
    black_box(());
}

#[inline(never)]
fn dump_instructions(name: &str, operations: usize) {
    println!("{name} {operations}");
}

pub(crate) struct Counter {
    filters: Vec<String>,
}

/// Which step of a path is counted in this round.
#[derive(Clone, Copy)]
pub(crate) struct Step(bool);

impl Step {
    /// Does `work`, which is counted if it is this step's turn.
    #[inline(always)]
    pub(crate) fn run<T>(self, work: impl FnOnce() -> T) -> T {
        let (mut work, mut result) = (Some(work), None);
        let mut once = || result = work.take().map(|work| work());
        let once = black_box::<&mut dyn FnMut()>(&mut once);
        if self.0 {
            count_instructions(once)
        } else {
            once()
        }
        result.expect("it has just run")
    }
}

impl Counter {
    /// Counts the paths whose names contain one of `filters`, or all if there is none.
    pub(crate) fn new(filters: Vec<String>) -> Self {
        Self { filters }
    }

    /// Counts each of `steps` in turn. A round calls `body` with `repeats` new numbers, and each
    /// call stands for `pieces` operations.
    pub(crate) fn path<const N: usize>(
        &self,
        path: &str,
        steps: [&str; N],
        [repeats, pieces]: [usize; 2],
        mut body: impl FnMut([Step; N], u64) -> Result<()>,
    ) -> Result<()> {
        let mut numbers = 1..;
        for (counted, step) in steps.into_iter().enumerate() {
            let name = format!("{path}/{step}");
            if !self.filters.is_empty() && !self.filters.iter().any(|it| name.contains(it)) {
                continue;
            }
            let steps = std::array::from_fn(|step| Step(step == counted));
            for _ in 0..ROUNDS {
                numbers.by_ref().take(repeats).try_for_each(|number| body(steps, number))?;
                dump_instructions(&name, repeats * pieces);
            }
        }
        Ok(())
    }
}

/// Enough small operations for a round to include periodic work, such as returning credits.
pub(crate) const SMALL: [usize; 2] = [256, 1];
