//! The `libibverbs.so.1` of `testing/verbs-shim/`, which counts calls and imitates other adapters.
//!
//! A process can load it only at its start, so a test's body runs in a child:
//!
//! ```no_run
//! use rucx_testkit::verbs_shim;
//!
//! let child = verbs_shim::process("soft-roce").spawn((), |_, ()| {
//!     assert_eq!(verbs_shim::count("registrations"), 0);
//! });
//! child.join_long();
//! ```

#![allow(unsafe_code)]

use std::env;
use std::ffi::{CString, c_char, c_void};
use std::process::{Command, Stdio};

use nix::libc;

use crate::Process;

/// A child that loads the shim with this profile, as its own children will.
pub fn process(profile: &str) -> Process {
    variables(profile).into_iter().fold(Process::new(), |it, (name, value)| it.env(name, value))
}

/// The environment that makes any program load the shim with this profile.
pub fn variables(profile: &str) -> [(&'static str, String); 2] {
    let folder = env::var("VERBS_SHIM_FOLDER").unwrap_or_else(|_| build());
    let inherited = env::var("LD_LIBRARY_PATH").map_or(String::new(), |path| format!(":{path}"));
    [("LD_LIBRARY_PATH", folder + &inherited), ("VERBS_SHIM_PROFILE", profile.into())]
}

/// One of this process's counts, which `testing/verbs-shim/shim.h` lists. `posted_bytes:rxe1` is that
/// device's share of `posted_bytes`.
pub fn count(name: &str) -> u64 {
    type Count = unsafe extern "C" fn(*const c_char) -> u64;
    let name = CString::new(name).expect("a name has no NUL");
    // SAFETY: the strings are C strings, and the shim defines the symbol with this type.
    unsafe {
        let library = libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_NOW);
        assert!(!library.is_null(), "libibverbs cannot be loaded");
        let address = libc::dlsym(library, c"verbs_shim_count".as_ptr());
        assert!(!address.is_null(), "call this in a child of `verbs_shim::process`");
        std::mem::transmute::<*mut c_void, Count>(address)(name.as_ptr())
    }
}

fn build() -> String {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../verbs-shim/folder.sh");
    let output = Command::new(script).stderr(Stdio::inherit()).output().expect("the script runs");
    assert!(output.status.success(), "cannot build the shim, which needs libibverbs-dev");
    String::from_utf8_lossy(&output.stdout).trim_end().to_owned()
}
