//! A `tracing` subscriber that records every event and span.

use std::fmt::{self, Write as _};
use std::sync::{Arc, Mutex};

use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

/// The events and spans of this process. Install it in a [child](crate::spawn): it is global.
#[derive(Clone, Debug, Default)]
pub struct Log(Arc<Mutex<Entries>>);

#[derive(Debug, Default)]
struct Entries {
    events: Vec<Entry>,
    spans: Vec<Entry>,
    panic_period: usize,
    calls: usize,
}

/// An event or a span.
#[derive(Clone, Debug, Default)]
pub struct Entry {
    /// The message of an event, or the name of a span.
    pub text: String,
    /// For an event, the name of the span that it was given as its parent.
    pub parent: Option<String>,
    /// For an event, the path of the module that logged it.
    pub target: &'static str,
    /// Whether this is an event of the level `warn` or above.
    pub is_warning: bool,
    /// Whether this is a span that has been closed.
    pub is_closed: bool,
    fields: Vec<(&'static str, String)>,
}

impl Entry {
    /// The value of a field, as it prints.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.fields.iter().find(|field| field.0 == name).map(|field| field.1.as_str())
    }
}

impl Visit for Entry {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        match field.name() {
            "message" => write!(self.text, "{value:?}").unwrap(),
            name => self.fields.push((name, format!("{value:?}"))),
        }
    }
}

impl Log {
    /// Becomes the process's subscriber, for every level.
    pub fn install() -> Self {
        let log = Self::default();
        tracing::subscriber::set_global_default(log.clone())
            .expect("there is a subscriber already");
        log
    }

    /// From now on every `period`-th call panics, as a subscriber does whose pipe is closed.
    pub fn panic_every(&self, period: usize) {
        self.0.lock().unwrap().panic_period = period;
    }

    /// The events since this was last called.
    pub fn take_events(&self) -> Vec<Entry> {
        std::mem::take(&mut self.0.lock().unwrap().events)
    }

    /// All spans so far.
    pub fn spans(&self) -> Vec<Entry> {
        self.0.lock().unwrap().spans.clone()
    }

    fn with<T>(&self, change: impl FnOnce(&mut Entries) -> T) -> T {
        let mut entries = self.0.lock().unwrap();
        let result = change(&mut entries);
        entries.calls += 1;
        if entries.calls.is_multiple_of(entries.panic_period) {
            drop(entries);
            std::panic::resume_unwind(Box::new(()));
        }
        result
    }
}

impl Entries {
    fn span(&mut self, id: &Id) -> &mut Entry {
        &mut self.spans[id.into_u64() as usize - 1]
    }
}

impl Subscriber for Log {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn event(&self, event: &Event<'_>) {
        self.with(|entries| {
            let parent = event.parent().map(|id| entries.span(id).text.clone());
            let is_warning = *event.metadata().level() <= tracing::Level::WARN;
            let target = event.metadata().target();
            let mut entry = Entry { parent, target, is_warning, ..Entry::default() };
            event.record(&mut entry);
            entries.events.push(entry);
        });
    }

    fn new_span(&self, span: &Attributes<'_>) -> Id {
        self.with(|entries| {
            let mut entry = Entry { text: span.metadata().name().into(), ..Entry::default() };
            span.record(&mut entry);
            entries.spans.push(entry);
            Id::from_u64(entries.spans.len() as u64)
        })
    }

    fn record(&self, id: &Id, values: &Record<'_>) {
        self.with(|entries| values.record(entries.span(id)));
    }

    fn try_close(&self, id: Id) -> bool {
        self.with(|entries| entries.span(&id).is_closed = true);
        true
    }

    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}
