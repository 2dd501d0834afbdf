//! Memory handles.

use std::ffi::{c_char, c_void};
use std::ptr;

use nix::errno::Errno;
use rucx_ucp::device::DeviceBuffer;
use rucx_ucp::{Access, Context, Error, MemoryKind, Region, Result, Span};
use rucx_ucs::config::parse_size;

use crate::bindings::*;
use crate::boundary::{into_handle, invalid, print_report, status, text, unsupported};
use crate::gpu;
use crate::registrations::Registration;

pub(crate) struct Memory {
    region: Registration,
    /// Where the program sees the region. With `UCP_MEM_MAP_FIXED` that is a second mapping of it.
    pub(crate) start: *mut c_void,
    is_second_mapping: bool,
    /// What `UCP_MEM_MAP_ALLOCATE` has made on a GPU. It is freed after the region.
    _on_gpu: Option<DeviceBuffer>,
}

fn page_size() -> usize {
    // SAFETY: the call has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

impl Memory {
    fn new(region: impl Into<Registration>) -> Self {
        let region = region.into();
        let start = if region.is_empty() { ptr::null_mut() } else { region.as_ptr().cast() };
        Self { region, start, is_second_mapping: false, _on_gpu: None }
    }

    unsafe fn on_gpu(context: &Context, mut buffer: DeviceBuffer, access: Access) -> Result<Self> {
        let all = buffer.span_mut();
        let (start, len, kind) = (all.as_mut_ptr(), all.len(), all.kind());
        let region = context.expose_raw(start, len, kind, access)?.into();
        Ok(Self { region, start: start.cast(), is_second_mapping: false, _on_gpu: Some(buffer) })
    }

    /// ucp's key, and then the address at which this process sees the region.
    pub(crate) fn packed_key(&self) -> Vec<u8> {
        [&self.region.key().to_bytes()[..], &(self.start.addr() as u64).to_le_bytes()].concat()
    }

    /// Allocates, and maps the allocation again at `start`, in place of whatever is there.
    unsafe fn at(
        start: *mut c_void,
        len: usize,
        allocate: impl FnOnce() -> Result<Region>,
    ) -> Result<Self> {
        let failed = |errno| Error::os(format_args!("map memory at {start:p}"), errno);
        // Reserve the range first, or the allocation itself might be mapped there.
        let placeholder = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        Errno::result(libc::mmap(start, len, libc::PROT_NONE, placeholder, -1, 0))
            .map_err(failed)?;
        let region = allocate().inspect_err(|_| _ = libc::munmap(start, len))?.into();
        let memory = Self { region, start, is_second_mapping: true, _on_gpu: None };
        let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
        Errno::result(libc::mremap(memory.region.as_ptr().cast(), 0, len, flags, start))
            .map_err(failed)?;
        Ok(memory)
    }

    #[inline]
    pub(crate) fn span(&self, start: *const c_void, len: usize) -> Result<Span<'_>> {
        let offset = start.addr().wrapping_sub(self.start.addr());
        self.region
            .span()
            .slice(offset, len)
            .map_err(|_| invalid("the buffer lies outside its memory handle"))
    }

    /// Passes advice on to the kernel, which is free to ignore it.
    unsafe fn advise(&self, start: *mut c_void, len: usize, advice: i32) {
        let skew = start.addr() % page_size();
        if self.region.span().kind() == MemoryKind::Host {
            libc::madvise(start.wrapping_byte_sub(skew), len + skew, advice);
        }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if self.is_second_mapping {
            // SAFETY: `at` made this mapping, and the program has given it up.
            unsafe { libc::munmap(self.start, self.region.len()) };
        }
    }
}

fn access(prot: u32) -> Access {
    match [UCP_MEM_MAP_PROT_REMOTE_READ, UCP_MEM_MAP_PROT_REMOTE_WRITE].map(|bit| prot & bit != 0) {
        [true, true] => Access::ALL,
        [true, false] => Access::READ,
        [false, true] => Access::WRITE,
        [false, false] => Access::empty(),
    }
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_mem_map(
    context: ucp_context_h,
    params: *const ucp_mem_map_params_t,
    handle: *mut ucp_mem_h,
) -> ucs_status_t {
    status(|| {
        let exported =
            given!(params.exported_memh_buffer if UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER);
        if exported.is_some_and(|buffer| !buffer.is_null()) {
            return Err(unsupported("exported memory handles"));
        }
        let given = given!(params.memory_type if UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE);
        let len = given!(params.length if UCP_MEM_MAP_PARAM_FIELD_LENGTH)
            .ok_or_else(|| invalid("mapping memory needs `length`"))?;
        let address = given!(params.address if UCP_MEM_MAP_PARAM_FIELD_ADDRESS).unwrap_or_default();
        let access =
            given!(params.prot if UCP_MEM_MAP_PARAM_FIELD_PROT).map_or(Access::ALL, access);
        let flags = given!(params.flags if UCP_MEM_MAP_PARAM_FIELD_FLAGS).unwrap_or(0);
        let [allocate, fixed, lock, lazy] =
            [UCP_MEM_MAP_ALLOCATE, UCP_MEM_MAP_FIXED, UCP_MEM_MAP_LOCK, UCP_MEM_MAP_NONBLOCK]
                .map(|flag| flags & flag != 0);

        let (registrations, context) = (&(*context).registrations, &(*context).inner);
        let memory = if len == 0 {
            Memory::new(registrations.register(
                context,
                (ptr::dangling_mut(), 0, MemoryKind::Host),
                access,
            )?)
        } else if lock && lazy {
            return Err(invalid("UCP_MEM_MAP_LOCK and UCP_MEM_MAP_NONBLOCK exclude each other"));
        } else if allocate && let Some(buffer) = gpu::allocate(len, given)? {
            if fixed {
                return Err(invalid("UCP_MEM_MAP_FIXED is for host memory"));
            }
            Memory::on_gpu(context, buffer, access)?
        } else if fixed {
            if !allocate || address.is_null() || !address.addr().is_multiple_of(page_size()) {
                return Err(invalid(
                    "UCP_MEM_MAP_FIXED needs UCP_MEM_MAP_ALLOCATE and the address of a page",
                ));
            }
            Memory::at(address, len, || context.allocate(len, access))?
        } else if allocate {
            Memory::new(context.allocate(len, access)?)
        } else if address.is_null() {
            return Err(invalid("mapping memory needs an address or UCP_MEM_MAP_ALLOCATE"));
        } else {
            let kind = gpu::kind_of(address, given)?;
            Memory::new(registrations.register(context, (address.cast(), len, kind), access)?)
        };
        if lock {
            memory.advise(memory.start, len, libc::MADV_POPULATE_WRITE);
        }
        handle.write(into_handle(memory));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_mem_unmap(_: ucp_context_h, handle: ucp_mem_h) -> ucs_status_t {
    status(|| {
        drop(Box::from_raw(handle));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_mem_query(
    handle: ucp_mem_h,
    attr: *mut ucp_mem_attr_t,
) -> ucs_status_t {
    let memory = &*handle;
    answer!(attr.address if UCP_MEM_ATTR_FIELD_ADDRESS => memory.start);
    answer!(attr.length if UCP_MEM_ATTR_FIELD_LENGTH => memory.region.len());
    answer!(attr.mem_type if UCP_MEM_ATTR_FIELD_MEM_TYPE => gpu::type_of(memory.region.span()));
    UCS_OK
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_mem_advise(
    _: ucp_context_h,
    handle: ucp_mem_h,
    params: *mut ucp_mem_advise_params_t,
) -> ucs_status_t {
    status(|| {
        let start = given!(params.address if UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS);
        let len = given!(params.length if UCP_MEM_ADVISE_PARAM_FIELD_LENGTH);
        let (start, len) =
            start.zip(len).ok_or_else(|| invalid("advice needs `address` and `length`"))?;
        (*handle).span(start, len)?;
        match given!(params.advice if UCP_MEM_ADVISE_PARAM_FIELD_ADVICE) {
            Some(UCP_MADV_NORMAL) => {}
            Some(UCP_MADV_WILLNEED) => (*handle).advise(start, len, libc::MADV_WILLNEED),
            _ => return Err(invalid("there is no such advice")),
        }
        Ok(())
    })
}

/// Allocates what `spec` says, such as `4k` or `4k,host`, and reports on it.
#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_mem_print_info(
    spec: *const c_char,
    context: ucp_context_h,
    stream: *mut libc::FILE,
) {
    let spec = text(spec).unwrap_or_default();
    let describe = || {
        let (size, given) = match spec.split_once(',').unwrap_or((&spec, "host")) {
            (size, "host") => (size, UCS_MEMORY_TYPE_HOST),
            (size, "cuda") => (size, UCS_MEMORY_TYPE_CUDA),
            (size, "cuda-managed") => (size, UCS_MEMORY_TYPE_CUDA_MANAGED),
            _ => return Err(unsupported("any memory but `host`, `cuda` and `cuda-managed`")),
        };
        let (context, len) = (&(*context).inner, parse_size(size)?);
        let memory = match gpu::allocate(len, Some(given))? {
            Some(buffer) => Memory::on_gpu(context, buffer, Access::ALL)?,
            None => Memory::new(context.allocate(len, Access::ALL)?),
        };
        let (size, key_len) = (size.to_uppercase(), memory.packed_key().len());
        Ok(format!("allocated {size} at address {:p}\nrkey size: {key_len}", memory.start))
    };
    print_report(
        stream,
        "UCP memory allocation",
        &describe().unwrap_or_else(|error| error.to_string()),
    );
}
