//! Streams that are cut short, and connections that close while full.

use std::time::{Duration, Instant};

use rucx_testkit::for_seeds;
use rucx_ucs::{AsyncContext, AsyncMode};

use super::super::spill::MAX_CONNECTION_BYTES;
use super::*;

/// More than the kernel's buffers hold.
const LONG: usize = 40 << 20;

fn overwrite(memory: &RegionSlice) {
    memory.write(0, &vec![0xEE; memory.len()]).unwrap();
}

impl Pair {
    fn take_steps(&mut self, steps: usize) {
        for _ in 0..steps {
            self.near.progress();
            self.far.progress();
        }
    }
}

#[test]
fn a_cancelled_stream_delivers_nothing_written_later_and_spares_the_connection() {
    for_seeds(4, |rng| {
        let mut pair = Pair::new();
        let (memory, target) = (
            pair.near.region(vec![1; LONG], Access::READ),
            pair.far.region(vec![0; LONG], Access::ALL),
        );
        let mut tokens = [
            pair.near.put(&memory, &target.key(), 9).unwrap(),
            pair.near.send(5, &memory).unwrap(),
        ];
        pair.take_steps(rng.usize(..3));
        rng.shuffle(&mut tokens);
        tokens.iter().for_each(|&token| pair.near.core.cancel(pair.near.endpoint(), token));
        overwrite(&memory);
        assert_eq!(tokens.map(|token| pair.outcome(token)), [Err(Status::Canceled); 2]);
        assert_eq!(pair.next_message(), (5, Err(Status::Canceled)));
        let bytes = contents(&target);
        assert!(bytes[0] == 1 && !bytes.contains(&0xEE) && pair.far.log.immediates.is_empty());
        pair.exercise(&[8, 70_000]);
    });
}

#[test]
fn a_cancelled_get_writes_no_more() {
    for steps in [0, 2] {
        let mut pair = Pair::new();
        let (memory, target) = (
            pair.near.region(vec![0; LONG], Access::READ),
            pair.far.region(vec![1; LONG], Access::ALL),
        );
        let get = pair.near.get(&memory, &target.key()).unwrap();
        pair.take_steps(steps);
        pair.near.core.cancel(pair.near.endpoint(), get);
        overwrite(&memory);
        assert_eq!(pair.outcome(get), Err(Status::Canceled));
        pair.exercise(&[8]);
        assert!(!contents(&memory).contains(&1));
    }
}

#[test]
fn revocation_in_mid_stream_needs_no_peer_and_shuts_it_out() {
    for is_put in [true, false] {
        let mut pair = Pair::new();
        let (memory, target) = (
            pair.near.region(vec![1; LONG], Access::READ),
            pair.far.region(vec![2; LONG], Access::ALL),
        );
        let (token, destination, first_byte) = match is_put {
            true => (pair.near.put(&memory, &target.key(), 9), &target, 1),
            false => (pair.near.get(&memory, &target.key()), &memory, 2),
        };
        until("the stream has begun", || {
            pair.take_steps(1);
            contents(&destination.slice(0, 1).unwrap()) == [first_byte]
        });
        let mut returned = target.revoke().unwrap();
        assert_eq!(returned[0], if is_put { 1 } else { 2 });
        returned.fill(0xEE);
        // An earlier flush would let the far side's async thread take in nearly all of the put.
        let token = token.map(|token| if is_put { pair.near.flush() } else { token });
        assert_eq!(pair.outcome(token.unwrap()), Err(Status::InvalidAddr));
        assert!(!returned.contains(&1) && !contents(&memory).contains(&0xEE));
        pair.exercise(&[8]);
    }
}

#[test]
fn a_fence_holds_a_put_back_until_a_long_get_has_been_read() {
    let mut pair = Pair::new();
    let (memory, target) = (
        pair.near.region(vec![0; LONG], Access::READ),
        pair.far.region(vec![1; LONG], Access::ALL),
    );
    let (get, endpoint) = (pair.near.get(&memory, &target.key()).unwrap(), pair.near.endpoint());
    pair.near.core.fence(endpoint).unwrap();
    pair.retry(|near| {
        near.core.put_short(endpoint, &[2], &target.key(), LONG as u64 - 1).map(|()| 0)
    });
    assert_eq!(pair.outcome(get), Ok(0));
    assert!(!contents(&memory).contains(&2));
}

/// Fills the kernel's buffers and the outbox, and counts the messages: all, and those handed off.
fn fill(node: &mut Node) -> (u64, u64) {
    let (endpoint, payload) = (node.endpoint(), vec![7; 100_000]);
    let sends = (0..)
        .map_while(|header| node.core.am_bcopy(endpoint, 0, header, &[(&payload).into()]).ok());
    sends.fold((0, 0), |(all, done), handoff| (all + 1, done + u64::from(handoff == Handoff::Done)))
}

fn expect_messages_then_goodbye(node: &mut Node, count: u64) {
    assert_eq!(node.disconnection().status(), Status::NotConnected);
    let headers: Vec<_> = node.log.messages.iter().map(|(header, ..)| *header).collect();
    assert!(headers.len() as u64 >= count, "{} of {count} arrived", headers.len());
    assert!(headers.iter().copied().eq(0..headers.len() as u64));
}

#[test]
fn closing_a_full_connection_loses_nothing_though_the_peer_was_still_writing() {
    let mut pair = Pair::new();
    let ((all, _), _) = (fill(&mut pair.near), fill(&mut pair.far));
    pair.near.core.close(pair.near.endpoint());
    expect_messages_then_goodbye(&mut pair.far, all);
}

#[test]
fn what_is_in_the_kernel_outlives_its_sender_though_the_peer_replies() {
    let Pair { mut near, mut far } = Pair::new();
    let (_, handed_off) = fill(&mut near);
    let endpoint = far.endpoint();
    assert!(far.core.arm().unwrap() && handed_off > 1);
    drop(near);
    // Waits for the goodbye to reach the async thread, without the worker's having read it.
    until("the goodbye arrives", || !far.core.arm().unwrap());
    far.core.am_short(endpoint, 0, 0, b"too late").unwrap();
    expect_messages_then_goodbye(&mut far, handed_off);
}

#[test]
fn a_socket_outlasts_its_context_and_a_reply_that_crossed_its_goodbye() {
    // In poll mode this side hears the goodbye, and reads, only when it next makes progress.
    let events = AsyncContext::new(AsyncMode::Poll).unwrap();
    let polled =
        Node::in_context(&Context::with_async_context(Config::default(), events), "tcp".into());
    let Pair { mut near, mut far } = Pair::connect(Node::new(), polled);
    let ((all, _), endpoint) = (fill(&mut near), far.endpoint());
    drop(near);
    assert_eq!(far.core.am_short(endpoint, 0, 0, b"crossed").unwrap(), Handoff::Done);
    expect_messages_then_goodbye(&mut far, all);
}

#[test]
fn a_stream_goes_on_with_no_call_by_its_sender() {
    let Pair { mut near, mut far } = Pair::new();
    let memory = near.region(pattern::bytes(1, LONG), Access::READ);
    near.send(0, &memory).unwrap();
    far.until("the message is whole", |log| !log.results.is_empty());
    pattern::check(&contents(&far.log.messages[0].1), 1);
}

#[test]
fn a_busy_receiver_takes_in_what_is_flushed_up_to_a_bound() {
    let mut pair = Pair::new();
    let lens = [MAX_CONNECTION_BYTES / 2, 3 * MAX_CONNECTION_BYTES];
    let [fits, waits] = [0, 1].map(|seed| {
        let memory = pair.near.region(pattern::bytes(seed, lens[seed as usize]), Access::READ);
        pair.near.send(seed, &memory).unwrap();
        pair.near.flush()
    });
    pair.near.until("the first flush completes", |log| log.results.contains_key(&fits));
    let start = Instant::now();
    pair.near.until("a while has passed", |_| start.elapsed() > Duration::from_secs(1));
    assert!(pair.near.log.results[&fits].is_ok() && !pair.near.log.results.contains_key(&waits));

    assert_eq!(pair.outcome(waits), Ok(0));
    (0..2).for_each(|seed| pattern::check(&pair.next_message().1.unwrap(), seed));
}
