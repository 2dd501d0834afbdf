//! Work that is enqueued and has not run. It runs only when something asks for its result.

use std::collections::{BTreeMap, BTreeSet};

use crate::backing::Bytes;
use crate::error::{Error, Result};
use crate::handle::Handle;
use crate::memory::{Memory, Owner};
use crate::models::{Gpu, Launch, Model};

/// The sequence number of a piece of work. Zero means no work.
pub(crate) type Ticket = u64;

/// One side of a copy. An allocation is not removed while an operand in it is queued.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Operand {
    pub(crate) bytes: Bytes,
    /// The allocation's id, unless the memory is pageable.
    pub(crate) allocation: Option<u64>,
    pub(crate) is_host: bool,
    pub(crate) sync_memops: bool,
}

#[derive(Debug)]
pub(crate) enum Action {
    /// Only orders other work.
    Marker,
    Copy {
        destination: Operand,
        source: Operand,
    },
    /// The second half of a copy from pageable memory.
    Write {
        destination: Operand,
        staged: Vec<u8>,
    },
    Fill {
        destination: Operand,
        value: u8,
    },
    Wait {
        word: Operand,
        value: u32,
        holds: fn(u32, u32) -> bool,
    },
    Kernel {
        module: Handle,
        model: Model,
        launch: Launch,
    },
}

impl Action {
    fn destination(&self) -> Option<&Operand> {
        match self {
            Self::Copy { destination, .. }
            | Self::Write { destination, .. }
            | Self::Fill { destination, .. } => Some(destination),
            _ => None,
        }
    }

    /// A kernel's memory is only known when it runs, and it faults then if that is gone.
    pub(crate) fn uses(&self, allocation: u64) -> bool {
        let source = match self {
            Self::Copy { source, .. } | Self::Wait { word: source, .. } => Some(source),
            _ => None,
        };
        source.into_iter().chain(self.destination()).any(|used| used.allocation == Some(allocation))
    }

    /// Gives `NotReady` for a wait whose condition does not hold yet.
    fn run(&self, memory: &Memory, owner: Owner) -> Result {
        match self {
            Self::Marker => {}
            Self::Copy { destination, source } => destination.bytes.copy_from(source.bytes),
            Self::Write { destination, staged } => destination.bytes.write(staged),
            Self::Fill { destination, value } => destination.bytes.fill(*value),
            Self::Wait { word, value, holds } => {
                let word = word.bytes.read().try_into().expect("a word has four bytes");
                Error::NotReady.unless(holds(u32::from_ne_bytes(word), *value))?;
            }
            Self::Kernel { model, launch, .. } => {
                model(launch, &Gpu::new(memory, owner)).map_err(|fault| {
                    Error::IllegalAddress.undefined(format_args!("{}: {}", launch.name, fault.0))
                })?;
            }
        }
        Ok(())
    }
}

#[derive(Debug)]
struct Work {
    owner: Owner,
    after: Vec<Ticket>,
    action: Action,
}

#[derive(Debug, Default)]
pub(crate) struct Queue {
    pending: BTreeMap<Ticket, Work>,
    last: Ticket,
    /// The contexts in which a kernel has faulted. Nothing works in them any more.
    faulted: BTreeSet<Handle>,
}

impl Queue {
    pub(crate) fn push(&mut self, owner: Owner, after: Vec<Ticket>, action: Action) -> Ticket {
        self.last += 1;
        self.pending.insert(self.last, Work { owner, after, action });
        self.last
    }

    pub(crate) fn is_done(&self, ticket: Ticket) -> bool {
        !self.pending.contains_key(&ticket)
    }

    pub(crate) fn check(&self, context: Handle) -> Result {
        Error::IllegalAddress.unless(!self.faulted.contains(&context))
    }

    pub(crate) fn select(&self, wanted: impl Fn(Owner, &Action) -> bool) -> Vec<Ticket> {
        let selected = self.pending.iter().filter(|(_, work)| wanted(work.owner, &work.action));
        selected.map(|(&ticket, _)| ticket).collect()
    }

    /// Forgets a context's work and its fault.
    pub(crate) fn discard(&mut self, context: Handle) {
        self.pending.retain(|_, work| work.owner.context != context);
        self.faulted.remove(&context);
    }

    /// Runs this work and what it needs, up to any wait that is not satisfied yet. Says whether all
    /// is done.
    pub(crate) fn run(&mut self, tickets: &[Ticket], memory: &Memory) -> bool {
        for ticket in self.needed_by(tickets) {
            let Some(work) = self.pending.get(&ticket) else { continue };
            if !work.after.iter().all(|&earlier| self.is_done(earlier)) {
                continue;
            }
            let owner = work.owner;
            match work.action.run(memory, owner) {
                Ok(()) => drop(self.pending.remove(&ticket)),
                Err(Error::NotReady) => {}
                Err(_) => {
                    self.discard(owner.context);
                    self.faulted.insert(owner.context);
                }
            }
        }
        tickets.iter().all(|&ticket| self.is_done(ticket))
    }

    /// A wait also needs the work that may write its word.
    fn needed_by(&self, tickets: &[Ticket]) -> BTreeSet<Ticket> {
        let (mut needed, mut unvisited) = (BTreeSet::new(), tickets.to_vec());
        while let Some(ticket) = unvisited.pop() {
            let Some(work) = self.pending.get(&ticket) else { continue };
            if !needed.insert(ticket) {
                continue;
            }
            unvisited.extend(&work.after);
            if let Action::Wait { word, .. } = work.action {
                unvisited.extend(self.select(|_, other| {
                    other.destination().is_some_and(|written| written.allocation == word.allocation)
                }));
            }
        }
        needed
    }
}
