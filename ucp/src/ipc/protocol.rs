//! The entry point for IPC's messages. Its requests are those of rendezvous and remote access.

use rucx_ucs::Result;
use rucx_uct::{Core as Uct, Span};

use crate::device::Export;
use crate::wire;
use crate::worker::protocol::Incoming;
use crate::worker::state::State;

impl State {
    #[inline(never)]
    pub(crate) fn on_ipc_message(&mut self, uct: &mut Uct, message: Incoming<'_>) -> Result<()> {
        let Incoming { endpoint: id, lane, kind, word, payload, .. } = message;
        match kind {
            wire::IPC_BIND => {
                let (bind, source) = read_binding(payload)?;
                self.on_bind(id, bind, source)?;
            }
            wire::IPC_BOUND => {
                let (bind, region) = read_binding(payload)?;
                self.on_bound(id, word != 0, bind, region);
            }
            wire::IPC_PUT => self.on_ipc_put(uct, (id, lane), word, payload)?,
            wire::IPC_CHECK => self.on_check(uct, id, word, wire::split(payload)?.0),
            wire::IPC_CLOSE => self.on_ipc_close(id, &(word..wire::split(payload)?.0)),
            _ => self.on_pinned(uct, id, word..wire::split(payload)?.0),
        }
        Ok(())
    }
}

fn read_binding(payload: Span<'_>) -> Result<(wire::Bind, Option<Export>)> {
    let (bind, rest) = wire::split(payload)?;
    let export = (!rest.is_empty()).then(|| wire::split(rest)).transpose()?;
    Ok((bind, export.map(|(bytes, _)| Export::from_bytes(bytes))))
}
