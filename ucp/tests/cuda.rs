//! The CUDA back end by itself. `RUCX_TEST_DEVICE=cuda` runs the other tests of device memory on it.
#![allow(unsafe_code, reason = "these tests call the driver")]

use std::num::NonZeroUsize;
use std::ptr;
use std::sync::Arc;

use rucx_sys::cuda::{self as sys, CUcontext};
use rucx_testkit::{Process, pattern, skip};
use rucx_ucp::device::{Cuda, Device, DeviceBuffer, Placement};
use rucx_ucp::{MemoryKind, Status};

/// Gives the back end and the number of GPUs, or skips the test.
macro_rules! require_gpu {
    () => {
        match Cuda::new() {
            Ok(cuda) => (cuda.count() as u16, Arc::new(cuda) as Arc<dyn Device>),
            Err(error) => skip!(hardware: error, "an NVIDIA GPU"),
        }
    };
}

fn current_context() -> CUcontext {
    let mut context = ptr::null_mut();
    // SAFETY: the driver has been initialised, and the variable is writable.
    unsafe { sys::cuCtxGetCurrent(&mut context) }.unwrap();
    context
}

#[test]
fn no_driver_or_no_visible_gpu_is_an_error_that_says_which() {
    let hidden = Process::new().env("CUDA_VISIBLE_DEVICES", "");
    let child = hidden.spawn((), |_, ()| {
        let error = Cuda::new().unwrap_err();
        let cause = if Cuda::has_driver() { "cuInit" } else { "no CUDA driver" };
        assert!(error.status() == Status::NoDevice && error.cause().contains(cause), "{error}");
    });
    child.join();
}

#[test]
fn bytes_survive_a_visit_to_every_gpu() {
    let (count, cuda) = require_gpu!();
    for ordinal in 0..count {
        for len in [0, 1, 4097, (5 << 20) + 3] {
            let buffer = DeviceBuffer::from_slice(&cuda, ordinal, &pattern::bytes(1, len)).unwrap();
            assert_eq!(buffer.len(), len);
            pattern::check(&buffer.to_vec().unwrap(), 1);
        }
    }
}

#[test]
fn the_kind_of_any_address_is_known_on_any_thread() {
    let (count, cuda) = require_gpu!();
    let buffer = DeviceBuffer::from_slice(&cuda, count - 1, &[0; 100]).unwrap();
    let len = NonZeroUsize::new(100).unwrap();
    let staging = cuda.allocate(len, Placement::Staging).unwrap();
    let (start, heap) = (buffer.span().as_ptr().addr(), Box::new(0_u8));
    let addresses = [start, start + 99, staging.addr().get(), (&raw const *heap).addr(), 0];
    let kinds = || addresses.map(|address| cuda.kind_of(ptr::without_provenance(address)));
    let (gpu, host) = (MemoryKind::Device(count - 1), MemoryKind::Host);
    assert_eq!(kinds(), [gpu, gpu, host, host, host]);
    assert_eq!(std::thread::scope(|scope| scope.spawn(kinds).join().unwrap()), kinds());
    // SAFETY: it was allocated above, and nothing uses it.
    unsafe { cuda.free(staging, len, Placement::Staging) };
}

#[test]
fn a_missing_gpu_and_too_much_memory_are_errors_that_do_no_harm() {
    let (count, cuda) = require_gpu!();
    let error = DeviceBuffer::from_slice(&cuda, count, b"x").unwrap_err();
    let cause = format!("there is no GPU {count}: this machine has {count}");
    assert_eq!((error.status(), error.cause()), (Status::NoDevice, &*cause));
    assert!(cuda.open_queue(u16::MAX).is_err_and(|error| error.status() == Status::NoDevice));
    let error = cuda.allocate(NonZeroUsize::new(1 << 44).unwrap(), Placement::Device(0));
    assert_eq!(error.unwrap_err().status(), Status::NoMemory);
    assert_eq!(DeviceBuffer::from_slice(&cuda, 0, b"x").unwrap().to_vec().unwrap(), b"x");
}

#[test]
fn the_callers_context_is_left_alone() {
    let (_, cuda) = require_gpu!();
    let exercise = || {
        let before = current_context();
        DeviceBuffer::from_slice(&cuda, 0, &[7; 64]).unwrap().to_vec().unwrap();
        assert_eq!(current_context(), before);
        cuda.allocate(NonZeroUsize::new(1 << 44).unwrap(), Placement::Device(0)).unwrap_err();
        assert_eq!(current_context(), before);
    };
    assert!(current_context().is_null());
    exercise();
    let (mut device, mut own) = (0, ptr::null_mut());
    // SAFETY: the results go to writable variables, and the context may have no parameters.
    unsafe {
        sys::cuDeviceGet(&mut device, 0).unwrap();
        sys::cuCtxCreate_v2(&mut own, 0, device).unwrap();
    }
    assert_eq!(current_context(), own);
    exercise();
    // SAFETY: the context is this test's own.
    unsafe { sys::cuCtxDestroy_v2(own) }.unwrap();
}

#[test]
fn memory_is_freed_and_outlives_other_users_of_the_gpu() {
    let (_, cuda) = require_gpu!();
    let buffer = DeviceBuffer::from_slice(&cuda, 0, b"kept").unwrap();
    let (_, other) = require_gpu!();
    drop(DeviceBuffer::from_slice(&other, 0, b"gone").unwrap());
    drop(other);
    assert_eq!(buffer.to_vec().unwrap(), b"kept");
    // A terabyte in all, which is more than any GPU has.
    let len = NonZeroUsize::new(1 << 30).unwrap();
    for _ in 0..1024 {
        let start = cuda.allocate(len, Placement::Device(0)).unwrap();
        // SAFETY: it was just allocated.
        unsafe { cuda.free(start, len, Placement::Device(0)) };
    }
}
