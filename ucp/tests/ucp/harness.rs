//! Two workers in one thread, and a worker in a child process.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rucx_testkit::{Child, Process, Server, Value, patience, rdma};
use rucx_ucp::device::{self, Device};
use rucx_ucp::*;

pub(crate) fn needs_rdma(case: &str) -> bool {
    rucx_ucs::config::TransportInfo::find(case.split(' ').next().unwrap_or(case))
        .is_some_and(|it| it.needs_rdma())
}

/// A case is a transport, then settings such as `RNDV_THRESH=0`, with spaces between.
pub(crate) fn context(case: &str, side: usize) -> Context {
    let mut words = case.split(' ');
    let mut config = Config::default().with("TLS", words.next().unwrap()).unwrap();
    if let Some(ports) = rdma::ports().filter(|_| needs_rdma(case)) {
        config.set("NET_DEVICES", ports[side]).unwrap();
    }
    for (name, value) in words.filter_map(|word| word.split_once('=')) {
        config.set(name, value).unwrap();
    }
    Context::new(config).unwrap()
}

/// Lengths on both sides of each change of protocol.
pub(crate) fn sizes() -> Vec<usize> {
    let mut sizes = vec![0, 1, 8, 24, 25, 100, 4097, 32 << 10, 33 << 10, (33 << 10) + 1];
    sizes.extend([(256 << 10) - 1, 256 << 10, (256 << 10) + 1]);
    sizes.extend(rdma::rounds(&[(3 << 20) + 5, (17 << 20) + 3][..], &[]));
    sizes
}

/// A length that goes by rendezvous in several fragments.
pub(crate) fn large() -> usize {
    rdma::rounds(5 << 20, 300 << 10) + 3
}

#[track_caller]
pub(crate) fn status<T>(result: Result<T>) -> Status {
    result.map_or_else(|error| error.status(), |_| Status::Ok)
}

/// Drives `workers` until `done`.
#[track_caller]
pub(crate) fn drive(workers: &[&Worker], mut done: impl FnMut() -> bool) {
    let (start, mut idle) = (Instant::now(), 0);
    while !done() {
        assert!(start.elapsed() < patience(), "the workers made no headway");
        idle = if workers.iter().map(|worker| worker.progress()).sum::<usize>() > 0 {
            0
        } else {
            idle + 1
        };
        if idle > 20 {
            std::thread::sleep(Duration::from_micros(200));
        }
    }
}

/// Workers `a` and `b`, with an endpoint from each to the other. On `self` they are one.
pub(crate) struct Pair {
    pub(crate) a: Worker,
    pub(crate) b: Worker,
    pub(crate) to_b: Endpoint,
    pub(crate) to_a: Endpoint,
}

impl Pair {
    pub(crate) fn new(case: &str) -> Self {
        let a = context(case, 0).worker().unwrap();
        if case.starts_with("self") {
            let endpoint = a.connect(&a.address()).unwrap();
            return Self { b: a.clone(), a, to_b: endpoint.clone(), to_a: endpoint };
        }
        let b = context(case, 1).worker().unwrap();
        let (to_b, to_a) = (a.connect(&b.address()).unwrap(), b.connect(&a.address()).unwrap());
        Self { a, b, to_b, to_a }
    }

    pub(crate) fn connected(case: &str) -> Self {
        let pair = Self::new(case);
        pair.get(pair.to_b.connected());
        pair.get(pair.to_a.connected());
        pair
    }

    /// Gives both contexts the device, whose memory faults.
    pub(crate) fn with_device(case: &str) -> (Self, Arc<dyn Device>) {
        let (pair, device) = (Self::new(case), device::for_tests());
        pair.a.context().set_device(device.clone()).unwrap();
        if !case.starts_with("self") {
            pair.b.context().set_device(device.clone()).unwrap();
        }
        (pair, device)
    }

    #[track_caller]
    pub(crate) fn until(&self, done: impl FnMut() -> bool) {
        drive(&[&self.a, &self.b], done);
    }

    #[track_caller]
    pub(crate) fn wait<T, B: Operand>(&self, request: Request<T, B>) -> B::With<T> {
        self.until(|| request.is_done());
        request.wait(Duration::ZERO)
    }

    /// The value and the buffer of a request that must succeed.
    #[track_caller]
    pub(crate) fn ok<T, B: SendBuffer>(&self, request: Request<T, B>) -> (T, B) {
        let (result, buffer) = self.wait(request);
        (result.unwrap(), buffer)
    }

    #[track_caller]
    pub(crate) fn get<T>(&self, condition: Condition<'_, T, Local>) -> T {
        let mut value = None;
        self.until(|| {
            value = condition.now().unwrap();
            value.is_some()
        });
        value.unwrap()
    }

    /// Returns once `b` has seen all that `a` has posted, and `a` whatever `b` answered.
    #[track_caller]
    pub(crate) fn settle(&self) {
        let marker = self.b.recv(u64::MAX, vec![0_u8; 0]).start();
        self.ok(self.to_b.send_sync(u64::MAX, b"").start());
        self.ok(marker);
    }
}

/// Drives `worker`, and sleeps on its descriptor, until `fd` has something to read.
fn progress_until_readable(worker: &Worker, fd: BorrowedFd<'_>) {
    loop {
        let may_sleep = worker.progress() == 0 && worker.arm().unwrap();
        let timeout = if may_sleep { patience() } else { Duration::ZERO };
        let mut fds = [fd, worker.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        let ready = poll(&mut fds, PollTimeout::try_from(timeout).unwrap());
        assert!(ready != Ok(0) || !may_sleep, "the other process has gone quiet");
        if fds[0].any() == Some(true) {
            return;
        }
    }
}

/// What a child process has.
pub(crate) struct Side {
    pub(crate) worker: Worker,
    pub(crate) endpoint: Endpoint,
    pub(crate) regions: Vec<Region>,
    pub(crate) receives: Vec<Request<TagInfo, Vec<u8>>>,
    pub(crate) buffers: Vec<device::DeviceBuffer>,
}

/// A worker here, and one in a child that makes progress between the calls that it is sent.
pub(crate) struct Far {
    pub(crate) worker: Worker,
    pub(crate) endpoint: Endpoint,
    pub(crate) child: Child,
}

impl Far {
    pub(crate) fn new(case: &str) -> Self {
        Self::start(case, &Process::new())
    }

    pub(crate) fn start(case: &str, process: &Process) -> Self {
        let mut child = process.spawn(case.to_owned(), |mut parent, case| {
            let worker = context(&case, 1).worker().unwrap();
            let address: String = parent.exchange(&worker.address().to_string());
            let endpoint = worker.connect(&address.parse().unwrap()).unwrap();
            let (regions, receives, buffers) = Default::default();
            let mut side = Side { worker, endpoint, regions, receives, buffers };
            let mut server = Server::new(parent);
            loop {
                progress_until_readable(&side.worker, server.as_fd());
                if !server.serve(&mut side) {
                    return;
                }
            }
        });
        let worker = context(case, 0).worker().unwrap();
        let address: String = child.exchange(&worker.address().to_string());
        let endpoint = worker.connect(&address.parse().unwrap()).unwrap();
        endpoint.connected().wait(patience()).unwrap();
        Self { worker, endpoint, child }
    }

    /// Runs `action` in the child, while the worker here makes progress.
    #[track_caller]
    pub(crate) fn call<A: Value, R: Value>(
        &mut self,
        argument: A,
        action: impl Fn(&mut Side, A) -> R + Copy,
    ) -> R {
        self.child.start_call(argument, action);
        progress_until_readable(&self.worker, self.child.as_fd());
        self.child.recv()
    }

    /// The key of a new region of the child's heap.
    pub(crate) fn expose(&mut self, len: usize) -> RemoteKey {
        let packed = self.call(len, |side, len| {
            side.regions.push(side.worker.context().expose(vec![0; len], Access::ALL).unwrap());
            side.regions.last().unwrap().key().to_bytes()
        });
        RemoteKey::from_bytes(&packed).unwrap()
    }
}

/// A region's bytes.
pub(crate) fn contents(region: &RegionSlice) -> Vec<u8> {
    let mut bytes = vec![0; region.len()];
    region.read(0, &mut bytes).unwrap();
    bytes
}

/// Packs its bytes inverted, at most 1,000 at a time.
#[derive(Debug)]
pub(crate) struct Inverted(pub(crate) Vec<u8>);

impl Packer for Inverted {
    fn packed_len(&self) -> usize {
        self.0.len()
    }

    fn pack(&mut self, offset: usize, fragment: &mut [u8]) -> Result<usize> {
        let len = fragment.len().min(1000);
        fragment.iter_mut().zip(&self.0[offset..offset + len]).for_each(|(to, from)| *to = !from);
        Ok(len)
    }

    fn unpack(&mut self, offset: usize, fragment: &[u8]) -> Result<()> {
        self.0[offset..offset + fragment.len()]
            .iter_mut()
            .zip(fragment)
            .for_each(|(to, from)| *to = !from);
        Ok(())
    }
}

/// `bytes` in pieces of uneven length, some of them empty.
pub(crate) fn scattered(mut bytes: &[u8]) -> Vectored<Vec<u8>> {
    let mut pieces = vec![Vec::new()];
    for len in [1, 0, 700, 40_000, 13].into_iter().cycle() {
        let (piece, rest) = bytes.split_at(len.min(bytes.len()));
        pieces.push(piece.to_vec());
        bytes = rest;
        if bytes.is_empty() {
            break;
        }
    }
    Vectored(pieces)
}
