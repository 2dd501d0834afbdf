//! Nothing hangs: a dead peer is reported, a slow one is not, and buffers always come back.

use std::time::{Duration, Instant};

use rucx_testkit::{pattern, rdma};
use rucx_uct::*;

use crate::harness::{Case, Far, Form, Pair, Side, assert_fails};

crate::group!(failure:
    a_killed_peer_fails_all_that_is_pending_and_harms_no_other,
    a_peer_that_exits_without_closing_is_heard_out_first,
    a_peer_killed_in_mid_stream_delivers_only_whole_messages,
    a_flush_needs_no_call_by_the_peer_and_outlasts_a_kill,
    a_stopped_or_busy_peer_is_alive,
    close_needs_no_help_from_a_stopped_peer,
    a_cancelled_send_never_delivers_later_bytes,
);

/// So long that a test passes only if death is noticed, and not merely timed out.
const NO_TIMEOUT: &str = "FAILURE_TIMEOUT=20m";

/// Leaves operations of every kind in progress towards a stopped peer, and returns their tokens.
/// `memory` must outlive them.
fn leave_pending(near: &mut Side, memory: &Region, key: &RemoteKey) -> Vec<u64> {
    let limits = near.attributes.clone();
    let part = |limit: usize| memory.span_mut().slice(0, limit.min(memory.len())).unwrap();
    let mut tokens = Vec::new();
    for _ in 0..4 {
        // SAFETY: the caller keeps `memory` until they have completed.
        let attempts = unsafe {
            [
                near.try_post(|core, to, token| {
                    core.get_zcopy(to, &mut [part(limits.get.max_zcopy)], key, 0, token)
                }),
                near.try_post(|core, to, token| {
                    core.am_zcopy(to, 0, 0, &[], &[part(limits.am.max_zcopy).as_span()], token)
                }),
                near.try_post(|core, to, token| {
                    core.put_zcopy(
                        to,
                        &[part(limits.put.max_zcopy).as_span()],
                        key,
                        0,
                        None,
                        Some(token),
                    )
                }),
            ]
        };
        for attempt in attempts {
            match attempt {
                Ok(token) => tokens.push(token),
                Err(error) => assert!(
                    matches!(error.status(), Status::NoResource | Status::Unsupported),
                    "{error}"
                ),
            }
        }
    }
    near.fill_queue(near.attributes.am.max_bcopy);
    tokens.push(near.try_post(Core::flush).unwrap());
    tokens
}

/// Starts a far side, and stops it with [operations pending](leave_pending) towards it.
fn stall(case: Case<'_>, near: &mut Side) -> (Far, Region, Vec<u64>) {
    let (mut far, len) = (Far::start(case), rdma::rounds(4 << 20, 64 << 10));
    // The kernel destroys a dead process's newest verbs object first. If that were the region, its
    // adapter could refuse the key before the queue pair stops.
    let key = RemoteKey::from_bytes(&far.call(near, len, Side::expose_target)).unwrap();
    far.join(near);
    far.child.stop();
    let memory = near.operand(0, len);
    let tokens = leave_pending(near, &memory, &key);
    (far, memory, tokens)
}

pub(crate) fn a_killed_peer_fails_all_that_is_pending_and_harms_no_other(case: Case<'_>) {
    let spec = case.with(NO_TIMEOUT);
    let (mut near, mut bystander) = Pair::apart(Case::new(&spec));
    let healthy = near.endpoint();
    let (mut victim, _memory, tokens) = stall(Case::new(&spec), &mut near);
    let doomed = near.endpoint();
    victim.child.kill();

    let error = near.disconnection();
    assert!(error.status().is_peer_failure() && !error.cause().is_empty(), "{error}");
    assert!(near.log.pending.is_empty(), "operations complete before `Disconnected`");
    for outcome in tokens.into_iter().map(|token| near.complete(token)) {
        assert!(
            outcome.as_ref().err().is_none_or(|error| error.status().is_peer_failure()),
            "{outcome:?}"
        );
    }
    assert_fails(near.core.am_short(doomed, 0, 0, &[]), error.status());
    assert_fails(near.flush(), error.status());
    near.core.close(doomed);

    near.endpoint = Some(healthy);
    (0..200).for_each(|seed| near.send(Form::Bcopy, seed, 1000));
    bystander.call(&mut near, (), |far, ()| (0..200).for_each(|seed| far.expect(seed, 1000)));
}

pub(crate) fn a_peer_that_exits_without_closing_is_heard_out_first(case: Case<'_>) {
    let (mut near, mut far) = Pair::apart(Case::new(&case.with(NO_TIMEOUT)));
    far.child.start_call((), |far: &mut Side, ()| -> () {
        (0..10).for_each(|seed| far.send(Form::Bcopy, seed, 500));
        far.wait("`Sent`", |far| far.log.queued == 0);
        std::process::exit(0);
    });
    // Where the far side can finish with no progress here, it is dead before this side first polls.
    let patient = Instant::now() + Duration::from_millis(300);
    rucx_testkit::until("the exit", || {
        if Instant::now() > patient {
            near.progress();
        }
        far.child.try_wait().is_some()
    });
    far.child.join();
    assert!(near.disconnection().status().is_peer_failure());
    assert_eq!(near.log.messages.len(), 10);
    (0..10).for_each(|seed| near.expect(seed, 500));
}

pub(crate) fn a_peer_killed_in_mid_stream_delivers_only_whole_messages(case: Case<'_>) {
    let spec = case.with(NO_TIMEOUT);
    let mut near = Side::open(Case::new(&spec), 0);
    let form = *near.message_forms().last().unwrap();
    let len = form.limit(&near.attributes.am).min(300_000);
    rucx_testkit::for_seeds(rdma::rounds(8, 2), |rng| {
        let mut far = Far::start(Case::new(&spec));
        far.join(&mut near);
        far.child.start_call(len, |far: &mut Side, len| {
            let form = *far.message_forms().last().unwrap();
            (0..5000).for_each(|seed| far.send(form, seed, len));
        });
        let mut seed = rng.u64(1..40);
        (0..seed).for_each(|seed| near.expect(seed, len));
        far.child.kill();
        assert!(near.disconnection().status().is_peer_failure());
        // Only the last message can have been cut short, and then its completion says so.
        if near.log.completed.values().any(Result::is_err) {
            near.log.messages.pop_back();
        }
        while !near.log.messages.is_empty() {
            near.expect(seed, len);
            seed += 1;
        }
        near.log.completed.clear();
    });
}

pub(crate) fn a_flush_needs_no_call_by_the_peer_and_outlasts_a_kill(case: Case<'_>) {
    let (mut near, mut far) = Pair::apart(Case::new(&case.with(NO_TIMEOUT)));
    let len = near.attributes.am.max_bcopy;
    let count = far.child.call(len, |far: &mut Side, len| far.fill_queue(len));
    far.child.start_call((), |far: &mut Side, ()| far.flush().unwrap());
    // Only a worker acknowledges datagrams.
    if case.transport() == "ud" {
        far.finish::<()>(&mut near)
    } else {
        far.child.recv()
    }
    far.child.kill();
    // An answer makes a dead sender's kernel drop what it still holds.
    let _ = near.core.am_short(near.endpoint(), 0, 0, &[]);
    assert!(near.disconnection().status().is_peer_failure());
    (0..count).for_each(|seed| near.expect(seed, len));
}

pub(crate) fn a_stopped_or_busy_peer_is_alive(case: Case<'_>) {
    // An emulated adapter may itself pause for longer than the tries of a short timeout take.
    let seconds = rdma::rounds(1, 5);
    let spec = case.with(&format!("FAILURE_TIMEOUT={seconds}s"));
    let mut near = Side::open(Case::new(&spec), 0);
    let len = near.attributes.am.max_bcopy;
    let mut peers = [true, false].map(|stopped| {
        let mut far = Far::start(Case::new(&spec));
        let endpoint = far.join(&mut near);
        far.child.call((), |far: &mut Side, ()| far.paused = true);
        if stopped {
            far.child.stop();
        }
        (far, endpoint, near.fill_queue(len))
    });
    let long_enough = Instant::now() + Duration::from_secs(seconds + 2);
    while Instant::now() < long_enough {
        near.progress();
        std::thread::sleep(Duration::from_millis(2));
    }
    assert!(near.log.disconnected.is_empty(), "{:?}", near.log.disconnected);
    for (far, endpoint, count) in &mut peers {
        far.child.resume();
        far.call(&mut near, (*count, len), |far, (count, len)| {
            (0..count).for_each(|seed| far.expect(seed, len))
        });
        near.core.check_connected(*endpoint).unwrap();
    }
}

pub(crate) fn close_needs_no_help_from_a_stopped_peer(case: Case<'_>) {
    let mut near = Side::open(case, 0);
    let (mut far, memory, tokens) = stall(case, &mut near);
    near.core.close(near.endpoint());
    pattern::check(&hands_off(&memory, &mut near, &mut far), 1);
    for outcome in tokens.into_iter().map(|token| near.complete(token)) {
        assert!(
            outcome.as_ref().err().is_none_or(|error| error.status() == Status::Canceled),
            "{outcome:?}"
        );
    }
}

/// Overwrites `memory` with the pattern 1, lets the peer run to the end, and reads it back.
fn hands_off(memory: &Region, near: &mut Side, far: &mut Far) -> Vec<u8> {
    let mut bytes = pattern::bytes(1, memory.len());
    memory.write(0, &bytes).unwrap();
    far.child.resume();
    far.call(near, (), |far, ()| {
        far.disconnection();
        let mut start = [0; 8];
        far.target().read(0, &mut start).unwrap();
        let payloads = far.log.messages.iter().filter(|message| message.envelope.header == 0);
        let mut starts = payloads.map(|message| &message.payload[..8]).chain([&start[..]]);
        assert!(
            starts.all(|start| start != pattern::bytes(1, 8)),
            "bytes written after close arrived"
        );
    });
    memory.read(0, &mut bytes).unwrap();
    bytes
}

pub(crate) fn a_cancelled_send_never_delivers_later_bytes(case: Case<'_>) {
    let (mut near, mut far) = Pair::apart(case);
    let len = near.attributes.am.max_zcopy.min(16 << 20);
    let memory = near.operand(0, len);
    far.child.stop();
    // SAFETY: each is cancelled below, before `memory` changes or goes.
    let send = |core: &mut Core, to, token| unsafe {
        core.am_zcopy(to, 0, 0, &[], &[memory.span()], token)
    };
    let mut tokens: Vec<_> = (0..3).map_while(|_| near.try_post(send).ok()).collect();
    assert_eq!(tokens.is_empty(), !near.has(Capabilities::AM_ZCOPY));
    near.fill_queue(0);
    tokens.push(near.try_post(Core::flush).unwrap());

    tokens.iter().for_each(|&token| near.core.cancel(near.endpoint(), token));
    memory.write(0, &vec![0xee; len]).unwrap();
    // The peer is still stopped. Cancelling one may have failed the connection, and so the rest.
    tokens.into_iter().for_each(|token| drop(near.complete(token)));
    far.child.resume();
    let _ = near.flush();
    near.core.close(near.endpoint());
    far.call(&mut near, (), |far, ()| {
        far.disconnection();
        for message in &far.log.messages {
            if message.filling.is_some_and(|token| far.log.completed[&token].is_err()) {
                assert!(!message.payload.as_chunks().0.contains(&[0xee; 8]));
            } else {
                pattern::check(&message.payload, 0);
            }
        }
    });
}
