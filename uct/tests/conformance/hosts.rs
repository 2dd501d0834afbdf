//! Shared memory on awkward hosts: containers, crashes, corruption, and more processes than cores.

use std::cell::{Cell, RefCell};
use std::fs;
use std::os::unix::fs::FileExt;
use std::rc::Rc;
use std::time::{Duration, Instant};

use rucx_testkit::{Process, group, mount_tmpfs, patience, restrict, sandbox, spawn};
use rucx_uct::*;

use crate::harness::{Case, Far, Form, Pair, Side};

const SHM: Case<'_> = Case::new("shm");

fn entries(folder: &str) -> Vec<std::ffi::OsString> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name()).collect()
}

/// Sends `bytes` in messages each way, and puts as much into the peer's memory.
fn exchange(near: &mut Side, far: &mut Far, bytes: usize) {
    fn stream(side: &mut Side, bytes: usize) {
        let len = side.attributes.am.max_bcopy;
        for seed in 0..bytes.div_ceil(len) as u64 {
            side.send(Form::Bcopy, seed, len);
            side.expect(seed, len);
        }
    }
    far.child.start_call(bytes, stream);
    stream(near, bytes);
    far.finish::<()>(near);

    let key = RemoteKey::from_bytes(&far.call(near, bytes, Side::expose_target)).unwrap();
    crate::rma::put(near, Form::Zcopy, &rucx_testkit::pattern::bytes(1, bytes), &key, 0).unwrap();
    near.flush().unwrap();
    far.call(near, 1, crate::rma::check_target);
}

#[test]
fn a_full_dev_shm_is_never_touched() {
    sandbox((), |()| {
        mount_tmpfs("/dev/shm", 64 << 10);
        fs::write("/dev/shm/filler", vec![1; 64 << 10]).unwrap();
        assert!(fs::write("/dev/shm/filler", vec![1; 65 << 10]).is_err(), "the mount is full");
        let changed = || fs::metadata("/dev/shm").unwrap().modified().unwrap();
        let before = changed();

        let (mut near, mut far) = (Side::open(SHM, 0), Far::start(SHM));
        far.join(&mut near);
        exchange(&mut near, &mut far, 64 << 20);
        assert_eq!((entries("/dev/shm"), changed()), (vec!["filler".into()], before));
    });
}

#[test]
fn containers_that_are_each_process_one_talk_and_see_each_other_die() {
    sandbox((), |()| {
        let container = Process::new().private_pids();
        let [mut first, mut second, mut third] = [(); 3].map(|()| Far::start_as(SHM, &container));
        let dial = |side: &mut Side, address: Vec<u8>| {
            assert_eq!(std::process::id(), 1);
            side.connect(&Address::from_bytes(&address).unwrap(), &ConnectOptions::new());
        };
        for (peer, survives) in [(&mut second, false), (&mut third, true)] {
            first.child.call(peer.address.to_bytes(), dial);
            let key = peer.child.call(100_000, |side: &mut Side, len| {
                assert_eq!(std::process::id(), 1);
                side.accept();
                side.expose_target(len)
            });
            first.child.call(key, |side: &mut Side, key| {
                let (key, bytes) = (
                    RemoteKey::from_bytes(&key).unwrap(),
                    rucx_testkit::pattern::bytes(2, 100_000),
                );
                crate::rma::put(side, Form::Zcopy, &bytes, &key, 0).unwrap();
                side.flush().unwrap();
                side.send(Form::Bcopy, 3, 60_000);
            });
            peer.child.call((), |side: &mut Side, ()| {
                side.expect(3, 60_000);
                crate::rma::check_target(side, 2);
            });
            // Process 1 of the survivor's own namespace is still there, so the number proves nothing.
            if !survives {
                peer.child.kill();
                first.child.call((), |side: &mut Side, ()| {
                    assert!(side.disconnection().status().is_peer_failure())
                });
            }
        }
    });
}

#[test]
fn a_crash_loop_leaves_nothing_behind() {
    sandbox((), |()| {
        let folders = ["/dev/shm", "/tmp"];
        folders.iter().for_each(|folder| mount_tmpfs(folder, 1 << 20));
        let chatter = |side: &mut Side, address: Option<Vec<u8>>| -> () {
            match address {
                Some(address) => side
                    .try_connect(&Address::from_bytes(&address).unwrap(), &ConnectOptions::new())
                    .ok(),
                None => Some(side.accept()),
            };
            side.expose_target(1 << 20);
            while side.try_send(Form::Bcopy, 0, 20_000).is_ok() {
                side.log.messages.clear();
            }
            std::thread::park();
        };
        rucx_testkit::for_seeds(100, |rng| {
            let mut pair = [Far::start(SHM), Far::start(SHM)];
            let address = pair[0].address.to_bytes();
            pair[0].child.start_call(None, chatter);
            pair[1].child.start_call(Some(address), chatter);
            // From before the handshake to well into the traffic.
            std::thread::sleep(Duration::from_micros(1 << rng.u32(0..14)));
            rng.shuffle(&mut pair);
            pair.iter_mut().for_each(|far| far.child.kill());
        });

        // A segment lives on only in a file, a socket's queue or a System V object.
        let rows = |table: &str| {
            fs::read_to_string(table)
                .unwrap()
                .lines()
                .skip(1)
                .map(str::to_owned)
                .collect::<Vec<_>>()
        };
        assert!(folders.iter().all(|folder| entries(folder).is_empty()));
        assert!(rows("/proc/net/unix").is_empty(), "{:?}", rows("/proc/net/unix"));

        let (mut near, mut far) = (Side::open(SHM, 0), Far::start(SHM));
        far.join(&mut near);
        exchange(&mut near, &mut far, 1 << 20);
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let mut shared = maps
            .lines()
            .filter(|line| line.split(' ').nth(1).is_some_and(|rights| rights.ends_with('s')))
            .peekable();
        assert!(shared.peek().is_some() && shared.all(|line| line.contains("/memfd:")), "{maps}");
    });
}

#[test]
fn eight_processes_on_one_cpu_pass_a_token_without_spinning_out_their_time_slices() {
    const RANKS: usize = 8;
    const LAPS: u64 = 1000;
    let ring = |mut member: rucx_testkit::Member, ()| {
        let worker = SHM.context().worker().unwrap();
        let interface = worker.open_interface("shm").unwrap();
        let (token, failures) = (Rc::new(Cell::new(0)), Rc::new(RefCell::new(Vec::new())));
        let (latest, log) = (token.clone(), failures.clone());
        interface.set_handler(0, move |message| latest.set(message.header()));
        interface.on_disconnect(move |_, error| log.borrow_mut().push(error.clone()));
        let addresses = member.all_gather(&interface.address().to_bytes());
        let next = interface
            .connect(&Address::from_bytes(&addresses[(member.rank + 1) % RANKS]).unwrap())
            .unwrap();
        next.wait_connected(patience()).unwrap();
        member.barrier();

        let (start, cpu_at_start) = (Instant::now(), cpu_time());
        for lap in 1..=LAPS {
            let turn = if member.rank == 0 { lap - 1 } else { lap };
            worker.wait_until(patience(), || token.get() == turn).unwrap();
            worker.retry(patience(), || next.am_short(0, lap, &[])).unwrap();
        }
        worker.wait_until(patience(), || token.get() == LAPS).unwrap();
        assert!(failures.borrow().is_empty(), "{failures:?}");

        // Processor time, which other load on the machine does not inflate. One time slice for
        // each hop would come to at least 6 s.
        let spent: Duration = member.all_gather(&(cpu_time() - cpu_at_start)).into_iter().sum();
        assert!(
            spent < Duration::from_secs(5),
            "{spent:?} of processor time in {:?}",
            start.elapsed()
        );
    };
    let on_one_cpu = spawn((), move |_, ()| {
        restrict::one_cpu();
        group(RANKS, (), ring);
    });
    on_one_cpu.join_long();
}

fn cpu_time() -> Duration {
    nix::time::ClockId::CLOCK_PROCESS_CPUTIME_ID.now().unwrap().into()
}

#[test]
fn a_corrupt_ring_fails_only_its_endpoint() {
    let (mut near, mut bystander) = Pair::apart(SHM);
    let healthy = near.endpoint();
    rucx_testkit::for_seeds(20, |rng| {
        let mut broken = Far::start(SHM);
        let doomed = broken.join(&mut near);
        // The rings and their control words come first in the segment.
        broken.child.call(rng.u64(..), |far: &mut Side, seed| {
            far.paused = true;
            let maps = fs::read_to_string("/proc/self/maps").unwrap();
            let line = maps.lines().find(|line| line.contains("rucx-rings")).unwrap();
            let start = u64::from_str_radix(line.split('-').next().unwrap(), 16).unwrap();
            let memory = fs::File::options().write(true).open("/proc/self/mem").unwrap();
            memory.write_all_at(&rucx_testkit::pattern::bytes(seed, 64 << 10), start).unwrap();
        });
        rucx_testkit::until("the endpoint to fail", || {
            let _ = near.core.am_short(doomed, 0, 0, &[]);
            near.progress();
            near.log.disconnected.contains_key(&doomed)
        });
        assert!(near.disconnection().cause().contains("corrupt") && near.log.messages.is_empty());

        near.endpoint = Some(healthy);
        bystander.call(&mut near, (), |far, ()| far.send(Form::Short, 1, 8));
        near.expect(1, 8);
    });
}
