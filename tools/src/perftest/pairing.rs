//! How the two sides of a test meet and talk outside the timed part: over the bootstrap, with the
//! server as rank 0.

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::process::{Child, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use rucx_ucs::bootstrap::{Bootstrap, Launch};
use rucx_ucs::config::parse_host;
use rucx_ucs::cpus::{pin, two_separate_cores};
use rucx_ucs::{Config, Deadline, Status};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Options;
use crate::child;

const SERVER: usize = 0;
const CLIENT: usize = 1;
/// How long two sides that were started together may take to meet.
const STARTUP: Duration = Duration::from_secs(60);

/// The other side of a test.
pub(super) struct Peer {
    job: Bootstrap,
    /// The server, if this process started it.
    server: Option<Child>,
    /// The other side has reported a failure, which fails this side too.
    has_failed: bool,
}

impl Peer {
    pub(super) fn meet(options: &Options, config: &Config) -> Result<Self> {
        let mut server = None;
        let job = if options.pair {
            let name = child::job_name()?;
            let [theirs, ours] = match options.cpus[..] {
                [] => two_separate_cores()?,
                [only] => [only, only],
                [first, second, ..] => [first, second],
            };
            // Both are checked here, where a failure can be reported at once.
            pin(&[theirs])?;
            let mut command = child::command(std::env::current_exe()?);
            command.args(["perftest", "--json"]).env("RUCX_ROOT", "");
            command.envs(child::rank_settings(&name, SERVER, 2)).stdin(Stdio::null());
            pin(&[ours])?;
            command.arg(format!("-c{theirs}"));
            server = Some(command.spawn().context("cannot start the server")?);
            let mut config = config.clone().with("ROOT", "")?;
            for (setting, value) in child::rank_settings(&name, CLIENT, 2) {
                config.set(setting, value)?;
            }
            Bootstrap::from_env(&config, STARTUP)?
        } else if let Some(server) = &options.server {
            pin(&options.cpus)?;
            let addresses = resolve(server, options)?;
            Bootstrap::join_at(&addresses, CLIENT, 2, config, config.connect_timeout())
                .with_context(|| format!("cannot meet a `rucx perftest` on {server}"))?
        } else if let Some(launch) = Launch::from_env(config)?.filter(|launch| launch.size() > 1) {
            if launch.size() != 2 {
                misuse!("this test has two sides, but {} ranks were started", launch.size());
            }
            let one_each = options.cpus.get(launch.rank()..=launch.rank());
            pin(one_each.filter(|_| options.cpus.len() == 2).unwrap_or(&options.cpus))?;
            Bootstrap::from_env(config, STARTUP)?
        } else {
            pin(&options.cpus)?;
            note!("Waiting for a client on port {}...", options.port);
            let everywhere = SocketAddr::from((Ipv4Addr::UNSPECIFIED, options.port));
            Bootstrap::join_at(&[everywhere], SERVER, 2, config, Deadline::NEVER)?
        };
        Ok(Self { job, server, has_failed: false })
    }

    pub(super) fn is_client(&self) -> bool {
        self.job.rank() == CLIENT
    }

    /// Swaps values with the other side, calling `idle`, if given, until it has sent its own.
    pub(super) fn exchange<T: Serialize + DeserializeOwned>(
        &mut self,
        value: &T,
        mut idle: Option<&mut dyn FnMut() -> Result<()>>,
    ) -> Result<T> {
        // A side that has failed and left cannot be sent to, but its reason is still to be read.
        let sent = self.send(Ok(value));
        let (other, side) = self.other();
        let patience = if idle.is_some() { Duration::ZERO.into() } else { Deadline::NEVER };
        let bytes = loop {
            match (self.job.recv(other, 0, patience), &mut idle) {
                (Err(error), Some(idle)) if error.status() == Status::TimedOut => idle()?,
                (outcome, _) => break outcome.with_context(|| format!("lost the {side}"))?,
            }
            std::thread::yield_now();
        };
        let theirs = self.decode(&bytes)?;
        sent.with_context(|| format!("lost the {side}")).map(|()| theirs)
    }

    fn other(&self) -> (usize, &'static str) {
        if self.is_client() { (SERVER, "server") } else { (CLIENT, "client") }
    }

    fn send<T: Serialize>(&mut self, message: Result<&T, String>) -> Result<()> {
        Ok(self.job.send(self.other().0, 0, &serde_json::to_vec(&message)?, STARTUP)?)
    }

    fn decode<T: DeserializeOwned>(&mut self, bytes: &[u8]) -> Result<T> {
        let side = self.other().1;
        let message: Result<T, String> = serde_json::from_slice(bytes)
            .with_context(|| format!("the {side} runs another version of rucx perftest"))?;
        message.map_err(|cause| {
            self.has_failed = true;
            anyhow!("on the {side}: {}", cause.replace(char::is_control, " "))
        })
    }

    /// Tells the other side of a failure here. If it had failed first, returns its reason instead.
    pub(super) fn share_failure(&mut self, error: anyhow::Error) -> anyhow::Error {
        if self.has_failed {
            return error;
        }
        let _ = self.send::<()>(Err(crate::output::describe(&error)));
        let lost_peer = error.downcast_ref::<rucx_ucs::Error>().map(rucx_ucs::Error::status);
        if !lost_peer.is_some_and(|it| {
            it.is_peer_failure() || matches!(it, Status::NotConnected | Status::Unreachable)
        }) {
            return error;
        }
        let patience = Deadline::from(Duration::from_secs(1)).start();
        while let Ok(bytes) = self.job.recv(self.other().0, 0, patience) {
            if let (Err(theirs), true) = (self.decode::<serde_json::Value>(&bytes), self.has_failed)
            {
                return theirs;
            }
        }
        error
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        // By now the server has sent its last message, or the test has failed.
        if let Some(server) = &mut self.server {
            let _ = server.kill().and_then(|()| server.wait());
        }
    }
}

fn resolve(server: &str, options: &Options) -> Result<Vec<SocketAddr>> {
    let (host, port) = parse_host(server)?;
    let addresses = (host, port.unwrap_or(options.port)).to_socket_addrs();
    let addresses = addresses.with_context(|| format!("cannot resolve {host}"))?;
    let addresses: Vec<_> = addresses.filter(|it| it.is_ipv6() || !options.ipv6).collect();
    ensure!(!addresses.is_empty(), "{host} has no IPv6 address");
    Ok(addresses)
}
