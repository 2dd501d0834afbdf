//! A connection's part in two-sided reads: it carries their control messages, and gives them progress.

use rucx_ucs::Result;

use super::{Connection, Reply, Shortage, TxPools};
use crate::transport::Events;
use crate::transport::ib::{Piece, Work};
use crate::transport::rc::two_sided::{Control, TwoSided, WindowRange};

impl Connection {
    /// Starts to read a window that the peer's worker serves.
    pub(crate) fn read_two_sided(
        &mut self,
        pools: &mut TxPools,
        range: WindowRange,
        destination: &[Piece],
        token: u64,
    ) -> Result<()> {
        self.check_running()?;
        if !self.has_room_for_read() {
            return Err(self.refuse(pools, Shortage::READ));
        }
        let main = self.queue_pair.as_ref().expect("a connection that runs has its queue pair");
        let reader = &mut self.two_sided.get_or_insert_default().reader;
        reader.start(main, range, destination, token)?;
        self.send_controls(pools);
        self.list(pools);
        Ok(())
    }

    pub(super) fn has_room_for_read(&self) -> bool {
        self.two_sided.as_ref().is_none_or(|it| it.reader.has_room())
    }

    /// Takes a control message that came with a credit, which is free again at once.
    pub(crate) fn take_control(&mut self, pools: &mut TxPools, control: Control) {
        self.two_sided.get_or_insert_default().inbox.push_back(control);
        self.owed_credits += 1;
        self.list(pools);
    }

    /// Says whether there is more to do.
    pub(super) fn progress_two_sided(&mut self, pools: &mut TxPools, events: &mut Events) -> bool {
        let (Some(two_sided), Some(main)) = (&mut self.two_sided, &self.queue_pair) else {
            return false;
        };
        two_sided.progress(main, events);
        self.send_controls(pools);
        self.two_sided.as_deref().is_some_and(TwoSided::is_busy)
    }

    fn send_controls(&mut self, pools: &mut TxPools) {
        // A control message that finds no room stays at the head of its queue, and the connection
        // stays on the service list.
        while let Some(control) = self.two_sided.as_deref().and_then(TwoSided::peek_control)
            && self.admit(pools, true).is_ok()
            && self.start_copy(pools, Work::Send, &control.pack(), (&[], 0), Reply::None).is_ok()
        {
            self.two_sided.iter_mut().for_each(|it| it.pop_control());
        }
    }

    /// Cancels the operation if it is a two-sided read.
    pub(crate) fn recall(&mut self, pools: &mut TxPools, token: u64, events: &mut Events) {
        if let Some(two_sided) = &mut self.two_sided {
            two_sided.reader.cancel(token, events);
            self.send_controls(pools);
            self.list(pools);
        }
    }

    /// Cancels the operation if it is a two-sided read, or a window for such reads.
    pub(super) fn cancel_two_sided(
        &mut self,
        pools: &mut TxPools,
        token: u64,
        events: &mut Events,
    ) {
        if let Some(two_sided) = &mut self.two_sided {
            two_sided.cancel(token, events);
            self.send_controls(pools);
            self.list(pools);
        }
    }

    /// False if there is work already.
    pub(crate) fn arm_two_sided(&mut self) -> bool {
        self.two_sided.as_deref_mut().is_none_or(TwoSided::arm)
    }
}
