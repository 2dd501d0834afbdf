//! What the fuzz targets of every layer share, and those of this one. See the crate `rucx-fuzz`.

use std::time::{Duration, Instant};

use crate::Error;
pub use crate::bootstrap::fuzzing::bootstrap;
use crate::wire::is_unprintable;

/// A fuzzer's input, read as a series of choices. Past its end, every byte is zero.
///
/// Ids and secrets differ from run to run, so an input names them by their place in a list.
#[derive(Debug)]
pub struct Script<'a>(pub &'a [u8]);

impl<'a> Script<'a> {
    /// The next of `kinds` kinds of step, or `None` at the end.
    pub fn step(&mut self, kinds: u8) -> Option<u8> {
        (!self.0.is_empty()).then(|| self.u8() % kinds)
    }

    /// Any byte.
    pub fn u8(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    /// Yes or no.
    pub fn flag(&mut self) -> bool {
        self.u8() % 2 == 1
    }

    /// One of `choices`, unless there is none.
    pub fn any_of<T: Clone>(&mut self, choices: &[T]) -> Option<T> {
        choices.get(usize::from(self.u8()).checked_rem(choices.len())?).cloned()
    }

    /// One of `choices`.
    pub fn pick<T: Clone, const N: usize>(&mut self, choices: [T; N]) -> T {
        self.any_of(&choices).expect("there is a choice")
    }

    /// A length that is worth allocating: short, or close to a size at which protocols change.
    pub fn size(&mut self) -> usize {
        match self.u8() {
            short @ ..0xe0 => short.into(),
            long => {
                let near = [2 << 10, 4 << 10, 16 << 10, 32 << 10, 64 << 10, 80 << 10, 256 << 10];
                near[usize::from(long) % near.len()] + usize::from(self.u8()) - 128
            }
        }
    }

    /// A number that is likely to mean something: one of `known`, a size, or the edge of a range.
    pub fn word(&mut self, known: &[u64]) -> u64 {
        match self.u8() % 8 {
            0 => 0,
            1..4 => self.any_of(known).unwrap_or(1),
            4 | 5 => self.size() as u64,
            6 => (u64::MAX >> (self.u8() % 64)).wrapping_add(self.pick([0, 1, u64::MAX - 7])),
            _ => u64::from_le_bytes(std::array::from_fn(|_| self.u8())),
        }
    }

    /// Up to 255 bytes, as they stand in the input.
    pub fn bytes(&mut self) -> &'a [u8] {
        let len = usize::from(self.u8()).min(self.0.len());
        self.0.split_off(..len).unwrap_or_default()
    }

    /// A few fields in a row: [words](Self::word), some of `parts`, padding, and any bytes.
    pub fn fields(&mut self, known: &[u64], parts: &[&[u8]]) -> Vec<u8> {
        let mut bytes = Vec::new();
        for _ in 0..self.u8() % 10 {
            match self.u8() % 8 {
                0..4 => bytes.extend(self.word(known).to_le_bytes()),
                4 => bytes.extend((self.word(known) as u32).to_le_bytes()),
                5 => bytes.extend(self.any_of(parts).unwrap_or_default()),
                6 => bytes.resize(bytes.len() + self.size(), 0),
                _ => bytes.extend(self.bytes()),
            }
        }
        bytes
    }

    /// `bytes`, most often as they are, and otherwise cut short or with some of them replaced.
    pub fn damage(&mut self, mut bytes: Vec<u8>) -> Vec<u8> {
        while let damage @ 0xd0.. = self.u8() {
            let at = usize::from(self.u8()) % bytes.len().max(1);
            match bytes.get_mut(at) {
                Some(byte) if damage < 0xf8 => *byte = self.u8(),
                _ => bytes.truncate(at),
            }
        }
        bytes
    }
}

/// Checks that a peer's text has not reached an error unescaped.
pub fn check_error(error: &Error) {
    assert!(!error.cause().contains(is_unprintable), "unescaped text in {:?}", error.cause());
}

/// Calls `done` until it says yes. Not getting there is a hang, and so a finding.
pub fn until(what: &str, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < Duration::from_secs(40), "a hang: waiting for {what}");
    }
}
