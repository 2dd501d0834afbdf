//! Contexts, and each thread's stack of them.

use std::ffi::{c_int, c_uint};

use super::Out;
use crate::driver::{finish, lock};
use crate::error::{Error, Result};
use crate::handle::Handle;
use crate::thread;

const ALL_FLAGS: c_uint = 0xff;

fn check_exists(context: Handle) -> Result {
    let exists = lock()?.contexts.contains_key(&context);
    Error::InvalidContext.unless(context != 0)?;
    if exists {
        return Ok(());
    }
    let what = format!("the context {context:#x} was destroyed or never made");
    Err(Error::InvalidContext.undefined(what))
}

export! {
    fn cuDevicePrimaryCtxRetain(context: Out<Handle>, device: c_int) {
        let mut driver = lock()?;
        let device = driver.device(device)?;
        let handle = driver.primaries[device].context;
        context.set(handle)?;
        driver.primaries[device].references += 1;
        if !driver.contexts.contains_key(&handle) {
            driver.create_context(handle, device, 0);
        }
        Ok(())
    }

    fn cuDevicePrimaryCtxRelease_v2(device: c_int) {
        let mut driver = lock()?;
        let device = driver.device(device)?;
        let primary = &mut driver.primaries[device];
        primary.references = primary.references.checked_sub(1).ok_or(Error::InvalidContext)?;
        if let (0, context) = (primary.references, primary.context)
            && driver.contexts.contains_key(&context)
        {
            driver.destroy_context(context);
        }
        Ok(())
    }

    fn cuDevicePrimaryCtxReset_v2(device: c_int) {
        let mut driver = lock()?;
        let context = driver.primaries[driver.device(device)?].context;
        if driver.contexts.contains_key(&context) {
            driver.destroy_context(context);
        }
        Ok(())
    }

    fn cuDevicePrimaryCtxGetState(device: c_int, flags: Out<c_uint>, active: Out<c_int>) {
        let driver = lock()?;
        let context = driver.contexts.get(&driver.primaries[driver.device(device)?].context);
        flags.set(context.map_or(0, |context| context.flags))?;
        active.set(context.is_some().into())
    }

    fn cuCtxCreate_v2(context: Out<Handle>, flags: c_uint, device: c_int) {
        let mut driver = lock()?;
        let (device, handle) = (driver.device(device)?, driver.new_handle());
        Error::InvalidValue.unless(flags & !ALL_FLAGS == 0)?;
        context.set(handle)?;
        thread::push(handle)?;
        driver.create_context(handle, device, flags);
        Ok(())
    }

    fn cuCtxDestroy_v2(context: Handle) {
        check_exists(context)?;
        let mut driver = lock()?;
        Error::InvalidContext.unless(driver.primaries.iter().all(|it| it.context != context))?;
        driver.destroy_context(context);
        if thread::current() == Some(context) {
            thread::pop();
        }
        Ok(())
    }

    fn cuCtxPushCurrent_v2(context: Handle) {
        check_exists(context)?;
        thread::push(context)
    }

    fn cuCtxPopCurrent_v2(context: Out<Handle>) {
        drop(lock()?);
        context.set_if_wanted(thread::pop().ok_or(Error::InvalidContext)?);
        Ok(())
    }

    fn cuCtxSetCurrent(context: Handle) {
        if context == 0 {
            drop(lock()?);
            thread::pop();
            return Ok(());
        }
        check_exists(context)?;
        thread::pop();
        thread::push(context)
    }

    fn cuCtxGetCurrent(context: Out<Handle>) {
        drop(lock()?);
        context.set(thread::current().unwrap_or(0))
    }

    fn cuCtxGetDevice(device: Out<c_int>) {
        device.set(lock()?.current()?.device as c_int)
    }

    fn cuCtxGetFlags(flags: Out<c_uint>) {
        let mut driver = lock()?;
        let owner = driver.current()?;
        flags.set(driver.context(owner).flags)
    }

    fn cuCtxSetFlags(flags: c_uint) {
        let mut driver = lock()?;
        Error::NotSupported.unless(!driver.settings.old_driver)?;
        Error::InvalidValue.unless(flags & !ALL_FLAGS == 0)?;
        let owner = driver.current()?;
        driver.context(owner).flags = flags;
        Ok(())
    }

    fn cuCtxSynchronize() {
        let driver = lock()?;
        let context = driver.current()?.context;
        let work = driver.queue.select(|owner, _| owner.context == context);
        finish(driver, context, &work).map(drop)
    }

    fn cuThreadExchangeStreamCaptureMode(mode: *mut c_int) {
        drop(lock()?);
        // SAFETY: the caller passes null or a variable.
        let mode = unsafe { mode.as_mut() }.filter(|mode| (0..=2).contains(*mode));
        let mode = mode.ok_or(Error::InvalidValue)?;
        *mode = thread::CAPTURE_MODE.replace(*mode);
        Ok(())
    }
}
