//! The stand-in keeps its own rules. Each test loads it into a new process, and calls it through
//! the bindings that rucx uses.
#![allow(unsafe_code)]
#![allow(clippy::undocumented_unsafe_blocks, reason = "the stand-in checks what it is given")]

mod contexts;
mod ipc;
mod kernels;
mod memory;
mod ordering;

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::{env, mem, ptr};

use rucx_sys::cuda::*;
use rucx_testkit::{Channel, Child, Process};

const INVALID_CONTEXT: c_int = 201;
const INVALID_HANDLE: c_int = 400;
const ILLEGAL_STATE: c_int = 401;
const LEN: usize = 64;

fn with(settings: &str) -> Process {
    Process::new().env("CUDA_STAND_IN", settings).env("CUDA_VISIBLE_DEVICES", "0,1")
}

/// Loads the stand-in before `role`, so that the bindings find it by its soname.
fn start(process: Process, role: impl Fn(Channel) + Copy) -> Child {
    process.spawn((), move |parent, ()| {
        let path = env::current_exe().unwrap().with_file_name("libcuda_stand_in.so");
        let path = CString::new(path.to_str().unwrap()).unwrap();
        assert!(
            !unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL) }.is_null()
        );
        role(parent);
    })
}

/// Runs `body` with the first GPU's primary context current.
fn run(body: impl Fn() + Copy) {
    start(with(""), move |_| {
        use_gpu(0);
        body();
    })
    .join();
}

fn use_gpu(ordinal: u16) -> CUcontext {
    let context = mem::ManuallyDrop::new(Context::retain(ordinal).unwrap());
    unsafe { cuCtxPushCurrent_v2(context.raw()) }.unwrap();
    context.raw()
}

fn symbol(name: &CStr) -> *mut c_void {
    unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) }
}

fn calls(name: &CStr) -> u64 {
    type Calls = unsafe extern "C" fn(*const c_char) -> u64;
    unsafe { mem::transmute::<*mut c_void, Calls>(symbol(c"rucx_stand_in_calls"))(name.as_ptr()) }
}

fn code(result: Result) -> c_int {
    result.map_or_else(Error::code, |()| 0)
}

/// What a call stores in its result.
#[track_caller]
fn made<T>(call: impl FnOnce(*mut T) -> Result) -> T {
    let mut value = mem::MaybeUninit::zeroed();
    call(value.as_mut_ptr()).unwrap();
    unsafe { value.assume_init() }
}

fn device(len: usize) -> u64 {
    made(|out| unsafe { cuMemAlloc_v2(out, len) })
}

fn pinned() -> u64 {
    made(|out| unsafe { cuMemHostAlloc(out, LEN, 0) }).expose_provenance() as u64
}

fn stream(flags: u32) -> CUstream {
    made(|out| unsafe { cuStreamCreate(out, flags) })
}

fn event() -> CUevent {
    made(|out| unsafe { cuEventCreate(out, CU_EVENT_DISABLE_TIMING) })
}

fn attribute(attribute: c_int, pointer: u64) -> u64 {
    made(|out: *mut u64| unsafe { cuPointerGetAttributes(1, &attribute, &out.cast(), pointer) })
}

/// A byte as the CPU sees it.
fn load_byte(address: u64) -> u8 {
    unsafe { ptr::with_exposed_provenance::<u8>(address as usize).read_volatile() }
}

/// A byte of device memory as it is now, without waiting for any other stream.
fn peek(address: u64) -> u8 {
    let stream = stream(CU_STREAM_NON_BLOCKING);
    made(|out: *mut u8| unsafe {
        cuMemcpyAsync(out as u64, address, 1, stream).and_then(|()| cuStreamSynchronize(stream))
    })
}

fn filled(value: u8) -> u64 {
    let pointer = device(LEN);
    unsafe { cuMemsetD8_v2(pointer, value, LEN).and_then(|()| cuCtxSynchronize()) }.unwrap();
    pointer
}

#[test]
fn every_function_that_rucx_binds_is_exported() {
    run(|| {
        let bindings = include_str!("../../../../sys/src/cuda/functions.rs");
        let names =
            bindings.lines().filter_map(|line| line.strip_prefix("    fn cu")?.split_once('('));
        let names: Vec<_> =
            names.map(|(name, _)| CString::new(format!("cu{name}")).unwrap()).collect();
        assert!(names.len() > 50);
        for name in names {
            assert!(!symbol(&name).is_null(), "{name:?} is missing");
        }
    });
}

#[test]
fn calls_are_counted_by_name() {
    run(|| {
        assert_eq!(calls(c"cuMemAlloc_v2"), 0);
        assert_ne!(device(1), device(1));
        assert_eq!(calls(c"cuMemAlloc_v2"), 2);
    });
}
