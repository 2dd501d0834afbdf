//! What peers tell an engine: the class `Notification`, and the changes in its connections.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use rucx_xfer::{Caller, Error, Event};

use crate::error::raise;
use crate::request::Value;

/// A short message from another engine. `Engine.reply` answers it.
#[pyclass(frozen, module = "rucx")]
pub(super) struct Notification(pub(super) Arc<rucx_xfer::Notification>);

#[pymethods]
impl Notification {
    /// The sender's name.
    #[getter]
    fn peer(&self) -> &str {
        &self.0.from
    }

    /// What it sent.
    #[getter]
    fn data<'py>(&self, py: Python<'py>) -> Bound<'py, PyBytes> {
        PyBytes::new(py, &self.0.bytes)
    }

    /// The sender's `Engine.id`.
    #[getter]
    fn engine_id(&self) -> u64 {
        self.0.engine_id.to_bits()
    }

    fn __repr__(&self) -> String {
        format!("<rucx.Notification of {} bytes from {}>", self.0.bytes.len(), self.0.from)
    }
}

/// What has been taken from an engine's queue of events.
pub(super) enum Item {
    Notification(rucx_xfer::Notification),
    PeerEvent(Value),
}

impl Item {
    /// `None` for a kind of event that Python has no name for.
    pub(super) fn of(event: Event) -> Option<Self> {
        let of_caller = |kind, caller: Caller, error| {
            peer_event(kind, caller.name().into(), Some(caller.engine_id().to_bits()), error)
        };
        Some(Self::PeerEvent(match event {
            Event::Notification(notification) => return Some(Self::Notification(notification)),
            Event::CallerConnected(caller) => of_caller("caller_connected", caller, None),
            Event::CallerDisconnected { caller, error } => {
                of_caller("caller_disconnected", caller, error)
            }
            Event::ConnectionLost { peer, error } => {
                peer_event("connection_lost", peer, None, Some(error))
            }
            _ => return None,
        }))
    }

    pub(super) fn is_notification(&self) -> bool {
        matches!(self, Self::Notification(_))
    }

    pub(super) fn into_notification(self) -> Option<rucx_xfer::Notification> {
        match self {
            Self::Notification(notification) => Some(notification),
            Self::PeerEvent(_) => None,
        }
    }
}

impl From<Item> for Value {
    fn from(item: Item) -> Self {
        match item {
            Item::Notification(notification) => {
                let notification = Arc::new(notification);
                Self::new(move || Notification(notification.clone()))
            }
            Item::PeerEvent(value) => value,
        }
    }
}

fn peer_event(kind: &'static str, peer: String, id: Option<u64>, error: Option<Error>) -> Value {
    Value::with(move |py| {
        let fields = (kind, &peer, id, error.clone().map(raise));
        Ok(crate::imports::peer_event(py)?.call1(fields)?.unbind())
    })
}
