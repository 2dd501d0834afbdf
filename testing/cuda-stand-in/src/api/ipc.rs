//! Handles to device memory, for other processes.

use std::ffi::c_uint;

use super::Out;
use crate::backing::Export;
use crate::driver::lock;
use crate::error::Error;
use crate::memory::{Kind, Owner};

const LAZY_ENABLE_PEER_ACCESS: c_uint = 1;

/// The 64 bytes of a `CUipcMemHandle`.
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
struct IpcHandle([u64; 8]);

impl IpcHandle {
    fn new(Export { pid, fd, inode, offset, len }: Export, gpu: u8) -> Self {
        let fields = [pid, fd, inode, offset, len, gpu.into()];
        let sum =
            fields.iter().fold(1, |sum: u64, field| (sum ^ field).wrapping_mul(0x0100_0000_01b3));
        Self([pid, fd, inode, offset, len, gpu.into(), 0, sum])
    }

    /// The memory and its GPU among the host's, unless the bytes are not a handle's.
    fn parse(self) -> Option<(Export, u8)> {
        let [pid, fd, inode, offset, len, gpu, ..] = self.0;
        let (export, gpu) = (Export { pid, fd, inode, offset, len }, gpu as u8);
        (Self::new(export, gpu) == self).then_some((export, gpu))
    }
}

export! {
    fn cuIpcGetMemHandle(handle: Out<IpcHandle>, pointer: u64) {
        let driver = lock()?;
        let current = driver.current()?;
        let found = driver.memory.starting_at(pointer).ok_or(Error::InvalidValue)?;
        let Kind::Device { offset } = found.kind else { return Err(Error::InvalidValue) };
        Error::InvalidContext.unless(found.owner.context == current.context)?;
        let export = driver.memory.store.export(offset, found.len).map_err(|_| Error::MapFailed)?;
        handle.set(IpcHandle::new(export, driver.settings.visible[current.device]))
    }

    fn cuIpcOpenMemHandle_v2(pointer: Out<u64>, handle: IpcHandle, flags: c_uint) {
        let mut driver = lock()?;
        let current = driver.current()?;
        Error::InvalidValue.unless(flags == LAZY_ENABLE_PEER_ACCESS)?;
        pointer.set(0)?;
        let (export, gpu) = handle.parse().ok_or(Error::InvalidValue)?;
        Error::InvalidContext.unless(!driver.memory.store.owns(&export))?;
        let device = driver.settings.visible.iter().position(|&visible| visible == gpu);
        let device = device.filter(|&it| it == current.device || !driver.settings.no_peer_access);
        let device = device.ok_or(Error::PeerAccessUnsupported)?;

        let mut opened = None;
        for other in driver.memory.iter() {
            let Kind::Imported { export: earlier, .. } = other.kind else { continue };
            if other.owner.context == current.context {
                opened = opened.or((earlier == export).then_some(other.start));
            } else if earlier.inode == export.inode && other.owner.device == device {
                // Of each GPU, one context may open what another process exports from one GPU.
                let context = driver.contexts.get(&other.owner.context);
                Error::AlreadyMapped.unless(context.is_none_or(|it| it.device != current.device))?;
            }
        }
        if let Some(opened) = opened.and_then(|start| driver.memory.find_mut(start))
            && let Kind::Imported { references, .. } = &mut opened.kind
        {
            *references += 1;
            return pointer.set(opened.start);
        }
        pointer.set(driver.memory.import(export, Owner { device, ..current })?)
    }

    fn cuIpcCloseMemHandle(pointer: u64) {
        let mut driver = lock()?;
        let current = driver.current()?;
        let found = driver.memory.find_mut(pointer).filter(|found| found.start == pointer);
        let found = found.ok_or(Error::InvalidValue)?;
        let Kind::Imported { references, .. } = &mut found.kind else {
            return Err(Error::InvalidValue);
        };
        Error::InvalidContext.unless(found.owner.context == current.context)?;
        if *references == 1 {
            return driver.release(pointer, "closed");
        }
        *references -= 1;
        Ok(())
    }
}
