//! Yielding the CPU while a program polls an idle worker.

use std::cell::RefCell;

use rucx_ucp::Deadline;
use rucx_ucs::{WaitStep, Waiter};

/// Programs wait by calling `progress` in a loop. With more processes than cores, that loop keeps
/// the awaited peer from running, so it yields.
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
