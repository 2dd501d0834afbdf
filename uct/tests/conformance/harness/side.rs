//! One worker with one interface, and blocking forms of its operations.
//!
//! Waits sleep on the worker's descriptor and retries wait for `Writable`, so a lost wake-up
//! fails whichever test meets it.

use std::os::fd::{AsFd, BorrowedFd};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rucx_testkit::{patience, pattern};
use rucx_ucs::{WaitStep, Waiter};
use rucx_uct::*;

use super::Case;
use super::log::{Log, Message};

/// The three forms of a message, a put or a get.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    Short,
    Bcopy,
    Zcopy,
}

impl Form {
    pub(crate) fn limit(self, limits: &Limits) -> usize {
        [limits.max_short, limits.max_bcopy, limits.max_zcopy][self as usize]
    }

    pub(crate) fn least(self, limits: &Limits) -> usize {
        if self == Self::Zcopy { limits.min_zcopy } else { 0 }
    }
}

pub(crate) struct Side {
    // First, so that it releases every buffer before they are freed.
    pub(crate) core: Core,
    pub(crate) context: Context,
    pub(crate) interface: InterfaceId,
    pub(crate) attributes: InterfaceAttributes,
    pub(crate) log: Log,
    /// The region that the peer was last given a key to.
    pub(crate) target: Option<Region>,
    /// Whether the far side leaves its worker alone between calls.
    pub(crate) paused: bool,
    pub(crate) endpoint: Option<EndpointId>,
}

impl Side {
    /// Opens the near side (0) or the far side (1).
    pub(crate) fn open(case: Case<'_>, side: usize) -> Self {
        let context = case.context();
        let mut core = Core::new(&context).unwrap();
        let interface = core.open_interface(case.interface(side)).unwrap();
        let attributes = core.attributes(interface).unwrap().clone();
        let log = Log::default();
        Self {
            core,
            context,
            interface,
            attributes,
            log,
            target: None,
            paused: false,
            endpoint: None,
        }
    }

    pub(crate) fn address(&self) -> Address {
        self.core.address(self.interface).unwrap().clone()
    }

    /// The connection that operations use.
    pub(crate) fn endpoint(&self) -> EndpointId {
        self.endpoint.expect("there is a connection")
    }

    pub(crate) fn has(&self, capabilities: Capabilities) -> bool {
        self.attributes.capabilities.contains(capabilities)
    }

    /// Those of the three forms whose capability the interface has.
    pub(crate) fn forms(&self, capabilities: [Capabilities; 3]) -> Vec<Form> {
        let all = [Form::Short, Form::Bcopy, Form::Zcopy];
        all.into_iter().filter(|&form| self.has(capabilities[form as usize])).collect()
    }

    pub(crate) fn message_forms(&self) -> Vec<Form> {
        self.forms([Capabilities::AM_SHORT, Capabilities::AM_BCOPY, Capabilities::AM_ZCOPY])
    }

    pub(crate) fn domain(&self) -> &MemoryDomain {
        self.core.domain(self.interface).unwrap()
    }

    pub(crate) fn progress(&mut self) -> usize {
        self.core.progress(&mut self.log)
    }

    /// Makes progress, sleeping when there is none, until `done`.
    #[track_caller]
    pub(crate) fn wait(&mut self, what: &str, done: impl FnMut(&mut Self) -> bool) {
        self.wait_watching(what, patience(), None, done);
    }

    /// Like [`wait`](Self::wait), for the end of another process's work. That has waits of its
    /// own, which can say more about what went wrong.
    #[track_caller]
    pub(crate) fn wait_long(&mut self, what: &str, done: impl FnMut(&mut Self) -> bool) {
        self.wait_watching(what, 3 * patience(), None, done);
    }

    /// Makes progress until `input` is readable.
    #[track_caller]
    pub(crate) fn wait_for_input(&mut self, input: BorrowedFd<'_>) {
        let readable = |_: &mut Self| any_readable(&[input], PollTimeout::ZERO);
        self.wait_watching("the other process", 3 * patience(), Some(input), readable);
    }

    #[track_caller]
    fn wait_watching(
        &mut self,
        what: &str,
        limit: std::time::Duration,
        input: Option<BorrowedFd<'_>>,
        mut done: impl FnMut(&mut Self) -> bool,
    ) {
        let mut waiter = Waiter::new(limit);
        while !done(self) {
            let mut in_time = true;
            match waiter.step(self.progress() > 0) {
                WaitStep::Sleep if self.core.arm().unwrap() && !done(self) => {
                    let timeout = waiter.deadline().remaining().unwrap().try_into().unwrap();
                    let descriptors: Vec<_> =
                        input.into_iter().chain([self.core.as_fd()]).collect();
                    in_time = any_readable(&descriptors, timeout);
                }
                WaitStep::Sleep | WaitStep::Poll => {}
                WaitStep::TimedOut => in_time = false,
            }
            assert!(
                in_time,
                "gave up waiting for {what}; disconnected: {:?}",
                self.log.disconnected
            );
        }
    }

    /// Tries `operation` on the connection until it finds a resource.
    #[track_caller]
    pub(crate) fn retry<T>(
        &mut self,
        mut operation: impl FnMut(&mut Core, EndpointId) -> Result<T>,
    ) -> Result<T> {
        let endpoint = self.endpoint();
        loop {
            match operation(&mut self.core, endpoint) {
                Err(error) if error.is_no_resource() => self.log.blocked.insert(endpoint),
                outcome => return outcome,
            };
            self.wait("`Writable`", |side| !side.log.blocked.contains(&endpoint));
        }
    }

    /// Tries once to post an operation with a new token, and returns that.
    pub(crate) fn try_post(
        &mut self,
        operation: impl FnOnce(&mut Core, EndpointId, u64) -> Result<Posted>,
    ) -> Result<u64> {
        let (endpoint, token) = (self.endpoint(), self.log.token());
        operation(&mut self.core, endpoint, token).map(|posted| self.log.posted(token, posted))?;
        Ok(token)
    }

    /// Posts an operation with a new token, and returns that.
    #[track_caller]
    pub(crate) fn post(
        &mut self,
        mut operation: impl FnMut(&mut Core, EndpointId, u64) -> Result<Posted>,
    ) -> Result<u64> {
        let token = self.log.token();
        let posted = self.retry(|core, endpoint| operation(core, endpoint, token))?;
        self.log.posted(token, posted);
        Ok(token)
    }

    /// Posts an operation, and waits for its result.
    #[track_caller]
    pub(crate) fn perform(
        &mut self,
        operation: impl FnMut(&mut Core, EndpointId, u64) -> Result<Posted>,
    ) -> Result<u64> {
        let token = self.post(operation)?;
        self.complete(token)
    }

    #[track_caller]
    pub(crate) fn complete(&mut self, token: u64) -> Result<u64> {
        self.wait("a completion", |side| side.log.completed.contains_key(&token));
        self.log.completed.remove(&token).unwrap()
    }

    #[track_caller]
    pub(crate) fn flush(&mut self) -> Result<()> {
        self.perform(Core::flush).map(drop)
    }

    /// Connects, waits until that is done, and makes it the connection that operations use.
    #[track_caller]
    pub(crate) fn connect(&mut self, address: &Address, options: &ConnectOptions) -> EndpointId {
        self.try_connect(address, options).unwrap()
    }

    #[track_caller]
    pub(crate) fn try_connect(
        &mut self,
        address: &Address,
        options: &ConnectOptions,
    ) -> Result<EndpointId> {
        self.endpoint = Some(self.core.connect(self.interface, address, options)?);
        self.retry(|core, endpoint| core.check_connected(endpoint).map(|()| endpoint))
    }

    /// Waits for a peer's connection, and makes it the one that operations use.
    #[track_caller]
    pub(crate) fn accept(&mut self) -> EndpointId {
        self.wait("`Accepted`", |side| !side.log.accepted.is_empty());
        self.endpoint = self.log.accepted.pop_front();
        self.endpoint()
    }

    /// Waits for the end of the connection, and says why it ended.
    #[track_caller]
    pub(crate) fn disconnection(&mut self) -> Error {
        let endpoint = self.endpoint();
        self.wait("`Disconnected`", |side| side.log.disconnected.contains_key(&endpoint));
        self.log.disconnected[&endpoint].clone()
    }

    /// Exposes a buffer, in a way that this interface can use.
    pub(crate) fn expose(&self, buffer: impl Into<Buffer>, access: Access) -> Region {
        let region = self.context.expose(buffer, access).unwrap();
        self.domain().attach(&region).unwrap();
        region
    }

    /// A region of `len` bytes of the pattern `seed`, to be an operand.
    pub(crate) fn operand(&self, seed: u64, len: usize) -> Region {
        self.expose(pattern::bytes(seed, len), Access::READ)
    }

    /// Makes `len` newly allocated bytes the target, and returns their packed key.
    pub(crate) fn expose_target(&mut self, len: usize) -> Vec<u8> {
        let region = self.expose(self.context.allocate(len).unwrap(), Access::ALL);
        self.target.insert(region).key().to_bytes()
    }

    pub(crate) fn target(&self) -> &Region {
        self.target.as_ref().expect("there is a target")
    }

    /// Sends `len` bytes of the pattern `seed`, with the seed as header and its low byte as id.
    #[track_caller]
    pub(crate) fn send(&mut self, form: Form, seed: u64, len: usize) {
        self.try_send(form, seed, len).unwrap();
    }

    #[track_caller]
    pub(crate) fn try_send(&mut self, form: Form, seed: u64, len: usize) -> Result<()> {
        let id = seed as u8;
        if form == Form::Zcopy {
            let source = self.operand(seed, len);
            // SAFETY: `perform` waits for the completion.
            self.perform(|core, to, token| unsafe {
                core.am_zcopy(to, id, seed, &[], &[source.span()], token)
            })?;
            return source.write(0, &vec![0xee; len]);
        }
        let payload = pattern::bytes(seed, len);
        let handoff = self.retry(|core, to| match form {
            Form::Short => core.am_short(to, id, seed, &payload),
            _ => core.am_bcopy(to, id, seed, &[(&payload).into()]),
        })?;
        self.handed_off(handoff);
        Ok(())
    }

    /// Notes a message that was sent, so that `Sent` must count it if it was queued.
    pub(crate) fn handed_off(&mut self, handoff: Handoff) {
        self.log.queued += usize::from(handoff == Handoff::Queued);
    }

    /// Sends the patterns 0, 1, 2… until there is no resource, with no progress. Returns how many.
    #[track_caller]
    pub(crate) fn fill_queue(&mut self, len: usize) -> u64 {
        for seed in 0..(1 << 30) / (len as u64 + 256) {
            let payload = pattern::bytes(seed, len);
            match self.core.am_bcopy(self.endpoint(), seed as u8, seed, &[(&payload).into()]) {
                Ok(handoff) => self.handed_off(handoff),
                Err(error) if error.is_no_resource() => return seed,
                Err(error) => panic!("{error}"),
            }
        }
        panic!("the queue took a gigabyte and never pushed back");
    }

    /// The next message, once all of it is here.
    #[track_caller]
    pub(crate) fn receive(&mut self) -> Message {
        self.wait("a message", |side| !side.log.messages.is_empty());
        if let Some(token) = self.log.messages[0].filling {
            self.complete(token).unwrap();
        }
        self.log.messages.pop_front().unwrap()
    }

    /// Checks that the next message is what [`send`](Self::send) sent, on the connection in use.
    #[track_caller]
    pub(crate) fn expect(&mut self, seed: u64, len: usize) {
        let Message { envelope, payload, .. } = self.receive();
        assert_eq!((envelope.header, envelope.id, envelope.len), (seed, seed as u8, len));
        assert_eq!(envelope.endpoint, self.endpoint());
        assert!(envelope.resident == len || self.has(Capabilities::AM_STREAMED));
        pattern::check(&payload, seed);
    }
}

fn any_readable(descriptors: &[BorrowedFd<'_>], timeout: PollTimeout) -> bool {
    let mut watched: Vec<_> =
        descriptors.iter().map(|&fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
    poll(&mut watched, timeout) != Ok(0)
}
