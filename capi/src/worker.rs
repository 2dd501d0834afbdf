//! Creating and querying workers, and `ucp_worker_progress`, which runs the program's callbacks.

use std::cell::{RefCell, RefMut};
use std::ffi::c_uint;
use std::sync::atomic::AtomicBool;

use parking_lot::ReentrantMutex;
use rucx_ucp::raw::{Core, Event};
use rucx_ucp::{MAX_HEADER, WorkerOptions};
use rucx_ucs::usage::{self, Usage};
use rustc_hash::FxHashMap;

use crate::active::{self, Descriptor};
use crate::bindings::*;
use crate::boundary::{
    entity_name, give_bytes, into_handle, invalid, print_report, read_address, status, text,
};
use crate::idle::yield_if_idle;
use crate::request::MAX_DESCRIPTION;
use crate::state::am_handler;
use crate::state::endpoint::Handles;
use crate::state::event_fd::EventFdRegistration;
use crate::state::request::Pool;
use crate::state::worker::{Entered, State, Worker};
use crate::{endpoint, listener};

/// After this many idle calls of `progress` in a row, the thread may yield or sleep.
const IDLE_AFTER: u64 = 64;

impl Entered<'_> {
    /// Runs the callbacks of all events, and counts them.
    #[inline(never)]
    unsafe fn dispatch_events(worker: &Worker) -> usize {
        let (this, mut count) = (worker.enter(), 0);
        loop {
            let Some(event) = this.complete_requests(this.state()).core.next_event() else {
                return count;
            };
            this.on_event(event);
            count += 1;
        }
    }

    unsafe fn on_event(&self, event: Event) {
        match event {
            Event::Message { id, message } => active::deliver(self, id, message),
            Event::ConnectionRequest(request) => listener::on_connection_request(self, request),
            Event::Disconnected { endpoint, error } => {
                endpoint::on_disconnected(self, endpoint, &error)
            }
            _ => {}
        }
    }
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
    let (worker, mut state) = (entered.worker, entered.state());
    // UCX's progress leaves a worker armed. Ours does not, so the program must get to arm it again.
    state.wake_sleepers();
    if state.core.poll() || state.core.has_events() {
        return deliver(&entered, state);
    }
    state.idle_polls += 1;
    let idle_polls = state.idle_polls;
    drop(state);
    drop(entered);
    if idle_polls >= IDLE_AFTER && worker.yields_when_idle {
        return back_off(worker, idle_polls == IDLE_AFTER);
    }
    0
}

/// Finishes a round that has work, and runs its callbacks.
#[inline(always)]
unsafe fn deliver<'a>(entered: &'a Entered<'_>, mut state: RefMut<'a, State>) -> c_uint {
    let mut work = 0;
    loop {
        let State { core, handlers, .. } = &mut *state;
        let found = core.deliver(
            &mut work,
            #[inline(always)]
            |id, _| am_handler::transient(handlers, id),
        );
        let Some((handler, message)) = found else { break };
        core.prepare_reply();
        drop(state);
        active::deliver_in_place(entered, handler, message);
        state = entered.state();
        state.core.release_in_place();
    }
    state.idle_polls = 0;
    let state = entered.complete_requests(state);
    if state.core.has_events() {
        drop(state);
        return work.max(Entered::dispatch_events(entered.worker)) as c_uint;
    }
    work as c_uint
}

#[inline(never)]
extern "C" fn back_off(worker: &Worker, is_new_wait: bool) -> c_uint {
    // A program with no request here is waiting for something else, which a sleep would delay.
    yield_if_idle(is_new_wait, || worker.enter().state().core.has_requests());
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
            event_fd: EventFdRegistration::new(&core, params)?,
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
                endpoints: Handles::default(),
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
        answer!(attr.max_debug_string if UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING => MAX_DESCRIPTION);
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
