//! Limits and load: what the host's limits do, that cost grows linearly with the load, and that
//! input past a documented limit is refused.

mod endpoints;
mod pieces;
mod processes;
mod refusals;
mod requests;
mod resources;
mod scaling;
mod setup;
