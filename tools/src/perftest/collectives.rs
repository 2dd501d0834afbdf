//! Collectives of `f32` among the ranks of a launcher, timed as `bench/peers/mpi_peer.c` times MPI.
//!
//! Each iteration writes its input, as an application does, waits in a barrier, and then times one
//! call. It takes as long as its slowest rank. A size is the bytes of one block.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rucx_ucc::{Array, Builder, Communicator, Context, InPlace, Input, Output, ReduceOp};

use super::{Measurement, Session, Sides, Test};

macro_rules! tests {
    ($($name:literal $collective:ident $about:literal;)*) => {
        pub(super) const TESTS: &[Test] = &[$(Test {
            name: $name,
            about: concat!($about, " of f32, under `rucx run -n N`"),
            sides: Sides::Own,
            run: |session| sweep(session, Collective::$collective),
        }),*];
    };
}

tests! {
    "allreduce" AllReduce "All-reduce";
    "allgather" AllGather "All-gather";
    "reduce_scatter" ReduceScatter "Reduce-scatter";
    "alltoall" AllToAll "All-to-all";
    "broadcast" Broadcast "Broadcast";
}

const PATIENCE: Duration = Duration::from_secs(120);
const DEFAULT_TIME: Duration = Duration::from_millis(500);
const FEWEST_ITERATIONS: usize = 6;
const MOST_ITERATIONS: usize = 2000;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Collective {
    AllReduce,
    AllGather,
    ReduceScatter,
    AllToAll,
    Broadcast,
}

enum Buffer {
    Heap(Vec<f32>),
    Allocated(Array<f32>),
}

impl Buffer {
    fn new(ranks: &Communicator, count: usize, is_allocated: bool) -> Result<Self> {
        Ok(if is_allocated {
            Self::Allocated(ranks.allocate(count)?)
        } else {
            Self::Heap(vec![0.0; count])
        })
    }

    #[allow(
        unsafe_code,
        reason = "an application computes in its buffers, and does not copy into them"
    )]
    fn elements(&mut self) -> &mut [f32] {
        match self {
            Self::Heap(vector) => vector,
            // SAFETY: the array has no clone, and every operation on it has been waited for.
            Self::Allocated(array) => unsafe { array.as_mut_slice() },
        }
    }
}

fn sweep(session: &mut Session, collective: Collective) -> Result<()> {
    session.params.expect_one_thread()?;
    let builder = Builder::new(&Context::new(session.restricted_config()?)?);
    let ranks = builder.join_launcher(PATIENCE)?;
    // As MPI's launchers do, give each rank a core of its own while there are enough.
    if let Some(&cpu) =
        session.cpus.get(ranks.rank()).filter(|_| session.cpus.len() >= ranks.size())
    {
        rucx_ucs::cpus::pin(&[cpu])?;
    }
    let transport = if ranks.local_ranks().len() == ranks.size() { "shm" } else { "network" };
    for size in session.params.sizes() {
        let count = size.bytes() / size_of::<f32>();
        let micros = measure(session, &ranks, collective, count)?;
        if ranks.rank() == 0 {
            let times =
                Vec::from_iter(micros.iter().map(|micros| Duration::from_secs_f64(micros / 1e6)));
            let result = Measurement::from_times(transport, count * size_of::<f32>(), &times);
            session.report(&result.with("ranks", ranks.size()));
        }
    }
    Ok(ranks.destroy(PATIENCE)?)
}

fn measure(
    session: &Session,
    ranks: &Communicator,
    collective: Collective,
    count: usize,
) -> Result<Vec<f64>> {
    use Collective::*;
    let params = &session.params;
    let blocks = |many: [Collective; 2]| if many.contains(&collective) { ranks.size() } else { 1 };
    let mut input =
        Buffer::new(ranks, count * blocks([ReduceScatter, AllToAll]), params.allocated)?;
    let mut output = Buffer::new(ranks, count * blocks([AllGather, AllToAll]), params.allocated)?;
    let (mut micros, began) = (Vec::new(), Instant::now());
    let mut goes_on = [1_u8];
    while goes_on == [1] {
        let salt = (micros.len() % 64) as f32;
        input.elements().fill(ranks.rank() as f32 + salt);
        let is_root = collective == Broadcast && ranks.rank() == 0;
        let target = if is_root { &mut input } else { &mut output };
        let time = match (collective, target) {
            (Broadcast, Buffer::Heap(buffer)) => {
                timed(ranks, || ranks.broadcast(InPlace, buffer, 0).wait(PATIENCE))
            }
            (Broadcast, Buffer::Allocated(buffer)) => {
                timed(ranks, || ranks.broadcast(InPlace, &*buffer, 0).wait(PATIENCE))
            }
            _ => match (&input, &mut output) {
                (Buffer::Allocated(input), Buffer::Allocated(output)) => {
                    run(ranks, collective, input, &*output)
                }
                _ => run(ranks, collective, &*input.elements(), output.elements()),
            },
        };
        micros.push(time?.as_secs_f64() * 1e6);

        let done = micros.len();
        let has_time =
            || done < MOST_ITERATIONS && began.elapsed() < params.time.unwrap_or(DEFAULT_TIME);
        let wants_more = params
            .iterations
            .map_or_else(|| done < FEWEST_ITERATIONS || has_time(), |all| (done as u64) < all);
        goes_on = [wants_more.into()];
        ranks.broadcast(InPlace, &mut goes_on, 0).wait(PATIENCE)?;
        if !is_root {
            check(ranks, collective, output.elements(), salt, goes_on == [0])?;
        }
    }
    ranks.all_reduce(InPlace, &mut micros, ReduceOp::Max).wait(PATIENCE)?;
    Ok(micros)
}

fn run(
    ranks: &Communicator,
    collective: Collective,
    input: impl Input<f32>,
    output: impl Output<f32>,
) -> Result<Duration> {
    timed(ranks, || match collective {
        Collective::AllReduce => ranks.all_reduce(input, output, ReduceOp::Sum).wait(PATIENCE),
        Collective::ReduceScatter => {
            ranks.reduce_scatter(input, output, ReduceOp::Sum).wait(PATIENCE)
        }
        Collective::AllGather => ranks.all_gather(input, output).wait(PATIENCE),
        Collective::AllToAll => ranks.all_to_all(input, output).wait(PATIENCE),
        Collective::Broadcast => ranks.broadcast(input, output, 0).wait(PATIENCE),
    })
}

fn timed(ranks: &Communicator, call: impl FnOnce() -> rucx_ucc::Result<()>) -> Result<Duration> {
    ranks.barrier().wait(PATIENCE)?;
    let start = Instant::now();
    call()?;
    Ok(start.elapsed())
}

/// Looks at both ends of each block, or at all of it.
fn check(
    ranks: &Communicator,
    collective: Collective,
    output: &[f32],
    salt: f32,
    wholly: bool,
) -> Result<()> {
    let size = ranks.size();
    let gathers = matches!(collective, Collective::AllGather | Collective::AllToAll);
    for (sender, block) in
        output.chunks((output.len() / if gathers { size } else { 1 }).max(1)).enumerate()
    {
        let expected = match collective {
            Collective::AllReduce | Collective::ReduceScatter => {
                size as f32 * salt + (size * (size - 1) / 2) as f32
            }
            _ => sender as f32 + salt,
        };
        let stride = if wholly { 1 } else { (block.len() - 1).max(1) };
        let wrong = block.iter().step_by(stride).find(|&&element| element != expected);
        ensure!(wrong.is_none(), "rank {} got {wrong:?} where {expected} belongs", ranks.rank());
    }
    Ok(())
}
