//! `rucx-gpu-all-reduce`: an all-reduce of `f32` between two ranks, as processes and as threads, on
//! two GPUs or else on one.
//!
//! Memory from a pool has no IPC handle, and so goes through a bounce buffer. The contenders take
//! turns. Threads that share a GPU use no stream, since one's kernel could queue behind the other's.
#![allow(unsafe_code)]

use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, ptr, thread};

use anyhow::{Result, ensure};
use rucx_sys::cuda as sys;
use rucx_ucc::{
    Builder, Communicator, Context, DataType, MemoryKind, ReduceOp, SpanMut, UniqueId, View,
    ViewMut,
};
use rucx_ucp::device::Cuda;

const PATIENCE: Duration = Duration::from_secs(60);
const ROUNDS: usize = 21;
/// Gives the second process the unique id.
const ID: &str = "GPU_ALL_REDUCE_ID";
/// The name, whether the memory is from a pool, and whether the operation is on a stream.
const CONTENDERS: [(&str, bool, bool); 4] = [
    ("IPC", false, false),
    ("bounced", true, false),
    ("IPC, on a stream", false, true),
    ("bounced, on a stream", true, true),
];

fn main() -> Result<()> {
    Cuda::new()?;
    let context = Context::from_env()?;
    let builder = Builder::new(&context);
    if let Ok(id) = env::var(ID) {
        let bytes = id.split(' ').map(str::parse).collect::<Result<Vec<u8>, _>>()?;
        return measure(
            &builder.join(&UniqueId::from_bytes(&bytes)?, 1, 2, PATIENCE)?,
            "processes",
        );
    }
    let id = UniqueId::create(context.config())?;
    let text = Vec::from_iter(id.to_bytes().iter().map(u8::to_string)).join(" ");
    let mut child = Command::new(env::current_exe()?).env(ID, text).spawn()?;
    measure(&builder.join(&id, 0, 2, PATIENCE)?, "processes")?;
    ensure!(child.wait()?.success(), "the second rank has failed");
    let ranks = builder.all_in_process(2, PATIENCE)?;
    thread::scope(|scope| {
        let second = scope.spawn(|| measure(&ranks[1], "threads"));
        measure(&ranks[0], "threads").and(second.join().expect("the second rank has panicked"))
    })
}

fn measure(communicator: &Communicator, ranks: &str) -> Result<()> {
    let ordinal = (communicator.rank() % Cuda::new()?.count()) as u16;
    let (gpu, mut stream) = (sys::Context::retain(ordinal)?, ptr::null_mut());
    // SAFETY: the context is retained, and the result goes to a writable variable.
    unsafe {
        sys::cuCtxPushCurrent_v2(gpu.raw())?;
        sys::cuStreamCreate(&mut stream, sys::CU_STREAM_NON_BLOCKING)?;
    }
    let may_use_stream = ranks != "threads" || Cuda::new()?.count() > 1;
    let contenders = Vec::from_iter(
        CONTENDERS.into_iter().filter(|&(.., is_on_stream)| may_use_stream || !is_on_stream),
    );
    for len in [1 << 20, 256 << 20] {
        let numbers = Vec::from_iter((0..len / 4).map(|index| (index % 1021) as f32));
        let [plain, pooled] = [false, true].map(|is_pooled| upload(&numbers, is_pooled, stream));
        let (starts, mut times) = ([plain?, pooled?], CONTENDERS.map(|_| Vec::new()));
        for _ in 0..ROUNDS {
            for (&(_, is_pooled, is_on_stream), times) in contenders.iter().zip(&mut times) {
                let [input, output] = [0, len].map(|offset| {
                    let start = ptr::without_provenance_mut(
                        starts[usize::from(is_pooled)] as usize + offset,
                    );
                    // SAFETY: it is one half of an allocation that is never freed.
                    unsafe { SpanMut::from_raw_parts(start, len, MemoryKind::Device(ordinal)) }
                });
                let (input, output) = (
                    View::new(input.as_span(), DataType::F32),
                    ViewMut::new(output, DataType::F32),
                );
                let sum = communicator.all_reduce(input, output, ReduceOp::Sum);
                communicator.barrier().wait(PATIENCE)?;
                let start = Instant::now();
                if is_on_stream {
                    // SAFETY: the stream is never destroyed.
                    let request = unsafe { sum.on_stream(stream) }.start();
                    // The request first, since only that wait has a deadline.
                    request.wait(PATIENCE).0?;
                    // SAFETY: as above.
                    unsafe { sys::cuStreamSynchronize(stream) }?;
                } else {
                    sum.wait(PATIENCE)?;
                }
                times.push(start.elapsed());
            }
        }
        for start in starts {
            let mut sums = vec![0.0_f32; numbers.len()];
            // SAFETY: both have this length.
            unsafe {
                sys::cuMemcpy(sums.as_mut_ptr().expose_provenance() as u64, start + len as u64, len)
            }?;
            assert!(sums.iter().zip(&numbers).all(|(&sum, number)| sum == 2.0 * number));
        }
        for ((name, ..), mut times) in
            contenders.iter().zip(times).filter(|_| communicator.rank() == 0)
        {
            times.sort_unstable();
            println!("{ranks:9} {:3} MiB  {name:20} {:>10.1?}", len >> 20, times[ROUNDS / 2]);
        }
    }
    Ok(communicator.barrier().wait(PATIENCE)?)
}

/// `numbers` on the GPU, followed by as much room again.
fn upload(numbers: &[f32], is_pooled: bool, stream: sys::CUstream) -> Result<u64> {
    let (mut start, len) = (0, size_of_val(numbers));
    // SAFETY: the result goes to a writable variable, and the copy ends before this returns.
    unsafe {
        match is_pooled {
            true => sys::cuMemAllocAsync(&mut start, 2 * len, stream)?,
            false => sys::cuMemAlloc_v2(&mut start, 2 * len)?,
        }
        sys::cuMemcpyAsync(start, numbers.as_ptr().expose_provenance() as u64, len, stream)?;
        sys::cuStreamSynchronize(stream)?;
    }
    Ok(start)
}
