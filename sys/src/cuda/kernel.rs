//! Kernels, which the driver compiles from PTX.

use std::ffi::{CStr, CString, c_void};
use std::ptr;
use std::sync::Arc;

use super::*;

/// Kernels that are loaded into one context.
#[derive(Debug)]
pub struct Module {
    context: Arc<Context>,
    raw: CUmodule,
}

/// One kernel. It keeps its module loaded.
#[derive(Clone, Debug)]
pub struct Kernel {
    module: Arc<Module>,
    raw: CUfunction,
}

// SAFETY: the driver lets any thread use a module and its functions.
unsafe impl Send for Module {}
// SAFETY: as above.
unsafe impl Sync for Module {}
// SAFETY: as above.
unsafe impl Send for Kernel {}
// SAFETY: as above.
unsafe impl Sync for Kernel {}

/// The shape of a launch.
#[derive(Clone, Copy, Debug)]
pub struct Launch {
    /// The blocks along each axis.
    pub grid: [u32; 3],
    /// The threads of a block.
    pub threads: u32,
    /// The dynamic shared memory of a block.
    pub shared_bytes: u32,
}

impl Module {
    /// Compiles `ptx` for the GPU of `context`.
    ///
    /// # Panics
    ///
    /// If the text has a NUL.
    pub fn load(context: &Arc<Context>, ptx: &str) -> Result<Arc<Self>> {
        let (image, mut raw) = (CString::new(ptx).expect("PTX has no NUL"), ptr::null_mut());
        // SAFETY: the image is a C string, and the result goes to a writable variable.
        context.enter(|| unsafe { cuModuleLoadData(&mut raw, image.as_ptr().cast()) })?;
        Ok(Arc::new(Self { context: context.clone(), raw }))
    }

    /// The kernel with this name.
    pub fn kernel(self: &Arc<Self>, name: &CStr) -> Result<Kernel> {
        let mut raw = ptr::null_mut();
        // SAFETY: the module is loaded, and the result goes to a writable variable.
        self.context.enter(|| unsafe { cuModuleGetFunction(&mut raw, self.raw, name.as_ptr()) })?;
        Ok(Kernel { module: self.clone(), raw })
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: the module is this value's own, and none of its kernels is left.
        let _ = self.context.enter(|| unsafe { cuModuleUnload(self.raw) });
    }
}

impl Kernel {
    /// The driver's handle.
    pub fn raw(&self) -> CUfunction {
        self.raw
    }

    /// Enqueues the kernel on `stream`.
    ///
    /// # Safety
    ///
    /// `arguments` must point at values of the kernel's parameter types, with which it is sound in
    /// this shape. `stream` must belong to its context, and the kernel be kept until it has run.
    pub unsafe fn launch(
        &self,
        Launch { grid: [x, y, z], threads, shared_bytes }: Launch,
        stream: CUstream,
        arguments: &[*const c_void],
    ) -> Result {
        let (arguments, extra) = (arguments.as_ptr(), ptr::null_mut());
        // SAFETY: passed on to the caller.
        self.module.context.enter(|| unsafe {
            cuLaunchKernel(self.raw, x, y, z, threads, 1, 1, shared_bytes, stream, arguments, extra)
        })
    }
}
