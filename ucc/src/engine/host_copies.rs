//! The two ends of a session: waiting for its stream, and moving its messages through host memory.

use std::future::poll_fn;
use std::task::Poll;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rucx_ucs::{Deadline, Result, spawn_without_signals};

use super::Task;
use crate::call::{Buffer, Message};
use crate::device::device_error;
use crate::error::panicked;
use crate::local::{LocalRank, download, store};
use crate::memory::{WritableSpan, is_on_host};

/// How often to ask the driver about a stream that has not got to its session.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);

/// Waits until the stream has got to the session, or never will because an earlier kernel has faulted.
async fn await_arrival(local: &LocalRank) -> Result<()> {
    let (kernel, session) = local.accelerator.session_kernel();
    let mut next_probe = Deadline::from(PROBE_INTERVAL).start();
    // On a thread of its own, since the driver may block until the session has ended.
    let mut probe: Option<JoinHandle<Result<()>>> = None;
    // Not `LocalRank::yield_now`, during which the engine puts off another rank's failure.
    poll_fn(|_| {
        // The GPU cannot wake a thread, so the engine must not sleep.
        local.was_active.set(true);
        if kernel.has_arrived(session) {
            return Poll::Ready(Ok(()));
        }
        if let Some(finished) = probe.take_if(|probe| probe.is_finished()) {
            finished.join().unwrap_or_else(|_| Err(panicked()))?;
        }
        if probe.is_none() && next_probe.has_passed() {
            let kernel = kernel.clone();
            probe = spawn_without_signals("rucx-ucc-probe", move || kernel.probe()).ok();
            next_probe = Deadline::from(PROBE_INTERVAL).start();
        }
        local.p2p().expect_traffic();
        thread::yield_now();
        Poll::Pending
    })
    .await
}

/// Host copies of a session's messages, since ucp would submit copies of its own. That of a receive
/// comes with its destination.
pub(super) struct HostCopies(Vec<(Vec<u8>, Option<WritableSpan<'static>>)>);

impl HostCopies {
    /// Waits for the stream, and points the messages among `tasks` at host copies.
    /// The tasks must end before the result is dropped.
    #[allow(unsafe_code)]
    pub(super) async fn enter(local: &LocalRank, tasks: &mut [Task]) -> Result<Self> {
        await_arrival(local).await.map_err(device_error)?;
        let mut copies = Vec::new();
        for task in tasks {
            // A tagged message may be shorter than its receive, whose other bytes must stay.
            let (buffer, is_read) = match task {
                Task::Message(Message { buffer, .. }) => {
                    let is_send = matches!(buffer, Buffer::Send(_));
                    (buffer, is_send)
                }
                Task::Tagged(message) => (&mut message.buffer, true),
                _ => continue,
            };
            let span = buffer.span();
            if is_on_host(span) {
                continue;
            }
            let mut copy = rucx_ucs::heap::zeroed(span.len())?;
            if is_read {
                download(local, span, &mut copy).await?;
            }
            // SAFETY: the vector's memory does not move, and the caller keeps it for the task.
            let host_copy = unsafe { WritableSpan::from(&mut copy[..]).unbind() };
            let (replacement, destination) = match *buffer {
                Buffer::Send(_) => (Buffer::Send(host_copy.span()), None),
                Buffer::Receive(sink) => (Buffer::Receive(host_copy), Some(sink)),
            };
            *buffer = replacement;
            copies.push((copy, destination));
        }
        Ok(Self(copies))
    }

    /// Stores what has been received, and lets the stream go on.
    pub(super) async fn leave(self, local: &LocalRank) -> Result<()> {
        for (copy, destination) in self.0 {
            if let Some(sink) = destination {
                store(local, &copy, sink).await?;
            }
        }
        local.accelerator.end_session();
        Ok(())
    }
}
