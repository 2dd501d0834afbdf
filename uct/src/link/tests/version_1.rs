//! A dialler that spells version 1 of the handshake out by hand, which every release must accept.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use hex_literal::hex;
use hmac::{Hmac, Mac};
use sha2::Sha256;

use super::*;
use crate::sockaddr::Listener;

/// Magic, version, kind, descriptors, and the length of the body.
fn frame(kind: u8, body: &[u8]) -> Vec<u8> {
    [&b"rucx\x01"[..], &[kind, 0], &(body.len() as u16).to_le_bytes(), body].concat()
}

/// Sends `request` after the challenge and response, and expects `answer`.
fn call(
    address: SocketAddr,
    key: &[u8],
    kind_of_key: &str,
    request: &[u8],
    answer: &[u8],
) -> TcpStream {
    let mut socket = TcpStream::connect(address).unwrap();
    socket.set_read_timeout(Some(patience())).unwrap();
    let ours = [0x11; 16];
    socket.write_all(&frame(0, &ours)).unwrap();
    let mut challenge = [0; 9 + 32];
    socket.read_exact(&mut challenge).unwrap();
    let theirs = &challenge[9..25];
    let proof = |role: &str| {
        let text = [kind_of_key.as_bytes(), &ours, theirs, role.as_bytes()].concat();
        let mac = Hmac::<Sha256>::new_from_slice(key).unwrap().chain_update(text);
        mac.finalize().into_bytes()[..16].to_vec()
    };
    assert_eq!(challenge[..], frame(1, &[theirs, &proof("acceptor")].concat()));

    socket.write_all(&frame(2, &[&proof("dialler"), request].concat())).unwrap();
    let mut found = vec![0; 9 + answer.len()];
    socket.read_exact(&mut found).unwrap();
    assert_eq!(found, frame(3, answer));
    socket
}

#[test]
fn an_interface_accepts_it() {
    let side = Side::new(&Medium::Tcp { device: None, data_socket: false });
    let (_, token, route) = side.card();
    let address = ([127, 0, 0, 1], u16::from_le_bytes([route[18], route[19]])).into();
    let request = hex!(
        "0100000000000000 0200000000000000" // worker, interface
        "03000000000000000000000000000000" // pairing key
        "0200 aabb" // private data
        "cc" // the transport's offer
    );
    let mut socket = call(address, &token, "T", &request, &hex!("cc"));
    // The confirmation, a control packet, and goodbye.
    socket.write_all(&[frame(10, &[]), frame(8, b"note"), frame(9, &[])].concat()).unwrap();
    let _link = side.up();
    assert_eq!(side.notice().bytes, b"note");
    assert_eq!(side.down(), None);
}

#[test]
fn a_listener_accepts_it() {
    let events = AsyncContext::new(AsyncMode::Thread).unwrap();
    let config = Config::default().with("SECRET", "secret").unwrap();
    let listener = Listener::bind(&events, &config, ([127, 0, 0, 1], 0).into(), |request| {
        let reply = request.data().to_ascii_uppercase();
        request.accept(&reply).unwrap();
    });
    call(listener.as_ref().unwrap().local_addr(), b"secret", "S", b"hello", b"HELLO");
}
