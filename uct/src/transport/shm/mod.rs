//! `shm`: a ring per direction and peer, in a sealed memfd that the control socket carries.
//!
//! It needs no `/dev/shm` and no shared PID or IPC namespace, and leaves nothing behind. A message
//! is copied at once, into its ring or into the sender's pool. Put, get and atomics are loads and
//! stores on the peer's allocation, which is mapped on first use.

mod bulk;
mod bulk_prefetch;
mod connection;
mod dirty_lines;
#[cfg(fuzzing)]
pub(crate) mod fuzzing;
mod interface;
mod layout;
mod line_clear;
mod mappings;
mod pages;
mod placement;
mod polling;
mod pool;
mod ring;
mod sending;
mod stores;
#[cfg(test)]
mod tests;
mod wake_page;
mod wireup;
mod words;

use std::sync::Arc;

use rucx_ucs::Result;

use self::interface::Shm;
use self::layout::{MAX_INLINE, MAX_MESSAGE, POOL_BYTES};
use self::sending::SendSpace;
use self::wireup::Wireup;
use super::{Domain, Opened, Setup};
use crate::link::Medium;
use crate::memory::Segment;
use crate::services::Services;
use crate::{
    AtomicOps, Capabilities, DomainAttributes, DomainFlags, InterfaceAttributes, Limits, Resource,
};

struct ShmDomain;

pub(super) fn discover(_: &Services) -> Result<Vec<Arc<dyn Domain>>> {
    Ok(vec![Arc::new(ShmDomain)])
}

impl Domain for ShmDomain {
    fn name(&self) -> &str {
        "shm"
    }

    fn attributes(&self) -> DomainAttributes {
        DomainAttributes::of_host(
            "shm",
            DomainFlags::ALLOC | DomainFlags::NEED_RKEY | DomainFlags::RKEY_PTR,
        )
    }

    fn resources(&self) -> Vec<Resource> {
        vec![Resource { transport: "shm", device: "memory".into() }]
    }

    fn open(&self, setup: Setup<'_>) -> Result<Opened> {
        let (wake_page, wake_page_fd) =
            Segment::create(c"rucx-wake-page", wake_page::WAKE_PAGE_BYTES)?;
        let (pool, pool_fd) = Segment::create(c"rucx-pool", POOL_BYTES)?;
        // Register for `membarrier` now: it takes milliseconds, which would otherwise delay a
        // handshake.
        crate::memory::fence::has_heavy_fence();
        let wireup = Arc::new(Wireup {
            wake_page: wake_page_fd,
            pool: pool_fd,
            regions: setup.services.regions.clone(),
            pending: Default::default(),
        });
        let attributes = InterfaceAttributes {
            capabilities: Capabilities::COPYING
                | Capabilities::RMA_NEEDS_MAPPING
                | Capabilities::AM_HELD_IN_PLACE,
            am: Limits::of_copy(MAX_INLINE, MAX_MESSAGE),
            put: Limits::ANY_COPY,
            get: Limits::ANY_COPY,
            atomics32: AtomicOps::all(),
            atomics64: AtomicOps::all(),
            overhead_ns: 10.0,
            latency_ns: 80.0,
            bandwidth: 16e9,
            ..InterfaceAttributes::default()
        };
        let worker = setup.worker.clone();
        let space =
            SendSpace::new(pool, setup.services.async_context.timer(move || worker.signal()));
        let backend = Box::new(Shm::new(wake_page, space, wireup.clone(), setup.worker.clone())?);
        Ok(Opened { backend, attributes, wireup: Some((Medium::Unix, wireup)) })
    }
}
