//! Fuzzing a tcp connection through its data socket.

use std::io::{Read, Write};
use std::net::Shutdown;

use rucx_ucs::Status;
use rucx_ucs::fuzzing::Script;

use super::frame::{Head, Operation, Place, status_byte};
use crate::fuzzing::{REGION_BYTES, WorkerUnderTest};
use crate::link::Packet;
use crate::link::fuzzing::FuzzPeer;
use crate::{AtomicOp, InterfaceOptions, Width};

/// Writes frames and streams, sound and broken, to a worker that has operations in flight.
pub fn tcp(input: &[u8]) {
    let script = &mut Script(input);
    let mut tested = WorkerUnderTest::new(InterfaceOptions::new("tcp").device("lo"));
    let (mut fuzz_peer, _) = FuzzPeer::join(&mut tested, Packet::default());
    let mut socket = fuzz_peer.data_socket.take().unwrap();
    let mut unsent = Vec::new();
    while let Some(step) = script.step(16).filter(|_| tested.is_connected()) {
        match step {
            0..6 => unsent.extend(frame(script, &tested)),
            6 => unsent.extend(script.bytes()),
            7 => unsent.resize(unsent.len() + script.size(), 0),
            8..12 => tested.act(script),
            12 => drop(socket.read(&mut vec![0; script.size()])),
            13 if script.u8() == 0 => drop(socket.shutdown(Shutdown::Write)),
            _ => {}
        }
        // The rest goes with a later step, so frames are cut anywhere.
        let len = if script.flag() { script.size().min(unsent.len()) } else { unsent.len() };
        unsent.drain(..socket.write(&unsent[..len]).unwrap_or(0));
        tested.progress();
    }
    drop((fuzz_peer, socket));
    tested.finish();
}

fn frame(script: &mut Script<'_>, tested: &WorkerUnderTest) -> Vec<u8> {
    let edges = [REGION_BYTES as u64, REGION_BYTES as u64 - 8, 1 << 20];
    let place = |script: &mut Script<'_>| Place {
        region: script.any_of(&tested.keys).unwrap().id(),
        offset: script.word(&edges),
    };
    let statuses = [Status::Ok, Status::Ok, Status::Ok, Status::Canceled, Status::InvalidAddr];
    let operation = match script.u8() % 7 {
        0 => Operation::Message { id: script.u8(), header: 0 },
        1 => Operation::Put { place: place(script), immediate: script.flag().then_some(1) },
        2 => Operation::Get { place: place(script), len: script.word(&edges) as usize },
        3 => Operation::Atomic {
            place: place(script),
            op: AtomicOp::Swap(1),
            width: script.pick([Width::U32, Width::U64]),
            fetch: script.flag(),
        },
        4 => script.pick([Operation::Flush, Operation::Ping, Operation::Pong]),
        _ => Operation::Reply { status: script.pick(statuses), value: 0 },
    };
    let inline = if script.flag() { script.size() } else { 0 };
    let stream = script.flag().then(|| script.word(&edges) as usize);
    let mut bytes = script.damage(Head::new(operation, inline, stream).bytes().into());
    bytes.resize(bytes.len() + inline, 1);
    if let Some(len @ ..=REGION_BYTES) = stream.filter(|_| script.flag()) {
        bytes.extend([&[0][..], &vec![1; len], &[status_byte(script.pick(statuses))]].concat());
    }
    bytes
}
