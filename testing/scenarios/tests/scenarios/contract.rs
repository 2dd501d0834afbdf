//! The contract of [`Waitable`], checked by one body on the request of every layer.

use std::cell::OnceCell;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{Receiver, TryRecvError, channel};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;
use std::time::Duration;

use rucx_testkit::{patience, sandbox, until};
use rucx_ucs::{Deadline, Status, Waitable};
use rucx_xfer::{Engine, MemoryOptions};

/// Both sides of one operation, in this process.
trait Layer: 'static {
    type Request: Waitable;

    fn new() -> Self;
    /// Starts the operation, which cannot end before [`release`](Self::release).
    fn start(&self) -> Self::Request;
    fn release(&self);
    /// Drives the worker, in a layer that has no thread for that.
    fn drive(&self) {}
    /// The error, if any. It checks the buffer too.
    fn failure(output: Output<Self>) -> Option<Status>;
}

type Output<L> = <<L as Layer>::Request as Future>::Output;

const MOMENT: Duration = Duration::from_millis(5);

fn keeps_the_contract<L: Layer>() {
    let started = || {
        let layer = L::new();
        let request = layer.start();
        assert!(!request.test() && !request.test_until(MOMENT));
        (layer, request)
    };
    let call_back = |request: L::Request| -> Receiver<Option<Status>> {
        let (sender, receiver) = channel();
        request.then(move |output| sender.send(L::failure(output)).unwrap());
        receiver
    };

    // Testing alone finishes it, and a callback on a request that has ended runs at once.
    let (layer, request) = started();
    layer.release();
    until("the request to end", || request.test());
    assert_eq!(call_back(request).try_recv(), Ok(None));

    // Waiting drives it, and needs no time once it has ended.
    let (layer, request) = started();
    layer.release();
    assert!(request.test_until(patience()) && request.test());
    assert_eq!(L::failure(request.wait(Duration::ZERO)), None);

    // A wait ends it at the deadline.
    let (_layer, request) = started();
    assert_eq!(L::failure(request.wait(MOMENT)), Some(Status::TimedOut));

    // It wakes the task that polled it last.
    let (layer, request) = started();
    let (mut request, flag) = (pin!(request), Arc::new(Flag(false.into())));
    let mut poll = |waker: &Waker| request.as_mut().poll(&mut Context::from_waker(waker));
    assert!(poll(Waker::noop()).is_pending() && poll(&flag.clone().into()).is_pending());
    layer.release();
    until("the waker", || {
        layer.drive();
        flag.0.load(SeqCst)
    });
    let Poll::Ready(output) = poll(Waker::noop()) else { panic!("it was woken too early") };
    assert_eq!(L::failure(output), None);

    // A callback runs when it ends.
    let (layer, request) = started();
    let called = call_back(request);
    assert_eq!(called.try_recv(), Err(TryRecvError::Empty));
    layer.release();
    until("the callback", || {
        layer.drive();
        called.try_recv().inspect(|failure| assert_eq!(*failure, None)).is_ok()
    });

    // A callback that panics harms nobody.
    let (layer, request) = started();
    let flag = Arc::new(Flag(false.into()));
    let waker = Waker::from(flag.clone());
    request.then(move |_| {
        waker.wake();
        panic!("a callback panics");
    });
    layer.release();
    until("the callback", || {
        layer.drive();
        flag.0.load(SeqCst)
    });

    // A callback also runs if its layer is dropped first.
    let (layer, request) = started();
    let called = call_back(request);
    drop(layer);
    assert_eq!(called.recv_timeout(patience()), Ok(Some(Status::Canceled)));
}

struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

macro_rules! on_layers {
    ($($test:ident: $layer:ty),*) => {$(
        #[test]
        fn $test() {
            sandbox((), |()| keeps_the_contract::<$layer>());
        }
    )*};
}
on_layers!(uct: Uct, ucp: Ucp, ucc: Ucc, xfer: Connecting, xfer_look_up: LookUp);

/// A get over tcp, which needs the target's progress.
struct Uct {
    endpoint: rucx_uct::Endpoint,
    target: rucx_uct::Interface<rucx_uct::Shared>,
    region: rucx_uct::Region,
    is_over: Arc<AtomicBool>,
}

impl Layer for Uct {
    type Request = rucx_uct::Request<Vec<u8>>;

    fn new() -> Self {
        let context = rucx_uct::Context::from_env().unwrap();
        let region = context.expose(vec![7; 8], rucx_uct::Access::ALL).unwrap();
        let target = context.shared_worker().unwrap().open_interface("tcp").unwrap();
        let interface = context.worker().unwrap().open_interface("tcp").unwrap();
        let endpoint = interface.connect(target.address()).unwrap();
        until("the connection", || {
            target.worker().progress();
            interface.worker().progress();
            endpoint.check_connected().is_ok()
        });
        Self { endpoint, target, region, is_over: Arc::default() }
    }

    fn start(&self) -> Self::Request {
        self.endpoint.get_bcopy(vec![0; 8], &self.region.key(), 0).unwrap()
    }

    fn release(&self) {
        let (worker, is_over) = (self.target.worker().clone(), self.is_over.clone());
        thread::spawn(move || worker.wait_until(Deadline::NEVER, || is_over.load(SeqCst)));
    }

    fn drive(&self) {
        self.endpoint.worker().progress();
    }

    fn failure(output: Output<Self>) -> Option<Status> {
        output.map(|bytes| assert_eq!(bytes, [7; 8])).err().map(|failed| failed.status())
    }
}

impl Drop for Uct {
    fn drop(&mut self) {
        self.is_over.store(true, SeqCst);
        self.target.worker().signaller().signal();
    }
}

/// A receive.
struct Ucp(rucx_ucp::Worker, rucx_ucp::Endpoint);

impl Layer for Ucp {
    type Request = rucx_ucp::Request<rucx_ucp::TagInfo, Vec<u8>>;

    fn new() -> Self {
        let worker = rucx_ucp::Context::from_env().unwrap().worker().unwrap();
        let endpoint = worker.connect(&worker.address()).unwrap();
        Self(worker, endpoint)
    }

    fn start(&self) -> Self::Request {
        self.0.recv(1, vec![0; 8]).start()
    }

    fn release(&self) {
        drop(self.1.send(1, vec![7_u8; 8]).start());
    }

    fn drive(&self) {
        self.0.progress();
    }

    fn failure((result, bytes): Output<Self>) -> Option<Status> {
        result.map(|_| assert_eq!(bytes, [7; 8])).err().map(|error| error.status())
    }
}

/// An all-reduce that the second rank has not joined.
struct Ucc(Vec<rucx_ucc::Communicator>);

impl Ucc {
    fn sum(&self, rank: usize) -> <Self as Layer>::Request {
        self.0[rank].all_reduce(rucx_ucc::InPlace, vec![7], rucx_ucc::ReduceOp::Sum).start()
    }
}

impl Layer for Ucc {
    type Request = rucx_ucc::Request<(rucx_ucc::InPlace, Vec<u8>)>;

    fn new() -> Self {
        let context = rucx_ucc::Context::from_env().unwrap();
        Self(rucx_ucc::Builder::new(&context).all_in_process(2, patience()).unwrap())
    }

    fn start(&self) -> Self::Request {
        self.sum(0)
    }

    fn release(&self) {
        drop(self.sum(1));
    }

    fn failure((result, sum): Output<Self>) -> Option<Status> {
        result.map(|()| assert_eq!(sum, [14])).err().map(|error| error.status())
    }
}

/// A connection to an engine that is not up yet.
struct Connecting {
    engine: Engine,
    peer: String,
    started: OnceCell<Engine>,
}

impl Layer for Connecting {
    type Request = rucx_xfer::Request;

    fn new() -> Self {
        let engine = Engine::new("127.0.0.1:0").unwrap();
        // The sandbox has its own ports, and this engine has this one on the other address only.
        let peer = format!("127.0.0.2:{}", engine.local_addr().port());
        Self { engine, peer, started: OnceCell::new() }
    }

    fn start(&self) -> Self::Request {
        self.engine.start_connect(&self.peer, patience()).unwrap()
    }

    fn release(&self) {
        self.started.get_or_init(|| Engine::new(&self.peer).unwrap());
    }

    fn failure(result: Output<Self>) -> Option<Status> {
        result.err().map(|error| error.status())
    }
}

/// A search for memory that has not been registered yet.
struct LookUp {
    engine: Engine,
    peer: Engine,
    memory: OnceCell<rucx_xfer::Memory>,
}

impl Layer for LookUp {
    type Request = rucx_xfer::Lookup;

    fn new() -> Self {
        let [engine, peer] = [(); 2].map(|()| Engine::new("127.0.0.1:0").unwrap());
        engine.connect(peer.name(), patience()).unwrap();
        Self { engine, peer, memory: OnceCell::new() }
    }

    fn start(&self) -> Self::Request {
        self.engine.start_find_memory(self.peer.name(), "cache", patience()).unwrap()
    }

    fn release(&self) {
        let options = MemoryOptions::named("cache");
        self.memory.get_or_init(|| self.peer.register(vec![0; 8], options).unwrap());
    }

    fn failure(result: Output<Self>) -> Option<Status> {
        result.map(|memory| assert_eq!(memory.len(), 8)).err().map(|error| error.status())
    }
}
