//! Atomics: each operation's result and effect, and atomicity against the target's CPU.

use std::sync::atomic::Ordering::SeqCst;

use rucx_testkit::rdma;
use rucx_uct::*;

use crate::harness::{Case, Pair, Side, assert_fails};
use crate::rma::contents;

crate::group!(atomics:
    each_operation_changes_one_word_and_returns_its_old_value,
    a_misaligned_or_forbidden_atomic_is_refused,
    concurrent_increments_are_never_lost,
);

/// Every operation at both widths, with this operand and, for compare-swap, this expected value.
pub(crate) fn every_operation(
    operand: u64,
    expected: u64,
) -> impl Iterator<Item = (AtomicOp, Width)> {
    let simple = [AtomicOp::Add, AtomicOp::And, AtomicOp::Or, AtomicOp::Xor, AtomicOp::Swap];
    let all = simple
        .into_iter()
        .map(move |op| op(operand))
        .chain([AtomicOp::CompareSwap { expected, new: operand }]);
    all.flat_map(|op| [(op, Width::U32), (op, Width::U64)])
}

/// The oracle, written apart from the library's own arithmetic.
fn apply(op: AtomicOp, old: u64, mask: u64) -> u64 {
    mask & match op {
        AtomicOp::Add(value) => old.wrapping_add(value),
        AtomicOp::And(value) => old & value,
        AtomicOp::Or(value) => old | value,
        AtomicOp::Xor(value) => old ^ value,
        AtomicOp::Swap(value) => value,
        AtomicOp::CompareSwap { expected, new } => {
            if old == expected & mask {
                new
            } else {
                old
            }
        }
        _ => panic!("the oracle does not know {op:?}"),
    }
}

pub(crate) fn each_operation_changes_one_word_and_returns_its_old_value(case: Case<'_>) {
    // Their sum carries out of both widths.
    const OLD: u64 = 0xf123_4567_89ab_cdef;
    const OPERAND: u64 = 0x8f0f_00ff_f0f0_1234;
    let mut pair = Pair::new(case);
    let (key, attributes) = (pair.target(24), pair.near.attributes.clone());
    let failing_swaps =
        every_operation(OPERAND, OLD + 1).filter(|(op, _)| op.kind() == AtomicOps::COMPARE_SWAP);
    let all = every_operation(OPERAND, OLD).chain(failing_swaps);
    for (op, width) in all.filter(|(op, width)| attributes.atomics(*width).contains(op.kind())) {
        let mask = u64::MAX >> (64 - 8 * width.bytes());
        let around = |word: u64| {
            let mut bytes = vec![0x55; 24];
            bytes[8..][..width.bytes()].copy_from_slice(&word.to_le_bytes()[..width.bytes()]);
            bytes
        };
        for fetching in [true, false] {
            pair.far(around(OLD), |far, bytes| far.target().write(0, &bytes).unwrap());
            if fetching {
                let old = pair
                    .near
                    .perform(|core, to, token| core.atomic(to, op, width, &key, 8, Some(token)));
                assert_eq!(old.unwrap(), OLD & mask, "{op:?} {width:?}");
            } else {
                let _ =
                    pair.near.retry(|core, to| core.atomic(to, op, width, &key, 8, None)).unwrap();
                pair.near.flush().unwrap();
            }
            let found = pair.far_alone((), |far, ()| contents(far.target()));
            assert_eq!(found, around(apply(op, OLD & mask, mask)), "{op:?} {width:?}");
        }
    }
}

fn increment(side: &mut Side, key: &RemoteKey, offset: u64) -> Result<u64> {
    side.perform(|core, to, token| {
        core.atomic(to, AtomicOp::Add(1), Width::U64, key, offset, Some(token))
    })
}

pub(crate) fn a_misaligned_or_forbidden_atomic_is_refused(case: Case<'_>) {
    let mut pair = Pair::new(case);
    let key = pair.target(20);
    assert_fails(increment(&mut pair.near, &key, 4), Status::InvalidParam);
    assert_fails(increment(&mut pair.near, &key, 16), Status::OutOfRange);
    assert_eq!(increment(&mut pair.near, &key, 8).unwrap(), 0);
    let packed = pair.far((), |far, ()| {
        far.target.insert(far.expose(vec![0; 8], Access::READ | Access::WRITE)).key().to_bytes()
    });
    assert_fails(
        increment(&mut pair.near, &RemoteKey::from_bytes(&packed).unwrap(), 0),
        Status::Rejected,
    );
    pair.assert_usable();
}

pub(crate) fn concurrent_increments_are_never_lost(case: Case<'_>) {
    let mut pair = Pair::new(case);
    let (key, count) = (pair.target(8), rdma::rounds(3000_u64, 200));
    // The far side adds in the upper half of the word, with its CPU where that is promised to be
    // coherent, and otherwise through its own adapter.
    let rival = |far: &mut Side, count: u64| {
        let (word, mut added) = (far.target().slice(0, 8).unwrap(), 0);
        let (key, served) = (far.target().key(), far.endpoint);
        if !far.has(Capabilities::ATOMIC_CPU) {
            far.connect(&far.address(), &ConnectOptions::new());
        }
        rucx_testkit::until("every increment", || {
            far.progress();
            let op = AtomicOp::Add(1 << 32);
            added += 1;
            let old = match far.has(Capabilities::ATOMIC_CPU) {
                true => word.atomic_u64(0).unwrap().fetch_add(1 << 32, SeqCst),
                false => far
                    .perform(|core, to, token| {
                        core.atomic(to, op, Width::U64, &key, 0, Some(token))
                    })
                    .unwrap(),
            };
            old & 0xffff_ffff == count
        });
        far.endpoint = served;
        assert_eq!(word.atomic_u64(0).unwrap().load(SeqCst), added << 32 | count);
    };
    pair.both(count, rival, |near| {
        (0..count)
            .for_each(|done| assert_eq!(increment(near, &key, 0).unwrap() & 0xffff_ffff, done));
    });
}
