//! The buffer protocol.
//!
//! It joined the stable ABI in Python 3.11, unchanged, and 3.10 exports the same functions. PyO3
//! hides them from a module for 3.10, so they are declared here.

use std::ffi::{CStr, c_char, c_int, c_void};

use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use rucx_ucp::MemoryKind;

use super::{Array, Number};
use crate::error::invalid;

const WITH_FORMAT: c_int = 0x04;
const WITH_STRIDES: c_int = 0x18;

/// `Py_buffer`.
#[repr(C)]
struct View {
    start: *mut u8,
    object: *mut PyObject,
    len: isize,
    element_bytes: isize,
    is_read_only: c_int,
    rank: c_int,
    format: *const c_char,
    shape: *const isize,
    strides: *const isize,
    suboffsets: *const isize,
    internal: *mut c_void,
}

unsafe extern "C" {
    fn PyObject_CheckBuffer(object: *mut PyObject) -> c_int;
    fn PyObject_GetBuffer(object: *mut PyObject, view: *mut View, flags: c_int) -> c_int;
    fn PyBuffer_Release(view: *mut View);
}

/// A view that is released with this Python object, and so with the GIL held.
#[pyclass(frozen, module = "rucx._native")]
struct BufferExport(Box<View>);

// SAFETY: the view does not change, and is released only with the GIL held.
unsafe impl Send for BufferExport {}
// SAFETY: as above.
unsafe impl Sync for BufferExport {}

impl BufferExport {
    fn new(object: &Bound<'_, PyAny>, flags: c_int) -> PyResult<Self> {
        // The view may point into itself, so it is boxed before it is filled.
        let mut view = Box::<View>::new_zeroed();
        // SAFETY: the GIL is held, and `view` is writable.
        if unsafe { PyObject_GetBuffer(object.as_ptr(), view.as_mut_ptr(), flags) } != 0 {
            return Err(PyErr::fetch(object.py()));
        }
        // SAFETY: the call has filled it.
        Ok(Self(unsafe { view.assume_init() }))
    }
}

impl Drop for BufferExport {
    fn drop(&mut self) {
        // SAFETY: the view was filled, and the GIL is held by `borrow` or by the deallocation.
        unsafe { PyBuffer_Release(&mut *self.0) };
    }
}

/// `None` if the type of `object` does not have the protocol.
pub(super) fn borrow(object: &Bound<'_, PyAny>) -> Option<PyResult<Array>> {
    // SAFETY: the GIL is held.
    (unsafe { PyObject_CheckBuffer(object.as_ptr()) } != 0).then(|| describe(object))
}

fn describe(object: &Bound<'_, PyAny>) -> PyResult<Array> {
    let (export, number) = match BufferExport::new(object, WITH_STRIDES | WITH_FORMAT) {
        Ok(export) if export.0.format.is_null() => (export, Number::Unsigned),
        Ok(export) => {
            // SAFETY: a format is a C string that lives as long as its view.
            let number = number_of_format(unsafe { CStr::from_ptr(export.0.format) }.to_bytes())?;
            (export, number)
        }
        // NumPy has no format for dates, nor for the types of `ml_dtypes`.
        Err(error) => match (BufferExport::new(object, WITH_STRIDES), object.getattr("dtype")) {
            (Ok(export), Ok(dtype)) => (export, number_of_dtype(&dtype)?),
            _ => return Err(error),
        },
    };
    let view = &*export.0;
    let axes = |sizes: *const isize| match sizes.is_null() {
        true => &[][..],
        // SAFETY: the shape and the strides have an entry for each axis, for as long as the view.
        false => unsafe { std::slice::from_raw_parts(sizes, view.rank as usize) },
    };
    Ok(Array {
        start: view.start,
        kind: MemoryKind::Host,
        is_writable: view.is_read_only == 0,
        number,
        element_bytes: view.element_bytes as usize,
        shape: axes(view.shape).iter().map(|&size| size as usize).collect(),
        strides: axes(view.strides).into(),
        owner: Py::new(object.py(), export)?.into_any(),
    })
}

/// Reads a format of the module `struct`.
fn number_of_format(format: &[u8]) -> PyResult<Number> {
    // The names of a record's fields stand between colons.
    if format.split(|&byte| byte == b':').step_by(2).any(|types| types.contains(&b'O')) {
        return Err(holds_objects());
    }
    let ([b'@' | b'=' | b'<', code] | [code]) = format else { return Ok(Number::Other) };
    Ok(match code {
        b'b' | b'h' | b'i' | b'l' | b'q' | b'n' => Number::Signed,
        b'B' | b'H' | b'I' | b'L' | b'Q' | b'N' => Number::Unsigned,
        b'e' | b'f' | b'd' => Number::Float,
        _ => Number::Other,
    })
}

fn number_of_dtype(dtype: &Bound<'_, PyAny>) -> PyResult<Number> {
    if dtype.getattr("hasobject")?.is_truthy()? {
        return Err(holds_objects());
    }
    Ok(match &*dtype.getattr("name")?.extract::<String>()? {
        "bfloat16" => Number::Bfloat,
        "float8_e4m3fn" => Number::E4M3,
        "float8_e8m0fnu" => Number::E8M0,
        _ => Number::Other,
    })
}

fn holds_objects() -> PyErr {
    invalid("the buffer holds pointers to Python objects, which mean nothing to another process")
}
