//! The figures that were taken, kept between runs, and sorted by where the cores were.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

/// Two probes within this factor saw the same placement. Placements differ by two or more.
const SAME_PLACEMENT: f64 = 1.5;
/// A cache line that crosses faster than this stays within one last-level cache.
const NEAR_NS: f64 = 150.0;
const TOLERABLE_DISTURBANCE: f64 = 0.08;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Sample {
    pub(super) label: String,
    pub(super) value: f64,
    /// A cache line's one-way time before and after the run. Zero where it was not probed.
    pub(super) line_ns: [f64; 2],
}

impl Sample {
    /// The cores' distance, unless they moved during the run.
    fn steady_ns(&self) -> Option<f64> {
        let [before, after] = self.line_ns;
        is_same_placement(before, after).then_some(before.min(after))
    }
}

fn is_same_placement(a_ns: f64, b_ns: f64) -> bool {
    a_ns.max(b_ns) <= a_ns.min(b_ns) * SAME_PLACEMENT && (a_ns < NEAR_NS) == (b_ns < NEAR_NS)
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

    fn runs(&self, label: &str) -> usize {
        self.values(label).len()
    }

    pub(super) fn median(&self, label: &str) -> Option<f64> {
        median(self.values(label))
    }
}

impl Record {
    /// At most two placements, near and far, at which every contender that has a figure has one.
    /// Runs during which the cores moved belong to neither.
    pub(super) fn placements(&self) -> Vec<Placement<'_>> {
        let distances = self.samples.iter().filter_map(Sample::steady_ns);
        let mut placements: Vec<_> = distances.map(|line_ns| self.starting_at(line_ns)).collect();
        placements.retain(|at| self.samples.iter().all(|it| at.runs(&it.label) > 0));
        placements.sort_by_key(|at| (!at.is_near(), Reverse(at.samples.len())));
        placements.dedup_by_key(|at| at.is_near());
        placements
    }

    /// The runs at `least_ns`, or a little further apart.
    fn starting_at(&self, least_ns: f64) -> Placement<'_> {
        let is_there = |ns: f64| ns >= least_ns && is_same_placement(ns, least_ns);
        let samples = self.samples.iter().filter(|it| it.steady_ns().is_some_and(is_there));
        let samples: Vec<_> = samples.collect();
        let line_ns = median(samples.iter().flat_map(|it| it.line_ns).collect());
        Placement { line_ns: line_ns.unwrap_or(least_ns), samples }
    }

    pub(super) fn runs_at(&self, label: &str, line_ns: f64) -> usize {
        let runs = self.samples.iter().filter(|it| it.label == label);
        runs.filter_map(Sample::steady_ns).filter(|&ns| is_same_placement(ns, line_ns)).count()
    }

    pub(super) fn is_noisy(&self) -> bool {
        self.disturbance > TOLERABLE_DISTURBANCE
    }
}

pub(super) fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    let upper = values.get(values.len() / 2)?;
    Some((values[(values.len() - 1) / 2] + upper) / 2.0)
}

/// The latest record of every row that has run, in a file.
pub(super) struct Results {
    path: PathBuf,
    records: BTreeMap<String, Record>,
}

impl Results {
    pub(super) fn load(path: PathBuf) -> Result<Self> {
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
    pub(super) fn store(&mut self, records: impl Iterator<Item = (String, Record)>) -> Result<()> {
        self.records.extend(records);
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
