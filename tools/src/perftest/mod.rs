//! `rucx perftest`: benchmarks with `ucx_perftest`'s names and flags, and more.
//!
//! A family of tests is one module with a `TESTS` table, listed in [`FAMILIES`]. Its tests get a
//! [`Session`] with the options and the other side. They time a [`Workload`] with
//! [`Session::measure`], or time themselves and pass a [`Measurement`] to [`Session::report`].

mod batch;
mod clock;
mod collectives;
mod gpu;
mod indexer;
mod meter;
mod one_sided;
mod options;
mod pairing;
mod pattern;
mod pieces;
mod report;
mod session;
mod traffic;
mod ucp;
mod uct;
mod ucx_flags;
mod xfer;

use std::process::ExitCode;

use anyhow::{Context, Result};
use rucx_ucs::Config;

use meter::{Measurement, Meter, Shape};
use options::Layout;
pub(crate) use options::Options;
use session::{Session, Workload};

const FAMILIES: &[&[Test]] =
    &[uct::TESTS, ucp::TESTS, traffic::TESTS, collectives::TESTS, xfer::TESTS, indexer::TESTS];

/// The families that take `-m cuda`.
const WITH_GPU_MEMORY: &[&[Test]] = &[ucp::TESTS, collectives::TESTS, xfer::TESTS];

/// One value of `-t`.
struct Test {
    name: &'static str,
    about: &'static str,
    sides: Sides,
    run: fn(&mut Session) -> Result<()>,
}

impl Test {
    const fn paired(
        name: &'static str,
        about: &'static str,
        run: fn(&mut Session) -> Result<()>,
    ) -> Self {
        Self { name, about, sides: Sides::Two, run }
    }
}

/// Which processes take part in a test.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Sides {
    /// A client, which measures, and a server. With `-l`, one process is both.
    Two,
    /// Nothing is paired: the test runs alone, or joins the ranks of its launcher by itself.
    Own,
}

fn tests() -> impl Iterator<Item = &'static Test> {
    FAMILIES.iter().copied().flatten()
}

fn find(name: &str) -> Result<&'static Test> {
    tests().find(|test| test.name == name).with_context(|| format!("there is no test {name:?}"))
}

pub(crate) fn run(options: Options, config: Config) -> Result<ExitCode> {
    let mut session = Session::open(options, config)?;
    let mut run_all = || {
        while session.next_test()? {
            run_test(&mut session)?;
        }
        Ok(())
    };
    let outcome = run_all();
    session.close(outcome)
}

fn run_test(session: &mut Session) -> Result<()> {
    let test = find(session.test_name())?;
    let takes_gpu_memory = WITH_GPU_MEMORY.iter().copied().flatten().any(|it| it.name == test.name);
    if session.params.on_gpu()?.contains(&true) && !takes_gpu_memory {
        misuse!(
            "{} takes only host memory; -m cuda is for UCP, collective and xfer tests",
            test.name
        );
    }
    let has_pieces =
        session.params.layouts.iter().any(|it| matches!(it, Layout::Iov | Layout::Zcopy));
    if session.params.stride > 0 && !has_pieces {
        misuse!("-i spreads a message's pieces, and so needs -D iov or -D zcopy");
    }
    (test.run)(session)
}
