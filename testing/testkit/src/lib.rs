//! What the tests of every rucx layer share. It depends on none of them.
//!
//! | To | Use |
//! |---|---|
//! | run a closure in another process, talk to it, kill or stop it | [`spawn`], [`Process`], [`Child`] |
//! | drive a child step by step from the test | [`Server`], [`Channel::call`] |
//! | run a closure on several ranks | [`group`] |
//! | wait without hanging | [`until`], [`watchdog`], [`patience`] |
//! | build network namespaces, links and private mounts | [`sandbox`], [`Host`], [`Switch`], [`Relay`] |
//! | refuse system calls, lower limits, become another user | [`restrict`], [`require_root!`] |
//! | keep files for as long as a test | [`TempDir`] |
//! | count what something costs | [`allocations`], [`until_no_allocation`], [`system_calls`], [`Usage`] |
//! | count verbs, or meet the limits of other adapters | [`verbs_shim`] |
//! | see what is logged | [`Log`] |
//! | make data and check it | [`pattern`], [`for_seeds`] |
//! | run small in a debug build, and at full size when optimised | [`heavy`] |
//! | say why a test cannot run here | [`skip!`], [`require_rdma!`] |
//!
//! ```
//! let mut child = rucx_testkit::spawn(20, |mut parent, first: u32| {
//!     let second: u32 = parent.recv();
//!     parent.send(&(first + second));
//! });
//! child.send(&22);
//! assert_eq!(child.recv::<u32>(), 42);
//! child.join();
//! ```
//!
//! Everything here panics when it fails, as a test should.

mod allocator;
mod channel;
mod deadline;
mod entry;
mod group;
mod heavy;
mod log;
mod network;
pub mod pattern;
mod process;
pub mod rdma;
mod relay;
mod remote;
pub mod restrict;
mod sandbox;
mod seed;
mod skip;
mod temp;
mod trace;
mod usage;
pub mod verbs_shim;

pub use allocator::{CountingAllocator, allocations, heap_bytes, until_no_allocation};
pub use channel::{Channel, Value};
pub use deadline::{Watchdog, patience, until, watchdog, watchdog_after};
pub use fastrand::Rng;
pub use group::{Member, group};
pub use heavy::heavy;
pub use log::{Entry, Log};
pub use network::{Host, Switch};
pub use nix::errno::Errno;
pub use nix::libc;
pub use process::{Child, Exit, Process, in_child, spawn};
pub use relay::Relay;
pub use remote::Server;
pub use sandbox::{mount_tmpfs, sandbox, sandbox_for};
pub use seed::{for_seeds, rng};
pub use skip::{has_program, is_root, report_skip, test_name};
pub use temp::TempDir;
pub use trace::system_calls;
pub use usage::Usage;
