//! A rank's main task: wire-up, and then one collective after another.

use std::convert::Infallible;
use std::future::poll_fn;
use std::task::Poll;

use rucx_ucp::Span;
use rucx_ucs::{Error, Result, Status};

use super::resources::RankAddress;
use crate::call::{Call, Collective, Signature};
use crate::error::{lost, name_ranks};
use crate::host::Host;
use crate::local::{ControlBlock, LocalRank, Neighbour};
use crate::memory::WritableSpan;
use crate::network::{Network, Topology};
use crate::reduce::{InstructionSet, Reducer};
use crate::{DataType, ReduceOp};

/// Up to this many ranks, each connects to all others at the start and sees any death for itself.
/// In a larger job a rank starts with its host and the ranks 2^k away, which relay any failure.
const FULL_MESH: usize = 64;

/// The most connections that a rank is making at a time.
const DIALS_IN_FLIGHT: usize = 16;

pub(super) struct Protocols<'a> {
    pub(super) local: &'a LocalRank,
    host: Host<'a>,
    pub(super) network: Network<'a>,
    instructions: InstructionSet,
    /// Programs repeat a reduction, and choosing its kernels costs more than a short one does.
    last_reducer: Option<((DataType, ReduceOp), Reducer)>,
}

pub(super) async fn serve(local: &LocalRank, addresses: Vec<RankAddress>) -> Result<Infallible> {
    let mut protocols = Protocols {
        local,
        host: Host::alone(local),
        network: Network::new(local, Topology::new(0..local.size)),
        instructions: InstructionSet::best(),
        last_reducer: None,
    };
    Box::pin(protocols.wire_up(addresses)).await?;
    let mut finished = 0;
    loop {
        local.is_busy.set(false);
        let (call, layout) =
            poll_fn(|_| local.next.take().map_or(Poll::Pending, Poll::Ready)).await;
        if let Some(layout) = layout {
            Box::pin(protocols.run_uneven(call, &layout)).await?;
        } else if call.is_on_host() {
            protocols.run(&call).await?;
        } else {
            Box::pin(protocols.run_on_device(call)).await?;
        }
        match call.signature.collective {
            Collective::Suspend => {
                protocols.host.free_staging();
                protocols.network.free_scratch();
                local.accelerator.free_staging();
            }
            Collective::Resume => protocols.host.allocate_staging()?,
            _ => {}
        }
        finished += 1;
        local.control.set_finished(finished);
    }
}

impl Protocols<'_> {
    #[inline]
    fn reducer(&mut self, call: &Call<'_>) -> Option<Reducer> {
        let Signature { collective, data_type, op, .. } = call.signature;
        if !collective.reduces() {
            return None;
        }
        self.last_reducer.take_if(|(key, _)| *key != (data_type, op));
        let new =
            || ((data_type, op), Reducer::new(self.instructions, data_type, op, self.local.size));
        Some(self.last_reducer.get_or_insert_with(new).1)
    }

    #[inline]
    pub(super) async fn run(&mut self, call: &Call<'_>) -> Result<()> {
        let reducer = self.reducer(call);
        if self.network.topology.hosts() == 1 {
            self.host.run(call, reducer.as_ref()).await
        } else {
            self.network.run(&mut self.host, *call, reducer.as_ref()).await
        }
    }

    pub(super) async fn run_on_device(&mut self, call: Call<'_>) -> Result<()> {
        let reducer = self.reducer(&call);
        self.local.accelerator.prepare(&self.local.context, &call)?;
        if self.network.topology.hosts() == 1 {
            self.host.run_on_device(call, reducer.as_ref()).await
        } else {
            self.network.run_on_device(&mut self.host, call, reducer.as_ref()).await
        }
    }

    /// Connects, and finds out which ranks share memory. Until then each counts as a host.
    async fn wire_up(&mut self, addresses: Vec<RankAddress>) -> Result<()> {
        let (local, me, size) = (self.local, self.local.rank, self.local.size);
        let is_near = |rank: usize| addresses[rank].is_near(&addresses[me]);
        let is_watched = |rank: usize| {
            let distance = rank.abs_diff(me);
            size <= FULL_MESH
                || is_near(rank)
                || distance.is_power_of_two()
                || (size - distance).is_power_of_two()
        };
        // Each rank starts with the next one, so that not all dial the same one at once.
        let watched = Vec::from_iter((me + 1..size).chain(0..me).filter(|&rank| is_watched(rank)));
        for ranks in watched.chunks(DIALS_IN_FLIGHT) {
            ranks.iter().try_for_each(|&rank| local.p2p().connect(rank).map(drop))?;
            for &rank in ranks {
                local.poll_for(rank, |p2p| Ok(p2p.is_connected(rank)?.then_some(()))).await?;
            }
        }

        let near = Vec::from_iter((0..size).filter(|&rank| is_near(rank)));
        let (mut members, mut refusal) = (Vec::new(), None);
        for &rank in &near {
            let (key, offset) = &addresses[rank].control;
            let control = match rank == me {
                true => Ok(local.control.clone()),
                false => local
                    .map(rank, key)
                    .await
                    .and_then(|slab| ControlBlock::new(slab.slice(*offset, ControlBlock::LEN)?)),
            };
            match control {
                Ok(control) => {
                    let is_same_user = rank == me || local.p2p().is_same_user(rank);
                    members.push(Neighbour { rank, control, is_same_user });
                }
                Err(error) if error.status() == Status::Unsupported => {
                    refusal.get_or_insert(error.context(format_args!("cannot map rank {rank}")));
                }
                Err(error) => return Err(lost(rank, error)),
            }
        }

        let (mine, mut has_mapped_all) = ([u8::from(members.len() == near.len())], vec![0; size]);
        let signature = Signature { count: 1, ..Signature::of(Collective::AllGather) };
        self.run(&Call {
            signature,
            input: Span::from(&mine),
            output: WritableSpan::from(&mut has_mapped_all[..]),
        })
        .await?;
        // The others relay this rank's answer too, and may have changed it.
        has_mapped_all[me] = mine[0];
        self.network.topology = Topology::new(lowest_on_host(&addresses, &has_mapped_all));
        let neighbours = self.network.topology.neighbours(me);
        members.retain(|member| neighbours.contains(&member.rank));
        if let Some((ranks, cause)) = fall_back(&addresses, &has_mapped_all, me, refusal)
            && local.p2p().client().worker().is_first_warning()
        {
            let ranks = name_ranks(&ranks);
            rucx_ucs::log!(
                warn,
                "{ranks} run on one host but do not all share memory, so collectives are slower \
                 and floating-point results can differ in their last bits: {cause}"
            );
        }
        let (hosts, instructions) = (self.network.topology.hosts(), self.instructions.name);
        rucx_ucs::log!(debug, rank = me, size, hosts, instructions, "the communicator is up");
        local.members.replace(members.clone());
        self.host.join(members);
        Ok(())
    }
}

/// For each rank, the lowest rank that it shares memory with. The ranks of one machine count as a host
/// only if each has mapped all the others.
fn lowest_on_host(addresses: &[RankAddress], has_mapped_all: &[u8]) -> Vec<usize> {
    let mut places = std::collections::HashMap::new();
    for (rank, address) in addresses.iter().enumerate() {
        places.entry(address.place()).or_insert((rank, true)).1 &= has_mapped_all[rank] != 0;
    }
    let lowest = |(rank, address): (usize, &RankAddress)| match places[&address.place()] {
        (lowest, true) if address.place().is_some() => lowest,
        _ => rank,
    };
    addresses.iter().enumerate().map(lowest).collect()
}

/// The ranks of this host that were meant to share memory, and why they do not. It is `None` except on
/// the first rank that is at fault, which knows the cause.
fn fall_back(
    addresses: &[RankAddress],
    has_mapped_all: &[u8],
    me: usize,
    refusal: Option<Error>,
) -> Option<(Vec<usize>, String)> {
    let is_meant = |&rank: &usize| {
        addresses[rank].allows_shm && addresses[rank].host.is_same(addresses[me].host)
    };
    let ranks = Vec::from_iter((0..addresses.len()).filter(is_meant));
    let is_at_fault =
        |&&rank: &&usize| addresses[rank].place().is_none() || has_mapped_all[rank] == 0;
    let unshareable = || format!("rank {me} cannot allocate shared memory; `rucx doctor` says why");
    (ranks.len() > 1 && ranks.iter().find(is_at_fault) == Some(&me))
        .then(|| (ranks, refusal.map_or_else(unshareable, |error| error.to_string())))
}
