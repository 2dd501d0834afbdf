//! A fuzzer's end of a control connection, and the targets for handshakes and routes.

use std::io::Write;
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::sync::{Arc, LazyLock};

use nix::libc::linger;
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::socket::{setsockopt, sockopt};
use rucx_ucs::Config;
use rucx_ucs::fuzzing::{Script, check_error, until};
use sha2::{Digest, Sha256};

use super::channel::{Channel, Frame, Kind, MAX_BODY_BYTES};
use super::handshake::{Secret, Transcript, WORD_BYTES, challenge};
use super::route::Vantage;
use super::socket::Target;
use super::{Identity, MAX_PACKET_BYTES, Packet, sys};
use crate::fuzzing::{REGION_BYTES, Victim};
use crate::memory::Segment;
use crate::{Address, InterfaceOptions};

/// From where routes are judged: those of Unix sockets, and those of TCP.
static VANTAGES: LazyLock<[Vantage; 2]> = LazyLock::new(|| {
    let tcp = Vantage::listen_tcp(&Config::default(), Some("lo"), true);
    [Vantage::listen_unix(), tcp].map(|listening| listening.unwrap().0)
});

/// A dialler's worker, interface and pairing key, and no private data.
const INTRODUCTION: [u8; 34] = [0; _];

/// A peer that knows the victim's token, and keeps to no rule.
pub(crate) struct Rogue {
    channel: Channel,
    pub(crate) data_socket: Option<TcpStream>,
}

fn connect(victim: &Victim) -> Channel {
    let plan = VANTAGES.iter().find_map(|vantage| vantage.plan(&victim.address().route).ok());
    let socket: OwnedFd = match plan.unwrap().targets[0] {
        target @ Target::Unix(_) => {
            let name = SocketAddr::from_abstract_name(&target.to_string()[1..]).unwrap();
            let socket = UnixStream::connect_addr(&name).unwrap();
            socket.set_nonblocking(true).map(|()| socket.into()).unwrap()
        }
        Target::Tcp { remote, .. } => {
            let socket = TcpStream::connect(remote).unwrap();
            // Closing in good order would soon leave no port free.
            setsockopt(&socket, sockopt::Linger, &linger { l_onoff: 1, l_linger: 0 }).unwrap();
            socket.set_nodelay(true).unwrap();
            socket.set_nonblocking(true).map(|()| socket.into()).unwrap()
        }
    };
    Channel::new(Arc::new(socket))
}

/// The next frame, or `None` if the victim hangs up.
fn await_frame(channel: &mut Channel, victim: &mut Victim) -> Option<Frame> {
    let mut outcome = Ok(None);
    until("an answer", || {
        victim.progress();
        outcome = channel.try_receive(MAX_BODY_BYTES);
        !matches!(outcome, Ok(None))
    });
    outcome.ok().flatten()
}

impl Rogue {
    /// Connects with a transport's honest `offer`, and also returns the answer.
    pub(crate) fn join(victim: &mut Victim, mut offer: Packet) -> (Self, Packet) {
        offer.bytes.splice(..0, INTRODUCTION);
        let mut rogue = Self::request(victim, &offer);
        let answer = await_frame(&mut rogue.channel, victim).unwrap().expect(Kind::Answer).unwrap();
        if victim.address().transport == "shm" {
            rogue.channel.send(Kind::Confirm, &[], &[]).unwrap();
        }
        until("the connection", || {
            victim.progress();
            victim.is_connected()
        });
        (rogue, answer)
    }

    /// Proves itself, and asks for anything.
    fn request(victim: &mut Victim, request: &Packet) -> Self {
        let (mut channel, nonce) = (connect(victim), [0; WORD_BYTES]);
        channel.send(Kind::Hello, &[&nonce], &[]).unwrap();
        let theirs = await_frame(&mut channel, victim).unwrap().expect(Kind::Challenge).unwrap();
        let secret = Secret::Token(victim.address().identity.token);
        let transcript = Transcript::new(&secret, &nonce, &theirs.bytes[..WORD_BYTES]);
        transcript.send_request(&mut channel, request).unwrap();
        let data_socket = (victim.address().transport == "tcp").then(|| {
            let mut data = connect(victim);
            data.send(Kind::Attach, &[&transcript.ticket()], &[]).unwrap();
            await_frame(&mut data, victim);
            data.into_socket().unwrap().into()
        });
        Self { channel, data_socket }
    }

    /// Has the victim dial, and proves itself to it.
    fn answer(victim: &mut Victim) -> Self {
        let (vantage, listener) = Vantage::listen_unix().unwrap();
        let identity = Identity { worker: 0, interface: 0, token: [0; _] };
        victim.dial(&Address { transport: "shm".into(), route: vantage.route().into(), identity });
        let mut socket = None;
        until("the call", || {
            victim.progress();
            socket = sys::accept(&listener).ok();
            socket.is_some()
        });
        let mut channel = Channel::new(Arc::new(socket.unwrap()));
        let hello = await_frame(&mut channel, victim).unwrap().expect(Kind::Hello).unwrap();
        let nonce = hello.bytes.try_into().unwrap();
        challenge(&mut channel, &Secret::Token(identity.token), &nonce).unwrap();
        await_frame(&mut channel, victim);
        Self { channel, data_socket: None }
    }

    /// Sends a control packet.
    pub(crate) fn tell(&mut self, packet: Packet) {
        self.send(Kind::Control, packet);
    }

    /// The next control packet, if one has come.
    pub(crate) fn hear(&mut self) -> Option<Packet> {
        self.channel.try_receive(MAX_BODY_BYTES).ok()??.expect(Kind::Control).ok()
    }

    fn send(&mut self, kind: Kind, packet: Packet) {
        let bytes = &packet.bytes[..packet.bytes.len().min(MAX_BODY_BYTES)];
        let _ = self.channel.send(kind, &[bytes], &packet.fds);
    }
}

/// Descriptors to pass: sealed memory of all sizes, memory that could shrink, and a socket.
pub(crate) fn descriptors(script: &mut Script<'_>) -> Vec<OwnedFd> {
    let one = |script: &mut Script<'_>| match script.u8() % 8 {
        0 => UnixStream::pair().unwrap().0.into(),
        1 => memfd_create(c"fuzz", MFdFlags::MFD_CLOEXEC).unwrap(),
        kind => {
            let sizes = [8, 4096, 64 << 10, 65 << 10, (64 << 10) + REGION_BYTES, 4 << 20];
            let (segment, fd) = Segment::create(c"fuzz", sizes[usize::from(kind - 2)]).unwrap();
            // What makes an allocation live.
            segment.word(0).store(1, std::sync::atomic::Ordering::Relaxed);
            fd
        }
    };
    (0..script.pick([1, 0, 3, 2, 4])).map(|_| one(script)).collect()
}

/// Talks to a listener as a stranger or as a proven peer, or to a dialler as its listener.
pub fn handshake(input: &[u8]) {
    let script = &mut Script(input);
    let is_tcp = script.u8() % 4 == 3;
    let options = if is_tcp { InterfaceOptions::new("tcp").device("lo") } else { "shm".into() };
    let mut victim = Victim::new(options);
    let packet = |script: &mut Script<'_>, front: &[u8]| {
        let mut bytes = script.damage([front, b"M\x01\x01"].concat());
        bytes.extend(script.fields(&[], &[]));
        bytes.truncate(MAX_PACKET_BYTES);
        Packet { bytes, fds: if is_tcp { Vec::new() } else { descriptors(script) } }
    };
    let mut rogue = match script.u8() % 3 {
        0 => Rogue { channel: connect(&victim), data_socket: None },
        1 if !is_tcp => Rogue::answer(&mut victim),
        _ => Rogue::request(&mut victim, &packet(script, &INTRODUCTION)),
    };
    while let Some(step) = script.step(8) {
        use Kind::*;
        let kinds = [Answer, Control, Refusal, Hello, Request, Crossed, Attach, Goodbye, Confirm];
        match step {
            0..3 => rogue.send(script.pick(kinds), packet(script, &[])),
            3 | 4 => rogue.send(script.pick(kinds), script.bytes().to_vec().into()),
            5 => {
                let mut socket = UnixStream::from(rogue.channel.socket().try_clone().unwrap());
                let header = script.damage(b"rucx\x01\x00\x00\x10\x00".into());
                let _ = socket.write(&[&header, script.bytes()].concat());
            }
            _ => victim.act(script),
        }
        victim.progress();
    }
    drop(rogue);
    victim.finish();
}

/// Plans the way along a route whose checksum is right. Nothing is dialled.
pub fn route(input: &[u8]) {
    let route = [input, &Sha256::digest(input)[..4]].concat();
    for vantage in &*VANTAGES {
        if let Ok(plan) = vantage.plan(&route).inspect_err(check_error) {
            assert!(!plan.targets.is_empty());
        }
    }
}
