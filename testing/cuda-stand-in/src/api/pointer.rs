//! What a pointer points at. These calls need no current context.

use std::ffi::{c_int, c_uint, c_void};

use super::Out;
use crate::driver::{describe, lock};
use crate::error::{Error, Result};
use crate::memory::{Allocation, Kind};

const CONTEXT: c_int = 1;
const MEMORY_TYPE: c_int = 2;
const DEVICE_POINTER: c_int = 3;
const HOST_POINTER: c_int = 4;
const SYNC_MEMOPS: c_int = 6;
const BUFFER_ID: c_int = 7;
const IS_MANAGED: c_int = 8;
const DEVICE_ORDINAL: c_int = 9;
const IS_LEGACY_CUDA_IPC_CAPABLE: c_int = 10;
const RANGE_START_ADDR: c_int = 11;
const RANGE_SIZE: c_int = 12;
const MAPPED: c_int = 13;

/// Every attribute of memory that the driver does not know is zero.
fn answer(out: *mut c_void, attribute: c_int, found: Option<&Allocation>, pointer: u64) -> Result {
    let wide = |of: &dyn Fn(&Allocation) -> u64| Out(out.cast()).set(found.map_or(0, of));
    let narrow = |of: fn(&Allocation) -> c_uint| Out(out.cast()).set(found.map_or(0, of));
    match attribute {
        CONTEXT => wide(&|it| match it.kind {
            Kind::Pool { .. } => 0,
            _ => it.owner.context as u64,
        }),
        MEMORY_TYPE => narrow(|it| if it.is_host() { 1 } else { 2 }),
        DEVICE_POINTER => wide(&|_| pointer),
        HOST_POINTER => wide(&|it| pointer * u64::from(it.is_host() || it.kind == Kind::Managed)),
        SYNC_MEMOPS => narrow(|it| it.sync_memops.into()),
        BUFFER_ID => wide(&|it| it.id),
        IS_MANAGED => narrow(|it| (it.kind == Kind::Managed).into()),
        DEVICE_ORDINAL => narrow(|it| it.owner.device as c_uint),
        IS_LEGACY_CUDA_IPC_CAPABLE => narrow(|it| matches!(it.kind, Kind::Device { .. }).into()),
        RANGE_START_ADDR => wide(&|it| it.start),
        RANGE_SIZE => wide(&|it| it.len),
        MAPPED => narrow(|_| 1),
        _ => Err(Error::InvalidValue),
    }
}

export! {
    fn cuPointerGetAttributes(
        count: c_uint, attributes: *const c_int, answers: *const *mut c_void, pointer: u64
    ) {
        let found = describe(pointer)?;
        Error::InvalidValue.unless(count > 0 && !attributes.is_null() && !answers.is_null())?;
        (0..count as usize).try_for_each(|index| {
            // SAFETY: the caller passes two arrays of `count` elements.
            let (out, attribute) = unsafe { (*answers.add(index), *attributes.add(index)) };
            answer(out, attribute, found.as_ref(), pointer)
        })
    }

    fn cuPointerGetAttribute(out: *mut c_void, attribute: c_int, pointer: u64) {
        answer(out, attribute, Some(&describe(pointer)?.ok_or(Error::InvalidValue)?), pointer)
    }

    fn cuPointerSetAttribute(value: *const c_uint, attribute: c_int, pointer: u64) {
        let mut driver = lock()?;
        Error::InvalidValue.unless(attribute == SYNC_MEMOPS && !value.is_null())?;
        let found = driver.memory.find_mut(pointer).ok_or(Error::InvalidValue)?;
        // The documentation does not define the attribute for memory without a context.
        Error::NotSupported.unless(!matches!(found.kind, Kind::Pool { .. }))?;
        // SAFETY: the caller passes the address of the value.
        found.sync_memops = unsafe { value.read_unaligned() } != 0;
        Ok(())
    }
}
