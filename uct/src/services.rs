//! What a context lends to its transports.

use std::sync::Arc;

use rucx_ucs::{AsyncContext, Config};

use crate::memory::Registry;

#[derive(Clone, Debug)]
pub(crate) struct Services {
    pub(crate) config: Config,
    pub(crate) async_context: AsyncContext,
    pub(crate) regions: Arc<Registry>,
}
