//! The connection requests that a listener receives.

use std::net::SocketAddr;

use rucx_ucs::Error;
use rucx_ucs::wire::Reader;
use rucx_uct::sockaddr;

use crate::address::Address;
use crate::ids::ListenerId;

pub(super) const MARK: u8 = b'C';
pub(super) const VERSION: u8 = 1;

/// A client's request to connect. Any worker can [accept](crate::raw::Core::accept) it; dropping rejects it.
#[derive(Debug)]
pub struct ConnectionRequest(pub(super) Box<Caller>);

#[derive(Debug)]
pub(super) struct Caller {
    listener: ListenerId,
    pub(super) socket: sockaddr::Request,
    pub(super) ordinal: u64,
    pub(super) address: Address,
    pub(super) private_data: Vec<u8>,
    pub(super) outlasts_outages: bool,
}

impl ConnectionRequest {
    pub(super) fn parse(listener: ListenerId, socket: sockaddr::Request) -> Option<Self> {
        let read = |bytes| {
            let mut reader = Reader::new(bytes, "connection request");
            reader.expect_format(MARK, VERSION)?;
            Ok::<_, Error>((
                reader.u64()?,
                Address::from_bytes(reader.block()?)?,
                reader.block()?.to_vec(),
            ))
        };
        match read(socket.data()) {
            Ok((ordinal, address, private_data)) => Some(Self(Box::new(Caller {
                listener,
                socket,
                ordinal,
                address,
                private_data,
                outlasts_outages: false,
            }))),
            Err(error) => {
                socket.reject(error.cause());
                None
            }
        }
    }

    /// The listener that was dialled.
    pub fn listener(&self) -> ListenerId {
        self.0.listener
    }

    /// The client's socket address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.0.socket.peer_addr()
    }

    /// The client's [private data](crate::ConnectOptions::private_data).
    pub fn private_data(&self) -> &[u8] {
        &self.0.private_data
    }

    /// As [`ConnectOptions::outlast_outages`](crate::ConnectOptions::outlast_outages), for the
    /// endpoint that accepts this.
    #[must_use]
    pub fn outlast_outages(mut self, outlasts_outages: bool) -> Self {
        self.0.outlasts_outages = outlasts_outages;
        self
    }

    /// Fails the client's endpoint with [`Rejected`](crate::Status::Rejected) and this reason.
    pub fn reject(self, reason: &str) {
        self.0.socket.reject(reason);
    }
}
