//! Sleeping until a worker has something to do. It wakes for every kind of event.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::Ordering;

use nix::errno::Errno;
use rucx_ucp::raw::Core;
use rucx_ucp::{Deadline, Error, Result, Status};

use crate::bindings::*;
use crate::boundary::status;

/// The place of a worker's descriptor in the program's own epoll set.
pub(crate) struct CallersSet {
    set: c_int,
    member: c_int,
}

impl CallersSet {
    pub(crate) unsafe fn join(
        core: &Core,
        params: *const ucp_worker_params_t,
    ) -> Result<Option<Self>> {
        let Some(set) = given!(params.event_fd if UCP_WORKER_PARAM_FIELD_EVENT_FD) else {
            return Ok(None);
        };
        let wanted = given!(params.events if UCP_WORKER_PARAM_FIELD_EVENTS).unwrap_or(0);
        let user_data = given!(params.user_data if UCP_WORKER_PARAM_FIELD_USER_DATA);
        let edge = if wanted & UCP_WAKEUP_EDGE == 0 { 0 } else { libc::EPOLLET };
        let mut event = libc::epoll_event {
            events: (libc::EPOLLIN | edge) as u32,
            u64: user_data.unwrap_or_default().addr() as u64,
        };
        let member = core.as_fd().as_raw_fd();
        Errno::result(libc::epoll_ctl(set, libc::EPOLL_CTL_ADD, member, &raw mut event))
            .map_err(|errno| Error::os("add the worker to event_fd", errno))?;
        Ok(Some(Self { set, member }))
    }
}

impl Drop for CallersSet {
    fn drop(&mut self) {
        // SAFETY: this operation reads no event. It fails harmlessly if the set has been closed.
        unsafe {
            libc::epoll_ctl(self.set, libc::EPOLL_CTL_DEL, self.member, std::ptr::null_mut())
        };
    }
}

unsafe fn take_signal(worker: ucp_worker_h) -> bool {
    (*worker).is_signalled.swap(false, Ordering::SeqCst)
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_worker_get_efd(
    worker: ucp_worker_h,
    fd: *mut c_int,
) -> ucs_status_t {
    if (*worker).callers_set.is_some() {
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
