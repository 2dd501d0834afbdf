//! `cargo xtask api`: lists each library's public items in `api/`, so that any change shows in a diff.
//!
//! The crate that reads rustdoc's JSON sits behind a feature, with which this task runs xtask again.

#[cfg(feature = "api")]
mod listing;

use std::process::ExitCode;

use anyhow::Result;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// Change nothing, and fail if a listing is out of date
    #[arg(long)]
    check: bool,
}

#[cfg(not(feature = "api"))]
pub(crate) fn run(args: &Args) -> Result<ExitCode> {
    crate::shell::rerun_with_feature("api", args.check)
}

#[cfg(feature = "api")]
pub(crate) fn run(args: &Args) -> Result<ExitCode> {
    use std::fs;

    let mut outcome = ExitCode::SUCCESS;
    for (package, new) in listing::all()? {
        let file = format!("api/{package}.txt");
        let path = crate::paths::root().join(&file);
        let old = fs::read_to_string(&path).unwrap_or_default();
        if old == new {
            println!("{file} is up to date");
            continue;
        }
        for (sign, these, those) in [('-', &old, &new), ('+', &new, &old)] {
            let those: std::collections::HashSet<_> = those.lines().collect();
            these.lines().filter(|it| !those.contains(it)).for_each(|it| println!("{sign} {it}"));
        }
        if args.check {
            println!("{file} is out of date; if the change is meant, run `cargo xtask api`");
            outcome = ExitCode::FAILURE;
        } else {
            fs::write(path, new)?;
            println!("wrote {file}");
        }
    }
    Ok(outcome)
}
