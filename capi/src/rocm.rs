//! Recognising the memory of AMD's GPUs, so that it is refused instead of touched.
//!
//! This has run only against a mock of the HSA runtime.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::OnceLock;

/// The start of `hsa_amd_pointer_info_t`. The runtime fills no more than `size` says.
#[derive(Default)]
#[repr(C)]
struct PointerInfo {
    size: u32,
    kind: c_int,
    addresses_and_size: [usize; 4],
    owner: u64,
}

/// Memory that the runtime has allocated, imported from another process, or mapped by handle.
const ALLOCATED: [c_int; 3] = [1, 4, 6];
const AGENT_INFO_DEVICE: c_int = 17;
const DEVICE_TYPE_GPU: c_int = 1;

type Null = *const c_void;

struct Runtime {
    pointer_info: unsafe extern "C" fn(*const u8, *mut PointerInfo, Null, Null, Null) -> c_int,
    agent_info: unsafe extern "C" fn(u64, c_int, *mut c_int) -> c_int,
}

static RUNTIME: OnceLock<Runtime> = OnceLock::new();

/// Whether the program has the runtime. HIP's programs are linked with it, so have it from the start.
pub(crate) fn is_loaded() -> bool {
    // SAFETY: the names are C strings, and `hsa_ext_amd.h` and `hsa.h` declare these types.
    let find = || unsafe {
        let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD;
        let library = ptr::NonNull::new(libc::dlopen(c"libhsa-runtime64.so.1".as_ptr(), flags))?;
        let symbol = |name: &std::ffi::CStr| libc::dlsym(library.as_ptr(), name.as_ptr());
        Some(Runtime {
            pointer_info: std::mem::transmute::<*mut c_void, Option<_>>(symbol(
                c"hsa_amd_pointer_info",
            ))?,
            agent_info: std::mem::transmute::<*mut c_void, Option<_>>(symbol(
                c"hsa_agent_get_info",
            ))?,
        })
    };
    RUNTIME.get().is_some() || find().map(|runtime| RUNTIME.get_or_init(|| runtime)).is_some()
}

pub(crate) fn is_on_gpu(address: *const u8) -> bool {
    let Some(runtime) = RUNTIME.get() else { return false };
    let mut info = PointerInfo { size: size_of::<PointerInfo>() as u32, ..PointerInfo::default() };
    let (mut device, none) = (0, ptr::null());
    // SAFETY: any address may be asked about, and the answers go to writable variables.
    unsafe {
        (runtime.pointer_info)(address, &mut info, none, none, none) == 0
            && ALLOCATED.contains(&info.kind)
            && (runtime.agent_info)(info.owner, AGENT_INFO_DEVICE, &mut device) == 0
            && device == DEVICE_TYPE_GPU
    }
}
