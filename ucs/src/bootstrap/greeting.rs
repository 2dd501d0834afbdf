//! The three frames that open a connection: challenge, hello and welcome. No I/O happens here.
//!
//! Both sides prove that they know the job's token and the secret, and neither is sent.

use hmac::{Hmac, Mac};
use sha2::{Digest, Sha256};

use super::MAX_RANKS;
use super::channel::{Encoded, Frame, Kind, protocol_error};
use crate::wire::{Reader, random};
use crate::{Config, Error, Result, Status};

const MARK: u8 = b'B';
const VERSION: u8 = 1;
/// The longest body of a frame before the welcome.
pub(super) const LONGEST: usize = 512;

pub(super) type Nonce = [u8; 16];

/// Sixteen bytes that stand for `text`, and differ for each `purpose`.
pub(super) fn digest(purpose: &str, text: &str) -> [u8; 16] {
    let hash = Sha256::digest(format!("rucx bootstrap {purpose}: {text}"));
    std::array::from_fn(|index| hash[index])
}

/// A place in a job.
#[derive(Clone, Copy, Debug)]
pub(super) struct Member {
    pub(super) rank: u32,
    pub(super) size: u32,
}

impl Member {
    pub(super) fn new(rank: usize, size: usize) -> Result<Self> {
        if size > MAX_RANKS {
            let cause = format!("a job has at most {MAX_RANKS} ranks, not {size}");
            Err(Error::new(Status::ExceedsLimit, cause))
        } else if rank >= size {
            let cause = format!("there is no rank {rank} in a job of {size}");
            Err(Error::new(Status::InvalidParam, cause))
        } else {
            Ok(Self { rank: rank as u32, size: size as u32 })
        }
    }
}

/// A hello that carried the right proof.
pub(super) struct Admitted {
    pub(super) member: Member,
    pub(super) shares_process: bool,
    pub(super) welcome: Encoded,
}

#[derive(Clone)]
pub(super) struct Credentials {
    mac: Hmac<Sha256>,
    has_secret: bool,
}

impl Credentials {
    pub(super) fn new(token: [u8; 16], config: &Config) -> Self {
        let key = [&token, config.secret().unwrap_or_default()].concat();
        let mac = Hmac::new_from_slice(&key).expect("HMAC takes a key of any length");
        Self { mac, has_secret: config.secret().is_some() }
    }

    fn proof(&self, role: Kind, nonce: &Nonce, fields: &[u8]) -> Hmac<Sha256> {
        self.mac.clone().chain_update([role as u8]).chain_update(nonce).chain_update(fields)
    }

    /// A frame with `fields`, signed against the other side's `nonce`.
    fn sign(&self, kind: Kind, nonce: &Nonce, fields: &[u8]) -> Encoded {
        let proof = self.proof(kind, nonce, fields).finalize().into_bytes();
        Frame::encode(kind, 0, 0, &[fields, &proof[..]].concat())
    }

    /// Whether all that `reader` has left is the proof for what it has read of `frame`.
    fn is_signed(&self, frame: &Frame, nonce: &Nonce, reader: &Reader<'_>) -> bool {
        let fields = &frame.body[..frame.body.len() - reader.rest().len()];
        self.proof(frame.kind, nonce, fields).verify_slice(reader.rest()).is_ok()
    }

    /// The root's first frame, and the nonce in it.
    pub(super) fn challenge() -> Result<(Encoded, Nonce)> {
        let nonce = random()?;
        Ok((Frame::encode(Kind::Challenge, 0, 0, &[&[MARK, VERSION][..], &nonce].concat()), nonce))
    }

    /// A rank's answer to the challenge, and the nonce in it.
    pub(super) fn hello(&self, challenge: &Frame, member: Member) -> Result<(Encoded, Nonce)> {
        let theirs = open(challenge, Kind::Challenge)?.array()?;
        let nonce: Nonce = random()?;
        let mut fields = vec![MARK, VERSION, self.has_secret.into()];
        fields
            .extend([member.rank, member.size, std::process::id()].map(u32::to_le_bytes).concat());
        fields.extend(nonce);
        Ok((self.sign(Kind::Hello, &theirs, &fields), nonce))
    }

    /// The root's check of a hello.
    pub(super) fn admit(&self, hello: &Frame, challenge: &Nonce) -> Result<Admitted> {
        let mut reader = open(hello, Kind::Hello)?;
        let has_secret = reader.u8()? != 0;
        let (rank, size, process) = (reader.u32()?, reader.u32()?, reader.u32()?);
        let theirs = reader.array()?;
        if !self.is_signed(hello, challenge, &reader) {
            let cause = match (self.has_secret, has_secret) {
                (true, false) => "RUCX_SECRET is set at the root but not here",
                (false, true) => "RUCX_SECRET is set here but not at the root",
                (true, true) => "RUCX_SECRET differs, or the root belongs to another job",
                (false, false) => "it belongs to another job",
            };
            return Err(Error::new(Status::Rejected, cause));
        }
        // The same number on another host only makes that rank's goodbye more patient.
        let shares_process = process == std::process::id();
        let welcome = self.sign(Kind::Welcome, &theirs, &[MARK, VERSION, shares_process.into()]);
        Ok(Admitted { member: Member::new(rank as usize, size as usize)?, shares_process, welcome })
    }

    /// A rank's check of the welcome. Returns whether the root runs in this process.
    pub(super) fn check_welcome(&self, welcome: &Frame, hello: &Nonce) -> Result<bool> {
        let mut reader = open(welcome, Kind::Welcome)?;
        let shares_process = reader.u8()? != 0;
        if self.is_signed(welcome, hello, &reader) {
            return Ok(shares_process);
        }
        Err(Error::new(Status::Rejected, "what answered could not prove that it is the root"))
    }
}

fn open(frame: &Frame, expected: Kind) -> Result<Reader<'_>> {
    match frame.kind {
        Kind::Refusal if expected != Kind::Hello => Err(frame.refusal()),
        kind if kind != expected => Err(protocol_error()),
        _ => {
            let mut reader = Reader::new(&frame.body, "bootstrap greeting");
            reader.expect_format(MARK, VERSION).map(|()| reader)
        }
    }
}
