//! An event sink that records all that `progress` reports, and checks the rules that always hold.

use std::collections::{HashMap, HashSet, VecDeque};

use rucx_uct::{Core, EndpointId, Envelope, Error, Event, EventSink, Posted, Result, Status};

#[derive(Debug)]
pub(crate) struct Message {
    pub(crate) envelope: Envelope,
    pub(crate) payload: Vec<u8>,
    /// The operation that is still filling `payload`.
    pub(crate) filling: Option<u64>,
}

#[derive(Default)]
pub(crate) struct Log {
    pub(crate) messages: VecDeque<Message>,
    pub(crate) immediates: VecDeque<u32>,
    pub(crate) accepted: VecDeque<EndpointId>,
    pub(crate) disconnected: HashMap<EndpointId, Error>,
    pub(crate) completed: HashMap<u64, Result<u64>>,
    /// The tokens of operations in progress.
    pub(crate) pending: HashSet<u64>,
    /// Messages that were queued and that no `Sent` has counted yet.
    pub(crate) queued: usize,
    /// The endpoints that found no resource, and have not been told to try again.
    pub(super) blocked: HashSet<EndpointId>,
    /// Whether to send each message straight back, from inside `progress`.
    pub(crate) echo: bool,
    /// How much of each payload to take, if not all.
    pub(crate) take_at_most: Option<usize>,
    last_token: u64,
}

impl Log {
    pub(crate) fn token(&mut self) -> u64 {
        self.last_token += 1;
        self.last_token
    }

    /// Notes an operation that was posted, so that it must complete exactly once.
    pub(super) fn posted(&mut self, token: u64, posted: Posted) {
        match posted {
            Posted::Done(value) => drop(self.completed.insert(token, Ok(value))),
            Posted::InProgress => _ = self.pending.insert(token),
        }
    }

    #[track_caller]
    fn assert_open(&self, endpoint: EndpointId) {
        assert!(!self.disconnected.contains_key(&endpoint), "something came after `Disconnected`");
    }
}

impl EventSink for Log {
    fn message(&mut self, core: &mut Core, envelope: Envelope) {
        self.assert_open(envelope.endpoint);
        assert!(envelope.resident <= envelope.len && envelope.resident == core.payload().len());
        let mut payload = vec![0; envelope.len.min(self.take_at_most.unwrap_or(usize::MAX))];
        if self.echo {
            // The reply comes first, to show that it does not disturb the message.
            let reply = core.am_short(envelope.endpoint, envelope.id, !envelope.header, &[]);
            self.queued += usize::from(reply.unwrap() == rucx_uct::Handoff::Queued);
            self.echo = false;
        }
        let token = self.token();
        // SAFETY: the vector's storage stays in `messages`, untouched, until the token completes,
        // and `Side` drops the core first.
        let posted = unsafe { core.receive_payload(0, &mut [(&mut payload).into()], token) };
        let filling = (posted.unwrap() == Posted::InProgress).then_some(token);
        self.pending.extend(filling);
        self.messages.push_back(Message { envelope, payload, filling });
    }

    fn event(&mut self, _: &mut Core, event: Event) {
        match event {
            Event::Accepted { endpoint } => self.accepted.push_back(endpoint),
            Event::Connected { endpoint } | Event::Writable { endpoint } => {
                _ = self.blocked.remove(&endpoint)
            }
            Event::Sent { count, .. } => {
                self.queued = self.queued.checked_sub(count).expect("more were sent than queued");
            }
            Event::Completed { token, result } => {
                assert!(
                    self.pending.remove(&token),
                    "token {token} was not in progress: {result:?}"
                );
                self.completed.insert(token, result);
            }
            Event::Immediate { endpoint, value } => {
                self.assert_open(endpoint);
                self.immediates.push_back(value);
            }
            Event::Disconnected { endpoint, error } => {
                self.assert_open(endpoint);
                assert_ne!(error.status(), Status::NoResource);
                self.blocked.remove(&endpoint);
                self.disconnected.insert(endpoint, error);
            }
            other => panic!("the suite does not know {other:?}"),
        }
    }
}
