//! The prefill server: it fills pages for a prompt, and lends them until they are released or their
//! decoder has gone. The engine's own thread serves the decoders' reads.

use std::collections::{HashMap, VecDeque};

use rucx_xfer::{Access, Caller, Engine, Event, Memory, MemoryOptions, Result};

use crate::cache::{self, KEY_PAGE, PAGE_TOKENS, PROMPT_PAGES, ROW_PAGE};

/// What a decoder tells the server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Message {
    /// Asks for this prompt's cache. The reply lists its pages.
    Prefill(u32),
    /// The first step is done.
    Decoding,
    /// Gives back all the decoder's pages.
    Release,
}

impl Message {
    pub(crate) fn to_bytes(self) -> Vec<u8> {
        match self {
            Self::Prefill(prompt) => [&b"P"[..], &prompt.to_le_bytes()].concat(),
            Self::Decoding => b"D".into(),
            Self::Release => b"R".into(),
        }
    }

    pub(crate) fn parse(bytes: &[u8]) -> Option<Self> {
        match bytes {
            [b'P', prompt @ ..] => Some(Self::Prefill(u32::from_le_bytes(prompt.try_into().ok()?))),
            b"D" => Some(Self::Decoding),
            b"R" => Some(Self::Release),
            _ => None,
        }
    }
}

pub(crate) struct Server<'a> {
    engine: &'a Engine,
    keys: Memory,
    rows: Memory,
    free: Vec<u32>,
    /// By connection and not by name, so a restarted decoder is never confused with its predecessor.
    lent: HashMap<Caller, Vec<u32>>,
    /// The prompts for which there are not enough free pages yet.
    waiting: VecDeque<(Caller, u32)>,
}

impl<'a> Server<'a> {
    pub(crate) fn new(engine: &'a Engine, pages: usize) -> Result<Self> {
        let register = |name, page: usize| {
            engine.register(vec![0; pages * page], MemoryOptions::named(name).access(Access::READ))
        };
        let (keys, rows) = (register("keys", KEY_PAGE)?, register("rows", ROW_PAGE)?);
        // Scattered, as in a pool that has been in use for a while.
        let mut free = Vec::from_iter(0..pages as u32);
        free.sort_by_key(|page| page.reverse_bits());
        Ok(Self { engine, keys, rows, free, lent: HashMap::new(), waiting: VecDeque::new() })
    }

    /// Acts on an event, and returns the number of pages that it brought back.
    pub(crate) fn handle(&mut self, event: &Event) -> Result<usize> {
        let mut returned = Vec::new();
        match event {
            Event::Notification(note) => match (&note.caller, Message::parse(&note.bytes)) {
                (Some(caller), Some(Message::Prefill(prompt))) => {
                    self.waiting.push_back((caller.clone(), prompt));
                }
                (Some(caller), Some(Message::Release)) => {
                    returned = self.lent.remove(caller).unwrap_or_default();
                }
                _ => {}
            },
            // This is a caller's last event, so nothing is lent to it afterwards.
            Event::CallerDisconnected { caller, .. } => {
                self.waiting.retain(|(other, _)| other != caller);
                returned = self.lent.remove(caller).unwrap_or_default();
            }
            _ => {}
        }
        self.free.extend(&returned);
        while self.free.len() >= PROMPT_PAGES
            && let Some((caller, prompt)) = self.waiting.pop_front()
        {
            self.prefill(caller, prompt)?;
        }
        Ok(returned.len())
    }

    /// Whether the free list has each page of the pool exactly once.
    pub(crate) fn has_every_page(&self) -> bool {
        let mut free = self.free.clone();
        free.sort_unstable();
        free.into_iter().eq(0..(self.keys.len() / KEY_PAGE) as u32)
    }

    fn prefill(&mut self, caller: Caller, prompt: u32) -> Result<()> {
        let pages = self.free.split_off(self.free.len() - PROMPT_PAGES);
        for (index, &page) in pages.iter().enumerate() {
            let tokens = index * PAGE_TOKENS..(index + 1) * PAGE_TOKENS;
            let rows = Vec::from_iter(tokens.map(|token| cache::row(prompt, token)));
            self.rows.write(page as usize * ROW_PAGE, rows.as_flattened())?;
            self.keys.write(page as usize * KEY_PAGE, &cache::key_page(prompt, index))?;
        }
        let list = Vec::from_iter(pages.iter().flat_map(|page| page.to_le_bytes()));
        // The server does not wait for the reply to arrive. If the decoder has died, an event will say so.
        self.engine.notify_caller(&caller, list).start()?;
        self.lent.entry(caller).or_default().extend(pages);
        Ok(())
    }
}
