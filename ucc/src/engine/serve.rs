//! The life of a rank: meet the others, then run one collective after another.

use std::convert::Infallible;
use std::future::poll_fn;
use std::task::Poll;

use rucx_ucp::Span;
use rucx_ucs::{Result, Status};

use super::seat::Card;
use crate::call::{Call, Collective, Layout, Signature};
use crate::desk::Desk;
use crate::desk::{Board, Member};
use crate::device::Mirror;
use crate::error::lost;
use crate::host::Host;
use crate::memory::{Sink, is_on_host};
use crate::network::{Network, Topology};
use crate::reduce::{InstructionSet, Reducer};

/// Up to this many ranks, each connects to all others at the start and sees any death for itself.
/// In a larger job a rank starts with its host and the ranks 2^k away, which pass the news on.
const FULL_MESH: usize = 64;

struct Protocols<'a> {
    desk: &'a Desk,
    host: Host<'a>,
    network: Network<'a>,
    instructions: InstructionSet,
}

pub(super) async fn serve(desk: &Desk, cards: Vec<Card>) -> Result<Infallible> {
    let mut protocols = Protocols {
        desk,
        host: Host::alone(desk),
        network: Network::new(desk, Topology::new(0..desk.size)),
        instructions: InstructionSet::best(),
    };
    Box::pin(protocols.meet(cards)).await?;
    let mut mirrors = <[Mirror; 2]>::default();
    let mut finished = 0;
    loop {
        desk.is_busy.set(false);
        let (call, layout) = poll_fn(|_| desk.next.take().map_or(Poll::Pending, Poll::Ready)).await;
        if let Some(layout) = layout {
            protocols.all_to_all_v(call, &layout).await?;
        } else if is_on_host(call.input) && is_on_host(call.output.span()) {
            protocols.run(call).await?;
        } else {
            Box::pin(protocols.run_mirrored(call, &mut mirrors)).await?;
        }
        match call.signature.collective {
            Collective::Suspend => {
                protocols.host.free_staging();
                protocols.network.free_scratch();
                mirrors = Default::default();
            }
            Collective::Resume => protocols.host.allocate_staging()?,
            _ => {}
        }
        finished += 1;
        desk.board.set_finished(finished);
    }
}

impl Protocols<'_> {
    #[inline]
    async fn run(&mut self, call: Call<'_>) -> Result<()> {
        let Signature { collective, data_type, op, .. } = call.signature;
        let reducer = collective
            .reduces()
            .then(|| Reducer::new(self.instructions, data_type, op, self.desk.size));
        if self.network.topology.hosts() == 1 {
            self.host.run(call, reducer.as_ref()).await
        } else {
            self.network.run(&mut self.host, call, reducer.as_ref()).await
        }
    }

    async fn run_mirrored(&mut self, call: Call<'_>, [from, to]: &mut [Mirror; 2]) -> Result<()> {
        let input = from.fetch(self.desk, call.input).await?;
        let output = to.stand_in(self.desk, call.output)?;
        self.run(Call { input, output, ..call }).await?;
        to.store(self.desk, call.output).await
    }

    async fn all_to_all_v(&mut self, call: Call<'_>, layout: &Layout) -> Result<()> {
        self.run(Call { input: Sink::empty().span(), output: Sink::empty(), ..call }).await?;
        self.network.all_to_all_v(call, layout).await
    }

    /// Connects, and finds out which ranks share memory. Until then each counts as a host.
    async fn meet(&mut self, cards: Vec<Card>) -> Result<()> {
        let (desk, me, size) = (self.desk, self.desk.rank, self.desk.size);
        let is_near = |rank: usize| cards[rank].place == cards[me].place;
        let is_watched = |rank: usize| {
            let distance = rank.abs_diff(me);
            size <= FULL_MESH
                || is_near(rank)
                || distance.is_power_of_two()
                || (size - distance).is_power_of_two()
        };
        let watched = Vec::from_iter((0..size).filter(|&rank| rank != me && is_watched(rank)));
        watched.iter().try_for_each(|&rank| desk.fabric().connect(rank).map(drop))?;
        for &rank in &watched {
            desk.ask(rank, |fabric| Ok(fabric.is_connected(rank)?.then_some(()))).await?;
        }

        let near = Vec::from_iter((0..size).filter(|&rank| is_near(rank)));
        let mut members = Vec::new();
        for &rank in &near {
            let board = match rank == me {
                true => Ok(desk.board.clone()),
                false => desk.map(rank, &cards[rank].board).await.and_then(Board::new),
            };
            match board {
                Ok(board) => members.push(Member { rank, board }),
                Err(error) if error.status() == Status::Unsupported => {
                    rucx_ucs::log!(debug, rank, %error, "a rank on this host shares no memory");
                }
                Err(error) => return Err(lost(rank, error)),
            }
        }

        let (mine, mut has_mapped_all) = ([u8::from(members.len() == near.len())], vec![0; size]);
        let signature = Signature { count: 1, ..Signature::of(Collective::AllGather) };
        self.run(Call {
            signature,
            input: Span::from(&mine),
            output: Sink::from(&mut has_mapped_all[..]),
        })
        .await?;
        // The others relay this rank's answer too, and may have changed it.
        has_mapped_all[me] = mine[0];
        self.network.topology = Topology::new(lowest_on_host(&cards, &has_mapped_all));
        let neighbours = self.network.topology.neighbours(me);
        members.retain(|member| neighbours.contains(&member.rank));
        let (hosts, instructions) = (self.network.topology.hosts(), self.instructions.name);
        rucx_ucs::log!(debug, rank = me, size, hosts, instructions, "the communicator is up");
        desk.members.replace(members.clone());
        self.host.join(members);
        Ok(())
    }
}

/// The ranks of one place are a host if each has mapped all the others, and a host each if not.
fn lowest_on_host(cards: &[Card], has_mapped_all: &[u8]) -> Vec<usize> {
    let mut places = std::collections::HashMap::new();
    for (rank, card) in cards.iter().enumerate() {
        places.entry(&card.place).or_insert((rank, true)).1 &= has_mapped_all[rank] != 0;
    }
    let lowest = |(rank, card): (usize, &Card)| match places[&card.place] {
        (lowest, true) => lowest,
        _ => rank,
    };
    cards.iter().enumerate().map(lowest).collect()
}
