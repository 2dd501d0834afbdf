//! A plain logger for programs that have none: the `rucx` command, and C programs on `libucp`.
//!
//! rucx logs from exit handlers, after thread-local values have been destroyed. `tracing-subscriber`'s
//! formatter keeps its buffer in one and would panic there, so this subscriber keeps no state.

use std::fmt::{self, Write as _};
use std::io::Write as _;

use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

use crate::config::LogLevel;
use crate::wire::printable;

/// Sends this process's `tracing` events of `level` and above to standard error, one to a line.
///
/// It does nothing if the process has a subscriber already.
pub fn log_to_stderr(level: LogLevel) {
    let filter = match level {
        LogLevel::Off => LevelFilter::OFF,
        LogLevel::Error => LevelFilter::ERROR,
        LogLevel::Warn => LevelFilter::WARN,
        LogLevel::Info => LevelFilter::INFO,
        LogLevel::Debug => LevelFilter::DEBUG,
        LogLevel::Trace => LevelFilter::TRACE,
    };
    let _ = tracing::subscriber::set_global_default(Stderr(filter));
}

struct Stderr(LevelFilter);

impl Subscriber for Stderr {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= self.0
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(self.0)
    }

    fn event(&self, event: &Event<'_>) {
        let mut text = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(text, " {value:?}"),
                name => write!(text, " {name}={value:?}"),
            };
        });
        let (pid, level) = (std::process::id(), event.metadata().level());
        // One write, so that the lines of several ranks do not mix.
        let line = format!("rucx[{pid}] {level}:{}\n", printable(text.as_bytes()));
        let _ = std::io::stderr().write_all(line.as_bytes());
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}
