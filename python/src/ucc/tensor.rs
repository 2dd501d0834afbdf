//! A tensor's memory and type, and the name of a reduction, as ucc takes them.
#![allow(unsafe_code)]

use pyo3::intern;
use pyo3::prelude::*;
use rucx_ucc::{DataType, MemoryKind, ReduceOp, Span, SpanMut, View, ViewMut};

use crate::buffer::WriteBuffer;
use crate::error::invalid;

/// The bytes of a tensor, which `rucx.torch` has made sure is dense and row-major.
///
/// It asks the tensor directly, which takes a fraction of the time that DLPack does. It holds the
/// storage, since a tensor can be given another one while an operation runs.
pub(super) struct Tensor(WriteBuffer);

impl FromPyObject<'_, '_> for Tensor {
    type Error = PyErr;

    fn extract(tensor: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let py = tensor.py();
        let storage = tensor.call_method0(intern!(py, "untyped_storage"))?;
        let address: usize = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
        let len: usize = tensor.getattr(intern!(py, "nbytes"))?.extract()?;
        let device: i32 = tensor.call_method0(intern!(py, "get_device"))?.extract()?;
        let base: usize = storage.call_method0(intern!(py, "data_ptr"))?.extract()?;
        let room: usize = storage.call_method0(intern!(py, "nbytes"))?.extract()?;
        // A view keeps its shape and its offset when its storage is resized.
        let end = address.checked_sub(base).and_then(|offset| offset.checked_add(len));
        if len > 0 && (base == 0 || end.is_none_or(|end| end > room)) {
            return Err(invalid("the tensor's storage has been freed or has shrunk"));
        }
        let kind = u16::try_from(device).map_or(MemoryKind::Host, MemoryKind::Device);
        let start = std::ptr::with_exposed_provenance_mut(address);
        // SAFETY: the bytes lie within the storage, and are writable and alive as long as it is. Resizing
        // the storage in mid-operation is as forbidden as under torch's own back ends.
        Ok(Self(unsafe { WriteBuffer::from_raw(storage.unbind(), start, len, kind) }))
    }
}

impl Tensor {
    /// # Safety
    ///
    /// `self` must outlive every use of the view.
    pub(super) unsafe fn view(&self, data_type: DataType) -> View<'static> {
        // SAFETY: passed on to the caller.
        let span = unsafe { Span::from_raw_parts(self.0.as_ptr(), self.0.len(), self.0.kind()) };
        View::new(span, data_type)
    }

    /// # Safety
    ///
    /// `self` must outlive every use of the view.
    pub(super) unsafe fn view_mut(&self, data_type: DataType) -> ViewMut<'static> {
        // SAFETY: passed on to the caller.
        let span = unsafe { SpanMut::from_raw_parts(self.0.as_ptr(), self.0.len(), self.0.kind()) };
        ViewMut::new(span, data_type)
    }
}

/// The type that torch calls `name`.
pub(super) fn data_type(name: &str) -> PyResult<DataType> {
    Ok(match name {
        "torch.float32" => DataType::F32,
        "torch.bfloat16" => DataType::Bf16,
        "torch.float16" => DataType::F16,
        "torch.float64" => DataType::F64,
        "torch.int64" => DataType::I64,
        "torch.int32" => DataType::I32,
        "torch.int16" => DataType::I16,
        "torch.int8" => DataType::I8,
        "torch.uint64" => DataType::U64,
        "torch.uint32" => DataType::U32,
        "torch.uint16" => DataType::U16,
        "torch.uint8" => DataType::U8,
        "torch.bool" => DataType::Bool,
        "torch.complex32" => DataType::ComplexF16,
        "torch.complex64" => DataType::ComplexF32,
        "torch.complex128" => DataType::ComplexF64,
        _ => return Err(invalid(format!("{name} cannot be reduced; convert it to a wider type"))),
    })
}

/// The reduction that torch calls `name`.
pub(super) fn reduce_op(name: &str) -> PyResult<ReduceOp> {
    Ok(match name {
        "SUM" => ReduceOp::Sum,
        "AVG" => ReduceOp::Average,
        "PRODUCT" => ReduceOp::Product,
        // As in `torch.maximum`, a NaN wins. Dropping it would hide a rank that has diverged.
        "MAX" => ReduceOp::Maximum,
        "MIN" => ReduceOp::Minimum,
        "BAND" => ReduceOp::BitAnd,
        "BOR" => ReduceOp::BitOr,
        "BXOR" => ReduceOp::BitXor,
        _ => return Err(invalid(format!("ReduceOp.{name} is not supported"))),
    })
}
