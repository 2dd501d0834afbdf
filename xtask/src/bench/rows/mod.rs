//! The rows of the table. A layer is one module, and one entry in [`all`].

mod indexer;
mod libucp;
mod ucp;
mod uct;

use super::row::Row;

pub(super) fn all() -> Vec<Row> {
    [uct::rows, ucp::rows, ucp::sweep, libucp::rows, indexer::rows]
        .into_iter()
        .flat_map(|rows| rows())
        .collect()
}
