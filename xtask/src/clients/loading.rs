//! Programs that get less of UCX's libraries than they were linked with, or none.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::{Case, Library, Release, Transport, folder, start};
use crate::shell::Run;
use crate::{isolated, paths};

const MESSAGE: &str = "UCX 1.: Device is busy, 100% at 0.5";

pub(super) fn cases() -> Vec<Case> {
    vec![
        Case::new("loading/plugin_without_libucs", without_libucs),
        Case::new("loading/plugin_after_libucs", after_libucs),
        Case::new("loading/program_without_ucx", without_ucx),
    ]
}

/// Compiles a file of `capi/tests` against UCX's headers, with only the libraries that `flags` name.
fn compile(source: &str, flags: &[&str]) -> Result<PathBuf> {
    let output = folder().join(source.replace(['/', '.'], "-"));
    std::fs::create_dir_all(folder())?;
    let mut cc = Command::new("cc");
    cc.arg("-isystem").arg(Release::Current.prefix()?.join("include"));
    cc.arg(paths::root().join("capi/tests").join(source)).args(flags).arg("-o").arg(&output);
    cc.read().map(|_| output)
}

/// Loads `first`, if any, and then the plug-in, which logs a message.
fn load_plugin(library: &Library, first: Option<&Path>) -> Result<isolated::Ended> {
    let ucx = Release::Current.prefix()?.join("lib").display().to_string();
    let flags = ["-shared", "-fPIC", "-L", &ucx, "-Xlinker", "-rpath", "-Xlinker", &ucx, "-lucp"];
    let plugin = compile("loading/plugin.c", &flags)?;
    let mut host = library.command(compile("loading/host.c", &["-ldl"])?, Transport::Tcp);
    start(host.args(first).arg(plugin))?.wait()?.succeeded()
}

fn without_libucs(library: &Library) -> Result<()> {
    let ended = load_plugin(library, None)?;
    let output = ended.stdout + &ended.stderr;
    ensure!(output.contains("plugin.c:7 ") && output.contains(MESSAGE), "{output}");
    Ok(())
}

/// `libucs` writes to standard output, and adds the component's name.
fn after_libucs(library: &Library) -> Result<()> {
    let ended = load_plugin(library, Some(&Release::Current.prefix()?.join("lib/libucs.so.0")))?;
    let log = ended.stdout;
    ensure!(log.contains("PLUGIN WARN") && log.contains(MESSAGE), "libucs logged: {log}");
    Ok(())
}

fn without_ucx(library: &Library) -> Result<()> {
    let Library::Rucx(path) = library else { return Ok(()) };
    let own = folder().join("alone");
    std::fs::create_dir_all(&own)?;
    std::fs::copy(path, own.join("libucp.so.0"))?;
    let file = own.join("libucp.so.0");
    let program = compile("mixed/address.c", &[file.to_str().context("the path is not text")?])?;
    // The loader lists each library that it loads.
    let variables = [("LD_LIBRARY_PATH", own.as_os_str()), ("LD_DEBUG", "files".as_ref())];
    let ended = start(isolated::command(program).envs(variables))?.wait()?.succeeded()?;
    let has_ucx = ["libucs", "libuct"].iter().any(|name| ended.stderr.contains(name));
    ensure!(ended.stderr.contains("libucp") && !has_ucx, "it loaded:\n{}", ended.stderr);
    Ok(())
}
