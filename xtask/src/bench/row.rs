//! What is measured. A row is one quantity with its target. A group is the rows that are measured
//! together, such as the sizes of a test, with their contenders.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::runner::Runner;
use crate::install::Peer;
use crate::{isolated, paths};

/// The label of rucx's contender, where it has only one.
pub(super) const OURS: &str = "rucx";
/// Its labels in the message rows.
pub(super) const LIBUCP: &str = "libucp";
pub(super) const RUST: &str = "Rust";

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
    pub(super) const MICROS: Self = Self::cost("µs", "median_us");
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

/// What rucx should reach. A ratio is to the best peer, or where a row has none, to its limit.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Target {
    Times(f64),
    /// One ratio where the cores are near, and another where they are far.
    NearAndFar(f64, f64),
    /// A cost of no more than this figure.
    AtMost(f64),
    /// For a peer against itself: a ratio within 5% of 1.
    Control,
}

pub(super) struct Row {
    /// Such as `shm/tag_bw/64K`.
    pub(super) name: String,
    pub(super) unit: Unit,
    /// The size of a message, in the message rows.
    pub(super) bytes: usize,
    pub(super) target: Option<Target>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Ours,
    /// Other people's software.
    Peer,
    /// What the machine does with no library in the way, or rucx on an easier task.
    Limit,
}

/// A label, a role, and the package without which the contender is left out.
pub(super) type Identity = (&'static str, Role, Option<Peer>);

/// Runs a program once, and returns its lines of JSON.
pub(super) type Program = Box<dyn FnMut(&Runner) -> Result<String>>;

pub(super) enum Method {
    /// The contenders take turns inside `rucx-turns`, which knows each by these words.
    Turns { flags: String, time_share: f64, contenders: Vec<(Identity, String)> },
    /// Each contender is a program of its own, whose output has a figure for each row.
    SeparateRuns { rounds_share: f64, contenders: Vec<(Identity, Program)> },
}

pub(super) struct Group {
    pub(super) rows: Vec<Row>,
    pub(super) method: Method,
}

impl Group {
    pub(super) fn contenders(&self) -> Vec<Identity> {
        match &self.method {
            Method::Turns { contenders, .. } => contenders.iter().map(|it| it.0).collect(),
            Method::SeparateRuns { contenders, .. } => contenders.iter().map(|it| it.0).collect(),
        }
    }
}

/// Builds a group that is measured by separate runs.
pub(super) struct Runs {
    rows: Vec<Row>,
    rounds_share: f64,
    contenders: Vec<(Identity, Program)>,
}

impl From<Runs> for Group {
    fn from(Runs { rows, rounds_share, contenders }: Runs) -> Self {
        Self { rows, method: Method::SeparateRuns { rounds_share, contenders } }
    }
}

impl Runs {
    pub(super) fn of(name: impl Into<String>, unit: Unit) -> Self {
        Self { rows: Vec::new(), rounds_share: 1.0, contenders: Vec::new() }.and(name, unit)
    }

    /// Adds a row that the same runs measure.
    pub(super) fn and(mut self, name: impl Into<String>, unit: Unit) -> Self {
        self.rows.push(Row { name: name.into(), unit, bytes: 0, target: None });
        self
    }

    pub(super) fn contender(
        mut self,
        who: Identity,
        run: impl FnMut(&Runner) -> Result<String> + 'static,
    ) -> Self {
        self.contenders.push((who, Box::new(run)));
        self
    }

    /// Adds a contender that is one command.
    pub(super) fn command(
        self,
        who: Identity,
        command: impl Fn(&Runner) -> Result<Command> + 'static,
    ) -> Self {
        self.contender(who, move |runner| runner.output(&mut command(runner)?))
    }

    /// Adds rucx, as `rucx perftest ARGUMENTS` measures it on this many ranks.
    pub(super) fn perftest(self, ranks: usize, arguments: String) -> Self {
        self.command((OURS, Role::Ours, None), move |runner| Ok(runner.perftest(ranks, &arguments)))
    }

    /// Adds what `rucx-probe ARGUMENTS` measures.
    pub(super) fn probe(self, label: &'static str, role: Role, arguments: impl ToString) -> Self {
        let arguments = arguments.to_string();
        self.command((label, role, None), move |runner| {
            let mut command = runner.program("rucx-probe");
            command.arg(format!("--time={}ms", runner.millis())).args(arguments.split(' '));
            Ok(command)
        })
    }

    /// Adds a script of `bench/peers` with its arguments, on the Python of `peer`. As a contender of
    /// ours, it gets the path of rucx in `variable`.
    pub(super) fn script(
        self,
        (label, role): (&'static str, Role),
        peer: Peer,
        line: String,
        (variable, rucx): (&'static str, fn() -> Result<PathBuf>),
    ) -> Self {
        // Its start and its checks take seconds, and a figure is already a median.
        self.seldom().command((label, role, Some(peer)), move |runner| {
            let mut python = isolated::command(peer.prefix()?.join("bin/python"));
            python.current_dir(paths::root().join("bench/peers")).args(line.split(' '));
            python.arg(format!("--seconds={}", runner.millis() as f64 / 1e3));
            python.arg("--cpus").args(runner.cpus.map(|cpu| cpu.to_string()));
            if role == Role::Ours {
                python.env(variable, rucx()?);
            }
            Ok(python)
        })
    }

    /// Sets the target of the row that was added last.
    pub(super) fn target(mut self, target: Target) -> Self {
        self.rows.last_mut().expect("`of` added one").target = Some(target);
        self
    }

    /// For a figure that is slow to take or varies little: a third of the rounds.
    pub(super) fn seldom(self) -> Self {
        Self { rounds_share: 1.0 / 3.0, ..self }
    }

    /// For a run that takes many seconds: one round, however many the others have.
    pub(super) fn once(self) -> Self {
        Self { rounds_share: 0.0, ..self }
    }
}

/// `8`, `64K` or `1M`.
pub(super) fn size_name(bytes: usize) -> String {
    let fits = |&(shift, _): &(u32, &str)| bytes > 0 && bytes.trailing_zeros() >= shift;
    let (shift, unit) = [(30, "G"), (20, "M"), (10, "K")].into_iter().find(fits).unwrap_or((0, ""));
    format!("{}{unit}", bytes >> shift)
}
