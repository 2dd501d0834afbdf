//! Mutual challenge and response over a shared secret, which itself never travels.
//!
//! ```text
//! dialler                                acceptor
//!    Hello(nonce)                  →
//!                                  ←     Challenge(nonce, proof)
//!    Request(proof, contents)      →
//! ```
//!
//! A proof is an HMAC of both nonces and the prover's role. The acceptor proves itself first, so
//! the wrong listener sees nothing but a random number.

use std::sync::Arc;

use hmac::{Hmac, Mac};
use rucx_ucs::wire::random;
use rucx_ucs::{Error, Result, Status};
use sha2::Sha256;

use super::Packet;
use super::channel::{Channel, Kind, MAX_BODY_BYTES, broken};
use super::task::Io;

/// The length of a nonce, a proof and a ticket.
pub(super) const WORD_BYTES: usize = 16;

/// Ties a data socket to the handshake of its control connection.
pub(super) type Ticket = [u8; WORD_BYTES];

/// What both ends must know.
#[derive(Clone)]
pub(super) enum Secret {
    /// The token in the acceptor's address.
    Token([u8; 16]),
    /// `RUCX_SECRET`, empty where it is not set.
    Setting(Arc<[u8]>),
}

impl Secret {
    fn mismatch(&self) -> Error {
        let cause = match self {
            Self::Token(_) => "another process answered, not the one that made this address",
            Self::Setting(_) => "RUCX_SECRET is not the same on both sides",
        };
        Error::new(Status::Rejected, cause)
    }
}

/// The secret and the nonces of one connection.
pub(super) struct Transcript(Hmac<Sha256>);

impl Transcript {
    pub(super) fn new(secret: &Secret, dialler_nonce: &[u8], acceptor_nonce: &[u8]) -> Self {
        let (key, kind) = match secret {
            Secret::Token(token) => (&token[..], b"T"),
            Secret::Setting(setting) => (&setting[..], b"S"),
        };
        let mac = Hmac::<Sha256>::new_from_slice(key).expect("HMAC takes keys of any length");
        Self(mac.chain_update(kind).chain_update(dialler_nonce).chain_update(acceptor_nonce))
    }

    fn proof(&self, role: &str) -> [u8; WORD_BYTES] {
        let digest = self.0.clone().chain_update(role).finalize().into_bytes();
        std::array::from_fn(|index| digest[index])
    }

    /// Compares in constant time.
    fn verify(&self, role: &str, proof: &[u8]) -> bool {
        proof.len() == WORD_BYTES
            && self.0.clone().chain_update(role).verify_truncated_left(proof).is_ok()
    }

    pub(super) fn ticket(&self) -> Ticket {
        self.proof("data socket")
    }

    /// The dialler's last step.
    pub(super) fn send_request(&self, channel: &mut Channel, request: &Packet) -> Result<()> {
        channel.send(Kind::Request, &[&self.proof("dialler"), &request.bytes], &request.fds)
    }

    /// The acceptor's last step.
    pub(super) async fn receive_request(&self, io: &Io, channel: &mut Channel) -> Result<Packet> {
        let mut request = channel.receive(io, MAX_BODY_BYTES).await?.expect(Kind::Request)?;
        if !request.bytes.get(..WORD_BYTES).is_some_and(|proof| self.verify("dialler", proof)) {
            return Err(Error::new(Status::Rejected, "the dialler does not know the secret"));
        }
        request.bytes.drain(..WORD_BYTES);
        Ok(request)
    }
}

/// The dialler's first step: has the acceptor prove itself.
pub(super) async fn greet(io: &Io, channel: &mut Channel, secret: &Secret) -> Result<Transcript> {
    let nonce = random::<WORD_BYTES>()?;
    channel.send(Kind::Hello, &[&nonce], &[])?;
    let challenge = channel.receive(io, MAX_BODY_BYTES).await?.expect(Kind::Challenge)?;
    let (their_nonce, proof) = (challenge.bytes.split_at_checked(WORD_BYTES))
        .ok_or_else(|| broken("sent a malformed challenge"))?;
    let transcript = Transcript::new(secret, &nonce, their_nonce);
    if transcript.verify("acceptor", proof) { Ok(transcript) } else { Err(secret.mismatch()) }
}

/// The acceptor's first step: answers a greeting.
pub(super) fn challenge(
    channel: &mut Channel,
    secret: &Secret,
    their_nonce: &[u8; WORD_BYTES],
) -> Result<Transcript> {
    let nonce = random::<WORD_BYTES>()?;
    let transcript = Transcript::new(secret, their_nonce, &nonce);
    channel.send(Kind::Challenge, &[&nonce, &transcript.proof("acceptor")], &[])?;
    Ok(transcript)
}
