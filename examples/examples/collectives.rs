//! Every call of the collectives library, on four ranks or on as many as a launcher starts:
//!
//! ```sh
//! cargo run --release --example collectives
//! rucx run -n 4 target/release/examples/collectives
//! mpirun -n 4 target/release/examples/collectives
//! torchrun --nproc-per-node 4 --no-python target/release/examples/collectives
//! ```

use std::process::ExitCode;
use std::sync::mpsc;

use rucx_examples::{Options, PATIENCE, check, run_job};
use rucx_ucc::{
    Builder, Communicator, Context, ErrorClass, Group, InPlace, ReduceOp, Result, Staging,
    UniqueId, bf16, ranks_to_blame,
};
use rucx_ucs::bootstrap::Bootstrap;

fn main() -> ExitCode {
    run_job(4, tour)
}

fn tour(options: &Options, job: &mut Bootstrap) -> Result<()> {
    // With no flags to apply, `Communicator::from_env(PATIENCE)` is all that a program needs.
    let builder = Builder::new(&Context::new(options.config()?)?);
    let world = builder.join_bootstrap(job, PATIENCE)?;
    let step = |name: &str, outcome: Result<()>| {
        outcome.inspect(|()| {
            if world.rank() == 0 {
                println!("{name}: ok");
            }
        })
    };
    let (version, size, device) = (rucx_ucc::version(), world.size(), world.device());
    step(&format!("version {version}, {size} ranks, device {device:?}"), Ok(()))?;
    step("reductions", reductions(&world))?;
    step("moving data", moving_data(&world))?;
    step("groups and requests", groups_and_requests(&world))?;
    step("tagged messages", tagged_messages(&world))?;
    step("memory", memory(&world))?;
    step("other communicators", other_communicators(&world, &builder))?;
    step("failure", failure(&world))?;
    world.finalize(PATIENCE)?;
    world.destroy(PATIENCE)
}

fn reductions(world: &Communicator) -> Result<()> {
    let (rank, size) = (world.rank(), world.size());
    let mut gradients = vec![bf16::from_f32(2.0 * rank as f32); 100_000];
    world.all_reduce(InPlace, &mut gradients, ReduceOp::Average).wait(PATIENCE)?;
    check(
        gradients.iter().all(|&mean| mean == bf16::from_f32((size - 1) as f32)),
        "wrong average",
    )?;

    let mut greatest = [0];
    world.reduce(&[rank as u64], &mut greatest, ReduceOp::Max, 0).wait(PATIENCE)?;
    check(rank != 0 || greatest == [size as u64 - 1], "wrong maximum")?;

    let mut ranks_seen = [1_u64 << (rank % 64)];
    world.all_reduce(InPlace, &mut ranks_seen, ReduceOp::BitOr).wait(PATIENCE)?;
    check(ranks_seen[0].count_ones() as usize == size.min(64), "wrong bits")?;

    // Rank `r` gets `r` of the sums.
    let (counts, mut sums) = (Vec::from_iter(0..size), vec![0; rank]);
    let ones = vec![1_u32; counts.iter().sum()];
    world.reduce_scatter_v(&ones, &mut sums, &counts, ReduceOp::Sum).wait(PATIENCE)?;
    let mut all = vec![0; ones.len()];
    world.all_gather_v(&sums, &mut all, &counts).wait(PATIENCE)?;
    check(all == vec![size as u32; ones.len()], "wrong uneven sums")?;

    let (blocks, mut share) = (Vec::from_iter(0..size as i32), [0]);
    world.reduce_scatter(&blocks, &mut share, ReduceOp::Sum).wait(PATIENCE)?;
    check(share == [(rank * size) as i32], "wrong share of the sum")
}

fn moving_data(world: &Communicator) -> Result<()> {
    let (rank, size) = (world.rank(), world.size());
    let (ranks, mut own) = (Vec::from_iter(0..size as u32), [0]);
    world.scatter(&ranks, &mut own, 0).wait(PATIENCE)?;
    let mut gathered = vec![0; size];
    world.gather(&own, &mut gathered, 0).wait(PATIENCE)?;
    world.broadcast(InPlace, &mut gathered, 0).wait(PATIENCE)?;
    check(gathered == ranks, "scatter, gather and broadcast lost something")?;

    let (mut all, mut transposed) = (vec![0; size], vec![0; size]);
    world.all_gather(&own, &mut all).wait(PATIENCE)?;
    world.all_to_all(&all, &mut transposed).wait(PATIENCE)?;
    check(transposed == vec![rank as u32; size], "all-gather or all-to-all is wrong")?;

    // Rank `r` gets `r` elements from each rank.
    let sent = Vec::from_iter((0..size).map(|to| 0..to));
    let received = Vec::from_iter((0..size).map(|from| from * rank..(from + 1) * rank));
    let mut pieces = vec![0; size * rank];
    world.all_to_all_v(&ranks, &sent, &mut pieces, &received).wait(PATIENCE)?;
    check(pieces == ranks[..rank].repeat(size), "all-to-all-v is wrong")?;
    world.barrier().wait(PATIENCE)
}

fn groups_and_requests(world: &Communicator) -> Result<()> {
    let (rank, size) = (world.rank(), world.size());
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    // Everybody sends first. Outside a group, messages of this size would deadlock.
    let (outgoing, mut incoming) = (vec![rank as f64; 1 << 18], vec![0.0; 1 << 18]);
    let (mut ring, mut inner) = (Group::new(), Group::new());
    inner.add(world.recv(&mut incoming, previous));
    ring.add(world.send(&outgoing, next)).nest(inner);
    ring.wait(PATIENCE)?;
    check(incoming.iter().all(|&from| from == previous as f64), "the ring is wrong")?;

    // A request owns its buffers, and runs while this thread does something else.
    let request = world.all_reduce(vec![1_u32; 1000], vec![0; 1000], ReduceOp::Sum).start();
    let (result, (_, sums)) = request.wait(PATIENCE);
    result?;
    check(sums == [size as u32; 1000], "the request is wrong")?;

    // A callback gets the result and the buffers, on whichever thread completes the request.
    let (sender, ended) = mpsc::channel();
    world.barrier().start().then(move |result| drop(sender.send(result)));
    check(matches!(ended.recv_timeout(PATIENCE), Ok(Ok(()))), "the callback is wrong")?;
    world.async_error()
}

/// Tagged messages are not ordered with collectives, so a pending receive blocks nothing.
fn tagged_messages(world: &Communicator) -> Result<()> {
    const GREETING: u64 = 7;
    let (rank, size) = (world.rank(), world.size());
    let receive = world.recv_tagged(vec![0_u8; 64], None, GREETING).start();
    world.barrier().wait(PATIENCE)?;
    world.send_tagged(b"hello", (rank + 1) % size, GREETING).wait(PATIENCE)?;
    let (received, bytes) = receive.wait(PATIENCE);
    let received = received?;
    check(received.rank == (rank + size - 1) % size, "wrong sender")?;
    check(&bytes[..received.count] == b"hello", "wrong greeting")
}

fn memory(world: &Communicator) -> Result<()> {
    const COUNT: usize = 1 << 16;
    let sums = vec![world.size() as f32; COUNT];

    // Ranks on one host read allocated memory in place.
    let allocated = world.allocate::<f32>(COUNT)?;
    allocated.write(0, &vec![1.0; COUNT])?;
    let window = world.register_window(&allocated, PATIENCE)?;
    let staged = world.staged_buffer::<f32>(Staging::Receive, COUNT)?;
    world.all_reduce(&*window, &staged, ReduceOp::Sum).wait(PATIENCE)?;
    check(staged.to_vec()? == sums, "wrong sum from a window")?;
    drop((world.deregister_window(window, PATIENCE)?, allocated, staged));

    world.suspend(PATIENCE)?;
    world.resume(PATIENCE)?;

    // An RDMA adapter uses registered memory without a copy.
    let registered = world.register(vec![1.0_f32; COUNT])?;
    world.all_reduce(InPlace, &registered, ReduceOp::Sum).wait(PATIENCE)?;
    check(registered.deregister()? == sums, "wrong sum in a registered buffer")
}

fn other_communicators(world: &Communicator, builder: &Builder) -> Result<()> {
    let (rank, size) = (world.rank(), world.size());
    let half = world.split(Some(rank as u32 % 2), 0, PATIENCE)?;
    check(half.is_some_and(|half| half.rank() == rank / 2), "wrong rank after the split")?;

    // NCCL's way: one rank makes an id, and the application distributes it.
    let mut id = [0; UniqueId::LEN];
    if rank == 0 {
        id = UniqueId::create(world.context().config())?.to_bytes();
    }
    world.broadcast(InPlace, &mut id, 0).wait(PATIENCE)?;
    builder
        .join(&UniqueId::from_bytes(&id)?, size - 1 - rank, size, PATIENCE)?
        .destroy(PATIENCE)?;

    // Several ranks in one process, which one thread drives with a group.
    let (local, mut numbers) = (builder.all_in_process(size.min(2), PATIENCE)?, [[3_i8], [3]]);
    let mut all = Group::new();
    for (communicator, number) in local.iter().zip(&mut numbers) {
        all.add(communicator.all_reduce(InPlace, number, ReduceOp::Product));
    }
    all.wait(PATIENCE)?;
    check(numbers[0] == [3_i8.pow(local.len() as u32)], "wrong product")
}

/// The last rank gives up, and the others go on without it.
fn failure(world: &Communicator) -> Result<()> {
    let (doomed, last) = (world.shrink(&[], PATIENCE)?, world.size() - 1);
    world.barrier().wait(PATIENCE)?;
    if world.rank() == last {
        doomed.abort();
    } else {
        let error = doomed.barrier().wait(PATIENCE).err().or(doomed.last_error());
        let Some(error) = error else { return check(false, "the barrier did not fail") };
        if world.rank() == 0 {
            println!("as planned, a {}: {error}", ErrorClass::of(&error).as_str());
        }
        let survivors = doomed.shrink(ranks_to_blame(&error), PATIENCE)?;
        check(survivors.size() == last, "wrong number of survivors")?;
        survivors.barrier().wait(PATIENCE)?;
    }
    world.barrier().wait(PATIENCE)
}
