//! The layout of the KV cache, and contents that stand in for a model's.

use rucx_indexer::HEAD_DIM;

pub(crate) const PAGE_TOKENS: usize = 64;
pub(crate) const PROMPT_PAGES: usize = 512;
pub(crate) const PROMPT_TOKENS: usize = PROMPT_PAGES * PAGE_TOKENS;

/// One token's row of the memory named `rows`, which attention reads.
pub(crate) const ROW: usize = 656;
pub(crate) const ROW_PAGE: usize = PAGE_TOKENS * ROW;
/// One page of the memory named `keys`, which the indexer reads: FP8 keys, and then their scales.
pub(crate) const KEY_PAGE: usize = PAGE_TOKENS * (HEAD_DIM + size_of::<f32>());

/// A token's row, which no other token's equals, in this prompt or another.
pub(crate) fn row(prompt: u32, token: usize) -> [u8; ROW] {
    let mut bytes = [(token % 251) as u8; ROW];
    bytes[..8].copy_from_slice(&(u64::from(prompt) << 32 | token as u64).to_le_bytes());
    bytes
}

/// The keys of a prompt's page number `index`.
pub(crate) fn key_page(prompt: u32, index: usize) -> Vec<u8> {
    let keys = noise(prompt ^ (index as u32) << 22, PAGE_TOKENS * HEAD_DIM);
    [keys, 1_f32.to_le_bytes().repeat(PAGE_TOKENS)].concat()
}

/// Finite FP8 values of either sign.
pub(crate) fn noise(seed: u32, len: usize) -> Vec<u8> {
    let word = |index: u64| {
        let mixed = (u64::from(seed) << 32 | index).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        ((mixed ^ mixed >> 29).wrapping_mul(0xBF58_476D_1CE4_E5B9) & 0xBFBF_BFBF_BFBF_BFBF)
            .to_le_bytes()
    };
    (0..len as u64 / 8).map(word).collect::<Vec<_>>().into_flattened()
}
