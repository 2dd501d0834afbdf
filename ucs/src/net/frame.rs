//! The frame format. No I/O happens here.
//!
//! ```text
//! "rucx"  version: u8  kind: u8  descriptors: u8  length of the body: u32  body
//! ```
//!
//! The first five bytes mean the same in every release, so that a version mismatch can be reported.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use nix::errno::Errno;

use crate::{Error, Result, Status};

const MAGIC: &[u8; 4] = b"rucx";
/// Covers the frames, the handshake, and the messages of the bootstrap, ucc and xfer.
const VERSION: u8 = 2;
pub(super) const HEADER_BYTES: usize = 11;
const MAX_CAUSE_BYTES: usize = 1024;

/// The most bytes that one layer hands to its counterpart in a [`Packet`].
pub const MAX_PACKET_BYTES: usize = 4096;
/// The most descriptors in a [`Packet`].
pub const MAX_PACKET_FDS: usize = 4;
/// The longest body of a request or an answer: a packet, and some fields in front of it.
pub const MAX_BODY_BYTES: usize = MAX_PACKET_BYTES + 512;

/// The contents of a frame. Only a Unix socket carries descriptors.
#[derive(Debug, Default)]
pub struct Packet {
    /// The body.
    pub bytes: Vec<u8>,
    /// The descriptors that travel with it.
    pub fds: Vec<OwnedFd>,
}

impl Packet {
    /// Fails with `InvalidParam` past [`MAX_PACKET_BYTES`] or [`MAX_PACKET_FDS`].
    pub fn check_size(&self) -> Result<()> {
        let (bytes, fds) = (self.bytes.len(), self.fds.len());
        if bytes > MAX_PACKET_BYTES || fds > MAX_PACKET_FDS {
            let cause = format!(
                "a control message of {bytes} bytes and {fds} descriptors is over the limit of \
                 {MAX_PACKET_BYTES} and {MAX_PACKET_FDS}"
            );
            return Err(Error::new(Status::InvalidParam, cause));
        }
        Ok(())
    }
}

impl From<Vec<u8>> for Packet {
    fn from(bytes: Vec<u8>) -> Self {
        Self { bytes, fds: Vec::new() }
    }
}

/// What a frame is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// The dialler's nonce, and the service that it wants.
    Hello,
    /// The acceptor's nonce and proof.
    Challenge,
    /// The dialler's proof.
    Proof,
    /// What the dialler asks of the service.
    Request,
    /// The service accepts the request.
    Answer,
    /// The sender gives up: a status and a cause.
    Refusal,
    /// The request collided with the peer's own dial for the same connection. Dial again unless
    /// that dial succeeds.
    Crossed,
    /// Opens a data socket: the ticket of its control connection.
    Attach,
    /// The acceptor has tied the data socket to its control connection.
    Attached,
    /// A message of the service, on an established connection.
    Control,
    /// The sender closes in good order.
    Goodbye,
    /// The dialler has acted on the answer.
    Confirm,
}

impl Kind {
    fn from_code(code: u8) -> Option<Self> {
        use Kind::*;
        [
            Hello, Challenge, Proof, Request, Answer, Refusal, Crossed, Attach, Attached, Control,
            Goodbye, Confirm,
        ]
        .into_iter()
        .find(|&kind| kind as u8 == code)
    }
}

/// A frame's bytes, shared by all channels that it is queued on.
pub(crate) type Encoded = Arc<[u8]>;

/// A frame that has arrived.
#[derive(Debug)]
pub struct Frame {
    /// What it is for.
    pub kind: Kind,
    pub(super) packet: Packet,
    pub(super) lost_fds: bool,
}

impl Frame {
    /// A frame whose body is `parts` joined, and which announces `fds` descriptors.
    pub(crate) fn encode(kind: Kind, parts: &[&[u8]], fds: usize) -> Encoded {
        let len = u32::try_from(parts.iter().map(|part| part.len()).sum::<usize>());
        let len = len.ok().filter(|_| fds <= MAX_PACKET_FDS).expect("callers check sizes");
        let header = [&MAGIC[..], &[VERSION, kind as u8, fds as u8], &len.to_le_bytes()];
        [&header[..], parts].concat().concat().into()
    }

    /// The frame that makes the peer fail with `error`'s status and cause.
    pub(crate) fn encode_refusal(error: &Error) -> Encoded {
        let cause = &error.cause()[..error.cause().floor_char_boundary(MAX_CAUSE_BYTES)];
        Self::encode(Kind::Refusal, &[&error.status().code().to_le_bytes(), cause.as_bytes()], 0)
    }

    /// The contents, if the frame is of this kind. A refusal gives the peer's error.
    pub fn expect(self, kind: Kind) -> Result<Packet> {
        if self.kind != kind {
            return Err(self.into_error());
        }
        self.open().map_err(|(_, error)| error)
    }

    /// The contents, or the bytes alone if descriptors were lost.
    pub fn open(self) -> Result<Packet, (Vec<u8>, Error)> {
        if self.lost_fds {
            return Err((self.packet.bytes, Error::os("receive a descriptor", Errno::EMFILE)));
        }
        Ok(self.packet)
    }

    /// The error for receiving this frame where another was expected.
    pub fn into_error(self) -> Error {
        match (self.kind, self.packet.bytes.split_first()) {
            (Kind::Refusal, Some((code, cause))) => {
                let status = Status::from_code(code.cast_signed())
                    .filter(|&status| status.is_error() && status != Status::NoResource);
                let cause = crate::wire::printable(cause);
                Error::new(status.unwrap_or(Status::Rejected), format!("the peer refused: {cause}"))
            }
            (Kind::Goodbye, _) => {
                Error::new(Status::NotConnected, "the peer abandoned the handshake")
            }
            (kind, _) => protocol_error(format!("sent an unexpected {kind:?} frame")),
        }
    }
}

pub(super) fn protocol_error(what: impl std::fmt::Display) -> Error {
    Error::new(Status::IoError, format!("the other end {what}"))
}

#[derive(Clone, Copy)]
pub(super) struct Header {
    pub(super) kind: Kind,
    pub(super) fds: usize,
    pub(super) body_bytes: usize,
}

impl Header {
    /// `None` if `bytes` is a good start but too short. The body may have `limit` bytes.
    pub(super) fn parse(bytes: &[u8], limit: usize) -> Result<Option<Self>> {
        if bytes.iter().zip(MAGIC).any(|(found, wanted)| found != wanted) {
            return Err(protocol_error(format_args!(
                "does not speak version {VERSION} of rucx's protocol; it is another program, or \
                 another release"
            )));
        }
        if let Some(version) = bytes.get(MAGIC.len()).filter(|&&version| version != VERSION) {
            let cause = format!(
                "the other end speaks version {version} of rucx's protocol and this one version \
                 {VERSION}; run the same release on both"
            );
            return Err(Error::new(Status::Unsupported, cause));
        }
        let Some(&[.., kind, fds, a, b, c, d]) = bytes.first_chunk::<HEADER_BYTES>() else {
            return Ok(None);
        };
        let (fds, body_bytes) = (usize::from(fds), u32::from_le_bytes([a, b, c, d]) as usize);
        match Kind::from_code(kind) {
            Some(kind) if fds <= MAX_PACKET_FDS && body_bytes <= limit => {
                Ok(Some(Self { kind, fds, body_bytes }))
            }
            _ => Err(protocol_error("sent a malformed frame")),
        }
    }
}
