//! Ten times the usual load costs ten times as much, and what lies past a limit is refused.

mod endpoints;
mod harness;
mod pieces;
mod processes;
mod refusals;
mod requests;
