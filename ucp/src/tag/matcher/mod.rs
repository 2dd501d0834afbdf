//! Tag matching: the first posted receive takes the first message that arrived.
//!
//! Both queues are lists in order of age, since the oldest entry is nearly always the one wanted.
//! When a search has to skip many entries, they are hashed, in ordered chains. A message is then
//! looked up once for each distinct shape among the posted receives, and a receive once, whatever the
//! depth of the queues. In the steady state, queueing an entry allocates nothing.

mod chains;
mod expected;
mod pattern;
#[cfg(test)]
mod tests;
mod unexpected;

pub(crate) use expected::Expected;
pub(crate) use pattern::Pattern;
pub(crate) use unexpected::Unexpected;
