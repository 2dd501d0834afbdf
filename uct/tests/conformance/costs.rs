//! In the steady state a message allocates nothing, and within one host it makes no system call.

use rucx_testkit::{rdma, spawn, system_calls, until_no_allocation};
use rucx_uct::*;

use crate::harness::{Case, Side};

crate::group!(costs: a_message_costs_no_allocation_and_in_memory_no_system_call);

/// Adds up what arrives, and allocates nothing itself.
#[derive(Default)]
struct Tally {
    messages: u64,
    sum: u64,
}

impl EventSink for Tally {
    fn message(&mut self, core: &mut Core, envelope: Envelope) {
        let mut word = [0; 8];
        core.read_payload(0, &mut word).unwrap();
        assert_eq!(u64::from_ne_bytes(word), envelope.header);
        self.messages += 1;
        self.sum += envelope.header;
    }

    fn event(&mut self, _: &mut Core, event: Event) {
        assert!(!matches!(event, Event::Disconnected { .. }), "{event:?}");
    }
}

/// Sends `count` messages from `from` to `to`, polling both in turn on this thread.
fn stream(from: &mut Side, mut to: Option<&mut Side>, count: u64) {
    let (endpoint, mut tally, mut sent) = (from.endpoint(), Tally::default(), 0_u64);
    while tally.messages < count {
        for _ in 0..(count - sent).min(sent % 7 + 1) {
            let bytes = sent.to_ne_bytes();
            let outcome = match sent % 2 {
                0 => from.core.am_short(endpoint, 0, sent, &bytes),
                _ => from.core.am_bcopy(endpoint, 0, sent, &[(&bytes).into(), (&[0; 500]).into()]),
            };
            assert!(outcome.as_ref().err().is_none_or(Error::is_no_resource));
            sent += u64::from(outcome.is_ok());
        }
        from.core.progress(&mut tally);
        if let Some(to) = &mut to {
            to.core.progress(&mut tally);
        }
    }
    assert_eq!(tally.sum, count * (count - 1) / 2);
}

pub(crate) fn a_message_costs_no_allocation_and_in_memory_no_system_call(case: Case<'_>) {
    let child = spawn(case.spec.to_owned(), |_, spec| {
        let case = Case::new(&spec);
        let mut near = Side::open(case, 0);
        let mut far = (case.transport() != "self").then(|| Side::open(case, 1));
        near.connect(&far.as_ref().unwrap_or(&near).address(), &ConnectOptions::new());
        far.as_mut().map(Side::accept);
        let count = rdma::rounds(20_000, 500);

        until_no_allocation(|| stream(&mut near, far.as_mut(), count));
        if !near.has(Capabilities::INTER_NODE) {
            assert_eq!(system_calls(|| stream(&mut near, far.as_mut(), count)), []);
        }
    });
    child.join();
}
