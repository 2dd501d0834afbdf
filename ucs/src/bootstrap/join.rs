//! How a rank joins its job: it connects to the root and registers its rank.

use std::time::{Duration, Instant};

use super::MAX_RANKS;
use super::connection::Connection;
use super::discovery::{RootLocation, find_root};
use crate::net::{self, Call, Channel, Credentials, DialTarget, DialTimeout};
use crate::wire::Reader;
use crate::{Config, Deadline, Error, Result, Status};

/// How long to wait before looking rank 0's name up again.
const RESOLVE_PAUSE: Duration = Duration::from_millis(250);

/// A rank and the size of its job.
#[derive(Clone, Copy, Debug)]
pub(super) struct Member {
    pub(super) rank: u32,
    pub(super) size: u32,
}

impl Member {
    pub(super) fn new(rank: usize, size: usize) -> Result<Self> {
        if size > MAX_RANKS {
            let cause = format!("a job has at most {MAX_RANKS} ranks, not {size}");
            Err(Error::new(Status::ExceedsLimit, cause))
        } else if rank >= size {
            let cause = format!("there is no rank {rank} in a job of {size}");
            Err(Error::new(Status::InvalidParam, cause))
        } else {
            Ok(Self { rank: rank as u32, size: size as u32 })
        }
    }
}

/// A rank's request to join. The root's answer says whether the two are in one process.
pub(super) struct JoinRequest {
    pub(super) member: Member,
    pub(super) process: u32,
}

impl JoinRequest {
    pub(super) fn to_bytes(&self) -> Vec<u8> {
        [self.member.rank, self.member.size, self.process].map(u32::to_le_bytes).concat()
    }

    pub(super) fn parse(bytes: &[u8]) -> Result<Self> {
        let mut reader = Reader::new(bytes, "request to join");
        let member = Member::new(reader.u32()? as usize, reader.u32()? as usize)?;
        Ok(Self { member, process: reader.u32()? })
    }
}

pub(super) struct Joined {
    pub(super) connection: Connection,
    pub(super) shares_process: bool,
}

/// Joins a root that is already listening.
pub(super) fn once(
    targets: &[DialTarget],
    member: Member,
    credentials: &Credentials,
    config: &Config,
    deadline: Deadline,
) -> Result<Joined> {
    let (targets, credentials) = (targets.to_vec(), credentials.clone());
    let (request, timeout) = (join_request(member), dial_timeout(config, deadline));
    let outcome = net::block_on(|io| async move {
        Call::new(&targets, &credentials, timeout).send(&io, &request, |_| ()).await
    });
    let outcome = outcome.map_err(|error| match error.status() {
        Status::Unreachable if deadline.has_passed() => error.with_status(Status::TimedOut),
        _ => error,
    });
    outcome.and_then(|it| joined(it, config)).map_err(|it| it.context("cannot join the job's root"))
}

/// Joins a root that may not have started yet, on a host whose name may not resolve yet.
pub(super) fn until_listening(
    root_location: &RootLocation,
    member: Member,
    credentials: &Credentials,
    config: &Config,
    deadline: Deadline,
) -> Result<Joined> {
    loop {
        let error = match search(root_location, member, credentials, config, deadline) {
            Ok(joined) => return Ok(joined),
            Err(error) if is_final(&error) => return Err(error.context("cannot join rank 0")),
            Err(error) => error,
        };
        std::thread::sleep(deadline.remaining().unwrap_or(RESOLVE_PAUSE).min(RESOLVE_PAUSE));
        if deadline.has_passed() {
            return Err(error
                .context("timed out waiting for rank 0")
                .with_status(Status::TimedOut));
        }
    }
}

/// Whether trying again cannot help.
fn is_final(error: &Error) -> bool {
    use Status::{AlreadyExists, ExceedsLimit, InvalidAddr, InvalidParam, Rejected};
    matches!(error.status(), Rejected | InvalidParam | AlreadyExists | ExceedsLimit | InvalidAddr)
}

/// Tries to reach the root for one connect timeout. The caller then resolves the host name again,
/// since its address may have changed.
fn search(
    root_location: &RootLocation,
    member: Member,
    credentials: &Credentials,
    config: &Config,
    deadline: Deadline,
) -> Result<Joined> {
    let (ports, credentials) = (root_location.targets(config)?, credentials.clone());
    let round = net::after(config.connect_timeout());
    let end = end_of(deadline).map_or(round, |end| end.min(round));
    let (request, owned) = (join_request(member).into(), config.clone());
    let outcome = net::block_on(|io| async move {
        let mut root = find_root(&io, &ports, &credentials, end).await?;
        let timeout = dial_timeout(&owned, deadline);
        timeout.watch(root.channel.socket());
        let answer = root.ask(&io, &request, &timeout).await;
        let answer = answer.map_err(|error| error.context(root.target()))?;
        Ok((root.channel, answer))
    });
    joined(outcome?, config)
}

fn end_of(deadline: Deadline) -> Option<Instant> {
    deadline.remaining().map(net::after)
}

fn dial_timeout(config: &Config, deadline: Deadline) -> DialTimeout {
    DialTimeout::new(None, config, config.failure_timeout()).or_at(end_of(deadline))
}

fn join_request(member: Member) -> Vec<u8> {
    JoinRequest { member, process: std::process::id() }.to_bytes()
}

fn joined((channel, answer): (Channel, Vec<u8>), config: &Config) -> Result<Joined> {
    let watchdog = channel.watchdog(config.failure_timeout())?;
    Ok(Joined { connection: Connection::new(channel, watchdog), shares_process: answer == [1] })
}
