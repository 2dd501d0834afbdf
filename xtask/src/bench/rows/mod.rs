//! The rows. A layer is one module, and one entry in [`Part::groups`].

mod indexer;
mod messages;
mod python;
mod scale;
mod scaling;
mod torch;
mod ucc;
mod xfer;

use super::row::Group;

/// The rows that are kept and published together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Part {
    /// Messages and remote accesses, whose contenders take turns
    Messages,
    /// Collectives, transfers and the rest, from separate runs
    Others,
    /// What an MPI job costs as it grows
    Scale,
}

impl Part {
    pub(super) const ALL: [Self; 3] = [Self::Messages, Self::Others, Self::Scale];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Messages => "messages",
            Self::Others => "others",
            Self::Scale => "scale",
        }
    }

    pub(super) fn groups(self) -> Vec<Group> {
        let layers =
            [scaling::rows, ucc::rows, torch::rows, xfer::rows, python::rows, indexer::rows];
        match self {
            Self::Messages => messages::groups(),
            Self::Others => layers.into_iter().flat_map(|rows| rows()).map(Group::from).collect(),
            Self::Scale => scale::rows().into_iter().map(Group::from).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Part;

    #[test]
    fn no_two_rows_have_one_name() {
        let mut names = std::collections::BTreeSet::new();
        for row in Part::ALL.into_iter().flat_map(Part::groups).flat_map(|group| group.rows) {
            assert!(names.insert(row.name.clone()), "{}", row.name);
        }
    }
}
