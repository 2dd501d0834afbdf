//! The library's symbols, and the C tests in `capi/tests/c`, which must pass on UCX too.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};

use super::{Case, Library, Release, TRANSPORTS, Transport, start};

use crate::paths;
use crate::shell::Run;

pub(super) fn cases() -> Vec<Case> {
    let mut cases = vec![Case::new("exports", exports)];
    for transport in TRANSPORTS {
        cases.push(Case::new(format!("api/{transport}"), move |library| {
            c_tests(library, transport)
        }));
        cases.push(Case::new(format!("api/{transport}/on_ucx"), move |_| {
            c_tests(&Library::Ucx, transport)
        }));
    }
    cases
}

/// Compiles the C tests.
pub(crate) fn program() -> Result<PathBuf> {
    let files =
        std::fs::read_dir(paths::root().join("capi/tests/c"))?.flatten().map(|file| file.path());
    let sources: Vec<_> =
        files.filter(|file| file.extension().is_some_and(|it| it == "c")).collect();
    let flags =
        ["-g", "-Wall", "-Wextra", "-Wno-missing-field-initializers", "-Werror", "-Wl,--as-needed"];
    Release::Current.compile("api_tests", &sources, &flags)
}

fn c_tests(library: &Library, transport: Transport) -> Result<()> {
    library.check(start(&mut library.command(program()?, transport))?.wait()?, transport, 1)
}

/// Under preload, a function that we lack would get our handles. And we must need nothing of UCX.
fn exports(library: &Library) -> Result<()> {
    let Library::Rucx(library) = library else { return Ok(()) };
    let mut preprocess = Command::new("cc");
    preprocess
        .args(["-E", "-P", "-xc", "/dev/null", "-I"])
        .arg(Release::Current.prefix()?.join("include"));
    let headers = preprocess
        .args(["-include", "ucp/api/ucp.h", "-include", "ucp/api/device/ucp_host.h"])
        .read()?;
    let names = headers
        .split('(')
        .filter_map(|before| before.rsplit(|c: char| !c.is_alphanumeric() && c != '_').next());
    // `ucp_init` is inline.
    let declared: BTreeSet<_> =
        names.filter(|name| name.starts_with("ucp_") && *name != "ucp_init").collect();

    let symbols = |which| {
        Command::new("nm").args(["--dynamic", "--format=just-symbols", which]).arg(library).read()
    };
    let (defined, needed) = (symbols("--defined-only")?, symbols("--undefined-only")?);
    let defined: BTreeSet<_> = defined.lines().filter(|name| name.starts_with("ucp_")).collect();
    let differences: Vec<_> = declared.symmetric_difference(&defined).collect();
    ensure!(
        !declared.is_empty() && differences.is_empty(),
        "the headers and the library differ in {differences:?}"
    );

    let dynamic = Command::new("readelf").arg("--dynamic").arg(library).read()?;
    let ours: Vec<_> = dynamic.lines().filter(|line| line.contains("[libuc")).collect();
    ensure!(
        matches!(ours[..], [name] if name.contains("SONAME") && name.ends_with("[libucp.so.0]")),
        "{dynamic}"
    );
    ensure!(!needed.lines().any(|name| name.starts_with("uc")), "the library calls UCX:\n{needed}");
    Ok(())
}
