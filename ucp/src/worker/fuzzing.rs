//! The fuzz target of this layer: a real worker, whose peer sends arbitrary messages. See
//! `testing/fuzz`.
//!
//! Each buffer is freed the moment that its operation is over, so a sanitizer sees any later touch.
#![allow(unsafe_code)]

use std::sync::LazyLock;

use rucx_ucs::fuzzing::{Script, check_error, until};
use rucx_ucs::{AsyncContext, AsyncMode};
use rucx_uct::{Core as Uct, Envelope, EventSink, sockaddr};

use crate::raw::{
    ActiveHeader, Atomic, Core, Data, EndpointId, Event, Extent, Fill, MessageId, Place, Posted,
    PutOptions, RequestId, SendMode,
};
use crate::{
    Access, AtomicOp, Config, Context, Region, Result, Selector, Span, Status, Width, wire,
};

const REGION_BYTES: usize = 300_000;
const PATTERN: u8 = 0x5a;

/// What the rogue's long messages are made of.
static FILLER: [u8; REGION_BYTES] = [1; _];

/// One for shm and one for tcp. They have no thread, so that an input always takes the same course.
pub fn contexts() -> [Context; 2] {
    ["shm", "tcp"].map(|transport| {
        let settings = [("TLS", transport), ("NET_DEVICES", "lo"), ("UNEXPECTED_LIMIT", "1M")];
        let variables = settings.map(|(name, value)| (format!("RUCX_{name}"), value));
        let events = AsyncContext::new(AsyncMode::Poll).unwrap();
        rucx_uct::Context::with_async_context(Config::from_vars(variables).unwrap(), events).into()
    })
}

/// Takes the victim's messages, and does nothing about them.
struct Deaf;

impl EventSink for Deaf {
    fn message(&mut self, _: &mut Uct, _: Envelope) {}
    fn event(&mut self, _: &mut Uct, _: rucx_uct::Event) {}
}

struct Pair {
    // First, so that it lets go of the buffers before they are freed.
    victim: Core,
    rogue: Core,
    to_rogue: EndpointId,
    to_victim: EndpointId,
    /// The victim's requests, each with its buffer, and whether that is only to be read.
    requests: Vec<(RequestId, Vec<u8>, bool)>,
    messages: Vec<MessageId>,
    /// Both sides use them as the other's: one to write to, one to read, and an allocation.
    regions: Vec<Region>,
    keys: Vec<crate::RemoteKey>,
}

/// Sends a worker any messages, over shm or tcp, while it goes on with operations of every kind.
pub fn messages(input: &[u8]) {
    static CONTEXTS: LazyLock<[Context; 2]> = LazyLock::new(contexts);
    let script = &mut Script(input);
    let mut pair = Pair::new(&CONTEXTS[usize::from(script.u8() % 4 == 3)]);
    while let Some(step) = script.step(32) {
        match step {
            0..14 => pair.inject(script),
            14..24 => pair.post(script),
            24..30 => pair.manage(script),
            30 => pair.introduce(script),
            // Now and then the peer answers as it should, which leads further.
            _ => drop(pair.rogue.progress()),
        }
        if script.u8() % 4 < 3 {
            pair.progress();
        }
    }
    pair.finish();
}

impl Pair {
    fn new(context: &Context) -> Self {
        let [mut victim, mut rogue] =
            [(); 2].map(|()| Core::new(context, &Default::default()).unwrap());
        let to_victim = rogue.connect(victim.address(), &Default::default()).unwrap();
        let mut drive = |victim: &mut Core| {
            context.uct().async_context().poll();
            victim.progress();
            rogue.progress();
            rogue.is_connected(to_victim).unwrap() && !victim.state.endpoints.is_empty()
        };
        until("the connection", || drive(&mut victim));
        let to_rogue = victim.connect(rogue.address(), &Default::default()).unwrap();
        let on_heap = |access| context.expose(vec![PATTERN; REGION_BYTES], access).unwrap();
        let allocation = context.allocate(REGION_BYTES, Access::ALL).unwrap();
        let regions = vec![on_heap(Access::READ), allocation, on_heap(Access::ALL)];
        let keys = regions.iter().map(Region::key).collect();
        let (requests, messages) = Default::default();
        Self { victim, rogue, to_rogue, to_victim, requests, messages, regions, keys }
    }

    fn progress(&mut self) {
        self.victim.context().uct().async_context().poll();
        self.victim.progress();
        self.rogue.uct.progress(&mut Deaf);
        while let Some(event) = self.victim.next_event() {
            match event {
                Event::Message { message, .. } => self.messages.push(message),
                Event::Disconnected { error, .. } => check_error(&error),
                // A caller is never accepted, since that would dial where the fuzzer says.
                _ => {}
            }
        }
        self.requests.retain(|(id, buffer, is_source)| {
            let Some(outcome) = self.victim.take(*id) else { return true };
            outcome.error.iter().for_each(check_error);
            assert!(!is_source || *buffer == FILLER[..buffer.len()], "a source was written to");
            false
        });
        assert!(self.victim.unexpected_bytes() < 16 << 20, "the budget does not hold");
    }

    fn inject(&mut self, script: &mut Script<'_>) {
        let Some(route) = self.rogue.state.endpoint(self.to_victim).unwrap().route else { return };
        let ids = self.requests.iter().map(|request| request.0.to_bits());
        let sizes = self.requests.iter().map(|request| request.1.len() as u64);
        let (ids, sizes) =
            (Vec::from_iter(ids), Vec::from_iter(sizes.chain([REGION_BYTES as u64])));
        let (kind, word) = (script.u8() % (wire::KINDS + 1), script.word(&ids));
        let key = script.any_of(&self.keys).unwrap();
        let (region, packed) = (key.id().to_bytes(), key.to_bytes());

        // The front that each kind has, so that the fuzzer need not find its length.
        let mut payload = match kind {
            wire::PUT | wire::GET | wire::ATOMIC => region.to_vec(),
            _ => Vec::new(),
        };
        let mut add = |word: u64| payload.extend(word.to_le_bytes());
        match kind {
            wire::TAG_START | wire::ACTIVE_START => {
                (0..3).for_each(|_| add(script.word(&sizes)));
                let key = if script.flag() { script.damage(packed.clone()) } else { Vec::new() };
                add(key.len() as u64 | u64::from(script.flag()) << 32);
                payload.extend(key);
            }
            wire::RTR => (0..4).for_each(|_| add(script.word(&sizes))),
            wire::PUT | wire::GET => {
                let count = u64::from(script.u8() % 4);
                add(count | u64::from(script.u8()) << 32);
                let position = u64::from(kind == wire::GET);
                (0..2 * count + position).for_each(|_| add(script.word(&sizes)));
            }
            wire::ATOMIC => {
                add(script.word(&sizes));
                payload.extend([script.u8(), 0, 0, 0, script.pick([4, 8])]);
                payload.extend(AtomicOp::Add(1).to_bytes().into_iter().chain([0; 2]));
            }
            wire::REPLY => [script.pick([0, 0, -16, -5]) as u64, 7].into_iter().for_each(add),
            wire::DATA | wire::WITHDRAW | wire::SYNC..=wire::FAULT => add(script.word(&sizes)),
            _ => {}
        }
        let mut payload = script.damage(payload);
        payload.extend(script.fields(&sizes, &[&region, &packed]));
        let filler = Span::from(&FILLER[..script.word(&sizes).min(REGION_BYTES as u64) as usize]);
        let uct = &mut self.rogue.uct;
        if script.flag() {
            // SAFETY: the filler never changes, and is never freed.
            let _ = unsafe { uct.am_zcopy(route.lane, kind, word, &payload, &[filler], 0) };
        } else {
            let _ = uct.am_bcopy(route.lane, kind, word, &[(&payload).into()]);
        }
        let _ = uct.flush(route.lane, 0);
    }

    /// Has the victim start an operation.
    fn post(&mut self, script: &mut Script<'_>) {
        let (victim, to) = (&mut self.victim, self.to_rogue);
        let (kind, len) = (script.u8() % 12, script.size());
        let mut buffer = FILLER[..len].to_vec();
        let start = buffer.as_mut_ptr();
        let key = &script.any_of(&self.keys).unwrap();
        let extents =
            [Extent { offset: 8, len: len / 2 }, Extent { offset: 0, len: len - len / 2 }];
        let place = script.pick([Place::At(0), Place::Extents(&extents)]);
        let atomic = Atomic { key, offset: 0, op: AtomicOp::Add(1), width: Width::U64 };
        let modes = [SendMode::Auto, SendMode::Eager, SendMode::Rendezvous, SendMode::Synchronous];
        let (mode, tag) = (script.pick(modes), u64::from(script.u8() % 2));
        let selector = script.pick([Selector::ANY, tag.into(), Selector::ANY.tied_to(to)]);
        // SAFETY: `requests` keeps the buffer until the operation is over.
        let posted: Result<Posted> = unsafe {
            let cut = script.pick([0, len / 3]);
            let pieces = [Data::host(start, cut), Data::host(start.add(cut), len - cut)];
            let data = Data::concat(pieces.into_iter().skip(usize::from(cut == 0)));
            match kind {
                0 | 1 => victim.tag_send(to, tag, data, mode),
                2 => {
                    let header = ActiveHeader { id: 0, flags: 0, bytes: &FILLER[..script.size()] };
                    victim.am_send(to, header, data, mode)
                }
                3 => victim.stream_send(to, data),
                4 => {
                    let (acknowledged, signal) = (script.flag(), script.flag().then_some(atomic));
                    victim.put(to, data, key, place, PutOptions { acknowledged, signal })
                }
                5 | 6 => victim.tag_recv(selector, data),
                7 => victim.stream_recv(
                    to,
                    data,
                    script.pick([Fill::All, Fill::Any, Fill::Multiple(4)]),
                ),
                8 => victim.get(to, data, key, place),
                9 => victim.atomic(to, atomic, script.flag()),
                10 => victim.flush(to),
                _ => victim.recv_message(script.any_of(&self.messages).unwrap_or_default(), data),
            }
        };
        if let Ok(Posted::Pending(id)) = posted {
            self.requests.push((id, buffer, kind <= 4));
        }
    }

    /// Has the victim do something to its requests, messages, regions or endpoint.
    fn manage(&mut self, script: &mut Script<'_>) {
        let (victim, to) = (&mut self.victim, self.to_rogue);
        let (index, message) = (usize::from(script.u8() % 8), script.any_of(&self.messages));
        match script.u8() % 16 {
            0..3 if index < self.requests.len() => {
                let (id, _buffer, _) = self.requests.remove(index);
                victim.abandon(id, Status::Canceled.into());
            }
            3 | 4 if index < self.requests.len() => victim.cancel(self.requests[index].0),
            5 | 6 => {
                self.messages.extend(victim.claim(Selector::ANY).ok().flatten().map(|it| it.0))
            }
            7 => self.messages.extend(victim.stream_take(to).ok().flatten()),
            8 => victim.release_message(message.unwrap_or_default()),
            9 => victim.refuse_message(message.unwrap_or_default(), Status::Rejected),
            10 => drop(victim.fence(to)),
            11 => drop(victim.arm()),
            12 => self.regions.truncate(2),
            13 | 14 => {
                let posted = if script.u8() == 1 { victim.close(to) } else { victim.flush_all() };
                if let Ok(Posted::Pending(id)) = posted {
                    self.requests.push((id, Vec::new(), false));
                }
            }
            _ => {}
        }
    }

    /// Greets the victim again: on a connection of its own, or at a listener.
    fn introduce(&mut self, script: &mut Script<'_>) {
        if script.u8() != 1 {
            let transport = &self.rogue.state.transports[0];
            let address =
                &self.victim.address().on(transport.resource.transport).next().unwrap().address;
            let mut greeting = vec![b'P', 1, script.u8() % 3, script.u8() % 2];
            greeting.extend(script.word(&[]).to_le_bytes());
            let options = rucx_uct::ConnectOptions::new().private_data(script.damage(greeting));
            let _ = self.rogue.uct.connect(transport.id, address, &options);
            return (0..4).for_each(|_| self.progress());
        }
        let (listener, address) = self.victim.listen(([127, 0, 0, 1], 0).into()).unwrap();
        let mut call = [&b"C\x01"[..], &[0; 8]].concat();
        rucx_ucs::wire::put_block(&mut call, &self.rogue.address().to_bytes());
        rucx_ucs::wire::put_block(&mut call, script.bytes());
        let (context, (send_control, told)) =
            (self.victim.context().uct(), std::sync::mpsc::channel());
        let dial = sockaddr::Dial::new(address).data(script.damage(call));
        let _dial = dial.start(context.async_context(), context.config(), move |it| {
            drop(send_control.send(it))
        });
        until("a refusal", || {
            self.progress();
            told.try_recv().map(|reply| check_error(&reply.unwrap_err())).is_ok()
        });
        self.victim.stop_listening(listener);
    }

    /// Checks that the peer's end completes every operation, and that nothing is left behind.
    fn finish(mut self) {
        self.rogue = Core::new(self.victim.context(), &Default::default()).unwrap();
        until("the end of the connection", || {
            self.progress();
            self.victim.state.endpoints.iter().all(|(_, endpoint)| endpoint.has_ended)
        });
        self.requests.iter().for_each(|request| self.victim.cancel_receive(request.0));
        self.progress();
        assert!(self.requests.is_empty(), "an operation has outlived its peer");
        while let Ok(Some((message, _))) = self.victim.claim(Selector::ANY) {
            self.messages.push(message);
        }
        self.messages.iter().for_each(|&message| self.victim.release_message(message));
        let endpoints = self.victim.state.endpoints.iter().map(|(id, _)| EndpointId(id));
        Vec::from_iter(endpoints).into_iter().for_each(|id| self.victim.abort(id));
        assert_eq!((self.victim.unexpected_bytes(), self.victim.state.requests.len()), (0, 0));
        let untouched = self.regions.remove(0).revoke().unwrap()[..] == [PATTERN; REGION_BYTES];
        assert!(untouched, "the peer has written to a region that it may only read");
    }
}
