//! The releases of UCX that clients are built against.

use std::collections::BTreeSet;
use std::fmt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Mutex;

use anyhow::Result;

use super::folder;
use crate::install::Peer;
use crate::shell::Run;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Release {
    /// 1.22, from conda-forge.
    Current,
    /// Debian's, which is 1.13 in Debian 12. Its structures are shorter.
    Oldest,
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Current { "1.22" } else { "debian" })
    }
}

impl Release {
    pub(super) const ALL: [Self; 2] = [Self::Current, Self::Oldest];

    pub(super) fn prefix(self) -> Result<PathBuf> {
        if self == Self::Current { Peer::Ompi.prefix() } else { Ok("/usr".into()) }
    }

    pub(super) fn examples(self) -> Result<PathBuf> {
        let parent = if self == Self::Current { "share/ucx" } else { "share/doc/libucx-dev" };
        Ok(self.prefix()?.join(parent).join("examples"))
    }

    /// Compiles C files against it, as their authors would, once in each run.
    pub(super) fn compile(
        self,
        name: &str,
        sources: &[PathBuf],
        flags: &[&str],
    ) -> Result<PathBuf> {
        static COMPILED: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
        let program = folder().join(format!("{name}-{self}"));
        let mut compiled = COMPILED.lock().expect("there is one thread");
        if !compiled.contains(&program) {
            std::fs::create_dir_all(folder())?;
            let mut cc = Command::new("cc");
            cc.args(flags).args(sources).arg("-o").arg(&program);
            if self == Self::Current {
                let (headers, libraries) =
                    (self.prefix()?.join("include"), self.prefix()?.join("lib"));
                cc.arg("-isystem").arg(headers).arg("-L").arg(&libraries);
                cc.arg(format!("-Wl,-rpath,{}", libraries.display()));
            }
            cc.args(["-lucp", "-lucs", "-pthread"]).read()?;
            compiled.insert(program.clone());
        }
        Ok(program)
    }
}
