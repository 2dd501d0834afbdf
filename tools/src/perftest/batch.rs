//! `-b`: files in which each line is a name, and then the flags of one test.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::parser::ValueSource;
use clap::{Args, Command, FromArgMatches};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::options::Params;

const LARGEST_FILE: usize = 1 << 20;
const MOST_RUNS: usize = 1 << 16;

/// One test to run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Run {
    /// The name of each batch file, and that of the line in it which this run comes from.
    pub(super) labels: Vec<(String, String)>,
    pub(super) params: Params,
}

/// A line's name, and the fields of [`Params`] that it sets.
struct Line {
    name: String,
    fields: serde_json::Map<String, Value>,
}

/// A run for each combination of the files' lines. A line's flags replace those of the command, and of
/// earlier files.
pub(super) fn plan(params: &Params, files: &[PathBuf]) -> Result<Vec<Run>> {
    let mut runs = vec![Run { labels: Vec::new(), params: params.clone() }];
    for path in files {
        let lines = read(path)?;
        if runs.len() * lines.len() > MOST_RUNS {
            misuse!("the batch files combine to more than {MOST_RUNS} tests");
        }
        let file = path.file_name().unwrap_or_default().to_string_lossy();
        let pairs = runs.iter().flat_map(|run| lines.iter().map(move |line| (run, line)));
        runs = pairs.map(|(run, line)| run.with(&file, line)).collect::<Result<_>>()?;
    }
    for Run { params, .. } in &mut runs {
        params.name.iter_mut().for_each(|name| name.make_ascii_lowercase());
    }
    Ok(runs)
}

impl Run {
    fn with(&self, file: &str, line: &Line) -> Result<Self> {
        let mut params = serde_json::to_value(&self.params)?;
        line.fields.iter().for_each(|(field, value)| params[field] = value.clone());
        let labels = [&self.labels[..], &[(file.into(), line.name.clone())]].concat();
        Ok(Self { labels, params: serde_json::from_value(params)? })
    }
}

fn read(path: &Path) -> Result<Vec<Line>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(LARGEST_FILE as u64 + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read the batch file {path:?}"))?;
    if bytes.len() > LARGEST_FILE {
        misuse!("the batch file {path:?} is larger than 1 MiB");
    }
    if bytes.contains(&0) {
        misuse!("the batch file {path:?} is not plain text; save it as UTF-8");
    }
    let text = String::from_utf8_lossy(&bytes).replace("\r\n", "\n");
    let mut lines = Vec::new();
    for (line, number) in text.trim_start_matches('\u{feff}').split(['\n', '\r']).zip(1..) {
        let words = Vec::from_iter(line.split_whitespace().take_while(|it| !it.starts_with('#')));
        if let [name, flags @ ..] = &words[..] {
            match parse(name, flags) {
                Ok(line) => lines.push(line),
                Err(problem) => misuse!("line {number} of {path:?}: {problem}"),
            }
        }
    }
    if lines.is_empty() {
        misuse!("the batch file {path:?} names no test");
    }
    Ok(lines)
}

fn parse(name: &str, flags: &[&str]) -> Result<Line, String> {
    if name.starts_with('-') {
        return Err(format!("a line starts with the test's name, not with {name:?}"));
    }
    let command = Command::new("line").no_binary_name(true).disable_help_flag(true);
    let first_line = |error: clap::Error| {
        let text = error.to_string();
        text.lines().next().unwrap_or_default().trim_start_matches("error: ").to_owned()
    };
    let matches =
        Params::augment_args(command).args_override_self(true).try_get_matches_from(flags);
    let matches = matches.map_err(first_line)?;
    let params = Params::from_arg_matches(&matches).map_err(first_line)?;
    let Ok(Value::Object(mut fields)) = serde_json::to_value(params) else {
        unreachable!("a structure of numbers and text becomes an object")
    };
    let is_given = |id: &str| matches.value_source(id) == Some(ValueSource::CommandLine);
    // Either of these two replaces the other.
    let has_length = is_given("iterations") || is_given("time");
    fields.retain(|id, _| is_given(id) || has_length && ["iterations", "time"].contains(&&**id));
    Ok(Line { name: name.into(), fields })
}
