//! `cargo xtask test`: runs all that this machine can run, and lists the rest with reasons.
//!
//! A new kind of test is a function and a row in [`STAGES`].

mod cargo;
mod clients;
mod cuda;
mod guest;
mod instructions;
mod job;
mod launchers;
pub(crate) mod prebuild;
mod profiles;
mod python;
mod repeats;
mod report;
mod sanitizer;
mod soak;
mod unprivileged;

use std::collections::BTreeSet;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::Result;
use clap::builder::PossibleValuesParser;

use self::job::Job;
use self::report::Report;
use crate::{install, vm};

/// Run every test that this machine can run, and list the others with the reason
#[derive(Debug, clap::Args)]
#[command(after_help = "Example: cargo xtask test -p rucx-uct -s tests -s guest rc::")]
pub(crate) struct Args {
    /// Install what is missing, and fail on a skip that is not for want of hardware [or: CI=true]
    #[arg(long)]
    all: bool,
    /// Only install the stages' Debian packages, and prepare the guest's kernel
    #[arg(long, exclusive = true)]
    install: bool,
    /// Run only this stage. `guest` runs what the stages before it could not
    #[arg(short, long, value_parser = PossibleValuesParser::new(STAGES.iter().map(|s| s.name)))]
    stage: Vec<String>,
    /// Also run the long tests and the repeats that the stages otherwise leave out
    #[arg(long)]
    full: bool,
    /// Test only this package
    #[arg(short, long)]
    package: Vec<String>,
    /// Run only the tests and examples whose names contain this
    #[arg(default_value = "", hide_default_value = true)]
    filter: String,
}

struct Stage {
    name: &'static str,
    /// The Debian packages that `--all` installs first.
    packages: &'static [&'static str],
    run: fn(&mut Run) -> Result<()>,
}

/// This stage takes as long as all the others, which run its tests at a small size.
const ONLY_BY_NAME: &str = "heavy";

const STAGES: &[Stage] = &[
    Stage { name: "tests", packages: &["iproute2", "nftables"], run: cargo::tests },
    Stage { name: "heavy", packages: &["iproute2", "nftables"], run: cargo::heavy },
    Stage { name: "soak", packages: &["iproute2", "nftables"], run: soak::run },
    Stage { name: "docs", packages: &[], run: cargo::doc_tests },
    Stage { name: "examples", packages: &[], run: cargo::examples },
    Stage { name: "launchers", packages: &["iproute2"], run: launchers::run },
    Stage { name: "cuda", packages: &[], run: cuda::run },
    Stage { name: "python", packages: &["iproute2"], run: python::run },
    // These five come late, to give `prebuild` time for their builds.
    Stage { name: "clients", packages: crate::clients::PACKAGES, run: clients::run },
    Stage { name: "instructions", packages: instructions::PACKAGES, run: instructions::run },
    Stage { name: "loom", packages: &[], run: cargo::loom },
    Stage { name: "link", packages: install::LINK_PACKAGES, run: cargo::link },
    Stage { name: "sanitizer", packages: &["iproute2", "nftables"], run: sanitizer::run },
    // Last, because it runs the RDMA tests that the other stages deferred.
    Stage { name: "guest", packages: vm::PACKAGES, run: guest::run },
];

/// What the stages share.
struct Run<'a> {
    args: &'a Args,
    /// Whether to install what is missing.
    all: bool,
    report: Report,
    /// Work that needs RDMA devices which this machine lacks.
    for_guest: Vec<Job>,
}

impl Run<'_> {
    /// Whether the command line leaves `package` in.
    fn covers(&self, package: &str) -> bool {
        self.args.package.is_empty() || self.args.package.iter().any(|name| name == package)
    }

    /// Runs `job` here and records the result. Tests that ask for RDMA are kept for the guest.
    fn execute(&mut self, job: &Job) {
        let deferred = self.report.record(job, &job.run(), guest::can_help);
        if !deferred.is_empty() {
            self.for_guest.push(job.only(deferred));
        }
    }
}

/// Installs in one go what the stages would install one after the other.
fn install_all() -> Result<()> {
    let packages = BTreeSet::from_iter(STAGES.iter().flat_map(|stage| stage.packages).copied());
    install::debian(&Vec::from_iter(packages))?;
    vm::prepare()
}

pub(crate) fn run(args: &Args) -> Result<ExitCode> {
    if args.install {
        return install_all().map(|()| ExitCode::SUCCESS);
    }
    let all = args.all || std::env::var("CI").is_ok_and(|value| value == "true");
    let mut run = Run { args, all, report: Report::default(), for_guest: Vec::new() };
    let chosen = |stage: &&Stage| {
        args.stage.is_empty() && stage.name != ONLY_BY_NAME
            || args.stage.contains(&stage.name.into())
    };
    let mut times = String::new();
    for stage in STAGES.iter().filter(chosen) {
        println!("\n==== {} ====", stage.name);
        let started = Instant::now();
        let installed = if run.all { install::debian(stage.packages) } else { Ok(()) };
        if let Err(error) = installed.and_then(|()| (stage.run)(&mut run)) {
            run.report.fail(format!("stage {}: {error:#}", stage.name));
        }
        let seconds = started.elapsed().as_secs();
        println!("==== {} took {seconds} s ====", stage.name);
        times += &format!("{seconds:5} s  {}\n", stage.name);
    }
    guest::give_up(&mut run, "add `--stage guest`");
    print!("\n==== summary ====\n{times}{}", run.report.summary(all));
    Ok(if run.report.is_green(all) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
