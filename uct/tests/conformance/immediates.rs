//! Put with immediate: the value arrives after the bytes, once, and in order.

use rucx_testkit::{pattern, rdma};

use crate::harness::{Case, Pair, Side};
use crate::rma::contents;

crate::group!(immediates: an_immediate_follows_its_bytes, a_burst_of_empty_immediates_keeps_its_order);

pub(crate) fn next_immediate(side: &mut Side) -> u32 {
    side.wait("an immediate", |side| !side.log.immediates.is_empty());
    side.log.immediates.pop_front().unwrap()
}

pub(crate) fn an_immediate_follows_its_bytes(case: Case<'_>) {
    let mut pair = Pair::new(case);
    for (value, len) in [(0, 1), (0x0102_0304, 0), (u32::MAX, 5000), (7, 300_000)] {
        let (key, source) = (pair.target(len), pair.near.operand(value.into(), len));
        let check = |far: &mut Side, value: u32| {
            assert_eq!(next_immediate(far), value);
            pattern::check(&contents(far.target()), value.into());
        };
        pair.both(value, check, |near| {
            // SAFETY: `perform` waits for the completion.
            near.perform(|core, to, token| unsafe {
                core.put_zcopy(to, &[source.span()], &key, 0, Some(value), Some(token))
            })
            .unwrap();
        });
    }
    pair.assert_usable();
    pair.far((), |far, ()| assert!(far.log.immediates.is_empty()));
}

pub(crate) fn a_burst_of_empty_immediates_keeps_its_order(case: Case<'_>) {
    let mut pair = Pair::new(case);
    let (key, count) = (pair.target(8), rdma::rounds(20_000, 1500));
    pair.both(
        count,
        |far, count| (0..count).for_each(|value| assert_eq!(next_immediate(far), value)),
        |near| {
            for value in 0..count {
                // SAFETY: the operation has no buffer.
                let _ = near
                    .retry(|core, to| unsafe {
                        core.put_zcopy(to, &[], &key, 0, Some(value), None)
                    })
                    .unwrap();
            }
        },
    );
}
