//! The rows of the table. A layer is one module, and one entry in [`all`].

mod uct;

use super::row::Row;

pub(super) fn all() -> Vec<Row> {
    [uct::rows].into_iter().flat_map(|rows| rows()).collect()
}
