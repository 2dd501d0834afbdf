//! The transfer engine's tests, which time what `bench/peers/xfer_peers.py` does: a batch, from
//! freshly drawn indices to its completion.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use rucx_ucp::SpanMut;
use rucx_ucs::config::parse_host;
use rucx_xfer::device::DeviceBuffer;
use rucx_xfer::{Engine, EngineOptions, Memory, MemoryOptions, Piece, RemoteMemory, Storage};

use super::{Measurement, Session, Test, gpu, pattern};

#[rustfmt::skip]
pub(super) const TESTS: &[Test] = &[
    Test::paired("xfer_blocks", "Transfer engine: write 512 scattered blocks of 16 KiB",
        |it| run(it, Work { is_read: false, item: 16 << 10, batch: 512, items: [1024, 1024] })),
    Test::paired("xfer_rows", "Transfer engine: read 2,048 of 131,072 rows of 656 B",
        |it| run(it, Work { is_read: true, item: 656, batch: 2048, items: [2048, 131_072] })),
    Test::paired("xfer_bulk", "Transfer engine: write 256 MiB",
        |it| run(it, Work { is_read: false, item: 256 << 20, batch: 1, items: [1, 1] })),
];

const TIMEOUT: Duration = Duration::from_secs(60);
const DEFAULT_TIME: Duration = Duration::from_millis(1500);
const FEWEST_BATCHES: usize = 5;
const SEED: u64 = 1;
/// Memory is filled and checked through a buffer of this size.
const CHUNK: usize = 64 << 10;

#[derive(Clone, Copy)]
struct Work {
    is_read: bool,
    /// The bytes of an item, a multiple of 8.
    item: usize,
    /// The items that a batch moves.
    batch: usize,
    /// The items in the client's memory, and in the server's.
    items: [usize; 2],
}

/// The items of a batch: the client's, and the server's.
type Batch = [Vec<usize>; 2];

impl Work {
    fn draw(self, rng: &mut Rng) -> Batch {
        self.items.map(|items| {
            if items == self.batch {
                return (0..items).collect();
            }
            // If the batch is half of the items, take every second one, so that no two are adjacent.
            let step = if items == 2 * self.batch { 2 } else { 1 };
            let (mut is_taken, mut chosen) = (vec![false; items / step], Vec::new());
            while chosen.len() < self.batch {
                let index = rng.usize(..is_taken.len());
                if !std::mem::replace(&mut is_taken[index], true) {
                    chosen.push(index * step);
                }
            }
            chosen
        })
    }

    /// Fails unless `destination` holds what the batch moved, and zeroes in every gap.
    fn check(self, destination: &Memory, [client, server]: &Batch) -> Result<()> {
        let (to, from) = if self.is_read { (client, server) } else { (server, client) };
        let mut origins = vec![None; destination.len() / self.item];
        to.iter().zip(from).for_each(|(&to, &from)| origins[to] = Some(from));
        let [mut found, mut expected] = [(); 2].map(|()| vec![0; CHUNK]);
        for (index, origin) in origins.into_iter().enumerate() {
            for offset in (0..self.item).step_by(CHUNK) {
                let len = CHUNK.min(self.item - offset);
                let (found, expected) = (&mut found[..len], &mut expected[..len]);
                let piece = span(destination).slice(index * self.item + offset, len)?;
                gpu::copy((&mut *found).into(), piece.as_span())?;
                match origin {
                    Some(origin) => pattern::fill(expected, origin * self.item + offset, SEED),
                    None => expected.fill(0),
                }
                ensure!(found == expected, "wrong payload: item {index}, from byte {offset} on");
            }
        }
        Ok(())
    }
}

fn run(session: &mut Session, work: Work) -> Result<()> {
    session.params.expect_one_thread()?;
    if session.is_client() && session.is_server() {
        misuse!("this test needs two processes: use --pair instead of -l");
    }
    let side = usize::from(session.is_server());
    let is_on_gpu = session.params.on_gpu()?[side];
    let mut options = EngineOptions::new().config(session.restricted_config()?).timeout(TIMEOUT);
    if is_on_gpu {
        options = options.device(gpu::device()?);
    }
    let address = SocketAddr::new(own_address(session)?, 0);
    let engine = Engine::with_options(&address.to_string(), &options)?;
    let len = work.item * work.items[side];
    let storage: Storage = if is_on_gpu {
        DeviceBuffer::from_slice(&gpu::device()?, 0, &vec![0; len])?.into()
    } else if session.params.allocated {
        engine.allocate(len)?.into()
    } else {
        vec![0; len].into()
    };
    let memory = engine.register(storage, MemoryOptions::named("items"))?;
    let is_source = work.is_read == session.is_server();
    if is_source {
        fill(&memory, Some(SEED))?;
    }
    let peer = session.exchange(engine.name().to_owned())?;
    let client = session.is_client().then(|| Client::connect(&engine, &peer, &memory, work));
    let mut client = client.transpose()?;

    // The server's own thread sleeps in `exchange` throughout; its engine does the work.
    let verify = |session: &mut Session, client: &mut Option<Client<'_>>| {
        if !is_source {
            fill(&memory, None)?;
        }
        session.exchange(())?;
        let ours = client.as_mut().map(|client| client.batch().map(|it| it.0)).transpose()?;
        let batch = session.exchange(ours.clone())?.or(ours).context("no batch was sent")?;
        if !is_source {
            work.check(&memory, &batch)?;
        }
        session.exchange(())
    };
    verify(session, &mut client)?;
    let ours = client.as_mut().map(|client| client.measure(session)).transpose()?;
    let result = session.exchange(ours.clone())?.or(ours).context("the client sent no result")?;
    verify(session, &mut client)?;
    session.report(&result);
    Ok(())
}

/// Where this side's engine listens. Only the server's is dialled, at the address by which the
/// client knows its host.
fn own_address(session: &mut Session) -> Result<IpAddr> {
    let own_host = nix::unistd::gethostname()?.to_string_lossy().into_owned();
    let other_host = session.exchange(own_host.clone())?;
    let host = match &session.server {
        Some(server) => Some(parse_host(server)?.0),
        None => Some(&*other_host).filter(|&other| session.is_client() && other != own_host),
    };
    let resolve = |host: &str| {
        let first = (host, 0).to_socket_addrs().ok().and_then(|mut all| all.next());
        first.map(|address| address.ip()).with_context(|| format!("cannot resolve {host}"))
    };
    let known_as = host.map(resolve).transpose()?;
    Ok(session.exchange(known_as)?.unwrap_or(Ipv4Addr::LOCALHOST.into()))
}

/// Writes the pattern of `seed` to `memory` or, with no seed, clears it.
fn fill(memory: &Memory, seed: Option<u64>) -> Result<()> {
    pattern::fill_span(span(memory), seed)
}

#[allow(unsafe_code, reason = "`Memory::read` and `write` take only host memory")]
fn span(memory: &Memory) -> SpanMut<'_> {
    // SAFETY: the registration keeps the memory, to which there is no reference.
    unsafe { SpanMut::from_raw_parts(memory.as_ptr(), memory.len(), memory.kind()) }
}

struct Client<'a> {
    engine: &'a Engine,
    peer: &'a str,
    local: &'a Memory,
    remote: RemoteMemory,
    work: Work,
    rng: Rng,
}

impl<'a> Client<'a> {
    fn connect(engine: &'a Engine, peer: &'a str, local: &'a Memory, work: Work) -> Result<Self> {
        engine.connect(peer, TIMEOUT)?;
        let remote = engine.find_memory(peer, "items", TIMEOUT)?;
        Ok(Self { engine, peer, local, remote, work, rng: Rng::with_seed(2) })
    }

    /// Draws a batch, and moves it. The time includes making and checking the list of pieces.
    fn batch(&mut self) -> Result<(Batch, Duration)> {
        let (batch, item) = (self.work.draw(&mut self.rng), self.work.item);
        let start = Instant::now();
        let pieces = batch[0].iter().zip(&batch[1]).map(|(here, there)| {
            Piece::new(self.local.at(here * item), self.remote.at((there * item) as u64), item)
        });
        match self.work.is_read {
            true => self.engine.read(self.peer, pieces).wait(TIMEOUT)?,
            false => self.engine.write(self.peer, pieces).wait(TIMEOUT)?,
        }
        let time = start.elapsed();
        Ok((batch, time))
    }

    fn measure(&mut self, session: &Session) -> Result<Measurement> {
        let (mut times, began) = (Vec::new(), Instant::now());
        while !session.params.is_enough(times.len(), began, FEWEST_BATCHES, DEFAULT_TIME) {
            times.push(self.batch()?.1);
        }
        let transport = self.engine.statistics(self.peer).and_then(|it| it.transport);
        let bytes = self.work.item * self.work.batch;
        Ok(Measurement::from_times(transport.unwrap_or_default(), bytes, &times))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_item_or_a_touched_gap_fails_the_check() {
        let work = Work { is_read: false, item: 16, batch: 2, items: [4, 4] };
        let (batch, mut bytes) = ([vec![2, 0], vec![0, 2]], vec![0; 64]);
        pattern::fill(&mut bytes[..16], 32, SEED);
        pattern::fill(&mut bytes[32..48], 0, SEED);
        let engine = Engine::new("127.0.0.1:0").unwrap();
        let memory = engine.register(bytes.clone(), MemoryOptions::private()).unwrap();
        for offset in [0, 16, 47, 63] {
            work.check(&memory, &batch).unwrap();
            memory.write(offset, &[!bytes[offset]]).unwrap();
            assert!(work.check(&memory, &batch).is_err(), "{offset}");
            memory.write(0, &bytes).unwrap();
        }
    }
}
