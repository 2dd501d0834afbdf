//! Tags, active messages and remote memory access, through ucp's safe API.

use std::cell::Cell;
use std::rc::Rc;

use anyhow::{Result, ensure};
use rucx_bench::PATIENCE;
use rucx_bench::protocol::Workers;
use rucx_ucp::{Access, AtomicOp, Deadline, Endpoint, Extent, Operand, Request};

use crate::counter::{Counter, SMALL};

const TAG: u64 = 7;
const HANDLER: u16 = 1;

pub(crate) fn paths(counter: &Counter) -> Result<()> {
    let [shm, tcp] = [Workers::open("shm")?, Workers::open("tcp")?];
    let (ends, tcp_ends) = (shm.connect()?, tcp.connect()?);
    // From 4 KiB on glibc copies with `rep movsb`, which callgrind counts byte by byte.
    for (name, bytes, repeats) in [("8", 8, 256), ("1K", 1 << 10, 64)] {
        expected(counter, &format!("ucp/shm/tag/{name}"), &ends, bytes, repeats)?;
    }
    unexpected(counter, &ends)?;
    active(counter, &ends)?;
    mapped(counter, &ends)?;
    emulated(counter, &ends)?;
    expected(counter, "ucp/tcp/tag/8", &tcp_ends, 8, 256)?;
    counter.path("ucp/shm/idle", ["progress"], SMALL, |[step], _| {
        step.run(|| ends[0].worker().progress());
        Ok(())
    })
}

/// The result of `request`. The workers are driven only if it needs them.
#[inline(always)]
fn finish<T, B: Operand>(ends: &[Endpoint; 2], request: Request<T, B>) -> B::With<T> {
    while !request.is_done() {
        ends.iter().for_each(|end| _ = end.worker().progress());
    }
    request.wait(Deadline::NEVER)
}

/// The receive's step is its posting, the progress that delivers the message, and its result.
fn expected(
    counter: &Counter,
    path: &str,
    ends @ [sender, receiver]: &[Endpoint; 2],
    bytes: usize,
    repeats: usize,
) -> Result<()> {
    let (worker, mut buffers) = (receiver.worker(), Some([(); 2].map(|()| vec![0; bytes / 8])));
    counter.path(path, ["send", "receive"], [repeats, 1], |[send, receive], number| {
        let [mut source, destination] = buffers.take().expect("each call puts them back");
        source.fill(number);
        sender.worker().progress();
        let request = receive.run(|| worker.recv(TAG, destination).start());
        let (sent, source) = send.run(|| finish(ends, sender.send(TAG, source).start()));
        let (received, destination) = receive.run(|| {
            worker.progress();
            finish(ends, request)
        });
        ensure!(sent.and(received)?.len == bytes && destination == source, "wrong payload");
        buffers = Some([source, destination]);
        Ok(())
    })
}

fn unexpected(counter: &Counter, [sender, receiver]: &[Endpoint; 2]) -> Result<()> {
    counter.path("ucp/shm/tag/8", ["unexpected"], SMALL, |[step], number| {
        let (worker, mut destination) = (receiver.worker(), [0]);
        sender.worker().progress();
        sender.send(TAG, &[number]).wait(PATIENCE)?;
        step.run(|| {
            worker.progress();
            worker.recv(TAG, &mut destination).wait(PATIENCE)
        })?;
        ensure!(destination == [number], "wrong payload");
        Ok(())
    })
}

fn active(counter: &Counter, [sender, receiver]: &[Endpoint; 2]) -> Result<()> {
    let latest = Rc::new(Cell::new(None));
    let seen = latest.clone();
    receiver.worker().set_handler(HANDLER, move |message| {
        seen.set(message.data().and_then(|data| data.try_into().ok()).map(u64::from_ne_bytes));
    });
    counter.path("ucp/shm/am/8", ["send", "deliver"], SMALL, |[send, deliver], number| {
        sender.worker().progress();
        send.run(|| sender.send_message(HANDLER, &[], &[number]).wait(PATIENCE))?;
        deliver.run(|| receiver.worker().progress());
        Ok(receiver.worker().wait_until(PATIENCE, || latest.get() == Some(number))?)
    })
}

/// Accesses to an allocation, which need nothing of the target.
fn mapped(counter: &Counter, [origin, target]: &[Endpoint; 2]) -> Result<()> {
    let region = target.worker().context().allocate(4096, Access::ALL)?;
    let key = region.key();
    origin.map(&key).wait(PATIENCE)?;
    let steps = ["put", "fetch_add", "get"];
    counter.path("ucp/shm/allocated/8", steps, SMALL, |[put, add, get], number| {
        let mut word = [0];
        put.run(|| origin.put(&[number], &key, 0).wait(PATIENCE))?;
        let old = add.run(|| origin.fetch(AtomicOp::Add(1), &key, 0).wait(PATIENCE))?;
        get.run(|| origin.get(&mut word, &key, 0).wait(PATIENCE))?;
        ensure!([old, word[0]] == [number, number + 1], "wrong payload");
        Ok(())
    })
}

/// Accesses to heap memory, which travel as messages. Each step includes the target's work.
fn emulated(counter: &Counter, ends @ [origin, target]: &[Endpoint; 2]) -> Result<()> {
    const ROW: usize = 656;
    const ROWS: usize = 256;
    let memory: Vec<u8> = (0..2 * ROWS).flat_map(|row| [row as u8; ROW]).collect();
    let region = target.worker().context().expose(memory, Access::ALL)?;
    let key = region.key();
    let steps = ["put", "fetch_add", "get"];
    counter.path("ucp/shm/heap/8", steps, SMALL, |[put, add, get], number| {
        let (source, destination) = (vec![number], vec![0]);
        let (written, _source) = put.run(|| {
            let outcome = finish(ends, origin.put(source, &key, 0).start());
            target.worker().progress();
            outcome
        });
        written.and_then(|()| finish(ends, origin.flush().start()))?;
        let old = add.run(|| finish(ends, origin.fetch(AtomicOp::Add(1), &key, 0).start()))?;
        let (read, word) = get.run(|| finish(ends, origin.get(destination, &key, 0).start()));
        ensure!(read.map(|()| [old, word[0]])? == [number, number + 1], "wrong payload");
        Ok(())
    })?;

    let odd_row = |row: usize| Extent { offset: ((2 * row + 1) * ROW) as u64, len: ROW };
    let extents: Vec<_> = (0..ROWS).map(odd_row).collect();
    counter.path("ucp/shm/heap/656", ["get_piece"], [1, ROWS], |[step], _| {
        let rows = vec![0_u8; ROWS * ROW];
        let (read, rows) =
            step.run(|| finish(ends, origin.get_vectored(rows, &key, &extents).start()));
        read?;
        let expected = (0..ROWS).flat_map(|row| [(2 * row + 1) as u8; ROW]);
        ensure!(rows.into_iter().eq(expected), "wrong payload");
        Ok(())
    })
}
