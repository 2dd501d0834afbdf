//! Bytes that depend on a seed and on their offset, so that lost, moved or stale data shows.
//!
//! The pattern does not repeat, not even after 4 GiB.

/// The first `len` bytes of the pattern `seed`.
pub fn bytes(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fill(&mut bytes, seed);
    bytes
}

/// Fills `buffer` with the start of the pattern `seed`.
pub fn fill(buffer: &mut [u8], seed: u64) {
    fill_at(buffer, seed, 0);
}

/// Fills `buffer` with the pattern `seed`, from byte `offset` of it.
pub fn fill_at(buffer: &mut [u8], seed: u64, offset: usize) {
    let skew = offset % 8;
    let (head, body) = buffer.split_at_mut(((8 - skew) % 8).min(buffer.len()));
    head.copy_from_slice(&word(seed, offset / 8)[skew..][..head.len()]);

    let first = offset.div_ceil(8);
    let (words, tail) = body.as_chunks_mut::<8>();
    for (index, slot) in words.iter_mut().enumerate() {
        *slot = word(seed, first + index);
    }
    tail.copy_from_slice(&word(seed, first + words.len())[..tail.len()]);
}

/// Panics, naming the first wrong byte, unless `buffer` holds the start of the pattern `seed`.
#[track_caller]
pub fn check(buffer: &[u8], seed: u64) {
    check_at(buffer, seed, 0);
}

/// Like [`check`], from byte `offset` of the pattern.
#[track_caller]
pub fn check_at(buffer: &[u8], seed: u64, offset: usize) {
    const STEP: usize = 1024;
    let mut scratch = [0; STEP];
    for (index, found) in buffer.chunks(STEP).enumerate() {
        let expected = &mut scratch[..found.len()];
        fill_at(expected, seed, offset + index * STEP);
        if found != expected {
            let at = found.iter().zip(&*expected).take_while(|(a, b)| a == b).count();
            let (position, len) = (index * STEP + at, buffer.len());
            let (found, expected) = (found[at], expected[at]);
            panic!("byte {position} of {len} is {found:#04x}, not {expected:#04x} (seed {seed})");
        }
    }
}

/// Writes the first `len` bytes of the pattern `seed` to memory that has no slice, such as a region.
/// `write` gets an offset and the bytes for it, a chunk at a time.
pub fn fill_with<E>(
    seed: u64,
    len: usize,
    mut write: impl FnMut(usize, &[u8]) -> Result<(), E>,
) -> Result<(), E> {
    in_chunks(len, |offset, chunk| {
        fill_at(chunk, seed, offset);
        write(offset, chunk)
    })
}

/// Like [`check`], for `len` bytes that `read` copies out, a chunk at a time.
pub fn check_with<E>(
    seed: u64,
    len: usize,
    mut read: impl FnMut(usize, &mut [u8]) -> Result<(), E>,
) -> Result<(), E> {
    in_chunks(len, |offset, chunk| read(offset, chunk).map(|()| check_at(chunk, seed, offset)))
}

fn in_chunks<E>(
    len: usize,
    mut each: impl FnMut(usize, &mut [u8]) -> Result<(), E>,
) -> Result<(), E> {
    const CHUNK: usize = 1 << 20;
    let mut chunk = vec![0; len.min(CHUNK)];
    (0..len)
        .step_by(CHUNK)
        .try_for_each(|offset| each(offset, &mut chunk[..CHUNK.min(len - offset)]))
}

/// The eight bytes of the pattern `seed` that start at byte `8 * index`.
pub fn word(seed: u64, index: usize) -> [u8; 8] {
    let stream = seed.wrapping_add(1).wrapping_mul(0xd6e8_feb8_6659_fd93);
    let mixed = stream.wrapping_add(index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mixed ^ (mixed >> 29)).to_le_bytes()
}
