//! Workers: their lock, their state, and the progress that runs callbacks.
//!
//! As in UCX, callbacks run with the lock held, and may call back in. So the lock is reentrant,
//! and the state is only borrowed between callbacks.

use std::cell::{RefCell, RefMut};
use std::ffi::c_uint;
use std::sync::atomic::AtomicBool;

use parking_lot::{ReentrantMutex, ReentrantMutexGuard};
use rucx_ucp::raw::{Core, Event, ListenerId};
use rucx_ucp::{Address, Deadline, MAX_HEADER, Result, Signaller, WorkerOptions};
use rucx_ucs::usage::{self, Usage};
use rucx_ucs::{WaitStep, Waiter};
use rustc_hash::FxHashMap;

use crate::active::{self, Descriptor, Handler};
use crate::bindings::*;
use crate::boundary::{
    entity_name, give_bytes, into_handle, invalid, packed, print_report, status, text,
};
use crate::request::{self, Pool};
use crate::wakeup::CallersSet;
use crate::{endpoint, listener};

/// Calls of `progress` in a row that find nothing, after which the waiting policy has a say.
const IDLE_AFTER: u64 = 64;

pub(crate) struct Worker {
    lock: Option<ReentrantMutex<()>>,
    // Before the state, whose descriptor it holds.
    pub(crate) callers_set: Option<CallersSet>,
    state: RefCell<State>,
    pub(crate) signaller: Signaller,
    /// A signal that came while nobody slept still ends the next sleep.
    pub(crate) is_signalled: AtomicBool,
    pub(crate) client_id: u64,
    /// The program wants the data of active messages aligned.
    pub(crate) aligns_messages: bool,
    yields_when_idle: bool,
    thread_mode: ucs_thread_mode_t,
    name: String,
}

pub(crate) struct State {
    // Before the requests, so that no operation outlives them.
    pub(crate) core: Core,
    pub(crate) requests: Pool,
    pub(crate) handlers: Vec<Option<Handler>>,
    pub(crate) endpoints: endpoint::Handles,
    pub(crate) listeners: FxHashMap<ListenerId, ucp_listener_h>,
    /// The program has armed the descriptor, and may be asleep on it.
    pub(crate) is_armed: bool,
    idle_polls: u64,
}

/// A thread's turn with a worker.
pub(crate) struct Entered<'a> {
    pub(crate) worker: &'a Worker,
    _guard: Option<ReentrantMutexGuard<'a, ()>>,
}

impl Worker {
    #[inline(always)]
    pub(crate) fn enter(&self) -> Entered<'_> {
        Entered { worker: self, _guard: self.lock.as_ref().map(ReentrantMutex::lock) }
    }

    /// As [`enter`](Self::enter), if that takes no lock.
    #[inline(always)]
    pub(crate) fn enter_unshared(&self) -> Option<Entered<'_>> {
        if self.lock.is_some() { None } else { Some(Entered { worker: self, _guard: None }) }
    }

    /// Runs `body` within the worker. It is compiled once with the lock and once without.
    #[inline(always)]
    pub(crate) fn with_entered<T>(&self, body: impl FnOnce(Entered<'_>) -> T) -> T {
        #[inline(never)]
        fn locked<T>(worker: &Worker, body: impl FnOnce(Entered<'_>) -> T) -> T {
            body(worker.enter())
        }

        match self.enter_unshared() {
            Some(entered) => body(entered),
            None => locked(self, body),
        }
    }

    pub(crate) fn handle(&self) -> ucp_worker_h {
        std::ptr::from_ref(self).cast_mut()
    }
}

impl Entered<'_> {
    #[inline(always)]
    pub(crate) fn state(&self) -> RefMut<'_, State> {
        self.worker.state.borrow_mut()
    }

    /// Runs the callbacks of all events, and counts them.
    #[inline(always)]
    unsafe fn dispatch(&self) -> usize {
        let count = self.dispatch_completions();
        if self.state().core.has_events() {
            count + Self::dispatch_events(self.worker)
        } else {
            count
        }
    }

    #[inline(never)]
    unsafe fn dispatch_events(worker: &Worker) -> usize {
        let (this, mut count) = (worker.enter(), 0);
        loop {
            count += this.dispatch_completions();
            let Some(event) = this.state().core.next_event() else { return count };
            this.announce(event);
            count += 1;
        }
    }

    /// Runs only the callbacks of requests, and counts them.
    #[inline(always)]
    pub(crate) unsafe fn dispatch_completions(&self) -> usize {
        let mut count = 0;
        loop {
            let Some(record) = self.state().core.next_completion() else { return count };
            request::complete(self, record);
            count += 1;
        }
    }

    unsafe fn announce(&self, event: Event) {
        match event {
            Event::Message { id, message } => active::deliver(self, id, message),
            Event::ConnectionRequest(request) => listener::announce(self, request),
            Event::Disconnected { endpoint, error } => {
                endpoint::announce_end(self, endpoint, &error)
            }
            _ => {}
        }
    }
}

impl State {
    /// Wakes whoever sleeps on the worker, so that they see new work through and arm it again.
    #[inline(always)]
    pub(crate) fn wake_sleepers(&mut self) {
        self.core.wake_sleepers();
        if self.is_armed {
            self.disarm();
        }
    }

    #[cold]
    #[inline(never)]
    fn disarm(&mut self) {
        self.is_armed = false;
        self.core.signaller().signal();
    }
}

/// Programs wait by calling `progress` in a loop. With more of them than cores, that only keeps
/// the awaited peer from running.
#[inline(never)]
pub(crate) fn yield_if_idle(is_new_wait: bool, may_sleep: impl FnOnce() -> bool) {
    thread_local! {
        static WAITER: RefCell<Waiter> = RefCell::new(Waiter::new(Deadline::NEVER));
    }
    WAITER.with_borrow_mut(|waiter| {
        if is_new_wait {
            *waiter = Waiter::new(Deadline::NEVER);
        }
        if waiter.step(false) == WaitStep::Sleep {
            waiter.back_off(may_sleep);
        }
    });
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_worker_progress(worker: ucp_worker_h) -> c_uint {
    (*worker).with_entered(
        #[inline(always)]
        |entered| progress(entered),
    )
}

#[inline(always)]
unsafe fn progress(entered: Entered<'_>) -> c_uint {
    let (worker, mut state, mut in_place) = (entered.worker, entered.state(), None);
    // UCX's progress leaves a worker armed. Ours does not, so the program must get to arm it again.
    state.wake_sleepers();
    let State { core, handlers, .. } = &mut *state;
    let work = core.progress_in_place(
        #[inline(always)]
        |id| active::transient(handlers, id),
        &mut in_place,
    );
    if work > 0 || state.core.has_events() {
        state.idle_polls = 0;
        drop(state);
        if let Some((handler, message)) = in_place {
            active::deliver_in_place(&entered, handler, message);
        }
        return work.max(entered.dispatch()) as c_uint;
    }
    state.idle_polls += 1;
    let idle_polls = state.idle_polls;
    drop(state);
    drop(entered);
    if idle_polls >= IDLE_AFTER && worker.yields_when_idle {
        // A program with no request here is waiting for something else, which a sleep would delay.
        yield_if_idle(idle_polls == IDLE_AFTER, || worker.enter().state().core.has_requests());
    }
    0
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_worker_create(
    context: ucp_context_h,
    params: *const ucp_worker_params_t,
    worker: *mut ucp_worker_h,
) -> ucs_status_t {
    status(|| {
        let (context, config) = (&*context, (*context).inner.config());
        let thread_mode = given!(params.thread_mode if UCP_WORKER_PARAM_FIELD_THREAD_MODE);
        let thread_mode = thread_mode.unwrap_or(UCS_THREAD_MODE_SINGLE);
        if thread_mode >= UCS_THREAD_MODE_LAST {
            return Err(invalid("there is no such thread mode"));
        }
        let alignment =
            given!(params.am_alignment if UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT).unwrap_or(0);
        let options = WorkerOptions::new()
            .passive_targets(true)
            .log_traffic(true)
            .headroom(size_of::<Descriptor>())
            .alignment(alignment)
            .unbounded(!config.is_set("UNEXPECTED_LIMIT"));
        let core = Core::new(&context.inner, &options)?;
        usage::report(Usage::Worker);
        let name = given!(params.name if UCP_WORKER_PARAM_FIELD_NAME).and_then(|name| text(name));
        worker.write(into_handle(Worker {
            lock: (thread_mode == UCS_THREAD_MODE_MULTI).then(ReentrantMutex::default),
            callers_set: CallersSet::join(&core, params)?,
            signaller: core.signaller(),
            is_signalled: AtomicBool::new(false),
            client_id: given!(params.client_id if UCP_WORKER_PARAM_FIELD_CLIENT_ID).unwrap_or(0),
            aligns_messages: alignment > 1,
            yields_when_idle: config.idle_yield(),
            thread_mode,
            name: name.unwrap_or_else(|| format!("rucx:{}", std::process::id())),
            state: RefCell::new(State {
                core,
                requests: Pool::new(context.user_space)?,
                handlers: Vec::new(),
                endpoints: endpoint::Handles::default(),
                listeners: FxHashMap::default(),
                is_armed: false,
                idle_polls: 0,
            }),
        }));
        Ok(())
    })
}

/// Ends whatever is still open, without callbacks.
#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_worker_destroy(worker: ucp_worker_h) {
    let mut worker = Box::from_raw(worker);
    let state = worker.state.get_mut();
    state.listeners.drain().for_each(|(_, handle)| drop(Box::from_raw(handle)));
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_worker_query(
    worker: ucp_worker_h,
    attr: *mut ucp_worker_attr_t,
) -> ucs_status_t {
    status(|| {
        answer!(attr.thread_mode if UCP_WORKER_ATTR_FIELD_THREAD_MODE => (*worker).thread_mode);
        answer!(attr.max_am_header if UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER => MAX_HEADER);
        answer!(attr.name if UCP_WORKER_ATTR_FIELD_NAME => entity_name(&(*worker).name));
        answer!(attr.max_debug_string if UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING => request::MAX_DESCRIPTION);
        if (*attr).field_mask & u64::from(UCP_WORKER_ATTR_FIELD_ADDRESS) == 0 {
            return Ok(());
        }
        let mut address = (*worker).enter().state().core.address().clone();
        let flags = given!(attr.address_flags if UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS).unwrap_or(0);
        if flags & UCP_WORKER_ADDRESS_FLAG_NET_ONLY != 0 {
            address = address.network_only();
        }
        give_bytes(&address.to_bytes(), &raw mut (*attr).address, &raw mut (*attr).address_length)
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_worker_get_address(
    worker: ucp_worker_h,
    address: *mut *mut ucp_address_t,
    len: *mut usize,
) -> ucs_status_t {
    status(|| give_bytes(&(*worker).enter().state().core.address().to_bytes(), address, len))
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_worker_release_address(
    _: ucp_worker_h,
    address: *mut ucp_address_t,
) {
    libc::free(address.cast());
}

pub(crate) unsafe fn read_address(address: *const ucp_address_t) -> Result<Address> {
    Address::from_bytes(packed(address.cast(), Address::packed_len)?)
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_worker_address_query(
    address: *mut ucp_address_t,
    attr: *mut ucp_worker_address_attr_t,
) -> ucs_status_t {
    status(|| {
        answer!(attr.worker_uid if UCP_WORKER_ADDRESS_ATTR_FIELD_UID => read_address(address)?.worker_id());
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_worker_print_info(
    worker: ucp_worker_h,
    stream: *mut libc::FILE,
) {
    let address = (*worker).enter().state().core.address().clone();
    let body = format!("address: {} bytes, {address:?}", address.to_bytes().len());
    print_report(stream, &format!("UCP worker '{}'", (*worker).name), &body);
}
