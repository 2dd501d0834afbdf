//! Two transfer engines that write to each other at the same time, as in HIXL's two-engine sample.
//!
//! Each writes 512 pieces of 16 KiB from its device buffer to the other's host buffer. Nobody calls
//! progress: each engine has a thread of its own. Build with `--features cuda` to use GPUs.

use std::process::ExitCode;
use std::sync::Arc;

use clap::Parser;
use rucx_examples::{PATIENCE, check};
use rucx_xfer::device::{Device, DeviceBuffer};
use rucx_xfer::{
    Engine, EngineOptions, Error, Memory, MemoryOptions, Piece, Protocol, Request, Result, Storage,
};

const NAMES: [&str; 2] = ["127.0.0.1:16000", "127.0.0.1:16001"];
const FILLS: [u8; 2] = [0xAA, 0xBB];
const PIECES: usize = 512;
const PIECE: usize = 16 << 10;

/// Two transfer engines in one process that write to each other.
#[derive(Parser)]
struct Options {
    /// The protocols to allow: shm, tcp, roce:host, roce:device. The default is all
    #[arg(long, alias = "transport", value_name = "A,B")]
    protocol: Option<String>,
    /// The GPU of each engine. One number serves both
    #[arg(long, value_name = "0,2", value_delimiter = ',', default_value = "0")]
    device: Vec<u16>,
    /// 0 is HIXL's legacy set-up, which is valid only with roce:device
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(0..=1))]
    version: u8,
}

struct Side {
    engine: Engine,
    source: Memory,
    destination: Memory,
}

fn main() -> ExitCode {
    run(&Options::parse())
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn run(options: &Options) -> Result<()> {
    let protocols = options.protocol.as_deref().map(Protocol::parse_list).transpose()?;
    check(
        options.version == 1 || protocols.as_deref() == Some(&[Protocol::RoceDevice]),
        "--version=0 needs --protocol=roce:device",
    )?;
    check(options.device.len() <= 2, "--device takes one or two GPUs")?;
    let gpu = find_gpu().inspect_err(|why| println!("the source is host memory: {why}")).ok();

    let open = |index: usize| {
        let (mut settings, bytes) = (EngineOptions::new(), vec![FILLS[index]; PIECES * PIECE]);
        if let Some(protocols) = &protocols {
            settings = settings.protocols(protocols.clone());
        }
        let source: Storage = match &gpu {
            Some(gpu) => {
                settings = settings.device(gpu.clone());
                let ordinal = options.device[index % options.device.len()];
                println!("the source of {} is on GPU {ordinal}", NAMES[index]);
                DeviceBuffer::from_slice(gpu, ordinal, &bytes)?.into()
            }
            None => bytes.into(),
        };
        let engine = Engine::with_options(NAMES[index], &settings)?;
        let source = engine.register(source, MemoryOptions::named("device"))?;
        let destination = engine.register(vec![0; PIECES * PIECE], MemoryOptions::named("host"))?;
        Ok::<_, Error>(Side { engine, source, destination })
    };
    let sides = [open(0)?, open(1)?];

    on_both(&sides, |side, peer| side.engine.start_connect(peer, PATIENCE))?;
    on_both(&sides, |side, peer| {
        let remote = side.engine.find_memory(peer, "host", PATIENCE)?;
        let piece = |index| {
            Piece::new(side.source.at(index * PIECE), remote.at((index * PIECE) as u64), PIECE)
        };
        side.engine.write(peer, (0..PIECES).map(piece)).start()
    })?;
    for (index, side) in sides.iter().enumerate() {
        let (peer, fill) = (NAMES[1 - index], FILLS[1 - index]);
        check(side.destination.to_vec()? == vec![fill; PIECES * PIECE], "the wrong bytes arrived")?;
        let transport = side
            .engine
            .statistics(peer)
            .and_then(|statistics| statistics.transport)
            .unwrap_or("nothing");
        println!("{} has 8 MiB of {fill:#X} from {peer}, over {transport}", NAMES[index]);
    }
    on_both(&sides, |side, peer| side.engine.start_disconnect(peer, PATIENCE))?;

    for Side { engine, source, destination } in sides {
        source.deregister()?;
        destination.deregister()?;
        drop(engine);
    }
    Ok(())
}

/// Starts a request on each side, and waits until both have ended.
fn on_both(sides: &[Side; 2], start: impl Fn(&Side, &str) -> Result<Request>) -> Result<()> {
    let requests = [start(&sides[0], NAMES[1])?, start(&sides[1], NAMES[0])?];
    requests.into_iter().try_for_each(|request| request.wait(PATIENCE))
}

fn find_gpu() -> Result<Arc<dyn Device>> {
    #[cfg(feature = "cuda")]
    return Ok(Arc::new(rucx_xfer::device::Cuda::new()?));
    #[cfg(not(feature = "cuda"))]
    Err(Error::new(rucx_xfer::Status::NoDevice, "this was built without the feature `cuda`"))
}
