//! Tagged messages as an application sends them, among the ranks of a launcher.
//!
//! Each message has a buffer of its own from the heap. All of it is written before the send, and
//! read and checked after the receive.

mod flow;

use std::time::Duration;

use anyhow::{Result, anyhow};
use rucx_ucp::{Address, Context, Endpoint, Mode, Worker};
use rucx_ucs::bootstrap::Bootstrap;
use rucx_ucs::mode::Storable;

use self::flow::{Flow, Idle};
use super::{Meter, Session, Shape, Sides, Test};

macro_rules! tests {
    ($($name:literal $traffic:ident $about:literal;)*) => {
        pub(super) const TESTS: &[Test] = &[$(Test {
            name: $name,
            about: concat!("Tags, written and read: ", $about),
            sides: Sides::Own,
            run: |session| run(session, Traffic::$traffic),
        }),*];
    };
}

tests! {
    "traffic_lat" PingPong "latency, under `rucx run -n 2`";
    "traffic_wakeup" Sleeping "latency when each wait sleeps, under `rucx run -n 2`";
    "traffic_duplex" Duplex "both directions at once, under `rucx run -n 2`";
    "traffic_bw" Incast "from -T threads of each rank to rank 0, under `rucx run -n N`";
}

const TIMEOUT: Duration = Duration::from_secs(120);
const DEFAULT_TIME: Duration = Duration::from_millis(300);
const FEWEST_ITERATIONS: u64 = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Traffic {
    PingPong,
    Sleeping,
    Duplex,
    Incast,
}

/// What every rank agrees on.
#[derive(Clone, Copy)]
struct Plan {
    traffic: Traffic,
    rank: usize,
    ranks: usize,
    /// On each rank but the first.
    threads: usize,
    idle: Idle,
}

fn run(session: &mut Session, traffic: Traffic) -> Result<()> {
    let config = session.restricted_config()?;
    let mut job = Bootstrap::from_env(&config, TIMEOUT)?;
    let (rank, ranks) = (job.rank(), job.size());
    if traffic != Traffic::Incast {
        session.params.expect_one_thread()?;
    }
    if ranks < 2 || ranks > 2 && traffic != Traffic::Incast {
        misuse!("this test cannot have {ranks} ranks; start it with `rucx run -n 2`");
    }
    if session.params.sizes().iter().any(|size| size.bytes() < 8 || size.bytes() % 8 != 0) {
        misuse!("this test's sizes are multiples of 8, from 8 on");
    }
    let threads = session.params.threads.map_or(1, usize::from);
    let has_room = (ranks - 1) * threads < rucx_ucs::cpus::allowed()?.len();
    if let Some(&cpu) = session.cpus.get(rank).filter(|_| has_room && threads == 1) {
        rucx_ucs::cpus::pin(&[cpu])?;
    }
    let idle = match traffic {
        Traffic::Sleeping => Idle::Sleep,
        _ if has_room => Idle::Spin,
        _ => Idle::Yield,
    };
    let (plan, context) = (Plan { traffic, rank, ranks, threads, idle }, Context::new(config)?);
    if rank == 0 || threads == 1 {
        return plan.sweep(session, &mut job, &context.worker()?, |flows, count, meter| {
            plan.run_round(&mut flows[0], count, meter)
        });
    }
    plan.sweep(session, &mut job, &context.shared_worker()?, |flows, count, _| {
        std::thread::scope(|scope| {
            let senders = flows.iter_mut().map(|flow| scope.spawn(move || flow.send_all(count)));
            let mut senders = Vec::from_iter(senders).into_iter();
            senders.try_for_each(|it| it.join().map_err(|_| anyhow!("a sender panicked"))?)
        })
    })
}

impl Plan {
    /// Connects rank 0 with each other rank, and times each size.
    fn sweep<M: Mode>(
        self,
        session: &mut Session,
        job: &mut Bootstrap,
        worker: &Worker<M>,
        round: impl Fn(&mut [Flow<'_, M>], u64, &mut Meter<'_>) -> Result<()>,
    ) -> Result<()>
    where
        Vec<u64>: Storable<M>,
    {
        let addresses = job.all_gather(&worker.address().to_bytes(), TIMEOUT)?;
        let peers = if self.rank == 0 { &addresses[1..] } else { &addresses[..1] };
        let connect = |address: &Vec<u8>| worker.connect(&Address::from_bytes(address)?);
        let peers: Vec<Endpoint<M>> = peers.iter().map(connect).collect::<Result<_, _>>()?;
        for bytes in session.params.sizes().iter().map(|size| size.bytes()) {
            let numbers = match self.rank {
                0 => 0..1,
                rank => (rank - 1) * self.threads..rank * self.threads,
            };
            let flow = |number| Flow::new(&peers, number, self.senders(), bytes, self.idle);
            let mut flows: Vec<_> = numbers.map(flow).collect::<Result<_>>()?;
            if self.rank == 0 {
                self.drive_rounds(session, &mut flows, bytes, &round)?;
                continue;
            }
            while let count @ 1.. = flows[0].await_count()? {
                round(&mut flows, count, &mut Meter::new(count, Shape::Stream, bytes, None))?;
                flows[0].send_count(count)?;
            }
        }
        Ok(job.barrier(TIMEOUT)?)
    }

    /// Tells the others how long each round is. Rounds grow until the message rate is known, and then one
    /// is timed.
    fn drive_rounds<M: Mode>(
        self,
        session: &mut Session,
        flows: &mut [Flow<'_, M>],
        bytes: usize,
        round: impl Fn(&mut [Flow<'_, M>], u64, &mut Meter<'_>) -> Result<()>,
    ) -> Result<()>
    where
        Vec<u64>: Storable<M>,
    {
        let budget = session.params.time.unwrap_or(DEFAULT_TIME).as_secs_f64();
        // An iteration of these moves two messages.
        let shape = if self.traffic == Traffic::Incast { Shape::Stream } else { Shape::PingPong };
        let mut timed = |count| -> Result<_> {
            let mut meter = Meter::new(count, shape, bytes, None);
            let start = std::time::Instant::now();
            flows[0].send_count(count)?;
            round(flows, count, &mut meter)?;
            (1..self.ranks).try_for_each(|_| flows[0].await_count().map(drop))?;
            Ok((start.elapsed().as_secs_f64(), meter.measurement()))
        };
        // The first round also connects.
        let (mut count, mut seconds) = (timed(1).map(|_| 2)?, timed(2)?.0);
        while session.params.iterations.is_none() && seconds < budget / 12.0 {
            count *= 4;
            seconds = timed(count)?.0;
        }
        let fitting = ((count as f64 * budget / seconds) as u64).max(FEWEST_ITERATIONS);
        let mut result = timed(session.params.iterations.unwrap_or(fitting))?.1;
        flows[0].send_count(0)?;
        result.transport = flows[0].transport()?.into();
        session.report(&result.with("ranks", self.ranks));
        Ok(())
    }

    fn senders(self) -> usize {
        (self.ranks - 1) * self.threads
    }

    /// One rank's part in a round of `count` messages from each sender.
    fn run_round<M: Mode>(
        self,
        flow: &mut Flow<'_, M>,
        count: u64,
        meter: &mut Meter<'_>,
    ) -> Result<()>
    where
        Vec<u64>: Storable<M>,
    {
        match self.traffic {
            Traffic::PingPong | Traffic::Sleeping => (0..count).try_for_each(|_| {
                flow.receive()?;
                if self.rank == 0 {
                    flow.send()?;
                    flow.finish_receives()?;
                } else {
                    flow.finish_receives()?;
                    flow.send()?;
                }
                meter.tick();
                anyhow::Ok(())
            })?,
            Traffic::Duplex => (0..count).try_for_each(|_| {
                flow.receive().and_then(|()| flow.send()).map(|()| meter.tick())
            })?,
            Traffic::Incast if self.rank == 0 => (0..count * self.senders() as u64)
                .try_for_each(|_| flow.receive().map(|()| meter.tick()))?,
            Traffic::Incast => flow.send_all(count)?,
        }
        flow.finish_receives()?;
        flow.finish_sends()
    }
}
