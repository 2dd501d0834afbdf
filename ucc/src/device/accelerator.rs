//! A rank's copies and kernels.
//!
//! They outlive the protocols that start them: the engine [ends](Accelerator::abort) them before
//! it reports a failure. In a [`Session`] they all run on its kernel, with no call of the driver.
#![allow(unsafe_code)]

use std::cell::{RefCell, RefMut};
use std::sync::Arc;
use std::thread;

use rucx_ucp::device::{Direction, Export, Import, StagingBuffer};
use rucx_ucp::{Context, MemoryKind, Span};
use rucx_ucs::{Error, Result, Status};

use super::SLOT;
use super::bounce::BounceBuffer;
use super::importer::{Handles, Importer};
use super::job::{Executor, Job};
use super::queue::{Queue, await_local_readers};
use super::session::SessionKernels;
use super::{Session, deferred, device_error, open_executor};
use crate::call::Call;
use crate::memory::{Part, WritableSpan, is_on_host};

#[derive(Default)]
pub(crate) struct Accelerator(RefCell<Box<State>>);

#[derive(Default)]
struct State {
    /// For [`Direction::ToHost`] and the other way, with the ordinal.
    staging: [Option<(u16, StagingBuffer)>; 2],
    /// The kernels of collectives that are on no stream.
    own: Option<Queue>,
    bounce: Option<Arc<BounceBuffer>>,
    session: Option<(Session, Queue)>,
    importer: Option<Importer>,
    /// Other ranks may be reading this one's buffers.
    has_exported: bool,
}

impl State {
    fn queue(&mut self) -> &mut Queue {
        let in_session = self.session.as_mut().map(|(_, queue)| queue);
        in_session.or(self.own.as_mut()).expect("`choose_gpu` has found one")
    }

    fn buffer(
        &mut self,
        context: &Context,
        direction: Direction,
        ordinal: u16,
    ) -> Result<&mut StagingBuffer> {
        let place = &mut self.staging[usize::from(direction != Direction::ToHost)];
        place.take_if(|(other, _)| *other != ordinal).into_iter().for_each(deferred::free);
        let (_, buffer) = match place {
            Some(existing) => existing,
            none => {
                deferred::collect();
                let (device, timeout) = (context.device()?, context.config().failure_timeout());
                none.insert((ordinal, StagingBuffer::new(device, ordinal, 2 * SLOT, timeout)?))
            }
        };
        Ok(buffer)
    }

    fn free_staging(&mut self) {
        self.staging.iter_mut().filter_map(Option::take).for_each(deferred::free);
        self.bounce = None;
    }

    fn poll(&mut self) -> Result<bool> {
        if let Some((_, queue)) = &mut self.session {
            return queue.poll();
        }
        let mut is_done = self.own.as_mut().map_or(Ok(true), Queue::poll)?;
        for (_, buffer) in self.staging.iter_mut().flatten() {
            is_done &= buffer.poll()?;
        }
        Ok(is_done)
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.free_staging();
        self.own.take().into_iter().for_each(deferred::free);
        self.importer.take().into_iter().for_each(deferred::free);
    }
}

impl Accelerator {
    fn state(&self) -> RefMut<'_, Box<State>> {
        self.0.borrow_mut()
    }

    pub(crate) fn is_in_session(&self) -> bool {
        self.state().session.is_some()
    }

    pub(crate) fn begin_session(&self, context: &Context, mut session: Session) -> Result<()> {
        let queue = Queue::new(context, session.executor()).inspect_err(|_| session.close());
        let mut state = self.state();
        state.bounce = session.bounce.take().or(state.bounce.take());
        state.session = Some((session, queue.map_err(device_error)?));
        Ok(())
    }

    /// The kernel of the running session, and that session's number.
    pub(crate) fn session_kernel(&self) -> (Arc<dyn SessionKernels>, u64) {
        let state = self.state();
        let (session, _) = state.session.as_ref().expect("a session has begun");
        (session.kernel.clone(), session.number)
    }

    /// Lets the stream go on.
    pub(crate) fn end_session(&self) {
        if let Some((session, mut queue)) = self.state().session.take() {
            queue.cancel_and_wait();
            session.end();
        }
    }

    /// Ends all use of this rank's buffers, which it has abandoned, and lets every stream go on.
    #[cold]
    pub(crate) fn abort<'a>(&self, context: &Context, later: impl Iterator<Item = &'a Session>) {
        // First, since the rank's other work may be queued behind these kernels.
        self.end_session();
        later.for_each(Session::close);
        let mut state = self.state();
        if let Some(queue) = &mut state.own {
            queue.cancel_and_wait();
            queue.imports.clear();
        }
        for (_, buffer) in state.staging.iter_mut().flatten() {
            if let Err(error) = buffer.wait() {
                rucx_ucs::log!(debug, %error, "a device copy failed");
            }
        }
        if std::mem::take(&mut state.has_exported) {
            await_local_readers(context.config().failure_timeout());
        }
    }

    pub(crate) fn free_staging(&self) {
        self.state().free_staging();
    }

    /// Makes what the program has written to the buffers of `call` visible. A stream does that itself.
    pub(crate) fn prepare(&self, context: &Context, call: &Call<'_>) -> Result<()> {
        let buffers = [call.input, call.output.span()].into_iter();
        let mut buffers = buffers.filter(|&span| !is_on_host(span) && !self.is_in_session());
        buffers.try_for_each(|span| context.device()?.prepare(span.as_ptr())).map_err(device_error)
    }

    /// The two slots for copies in `direction`. They stay until another ordinal is asked for.
    pub(crate) fn staging(
        &self,
        context: &Context,
        direction: Direction,
        ordinal: u16,
    ) -> Result<WritableSpan<'static>> {
        let mut state = self.state();
        let memory = match &state.session {
            Some((session, _)) => session.staging(direction),
            None => {
                let buffer = state.buffer(context, direction, ordinal).map_err(device_error)?;
                buffer.span().map_err(device_error)?.into()
            }
        };
        // SAFETY: only a collective uses it, and nothing frees it while one is running.
        Ok(unsafe { memory.unbind() })
    }

    /// Queues a copy between `device` and the [staging](Self::staging) memory at `offset`.
    ///
    /// # Safety
    ///
    /// `device` must be a task's device memory, and come from a [`WritableSpan`] if it is written.
    pub(crate) unsafe fn copy(
        &self,
        context: &Context,
        offset: usize,
        device: Span<'_>,
        direction: Direction,
    ) -> Result<()> {
        let mut state = self.state();
        if let Some((session, queue)) = &mut state.session {
            let host = session.staging(direction).part(offset..offset + device.len());
            // SAFETY: the session has checked its tasks' reach. They end only once `poll` says so, or after `abort`.
            unsafe {
                match direction {
                    Direction::ToHost => queue.copy(host, device),
                    _ => queue.copy(WritableSpan::from_span(device), host.span()),
                }
            }
            return Ok(());
        }
        let MemoryKind::Device(ordinal) = device.kind() else { unreachable!("it is on a device") };
        let buffer = state.buffer(context, direction, ordinal).map_err(device_error)?;
        // SAFETY: a task ends only once `poll` says so, or after `abort`.
        unsafe { buffer.start_copy(offset, device, direction) }.map_err(device_error)
    }

    /// Starts what is queued, and says whether all has finished.
    pub(crate) fn poll(&self) -> Result<bool> {
        self.state().poll().map_err(device_error)
    }

    /// Makes the GPU that has the buffers of `call` the one that jobs run on, if there is one.
    pub(crate) fn choose_gpu(&self, context: &Context, call: &Call<'_>) -> Result<()> {
        let buffers = [call.input, call.output.span()].into_iter().filter(|span| !span.is_empty());
        let kind = buffers
            .clone()
            .map(|span| span.kind())
            .reduce(|first, second| if first == second { first } else { MemoryKind::Host });
        let unsupported = |cause| Err(Error::new(Status::Unsupported, cause));
        let Some(MemoryKind::Device(ordinal)) = kind else {
            return unsupported("the input and the output are not on one GPU");
        };
        let mut state = self.state();
        if state.session.is_some() {
            return Ok(());
        }
        if state.own.as_ref().is_none_or(|queue| queue.executor.ordinal() != ordinal) {
            let queue = Queue::new(context, open_executor(&**context.device()?, ordinal)?)?;
            state.own.replace(queue).into_iter().for_each(deferred::free);
        }
        let executor: &Arc<dyn Executor> = &state.queue().executor;
        match buffers.clone().all(|span| executor.can_access(span)) {
            true => Ok(()),
            false => unsupported("a buffer is not in its GPU's primary context"),
        }
    }

    /// Exports the allocation around `buffer` to the other ranks, until [`end_reading`](Self::end_reading).
    pub(crate) fn export(&self, context: &Context, buffer: Span<'_>) -> Result<Export> {
        let mut state = self.state();
        state.has_exported = true;
        let export = match &state.session {
            Some((session, _)) => session.export_of(buffer),
            None => Some(context.device()?.export(buffer.as_ptr())?),
        };
        let export = export.filter(|it| it.contains(buffer.as_ptr().addr() as u64, buffer.len()));
        export.ok_or_else(|| Error::new(Status::Unsupported, "a buffer has no IPC handle"))
    }

    pub(crate) fn bounce(&self) -> Option<Arc<BounceBuffer>> {
        self.state().bounce.clone()
    }

    /// Exports the chosen GPU's bounce buffer likewise. It stays until another GPU is chosen.
    pub(crate) fn export_bounce(
        &self,
        context: &Context,
    ) -> Result<(WritableSpan<'static>, Export)> {
        let state = &mut **self.state();
        let ordinal = state.queue().executor.ordinal();
        state.has_exported = true;
        state.bounce.take_if(|bounce| bounce.ordinal != ordinal);
        let bounce = match &mut state.bounce {
            Some(bounce) => bounce,
            None if state.session.is_some() => {
                return Err(Error::new(
                    Status::NoMemory,
                    "the GPU has no room for a bounce buffer",
                ));
            }
            none => none.insert(Arc::new(BounceBuffer::new(context.device()?, ordinal)?)),
        };
        // SAFETY: only a collective uses it, and nothing frees it while one is running.
        Ok((unsafe { bounce.span().unbind() }, bounce.export))
    }

    /// Opens `exports` on the chosen GPU, until [`end_reading`](Self::end_reading). It awaits `pause`
    /// while another thread does that.
    pub(crate) async fn import<F: Future<Output = ()>>(
        &self,
        context: &Context,
        exports: Vec<Export>,
        pause: impl Fn() -> F,
    ) -> Result<Vec<Import>> {
        let (device, executor) = (context.device()?.clone(), self.state().queue().executor.clone());
        let handles = Handles { device, executor, exports };
        let imports = if self.is_in_session() && !handles.exports.is_empty() {
            let importer = self.state().importer.take().map_or_else(Importer::spawn, Ok)?;
            self.state().importer.insert(importer).start(handles)?;
            loop {
                if let Some(answer) = self.state().importer.as_mut().and_then(Importer::poll) {
                    break answer?;
                }
                thread::yield_now();
                pause().await;
            }
        } else {
            handles.open()?
        };
        self.state().queue().imports.clone_from(&imports);
        Ok(imports)
    }

    /// Starts a job on the imports if their owners still export them, and says whether they do.
    ///
    /// # Safety
    ///
    /// Earlier work must have [finished](Self::poll). The job may read only the imports, the
    /// bounce buffer and the buffers for which the GPU was chosen. It may write only the output and
    /// the bounce buffer.
    pub(crate) unsafe fn start_on_imports(
        &self,
        job: &Job,
        is_exported: impl Fn() -> bool,
    ) -> Result<bool> {
        // SAFETY: passed on to the caller. A task ends only once `poll` says so, or after `abort`.
        unsafe { self.state().queue().start_on_imports(job, is_exported) }.map_err(device_error)
    }

    /// No rank reads another's buffers any more.
    pub(crate) fn end_reading(&self) {
        let state = &mut **self.state();
        state.has_exported = false;
        let queues = state.own.iter_mut().chain(state.session.iter_mut().map(|(_, queue)| queue));
        queues.for_each(|queue| queue.imports.clear());
    }
}
