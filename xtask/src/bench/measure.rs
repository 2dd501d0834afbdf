//! Measuring a group, by turns or by separate runs. Nothing is run again because of its figures.

use std::time::Instant;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::comparison::{Comparison, Cores, Round, compare, lacks_a_placement};
use super::programs;
use super::row::{Group, Identity, Method, Program, Role, Row, Unit};
use super::runner::{Runner, field};
use crate::install::Peer;

/// The share of the two cores' time that may go to other programs.
const TOLERABLE_DISTURBANCE: f64 = 0.08;
/// How often the rows that have missed a placement are given more rounds.
const EXTRA_RUNS: usize = 3;

/// What one command has measured.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Results {
    pub(super) machine: String,
    pub(super) comparisons: Vec<Comparison>,
    /// What is missing: the reason, and the row.
    pub(super) gaps: Vec<(String, String)>,
    /// Whether a program of ours failed or hung.
    pub(super) has_failed: bool,
}

/// How long each row's turns go on, and how often each separate run is made.
#[derive(Clone, Copy)]
pub(super) struct Effort {
    pub(super) seconds: f64,
    pub(super) rounds: u16,
}

/// The contenders that have figures, and each row's rounds.
type Measured = (Vec<Identity>, Vec<Vec<Round>>);

impl Results {
    /// Measures `group`, with those of its contenders that are installed.
    pub(super) fn measure(&mut self, group: Group, runner: &Runner, effort: Effort) -> Result<()> {
        let (everyone, Group { rows, method }) = (group.contenders(), group);
        let is_installed = |who: &Identity| who.2.is_none_or(|peer| peer.find().is_some());
        for (label, ..) in everyone.iter().filter(|who| !is_installed(who)) {
            self.note(format!("{label} is not installed"), &rows);
        }
        let (started, lost) = (Instant::now(), runner.seconds_lost()?);
        let (contenders, rounds) = match method {
            Method::Turns { flags, time_share, mut contenders } => {
                contenders.retain(|it| is_installed(&it.0));
                let flags = format!("{flags} --time={:.0}ms", effort.seconds * time_share * 1e3);
                self.in_turns(runner, &flags, contenders, &rows).unwrap_or_else(|error| {
                    eprintln!("{}: {error:#}", rows[0].name);
                    self.note("A contender failed or hung".into(), &rows);
                    self.has_failed = true;
                    Measured::default()
                })
            }
            Method::SeparateRuns { rounds_share, mut contenders } => {
                contenders.retain(|it| is_installed(&it.0));
                let rounds = (f64::from(effort.rounds) * rounds_share).ceil().max(1.0) as usize;
                self.separate_runs(runner, rounds, contenders, &rows)
            }
        };
        // The kernel counts in hundredths of a second, which is too coarse for a very short group.
        let core_seconds = 2.0 * started.elapsed().as_secs_f64().max(0.5);
        let is_noisy = (runner.seconds_lost()? - lost) / core_seconds > TOLERABLE_DISTURBANCE;
        let has_peers = everyone.iter().any(|who| who.1 == Role::Peer);
        let has_ours = contenders.iter().any(|who| who.1 == Role::Ours);
        for (row, rounds) in rows.iter().zip(rounds).filter(|_| has_ours) {
            let comparisons = compare(row, &contenders, has_peers, &rounds, is_noisy);
            if comparisons.is_empty() {
                self.note("The host moved the cores in nearly every round".into(), [row]);
            }
            self.comparisons.extend(comparisons);
        }
        Ok(())
    }

    fn note<'a>(&mut self, reason: String, rows: impl IntoIterator<Item = &'a Row>) {
        self.gaps.extend(rows.into_iter().map(|row| (reason.clone(), row.name.clone())));
    }

    /// On a host that moves its cores, rows that have missed a placement get further rounds.
    fn in_turns(
        &self,
        runner: &Runner,
        flags: &str,
        contenders: Vec<(Identity, String)>,
        rows: &[Row],
    ) -> Result<Measured> {
        let (contenders, words): (Vec<_>, Vec<_>) = contenders.into_iter().unzip();
        if contenders.is_empty() {
            return Ok(Measured::default());
        }
        let mut all = Vec::from_iter(rows.iter().map(|row| (row, Vec::new())));
        let has_met = |cores| self.comparisons.iter().any(|it| it.cores == Some(cores));
        for _ in 0..=EXTRA_RUNS {
            let mut wanted = Vec::from_iter(all.iter_mut().filter(|it| lacks_a_placement(&it.1)));
            if !wanted.is_empty() {
                add_rounds(runner, flags, &words, &mut wanted)?;
            }
            let has_both_now = all.iter().any(|(_, rounds)| !lacks_a_placement(rounds));
            if !has_both_now && !Cores::BOTH.into_iter().all(has_met) {
                break;
            }
        }
        Ok((contenders, all.into_iter().map(|(_, rounds)| rounds).collect()))
    }

    /// A contender that fails or hangs is left out of every round.
    fn separate_runs(
        &mut self,
        runner: &Runner,
        rounds: usize,
        contenders: Vec<(Identity, Program)>,
        rows: &[Row],
    ) -> Measured {
        let read = |output: String| -> Result<Vec<f64>> {
            rows.iter().map(|row| Ok(field(&output, row.unit.field)? * row.unit.scale)).collect()
        };
        let mut contenders = Vec::from_iter(contenders.into_iter().map(|it| (it, Vec::new())));
        for _ in 0..rounds {
            contenders.retain_mut(|(((label, role, _), program), figures)| {
                let figure = program(runner).and_then(read);
                let figure = figure.inspect_err(|error| {
                    eprintln!("{}, {label}: {error:#}", rows[0].name);
                    self.note(format!("{label} failed or hung"), rows);
                    self.has_failed |= *role == Role::Ours;
                });
                figure.map(|figure| figures.push(figure)).is_ok()
            });
        }
        let round = |row: usize, round: usize| Round {
            line_ns: None,
            figures: contenders.iter().map(|it| it.1[round][row]).collect(),
        };
        let of_row = |row| (0..rounds).map(|index| round(row, index)).collect();
        (contenders.iter().map(|it| it.0.0).collect(), (0..rows.len()).map(of_row).collect())
    }
}

/// Runs `rucx-turns` once, on the contenders that `words` name.
fn add_rounds(
    runner: &Runner,
    flags: &str,
    words: &[String],
    rows: &mut [&mut (&Row, Vec<Round>)],
) -> Result<()> {
    #[derive(Deserialize)]
    struct Line {
        bytes: usize,
        line_ns: [f64; 2],
        ns: Vec<f64>,
    }
    let mut command = runner.program("rucx-turns");
    command.args(flags.split_whitespace()).args(words).envs(programs::QUICK_START);
    command.args(rows.iter().map(|(row, _)| format!("-s{}", row.bytes)));
    if Peer::Ompi.find().is_some() {
        command.arg("--plugin").arg(programs::contenders()?);
    }
    // UCX writes its warnings to standard output.
    for line in runner.output(&mut command)?.lines().filter(|line| line.starts_with('{')) {
        let Line { bytes, line_ns, ns } = serde_json::from_str(line).context(line.to_owned())?;
        let (row, rounds) =
            rows.iter_mut().find(|(row, _)| row.bytes == bytes).context("an unknown size")?;
        let figure = |ns: f64| match row.unit {
            unit if unit == Unit::GB_PER_S => bytes as f64 / ns,
            unit if unit == Unit::MILLION_PER_S => 1e3 / ns,
            _ => ns / 1e3,
        };
        rounds
            .push(Round { line_ns: Some(line_ns), figures: ns.into_iter().map(figure).collect() });
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::process::Command;
    use std::time::Duration;

    use super::super::row::{OURS, Runs};
    use super::*;

    #[test]
    fn a_peer_that_hangs_is_left_out_and_named() {
        let runner = Runner { cpus: [0; 2], patience: Duration::from_millis(100) };
        let group = Runs::of("a/b", Unit::MICROS)
            .contender((OURS, Role::Ours, None), |_| Ok(r#"{"median_us": 2}"#.into()))
            .contender(("hangs", Role::Peer, None), |it| {
                it.output(Command::new("sleep").arg("600"))
            })
            .contender(("works", Role::Peer, None), |_| Ok(r#"{"median_us": 6}"#.into()));
        let mut results = Results::default();
        results.measure(group.into(), &runner, Effort { seconds: 0.0, rounds: 3 }).unwrap();
        let [result] = &results.comparisons[..] else { panic!("{results:?}") };
        assert_eq!((result.ratio(), result.rounds, results.has_failed), (Some(3.0), 3, false));
        assert_eq!(results.gaps, [("hangs failed or hung".into(), "a/b".into())]);
    }
}
