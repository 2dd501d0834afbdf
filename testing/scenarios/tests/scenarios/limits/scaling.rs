//! Compares the cost of one piece of work at two scales.

use std::time::Duration;

use nix::sys::resource::{Resource, UsageWho, getrlimit, getrusage, setrlimit};
use nix::sys::time::TimeValLike;
use rucx_testkit::{Usage, Value, patience, spawn, test_name};

/// The ratio of the two scales, and so of their costs for each unit if the growth is quadratic.
const SCALE: usize = 16;
/// The factor by which a unit may cost more at the larger scale, where caches miss and tables have
/// just doubled.
const SLACK: usize = 5;
/// Memory that does not depend on the scale, such as rings and pools that a small run leaves cold.
const FIXED_BYTES: usize = 32 << 20;

/// Runs `work(units)` and `work(units / 16)`, each in a child, and compares their processor time
/// and peak memory. Neither depends much on what else the machine does.
#[track_caller]
pub(crate) fn assert_linear<A: Value + Clone>(
    units: usize,
    argument: A,
    work: impl Fn(usize, A) + Copy,
) {
    let [(small_time, small_bytes), (time, bytes)] = [units / SCALE, units].map(|units| {
        let mut child = spawn((units, argument.clone()), move |mut parent, (units, argument)| {
            let most = descriptor_limit() as u64;
            setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
            let (time, bytes) = (processor_time(), Usage::resident_bytes());
            work(units, argument);
            parent.send(&(processor_time() - time, Usage::peak_resident_bytes() - bytes));
        });
        let _watchdog = rucx_testkit::watchdog_after(10 * patience());
        while !child.is_ready() {
            std::thread::sleep(Duration::from_millis(10));
        }
        child.recv::<(Duration, usize)>()
    });
    let costs = format!(
        "{units} took {time:.1?} and {} KiB; a {SCALE}th took {small_time:.1?} and {} KiB",
        bytes >> 10,
        small_bytes >> 10
    );
    println!("{}: {costs}", test_name());
    assert!(time <= small_time * (SCALE * SLACK) as u32, "time outgrows the work: {costs}");
    assert!(bytes <= small_bytes * SCALE * 2 + FIXED_BYTES, "memory outgrows the work: {costs}");
}

/// The processor time of this process, and of the children that it has waited for.
fn processor_time() -> Duration {
    let usages =
        [UsageWho::RUSAGE_SELF, UsageWho::RUSAGE_CHILDREN].map(|who| getrusage(who).unwrap());
    let micros = usages.map(|usage| (usage.user_time() + usage.system_time()).num_microseconds());
    Duration::from_micros(micros.iter().sum::<i64>().cast_unsigned())
}

/// The hard limit on descriptors, all of which the work of [`assert_linear`] may use.
pub(crate) fn descriptor_limit() -> usize {
    getrlimit(Resource::RLIMIT_NOFILE).unwrap().1 as usize
}
