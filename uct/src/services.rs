//! The parts of a context that its transports use.

use std::sync::{Arc, Mutex};

use rucx_ucs::{AsyncContext, Config, Error};

use crate::memory::Registry;

#[derive(Clone, Debug)]
pub(crate) struct Services {
    pub(crate) config: Config,
    pub(crate) async_context: AsyncContext,
    pub(crate) regions: Arc<Registry>,
    /// The devices that discovery has skipped, each with the reason.
    pub(crate) unusable_devices: Arc<Mutex<Vec<(String, Error)>>>,
}
