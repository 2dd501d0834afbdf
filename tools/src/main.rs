//! The `rucx` command.
//!
//! Each subcommand is a module with an `Args` struct and a `run` function. A failure prints one
//! message and exits 1; wrong usage exits 2.

#[macro_use]
mod output;

mod child;
mod completions;
mod doctor;
mod exec;
mod gpus;
mod indexer;
mod info;
mod perftest;
mod refused;
mod replace;
mod run;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};
use rucx_ucs::Config;
use rucx_ucs::config::Sources;

#[derive(Debug, Parser)]
#[command(
    name = "rucx",
    version,
    about = "Inspect, check and measure rucx, and run programs on it"
)]
enum Command {
    Info(info::Args),
    Doctor(doctor::Args),
    Perftest(Box<perftest::Options>),
    Run(run::Args),
    Exec(exec::Args),
    Indexer(indexer::Args),
    Completions(completions::Args),
}

fn main() -> ExitCode {
    run(Command::parse()).unwrap_or_else(|error| output::fail(&error))
}

fn run(command: Command) -> Result<ExitCode> {
    // The program's own libucp reports on the settings, and is more lenient with UCX's.
    let config = match command {
        Command::Exec(_) => Sources::new().replaces_ucx(true).read()?,
        _ => settings()?,
    };
    match command {
        Command::Info(args) => info::run(&args, &config),
        Command::Doctor(args) => doctor::run(&args, &config),
        Command::Perftest(options) => perftest::run(*options, config),
        Command::Run(args) => run::run(&args),
        Command::Exec(args) => exec::run(&args, &config),
        Command::Indexer(args) => indexer::run(&args),
        Command::Completions(args) => completions::run(&args, Command::command()),
    }
}

fn settings() -> Result<Config> {
    let config = Config::from_env()?;
    rucx_ucs::log_to_stderr(config.log_level());
    config.log_warnings();
    Ok(config)
}
