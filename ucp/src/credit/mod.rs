//! Flow control: credits bound the memory that a receiver spends on unexpected messages.

pub(crate) mod balance;
mod grant;
pub(crate) mod throttled;
