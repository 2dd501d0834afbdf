//! A communicator that runs random collectives. After a failure, the ranks that are left go on.

use std::thread;

use rucx_testkit::{Rng, pattern};
use rucx_ucc::{Builder, Communicator, Deadline, Group, ReduceOp, Result, UniqueId};

use super::payload;
use super::task::{Purpose, Task};
use crate::protocol::{Event, Work, now};

/// The most communicators of one job.
const GENERATIONS: u64 = 3;

pub(super) fn run(task: &Task<'_>) -> Result<()> {
    let (context, assignment) = (task.node.worker.context(), &task.assignment);
    let id = if assignment.rank == 0 {
        let id = UniqueId::create(context.config())?;
        task.report(Event::Address(id.to_bytes().into()));
        id
    } else {
        UniqueId::from_bytes(&task.first_members_address()?)?
    };
    let mut communicator = task.call("join", || {
        Builder::new(&context).join(
            &id,
            assignment.rank,
            assignment.members.len(),
            context.config().connect_timeout(),
        )
    })?;
    task.report(Event::Connected);
    for generation in 0..GENERATIONS {
        if generation > 0 {
            communicator = task.call("shrink", || communicator.shrink(&[], Deadline::NEVER))?;
            task.count_work(Work::Shrinks, 1, 0, transports(&communicator));
        }
        if task.check(run_generation(task, &communicator, generation)).is_some() {
            return task.call("destroy", || communicator.destroy(Deadline::NEVER));
        }
    }
    Ok(())
}

fn transports(communicator: &Communicator) -> &'static str {
    match communicator.local_ranks().len() {
        local if local == communicator.size() => "shm",
        1 => "tcp",
        _ => "shm+tcp",
    }
}

/// Every rank draws the same numbers, and so makes the same calls.
fn run_generation(task: &Task<'_>, communicator: &Communicator, generation: u64) -> Result<()> {
    let mut rng = Rng::with_seed(task.seed(Purpose::Collective, 0, generation));
    let (rank, size) = (communicator.rank(), communicator.size());
    for _ in 0..rng.u32(1..100) {
        // One rank is late, and the others wait for it in the call.
        let (straggler, pause) = (rng.usize(..size), payload::pause(&mut rng) / 2);
        let aborts = rng.u16(..400) == 0;
        if rank == straggler {
            thread::sleep(pause);
            if aborts {
                task.report(Event::Quitting(now()));
                communicator.abort();
            }
        }
        let round = Round::draw(communicator, &mut rng);
        let bytes = task.call("a collective", || round.run())?;
        task.count_work(Work::Collectives, 1, bytes, transports(communicator));
    }
    Ok(())
}

struct Round<'a> {
    communicator: &'a Communicator,
    choice: u8,
    seed: u64,
    root: usize,
    /// The elements in one rank's block.
    count: usize,
}

impl<'a> Round<'a> {
    fn draw(communicator: &'a Communicator, rng: &mut Rng) -> Self {
        let (choice, seed, root) = (rng.u8(..12), rng.u64(..), rng.usize(..communicator.size()));
        let count = payload::len(seed) / size_of::<u64>() / rng.usize(1..=communicator.size());
        Self { communicator, choice, seed, root, count }
    }

    /// Element `index` of `rank`'s input.
    fn value(&self, rank: usize, index: usize) -> u64 {
        u64::from_le_bytes(pattern::word(self.seed.wrapping_add(rank as u64), index))
    }

    fn sum(&self, index: usize) -> u64 {
        (0..self.communicator.size()).fold(0, |sum, rank| sum.wrapping_add(self.value(rank, index)))
    }

    /// Runs the collective, checks its output, and returns the bytes in that.
    fn run(&self) -> Result<usize> {
        let (&Self { communicator: c, count, root, .. }, never) = (self, Deadline::NEVER);
        let (rank, size, sum) = (c.rank(), c.size(), ReduceOp::Sum);
        let input = |len| Vec::from_iter((0..len).map(|index| self.value(rank, index)));
        let (whole, at_root) = (count * size, |len| if rank == root { len } else { 0 });
        let gathered = |index| self.value(index / count, index % count);
        match self.choice {
            0 => self.expect(
                count,
                |i| self.sum(i),
                |out| c.all_reduce(input(count), out, sum).wait(never),
            ),
            1 => self.expect(
                count,
                |i| self.value(root, i),
                |out| c.broadcast(input(count), out, root).wait(never),
            ),
            2 => self.expect(
                at_root(count),
                |i| self.sum(i),
                |out| c.reduce(input(count), out, sum, root).wait(never),
            ),
            3 => self.expect(whole, gathered, |out| c.all_gather(input(count), out).wait(never)),
            4 => self.expect(at_root(whole), gathered, |out| {
                c.gather(input(count), out, root).wait(never)
            }),
            5 => {
                let mine = |index| self.sum(rank * count + index);
                self.expect(count, mine, |out| c.reduce_scatter(input(whole), out, sum).wait(never))
            }
            6 => {
                let mine = |index| self.value(root, rank * count + index);
                self.expect(count, mine, |out| {
                    c.scatter(input(at_root(whole)), out, root).wait(never)
                })
            }
            7 => {
                let mine = |index| self.value(index / count, rank * count + index % count);
                self.expect(whole, mine, |out| c.all_to_all(input(whole), out).wait(never))
            }
            8 => {
                let (from, to) = ((rank + size - root) % size, (rank + root) % size);
                let pass_on = |out: &mut [u64]| {
                    let mut ring = Group::new();
                    ring.add(c.send(input(count), to)).add(c.recv(out, from));
                    ring.wait(never)
                };
                self.expect(count, |index| self.value(from, index), pass_on)
            }
            9 | 10 => self.expect(
                count,
                |i| self.sum(i),
                |out| self.sum_in_allocations(&input(count), out),
            ),
            _ => c.barrier().wait(never).map(|()| 0),
        }
    }

    /// An all-reduce in memory that the ranks of a host map, as a request that the progress thread
    /// drives.
    fn sum_in_allocations(&self, input: &[u64], output: &mut [u64]) -> Result<()> {
        let c = self.communicator;
        let (from, to) = (c.allocate(input.len())?, c.allocate(input.len())?);
        from.write(0, input)?;
        let request = c.all_reduce(from, to.clone(), ReduceOp::Sum).start();
        request.wait(Deadline::NEVER).0?;
        to.read(0, output)
    }

    fn expect(
        &self,
        len: usize,
        expected: impl Fn(usize) -> u64,
        collective: impl FnOnce(&mut [u64]) -> Result<()>,
    ) -> Result<usize> {
        let mut output = vec![0; len];
        collective(&mut output)?;
        let wrong = (0..len).find(|&index| output[index] != expected(index));
        assert_eq!(wrong, None, "a wrong element among {len}, from collective {}", self.choice);
        Ok(size_of_val(&output[..]))
    }
}
