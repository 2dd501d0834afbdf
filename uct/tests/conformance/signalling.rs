//! Writing data and then a flag, as GPU collectives do. The three checks follow MSCCL++'s
//! InfiniBand tests: two ranks, which know of each other only through the bootstrap.

use std::sync::atomic::Ordering::Acquire;
use std::time::{Duration, Instant};

use rucx_testkit::{group, patience, rdma, until};
use rucx_ucs::bootstrap::{Bootstrap, UniqueId};
use rucx_uct::*;

use crate::harness::{Case, Side};
use crate::immediates::next_immediate;

crate::group!(signalling:
    signalled_writes_complete_one_by_one,
    signalled_increments_all_count,
    a_receiver_that_sees_the_flag_sees_the_data,
);

const WORDS: usize = 65_536;
/// The flag is the word after the data.
const FLAG: usize = 8 * WORDS;
/// Several signal periods, and no more than Intel's adapters take.
const QUEUE_DEPTH: u32 = 4000;
const SIGNAL_PERIOD: u64 = 1024;

/// One of two ranks. Rank 0 writes to rank 1.
struct Rank {
    side: Side,
    bootstrap: Bootstrap,
    /// The key to the other rank's target.
    key: RemoteKey,
}

fn on_two_ranks(case: Case<'_>, role: impl Fn(&mut Rank) + Copy) {
    group(2, case.spec.to_owned(), move |mut member, spec| {
        let config = Config::default();
        let id = (member.rank == 0).then(|| UniqueId::create(&config).unwrap().to_bytes().to_vec());
        let id = UniqueId::from_bytes(member.all_gather(&id)[0].as_ref().unwrap()).unwrap();
        let mut bootstrap = Bootstrap::join(&id, member.rank, 2, &config, patience()).unwrap();
        let mut exchange = |ours: &[u8]| {
            bootstrap.all_gather(ours, patience()).unwrap().swap_remove(1 - member.rank)
        };

        let mut side = Side::open(Case::new(&spec), member.rank);
        let key = RemoteKey::from_bytes(&exchange(&side.expose_target(FLAG + 8))).unwrap();
        let endpoint = *side.endpoint.insert(side.core.create_endpoint(side.interface).unwrap());
        let theirs = exchange(&side.core.endpoint_address(endpoint).unwrap().to_bytes());
        let options = ConnectOptions::new().queue_depth(QUEUE_DEPTH);
        side.core
            .connect_to_endpoint(endpoint, &EndpointAddress::from_bytes(&theirs).unwrap(), &options)
            .unwrap();

        let mut rank = Rank { side, bootstrap, key };
        role(&mut rank);
        rank.tell(u64::MAX);
        assert_eq!(rank.hear(), u64::MAX);
    });
}

impl Rank {
    fn is_sender(&self) -> bool {
        self.bootstrap.rank() == 0
    }

    fn tell(&mut self, value: u64) {
        self.bootstrap
            .send(1 - self.bootstrap.rank(), 0, &value.to_le_bytes(), patience())
            .unwrap();
    }

    /// Waits for the other rank's word, making progress for the transports that need it.
    fn hear(&mut self) -> u64 {
        let (from, mut heard) = (1 - self.bootstrap.rank(), None);
        until("the other rank", || {
            self.side.progress();
            heard = match self.bootstrap.recv(from, 0, Duration::ZERO) {
                Err(error) if error.status() == Status::TimedOut => None,
                outcome => Some(outcome.unwrap()),
            };
            heard.is_some()
        });
        u64::from_le_bytes(heard.unwrap()[..].try_into().unwrap())
    }

    fn word(&self, offset: usize) -> u64 {
        self.side.target().atomic_u64(offset).unwrap().load(Acquire)
    }

    /// Runs `operation` for 1, 2, … `count` and flushes, then tells the receiver.
    fn repeat(
        &mut self,
        what: &str,
        count: u64,
        mut operation: impl FnMut(&mut Side, &RemoteKey, u64),
    ) {
        let start = Instant::now();
        (1..=count).for_each(|round| operation(&mut self.side, &self.key, round));
        self.side.flush().unwrap();
        println!(
            "{}: {:.2?} per {what}",
            rucx_testkit::test_name(),
            start.elapsed() / count as u32
        );
        self.side.send(crate::harness::Form::Short, 0, 0);
    }

    /// Serves the sender until its [`repeat`](Self::repeat) is over.
    fn await_repeat(&mut self) {
        self.side.wait_long("the sender", |side| !side.log.messages.is_empty());
    }
}

fn signals() -> u64 {
    rdma::rounds(100_000, 2 * SIGNAL_PERIOD)
}

pub(crate) fn signalled_writes_complete_one_by_one(case: Case<'_>) {
    on_two_ranks(case, |rank| {
        if !rank.is_sender() {
            rank.await_repeat();
            return assert_eq!(rank.word(0), signals());
        }
        let source = rank.side.operand(0, 8);
        rank.repeat("write", signals(), |side, key, round| {
            source.write(0, &round.to_ne_bytes()).unwrap();
            // SAFETY: `perform` waits for the completion.
            side.perform(|core, to, token| unsafe {
                core.put_zcopy(to, &[source.span()], key, 0, None, Some(token))
            })
            .unwrap();
        });
    });
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Flag {
    Atomic,
    Immediate,
}

impl Flag {
    fn offered(side: &Side) -> impl Iterator<Item = Self> + use<> {
        let atomic = side.attributes.atomics64.contains(AtomicOps::ADD).then_some(Self::Atomic);
        atomic.into_iter().chain(side.has(Capabilities::PUT_IMMEDIATE).then_some(Self::Immediate))
    }

    fn raise(
        self,
        core: &mut Core,
        to: EndpointId,
        key: &RemoteKey,
        round: u64,
        token: Option<u64>,
    ) -> Result<Posted> {
        match self {
            Self::Atomic => core.atomic(to, AtomicOp::Add(1), Width::U64, key, FLAG as u64, token),
            // SAFETY: the operation has no buffer.
            Self::Immediate => unsafe {
                core.put_zcopy(to, &[], key, 0, Some(round as u32), token)
            },
        }
    }
}

pub(crate) fn signalled_increments_all_count(case: Case<'_>) {
    on_two_ranks(case, |rank| {
        // Without atomics, signalling goes by immediate.
        let flag = Flag::offered(&rank.side).next().unwrap();
        if rank.is_sender() {
            return rank.repeat("signal", signals(), |side, key, round| {
                let old = side
                    .perform(|core, to, token| flag.raise(core, to, key, round, Some(token)))
                    .unwrap();
                assert!(flag == Flag::Immediate || old == round - 1);
            });
        }
        rank.await_repeat();
        assert_eq!(rank.word(FLAG) + rank.side.log.immediates.len() as u64, signals());
    });
}

pub(crate) fn a_receiver_that_sees_the_flag_sees_the_data(case: Case<'_>) {
    on_two_ranks(case, |rank| {
        let (rounds, mut first) = (rdma::rounds(10_000_u64, 72), 0);
        for flag in Flag::offered(&rank.side) {
            for round in first + 1..=first + rounds {
                let block = round.to_ne_bytes().repeat(BLOCK / 8);
                if rank.is_sender() {
                    write_round(rank, flag, round, &block)
                } else {
                    read_round(rank, flag, round, &block)
                }
            }
            first += rounds;
        }
        if rank.is_sender() {
            rank.side.flush().unwrap();
        }
    });
}

/// The data is written and compared this many bytes at a time.
const BLOCK: usize = 16 << 10;

fn write_round(rank: &mut Rank, flag: Flag, round: u64, block: &[u8]) {
    let (source, key, side) =
        (rank.side.target().slice(0, FLAG).unwrap(), &rank.key, &mut rank.side);
    (0..FLAG).step_by(BLOCK).for_each(|offset| source.write(offset, block).unwrap());
    // SAFETY: the source stays as it is until the receiver has said that it has all of it.
    let write = |core: &mut Core, to, token| unsafe {
        core.put_zcopy(to, &[source.span()], key, 0, None, token)
    };
    let signalled = round
        .is_multiple_of(rdma::rounds(SIGNAL_PERIOD, 64))
        .then(|| side.post(|core, to, token| write(core, to, Some(token))).unwrap());
    if signalled.is_none() {
        let _ = side.retry(|core, to| write(core, to, None)).unwrap();
    }
    let _ = side.retry(|core, to| flag.raise(core, to, key, round, None)).unwrap();
    signalled.map(|token| side.complete(token).unwrap());
    assert_eq!(rank.hear(), round);
}

fn read_round(rank: &mut Rank, flag: Flag, round: u64, block: &[u8]) {
    match flag {
        Flag::Immediate => assert_eq!(next_immediate(&mut rank.side), round as u32),
        Flag::Atomic => until("the flag", || {
            rank.side.progress();
            rank.word(FLAG) == round
        }),
    }
    assert_eq!(rank.word(FLAG - 8), round, "the last word");
    let mut found = vec![0; BLOCK];
    for offset in (0..FLAG).step_by(BLOCK).rev() {
        rank.side.target().read(offset, &mut found).unwrap();
        assert!(found == block, "round {round}: stale data in the block at {offset}");
    }
    rank.tell(round);
}
