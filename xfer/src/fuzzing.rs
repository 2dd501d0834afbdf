//! The fuzz target of this layer: a real engine, whose peer sends arbitrary messages. See
//! `testing/fuzz`.

use std::time::Duration;

use rucx_ucs::fuzzing::{Script, check_error, until};

use crate::wire::{self, Fragment, ListVersion, Message};
use crate::{
    Config, ConnectionState, Engine, EngineId, EngineOptions, MemoryOptions, Piece, Protocol,
};

const PATIENCE: Duration = Duration::from_secs(40);

/// Sends an engine any messages, as its caller and as the engine that it has called.
pub fn engine(input: &[u8]) {
    let script = &mut Script(input);
    let bytes = script.bytes();
    let _ = wire::read_hello(bytes).inspect_err(check_error);
    if let Ok(message) = Message::parse(bytes).inspect_err(check_error) {
        assert_eq!(Message::parse(&message.to_bytes()).unwrap(), message);
    }
    if script.0.is_empty() {
        return;
    }

    let options = EngineOptions::new().config(Config::default()).protocols([Protocol::Shm]);
    let [victim, rogue] = [(); 2].map(|()| Engine::with_options("127.0.0.1:0", &options).unwrap());
    let theirs = rogue.register(rogue.allocate(64).unwrap(), MemoryOptions::named("a")).unwrap();
    let ours = victim.register(vec![0; 64], MemoryOptions::named("a")).unwrap();
    let peer = rogue.name().to_owned();
    let requests =
        [victim.start_connect(&peer, PATIENCE), rogue.start_connect(victim.name(), PATIENCE)];
    requests.into_iter().for_each(|request| request.unwrap().wait(PATIENCE).unwrap());

    let mut requests = Vec::new();
    while let Some(step) = script.step(8) {
        match step {
            0..5 => {
                // The victim numbers its jobs as a table does.
                let number = script.word(&[1, 2, 2 << 32, 3 << 32, 3 << 32 | 1]);
                let name = String::from_utf8_lossy(script.bytes());
                let (name, key) = (Some(&*name), theirs.registration.region.key());
                let list = ListVersion {
                    engine: EngineId(script.word(&[rogue.id().0, victim.id().0])),
                    version: number,
                };
                let message = match script.u8() % 8 {
                    0 => Message::Published { id: number, name, key },
                    1 => Message::Withdrawn { id: number },
                    2 => Message::Listed(list),
                    3 => {
                        let (bytes, offset) = (script.bytes(), usize::from(script.u8() % 4));
                        let len = offset + bytes.len() + usize::from(script.u8() % 4);
                        Message::Notify(Fragment {
                            job: number,
                            version: number,
                            len,
                            offset,
                            bytes,
                        })
                    }
                    4 => Message::Sync { number },
                    5 => Message::Synced { number },
                    6 => Message::Replaced { id: number },
                    _ => Message::Notified { job: number, queued: script.flag() },
                };
                let (bytes, as_caller) = (script.damage(message.to_bytes()), script.flag());
                rogue.driver.update(|state| state.send_forged(&bytes, as_caller));
            }
            5 => {
                requests.extend(victim.notify(&peer, "note").start());
                let arrived = victim.take_notifications();
                requests.extend(arrived.iter().flat_map(|it| victim.reply(it, "reply").start()));
            }
            _ => {
                let memories = victim.remote_memories(&peer).unwrap_or_default();
                let Some(memory) = script.any_of(&memories) else { continue };
                let piece = Piece::new(ours.at(0), memory.at(script.word(&[])), script.size());
                let transfer = match script.flag() {
                    true => victim.read(&peer, [piece]),
                    false => victim.write(&peer, [piece]),
                };
                requests.extend(transfer.notify("done").start());
            }
        }
        victim.driver.update(|state| state.work());
    }

    drop(rogue);
    for request in requests {
        let _ = request.wait(PATIENCE).inspect_err(check_error);
    }
    until("the end of the connection", || {
        std::thread::yield_now();
        !matches!(victim.connection(&peer), ConnectionState::Connected)
    });
    assert!(ours.deregister().is_ok(), "a transfer that is over still has the memory");
}
