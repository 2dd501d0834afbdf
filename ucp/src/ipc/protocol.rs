//! The entry point for IPC's messages. Its requests are those of rendezvous and remote access.

use rucx_ucs::Result;
use rucx_uct::{Core as Uct, RemoteKey, Span};

use super::state::PutSource;
use crate::device::Export;
use crate::wire;
use crate::worker::protocol::Incoming;
use crate::worker::state::State;

impl State {
    #[inline(never)]
    pub(crate) fn on_ipc_message(&mut self, uct: &mut Uct, message: Incoming<'_>) -> Result<()> {
        let Incoming { endpoint: id, lane, kind, word, payload, .. } = message;
        match kind {
            wire::IPC_QUERY => {
                let (query, export, rest) = read_query(payload)?;
                let mut key = vec![0; rest.len()];
                wire::split_into(rest, &mut key)?;
                let source = |export| {
                    RemoteKey::from_bytes(&key).map(|withdrawals| PutSource { export, withdrawals })
                };
                let source = export.map(source).transpose()?;
                self.on_query(id, query, source)?;
            }
            wire::IPC_ANSWER => {
                let (query, region, _) = read_query(payload)?;
                self.on_answer_to_query(id, word, query, region);
            }
            wire::IPC_PUT => self.on_ipc_put(uct, (id, lane), word, payload)?,
            wire::IPC_CHECK => self.on_check(uct, id, word, wire::split(payload)?.0),
            wire::IPC_CLOSE => self.on_ipc_close(id, &(word..wire::split(payload)?.0)),
            _ => self.on_pinned(uct, id, word..wire::split(payload)?.0),
        }
        Ok(())
    }
}

/// A query, the export behind it if there is one, and the rest.
fn read_query(payload: Span<'_>) -> Result<(wire::Query, Option<Export>, Span<'_>)> {
    let (query, rest) = wire::split(payload)?;
    if rest.is_empty() {
        return Ok((query, None, rest));
    }
    let (export, rest) = wire::split(rest)?;
    Ok((query, Some(Export::from_bytes(export)), rest))
}
