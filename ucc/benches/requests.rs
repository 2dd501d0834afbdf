//! What each way of issuing an operation costs, for 8 bytes between two threads on one host:
//! `cargo bench -p rucx-ucc --bench requests`. It needs two idle cores.

use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use rucx_ucc::{Builder, Communicator, Context, InPlace, Operation, ReduceOp, Result};

const PATIENCE: Duration = Duration::from_secs(60);
const ROUNDS: u32 = if cfg!(debug_assertions) { 500 } else { 50_000 };

fn sum(world: &Communicator) -> Operation<'_, (InPlace, Vec<u64>)> {
    world.all_reduce(InPlace, vec![1], ReduceOp::Sum)
}

fn measure(world: &Communicator, name: &str, step: impl Fn() -> Result<()>) -> Result<()> {
    (0..ROUNDS / 10).try_for_each(|_| step())?;
    let start = Instant::now();
    (0..ROUNDS).try_for_each(|_| step())?;
    if world.rank() == 0 {
        println!("{name:<44} {:>8.2} µs", (start.elapsed() / ROUNDS).as_secs_f64() * 1e6);
    }
    Ok(())
}

fn run(world: &Communicator) -> Result<()> {
    let peer = 1 - world.rank();
    measure(world, "all-reduce: wait", || sum(world).wait(PATIENCE))?;
    measure(world, "all-reduce: start_and_test", || {
        sum(world).start_and_test(PATIENCE).finish(PATIENCE)
    })?;
    measure(world, "all-reduce: start, then wait", || sum(world).start().finish(PATIENCE))?;
    measure(world, "all-reduce: start, then a callback", || {
        let (sender, ended) = mpsc::channel();
        sum(world).start().on_completion(move |result| drop(sender.send(result)));
        ended.recv().expect("a callback always runs")
    })?;
    measure(world, "tagged messages: receive, send, wait", || {
        let receive = world.recv_tagged(vec![0_u64], peer, 0).start();
        world.send_tagged(&[1_u64], peer, 0).wait(PATIENCE)?;
        receive.wait(PATIENCE).0.map(drop)
    })?;
    let _pending = world.recv_tagged(vec![0_u64], None, 1).start();
    measure(world, "all-reduce: wait, beside a pending receive", || sum(world).wait(PATIENCE))
}

fn main() -> Result<()> {
    let ranks = Builder::new(&Context::from_env()?).all_in_process(2, PATIENCE)?;
    thread::scope(|scope| {
        let other = scope.spawn(|| run(&ranks[1]));
        run(&ranks[0]).and(other.join().expect("the other rank has panicked"))
    })
}
