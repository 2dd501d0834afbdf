//! Payloads in which every byte depends on its position and a seed, so that one that is stale,
//! shifted or missing shows.

use anyhow::{Result, bail};

fn word(seed: u64, index: usize) -> [u8; 8] {
    let mixed = (seed.rotate_left(40) ^ index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    // No byte is zero, which is what cleared memory holds.
    ((mixed ^ (mixed >> 29)) | 0x0101_0101_0101_0101).to_le_bytes()
}

pub(super) fn fill(bytes: &mut [u8], seed: u64) {
    let (words, rest) = bytes.as_chunks_mut();
    rest.copy_from_slice(&word(seed, words.len())[..rest.len()]);
    words.iter_mut().enumerate().for_each(|(index, bytes)| *bytes = word(seed, index));
}

/// Fails unless `bytes` are what [`fill`] writes for `seed`.
pub(super) fn check(bytes: &[u8], seed: u64) -> Result<()> {
    let (words, _) = bytes.as_chunks::<8>();
    let right = words.iter().enumerate().take_while(|&(index, it)| *it == word(seed, index));
    for (offset, &found) in bytes.iter().enumerate().skip(right.count() * 8) {
        let expected = word(seed, offset / 8)[offset % 8];
        if found != expected {
            let len = bytes.len();
            bail!("wrong payload: byte {offset} of {len} is {found:#04x}, not {expected:#04x}");
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_wrong_byte_shows() {
        let mut bytes = [0; 21];
        fill(&mut bytes, 1);
        check(&bytes, 1).unwrap();
        assert!(check(&bytes, 2).is_err() && check(&bytes[8..], 1).is_err());
        for offset in 0..bytes.len() {
            let mut damaged = bytes;
            damaged[offset] = 0;
            let error = check(&damaged, 1).unwrap_err().to_string();
            assert!(error.contains(&format!("byte {offset} of 21")), "{error}");
        }
    }
}
