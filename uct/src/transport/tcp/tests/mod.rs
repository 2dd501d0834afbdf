//! What is particular to tcp. The conformance suite covers the rest.
#![allow(unsafe_code, reason = "the zero-copy operations of `Core` are unsafe")]

mod costs;
mod hosts;
mod scripted;
mod streams;

use std::collections::{HashMap, VecDeque};

use rucx_testkit::{Host, pattern, until};

use crate::*;

/// A core with one tcp interface, and a record of what it has delivered.
struct Node {
    core: Core,
    interface: InterfaceId,
    log: Log,
}

#[derive(Default)]
struct Log {
    /// Each message's header, its payload, and the token that completes once that is whole.
    messages: VecDeque<(u64, Region, u64)>,
    results: HashMap<u64, Result<u64>>,
    immediates: Vec<u32>,
    connected: Vec<EndpointId>,
    disconnected: Option<Error>,
    /// Keeps the memory of every operation alive for longer than the core.
    operands: Vec<RegionSlice>,
    tokens: u64,
}

impl Log {
    fn token(&mut self) -> u64 {
        self.tokens += 1;
        self.tokens
    }

    fn record(&mut self, token: u64, posted: Posted) -> u64 {
        if let Posted::Done(value) = posted {
            self.results.insert(token, Ok(value));
        }
        token
    }
}

impl EventSink for Log {
    fn message(&mut self, core: &mut Core, envelope: Envelope) {
        let payload = core.context().expose(vec![0; envelope.len], Access::READ).unwrap();
        let token = self.token();
        self.operands.push((*payload).clone());
        // SAFETY: `operands` keeps the memory.
        let posted = unsafe { core.receive_payload(0, &mut [payload.span_mut()], token) };
        self.record(token, posted.unwrap());
        self.messages.push_back((envelope.header, payload, token));
    }

    fn event(&mut self, _: &mut Core, event: Event) {
        match event {
            Event::Accepted { endpoint } | Event::Connected { endpoint } => {
                self.connected.push(endpoint)
            }
            Event::Completed { token, result } => {
                assert!(self.results.insert(token, result).is_none())
            }
            Event::Immediate { value, .. } => self.immediates.push(value),
            Event::Disconnected { error, .. } => self.disconnected = Some(error),
            Event::Writable { .. }
            | Event::Sent { .. }
            | Event::Answered { .. }
            | Event::Notified => {}
        }
    }
}

impl Node {
    fn new() -> Self {
        Self::with(&Config::default(), "tcp".into())
    }

    fn on(host: &Host, config: &Config) -> Self {
        host.enter(|| Self::with(config, "tcp".into()))
    }

    fn with(config: &Config, options: InterfaceOptions) -> Self {
        Self::in_context(&Context::new(config.clone()).unwrap(), options)
    }

    fn in_context(context: &Context, options: InterfaceOptions) -> Self {
        let mut core = Core::new(context).unwrap();
        let interface = core.open_interface(options).unwrap();
        Self { core, interface, log: Log::default() }
    }

    fn address(&self) -> Address {
        self.core.address(self.interface).unwrap().clone()
    }

    /// The endpoint that connected last.
    fn endpoint(&self) -> EndpointId {
        *self.log.connected.last().unwrap()
    }

    fn progress(&mut self) {
        self.core.progress(&mut self.log);
    }

    #[track_caller]
    fn until(&mut self, what: &str, condition: impl Fn(&Log) -> bool) {
        until(what, || {
            self.progress();
            condition(&self.log)
        });
    }

    fn disconnection(&mut self) -> Error {
        self.until("the connection ends", |log| log.disconnected.is_some());
        self.log.disconnected.take().unwrap()
    }

    fn region(&self, bytes: Vec<u8>, access: Access) -> Region {
        self.core.context().expose(bytes, access).unwrap()
    }

    /// Lends `memory` to an operation, in three uneven pieces, and gives its token.
    fn post(
        &mut self,
        memory: &RegionSlice,
        operation: impl FnOnce(&mut Core, EndpointId, [SpanMut<'_>; 3], u64) -> Result<Posted>,
    ) -> Result<u64> {
        let (endpoint, token, len) = (self.endpoint(), self.log.token(), memory.len());
        let cuts = [0, len / 7, len / 2, len];
        let piece = |index: usize| {
            memory.span_mut().slice(cuts[index], cuts[index + 1] - cuts[index]).unwrap()
        };
        let posted = operation(&mut self.core, endpoint, std::array::from_fn(piece), token)?;
        self.log.operands.push(memory.clone());
        Ok(self.log.record(token, posted))
    }

    fn send(&mut self, header: u64, memory: &RegionSlice) -> Result<u64> {
        self.post(memory, |core, endpoint, pieces, token| {
            // SAFETY: `post` keeps the memory.
            unsafe {
                core.am_zcopy(endpoint, 0, header, &[], &pieces.map(|it| it.as_span()), token)
            }
        })
    }

    fn put(&mut self, memory: &RegionSlice, key: &RemoteKey, immediate: u32) -> Result<u64> {
        self.post(memory, |core, endpoint, pieces, token| {
            let pieces = pieces.map(|it| it.as_span());
            // SAFETY: `post` keeps the memory.
            unsafe { core.put_zcopy(endpoint, &pieces, key, 0, Some(immediate), Some(token)) }
        })
    }

    fn get(&mut self, memory: &RegionSlice, key: &RemoteKey) -> Result<u64> {
        self.post(memory, |core, endpoint, mut pieces, token| {
            // SAFETY: `post` keeps the memory.
            unsafe { core.get_zcopy(endpoint, &mut pieces, key, 0, token) }
        })
    }

    fn flush(&mut self) -> u64 {
        let (endpoint, token) = (self.endpoint(), self.log.token());
        self.log.record(token, self.core.flush(endpoint, token).unwrap())
    }
}

fn contents(memory: &RegionSlice) -> Vec<u8> {
    let mut bytes = vec![0; memory.len()];
    memory.read(0, &mut bytes).unwrap();
    bytes
}

/// Two connected nodes, driven by one thread.
struct Pair {
    near: Node,
    far: Node,
}

impl Pair {
    fn new() -> Self {
        Self::connect(Node::new(), Node::new())
    }

    fn connect(near: Node, far: Node) -> Self {
        let mut pair = Self { near, far };
        pair.dial(&ConnectOptions::new());
        pair
    }

    fn dial(&mut self, options: &ConnectOptions) {
        let count = self.near.log.connected.len() + 1;
        self.near.core.connect(self.near.interface, &self.far.address(), options).unwrap();
        self.until("both are connected", |near, far| {
            assert!(near.disconnected.is_none(), "{:?}", near.disconnected);
            near.connected.len() == count && far.connected.len() == count
        });
    }

    #[track_caller]
    fn until(&mut self, what: &str, condition: impl Fn(&Log, &Log) -> bool) {
        until(what, || {
            (0..16).any(|_| {
                self.near.progress();
                self.far.progress();
                condition(&self.near.log, &self.far.log)
            })
        });
    }

    /// The outcome of one of the near side's operations.
    fn outcome(&mut self, token: u64) -> Result<u64, Status> {
        self.until("the operation completes", |near, _| near.results.contains_key(&token));
        self.near.log.results[&token].clone().map_err(|error| error.status())
    }

    /// The far side's next message: its header, and its payload if that came whole.
    fn next_message(&mut self) -> (u64, Result<Vec<u8>, Status>) {
        self.until("a message arrives", |_, far| {
            far.messages.front().is_some_and(|(.., token)| far.results.contains_key(token))
        });
        let (header, payload, token) = self.far.log.messages.pop_front().unwrap();
        let result = self.far.log.results[&token].as_ref();
        (header, result.map(|_| contents(&payload)).map_err(Error::status))
    }

    /// Sends, puts and gets each size, all in flight together, and checks every byte.
    fn exercise(&mut self, sizes: &[usize]) {
        let operations: Vec<_> = (0..)
            .zip(sizes)
            .map(|(seed, &len)| {
                let source = self.near.region(pattern::bytes(seed, len), Access::READ);
                let (target, copy) = (
                    self.far.region(vec![0; len], Access::ALL),
                    self.near.region(vec![0; len], Access::READ),
                );
                self.retry(|near| near.send(seed, &source));
                self.retry(|near| near.put(&source, &target.key(), seed as u32));
                let get = self.retry(|near| near.get(&copy, &target.key()));
                (seed, len, target, copy, get)
            })
            .collect();
        let flush = self.near.flush();
        assert_eq!(self.outcome(flush), Ok(0));
        for (seed, len, target, copy, get) in operations {
            assert!(self.near.log.results[&get].is_ok(), "a flush covers earlier gets");
            let (header, payload) = self.next_message();
            assert_eq!((header, payload.as_ref().map(Vec::len)), (seed, Ok(len)));
            for bytes in [payload.unwrap(), contents(&target), contents(&copy)] {
                pattern::check(&bytes, seed);
            }
        }
        assert!(self.far.log.immediates.drain(..).eq(0..sizes.len() as u32));
    }

    fn retry(&mut self, mut operation: impl FnMut(&mut Node) -> Result<u64>) -> u64 {
        let mut outcome = Ok(0);
        until("there is room", || {
            outcome = operation(&mut self.near);
            let is_full = outcome.as_ref().is_err_and(Error::is_no_resource);
            if is_full {
                self.near.progress();
                self.far.progress();
            }
            !is_full
        });
        outcome.unwrap()
    }
}
