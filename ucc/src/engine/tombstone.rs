//! What is left of a communicator that was shrunk and then dropped, while its successor lives.
//!
//! A rank that was left out may be alive, and shrink later. If it found the others gone, it would
//! take them for dead and go on alone. So their old workers stay, each with a sleeping thread that
//! answers with the decision.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;

use rucx_ucp::Signaller;
use rucx_ucs::fork::Origin;
use rucx_ucs::{Deadline, Result, spawn_without_signals};

use super::Engine;

#[derive(Default)]
pub(crate) struct Tombstone(Mutex<State>);

#[derive(Default)]
struct State {
    answer: Vec<u8>,
    has_outsider: bool,
    responder: Option<Responder>,
}

/// Dropping it ends the thread.
struct Responder {
    thread: Option<JoinHandle<()>>,
    is_stopping: Arc<AtomicBool>,
    signaller: Signaller,
    origin: Origin,
}

impl Tombstone {
    /// Sets the answer to any message, and whether it leaves out a rank that may be alive.
    pub(crate) fn set(&self, answer: Vec<u8>, has_outsider: bool) {
        let mut state = self.lock();
        state.answer = answer;
        state.has_outsider |= has_outsider;
    }

    /// If so, later successors keep it too. If not, it serves only members that lack the decision.
    pub(crate) fn has_outsider(&self) -> bool {
        self.lock().has_outsider
    }

    /// Takes over an engine that has no work.
    pub(super) fn take_over(&self, mut engine: Engine) -> Result<()> {
        let (mut state, is_stopping) = (self.lock(), Arc::new(AtomicBool::new(false)));
        engine.protocols = None;
        engine.desk.members.take();
        engine.desk.fabric().retire(std::mem::take(&mut state.answer));
        let (signaller, stop) = (engine.desk.fabric().core().signaller(), is_stopping.clone());
        let thread = spawn_without_signals("rucx-ucc-shrunk", move || {
            if let Err(error) = respond(engine, &stop) {
                rucx_ucs::log!(warn, %error, "cannot answer the ranks that a shrink left out");
            }
        })?;
        state.responder = Some(Responder {
            thread: Some(thread),
            is_stopping,
            signaller,
            origin: Origin::here(),
        });
        Ok(())
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn respond(engine: Engine, is_stopping: &AtomicBool) -> Result<()> {
    let mut fabric = engine.desk.fabric();
    while !is_stopping.load(SeqCst) {
        let is_active = fabric.progress();
        if !fabric.answer_shrink_messages()
            && !is_active
            && let Some(sleep) = fabric.core().prepare_sleep()?
            && !is_stopping.load(SeqCst)
        {
            sleep.until(Deadline::NEVER)?;
        }
    }
    Ok(())
}

impl Drop for Responder {
    fn drop(&mut self) {
        if self.origin.is_inherited() {
            return std::mem::forget(self.thread.take());
        }
        self.is_stopping.store(true, SeqCst);
        self.signaller.signal();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
