//! Tries a peer's addresses in order, with staggered starts, until one proves to be the peer.

use std::future::poll_fn;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;
use std::time::{Duration, Instant};

use rucx_ucs::{Error, Result, Status};

use super::channel::Channel;
use super::handshake::{self, Secret, Transcript};
use super::socket::{self, Target};
use super::task::{BoxFuture, Io, after};

/// The head start of each address over the next.
const STAGGER: Duration = Duration::from_millis(100);
/// How often to come back to a listener that hangs up, as a crowded one does.
pub(super) const REDIALS: u32 = 4;

const MUTE: &str = "it took the call and gave no answer in time; it is stopped, or is not rucx \
                    (rucx cannot talk to UCX itself)";

/// A connection whose acceptor has proved itself.
pub(super) struct Proven {
    pub(super) channel: Channel,
    pub(super) transcript: Transcript,
    pub(super) target: Target,
}

/// Each address that failed, with its error.
pub(super) struct Failures(pub(super) Vec<(Target, Error)>);

impl Failures {
    pub(super) fn any(&self, status: Status) -> bool {
        self.0.iter().any(|(_, error)| error.status() == status)
    }

    /// One error that lists them all. It is `Unreachable` unless a limit was hit.
    pub(super) fn into_error(self, peer: &str) -> Error {
        let limited = self.any(Status::ExceedsLimit);
        let list: Vec<_> = self.0.iter().map(|(to, error)| format!("{to}: {error}")).collect();
        let status = if limited { Status::ExceedsLimit } else { Status::Unreachable };
        Error::new(status, format!("cannot reach {peer}: {}", list.join("; ")))
    }
}

pub(super) async fn race(
    io: &Io,
    targets: &[Target],
    secret: &Secret,
    deadline: Instant,
) -> Result<Proven, Failures> {
    let mut errors: Vec<Option<Error>> = vec![None; targets.len()];
    let connected: Vec<_> = targets.iter().map(|_| AtomicBool::new(false)).collect();
    let mut running: Vec<(usize, BoxFuture<'_, Result<Proven>>)> = Vec::new();
    let mut started = 0;
    let mut stagger: BoxFuture<'_, ()> = Box::pin(async {});
    let contest = poll_fn(|context| {
        loop {
            let mut winner = None;
            running.retain_mut(|(index, attempt)| {
                match attempt.as_mut().poll(context) {
                    Poll::Pending => return true,
                    Poll::Ready(Ok(proven)) => drop(winner.get_or_insert(proven)),
                    Poll::Ready(Err(error)) => errors[*index] = Some(error),
                }
                false
            });
            if winner.is_some() || (running.is_empty() && started == targets.len()) {
                return Poll::Ready(winner);
            }
            if started == targets.len()
                || (!running.is_empty() && stagger.as_mut().poll(context).is_pending())
            {
                return Poll::Pending;
            }
            let attempt = attempt(io, targets[started], secret, &connected[started]);
            running.push((started, Box::pin(attempt)));
            started += 1;
            stagger = Box::pin(io.sleep_until(after(STAGGER)));
        }
    });
    io.within(deadline, contest).await.flatten().ok_or_else(|| {
        let errors = errors.into_iter().enumerate().map(|(index, error)| {
            let cause = match (index < started, connected[index].load(Ordering::Relaxed)) {
                (true, true) => MUTE,
                (true, false) => "no answer in time",
                (false, _) => "not tried in time",
            };
            error.unwrap_or_else(|| Error::new(Status::TimedOut, cause))
        });
        Failures(targets.iter().copied().zip(errors).collect())
    })
}

async fn attempt(
    io: &Io,
    target: Target,
    secret: &Secret,
    connected: &AtomicBool,
) -> Result<Proven> {
    let mut redials = 0..REDIALS;
    loop {
        let mut channel = Channel::new(socket::connect(io, target).await?);
        connected.store(true, Ordering::Relaxed);
        match handshake::greet(io, &mut channel, secret).await {
            Ok(transcript) => return Ok(Proven { channel, transcript, target }),
            Err(error) if error.status() != Status::ConnectionReset => return Err(error),
            Err(error) => {
                let hung_up = || Error::new(error.status(), "the listener hung up");
                io.sleep(Duration::from_millis(1 << redials.next().ok_or_else(hung_up)?)).await;
            }
        }
    }
}
