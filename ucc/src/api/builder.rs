//! The ways of forming a communicator.

use std::thread;

use rucx_ucp::Context;
use rucx_ucs::bootstrap::{Bootstrap, MAX_RANKS, UniqueId};
use rucx_ucs::{Deadline, Error, Result};

use super::Communicator;
use crate::engine::Resources;
use crate::error::{ErrorClass, invalid_argument};
use crate::worker::Worker;

/// Makes [`Communicator`]s. Each way of joining returns once all ranks are connected.
///
/// The communicators that are made with one [`Context`], or split or shrunk from those, share their
/// connections and one progress thread.
#[derive(Clone, Debug)]
pub struct Builder {
    context: Context,
    devices: Vec<u16>,
}

impl Builder {
    /// Uses the settings, the memory and the device back end of `context`.
    pub fn new(context: &Context) -> Self {
        Self { context: context.clone(), devices: Vec::new() }
    }

    /// Gives rank `r` the accelerator `ordinals[r % ordinals.len()]`. It then refuses buffers on
    /// any other. Host memory always works.
    #[must_use]
    pub fn devices(self, ordinals: impl IntoIterator<Item = u16>) -> Self {
        Self { devices: ordinals.into_iter().collect(), ..self }
    }

    /// Joins as `rank` of `size`. One process [creates](UniqueId::create) the id and hands it to all.
    pub fn join(
        &self,
        id: &UniqueId,
        rank: usize,
        size: usize,
        deadline: impl Into<Deadline>,
    ) -> Result<Communicator> {
        check_member(rank, size)?;
        let deadline = deadline.into().start();
        self.join_bootstrap(
            &mut Bootstrap::join(id, rank, size, self.context.config(), deadline)?,
            deadline,
        )
    }

    /// Joins the job that `rucx run`, `mpirun`, `srun` or `torchrun` started this process in.
    pub fn join_launcher(&self, deadline: impl Into<Deadline>) -> Result<Communicator> {
        let deadline = deadline.into().start();
        self.join_bootstrap(&mut Bootstrap::from_env(self.context.config(), deadline)?, deadline)
    }

    /// Joins the ranks of a bootstrap, which is not needed afterwards.
    pub fn join_bootstrap(
        &self,
        job: &mut Bootstrap,
        deadline: impl Into<Deadline>,
    ) -> Result<Communicator> {
        let (deadline, worker) = (deadline.into().start(), Worker::reserve(&self.context)?);
        let resources = Resources::new(&worker)?;
        let addresses = job.all_gather(&resources.address(), deadline)?;
        // Every rank has chosen its worker by now.
        drop(worker);
        self.assemble(resources, job.rank(), &addresses, deadline)
    }

    /// Makes all `size` ranks in this process. Drive them from a thread each, or with a
    /// [`Group`](crate::Group) or requests from one.
    pub fn all_in_process(
        &self,
        size: usize,
        deadline: impl Into<Deadline>,
    ) -> Result<Vec<Communicator>> {
        check_member(0, size)?;
        let deadline = deadline.into().start();
        let workers =
            (0..size).map(|_| Worker::reserve(&self.context)).collect::<Result<Vec<_>>>()?;
        let all_resources = workers
            .into_iter()
            .map(|worker| Resources::new(&worker))
            .collect::<Result<Vec<_>>>()?;
        let addresses = &Vec::from_iter(all_resources.iter().map(Resources::address));
        let outcomes: Vec<Result<_>> = thread::scope(|scope| {
            let start = |(rank, resources)| {
                let meeting = thread::Builder::new().spawn_scoped(scope, move || {
                    self.assemble(resources, rank, addresses, deadline)
                });
                meeting.map_err(|error| Error::os("start a thread", error))
            };
            let meetings = Vec::from_iter(all_resources.into_iter().enumerate().map(start));
            meetings
                .into_iter()
                .map(|meeting| {
                    meeting?.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
                })
                .collect()
        });
        // A rank's own failure says more than what the others saw of it.
        let errors = outcomes.iter().filter_map(|outcome| outcome.as_ref().err());
        match errors.min_by_key(|error| ErrorClass::of(error) == ErrorClass::Remote) {
            Some(cause) => Err(cause.clone()),
            None => outcomes.into_iter().collect(),
        }
    }

    fn assemble(
        &self,
        resources: Resources,
        rank: usize,
        addresses: &[Vec<u8>],
        deadline: Deadline,
    ) -> Result<Communicator> {
        let device = rank.checked_rem(self.devices.len()).map(|index| self.devices[index]);
        Communicator::assemble(&self.context, resources, (rank, device), addresses, deadline)
    }
}

impl Communicator {
    /// Joins the job that `rucx run`, `mpirun`, `srun` or `torchrun` started this process in, with
    /// the settings of the environment. A [`Builder`] has the other ways.
    pub fn from_env(deadline: impl Into<Deadline>) -> Result<Self> {
        Builder::new(&Context::from_env()?).join_launcher(deadline)
    }
}

fn check_member(rank: usize, size: usize) -> Result<()> {
    if rank < size && size <= MAX_RANKS {
        return Ok(());
    }
    Err(invalid_argument(format!(
        "there is no rank {rank} of {size}; a communicator has 1 to {MAX_RANKS} ranks"
    )))
}
