//! `ucp_worker_params_t::event_fd`: an epoll set of the program's, to which the worker adds itself.

use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd};

use nix::errno::Errno;
use rucx_ucp::raw::Core;
use rucx_ucp::{Error, Result};

use crate::bindings::*;

/// Keeps a worker's descriptor in the program's epoll set until it is dropped.
pub(crate) struct EventFdRegistration {
    set: c_int,
    worker_fd: c_int,
}

impl EventFdRegistration {
    pub(crate) unsafe fn new(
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
        let worker_fd = core.as_fd().as_raw_fd();
        Errno::result(libc::epoll_ctl(set, libc::EPOLL_CTL_ADD, worker_fd, &raw mut event))
            .map_err(|errno| Error::os("add the worker to event_fd", errno))?;
        Ok(Some(Self { set, worker_fd }))
    }
}

impl Drop for EventFdRegistration {
    fn drop(&mut self) {
        // SAFETY: this operation reads no event. It fails harmlessly if the set has been closed.
        unsafe {
            libc::epoll_ctl(self.set, libc::EPOLL_CTL_DEL, self.worker_fd, std::ptr::null_mut())
        };
    }
}
