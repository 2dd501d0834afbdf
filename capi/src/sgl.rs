//! Puts and gets of `ucp_dt_make_sgl`: lists of buffers, each with its own key and address.

use std::ffi::c_void;

use rucx_ucp::raw::{Data, Place, Posted, PutOptions};
use rucx_ucp::{Access, Result, Status};

use crate::bindings::*;
use crate::boundary::{array, invalid};
use crate::datatype::{Use, class, span};
use crate::key::{Key, remote_key};
use crate::operation::Param;
use crate::state::request::Kind;

/// One access for each element of the two lists, and one request for them all.
#[inline(never)]
pub(crate) unsafe fn access_list(
    ep: ucp_ep_h,
    (local, count, usage): (*const ucp_dt_local_sgl_t, usize, Use),
    param: Param,
) -> Result<*mut c_void> {
    if param.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
        return Err(Status::NoResource.into());
    }
    let rights = if usage == Use::Source { Access::WRITE } else { Access::READ };
    let elements = read_lists(local, count, rights, param)?;
    (*ep).enter().submit(param, Kind::Send, |core| {
        let mut pending = Vec::new();
        let post = |(data, key, offset): (Data, &Key, u64)| {
            let (id, key, place) = ((*ep).id, &key.inner, Place::At(offset));
            let posted = match usage {
                Use::Source => core.put(id, data, key, place, PutOptions::default())?,
                Use::Destination => core.get(id, data, key, place)?,
            };
            match posted {
                Posted::Done(outcome) => drop(outcome.into_result()?),
                Posted::Pending(id) => pending.push(id),
            }
            Ok(())
        };
        let posted: Result<()> = elements.into_iter().try_for_each(post);
        if let Err(error) = &posted {
            // An error hands every buffer back.
            pending.iter().for_each(|&id| drop(core.abandon(id, error.clone())));
        }
        posted.map(|()| core.join(pending))
    })
}

/// The buffer, key and offset of each element, all checked before any is posted.
unsafe fn read_lists<'a>(
    local: *const ucp_dt_local_sgl_t,
    count: usize,
    rights: Access,
    param: Param,
) -> Result<Vec<(Data, &'a Key, u64)>> {
    let mismatch =
        || invalid("the two lists must be complete, and agree in their counts and lengths");
    let is_alike = param.remote_datatype().map(class) == Some(UCP_DATATYPE_SGL)
        && param.remote_count() == Some(count);
    let remote =
        param.remote().filter(|remote| is_alike && !remote.is_null()).ok_or_else(mismatch)?;
    let remote = remote.cast::<ucp_dt_remote_sgl_t>();
    macro_rules! column {
        ($($field:tt)*) => { given!($($field)*).filter(|it| !it.is_null()).map(|it| array(it, count)) };
    }
    let buffers = column!(local.buffers if UCP_DT_LOCAL_SGL_FIELD_BUFFERS).ok_or_else(mismatch)?;
    let lengths = column!(local.lengths if UCP_DT_LOCAL_SGL_FIELD_LENGTHS).ok_or_else(mismatch)?;
    let handles = column!(local.memhs if UCP_DT_LOCAL_SGL_FIELD_MEMHS);
    let counts = column!(local.counts if UCP_DT_LOCAL_SGL_FIELD_COUNTS);
    let strides = column!(local.strides if UCP_DT_LOCAL_SGL_FIELD_STRIDES);
    let addresses = column!(remote.remote_addrs if UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS)
        .ok_or_else(mismatch)?;
    let keys = column!(remote.rkeys if UCP_DT_REMOTE_SGL_FIELD_RKEYS).ok_or_else(mismatch)?;
    if column!(remote.lengths if UCP_DT_REMOTE_SGL_FIELD_LENGTHS)
        .is_some_and(|theirs| theirs != lengths)
    {
        return Err(mismatch());
    }
    let element = |index: usize| {
        let (stride, handle) = (strides.map_or(0, |all| all[index]), handles.map(|all| all[index]));
        let block = |block: usize| {
            span(
                buffers[index].wrapping_byte_add(block * stride),
                lengths[index],
                handle,
                param.memory_type(),
            )
        };
        let blocks: Result<Vec<_>> = (0..counts.map_or(1, |all| all[index])).map(block).collect();
        let (data, key) = (Data::vectored(blocks?), remote_key(keys[index])?);
        let offset = key.offset(addresses[index]);
        key.inner.check(offset, data.len(), rights).map(|()| (data, key, offset))
    };
    (0..count).map(element).collect()
}
