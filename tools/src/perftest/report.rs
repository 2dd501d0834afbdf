//! Results as a table, as `ucx_perftest`'s CSV, or as JSON.

use std::io::IsTerminal;

use super::meter::Measurement;
use super::options::Format;
use crate::output::write_stderr;

const CSV_HEADER: &str =
    "iterations,50.0_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr";
const CLEAR_LINE: &str = "\r\x1b[K";

pub(super) struct Report {
    test: String,
    format: Format,
    has_header: bool,
    shows_progress: bool,
}

impl Report {
    pub(super) fn new(test: &str, format: Format) -> Self {
        Self { test: test.into(), format, has_header: false, shows_progress: false }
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
            result.extra.iter().for_each(|(name, value)| line[name] = value.clone());
            say!("{line}");
        } else if self.format.csv {
            if is_first {
                say!("{CSV_HEADER}");
            }
            let rates = [1e6 / recent_us, 1e6 / mean_us];
            // ucx_perftest's megabyte has 2^20 bytes.
            let [recent_mb, mb] = rates.map(|rate| rate * bytes as f64 / f64::from(1 << 20));
            let [recent_rate, rate] = rates;
            say!(
                "{iterations:4},{median_us:.3},{recent_us:.3},{mean_us:.3},\
                 {recent_mb:.2},{mb:.2},{recent_rate:.0},{rate:.0}"
            );
        } else {
            if is_first {
                say!("{} on {}", self.test, result.transport.escape_debug());
                let names = ["bytes", "iterations", "median µs", "p99 µs", "mean µs", "GB/s"];
                say!("{}{:>13}", names.map(|name| format!("{name:>13}")).concat(), "million/s");
            }
            let figures = [median_us, p99_us, mean_us, gb_per_s, million_per_s];
            say!("{bytes:13}{iterations:13}{}", figures.map(|it| format!("{it:13.3}")).concat());
        }
    }

    pub(super) fn clear_progress(&mut self) {
        if std::mem::take(&mut self.shows_progress) {
            write_stderr(CLEAR_LINE);
        }
    }
}

/// Rounded to five digits, which is more than any of these figures has.
fn significant(value: f64) -> f64 {
    format!("{value:.4e}").parse().unwrap_or(value)
}
