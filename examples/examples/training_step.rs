//! Data-parallel training. Each layer's gradient is averaged while the next one is computed.

use std::process::ExitCode;

use rucx_examples::{PATIENCE, check, run_job};
use rucx_ucc::{Builder, Context, InPlace, ReduceOp};

const LAYERS: usize = 4;
const WIDTH: usize = 5_000;
const STEPS: usize = 20;

fn main() -> ExitCode {
    run_job(3, |options, job| {
        let world =
            Builder::new(&Context::new(options.config()?)?).join_bootstrap(job, PATIENCE)?;
        // This rank's share of the data pulls every weight towards this value.
        let target = world.rank() as f32;
        let mut weights = vec![target; LAYERS * WIDTH];
        world.broadcast(InPlace, &mut weights, 0).wait(PATIENCE)?;

        // The ranks of a host read allocated memory in place.
        let gradients = world.allocate::<f32>(weights.len())?;
        for _ in 0..STEPS {
            let mut requests = Vec::new();
            for (index, layer) in weights.chunks(WIDTH).enumerate() {
                let gradient = gradients.slice(index * WIDTH..(index + 1) * WIDTH)?;
                gradient.fill_from(layer.iter().map(|weight| weight - target))?;
                requests.push(world.all_reduce(InPlace, gradient, ReduceOp::Average).start());
            }
            for (layer, request) in weights.chunks_mut(WIDTH).zip(requests) {
                let (result, gradient) = request.wait(PATIENCE);
                result?;
                layer.iter_mut().zip(gradient.iter()?).for_each(|(it, slope)| *it -= 0.5 * slope);
            }
        }

        let best = (world.size() - 1) as f32 / 2.0;
        let mut error = weights.iter().map(|weight| (weight - best).abs()).fold(0.0, f32::max);
        world.all_reduce(InPlace, &mut error, ReduceOp::Max).wait(PATIENCE)?;
        if world.rank() == 0 {
            println!("after {STEPS} steps, no weight of any rank is more than {error:e} off");
        }
        check(error < 1e-3, "the weights did not converge")?;
        world.destroy(PATIENCE)
    })
}
