//! Results as a table, as `ucx_perftest`'s CSV, or as JSON.

use std::io::IsTerminal;

use super::meter::Measurement;
use super::options::Format;
use crate::output::write_stderr;

/// The columns after the percentile.
const CSV_COLUMNS: &str = "avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr";
const MEDIAN: f64 = 50.0;
const CLEAR_LINE: &str = "\r\x1b[K";

pub(super) struct Report {
    pub(super) format: Format,
    test: String,
    /// Each batch file, and the line of it that the test comes from.
    labels: Vec<(String, String)>,
    /// The value of `-R`.
    rank: f64,
    has_header: bool,
    shows_progress: bool,
}

impl Report {
    pub(super) fn new(format: Format) -> Self {
        let (test, labels, has_header, shows_progress) = Default::default();
        Self { format, test, labels, rank: MEDIAN, has_header, shows_progress }
    }

    /// Starts the results of another test. In CSV, they continue the same table.
    pub(super) fn begin(&mut self, test: &str, labels: Vec<(String, String)>, rank: f64) {
        self.has_header &= self.format.csv && rank == self.rank;
        (self.test, self.labels, self.rank) = (test.into(), labels, rank);
    }

    /// Shows how a long run of `total` iterations is going.
    pub(super) fn progress(&mut self, so_far: &Measurement, total: u64) {
        if self.format.csv && !self.format.final_only {
            self.result(so_far);
        } else if std::io::stderr().is_terminal() {
            let percent = 100.0 * so_far.iterations as f64 / total as f64;
            let (test, bytes, micros) = (&self.test, so_far.bytes, so_far.recent_us);
            write_stderr(&format!("{CLEAR_LINE}{test}, {bytes} B: {percent:.0}%, {micros:.3} µs"));
            self.shows_progress = true;
        }
    }

    pub(super) fn result(&mut self, result: &Measurement) {
        self.clear_progress();
        let is_first = !std::mem::replace(&mut self.has_header, true);
        let Measurement { bytes, iterations, median_us, p99_us, mean_us, recent_us, .. } = *result;
        let (gb_per_s, million_per_s) = (bytes as f64 / mean_us / 1e3, 1.0 / mean_us);
        let (rank, ranked_us) = (self.rank, result.percentile(self.rank));
        let (files, names): (Vec<_>, Vec<_>) = self.labels.iter().cloned().unzip();
        if self.format.json {
            let mut line = serde_json::json!({
                "test": self.test,
                "transport": result.transport,
                "bytes": bytes,
                "iterations": iterations,
                "median_us": significant(median_us),
                "p99_us": significant(p99_us),
                "mean_us": significant(mean_us),
                "gb_per_s": significant(gb_per_s),
                "million_per_s": significant(million_per_s),
            });
            if rank != MEDIAN {
                line["percentile"] = rank.into();
                line["percentile_us"] = significant(ranked_us).into();
            }
            if !names.is_empty() {
                line["batch"] = names.into();
            }
            result.extra.iter().for_each(|(name, value)| line[name] = value.clone());
            say!("{line}");
        } else if self.format.csv {
            if is_first {
                say!("{}iterations,{rank:?}_percentile_lat,{CSV_COLUMNS}", csv_cells(&files));
            }
            let rates = [1e6 / recent_us, 1e6 / mean_us];
            // ucx_perftest's megabyte has 2^20 bytes.
            let [recent_mb, mb] = rates.map(|rate| rate * bytes as f64 / f64::from(1 << 20));
            let [recent_rate, rate] = rates;
            say!(
                "{}{iterations:4},{ranked_us:.3},{recent_us:.3},{mean_us:.3},\
                 {recent_mb:.2},{mb:.2},{recent_rate:.0},{rate:.0}",
                csv_cells(&names)
            );
        } else {
            if is_first {
                let label = if names.is_empty() { String::new() } else { names.join("/") + ": " };
                say!(
                    "{}{} on {}",
                    label.escape_debug(),
                    self.test,
                    result.transport.escape_debug()
                );
                let ranked =
                    if rank == MEDIAN { "median µs".into() } else { format!("p{rank} µs") };
                let names = ["bytes", "iterations", &ranked, "p99 µs", "mean µs", "GB/s"];
                say!("{}{:>13}", names.map(|name| format!("{name:>13}")).concat(), "million/s");
            }
            let figures = [ranked_us, p99_us, mean_us, gb_per_s, million_per_s];
            let counts = [bytes.to_string(), iterations.to_string()];
            let cells = counts.into_iter().chain(figures.map(|it| format!("{it:.3}")));
            let cells =
                cells.map(|cell| if self.format.groups_digits { grouped(cell) } else { cell });
            say!("{}", String::from_iter(cells.map(|cell| format!(" {cell:>12}"))));
        }
    }

    pub(super) fn clear_progress(&mut self) {
        if std::mem::take(&mut self.shows_progress) {
            write_stderr(CLEAR_LINE);
        }
    }
}

/// Each text as a cell with a comma after it.
fn csv_cells(texts: &[String]) -> String {
    let cell = |text: &String| match text.contains([',', '"', '\n', '\r']) {
        true => format!("\"{}\",", text.replace('"', "\"\"")),
        false => format!("{text},"),
    };
    texts.iter().map(cell).collect()
}

/// A number with commas between its thousands.
fn grouped(mut number: String) -> String {
    let whole = number.find('.').unwrap_or(number.len());
    (3..whole).step_by(3).for_each(|from_end| number.insert(whole - from_end, ','));
    number
}

/// Rounded to five digits, which is more than any of these figures has.
fn significant(value: f64) -> f64 {
    format!("{value:.4e}").parse().unwrap_or(value)
}
