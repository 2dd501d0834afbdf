//! Collectives of `f32` among the ranks of a launcher, timed as `bench/peers/mpi_peer.c` times MPI.
//!
//! Each iteration writes its input, as an application does, waits in a barrier, and then times one
//! call. It takes as long as its slowest rank. A size is the bytes of one block.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rucx_ucc::{
    Array, Builder, Communicator, Context, DataType, InPlace, Input, Output, ReduceOp, View,
    ViewMut,
};
use rucx_ucp::SpanMut;
use zerocopy::IntoBytes;

use super::{Measurement, Session, Sides, Test, gpu};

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

const TIMEOUT: Duration = Duration::from_secs(120);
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
    /// The GPU's memory, and a copy through which it is filled and checked.
    Gpu(SpanMut<'static>, Vec<f32>),
}

impl Buffer {
    fn new(
        ranks: &Communicator,
        count: usize,
        is_on_gpu: bool,
        is_allocated: bool,
    ) -> Result<Self> {
        Ok(if is_on_gpu {
            Self::Gpu(gpu::allocate(count * size_of::<f32>())?, vec![0.0; count])
        } else if is_allocated {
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
            Self::Heap(vector) | Self::Gpu(_, vector) => vector,
            // SAFETY: the array has no clone, and every operation on it has been waited for.
            Self::Allocated(array) => unsafe { array.as_mut_slice() },
        }
    }

    fn fill(&mut self, value: f32) -> Result<()> {
        self.elements().fill(value);
        let Self::Gpu(memory, copy) = self else { return Ok(()) };
        gpu::copy(memory.reborrow(), copy.as_bytes().into())
    }

    fn read(&mut self) -> Result<&[f32]> {
        if let Self::Gpu(memory, copy) = self {
            gpu::copy(copy.as_mut_bytes().into(), memory.as_span())?;
        }
        Ok(self.elements())
    }

    fn span(&mut self) -> SpanMut<'_> {
        match self {
            Self::Gpu(memory, _) => memory.reborrow(),
            _ => self.elements().as_mut_bytes().into(),
        }
    }
}

fn sweep(session: &mut Session, collective: Collective) -> Result<()> {
    session.params.expect_one_thread()?;
    let context = Context::new(session.restricted_config()?)?;
    if session.params.on_gpu()?.contains(&true) {
        context.set_device(gpu::device()?)?;
    }
    let ranks = Builder::new(&context).join_launcher(TIMEOUT)?;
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
    Ok(ranks.destroy(TIMEOUT)?)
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
    let on_gpu = params.on_gpu()?;
    let buffer =
        |many, is_on_gpu| Buffer::new(ranks, count * blocks(many), is_on_gpu, params.allocated);
    let mut input = buffer([ReduceScatter, AllToAll], on_gpu[0])?;
    let mut output = buffer([AllGather, AllToAll], on_gpu[1])?;
    let (mut micros, began) = (Vec::new(), Instant::now());
    let mut goes_on = [1_u8];
    while goes_on == [1] {
        let salt = (micros.len() % 64) as f32;
        input.fill(ranks.rank() as f32 + salt)?;
        let is_root = collective == Broadcast && ranks.rank() == 0;
        let target = if is_root { &mut input } else { &mut output };
        let time = match (collective, target) {
            (Broadcast, Buffer::Heap(buffer)) => {
                timed(ranks, || ranks.broadcast(InPlace, buffer, 0).wait(TIMEOUT))
            }
            (Broadcast, Buffer::Allocated(buffer)) => {
                timed(ranks, || ranks.broadcast(InPlace, &*buffer, 0).wait(TIMEOUT))
            }
            (Broadcast, Buffer::Gpu(memory, _)) => {
                let view = ViewMut::new(memory.reborrow(), DataType::F32);
                timed(ranks, || ranks.broadcast(InPlace, view, 0).wait(TIMEOUT))
            }
            _ if on_gpu.contains(&true) => {
                let input = View::new(input.span().as_span(), DataType::F32);
                run(ranks, collective, input, ViewMut::new(output.span(), DataType::F32))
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
        ranks.broadcast(InPlace, &mut goes_on, 0).wait(TIMEOUT)?;
        if !is_root {
            check(ranks, collective, output.read()?, salt, goes_on == [0])?;
        }
    }
    ranks.all_reduce(InPlace, &mut micros, ReduceOp::Max).wait(TIMEOUT)?;
    Ok(micros)
}

fn run<T>(
    ranks: &Communicator,
    collective: Collective,
    input: impl Input<T>,
    output: impl Output<T>,
) -> Result<Duration> {
    timed(ranks, || match collective {
        Collective::AllReduce => ranks.all_reduce(input, output, ReduceOp::Sum).wait(TIMEOUT),
        Collective::ReduceScatter => {
            ranks.reduce_scatter(input, output, ReduceOp::Sum).wait(TIMEOUT)
        }
        Collective::AllGather => ranks.all_gather(input, output).wait(TIMEOUT),
        Collective::AllToAll => ranks.all_to_all(input, output).wait(TIMEOUT),
        Collective::Broadcast => ranks.broadcast(input, output, 0).wait(TIMEOUT),
    })
}

fn timed(ranks: &Communicator, call: impl FnOnce() -> rucx_ucc::Result<()>) -> Result<Duration> {
    ranks.barrier().wait(TIMEOUT)?;
    let start = Instant::now();
    call()?;
    Ok(start.elapsed())
}

/// Checks both ends of each block, or all of it.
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
