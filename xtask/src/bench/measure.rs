//! Running a heat: its contenders in turn, with a probe of the cores' distance between any two.

use std::collections::BTreeSet;

use anyhow::Result;

use super::lab::{Lab, Unfinished};
use super::row::{Heat, Row};
use super::samples::{Record, Sample};

/// Where the cores have moved too much to compare, this many more rounds fill the gaps.
const EXTRA_ROUNDS: usize = 3;

/// Adds to `records`, one for each row, until each contender has run `rounds` times at the
/// placement of the moment, or has had that many tries. `probe` tells the placement.
///
/// A contender that fails or hangs keeps the rows that it had finished. It loses the next, and
/// tries the others again.
pub(super) fn run(
    heat: &mut Heat,
    lab: &Lab,
    rounds: usize,
    records: &mut [Record],
    mut probe: impl FnMut() -> Result<f64>,
) -> Result<()> {
    let (mut before, mut lost) = (probe()?, BTreeSet::new());
    for round in 0..rounds + EXTRA_ROUNDS {
        for contender in &mut heat.contenders {
            let label = contender.label;
            let is_wanted = |&index: &usize| {
                let (record, runs) = (&records[index], records[index].runs_at(label, before));
                let has_gap = record.placements().is_empty() || record.failures.contains_key(label);
                !lost.contains(&(label, heat.rows[index].bytes))
                    && if round < rounds { runs < rounds } else { runs == 0 && has_gap }
            };
            let wanted: Vec<usize> = (0..heat.rows.len()).filter(is_wanted).collect();
            let rows: Vec<&Row> = wanted.iter().map(|&index| &heat.rows[index]).collect();
            let Some(last) = rows.last() else { continue };
            let sizes = Vec::from_iter(BTreeSet::from_iter(rows.iter().filter_map(|it| it.bytes)));
            let (output, failure) = match (contender.run)(lab, &sizes) {
                Ok(output) => (output, None),
                Err(error) => match error.downcast::<Unfinished>() {
                    Ok(Unfinished { stdout, cause }) => (stdout, Some(cause)),
                    Err(error) => (String::new(), Some(format!("{error:#}"))),
                },
            };
            let line_ns = [before, probe()?];
            before = line_ns[1];

            let unread = rows.iter().filter(|row| row.read(&output).is_none());
            // A run that fails after its last line discredits that line.
            let culprit = unread.min_by_key(|row| row.bytes).or(failure.as_ref().map(|_| last));
            lost.extend(culprit.map(|row| (label, row.bytes)));
            for (index, row) in wanted.into_iter().zip(&rows) {
                let record = &mut records[index];
                match row.read(&output).filter(|_| !lost.contains(&(label, row.bytes))) {
                    Some(value) => {
                        record.failures.remove(label);
                        record.samples.push(Sample { label: label.into(), value, line_ns });
                    }
                    None => {
                        let cause = failure.clone().unwrap_or(format!("no figure in {output:?}"));
                        record.failures.insert(label.into(), cause);
                    }
                }
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::super::row::{OURS, Role, Unit};
    use super::*;

    const LAB: Lab = Lab { cpus: [0; 2], time: Duration::ZERO, patience: Duration::from_secs(60) };

    fn sweep() -> Heat {
        Heat::new([1, 2, 3].map(|bytes| Row::sized("a", bytes, Unit::MICROS)))
    }

    fn lines(sizes: &[usize]) -> String {
        sizes.iter().map(|bytes| format!("{{\"bytes\": {bytes}, \"mean_us\": 1}}\n")).collect()
    }

    fn counts(records: &[Record], label: &str, line_ns: f64) -> Vec<usize> {
        records.iter().map(|record| record.runs_at(label, line_ns)).collect()
    }

    #[test]
    fn a_peer_that_hangs_at_one_size_loses_that_size_alone() {
        let mut heat = sweep()
            .contender((OURS, Role::Ours, None), |_, sizes| Ok(lines(sizes)))
            .contender(("peer", Role::Peer, None), |lab, sizes| {
                let Some(bad) = sizes.iter().position(|&it| it == 2) else {
                    return Ok(lines(sizes));
                };
                let mut shell = std::process::Command::new("sh");
                shell.args(["-c", "echo \"$0\"; sleep 600", &lines(&sizes[..bad])]);
                Lab { patience: Duration::from_secs(3), ..*lab }.output(&mut shell)
            });
        let mut records: [Record; 3] = Default::default();
        run(&mut heat, &LAB, 1, &mut records, || Ok(70.0)).unwrap();
        assert_eq!([OURS, "peer"].map(|it| counts(&records, it, 70.0)), [[1, 1, 1], [1, 0, 1]]);
        assert_eq!(records.each_ref().map(|it| it.failures.len()), [0, 1, 0]);
        assert!(records[1].failures["peer"].contains("did not get on"));
    }

    #[test]
    fn only_the_runs_that_are_missing_at_the_present_placement_are_made_up() {
        let mut heat = [OURS, "b", "c"].into_iter().fold(sweep(), |heat, label| {
            heat.contender((label, Role::Ours, None), |_, sizes| Ok(lines(sizes)))
        });
        let mut records: [Record; 3] = Default::default();
        // The cores part while the second contender runs.
        let mut probes = [70.0, 70.0].into_iter();
        run(&mut heat, &LAB, 1, &mut records, || Ok(probes.next().unwrap_or(300.0))).unwrap();
        assert_eq!(records[0].samples.len(), 5);
        assert_eq!(Vec::from_iter(records[0].placements().iter().map(|at| at.line_ns)), [300.0]);

        run(&mut heat, &LAB, 1, &mut records, || Ok(70.0)).unwrap();
        assert_eq!((records[0].samples.len(), records[0].placements().len()), (7, 2));
    }
}
