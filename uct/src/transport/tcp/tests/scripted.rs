//! A peer that passes the handshake and then writes whatever bytes the test says.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;

use super::super::control::Control;
use super::super::frame::{Frame, Head, MAX_REQUESTS, Operation, Place};
use super::*;
use crate::link::{
    ConnectionManager, Connector, Identity, Link, LinkEvent, Medium, Negotiator, Opaque, Packet,
};
use crate::mailbox::Mailbox;

struct Script {
    socket: TcpStream,
    link: Link,
    _context: Context,
    target: Node,
}

/// Leaves the data socket to the test, and fails the link at any control packet.
struct Bare;

impl Negotiator for Bare {
    fn offer(&self, _: &ConnectOptions) -> Result<(Opaque, Packet)> {
        Ok((Box::new(()), Packet::default()))
    }

    fn answer(&self, _: Packet) -> Result<(Opaque, Packet)> {
        Ok((Box::new(()), Packet::default()))
    }

    fn finish(&self, state: Opaque, _: Packet) -> Result<Opaque> {
        Ok(state)
    }
}

fn frame(operation: Operation, inline: &[u8]) -> Vec<u8> {
    [Head::new(operation, inline.len(), None).bytes(), inline].concat()
}

/// A frame and its stream of one chunk.
fn streamed(operation: Operation, bytes: &[u8]) -> Vec<u8> {
    [Head::new(operation, 0, Some(bytes.len())).bytes(), &[0], bytes, &[0]].concat()
}

impl Script {
    fn new() -> Self {
        let (mut target, context) = (Node::new(), Context::new(Config::default()).unwrap());
        let (mailbox, address) = (Arc::new(Mailbox::new().unwrap()), target.address());
        let manager = ConnectionManager::open(
            context.async_context(),
            context.config(),
            Medium::Tcp { device: Some("lo".into()), data_socket: true },
            Identity { worker: 1, interface: 1, token: rucx_ucs::wire::random().unwrap() },
            Arc::new(Bare),
            None,
            mailbox.slot(1),
        );
        let manager = manager.unwrap();
        manager.dial(address.identity, &address.route, 1, &ConnectOptions::new()).unwrap();
        target.until("both are connected", |log| !log.connected.is_empty() && mailbox.has_mail());
        let Some((_, LinkEvent::Up { mut link, .. })) = mailbox.take().next() else {
            panic!("no link")
        };
        Self {
            socket: link.take_data_socket().unwrap().into_inner(),
            link,
            _context: context,
            target,
        }
    }

    /// The target's reply, which must carry no bytes and no value.
    fn ask(&mut self, request: &[u8]) -> Status {
        self.socket.write_all(request).unwrap();
        let (mut reply, mut len) = ([0; 64], 0);
        until("the target replies", || {
            self.target.progress();
            len += self.socket.read(&mut reply[len..]).unwrap_or(0);
            len >= 16
        });
        match Frame::parse(&reply[..len]).unwrap() {
            Some(Frame { operation: Operation::Reply { status, value: 0 }, len: 16, .. })
                if len == 16 =>
            {
                status
            }
            other => panic!("{other:?}"),
        }
    }
}

#[test]
fn the_target_refuses_every_access_outside_a_key() {
    let mut script = Script::new();
    let mut memory = vec![0x5A5A_5A5A_5A5A_5A5A_u64; 4 * 8];
    let (context, start) = (script.target.core.context().clone(), memory.as_mut_ptr());
    let regions =
        [(8, Access::ALL), (16, Access::READ), (20, Access::WRITE)].map(|(word, access)| {
            // SAFETY: `memory` is left alone until the regions are gone.
            unsafe { context.expose_raw(start.add(word).cast(), 32, MemoryKind::Host, access) }
                .unwrap()
        });
    let [open, read_only, write_only] = regions.each_ref().map(|region| region.key().id());
    let mut guessed = open.to_bytes();
    guessed[15] ^= 1;
    let refusals = [
        (RegionId::from_bytes([0; 16]), 0, Status::InvalidAddr),
        (RegionId::from_bytes(guessed), 0, Status::InvalidAddr),
        (open, 25, Status::OutOfRange),
        (open, u64::MAX - 7, Status::OutOfRange),
        (open, start.addr() as u64, Status::OutOfRange),
        (read_only, 0, Status::Rejected),
    ];
    let flush = frame(Operation::Flush, &[]);
    let atomic = |place, fetch| {
        frame(Operation::Atomic { place, op: AtomicOp::Add(1), width: Width::U64, fetch }, &[])
    };
    for (region, offset, status) in refusals {
        let place = Place { region, offset };
        let put = Operation::Put { place, immediate: Some(1) };
        for update in [frame(put, &[0; 8]), streamed(put, &[0; 8]), atomic(place, false)] {
            assert_eq!(script.ask(&[update, flush.clone()].concat()), status, "{place:?}");
        }
        assert_eq!(script.ask(&atomic(place, true)), status);
        let place = Place { region: if region == read_only { write_only } else { region }, offset };
        assert_eq!(script.ask(&frame(Operation::Get { place, len: 8 }, &[])), status);
    }
    assert_eq!(script.ask(&atomic(Place { region: open, offset: 4 }, true)), Status::InvalidParam);
    assert_eq!(script.ask(&flush), Status::Ok);
    assert!(script.target.log.immediates.is_empty());
    drop(regions);
    assert_eq!(memory, [0x5A5A_5A5A_5A5A_5A5A; 32]);
}

#[test]
fn frames_and_streams_may_arrive_a_byte_at_a_time() {
    let mut script = Script::new();
    let region = script.target.region(vec![0; 5], Access::ALL);
    let put = Operation::Put {
        place: Place { region: region.key().id(), offset: 0 },
        immediate: Some(3),
    };
    let message = |header| Operation::Message { id: 0, header };
    for byte in
        [frame(message(1), b"short"), streamed(put, b"bytes"), streamed(message(2), b"long")]
            .concat()
    {
        script.socket.write_all(&[byte]).unwrap();
        script.target.progress();
    }
    script.target.until("both messages are whole", |log| log.results.len() == 2);
    let log = &script.target.log;
    let messages: Vec<_> =
        log.messages.iter().map(|(header, bytes, _)| (*header, contents(bytes))).collect();
    assert_eq!(messages, [(1, b"short".to_vec()), (2, b"long".to_vec())]);
    assert_eq!((contents(&region), &log.immediates[..]), (b"bytes".to_vec(), &[3][..]));
}

#[test]
fn a_broken_frame_fails_the_connection_and_touches_nothing() {
    let reply = Operation::Reply { status: Status::Ok, value: 0 };
    let bad_status =
        [Head::new(Operation::Message { id: 0, header: 0 }, 0, Some(1)).bytes(), &[1]].concat();
    let endless = Head::new(Operation::Message { id: 0, header: 0 }, 0, Some(usize::MAX));
    for bytes in [
        vec![0xFF; 16],
        frame(reply, &[1; 9]),
        streamed(reply, &[1; 9]),
        frame(Operation::Flush, &[1]),
        bad_status,
        endless.bytes().into(),
    ] {
        let Script { socket, target, .. } = &mut Script::new();
        let memory = target.region(vec![0; 8], Access::READ);
        let get = target.get(&memory, &memory.key()).unwrap();
        socket.write_all(&bytes).unwrap();
        assert_eq!(target.disconnection().status(), Status::IoError);
        assert_eq!(target.log.results[&get].as_ref().unwrap_err().status(), Status::IoError);
        assert_eq!(contents(&memory), [0; 8]);
    }
}

#[test]
fn a_peer_that_asks_without_reading_cannot_make_replies_pile_up() {
    let Script { socket, target, .. } = &mut Script::new();
    let region = target.region(vec![0; 32 << 20], Access::READ);
    let get =
        Operation::Get { place: Place { region: region.key().id(), offset: 0 }, len: region.len() };
    socket.write_all(&frame(get, &[]).repeat(MAX_REQUESTS + 2)).unwrap();
    assert!(target.disconnection().cause().contains("more requests"));
}

#[test]
fn losing_the_data_socket_alone_ends_the_connection() {
    let Script { socket, target, .. } = &mut Script::new();
    socket.shutdown(Shutdown::Write).unwrap();
    assert_eq!(target.disconnection().status(), Status::ConnectionReset);
}

#[test]
fn a_goodbye_is_a_clean_end_only_if_every_byte_came() {
    let message = frame(Operation::Message { id: 0, header: 1 }, b"whole");
    let sent = message.repeat(2);
    for len in [0, 3, message.len(), sent.len() - 1, sent.len()] {
        let Script { mut socket, link, mut target, _context } = Script::new();
        socket.write_all(&sent[..len]).unwrap();
        let closing = Control::Closing { len: sent.len() as u64, silence: Default::default() };
        link.send(closing.pack()).unwrap();
        drop((link, socket));
        let status = if len == sent.len() { Status::NotConnected } else { Status::ConnectionReset };
        assert_eq!(target.disconnection().status(), status, "after {len} bytes");
        assert_eq!(target.log.messages.len(), len / message.len());
    }
}
