//! The stage that runs two short soaks: one with every fault, and one in which nothing may fail,
//! as an ordinary user.

use anyhow::Result;

use super::job::{Job, Kind};
use super::{Run, unprivileged};
use crate::{paths, shell};

const NAME: &str = "soak";

pub(super) fn run(run: &mut Run) -> Result<()> {
    if run.covers("rucx-soak") && NAME.contains(&run.args.filter) {
        shell::build_debug(&["rucx-soak"])?;
        let program = paths::target().join("debug/rucx-soak");
        run.execute(&Job::new(NAME, Kind::Program, &program).args(["--seconds", "15"]));
        let job = Job::new("soak --survivable", Kind::Program, &program);
        unprivileged::execute(run, &job.args(["--seconds", "10", "--survivable"]))?;
    }
    Ok(())
}
