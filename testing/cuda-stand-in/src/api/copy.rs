//! Copies and memsets, which block only where "API synchronization behavior" promises it.

use std::ffi::c_uint;
use std::sync::MutexGuard;

use crate::backing::Bytes;
use crate::driver::{Driver, finish, lock};
use crate::error::{Error, Result};
use crate::handle::Handle;
use crate::queue::{Action, Operand};

const CTX_SYNC_MEMOPS: c_uint = 0x80;
const LEGACY_STREAM: Handle = 0;

/// A range that starts in an allocation must end in it. Any other is pageable memory.
pub(super) fn operand(driver: &Driver, address: u64, len: usize) -> Result<Operand> {
    let len = len as u64;
    let Some(found) = driver.memory.find(address) else {
        if driver.memory.is_device_address(address) {
            let what = format!("the device memory at {address:#x} was freed or never allocated");
            return Err(Error::InvalidValue.undefined(what));
        }
        Error::InvalidValue.unless(address != 0)?;
        // SAFETY: the program keeps its memory until the work is done.
        let bytes = unsafe { Bytes::new(address, len) };
        return Ok(Operand { bytes, allocation: None, is_host: true, sync_memops: false });
    };
    // SAFETY: `Driver::release` removes no allocation that queued work uses.
    let bytes = unsafe { found.bytes(address, len) }.ok_or(Error::InvalidValue)?;
    let (is_host, sync_memops) = (found.is_host(), found.sync_memops);
    Ok(Operand { bytes, allocation: Some(found.id), is_host, sync_memops })
}

fn syncs_memops(driver: &mut Driver) -> Result<bool> {
    let owner = driver.current()?;
    Ok(driver.context(owner).flags & CTX_SYNC_MEMOPS != 0)
}

fn submit(
    mut driver: MutexGuard<'static, Driver>,
    stream: Handle,
    action: Action,
    blocks: bool,
) -> Result<MutexGuard<'static, Driver>> {
    let (context, ticket) = (driver.current()?.context, driver.enqueue(stream, None, action)?);
    if blocks { finish(driver, context, &[ticket]) } else { Ok(driver) }
}

/// A call without a stream is a synchronous one. `on_host` is what the function's name says of the
/// destination and the source.
fn copy(
    to: u64,
    from: u64,
    len: usize,
    stream: Option<Handle>,
    on_host: Option<[bool; 2]>,
) -> Result {
    let mut driver = lock()?;
    let context_syncs = syncs_memops(&mut driver)?;
    if len == 0 {
        return Ok(());
    }
    let (destination, source) = (operand(&driver, to, len)?, operand(&driver, from, len)?);
    if let Some([to_host, from_host]) = on_host {
        Error::InvalidValue.unless(to_host || destination.allocation.is_some())?;
        Error::InvalidValue.unless(from_host || source.allocation.is_some())?;
    }
    let action = Action::Copy { destination, source };
    if let Some(stream) = stream {
        return submit(driver, stream, action, destination.is_host && source.is_host).map(drop);
    }
    let blocks = context_syncs || destination.sync_memops || source.sync_memops;
    if blocks || destination.is_host || source.allocation.is_some() {
        let blocks = blocks || destination.is_host || source.is_host;
        return submit(driver, LEGACY_STREAM, action, blocks).map(drop);
    }
    // From pageable memory, the call waits for the stream and returns once the bytes are staged.
    let driver = submit(driver, LEGACY_STREAM, Action::Marker, true)?;
    let (destination, staged) = (operand(&driver, to, len)?, source.bytes.read());
    submit(driver, LEGACY_STREAM, Action::Write { destination, staged }, false).map(drop)
}

fn fill(address: u64, value: u8, len: usize, stream: Option<Handle>) -> Result {
    let mut driver = lock()?;
    let context_syncs = syncs_memops(&mut driver)?;
    if len == 0 {
        return Ok(());
    }
    let destination = operand(&driver, address, len)?;
    Error::InvalidValue.unless(destination.allocation.is_some())?;
    let blocks =
        stream.is_none() && (context_syncs || destination.sync_memops || destination.is_host);
    let action = Action::Fill { destination, value };
    submit(driver, stream.unwrap_or(LEGACY_STREAM), action, blocks).map(drop)
}

export! {
    fn cuMemcpy(destination: u64, source: u64, len: usize) {
        copy(destination, source, len, None, None)
    }

    fn cuMemcpyAsync(destination: u64, source: u64, len: usize, stream: Handle) {
        copy(destination, source, len, Some(stream), None)
    }

    fn cuMemcpyDtoD_v2(destination: u64, source: u64, len: usize) {
        copy(destination, source, len, None, Some([false, false]))
    }

    fn cuMemcpyHtoD_v2(destination: u64, source: u64, len: usize) {
        copy(destination, source, len, None, Some([false, true]))
    }

    fn cuMemcpyDtoH_v2(destination: u64, source: u64, len: usize) {
        copy(destination, source, len, None, Some([true, false]))
    }

    fn cuMemsetD8_v2(destination: u64, value: u8, len: usize) {
        fill(destination, value, len, None)
    }

    fn cuMemsetD8Async(destination: u64, value: u8, len: usize, stream: Handle) {
        fill(destination, value, len, Some(stream))
    }
}
