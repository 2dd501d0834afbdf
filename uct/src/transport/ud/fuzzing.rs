//! Fuzzing ud's parsers, and its reliable channel.

use std::time::{Duration, Instant};

use rucx_ucs::fuzzing::{Script, check_error};

use super::control::{Control, Greeting};
use super::reliable::{ChannelParams, HEADER_LEN, Header, Pool, ReliableChannel, WINDOW};

pub(crate) fn parse(input: &[u8]) {
    let _ = Greeting::unpack(input).inspect_err(check_error);
    if let Ok(control) = Control::unpack(input).inspect_err(check_error) {
        assert!(input.starts_with(&control.pack().bytes));
    }
}

/// Feeds a channel datagrams and the acknowledgements and messages of the control connection,
/// between its own sends and timeouts.
pub fn datagrams(input: &[u8]) {
    let script = &mut Script(input);
    let [ours, theirs] =
        [1, 2].map(|label| ChannelParams { label, first: script.word(&[]) as u32 });
    let mut channel = ReliableChannel::new(ours, theirs, Duration::from_secs(1));
    let (pool, mut now) = (&mut Pool::new(64, WINDOW / 2), Instant::now());
    let (mut sent, mut acknowledged, mut transmitted, mut expected) = (0, 0, 0, theirs.first);
    let near = |script: &mut Script<'_>, base: u32| match script.u8() {
        step @ ..0xf0 => base.wrapping_add(u32::from(step % 80)).wrapping_sub(8),
        _ => base.wrapping_add(script.word(&[]) as u32),
    };
    while let Some(step) = script.step(10) {
        let oldest = ours.first.wrapping_add(acknowledged as u32);
        // Each message is its own sequence number.
        let sequence = near(script, expected);
        let message = sequence.to_le_bytes();
        let is_next = match step {
            0..4 => {
                let (early, next) = (script.word(&[2, 6, 14]), near(script, oldest));
                let echo = near(script, ours.first.wrapping_add(transmitted).wrapping_sub(60));
                let numbers = [next, echo, sequence, near(script, sequence)].map(u32::to_le_bytes);
                let words = [ours.label, early].map(u64::to_le_bytes);
                let datagram = [words.as_flattened(), numbers.as_flattened(), &message].concat();
                let len = script.pick([datagram.len(), HEADER_LEN]);
                let (header, message) = Header::parse(&datagram[..len]).unwrap();
                // A violation ends the connection, but going on reaches more states.
                channel.handle_datagram(now, &header, message, pool).unwrap_or(false)
            }
            4 => channel.handle_unacked(sequence, &message, pool),
            _ => false,
        };
        if is_next {
            let early = std::iter::from_fn(|| channel.poll_early(pool));
            for delivered in [message.to_vec()].into_iter().chain(early) {
                assert_eq!(delivered, expected.to_le_bytes(), "a message is out of order");
                expected = expected.wrapping_add(1);
            }
        }
        match step {
            5 => drop(channel.handle_cumulative_ack(now, near(script, oldest), pool)),
            6 => channel.handle_peer_polling(),
            7 => {
                now += Duration::from_millis(script.size() as u64);
                channel.handle_timeout(now);
            }
            8 | 9 => {
                let count = script.size().min(WINDOW - channel.unacknowledged());
                (0..count).for_each(|_| channel.send(pool, |message| message.push(0)));
                sent += count;
            }
            _ => {}
        }
        let burst = (0..).take_while(|_| channel.poll_transmit(now).is_some()).count();
        assert!(burst <= WINDOW + 1, "{burst} datagrams at once");
        transmitted += burst as u32;
        acknowledged += channel.poll_acknowledged();
        assert_eq!(
            (acknowledged + channel.unacknowledged(), channel.cumulative_ack()),
            (sent, expected)
        );
        assert_eq!(channel.deadline().is_some(), acknowledged < sent, "a message has no timer");
    }
}
