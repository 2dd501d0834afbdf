//! Ranges whose pages are watched for a layer that keeps registrations of its own.

use std::ops::Range;
use std::sync::{Arc, Weak};

use super::mappings::overlap;

/// The pages that a range of memory had at one moment. [`Context::watch_pages`] makes one.
///
/// [`Context::watch_pages`]: crate::Context::watch_pages
#[derive(Debug)]
pub struct PageWatch {
    pub(super) pages: Range<usize>,
    token: Weak<()>,
}

impl PageWatch {
    /// Whether no change that has been applied so far touched these pages.
    pub(super) fn is_live(&self) -> bool {
        self.token.strong_count() > 0
    }
}

#[derive(Default)]
pub(super) struct Watches(Vec<(Range<usize>, Arc<()>)>);

impl Watches {
    pub(super) fn insert(&mut self, pages: Range<usize>) -> PageWatch {
        // Forgets the dropped watches only when the list would grow, which keeps the cost constant.
        if self.0.len() == self.0.capacity() {
            self.0.retain(|(_, token)| Arc::weak_count(token) > 0);
            self.0.reserve(self.0.len());
        }
        let token = Arc::default();
        let watch = PageWatch { pages: pages.clone(), token: Arc::downgrade(&token) };
        self.0.push((pages, token));
        watch
    }

    pub(super) fn remove(&mut self, changed: &Range<usize>) {
        self.0.retain(|(pages, _)| !overlap(pages, changed));
    }
}
