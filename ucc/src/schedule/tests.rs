//! Runs the schedules on symbols, which record whose numbers went into them and in what order.

use super::Schedule::*;
use super::*;

const MOST: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Symbol {
    /// The same for any order of the same terms.
    terms: u64,
    /// Differs with order and bracketing, as floats do.
    expression: u64,
}

fn mix(value: u64) -> u64 {
    let value = (value ^ value >> 31).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (value ^ value >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9)
}

fn input(member: usize, block: usize) -> Symbol {
    let name = mix((member * MOST + block + 1) as u64);
    Symbol { terms: name, expression: name }
}

fn combine(left: Symbol, right: Symbol) -> Symbol {
    let expression = mix(mix(left.expression).wrapping_add(right.expression));
    Symbol { terms: left.terms.wrapping_add(right.terms), expression }
}

fn all_terms(n: usize, block: usize) -> u64 {
    (0..n).map(|member| input(member, block).terms).fold(0, u64::wrapping_add)
}

/// Every member's buffer after `phases`, cut down to its first `tracked` blocks.
fn simulate(phases: &[Schedule], n: usize, tracked: usize) -> Vec<Vec<Symbol>> {
    let buffer = |member| Vec::from_iter((0..tracked).map(|block| input(member, block)));
    let mut buffers = Vec::from_iter((0..n).map(buffer));
    let mut arrivals = Vec::new();
    for phase in phases {
        let mut members = Vec::from_iter((0..n).map(|me| phase.steps(me, n)));
        while let Some(steps) = members.iter_mut().map(Iterator::next).collect::<Option<Vec<_>>>() {
            for (me, step) in steps.iter().enumerate() {
                if let Some(Transfer { peer, blocks }) = step.send.clone() {
                    assert!(peer != me && blocks.end <= n, "{phase:?} on {n}");
                    assert_eq!(
                        steps[peer].receive,
                        Some(Transfer { peer: me, blocks }),
                        "{phase:?} on {n}"
                    );
                }
                let Some(Transfer { peer, blocks }) = step.receive.clone() else { continue };
                assert_eq!(
                    steps[peer].send.as_ref().map(|send| send.peer),
                    Some(me),
                    "{phase:?} on {n}"
                );
                if let (Some(send), false) = (&step.send, step.combines) {
                    let is_apart =
                        send.blocks.end <= blocks.start || blocks.end <= send.blocks.start;
                    assert!(is_apart, "{phase:?} on {n} receives into what it is sending");
                }
                arrivals.extend((blocks.start..blocks.end.min(tracked)).map(|block| {
                    let both =
                        || combine(buffers[me.min(peer)][block], buffers[me.max(peer)][block]);
                    (me, block, if step.combines { both() } else { buffers[peer][block] })
                }));
            }
            arrivals.drain(..).for_each(|(member, block, symbol)| buffers[member][block] = symbol);
        }
        assert!(members.iter_mut().all(|steps| steps.next().is_none()));
    }
    buffers
}

/// For what costs n² to simulate: every size up to 70, and a few beyond.
fn sample() -> impl Iterator<Item = usize> {
    (1..=70).chain([127, 128, 129, 257, MOST])
}

#[test]
fn doubling_gives_every_member_the_same_expression_of_all_terms() {
    for n in 1..=MOST {
        let buffers = simulate(&[Doubling], n, 1);
        assert_eq!(buffers[0][0].terms, all_terms(n, 0), "{n}");
        assert!(buffers.iter().all(|buffer| *buffer == buffers[0]), "{n}");
        assert!(Doubling.steps(0, n).count() <= n.ilog2() as usize + 2);
    }
}

#[test]
fn trees_reach_every_member_once() {
    for n in 1..=MOST {
        assert!(simulate(&[TreeBroadcast], n, 1).iter().all(|buffer| buffer[0] == input(0, 0)));
        assert_eq!(simulate(&[TreeReduce], n, 1)[0][0].terms, all_terms(n, 0), "{n}");
        // This checks that the sends meet their receives; the next tests follow every block.
        simulate(&[TreeScatter, TreeGather], n, 0);
    }
}

#[test]
fn rings_all_reduce_to_the_same_expressions() {
    for n in sample() {
        let buffers = simulate(&[RingReduceScatter, RingAllGather], n, n);
        assert!((0..n).all(|block| buffers[0][block].terms == all_terms(n, block)), "{n}");
        assert!(buffers.iter().all(|buffer| *buffer == buffers[0]), "{n}");
    }
}

#[test]
fn a_scatter_and_a_ring_broadcast() {
    for n in sample() {
        let expected = Vec::from_iter((0..n).map(|block| input(0, block)));
        assert!(
            simulate(&[TreeScatter, RingBroadcast], n, n).iter().all(|buffer| *buffer == expected),
            "{n}"
        );
    }
}

#[test]
fn a_ring_and_a_gather_reduce() {
    for n in sample() {
        let root = &simulate(&[RingReduceScatter, TreeGather], n, n)[0];
        assert!((0..n).all(|block| root[block].terms == all_terms(n, block)), "{n}");
    }
}

#[test]
fn pairwise_steps_meet_and_cover_every_pair() {
    for n in sample() {
        for me in 0..n {
            let mut reached = vec![false; n];
            for index in 0..n {
                let (to, _) = pairwise(me, n, index);
                assert_eq!(pairwise(to, n, index).1, me);
                reached[to] = true;
            }
            assert!(!reached.contains(&false));
        }
    }
}
