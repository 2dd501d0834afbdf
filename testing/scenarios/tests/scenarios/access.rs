//! Who gets in: other users on this host, and this user on other hosts, at every entry point.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::PathBuf;
use std::time::Duration;

use nix::sched::{CloneFlags, unshare};
use rucx_testkit::{
    Channel, Child, Host, Process, TempDir, patience, require_root, restrict, sandbox, skip, until,
};
use rucx_ucc::{Builder, InPlace, ReduceOp, UniqueId};
use rucx_ucs::bootstrap::{Bootstrap, Launch};
use rucx_ucs::{Config, Result, Status};
use rucx_uct::Context;
use rucx_xfer::{Engine, MemoryOptions, Piece};

use crate::peer::{ANY_PORT, Outcome, Peer, assert_fails, connect, exchange, report};

const ALICE: u32 = 61_001;
const BOB: u32 = 61_002;
const NO_HOME: &str = "/nonexistent";

/// An entry point that admits only its own user by default.
#[derive(Clone, Copy)]
enum Entry {
    Engine,
    /// A job on one host, which meets at a Unix socket.
    LocalJob,
    /// A job that meets at a TCP port.
    Job,
}

const ENTRIES: [Entry; 3] = [Entry::Engine, Entry::LocalJob, Entry::Job];

/// Who a process is.
#[derive(Clone)]
struct Identity {
    process: Process,
    user: Option<u32>,
    /// It runs in a user namespace that maps nobody, where all users look alike.
    is_unmapped: bool,
}

impl Identity {
    fn user(user: u32) -> Self {
        let process = Process::new().env("HOME", NO_HOME).env("RUCX_SECRET", "");
        Self { process, user: Some(user), is_unmapped: false }
    }

    fn on(host: &Host) -> Self {
        Self {
            process: Process::new().on(host).env("RUCX_SECRET", ""),
            user: None,
            is_unmapped: false,
        }
    }

    fn env(&self, name: &str, value: impl AsRef<std::ffi::OsStr>) -> Self {
        Self { process: self.process.clone().env(name, value), ..self.clone() }
    }

    fn spawn(&self, role: impl Fn(Channel) + Copy) -> Child {
        self.process.spawn((self.user, self.is_unmapped), move |parent, (user, is_unmapped)| {
            user.into_iter().for_each(restrict::user);
            if is_unmapped {
                unshare(CloneFlags::CLONE_NEWUSER).unwrap();
            }
            role(parent);
        })
    }
}

/// A home directory that belongs to `user`.
fn home(user: Option<u32>) -> TempDir {
    let home = TempDir::new();
    chown(home.path(), user, user).unwrap();
    home
}

fn key_file(home: &TempDir) -> PathBuf {
    home.path().join(".rucx/key")
}

/// An engine with a named memory, or rank 0 of a job of two.
struct Owner {
    child: Child,
    /// The variables with which a client finds it.
    variables: Vec<(&'static str, String)>,
}

impl Owner {
    fn start(entry: Entry, identity: &Identity, ip: &str) -> Self {
        let unique = u16::from_ne_bytes(rucx_ucs::wire::random().unwrap());
        let job = format!("{}-{unique}", std::process::id());
        let mut variables = vec![("WORLD_SIZE", "2".into()), ("TORCHELASTIC_RUN_ID", job)];
        match entry {
            Entry::Engine => {
                let mut child = identity.env("ENGINE", format!("{ip}:0")).spawn(serve);
                return Self { variables: vec![("ENGINE", child.recv())], child };
            }
            Entry::LocalJob => variables.push(("LOCAL_WORLD_SIZE", "2".into())),
            Entry::Job => {
                // Outside a sandbox, an address of its own keeps the port from being taken.
                let own = format!("127.77.{}.{}", unique >> 8, unique & 0xff | 1);
                variables.push(("MASTER_ADDR", if ip == "127.0.0.1" { own } else { ip.into() }));
                variables.push(("MASTER_PORT", "29500".into()));
            }
        }
        let identity =
            variables.iter().fold(identity.clone(), |it, (name, value)| it.env(name, value));
        let child = identity.env("RANK", "0").spawn(|mut parent| parent.send(&report(join())));
        Self { child, variables }
    }

    fn visit(&self, visitor: &Identity) -> Outcome {
        let visitor =
            self.variables.iter().fold(visitor.clone(), |it, (name, value)| it.env(name, value));
        let mut child = visitor.env("RANK", "1").spawn(|mut parent| {
            let is_rank = Launch::from_env(&Config::default()).unwrap().is_some();
            parent.send(&report(if is_rank { join() } else { read_memory() }));
        });
        child.recv()
    }

    #[track_caller]
    fn assert_refuses(&self, visitor: &Identity, reason: &str) {
        let outcome = self.visit(visitor);
        for fact in [reason, "set RUCX_SECRET", "the same key file"] {
            assert_fails(outcome.clone(), Status::Rejected, fact);
        }
    }

    #[track_caller]
    fn assert_admits(mut self, visitor: &Identity) {
        self.visit(visitor).unwrap();
        self.child.recv::<Outcome>().unwrap();
    }
}

fn serve(mut parent: Channel) {
    let engine = Engine::new(&std::env::var("ENGINE").unwrap()).unwrap();
    let _cache = engine.register(vec![7; 8], MemoryOptions::named("cache")).unwrap();
    parent.send(engine.name());
    parent.send(&report(engine.wait_notification(10 * patience()).map(drop)));
    parent.barrier();
}

fn read_memory() -> Result<()> {
    let (engine, peer) = (Engine::new(ANY_PORT)?, std::env::var("ENGINE").unwrap());
    engine.connect(&peer, patience())?;
    let local = engine.register(vec![0; 8], MemoryOptions::private())?;
    let remote = engine.find_memory(&peer, "cache", patience())?;
    engine
        .read(&peer, [Piece::new(local.at(0), remote.at(0), 8)])
        .notify("read")
        .wait(patience())?;
    local.to_vec().map(|bytes| assert_eq!(bytes, [7; 8]))
}

fn join() -> Result<()> {
    let mut job = Bootstrap::from_env(&Config::from_env()?, 10 * patience())?;
    job.all_gather(&[job.rank() as u8], patience()).map(|all| assert_eq!(all, [[0], [1]]))
}

#[test]
fn the_same_user_needs_no_home_and_another_user_stays_out() {
    require_root!();
    let (alice, bob) = (Identity::user(ALICE), Identity::user(BOB));
    for entry in ENTRIES {
        let owner = Owner::start(entry, &alice, "127.0.0.1");
        owner.assert_refuses(&bob, "has no usable key file");
        owner.assert_refuses(&Identity::user(0), "has no usable key file");
        owner.assert_admits(&alice.env("RUCX_SECRET", "not needed"));
    }
}

#[test]
fn a_port_on_every_address_admits_its_user_and_leaves_no_file() {
    sandbox((), |()| {
        let host = Host::new();
        let here = Identity::on(&host);
        host.bridge("inside", "10.77.0.1/24");
        Owner::start(Entry::Engine, &here, "0.0.0.0").assert_admits(&here);
        Owner::start(Entry::Job, &here, "10.77.0.1").assert_admits(&here);
        assert_eq!(fs::read_dir(std::env::home_dir().unwrap()).unwrap().count(), 0);
    });
}

#[test]
fn another_user_needs_the_secret_or_a_copy_of_the_key_file() {
    require_root!();
    for entry in ENTRIES {
        let homes = [ALICE, BOB].map(|user| home(Some(user)));
        let alice = Identity::user(ALICE).env("HOME", homes[0].path());
        let bob = Identity::user(BOB).env("HOME", homes[1].path());
        let owner = Owner::start(entry, &alice, "127.0.0.1");
        owner.assert_refuses(&bob, "different key files");
        owner.assert_refuses(&Identity::user(BOB), "cannot make the key file \"/nonexistent/");
        owner.assert_refuses(&bob.env("HOME", homes[0].path()), "Permission denied");
        owner.assert_refuses(&Identity::user(0).env("HOME", homes[0].path()), "not to root");
        owner.assert_refuses(&bob.env("RUCX_SECRET", "a guess"), "set only on this side");
        let key = fs::read_to_string(key_file(&homes[0])).unwrap();
        owner.assert_admits(&Identity::user(BOB).env("RUCX_SECRET", &key));

        fs::write(key_file(&homes[1]), format!("\u{feff}{}\r\n", key.trim())).unwrap();
        Owner::start(entry, &alice, "127.0.0.1").assert_admits(&bob);

        let owner = Owner::start(entry, &alice.env("RUCX_SECRET", "sesame"), "127.0.0.1");
        owner.assert_refuses(&bob, "set only on the other side");
        owner.assert_refuses(&bob.env("RUCX_SECRET", "barley"), "not the same on both sides");
        owner.assert_admits(&bob.env("RUCX_SECRET", "sesame"));
    }
}

/// A stranger who opens its own side can neither get in, nor pose as the engine or the root.
#[test]
fn anyone_is_admitted_only_if_both_sides_say_so() {
    require_root!();
    let (alice, bob) = (Identity::user(ALICE), Identity::user(BOB));
    let [open_alice, open_bob] = [&alice, &bob].map(|it| it.env("RUCX_ADMIT", "anyone"));
    for entry in ENTRIES {
        Owner::start(entry, &alice, "127.0.0.1").assert_refuses(&open_bob, "access denied");
        let owner = Owner::start(entry, &open_bob, "127.0.0.1");
        owner.assert_refuses(&alice, "access denied");
        owner.assert_admits(&open_alice);
    }
}

#[test]
fn users_that_a_namespace_shows_as_nobody_are_not_one_user() {
    require_root!();
    let mut probe = Identity::user(ALICE)
        .spawn(|mut parent| parent.send(&unshare(CloneFlags::CLONE_NEWUSER).is_ok()));
    if !probe.recv::<bool>() {
        skip!("ordinary users cannot make user namespaces", "allow user namespaces");
    }
    let [alice, bob] =
        [ALICE, BOB].map(|user| Identity { is_unmapped: true, ..Identity::user(user) });
    for entry in ENTRIES {
        Owner::start(entry, &alice, "127.0.0.1").assert_refuses(&bob, "access denied");
    }
}

#[test]
fn another_host_needs_only_a_shared_home() {
    sandbox((), |()| {
        let hosts = Host::pair();
        for entry in [Entry::Engine, Entry::Job] {
            let (shared, other) = (home(None), home(None));
            let [near, far] =
                hosts.each_ref().map(|it| Identity::on(it).env("HOME", shared.path()));
            let owner = Owner::start(entry, &near, "10.77.0.1");
            owner.assert_refuses(&far.env("HOME", other.path()), "different key files");
            owner.assert_admits(&far);
            assert_eq!(key_file(&shared).metadata().unwrap().mode() & 0o777, 0o600);
        }
    });
}

#[test]
fn a_key_file_that_is_mended_or_replaced_needs_no_restart() {
    sandbox((), |()| {
        let (hosts, homes) = (Host::pair(), [home(None), home(None)]);
        let [near, far] = [0, 1].map(|it| Identity::on(&hosts[it]).env("HOME", homes[it].path()));
        let owner = Owner::start(Entry::Engine, &near, "10.77.0.1");
        owner.assert_refuses(&far, "different key files");
        fs::copy(key_file(&homes[1]), key_file(&homes[0])).unwrap();
        let set_mode =
            |mode| fs::set_permissions(key_file(&homes[1]), Permissions::from_mode(mode));
        set_mode(0o644).unwrap();
        owner.assert_refuses(&far, "chmod 600");
        set_mode(0o600).unwrap();
        until("the engine to read its new key", || {
            std::thread::sleep(Duration::from_millis(100));
            owner.visit(&far).is_ok()
        });
    });
}

/// An address, a unique id and a listener's program each decide for themselves.
#[test]
fn an_address_admits_any_user() {
    require_root!();
    for case in ["uct shm", "ucp all", "ucc all", "bootstrap tcp"] {
        let [mut server, mut client] = [ALICE, BOB].map(|user| {
            let mut peer = Peer::spawn(&Identity::user(user).process);
            peer.call(user, |_, user| restrict::user(user));
            peer.open(case, 0, ANY_PORT).unwrap();
            peer
        });
        connect(&mut server, &mut client).unwrap();
        exchange(&mut server, &mut client, 8);
    }
}

#[test]
fn an_endpoint_knows_whether_its_peer_is_the_same_user() {
    require_root!();
    let worker = Context::new(Config::default()).unwrap().worker().unwrap();
    let is_same_user = |interface: &rucx_uct::Interface, address: &rucx_uct::Address| {
        let endpoint = interface.connect(address).unwrap();
        worker.retry(patience(), || endpoint.am_short(0, 0, b"")).unwrap();
        endpoint.peer().unwrap().is_same_user
    };
    for (transport, expected) in [("self", true), ("shm", true), ("tcp", false)] {
        let interface = worker.open_interface(transport).unwrap();
        assert_eq!(is_same_user(&interface, interface.address()), expected, "{transport}");
    }
    let interface = worker.open_interface("shm").unwrap();
    for user in [0, BOB] {
        let mut child = Identity::user(user).spawn(|mut parent| {
            let worker = Context::new(Config::default()).unwrap().worker().unwrap();
            let interface = worker.open_interface("shm").unwrap();
            parent.send(&interface.address().to_bytes());
            parent.barrier();
        });
        let address = rucx_uct::Address::from_bytes(&child.recv::<Vec<u8>>()).unwrap();
        assert_eq!(is_same_user(&interface, &address), user == 0);
    }
}

/// A receiver reads such a message with the allocation's key, which opens all of the allocation.
#[test]
fn a_message_from_an_allocation_gives_its_key_only_to_the_same_user() {
    const LEN: usize = 1 << 20;
    require_root!();
    let worker = rucx_ucp::Context::new(Config::default()).unwrap().worker().unwrap();
    let region = worker.context().allocate(2 * LEN, rucx_ucp::Access::ALL).unwrap();
    for user in [0, BOB] {
        let mut child = Identity::user(user).spawn(|mut parent| {
            let worker = rucx_ucp::Context::new(Config::default()).unwrap().worker().unwrap();
            parent.send(&worker.address().to_bytes());
            let address = rucx_ucp::Address::from_bytes(&parent.recv::<Vec<u8>>()).unwrap();
            let endpoint = worker.connect(&address).unwrap();
            worker.recv(7, &mut vec![0_u8; LEN]).wait(patience()).unwrap();
            parent.send(&endpoint.info().unwrap().counters.direct_received);
            parent.barrier();
        });
        let address = rucx_ucp::Address::from_bytes(&child.recv::<Vec<u8>>()).unwrap();
        child.send(&worker.address().to_bytes());
        let endpoint = worker.connect(&address).unwrap();
        endpoint.send(7, region.slice(0, LEN).unwrap()).wait(patience()).unwrap();
        assert_eq!(endpoint.info().unwrap().transport, Some("shm"));
        assert_eq!(child.recv::<u64>(), u64::from(user == 0));
    }
}

#[test]
fn a_collective_maps_an_allocation_only_for_the_same_user() {
    const LEN: usize = 37 << 20;
    /// Runs a rank, and counts the allocations of that length which it has mapped by then.
    fn count_mappings(id: &UniqueId, rank: usize) -> usize {
        let context = rucx_ucc::Context::new(Config::default()).unwrap();
        let ranks = Builder::new(&context).join(id, rank, 2, patience()).unwrap();
        let array = ranks.allocate::<u8>(LEN).unwrap();
        let mut part = array.slice(0..1 << 20).unwrap();
        part.write(0, &[1 + rank as u8]).unwrap();
        ranks.all_reduce(InPlace, &mut part, ReduceOp::Sum).wait(patience()).unwrap();
        assert_eq!(part.to_vec().unwrap()[0], 3);
        let count = (fs::read_to_string("/proc/self/maps").unwrap().lines())
            .filter_map(|line| line.split(' ').next()?.split_once('-'))
            .map(|(start, end)| [start, end].map(|it| usize::from_str_radix(it, 16).unwrap()))
            .filter(|[start, end]| (LEN..LEN + (1 << 20)).contains(&(end - start)))
            .count();
        ranks.barrier().wait(patience()).unwrap();
        count
    }
    require_root!();
    for (user, expected) in [(ALICE, 2), (BOB, 1)] {
        let mut root = Identity::user(ALICE).spawn(|mut parent| {
            let id = UniqueId::create(&Config::default()).unwrap();
            parent.send(&id.to_bytes().to_vec());
            parent.send(&count_mappings(&id, 0));
        });
        let mut other = Identity::user(user).spawn(|mut parent| {
            let id = UniqueId::from_bytes(&parent.recv::<Vec<u8>>()).unwrap();
            parent.send(&count_mappings(&id, 1));
        });
        other.send(&root.recv::<Vec<u8>>());
        assert_eq!([root.recv::<usize>(), other.recv()], [expected; 2]);
    }
}
