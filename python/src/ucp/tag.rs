//! The ways of receiving, which a worker and an endpoint both have.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use rucx_ucp::{Selector, TagInfo};

use super::posted::{self, Output, Posted};
use crate::buffer::WriteBuffer;
use crate::request::{Awaited, Deferred, Host, Progress, Request, Value};

/// The longest message that `recv_bytes` takes by default, since the peer chooses the length.
pub(super) const DEFAULT_LIMIT: usize = 1 << 30;

/// The messages whose tag equals `tag` in the bits of `mask`. No tag selects all.
pub(super) fn selector(tag: Option<u64>, mask: Option<u64>) -> Selector {
    tag.map_or(Selector::ANY, |tag| Selector::masked(tag, mask.unwrap_or(u64::MAX)))
}

pub(super) fn recv(
    py: Python<'_>,
    host: &Arc<Host>,
    selector: Selector,
    buffer: WriteBuffer,
) -> PyResult<Request> {
    posted::start(py, host, buffer, |buffer| host.worker.recv(selector, buffer))
}

pub(super) fn recv_bytes(host: &Arc<Host>, selector: Selector, limit: usize) -> Request {
    let worker = host.worker.clone();
    let receive = async move {
        let matched = worker.claim(selector).await?;
        Ok(Posted::new(matched.recv_vec(limit)?, message_value))
    };
    let receive = Deferred(Awaited::new("no message has arrived", receive));
    Request::new(Progress::Worker(host.clone()), receive)
}

fn message_value(info: TagInfo, data: &mut Option<Vec<u8>>) -> Value {
    let data = data.take().unwrap_or_default();
    Value::with(move |py| {
        let data = PyBytes::new_with(py, data.len(), |bytes| {
            bytes.copy_from_slice(&data);
            Ok(())
        })?;
        Ok(crate::imports::message(py)?.call1((info.tag, data))?.unbind())
    })
}

pub(super) fn probe(host: &Arc<Host>, selector: Selector) -> Request {
    let worker = host.worker.clone();
    let probe = async move { Ok(worker.probe(selector).await?.into_value()) };
    Request::new(Progress::Worker(host.clone()), Awaited::new("no message has arrived", probe))
}
