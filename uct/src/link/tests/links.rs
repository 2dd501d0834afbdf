use std::io::{Read, Write};
use std::time::{Duration, Instant};

use rucx_testkit::{Host, for_seeds, restrict, sandbox, spawn, until};

use super::*;

#[test]
fn a_link_carries_private_data_packets_and_a_goodbye() {
    for medium in &MEDIA {
        let (a, b) = (Side::new(medium), Side::new(medium));
        a.dial(&b.peer_address(), 7, b"private");
        let LinkEvent::Up { peer, key: 7, dialled: false, private_data, link: mut far, .. } =
            b.next()
        else {
            panic!("the acceptor's first event is Up");
        };
        assert_eq!((peer, &private_data[..]), (a.identity.peer(), &b"private"[..]));
        let mut near = a.up();
        assert_eq!(
            far.take_data_socket().zip(near.take_data_socket()).map(|(to, from)| {
                let (mut to, mut from) = (&*to, &*from);
                let mut byte = [0];
                to.write_all(b"x").unwrap();
                until("the byte arrives", || from.read(&mut byte).is_ok());
                byte
            }),
            matches!(medium, Medium::Tcp { data_socket: true, .. }).then_some(*b"x")
        );
        near.send(b"ping".to_vec().into()).unwrap();
        assert_eq!((b.notice().bytes, a.notice().bytes), (b"ping".into(), b"pong".into()));
        near.send(vec![9; MAX_PACKET_BYTES].into()).unwrap();
        let too_long = near.send(vec![9; MAX_PACKET_BYTES + 1].into());
        assert_eq!(too_long.unwrap_err().status(), Status::InvalidParam);
        drop(near);
        assert_eq!((b.notice().bytes.len(), b.down()), (MAX_PACKET_BYTES, None));
    }
}

#[test]
fn an_aborted_link_is_a_failure_and_a_refusal_keeps_its_cause() {
    for medium in &MEDIA {
        let (a, b) = (Side::new(medium), Side::new(medium));
        a.dial(&b.peer_address(), 1, b"");
        let _far = b.up();
        a.up().abort();
        assert_eq!(b.down(), Some(Status::ConnectionReset));
        a.dial(&b.peer_address(), 1, b"refuse");
        let error = a.dial_failure();
        assert_eq!(error.status(), Status::NoMemory);
        assert!(error.cause().contains("no room for a ring"), "{error}");
    }
}

#[test]
fn a_refusing_side_takes_only_connections_that_it_dials_too() {
    for medium in &MEDIA {
        let (a, b) = (Side::new(medium), Side::new(medium));
        b.manager.set_refusal(Some(Error::new(Status::ExceedsLimit, "too much is unread")));
        a.dial(&b.peer_address(), 1, b"");
        let error = a.dial_failure();
        assert_eq!(error.status(), Status::ExceedsLimit);
        assert!(error.cause().contains("too much is unread"), "{error}");
        b.dial(&a.peer_address(), 2, b"");
        a.dial(&b.peer_address(), 2, b"");
        let (near, _far) = (a.up(), b.up());
        assert_eq!(near.is_same_user(), matches!(medium, Medium::Unix));
        b.manager.set_refusal(None);
        a.dial(&b.peer_address(), 1, b"");
        let _links = (a.up(), b.up());
    }
}

#[test]
fn a_link_that_needs_confirmation_is_not_up_without_it() {
    let (a, b) = (Side::new(&MEDIA[2]), Side::new(&MEDIA[2]));
    a.dial(&b.peer_address(), 1, b"regret");
    assert_eq!(a.dial_failure().status(), Status::Canceled);
    a.dial(&b.peer_address(), 2, b"");
    assert!(matches!(b.next(), LinkEvent::Up { key: 2, .. }));
}

#[test]
fn a_wrong_token_or_a_closed_interface_is_unreachable() {
    for medium in &MEDIA {
        let (a, b) = (Side::new(medium), Side::new(medium));
        let (worker, _, route) = b.peer_address();
        a.dial(&(worker, [0; 16], route), 1, b"");
        let error = a.dial_failure();
        assert_eq!(error.status(), Status::Unreachable);
        assert!(error.cause().contains("another process answered"), "{error}");
        assert!(b.inbox.try_recv().is_err());
        let peer_address = b.peer_address();
        drop(b);
        a.dial(&peer_address, 1, b"");
        assert_eq!(a.dial_failure().status(), Status::Unreachable);
    }
}

#[test]
fn an_interface_that_dials_itself_gets_both_ends() {
    let side = Side::new(&TCP);
    side.dial(&side.peer_address(), 1, b"");
    side.dial(&side.peer_address(), 1, b"");
    let links = [(); 4].map(|()| side.up());
    links[0].send(vec![1].into()).unwrap();
    assert_eq!(side.notice().bytes, [1]);
}

/// Both sides are polled in a seeded order, and each sends as soon as it has a link.
#[test]
fn crossing_dials_make_one_link_and_lose_nothing() {
    for_seeds(120, |rng| {
        let medium = &MEDIA[rng.usize(..MEDIA.len())];
        let sides = [(); 2].map(|()| Side::with(medium, AsyncMode::Poll, &Config::default()));
        let mut dial_in = [rng.u32(..4), rng.u32(..4)].map(Some);
        let (mut links, mut heard) = ([None, None], [false; 2]);
        let end = Instant::now() + patience();
        while heard != [true; 2] {
            assert!(Instant::now() < end, "the sides never met");
            let turn = rng.usize(..2);
            if dial_in[turn] == Some(0) {
                sides[turn].dial(&sides[1 - turn].peer_address(), 5, b"");
            }
            dial_in[turn] = dial_in[turn].and_then(|turns| turns.checked_sub(1));
            sides[turn].events.poll();
            for event in sides[turn].inbox.try_iter() {
                match event {
                    LinkEvent::Up { link, .. } if links[turn].is_none() => {
                        links[turn].insert(link).send(vec![1].into()).unwrap();
                    }
                    LinkEvent::Notice { .. } => heard[turn] = true,
                    other => panic!("{other:?}"),
                }
            }
        }
        for side in sides.iter().cycle().take(20) {
            side.events.poll();
            assert!(side.inbox.try_recv().is_err());
        }
    });
}

#[test]
fn a_key_can_be_used_again_as_soon_as_its_link_is_dropped() {
    let (a, b) = (Side::new(&TCP), Side::new(&TCP));
    for _ in 0..20 {
        a.dial(&b.peer_address(), 1, b"");
        drop(a.up());
    }
    for _ in 0..20 {
        let _link = b.up();
        assert_eq!(b.down(), None);
    }
}

#[test]
fn a_burst_of_real_diallers_all_get_through() {
    let (a, b) = (Side::new(&TCP), Side::new(&TCP));
    let count = 2 * rucx_ucs::net::MAX_UNAUTHENTICATED as u128;
    (0..count).for_each(|key| a.dial(&b.peer_address(), key, b""));
    let links: Vec<_> = (0..count).map(|_| (a.up(), b.up())).collect();
    assert!(a.inbox.try_recv().is_err(), "{} links and then more", links.len());
}

#[test]
fn packets_for_a_peer_that_does_not_read_are_bounded_and_keep_their_descriptors() {
    let a = Side::new(&Medium::Unix);
    let b = Side::with(&Medium::Unix, AsyncMode::Poll, &Config::default());
    let next_of_b = || {
        let mut event = None;
        until("an event", || {
            b.events.poll();
            event = b.inbox.try_recv().ok();
            event.is_some()
        });
        event.unwrap()
    };
    a.dial(&b.peer_address(), 1, b"descriptor");
    let (_far, near) = (next_of_b(), a.up());
    let fds = |index: usize| usize::from(index.is_multiple_of(50));
    let packet = |index: usize| Packet {
        bytes: vec![index as u8; MAX_PACKET_BYTES],
        fds: (0..fds(index)).map(|_| std::fs::File::open("/dev/null").unwrap().into()).collect(),
    };
    let sent = (0..5000).position(|index| near.send(packet(index)).is_err()).unwrap();
    for index in 0..sent {
        let LinkEvent::Notice { notice, .. } = next_of_b() else { panic!("a notice") };
        let got = notice.downcast::<Packet>().unwrap();
        assert_eq!((got.bytes, got.fds.len()), (packet(index).bytes, fds(index)));
    }
}

#[test]
fn a_killed_peer_is_noticed_even_if_its_socket_lives_on() {
    let side = Side::new(&Medium::Unix);
    let mut child = spawn(side.peer_address(), |mut parent, peer_address: PeerAddress| {
        let side = Side::new(&Medium::Unix);
        side.dial(&peer_address, 1, b"");
        let (link, stash) = (side.up(), std::os::unix::net::UnixStream::pair().unwrap());
        // A socket that is in flight outlives its process.
        let sockets = std::fs::read_dir("/proc/self/fd").unwrap().filter_map(|entry| {
            let path = entry.ok()?.path();
            let is_socket = std::fs::read_link(&path).ok()?.to_str()?.starts_with("socket:");
            path.file_name()?.to_str()?.parse::<i32>().ok().filter(|_| is_socket)
        });
        let sockets: Vec<_> = sockets.collect();
        let rights = [nix::sys::socket::ControlMessage::ScmRights(&sockets)];
        let (fd, byte) = (std::os::fd::AsRawFd::as_raw_fd(&stash.0), [std::io::IoSlice::new(b"x")]);
        let flags = nix::sys::socket::MsgFlags::empty();
        nix::sys::socket::sendmsg::<()>(fd, &byte, &rights, flags, None).unwrap();
        link.send(Packet { bytes: vec![], fds: vec![stash.1.into()] }).unwrap();
        parent.recv::<()>();
    });
    let (_link, _stash) = (side.up(), side.notice());
    child.kill();
    let LinkEvent::Down { error: Some(error), .. } = side.next() else { panic!("a failure") };
    assert!(error.cause().contains("process ended"), "{error}");
}

#[test]
fn spent_descriptors_are_named_on_either_side_and_service_returns() {
    for medium in 0..MEDIA.len() {
        let side = Side::new(&MEDIA[medium]);
        let mut child = spawn(
            (medium, side.peer_address()),
            |mut parent, (medium, peer_address): (usize, PeerAddress)| {
                restrict::descriptors(64);
                let side = Side::new(&MEDIA[medium]);
                let mut ballast: Vec<_> =
                    std::iter::from_fn(|| std::fs::File::open("/").ok()).collect();
                side.dial(&peer_address, 0, b"");
                assert_eq!(side.dial_failure().status(), Status::ExceedsLimit);
                parent.send(&side.peer_address());
                while parent.recv() {
                    ballast.pop();
                    parent.send(&());
                }
            },
        );
        let peer_address: PeerAddress = child.recv();
        let offer: &[u8] = if medium == 0 { b"descriptor" } else { b"" };
        let mut refusals = 0;
        while let LinkEvent::DialFailed { error, .. } =
            (side.dial(&peer_address, 1, offer), side.next()).1
        {
            assert_eq!(error.status(), Status::ExceedsLimit, "{error}");
            assert!(error.cause().contains("RLIMIT_NOFILE is 64"), "{error}");
            refusals += 1;
            child.send(&true);
            child.recv::<()>();
        }
        // The socket and, as the case may be, the passed descriptor, the pidfd and the data socket.
        assert_eq!(refusals, [3, 2, 1][medium]);
        child.send(&false);
        child.join();
    }
}

#[test]
fn a_silent_host_fails_the_link_within_the_failure_timeout() {
    rucx_testkit::require_nft!();
    sandbox((), |()| {
        let hosts = Host::pair();
        let config = Config::default().with("FAILURE_TIMEOUT", "2s").unwrap();
        let config = config.with("CONNECT_TIMEOUT", "4s").unwrap();
        let [a, b] = hosts
            .each_ref()
            .map(|host| host.enter(|| Side::with(&TCP, AsyncMode::Thread, &config)));
        a.dial(&b.peer_address(), 1, b"");
        let _links = (a.up(), b.up());
        hosts[1].silence();
        let start = Instant::now();
        // The side that drops input still sends retransmissions and then a reset, so only it is
        // sure to time out.
        assert_eq!(b.down(), Some(Status::EndpointTimeout));
        assert!(a.down().is_some_and(Status::is_peer_failure));
        assert!(start.elapsed() < Duration::from_secs(8), "the default timeout was used");
        a.dial(&b.peer_address(), 2, b"");
        let error = a.dial_failure();
        assert!(error.cause().contains("10.77.0.2:"), "{error}");
        assert!(error.cause().contains("no answer in time"), "{error}");
    });
}

#[test]
fn a_link_that_outlasts_outages_is_probed_rarely_unless_a_timeout_is_set() {
    sandbox((), |()| {
        let hosts = Host::pair();
        let configs =
            [Config::default(), Config::default().with("FAILURE_TIMEOUT", "20s").unwrap()];
        let side =
            |host: usize, config| hosts[host].enter(|| Side::with(&TCP, AsyncMode::Thread, config));
        for (config, is_limited) in configs.iter().zip([false, true]) {
            let (a, b) = (side(0, &configs[0]), side(1, config));
            let options = ConnectOptions::new().outlast_outages(true);
            a.manager.dial(b.identity, b.manager.route(), 1, &options).unwrap();
            let _links = (a.up(), b.up());
            // `ss` shows the time to the next probe in seconds from ten on.
            let probes_rarely = |host: &Host| {
                let mut timer = None;
                until("keepalive's timer", || {
                    let sockets = host.run("ss", "-Htno state established");
                    timer = sockets
                        .split("keepalive,")
                        .nth(1)
                        .map(|it| it[..it.find(',').unwrap()].to_owned());
                    timer.is_some()
                });
                timer.is_some_and(|it| {
                    !it.contains('.')
                        && (it.ends_with("sec") && it.len() > 4 || it.ends_with("min"))
                })
            };
            assert_eq!(hosts.each_ref().map(probes_rarely), [true, !is_limited]);
        }
    });
}
