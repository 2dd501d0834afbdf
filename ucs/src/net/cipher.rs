//! Encryption of a connection that a secret has authenticated. No I/O happens here.
//!
//! Such a connection is made to a port that anyone can guess, and carries addresses whose tokens
//! admit their holder. An attacker who takes the port first could relay the handshake to a real
//! peer and read those. So all that follows the handshake travels in records of ChaCha20-Poly1305:
//!
//! ```text
//! length of the rest: u16  ciphertext  tag
//! ```
//!
//! Each direction has its own key, and the nonce counts its records.

use chacha20poly1305::{AeadInPlace, ChaCha20Poly1305, KeyInit, Nonce};

use super::frame::protocol_error;
use crate::Result;

const LENGTH_BYTES: usize = 2;
const TAG_BYTES: usize = 16;
/// The most plaintext in one record.
pub(super) const MAX_PLAINTEXT_BYTES: usize = 16 << 10;

/// One direction of a connection.
pub(super) struct Cipher {
    aead: ChaCha20Poly1305,
    records: u64,
}

impl Cipher {
    pub(super) fn new(key: [u8; 32]) -> Self {
        Self { aead: ChaCha20Poly1305::new(&key.into()), records: 0 }
    }

    fn next_nonce(&mut self) -> Nonce {
        self.records += 1;
        let mut nonce = Nonce::default();
        nonce[..8].copy_from_slice(&self.records.to_le_bytes());
        nonce
    }

    /// The record for at most [`MAX_PLAINTEXT_BYTES`].
    pub(super) fn encrypt(&mut self, mut text: Vec<u8>) -> Vec<u8> {
        let nonce = self.next_nonce();
        let tag = self.aead.encrypt_in_place_detached(&nonce, &[], &mut text);
        let tag = tag.expect("a record is far below the cipher's limit");
        [&((text.len() + TAG_BYTES) as u16).to_le_bytes()[..], &text, &tag].concat()
    }

    /// How many bytes the record that starts with `start` still lacks.
    pub(super) fn missing(start: &[u8]) -> usize {
        let rest = start.first_chunk().map_or(0, |&length| u16::from_le_bytes(length));
        LENGTH_BYTES + usize::from(rest) - start.len()
    }

    /// The plaintext of a whole record, which is never empty.
    pub(super) fn decrypt(&mut self, record: &[u8]) -> Result<Vec<u8>> {
        let forged = || protocol_error("sent an encrypted record that was changed on the way");
        let parts = record[LENGTH_BYTES..].split_last_chunk::<TAG_BYTES>();
        let (text, tag) = parts.filter(|(text, _)| !text.is_empty()).ok_or_else(forged)?;
        let (nonce, mut text) = (self.next_nonce(), text.to_vec());
        let outcome = self.aead.decrypt_in_place_detached(&nonce, &[], &mut text, tag.into());
        outcome.map(|()| text).map_err(|_| forged())
    }
}
