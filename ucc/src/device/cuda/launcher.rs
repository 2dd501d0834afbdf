//! Puts the sessions of one communicator into the program's streams.
//!
//! It runs on the thread that issues them, and makes all the calls of the driver that they depend on.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;
use std::{ptr, thread};

use rucx_sys::cuda as sys;
use rucx_ucp::{Context, MemoryKind};
use rucx_ucs::{Deadline, Result};

use super::kernels::Kernels;
use super::mailbox::Mailbox;
use super::{error, is_back_end};
use crate::call::Task;
use crate::device::{RawStream, Session, device_error};
use crate::error::invalid_argument;

/// How long a communicator that is dropped waits for its last kernel to end.
const LINGER: Duration = Duration::from_millis(100);

/// Mailboxes whose communicators have gone while a kernel was still in a stream.
static RETIRED: Mutex<Vec<Sessions>> = Mutex::new(Vec::new());

#[derive(Default)]
pub(crate) struct Launcher(Option<Sessions>);

struct Sessions {
    mailbox: Arc<Mailbox>,
    launched: u64,
    /// Follows the last kernel.
    event: sys::CUevent,
}

// SAFETY: the driver lets any thread use an event.
unsafe impl Send for Sessions {}

impl Launcher {
    /// The next session, for `tasks` on `stream`. Nothing is enqueued yet.
    pub(crate) fn prepare(
        &mut self,
        context: &Context,
        stream: RawStream,
        tasks: &[Task],
    ) -> Result<Session> {
        let device = context.device()?;
        if !is_back_end(&**device) {
            let cause = format!("a CUDA stream cannot order the back end {}", device.name());
            return Err(invalid_argument(cause));
        }
        let buffers = || tasks.iter().flat_map(Task::device_buffers);
        let of_buffers = buffers().find_map(|span| match span.kind() {
            MemoryKind::Device(ordinal) => Some(ordinal),
            _ => None,
        });
        let sessions = match &mut self.0 {
            Some(sessions) => sessions,
            none => {
                let ordinal = of_buffers.map_or_else(|| gpu_of(stream), Ok)?;
                let kernels = Kernels::of(ordinal).map_err(device_error)?;
                check_stream(&kernels, stream)?;
                none.insert(Sessions::new(kernels).map_err(device_error)?)
            }
        };
        let kernels = &sessions.mailbox.kernels;
        check_stream(kernels, stream)?;
        if !buffers().all(|span| kernels.reach(span)) {
            return Err(invalid_argument(format!(
                "a buffer is not on GPU {}, which has this communicator's streams",
                kernels.ordinal
            )));
        }
        let collectives = tasks.iter().filter(|task| matches!(task, Task::Collective(_, None)));
        let exports = collectives.flat_map(Task::device_buffers);
        let exports = exports.filter_map(|span| device.export(span.as_ptr()).ok()).collect();
        Ok(Session { kernel: sessions.mailbox.clone(), number: sessions.launched + 1, exports })
    }

    /// Enqueues the session that was last prepared, for this stream. The engine must have it.
    pub(crate) fn launch(&mut self, stream: RawStream) -> Result<()> {
        let sessions = self.0.as_mut().expect("a session has been prepared");
        sessions.launched += 1;
        let (Sessions { mailbox, launched, event }, stream) = (&*sessions, handle(stream));
        // SAFETY: `prepare` has checked the stream. It waits for the session before, and the mailbox
        // is kept until the event has happened.
        let launch = || unsafe {
            if *launched > 1 {
                mailbox.kernels.enter(|| sys::cuStreamWaitEvent(stream, *event, 0))?;
            }
            mailbox.launch(*launched, stream)?;
            mailbox.kernels.enter(|| sys::cuEventRecord(*event, stream))
        };
        launch().map_err(device_error)
    }
}

impl Drop for Launcher {
    fn drop(&mut self) {
        let Some(sessions) = self.0.take() else { return };
        let deadline = Deadline::from(LINGER).start();
        while sessions.is_running() && !deadline.has_passed() {
            thread::yield_now();
        }
        let mut retired = RETIRED.lock().unwrap_or_else(PoisonError::into_inner);
        retired.push(sessions);
        let ended = Vec::from_iter(retired.extract_if(.., |sessions| !sessions.is_running()));
        // Freeing can wait for the GPU.
        drop(retired);
        drop(ended);
    }
}

impl Sessions {
    fn new(kernels: Arc<Kernels>) -> Result<Self> {
        let (mailbox, mut event) = (Arc::new(Mailbox::new(kernels)?), ptr::null_mut());
        // SAFETY: the result goes to a writable variable.
        let create = || unsafe { sys::cuEventCreate(&mut event, sys::CU_EVENT_DISABLE_TIMING) };
        mailbox.kernels.enter(create)?;
        Ok(Self { mailbox, launched: 0, event })
    }

    fn is_running(&self) -> bool {
        // SAFETY: the event is this value's own.
        let query = || sys::is_done(unsafe { sys::cuEventQuery(self.event) });
        matches!(self.mailbox.kernels.enter(query), Ok(false))
    }
}

impl Drop for Sessions {
    fn drop(&mut self) {
        // SAFETY: the event is this value's own.
        let _ = self.mailbox.kernels.enter(|| unsafe { sys::cuEventDestroy_v2(self.event) });
    }
}

fn handle(stream: RawStream) -> sys::CUstream {
    ptr::with_exposed_provenance_mut(stream.0)
}

/// A default stream is that of the thread's current context.
fn gpu_of(stream: RawStream) -> Result<u16> {
    let (mut context, mut device) = (ptr::null_mut(), 0);
    // SAFETY: the program vouches for the stream, which keeps its context.
    let found = unsafe {
        sys::cuStreamGetCtx(handle(stream), &mut context)
            .and_then(|()| sys::enter(context, || sys::cuCtxGetDevice(&mut device)))
    };
    let refuse = |failure| invalid_argument(format!("the stream has no GPU: {}", error(failure)));
    found.map(|()| device as u16).map_err(refuse)
}

fn check_stream(kernels: &Kernels, stream: RawStream) -> Result<()> {
    let (mut context, mut capture, stream) = (ptr::null_mut(), 0, handle(stream));
    // SAFETY: the program vouches for the stream, and the results go to writable variables.
    let asked = kernels.enter(|| unsafe {
        sys::cuStreamIsCapturing(stream, &mut capture)?;
        sys::cuStreamGetCtx(stream, &mut context)
    });
    let problem = match asked {
        Err(error) => format!("the stream cannot be used: {error}"),
        Ok(()) if capture != 0 => "an operation cannot be captured into a CUDA graph".to_owned(),
        Ok(()) if context == kernels.context.raw() => return Ok(()),
        Ok(()) => format!("the stream is not in the primary context of GPU {}", kernels.ordinal),
    };
    Err(invalid_argument(problem))
}
