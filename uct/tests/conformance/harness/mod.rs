//! Two connected workers: the near one in the test, the far one in a child that the test drives.

mod log;
mod side;

use std::os::fd::AsFd;

use rucx_testkit::{Child, Process, Server, Value, rdma};
use rucx_ucs::{AsyncContext, AsyncMode};
use rucx_uct::*;

pub(crate) use self::side::{Form, Side};

/// One case of the suite.
#[derive(Clone, Copy)]
pub(crate) struct Case<'a> {
    /// The transport, then settings such as `IB_ATOMICS=no`, with spaces between.
    pub(crate) spec: &'a str,
    pub(crate) groups: &'a [&'a str],
}

impl<'a> Case<'a> {
    pub(crate) const fn new(spec: &'a str) -> Self {
        Self { spec, groups: &[] }
    }

    pub(crate) fn transport(self) -> &'a str {
        self.spec.split(' ').next().unwrap_or_default()
    }

    pub(crate) fn needs_rdma(self) -> bool {
        rucx_ucs::config::TransportInfo::find(self.transport()).is_some_and(|it| it.needs_rdma())
    }

    /// The same case with one more setting.
    pub(crate) fn with(self, setting: &str) -> String {
        format!("{} {setting}", self.spec)
    }

    /// A context with the case's settings, among which `ASYNC=poll` asks for poll mode.
    pub(crate) fn context(self) -> Context {
        let (mut config, mut mode) = (Config::default(), AsyncMode::Thread);
        for (name, value) in self.spec.split(' ').filter_map(|word| word.split_once('=')) {
            match name {
                "ASYNC" => mode = AsyncMode::Poll,
                _ => config.set(name, value).unwrap(),
            }
        }
        Context::with_async_context(config, AsyncContext::new(mode).unwrap())
    }

    /// The interface of the near side (0) or the far side (1).
    pub(crate) fn interface(self, side: usize) -> InterfaceOptions {
        let options = InterfaceOptions::new(self.transport());
        match rdma::ports().filter(|_| self.needs_rdma()) {
            Some(ports) => options.device(ports[side]),
            None => options,
        }
    }
}

/// A worker in a child process. Between calls it makes progress, or sleeps on its descriptor.
pub(crate) struct Far {
    pub(crate) child: Child,
    pub(crate) address: Address,
}

impl Far {
    pub(crate) fn start(case: Case<'_>) -> Self {
        Self::start_as(case, &Process::new())
    }

    pub(crate) fn start_as(case: Case<'_>, process: &Process) -> Self {
        let mut child = process.spawn(case.spec.to_owned(), |mut parent, spec| {
            let mut side = Side::open(Case::new(&spec), 1);
            parent.send(&side.address().to_bytes());
            let mut server = Server::new(parent);
            loop {
                if !side.paused {
                    side.wait_for_input(server.as_fd());
                }
                if !server.serve(&mut side) {
                    return;
                }
            }
        });
        let address = Address::from_bytes(&child.recv::<Vec<u8>>()).unwrap();
        Self { child, address }
    }

    /// Runs `action` in the child, while `near` makes progress.
    #[track_caller]
    pub(crate) fn call<A: Value, R: Value>(
        &mut self,
        near: &mut Side,
        argument: A,
        action: impl Fn(&mut Side, A) -> R + Copy,
    ) -> R {
        self.child.start_call(argument, action);
        self.finish(near)
    }

    /// The result of a call that was started, awaited while `near` makes progress.
    #[track_caller]
    pub(crate) fn finish<R: Value>(&mut self, near: &mut Side) -> R {
        near.wait_for_input(self.child.as_fd());
        self.child.recv()
    }

    /// Connects `near` to this worker, and makes that the connection that both use.
    #[track_caller]
    pub(crate) fn join(&mut self, near: &mut Side) -> EndpointId {
        let endpoint = near.connect(&self.address, &ConnectOptions::new());
        self.call(near, (), |far, ()| _ = far.accept());
        endpoint
    }
}

/// The two ends of a connection. On `self` they are one and the same.
pub(crate) struct Pair {
    pub(crate) near: Side,
    far: Option<Far>,
}

impl Pair {
    pub(crate) fn new(case: Case<'_>) -> Self {
        let near = Side::open(case, 0);
        let far = (case.transport() != "self").then(|| Far::start(case));
        let mut pair = Self { near, far };
        pair.reconnect();
        pair
    }

    /// For tests that need two processes.
    pub(crate) fn apart(case: Case<'_>) -> (Side, Far) {
        let Self { near, far } = Self::new(case);
        (near, far.expect("this transport crosses processes"))
    }

    /// Goes on with a new connection.
    pub(crate) fn reconnect(&mut self) {
        match &mut self.far {
            Some(far) => far.join(&mut self.near),
            None => self.near.connect(&self.near.address(), &ConnectOptions::new()),
        };
    }

    /// Runs `action` on the far side, while the near side makes progress.
    #[track_caller]
    pub(crate) fn far<A: Value, R: Value>(
        &mut self,
        argument: A,
        action: impl Fn(&mut Side, A) -> R + Copy,
    ) -> R {
        match &mut self.far {
            Some(far) => far.call(&mut self.near, argument, action),
            None => action(&mut self.near, argument),
        }
    }

    /// Like [`far`](Self::far), while the near side does nothing at all.
    #[track_caller]
    pub(crate) fn far_alone<A: Value, R: Value>(
        &mut self,
        argument: A,
        action: impl Fn(&mut Side, A) -> R + Copy,
    ) -> R {
        match &mut self.far {
            Some(far) => far.child.call(argument, action),
            None => action(&mut self.near, argument),
        }
    }

    /// Runs `there` on the far side and `here` on the near side, at once where they are apart.
    #[track_caller]
    pub(crate) fn both<A: Value>(
        &mut self,
        argument: A,
        there: impl Fn(&mut Side, A) + Copy,
        here: impl FnOnce(&mut Side),
    ) {
        let Some(far) = &mut self.far else {
            here(&mut self.near);
            return there(&mut self.near, argument);
        };
        far.child.start_call(argument, there);
        here(&mut self.near);
        far.finish(&mut self.near)
    }

    /// Stops or resumes the far side's progress between calls.
    pub(crate) fn pause_far(&mut self, paused: bool) {
        self.far_alone(paused, |far, paused| far.paused = paused);
    }

    /// Makes the far side allocate and expose `len` zeroed bytes, which become its `target`.
    pub(crate) fn target(&mut self, len: usize) -> RemoteKey {
        RemoteKey::from_bytes(&self.far(len, Side::expose_target)).unwrap()
    }

    /// Checks that a message still gets through, and that it is the only one.
    #[track_caller]
    pub(crate) fn assert_usable(&mut self) {
        self.near.send(Form::Short, 77, 8);
        self.far((), |far, ()| far.expect(77, 8));
    }
}

/// The error of an operation that must fail with `status`, and must say why.
#[track_caller]
pub(crate) fn assert_fails<T>(result: Result<T, impl Into<Error>>, status: Status) -> Error {
    let Err(error) = result else { panic!("it succeeded, and should have failed with {status:?}") };
    let error = error.into();
    assert_eq!(error.status(), status, "{error}");
    assert!(!error.cause().is_empty(), "{status:?} names no cause");
    error
}

/// Sizes at and around the edges, up to `limit` or as far as is quick.
pub(crate) fn sizes(limit: usize) -> Vec<usize> {
    let limit = limit.min(rdma::rounds(4 << 20, 256 << 10) + 3);
    let powers =
        (3..23).step_by(rdma::rounds(1, 3)).flat_map(|n| [(1 << n) - 1, 1 << n, (1 << n) + 1]);
    let mut sizes: Vec<usize> = (0..4).chain(powers).filter(|&size| size + 1 < limit).collect();
    sizes.extend([limit.saturating_sub(1), limit]);
    sizes
}
