//! The handshake: mutual challenge and response with a key that is never sent.
//!
//! ```text
//! dialler                                       acceptor
//!    Hello(nonce, job, service, exemptions) →
//!                                         ←     Challenge(nonce, method, proof)
//!    Proof(proof)  Request(contents)      →
//! ```
//!
//! A proof is an HMAC-SHA-256 of the job's name, the whole hello, the acceptor's nonce and method,
//! and the prover's role. So it serves one connection, one service and one direction, and cannot be
//! replayed or reflected. The acceptor authenticates first, so a wrong listener learns nothing but
//! a random number. Where the method uses a secret, all that follows the proofs is encrypted.

use hmac::{Hmac, Mac};
use sha2::Sha256;

use super::channel::Channel;
use super::cipher::Cipher;
use super::credentials::{AuthMethod, Credentials, Exemptions, Service};
use super::digest;
use super::frame::{Kind, MAX_BODY_BYTES, Packet, protocol_error};
use super::task::Io;
use crate::wire::random;
use crate::{Error, Result, Status};

const NONCE_BYTES: usize = 16;
const PROOF_BYTES: usize = 32;
/// The nonce, a digest of the job's name, the service and two exemptions.
const HELLO_BYTES: usize = NONCE_BYTES + 8 + 3;
/// The status with which another service or job refuses. Unlike a denial, it tells the dialler to
/// try other ports.
pub(super) const OTHER_SERVICE: Status = Status::NoElem;
/// The longest body of a client's first frame, which is a hello or a ticket.
pub(super) const MAX_GREETING_BYTES: usize = PROOF_BYTES;

/// Ties a data socket to the handshake of its control connection.
pub(super) type Ticket = [u8; PROOF_BYTES];

#[derive(Clone, Copy)]
enum Role {
    Dialler,
    Acceptor,
}

/// What is derived from a transcript, for one role.
#[derive(Clone, Copy)]
enum Use {
    Proof,
    SendingKey,
    Ticket,
}

/// The HMAC key of one connection, and all that both ends have sent before their proofs.
pub(super) struct Transcript {
    mac: Hmac<Sha256>,
    method: AuthMethod,
}

impl Transcript {
    fn new(key: &[u8], job: &str, hello: &[u8], nonce: &[u8], method: AuthMethod) -> Self {
        let mac = <Hmac<Sha256>>::new_from_slice(key).expect("HMAC takes keys of any length");
        // Only the job's name varies in length, so no two transcripts have the same bytes.
        let parts = [b"rucx handshake", job.as_bytes(), hello, nonce, &[method as u8]];
        Self { mac: parts.into_iter().fold(mac, Mac::chain_update), method }
    }

    fn labelled(&self, role: Role, purpose: Use) -> Hmac<Sha256> {
        self.mac.clone().chain_update([role as u8, purpose as u8])
    }

    fn derive(&self, role: Role, purpose: Use) -> [u8; PROOF_BYTES] {
        self.labelled(role, purpose).finalize().into_bytes().into()
    }

    /// Compares in constant time.
    fn verify(&self, role: Role, proof: &[u8]) -> bool {
        self.labelled(role, Use::Proof).verify_slice(proof).is_ok()
    }

    fn start_encryption(&self, channel: &mut Channel, ours: Role, theirs: Role) {
        if self.method.is_secret() {
            let cipher = |role| Cipher::new(self.derive(role, Use::SendingKey));
            channel.encrypt(cipher(ours), cipher(theirs));
        }
    }

    pub(super) fn ticket(&self) -> Ticket {
        self.derive(Role::Dialler, Use::Ticket)
    }

    /// The dialler's last step.
    pub(super) fn send_request(&self, channel: &mut Channel, request: &Packet) -> Result<()> {
        channel.send(Kind::Proof, &[&self.derive(Role::Dialler, Use::Proof)], &[])?;
        self.start_encryption(channel, Role::Dialler, Role::Acceptor);
        channel.send(Kind::Request, &[&request.bytes], &request.fds)
    }

    /// The acceptor's last step.
    pub(super) async fn receive_request(&self, io: &Io, channel: &mut Channel) -> Result<Packet> {
        let proof = channel.receive(io, MAX_BODY_BYTES).await?.expect(Kind::Proof)?;
        if !self.verify(Role::Dialler, &proof.bytes) {
            return Err(protocol_error("does not know the token or the secret"));
        }
        self.start_encryption(channel, Role::Acceptor, Role::Dialler);
        channel.receive(io, MAX_BODY_BYTES).await?.expect(Kind::Request)
    }
}

/// The dialler's first step: sends the hello, and verifies the acceptor's proof.
pub(super) async fn greet(
    io: &Io,
    channel: &mut Channel,
    credentials: &Credentials,
) -> Result<Transcript> {
    let exemptions = credentials.exemptions(channel.peer_is_same_user());
    let flags =
        [credentials.service as u8, exemptions.same_user.into(), exemptions.admits_anyone.into()];
    let job = digest(&*credentials.job).to_le_bytes();
    let hello = [&random::<NONCE_BYTES>()?[..], &job, &flags].concat();
    channel.send(Kind::Hello, &[&hello], &[])?;

    let challenge = channel.receive(io, MAX_BODY_BYTES).await?.expect(Kind::Challenge)?;
    let fields = challenge.bytes.split_at_checked(NONCE_BYTES).and_then(|(nonce, rest)| {
        let (&method, proof) = rest.split_first()?;
        Some((nonce, AuthMethod::from_code(method)?, proof))
    });
    let (nonce, method, proof) =
        fields.ok_or_else(|| protocol_error("sent a malformed challenge"))?;
    let checked = credentials.approve(method, exemptions).and_then(|()| {
        let key = credentials.key(method).map_err(|error| match error.status() {
            Status::ExceedsLimit => error,
            _ => credentials.denial(format_args!("this side has no secret: {error}")),
        })?;
        let transcript = Transcript::new(&key, &credentials.job, &hello, nonce, method);
        let is_authenticated = transcript.verify(Role::Acceptor, proof);
        is_authenticated.then_some(transcript).ok_or_else(|| credentials.mismatch(method))
    });
    // Send a refusal for the acceptor's log. It has not authenticated, so it gets no details.
    checked.inspect_err(|_| {
        if method.is_secret() {
            channel.refuse(&credentials.denial("the two sides do not have the same secret"));
        }
    })
}

/// The acceptor's first step: answers a hello, or tells the dialler why it cannot.
pub(super) fn challenge(
    channel: &mut Channel,
    credentials: &Credentials,
    hello: &[u8],
) -> Result<Transcript> {
    let Ok(&[.., service, same_user, admits_anyone]) = <&[u8; HELLO_BYTES]>::try_from(hello) else {
        return Err(protocol_error("sent a malformed greeting"));
    };
    let [ours, wanted] = [credentials.service as u8, service].map(Service::describe);
    let mismatch = if service != credentials.service as u8 {
        Some(format!("this is {ours}, not {wanted}"))
    } else {
        let is_our_job = hello[NONCE_BYTES..].starts_with(&digest(&*credentials.job).to_le_bytes());
        (!is_our_job).then(|| credentials.mismatch(AuthMethod::Nothing).cause().to_owned())
    };
    if let Some(error) = mismatch.map(|cause| Error::new(OTHER_SERVICE, cause)) {
        channel.refuse(&error);
        return Err(error);
    }
    let theirs = Exemptions { same_user: same_user != 0, admits_anyone: admits_anyone != 0 };
    let method = credentials.choose(credentials.exemptions(channel.peer_is_same_user()), theirs);
    // The detailed cause names local files, so it goes only to the log.
    let key = credentials.key(method).inspect_err(|error| {
        if error.status() != Status::ExceedsLimit {
            let reason = "the side that listens has no usable key file (`rucx doctor` says why)";
            channel.refuse(&credentials.denial(reason));
        }
    })?;
    let nonce = random::<NONCE_BYTES>()?;
    let transcript = Transcript::new(&key, &credentials.job, hello, &nonce, method);
    let proof = transcript.derive(Role::Acceptor, Use::Proof);
    channel.send(Kind::Challenge, &[&nonce, &[method as u8], &proof], &[])?;
    Ok(transcript)
}
