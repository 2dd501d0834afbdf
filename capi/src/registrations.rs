//! The ranges of its own memory that a program has mapped.
//!
//! On UCX, mapping a range twice or anew gives the same key, and NIXL refuses a peer's second key for a
//! range unless it is the first. So a range has a stable key, and its handles share one region.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rucx_ucp::{Access, Context, KeyKind, MemoryKind, PageWatch, Region, Result};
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

/// The region that a range's next handle may share.
#[derive(Default)]
struct Latest {
    region: Weak<Region>,
    pages: Pages,
}

/// An adapter pins physical pages. If the program has freed them with their handle still there, a
/// new buffer at that address must not share the region, or peers would reach the old pages.
#[derive(Default)]
enum Pages {
    /// No adapter holds pages of the host, so the region reaches whatever is at its addresses.
    #[default]
    Unpinned,
    Watched(PageWatch),
    Unwatchable,
}

/// A context's mapped ranges. Each has a lock of its own, since pinning is slow. A range's regions
/// are made and revoked under it, so that no thread finds the stable key taken by a region that is
/// about to be revoked.
#[derive(Clone, Default)]
pub(crate) struct Registrations(Arc<Mutex<FxHashMap<Range, Arc<Mutex<Latest>>>>>);

/// Keeps a range in its context's table.
struct Listing {
    table: Registrations,
    range: Range,
    latest: ManuallyDrop<Arc<Mutex<Latest>>>,
}

/// A handle's region, which is revoked with the last of its handles.
pub(crate) struct Registration {
    region: Option<Arc<Region>>,
    listing: Option<Listing>,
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
        let latest = ManuallyDrop::new(self.0.lock().entry(range).or_default().clone());
        let listing = Listing { table: self.clone(), range, latest };
        let mut latest = listing.latest.lock();
        let region = match latest.share(context) {
            Some(region) => region,
            None => {
                let region = Arc::new(context.expose_raw_with(start, len, kind, access, key)?);
                *latest = Latest::new(context, &region);
                region
            }
        };
        drop(latest);
        Ok(Registration { region: Some(region), listing: Some(listing) })
    }
}

impl Latest {
    fn new(context: &Context, region: &Arc<Region>) -> Self {
        let memory = region.span();
        let pages =
            if memory.kind() == MemoryKind::Host && memory.is_attached() && !memory.is_empty() {
                context.uct().watch_pages(memory).map_or(Pages::Unwatchable, Pages::Watched)
            } else {
                Pages::Unpinned
            };
        Self { region: Arc::downgrade(region), pages }
    }

    fn share(&self, context: &Context) -> Option<Arc<Region>> {
        self.region.upgrade().filter(|_| match &self.pages {
            Pages::Unpinned => true,
            Pages::Watched(watch) => context.uct().has_same_pages(watch),
            Pages::Unwatchable => false,
        })
    }
}

impl Drop for Listing {
    /// Counts the references under the table's lock, under which they are also made.
    fn drop(&mut self) {
        let mut table = self.table.0.lock();
        // SAFETY: the field is not used again.
        unsafe { ManuallyDrop::drop(&mut self.latest) };
        if table.get(&self.range).is_some_and(|latest| Arc::strong_count(latest) == 1) {
            table.remove(&self.range);
        }
    }
}

impl From<Region> for Registration {
    fn from(region: Region) -> Self {
        Self { region: Some(Arc::new(region)), listing: None }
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
    fn drop(&mut self) {
        let _latest = self.listing.as_ref().map(|listing| listing.latest.lock());
        self.region = None;
    }
}
