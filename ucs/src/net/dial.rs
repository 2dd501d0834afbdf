//! The dialling side. Every dial is a [`race`] of the peer's addresses with staggered starts, as in
//! Happy Eyeballs. The first address whose acceptor authenticates wins.

use std::fmt;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::Duration;

use super::address::DialTarget;
use super::handshake::{self, Transcript};
use super::socket;
use super::task::{BoxFuture, Io, after};
use super::{Channel, Credentials, DialTimeout, Kind, MAX_BODY_BYTES, Packet, lock};
use crate::{Error, Result, Status};

/// The head start of each address over the next.
const STAGGER: Duration = Duration::from_millis(100);
/// The head start of all other addresses over the first fallback. It outlasts a few lost packets.
const FALLBACK_DELAY: Duration = Duration::from_secs(3);
/// The pause before retrying an address that is unreachable.
const OUTAGE_PAUSE: Duration = Duration::from_millis(250);
/// How often to redial a listener that closes the connection, as an overloaded one does.
const REDIALS: u32 = 4;
const FIRST_RETRY_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_RETRY_PAUSE: Duration = Duration::from_millis(200);

const NO_HANDSHAKE: &str = "it accepted the connection but sent no handshake in time; it is stopped, or is \
                    not rucx (rucx cannot talk to UCX itself)";

/// A connection whose acceptor has authenticated itself, and has not been sent the request yet.
pub struct Authenticated {
    /// The connection.
    pub channel: Channel,
    transcript: Transcript,
    target: DialTarget,
    addresses: Option<(SocketAddr, SocketAddr)>,
}

impl Authenticated {
    /// The address that won.
    pub fn target(&self) -> DialTarget {
        self.target
    }

    /// The local and the peer address with which a TCP port was reached.
    pub fn addresses(&self) -> Option<(SocketAddr, SocketAddr)> {
        self.addresses
    }

    /// Authenticates this side, and sends `request`, of at most [`MAX_BODY_BYTES`]. Call it once.
    pub fn send_request(&mut self, request: &Packet) -> Result<()> {
        self.transcript.send_request(&mut self.channel, request)
    }

    /// Sends `request`, and waits for the answer.
    pub async fn ask(
        &mut self,
        io: &Io,
        request: &Packet,
        timeout: &DialTimeout,
    ) -> Result<Vec<u8>> {
        let answer = async {
            self.send_request(request)?;
            Ok(self.channel.receive(io, MAX_BODY_BYTES).await?.expect(Kind::Answer)?.bytes)
        };
        let late = || Err(Error::new(Status::TimedOut, "the listener did not reply in time"));
        timeout.run(io, answer).await.unwrap_or_else(late)
    }

    /// Opens the second connection that an acceptor [may demand](super::AcceptorBuilder::data_socket).
    pub async fn open_data_socket(&self, io: &Io) -> Result<OwnedFd> {
        let mut channel = Channel::new(connect(io, self.target, |_| true).await?);
        channel.send(Kind::Attach, &[&self.transcript.ticket()], &[])?;
        channel.receive(io, MAX_BODY_BYTES).await?.expect(Kind::Attached)?;
        channel.into_socket()
    }
}

impl fmt::Debug for Authenticated {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Proven").field(&self.target).finish()
    }
}

/// Each address that failed, with its error.
#[derive(Debug)]
pub struct Failures(pub Vec<(DialTarget, Error)>);

impl Failures {
    pub(crate) fn any(&self, status: Status) -> bool {
        self.0.iter().any(|(_, error)| error.status() == status)
    }

    /// Whether another job, or another of rucx's services, has one of the addresses.
    pub(crate) fn has_other_service(&self) -> bool {
        self.any(handshake::OTHER_SERVICE)
    }

    /// As [`into_error`](Self::into_error), but `Rejected` if a listener refused the dial.
    pub(crate) fn into_call_error(self) -> Error {
        let is_rejected = self.any(Status::Rejected) || self.has_other_service();
        if is_rejected {
            self.into_error().with_status(Status::Rejected)
        } else {
            self.into_error()
        }
    }

    /// One error that lists them all. It is `Unreachable` unless a limit was hit.
    pub fn into_error(self) -> Error {
        let limited = self.any(Status::ExceedsLimit);
        let list: Vec<_> = self.0.iter().map(|(to, error)| format!("{to}: {error}")).collect();
        let status = if limited { Status::ExceedsLimit } else { Status::Unreachable };
        // Refused only if every address refused: a live process may refuse at one and be
        // unreachable at another.
        let all_refused = self.0.iter().all(|(_, error)| error.is_refused());
        let refusals = self.0.iter().map(|(_, error)| error).filter(|_| all_refused);
        Error::new(status, list.join("; ")).refused_if_any(refusals)
    }
}

/// Finds the first of `targets` whose acceptor authenticates with `credentials`.
pub async fn race(
    io: &Io,
    targets: &[DialTarget],
    credentials: &Credentials,
    timeout: &DialTimeout,
) -> Result<Authenticated, Failures> {
    race_with_fallbacks(io, targets, &[], credentials, timeout).await
}

/// As [`race`]. It tries `fallbacks` too, once `preferred` have failed or have had seconds to answer.
pub async fn race_with_fallbacks(
    io: &Io,
    preferred: &[DialTarget],
    fallbacks: &[DialTarget],
    credentials: &Credentials,
    timeout: &DialTimeout,
) -> Result<Authenticated, Failures> {
    let targets = &[preferred, fallbacks].concat();
    let mut errors: Vec<Option<Error>> = vec![None; targets.len()];
    // Why each attempt has not ended yet.
    let delays = Vec::from_iter(targets.iter().map(|_| Mutex::new(late("not tried in time"))));
    // A refusal shows that the peer's host is up, so the other attempts stop waiting for an outage
    // to end.
    let is_host_up = AtomicBool::new(false);
    let mut running: Vec<(usize, BoxFuture<'_, Result<Authenticated>>)> = Vec::new();
    let mut started = 0;
    let mut stagger: BoxFuture<'_, ()> = Box::pin(async {});
    let first_success = poll_fn(|context| {
        loop {
            let mut winner = None;
            running.retain_mut(|(index, attempt)| {
                match attempt.as_mut().poll(context) {
                    Poll::Pending => return true,
                    Poll::Ready(Ok(authenticated)) => drop(winner.get_or_insert(authenticated)),
                    Poll::Ready(Err(error)) => {
                        is_host_up.fetch_or(error.is_refused(), Ordering::Relaxed);
                        errors[*index] = Some(error);
                    }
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
            let attempt =
                attempt(io, targets[started], credentials, timeout, &delays[started], &is_host_up);
            running.push((started, Box::pin(attempt)));
            started += 1;
            let head_start = if started == preferred.len() { FALLBACK_DELAY } else { STAGGER };
            stagger = Box::pin(io.sleep_until(after(head_start)));
        }
    });
    timeout.run(io, first_success).await.flatten().ok_or_else(|| {
        let errors = errors.into_iter().zip(&delays);
        let errors = errors.map(|(error, delay)| error.unwrap_or_else(|| lock(delay).clone()));
        Failures(targets.iter().copied().zip(errors).collect())
    })
}

fn late(cause: &'static str) -> Error {
    Error::new(Status::TimedOut, cause)
}

/// Connects, and retries during an outage for as long as `keeps_trying` returns true.
async fn connect(
    io: &Io,
    target: DialTarget,
    keeps_trying: impl Fn(&Error) -> bool,
) -> Result<Arc<OwnedFd>> {
    loop {
        match socket::connect(io, target).await {
            Err(error) if socket::is_outage(&error, target) && keeps_trying(&error) => {}
            outcome => return outcome,
        }
        io.sleep(OUTAGE_PAUSE).await;
    }
}

async fn attempt(
    io: &Io,
    target: DialTarget,
    credentials: &Credentials,
    timeout: &DialTimeout,
    delay: &Mutex<Error>,
    is_host_up: &AtomicBool,
) -> Result<Authenticated> {
    let keeps_trying = |error: &Error| {
        *lock(delay) = error.clone();
        !is_host_up.load(Ordering::Relaxed)
    };
    let mut redials = 0..REDIALS;
    loop {
        *lock(delay) = late("no answer in time");
        let mut channel = Channel::new(connect(io, target, keeps_trying).await?);
        *lock(delay) = late(NO_HANDSHAKE);
        let addresses = channel.addresses();
        if credentials.admits_same_user()
            && let Some(alias) = socket::connect_to_alias(io, channel.socket()).await?
        {
            channel = Channel::new(alias);
        }
        timeout.watch(channel.socket());
        match handshake::greet(io, &mut channel, credentials).await {
            Ok(transcript) => return Ok(Authenticated { channel, transcript, target, addresses }),
            // Another release is listening, and trying again will not change that.
            Err(error) if error.status() == Status::Unsupported => {
                return Err(error.with_status(Status::Rejected));
            }
            Err(error) if error.status() != Status::ConnectionReset => return Err(error),
            Err(error) => {
                let hung_up = || Error::new(error.status(), "the listener closed the connection");
                io.sleep(Duration::from_millis(1 << redials.next().ok_or_else(hung_up)?)).await;
            }
        }
    }
}

/// One request to a listener, and its answer.
#[derive(Debug)]
#[must_use = "nothing happens until `send`"]
pub struct Call<'a> {
    targets: &'a [DialTarget],
    credentials: &'a Credentials,
    timeout: DialTimeout,
    retry: bool,
}

impl<'a> Call<'a> {
    /// A call to whichever of `targets` has `credentials`.
    pub fn new(
        targets: &'a [DialTarget],
        credentials: &'a Credentials,
        timeout: impl Into<DialTimeout>,
    ) -> Self {
        Self { targets, credentials, timeout: timeout.into(), retry: false }
    }

    /// Whether to keep trying until the timeout while nobody listens. The default is not to.
    pub fn retry(self, retry: bool) -> Self {
        Self { retry, ..self }
    }

    /// Sends `request`, and gives the connection and the answer. `before_request` sees each
    /// connection that the request is sent on.
    ///
    /// It fails with `Unreachable` if no listener was found, `Rejected` if the handshake failed,
    /// `TimedOut` if the request got no answer, or else with the listener's own refusal.
    pub async fn send(
        self,
        io: &Io,
        request: &[u8],
        mut before_request: impl FnMut(&Authenticated),
    ) -> Result<(Channel, Vec<u8>)> {
        let (request, mut redials) = (Packet::from(request.to_vec()), 0..REDIALS);
        loop {
            let mut authenticated = self.find_listener(io).await?;
            before_request(&authenticated);
            match authenticated.ask(io, &request, &self.timeout).await {
                Ok(answer) => return Ok((authenticated.channel, answer)),
                Err(error)
                    if error.status() == Status::ConnectionReset && redials.next().is_some() => {}
                Err(error) => return Err(error.context(authenticated.target)),
            }
        }
    }

    async fn find_listener(&self, io: &Io) -> Result<Authenticated> {
        let mut pause = FIRST_RETRY_PAUSE;
        loop {
            let failures = match race(io, self.targets, self.credentials, &self.timeout).await {
                Ok(authenticated) => return Ok(authenticated),
                Err(failures) => failures,
            };
            if failures.any(Status::Rejected) || failures.has_other_service() {
                return Err(failures.into_call_error());
            }
            let nobody_listens =
                failures.any(Status::Unreachable) || failures.any(Status::ConnectionReset);
            if !self.retry || !nobody_listens || !self.timeout.pause(io, pause).await {
                return Err(failures.into_error());
            }
            pause = (pause * 2).min(LONGEST_RETRY_PAUSE);
        }
    }
}
