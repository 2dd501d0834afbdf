//! The operator's attributes.

use std::ops::RangeInclusive;

use crate::error::{fault, require};
use crate::{Kernel, Layout, Mask, QuantMode, Result, spelling};

pub(crate) const TOPK: RangeInclusive<usize> = 1..=8192;
const CMP_RATIO: RangeInclusive<usize> = 1..=128;
const THREADS: RangeInclusive<usize> = 1..=1024;

/// The operator with its attributes. They are checked when it plans or selects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Indexer {
    pub(crate) topk: usize,
    pub(crate) quant_mode: QuantMode,
    pub(crate) mask: Mask,
    pub(crate) cmp_ratio: usize,
    pub(crate) layout_q: Layout,
    pub(crate) layout_k: Layout,
    pub(crate) return_value: bool,
    pub(crate) threads: usize,
    pub(crate) kernel: Kernel,
}

impl Default for Indexer {
    fn default() -> Self {
        Self::new()
    }
}

impl Indexer {
    /// The top 2,048 of padded FP8 keys, with no mask and no values, on the caller's thread.
    pub fn new() -> Self {
        Self {
            topk: 2048,
            quant_mode: QuantMode::Fp8,
            mask: Mask::None,
            cmp_ratio: 1,
            layout_q: Layout::Padded,
            layout_k: Layout::Padded,
            return_value: false,
            threads: 1,
            kernel: Kernel::best(),
        }
    }

    /// How many keys to select for each query, from 1 to 8,192.
    #[must_use]
    pub fn topk(self, topk: usize) -> Self {
        Self { topk, ..self }
    }

    /// How queries and keys are quantised.
    #[must_use]
    pub fn quant_mode(self, quant_mode: QuantMode) -> Self {
        Self { quant_mode, ..self }
    }

    /// The mode in effect, as [`quant_mode`](Self::quant_mode) or [`set`](Self::set) left it.
    pub fn get_quant_mode(&self) -> QuantMode {
        self.quant_mode
    }

    /// Which keys a query may see.
    #[must_use]
    pub fn mask(self, mask: Mask) -> Self {
        Self { mask, ..self }
    }

    /// How many tokens one key stands for, from 1 to 128.
    #[must_use]
    pub fn cmp_ratio(self, cmp_ratio: usize) -> Self {
        Self { cmp_ratio, ..self }
    }

    /// The layouts of queries and keys. They must be the same unless the keys are paged.
    #[must_use]
    pub fn layouts(self, layout_q: Layout, layout_k: Layout) -> Self {
        Self { layout_q, layout_k, ..self }
    }

    /// Whether to return the selected keys' scores too.
    #[must_use]
    pub fn return_value(self, return_value: bool) -> Self {
        Self { return_value, ..self }
    }

    /// How many threads share a run, the caller's among them, from 1 to 1,024.
    #[must_use]
    pub fn threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    /// Uses this kernel instead of [`Kernel::best`].
    #[must_use]
    pub fn kernel(self, kernel: Kernel) -> Self {
        Self { kernel, ..self }
    }

    /// Sets one of CANN's attributes from text, such as `("mask_mode", "3")`. Case and surrounding
    /// spaces do not matter, and numbers may be written as Python prints them: `4.0`, or `True` for
    /// `return_value`.
    ///
    /// Returns false, and changes nothing, if no attribute is called `name`.
    pub fn set(&mut self, name: &str, text: &str) -> Result<bool> {
        let wrong = |expected: &str| fault!(Attribute, name, "is {text:?}, expected {expected}");
        let word = text.trim().to_ascii_uppercase();
        let integer = match word.split_once('.') {
            Some((whole, "0")) => whole,
            _ => &word,
        };
        let within = |range: RangeInclusive<usize>| {
            let number = integer.parse().ok().filter(|number| range.contains(number));
            number.ok_or_else(|| {
                wrong(&format!("an integer from {} to {}", range.start(), range.end()))
            })
        };
        let layout = |expected| Layout::from_name(&word).ok_or_else(|| wrong(expected));
        match name {
            "topk" => self.topk = within(TOPK)?,
            "quant_mode" => self.quant_mode = QuantMode::ALL[within(1..=QuantMode::ALL.len())? - 1],
            "mask_mode" => match integer.parse() {
                Ok(0) => self.mask = Mask::None,
                Ok(3) => self.mask = Mask::Causal,
                _ => return Err(wrong("0 (no mask) or 3 (causal)")),
            },
            "cmp_ratio" => self.cmp_ratio = within(CMP_RATIO)?,
            "layout_q" => self.layout_q = layout("BSND or TND")?,
            "layout_k" => self.layout_k = layout("BSND, TND or PA_BBND")?,
            "return_value" if word == "TRUE" || word == "FALSE" => {
                self.return_value = word == "TRUE"
            }
            "return_value" => self.return_value = within(0..=1)? == 1,
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// [Sets](Self::set) the attributes among a file's metadata, and ignores its other entries.
    ///
    /// A near miss of an attribute, such as `top_k` or `sparse_mode`, is an error unless its value
    /// is the one in effect anyway, since ignoring it would compute something else than was meant.
    pub fn set_from_metadata<'a>(
        &mut self,
        metadata: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> Result<()> {
        // Sorted, so that a file with several faults always gets the same message.
        let (mut entries, mut others) = (Vec::from_iter(metadata), Vec::new());
        entries.sort_unstable();
        for (name, text) in entries {
            if !self.set(name, text)? {
                others.push((name, text));
            }
        }
        for (name, text) in others {
            for meant in spelling::meant_attributes(name, text) {
                let mut as_meant = *self;
                require!(
                    as_meant.set(meant, text).is_ok() && as_meant == *self,
                    Attribute,
                    &name.escape_debug().to_string(),
                    "is not an attribute; rename it to {meant}, or remove it if it means something else"
                );
            }
        }
        Ok(())
    }

    pub(crate) fn check_values_given(&self, is_given: bool) -> Result<()> {
        let name = "sparse_values";
        require!(
            self.return_value || !is_given,
            Unexpected,
            name,
            "is given, but return_value is 0"
        );
        require!(!self.return_value || is_given, Missing, name, "is missing: return_value is 1");
        Ok(())
    }

    pub(crate) fn check(&self) -> Result<()> {
        for (name, value, range) in [
            ("topk", self.topk, TOPK),
            ("cmp_ratio", self.cmp_ratio, CMP_RATIO),
            ("threads", self.threads, THREADS),
        ] {
            let (least, most) = (range.start(), range.end());
            require!(
                range.contains(&value),
                Attribute,
                name,
                "is {value}, expected {least} to {most}"
            );
        }
        let Self { layout_q, layout_k, .. } = *self;
        require!(
            layout_q != Layout::Paged,
            Attribute,
            "layout_q",
            "is {layout_q}, expected BSND or TND"
        );
        require!(
            layout_k == layout_q || layout_k == Layout::Paged,
            Attribute,
            "layout_k",
            "is {layout_k}, expected PA_BBND or the same as layout_q, {layout_q}"
        );
        Ok(())
    }
}
