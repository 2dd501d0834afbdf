//! What two cores can do through memory, with no library in the way.
#![allow(unsafe_code)]

use std::hint::black_box;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use anyhow::{Result, ensure};
use crossbeam::utils::CachePadded;

use crate::cores::{Batches, Bench};

const SLOTS: u64 = 1024;
/// The messages in a batch of [`line`].
pub(crate) const LINE_BATCH: u64 = 2 * 256;

/// One message in a cache line of its own.
#[derive(Default)]
#[repr(align(64))]
struct Slot {
    sequence: AtomicU64,
    payload: AtomicU64,
}

struct Ring(Box<[Slot; SLOTS as usize]>);

impl Ring {
    fn new() -> Self {
        Self(Box::new(std::array::from_fn(|_| Slot::default())))
    }

    fn send(&self, number: u64) {
        let slot = &self.0[(number % SLOTS) as usize];
        slot.payload.store(!number, Relaxed);
        slot.sequence.store(number, Release);
    }

    fn receive(&self, number: u64) -> Result<()> {
        let slot = &self.0[(number % SLOTS) as usize];
        while slot.sequence.load(Acquire) != number {}
        ensure!(slot.payload.load(Relaxed) == !number, "message {number} is damaged");
        Ok(())
    }
}

/// The numbers, from 1, of the `len` operations in a batch.
fn numbers(batch: u64, len: u64) -> std::ops::Range<u64> {
    batch * len + 1..(batch + 1) * len + 1
}

/// Messages back and forth, each in a polled cache line.
pub(crate) fn line(bench: Bench) -> Result<Batches> {
    let (there, back) = (Ring::new(), Ring::new());
    let lead = |batch| {
        numbers(batch, LINE_BATCH / 2).try_for_each(|number| {
            there.send(number);
            back.receive(number)
        })
    };
    let follow = |batch| {
        numbers(batch, LINE_BATCH / 2)
            .try_for_each(|number| there.receive(number).map(|()| back.send(number)))
    };
    bench.together(lead, follow)
}

/// Nanoseconds per message in a stream of them, one to a cache line.
fn ring(bench: Bench) -> Result<f64> {
    const BATCH: u64 = 1 << 16;
    let (ring, tail) = (Ring::new(), CachePadded::new(AtomicU64::new(0)));
    let lead = |batch| {
        let mut freed = 0;
        for number in numbers(batch, BATCH) {
            while number - freed > SLOTS {
                freed = tail.load(Acquire);
            }
            ring.send(number);
        }
        Ok(())
    };
    let follow = |batch| {
        for number in numbers(batch, BATCH) {
            ring.receive(number)?;
            if number % (SLOTS / 4) == 0 {
                tail.store(number, Release);
            }
        }
        Ok(())
    };
    Ok(bench.together(lead, follow)?.mean_ns(BATCH))
}

/// A message to send, cleared memory to receive it, and how many make a batch.
pub(crate) fn buffers(bytes: usize) -> Result<(&'static [u8], &'static mut [u8], u64)> {
    ensure!((1..=1 << 32).contains(&bytes), "the size must be from 1 byte to 4G");
    let source = on_a_page(bytes);
    let pattern = Vec::from_iter(1..=251);
    source.chunks_mut(pattern.len()).for_each(|part| part.copy_from_slice(&pattern[..part.len()]));
    Ok((source, on_a_page(bytes), ((1 << 20) / bytes).clamp(1, 256) as u64))
}

/// Zeroes that last as long as the process. They start on a page, because some CPUs copy ten times
/// slower between buffers that start a few bytes apart within theirs.
pub(crate) fn on_a_page(bytes: usize) -> &'static mut [u8] {
    const PAGE: usize = 4096;
    let memory = vec![0; bytes + PAGE].leak();
    let start = memory.as_ptr().align_offset(PAGE);
    &mut memory[start..start + bytes]
}

/// Nanoseconds per copy of `bytes` by one core.
pub(crate) fn memcpy(bench: Bench, bytes: usize) -> Result<f64> {
    let (source, target, batch) = buffers(bytes)?;
    let batches = bench.alone(|_| {
        (0..batch).for_each(|_| black_box(&mut *target).copy_from_slice(black_box(source)));
        Ok(())
    })?;
    ensure!(source == target, "the copy is damaged");
    Ok(batches.mean_ns(batch))
}

/// The most of a message that one slot of a [`Pipe`] holds, and the most that all hold.
const PIECE: usize = 32 << 10;
const PIPE_BYTES: usize = 512 << 10;

/// Slots that one thread fills and another drains, in turn. Each ends in the number of its piece.
struct Pipe {
    memory: *mut u8,
    stride: usize,
    /// A power of two.
    slots: u64,
    drained: CachePadded<AtomicU64>,
}

// SAFETY: the numbers give each slot to one thread at a time; see `Writer` and `Reader`.
unsafe impl Sync for Pipe {}

impl Pipe {
    /// The two ends of a pipe for messages of `bytes`. It lasts as long as the process.
    fn open(bytes: usize) -> (Writer, Reader) {
        let piece = bytes.min(PIECE);
        let stride = (piece + size_of::<u64>()).next_multiple_of(64);
        let slots = (PIPE_BYTES / piece.next_power_of_two()).min(SLOTS as usize);
        let memory = on_a_page(slots * stride).as_mut_ptr();
        let pipe = Self { memory, stride, slots: slots as u64, drained: Default::default() };
        let pipe = &*Box::leak(Box::new(pipe));
        (Writer { pipe, number: 0, drained: 0 }, Reader { pipe, number: 0 })
    }

    /// Where the piece of this number goes, and the word that announces it.
    fn slot(&self, number: u64, piece: &[u8]) -> (*mut u8, &AtomicU64) {
        assert!(piece.len() + size_of::<u64>() <= self.stride);
        // SAFETY: the slot lies in the memory, and its last word is aligned and only used atomically.
        unsafe {
            let start = self.memory.add((number & (self.slots - 1)) as usize * self.stride);
            (start, AtomicU64::from_ptr(start.add(self.stride - size_of::<u64>()).cast()))
        }
    }
}

#[repr(align(128))]
struct Writer {
    pipe: &'static Pipe,
    number: u64,
    drained: u64,
}

impl Writer {
    fn send(&mut self, message: &[u8]) {
        for piece in message.chunks(PIECE) {
            self.number += 1;
            while self.number - self.drained > self.pipe.slots {
                self.drained = self.pipe.drained.load(Acquire);
            }
            let (start, announced) = self.pipe.slot(self.number, piece);
            // SAFETY: the reader has drained this slot, and waits for the new number.
            unsafe { start.copy_from_nonoverlapping(piece.as_ptr(), piece.len()) };
            announced.store(self.number, Release);
        }
    }
}

#[repr(align(128))]
struct Reader {
    pipe: &'static Pipe,
    number: u64,
}

impl Reader {
    fn receive(&mut self, message: &mut [u8]) {
        for piece in message.chunks_mut(PIECE) {
            self.number += 1;
            let (start, announced) = self.pipe.slot(self.number, piece);
            while announced.load(Acquire) != self.number {}
            // SAFETY: the writer has filled this slot, and waits for `drained` to pass it.
            unsafe { start.copy_to_nonoverlapping(piece.as_mut_ptr(), piece.len()) };
            if self.number & (self.pipe.slots / 4 - 1) == 0 {
                self.pipe.drained.store(self.number, Release);
            }
        }
    }
}

/// Nanoseconds per message of `bytes` that one core copies into a ring as the other copies it out.
pub(crate) fn stream(bench: Bench, bytes: usize) -> Result<f64> {
    if bytes == size_of::<u64>() {
        return ring(bench);
    }
    let ((source, target, batch), (mut writer, mut reader)) = (buffers(bytes)?, Pipe::open(bytes));
    let batches = bench.together(
        |_| {
            (0..batch).for_each(|_| writer.send(source));
            Ok(())
        },
        |_| {
            (0..batch).for_each(|_| reader.receive(black_box(&mut *target)));
            Ok(())
        },
    )?;
    ensure!(source == target, "the copy is damaged");
    Ok(batches.mean_ns(batch))
}

/// Nanoseconds one way for a message of `bytes` that goes back and forth through two such rings.
pub(crate) fn latency(bench: Bench, bytes: usize) -> Result<f64> {
    if bytes == size_of::<u64>() {
        return Ok(line(bench)?.mean_ns(LINE_BATCH));
    }
    let ((source, target, batch), echo) = (buffers(bytes)?, on_a_page(bytes));
    let [(mut there, mut arrived), (mut back, mut returned)] = [bytes; 2].map(Pipe::open);
    let lead = |_| {
        for _ in 0..batch {
            there.send(source);
            returned.receive(black_box(&mut *target));
        }
        Ok(())
    };
    let follow = |_| {
        for _ in 0..batch {
            arrived.receive(echo);
            back.send(echo);
        }
        Ok(())
    };
    let batches = bench.together(lead, follow)?;
    ensure!(source == target, "the message is damaged");
    Ok(batches.mean_ns(2 * batch))
}
