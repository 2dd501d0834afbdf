//! Streams and events. Adding work needs the stream's context to be current; asking about it does not.

use std::ffi::c_uint;
use std::mem;

use super::Out;
use super::copy::operand;
use crate::driver::{Driver, Event, Progress, finish, lock};
use crate::error::{Error, Result};
use crate::handle::Handle;
use crate::memory::Kind;
use crate::queue::{Action, Ticket};

const NON_BLOCKING: c_uint = 1;

/// Only every second query runs queued work, so a program that queries once never sees it finish.
fn query(driver: &mut Driver, context: Handle, work: &[Ticket], queried: bool) -> Result {
    let is_done =
        if queried { driver.run(work) } else { work.iter().all(|&it| driver.queue.is_done(it)) };
    driver.queue.check(context)?;
    Error::NotReady.unless(is_done)
}

export! {
    fn cuStreamCreate(stream: Out<Handle>, flags: c_uint) {
        let mut driver = lock()?;
        let context = driver.current()?.context;
        Error::InvalidValue.unless(flags <= NON_BLOCKING)?;
        stream.set(driver.create_stream(context, flags != NON_BLOCKING))
    }

    fn cuStreamDestroy_v2(stream: Handle) {
        lock()?.streams.destroy(stream)
    }

    fn cuStreamGetCtx(stream: Handle, context: Out<Handle>) {
        context.set(lock()?.stream(stream)?.1.context)
    }

    fn cuStreamIsCapturing(stream: Handle, status: Out<c_uint>) {
        // The stand-in has no call that begins a capture.
        lock()?.stream(stream)?;
        status.set(0)
    }

    fn cuStreamQuery(stream: Handle) {
        let mut driver = lock()?;
        let (stream, owner) = driver.stream(stream)?;
        let queried = mem::take(&mut driver.streams.get(stream)?.progress.queried);
        let work = driver.tails(stream, owner);
        let result = query(&mut driver, owner.context, &work, queried);
        driver.streams.get(stream)?.progress.queried = !queried && result.is_err();
        result
    }

    fn cuStreamSynchronize(stream: Handle) {
        let mut driver = lock()?;
        let (stream, owner) = driver.stream(stream)?;
        driver.streams.get(stream)?.progress.queried = false;
        let work = driver.tails(stream, owner);
        finish(driver, owner.context, &work).map(drop)
    }

    fn cuStreamWaitEvent(stream: Handle, event: Handle, flags: c_uint) {
        let mut driver = lock()?;
        Error::InvalidValue.unless(flags == 0)?;
        let recorded = driver.events.get(event)?.progress.last;
        driver.enqueue(stream, Some(recorded), Action::Marker).map(drop)
    }

    fn cuStreamWaitValue32_v2(stream: Handle, word: u64, value: u32, flags: c_uint) {
        let mut driver = lock()?;
        let current = driver.current()?;
        let holds: fn(u32, u32) -> bool = match flags {
            0 => |word, value| word.wrapping_sub(value).cast_signed() >= 0,
            1 => |word, value| word == value,
            2 => |word, value| word & value != 0,
            3 => |word, value| !(word | value) != 0,
            _ => return Err(Error::InvalidValue),
        };
        let found = driver.memory.find(word).filter(|found| found.is_reachable_from(current));
        let is_usable = found.is_some_and(|found| found.kind != Kind::Managed);
        Error::InvalidValue.unless(is_usable && word.is_multiple_of(4))?;
        let word = operand(&driver, word, 4)?;
        driver.enqueue(stream, None, Action::Wait { word, value, holds }).map(drop)
    }

    fn cuEventCreate(event: Out<Handle>, flags: c_uint) {
        let mut driver = lock()?;
        let (context, handle) = (driver.current()?.context, driver.new_handle());
        Error::InvalidValue.unless(flags < 8)?;
        event.set(handle)?;
        driver.events.live.insert(handle, Event { context, progress: Progress::default() });
        Ok(())
    }

    fn cuEventDestroy_v2(event: Handle) {
        lock()?.events.destroy(event)
    }

    fn cuEventRecord(event: Handle, stream: Handle) {
        let mut driver = lock()?;
        let context = driver.current()?.context;
        Error::InvalidHandle.unless(driver.events.get(event)?.context == context)?;
        let last = driver.enqueue(stream, None, Action::Marker)?;
        driver.events.get(event)?.progress = Progress { last, queried: false };
        Ok(())
    }

    fn cuEventQuery(event: Handle) {
        let mut driver = lock()?;
        let Event { context, progress } = driver.events.get(event)?;
        let (context, last) = (*context, progress.last);
        let queried = mem::replace(&mut progress.queried, true);
        query(&mut driver, context, &[last], queried)
    }

    fn cuEventSynchronize(event: Handle) {
        let mut driver = lock()?;
        let &mut Event { context, progress: Progress { last, .. } } = driver.events.get(event)?;
        finish(driver, context, &[last]).map(drop)
    }
}
