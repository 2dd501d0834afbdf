//! The syntax of `ucx.conf`: `NAME=value` lines, comments and sections. A shell script of `export`
//! lines works too.

use std::path::Path;

use super::clean;
use crate::{Error, Result, Status};

const MAX_BYTES: u64 = 1 << 20;
/// UCX applies the rest of a section only on machines that match these.
const CONDITIONS: [&str; 3] = ["CPU vendor", "CPU model", "Product name"];

pub(super) enum Line<'a> {
    Assignment(&'a str, &'a str),
    /// An assignment to this name, for some machines only.
    Conditional(&'a str),
    Malformed,
}

/// `None` if there is no such file.
pub(super) fn read(path: &Path) -> Result<Option<String>> {
    let Some(file) = path.metadata().ok().filter(|it| it.is_file()) else { return Ok(None) };
    let invalid = |problem| Err(Error::new(Status::InvalidParam, format!("{path:?} {problem}")));
    if file.len() > MAX_BYTES {
        return invalid("is over the limit of 1 MiB for a file of settings");
    }
    let bytes =
        std::fs::read(path).map_err(|error| Error::os(format_args!("read {path:?}"), error))?;
    if bytes.contains(&0) {
        return invalid("is not UTF-8 text; save it as that");
    }
    Ok(Some(String::from_utf8_lossy(&bytes).into_owned()))
}

/// The lines that are neither blank nor comments, with their numbers.
pub(super) fn parse(text: &str) -> impl Iterator<Item = (usize, Line<'_>)> {
    let lines = text.lines().flat_map(|line| line.split('\r'));
    let mut is_conditional = false;
    (1..).zip(lines).filter_map(move |(number, line)| {
        let start = clean(line);
        if start.starts_with('[') {
            is_conditional = false;
        }
        if start.is_empty() || start.starts_with(['#', ';', '[']) {
            return None;
        }
        let Some((name, value)) = line.split_once(['=', ':']) else {
            return Some((number, Line::Malformed));
        };
        let name = clean(name);
        let name = clean(name.strip_prefix("export ").unwrap_or(name));
        if CONDITIONS.iter().any(|condition| condition.eq_ignore_ascii_case(name)) {
            is_conditional = true;
            return None;
        }
        // A comment after a value starts with a space.
        let ends = [" #", "\t#", " ;", "\t;"].map(|comment| value.find(comment));
        let value = &value[..ends.into_iter().flatten().min().unwrap_or(value.len())];
        let is_name = name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
        let line = match (is_name, is_conditional) {
            (false, _) => Line::Malformed,
            (true, true) => Line::Conditional(name),
            (true, false) => Line::Assignment(name, value),
        };
        Some((number, line))
    })
}
