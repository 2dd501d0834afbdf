//! Channels on a simulated fabric. Time jumps from event to event, and a seed replays a run.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::{Duration, Instant};

use rucx_testkit::{Rng, for_seeds};

use super::*;

const FAILURE_TIMEOUT: Duration = Duration::from_secs(10);
const LATENCY: Duration = Duration::from_micros(5);
const EARLY_BUDGET: usize = 2 * WINDOW;

/// What the fabric does to datagrams. Chances are in percent.
#[derive(Clone, Copy, Default)]
struct Faults {
    loss: u8,
    duplication: u8,
    /// The chance of an extra delay, of up to `max_delay`.
    delay: u8,
    max_delay: Duration,
    /// The hub's receive queue: it takes one datagram a microsecond and drops what overflows.
    hub_queue: Option<u32>,
}

impl Faults {
    fn random(rng: &mut Rng) -> Self {
        let max_delay = Duration::from_micros(1 << rng.u32(0..14));
        let hub_queue = rng.bool().then(|| rng.u32(4..64));
        Self {
            loss: rng.u8(..30),
            duplication: rng.u8(..20),
            delay: rng.u8(..50),
            max_delay,
            hub_queue,
        }
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Packet {
    Datagram(Vec<u8>),
    /// The control connection's traffic, which is never lost.
    StatusRequest,
    Ack(u32),
    Polling,
}

/// One end of a channel. Ends `2n` and `2n + 1` are connected, and the even ones are the hub's.
struct End {
    channel: ReliableChannel,
    to_send: u32,
    sent: u32,
    acknowledged: u32,
    delivered: u32,
    /// Until then the worker does not poll, though its async thread answers.
    away_until: Instant,
    broken_at: Option<Instant>,
    /// When this end was made. Control packets from before then belong to the old connection.
    born: u64,
}

struct World<'a> {
    rng: &'a mut Rng,
    faults: Faults,
    start: Instant,
    now: Instant,
    ends: Vec<End>,
    /// The hub's and everybody else's.
    pools: [Pool; 2],
    /// Arrival time, order of sending, destination and packet.
    wire: BinaryHeap<Reverse<(Instant, u64, usize, Packet)>>,
    packets: u64,
    messages_transmitted: u32,
    hub_busy_until: Instant,
}

impl<'a> World<'a> {
    fn new(rng: &'a mut Rng, faults: Faults) -> Self {
        let now = Instant::now();
        Self {
            rng,
            faults,
            start: now,
            now,
            ends: Vec::new(),
            pools: [(); 2].map(|()| Pool::new(64, EARLY_BUDGET)),
            wire: BinaryHeap::new(),
            packets: 0,
            messages_transmitted: 0,
            hub_busy_until: now,
        }
    }

    /// Two ends that are to send so many messages, with sequence numbers that soon wrap around.
    fn pair(&mut self, to_send: [u32; 2]) -> [End; 2] {
        let wrap = [u32::MAX, i32::MAX as u32][self.rng.usize(..2)];
        let origins = [(); 2]
            .map(|()| ChannelParams { label: self.rng.u64(..), first: wrap - self.rng.u32(..40) });
        [0, 1].map(|side| End {
            channel: ReliableChannel::new(origins[side], origins[1 - side], FAILURE_TIMEOUT),
            to_send: to_send[side],
            sent: 0,
            acknowledged: 0,
            delivered: 0,
            away_until: self.now,
            broken_at: None,
            born: self.packets,
        })
    }

    fn connect(&mut self, to_send: [u32; 2]) {
        let pair = self.pair(to_send);
        self.ends.extend(pair);
    }

    /// Replaces connection `n` while its datagrams are still on the wire.
    fn restart(&mut self, n: usize, to_send: [u32; 2]) {
        for (side, end) in self.pair(to_send).into_iter().enumerate() {
            let old = std::mem::replace(&mut self.ends[2 * n + side], end);
            old.channel.close(&mut self.pools[side]);
        }
    }

    fn chance(&mut self, percent: u8) -> bool {
        self.rng.u8(..100) < percent
    }

    fn post(&mut self, at: Instant, to: usize, packet: Packet) {
        self.packets += 1;
        self.wire.push(Reverse((at, self.packets, to, packet)));
    }

    fn transmit(&mut self, to: usize, datagram: &[u8]) {
        self.messages_transmitted += u32::from(datagram.len() > HEADER_LEN);
        for _ in 0..=u8::from(self.chance(self.faults.duplication)) {
            let mut at = self.now + LATENCY;
            if let Some(depth) = self.faults.hub_queue.filter(|_| to.is_multiple_of(2)) {
                const SERVICE: Duration = Duration::from_micros(1);
                if self.hub_busy_until > at + SERVICE * depth {
                    continue;
                }
                at = at.max(self.hub_busy_until) + SERVICE;
                self.hub_busy_until = at;
            }
            if self.chance(self.faults.delay) {
                at += self.faults.max_delay.mul_f32(self.rng.f32());
            }
            if !self.chance(self.faults.loss) {
                self.post(at, to, Packet::Datagram(datagram.to_vec()));
            }
        }
    }

    /// Does what a worker does for one endpoint in `progress`, other than receiving.
    fn drive(&mut self, index: usize) {
        let (end, now) = (&mut self.ends[index], self.now);
        if now < end.away_until || end.broken_at.is_some() {
            return;
        }
        let alarm = end.channel.handle_timeout(now);
        end.broken_at = (alarm == Some(TimeoutAction::Broken)).then_some(now);
        end.acknowledged += end.channel.poll_acknowledged() as u32;
        while end.sent < end.to_send && end.channel.unacknowledged() < WINDOW {
            let message = message(end.channel.label, end.sent);
            end.channel.send(&mut self.pools[index % 2], |bytes| bytes.extend(message));
            end.sent += 1;
        }
        while let Some(datagram) = self.ends[index].channel.poll_transmit(now).map(<[u8]>::to_vec) {
            self.transmit(index ^ 1, &datagram);
        }
        if alarm == Some(TimeoutAction::Stalled) {
            self.post(now + 10 * LATENCY, index ^ 1, Packet::StatusRequest);
        }
        let (acknowledged, delivered) =
            (self.ends[index].acknowledged, self.ends[index ^ 1].delivered);
        assert!(acknowledged <= delivered, "a message was acknowledged before it was delivered");
    }

    fn receive(&mut self, order: u64, to: usize, packet: Packet) {
        let (end, pool, now) = (&mut self.ends[to], &mut self.pools[to % 2], self.now);
        match packet {
            Packet::Datagram(_) if now < end.away_until => {
                let back = end.away_until;
                self.post(back, to, packet);
            }
            Packet::Datagram(datagram) => {
                let (header, bytes) = Header::parse(&datagram).unwrap();
                let is_next = end.channel.handle_datagram(now, &header, bytes, pool).unwrap();
                let mut next = is_next.then(|| bytes.to_vec());
                while let Some(bytes) = next {
                    assert_eq!(bytes, message(end.channel.peer_label, end.delivered));
                    end.delivered += 1;
                    next = end.channel.poll_early(pool);
                }
            }
            _ if order <= end.born => {}
            Packet::StatusRequest => {
                let (cumulative_ack, back) =
                    (end.channel.cumulative_ack(), end.away_until.max(now));
                self.post(now + 10 * LATENCY, to ^ 1, Packet::Ack(cumulative_ack));
                self.post(back + 10 * LATENCY, to ^ 1, Packet::Polling);
            }
            Packet::Ack(cumulative_ack) => {
                end.channel.handle_cumulative_ack(now, cumulative_ack, pool).unwrap()
            }
            Packet::Polling => end.channel.handle_peer_polling(),
        }
    }

    /// Runs until nothing is left to happen, or for `span` of simulated time.
    fn run(&mut self, span: Duration) {
        let until = self.now + span;
        (0..self.ends.len()).for_each(|index| self.drive(index));
        loop {
            let timers = self.ends.iter().enumerate().filter_map(|(index, end)| {
                let is_away = end.away_until > self.now;
                let due = if is_away { Some(end.away_until) } else { end.channel.deadline() };
                Some((due.filter(|_| end.broken_at.is_none())?, Some(index)))
            });
            let arrival = self.wire.peek().map(|Reverse((at, ..))| (*at, None));
            let Some((at, timer)) = timers.chain(arrival).min() else { return };
            self.now = self.now.max(at.min(until));
            if at > until {
                return;
            }
            if timer.is_none() {
                let Reverse((_, order, to, packet)) = self.wire.pop().unwrap();
                self.receive(order, to, packet);
                self.drive(to);
            }
            // Time has moved, so somebody may be back.
            for index in 0..self.ends.len() {
                if timer == Some(index) || self.ends[index].away_until == self.now {
                    self.drive(index);
                }
            }
        }
    }

    /// Runs to the end, checks that all arrived and that all is quiet, and returns the time taken.
    fn finish(&mut self) -> Duration {
        self.run(Duration::from_secs(24 * 3600));
        for (index, end) in self.ends.iter().enumerate() {
            assert_eq!(end.broken_at, None);
            assert_eq!(
                (end.acknowledged, self.ends[index ^ 1].delivered),
                (end.to_send, end.to_send)
            );
            assert!(end.channel.deadline().is_none() && !end.channel.wants_to_transmit());
        }
        assert!(self.pools.iter().all(|pool| pool.early_budget == EARLY_BUDGET));
        self.now - self.start
    }
}

fn message(label: u64, number: u32) -> Vec<u8> {
    [&label.to_le_bytes()[..], &number.to_le_bytes()].concat()
}

#[test]
fn every_message_arrives_once_and_in_order_whatever_the_fabric_does() {
    for_seeds(2000, |rng| {
        let (faults, to_send) = (Faults::random(rng), [rng.u32(..100), rng.u32(..100)]);
        let mut world = World::new(rng, faults);
        world.connect(to_send);
        world.finish();
    });
}

#[test]
fn nothing_of_an_earlier_connection_reaches_its_successor() {
    for_seeds(1000, |rng| {
        let (faults, lifetime) = (Faults::random(rng), Duration::from_micros(rng.u64(1..40)));
        let mut world = World::new(rng, faults);
        world.connect([20, 20]);
        for _ in 0..2 {
            world.run(lifetime);
            world.restart(0, [20, 20]);
        }
        world.finish();
    });
}

#[test]
fn many_senders_and_a_hub_that_comes_and_goes_lose_nothing() {
    for_seeds(100, |rng| {
        let (faults, senders) = (Faults::random(rng), rng.usize(2..12));
        let mut world = World::new(rng, faults);
        (0..senders).for_each(|_| world.connect([5, 80]));
        for _ in 0..3 {
            world.run(4 * LATENCY);
            let back = world.now + Duration::from_micros(world.rng.u64(..20_000));
            world.ends.iter_mut().step_by(2).for_each(|end| end.away_until = back);
        }
        world.finish();
    });
}

#[test]
fn a_clean_fabric_carries_nothing_twice_and_fills_the_window() {
    let mut rng = rucx_testkit::rng();
    let mut world = World::new(&mut rng, Faults::default());
    world.connect([0, 6400]);
    assert!(world.finish() < 2 * LATENCY * 104, "a hundred windows take a hundred round trips");
    assert_eq!(world.messages_transmitted, 6400);
}

#[test]
fn only_what_was_lost_is_sent_again_and_mostly_without_a_timeout() {
    for_seeds(10, |rng| {
        let mut world = World::new(rng, Faults { loss: 1, ..Faults::default() });
        world.connect([0, 3000]);
        let taken = world.finish();
        assert!((3001..3075).contains(&world.messages_transmitted));
        assert!(taken < Duration::from_millis(10), "thirty timeouts would take 30 ms: {taken:?}");
    });
}

#[test]
fn senders_that_overrun_a_receiver_slow_down() {
    let mut rng = rucx_testkit::rng();
    let mut world = World::new(&mut rng, Faults { hub_queue: Some(64), ..Faults::default() });
    (0..8).for_each(|_| world.connect([0, 1000]));
    world.finish();
    assert!(world.messages_transmitted < 8800, "{} for 8000", world.messages_transmitted);
}

#[test]
fn a_peer_that_stays_away_for_an_hour_is_alive_and_is_not_flooded() {
    let mut rng = rucx_testkit::rng();
    let mut world = World::new(&mut rng, Faults::default());
    world.connect([0, 100]);
    world.ends[0].away_until += Duration::from_secs(3600);
    world.finish();
    assert!(world.messages_transmitted < 100 + 2 * 3600 + 20);
}

#[test]
fn a_lost_acknowledgement_is_made_good_though_the_receiver_has_stopped_polling() {
    let mut rng = rucx_testkit::rng();
    let mut world = World::new(&mut rng, Faults::default());
    world.connect([0, 1]);
    world.run(LATENCY / 2);
    world.faults.loss = 100;
    world.run(LATENCY);
    world.ends[0].away_until += Duration::from_secs(3600);
    world.run(Duration::from_millis(100));
    assert_eq!(world.ends[1].acknowledged, 1);
}

#[test]
fn a_dead_fabric_between_live_workers_fails_at_the_failure_timeout() {
    let mut rng = rucx_testkit::rng();
    let mut world = World::new(&mut rng, Faults { loss: 100, ..Faults::default() });
    world.connect([0, 10]);
    world.run(2 * FAILURE_TIMEOUT);
    let taken = world.ends[1].broken_at.expect("the channel fails") - world.start;
    assert!((FAILURE_TIMEOUT..FAILURE_TIMEOUT + Duration::from_secs(1)).contains(&taken));
}

#[test]
fn acknowledging_what_was_never_sent_is_a_violation_and_no_header_panics() {
    for_seeds(500, |rng| {
        let (mut pool, now) = (Pool::new(64, 4), Instant::now());
        let origin = ChannelParams { label: 7, first: rng.u32(..) };
        let mut channel = ReliableChannel::new(origin, origin, FAILURE_TIMEOUT);
        for step in 1..WINDOW as u32 {
            channel.send(&mut pool, |bytes| bytes.push(1));
            channel.handle_timeout(now + MAX_STEP * step);
            while channel.poll_transmit(now).is_some() {}
            let mut near = || origin.first.wrapping_add(rng.u32(..step + 4)).wrapping_sub(2);
            let (next, echo, sequence, serial) = (near(), near(), near(), near());
            let early = rng.u64(..) >> rng.u32(56..64);
            let mut header = Header::new(7, header::Acknowledgement { next, early, echo });
            header.set_stamp(header::Stamp { sequence, serial });
            let outcome = channel.handle_datagram(now, &header, b"x", &mut pool);
            assert!(distance(origin.first, next) <= step as i32 || outcome == Err(Violation));
            while channel.poll_early(&mut pool).is_some() {}
        }
    });
    const MAX_STEP: Duration = Duration::from_millis(5);
}

#[test]
fn a_flood_over_the_control_connection_delivers_no_more_than_a_window() {
    let (mut pool, origin) = (Pool::new(64, 4), ChannelParams { label: 7, first: 0 });
    let mut channel = ReliableChannel::new(origin, origin, FAILURE_TIMEOUT);
    let taken = (0..1000).filter(|&sequence| channel.handle_unacked(sequence, b"x", &mut pool));
    assert_eq!(taken.count(), WINDOW);
}
