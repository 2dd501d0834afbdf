//! Sleeping until a worker has something to do. It wakes for every kind of event.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::Ordering;

use rucx_ucp::{Deadline, Status};

use crate::bindings::*;
use crate::boundary::status;

unsafe fn take_signal(worker: ucp_worker_h) -> bool {
    (*worker).is_signalled.swap(false, Ordering::SeqCst)
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_worker_get_efd(
    worker: ucp_worker_h,
    fd: *mut c_int,
) -> ucs_status_t {
    if (*worker).event_fd.is_some() {
        return UCS_ERR_UNSUPPORTED;
    }
    fd.write((*worker).enter().state().core.as_fd().as_raw_fd());
    UCS_OK
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_worker_arm(worker: ucp_worker_h) -> ucs_status_t {
    let armed = status(|| {
        let entered = (*worker).enter();
        let mut state = entered.state();
        state.is_armed = state.core.arm()? && !take_signal(worker);
        if state.is_armed { Ok(()) } else { Err(Status::NoResource.into()) }
    });
    if armed == UCS_ERR_NO_RESOURCE { UCS_ERR_BUSY } else { armed }
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_worker_wait(worker: ucp_worker_h) -> ucs_status_t {
    status(|| {
        let sleep = (*worker).enter().state().core.prepare_sleep()?;
        let slept = sleep.filter(|_| !take_signal(worker)).map(|it| it.until(Deadline::NEVER));
        slept.unwrap_or(Ok(()))
    })
}

/// Only a hint that the caller polls, as in UCX on x86.
#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_worker_wait_mem(_: ucp_worker_h, _: *mut c_void) {
    std::hint::spin_loop();
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_worker_signal(worker: ucp_worker_h) -> ucs_status_t {
    (*worker).is_signalled.store(true, Ordering::SeqCst);
    (*worker).signaller.signal();
    UCS_OK
}
