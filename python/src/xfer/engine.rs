//! The class `Engine`.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyMapping, PyTuple};
use rucx_xfer::{ConnectionState, Deadline, EngineOptions, Protocol, Transfer};

use super::events::{Item, Notification};
use super::memory::{self, Memory, RemoteMemory};
use super::pieces::Pieces;
use super::requests::{self, Slot};
use crate::buffer::Bytes;
use crate::error::{OrRaise, invalid};
use crate::fork::ProcessLocal;
use crate::lock;
use crate::options::{self, HostPort};
use crate::request::{Backlog, Progress, Request};
use crate::wait::Timeout;

/// How long `connect` keeps trying by default.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

/// One end of transfers. It registers memory, which its peers then read and write.
///
/// It listens on `address`, which is "host:port" or a pair of the two; port 0 picks a free one.
/// `advertise` is the "host" or "host:port" by which peers reach it, if that differs. `protocols`
/// allows only some of "shm", "tcp", "roce:host" and "roce:device". `settings` are as for `Worker`.
///
/// It admits this user on this host, and peers that prove the secret: RUCX_SECRET, or else the key
/// file in the home directory. A thread of its own serves them, with no need of the GIL. Leaving a
/// `with` block closes it.
#[pyclass(frozen, weakref, module = "rucx")]
pub(super) struct Engine {
    slot: ProcessLocal<Arc<Slot>>,
    backlog: Arc<Backlog<Item>>,
    /// The name by which peers connect to it, as "host:port".
    #[pyo3(get)]
    name: String,
    /// A random number, which tells a restarted engine from its predecessor.
    #[pyo3(get)]
    id: u64,
}

impl Engine {
    fn engine(&self) -> PyResult<rucx_xfer::Engine> {
        let engine = lock(self.slot.get()?).clone();
        engine.ok_or_else(|| invalid("the engine is closed"))
    }

    fn wrap(&self, request: rucx_xfer::Result<rucx_xfer::Request>) -> PyResult<Request> {
        Ok(requests::wrap(self.slot.get()?, request.or_raise()?, Vec::new()))
    }

    fn transfer(
        &self,
        py: Python<'_>,
        is_write: bool,
        pieces: Pieces,
        notify: Option<Bytes>,
    ) -> PyResult<Request> {
        let (engine, slot) = (self.engine()?, self.slot.get()?);
        let request = py.detach(|| {
            let transfer = match is_write {
                true => engine.write(&pieces.peer, pieces.iter()),
                false => engine.read(&pieces.peer, pieces.iter()),
            };
            let transfer = pieces.queued_work.clone().into_iter().fold(transfer, Transfer::after);
            start(notify.into_iter().fold(transfer, |transfer, data| transfer.notify(data.0)))
        });
        Ok(requests::wrap(slot, request.or_raise()?, pieces.registered.clone()))
    }
}

/// Starts it with no time limit, since Python sets that when it waits.
fn start(transfer: Transfer<'_>) -> rucx_xfer::Result<rucx_xfer::Request> {
    transfer.timeout(Duration::MAX).start()
}

#[pymethods]
impl Engine {
    #[new]
    #[pyo3(signature = (address, *, advertise = None, protocols = None, settings = None))]
    fn new(
        py: Python<'_>,
        address: HostPort,
        advertise: Option<HostPort>,
        protocols: Option<&Bound<'_, PyAny>>,
        settings: Option<&Bound<'_, PyMapping>>,
    ) -> PyResult<Self> {
        let mut options = EngineOptions::new().config(options::config(settings)?);
        if let Some(name) = advertise {
            options = options.advertise(name.0);
        }
        if let Some(protocols) = protocols {
            let joined = |_| protocols.extract::<Vec<String>>().map(|names| names.join(","));
            let list = protocols.extract::<String>().or_else(joined)?;
            options = options.protocols(Protocol::parse_list(&list).or_raise()?);
        }
        let engine =
            py.detach(|| rucx_xfer::Engine::with_options(&address.0, &options)).or_raise()?;
        let (name, id) = (engine.name().into(), engine.id().to_bits());
        let slot = ProcessLocal::new(Arc::new(Mutex::new(Some(engine))));
        Ok(Self { slot, backlog: Backlog::new(|| ()), name, id })
    }

    /// Registers a writable buffer, on the host or on a GPU, with no copy.
    ///
    /// Peers find it by `name`. `access` is what they may do: "rw", "r", "w" or "". By default that
    /// is everything if it has a name, and otherwise nothing. With `replace` it takes the name over
    /// from other memory.
    #[pyo3(signature = (buffer, name = None, *, access = None, replace = false))]
    fn register(
        &self,
        buffer: &Bound<'_, PyAny>,
        name: Option<String>,
        access: Option<&str>,
        replace: bool,
    ) -> PyResult<Memory> {
        let access = options::access(access.unwrap_or(if name.is_some() { "rw" } else { "" }))?;
        let options = memory::options(name.as_deref(), access, replace);
        Memory::register(&self.engine()?, buffer, name, options)
    }

    /// Allocates `nbytes` of zeroed memory, and registers it under `name` with the access "rw".
    ///
    /// A peer on this host maps it, so a transfer is one copy that needs nothing of this process.
    #[pyo3(signature = (nbytes, name, *, replace = false))]
    fn allocate(
        &self,
        py: Python<'_>,
        nbytes: usize,
        name: String,
        replace: bool,
    ) -> PyResult<Memory> {
        let engine = self.engine()?;
        let options = memory::options(Some(&name), rucx_xfer::Access::ALL, replace);
        let allocate =
            || Ok::<_, rucx_xfer::Error>(engine.register(engine.allocate(nbytes)?, options)?);
        Ok(Memory::new(py.detach(allocate).or_raise()?, None, Some(name)))
    }

    /// Connects to the engine with this name. That need not be up yet: it keeps trying for `timeout`
    /// seconds. After a peer has died, one `connect` mends the connection.
    #[pyo3(signature = (peer, *, timeout = Timeout(CONNECT_TIMEOUT.into())))]
    #[pyo3(text_signature = "($self, peer, *, timeout=30)")]
    fn connect(&self, peer: HostPort, timeout: Timeout) -> PyResult<Request> {
        self.wrap(self.engine()?.start_connect(&peer.0, timeout.0))
    }

    /// Lets the transfers with a peer finish, and disconnects. A timeout or a cancellation does so
    /// by force.
    fn disconnect(&self, peer: HostPort) -> PyResult<Request> {
        self.wrap(self.engine()?.start_disconnect(&peer.0, Deadline::NEVER))
    }

    /// Whether transfers with this peer can start.
    fn is_connected(&self, peer: HostPort) -> PyResult<bool> {
        Ok(matches!(self.engine()?.connection(&peer.0), ConnectionState::Connected))
    }

    /// The result is a connected peer's `RemoteMemory` with this name, once it has registered that.
    fn find_memory(&self, peer: HostPort, name: &str) -> PyResult<Request> {
        let lookup = self.engine()?.start_find_memory(&peer.0, name, Deadline::NEVER).or_raise()?;
        Ok(requests::wrap_lookup(self.slot.get()?, lookup, peer.0))
    }

    /// All that a connected peer is known to have registered with any access, oldest first.
    fn remote_memories(&self, peer: HostPort) -> PyResult<Vec<RemoteMemory>> {
        let all = self.engine()?.remote_memories(&peer.0).or_raise()?.into_iter();
        Ok(all.map(|memory| RemoteMemory { memory, peer: peer.0.clone() }).collect())
    }

    /// Reads pieces of a peer's memory: piece i is the `lengths[i]` bytes at `remote_offsets[i]` of
    /// `remote`, and goes to `local_offsets[i]` of `local`.
    ///
    /// Each of the three is an array or a list of integers, or one integer for all pieces. `local`
    /// and `remote` may be lists of the same size, such as a model's layers; the pieces then move in
    /// each pair. All are checked before a byte moves. The peer gets the notification `notify` once
    /// the data has arrived.
    #[pyo3(signature = (local, local_offsets, remote, remote_offsets, lengths, *, notify = None))]
    fn read(
        &self,
        local: &Bound<'_, PyAny>,
        local_offsets: &Bound<'_, PyAny>,
        remote: &Bound<'_, PyAny>,
        remote_offsets: &Bound<'_, PyAny>,
        lengths: &Bound<'_, PyAny>,
        notify: Option<Bytes>,
    ) -> PyResult<Request> {
        let pieces = Pieces::new([local, local_offsets, remote, remote_offsets, lengths])?;
        self.transfer(local.py(), false, pieces, notify)
    }

    /// As `read`, from local memory to the peer's. The request ends when the bytes are there.
    #[pyo3(signature = (local, local_offsets, remote, remote_offsets, lengths, *, notify = None))]
    fn write(
        &self,
        local: &Bound<'_, PyAny>,
        local_offsets: &Bound<'_, PyAny>,
        remote: &Bound<'_, PyAny>,
        remote_offsets: &Bound<'_, PyAny>,
        lengths: &Bound<'_, PyAny>,
        notify: Option<Bytes>,
    ) -> PyResult<Request> {
        let pieces = Pieces::new([local, local_offsets, remote, remote_offsets, lengths])?;
        self.transfer(local.py(), true, pieces, notify)
    }

    /// Sends a connected peer a notification. The request ends when the peer has queued it.
    fn notify(&self, peer: HostPort, data: Bytes) -> PyResult<Request> {
        self.wrap(start(self.engine()?.notify(&peer.0, data.0)))
    }

    /// Answers a notification over the connection that it came on.
    fn reply(&self, notification: &Notification, data: Bytes) -> PyResult<Request> {
        self.wrap(start(self.engine()?.reply(&notification.0, data.0)))
    }

    /// Ends once every earlier transfer with this peer is over, and no write that was cancelled or
    /// has timed out can still land.
    fn fence(&self, peer: HostPort) -> PyResult<Request> {
        self.wrap(start(self.engine()?.fence(&peer.0)))
    }

    /// The result is the oldest `Notification`. It takes one only while it is waited for, tested or
    /// awaited.
    fn next_notification(&self) -> PyResult<Request> {
        let (next, slot) = (self.engine()?.next_notification(), self.slot.get()?.clone());
        let next = async move {
            let _running = slot;
            next.await.map(Item::Notification)
        };
        let next = self.backlog.take_or(Item::is_notification, "no notification has arrived", next);
        Ok(Request::new(Progress::Elsewhere, next))
    }

    /// As `next_notification`, but the result may also be a `PeerEvent`. A caller's connection, its
    /// notifications and its disconnection or death come in that order.
    fn next_event(&self) -> PyResult<Request> {
        let (mut next, slot) = (self.engine()?.next_event(), self.slot.get()?.clone());
        let next = async move {
            let _running = slot;
            loop {
                if let Some(item) = Item::of((&mut next).await?) {
                    return Ok(item);
                }
            }
        };
        let next = self.backlog.take_or(|_| true, "no event has arrived", next);
        Ok(Request::new(Progress::Elsewhere, next))
    }

    /// The notifications that have arrived, oldest first. It does not wait.
    fn take_notifications(&self) -> PyResult<Vec<Notification>> {
        let engine = self.engine()?;
        let put_back = self.backlog.take_all(Item::is_notification).into_iter();
        let all = put_back.filter_map(Item::into_notification).chain(engine.take_notifications());
        Ok(all.map(|notification| Notification(notification.into())).collect())
    }

    /// The transport to a peer and the counts of what has moved, or None if it was never connected.
    fn statistics<'py>(
        &self,
        py: Python<'py>,
        peer: HostPort,
    ) -> PyResult<Option<Bound<'py, PyDict>>> {
        let Some(statistics) = self.engine()?.statistics(&peer.0) else { return Ok(None) };
        let counts = PyDict::new(py);
        macro_rules! copy {
            ($($field:ident)*) => { $(counts.set_item(stringify!($field), statistics.$field)?;)* };
        }
        copy!(transport connections transfers failed_transfers pieces ranges);
        copy!(bytes_read bytes_written notifications_sent notifications_received);
        Ok(Some(counts))
    }

    /// Cancels what is in progress, and closes the port and every connection.
    fn close(&self, py: Python<'_>) {
        // In a forked child the engine is the parent's.
        let Ok(slot) = self.slot.get() else { return };
        let engine = lock(slot).take();
        py.detach(|| drop(engine));
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*exception))]
    fn __exit__(&self, exception: &Bound<'_, PyTuple>) {
        self.close(exception.py());
    }

    fn __repr__(&self) -> String {
        format!("<rucx.Engine {}>", self.name)
    }
}
