//! The sequences of a batch: their checked lengths, and how many keys each query sees.

use crate::error::{fault, require};
use crate::inputs::{exactly_when, required};
use crate::tensor::Integers;
use crate::{Indexer, Inputs, Layout, MAX_HEADS, Mask, Result, Tensor};

const MAX_BATCH: usize = 65_535;

/// The sizes that [`Indexer::plan_from_sizes`] takes in place of the data.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    batch: usize,
    pub(crate) heads: usize,
    max_seqlen_q: Option<usize>,
    max_seqlen_k: Option<usize>,
}

impl Sizes {
    /// `batch` sequences, whose queries have `heads` heads.
    pub fn new(batch: usize, heads: usize) -> Self {
        Self { batch, heads, max_seqlen_q: None, max_seqlen_k: None }
    }

    /// The queries that a padded sequence has room for. Other layouts ignore it.
    #[must_use]
    pub fn max_seqlen_q(self, tokens: usize) -> Self {
        Self { max_seqlen_q: Some(tokens), ..self }
    }

    /// The keys that a padded sequence has room for. Other layouts ignore it.
    #[must_use]
    pub fn max_seqlen_k(self, tokens: usize) -> Self {
        Self { max_seqlen_k: Some(tokens), ..self }
    }
}

/// Checks the number of sequences, which `name` gave.
pub(crate) fn check_batch(name: &str, batch: usize) -> Result<()> {
    let is_valid = (1..=MAX_BATCH).contains(&batch);
    require!(is_valid, Shape, name, "gives {batch} sequences, expected 1 to {MAX_BATCH}");
    Ok(())
}

/// Checks the number of heads, which `name` gave.
pub(crate) fn check_heads(name: &str, heads: usize) -> Result<()> {
    let is_valid = (1..=MAX_HEADS).contains(&heads);
    require!(is_valid, Shape, name, "gives {heads} heads, expected 1 to {MAX_HEADS}");
    Ok(())
}

/// All that a plan depends on in one sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Sequence {
    pub(crate) queries: usize,
    pub(crate) keys: usize,
    /// The tokens after the last compressed key; 0 where the mask has no use for it.
    pub(crate) residual: usize,
}

impl Sequence {
    /// How many keys, from the first, its query number `query` sees.
    pub(crate) fn visible(&self, indexer: &Indexer, query: usize) -> usize {
        if query >= self.queries {
            return 0;
        }
        match indexer.mask {
            Mask::None => self.keys,
            Mask::Causal => {
                let later_queries = self.queries - 1 - query;
                let hidden_tokens = later_queries.saturating_sub(self.residual);
                self.keys.saturating_sub(hidden_tokens.div_ceil(indexer.cmp_ratio))
            }
        }
    }
}

/// How much room the sequences have on one side, queries or keys.
#[derive(Clone, Copy)]
enum Room<'a> {
    Each(usize),
    Cumulative(Integers<'a>),
}

/// The checked lengths of one side.
#[derive(Clone, Copy)]
pub(crate) struct Side<'a> {
    room: Room<'a>,
    used: Option<Integers<'a>>,
}

/// One side's length tensors and the names to call them by.
struct Given<'a> {
    layout: Layout,
    cumulative: (&'static str, Option<Tensor<'a>>),
    used: (&'static str, Option<Tensor<'a>>),
    when_packed: &'static str,
    /// The tokens in all sequences if they are packed, and otherwise in each; if known.
    tokens: Option<usize>,
}

impl<'a> Side<'a> {
    fn check(batch: usize, given: Given<'a>) -> Result<Self> {
        let (name, tensor) = given.cumulative;
        let is_packed = given.layout == Layout::Packed;
        let room = match exactly_when(is_packed, tensor, name, given.when_packed)? {
            None => Room::Each(given.tokens.unwrap_or(usize::MAX)),
            Some(tensor) => {
                let starts = tensor.integers(name, &[batch + 1])?;
                check_cumulative(name, starts, batch, given.tokens)?;
                Room::Cumulative(starts)
            }
        };
        let (name, tensor) = given.used;
        if given.layout == Layout::Paged {
            required(tensor, name, "when keys are paged")?;
        }
        let used = tensor.map(|tensor| tensor.integers(name, &[batch])).transpose()?;
        let side = Self { room, used };
        if let Some(used) = used {
            for sequence in 0..batch {
                let (length, room) =
                    (used.get(sequence), side.room(sequence).min(i32::MAX as usize));
                require!(
                    (0..=room as i32).contains(&length),
                    Value,
                    name,
                    "is {length} for sequence {sequence}, expected 0 to {room}"
                );
            }
        }
        Ok(side)
    }

    /// The number of the sequence's first token, unless the side is paged.
    pub(crate) fn start(&self, sequence: usize) -> usize {
        match self.room {
            Room::Each(tokens) => sequence * tokens,
            Room::Cumulative(starts) => starts.size(sequence),
        }
    }

    pub(crate) fn room(&self, sequence: usize) -> usize {
        match self.room {
            Room::Each(tokens) => tokens,
            Room::Cumulative(starts) => starts.size(sequence + 1) - starts.size(sequence),
        }
    }

    fn length(&self, sequence: usize) -> usize {
        self.used.map_or_else(|| self.room(sequence), |used| used.size(sequence))
    }
}

fn check_cumulative(
    name: &str,
    starts: Integers<'_>,
    batch: usize,
    tokens: Option<usize>,
) -> Result<()> {
    require!(starts.get(0) == 0, Value, name, "starts at {}, expected 0", starts.get(0));
    for entry in 1..=batch {
        let (before, start) = (starts.get(entry - 1), starts.get(entry));
        require!(start >= before, Value, name, "is {start} at {entry}, expected at least {before}");
    }
    match (starts.size(batch), tokens) {
        (end, Some(tokens)) if end != tokens => {
            Err(fault!(Value, name, "ends at {end}, expected {tokens}, the number of tokens"))
        }
        _ => Ok(()),
    }
}

/// The checked lengths of a batch.
#[derive(Clone, Copy)]
pub(crate) struct Lengths<'a> {
    pub(crate) batch: usize,
    pub(crate) queries: Side<'a>,
    pub(crate) keys: Side<'a>,
    residuals: Option<Integers<'a>>,
}

impl<'a> Lengths<'a> {
    /// Checks the length tensors against the tokens that the data has, where that is known: in all
    /// sequences if they are packed, and otherwise in each.
    pub(crate) fn check(
        indexer: &Indexer,
        inputs: &Inputs<'a>,
        batch: usize,
        query_tokens: Option<usize>,
        key_tokens: Option<usize>,
    ) -> Result<Self> {
        let queries = Given {
            layout: indexer.layout_q,
            cumulative: ("cu_seqlens_q", inputs.cu_seqlens_q),
            used: ("seqused_q", inputs.seqused_q),
            when_packed: "when layout_q is TND",
            tokens: query_tokens,
        };
        let keys = Given {
            layout: indexer.layout_k,
            cumulative: ("cu_seqlens_k", inputs.cu_seqlens_k),
            used: ("seqused_k", inputs.seqused_k),
            when_packed: "when layout_k is TND",
            tokens: key_tokens,
        };
        Ok(Self {
            batch,
            queries: Side::check(batch, queries)?,
            keys: Side::check(batch, keys)?,
            residuals: check_residuals(indexer, inputs, batch)?,
        })
    }

    /// Checks the length tensors when there is no data to check them against.
    pub(crate) fn from_sizes(indexer: &Indexer, sizes: Sizes, inputs: &Inputs<'a>) -> Result<Self> {
        check_batch("batch", sizes.batch)?;
        check_heads("heads", sizes.heads)?;
        let room = |name, layout, tokens: Option<usize>, used: Option<Tensor<'_>>| {
            if layout != Layout::Padded {
                return Ok(None);
            }
            match tokens {
                None if used.is_some() => Ok(None),
                Some(1..=0x7FFF_FFFF) => Ok(tokens),
                Some(tokens) => Err(fault!(Shape, name, "is {tokens}, expected 1 to 2^31 - 1")),
                None => Err(fault!(Attribute, name, "is not set, and BSND has no other length")),
            }
        };
        let queries = room("max_seqlen_q", indexer.layout_q, sizes.max_seqlen_q, inputs.seqused_q)?;
        let keys = room("max_seqlen_k", indexer.layout_k, sizes.max_seqlen_k, inputs.seqused_k)?;
        Self::check(indexer, inputs, sizes.batch, queries, keys)
    }

    pub(crate) fn sequence(&self, number: usize) -> Sequence {
        Sequence {
            queries: self.queries.length(number),
            keys: self.keys.length(number),
            residual: self.residuals.map_or(0, |residuals| residuals.size(number)),
        }
    }

    pub(crate) fn sequences(&self) -> impl Iterator<Item = Sequence> {
        (0..self.batch).map(|number| self.sequence(number))
    }
}

/// The residuals, if the mask uses them. They are checked in any case.
fn check_residuals<'a>(
    indexer: &Indexer,
    inputs: &Inputs<'a>,
    batch: usize,
) -> Result<Option<Integers<'a>>> {
    let name = "cmp_residual_k";
    let is_used = indexer.mask == Mask::Causal && indexer.cmp_ratio > 1;
    if is_used {
        required(inputs.cmp_residual_k, name, "when mask_mode is 3 and cmp_ratio is above 1")?;
    }
    let Some(tensor) = inputs.cmp_residual_k else { return Ok(None) };
    let residuals = tensor.integers(name, &[batch])?;
    let most = indexer.cmp_ratio as i32 - 1;
    for sequence in 0..batch {
        let residual = residuals.get(sequence);
        require!(
            (0..=most).contains(&residual),
            Value,
            name,
            "is {residual} for sequence {sequence}, expected 0 to {most}, below cmp_ratio"
        );
    }
    Ok(is_used.then_some(residuals))
}
