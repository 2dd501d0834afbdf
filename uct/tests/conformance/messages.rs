//! Active messages: whole, in order, within the stated limits, and with back-pressure.

use std::os::fd::AsFd;
use std::time::Duration;

use rucx_testkit::{Rng, pattern, rdma, until};
use rucx_ucs::sleep_until_readable;
use rucx_uct::*;

use crate::harness::{Case, Form, Pair, Side, assert_fails, sizes};

crate::group!(messages:
    every_form_carries_every_size_up_to_its_limit,
    every_id_and_any_header_arrives,
    pieces_and_prefix_are_joined,
    a_message_beyond_a_limit_is_refused,
    mixed_streams_in_both_directions_keep_their_order,
    a_full_queue_pushes_back_and_loses_nothing,
    a_sent_message_needs_no_further_call,
    a_handler_may_reply_before_it_reads,
    what_a_handler_leaves_is_discarded,
    a_held_payload_stays_while_the_next_message_arrives,
    a_batch_arrives_in_order,
    nothing_is_delivered_while_receiving_is_disabled,
    an_idle_worker_is_never_woken,
);

pub(crate) fn every_form_carries_every_size_up_to_its_limit(case: Case<'_>) {
    let mut pair = Pair::new(case);
    let limits = pair.near.attributes.am;
    for form in pair.near.message_forms() {
        let mut sizes = sizes(form.limit(&limits));
        sizes.extend(0..form.limit(&limits).min(rdma::rounds(300, 40)));
        sizes.retain(|&len| len >= form.least(&limits));
        pair.both(
            sizes.clone(),
            |far, sizes| (0..).zip(sizes).for_each(|(seed, len)| far.expect(seed, len)),
            |near| (0..).zip(sizes).for_each(|(seed, len)| near.send(form, seed, len)),
        );
    }
}

pub(crate) fn every_id_and_any_header_arrives(case: Case<'_>) {
    fn seeds() -> impl Iterator<Item = u64> {
        (0..=255).chain([u64::MAX, 1 << 63, 1 << 32])
    }
    Pair::new(case).both(
        (),
        |far, ()| seeds().for_each(|seed| far.expect(seed, 0)),
        |near| seeds().for_each(|seed| near.send(Form::Short, seed, 0)),
    );
}

pub(crate) fn pieces_and_prefix_are_joined(case: Case<'_>) {
    let mut pair = Pair::new(case);
    let limits = pair.near.attributes.am;

    let whole = pattern::bytes(1, limits.max_bcopy.min(1000));
    let pieces: Vec<Span<'_>> =
        whole.chunks(37).flat_map(|piece| [piece.into(), (&[]).into()]).collect();
    let handoff = pair.near.retry(|core, to| core.am_bcopy(to, 1, 1, &pieces)).unwrap();
    pair.near.handed_off(handoff);
    pair.far(whole.len(), |far, len| far.expect(1, len));

    if pair.near.has(Capabilities::AM_ZCOPY) {
        let len = limits.max_zcopy.min(200_000);
        let (prefix, source) = (pattern::bytes(2, limits.max_header), pair.near.operand(2, len));
        let pieces =
            cut(source.span().slice(prefix.len(), len - prefix.len()).unwrap(), limits.max_iov);
        // SAFETY: `perform` waits for the completion.
        pair.near
            .perform(|core, to, token| unsafe { core.am_zcopy(to, 2, 2, &prefix, &pieces, token) })
            .unwrap();
        pair.far(len, |far, len| {
            far.wait("a message", |far| !far.log.messages.is_empty());
            assert!(far.log.messages[0].envelope.resident >= far.attributes.am.max_header);
            far.expect(2, len);
        });
    }
}

/// `whole` in `count` pieces of uneven sizes, the first of which is empty if there are several.
pub(crate) fn cut(whole: Span<'_>, count: usize) -> Vec<Span<'_>> {
    let edge = |index: usize| match index {
        _ if index == count => whole.len(),
        _ => whole.len() * index.saturating_sub(1).pow(2) / count.pow(2),
    };
    (0..count)
        .map(|index| whole.slice(edge(index), edge(index + 1) - edge(index)).unwrap())
        .collect()
}

/// Pieces that add up to one byte more than `limit`, all of them the same memory.
pub(crate) fn one_too_many(memory: Span<'_>, limit: usize) -> Vec<Span<'_>> {
    let mut pieces = vec![memory; limit / memory.len()];
    pieces.push(memory.slice(0, limit % memory.len() + 1).unwrap());
    pieces
}

/// Larger limits stand for "no limit".
pub(crate) const REACHABLE_LIMIT: usize = 1 << 33;

pub(crate) fn a_message_beyond_a_limit_is_refused(case: Case<'_>) {
    let mut pair = Pair::new(case);
    let (near, limits) = (&mut pair.near, &Side::open(case, 0).attributes.am);
    let memory = near.operand(0, 64 << 10);
    let names = |error: Error, limit: usize| {
        assert!(error.to_string().contains(&limit.to_string()), "{error}")
    };

    let refused = near.try_send(Form::Short, 0, limits.max_short + 1);
    names(assert_fails(refused, Status::InvalidParam), limits.max_short);
    let refused = near
        .retry(|core, to| core.am_bcopy(to, 0, 0, &one_too_many(memory.span(), limits.max_bcopy)));
    names(assert_fails(refused, Status::InvalidParam), limits.max_bcopy);

    if near.has(Capabilities::AM_ZCOPY) {
        let mut refuses = |prefix: &[u8], pieces: &[Span<'_>], limit| {
            // SAFETY: `perform` waits for the completion.
            let refused = near.perform(|core, to, token| unsafe {
                core.am_zcopy(to, 0, 0, prefix, pieces, token)
            });
            names(assert_fails(refused, Status::InvalidParam), limit);
        };
        refuses(&vec![0; limits.max_header + 1], &[], limits.max_header);
        refuses(&[], &vec![memory.span().slice(0, 1).unwrap(); limits.max_iov + 1], limits.max_iov);
        if limits.max_zcopy < REACHABLE_LIMIT {
            refuses(&[], &one_too_many(memory.span(), limits.max_zcopy), limits.max_zcopy);
        }
        if let Some(too_few) = limits.min_zcopy.checked_sub(1) {
            refuses(&[], &[memory.span().slice(0, too_few).unwrap()], limits.min_zcopy);
        }
    }
    pair.assert_usable();
}

pub(crate) fn mixed_streams_in_both_directions_keep_their_order(case: Case<'_>) {
    /// Each side sends the same seeded stream, and then checks that it received that.
    fn exchange(side: &mut Side, seed: u64) {
        let (mut rng, forms, limits) =
            (Rng::with_seed(seed), side.message_forms(), side.attributes.am);
        let mut stream = Vec::new();
        for seed in 0..rdma::rounds(3000, 400) {
            let (form, scale) = (forms[rng.usize(..forms.len())], 1 << rng.u32(..=17));
            let len = rng.usize(..scale).clamp(form.least(&limits), form.limit(&limits));
            side.send(form, seed, len);
            stream.push((seed, len));
        }
        stream.into_iter().for_each(|(seed, len)| side.expect(seed, len));
        side.wait("`Sent` to count every queued message", |side| side.log.queued == 0);
    }
    let seed = rucx_testkit::rng().u64(..);
    Pair::new(case).both(seed, exchange, |near| exchange(near, seed));
}

pub(crate) fn a_full_queue_pushes_back_and_loses_nothing(case: Case<'_>) {
    let mut pair = Pair::new(case);
    for len in [200, pair.near.attributes.am.max_bcopy] {
        pair.pause_far(true);
        let count = pair.near.fill_queue(len);
        assert!(count > 0, "an empty queue takes the largest message");
        pair.both(
            (count, len),
            |far, (count, len)| (0..=count).for_each(|seed| far.expect(seed, len)),
            |near| near.send(Form::Bcopy, count, len),
        );
        pair.pause_far(false);
        pair.near.flush().unwrap();
    }
}

pub(crate) fn a_sent_message_needs_no_further_call(case: Case<'_>) {
    let mut pair = Pair::new(case);
    let limits = pair.near.attributes.am;
    for form in pair.near.message_forms() {
        let len = form.limit(&limits).min(100_000);
        (0..20).for_each(|seed| pair.near.send(form, seed, len));
        pair.near.wait("`Sent`", |near| near.log.queued == 0);
        pair.far_alone(len, |far, len| (0..20).for_each(|seed| far.expect(seed, len)));
    }
    (0..20).for_each(|seed| pair.near.send(Form::Short, seed, 8));
    pair.near.flush().unwrap();
    pair.far_alone((), |far, ()| (0..20).for_each(|seed| far.expect(seed, 8)));
}

pub(crate) fn a_handler_may_reply_before_it_reads(case: Case<'_>) {
    let mut pair = Pair::new(case);
    let len = pair.near.attributes.am.max_bcopy.min(3000);
    for seed in 0..rdma::rounds(100, 10) {
        pair.far((), |far, ()| far.log.echo = true);
        pair.near.send(Form::Bcopy, seed, len);
        pair.far((seed, len), |far, (seed, len)| far.expect(seed, len));
        assert_eq!(pair.near.receive().envelope.header, !seed);
    }
}

pub(crate) fn what_a_handler_leaves_is_discarded(case: Case<'_>) {
    let mut pair = Pair::new(case);
    let form = *pair.near.message_forms().last().unwrap();
    let len = form.limit(&pair.near.attributes.am).min(1 << 20);
    for taken in [0, 1, len / 2] {
        pair.far(taken, |far, taken| far.log.take_at_most = Some(taken));
        (0..3).for_each(|seed| pair.near.send(form, seed, len));
        pair.far(len, |far, len| (0..3).for_each(|seed| far.expect(seed, len)));
    }
    pair.assert_usable();
}

/// Each payload is held as soon as the one before is released, with no progress in between.
pub(crate) fn a_held_payload_stays_while_the_next_message_arrives(case: Case<'_>) {
    const LEN: usize = 100;
    let (mut pair, mut held) = (Pair::new(case), None);
    pair.pause_far(true);
    for seed in 0..6 {
        pair.near.send(Form::Bcopy, seed, LEN);
        held = pair.far((seed, held), |far, (seed, held): (u64, Option<usize>)| {
            let mut now_held = None;
            until("a message", || {
                let mut has_arrived = false;
                let has_work = far.core.poll();
                while has_work && let Some(delivery) = far.core.next_delivery() {
                    if let Delivery::Event(event) = delivery {
                        far.log.event(&mut far.core, event);
                        continue;
                    }
                    if let Some(start) = held {
                        assert!(!far.core.hold_payload());
                        let start = std::ptr::with_exposed_provenance(start);
                        // SAFETY: that payload is still held, and its sender does not change it.
                        pattern::check(unsafe { std::slice::from_raw_parts(start, LEN) }, seed - 1);
                    }
                    far.core.release_payload();
                    let is_held = far.core.hold_payload();
                    assert_eq!(is_held, far.has(Capabilities::AM_HELD_IN_PLACE));
                    now_held = is_held.then(|| far.core.payload().as_ptr().expose_provenance());
                    has_arrived = true;
                }
                has_arrived
            });
            now_held
        });
    }
    pair.far((), |far, ()| far.core.release_payload());
    pair.pause_far(false);
    pair.assert_usable();
}

pub(crate) fn a_batch_arrives_in_order(case: Case<'_>) {
    let mut pair = Pair::new(case);
    // The longer batch overflows any queue.
    for count in [0, 5, rdma::rounds(20_000, 600)] {
        pair.near.retry(Core::begin_batch).unwrap();
        (0..count).for_each(|seed| pair.near.send(Form::Short, seed, 16));
        pair.near.retry(Core::end_batch).unwrap();
        pair.far(count, |far, count| (0..count).for_each(|seed| far.expect(seed, 16)));
    }
}

pub(crate) fn nothing_is_delivered_while_receiving_is_disabled(case: Case<'_>) {
    let mut pair = Pair::new(case);
    pair.far((), |far, ()| far.core.set_progress(far.interface, Directions::SEND).unwrap());
    pair.near.send(Form::Short, 5, 8);
    for _ in 0..5 {
        std::thread::sleep(Duration::from_millis(10));
        pair.near.progress();
        pair.far((), |far, ()| {
            far.progress();
            assert!(far.log.messages.is_empty());
        });
    }
    pair.far((), |far, ()| {
        far.core.set_progress(far.interface, Directions::all()).unwrap();
        far.expect(5, 8);
    });
}

pub(crate) fn an_idle_worker_is_never_woken(case: Case<'_>) {
    fn falls_quiet(side: &mut Side) {
        // What is left of the exchange may wake it a few times; a periodic timer would do so for ever.
        for _ in 0..10 {
            side.wait("`arm` to succeed", |side| side.core.arm().unwrap());
            if !sleep_until_readable(side.core.as_fd(), Duration::from_millis(600)).unwrap() {
                return;
            }
            side.progress();
        }
        panic!("the worker's descriptor keeps becoming readable");
    }
    let mut pair = Pair::new(case);
    pair.assert_usable();
    pair.near.flush().unwrap();
    pair.both((), |far, ()| falls_quiet(far), falls_quiet);
}
