//! Connection managers with a toy transport, whose events go to a channel.

mod links;
mod probes;
mod sockaddr;

use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};

use rucx_testkit::patience;
use rucx_ucs::wire::random;
use rucx_ucs::{AsyncContext, AsyncMode, Config};

use super::established::Owner;
use super::*;

const TCP: Medium = Medium::Tcp { device: None, data_socket: true };
const MEDIA: [Medium; 3] = [Medium::Unix, TCP, Medium::Tcp { device: None, data_socket: false }];

/// Offers its private data and echoes offers, except `refuse` and `regret`. Control packets become notices,
/// and `ping` is answered with `pong`.
struct Echo {
    confirms: bool,
}

impl Negotiator for Echo {
    fn offer(&self, options: &ConnectOptions) -> Result<(Opaque, Packet)> {
        let mut offer = Packet::from(options.private_data.clone());
        if offer.bytes == b"descriptor" {
            offer.fds.push(std::fs::File::open("/dev/null").unwrap().into());
        }
        Ok((Box::new(()), offer))
    }

    fn answer(&self, offer: Packet) -> Result<(Opaque, Packet)> {
        if offer.bytes == b"refuse" {
            return Err(Error::new(Status::NoMemory, "no room for a ring"));
        }
        Ok((Box::new(()), offer))
    }

    fn finish(&self, _state: Opaque, answer: Packet) -> Result<Opaque> {
        if answer.bytes == b"regret" {
            return Err(Status::Canceled.into());
        }
        Ok(Box::new(answer))
    }

    fn needs_confirmation(&self) -> bool {
        self.confirms
    }

    fn probe(&self, session: &Opaque, is_asked: bool) -> Result<Option<Box<dyn probe::Probe>>> {
        let offer = session.downcast_ref::<Packet>().map(|packet| &packet.bytes[..]);
        Ok(probes::Scripted::of(offer, is_asked))
    }

    fn control(&self, packet: Packet) -> Result<Reaction> {
        let reply = (packet.bytes == b"ping").then(|| b"pong".to_vec().into());
        Ok(Reaction { reply, notice: Some(Box::new(packet)) })
    }
}

/// An identity and a route, in a form that can go to another process.
type PeerAddress = (u64, [u8; 16], Vec<u8>);

struct Side {
    manager: ConnectionManager,
    identity: Identity,
    events: AsyncContext,
    inbox: Receiver<LinkEvent>,
}

impl Side {
    fn new(medium: &Medium) -> Self {
        Self::with(medium, AsyncMode::Thread, &Config::default())
    }

    fn with(medium: &Medium, mode: AsyncMode, config: &Config) -> Self {
        let events = AsyncContext::new(mode).unwrap();
        let worker = u64::from_le_bytes(random().unwrap());
        let identity = Identity { worker, interface: 0, token: random().unwrap() };
        let (post, inbox) = channel();
        let post = Box::new(move |event| drop(post.send(event)));
        let confirms = matches!(medium, Medium::Tcp { data_socket: false, .. });
        let owner = Owner { negotiator: Arc::new(Echo { confirms }), responders: None, post };
        let manager = ConnectionManager::open_for(&events, config, medium.clone(), identity, owner);
        Self { manager: manager.unwrap(), identity, events, inbox }
    }

    fn peer_address(&self) -> PeerAddress {
        (self.identity.worker, self.identity.token, self.manager.route().to_vec())
    }

    fn dial(&self, &(worker, token, ref route): &PeerAddress, key: u128, private_data: &[u8]) {
        let options = ConnectOptions { private_data: private_data.to_vec(), ..Default::default() };
        let peer = Identity { worker, interface: 0, token };
        self.manager.dial(peer, route, key, &options).unwrap();
    }

    fn next(&self) -> LinkEvent {
        self.inbox.recv_timeout(patience()).expect("an event")
    }

    #[track_caller]
    fn up(&self) -> Link {
        match self.next() {
            LinkEvent::Up { link, .. } => link,
            other => panic!("{other:?} instead of Up"),
        }
    }

    #[track_caller]
    fn dial_failure(&self) -> Error {
        match self.next() {
            LinkEvent::DialFailed { error, .. } => error,
            other => panic!("{other:?} instead of DialFailed"),
        }
    }

    #[track_caller]
    fn notice(&self) -> Packet {
        match self.next() {
            LinkEvent::Notice { notice, .. } => *notice.downcast().unwrap(),
            other => panic!("{other:?} instead of Notice"),
        }
    }

    #[track_caller]
    fn down(&self) -> Option<Status> {
        match self.next() {
            LinkEvent::Down { error, .. } => error.map(|error| error.status()),
            other => panic!("{other:?} instead of Down"),
        }
    }
}
