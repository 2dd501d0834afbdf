//! The CUDA back end by itself. `RUCX_TEST_DEVICE=cuda` runs the other tests of device memory on it.
#![allow(unsafe_code, reason = "these tests call the driver")]

use std::ffi::{CStr, c_char};
use std::num::NonZeroUsize;
use std::ptr;
use std::sync::Arc;
use std::time::Instant;

use rucx_sys::cuda::{self as sys, CUcontext};
use rucx_testkit::{Process, patience, pattern, skip};
use rucx_ucp::device::{Cuda, CudaEvent, Device, DeviceBuffer, Placement};
use rucx_ucp::{
    Access, Config, Context, Endpoint, Extent, MemoryKind, RemoteKey, Span, SpanMut, Status,
};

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

/// How often this process has called `function`, if the driver is the stand-in, which counts.
fn calls(function: &CStr) -> Option<u64> {
    // SAFETY: the names are C strings, and the stand-in exports the symbol with this type.
    unsafe {
        let driver = nix::libc::dlopen(c"libcuda.so.1".as_ptr(), nix::libc::RTLD_LAZY);
        let count: Option<unsafe extern "C" fn(*const c_char) -> u64> =
            std::mem::transmute(nix::libc::dlsym(driver, c"rucx_stand_in_calls".as_ptr()));
        count.map(|count| count(function.as_ptr()))
    }
}

/// An endpoint from a new worker to itself.
fn looped(transports: &str) -> Endpoint {
    let context = Context::new(Config::default().with("TLS", transports).unwrap()).unwrap();
    let worker = context.worker().unwrap();
    worker.connect(&worker.address()).unwrap()
}

/// Connects to the process at the other end of `channel`, over `shm`.
fn meet(channel: &mut rucx_testkit::Channel) -> Endpoint {
    let context = Context::new(Config::default().with("TLS", "shm").unwrap()).unwrap();
    let worker = context.worker().unwrap();
    let address: String = channel.exchange(&worker.address().to_string());
    worker.connect(&address.parse().unwrap()).unwrap()
}

/// Makes GPU 0's context current, as the runtime does, and allocates in it.
fn allocate_as_a_program(len: usize) -> (sys::Context, u64) {
    let (context, mut start) = (sys::Context::retain(0).unwrap(), 0);
    // SAFETY: the context is retained, and the result goes to a writable variable.
    unsafe { sys::cuCtxPushCurrent_v2(context.raw()).and(sys::cuMemAlloc_v2(&mut start, len)) }
        .unwrap();
    (context, start)
}

/// # Safety
///
/// The range must be GPU 0's, and outlive the result.
unsafe fn on_gpu<'a>(start: u64, len: usize) -> SpanMut<'a> {
    // SAFETY: passed on to the caller.
    unsafe {
        SpanMut::from_raw_parts(
            ptr::without_provenance_mut(start as usize),
            len,
            MemoryKind::Device(0),
        )
    }
}

/// The bytes that arrive when `endpoint` sends `source` to its own worker.
fn echo(endpoint: &Endpoint, source: Span<'_>) -> Vec<u8> {
    let receive = endpoint.worker().recv(1, vec![0_u8; source.len()]).start();
    endpoint.send(1, source).wait(patience()).unwrap();
    let (result, bytes) = receive.wait(patience());
    result.map(|_| bytes).unwrap()
}

#[test]
fn what_a_synchronous_call_wrote_is_never_read_stale() {
    require_gpu!();
    let child = Process::new().spawn((), |_, ()| {
        const LEN: usize = 64 << 20;
        let (endpoint, (_context, start)) = (looped("self"), allocate_as_a_program(2 * LEN));
        // The first round's calls come before rucx has seen the GPU.
        for value in 1..4 {
            // SAFETY: both halves are allocated, and are never freed.
            let tail = unsafe {
                sys::cuMemsetD8_v2(start, value, LEN).unwrap();
                sys::cuMemcpyDtoD_v2(start + LEN as u64, start, LEN).unwrap();
                on_gpu(start + 2 * LEN as u64 - 64, 64).as_span()
            };
            assert_eq!(echo(&endpoint, tail), [value; 64]);
        }
    });
    child.join();
}

#[test]
fn a_send_waits_for_the_programs_stream() {
    require_gpu!();
    let child = Process::new().spawn((), |_, ()| {
        const LEN: usize = 256 << 20;
        let (endpoint, (_context, start)) = (looped("self"), allocate_as_a_program(LEN));
        let mut stream = ptr::null_mut();
        // SAFETY: the result goes to a writable variable.
        unsafe { sys::cuStreamCreate(&mut stream, sys::CU_STREAM_NON_BLOCKING) }.unwrap();
        for value in 1..4 {
            // SAFETY: the memory and the stream are never freed.
            let (event, tail) = unsafe {
                sys::cuMemsetD8Async(start, value, LEN, stream).unwrap();
                (CudaEvent::record(stream).unwrap(), on_gpu(start + LEN as u64 - 64, 64))
            };
            endpoint.send(1, tail).after(Arc::new(event)).wait(patience()).unwrap();
            let mut bytes = [0_u8; 64];
            endpoint.worker().recv(1, &mut bytes).wait(patience()).unwrap();
            assert_eq!(bytes, [value; 64]);
        }
    });
    child.join();
}

#[test]
fn many_pieces_of_any_alignment_go_as_a_batch_through_one_open_handle() {
    const LEN: usize = 4 << 20;
    let (_, cuda) = require_gpu!();
    let mut child = Process::new().spawn((), |mut parent, ()| {
        let (endpoint, cuda) =
            (meet(&mut parent), Arc::new(Cuda::new().unwrap()) as Arc<dyn Device>);
        let key = RemoteKey::from_bytes(&parent.recv::<Vec<u8>>()).unwrap();
        let (source, mut rng) = (pattern::bytes(1, LEN), rucx_testkit::Rng::with_seed(3));
        let mut gets = [1, 4, 16].map(|step| {
            let extent = |_| Extent {
                offset: (rng.usize(..(LEN - 9000) / step) * step) as u64,
                len: rng.usize(1..9000 / step) * step,
            };
            let extents = Vec::from_iter((0..1000).map(extent));
            let wanted = extents.iter().flat_map(|it| &source[it.offset as usize..][..it.len]);
            let wanted = Vec::from_iter(wanted.copied());
            let room = DeviceBuffer::from_slice(&cuda, 0, &vec![0; wanted.len()]).unwrap();
            (extents, wanted, room)
        });
        let start = Instant::now();
        for (extents, _, room) in &mut gets {
            let counts = || [c"cuMemcpyAsync", c"cuLaunchKernel"].map(|it| calls(it).unwrap_or(0));
            let before = counts();
            endpoint.get_vectored(room, &key, extents).wait(patience()).unwrap();
            let [copies, launches] = [0, 1].map(|index| counts()[index] - before[index]);
            assert!(
                matches!((copies, launches), (0, 0..=1)) || calls(c"cuLaunchKernel") == Some(0)
            );
        }
        // A handle that has been idle for a second is closed.
        let opens = calls(c"cuIpcOpenMemHandle_v2").unwrap_or(1);
        assert!((1..=1 + start.elapsed().as_secs()).contains(&opens), "{opens} handles");
        assert!(gets.iter().all(|(_, wanted, room)| room.to_vec().unwrap() == *wanted));
        parent.send(&endpoint.info().unwrap().counters.by_device_ipc);
    });
    let endpoint = meet(&mut child);
    let mut buffer = DeviceBuffer::from_slice(&cuda, 0, &pattern::bytes(1, LEN)).unwrap();
    let (context, start) = (endpoint.worker().context(), buffer.span_mut().as_mut_ptr());
    // SAFETY: the buffer outlives the region.
    let region =
        unsafe { context.expose_raw(start, LEN, MemoryKind::Device(0), Access::READ) }.unwrap();
    child.send(&region.key().to_bytes());
    assert_eq!(child.recv_while::<u64>(|| _ = endpoint.worker().progress()), 3);
}

#[test]
fn a_process_gets_no_context_for_a_peers_gpu_memory_and_reads_it_directly_into_pinned_memory() {
    const LEN: usize = 1 << 20;
    let (count, cuda) = require_gpu!();
    let mut child = Process::new().spawn(count, |mut parent, count: u16| {
        let (endpoint, mut heap) = (meet(&mut parent), vec![0_u8; LEN]);
        endpoint.recv(1, &mut heap).wait(patience()).unwrap();
        pattern::check(&heap, 1);
        // SAFETY: the result goes to a writable variable.
        let uninitialised = unsafe { sys::cuDeviceGetCount(&mut 0) }.unwrap_err();
        assert_eq!(uninitialised.code(), sys::CUDA_ERROR_NOT_INITIALIZED);

        let (_context, mut pinned) = (allocate_as_a_program(1), ptr::null_mut());
        // SAFETY: the memory is never freed, and is read only after the receive.
        unsafe {
            sys::cuMemHostAlloc(&mut pinned, LEN, 0).unwrap();
            let room = SpanMut::from_raw_parts(pinned.cast(), LEN, MemoryKind::Host);
            endpoint.recv(2, room).wait(patience()).unwrap();
            pattern::check(std::slice::from_raw_parts(pinned.cast(), LEN), 2);
        }
        assert_eq!(endpoint.info().unwrap().counters.by_device_ipc, 1);
        for ordinal in 1..count {
            let (mut flags, mut is_active) = (0, 0);
            // SAFETY: the results go to writable variables.
            unsafe { sys::cuDevicePrimaryCtxGetState(ordinal.into(), &mut flags, &mut is_active) }
                .unwrap();
            assert_eq!(is_active, 0);
        }
    });
    let endpoint = meet(&mut child);
    for tag in [1, 2] {
        let buffer = DeviceBuffer::from_slice(&cuda, 0, &pattern::bytes(tag, LEN)).unwrap();
        endpoint.send(tag, buffer).wait(patience()).unwrap();
    }
    child.join();
}

#[test]
fn memory_of_a_second_gpu_and_managed_memory_reach_another_process() {
    const LEN: usize = (1 << 20) + 1;
    let (count, cuda) = require_gpu!();
    let mut child = Process::new().spawn((), |mut parent, ()| {
        let (endpoint, cuda) =
            (meet(&mut parent), Arc::new(Cuda::new().unwrap()) as Arc<dyn Device>);
        for placement in [Placement::Device(0), Placement::Managed(0)] {
            for tag in [1, 2] {
                let mut room = DeviceBuffer::placed(&cuda, placement, LEN).unwrap();
                endpoint.recv(tag, &mut room).wait(patience()).unwrap();
                pattern::check(&room.to_vec().unwrap(), tag);
            }
        }
    });
    let endpoint = meet(&mut child);
    let last = DeviceBuffer::from_slice(&cuda, count - 1, &pattern::bytes(1, LEN)).unwrap();
    let mut managed = DeviceBuffer::placed(&cuda, Placement::Managed(0), LEN).unwrap();
    // SAFETY: the CPU may write managed memory, and nothing else uses it.
    pattern::fill(
        unsafe { std::slice::from_raw_parts_mut(managed.span_mut().as_mut_ptr(), LEN) },
        2,
    );
    assert!(cuda.dma_buf(managed.span()).is_err());
    for (tag, buffer) in [(1, &last), (2, &managed), (1, &last), (2, &managed)] {
        endpoint.send(tag, buffer).wait(patience()).unwrap();
    }
    child.join();
}

#[test]
fn workers_and_buffers_outlast_a_reset_of_their_gpu_and_free_nothing_of_the_programs() {
    require_gpu!();
    let child = Process::new().spawn((), |_, ()| {
        let (endpoint, cuda) = (looped("self"), Arc::new(Cuda::new().unwrap()) as Arc<dyn Device>);
        let mut left_over = None;
        for value in 1..4 {
            // It may get the address of the buffer that is left over.
            let (_context, start) = allocate_as_a_program(64);
            drop(left_over.take());
            // SAFETY: the memory is not used after the reset, nor is the context current then.
            unsafe {
                sys::cuMemsetD8_v2(start, value, 64).unwrap();
                assert_eq!(echo(&endpoint, on_gpu(start, 64).as_span()), [value; 64]);
                sys::cuMemFree_v2(start).unwrap();
                left_over = Some(DeviceBuffer::from_slice(&cuda, 0, &[0; 64]).unwrap());
                sys::cuCtxPopCurrent_v2(&mut ptr::null_mut()).unwrap();
                sys::cuDevicePrimaryCtxReset_v2(0).unwrap();
            }
        }
    });
    child.join();
}
