//! The attribute or input that a name in a file was meant to be.

use strsim::osa_distance;

use crate::Layout;

/// Each attribute, and its names in CANN's other indexers, DeepSeek's models and PyTorch.
const ATTRIBUTES: [(&str, &[&str]); 7] = [
    ("topk", &["sparse_count", "index_topk", "topk_tokens"]),
    ("quant_mode", &["quantization_mode", "query_quant_mode", "key_quant_mode"]),
    ("mask_mode", &["sparse_mode", "mask", "mask_type", "causal", "is_causal"]),
    ("cmp_ratio", &["compress_ratio", "compression_ratio"]),
    ("layout_q", &["layout_query", "q_layout", "query_layout", "input_layout"]),
    ("layout_k", &["layout_key", "layout_kv", "k_layout", "key_layout", "kv_layout"]),
    ("return_value", &["return_scores"]),
];

/// The names of inputs in those places.
const INPUT_ALIASES: [(&str, &[&str]); 7] = [
    ("q", &["query", "queries"]),
    ("k", &["key", "keys"]),
    ("w", &["weight", "weights"]),
    ("q_descale", &["q_scale", "query_dequant_scale"]),
    ("k_descale", &["k_scale", "key_dequant_scale"]),
    ("seqused_q", &["actual_seq_lengths_query"]),
    ("seqused_k", &["actual_seq_lengths_key"]),
];

/// The attributes that the metadata `name`, with the value `text`, is a near miss of.
///
/// A file may hold any other metadata. So a name that is only similar counts only if its value
/// could be the attribute's too: `layout = TND` is a near miss, and `layout = row_major` is none.
pub(crate) fn meant_attributes(name: &str, text: &str) -> Vec<&'static str> {
    let (name, word) = (letters(name), letters(text));
    // `top_p` is a setting of sampling, and `top5` an accuracy.
    if name == "topp" || name.strip_prefix("top").is_some_and(is_number) {
        return Vec::new();
    }
    let distance = |&(attribute, aliases): &(&'static str, &[&str])| {
        let could_be_its_value = match attribute {
            _ if name == letters(attribute) => return Some((0, attribute)),
            "layout_q" | "layout_k" => Layout::from_name(&text.trim().to_uppercase()).is_some(),
            "quant_mode" => is_number(&word) || word.ends_with(['4', '8']),
            // These ask for the default of an attribute that is a switch.
            _ if ["false", "none"].contains(&&*word) => false,
            _ => is_number(&word) || ["true", "causal"].contains(&&*word),
        };
        Some((edits(&name, attribute, aliases).filter(|_| could_be_its_value)?, attribute))
    };
    let close = Vec::from_iter(ATTRIBUTES.iter().filter_map(distance));
    let least = close.iter().map(|&(edits, _)| edits).min();
    close.into_iter().filter(|&(edits, _)| Some(edits) == least).map(|(_, name)| name).collect()
}

/// The one of the `known` inputs that `name` is nearest to, if any is near.
pub(crate) fn meant_input<'a>(name: &str, known: &[&'a str]) -> Option<&'a str> {
    let name = letters(name);
    let distance = |&input: &&'a str| {
        let aliases = INPUT_ALIASES.iter().find(|entry| entry.0 == input);
        Some((edits(&name, input, aliases.map_or(&[], |entry| entry.1))?, input))
    };
    known.iter().filter_map(distance).min().map(|(_, input)| input)
}

/// How far `typed` is from a name or its aliases, if that is few enough edits for a typo.
fn edits(typed: &str, name: &str, aliases: &[&str]) -> Option<usize> {
    let within = |name: &str, most: usize| {
        let name = letters(name);
        let most = most.min(name.len() / 4);
        let may_be_close = typed.len().abs_diff(name.len()) <= most;
        may_be_close.then(|| osa_distance(typed, &name)).filter(|&edits| edits <= most)
    };
    // Short aliases are ordinary words, one letter away from others: `mask` and `task`.
    let of_aliases = aliases.iter().filter_map(|alias| within(alias, usize::from(alias.len() > 8)));
    of_aliases.chain(within(name, 2)).min()
}

/// Without case, spaces or punctuation.
fn letters(name: &str) -> String {
    name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

fn is_number(word: &str) -> bool {
    !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_digit())
}
