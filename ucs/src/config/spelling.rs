//! Telling what was meant: a value without its trimmings, or the name behind a misspelling.

const QUOTES: [char; 6] = ['"', '\'', '‘', '’', '“', '”'];

/// A byte-order mark and a zero-width space come along unseen from files and web pages.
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
        let edits = edit_distance(typed.as_bytes(), lower.as_bytes());
        let overlaps = typed.len() >= 3 && (lower.contains(&typed) || typed.starts_with(&lower));
        (edits <= lower.len().div_ceil(3) || overlaps).then_some((edits, candidate))
    });
    close.min_by_key(|&(edits, _)| edits).map(|(_, candidate)| candidate)
}

/// Insertions, deletions, substitutions and swaps of neighbours that turn `from` into `to`.
fn edit_distance(from: &[u8], to: &[u8]) -> usize {
    let mut before = Vec::<usize>::new();
    let mut last: Vec<usize> = (0..=to.len()).collect();
    for i in 0..from.len() {
        let mut row = vec![i + 1];
        for j in 0..to.len() {
            let substitution = last[j] + usize::from(from[i] != to[j]);
            let swapped = i > 0 && j > 0 && from[i] == to[j - 1] && from[i - 1] == to[j];
            let swap = if swapped { before[j - 1] + 1 } else { usize::MAX };
            row.push(substitution.min(swap).min(last[j + 1] + 1).min(row[j] + 1));
        }
        before = std::mem::replace(&mut last, row);
    }
    last[to.len()]
}
