//! Put, get and atomics, and the fences and flushes that order and end them.

use std::ffi::c_void;
use std::ptr;

use rucx_ucp::raw::{Atomic, Core, Outcome, Place, Posted, PutOptions};
use rucx_ucp::{AtomicOp, MemoryKind, Result, SpanMut, Width};

use crate::bindings::*;
use crate::boundary::{invalid, status, status_ptr};
use crate::datatype::{Use, class, element};
use crate::gpu;
use crate::key::remote_key;
use crate::operation::{Param, post_buffer, post_inline};
use crate::request::{store_word, ucp_request_free};
use crate::sgl::access_list;
use crate::state::request::Kind;

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_put_nbx(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    address: u64,
    key: ucp_rkey_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    post_inline(
        (*ep).worker,
        (buffer, count),
        param,
        #[inline(always)]
        |core, bytes| {
            let key = key.as_ref()?;
            core.put_inline((*ep).id, bytes, &key.inner, key.offset(address))
        },
    )
    .unwrap_or_else(|| put(ep, buffer, count, address, key, param))
}

#[inline(never)]
unsafe fn put(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    address: u64,
    key: ucp_rkey_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    if count == 0 {
        return empty_access(ep, param);
    }
    if Param::new(param).datatype().map(class) == Some(UCP_DATATYPE_SGL) {
        return status_ptr(|| {
            access_list(ep, (buffer.cast(), count, Use::Source), Param::new(param))
        });
    }
    post_buffer(
        (*ep).worker,
        (buffer, count, Use::Source),
        param,
        Kind::Send,
        #[inline(always)]
        move |core, data| {
            let key = remote_key(key)?;
            core.put(
                (*ep).id,
                data,
                &key.inner,
                Place::At(key.offset(address)),
                PutOptions::default(),
            )
        },
    )
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_get_nbx(
    ep: ucp_ep_h,
    buffer: *mut c_void,
    count: usize,
    address: u64,
    key: ucp_rkey_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    post_inline(
        (*ep).worker,
        (buffer, count),
        param,
        #[inline(always)]
        |core, bytes| {
            let (key, room) = (
                key.as_ref()?,
                SpanMut::from_raw_parts(buffer.cast(), bytes.len(), MemoryKind::Host),
            );
            core.get_inline((*ep).id, room, &key.inner, key.offset(address))
        },
    )
    .unwrap_or_else(|| get(ep, buffer, count, address, key, param))
}

#[inline(never)]
unsafe fn get(
    ep: ucp_ep_h,
    buffer: *mut c_void,
    count: usize,
    address: u64,
    key: ucp_rkey_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    if count == 0 {
        return empty_access(ep, param);
    }
    if Param::new(param).datatype().map(class) == Some(UCP_DATATYPE_SGL) {
        let list = (buffer.cast_const().cast(), count, Use::Destination);
        return status_ptr(|| access_list(ep, list, Param::new(param)));
    }
    post_buffer(
        (*ep).worker,
        (buffer, count, Use::Destination),
        param,
        Kind::Send,
        #[inline(always)]
        move |core, data| {
            let key = remote_key(key)?;
            core.get((*ep).id, data, &key.inner, Place::At(key.offset(address)))
        },
    )
}

/// An access of no bytes, which needs no key.
#[cold]
#[inline(never)]
unsafe fn empty_access(ep: ucp_ep_h, param: *const ucp_request_param_t) -> ucs_status_ptr_t {
    let done = |_: &mut Core| Ok(Posted::Done(Outcome::default()));
    status_ptr(|| (*ep).enter().submit(Param::new(param), Kind::Send, done))
}

#[inline(always)]
unsafe fn load_word(place: *const c_void, width: Width) -> Result<u64> {
    let mut word = [0; 8];
    match width {
        Width::U32 => gpu::load(place, &mut word[..4]),
        Width::U64 => gpu::load(place, &mut word),
    }
    .map(|()| u64::from_le_bytes(word))
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_atomic_op_nbx(
    ep: ucp_ep_h,
    opcode: ucp_atomic_op_t,
    buffer: *const c_void,
    count: usize,
    address: u64,
    key: ucp_rkey_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    status_ptr(|| {
        let (param, key) = (Param::new(param), remote_key(key)?);
        let width = match (param.datatype().and_then(element), count) {
            (Some(4), 1) => Width::U32,
            (Some(8), 1) => Width::U64,
            _ => return Err(invalid("an atomic takes one contiguous element of 4 or 8 bytes")),
        };
        let (operand, reply) = (load_word(buffer, width)?, param.reply_buffer());
        let op = match (opcode, reply) {
            (UCP_ATOMIC_OP_ADD, _) => AtomicOp::Add(operand),
            (UCP_ATOMIC_OP_AND, _) => AtomicOp::And(operand),
            (UCP_ATOMIC_OP_OR, _) => AtomicOp::Or(operand),
            (UCP_ATOMIC_OP_XOR, _) => AtomicOp::Xor(operand),
            (UCP_ATOMIC_OP_SWAP, _) => AtomicOp::Swap(operand),
            (UCP_ATOMIC_OP_CSWAP, Some(reply)) => {
                AtomicOp::CompareSwap { expected: operand, new: load_word(reply, width)? }
            }
            _ => return Err(invalid("there is no such atomic, or it needs `reply_buffer`")),
        };
        let atomic = Atomic::new(&key.inner, key.offset(address), op, width);
        let kind = reply.map_or(Kind::Send, |reply| Kind::Fetch(reply, width));
        if !param.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL | UCP_OP_ATTR_FIELD_REQUEST)
            && let Some(entered) = (*(*ep).worker).enter_unshared()
            && let Some(old) = entered.state().core.atomic_mapped((*ep).id, atomic)
        {
            reply.map(|reply| store_word(reply, width, old)).transpose()?;
            return Ok(ptr::null_mut());
        }
        let entered = (*ep).enter();
        let request = entered.submit(
            param,
            kind,
            #[inline(always)]
            |core| core.atomic((*ep).id, atomic, reply.is_some()),
        )?;
        // Programs ignore what an update with no reply returns, since UCX never gives it a request.
        let wants_request = UCP_OP_ATTR_FIELD_REPLY_BUFFER
            | UCP_OP_ATTR_FLAG_NO_IMM_CMPL
            | UCP_OP_ATTR_FIELD_REQUEST;
        if request.is_null() || param.has(wants_request) {
            return Ok(request);
        }
        ucp_request_free(request);
        Ok(ptr::null_mut())
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_worker_fence(worker: ucp_worker_h) -> ucs_status_t {
    status(|| {
        (*worker).enter().state().core.fence_all();
        Ok(())
    })
}

/// A flush that completes at once also serves the peers' accesses, and leaves the callbacks to progress.
/// MPI programs poll a window with flushes alone, and Open MPI then never calls anything else.
unsafe fn flush(
    worker: ucp_worker_h,
    param: *const ucp_request_param_t,
    post: impl FnOnce(&mut Core) -> Result<Posted>,
) -> ucs_status_ptr_t {
    let post_and_serve = |core: &mut Core| {
        let posted = post(core)?;
        if matches!(posted, Posted::Done(_)) {
            core.progress();
        }
        Ok(posted)
    };
    status_ptr(|| {
        let entered = (*worker).enter();
        // That progress disarms the worker.
        entered.state().wake_sleepers();
        entered.submit(Param::new(param).may_queue(), Kind::Send, post_and_serve)
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_worker_flush_nbx(
    worker: ucp_worker_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    flush(worker, param, Core::flush_all)
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_ep_flush_nbx(
    ep: ucp_ep_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    flush((*ep).worker, param, |core| core.flush((*ep).id))
}
