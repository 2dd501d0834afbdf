//! Allocating, registering and freeing.

use std::ffi::{c_int, c_uint};

use super::Out;
use crate::backing;
use crate::driver::{finish, lock};
use crate::error::{Error, Result};
use crate::handle::Handle;
use crate::memory::{CAPACITY, Kind};
use crate::queue::Action;

const PORTABLE: c_uint = 1;
const DMA_BUF_FD: c_int = 1;

fn allocate_mapped(pointer: Out<u64>, len: usize, kind: Kind) -> Result {
    let mut driver = lock()?;
    let owner = driver.current()?;
    pointer.set(0)?;
    pointer.set(driver.memory.allocate_mapped(len as u64, owner, kind)?)
}

export! {
    fn cuMemAlloc_v2(pointer: Out<u64>, len: usize) {
        let mut driver = lock()?;
        let owner = driver.current()?;
        pointer.set(0)?;
        pointer.set(driver.memory.allocate(len as u64, owner, |offset| Kind::Device { offset })?)
    }

    fn cuMemAllocAsync(pointer: Out<u64>, len: usize, stream: Handle) {
        let mut driver = lock()?;
        let owner = driver.current()?;
        pointer.set(0)?;
        driver.enqueue(stream, None, Action::Marker)?;
        pointer.set(driver.memory.allocate(len as u64, owner, |offset| Kind::Pool { offset })?)
    }

    fn cuMemAllocManaged(pointer: Out<u64>, len: usize, flags: c_uint) {
        Error::InvalidValue.unless(matches!(flags, 1 | 2))?;
        allocate_mapped(pointer, len, Kind::Managed)
    }

    fn cuMemHostAlloc(pointer: Out<u64>, len: usize, flags: c_uint) {
        Error::InvalidValue.unless(flags < 8)?;
        allocate_mapped(pointer, len, Kind::Pinned)
    }

    fn cuMemFree_v2(pointer: u64) {
        let mut driver = lock()?;
        driver.current()?;
        let found = driver.memory.starting_at(pointer).ok_or(Error::InvalidValue)?;
        match found.kind {
            // The documentation exempts only this kind from the implicit synchronisation.
            Kind::Pool { .. } => {}
            Kind::Device { .. } | Kind::Managed => {
                let context = found.owner.context;
                let work = driver.queue.select(|owner, _| owner.context == context);
                driver = finish(driver, context, &work)?;
            }
            _ => return Err(Error::InvalidValue),
        }
        driver.release(pointer, "freed")
    }

    fn cuMemFreeHost(pointer: u64) {
        let mut driver = lock()?;
        driver.current()?;
        let found = driver.memory.starting_at(pointer);
        Error::InvalidValue.unless(found.is_some_and(|found| found.kind == Kind::Pinned))?;
        driver.release(pointer, "freed")
    }

    fn cuMemHostRegister_v2(pointer: u64, len: usize, flags: c_uint) {
        let (mut driver, len) = (lock()?, len as u64);
        let owner = driver.current()?;
        Error::InvalidValue.unless(len > 0 && flags < 16 && backing::is_mapped(pointer, len))?;
        Error::InvalidValue.unless(!driver.memory.is_device_address(pointer))?;
        Error::HostMemoryAlreadyRegistered.unless(!driver.memory.overlaps(pointer, len))?;
        driver.memory.register(pointer, len, owner, flags & PORTABLE != 0);
        Ok(())
    }

    fn cuMemHostUnregister(pointer: u64) {
        let mut driver = lock()?;
        driver.current()?;
        let found = driver.memory.starting_at(pointer);
        let found = found.filter(|found| matches!(found.kind, Kind::Registered { .. }));
        let len = found.ok_or(Error::HostMemoryNotRegistered)?.len;
        driver.release(pointer, "unregistered")?;
        if backing::is_mapped(pointer, len) {
            return Ok(());
        }
        let what = format!("the memory at {pointer:#x} was unmapped while registered");
        Err(Error::IllegalState.undefined(what))
    }

    fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) {
        let mut driver = lock()?;
        let device = driver.current()?.device;
        free.set(driver.memory.available(device) as usize)?;
        total.set(CAPACITY as usize)
    }

    fn cuMemGetAddressRange_v2(start: Out<u64>, len: Out<usize>, pointer: u64) {
        let driver = lock()?;
        driver.current()?;
        let found = driver.memory.find(pointer).ok_or(Error::NotFound)?;
        start.set_if_wanted(found.start);
        len.set_if_wanted(found.len as usize);
        Ok(())
    }

    fn cuMemGetHandleForAddressRange(
        handle: Out<c_int>, start: u64, len: usize, kind: c_int, flags: u64
    ) {
        let (driver, len, page) = (lock()?, len as u64, backing::page_size());
        driver.current()?;
        Error::InvalidValue.unless(kind == DMA_BUF_FD && flags == 0 && len > 0)?;
        Error::InvalidValue.unless((start | len).is_multiple_of(page))?;
        // The range may be an allocation's, widened to whole pages.
        let covered = driver.memory.iter().any(|it| {
            let end = (it.start + it.len).next_multiple_of(page);
            matches!(it.kind, Kind::Device { .. })
                && it.start - it.start % page <= start
                && start.saturating_add(len) <= end
        });
        Error::InvalidValue.unless(covered)?;
        handle.set(-1)?;
        handle.set(backing::descriptor(len).map_err(|_| Error::OperatingSystem)?)
    }
}
