//! Tells `rucx exec` what kind of process has loaded the library.
//!
//! `rucx exec` gets no reports from other hosts. A launcher that started no rank on this host has
//! started them elsewhere, and then `rucx exec` must not claim that the library went unused.

use std::env;

use rucx_ucs::usage::{self, Usage};

/// The names of programs that start processes on other hosts, up to a suffix such as `.hydra`.
const LAUNCHERS: [&str; 18] = [
    "aprun", "blaunch", "bsub", "flux", "jsrun", "mpiexec", "mpirun", "orterun", "oshrun", "pdsh",
    "prterun", "prun", "qsub", "rsh", "sbatch", "shmemrun", "srun", "ssh",
];
const RANK_VARIABLES: [&str; 2] = ["PMIX_RANK", "PMI_RANK"];

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = report_process;

extern "C" fn report_process() {
    if env::var_os(usage::VARIABLE).is_none() {
        return;
    }
    // The kernel's name for the process is that of a script, and not of its interpreter.
    let mut name = [0_u8; 16];
    // `nix`'s `get_name` has the kernel write to an immutable array, and optimised builds see no name.
    // SAFETY: the call writes at most 16 bytes.
    unsafe { libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr()) };
    let stem = name.split(|byte| b"._\0".contains(byte)).next();
    if LAUNCHERS.iter().any(|launcher| Some(launcher.as_bytes()) == stem) {
        usage::report(Usage::Launcher);
    } else if RANK_VARIABLES.iter().any(|name| env::var_os(name).is_some()) {
        usage::report(Usage::Rank);
    }
}
