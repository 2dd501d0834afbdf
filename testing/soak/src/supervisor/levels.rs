//! Leaks. With no activity left, a node must hold what it held when it started.

use std::fmt;

use super::cluster::ELDERS;
use crate::protocol::Level;

/// What an elder's heap may grow by after its first measurement, as tables and pools fill.
const HEAP_SLACK: usize = 8 << 20;
/// The same for resident memory, which also has code, stacks and shared pages.
const RESIDENT_SLACK: usize = 24 << 20;

/// Whether all that can be counted exactly has been given back.
pub(super) fn is_back(level: &Level, start: &Level) -> bool {
    let counts = |it: &Level| [it.descriptors, it.threads, it.shared_mappings, it.unexpected_bytes];
    counts(level).into_iter().zip(counts(start)).all(|(now, then)| now <= then)
}

/// The elders' levels in each calm.
#[derive(Default)]
pub(super) struct History([Vec<Level>; ELDERS.len()]);

impl History {
    pub(super) fn add(&mut self, slot: usize, level: Level) -> Result<(), String> {
        let Some(elder) = ELDERS.iter().position(|&elder| elder == slot) else { return Ok(()) };
        self.0[elder].push(level);
        let first = self.0[elder][0];
        if level.heap_bytes > first.heap_bytes + HEAP_SLACK
            || level.resident_bytes > first.resident_bytes + RESIDENT_SLACK
        {
            return Err(format!("the memory of node {slot} grew from {first:?} to {level:?}"));
        }
        Ok(())
    }
}

impl fmt::Display for History {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "| Node that lived throughout | Calm | Descriptors | Threads | Shared mappings | Heap | Resident |"
        )?;
        writeln!(f, "|---|--:|--:|--:|--:|--:|--:|")?;
        for (slot, levels) in ELDERS.iter().zip(&self.0).filter(|(_, levels)| !levels.is_empty()) {
            let mut calms = Vec::from_iter((0..=4).map(|quarter| (levels.len() - 1) * quarter / 4));
            calms.dedup();
            for calm in calms {
                let Level { descriptors, threads, shared_mappings, .. } = levels[calm];
                let (heap, resident) =
                    (levels[calm].heap_bytes >> 10, levels[calm].resident_bytes >> 10);
                write!(
                    f,
                    "| {slot} | {} | {descriptors} | {threads} | {shared_mappings} ",
                    calm + 1
                )?;
                writeln!(f, "| {heap} KiB | {resident} KiB |")?;
            }
        }
        Ok(())
    }
}
