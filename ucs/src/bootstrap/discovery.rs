//! Where rank 0 listens, and how the other ranks find it.
//!
//! Nothing reserves a port that the user did not name, so a short series of ports is used: rank 0
//! takes the first free one, and the others try them all. The handshake checks the job's name.

use std::future::poll_fn;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::Mutex;
use std::task::Poll;
use std::time::{Duration, Instant};

use crate::config::is_loopback_name;
use crate::net::{
    self, Authenticated, Credentials, DeviceChoice, DialTarget, Failures, Io, ListenSocket,
};
use crate::{Config, Error, Result, Status};

const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// The pause before trying again a port that another program holds. Rank 0 may still get it.
const FOREIGN_PORT_PAUSE: Duration = Duration::from_secs(2);
/// How long rank 0 probes a busy port to learn whether a root of the same job holds it.
const PROBE_TIME: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct RootLocation {
    pub(super) place: RootEndpoint,
    pub(super) job: String,
}

#[derive(Debug)]
pub(super) enum RootEndpoint {
    /// An abstract Unix socket.
    Unix(u64),
    /// One port, at any of these addresses.
    Addresses(Vec<SocketAddr>),
    /// Any of these ports of a host, whose name need not resolve yet.
    Host { name: String, ports: Vec<u16> },
}

impl RootLocation {
    /// The addresses of each port.
    pub(super) fn targets(&self, config: &Config) -> Result<Vec<Vec<DialTarget>>> {
        let devices = DeviceChoice::for_control(config);
        let target =
            |remote| devices.as_ref().map_or(DialTarget::from(remote), |it| it.target(remote));
        Ok(match &self.place {
            &RootEndpoint::Unix(name) => vec![vec![DialTarget::Unix(name)]],
            RootEndpoint::Addresses(addresses) => {
                vec![addresses.iter().copied().map(target).collect()]
            }
            RootEndpoint::Host { name, ports } => {
                let addresses = resolve(name)?;
                let at = |port| addresses.iter().map(move |&it| target(with_port(it, port)));
                ports.iter().map(|&port| at(port).collect()).collect()
            }
        })
    }

    /// Opens rank 0's socket. It listens on every interface unless the address is explicitly
    /// loopback. So the host's name need not resolve, and may resolve to loopback on this host
    /// alone.
    pub(super) fn listen(
        &self,
        credentials: &Credentials,
        config: &Config,
    ) -> Result<ListenSocket> {
        let (loopback, ports) = match &self.place {
            &RootEndpoint::Unix(name) => return ListenSocket::unix(name),
            RootEndpoint::Addresses(addresses) => {
                let is_loopback = addresses.iter().all(|address| address.ip().is_loopback());
                let port = addresses.first().map(SocketAddr::port);
                (is_loopback.then(|| addresses.clone()), Vec::from_iter(port))
            }
            RootEndpoint::Host { name, ports } => {
                let is_loopback =
                    name.parse().map_or(is_loopback_name(name), |ip: IpAddr| ip.is_loopback());
                (is_loopback.then(|| resolve(name)).transpose()?, ports.clone())
            }
        };
        let mut outcome = Err(Error::new(Status::InvalidParam, "the root has no address"));
        for &port in &ports {
            outcome = listen_on(loopback.as_deref(), port, credentials, config);
            let is_busy = outcome.as_ref().is_err_and(|error| error.status() == Status::Busy);
            // Stop if a root with the same job name holds the port: the other ranks could not tell
            // two apart.
            if !is_busy
                || ports.len() > 1 && has_root_of_same_job(loopback.as_deref(), port, credentials)
            {
                break;
            }
        }
        outcome
    }
}

fn with_port(mut address: SocketAddr, port: u16) -> SocketAddr {
    address.set_port(port);
    address
}

fn resolve(name: &str) -> Result<Vec<SocketAddr>> {
    (name, 0).to_socket_addrs().map(Vec::from_iter).map_err(|error| {
        Error::new(Status::Unreachable, format!("cannot resolve rank 0's host {name:?}: {error}"))
    })
}

fn listen_on(
    loopback: Option<&[SocketAddr]>,
    port: u16,
    credentials: &Credentials,
    config: &Config,
) -> Result<ListenSocket> {
    let mut outcome = Err(Error::new(
        Status::InvalidParam,
        "the root's port must not be 0, since the other ranks must know it",
    ));
    match loopback {
        _ if port == 0 => {}
        None => outcome = ListenSocket::everywhere(port, credentials, config),
        Some(addresses) => {
            for &address in addresses {
                outcome = ListenSocket::tcp(with_port(address, port), credentials, config);
                // `localhost` may resolve to an address of a disabled IP version.
                let status = outcome.as_ref().map_err(Error::status);
                if !matches!(status, Err(Status::InvalidAddr | Status::Unsupported)) {
                    break;
                }
            }
        }
    }
    outcome
}

/// Whether the root of a job with the same name listens on `port` of this host.
fn has_root_of_same_job(
    loopback: Option<&[SocketAddr]>,
    port: u16,
    credentials: &Credentials,
) -> bool {
    let addresses = loopback.map_or_else(|| vec![net::loopback(port)], Vec::from);
    let targets = Vec::from_iter(addresses.into_iter().map(|it| with_port(it, port).into()));
    let credentials = credentials.clone();
    let probe = net::block_on(|io| async move {
        let outcome = net::race(&io, &targets, &credentials, &net::after(PROBE_TIME).into()).await;
        Ok(outcome.map_or_else(|failures| failures.any(Status::Rejected), |_| true))
    });
    probe.unwrap_or(true)
}

/// Tries each of `ports` until one has the job's root, or until `end`.
pub(super) async fn find_root(
    io: &Io,
    ports: &[Vec<DialTarget>],
    credentials: &Credentials,
    end: Instant,
) -> Result<Authenticated> {
    let first_failure = Mutex::new(None);
    let search = async |index: usize| {
        // Rank 0 nearly always has the first port, so the others are tried later and less often.
        let mut pause = if index == 0 { Duration::ZERO } else { LONGEST_PAUSE * index as u32 };
        loop {
            io.sleep(pause).await;
            let failures = match net::race(io, &ports[index], credentials, &end.into()).await {
                Ok(authenticated) => return Ok(authenticated),
                Err(failures) => failures,
            };
            if is_final(&failures, ports.len()) {
                return Err(failures.into_call_error());
            }
            let is_vacant = failures.0.iter().all(|(_, it)| it.status() == Status::Unreachable);
            pause = match (index, is_vacant || ports.len() == 1) {
                (0, true) => (2 * pause).clamp(FIRST_PAUSE, LONGEST_PAUSE),
                (_, true) => 5 * LONGEST_PAUSE,
                (_, false) => FOREIGN_PORT_PAUSE,
            };
            if index == 0 {
                *net::lock(&first_failure) = Some(failures.into_error());
            }
        }
    };
    let mut searches = Vec::from_iter((0..ports.len()).map(|index| Box::pin(search(index))));
    let any = poll_fn(|context| {
        let mut polls = searches.iter_mut().map(|search| search.as_mut().poll(context));
        polls.find(Poll::is_ready).unwrap_or(Poll::Pending)
    });
    io.within(end, any).await.unwrap_or_else(|| {
        let error = net::lock(&first_failure).take().unwrap_or_else(|| Status::TimedOut.into());
        Err(match ports.len() - 1 {
            0 => error,
            more => {
                Error::new(error.status(), format!("{error}; nor is it at the next {more} ports"))
            }
        })
    })
}

/// Whether waiting cannot help.
fn is_final(failures: &Failures, ports: usize) -> bool {
    failures.any(Status::Rejected)
        || failures.any(Status::ExceedsLimit)
        || ports == 1 && failures.has_other_service()
}
