//! How a rank joins its job: it calls the root, and asks for its place.

use std::time::Duration;

use super::MAX_RANKS;
use super::connection::Connection;
use crate::net::{self, Call, Credentials, Target};
use crate::wire::Reader;
use crate::{Config, Deadline, Error, Result, Status};

const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// A place in a job.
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

/// A rank's request to the root. The answer says whether the two share a process.
pub(super) struct Introduction {
    pub(super) member: Member,
    pub(super) process: u32,
}

impl Introduction {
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
    targets: &[Target],
    member: Member,
    credentials: &Credentials,
    config: &Config,
    deadline: Deadline,
) -> Result<Joined> {
    attempt(targets, member, credentials, config, deadline)
        .map_err(|error| error.context("cannot join the job's root"))
}

/// Joins a root that may not have started yet.
pub(super) fn until_listening(
    targets: &[Target],
    member: Member,
    credentials: &Credentials,
    config: &Config,
    deadline: Deadline,
) -> Result<Joined> {
    let mut pause = FIRST_PAUSE;
    loop {
        let error = match attempt(targets, member, credentials, config, deadline) {
            Ok(joined) => return Ok(joined),
            Err(error) if is_final(&error) => return Err(error.context("cannot join rank 0")),
            Err(error) => error,
        };
        std::thread::sleep(deadline.remaining().map_or(pause, |left| left.min(pause)));
        if deadline.has_passed() {
            return Err(error
                .context("timed out waiting for rank 0")
                .with_status(Status::TimedOut));
        }
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
}

/// Whether trying again cannot help.
fn is_final(error: &Error) -> bool {
    use Status::{AlreadyExists, ExceedsLimit, InvalidAddr, InvalidParam, Rejected};
    matches!(error.status(), Rejected | InvalidParam | AlreadyExists | ExceedsLimit | InvalidAddr)
}

fn attempt(
    targets: &[Target],
    member: Member,
    credentials: &Credentials,
    config: &Config,
    deadline: Deadline,
) -> Result<Joined> {
    let timeout = config.connect_timeout();
    let end = net::after(deadline.remaining().map_or(timeout, |left| left.min(timeout)));
    let (targets, credentials) = (targets.to_vec(), credentials.clone());
    let request = Introduction { member, process: std::process::id() }.to_bytes();
    let outcome = net::block_on(|io| async move {
        Call::new(&targets, &credentials, end).send(&io, &request, |_| ()).await
    });
    let (channel, answer) = outcome.map_err(|error| match error.status() {
        Status::Unreachable if deadline.has_passed() => error.with_status(Status::TimedOut),
        _ => error,
    })?;
    channel.keep_alive(config.failure_timeout())?;
    Ok(Joined { connection: Connection::new(channel), shares_process: answer == [1] })
}
