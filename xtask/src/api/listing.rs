//! The public items of the libraries, one to a line, from rustdoc's JSON.

use anyhow::{Context, Result, ensure};

use crate::paths;
use crate::shell::{Run, cargo};

/// `rucx-sys` is left out: it mirrors a C header, and `cargo xtask bindgen --check` guards it.
const PACKAGES: &[&str] =
    &["rucx-ucs", "rucx-uct", "rucx-ucp", "rucx-ucc", "rucx-xfer", "rucx-indexer"];

/// The crates that a signature may name, and a primitive type that looks like one. Any other would tie
/// rucx's version to its own.
const MAY_APPEAR: &[&str] = &["core", "alloc", "std", "half", "bitflags", "str"];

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
    let (mut foreign, mut in_trait_impl) = (String::new(), false);
    for item in api.items().map(ToString::to_string) {
        let line = shorten(&item, &name);
        let is_function = line.starts_with("pub ") && line.contains(" fn ");
        let is_constant = line.starts_with("pub const ");
        if !is_function && !is_constant && !line.starts_with("pub type ") {
            in_trait_impl = implemented(&line).is_some();
        }
        // A trait's methods and constants follow from the `impl` line.
        let is_implied = in_trait_impl && (is_function || is_constant) && is_member(&item);
        if is_implied || implemented(&line).is_some_and(|it| INCIDENTAL.contains(&it)) {
            continue;
        }
        if paths_in(&item).any(is_foreign) {
            foreign += &format!("\n{item}");
        }
        listing += &format!("{line}\n");
    }
    ensure!(foreign.is_empty(), "{package} makes a dependency's items public:{foreign}");
    Ok(listing)
}

fn is_in_path(letter: char) -> bool {
    letter.is_alphanumeric() || letter == '_' || letter == ':'
}

fn paths_in(item: &str) -> impl Iterator<Item = &str> {
    item.split(|letter| !is_in_path(letter))
}

fn is_foreign(path: &str) -> bool {
    path.split_once("::").is_some_and(|(first, _)| {
        first.starts_with(char::is_lowercase)
            && !first.starts_with("rucx_")
            && !MAY_APPEAR.contains(&first)
    })
}

/// The trait of an `impl … for` line, without its arguments.
fn implemented(line: &str) -> Option<&str> {
    let (head, _) = line.split_once(" for ").filter(|_| !line.starts_with("pub "))?;
    let mut depth = 0;
    let mut words = head.rsplit(|letter| {
        depth += i32::from(letter == '>') - i32::from(letter == '<');
        letter == ' ' && depth == 0
    });
    paths_in(words.next()?.trim_start_matches('!')).next()
}

/// Whether the function or constant belongs to a type, and not to a module.
fn is_member(item: &str) -> bool {
    let declaration = item.split_once(" fn ").map_or(&item["pub const ".len()..], |it| it.1);
    let path = paths_in(declaration).next().unwrap_or_default();
    let has_arguments = declaration[path.len()..].starts_with('<') && declaration.contains(">::");
    let owner = path.rsplit_once("::").map_or("", |it| it.0);
    has_arguments || !owner.starts_with("rucx_") || owner.contains(char::is_uppercase)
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
