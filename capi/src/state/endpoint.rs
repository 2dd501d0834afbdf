//! Endpoint handles, and a worker's table of them.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ffi::{CString, c_void};

use rucx_ucp::EndpointId;
use rustc_hash::FxHashMap;

use crate::bindings::*;
use crate::boundary::into_handle;

/// How many reply endpoints are kept after their peers have left. UCX keeps none.
const MAX_DISCONNECTED: usize = 4096;

/// The fields that change are only touched under the worker's lock.
#[derive(Default)]
pub(crate) struct Endpoint {
    pub(crate) worker: ucp_worker_h,
    pub(crate) id: EndpointId,
    pub(crate) user_data: Cell<*mut c_void>,
    pub(crate) handler: Cell<Option<ucp_err_handler_t>>,
    /// The program expects that either side may go away at any time.
    pub(crate) handles_failure: Cell<bool>,
    /// The program has made, accepted or modified it, and so will close it.
    pub(crate) is_owned: Cell<bool>,
    /// It is in the list of disconnected endpoints.
    is_disconnected: Cell<bool>,
    /// Boxed, since few endpoints have any.
    pub(crate) texts: RefCell<Option<Box<Texts>>>,
}

#[derive(Default)]
pub(crate) struct Texts {
    pub(crate) name: Option<String>,
    /// What `ucp_ep_query` has pointed to.
    pub(crate) strings: Vec<CString>,
}

/// The handles of a worker's endpoints.
///
/// One that the program has made lasts until it is closed. One that a handler got as
/// `reply_ep` outlasts its peer, since the program may have kept it and is not told when that peer leaves.
#[derive(Default)]
pub(crate) struct Handles {
    by_id: FxHashMap<EndpointId, ucp_ep_h>,
    /// The reply endpoints whose peers have left, oldest first.
    disconnected: VecDeque<EndpointId>,
}

impl Handles {
    pub(crate) fn get(&self, id: EndpointId) -> Option<ucp_ep_h> {
        self.by_id.get(&id).copied()
    }

    pub(crate) fn get_or_make(&mut self, worker: ucp_worker_h, id: EndpointId) -> ucp_ep_h {
        let make = || into_handle(Endpoint { worker, id, ..Endpoint::default() });
        *self.by_id.entry(id).or_insert_with(make)
    }

    /// The handle for `reply_ep`. An endpoint that `is_closed` already gets no later disconnect event.
    pub(crate) unsafe fn for_reply(
        &mut self,
        worker: ucp_worker_h,
        id: EndpointId,
        is_closed: bool,
    ) -> ucp_ep_h {
        let is_new = self.get(id).is_none();
        let handle = self.get_or_make(worker, id);
        if is_new && is_closed {
            self.mark_disconnected(id);
        }
        handle
    }

    pub(crate) unsafe fn free(&mut self, id: EndpointId) {
        self.by_id.remove(&id).into_iter().for_each(|ep| drop(Box::from_raw(ep)));
    }

    unsafe fn is_reply_only(&self, id: EndpointId) -> bool {
        self.get(id).is_some_and(|ep| !(*ep).is_owned.get())
    }

    pub(crate) unsafe fn mark_disconnected(&mut self, id: EndpointId) {
        if self.is_reply_only(id)
            && self.get(id).is_some_and(|ep| !(*ep).is_disconnected.replace(true))
        {
            self.disconnected.push_back(id);
        }
        if self.disconnected.len() > MAX_DISCONNECTED
            && let Some(oldest) = self.disconnected.pop_front().filter(|&id| self.is_reply_only(id))
        {
            self.free(oldest);
        }
    }
}

impl Drop for Handles {
    fn drop(&mut self) {
        // SAFETY: `get_or_make` made each, and the program is done with the worker.
        self.by_id.values().for_each(|&ep| drop(unsafe { Box::from_raw(ep) }));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_latest_reply_endpoints_outlast_their_peers() {
        let mut handles = Handles::default();
        let ids: Vec<_> = (1..=3 * MAX_DISCONNECTED as u64).map(EndpointId::from_bits).collect();
        let [connected, made, adopted] =
            [0, 1, 2].map(|index| handles.get_or_make(std::ptr::null_mut(), ids[index]));
        // SAFETY: the handles are live, and their worker is not used.
        unsafe {
            (*made).is_owned.set(true);
            ids[1..3].iter().for_each(|&id| handles.mark_disconnected(id));
            (*adopted).is_owned.set(true);
            for &id in &ids[3..] {
                // It is already closed when the handler gets it, and its disconnect event follows.
                handles.for_reply(std::ptr::null_mut(), id, true);
                handles.mark_disconnected(id);
            }
        }
        let kept = [0, 1, 2].map(|index| handles.get(ids[index]));
        assert_eq!(kept, [connected, made, adopted].map(Some));
        assert!(ids.iter().rev().take(MAX_DISCONNECTED).all(|&id| handles.get(id).is_some()));
        assert_eq!(handles.by_id.len(), 3 + MAX_DISCONNECTED);
    }
}
