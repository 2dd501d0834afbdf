//! The driver's objects, the rules for using them, and the lock around them.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_uint};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use crate::error::{Error, Result};
use crate::handle::Handle;
use crate::memory::{Allocation, Kind, Memory, Owner};
use crate::models::Model;
use crate::queue::{Action, Queue, Ticket};
use crate::settings::Settings;
use crate::{snapshot, thread};

const STREAM_LEGACY: Handle = 1;
const STREAM_PER_THREAD: Handle = 2;

static DRIVER: OnceLock<Result<Mutex<Driver>>> = OnceLock::new();
static FORKED: AtomicBool = AtomicBool::new(false);

/// Initialises the driver. `on_first` runs once, before it does.
pub(crate) fn init(on_first: impl FnOnce()) -> Result {
    Error::NotInitialized.unless(!FORKED.load(Relaxed))?;
    let driver = DRIVER.get_or_init(|| {
        on_first();
        Driver::new().map(Mutex::new)
    });
    driver.as_ref().map(drop).map_err(|&error| error)
}

/// A child cannot use a driver that its parent initialised.
pub(crate) extern "C" fn forked() {
    FORKED.store(true, Relaxed);
}

pub(crate) fn lock() -> Result<MutexGuard<'static, Driver>> {
    match DRIVER.get() {
        Some(Ok(driver)) if !FORKED.load(Relaxed) => Ok(driver.lock().unwrap()),
        _ => Err(Error::NotInitialized),
    }
}

/// The allocation around `address`. It does not wait for a kernel that has taken a snapshot.
pub(crate) fn describe(address: u64) -> Result<Option<Allocation>> {
    Error::NotInitialized.unless(!FORKED.load(Relaxed))?;
    match snapshot::find(address) {
        Some(found) => Ok(found),
        None => Ok(lock()?.memory.find(address).map(Allocation::description)),
    }
}

/// Blocks until this work of `context` is done. Other threads can call the driver meanwhile.
pub(crate) fn finish(
    mut driver: MutexGuard<'static, Driver>,
    context: Handle,
    tickets: &[Ticket],
) -> Result<MutexGuard<'static, Driver>> {
    while !driver.run(tickets) {
        drop(driver);
        std::thread::sleep(Duration::from_micros(100));
        driver = lock()?;
    }
    driver.queue.check(context).map(|()| driver)
}

#[derive(Debug)]
pub(crate) struct Primary {
    pub(crate) context: Handle,
    pub(crate) references: u32,
}

#[derive(Debug)]
pub(crate) struct Context {
    pub(crate) device: usize,
    pub(crate) flags: c_uint,
    legacy_stream: Handle,
    thread_streams: BTreeMap<usize, Handle>,
    /// Each blocking stream's last work since the legacy stream's.
    before_legacy: BTreeMap<Handle, Ticket>,
}

/// Work that a program can ask about.
#[derive(Debug, Default)]
pub(crate) struct Progress {
    pub(crate) last: Ticket,
    /// The last query was answered without running anything.
    pub(crate) queried: bool,
}

#[derive(Debug)]
pub(crate) struct Stream {
    pub(crate) context: Handle,
    blocking: bool,
    pub(crate) progress: Progress,
}

#[derive(Debug)]
pub(crate) struct Event {
    pub(crate) context: Handle,
    pub(crate) progress: Progress,
}

#[derive(Debug)]
pub(crate) struct Module {
    pub(crate) context: Handle,
    pub(crate) ptx: String,
}

#[derive(Debug)]
pub(crate) struct Function {
    pub(crate) module: Handle,
    pub(crate) name: String,
    pub(crate) model: Model,
    pub(crate) parameter_sizes: Vec<usize>,
    pub(crate) max_shared_bytes: u32,
}

/// The live objects of one type.
#[derive(Debug)]
pub(crate) struct Objects<T> {
    name: &'static str,
    pub(crate) live: BTreeMap<Handle, T>,
}

impl<T> Objects<T> {
    fn new(name: &'static str) -> Self {
        Self { name, live: BTreeMap::new() }
    }

    pub(crate) fn get(&mut self, handle: Handle) -> Result<&mut T> {
        Error::InvalidHandle.unless(handle != 0)?;
        self.live.get_mut(&handle).ok_or_else(|| {
            let what = format!("the {} {handle:#x} was destroyed or never made", self.name);
            Error::InvalidHandle.undefined(what)
        })
    }

    pub(crate) fn destroy(&mut self, handle: Handle) -> Result {
        self.get(handle)?;
        self.live.remove(&handle);
        Ok(())
    }
}

#[derive(Debug)]
pub(crate) struct Driver {
    pub(crate) settings: Settings,
    pub(crate) memory: Memory,
    pub(crate) queue: Queue,
    pub(crate) primaries: Vec<Primary>,
    pub(crate) contexts: BTreeMap<Handle, Context>,
    pub(crate) streams: Objects<Stream>,
    pub(crate) events: Objects<Event>,
    pub(crate) modules: Objects<Module>,
    pub(crate) functions: Objects<Function>,
    last_handle: Handle,
}

impl Driver {
    fn new() -> Result<Self> {
        let settings = Settings::from_env().map_err(|word| {
            Error::InvalidValue.undefined(format_args!("CUDA_STAND_IN has no setting {word:?}"))
        })?;
        Error::NoDevice.unless(!settings.visible.is_empty())?;
        let mut driver = Self {
            settings,
            memory: Memory::new().map_err(|_| Error::OutOfMemory)?,
            queue: Queue::default(),
            primaries: Vec::new(),
            contexts: BTreeMap::new(),
            streams: Objects::new("stream"),
            events: Objects::new("event"),
            modules: Objects::new("module"),
            functions: Objects::new("function"),
            last_handle: 0x1000,
        };
        for _ in 0..driver.settings.visible.len() {
            let context = driver.new_handle();
            driver.primaries.push(Primary { context, references: 0 });
        }
        Ok(driver)
    }

    pub(crate) fn new_handle(&mut self) -> Handle {
        self.last_handle += 16;
        self.last_handle
    }

    pub(crate) fn device(&self, ordinal: c_int) -> Result<usize> {
        let device = usize::try_from(ordinal).ok().filter(|&device| device < self.primaries.len());
        device.ok_or(Error::InvalidDevice)
    }

    /// The calling thread's context, if it can be used.
    pub(crate) fn current(&self) -> Result<Owner> {
        let context = thread::current().ok_or(Error::InvalidContext)?;
        let device = self.contexts.get(&context).ok_or(Error::ContextIsDestroyed)?.device;
        self.queue.check(context).map(|()| Owner { context, device })
    }

    pub(crate) fn context(&mut self, owner: Owner) -> &mut Context {
        self.contexts.get_mut(&owner.context).expect("a context outlives its objects")
    }

    pub(crate) fn create_context(&mut self, context: Handle, device: usize, flags: c_uint) {
        let legacy_stream = self.create_stream(context, true);
        let (thread_streams, before_legacy) = Default::default();
        let created = Context { device, flags, legacy_stream, thread_streams, before_legacy };
        self.contexts.insert(context, created);
    }

    /// Destroys everything in it too. Its work that has not run never does.
    pub(crate) fn destroy_context(&mut self, context: Handle) {
        self.queue.discard(context);
        self.contexts.remove(&context);
        self.streams.live.retain(|_, stream| stream.context != context);
        self.events.live.retain(|_, event| event.context != context);
        self.modules.live.retain(|_, module| module.context != context);
        self.functions.live.retain(|_, function| self.modules.live.contains_key(&function.module));
        let owned = self.memory.iter().filter(|allocation| {
            allocation.owner.context == context && !matches!(allocation.kind, Kind::Pool { .. })
        });
        for start in owned.map(|allocation| allocation.start).collect::<Vec<_>>() {
            // If another context's work uses it, that is reported and the memory stays.
            let _ = self.release(start, "freed with its context");
        }
    }

    /// Removes an allocation, unless queued work uses it.
    pub(crate) fn release(&mut self, start: u64, how: &str) -> Result {
        let id = self.memory.starting_at(start).ok_or(Error::InvalidValue)?.id;
        if !self.queue.select(|_, action| action.uses(id)).is_empty() {
            let what = format!("the memory at {start:#x} was {how} while queued work uses it");
            return Err(Error::IllegalState.undefined(what));
        }
        self.memory.remove(start);
        Ok(())
    }

    pub(crate) fn create_stream(&mut self, context: Handle, blocking: bool) -> Handle {
        let (handle, progress) = (self.new_handle(), Progress::default());
        self.streams.live.insert(handle, Stream { context, blocking, progress });
        handle
    }

    /// The stream that a handle means in this thread, and its context.
    pub(crate) fn stream(&mut self, handle: Handle) -> Result<(Handle, Owner)> {
        if handle > STREAM_PER_THREAD {
            let context = self.streams.get(handle)?.context;
            self.queue.check(context)?;
            return Ok((handle, Owner { context, device: self.contexts[&context].device }));
        }
        let owner = self.current()?;
        if handle <= STREAM_LEGACY {
            return Ok((self.context(owner).legacy_stream, owner));
        }
        if !self.context(owner).thread_streams.contains_key(&thread::id()) {
            let stream = self.create_stream(owner.context, true);
            self.context(owner).thread_streams.insert(thread::id(), stream);
        }
        Ok((self.context(owner).thread_streams[&thread::id()], owner))
    }

    /// Adds work to a stream of the current context, behind `also` and what the stream implies.
    pub(crate) fn enqueue(
        &mut self,
        stream: Handle,
        also: Option<Ticket>,
        action: Action,
    ) -> Result<Ticket> {
        let (current, (stream, owner)) = (self.current()?, self.stream(stream)?);
        Error::InvalidHandle.unless(owner.context == current.context)?;
        let mut after = self.tails(stream, owner);
        after.extend(also);
        let (legacy, blocking) =
            (self.context(owner).legacy_stream, self.streams.live[&stream].blocking);
        if blocking {
            after.push(self.streams.live[&legacy].progress.last);
        }
        let ticket = self.queue.push(owner, after, action);
        self.streams.get(stream)?.progress.last = ticket;
        if stream == legacy {
            self.context(owner).before_legacy.clear();
        } else if blocking {
            self.context(owner).before_legacy.insert(stream, ticket);
        }
        Ok(ticket)
    }

    /// The work that must be done for a stream to be idle. The legacy stream waits for every
    /// blocking one.
    pub(crate) fn tails(&self, stream: Handle, owner: Owner) -> Vec<Ticket> {
        let context = &self.contexts[&owner.context];
        let mut tails = vec![self.streams.live[&stream].progress.last];
        if stream == context.legacy_stream {
            tails.extend(context.before_legacy.values());
        }
        tails
    }

    pub(crate) fn run(&mut self, tickets: &[Ticket]) -> bool {
        self.queue.run(tickets, &self.memory)
    }
}
