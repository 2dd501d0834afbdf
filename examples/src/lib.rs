//! What the examples share: their two flags, and starting the other processes.

#[cfg(doctest)]
mod manual;

use std::process::{Command, ExitCode};
use std::time::Duration;

use clap::Parser;
use rucx_ucs::bootstrap::{Bootstrap, Launch};
use rucx_ucs::config::canonical_transport;
use rucx_ucs::{Config, Error, Result, Status};

/// How long an example waits for any one step.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// An example of rucx. It starts its own peers, unless a launcher has started its ranks.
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
    let options = Options::parse();
    exit_code(start(&options, 2, |job| {
        check(job.size() <= 2, "this example takes two ranks")?;
        example(&options, job)
    }))
}

/// Runs `example` on each rank of the launcher's job, or else in `size` processes of its own.
pub fn run_job(size: usize, example: fn(&Options, &mut Bootstrap) -> Result<()>) -> ExitCode {
    let options = Options::parse();
    exit_code(start(&options, size, |job| example(&options, job)))
}

fn exit_code(outcome: Result<bool>) -> ExitCode {
    match outcome {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn start(
    options: &Options,
    size: usize,
    example: impl Fn(&mut Bootstrap) -> Result<()>,
) -> Result<bool> {
    let mut config = Config::from_env()?;
    rucx_ucs::log_to_stderr(config.log_level());
    let mut peers = Vec::new();
    if Launch::from_env(&config)?.is_none() {
        let name = format!("{:x}", u128::from_le_bytes(rucx_ucs::wire::random()?));
        let is_alone = options.transport.as_deref().and_then(canonical_transport) == Some("self");
        let size = if is_alone { 1 } else { size };
        config = config.with("JOB", &name)?.with("RANK", 0)?.with("SIZE", size)?;
        for rank in 1..size {
            let started = std::env::current_exe().and_then(|program| {
                let place = [("RUCX_RANK", rank.to_string()), ("RUCX_SIZE", size.to_string())];
                let mut peer = Command::new(program);
                peer.args(std::env::args_os().skip(1)).env("RUCX_JOB", &name).envs(place).spawn()
            });
            peers.push(started.map_err(|error| Error::os("start a peer", error))?);
        }
    }
    let outcome = Bootstrap::from_env(&config, PATIENCE).and_then(|mut job| example(&mut job));
    let mut all_succeeded = true;
    for mut peer in peers {
        if outcome.is_err() {
            let _ = peer.kill();
        }
        all_succeeded &=
            peer.wait().map_err(|error| Error::os("wait for a peer", error))?.success();
    }
    outcome.map(|()| all_succeeded)
}

/// Gives `bytes` to the other rank, and returns the other rank's.
pub fn swap(job: &mut Bootstrap, bytes: &[u8]) -> Result<Vec<u8>> {
    let other = (job.rank() + 1) % job.size();
    Ok(job.all_gather(bytes, PATIENCE)?.swap_remove(other))
}

/// Fails with `problem` unless `condition` holds.
pub fn check(condition: bool, problem: &'static str) -> Result<()> {
    if condition { Ok(()) } else { Err(Error::new(Status::IoError, problem)) }
}
