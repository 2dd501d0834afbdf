//! One run: its workers, what has been asked of them, and its phases.

use rucx_testkit::{Rng, pattern};
use rucx_uct::simulation::{Network, Options, Style};

use crate::raw::{Core, EndpointId, Event, MessageId, RequestId, SendMode};
use crate::{Access, Address, Config, Context, Region, Status};

/// The pattern of the regions that gets read. That of an operation's own bytes is its index.
pub(super) const READABLE: u64 = u64::MAX;
/// More steps than any run needs to come to rest.
const MAX_STEPS: usize = 1_000_000;

/// What a run does beyond posting and closing. Each includes those before it.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Faults {
    None,
    Cancels,
    Failures,
}

pub(super) struct Run {
    pub(super) rng: Rng,
    pub(super) network: Network,
    pub(super) faults: Faults,
    /// Whether receives are often given up halfway.
    is_impatient: bool,
    /// The length of the longest operation.
    pub(super) most: usize,
    // Before the operations, so that the workers let go of the buffers first.
    pub(super) hosts: Vec<Host>,
    pub(super) operations: Vec<Operation>,
}

pub(super) struct Host {
    pub(super) core: Core,
    pub(super) address: Address,
    pub(super) is_dead: bool,
    /// How often it makes progress, against the others and the network.
    speed: u32,
    /// By the peer's index.
    pub(super) peers: Vec<Peer>,
    /// A counter, and then a range for each put.
    pub(super) writable: Region,
    pub(super) written: usize,
    pub(super) readable: Region,
    pub(super) active_messages: Vec<MessageId>,
    pub(super) has_requeued: bool,
    pub(super) has_failed_flush: bool,
}

/// One host's dealings with another.
#[derive(Default)]
pub(super) struct Peer {
    pub(super) endpoint: Option<EndpointId>,
    pub(super) is_closed: bool,
    pub(super) is_aborted: bool,
    /// The network between the two has failed, or one of them is dead.
    pub(super) is_broken: bool,
    /// Something has happened after which any operation between the two may fail.
    pub(super) is_disturbed: bool,
    /// The operations before this index are fenced.
    pub(super) fence: usize,
    pub(super) last_active: Option<usize>,
    pub(super) stream_written: usize,
    pub(super) stream_read: usize,
    pub(super) has_stream_ended: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Kind {
    TagSend {
        class: u64,
        mode: SendMode,
    },
    ActiveSend {
        mode: SendMode,
    },
    Write {
        position: usize,
    },
    TagRecv {
        class: Option<u64>,
    },
    ActiveRecv {
        send: usize,
    },
    Read {
        takes_any: bool,
    },
    Put {
        offset: usize,
        acknowledged: bool,
    },
    Get {
        offset: usize,
    },
    FetchAdd,
    /// With the sends that had succeeded and the accesses that had been posted.
    Flush {
        covers: Vec<usize>,
    },
    Close,
}

pub(super) struct Operation {
    pub(super) host: usize,
    pub(super) peer: Option<usize>,
    pub(super) kind: Kind,
    pub(super) buffer: Vec<u8>,
    pub(super) request: RequestId,
    pub(super) status: Option<Status>,
    /// What a fetch has returned.
    pub(super) word: u64,
    /// How many operations had been posted when it ended.
    pub(super) posted_before_end: usize,
    pub(super) is_cancelled: bool,
    /// Its outcome was taken with no regard to its event.
    pub(super) is_given_up: bool,
    /// For a send: the operations before this index were fenced when it was posted.
    pub(super) fence: usize,
    /// For a send: whether a flush or a close has said that the peer has it.
    pub(super) is_confirmed: bool,
    pub(super) received_by: Option<usize>,
}

impl Run {
    pub(super) fn new(mut rng: Rng, faults: Faults, keeps_trace: bool) -> Self {
        let mut options =
            Options::new(pick(&mut rng, [Style::Ring, Style::Socket, Style::Adapter]));
        // Credit, streaming and direct reads need the second size, and stripes the third.
        let most = match rng.u8(..100) {
            0..70 => 2000,
            70..98 => 150_000,
            _ => 1_100_000,
        };
        options.max_bcopy = 64 + (most / pick(&mut rng, [2, 8])).max(256);
        options.capacity = pick(&mut rng, [1, 4, 64]);
        options.refusal_percent = pick(&mut rng, [0, 10, 50]);
        options.paths = if options.style == Style::Socket { 2 } else { 1 };
        options.keeps_trace = keeps_trace;
        let network = Network::new(rng.u64(..), options);
        let (threshold, limit) = (pick(&mut rng, [most / 8, most]), pick(&mut rng, ["64K", "64M"]));
        let config = Config::default().with("RNDV_THRESH", threshold.to_string()).unwrap();
        let config = config.with("UNEXPECTED_LIMIT", limit).unwrap();
        network.note(format_args!("{options:?}, rendezvous from {threshold}, limit {limit}"));

        let count = pick(&mut rng, [2, 2, 3]);
        let host = |_| {
            let context = Context::from(network.add_host(config.clone()).unwrap());
            let core = Core::new(&context, &Default::default()).unwrap();
            Host {
                address: core.address().clone(),
                core,
                is_dead: false,
                speed: 1 << rng.u32(..4),
                peers: (0..count).map(|_| Peer::default()).collect(),
                writable: context.expose(vec![0; 8 + 3 * most], Access::ALL).unwrap(),
                written: 8,
                readable: context.expose(pattern::bytes(READABLE, most), Access::READ).unwrap(),
                active_messages: Vec::new(),
                has_requeued: false,
                has_failed_flush: false,
            }
        };
        let hosts = (0..count).map(host).collect();
        let is_impatient = faults >= Faults::Cancels && rng.u8(..3) == 0;
        Self { rng, network, faults, is_impatient, most, hosts, operations: Vec::new() }
    }

    /// Runs every phase, and returns the trace.
    pub(super) fn execute(mut self) -> String {
        let (calls, pace) = (self.rng.usize(4..40), pick(&mut self.rng, [2, 8, 30]));
        for _ in 0..calls {
            self.call_anything();
            (0..self.rng.usize(..pace)).for_each(|_| _ = self.step());
        }
        self.network.note(format_args!("no more calls"));
        self.settle();
        while self.receive_active_messages() {
            self.settle();
        }
        self.check_at_rest();

        self.network.note(format_args!("receiving everything"));
        while self.receive_what_waits() {
            self.settle();
        }
        self.check_delivery();

        self.network.note(format_args!("closing everything"));
        self.close_everything();
        self.check_nothing_is_left();
        self.network.trace()
    }

    pub(super) fn living(&self) -> Vec<usize> {
        (0..self.hosts.len()).filter(|&host| !self.hosts[host].is_dead).collect()
    }

    /// Moves the network or one worker on, and says whether that one had anything to do.
    fn step(&mut self) -> bool {
        let host = self.rng.usize(..self.hosts.len());
        if self.hosts[host].is_dead || self.rng.u32(..12) >= self.hosts[host].speed {
            return self.network.step();
        }
        self.progress(host)
    }

    /// Goes on until the network is still and every worker would sleep. No worker makes progress once
    /// it has said that it is idle, so a lost wake-up shows as an operation that never ends.
    pub(super) fn settle(&mut self) {
        for _ in 0..MAX_STEPS {
            let mut has_moved = false;
            for host in self.living() {
                let steps = self.rng.usize(1..8);
                has_moved |= (0..steps).filter(|_| self.network.step()).count() > 0;
                if !self.hosts[host].core.arm().unwrap() {
                    has_moved = true;
                    self.progress(host);
                }
            }
            if !has_moved {
                return;
            }
        }
        panic!("the workers never come to rest");
    }

    fn progress(&mut self, host: usize) -> bool {
        self.network.note(format_args!("host {host} makes progress"));
        let work = self.hosts[host].core.progress();
        self.take_events(host);
        if self.is_impatient && self.rng.u8(..4) == 0 {
            self.give_up_matched(host);
        }
        work > 0
    }

    pub(super) fn take_events(&mut self, host: usize) {
        while let Some(event) = self.hosts[host].core.next_event() {
            match event {
                Event::Completed { token, .. } if self.operations[token as usize].is_given_up => {}
                Event::Completed { request, token } => {
                    let outcome = self.hosts[host].core.take(request);
                    self.on_outcome(token as usize, outcome.expect("a request has no outcome"));
                }
                Event::Message { message, .. } => self.on_active_message(host, message),
                event => self.network.note(format_args!("host {host}: {event:?}")),
            }
        }
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprint!("{}", self.network.trace());
        }
    }
}

pub(super) fn pick<T: Copy, const N: usize>(rng: &mut Rng, choices: [T; N]) -> T {
    choices[rng.usize(..N)]
}
