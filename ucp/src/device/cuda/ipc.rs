//! CUDA IPC, with the handles of both sides cached by buffer id.
//!
//! If its owner frees an allocation that is open here, the driver keeps the memory until the handle is
//! closed. NVIDIA does not promise that, but UCX's cache relies on it too. So a thread closes the
//! handles that nothing has used for a second, and ends when none is left.
//!
//! Opening and closing may wait for running kernels, so neither holds the cache's lock. The driver
//! counts the references to a handle that is opened twice.

use std::collections::HashMap;
use std::ptr;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError, RwLock};
use std::time::{Duration, Instant};

use rucx_sys::cuda as sys;
use rucx_ucs::spawn_without_signals;
use rucx_ucs::{Error, Result, Status};

use super::gpu::Gpu;
use super::pointer::Pointer;
use super::{error, gpu};
use crate::device::{Export, Import};

const MAX_IDLE: Duration = Duration::from_secs(1);
/// The cache of exports is cleared at this size, since the driver does not report frees.
const MAX_EXPORTS: usize = 4096;

/// Tells a process from all others. Process ids repeat between containers.
type ProcessToken = [u8; 8];

#[derive(Default)]
struct Exports {
    /// Chosen with the first export, and so after any fork that CUDA allows.
    process: Option<ProcessToken>,
    handles: HashMap<u64, sys::CUipcMemHandle>,
}

/// The process, the buffer id and the GPU that reads it.
type Key = (ProcessToken, u64, u16);

#[derive(Default)]
struct Imports {
    open: HashMap<Key, Entry>,
    has_closer: bool,
}

struct Entry {
    mapping: Arc<Mapping>,
    export: Export,
    last_used: Instant,
}

/// An open handle.
struct Mapping {
    gpu: Arc<Gpu>,
    start: u64,
}

static EXPORTS: LazyLock<Mutex<Exports>> = LazyLock::new(Mutex::default);
static IMPORTS: LazyLock<Mutex<Imports>> = LazyLock::new(Mutex::default);
/// Shared by the threads that are closing handles.
static CLOSING: RwLock<()> = RwLock::new(());

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn export(address: u64) -> Result<Export> {
    let pointer = Pointer::at(address).filter(|it| it.is_on_gpu() && it.is_exportable());
    let pointer = pointer.ok_or_else(|| {
        Error::new(Status::Unsupported, "only memory from `cudaMalloc` has an IPC handle")
    })?;
    let known = lock(&EXPORTS).handles.get(&pointer.id).copied();
    let ipc = known.map_or_else(|| new_handle(&pointer), Ok)?;
    let mut exports = lock(&EXPORTS);
    if exports.handles.len() == MAX_EXPORTS {
        exports.handles.clear();
    }
    exports.handles.insert(pointer.id, ipc);
    let process = exports.process.map_or_else(rucx_ucs::wire::random, Ok)?;
    exports.process = Some(process);
    let handle = zerocopy::transmute!(Handle(ipc.0, process));
    Ok(Export { start: pointer.start, len: pointer.len as u64, id: pointer.id, handle })
}

/// What [`Export::handle`] holds.
#[derive(zerocopy::FromBytes, zerocopy::IntoBytes)]
#[repr(C)]
struct Handle([u8; 64], ProcessToken);

fn new_handle(pointer: &Pointer) -> Result<sys::CUipcMemHandle> {
    gpu::prepare(pointer)?;
    let mut handle = sys::CUipcMemHandle([0; 64]);
    // SAFETY: the allocation keeps its context, and the result goes to a writable variable.
    unsafe { sys::enter(pointer.context, || sys::cuIpcGetMemHandle(&mut handle, pointer.start)) }
        .map_err(error)?;
    Ok(handle)
}

pub(super) fn import(export: &Export, ordinal: u16) -> Result<Import> {
    let Handle(ipc, process) = zerocopy::transmute!(export.handle);
    let (start, mapping) = if lock(&EXPORTS).process == Some(process) {
        // The driver does not open a process's own handles.
        let is_it =
            |it: Pointer| it.id == export.id && it.contains(export.start, export.len as usize);
        Pointer::at(export.start).filter(|&it| is_it(it)).ok_or_else(freed)?;
        (export.start, None)
    } else {
        let mapping = find_or_open(export, (ipc, process), ordinal)?;
        (mapping.start, Some(mapping as _))
    };
    // SAFETY: the driver has confirmed the length of the memory at `start`.
    Ok(unsafe { Import::new(export, ordinal, ptr::without_provenance(start as usize), mapping) })
}

fn freed() -> Error {
    Error::new(Status::InvalidAddr, "the peer's GPU memory is not as its handle says; it was freed")
}

fn find_or_open(
    export: &Export,
    (ipc, process): ([u8; 64], ProcessToken),
    ordinal: u16,
) -> Result<Arc<Mapping>> {
    let key = (process, export.id, ordinal);
    let known = lock(&IMPORTS).open.get_mut(&key).map(|entry| {
        entry.last_used = Instant::now();
        (entry.mapping.clone(), entry.export.len)
    });
    if let Some((mapping, len)) = known.filter(|(mapping, _)| mapping.gpu.is_intact()) {
        return (len == export.len).then_some(mapping).ok_or_else(freed);
    }
    // What its owner had at these addresses before has been freed.
    let new = export.addresses();
    close_where(|&(owner, id, _), entry| {
        let old = entry.export.addresses();
        owner == process && id != export.id && old.start < new.end && new.start < old.end
    });
    let open = || Mapping::open(ipc, export.len, ordinal);
    let opened = Arc::new(open().or_else(|_| {
        // The driver may refuse these addresses until another thread has closed their old handle.
        drop(CLOSING.write());
        open()
    })?);
    let mut imports = lock(&IMPORTS);
    if !imports.has_closer {
        spawn_without_signals("rucx-cuda-ipc", close_idle)?;
        imports.has_closer = true;
    }
    // Another thread may have opened it meanwhile. Its mapping stays, since a user that was left with
    // the last reference would have to close it, and might not be able to wait for that.
    let is_usable = |entry: &&Entry| entry.export == *export && entry.mapping.gpu.is_intact();
    let mapping =
        imports.open.get(&key).filter(is_usable).map_or(&opened, |it| &it.mapping).clone();
    let entry = Entry { mapping: mapping.clone(), export: *export, last_used: Instant::now() };
    let replaced = imports.open.insert(key, entry);
    drop(imports);
    drop((replaced, opened));
    Ok(mapping)
}

/// Takes entries out of the cache, which closes those that nothing else holds.
fn close_where(is_unwanted: impl FnMut(&Key, &mut Entry) -> bool) {
    let _closing = CLOSING.read();
    let unwanted = Vec::from_iter(lock(&IMPORTS).open.extract_if(is_unwanted));
    drop(unwanted);
}

/// Closes the handles that only the cache has held for a while.
fn close_idle() {
    loop {
        std::thread::sleep(MAX_IDLE / 2);
        let now = Instant::now();
        close_where(|_, entry| {
            if Arc::strong_count(&entry.mapping) > 1 {
                entry.last_used = now;
            }
            now.duration_since(entry.last_used) >= MAX_IDLE
        });
        let mut imports = lock(&IMPORTS);
        if imports.open.is_empty() {
            return imports.has_closer = false;
        }
    }
}

impl Mapping {
    fn open(ipc: [u8; 64], len: u64, ordinal: u16) -> Result<Self> {
        let (gpu, handle, mut start) = (Gpu::get(ordinal)?, sys::CUipcMemHandle(ipc), 0);
        // SAFETY: the driver checks the handle, and the result goes to a writable variable.
        gpu.enter(|| unsafe {
            sys::cuIpcOpenMemHandle_v2(&mut start, handle, sys::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
        })?;
        let mapping = Self { gpu, start };
        let is_whole = Pointer::at(start).is_some_and(|it| it.contains(start, len as usize));
        is_whole.then_some(mapping).ok_or_else(freed)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this value opened it, and each copy from it has held a clone.
        self.gpu.release("an IPC handle", || unsafe { sys::cuIpcCloseMemHandle(self.start) });
    }
}
