//! Fuzzing both ends of the bootstrap, and what launchers leave in the environment.

use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use super::connection::{Connection, Kind, Message};
use super::join::{JoinRequest, Joined, Member};
use super::root::Root;
use super::{Bootstrap, Launch};
use crate::fuzzing::{Script, check_error, until};
use crate::net::{self, Channel, Credentials, Encoded, Frame, ListenSocket, Service, Tasks};
use crate::{AsyncContext, AsyncMode, Config, Deadline, wire};

/// Feeds frames to a root or to a rank, or variables to the reader of launchers.
pub fn bootstrap(input: &[u8]) {
    let script = &mut Script(input);
    script.pick([root, root, rank, rank, launcher])(script);
}

fn frame(script: &mut Script<'_>) -> Encoded {
    let kind = script.pick([Kind::Message, Kind::Part, Kind::Ack, Kind::Gone, Kind::Goodbye]);
    let (rank, tag) = (script.word(&[0, 1, 2]) as u32, script.word(&[0, 1, 2]));
    let encoded = match script.u8() % 8 {
        0 => Frame::encode(net::Kind::Refusal, &[script.bytes()], 0),
        _ => Message::encode(kind, rank, tag, script.bytes()),
    };
    script.damage(encoded.to_vec()).into()
}

/// Three clients that know the job's token, and send arbitrary frames after authenticating.
fn root(script: &mut Script<'_>) {
    let credentials = Credentials::token(Service::Bootstrap, [0; 16]);
    let socket = ListenSocket::unix(u64::from_ne_bytes(wire::random().unwrap())).unwrap();
    let (target, events) = (socket.target(), AsyncContext::new(AsyncMode::Poll).unwrap());
    let mut root = Root::new(socket, credentials.clone(), &Config::default()).unwrap();
    let (tasks, mut callers) = (Tasks::new(&events), [None, None, None]);
    while let Some(step) = script.step(8) {
        let slot: &mut Option<Connection> = &mut callers[usize::from(script.u8() % 3)];
        match (step, &mut *slot) {
            (_, None) => {
                let (credentials, (finish, finished)) = (credentials.clone(), mpsc::channel());
                let end = net::after(Duration::from_secs(40));
                let dial = tasks.prepare(|io| async move {
                    drop(
                        finish
                            .send(net::race(&io, &[target], &credentials, &end.into()).await.ok()),
                    );
                });
                dial.run();
                let mut authenticated = None;
                until("the handshake", || {
                    root.run_once(Some(Instant::now())).unwrap();
                    events.poll();
                    finished.try_recv().map(|outcome| authenticated = outcome).is_ok()
                });
                let (rank, size) = (script.word(&[1, 2]) as u32, script.word(&[3]) as u32);
                let request = JoinRequest { member: Member { rank, size }, process: 0 };
                if let Some(mut authenticated) = authenticated {
                    _ = authenticated.send_request(&script.damage(request.to_bytes()).into());
                    *slot = Some(Connection::new(authenticated.channel, None));
                }
            }
            (0, _) => *slot = None,
            (1, Some(client)) => while let Ok(Some(_)) = client.receive() {},
            (_, Some(client)) => client.queue(frame(script)),
        }
        slot.iter_mut().for_each(Connection::flush);
        root.run_once(Some(Instant::now())).unwrap();
    }
}

/// A root that sends arbitrary frames once it has admitted the rank.
fn rank(script: &mut Script<'_>) {
    const NOW: Duration = Duration::ZERO;
    let (config, member) = (Config::default(), Member { rank: 1, size: 2 });
    let (ours, mut root) = UnixStream::pair().unwrap();
    [&ours, &root].into_iter().for_each(|socket| socket.set_nonblocking(true).unwrap());
    let mut say = |frame: Encoded| drop(root.write(&frame));

    let part = |rank| Message::encode(Kind::Part, rank, 0, &[]);
    for frame in [part(0), part(1), Message::encode_ack(crate::Status::Ok)] {
        say(script.damage(frame.to_vec()).into());
    }
    let connection = Connection::new(Channel::new(OwnedFd::from(ours).into()), None);
    let joined = Joined { connection, shares_process: false };
    let met = Bootstrap::start(joined, member, &config, Deadline::from(NOW).start());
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
    // The job is not joined, since that would resolve the fuzzer's host names.
    if let Ok(Some(launch)) = Launch::from_vars(&Config::default(), lookup).inspect_err(check_error)
    {
        assert!(launch.rank() < launch.size());
    }
}
