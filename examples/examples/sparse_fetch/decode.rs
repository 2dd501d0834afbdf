//! A decoder: it asks for a prompt's cache, and at each step reads only the rows that the indexer picks.

use std::time::{Duration, Instant};

use rucx_examples::{PATIENCE, check};
use rucx_indexer::{HEAD_DIM, Indexer, Inputs, Layout, Tensor};
use rucx_xfer::{Engine, Error, MemoryOptions, Piece, Result, Status};

use crate::cache::{self, KEY_PAGE, PAGE_TOKENS, PROMPT_PAGES, PROMPT_TOKENS, ROW, ROW_PAGE};
use crate::prefill::Message;

const HEADS: usize = 64;
const TOPK: usize = 2048;

pub(crate) fn run(engine: &Engine, server: &str, steps: u32) -> Result<()> {
    let tell = |message: Message| engine.notify(server, message.to_bytes()).wait(PATIENCE);
    engine.connect(server, PATIENCE)?;
    let remote_keys = engine.find_memory(server, "keys", PATIENCE)?;
    let remote_rows = engine.find_memory(server, "rows", PATIENCE)?;

    let prompt = std::process::id();
    tell(Message::Prefill(prompt))?;
    let reply = engine.wait_notification(PATIENCE)?;
    let pages = reply.bytes.as_chunks().0.iter().map(|&page| u32::from_le_bytes(page) as usize);
    let pages = Vec::from_iter(pages);
    check(pages.len() == PROMPT_PAGES, "the reply does not list the prompt's pages")?;

    let keys = engine.register(vec![0; PROMPT_PAGES * KEY_PAGE], MemoryOptions::private())?;
    let rows = engine.register(vec![0; TOPK * ROW], MemoryOptions::private())?;
    let pieces = pages.iter().enumerate().map(|(index, page)| {
        Piece::new(keys.at(index * KEY_PAGE), remote_keys.at((page * KEY_PAGE) as u64), KEY_PAGE)
    });
    engine.read(server, pieces).wait(PATIENCE)?;
    // The indexer reads the keys where they arrived.
    let keys = keys.as_slice()?;
    let is_right = |(index, page)| page == cache::key_page(prompt, index);
    check(keys.chunks(KEY_PAGE).enumerate().all(is_right), "the keys are not this prompt's")?;

    let (mut scoring, mut fetching) = (Duration::ZERO, Duration::ZERO);
    for step in 0..steps {
        let tokens = timed(&mut scoring, || select(&keys, step))
            .map_err(|error| Error::new(Status::InvalidParam, error.to_string()))?;
        let pieces = tokens.iter().enumerate().map(|(slot, token)| {
            let offset = pages[token / PAGE_TOKENS] * ROW_PAGE + token % PAGE_TOKENS * ROW;
            Piece::new(rows.at(slot * ROW), remote_rows.at(offset as u64), ROW)
        });
        timed(&mut fetching, || engine.read(server, pieces).wait(PATIENCE))?;

        let expected = tokens.iter().map(|&token| cache::row(prompt, token));
        check(
            rows.as_slice()?.chunks(ROW).eq(expected),
            "a row is not the one that was asked for",
        )?;
        if step == 0 {
            tell(Message::Decoding)?;
        }
    }
    tell(Message::Release)?;
    println!(
        "{}: a step of {} reads {} of its {} bytes in {:.2?}, after {:.2?} of scoring",
        engine.statistics(server).and_then(|statistics| statistics.transport).unwrap_or_default(),
        engine.name(),
        TOPK * ROW,
        PROMPT_TOKENS * ROW,
        fetching / steps.max(1),
        scoring / steps.max(1),
    );
    engine.disconnect(server, PATIENCE)
}

/// The tokens that this step's query attends to.
fn select(keys: &[u8], step: u32) -> rucx_indexer::Result<Vec<usize>> {
    let query = cache::noise(step, HEADS * HEAD_DIM);
    let table = Vec::from_iter(0..PROMPT_PAGES as i32);
    let inputs = Inputs::new()
        .q(Tensor::e4m3(&[1, 1, HEADS, HEAD_DIM], &query))
        .w(Tensor::f32(&[1, 1, HEADS], &[0.01; HEADS]))
        .q_descale(Tensor::f32(&[1, 1, HEADS], &[1.0; HEADS]))
        .fp8_cache(keys, PAGE_TOKENS)?
        .block_table(Tensor::i32(&[1, PROMPT_PAGES], &table))
        .seqused_k(Tensor::i32(&[1], &[PROMPT_TOKENS as i32]));
    let selection =
        Indexer::new().topk(TOPK).layouts(Layout::Padded, Layout::Paged).select(&inputs)?;
    Ok(selection.indices.iter().map(|&token| token as usize).collect())
}

/// Runs `action`, and adds its time to `total`.
fn timed<T>(total: &mut Duration, action: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let value = action();
    *total += start.elapsed();
    value
}
