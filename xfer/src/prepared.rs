//! Lists of blocks that are described once, and then transferred by index.

use std::cell::OnceCell;
use std::sync::{Arc, Weak};

use rucx_ucp::{Error, Result, Status};
use rustc_hash::FxHashMap;

use crate::plan::{Direction, Plan};
use crate::registration::Registration;
use crate::{Engine, LocalPlace, Piece, RemoteMemory, RemotePlace, Transfer};

/// A list of local blocks and a list of one peer's, from [`Engine::prepare`].
///
/// It does not keep its local memory registered.
#[derive(Debug)]
pub struct Prepared {
    engine: Engine,
    peer: String,
    memories: Vec<Weak<Registration>>,
    /// The index of its memory, its offset and its length.
    local: Vec<(usize, usize, usize)>,
    remote: Vec<(RemoteMemory, u64, usize)>,
}

impl Engine {
    /// Checks and keeps two lists of blocks, each a place and a length.
    /// [`LocalPlace::blocks`] and [`RemotePlace::blocks`] make strided ones.
    pub fn prepare<'a>(
        &self,
        peer: &str,
        local: impl IntoIterator<Item = (LocalPlace<'a>, usize)>,
        remote: impl IntoIterator<Item = (RemotePlace<'a>, usize)>,
    ) -> Result<Prepared> {
        let (mut memories, mut indices) = (Vec::new(), FxHashMap::default());
        let local =
            local.into_iter().enumerate().map(|(index, (LocalPlace { memory, offset }, len))| {
                memory
                    .region
                    .span()
                    .slice(offset, len)
                    .map_err(|error| error.context(format_args!("local block {index}")))?;
                let known = *indices.entry(Arc::as_ptr(memory)).or_insert_with(|| {
                    memories.push(Arc::downgrade(memory));
                    memories.len() - 1
                });
                Ok((known, offset, len))
            });
        let local = local.collect::<Result<_>>()?;
        let remote =
            remote.into_iter().enumerate().map(|(index, (RemotePlace { memory, offset }, len))| {
                let checked = memory.0.key.check(offset, len, rucx_ucp::Access::empty());
                checked
                    .map(|()| (memory.clone(), offset, len))
                    .map_err(|error| error.context(format_args!("remote block {index}")))
            });
        Ok(Prepared {
            engine: self.clone(),
            peer: peer.into(),
            memories,
            local,
            remote: remote.collect::<Result<_>>()?,
        })
    }
}

impl Prepared {
    /// Reads each of the `remote` blocks into the `local` block at the same place in its list.
    pub fn read(&self, local: &[usize], remote: &[usize]) -> Transfer<'_> {
        self.transfer(Direction::Read, local, remote)
    }

    /// Writes each of the `local` blocks to the `remote` block at the same place in its list.
    pub fn write(&self, local: &[usize], remote: &[usize]) -> Transfer<'_> {
        self.transfer(Direction::Write, local, remote)
    }

    fn transfer(&self, direction: Direction, local: &[usize], remote: &[usize]) -> Transfer<'_> {
        let peer = self.engine.driver.names.resolve(&self.peer);
        let plan = self.plan(&peer, direction, local, remote);
        Transfer::new(&self.engine.driver, peer, Some(plan))
    }

    fn plan(
        &self,
        peer: &str,
        direction: Direction,
        local: &[usize],
        remote: &[usize],
    ) -> Result<Plan> {
        let invalid = |cause: String| Error::new(Status::InvalidParam, cause);
        if local.len() != remote.len() {
            return Err(invalid(format!(
                "there are {} local indices and {} remote ones",
                local.len(),
                remote.len()
            )));
        }
        // Holding memory that no piece uses would keep another thread from deregistering it.
        let memories = vec![OnceCell::new(); self.memories.len()];
        let piece = |here: usize, there: usize| {
            let (Some(&(memory, offset, len)), Some(remote)) =
                (self.local.get(here), self.remote.get(there))
            else {
                let (locals, remotes) = (self.local.len(), self.remote.len());
                return Err(invalid(format!(
                    "the blocks {here} and {there} are not both in lists of {locals} and {remotes}"
                )));
            };
            if len != remote.2 {
                return Err(invalid(format!(
                    "the local block has {len} bytes, and the remote one {}",
                    remote.2
                )));
            }
            let memory = memories[memory]
                .get_or_init(|| self.memories[memory].upgrade())
                .as_ref()
                .ok_or_else(|| invalid("its local memory has been deregistered".into()))?;
            Ok(Piece::new(LocalPlace { memory, offset }, remote.0.at(remote.1), len))
        };
        let mut failure = Ok(());
        let pieces = local.iter().zip(remote).enumerate().map_while(|(index, (&here, &there))| {
            piece(here, there)
                .map_err(|error| failure = Err(error.context(format_args!("piece {index}"))))
                .ok()
        });
        let plan = Plan::new(self.engine.driver.id, peer, direction, pieces)?;
        failure.map(|()| plan)
    }
}
