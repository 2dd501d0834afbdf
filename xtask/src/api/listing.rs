//! The public items of the libraries, one to a line, from rustdoc's JSON.

use anyhow::{Context, Result, ensure};

use crate::paths;
use crate::shell::{Run, cargo};

/// `rucx-sys` is left out: it mirrors a C header, and `cargo xtask bindgen --check` guards it.
const PACKAGES: &[&str] =
    &["rucx-ucs", "rucx-uct", "rucx-ucp", "rucx-ucc", "rucx-xfer", "rucx-indexer"];

/// The crates that a signature may name. Any other would tie rucx's version to its own.
const MAY_APPEAR: &[&str] = &["core", "alloc", "std", "half", "bitflags"];

/// Traits that come and go with private fields, and that no caller relies on.
const INCIDENTAL: &[&str] =
    &["Freeze", "Unpin", "UnsafeUnpin", "UnwindSafe", "RefUnwindSafe", "StructuralPartialEq"];

/// Each package, and its listing with every feature on.
pub(super) fn all() -> Result<Vec<(&'static str, String)>> {
    cargo()
        .args(["doc", "--locked", "--no-deps", "--lib", "--all-features"])
        .args(PACKAGES.iter().flat_map(|package| ["--package", package]))
        .env("RUSTDOC", paths::root().join("xtask/src/api/rustdoc.sh"))
        .env("RUSTDOCFLAGS", "-Z unstable-options --output-format json")
        .run()?;
    PACKAGES.iter().map(|&package| Ok((package, of(package)?))).collect()
}

fn of(package: &str) -> Result<String> {
    let name = package.replace('-', "_");
    let api =
        public_api::Builder::from_rustdoc_json(paths::target().join(format!("doc/{name}.json")))
            .omit_blanket_impls(true)
            .build()
            .context("cannot read rustdoc's JSON; a newer Rust may need a newer `public-api`")?;
    let mut listing = format!("# The public API of {package}, by `cargo xtask api`.\n");
    let mut in_standard_trait = false;
    for item in api.items().map(ToString::to_string) {
        if let Some(foreign) = paths_in(&item).find_map(foreign_crate) {
            ensure!(item.contains("bitflags"), "a type of `{foreign}` is public in: {item}");
        }
        let line = shorten(&item, &name);
        let is_impl = line.starts_with("impl") || line.starts_with("unsafe impl");
        let is_method = line.starts_with("pub fn ");
        if !is_method && !line.starts_with("pub type ") {
            in_standard_trait =
                is_impl && implemented(&item).is_some_and(|it| !it.starts_with("rucx_"));
        }
        let is_incidental =
            is_impl && implemented(&line).is_some_and(|it| INCIDENTAL.contains(&it));
        // The methods of a standard trait follow from its `impl` line; free functions have no `::`.
        let is_implied = in_standard_trait && is_method && owner_is_type(&line);
        if !is_incidental && !is_implied {
            listing += &line;
            listing.push('\n');
        }
    }
    Ok(listing)
}

fn is_in_path(letter: char) -> bool {
    letter.is_alphanumeric() || letter == '_' || letter == ':'
}

fn paths_in(item: &str) -> impl Iterator<Item = &str> {
    item.split(|letter| !is_in_path(letter))
}

fn foreign_crate(path: &str) -> Option<&str> {
    let (first, _) = path.split_once("::")?;
    let is_crate = first.starts_with(char::is_lowercase);
    (is_crate && !first.starts_with("rucx_") && !MAY_APPEAR.contains(&first)).then_some(first)
}

/// The trait of an `impl … for` line, without its arguments.
fn implemented(line: &str) -> Option<&str> {
    let mut depth = 0;
    let head = line.split_once(" for ")?.0.chars().scan((), |(), letter| {
        depth += i32::from(letter == '<') - i32::from(letter == '>');
        Some((letter, depth))
    });
    let start = head.enumerate().filter(|&(_, it)| it == (' ', 0)).last()?.0 + 1;
    paths_in(line[start..].trim_start_matches('!')).next()
}

fn owner_is_type(function: &str) -> bool {
    let path = function.split('(').next().unwrap_or_default();
    path.contains("::") && path.contains(char::is_uppercase)
}

/// Drops the crate's own name, and the modules that other crates' items are defined in, which are
/// private as a rule and may move.
fn shorten(item: &str, own: &str) -> String {
    let words = item.split_inclusive(|letter| !is_in_path(letter));
    let short = words.map(|word| match word.split_once("::") {
        Some((first, rest)) if first == own => rest.to_owned(),
        Some((first, _)) if first.starts_with(char::is_lowercase) => {
            let last = word.rsplit("::").next().unwrap_or_default();
            if first.starts_with("rucx_") { format!("{first}::{last}") } else { last.to_owned() }
        }
        _ => word.to_owned(),
    });
    short.collect()
}
