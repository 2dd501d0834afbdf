//! What the examples share: their two flags, and starting the other process.

use std::process::{Command, ExitCode};
use std::time::Duration;

use clap::Parser;
use rucx_ucs::bootstrap::{Bootstrap, Launch};
use rucx_ucs::{Config, Error, Result, Status};

/// How long an example waits for any one step.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// An example of rucx. It starts its own peer, unless a launcher has started two ranks of it.
#[derive(Debug, Parser)]
pub struct Options {
    /// The transport, such as shm, tcp, rc or ud
    #[arg(long, value_name = "NAME")]
    pub transport: Option<String>,

    /// The device, such as memory, eth0 or mlx5_0:1
    #[arg(long, value_name = "NAME")]
    pub device: Option<String>,
}

impl Options {
    /// The environment's settings, narrowed to the transport and device that were asked for.
    pub fn config(&self) -> Result<Config> {
        let mut config = Config::from_env()?;
        if let Some(transport) = &self.transport {
            config.set("TLS", transport)?;
        }
        if let Some(device) = self.device.as_ref().filter(|&device| device != "memory") {
            config.set("NET_DEVICES", device)?;
        }
        Ok(config)
    }
}

/// Runs `example` as ranks 0 and 1 of a job, in two processes, and succeeds if both do.
///
/// `self` reaches only its own worker, so for that transport the job has one rank.
pub fn run_pair(example: fn(&Options, &mut Bootstrap) -> Result<()>) -> ExitCode {
    match start(&Options::parse(), example) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn start(options: &Options, example: fn(&Options, &mut Bootstrap) -> Result<()>) -> Result<bool> {
    let mut config = Config::from_env()?;
    rucx_ucs::log_to_stderr(config.log_level());
    let mut peer = None;
    if Launch::from_env(&config)?.is_none() {
        let name = format!("{:x}", u128::from_le_bytes(rucx_ucs::wire::random()?));
        let is_alone =
            options.transport.as_deref().and_then(rucx_ucs::canonical_transport) == Some("self");
        config =
            config.with("JOB", &name)?.with("RANK", 0)?.with("SIZE", 2 - u32::from(is_alone))?;
        if !is_alone {
            let started = std::env::current_exe().and_then(|program| {
                let settings = [("RUCX_JOB", &*name), ("RUCX_RANK", "1"), ("RUCX_SIZE", "2")];
                Command::new(program).args(std::env::args_os().skip(1)).envs(settings).spawn()
            });
            peer = Some(started.map_err(|error| Error::os("start the peer", error))?);
        }
    }
    let outcome = Bootstrap::from_env(&config, PATIENCE).and_then(|mut job| {
        check(job.size() <= 2, "this example takes two ranks")?;
        example(options, &mut job)
    });
    let Some(mut peer) = peer else { return outcome.map(|()| true) };
    if outcome.is_err() {
        let _ = peer.kill();
    }
    let status = peer.wait().map_err(|error| Error::os("wait for the peer", error))?;
    outcome.map(|()| status.success())
}

/// Gives `bytes` to the other rank, and returns the other rank's.
pub fn swap(job: &mut Bootstrap, bytes: &[u8]) -> Result<Vec<u8>> {
    let other = (job.rank() + 1) % job.size();
    Ok(job.all_gather(bytes, PATIENCE)?.swap_remove(other as usize))
}

/// Fails with `problem` unless `condition` holds.
pub fn check(condition: bool, problem: &'static str) -> Result<()> {
    if condition { Ok(()) } else { Err(Error::new(Status::IoError, problem)) }
}
