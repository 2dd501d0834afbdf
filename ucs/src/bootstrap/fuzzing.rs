//! Fuzzing both ends of the bootstrap, and what launchers leave in the environment.

use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use super::channel::{Channel, Encoded, Frame, Kind};
use super::dial::Joined;
use super::greeting::{Credentials, LONGEST, Member};
use super::root::Root;
use super::socket::{Listener, Place};
use super::{Bootstrap, Launch, MAX_MESSAGE};
use crate::fuzzing::{Script, check_error};
use crate::{Config, Deadline, wire};

/// Feeds frames to a root or to a rank, or variables to the reader of launchers.
pub fn bootstrap(input: &[u8]) {
    let script = &mut Script(input);
    script.pick([root, root, rank, rank, launcher])(script);
}

fn frame(script: &mut Script<'_>) -> Encoded {
    use Kind::*;
    let kind = script.pick([Message, Part, Receipt, Gone, Goodbye, Refusal, Hello, Welcome]);
    let (rank, tag) = (script.word(&[0, 1, 2]) as u32, script.word(&[0, 1, 2]));
    let encoded = Frame::encode(kind, rank, tag, script.bytes());
    script.damage(encoded.to_vec()).into()
}

/// Three callers that know the job's token, and say anything before and after proving it.
fn root(script: &mut Script<'_>) {
    let config = Config::default();
    let credentials = Credentials::new([0; 16], &config);
    let name = u64::from_ne_bytes(wire::random().unwrap());
    let place = Place::Local(format!("rucx-fuzz-{name:x}"));
    let mut root = Root::new(Listener::at(&place).unwrap(), credentials.clone(), &config);
    let mut callers = [None, None, None];
    while let Some(step) = script.step(8) {
        let slot = &mut callers[usize::from(script.u8() % 3)];
        match (step, &mut *slot) {
            (_, None) => *slot = place.connect(config.failure_timeout()).ok().map(Channel::new),
            (0, _) => *slot = None,
            (1..4, Some(caller)) => {
                while let Ok(Some(frame)) = caller.receive(MAX_MESSAGE) {
                    let (rank, size) = (script.word(&[1, 2]) as u32, script.word(&[3]) as u32);
                    if let Ok((hello, _)) = credentials.hello(&frame, Member { rank, size }) {
                        caller.queue(script.damage(hello.to_vec()).into());
                    }
                }
            }
            (_, Some(caller)) => caller.queue(frame(script)),
        }
        slot.iter_mut().for_each(Channel::flush);
        root.turn(Some(Instant::now())).unwrap();
    }
}

/// A root that says anything, from its challenge on.
fn rank(script: &mut Script<'_>) {
    const NOW: Duration = Duration::ZERO;
    let (config, member) = (Config::default(), Member { rank: 1, size: 2 });
    let (ours, theirs) = UnixStream::pair().unwrap();
    let [mut channel, mut root] = [ours, theirs].map(|socket| {
        socket.set_nonblocking(true).unwrap();
        Channel::new(socket.into())
    });
    let mut say = |frame: Encoded| {
        root.queue(frame);
        root.flush();
    };

    let (challenge, nonce) = Credentials::challenge().unwrap();
    say(script.damage(challenge.to_vec()).into());
    let Ok(Some(first)) = channel.receive(LONGEST) else { return };
    let credentials = Credentials::new([0; 16], &config);
    let _ = credentials.hello(&first, member).inspect_err(check_error);
    assert!(credentials.check_welcome(&first, &nonce).inspect_err(check_error).is_err());

    let receipt = Frame::encode_receipt(crate::Status::Ok);
    for frame in
        [Frame::encode(Kind::Part, 0, 0, &[]), Frame::encode(Kind::Part, 1, 0, &[]), receipt]
    {
        say(script.damage(frame.to_vec()).into());
    }
    let joined = Joined { channel, shares_process: false };
    let met = Bootstrap::meet(joined, member, &config, Deadline::from(NOW).start());
    let Ok(mut job) = met.inspect_err(check_error) else { return };
    while let Some(step) = script.step(12) {
        let outcome = match step {
            0 => job.barrier(NOW),
            1 => job.all_gather(b"part", NOW).map(drop),
            2 => job.broadcast(0, b"part", NOW).map(drop),
            3 => job.send(0, 1, b"message", NOW),
            4 => job.recv(0, 1, NOW).map(drop),
            _ => {
                say(frame(script));
                Ok(())
            }
        };
        let _ = outcome.inspect_err(check_error);
    }
}

fn launcher(script: &mut Script<'_>) {
    let script = std::cell::RefCell::new(script);
    let lookup = |_: &str| {
        let script = &mut **script.borrow_mut();
        let text = String::from_utf8_lossy(script.bytes());
        script.pick([None, Some("0"), Some("2"), Some(&text)]).map(str::to_owned)
    };
    // No meeting is held, since that would look the fuzzer's host names up.
    if let Ok(Some(launch)) = Launch::from_vars(&Config::default(), lookup).inspect_err(check_error)
    {
        assert!(launch.rank() < launch.size());
    }
}
