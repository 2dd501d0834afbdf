//! Puts the sessions of one communicator into the program's streams.
//!
//! It runs on the thread that issues them, and makes all the calls of the driver that they depend on.

use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use rucx_sys::cuda as sys;
use rucx_ucp::{Context, MemoryKind, Span};
use rucx_ucs::Result;

use super::job_buffer::JobBuffer;
use super::kernels::Kernels;
use super::{error, is_back_end};
use crate::device::bounce::BounceBuffer;
use crate::device::deferred::Deferral;
use crate::device::job::Executor;
use crate::device::{CudaStream, Session, StreamExclusion, device_error};
use crate::error::invalid_argument;

/// The job buffers of communicators that have gone, for later ones. Freeing one would wait for the
/// kernels of other communicators, which may be waiting for the thread that frees.
fn retired() -> MutexGuard<'static, Vec<Sessions>> {
    static RETIRED: Mutex<Vec<Sessions>> = Mutex::new(Vec::new());
    RETIRED.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Default)]
pub(crate) struct Launcher {
    sessions: Option<Sessions>,
    /// It is allocated here, since a session makes no call of the driver. The rank then keeps it.
    bounce: Weak<BounceBuffer>,
}

struct Sessions {
    job_buffer: Arc<JobBuffer>,
    launched: u64,
}

impl Launcher {
    /// Has later sessions use the bounce buffer that the rank has, if it has one.
    pub(crate) fn reuse(&mut self, bounce: Option<Arc<BounceBuffer>>) {
        if let Some(bounce) = bounce {
            self.bounce = Arc::downgrade(&bounce);
        }
    }

    /// The next session, on `stream`, for these device `buffers`. Other ranks may read the `exported`
    /// ones. Nothing is enqueued yet.
    pub(crate) fn prepare(
        &mut self,
        context: &Context,
        stream: CudaStream,
        buffers: &[Span<'_>],
        exported: impl Iterator<Item = Span<'static>>,
        exclusion: StreamExclusion,
    ) -> Result<Session> {
        let device = context.device()?;
        if !is_back_end(&**device) {
            let cause = format!("a CUDA stream cannot order the back end {}", device.name());
            return Err(invalid_argument(cause));
        }
        let of_buffers = buffers.iter().find_map(|span| match span.kind() {
            MemoryKind::Device(ordinal) => Some(ordinal),
            _ => None,
        });
        let sessions = match &mut self.sessions {
            Some(sessions) => sessions,
            none => {
                let ordinal = of_buffers.map_or_else(|| gpu_of(stream), Ok)?;
                let kernels = Kernels::of(ordinal).map_err(device_error)?;
                check_stream(&kernels, stream)?;
                none.insert(Sessions::reused_or_new(kernels).map_err(device_error)?)
            }
        };
        let kernels = &sessions.job_buffer.kernels;
        check_stream(kernels, stream)?;
        if !buffers.iter().all(|&span| kernels.can_access(span)) {
            return Err(invalid_argument(format!(
                "a buffer is not on GPU {}, which has this communicator's streams",
                kernels.ordinal
            )));
        }
        let exports = Vec::from_iter(exported.map(|span| device.export(span.as_ptr()).ok()));
        let mut bounce = self.bounce.upgrade().filter(|it| it.ordinal == kernels.ordinal);
        if bounce.is_none() && exports.iter().any(Option::is_none) {
            bounce = BounceBuffer::new(device, kernels.ordinal).ok().map(Arc::new);
            self.bounce = bounce.as_ref().map_or_else(Weak::new, Arc::downgrade);
        }
        Ok(Session {
            kernel: sessions.job_buffer.clone(),
            number: sessions.launched + 1,
            exports: exports.into_iter().flatten().collect(),
            bounce,
            exclusion,
            _deferral: Deferral::new(),
        })
    }

    /// Enqueues the session that was last prepared, for this stream. The engine must have it.
    pub(crate) fn launch(&mut self, stream: CudaStream) -> Result<()> {
        let sessions = self.sessions.as_mut().expect("a session has been prepared");
        sessions.launched += 1;
        // SAFETY: `prepare` has checked the stream, and only a reset of the GPU frees the job buffer.
        unsafe { sessions.job_buffer.launch(sessions.launched, handle(stream)) }
            .map_err(device_error)
    }
}

impl Drop for Launcher {
    fn drop(&mut self) {
        if let Some(sessions) = self.sessions.take() {
            retired().push(sessions);
        }
    }
}

impl Sessions {
    fn reused_or_new(kernels: Arc<Kernels>) -> Result<Self> {
        // The driver may block, so it is asked without the lock.
        let mut all = std::mem::take(&mut *retired());
        all.retain(|sessions| !sessions.job_buffer.is_lost());
        let is_free = |Self { job_buffer, .. }: &Self| {
            Arc::ptr_eq(&job_buffer.kernels, &kernels)
                && Arc::strong_count(job_buffer) == 1
                && matches!((job_buffer.has_ended(), job_buffer.is_idle()), (Ok(true), Ok(true)))
        };
        let reused = all.iter().position(is_free).map(|index| all.swap_remove(index));
        retired().append(&mut all);
        match reused {
            Some(sessions) => Ok(sessions),
            None => Ok(Self { job_buffer: Arc::new(JobBuffer::new(kernels)?), launched: 0 }),
        }
    }
}

fn handle(stream: CudaStream) -> sys::CUstream {
    ptr::with_exposed_provenance_mut(stream.0)
}

/// A default stream is that of the thread's current context.
fn gpu_of(stream: CudaStream) -> Result<u16> {
    let (mut context, mut device) = (ptr::null_mut(), 0);
    // SAFETY: the program vouches for the stream, which keeps its context.
    let found = unsafe {
        sys::cuStreamGetCtx(handle(stream), &mut context)
            .and_then(|()| sys::enter(context, || sys::cuCtxGetDevice(&mut device)))
    };
    let refuse = |failure| invalid_argument(format!("the stream has no GPU: {}", error(failure)));
    found.map(|()| device as u16).map_err(refuse)
}

fn check_stream(kernels: &Kernels, stream: CudaStream) -> Result<()> {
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
