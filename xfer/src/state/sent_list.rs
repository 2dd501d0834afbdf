//! What a caller knows of the engine's list of memories.

use std::collections::BTreeMap;

use crate::wire::Message;

/// How much of the list one caller has been sent. Memory that comes and goes between two updates
/// leaves nothing here, so this is never larger than the list.
#[derive(Default)]
pub(super) struct SentList {
    pub(super) version: Option<u64>,
    /// The entries with later ids have not been sent.
    pub(super) last_id: u64,
    /// What has become of entries since they were sent.
    pub(super) changes: BTreeMap<u64, Message<'static>>,
}
