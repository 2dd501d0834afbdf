//! Random programs on workers in a simulated network, each checked against ucp's promises.
//!
//! A seed chooses the network, the settings, the calls and the order of all events. To see the trace
//! of one, set `TESTKIT_SEED`.

mod calls;
mod checks;
mod run;

use rucx_testkit::{Entry, Log, Rng, for_seeds, heavy, spawn};

use self::run::{Faults, Run};

fn simulate(count: u64, faults: Faults) {
    let is_replay = std::env::var_os("TESTKIT_SEED").is_some();
    for_seeds(count, |rng| drop(Run::new(rng.fork(), faults, is_replay).execute()));
}

#[test]
fn without_upsets_everything_arrives_in_order_and_closes() {
    simulate(heavy(100_000, 1000), Faults::None);
}

#[test]
fn cancelling_loses_nothing_that_succeeded() {
    simulate(heavy(100_000, 1000), Faults::Cancels);
}

#[test]
fn after_a_failure_nothing_hangs_or_leaks() {
    simulate(heavy(100_000, 1000), Faults::Failures);
}

#[test]
fn a_seed_replays_exactly() {
    let trace = |seed| Run::new(Rng::with_seed(seed), Faults::Failures, true).execute();
    let traces = Vec::from_iter((0..50).map(trace));
    for (seed, first) in traces.iter().enumerate() {
        assert!(*first == trace(seed as u64), "seed {seed} took another course");
        assert!(!traces[..seed].contains(first), "seed {seed} took an earlier seed's course");
    }
}

/// Guards the other tests against a change of thresholds that would leave them little to check.
#[test]
fn the_runs_reach_every_kind_of_message() {
    // The kinds from this one on are for device memory, which the runs have none of.
    let mut missing =
        Vec::from_iter((0..crate::wire::IPC_QUERY).map(|kind| format!("delivers {kind},")));
    // No access is refused, and no adapter needs a wake-up.
    missing.retain(|it| {
        [crate::wire::FAULT, crate::wire::WAKE]
            .iter()
            .all(|kind| *it != format!("delivers {kind},"))
    });
    missing.extend(["refuses", "is cut", "requeued: Now", "requeued: Draining"].map(String::from));
    for seed in 0..2000 {
        let trace = Run::new(Rng::with_seed(seed), Faults::Failures, true).execute();
        missing.retain(|line| !trace.contains(line));
        if missing.is_empty() {
            return;
        }
    }
    panic!("no trace has {missing:?}");
}

#[test]
fn tracing_names_each_message_alike_on_both_sides_and_changes_no_promise() {
    let child = spawn((), |_, ()| {
        let (log, mut arrivals) = (Log::install(), 0);
        for_seeds(100, |rng| {
            Run::new(rng.fork(), Faults::Failures, false).execute();
            let events = log.take_events();
            let said =
                |it: &'_ Entry| ["id", "tag", "len"].map(|name| it.get(name).map(str::to_owned));
            let sent = Vec::from_iter(events.iter().filter(|it| it.text == "sent").map(said));
            for event in events.iter().filter(|it| it.text == "arrived") {
                assert!(sent.contains(&said(event)), "{event:?} was never sent");
                arrivals += 1;
            }
        });
        assert!(arrivals > 0 && log.spans().iter().all(|span| span.is_closed));
        log.panic_every(3);
        simulate(100, Faults::Failures);
    });
    child.join_long();
}
