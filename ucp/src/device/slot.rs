//! The place of a context's back end, which may be named after its workers have been made.

use std::sync::{Arc, OnceLock};

use rucx_ucs::{Error, Result, Status};

use super::Device;

#[derive(Clone, Debug, Default)]
pub(crate) struct DeviceSlot(Arc<OnceLock<Arc<dyn Device>>>);

impl DeviceSlot {
    pub(crate) fn set(&self, device: Arc<dyn Device>) -> Result<()> {
        let taken = |_| Error::new(Status::AlreadyExists, "the context has a device already");
        self.0.set(device).map_err(taken)
    }

    pub(crate) fn get(&self) -> Result<&Arc<dyn Device>> {
        let cause = "device memory needs a back end: call `Context::set_device` first";
        self.0.get().ok_or_else(|| Error::new(Status::Unsupported, cause))
    }
}
