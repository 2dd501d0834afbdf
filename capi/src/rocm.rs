//! Recognising the memory of AMD's GPUs, so that it is refused instead of touched.
//!
//! This has never run with the HSA runtime. Its test has a mock in that place.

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
    RUNTIME.get().is_some_and(|runtime| belongs_to_gpu(runtime, address))
}

fn belongs_to_gpu(runtime: &Runtime, address: *const u8) -> bool {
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

#[cfg(test)]
mod tests {
    use super::*;

    const CPU: usize = 0;
    const GPU: usize = DEVICE_TYPE_GPU as usize;

    /// An address's low byte is its kind, and the next one its owner. Null is an error.
    unsafe extern "C" fn pointer_info(
        address: *const u8,
        info: *mut PointerInfo,
        _: Null,
        _: Null,
        _: Null,
    ) -> c_int {
        // SAFETY: the caller passes a variable.
        let info = unsafe { &mut *info };
        (info.kind, info.owner) = (address.addr() as u8 as c_int, address.addr() as u64 >> 8);
        address.is_null().into()
    }

    unsafe extern "C" fn agent_info(agent: u64, attribute: c_int, value: *mut c_int) -> c_int {
        // SAFETY: the caller passes a variable.
        unsafe { value.write(agent as c_int) };
        (attribute != AGENT_INFO_DEVICE).into()
    }

    #[test]
    fn only_what_was_allocated_for_a_gpu_is_on_one() {
        let runtime = Runtime { pointer_info, agent_info };
        let (unknown, allocated, locked, imported) = (0, 1, 2, 4);
        for (owner, kind, is_on_gpu) in [
            (GPU, allocated, true),
            (GPU, imported, true),
            (GPU, locked, false),
            (GPU, unknown, false),
            (CPU, allocated, false),
            (CPU, unknown, false),
        ] {
            let address = ptr::without_provenance(owner << 8 | kind);
            assert_eq!(belongs_to_gpu(&runtime, address), is_on_gpu, "{owner} {kind}");
        }
    }
}
