//! Who sends what to whom, step by step. No I/O happens here.
//!
//! Each of `n` members has a buffer of `n` blocks, and member 0 is the root. In every step each
//! send meets a receive of the same step, so a schedule cannot deadlock even if no send completes
//! before it is received.

#[cfg(test)]
mod tests;

use std::ops::Range;

/// An algorithm for one phase of a collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Schedule {
    /// All-reduce of the whole buffer by recursive doubling.
    Doubling,
    /// The root's whole buffer goes down a binomial tree.
    TreeBroadcast,
    /// Whole buffers are reduced up a binomial tree.
    TreeReduce,
    /// Member `i` gets block `i` of the root.
    TreeScatter,
    /// The root gets block `i` of member `i`.
    TreeGather,
    /// Member `i` gets the reduction of block `i`.
    RingReduceScatter,
    /// All get block `i` of member `i`.
    RingAllGather,
    /// The same where the root has every block already. It receives nothing.
    RingBroadcast,
}

/// Blocks that go to, or come from, another member.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Transfer {
    pub(crate) peer: usize,
    pub(crate) blocks: Range<usize>,
}

/// What one member does at once.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Step {
    pub(crate) send: Option<Transfer>,
    pub(crate) receive: Option<Transfer>,
    /// What arrives is reduced with what is there, instead of replacing it. The lower member's
    /// numbers are the left operand, so that two that swap get the same bits.
    pub(crate) combines: bool,
}

impl Schedule {
    /// The steps of member `me` of `n`.
    pub(crate) fn steps(self, me: usize, n: usize) -> impl Iterator<Item = Step> {
        let levels = n.next_power_of_two().ilog2() as usize;
        let count = match self {
            Self::Doubling => levels + usize::from(!n.is_power_of_two()),
            Self::RingReduceScatter | Self::RingAllGather | Self::RingBroadcast => n - 1,
            _ => levels,
        };
        (0..count).map(move |index| match self {
            Self::Doubling => doubling(me, n, index),
            Self::TreeBroadcast => down(me, n, 1 << (levels - 1 - index), true),
            Self::TreeScatter => down(me, n, 1 << (levels - 1 - index), false),
            Self::TreeReduce => reversed(down(me, n, 1 << index, true), true),
            Self::TreeGather => reversed(down(me, n, 1 << index, false), false),
            Self::RingReduceScatter => ring(me, n, index + 1, true),
            Self::RingAllGather => ring(me, n, index, false),
            Self::RingBroadcast => {
                let Step { send, receive, combines } = ring(me, n, index, false);
                Step {
                    send: send.filter(|to| to.peer != 0),
                    receive: receive.filter(|_| me != 0),
                    combines,
                }
            }
        })
    }
}

/// Members beyond the largest power of two hand their numbers to a partner below it in a first
/// step, and get the result from it in a last one.
fn doubling(me: usize, n: usize, index: usize) -> Step {
    let core = 1 << n.ilog2();
    let whole = |peer| Some(Transfer { peer, blocks: 0..n });
    let fold_in = || match me.checked_sub(core) {
        Some(partner) => Step { send: whole(partner), ..Step::default() },
        None if me + core < n => Step { send: None, receive: whole(me + core), combines: true },
        None => Step::default(),
    };
    match index.checked_sub(usize::from(core < n)).map(|level| 1 << level) {
        None => fold_in(),
        Some(distance) if distance == core => reversed(fold_in(), false),
        Some(_) if me >= core => Step::default(),
        Some(distance) => {
            Step { send: whole(me ^ distance), receive: whole(me ^ distance), combines: true }
        }
    }
}

/// The edges of a binomial tree that span `distance`. Each carries all blocks, or the subtree's.
fn down(me: usize, n: usize, distance: usize, whole: bool) -> Step {
    let edge = |peer, child: usize| {
        Some(Transfer { peer, blocks: if whole { 0..n } else { child..n.min(child + distance) } })
    };
    match me % (2 * distance) {
        0 if me + distance < n => {
            Step { send: edge(me + distance, me + distance), ..Step::default() }
        }
        offset if offset == distance => {
            Step { receive: edge(me - distance, me), ..Step::default() }
        }
        _ => Step::default(),
    }
}

fn reversed(step: Step, combines: bool) -> Step {
    Step { send: step.receive, receive: step.send, combines }
}

/// Passes on the block that is `lag` places behind this member's own.
fn ring(me: usize, n: usize, lag: usize, combines: bool) -> Step {
    let behind = |places: usize| (me + 2 * n - places) % n;
    let transfer = |peer, block| Some(Transfer { peer, blocks: block..block + 1 });
    Step {
        send: transfer((me + 1) % n, behind(lag)),
        receive: transfer(behind(1), behind(lag + 1)),
        combines,
    }
}

/// The members that `me` sends to and receives from in step `index` of `n`, when all exchange with
/// all. No member is asked for two things at once.
pub(crate) fn pairwise(me: usize, n: usize, index: usize) -> (usize, usize) {
    ((me + index) % n, (me + n - index) % n)
}
