//! Where the bytes are: mappings, and the one memfd that holds a process's device memory.
//!
//! Each allocation has its own range of the file. An importer opens the file through `/proc`. Locks
//! on the range's first two bytes say that it is still exported, and that an importer has it open.
//! The kernel drops them when a process dies.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_short};
use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd};
use std::os::unix::fs::MetadataExt;
use std::{io, process, ptr};

const EXPORTED_BYTE: u64 = 0;
const IMPORTED_BYTE: u64 = 1;

pub(crate) fn page_size() -> u64 {
    // SAFETY: the call has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as u64 }
}

/// Whether every page of the range is mapped.
pub(crate) fn is_mapped(address: u64, len: u64) -> bool {
    let start = address - address % page_size();
    let len = (address - start).saturating_add(len) as usize;
    // SAFETY: with this flag the call only checks the range.
    unsafe { libc::msync(ptr::without_provenance_mut(start as usize), len, libc::MS_ASYNC) == 0 }
}

/// Pages that a forked child does not inherit.
#[derive(Debug)]
pub(crate) struct Mapping {
    pub(crate) address: u64,
    len: usize,
}

impl Mapping {
    /// Addresses that fault.
    pub(crate) fn inaccessible(len: u64) -> io::Result<Self> {
        Self::new(len, libc::PROT_NONE, None)
    }

    pub(crate) fn anonymous(len: u64) -> io::Result<Self> {
        Self::new(len, libc::PROT_READ | libc::PROT_WRITE, None)
    }

    fn of_file(file: &File, offset: u64, len: u64) -> io::Result<Self> {
        Self::new(len, libc::PROT_READ | libc::PROT_WRITE, Some((file, offset)))
    }

    fn new(len: u64, protection: c_int, file: Option<(&File, u64)>) -> io::Result<Self> {
        let (flags, fd, offset) = match file {
            Some((file, offset)) => (libc::MAP_SHARED, file.as_raw_fd(), offset as libc::off_t),
            None => (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0),
        };
        let len = len as usize;
        // SAFETY: the kernel chooses unused addresses, and the advice is about those.
        unsafe {
            let start = libc::mmap(ptr::null_mut(), len, protection, flags, fd, offset);
            if start == libc::MAP_FAILED {
                return Err(io::Error::last_os_error());
            }
            libc::madvise(start, len, libc::MADV_DONTFORK);
            Ok(Self { address: start.expose_provenance() as u64, len })
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the pages are this value's own.
        unsafe { libc::munmap(ptr::with_exposed_provenance_mut(self.address as usize), self.len) };
    }
}

/// How another process finds an allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Export {
    pub(crate) pid: u64,
    pub(crate) fd: u64,
    pub(crate) inode: u64,
    pub(crate) offset: u64,
    pub(crate) len: u64,
}

impl Export {
    /// Fails if the exporter has freed the memory or is gone.
    pub(crate) fn open(&self) -> io::Result<Mapping> {
        let path = format!("/proc/{}/fd/{}", self.pid, self.fd);
        if std::fs::metadata(&path)?.ino() != self.inode {
            return Err(io::ErrorKind::NotFound.into());
        }
        let file = File::options().read(true).write(true).open(path)?;
        // The exporter unlocks and tests in the other order, so one of the two sees the other.
        lock(&file, libc::F_OFD_SETLK, libc::F_RDLCK, self.offset + IMPORTED_BYTE)?;
        if !is_locked(&file, self.offset + EXPORTED_BYTE) {
            return Err(io::ErrorKind::NotFound.into());
        }
        // The mapping keeps the open file, and so its lock.
        Mapping::of_file(&file, self.offset, self.len)
    }
}

/// The file with this process's device memory. No offset is used twice.
#[derive(Debug)]
pub(crate) struct Store {
    file: File,
    len: u64,
}

impl Store {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self { file: memfd()?, len: 0 })
    }

    /// A new range, and its offset.
    pub(crate) fn allocate(&mut self, len: u64) -> io::Result<(u64, Mapping)> {
        let offset = self.len;
        self.len += len.next_multiple_of(page_size());
        self.file.set_len(self.len)?;
        Ok((offset, Mapping::of_file(&self.file, offset, len)?))
    }

    pub(crate) fn export(&self, offset: u64, len: u64) -> io::Result<Export> {
        lock(&self.file, libc::F_OFD_SETLK, libc::F_RDLCK, offset + EXPORTED_BYTE)?;
        let (pid, fd) = (process::id().into(), self.file.as_raw_fd() as u64);
        Ok(Export { pid, fd, inode: self.file.metadata()?.ino(), offset, len })
    }

    pub(crate) fn owns(&self, export: &Export) -> bool {
        self.file.metadata().is_ok_and(|file| file.ino() == export.inode)
    }

    /// Withdraws a range's export, and frees its pages unless an importer has it open.
    pub(crate) fn try_free(&self, offset: u64, len: u64) -> bool {
        let _ = lock(&self.file, libc::F_OFD_SETLK, libc::F_UNLCK, offset + EXPORTED_BYTE);
        if is_locked(&self.file, offset + IMPORTED_BYTE) {
            return false;
        }
        let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
        let len = len.next_multiple_of(page_size());
        // SAFETY: the call takes no pointer, and nothing uses the range any more.
        unsafe { libc::fallocate(self.file.as_raw_fd(), mode, offset as _, len as _) };
        true
    }
}

/// A descriptor in the place of a dma-buf. No adapter accepts it.
pub(crate) fn descriptor(len: u64) -> io::Result<c_int> {
    let file = memfd()?;
    file.set_len(len)?;
    Ok(file.into_raw_fd())
}

fn memfd() -> io::Result<File> {
    // SAFETY: the name is a C string.
    match unsafe { libc::memfd_create(c"cuda-stand-in".as_ptr(), libc::MFD_CLOEXEC) } {
        -1 => Err(io::Error::last_os_error()),
        // SAFETY: the descriptor is new.
        fd => Ok(unsafe { File::from_raw_fd(fd) }),
    }
}

/// Whether another open file has a lock on this byte.
fn is_locked(file: &File, byte: u64) -> bool {
    lock(file, libc::F_OFD_GETLK, libc::F_WRLCK, byte).is_ok_and(|kind| kind != libc::F_UNLCK)
}

fn lock(file: &File, command: c_int, kind: c_int, byte: u64) -> io::Result<c_int> {
    let (l_type, l_whence) = (kind as c_short, libc::SEEK_SET as c_short);
    let mut lock = libc::flock { l_type, l_whence, l_start: byte as _, l_len: 1, l_pid: 0 };
    // SAFETY: both commands take a writable `flock`.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(lock.l_type.into()),
    }
}

/// Bytes that the CPU can reach. Whoever makes one vouches for them until its last use.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Bytes {
    address: usize,
    len: usize,
}

impl Bytes {
    /// # Safety
    ///
    /// The range must stay mapped for as long as the value is used, and be writable if it is written.
    pub(crate) unsafe fn new(address: u64, len: u64) -> Self {
        Self { address: address as usize, len: len as usize }
    }

    fn start(self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.address)
    }

    pub(crate) fn read(self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        // SAFETY: `new`'s caller vouched for the source, and the vector is as long.
        unsafe { ptr::copy_nonoverlapping(self.start(), bytes.as_mut_ptr(), self.len) };
        bytes
    }

    pub(crate) fn write(self, bytes: &[u8]) {
        assert_eq!(bytes.len(), self.len);
        // SAFETY: `new`'s caller vouched for the destination, and the slice is as long.
        unsafe { ptr::copy(bytes.as_ptr(), self.start(), self.len) };
    }

    pub(crate) fn copy_from(self, source: Self) {
        assert_eq!(source.len, self.len);
        // SAFETY: `new`'s callers vouched for both ranges.
        unsafe { ptr::copy(source.start(), self.start(), self.len) };
    }

    pub(crate) fn fill(self, value: u8) {
        // SAFETY: `new`'s caller vouched for the range.
        unsafe { self.start().write_bytes(value, self.len) };
    }
}
