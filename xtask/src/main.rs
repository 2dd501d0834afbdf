//! `cargo xtask`: the project's build and test tasks, the same for developers and CI.
//!
//! Each task is a module with an `Args` struct and a `run` function.

mod api;
mod bench;
mod bindgen;
mod clients;
mod compat;
mod dist;
mod gpu_kit;
mod install;
mod isolated;
mod package;
mod paths;
mod ptx;
mod shell;
mod soak;
mod test;
mod vm;
mod wheel;

use std::process::ExitCode;

use clap::Parser;

#[derive(Debug, Parser)]
#[command(bin_name = "cargo xtask", about = "The project's build and test tasks")]
enum Task {
    Test(test::Args),
    /// Make the optimised, sanitized and other special builds that the tests will need
    Prebuild,
    Bench(bench::Args),
    /// Install the Debian packages and peers that tests and benchmarks use
    Install(install::Args),
    /// Regenerate the checked-in bindings
    Bindgen(bindgen::Args),
    /// Regenerate the PTX of the GPU kernels
    Ptx(ptx::Args),
    Soak(soak::Args),
    /// Regenerate the listings of the public API
    Api(api::Args),
    Package(package::Args),
    Wheel(wheel::Args),
    Vm(vm::Args),
    Clients(clients::Args),
    Compat(compat::Args),
    Dist(dist::Args),
    GpuKit(gpu_kit::Args),
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Test(args) => test::run(&args),
        Task::Prebuild => test::prebuild::run(),
        Task::Bench(args) => bench::run(&args),
        Task::Install(args) => install::run(&args),
        Task::Bindgen(args) => bindgen::run(&args),
        Task::Ptx(args) => ptx::run(&args),
        Task::Api(args) => api::run(&args),
        Task::Package(args) => package::run(&args),
        Task::Wheel(args) => wheel::run(&args),
        Task::Clients(args) => clients::run(&args),
        Task::Compat(args) => compat::run(&args),
        Task::Soak(args) => soak::run(&args),
        Task::Dist(args) => dist::run(&args),
        Task::GpuKit(args) => gpu_kit::run(&args),
        Task::Vm(args) => Ok(vm::run(&args)),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
