//! The endpoint between the two sides, the memory that they use, and requests in flight.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::VecDeque;
use std::rc::Rc;

use anyhow::{Context as _, Result, anyhow};
use rucx_ucp::{
    Access, Address, BufferLayout, Context, Deadline, Endpoint, MemoryKind, Operand, RecvBuffer,
    Region, RegionSlice, Request, SendBuffer, Worker,
};

use crate::perftest::one_sided::{Connection, Kind};
use crate::perftest::options::{Layout, Size, WaitMode};
use crate::perftest::pieces::Pieces;
use crate::perftest::{Session, gpu};

const SIGNAL_TAG: u64 = 0;
const PAGE: usize = 4096;
/// Idle calls of `progress` between two checks for a failed peer.
const IDLE_ROUNDS: u16 = 4096;

pub(super) struct Link {
    pub(super) worker: Worker,
    pub(super) endpoint: Endpoint,
    transport: &'static str,
    /// The sender's and the receiver's.
    layouts: [Layout; 2],
    stride: usize,
    /// Whether the sender's memory is on the GPU, and the receiver's.
    on_gpu: [bool; 2],
    is_allocated: bool,
    sleeps: bool,
    rounds: Cell<u16>,
}

impl Link {
    pub(super) fn connect(session: &mut Session) -> Result<Self> {
        session.params.expect_one_thread()?;
        let layouts = match session.params.layouts[..] {
            [] => [Layout::Contig; 2],
            [both] => [both; 2],
            [sender, receiver] => [sender, receiver],
            _ => misuse!("-D takes one layout for the sender and one for the receiver"),
        };
        if !layouts.iter().all(|layout| matches!(layout, Layout::Contig | Layout::Iov)) {
            misuse!("UCP tests take the layouts contig and iov with -D");
        }
        let (context, on_gpu) =
            (Context::new(session.restricted_config()?)?, session.params.on_gpu()?);
        if on_gpu.contains(&true) {
            context.set_device(gpu::device()?)?;
        }
        let worker = context.worker()?;
        let address = Address::from_bytes(&session.exchange(worker.address().to_bytes())?)?;
        let endpoint = worker.connect(&address)?;
        endpoint.connected().wait(Deadline::NEVER)?;
        let transport = endpoint.info()?.transport.context("the endpoint has no transport")?;
        session.exchange_while((), || {
            worker.progress();
            Ok(())
        })?;
        session.explain(endpoint.info()?);
        let is_allocated = session.params.allocated || session.params.passive_target;
        let sleeps = session.params.wait == WaitMode::Sleep;
        Ok(Self {
            worker,
            endpoint,
            transport,
            layouts,
            stride: session.params.stride,
            on_gpu,
            is_allocated,
            sleeps,
            rounds: Cell::new(0),
        })
    }

    /// The sender's region and the receiver's. Each has room for `bytes` and up to a whole word from
    /// the offset that comes with it, which starts a page, as `ucx_perftest`'s buffers do.
    pub(super) fn regions(&self, bytes: usize) -> Result<[(Region, usize); 2]> {
        Ok([self.region(bytes, self.on_gpu[0])?, self.region(bytes, self.on_gpu[1])?])
    }

    fn region(&self, bytes: usize, is_on_gpu: bool) -> Result<(Region, usize)> {
        let (context, len) = (self.worker.context(), bytes.max(1).next_multiple_of(8));
        if is_on_gpu {
            let memory = gpu::allocate(len)?;
            // SAFETY: the memory is never freed, and the region is its only user.
            let region =
                unsafe { context.expose_raw(memory.as_mut_ptr(), len, memory.kind(), Access::ALL) };
            return Ok((region?, 0));
        }
        if self.is_allocated {
            return Ok((context.allocate(len, Access::ALL)?, 0));
        }
        let mut heap = Vec::new();
        heap.try_reserve_exact(len + PAGE).map_err(|_| anyhow!("cannot allocate {bytes} bytes"))?;
        heap.resize(len + PAGE, 0_u8);
        let offset = heap.as_ptr().align_offset(PAGE);
        Ok((context.expose(heap, Access::ALL)?, offset))
    }

    /// `memory` as `-D` lays it out for sending or, if not `is_source`, for receiving.
    pub(super) fn buffer(
        &self,
        memory: &RegionSlice,
        size: &Size,
        is_source: bool,
    ) -> Result<(Buffer, Pieces)> {
        if self.layouts[usize::from(!is_source)] != Layout::Iov {
            return Ok((Buffer(Rc::new(Spans::One(memory.clone()))), Pieces::default()));
        }
        let is_on_gpu = memory.span().kind() != MemoryKind::Host;
        let allocate = |len| Ok(self.region(len, is_on_gpu)?.0);
        let pieces = Pieces::new(size, memory, 0)?.with_stride(self.stride, allocate)?;
        Ok((Buffer(Rc::new(Spans::Several(pieces.slices()))), pieces))
    }

    fn finish<T, B: Operand>(&self, request: Request<T, B>) -> Result<B::With<T>> {
        self.wait(|| request.is_done())?;
        Ok(request.wait(Deadline::NEVER))
    }

    #[inline(never)]
    fn sleep(&self, condition: &mut dyn FnMut() -> bool) -> Result<()> {
        let mut holds = false;
        self.worker.wait_until(Deadline::NEVER, || {
            holds = condition();
            holds || self.endpoint.error().is_some()
        })?;
        if holds { Ok(()) } else { self.check_alive() }
    }

    #[cold]
    fn check_alive(&self) -> Result<()> {
        self.endpoint.error().map_or(Ok(()), |error| Err(error.into()))
    }
}

impl Connection for Link {
    fn transport(&self) -> &'static str {
        self.transport
    }

    #[inline(always)]
    fn progress(&self) -> Result<()> {
        if self.worker.progress() == 0 {
            self.rounds.set(self.rounds.get().wrapping_add(1));
            if self.rounds.get().is_multiple_of(IDLE_ROUNDS) {
                return self.check_alive();
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn wait(&self, mut condition: impl FnMut() -> bool) -> Result<()> {
        while !condition() {
            if self.sleeps {
                return self.sleep(&mut condition);
            }
            self.progress()?;
        }
        Ok(())
    }

    fn is_one_sided(&self, kind: Kind) -> bool {
        let is_in_host_memory = self.on_gpu == [false; 2];
        is_in_host_memory
            && (self.transport == "shm" || self.transport == "rc" && !kind.is_atomic())
    }

    fn flush(&self) -> Result<()> {
        Ok(self.finish(self.endpoint.flush().start())??)
    }

    fn wake(&self) -> Result<()> {
        Ok(self.endpoint.wake_peer()?)
    }

    fn signal(&self) -> Result<()> {
        Ok(self.finish(self.endpoint.send(SIGNAL_TAG, Vec::<u8>::new()).start())?.0?)
    }

    fn await_signal(&self) -> Result<()> {
        self.finish(self.worker.recv(SIGNAL_TAG, Vec::<u8>::new()).start())?.0?;
        Ok(())
    }
}

/// One type for both layouts, which is as cheap to pass around as `ucx_perftest`'s pointer. As
/// there, all operations in flight share their memory.
#[derive(Clone)]
pub(super) struct Buffer(Rc<Spans>);

enum Spans {
    One(RegionSlice),
    Several(Vec<RegionSlice>),
}

// SAFETY: it describes region slices that it keeps alive, which are buffers even when shared.
unsafe impl SendBuffer for Buffer {
    type Element = u8;
    const IS_CONTIGUOUS: bool = false;

    #[inline(always)]
    fn source(&mut self) -> BufferLayout<'_> {
        match &*self.0 {
            Spans::One(memory) => BufferLayout::Contiguous(memory.span()),
            Spans::Several(pieces) => {
                BufferLayout::Vectored(pieces.iter().map(RegionSlice::span).collect())
            }
        }
    }
}

// SAFETY: as above; a region's memory is writable, and no reference covers it.
unsafe impl RecvBuffer for Buffer {
    #[inline(always)]
    fn destination(&mut self) -> BufferLayout<'_> {
        self.source()
    }
}

/// The two shapes of a request's result.
pub(super) trait Returned: Operand + Clone {
    fn result<T>(outcome: Self::With<T>) -> rucx_ucp::Result<T>;
}

impl Returned for Buffer {
    #[inline(always)]
    fn result<T>(outcome: Self::With<T>) -> rucx_ucp::Result<T> {
        outcome.0
    }
}

impl Returned for () {
    #[inline(always)]
    fn result<T>(outcome: Self::With<T>) -> rucx_ucp::Result<T> {
        outcome
    }
}

/// The requests in flight, oldest first. One that completes immediately is never added.
pub(super) struct Window<T, B = Buffer> {
    buffer: B,
    requests: VecDeque<Request<T, B>>,
    outstanding: usize,
    /// The result of the last request that was collected.
    latest: Option<T>,
}

impl<T, B: Returned> Window<T, B> {
    pub(super) fn new(buffer: B, outstanding: usize) -> Self {
        Self { buffer, requests: VecDeque::with_capacity(outstanding), outstanding, latest: None }
    }

    /// Starts `operation`, after waiting for the oldest if the window is full.
    #[inline(always)]
    pub(super) fn start(
        &mut self,
        link: &Link,
        operation: impl FnOnce(B) -> Request<T, B>,
    ) -> Result<()> {
        if self.requests.len() == self.outstanding {
            self.make_room(link)?;
        }
        let request = operation(self.buffer.clone());
        if self.requests.is_empty() && request.is_done() {
            self.latest = Some(B::result(request.wait(Deadline::NEVER))?);
        } else {
            self.requests.push_back(request);
        }
        Ok(())
    }

    /// Waits for all requests, and returns what the last yielded.
    #[inline(always)]
    pub(super) fn drain(&mut self, link: &Link) -> Result<Option<&T>> {
        while !self.requests.is_empty() {
            self.make_room(link)?;
        }
        Ok(self.latest.as_ref())
    }

    /// Waits for the oldest request, and collects it and the completed ones behind it.
    #[inline(always)]
    fn make_room(&mut self, link: &Link) -> Result<()> {
        link.wait(
            #[inline(always)]
            || self.requests.front().is_none_or(Request::is_done),
        )?;
        while let Some(request) = self.requests.pop_front() {
            self.latest = Some(B::result(request.wait(Deadline::NEVER))?);
            if !self.requests.front().is_some_and(Request::is_done) {
                break;
            }
        }
        Ok(())
    }
}
