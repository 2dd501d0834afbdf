//! The figures that were taken, kept between runs, and sorted by where the cores were.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::row::{Contender, OURS};

/// Two probes within this factor saw the same placement. Placements differ by two or more.
const SAME_PLACEMENT: f64 = 1.5;
/// A cache line that crosses faster than this stays within one last-level cache.
const NEAR_NS: f64 = 150.0;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Sample {
    pub(super) label: String,
    pub(super) value: f64,
    /// A cache line's one-way time before and after the run. Zero where it was not probed.
    pub(super) line_ns: [f64; 2],
}

/// All that is known of one row.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Record {
    pub(super) samples: Vec<Sample>,
    /// Why a contender has no figure, by its label.
    pub(super) failures: BTreeMap<String, String>,
    /// The share of the two cores' time that went to others while the row ran.
    #[serde(default)]
    pub(super) disturbance: f64,
}

/// A row's runs at one distance between the cores.
#[derive(Debug)]
pub(super) struct Placement<'a> {
    pub(super) line_ns: f64,
    samples: Vec<&'a Sample>,
}

impl Placement<'_> {
    pub(super) fn is_near(&self) -> bool {
        self.line_ns < NEAR_NS
    }

    fn values(&self, label: &str) -> Vec<f64> {
        self.samples.iter().filter(|it| it.label == label).map(|it| it.value).collect()
    }

    pub(super) fn runs(&self, label: &str) -> usize {
        self.values(label).len()
    }

    pub(super) fn median(&self, label: &str) -> Option<f64> {
        median(self.values(label))
    }
}

impl Record {
    /// The placements, nearest first, at which every contender that has a figure has one. Runs
    /// during which the cores moved belong to none.
    pub(super) fn placements(&self) -> Vec<Placement<'_>> {
        let span = |sample: &Sample| {
            let [before, after] = sample.line_ns;
            (before.min(after), before.max(after))
        };
        let mut steady: Vec<_> = self.samples.iter().collect();
        steady.retain(|it| span(it).1 <= span(it).0 * SAME_PLACEMENT);
        steady.sort_by(|a, b| span(a).0.total_cmp(&span(b).0));
        let mut placements = Vec::new();
        while let Some(nearest) = steady.first().map(|it| span(it).0) {
            let count = steady.partition_point(|it| span(it).0 <= nearest * SAME_PLACEMENT);
            let samples: Vec<_> = steady.drain(..count).collect();
            let line_ns = median(samples.iter().flat_map(|it| it.line_ns).collect());
            placements.push(Placement { line_ns: line_ns.unwrap_or(nearest), samples });
        }
        placements.retain(|at| self.samples.iter().all(|it| at.runs(&it.label) > 0));
        placements
    }

    /// Whether all contenders that can run have been measured at one placement.
    pub(super) fn is_comparable(&self, contenders: &[Contender]) -> bool {
        contenders.iter().all(|it| self.failures.contains_key(&it.label))
            || !self.placements().is_empty()
    }

    pub(super) fn has_our_failure(&self) -> bool {
        self.failures.contains_key(OURS)
    }
}

fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    let upper = values.get(values.len() / 2)?;
    Some((values[(values.len() - 1) / 2] + upper) / 2.0)
}

/// The latest record of every row that has run, in `results.json`.
pub(super) struct Results {
    path: PathBuf,
    records: BTreeMap<String, Record>,
}

impl Results {
    pub(super) fn load(folder: &Path) -> Result<Self> {
        let path = folder.join("results.json");
        let records = match fs::read(&path) {
            Ok(bytes) => serde_json::from_slice(&bytes)
                .with_context(|| format!("cannot read {}; delete it", path.display()))?,
            Err(_) => BTreeMap::new(),
        };
        Ok(Self { path, records })
    }

    pub(super) fn get(&self, row: &str) -> Option<&Record> {
        self.records.get(row)
    }

    pub(super) fn take(&mut self, row: &str) -> Option<Record> {
        self.records.remove(row)
    }

    /// Saves at once, so that an interrupted run keeps the rows that it finished.
    pub(super) fn store(&mut self, row: &str, record: Record) -> Result<()> {
        self.records.insert(row.into(), record);
        let draft = self.path.with_extension("draft");
        fs::write(&draft, serde_json::to_vec(&self.records)?)
            .and_then(|()| fs::rename(&draft, &self.path))
            .with_context(|| format!("cannot write {}", self.path.display()))
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub(in crate::bench) fn record(samples: &[(&str, f64, [f64; 2])]) -> Record {
        let sample = |&(label, value, line_ns): &(&str, _, _)| Sample {
            label: label.into(),
            value,
            line_ns,
        };
        Record { samples: samples.iter().map(sample).collect(), ..Record::default() }
    }

    #[test]
    fn only_runs_at_the_same_placement_are_compared() {
        let record = record(&[
            ("rucx", 1.0, [70.0, 75.0]),
            ("rucx", 2.0, [72.0, 80.0]),
            ("UCX", 9.0, [75.0, 300.0]),
            ("UCX", 3.0, [80.0, 71.0]),
            ("rucx", 8.0, [300.0, 310.0]),
        ]);
        let [near] = &record.placements()[..] else { panic!("UCX never ran far apart") };
        assert!(near.is_near());
        assert_eq!((near.median("rucx"), near.median("UCX")), (Some(1.5), Some(3.0)));
    }
}
