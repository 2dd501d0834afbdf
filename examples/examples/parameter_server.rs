//! A parameter server on remote memory. Trainers pull the weights with a get, and push their
//! gradients with a signalled put; rank 0 sleeps until all have, and then takes a step.

use std::process::ExitCode;
use std::sync::atomic::Ordering::SeqCst;

use rucx_examples::{PATIENCE, check, run_job};
use rucx_ucp::{Access, AtomicOp, Context, Endpoint, RemoteKey, Result, Worker};

const WEIGHTS: usize = 10_000;
const STEPS: usize = 20;
const KEY: u64 = 0;
const NEXT_STEP: u64 = 1;
/// The region: the number of gradients pushed, and then a row of `f32` for each rank. Rank 0's row
/// holds the weights.
const PUSHED: usize = 0;

fn row(rank: usize) -> usize {
    8 + rank * WEIGHTS * size_of::<f32>()
}

fn main() -> ExitCode {
    run_job(3, |options, job| {
        check(job.size() > 1, "this example needs a transport between processes")?;
        let worker = Context::new(options.config()?)?.worker()?;
        let peers = worker.connect_all(job, PATIENCE)?;
        match job.rank() {
            0 => serve(&worker, &peers[1..])?,
            rank => train(&peers[0], rank)?,
        }
        peers.iter().try_for_each(|peer| peer.close().wait(PATIENCE))
    })
}

fn serve(worker: &Worker, trainers: &[Endpoint]) -> Result<()> {
    let region = worker.context().allocate(row(1 + trainers.len()), Access::ALL)?;
    let pushed = region.atomic_u64(PUSHED)?;
    for trainer in trainers {
        trainer.send(KEY, region.key().to_bytes()).wait(PATIENCE)?;
    }
    let (mut weights, mut gradient) = (vec![0.0_f32; WEIGHTS], vec![0.0_f32; WEIGHTS]);
    let rate = 0.5 / trainers.len() as f32;
    for step in 1..=STEPS {
        worker.wait_until(PATIENCE, || pushed.load(SeqCst) == (step * trainers.len()) as u64)?;
        for rank in 1..=trainers.len() {
            region.read_as(row(rank), &mut gradient)?;
            weights.iter_mut().zip(&gradient).for_each(|(weight, slope)| *weight -= rate * slope);
        }
        region.write_as(row(0), &weights)?;
        trainers.iter().try_for_each(|trainer| trainer.send(NEXT_STEP, "").wait(PATIENCE))?;
    }
    let mean = (1 + trainers.len()) as f32 / 2.0;
    println!("after {STEPS} steps the weights are {}, and the best is {mean}", weights[0]);
    check(weights.iter().all(|weight| (weight - mean).abs() < 1e-3), "the weights did not converge")
}

/// Each trainer pulls every weight towards its own rank.
fn train(server: &Endpoint, rank: usize) -> Result<()> {
    let key = RemoteKey::from_bytes(&server.recv_vec(KEY, 1024).wait(PATIENCE)?.1)?;
    let mut values = vec![0.0_f32; WEIGHTS];
    for _ in 0..STEPS {
        server.get(&mut values, &key, row(0) as u64).wait(PATIENCE)?;
        values.iter_mut().for_each(|value| *value -= rank as f32);
        let push = server.put(&values, &key, row(rank) as u64);
        push.signal(AtomicOp::Add(1), &key, PUSHED as u64).wait(PATIENCE)?;
        server.recv_vec(NEXT_STEP, 0).wait(PATIENCE)?;
    }
    Ok(())
}
