//! Modules and launches. A kernel must be in the module's PTX, and have a model.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::slice;

use super::Out;
use crate::driver::{Function, Module, lock};
use crate::error::{Error, Result};
use crate::handle::Handle;
use crate::models::{self, Launch};
use crate::ptx;
use crate::queue::Action;

const MAX_DYNAMIC_SHARED_SIZE_BYTES: c_int = 8;
pub(super) const MAX_SHARED_BYTES: c_int = 227 << 10;

/// # Safety
///
/// `text` must be null or a C string.
unsafe fn string(text: *const c_char) -> Result<String> {
    Error::InvalidValue.unless(!text.is_null())?;
    // SAFETY: passed on to the caller.
    Ok(unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
}

export! {
    fn cuModuleLoadData(module: Out<Handle>, image: *const c_char) {
        let mut driver = lock()?;
        let (context, handle) = (driver.current()?.context, driver.new_handle());
        Error::UnsupportedPtxVersion.unless(!driver.settings.no_kernels)?;
        // SAFETY: PTX is a C string, and a binary image has a NUL in its header.
        let ptx = unsafe { string(image) }?;
        Error::InvalidPtx.unless(ptx.contains(".version") && ptx.contains(".target"))?;
        module.set(handle)?;
        driver.modules.live.insert(handle, Module { context, ptx });
        Ok(())
    }

    fn cuModuleUnload(module: Handle) {
        let mut driver = lock()?;
        let context = driver.current()?.context;
        Error::InvalidHandle.unless(driver.modules.get(module)?.context == context)?;
        let launches = driver.queue.select(|_, action| {
            matches!(action, Action::Kernel { module: used, .. } if *used == module)
        });
        if !launches.is_empty() {
            return Err(Error::IllegalState.undefined("a module was unloaded with a launch queued"));
        }
        driver.functions.live.retain(|_, function| function.module != module);
        driver.modules.destroy(module)
    }

    fn cuModuleGetFunction(function: Out<Handle>, module: Handle, name: *const c_char) {
        let mut driver = lock()?;
        let (context, handle) = (driver.current()?.context, driver.new_handle());
        // SAFETY: the caller passes a C string.
        let name = unsafe { string(name) }?;
        let loaded = driver.modules.get(module)?;
        Error::InvalidHandle.unless(loaded.context == context)?;
        let parameter_sizes = ptx::parameter_sizes(&loaded.ptx, &name).ok_or(Error::NotFound)?;
        let (model, max_shared_bytes) = (models::find(&name).ok_or(Error::NotFound)?, 48 << 10);
        let functions = &mut driver.functions.live;
        if let Some((&known, _)) = functions.iter().find(|(_, it)| it.module == module && it.name == name) {
            return function.set(known);
        }
        functions.insert(handle, Function { module, name, model, parameter_sizes, max_shared_bytes });
        function.set(handle)
    }

    fn cuFuncSetAttribute(function: Handle, attribute: c_int, value: c_int) {
        let mut driver = lock()?;
        driver.current()?;
        let function = driver.functions.get(function)?;
        Error::InvalidValue.unless(attribute == MAX_DYNAMIC_SHARED_SIZE_BYTES)?;
        Error::InvalidValue.unless((0..=MAX_SHARED_BYTES).contains(&value))?;
        function.max_shared_bytes = value.cast_unsigned();
        Ok(())
    }

    fn cuLaunchKernel(
        function: Handle, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint, block_x: c_uint,
        block_y: c_uint, block_z: c_uint, shared_bytes: c_uint, stream: Handle,
        arguments: *const *const u8, extra: *mut *mut c_void
    ) {
        let mut driver = lock()?;
        let context = driver.current()?.context;
        let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
        let threads = block_x.saturating_mul(block_y).saturating_mul(block_z);
        let fits = grid_x < 1 << 31 && grid_y.max(grid_z) < 1 << 16 && block_z <= 64;
        Error::InvalidValue.unless(fits && !grid.contains(&0) && (1..=1024).contains(&threads))?;
        Error::NotSupported.unless(extra.is_null())?;

        let function = driver.functions.get(function)?;
        Error::InvalidValue.unless(shared_bytes <= function.max_shared_bytes)?;
        Error::InvalidValue.unless(!arguments.is_null() || function.parameter_sizes.is_empty())?;
        let arguments = function.parameter_sizes.iter().enumerate().map(|(index, &size)| {
            // SAFETY: the caller passes the address of a value for each parameter.
            unsafe { slice::from_raw_parts(*arguments.add(index), size) }.to_vec()
        });
        let launch = Launch { name: function.name.clone(), grid, block, arguments: arguments.collect() };
        let (module, model) = (function.module, function.model);
        Error::InvalidHandle.unless(driver.modules.get(module)?.context == context)?;
        driver.enqueue(stream, None, Action::Kernel { module, model, launch }).map(drop)
    }
}
