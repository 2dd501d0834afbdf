//! The header of the user's tagged messages.
//!
//! A tag of ucp has no room for the user's beside the communicator and the sender. So these messages
//! travel as active messages, whose data ucp holds until the communicator has matched them.
#![allow(unsafe_code)]

use rucx_ucp::raw::{Core, MessageId, RequestId};
use rucx_ucs::wire::Reader;

use super::Route;
use crate::DataType;

/// What a receiver knows of a tagged message before it has the data.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Envelope {
    pub(crate) sender: usize,
    pub(crate) tag: u64,
    pub(crate) data_type: DataType,
    /// In bytes.
    pub(crate) len: usize,
    /// Whether the sender has spent credit on it.
    pub(crate) is_charged: bool,
    /// Its place among the communicator's arrivals.
    pub(crate) serial: u64,
}

/// What has happened to the tagged messages of a communicator.
pub(crate) enum TaggedEvent {
    Arrived(Envelope),
    /// A transfer has ended, and its outcome can be taken.
    Completed(RequestId),
}

impl Envelope {
    pub(crate) fn header(
        route: Route,
        tag: u64,
        data_type: DataType,
        is_charged: bool,
    ) -> [[u8; 8]; 4] {
        let [from, to] = route.to_bytes();
        [from, to, tag.to_le_bytes(), [data_type as u8, is_charged.into(), 0, 0, 0, 0, 0, 0]]
    }

    /// Parses the header of `message`. The serial is left at zero.
    pub(super) fn read(core: &Core, message: MessageId) -> Option<(Route, Self)> {
        let info = core.message(message).ok()?;
        // SAFETY: the core holds the header, unchanged, for as long as it is borrowed.
        let header = unsafe { std::slice::from_raw_parts(info.header.as_ptr(), info.header_len) };
        let mut reader = Reader::new(header, "header of a tagged message");
        let route = Route::read(&mut reader).ok()?;
        let (tag, [data_type, is_charged]) = (reader.u64().ok()?, reader.array().ok()?);
        let envelope = Self {
            sender: route.from.1,
            tag,
            data_type: *DataType::ALL.get(usize::from(data_type))?,
            len: info.len,
            is_charged: is_charged != 0,
            serial: 0,
        };
        Some((route, envelope))
    }
}
