//! The connection between the two sides, and the ways of waiting on it.

use std::cell::{Cell, OnceCell};
use std::collections::VecDeque;
use std::rc::Rc;

use anyhow::{Context as _, Result};
use rucx_uct::{
    Access, Address, Capabilities, ConnectOptions, Context, Deadline, Endpoint, EndpointAddress,
    Error, Failed, Interface, Region, Request, Worker,
};

use crate::info::excluding_setting;
use crate::perftest::Session;
use crate::perftest::one_sided::{Connection, Kind};
use crate::perftest::options::WaitMode;

/// The id of the message with which the client ends a one-sided run.
const SIGNAL: u8 = 0;
/// As in `ucx_perftest`, a sender that never has to wait still makes progress this often.
const POSTS_PER_PROGRESS: u64 = 16;

/// What the error handler and the signal's handler record.
#[derive(Default)]
struct CallbackState {
    failure: OnceCell<Error>,
    is_signalled: Cell<bool>,
}

pub(super) struct Link {
    worker: Worker,
    pub(super) interface: Interface,
    pub(super) endpoint: Endpoint,
    /// With `-l` on a transport that connects endpoint to endpoint, the other end.
    _far_end: Option<Endpoint>,
    pub(super) is_client: bool,
    pub(super) is_server: bool,
    sleeps: bool,
    callbacks: Rc<CallbackState>,
}

impl Link {
    pub(super) fn connect(session: &mut Session) -> Result<Self> {
        session.params.expect_one_thread()?;
        let worker = Context::new(session.config.clone())?.worker()?;
        let (interface, address) = choose(session, &worker)?;
        let callbacks = Rc::new(CallbackState::default());
        let (on_failure, on_signal) = (callbacks.clone(), callbacks.clone());
        interface.on_disconnect(move |_, error| _ = on_failure.failure.set(error.clone()));
        interface.set_handler(SIGNAL, move |_| on_signal.is_signalled.set(true));

        let (is_client, is_server) = (session.is_client(), session.is_server());
        let mut far_end = None;
        let capabilities = interface.attributes().capabilities;
        let endpoint = if capabilities.contains(Capabilities::CONNECT_TO_INTERFACE) {
            interface.connect_with(&address, &ConnectOptions::new().pairing_key(1))?
        } else {
            let endpoint = interface.create_endpoint()?;
            let mut theirs = session.exchange(endpoint.address()?.to_bytes())?;
            if is_client && is_server {
                let far_end = far_end.insert(interface.create_endpoint()?);
                far_end.connect(&endpoint.address()?)?;
                theirs = far_end.address()?.to_bytes();
            }
            endpoint.connect(&EndpointAddress::from_bytes(&theirs)?)?;
            endpoint
        };
        endpoint.wait_connected(Deadline::NEVER)?;
        session.exchange(())?;
        let sleeps = session.params.wait == WaitMode::Sleep;
        Ok(Self {
            worker,
            interface,
            endpoint,
            _far_end: far_end,
            is_client,
            is_server,
            sleeps,
            callbacks,
        })
    }

    pub(super) fn has(&self, capability: Capabilities) -> bool {
        self.interface.attributes().capabilities.contains(capability)
    }

    /// Zeroed memory, a whole number of words long, that every operation can use.
    pub(super) fn region(&self, bytes: usize) -> Result<Region> {
        let context = self.worker.context();
        let region =
            context.expose(context.allocate(bytes.max(1).next_multiple_of(8))?, Access::ALL)?;
        self.interface.domain().attach(&region)?;
        Ok(region)
    }

    /// Retries `operation` until it no longer fails with `NoResource`.
    #[inline(always)]
    pub(super) fn post<T>(&self, mut operation: impl FnMut() -> rucx_uct::Result<T>) -> Result<T> {
        loop {
            match operation() {
                Err(error) if !error.is_no_resource() => return Err(error.into()),
                Err(_) if self.sleeps => {
                    return Ok(self.worker.retry(Deadline::NEVER, operation)?);
                }
                Err(_) => self.progress()?,
                Ok(value) => return Ok(value),
            }
        }
    }

    /// Called with the number of each operation of a stream.
    #[inline(always)]
    pub(super) fn pace(&self, number: u64) -> Result<()> {
        if number.is_multiple_of(POSTS_PER_PROGRESS) { self.progress() } else { Ok(()) }
    }

    #[inline(always)]
    fn finish<T: Send>(&self, request: Request<T>) -> Result<T> {
        self.wait(|| request.is_done())?;
        Ok(request.wait(Deadline::NEVER).map_err(Error::from)?)
    }
}

impl Connection for Link {
    fn transport(&self) -> &'static str {
        self.interface.resource().transport
    }

    #[inline(always)]
    fn progress(&self) -> Result<()> {
        self.worker.progress();
        self.callbacks.failure.get().map_or(Ok(()), |error| Err(error.clone().into()))
    }

    #[inline(always)]
    fn wait(&self, mut condition: impl FnMut() -> bool) -> Result<()> {
        while !condition() {
            if self.sleeps {
                let has_failed = || self.callbacks.failure.get().is_some();
                self.worker.wait_until(Deadline::NEVER, move || condition() || has_failed())?;
                return if has_failed() { self.progress() } else { Ok(()) };
            }
            self.progress()?;
        }
        Ok(())
    }

    fn is_one_sided(&self, _: Kind) -> bool {
        matches!(self.transport(), "shm" | "rc")
    }

    fn flush(&self) -> Result<()> {
        let flush = self.post(|| self.endpoint.start_flush())?;
        self.finish(flush)
    }

    fn wake(&self) -> Result<()> {
        Ok(self.endpoint.wake_peer()?)
    }

    fn signal(&self) -> Result<()> {
        self.post(|| self.endpoint.am_short(SIGNAL, 0, &[]))?;
        self.progress()
    }

    fn await_signal(&self) -> Result<()> {
        self.wait(|| self.callbacks.is_signalled.take())
    }
}

/// The quickest interface, of those that `-x` and `-d` allow, that reaches one on the other side.
fn choose(session: &mut Session, worker: &Worker) -> Result<(Interface, Address)> {
    let (context, params) = (worker.context(), &session.params);
    let device = params.device.as_deref();
    let named = params.transport.as_deref().map(|name| context.find_resource(name, device));
    let transport = named.transpose()?.map(|(_, resource)| resource.transport);
    let (mut interfaces, mut problems) = (Vec::new(), Vec::new());
    for resource in context.domains().iter().flat_map(|domain| domain.resources()) {
        if transport.is_some_and(|it| it != resource.transport)
            || device.is_some_and(|it| it != resource.device)
        {
            continue;
        }
        match excluding_setting(&session.config, &resource) {
            Some(setting) => {
                problems.push(format!("{resource}: the setting {setting} excludes it"))
            }
            None => match worker.open_interface(&resource) {
                Ok(interface) => interfaces.push(interface),
                Err(error) => problems.push(format!("{resource}: {error}")),
            },
        }
    }
    if interfaces.is_empty() {
        problems.push("`rucx info -d` lists the transports and devices".into());
        anyhow::bail!("no interface can be opened: {}", problems.join("; "));
    }
    interfaces.sort_by(|a, b| a.attributes().latency_ns.total_cmp(&b.attributes().latency_ns));

    let ours: Vec<_> = interfaces.iter().map(|interface| interface.address().to_bytes()).collect();
    let theirs = session.exchange(ours)?.into_iter().map(|bytes| Address::from_bytes(&bytes));
    let theirs = theirs.collect::<Result<Vec<_>, _>>()?;
    let mut reached = Vec::new();
    for (i, interface) in interfaces.iter().enumerate() {
        let resource = interface.resource();
        for (j, address) in theirs.iter().enumerate() {
            match interface.check_reachable(address) {
                Ok(()) => reached.push((i, j)),
                Err(_) if address.transport() != resource.transport => {}
                Err(why) => problems.push(format!("{resource}: {why}")),
            }
        }
    }
    // Both sides dial, so each must reach the other. The client's ranking decides.
    let reaching = session.exchange(reached.clone())?;
    reached.retain(|&(i, j)| reaching.contains(&(j, i)));
    let is_client = session.is_client();
    let chosen = reached.into_iter().min_by_key(|&(i, j)| if is_client { (i, j) } else { (j, i) });
    let (i, j) = chosen
        .with_context(|| format!("no interface reaches the other side: {}", problems.join("; ")))?;
    Ok((interfaces[i].clone(), theirs[j].clone()))
}

/// Operations in flight, and the operands that are free for more.
pub(super) struct Window<T: Send + 'static> {
    free: Vec<T>,
    running: VecDeque<Request<T>>,
}

impl<T: Clone + Send> Window<T> {
    pub(super) fn new(operand: T, outstanding: usize) -> Self {
        Self { free: vec![operand; outstanding], running: VecDeque::with_capacity(outstanding) }
    }

    /// Starts `operation` on a free operand, after waiting for the oldest if there is none.
    #[inline(always)]
    pub(super) fn start(
        &mut self,
        link: &Link,
        mut operation: impl FnMut(T) -> Result<Request<T>, Failed<T>>,
    ) -> Result<()> {
        let mut operand = self.free.pop();
        if let Some(oldest) = self.running.pop_front_if(|_| operand.is_none()) {
            operand = Some(link.finish(oldest)?);
        }
        let request = link.post(|| {
            let free = operand.take().expect("each operand is free or running");
            operation(free).map_err(|failed| {
                let (error, free) = failed.into_parts();
                operand = Some(free);
                error
            })
        })?;
        self.running.push_back(request);
        Ok(())
    }

    /// Waits for all operations, and returns every operand.
    pub(super) fn drain(&mut self, link: &Link) -> Result<&[T]> {
        while let Some(request) = self.running.pop_front() {
            self.free.push(link.finish(request)?);
        }
        Ok(&self.free)
    }
}
