//! A rank's way to the root: all its addresses are tried at once, and the greeting tells which
//! of them really is the root.

use std::time::Duration;

use super::channel::Channel;
use super::greeting::{self, Credentials, Member};
use super::socket::{self, Place};
use crate::{Config, Deadline, Error, Result, Status};

const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// A root that is crowded by strangers may drop a real rank's connection among theirs.
const TRIES_WHEN_DROPPED: usize = 4;

pub(super) struct Joined {
    pub(super) channel: Channel,
    pub(super) shares_process: bool,
}

/// Joins a root that is already listening.
pub(super) fn once(
    places: &[Place],
    member: Member,
    credentials: &Credentials,
    config: &Config,
    deadline: Deadline,
) -> Result<Joined> {
    let mut tries = 1;
    loop {
        match attempt(places, member, credentials, config, deadline) {
            Err(error) if error.status().is_peer_failure() && tries < TRIES_WHEN_DROPPED => {
                tries += 1;
            }
            outcome => return outcome.map_err(|error| error.context("cannot join the job's root")),
        }
    }
}

/// Joins a root that may not have started yet.
pub(super) fn until_listening(
    places: &[Place],
    member: Member,
    credentials: &Credentials,
    config: &Config,
    deadline: Deadline,
) -> Result<Joined> {
    let mut pause = FIRST_PAUSE;
    loop {
        let error = match attempt(places, member, credentials, config, deadline) {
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
    places: &[Place],
    member: Member,
    credentials: &Credentials,
    config: &Config,
    deadline: Deadline,
) -> Result<Joined> {
    let patience = config.connect_timeout();
    let deadline = deadline.remaining().map_or(patience, |left| left.min(patience));
    let deadline = Deadline::from(deadline).start();
    let (mut open, mut failures) = (Vec::new(), Vec::new());
    for place in places {
        match place.connect(config.failure_timeout()) {
            Ok(socket) => open.push((place, Channel::new(socket))),
            Err(error) if error.status() == Status::ExceedsLimit => return Err(error),
            Err(error) => failures.push((place, error.with_status(Status::Unreachable))),
        }
    }
    while !open.is_empty() && !deadline.has_passed() {
        let mut sockets: Vec<_> = open.iter().map(|(_, channel)| channel.interest()).collect();
        let ready = socket::wait(&mut sockets, deadline)?.iter().position(|&ready| ready);
        // One hello at a time, since several addresses may lead to the root.
        let Some((place, channel)) = ready.map(|index| open.remove(index)) else { continue };
        match greet(channel, member, credentials, deadline) {
            Ok(joined) => return Ok(joined),
            Err(error) => failures.push((place, error)),
        }
    }
    let silence = Error::new(Status::TimedOut, "no answer");
    failures.extend(open.iter().map(|(place, _)| (*place, silence.clone())));
    let telling = failures.iter().map(|(_, error)| error).max_by_key(|error| is_final(error));
    let causes: Vec<_> = failures.iter().map(|(place, why)| format!("at {place}: {why}")).collect();
    Err(Error::new(telling.map_or(Status::Unreachable, Error::status), causes.join("; ")))
}

fn greet(
    mut channel: Channel,
    member: Member,
    credentials: &Credentials,
    deadline: Deadline,
) -> Result<Joined> {
    let challenge = channel.exchange(greeting::LONGEST, deadline)?;
    let (hello, nonce) = credentials.hello(&challenge, member)?;
    channel.queue(hello);
    let welcome = channel.exchange(greeting::LONGEST, deadline)?;
    Ok(Joined { shares_process: credentials.check_welcome(&welcome, &nonce)?, channel })
}
