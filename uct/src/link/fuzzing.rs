//! A fuzzer's end of a control connection, and the targets for handshakes and routes.

use std::io::Write;
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::sync::{Arc, LazyLock, mpsc};
use std::time::Duration;

use nix::libc::linger;
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::socket::{setsockopt, sockopt};
use rucx_ucs::fuzzing::{Script, check_error, until};
use rucx_ucs::net::{
    Acceptor, Channel, Credentials, DialTarget, Frame, Kind, MAX_BODY_BYTES, Service, Tasks, after,
    race,
};
use rucx_ucs::{AsyncContext, AsyncMode, Config};
use sha2::{Digest, Sha256};

use super::router::Router;
use super::{Identity, MAX_PACKET_BYTES, Packet};
use crate::fuzzing::{REGION_BYTES, WorkerUnderTest};
use crate::memory::Segment;
use crate::{Address, InterfaceOptions};

/// From where routes are judged: those of Unix sockets, and those of TCP.
static ROUTERS: LazyLock<[Router; 2]> = LazyLock::new(|| {
    let tcp = Router::listen_tcp(
        &Config::default(),
        Some("lo"),
        true,
        &Credentials::anyone(Service::Interface),
    );
    [Router::listen_unix(), tcp].map(|listening| listening.unwrap().0)
});

/// A dialler's worker, interface and pairing key, the usual timeout, and no private data.
const INTRODUCTION: [u8; 35] = [0; _];

/// A peer that knows the worker's token, and may break any rule of the protocol.
pub(crate) struct FuzzPeer {
    channel: Channel,
    pub(crate) data_socket: Option<TcpStream>,
}

fn target(tested: &WorkerUnderTest) -> DialTarget {
    let plan = ROUTERS.iter().find_map(|router| router.plan(&tested.address().route).ok());
    plan.unwrap().targets[0]
}

/// Closing in good order would soon leave no port free.
fn reset_on_close(socket: &impl std::os::fd::AsFd) {
    setsockopt(socket, sockopt::Linger, &linger { l_onoff: 1, l_linger: 0 }).unwrap();
}

/// Runs the worker and the fuzzer's `events` until `receiver` has something.
fn await_outcome<T>(
    tested: &mut WorkerUnderTest,
    events: &AsyncContext,
    receiver: &mpsc::Receiver<T>,
) -> T {
    let mut outcome = None;
    until("the handshake", || {
        tested.progress();
        events.poll();
        outcome = receiver.try_recv().ok();
        outcome.is_some()
    });
    outcome.unwrap()
}

fn connect(tested: &WorkerUnderTest) -> Channel {
    let socket: OwnedFd = match target(tested) {
        DialTarget::Tcp { remote, .. } => {
            let socket = TcpStream::connect(remote).unwrap();
            reset_on_close(&socket);
            socket.set_nodelay(true).unwrap();
            socket.set_nonblocking(true).map(|()| socket.into()).unwrap()
        }
        target => {
            let name = SocketAddr::from_abstract_name(&target.to_string()[1..]).unwrap();
            let socket = UnixStream::connect_addr(&name).unwrap();
            socket.set_nonblocking(true).map(|()| socket.into()).unwrap()
        }
    };
    Channel::new(Arc::new(socket))
}

/// The next frame, or `None` if the worker hangs up.
fn await_frame(channel: &mut Channel, tested: &mut WorkerUnderTest) -> Option<Frame> {
    let mut outcome = Ok(None);
    until("an answer", || {
        tested.progress();
        outcome = channel.try_receive(MAX_BODY_BYTES);
        !matches!(outcome, Ok(None))
    });
    outcome.ok().flatten()
}

impl FuzzPeer {
    /// Connects with a transport's honest `offer`, and also returns the answer.
    pub(crate) fn join(tested: &mut WorkerUnderTest, mut offer: Packet) -> (Self, Packet) {
        offer.bytes.splice(..0, INTRODUCTION);
        let mut fuzz_peer = Self::request(tested, offer);
        let answer =
            await_frame(&mut fuzz_peer.channel, tested).unwrap().expect(Kind::Answer).unwrap();
        if tested.address().transport == "shm" {
            fuzz_peer.channel.send(Kind::Confirm, &[], &[]).unwrap();
        }
        until("the connection", || {
            tested.progress();
            tested.is_connected()
        });
        (fuzz_peer, answer)
    }

    /// Authenticates, and sends an arbitrary request.
    fn request(tested: &mut WorkerUnderTest, request: Packet) -> Self {
        let (target, credentials) = (target(tested), tested.address().identity.credentials());
        let has_data_socket = tested.address().transport == "tcp";
        let events = AsyncContext::new(AsyncMode::Poll).unwrap();
        let (tasks, (finish, finished)) = (Tasks::new(&events), mpsc::channel());
        let dial = tasks.prepare(|io| async move {
            let end = after(Duration::from_secs(40));
            let mut authenticated = race(&io, &[target], &credentials, &end.into()).await.unwrap();
            reset_on_close(authenticated.channel.socket());
            authenticated.send_request(&request).unwrap();
            let data_socket = match has_data_socket {
                true => authenticated.open_data_socket(&io).await.ok().inspect(reset_on_close),
                false => None,
            };
            let data_socket = data_socket.map(TcpStream::from);
            drop(finish.send(Self { channel: authenticated.channel, data_socket }));
        });
        dial.run();
        await_outcome(tested, &events, &finished)
    }

    /// Makes the worker dial, and authenticates to it.
    fn answer(tested: &mut WorkerUnderTest) -> Self {
        let (router, listener) = Router::listen_unix().unwrap();
        let identity = Identity { worker: 0, interface: 0, token: [0; _] };
        tested.dial(&Address { transport: "shm".into(), route: router.route().into(), identity });
        let (events, (admit, callers)) =
            (AsyncContext::new(AsyncMode::Poll).unwrap(), mpsc::channel());
        let _acceptor = Acceptor::builder(identity.credentials(), &Config::default())
            .start(&events, listener, move |_, client| drop(admit.send(client)))
            .unwrap();
        let channel = await_outcome(tested, &events, &callers).channel;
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

/// Talks to a listener with or without authenticating, or to a dialler as its listener.
pub fn handshake(input: &[u8]) {
    let script = &mut Script(input);
    let is_tcp = script.u8() % 4 == 3;
    let options = if is_tcp { InterfaceOptions::new("tcp").device("lo") } else { "shm".into() };
    let mut tested = WorkerUnderTest::new(options);
    let packet = |script: &mut Script<'_>, front: &[u8]| {
        let mut bytes = script.damage([front, b"M\x01\x01"].concat());
        bytes.extend(script.fields(&[], &[]));
        bytes.truncate(MAX_PACKET_BYTES);
        Packet { bytes, fds: if is_tcp { Vec::new() } else { descriptors(script) } }
    };
    let mut fuzz_peer = match script.u8() % 3 {
        0 => FuzzPeer { channel: connect(&tested), data_socket: None },
        1 if !is_tcp => FuzzPeer::answer(&mut tested),
        _ => FuzzPeer::request(&mut tested, packet(script, &INTRODUCTION)),
    };
    while let Some(step) = script.step(8) {
        use Kind::*;
        let kinds =
            [Answer, Control, Refusal, Hello, Proof, Request, Crossed, Attach, Goodbye, Confirm];
        match step {
            0..3 => fuzz_peer.send(script.pick(kinds), packet(script, &[])),
            3 | 4 => fuzz_peer.send(script.pick(kinds), script.bytes().to_vec().into()),
            5 => {
                let mut socket = UnixStream::from(fuzz_peer.channel.socket().try_clone().unwrap());
                let header = script.damage(b"rucx\x02\x00\x00\x13\x00\x00\x00".into());
                let _ = socket.write(&[&header, script.bytes()].concat());
            }
            _ => tested.act(script),
        }
        tested.progress();
    }
    drop(fuzz_peer);
    tested.finish();
}

/// Plans a dial for a route with a valid checksum. Nothing is dialled.
pub fn route(input: &[u8]) {
    let route = [input, &Sha256::digest(input)[..4]].concat();
    for router in &*ROUTERS {
        if let Ok(plan) = router.plan(&route).inspect_err(check_error) {
            assert!(!plan.targets.is_empty());
        }
    }
}
