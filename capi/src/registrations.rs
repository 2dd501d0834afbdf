//! The ranges of its own memory that a program has mapped.
//!
//! On UCX, mapping a range twice or anew gives the same key, and NIXL refuses a peer's second key for a
//! range unless it is the first. So a range has a stable key, and its handles share one region.

use std::ops::Deref;
use std::sync::Arc;

use parking_lot::Mutex;
use rucx_ucp::{Access, Context, KeyKind, MemoryKind, Region, Result};
use rustc_hash::FxHashMap;

use crate::gpu;

/// What two calls of `ucp_mem_map` must agree in to share a region.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Range {
    start: usize,
    len: usize,
    access: Access,
    key: KeyKind,
}

/// A context's shared regions. It has one reference to each, and each handle has another.
#[derive(Clone, Default)]
pub(crate) struct Registrations(Arc<Mutex<FxHashMap<Range, Arc<Region>>>>);

/// A handle's region, which is revoked with the last of its handles.
pub(crate) struct Registration {
    region: Option<Arc<Region>>,
    listed: Option<(Registrations, Range)>,
}

impl Registrations {
    pub(crate) unsafe fn register(
        &self,
        context: &Context,
        (start, len, kind): (*mut u8, usize, MemoryKind),
        access: Access,
    ) -> Result<Registration> {
        let key = KeyKind::Stable { allocation: gpu::allocation_id(start, len, kind) };
        let range = Range { start: start.addr(), len, access, key };
        let known = self.0.lock().get(&range).cloned();
        let region = match known {
            Some(region) => region,
            None => {
                // Pinning is slow, so this is outside the lock.
                let region = context.expose_raw_with(start, len, kind, access, key)?;
                // An adapter holds on to pages. If the program has freed them with their handle still
                // there, nothing says so, and a new buffer at that address would get the old pages.
                if kind == MemoryKind::Host && region.span().is_attached() {
                    return Ok(region.into());
                }
                self.0.lock().entry(range).or_insert(Arc::new(region)).clone()
            }
        };
        Ok(Registration { region: Some(region), listed: Some((self.clone(), range)) })
    }
}

impl From<Region> for Registration {
    fn from(region: Region) -> Self {
        Self { region: Some(Arc::new(region)), listed: None }
    }
}

impl Deref for Registration {
    type Target = Region;

    #[inline]
    fn deref(&self) -> &Region {
        self.region.as_ref().expect("only `drop` takes it")
    }
}

impl Drop for Registration {
    /// Revokes under the lock, so that the key is free when another thread maps the range.
    fn drop(&mut self) {
        let Some((Registrations(regions), range)) = &self.listed else { return };
        let mut regions = regions.lock();
        self.region = None;
        if regions.get(range).is_some_and(|region| Arc::strong_count(region) == 1) {
            regions.remove(range);
        }
    }
}
