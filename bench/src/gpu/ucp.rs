//! The rows of ucp. The target waits in a receive throughout, which drives its worker.
#![allow(unsafe_code)]

use std::sync::Arc;

use anyhow::{Context as _, Result};
use rucx_ucp::device::{Device, DeviceBuffer};
use rucx_ucp::{Access, Address, Config, Context, Endpoint, Region, RemoteKey, SpanMut};

use crate::channel::Channel;
use crate::driver::Allocation;
use crate::memory::Place;
use crate::pair::{Link, PATIENCE};
use crate::rows::{Call, Row};
use crate::shape::Batch;

/// The tag of every message. An empty one ends the transfers, or acknowledges one.
const TAG: u64 = 1;

pub(crate) struct Ucp {
    row: Row,
    endpoint: Endpoint,
    key: RemoteKey,
    region: Region,
    /// They are last, so that they are freed after the region.
    _owners: (Option<DeviceBuffer>, Option<Allocation>),
}

impl Ucp {
    pub(crate) fn connect(
        row: &Row,
        side: usize,
        config: Config,
        device: Option<Arc<dyn Device>>,
        channel: &mut Channel,
    ) -> Result<Self> {
        let (len, mut owners, context) =
            (row.shape.lens()[side], (None, None), Context::new(config)?);
        device.iter().try_for_each(|device| context.set_device(device.clone()))?;
        // SAFETY: `owners` is dropped after the region, and nothing else touches it.
        let expose = |span: SpanMut<'_>| unsafe {
            context.expose_raw(span.as_mut_ptr(), len, span.kind(), Access::ALL)
        };
        let region = match row.places[side] {
            Place::Gpu => {
                let buffer =
                    DeviceBuffer::from_slice(&device.context("no back end")?, 0, &vec![0; len])?;
                expose(owners.0.insert(buffer).span_mut())?
            }
            Place::Pinned => expose(owners.1.insert(Allocation::pinned(len)?).span_mut())?,
            Place::Allocated => context.allocate(len, Access::ALL)?,
            Place::Heap => context.expose(vec![0_u8; len], Access::ALL)?,
        };
        let worker = context.worker()?;
        let ours = [worker.address().to_bytes(), region.key().to_bytes().to_vec()];
        let [address, key] = channel.exchange(ours)?;
        let endpoint = worker.connect(&Address::from_bytes(&address)?)?;
        // Each side drives its worker until the other's is connected too.
        endpoint.send(TAG, "").wait(PATIENCE)?;
        endpoint.recv(TAG, &mut [0_u8; 0]).wait(PATIENCE)?;
        Ok(Self {
            row: row.clone(),
            endpoint,
            key: RemoteKey::from_bytes(&key)?,
            region,
            _owners: owners,
        })
    }

    /// Starts a put or a get for each piece, and then a flush, as NIXL does.
    fn access(&self, batch: &Batch) -> rucx_ucp::Result<()> {
        let Self { row, endpoint, key, region, .. } = self;
        endpoint.worker().scope(PATIENCE, |scope| {
            let mut requests = Vec::with_capacity(batch.len());
            for &[here, there] in batch {
                let piece = region.span_mut().slice(here, row.shape.item)?;
                requests.push(match row.is_read() {
                    true => endpoint.get(piece, key, there as u64).start_in(scope),
                    false => endpoint.put(piece, key, there as u64).start_in(scope),
                });
            }
            endpoint.flush().wait(PATIENCE)?;
            requests.into_iter().try_for_each(|request| request.wait(PATIENCE).0)
        })
    }
}

impl Link for Ucp {
    fn memory(&mut self) -> SpanMut<'_> {
        self.region.span_mut()
    }

    fn transfer(&mut self, batch: &Batch) -> Result<()> {
        let Self { row, endpoint, region, .. } = &*self;
        if matches!(row.call, Call::Put | Call::Get) {
            return Ok(self.access(batch)?);
        }
        endpoint.send(TAG, region).wait(PATIENCE)?;
        match row.call {
            Call::PingPong => endpoint.recv(TAG, region).wait(PATIENCE),
            _ => endpoint.recv(TAG, &mut [0_u8; 0]).wait(PATIENCE),
        }?;
        Ok(())
    }

    fn serve(&mut self) -> Result<()> {
        let Self { row, endpoint, region, .. } = &*self;
        if matches!(row.call, Call::Put | Call::Get) {
            // The origin's own deadlines bound this wait.
            return Ok(endpoint
                .recv(TAG, &mut [0_u8; 0])
                .wait(rucx_ucp::Deadline::NEVER)
                .map(drop)?);
        }
        while endpoint.recv(TAG, region).wait(PATIENCE)?.len > 0 {
            match row.call {
                Call::PingPong => endpoint.send(TAG, region).wait(PATIENCE),
                _ => endpoint.send(TAG, "").wait(PATIENCE),
            }?;
        }
        Ok(())
    }

    fn end_transfers(&mut self) -> Result<()> {
        Ok(self.endpoint.send(TAG, "").wait(PATIENCE)?)
    }

    fn transport(&self) -> Option<&'static str> {
        self.endpoint.info().ok()?.transport
    }
}
