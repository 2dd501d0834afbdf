//! What is measured. A row is one quantity with its target. A heat is the rows that come from the
//! same runs, such as the sizes of a sweep, and those who compete on them.

use std::process::Command;

use anyhow::Result;

use super::lab::Lab;
use crate::install::Peer;

/// The label of rucx's own contender.
pub(super) const OURS: &str = "rucx";
/// The label of a second contender of ours: the peer's own program, with `libucp` preloaded.
pub(super) const LIBUCP: &str = "libucp";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Unit {
    pub(super) symbol: &'static str,
    pub(super) higher_is_better: bool,
    /// The field of `rucx perftest --json`, the probes and the peers that holds it.
    pub(super) field: &'static str,
    /// The field's value times this is the figure.
    pub(super) scale: f64,
}

impl Unit {
    pub(super) const MICROS: Self = Self::cost("µs", "mean_us");
    pub(super) const GB_PER_S: Self = Self::rate("GB/s", "gb_per_s");
    pub(super) const MILLION_PER_S: Self = Self::rate("M/s", "million_per_s");

    pub(super) const fn cost(symbol: &'static str, field: &'static str) -> Self {
        Self { symbol, higher_is_better: false, field, scale: 1.0 }
    }

    pub(super) const fn rate(symbol: &'static str, field: &'static str) -> Self {
        Self { symbol, higher_is_better: true, field, scale: 1.0 }
    }

    /// How many times better `ours` is than `theirs`.
    pub(super) fn advantage(self, ours: f64, theirs: f64) -> f64 {
        if self.higher_is_better { ours / theirs } else { theirs / ours }
    }
}

/// What rucx should reach. Others are named by a part of their labels, and the best counts.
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

pub(super) struct Row {
    /// Such as `ucp/shm/tag_bw/64K`.
    pub(super) name: String,
    pub(super) unit: Unit,
    /// Which line of a run's output is this row's. Without it, the last.
    pub(super) bytes: Option<usize>,
    pub(super) target: Option<Target>,
}

impl Row {
    /// The row of `series` at one size.
    pub(super) fn sized(series: &str, bytes: usize, unit: Unit) -> Self {
        let name = format!("{series}/{}", size_name(bytes));
        Self { name, unit, bytes: Some(bytes), target: None }
    }

    /// The name without its size.
    pub(super) fn series(&self) -> &str {
        self.name.rsplit_once('/').map_or(&self.name, |(series, _)| series)
    }

    /// The row's figure in `output`, which has lines of JSON.
    pub(super) fn read(&self, output: &str) -> Option<f64> {
        let figure = |line| {
            let line: serde_json::Value = serde_json::from_str(line).ok()?;
            let is_ours = self.bytes.is_none_or(|bytes| line["bytes"] == bytes);
            line[self.unit.field].as_f64().filter(|&value| is_ours && value > 0.0)
        };
        Some(output.lines().rev().find_map(figure)? * self.unit.scale)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Ours,
    /// Other people's software.
    Peer,
    /// What the machine does with no library in the way.
    Limit,
    /// rucx on an easier task, which a target refers to.
    Baseline,
}

/// Runs once at the given sizes, and returns lines of JSON.
type Run = Box<dyn FnMut(&Lab, &[usize]) -> Result<String>>;

pub(super) struct Contender {
    pub(super) label: &'static str,
    pub(super) role: Role,
    /// It is left out where this is not installed.
    pub(super) needs: Option<Peer>,
    pub(super) run: Run,
}

pub(super) struct Heat {
    pub(super) rows: Vec<Row>,
    pub(super) contenders: Vec<Contender>,
    pub(super) depends_on_placement: bool,
    /// What it takes of the rounds that were asked for, and of the time for each run.
    pub(super) rounds_share: f64,
    pub(super) time_share: f64,
}

impl Heat {
    pub(super) fn new(rows: impl IntoIterator<Item = Row>) -> Self {
        Self {
            rows: rows.into_iter().collect(),
            contenders: Vec::new(),
            depends_on_placement: true,
            rounds_share: 1.0,
            time_share: 1.0,
        }
    }

    /// A heat of one row.
    pub(super) fn of(name: impl Into<String>, unit: Unit) -> Self {
        Self::new([Row { name: name.into(), unit, bytes: None, target: None }])
    }

    pub(super) fn contender(
        mut self,
        (label, role, needs): (&'static str, Role, Option<Peer>),
        run: impl FnMut(&Lab, &[usize]) -> Result<String> + 'static,
    ) -> Self {
        self.contenders.push(Contender { label, role, needs, run: Box::new(run) });
        self
    }

    /// Adds a contender that is one program.
    pub(super) fn program(
        self,
        who: (&'static str, Role, Option<Peer>),
        command: impl Fn(&Lab, &[usize]) -> Result<Command> + 'static,
    ) -> Self {
        self.contender(who, move |lab, sizes| lab.output(&mut command(lab, sizes)?))
    }

    /// Adds rucx, as `rucx perftest --pair ARGUMENTS` measures it.
    pub(super) fn perftest(self, arguments: impl Into<String>) -> Self {
        let arguments = format!("--pair {}", arguments.into());
        self.program((OURS, Role::Ours, None), move |lab, sizes| {
            Ok(lab.perftest(1, &arguments, sizes))
        })
    }

    /// Adds rucx, as `rucx perftest ARGUMENTS` measures it on this many ranks.
    pub(super) fn perftest_on(self, ranks: usize, arguments: String) -> Self {
        self.program((OURS, Role::Ours, None), move |lab, sizes| {
            Ok(lab.perftest(ranks, &arguments, sizes))
        })
    }

    /// Adds what `rucx-probe ARGUMENTS SIZE...` measures.
    pub(super) fn probe(self, label: &'static str, role: Role, arguments: impl ToString) -> Self {
        let arguments = arguments.to_string();
        self.program((label, role, None), move |lab, sizes| {
            let mut command = lab.program("rucx-probe");
            command.args(lab.cpus_and_time()).args(arguments.split(' '));
            command.args(sizes.iter().map(usize::to_string));
            Ok(command)
        })
    }

    /// Gives each row this target.
    pub(super) fn target(mut self, target: Target) -> Self {
        self.rows.iter_mut().for_each(|row| row.target = Some(target.clone()));
        self
    }

    /// For a figure that the distance between the cores has no bearing on.
    pub(super) fn anywhere(self) -> Self {
        Self { depends_on_placement: false, ..self }
    }

    /// For a figure that is slow to take or varies little: a third of the rounds.
    pub(super) fn seldom(self) -> Self {
        Self { rounds_share: 1.0 / 3.0, ..self }
    }

    /// For many sizes: each is timed for a quarter as long.
    pub(super) fn brief(self) -> Self {
        Self { time_share: 0.25, ..self }
    }
}

/// `8`, `64K` or `1M`.
pub(super) fn size_name(bytes: usize) -> String {
    let fits = |&(shift, _): &(u32, &str)| bytes > 0 && bytes.trailing_zeros() >= shift;
    let (shift, unit) = [(30, "G"), (20, "M"), (10, "K")].into_iter().find(fits).unwrap_or((0, ""));
    format!("{}{unit}", bytes >> shift)
}
