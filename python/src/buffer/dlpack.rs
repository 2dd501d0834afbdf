//! DLPack, in its versioned form and in the one before.

use std::ffi::{CStr, c_void};

use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use rucx_ucp::MemoryKind;

use super::exit::{park, unless_exiting};
use super::{Array, Number};
use crate::error::invalid;

const READ_ONLY: u64 = 1;
const IS_COPY: u64 = 2;

/// `DLTensor`.
#[repr(C)]
struct Tensor {
    data: *mut u8,
    device_type: i32,
    device_id: i32,
    rank: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    /// In elements. Null if the tensor is row-major.
    strides: *const i64,
    byte_offset: u64,
}

type Deleter = Option<unsafe extern "C" fn(*mut c_void)>;

/// `DLManagedTensor`.
#[repr(C)]
struct Unversioned {
    tensor: Tensor,
    manager: *mut c_void,
    deleter: Deleter,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    major: u32,
    minor: u32,
    manager: *mut c_void,
    deleter: Deleter,
    flags: u64,
    tensor: Tensor,
}

/// A managed tensor that is deleted with this Python object, and so with the GIL held.
#[pyclass(frozen, module = "rucx._native")]
struct TensorExport(*mut c_void, Deleter);

// SAFETY: the pointer is used only by the deleter, once, which DLPack lets any thread call.
unsafe impl Send for TensorExport {}
// SAFETY: as above.
unsafe impl Sync for TensorExport {}

impl Drop for TensorExport {
    fn drop(&mut self) {
        if let Some(delete) = self.1 {
            // SAFETY: `consume` took the tensor from its capsule, which no longer deletes it.
            unless_exiting(|| unsafe { delete(self.0) });
        }
    }
}

/// `None` if `object` is no capsule, and has no `__dlpack__`.
pub(super) fn borrow(object: &Bound<'_, PyAny>) -> PyResult<Option<Array>> {
    if let Ok(capsule) = object.cast::<PyCapsule>() {
        return consume(capsule).map(Some);
    }
    let export = crate::imports::export_dlpack(object.py())?;
    let capsule =
        unless_exiting(|| export.call1((object,))).unwrap_or_else(|| park(object.py()))?;
    if capsule.is_none() { Ok(None) } else { consume(capsule.cast()?).map(Some) }
}

fn consume(capsule: &Bound<'_, PyCapsule>) -> PyResult<Array> {
    let named =
        |name| capsule.is_valid_checked(Some(name)).then(|| capsule.pointer_checked(Some(name)));
    let (managed, tensor, deleter, flags, used): (_, _, _, _, &CStr) =
        if let Some(managed) = named(c"dltensor_versioned").transpose()? {
            // SAFETY: a capsule of this name holds this structure, which starts with its version.
            let major = unsafe { managed.cast::<u32>().read() };
            if major != 1 {
                return Err(invalid(format!("the tensor is of DLPack {major}, and rucx reads 1")));
            }
            // SAFETY: as above.
            let Versioned { tensor, deleter, flags, .. } = unsafe { managed.cast().as_ref() };
            (managed, tensor, *deleter, *flags, c"used_dltensor_versioned")
        } else if let Some(managed) = named(c"dltensor").transpose()? {
            // SAFETY: a capsule of this name holds this structure.
            let Unversioned { tensor, deleter, .. } = unsafe { managed.cast().as_ref() };
            (managed, tensor, *deleter, 0, c"used_dltensor")
        } else {
            return Err(invalid("the capsule holds no DLPack tensor, or has been used already"));
        };
    // SAFETY: the GIL is held, the capsule is valid, and the name is static.
    unsafe { pyo3::ffi::PyCapsule_SetName(capsule.as_ptr(), used.as_ptr()) };
    let owner = Py::new(capsule.py(), TensorExport(managed.as_ptr(), deleter))?.into_any();
    describe(tensor, flags & (READ_ONLY | IS_COPY) == 0, owner)
}

fn describe(tensor: &Tensor, is_writable: bool, owner: Py<PyAny>) -> PyResult<Array> {
    let kind = match (tensor.device_type, u16::try_from(tensor.device_id)) {
        // The CPU's memory, and CUDA's pinned memory.
        (1 | 3, _) => MemoryKind::Host,
        // CUDA's device memory and managed memory.
        (2 | 13, Ok(ordinal)) => MemoryKind::Device(ordinal),
        (other, _) => {
            return Err(invalid(format!(
                "the tensor is on a device of DLPack's type {other}; rucx reaches the CPU and CUDA"
            )));
        }
    };
    let bits = usize::from(tensor.bits) * usize::from(tensor.lanes);
    if !bits.is_multiple_of(8) {
        return Err(invalid(format!("the tensor has elements of {bits} bits; view it as bytes")));
    }
    let number = match (tensor.code, tensor.lanes) {
        (0, 1) => Number::Signed,
        (1, 1) => Number::Unsigned,
        (2, 1) => Number::Float,
        (4, 1) => Number::Bfloat,
        (10, 1) => Number::E4M3,
        (14, 1) => Number::E8M0,
        (17, 2) => Number::E2M1Pair,
        _ => Number::Other,
    };
    let axes = |sizes: *const i64| match sizes.is_null() {
        true => &[][..],
        // SAFETY: the shape and the strides have an entry for each axis, for as long as `owner`.
        false => unsafe { std::slice::from_raw_parts(sizes, tensor.rank as usize) },
    };
    if tensor.data.is_null() && !axes(tensor.shape).contains(&0) {
        return Err(invalid("the tensor has no memory of its own; for a DTensor, pass to_local()"));
    }
    let element_bytes = bits / 8;
    let in_bytes = |&stride: &i64| (stride as isize).saturating_mul(element_bytes as isize);
    Ok(Array {
        start: tensor.data.wrapping_add(tensor.byte_offset as usize),
        kind,
        is_writable,
        number,
        element_bytes,
        shape: axes(tensor.shape).iter().map(|&size| size as usize).collect(),
        strides: axes(tensor.strides).iter().map(in_bytes).collect(),
        owner,
    })
}
