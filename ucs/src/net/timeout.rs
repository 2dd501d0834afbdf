//! How long a dial may take.
//!
//! A peer that is stopped or busy is alive, also at first contact, and its kernel accepts the
//! connection for it. So unless the user has set a limit, the timeout counts only the time in which
//! the peer's host is silent.

use std::os::fd::{AsFd, OwnedFd};
use std::pin::pin;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use super::task::{Io, after};
use super::{Watchdog, lock, sys};
use crate::Config;

/// Time is counted in ticks, so that a suspension of this process counts as only one.
const TICK: Duration = Duration::from_secs(1);

/// The limit of one dial, over all its steps.
#[derive(Debug)]
pub struct DialTimeout {
    deadline: Option<Instant>,
    /// For how long the peer's host may leave the dial unanswered.
    max_silence: Duration,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    silence: Duration,
    /// How long the peer's host has been answering while the peer's process has not.
    unanswered: Duration,
    /// The time between tries.
    paused: Duration,
    /// Each connection of the dial, and whether it is being probed.
    sockets: Vec<(Weak<OwnedFd>, bool)>,
}

impl From<Instant> for DialTimeout {
    /// Ends at `deadline`, whatever the peer does.
    fn from(deadline: Instant) -> Self {
        Self { deadline: Some(deadline), max_silence: Duration::MAX, state: Mutex::default() }
    }
}

impl DialTimeout {
    /// Ends after `timeout`, or else after `RUCX_CONNECT_TIMEOUT`. With neither, it ends only when
    /// the peer's host has been silent for longer than a connection with `failure_timeout` survives.
    pub fn new(timeout: Option<Duration>, config: &Config, failure_timeout: Duration) -> Self {
        match timeout.or(config.connect_timeout_setting()) {
            Some(timeout) => after(timeout).into(),
            None => {
                let max_silence = Config::automatic_connect_timeout(failure_timeout);
                Self { deadline: None, max_silence, state: Mutex::default() }
            }
        }
    }

    /// Also ends at `deadline`, if there is one.
    #[must_use]
    pub(crate) fn or_at(self, deadline: Option<Instant>) -> Self {
        Self { deadline: self.deadline.into_iter().chain(deadline).min(), ..self }
    }

    /// Counts TCP acknowledgements on `socket` as signs of life, for as long as it is open.
    pub fn watch(&self, socket: &Arc<OwnedFd>) {
        let sockets = &mut lock(&self.state).sockets;
        sockets.retain(|(socket, _)| socket.strong_count() > 0);
        sockets.push((Arc::downgrade(socket), false));
    }

    /// The outcome of `work`, or `None` if the time is up first.
    pub async fn run<T>(&self, io: &Io, work: impl Future<Output = T>) -> Option<T> {
        let mut work = pin!(work);
        loop {
            let tick = self.deadline.map_or(after(TICK), |deadline| deadline.min(after(TICK)));
            let outcome = io.within(tick, work.as_mut()).await;
            if outcome.is_some() || self.deadline == Some(tick) || !self.tick() {
                return outcome;
            }
        }
    }

    /// Waits before another try, and says whether time is left for one.
    pub async fn pause(&self, io: &Io, pause: Duration) -> bool {
        let has_time = {
            let paused = &mut lock(&self.state).paused;
            *paused += pause;
            *paused < self.max_silence && self.deadline.is_none_or(|it| after(pause) < it)
        };
        if has_time {
            io.sleep(pause).await;
        }
        has_time
    }

    /// Says whether the dial goes on.
    fn tick(&self) -> bool {
        let state = &mut *lock(&self.state);
        state.silence += TICK;
        for (socket, is_probed) in &mut state.sockets {
            let Some(socket) = socket.upgrade() else { continue };
            if !std::mem::replace(is_probed, true) {
                // The watchdog is started only for its socket options. A Unix socket refuses them,
                // and never counts as silent.
                let watchdog = Watchdog::start(&socket, self.max_silence.min(120 * TICK));
                watchdog.into_iter().for_each(|mut it| it.note_traffic(&socket));
            }
            state.silence = state.silence.min(sys::TcpInfo::of(socket.as_fd()).silence());
        }
        if state.silence < 2 * TICK {
            state.unanswered += TICK;
            if state.unanswered == 30 * TICK {
                crate::log!(
                    warn,
                    "still connecting after 30 s: the peer's host has accepted the connection, but \
                     the peer is stopped, is busy, or is not rucx (rucx cannot talk to UCX itself); \
                     RUCX_CONNECT_TIMEOUT limits the wait"
                );
            }
        }
        state.silence <= self.max_silence
    }
}
