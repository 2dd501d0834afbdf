//! Which of the process's mappings are watched.
//!
//! A mapping is watched whole. Watching a part would split it, and the program's own `mremap` of it
//! would then fail. Only private anonymous memory is watched, since the pages of any other can be
//! replaced from outside, with no report.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::ops::Range;

use super::userfault::{Userfault, WatchState};

/// How many uncacheable mappings are remembered, and for how many look-ups.
const REFUSALS: usize = 16;
const REFUSAL_USES: u32 = 256;

#[derive(Default)]
pub(super) struct Mappings {
    /// The end of each watched mapping, by its start. Asking the kernel is not enough, since it
    /// also reports a mapping that the program's own `userfaultfd` watches.
    watched: BTreeMap<usize, usize>,
    /// Uncacheable mappings, remembered to avoid reading `/proc/self/maps` for each operation. No
    /// event reports their removal, so they expire.
    refused: Vec<(Range<usize>, u32)>,
}

#[derive(Debug, PartialEq, Eq)]
struct MapsEntry {
    pages: Range<usize>,
    is_cacheable: bool,
}

impl Mappings {
    /// Splits `pages` at the boundaries of watched mappings, up to the first gap.
    fn parts(&self, pages: &Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let (mut start, last) = (pages.start, pages.end);
        std::iter::from_fn(move || {
            let end = last.min(*self.watched.range(..=start).next_back()?.1);
            (start < end).then(|| std::mem::replace(&mut start, end)..end)
        })
    }

    pub(super) fn covers(&self, pages: &Range<usize>) -> bool {
        self.parts(pages).last().is_some_and(|part| part.end == pages.end)
    }

    /// Asks the kernel whether the watched parts of `pages` are still watched.
    pub(super) fn probe(&self, kernel: &Userfault, pages: &Range<usize>) -> WatchState {
        let mut answers = self.parts(pages).map(|part| kernel.probe(&part));
        answers.find(|&answer| answer != WatchState::Watched).unwrap_or(WatchState::Watched)
    }

    /// Watches the cacheable mappings that contain `pages`. `on_new` is called for each that may
    /// have changed with no report.
    pub(super) fn watch(
        &mut self,
        kernel: &Userfault,
        pages: &Range<usize>,
        mut on_new: impl FnMut(&Range<usize>),
    ) {
        self.refused.retain(|refusal| refusal.1 < REFUSAL_USES);
        if let Some(refusal) = self.refused.iter_mut().find(|it| overlap(&it.0, pages)) {
            refusal.1 += 1;
            return;
        }
        let Ok(file) = std::fs::File::open("/proc/self/maps") else { return };
        let lines = BufReader::new(file).split(b'\n').map_while(Result::ok);
        let mappings = lines.filter_map(|line| parse(&String::from_utf8_lossy(&line)));
        let near = mappings.take_while(|it| it.pages.start < pages.end);
        for mapping in Vec::from_iter(near.filter(|it| overlap(&it.pages, pages))) {
            let MapsEntry { pages, is_cacheable } = mapping;
            if kernel.probe(&pages) != WatchState::Watched {
                on_new(&pages);
            }
            self.forget(&pages);
            if is_cacheable && kernel.watch(&pages).is_ok() {
                self.watched.insert(pages.start, pages.end);
            } else {
                self.refused.truncate(REFUSALS - 1);
                return self.refused.insert(0, (pages, 0));
            }
        }
    }

    pub(super) fn forget(&mut self, pages: &Range<usize>) {
        while let Some((&start, &end)) = self.watched.range(..pages.end).next_back()
            && end > pages.start
        {
            self.watched.remove(&start);
            let rest = [(start, pages.start), (pages.end, end)];
            self.watched.extend(rest.into_iter().filter(|(start, end)| start < end));
        }
    }

    /// Closing the descriptor does the same, unless a child made with `clone` has a copy.
    pub(super) fn unwatch_all(&self, kernel: &Userfault) {
        self.watched.iter().for_each(|(&start, &end)| kernel.unwatch(&(start..end)));
    }
}

pub(super) fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

/// Reads a line of `/proc/self/maps`: addresses, rights, offset, device and inode.
fn parse(line: &str) -> Option<MapsEntry> {
    let mut fields = line.split_ascii_whitespace();
    let (start, end) = fields.next()?.split_once('-')?;
    let pages = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
    let (rights, device, inode) = (fields.next()?, fields.nth(1)?, fields.next()?);
    let is_private = rights.starts_with("rw") && rights.ends_with('p');
    Some(MapsEntry { pages, is_cacheable: is_private && (device, inode) == ("00:00", "0") })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_writable_private_anonymous_memory_is_cacheable() {
        for (rest, is_cacheable) in [
            ("rw-p 00000000 00:00 0", true),
            ("rw-p 00000000 00:00 0     [heap]", true),
            ("r--p 00000000 00:00 0", false),
            ("rw-s 00000000 00:01 1024  /dev/zero (deleted)", false),
            ("rw-p 00001000 fe:00 77    /a file", false),
        ] {
            let mapping = MapsEntry { pages: 0x1000..0x3000, is_cacheable };
            assert_eq!(parse(&format!("1000-3000 {rest}")), Some(mapping));
        }
    }

    #[test]
    fn a_hole_ends_what_is_covered() {
        let mut mappings = Mappings { watched: [(0, 4), (4, 12)].into(), refused: Vec::new() };
        assert!(mappings.parts(&(2..10)).eq([2..4, 4..10]) && !mappings.covers(&(10..13)));
        mappings.forget(&(6..8));
        assert!(mappings.covers(&(0..6)) && mappings.covers(&(8..12)) && !mappings.covers(&(5..9)));
    }
}
