//! Tolerant reading of names and values: trimming, and suggestions for misspellings.

const QUOTES: [char; 6] = ['"', '\'', '‘', '’', '“', '”'];

/// Includes the byte-order mark and the zero-width space, which are copied unseen from files and
/// web pages.
pub(super) fn is_blank(c: char) -> bool {
    c.is_whitespace() || matches!(c, '\u{feff}' | '\u{200b}')
}

/// Drops the spaces, quotes and trailing commas that env files, job scripts and pasting leave
/// around a name, a number or a list.
pub fn clean(text: &str) -> &str {
    let is_trimming = |c| is_blank(c) || QUOTES.contains(&c);
    text.trim_start_matches(is_trimming).trim_end_matches(|c| is_trimming(c) || c == ',')
}

/// Drops only spaces and a pair of quotes, since anything else may belong to free text.
pub(super) fn unquote(text: &str) -> &str {
    let text = text.trim_matches(is_blank);
    let unquoted = text.strip_prefix(QUOTES).and_then(|rest| rest.strip_suffix(QUOTES));
    unquoted.map_or(text, |text| text.trim_matches(is_blank))
}

/// The candidate that `typed` is most likely a misspelling of, ignoring letter case, if any is
/// close.
pub(super) fn nearest_name<'a>(
    typed: &str,
    candidates: impl IntoIterator<Item = &'a str>,
) -> Option<&'a str> {
    let typed = typed.to_ascii_lowercase();
    let close = candidates.into_iter().filter_map(|candidate| {
        let lower = candidate.to_ascii_lowercase();
        let edits = strsim::osa_distance(&typed, &lower);
        let overlaps = typed.len() >= 3 && (lower.contains(&typed) || typed.starts_with(&lower));
        (edits <= lower.len().div_ceil(3) || overlaps).then_some((edits, candidate))
    });
    close.min_by_key(|&(edits, _)| edits).map(|(_, candidate)| candidate)
}
