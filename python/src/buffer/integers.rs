//! Arguments that are whole numbers: one, a list, or an array of any integer type and strides.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyInt, PyList, PyRange, PyTuple};
use rucx_ucp::MemoryKind;

use super::{Array, Number};
use crate::error::invalid;

/// A copy of the numbers, which Python code cannot change after they have been checked.
pub(crate) struct Integers {
    /// Empty for a single number.
    pub(crate) shape: Vec<usize>,
    /// In row-major order.
    pub(crate) values: Vec<i64>,
}

impl Integers {
    /// `name` is the argument's, for errors.
    pub(crate) fn of(name: &str, object: &Bound<'_, PyAny>) -> PyResult<Self> {
        if object.is_instance_of::<PyInt>() {
            return Ok(Self { shape: Vec::new(), values: vec![object.extract()?] });
        }
        let is_sequence = object.is_instance_of::<PyList>()
            || object.is_instance_of::<PyTuple>()
            || object.is_instance_of::<PyRange>();
        if is_sequence {
            let mut values = with_capacity(name, object.len()?)?;
            for item in object.try_iter()? {
                values.push(item?.extract()?);
            }
            return Ok(Self { shape: vec![values.len()], values });
        }
        let array = Array::of(object)?;
        if array.kind != MemoryKind::Host {
            return Err(invalid(format!("{name} is on a GPU; pass {name}.cpu()")));
        }
        let count = array.shape.iter().fold(1_usize, |count, &size| count.saturating_mul(size));
        let mut values = with_capacity(name, count)?;
        let copy = match (array.number, array.element_bytes) {
            _ if count == 0 => |_: &Array, _, _, _: &mut Vec<i64>| {},
            (Number::Signed, 1) => copy::<i8>,
            (Number::Signed, 2) => copy::<i16>,
            (Number::Signed, 4) => copy::<i32>,
            // One of 2^63 or more turns negative, and so stays out of every range.
            (Number::Signed | Number::Unsigned, 8) => copy::<i64>,
            (Number::Unsigned, 1) => copy::<u8>,
            (Number::Unsigned, 2) => copy::<u16>,
            (Number::Unsigned, 4) => copy::<u32>,
            _ => {
                let cause = format!("{name} must hold integers in this machine's byte order");
                return Err(PyTypeError::new_err(cause));
            }
        };
        copy(&array, 0, 0, &mut values);
        Ok(Self { shape: array.shape.to_vec(), values })
    }
}

fn with_capacity(name: &str, count: usize) -> PyResult<Vec<i64>> {
    let mut values = Vec::new();
    values
        .try_reserve_exact(count)
        .map_err(|_| invalid(format!("{name} has too many elements")))?;
    Ok(values)
}

/// Appends the elements along the axes from `axis` on, the first of which is `offset` bytes in.
fn copy<T: Into<i64>>(array: &Array, axis: usize, offset: isize, values: &mut Vec<i64>) {
    let (size, stride) = array.shape.get(axis).map_or((1, 0), |&size| (size, array.stride(axis)));
    let offsets = (0..size as isize).map(|index| offset + index * stride);
    if axis + 1 < array.shape.len() {
        return offsets.for_each(|offset| copy::<T>(array, axis + 1, offset, values));
    }
    // SAFETY: the exporter vouches for the element at each index, which is host memory of this type.
    let read = |offset| unsafe { array.as_ptr().offset(offset).cast::<T>().read_unaligned() };
    values.extend(offsets.map(|offset| read(offset).into()));
}
