//! A checked reader for bytes from a peer. Nothing here panics, or allocates by a length that the
//! peer sent.
//!
//! Integers are little-endian, and a block is a 16-bit length followed by that many bytes.

use crate::{Error, Result, Status};

/// A cursor over untrusted bytes.
#[derive(Debug)]
pub struct Reader<'a> {
    rest: &'a [u8],
    what: &'static str,
}

impl<'a> Reader<'a> {
    /// Starts on `bytes`. Errors call them `what`, such as `"remote key"`.
    #[inline]
    pub fn new(bytes: &'a [u8], what: &'static str) -> Self {
        Self { rest: bytes, what }
    }

    /// Checks the two leading bytes: a magic byte for the kind of object, and its format version.
    pub fn expect_format(&mut self, mark: u8, version: u8) -> Result<()> {
        match self.array()? {
            [found, _] if found != mark => {
                Err(self.malformed("was not made by rucx, or is something else"))
            }
            [_, found] if found != version => Err(self.malformed(&format!(
                "has format version {found}; this rucx reads version {version}"
            ))),
            _ => Ok(()),
        }
    }

    /// The next `len` bytes.
    #[inline]
    pub fn bytes(&mut self, len: usize) -> Result<&'a [u8]> {
        let (taken, rest) =
            self.rest.split_at_checked(len).ok_or_else(|| self.malformed("is truncated"))?;
        self.rest = rest;
        Ok(taken)
    }

    /// The next `N` bytes.
    #[inline]
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (taken, rest) =
            self.rest.split_first_chunk().ok_or_else(|| self.malformed("is truncated"))?;
        self.rest = rest;
        Ok(*taken)
    }

    /// The next byte.
    #[inline]
    pub fn u8(&mut self) -> Result<u8> {
        self.array().map(u8::from_le_bytes)
    }

    /// The next 16-bit integer.
    #[inline]
    pub fn u16(&mut self) -> Result<u16> {
        self.array().map(u16::from_le_bytes)
    }

    /// The next 32-bit integer.
    #[inline]
    pub fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    /// The next 64-bit integer.
    #[inline]
    pub fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    /// The next block, as [`put_block`] wrote it.
    pub fn block(&mut self) -> Result<&'a [u8]> {
        let len = self.u16()?;
        self.bytes(len.into())
    }

    /// All that has not been read.
    #[inline]
    pub fn rest(&self) -> &'a [u8] {
        self.rest
    }

    /// An [`InvalidAddr`](Status::InvalidAddr) error that says what is wrong with these bytes.
    #[cold]
    pub fn malformed(&self, problem: &str) -> Error {
        Error::new(Status::InvalidAddr, format!("the {} {problem}", self.what))
    }
}

/// Appends `block` behind its length.
///
/// # Panics
///
/// If `block` is longer than 65,535 bytes.
pub fn put_block(out: &mut Vec<u8>, block: &[u8]) {
    let len = u16::try_from(block.len()).expect("a block is at most 65,535 bytes");
    out.extend(len.to_le_bytes());
    out.extend(block);
}

/// Whether `c` is a control character, a line separator or a bidirectional override.
pub fn is_unprintable(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// A peer's text, fit for an error or a log: what is [unprintable](is_unprintable) is escaped.
pub fn printable(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for c in String::from_utf8_lossy(bytes).chars() {
        if is_unprintable(c) { text.extend(c.escape_default()) } else { text.push(c) }
    }
    text
}

/// Bytes from the kernel's random source, for tokens and ids.
pub fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| {
        Error::new(Status::IoError, format!("cannot get random bytes: {error}"))
    })?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peers_text_is_escaped_once() {
        let shown = printable("a\n\x1b[2J\u{9b} \"é\" \u{202e}".as_bytes());
        assert_eq!(shown, r#"a\n\u{1b}[2J\u{9b} "é" \u{202e}"#);
        assert_eq!(printable(shown.as_bytes()), shown);
    }

    fn parse(bytes: &[u8]) -> Result<Vec<u8>> {
        let mut reader = Reader::new(bytes, "sample");
        reader.expect_format(b'S', 1)?;
        Ok(reader.block()?.to_vec())
    }

    #[test]
    fn every_truncation_and_a_wrong_format_are_named() {
        let mut bytes = vec![b'S', 1];
        put_block(&mut bytes, b"abc");
        assert_eq!(parse(&bytes).unwrap(), b"abc");
        for len in 0..bytes.len() {
            assert_eq!(parse(&bytes[..len]).unwrap_err().cause(), "the sample is truncated");
        }
        assert!(parse(&[b'S', 2]).unwrap_err().cause().contains("version 2"));
        assert!(parse(&[b'T', 1]).unwrap_err().cause().contains("not made by rucx"));
    }
}
