//! A collective that moves data in place never writes the rank's own block.
#![allow(unsafe_code)]

use std::ptr::null_mut;
use std::time::Duration;

use rucx_testkit::{libc, patience, pattern};
use rucx_ucc::{Communicator, DataType, InPlace, MemoryKind, Request, SpanMut, ViewMut};
use rucx_ucp::device::{Direction, StagingBuffer};

use crate::{A_HOST_EACH, ONE_HOST, device, near_and_far};

/// A multiple of every page size.
const PAGE: usize = 64 << 10;

/// Memory whose first bytes are read-only.
struct Guarded {
    mapping: *mut libc::c_void,
    mapped: usize,
    start: *mut u8,
    len: usize,
}

impl Guarded {
    fn new(read_only: &[u8], len: usize) -> Self {
        let guarded = read_only.len().next_multiple_of(PAGE);
        let (mapped, flags) = (guarded + len, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: the mapping is new, and every range lies in it.
        unsafe {
            let mapping =
                libc::mmap(null_mut(), mapped, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0);
            assert_ne!(mapping, libc::MAP_FAILED);
            let start = mapping.cast::<u8>().add(guarded - read_only.len());
            start.copy_from(read_only.as_ptr(), read_only.len());
            assert_eq!(libc::mprotect(mapping, guarded, libc::PROT_READ), 0);
            Self { mapping, mapped, start, len }
        }
    }

    fn view(&mut self, len: usize) -> ViewMut<'_> {
        assert!(len <= self.len);
        // SAFETY: it is mapped and borrowed. A write to the read-only part is the fault under test.
        let span = unsafe { SpanMut::from_raw_parts(self.start, len, MemoryKind::Host) };
        ViewMut::new(span, DataType::U8)
    }

    fn bytes(&self) -> &[u8] {
        // SAFETY: it is mapped, and no operation has it.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        // SAFETY: nothing borrows the mapping.
        unsafe { libc::munmap(self.mapping, self.mapped) };
    }
}

#[test]
fn the_roots_own_block_may_be_read_only() {
    near_and_far(3, |communicator| {
        for len in [8, 5000, 300_000] {
            let (rank, own) = (communicator.rank(), pattern::bytes(1, len));
            let mut buffer = Guarded::new(if rank == 0 { &own } else { &[] }, 3 * len);
            communicator.broadcast(InPlace, buffer.view(len), 0).wait(patience()).unwrap();
            communicator.scatter(InPlace, buffer.view(3 * len), 0).wait(patience()).unwrap();
            communicator.gather(InPlace, buffer.view(3 * len), 0).wait(patience()).unwrap();
            communicator.all_gather(InPlace, buffer.view(3 * len)).wait(patience()).unwrap();
            let uneven = communicator.all_gather_v(InPlace, buffer.view(len + 3), &[len, 1, 2]);
            uneven.wait(patience()).unwrap();
            assert!(buffer.bytes()[..len] == own);
        }
    });
}

type Started = Request<(InPlace, ViewMut<'static>)>;

#[test]
fn a_write_to_the_roots_own_block_on_a_device_is_not_reverted() {
    let collectives: [fn(&Communicator, ViewMut<'static>) -> Started; 4] = [
        |rank, buffer| rank.broadcast(InPlace, buffer, 0).start(),
        |rank, buffer| rank.scatter(InPlace, buffer, 0).start(),
        |rank, buffer| rank.gather(InPlace, buffer, 0).start(),
        |rank, buffer| rank.all_gather(InPlace, buffer).start(),
    ];
    for transports in [ONE_HOST, A_HOST_EACH] {
        let ranks = device::ranks(2, transports);
        let back_end = ranks[0].context().device().unwrap();
        for start in collectives {
            let mut buffers = [0, 1].map(|rank| device::upload(&ranks[rank], &[1; 64]));
            let [first, second] = buffers.each_mut().map(|buffer| {
                let span = buffer.span_mut().as_span();
                // SAFETY: the buffers outlive the requests, which are waited for.
                let span =
                    unsafe { SpanMut::from_raw_parts(span.as_ptr().cast_mut(), 64, span.kind()) };
                ViewMut::new(span, DataType::U8)
            });
            let root = start(&ranks[0], first);
            assert!(!root.test_until(Duration::from_millis(20)));

            let mut staging = StagingBuffer::new(back_end, 0, 8, patience()).unwrap();
            staging.span().unwrap().copy_from((&[2; 8]).into()).unwrap();
            let head = buffers[0].span().slice(0, 8).unwrap();
            // SAFETY: it is writable device memory, and the root waits for the other rank.
            unsafe { staging.start_copy(0, head, Direction::ToDevice) }.unwrap();
            staging.wait().unwrap();

            start(&ranks[1], second).finish(patience()).unwrap();
            root.finish(patience()).unwrap();
            assert_eq!(buffers[0].to_vec().unwrap()[..8], [2; 8]);
        }
    }
}
