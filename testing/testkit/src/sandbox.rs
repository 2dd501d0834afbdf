//! A process in which a test is root, and from which no packet or mount escapes.

use std::fs;
use std::path::Path;
use std::sync::atomic::Ordering;
use std::time::Duration;

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{getegid, geteuid};

use crate::entry::{IN_SANDBOX, assert_in_sandbox};
use crate::{Host, Process, TempDir, Value, has_program, patience, skip};

/// Runs `body` in a child with user, mount and network namespaces of its own, and waits for it.
///
/// Only loopback exists there. The body may make [`Host`]s, mount things and start children in
/// further namespaces, which all share a new home directory. Where the machine allows none of that,
/// the test is skipped.
#[track_caller]
pub fn sandbox<A: Value>(argument: A, body: impl Fn(A) + Copy) {
    sandbox_for(10 * patience(), argument, body);
}

/// Like [`sandbox`], for a body that may take up to `limit`.
#[track_caller]
pub fn sandbox_for<A: Value>(limit: Duration, argument: A, body: impl Fn(A) + Copy) {
    if !has_program("ip") {
        skip!("there is no `ip`", "install iproute2");
    }
    let home = TempDir::new();
    Process::new()
        .env("HOME", home.path())
        .spawn(argument, move |_parent, argument| {
            if let Err(error) = enter() {
                skip!(
                    format!("cannot make namespaces ({error})"),
                    "allow user namespaces, or be root"
                );
            }
            IN_SANDBOX.store(true, Ordering::Relaxed);
            Host::current().ip("link set lo up");
            body(argument);
        })
        .join_within(limit);
}

fn enter() -> std::io::Result<()> {
    const NONE: Option<&str> = None;
    let (user, group) = (geteuid(), getegid());
    // Where this is refused, root can still do the rest.
    if unshare(CloneFlags::CLONE_NEWUSER).is_ok() {
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("0 {user} 1"))?;
        fs::write("/proc/self/gid_map", format!("0 {group} 1"))?;
    }
    unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWNET)?;
    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE)?;
    mount(Some("sysfs"), "/sys", Some("sysfs"), MsFlags::empty(), NONE)?;
    Ok(())
}

/// Covers `folder` with an empty tmpfs of `bytes`, for this [`sandbox`] and its children.
#[track_caller]
pub fn mount_tmpfs(folder: impl AsRef<Path>, bytes: usize) {
    assert_in_sandbox();
    let options = format!("size={bytes}");
    mount(Some("tmpfs"), folder.as_ref(), Some("tmpfs"), MsFlags::empty(), Some(options.as_str()))
        .expect("a tmpfs can be mounted");
}
