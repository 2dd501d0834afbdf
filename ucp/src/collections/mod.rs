//! Containers that make adding and removing a request cost constant time, or keep endpoints small.

pub(crate) mod lazy_box;
pub(crate) mod owner_index;
pub(crate) mod queue;
pub(crate) mod range;
pub(crate) mod slots;
