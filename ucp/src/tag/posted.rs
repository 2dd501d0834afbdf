//! A tagged receive while it is in the matcher.

use rucx_ucs::table::Id;
use rucx_uct::HostSpan;

use crate::buffer::data::Data;
use crate::ids::{EndpointId, RequestId};
use crate::request::completion::CompletionPtr;
use crate::request::record::{CompletionTarget, Request, Role, Stage};
use crate::request::table::Requests;

#[derive(Clone, Copy, Debug)]
pub(crate) enum PostedReceive {
    Request(RequestId),
    /// The caller's record is all the request that it has, unless its message takes several steps.
    Record(CompletionPtr, HostSpan<'static>),
}

impl PostedReceive {
    /// Its request, which is made now if it has none. Call this at most once.
    pub(crate) fn into_request(self, requests: &mut Requests) -> RequestId {
        match self {
            Self::Request(id) => id,
            Self::Record(record, buffer) => {
                let request = Request::new(
                    EndpointId::NONE,
                    Role::Recv,
                    Stage::Posted,
                    Data::contiguous(buffer.span()),
                );
                let id = requests.insert_with(|| Request {
                    target: CompletionTarget::Recorded(record),
                    ..request
                });
                record.set_request(id);
                id
            }
        }
    }
}

/// How the matcher gets an id for a receive that it hashes.
#[inline(always)]
pub(crate) fn identify(requests: &mut Requests) -> impl FnMut(PostedReceive) -> Id {
    |receive| receive.into_request(requests).0
}

impl PartialEq for PostedReceive {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Request(a), Self::Request(b)) => a == b,
            (Self::Record(a, _), Self::Record(b, _)) => a == b,
            _ => false,
        }
    }
}

impl From<Id> for PostedReceive {
    #[inline(always)]
    fn from(id: Id) -> Self {
        Self::Request(RequestId(id))
    }
}

impl TryFrom<PostedReceive> for Id {
    type Error = ();

    fn try_from(receive: PostedReceive) -> Result<Self, ()> {
        if let PostedReceive::Request(id) = receive { Ok(id.0) } else { Err(()) }
    }
}
