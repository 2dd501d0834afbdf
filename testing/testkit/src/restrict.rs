//! Permanent restrictions on a child: refused system calls, lower limits, another user. Everything
//! here refuses to run in the test process, which other tests share.

#![allow(unsafe_code)]

use std::collections::BTreeMap;

use nix::errno::Errno;
use nix::libc;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::prctl::{set_dumpable, set_pdeathsig};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::Signal;
use nix::unistd::{Pid, setgid, setgroups, setuid};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

#[track_caller]
pub(crate) fn assert_in_child() {
    assert!(crate::in_child(), "call this in a child process: it cannot be undone");
}

/// Makes `calls`, such as `libc::SYS_memfd_create`, fail with `errno` on every thread.
#[track_caller]
pub fn refuse(calls: &[libc::c_long], errno: Errno) {
    refuse_where(calls.iter().map(|&call| (call, Vec::new())).collect(), errno);
}

/// Makes `socket` fail for one address family, such as `libc::AF_INET6`, as if the kernel lacked it.
#[track_caller]
pub fn refuse_sockets(family: libc::c_int) {
    let is_family =
        SeccompCondition::new(0, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, family as u64);
    let rule = is_family.and_then(|it| SeccompRule::new(vec![it])).expect("the rule is valid");
    refuse_where([(libc::SYS_socket, vec![rule])].into(), Errno::EAFNOSUPPORT);
}

#[track_caller]
fn refuse_where(rules: BTreeMap<libc::c_long, Vec<SeccompRule>>, errno: Errno) {
    assert_in_child();
    let filter = SeccompFilter::new(
        rules,
        SeccompAction::Allow,
        SeccompAction::Errno(errno as u32),
        std::env::consts::ARCH.try_into().expect("seccompiler knows this architecture"),
    );
    let program = filter.and_then(BpfProgram::try_from).expect("the filter compiles");
    seccompiler::apply_filter_all_threads(&program).expect("the kernel takes the filter");
}

/// Becomes the user and the group `id`. The test must [be root](crate::require_root), and outside
/// a sandbox, which has only one user.
#[track_caller]
pub fn user(id: u32) {
    assert_in_child();
    let changed = setgroups(&[]).and_then(|()| setgid(id.into())).and_then(|()| setuid(id.into()));
    changed.expect("root can become any user");
    // Changing the user has cleared both flags.
    set_dumpable(true).and_then(|()| set_pdeathsig(Signal::SIGKILL)).expect("flags can be set");
}

/// Lowers `RLIMIT_NOFILE`, soft and hard.
#[track_caller]
pub fn descriptors(limit: u64) {
    assert_in_child();
    setrlimit(Resource::RLIMIT_NOFILE, limit, limit).expect("a limit can be lowered");
}

/// Sets the soft `RLIMIT_NOFILE` to the usual 1,024, and returns the hard one.
#[track_caller]
pub fn usual_descriptors() -> u64 {
    assert_in_child();
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE).expect("a limit can be read");
    setrlimit(Resource::RLIMIT_NOFILE, hard.min(1024), hard).expect("it is within the hard limit");
    hard
}

/// Lowers `RLIMIT_DATA`, so that the process can allocate only `bytes` more.
#[track_caller]
pub fn further_memory(bytes: u64) {
    allow_further(Resource::RLIMIT_DATA, "VmData:", bytes);
}

/// Lowers `RLIMIT_AS`, which counts shared mappings too, so that the process can map only `bytes` more.
#[track_caller]
pub fn further_addresses(bytes: u64) {
    allow_further(Resource::RLIMIT_AS, "VmSize:", bytes);
}

#[track_caller]
fn allow_further(resource: Resource, usage: &str, bytes: u64) {
    assert_in_child();
    let status = std::fs::read_to_string("/proc/self/status").expect("/proc");
    let field = status.lines().find_map(|line| line.strip_prefix(usage)?.strip_suffix("kB"));
    let kib: u64 = field.and_then(|it| it.trim().parse().ok()).expect("the kernel has that line");
    let limit = (kib << 10) + bytes;
    setrlimit(resource, limit, limit).expect("a limit can be lowered");
}

/// Lowers `RLIMIT_MEMLOCK`, and gives up the capabilities with which root would ignore it.
///
/// Capabilities belong to threads, so call this before starting any.
#[track_caller]
pub fn locked_memory(bytes: u64) {
    const CAPABILITY_VERSION_3: u32 = 0x2008_0522;
    assert_in_child();
    setrlimit(Resource::RLIMIT_MEMLOCK, bytes, bytes).expect("a limit can be lowered");
    let (header, none) = ([CAPABILITY_VERSION_3, 0], [0_u32; 6]);
    // SAFETY: these are the layouts of version 3: version and thread, then two triples of masks.
    let status = unsafe { libc::syscall(libc::SYS_capset, header.as_ptr(), none.as_ptr()) };
    Errno::result(status).expect("capabilities can be given up");
}

/// Confines this thread, and the threads and children that it starts, to the first allowed CPU.
#[track_caller]
pub fn one_cpu() {
    assert_in_child();
    let this_thread = Pid::from_raw(0);
    let allowed = sched_getaffinity(this_thread).expect("our own affinity");
    let first = (0..CpuSet::count()).find(|&cpu| allowed.is_set(cpu) == Ok(true));
    let mut one = CpuSet::new();
    one.set(first.expect("we are running somewhere")).expect("it came from a set");
    sched_setaffinity(this_thread, &one).expect("affinity can be narrowed");
}
