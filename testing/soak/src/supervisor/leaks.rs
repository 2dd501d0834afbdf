//! Leaks. With no activity left, a node must hold what it held when it started.

use std::fmt;

use super::cluster::NEVER_KILLED;
use crate::protocol::Resources;

/// What the heap of a node that is never killed may grow by after its first measurement, as tables
/// and pools fill.
const HEAP_SLACK: usize = 8 << 20;
/// The same for resident memory, which also has code, stacks and shared pages.
const RESIDENT_SLACK: usize = 24 << 20;

/// Whether all that can be counted exactly has been given back.
pub(super) fn is_at_baseline(resources: &Resources, start: &Resources) -> bool {
    let counts =
        |it: &Resources| [it.descriptors, it.threads, it.shared_mappings, it.unexpected_bytes];
    counts(resources).into_iter().zip(counts(start)).all(|(now, then)| now <= then)
}

/// The resources of the nodes that are never killed, at each check for leaks.
#[derive(Default)]
pub(super) struct History([Vec<Resources>; NEVER_KILLED.len()]);

impl History {
    pub(super) fn add(&mut self, slot: usize, resources: Resources) -> Result<(), String> {
        let Some(index) = NEVER_KILLED.iter().position(|&index| index == slot) else {
            return Ok(());
        };
        self.0[index].push(resources);
        let first = self.0[index][0];
        if resources.heap_bytes > first.heap_bytes + HEAP_SLACK
            || resources.resident_bytes > first.resident_bytes + RESIDENT_SLACK
        {
            return Err(format!("the memory of node {slot} grew from {first:?} to {resources:?}"));
        }
        Ok(())
    }
}

impl fmt::Display for History {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "| Node that was never killed | Check | Descriptors | Threads | Shared mappings | Heap | Resident |"
        )?;
        writeln!(f, "|---|--:|--:|--:|--:|--:|--:|")?;
        for (slot, samples) in
            NEVER_KILLED.iter().zip(&self.0).filter(|(_, samples)| !samples.is_empty())
        {
            let mut checks =
                Vec::from_iter((0..=4).map(|quarter| (samples.len() - 1) * quarter / 4));
            checks.dedup();
            for check in checks {
                let Resources { descriptors, threads, shared_mappings, .. } = samples[check];
                let (heap, resident) =
                    (samples[check].heap_bytes >> 10, samples[check].resident_bytes >> 10);
                write!(
                    f,
                    "| {slot} | {} | {descriptors} | {threads} | {shared_mappings} ",
                    check + 1
                )?;
                writeln!(f, "| {heap} KiB | {resident} KiB |")?;
            }
        }
        Ok(())
    }
}
