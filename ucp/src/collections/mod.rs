//! Containers that make adding and removing a request cost constant time.

pub(crate) mod owner_index;
pub(crate) mod queue;
pub(crate) mod slots;
