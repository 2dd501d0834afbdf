//! The rows of the transfer engine. The target's own thread sleeps; its engine does the work.
#![allow(unsafe_code)]

use std::sync::Arc;

use anyhow::{Context, Result};
use rucx_ucp::SpanMut;
use rucx_xfer::device::{Device, DeviceBuffer};
use rucx_xfer::{
    Config, Engine, EngineOptions, Memory, MemoryKind, MemoryOptions, Piece, RemoteMemory,
};

use crate::channel::Channel;
use crate::driver::Allocation;
use crate::memory::Place;
use crate::pair::{Link, ORIGIN, PATIENCE};
use crate::rows::Row;
use crate::shape::Batch;

pub(crate) struct Xfer {
    row: Row,
    peer: String,
    remote: Option<RemoteMemory>,
    memory: Memory,
    engine: Engine,
    /// It is last, so that it is freed after the engine has stopped.
    _pinned: Option<Allocation>,
}

impl Xfer {
    pub(crate) fn connect(
        row: &Row,
        side: usize,
        config: Config,
        device: Option<Arc<dyn Device>>,
        channel: &mut Channel,
    ) -> Result<Self> {
        let (len, named, mut pinned) =
            (row.shape.lens()[side], MemoryOptions::named("items"), None);
        let options = device.iter().cloned().fold(EngineOptions::new(), EngineOptions::device);
        let engine = Engine::with_options("127.0.0.1:0", &options.config(config))?;
        let memory = match row.places[side] {
            Place::Gpu => {
                let device = device.context("no back end")?;
                engine.register(DeviceBuffer::from_slice(&device, 0, &vec![0; len])?, named)?
            }
            Place::Pinned => {
                let start = pinned.insert(Allocation::pinned(len)?).span_mut().as_mut_ptr();
                // SAFETY: `pinned` is dropped after the registration and the engine.
                unsafe { engine.register_raw(start, len, MemoryKind::Host, named) }?
            }
            Place::Allocated => engine.register(engine.allocate(len)?, named)?,
            Place::Heap => engine.register(vec![0; len], named)?,
        };
        let (peer, mut remote) = (channel.exchange(engine.name().to_owned())?, None);
        if side == ORIGIN {
            engine.connect(&peer, PATIENCE)?;
            remote = Some(engine.find_memory(&peer, "items", PATIENCE)?);
        }
        Ok(Self { row: row.clone(), peer, remote, memory, engine, _pinned: pinned })
    }
}

impl Link for Xfer {
    fn memory(&mut self) -> SpanMut<'_> {
        let memory = &self.memory;
        // SAFETY: the registration keeps the memory, to which there is no reference.
        unsafe { SpanMut::from_raw_parts(memory.as_ptr(), memory.len(), memory.kind()) }
    }

    fn transfer(&mut self, batch: &Batch) -> Result<()> {
        let remote = self.remote.as_ref().context("only the origin transfers")?;
        let pieces = batch.iter().map(|&[here, there]| {
            Piece::new(self.memory.at(here), remote.at(there as u64), self.row.shape.item)
        });
        Ok(match self.row.is_read() {
            true => self.engine.read(&self.peer, pieces).wait(PATIENCE),
            false => self.engine.write(&self.peer, pieces).wait(PATIENCE),
        }?)
    }

    fn transport(&self) -> Option<&'static str> {
        self.engine.statistics(&self.peer)?.transport
    }
}
