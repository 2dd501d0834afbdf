//! What two cores can do through memory, with no library in the way.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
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
pub(crate) fn ring(bench: Bench) -> Result<f64> {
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
    source.iter_mut().zip((1..=251).cycle()).for_each(|(byte, value)| *byte = value);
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

const CHUNK: usize = 64 << 10;
const CHUNKS: u64 = 8;

#[repr(align(4096))]
struct Chunk(UnsafeCell<[u8; CHUNK]>);

/// Chunks that one thread fills and another drains, in turn.
struct Pipe {
    chunks: Vec<Chunk>,
    filled: CachePadded<AtomicU64>,
    drained: CachePadded<AtomicU64>,
}

// SAFETY: the counters give each chunk to one thread at a time; see `pipelined_copy`.
unsafe impl Sync for Pipe {}

impl Pipe {
    fn chunk(&self, number: u64) -> *mut [u8; CHUNK] {
        self.chunks[(number % CHUNKS) as usize].0.get()
    }
}

/// Nanoseconds per message of `bytes` that one core copies into a small ring as the other copies
/// it out.
pub(crate) fn pipelined_copy(bench: Bench, bytes: usize) -> Result<f64> {
    let (source, target, batch) = buffers(bytes)?;
    let chunks = (0..CHUNKS).map(|_| Chunk(UnsafeCell::new([0; CHUNK]))).collect();
    let pipe = &Pipe { chunks, filled: Default::default(), drained: Default::default() };
    let lead = |_| {
        let mut number = pipe.filled.load(Relaxed);
        for piece in (0..batch).flat_map(|_| source.chunks(CHUNK)) {
            while number - pipe.drained.load(Acquire) == CHUNKS {}
            // SAFETY: the other thread has drained this chunk, and waits for `filled` to pass it.
            let chunk = unsafe { &mut *pipe.chunk(number) };
            chunk[..piece.len()].copy_from_slice(piece);
            number += 1;
            pipe.filled.store(number, Release);
        }
        Ok(())
    };
    let follow = |_| {
        let mut number = pipe.drained.load(Relaxed);
        for _ in 0..batch {
            for piece in black_box(&mut *target).chunks_mut(CHUNK) {
                while pipe.filled.load(Acquire) == number {}
                // SAFETY: the other thread has filled this chunk, and waits for `drained` to pass it.
                let chunk = unsafe { &*pipe.chunk(number) };
                piece.copy_from_slice(&chunk[..piece.len()]);
                number += 1;
                pipe.drained.store(number, Release);
            }
        }
        Ok(())
    };
    let batches = bench.together(lead, follow)?;
    ensure!(source == target, "the copy is damaged");
    Ok(batches.mean_ns(batch))
}
