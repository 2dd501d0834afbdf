//! Datatypes: from a buffer, a count and a `ucp_datatype_t` to ucp's description of the bytes.

use std::ffi::c_void;
use std::ptr;

use rucx_ucp::raw::{Data, Packer};
use rucx_ucp::{Error, Result, Span, Status};

use crate::bindings::*;
use crate::boundary::{array, into_handle, invalid, status};
use crate::gpu;

const CLASS: u64 = UCP_DATATYPE_CLASS_MASK as u64;

/// `ucp_dt_make_contig`.
pub(crate) const fn contiguous(element: usize) -> ucp_datatype_t {
    (element as u64) << UCP_DATATYPE_SHIFT
}

pub(crate) fn class(datatype: ucp_datatype_t) -> ucp_dt_type {
    (datatype & CLASS) as ucp_dt_type
}

/// The size of an element of a contiguous datatype.
#[inline(always)]
pub(crate) fn element(datatype: ucp_datatype_t) -> Option<usize> {
    (class(datatype) == UCP_DATATYPE_CONTIG).then_some((datatype >> UCP_DATATYPE_SHIFT) as usize)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Use {
    Source,
    Destination,
}

/// A range of memory of the type `given`. With its memory handle, an adapter can use it with no copy.
#[inline(always)]
pub(crate) unsafe fn span<'a>(
    start: *const c_void,
    len: usize,
    handle: Option<ucp_mem_h>,
    given: Option<ucs_memory_type_t>,
) -> Result<Span<'a>> {
    match handle.and_then(|handle| handle.as_ref()) {
        _ if len == 0 => Ok(Span::from(&[])),
        Some(memory) => memory.span(start, len),
        None => Ok(Span::from_raw_parts(start.cast(), len, gpu::kind_of(start, given)?)),
    }
}

#[inline(never)]
pub(crate) unsafe fn scattered(
    buffer: *const c_void,
    count: usize,
    datatype: ucp_datatype_t,
    (usage, given): (Use, Option<ucs_memory_type_t>),
) -> Result<Data> {
    match class(datatype) {
        UCP_DATATYPE_IOV => {
            let pieces =
                array(buffer.cast::<ucp_dt_iov_t>(), count).iter().filter(|piece| piece.length > 0);
            let spans = pieces.map(|piece| span(piece.buffer, piece.length, None, given));
            spans.collect::<Result<Vec<_>>>().map(Data::vectored)
        }
        UCP_DATATYPE_GENERIC => {
            Ok(Data::packed(Box::new((*Generic::of(datatype)).start(buffer, count, usage)?)))
        }
        _ => Err(invalid("this call takes a contiguous, an IOV or a generic datatype")),
    }
}

/// A datatype of the program's. Its address leaves room for the class in the low bits.
#[repr(align(8))]
struct Generic {
    ops: ucp_generic_dt_ops_t,
    context: *mut c_void,
}

/// One buffer of such a type, from the start of its operation to the end. It may outlive the type.
struct Packing {
    ops: ucp_generic_dt_ops_t,
    state: *mut c_void,
}

// SAFETY: the state is used by whichever thread has the worker, which is what UCX does too.
unsafe impl Send for Packing {}

impl Generic {
    fn of(datatype: ucp_datatype_t) -> *mut Self {
        ptr::with_exposed_provenance_mut((datatype & !CLASS) as usize)
    }

    unsafe fn start(&self, buffer: *const c_void, count: usize, usage: Use) -> Result<Packing> {
        let state = match usage {
            Use::Source => self.ops.start_pack.map(|start| start(self.context, buffer, count)),
            Use::Destination => {
                self.ops.start_unpack.map(|start| start(self.context, buffer.cast_mut(), count))
            }
        };
        Ok(Packing { ops: self.ops, state: state.ok_or_else(incomplete)? })
    }
}

fn incomplete() -> Error {
    invalid("the generic datatype lacks a function that the operation needs")
}

impl Packer for Packing {
    fn packed_len(&self) -> usize {
        // SAFETY: the state came from this datatype's start function, and has not been finished.
        self.ops.packed_size.map_or(0, |packed_size| unsafe { packed_size(self.state) })
    }

    fn pack(&mut self, offset: usize, fragment: &mut [u8]) -> Result<usize> {
        let pack = self.ops.pack.ok_or_else(incomplete)?;
        // SAFETY: as above, and the function is told how much room there is.
        Ok(unsafe { pack(self.state, offset, fragment.as_mut_ptr().cast(), fragment.len()) })
    }

    fn unpack(&mut self, offset: usize, fragment: &[u8]) -> Result<()> {
        let unpack = self.ops.unpack.ok_or_else(incomplete)?;
        // SAFETY: as above.
        match unsafe { unpack(self.state, offset, fragment.as_ptr().cast(), fragment.len()) } {
            UCS_OK.. => Ok(()),
            code => Err(Error::new(
                Status::from_code(code).unwrap_or(Status::IoError),
                "the datatype's unpack function failed",
            )),
        }
    }
}

impl Drop for Packing {
    fn drop(&mut self) {
        // SAFETY: this is the state's last use.
        self.ops.finish.inspect(|finish| unsafe { finish(self.state) });
    }
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_dt_create_generic(
    ops: *const ucp_generic_dt_ops_t,
    context: *mut c_void,
    datatype: *mut ucp_datatype_t,
) -> ucs_status_t {
    let address = into_handle(Generic { ops: *ops, context }).expose_provenance();
    datatype.write(address as u64 | u64::from(UCP_DATATYPE_GENERIC));
    UCS_OK
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_dt_destroy(datatype: ucp_datatype_t) {
    if class(datatype) == UCP_DATATYPE_GENERIC {
        drop(Box::from_raw(Generic::of(datatype)));
    }
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_dt_query(
    datatype: ucp_datatype_t,
    attr: *mut ucp_datatype_attr_t,
) -> ucs_status_t {
    status(|| {
        let count = given!(attr.count if UCP_DATATYPE_ATTR_FIELD_COUNT).unwrap_or(1);
        let buffer =
            given!(attr.buffer if UCP_DATATYPE_ATTR_FIELD_BUFFER).filter(|it| !it.is_null());
        answer!(attr.packed_size if UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE => match (element(datatype), buffer) {
            (Some(element), _) => element.saturating_mul(count),
            (None, Some(buffer)) => {
                scattered(buffer, count, datatype, (Use::Source, Some(UCS_MEMORY_TYPE_HOST)))?.len()
            }
            (None, None) => return Err(invalid("the size of this datatype depends on its buffer")),
        });
        Ok(())
    })
}
