//! What a row of the table is: one quantity, those who compete on it, and its target.

use anyhow::Result;

use super::lab::{Lab, field};
use crate::install::Peer;

/// The label of rucx's own contender.
pub(super) const OURS: &str = "rucx";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Unit {
    pub(super) symbol: &'static str,
    pub(super) higher_is_better: bool,
    /// The field of `rucx perftest --json` and of the probes that holds it.
    pub(super) field: &'static str,
}

impl Unit {
    pub(super) const MICROS: Self = Self::cost("µs", "mean_us");
    pub(super) const GB_PER_S: Self = Self::rate("GB/s", "gb_per_s");
    pub(super) const MILLION_PER_S: Self = Self::rate("M/s", "million_per_s");

    pub(super) const fn cost(symbol: &'static str, field: &'static str) -> Self {
        Self { symbol, higher_is_better: false, field }
    }

    pub(super) const fn rate(symbol: &'static str, field: &'static str) -> Self {
        Self { symbol, higher_is_better: true, field }
    }

    /// How many times better `ours` is than `theirs`.
    pub(super) fn advantage(self, ours: f64, theirs: f64) -> f64 {
        if self.higher_is_better { ours / theirs } else { theirs / ours }
    }
}

/// What rucx should reach. Others are named by the start of their labels, and the best counts.
#[derive(Clone, Debug)]
pub(super) enum Target {
    /// At least this many times better than those others.
    Times(f64, &'static str),
    /// A cost of at most this many times that of those others.
    Costs(f64, &'static str),
    /// No worse than this figure.
    Bound(f64),
    /// Applies only where the two cores share a cache.
    Near(Box<Target>),
    All(Vec<Target>),
    Any(Vec<Target>),
}

/// Runs once, and returns a figure in its row's unit.
type Measure = Box<dyn FnMut(&Lab) -> Result<f64>>;

pub(super) struct Contender {
    pub(super) label: String,
    /// A peer is other people's software. The rest are limits and baselines of our own.
    pub(super) needs: Option<Peer>,
    pub(super) measure: Measure,
}

pub(super) struct Row {
    /// Such as `ucp/shm/tag_bw/64K`. The first part names the table that it stands in.
    pub(super) name: String,
    pub(super) unit: Unit,
    pub(super) contenders: Vec<Contender>,
    pub(super) target: Option<Target>,
    pub(super) depends_on_placement: bool,
    pub(super) rounds: Option<u16>,
    /// The plot that it is a point of, and its size in bytes.
    pub(super) point: Option<(String, usize)>,
}

impl Row {
    pub(super) fn new(name: impl Into<String>, unit: Unit) -> Self {
        Self {
            name: name.into(),
            unit,
            contenders: Vec::new(),
            target: None,
            depends_on_placement: true,
            rounds: None,
            point: None,
        }
    }

    /// Adds a contender, which is skipped where the peer that it `needs` is not installed.
    pub(super) fn contender(
        mut self,
        label: &str,
        needs: Option<Peer>,
        measure: impl FnMut(&Lab) -> Result<f64> + 'static,
    ) -> Self {
        self.contenders.push(Contender { label: label.into(), needs, measure: Box::new(measure) });
        self
    }

    /// Adds rucx, as `rucx perftest --pair ARGUMENTS` measures it.
    pub(super) fn perftest(self, arguments: impl Into<String>) -> Self {
        let (arguments, unit) = (arguments.into(), self.unit);
        self.contender(OURS, None, move |lab| {
            let mut command = lab.program("rucx");
            command.args(["perftest", "--pair", "--json"]).args(lab.cpus_and_time());
            field(&lab.output(command.args(arguments.split(' ')))?, unit.field)
        })
    }

    /// Adds what `rucx-probe ARGUMENTS` measures.
    pub(super) fn probe(self, label: &str, arguments: impl Into<String>) -> Self {
        let (arguments, unit) = (arguments.into(), self.unit);
        self.contender(label, None, move |lab| {
            let mut command = lab.program("rucx-probe");
            command.args(lab.cpus_and_time()).args(arguments.split(' '));
            field(&lab.output(&mut command)?, unit.field)
        })
    }

    pub(super) fn target(self, target: Target) -> Self {
        Self { target: Some(target), ..self }
    }

    /// For a figure that the distance between the cores has no bearing on.
    pub(super) fn anywhere(self) -> Self {
        Self { depends_on_placement: false, ..self }
    }

    /// For a figure that is slow to take or does not vary.
    pub(super) fn rounds(self, rounds: u16) -> Self {
        Self { rounds: Some(rounds), ..self }
    }

    pub(super) fn point_of(self, plot: impl Into<String>, bytes: usize) -> Self {
        Self { point: Some((plot.into(), bytes)), ..self }
    }
}

/// `8`, `64K` or `1M`.
pub(super) fn size_name(bytes: usize) -> String {
    let fits = |&(shift, _): &(u32, &str)| bytes > 0 && bytes.trailing_zeros() >= shift;
    let (shift, unit) = [(30, "G"), (20, "M"), (10, "K")].into_iter().find(fits).unwrap_or((0, ""));
    format!("{}{unit}", bytes >> shift)
}
