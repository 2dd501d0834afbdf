//! Loading the driver, and calling its functions.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;
use std::{fmt, ptr};

use libloading::os::unix::Library;

use super::types::*;

/// A call of the driver that failed, or could not be made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Error {
    function: &'static str,
    code: c_int,
}

/// The result of a call of the driver.
pub type Result<T = ()> = std::result::Result<T, Error>;

impl Error {
    pub(super) const RESET: Self = Self {
        function: "entering a context that was reset",
        code: CUDA_ERROR_CONTEXT_IS_DESTROYED,
    };

    /// The driver's `CUresult`. It is [`CUDA_ERROR_NO_DEVICE`] where there is no driver, and
    /// [`CUDA_ERROR_NOT_SUPPORTED`] where the driver lacks the function.
    pub fn code(self) -> c_int {
        self.code
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Err(reason) = library() {
            return write!(f, "there is no CUDA driver: {reason}");
        }
        let mut text = ptr::null();
        // SAFETY: the driver stores a static string, or null for a code that it does not know.
        let text = unsafe {
            let _ = cuGetErrorString(self.code, &mut text);
            if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
        };
        write!(f, "{} failed: {} ({})", self.function, text.to_string_lossy(), self.code)
    }
}

impl std::error::Error for Error {}

/// Loads the driver, once, and says whether this host has one. That neither initialises it nor
/// touches a GPU.
pub fn load() -> bool {
    library().is_ok()
}

/// The driver, which is never closed.
fn library() -> &'static std::result::Result<Library, libloading::Error> {
    static LIBRARY: OnceLock<std::result::Result<Library, libloading::Error>> = OnceLock::new();
    // SAFETY: the driver's initialisers have no preconditions.
    LIBRARY.get_or_init(|| unsafe { Library::new("libcuda.so.1") })
}

/// The address of the function with this name, or the error code for its absence.
fn symbol(name: &str) -> std::result::Result<usize, c_int> {
    let library = library().as_ref().map_err(|_| CUDA_ERROR_NO_DEVICE)?;
    let address = crate::library::address(library, name).ok_or(CUDA_ERROR_NOT_SUPPORTED)?;
    Ok(address.expose_provenance())
}

macro_rules! functions {
    ($(fn $name:ident($($argument:ident: $type:ty),*);)*) => {$(
        #[doc = concat!("Calls `", stringify!($name), "`.")]
        ///
        /// # Safety
        ///
        /// The arguments must be what NVIDIA's documentation asks for.
        #[allow(non_snake_case, clippy::too_many_arguments)]
        pub unsafe fn $name($($argument: $type),*) -> Result {
            type Function = unsafe extern "C" fn($($type),*) -> c_int;
            static ADDRESS: OnceLock<std::result::Result<usize, c_int>> = OnceLock::new();
            let code = match *ADDRESS.get_or_init(|| symbol(stringify!($name))) {
                // SAFETY: `cuda.h` declares the symbol with this type, and the caller keeps its contract.
                Ok(address) => unsafe {
                    let address = ptr::with_exposed_provenance::<()>(address);
                    std::mem::transmute::<*const (), Function>(address)($($argument),*)
                },
                Err(code) => code,
            };
            if code == 0 { Ok(()) } else { Err(Error { function: stringify!($name), code }) }
        }
    )*};
}

functions! {
    fn cuInit(flags: c_uint);
    fn cuGetErrorString(code: c_int, text: *mut *const c_char);
    fn cuDriverGetVersion(version: *mut c_int);
    fn cuThreadExchangeStreamCaptureMode(mode: *mut c_int);

    fn cuDeviceGetCount(count: *mut c_int);
    fn cuDeviceGet(device: *mut CUdevice, ordinal: c_int);
    fn cuDeviceGetName(name: *mut c_char, len: c_int, device: CUdevice);
    fn cuDeviceGetUuid_v2(uuid: *mut [u8; 16], device: CUdevice);
    fn cuDeviceGetAttribute(value: *mut c_int, attribute: c_int, device: CUdevice);
    fn cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    fn cuDevicePrimaryCtxRelease_v2(device: CUdevice);
    fn cuDevicePrimaryCtxReset_v2(device: CUdevice);
    fn cuDevicePrimaryCtxGetState(device: CUdevice, flags: *mut c_uint, active: *mut c_int);

    fn cuCtxCreate_v2(context: *mut CUcontext, flags: c_uint, device: CUdevice);
    fn cuCtxDestroy_v2(context: CUcontext);
    fn cuCtxPushCurrent_v2(context: CUcontext);
    fn cuCtxPopCurrent_v2(context: *mut CUcontext);
    fn cuCtxGetCurrent(context: *mut CUcontext);
    fn cuCtxGetDevice(device: *mut CUdevice);
    fn cuCtxGetFlags(flags: *mut c_uint);
    fn cuCtxSetFlags(flags: c_uint);
    fn cuCtxSynchronize();

    fn cuPointerGetAttributes(
        count: c_uint, attributes: *const c_int, answers: *const *mut c_void, pointer: CUdeviceptr
    );
    fn cuPointerSetAttribute(value: *const c_void, attribute: c_int, pointer: CUdeviceptr);

    fn cuMemAlloc_v2(pointer: *mut CUdeviceptr, len: usize);
    fn cuMemAllocManaged(pointer: *mut CUdeviceptr, len: usize, flags: c_uint);
    fn cuMemAllocAsync(pointer: *mut CUdeviceptr, len: usize, stream: CUstream);
    fn cuMemFree_v2(pointer: CUdeviceptr);
    fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    fn cuMemGetAddressRange_v2(start: *mut CUdeviceptr, len: *mut usize, pointer: CUdeviceptr);
    fn cuMemGetHandleForAddressRange(
        handle: *mut c_void, start: CUdeviceptr, len: usize, kind: c_int, flags: u64
    );
    fn cuMemHostAlloc(pointer: *mut *mut c_void, len: usize, flags: c_uint);
    fn cuMemFreeHost(pointer: *mut c_void);
    fn cuMemHostRegister_v2(pointer: *mut c_void, len: usize, flags: c_uint);
    fn cuMemHostUnregister(pointer: *mut c_void);

    fn cuIpcGetMemHandle(handle: *mut CUipcMemHandle, pointer: CUdeviceptr);
    fn cuIpcOpenMemHandle_v2(pointer: *mut CUdeviceptr, handle: CUipcMemHandle, flags: c_uint);
    fn cuIpcCloseMemHandle(pointer: CUdeviceptr);

    fn cuMemcpy(destination: CUdeviceptr, source: CUdeviceptr, len: usize);
    fn cuMemcpyAsync(destination: CUdeviceptr, source: CUdeviceptr, len: usize, stream: CUstream);
    fn cuMemcpyDtoD_v2(destination: CUdeviceptr, source: CUdeviceptr, len: usize);
    fn cuMemsetD8_v2(destination: CUdeviceptr, value: u8, len: usize);
    fn cuMemsetD8Async(destination: CUdeviceptr, value: u8, len: usize, stream: CUstream);

    fn cuStreamCreate(stream: *mut CUstream, flags: c_uint);
    fn cuStreamDestroy_v2(stream: CUstream);
    fn cuStreamGetCtx(stream: CUstream, context: *mut CUcontext);
    fn cuStreamIsCapturing(stream: CUstream, status: *mut c_int);
    fn cuStreamQuery(stream: CUstream);
    fn cuStreamSynchronize(stream: CUstream);
    fn cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint);
    fn cuStreamWaitValue32_v2(stream: CUstream, word: CUdeviceptr, value: u32, flags: c_uint);

    fn cuEventCreate(event: *mut CUevent, flags: c_uint);
    fn cuEventDestroy_v2(event: CUevent);
    fn cuEventRecord(event: CUevent, stream: CUstream);
    fn cuEventQuery(event: CUevent);
    fn cuEventSynchronize(event: CUevent);

    fn cuModuleLoadData(module: *mut CUmodule, image: *const c_void);
    fn cuModuleUnload(module: CUmodule);
    fn cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    fn cuFuncSetAttribute(function: CUfunction, attribute: c_int, value: c_int);
    fn cuLaunchKernel(
        function: CUfunction, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint, block_x: c_uint,
        block_y: c_uint, block_z: c_uint, shared_bytes: c_uint, stream: CUstream,
        arguments: *const *const c_void, extra: *mut *mut c_void
    );
}

/// The result of `cuEventQuery` or `cuStreamQuery` as whether the work is done.
pub fn is_done(queried: Result) -> Result<bool> {
    match queried {
        Err(error) if error.code == CUDA_ERROR_NOT_READY => Ok(false),
        queried => queried.map(|()| true),
    }
}
