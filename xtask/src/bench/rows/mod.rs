//! The rows of the table. A layer is one module, and one entry in [`all`].

mod indexer;
mod libucp;
mod ucc;
mod ucp;
mod uct;
mod xfer;

use super::row::Row;

pub(super) fn all() -> Vec<Row> {
    [uct::rows, ucp::rows, ucp::sweep, ucc::rows, libucp::rows, xfer::rows, indexer::rows]
        .into_iter()
        .flat_map(|rows| rows())
        .collect()
}
