//! Byte streams.

use rucx_testkit::{for_seeds, pattern};
use rucx_ucp::device::DeviceBuffer;
use rucx_ucp::*;

use crate::harness::*;

crate::on_every_transport!(
    writes_and_reads_need_not_line_up,
    a_read_returns_what_is_there,
    scattered_packed_and_device_buffers_work
);
crate::on_every_transport!(connections: the_stream_ends_after_its_last_byte, a_stream_that_is_cut_short_fails_its_reader);

fn writes_and_reads_need_not_line_up(case: &str) {
    let pair = Pair::new(case);
    for_seeds(3, |rng| {
        let bytes = pattern::bytes(rng.u64(..), large());
        let mut cuts = || {
            let mut cuts: Vec<_> = (0..30)
                .map(|_| rng.usize(..bytes.len()) >> rng.u8(..16))
                .chain([0, bytes.len()])
                .collect();
            cuts.sort_unstable();
            cuts
        };
        let writes: Vec<_> = cuts()
            .windows(2)
            .map(|cut| pair.to_b.write(bytes[cut[0]..cut[1]].to_vec()).start())
            .collect();
        let cuts = cuts();
        let read = |cut: &[usize]| pair.to_a.read_exact(vec![0_u8; cut[1] - cut[0]]).start();
        let mut received: Vec<_> = cuts[..16].windows(2).map(|cut| pair.ok(read(cut)).1).collect();
        let posted: Vec<_> = cuts[15..].windows(2).map(read).collect();
        received.extend(posted.into_iter().map(|read| pair.ok(read).1));
        assert!(received.concat() == bytes);
        writes.into_iter().for_each(|write| _ = pair.ok(write));
    });
    assert_eq!(pair.b.unexpected_bytes(), 0);
}

fn a_read_returns_what_is_there(case: &str) {
    let pair = Pair::new(case);
    let early = pair.to_a.read(vec![0_u8; 100]).start();
    pair.ok(pair.to_b.write(b"abc").start());
    assert_eq!(pair.ok(early).0, 3);
    for bytes in [b"de", b"fg"] {
        pair.ok(pair.to_b.write(bytes).start());
    }
    pair.settle();
    assert_eq!(pair.ok(pair.to_a.read(vec![0_u8; 3]).start()), (3, b"def".to_vec()));
    assert_eq!(pair.ok(pair.to_a.read(vec![0_u8; 3]).start()), (1, b"g\0\0".to_vec()));
}

fn scattered_packed_and_device_buffers_work(case: &str) {
    let (pair, device) = Pair::with_device(case);
    let bytes = pattern::bytes(1, 300_000);
    let write = pair.to_b.write(scattered(&bytes)).start();
    let on_device = DeviceBuffer::from_slice(&device, 0, &vec![0; bytes.len()]).unwrap();
    let ((), on_device) = pair.ok(pair.to_a.read_exact(on_device).start());
    pair.ok(write);
    let write = pair.to_b.write(on_device).start();
    let ((), packed) =
        pair.ok(pair.to_a.read_exact(Packed::new(Inverted(vec![0; bytes.len()]))).start());
    assert!(packed.into_inner().0.into_iter().map(|byte| !byte).eq(bytes));
    pair.ok(write);
}

fn the_stream_ends_after_its_last_byte(case: &str) {
    let pair = Pair::new(case);
    drop(pair.to_b.write(b"last words").start());
    pair.wait(pair.to_b.close().start()).unwrap();
    assert_eq!(pair.ok(pair.to_a.read_exact(vec![0_u8; 5]).start()).1, b"last ");
    assert_eq!(pair.ok(pair.to_a.read(vec![0_u8; 9]).start()).0, 5);
    assert_eq!(pair.ok(pair.to_a.read(vec![0_u8; 9]).start()).0, 0);
    assert_eq!(
        status(pair.wait(pair.to_a.read_exact(vec![0_u8; 1]).start()).0),
        Status::NotConnected
    );
}

fn a_stream_that_is_cut_short_fails_its_reader(case: &str) {
    for by_abort in [true, false] {
        // The budget keeps the write from ending before anything is read.
        let pair = Pair::connected(&format!("{case} UNEXPECTED_LIMIT=1M"));
        let write = pair.to_b.write(vec![1_u8; 16 << 20]).start();
        pair.ok(pair.to_a.read(vec![0_u8; 1]).start());
        if by_abort {
            pair.to_b.abort();
        }
        assert!(write.wait(std::time::Duration::ZERO).0.is_err());
        assert_eq!(pair.ok(pair.to_a.read(Vec::<u8>::new()).start()).0, 0);
        let mut reads =
            std::iter::repeat_with(|| pair.wait(pair.to_a.read(vec![0_u8; 1 << 20]).start()).0);
        let end = reads.find(|read| !matches!(read, Ok(1..))).unwrap();
        assert!(end.as_ref().is_err_and(|error| error.status().is_peer_failure()), "{end:?}");
    }
}
