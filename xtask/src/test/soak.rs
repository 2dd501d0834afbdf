//! The stage that runs a short soak.

use anyhow::Result;

use super::Run;
use super::job::{Job, Kind};

const NAME: &str = "soak";

pub(super) fn run(run: &mut Run) -> Result<()> {
    if run.covers("rucx-soak") && NAME.contains(&run.args.filter) {
        let job = Job::new(NAME, Kind::Program, crate::soak::build("dev")?);
        run.execute(&job.args(["--seconds", "15"]));
    }
    Ok(())
}
