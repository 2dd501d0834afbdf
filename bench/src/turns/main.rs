//! `rucx-turns`: times several contenders on one test, inside one pair of processes.
//!
//! Some hosts move their virtual cores several times a second, which changes every figure up to
//! fourfold, so separate runs cannot be compared. Here the contenders take turns of about a
//! millisecond, and a bare cache line is timed between any two turns.
//!
//! Each round is printed as a line of JSON: `bytes`, the least and the greatest `line_ns`, and each
//! contender's `ns` for one operation. `cargo xtask bench` decides which rounds count.

mod bare;
mod pair;
mod plugin;
mod ring;
mod rounds;
mod ucp;
mod uct;
mod work;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use rucx_ucs::config::{parse_duration, parse_size};

use pair::Pair;
use work::{Contender, IN_FLIGHT_BYTES, Test};

/// Time several contenders on one test, in turns
#[derive(Debug, Parser)]
struct Args {
    test: Test,

    /// `ucp` or `uct` for rucx's Rust APIs, `bare` for no library, `uct_contender` for UCX's libuct,
    /// or `ucp_contender@PATH` for a libucp. Variables may precede the last two, as in a shell
    #[arg(required = true)]
    contenders: Vec<String>,

    #[arg(short = 'x', long, value_parser = ["shm", "tcp"], default_value = "shm")]
    transport: String,

    /// The message sizes
    #[arg(short, long, value_parser = parse_size, value_delimiter = ',', default_value = "8")]
    sizes: Vec<usize>,

    /// How long the rounds of each size go on. From 256 KiB they take three times as long
    #[arg(long, value_parser = parse_duration, default_value = "1s")]
    time: Duration,

    /// Have another process spin on the second rank's core
    #[arg(long)]
    busy: bool,

    /// The shared library that has the contenders of bench/peers
    #[arg(long, value_name = "FILE")]
    plugin: Option<PathBuf>,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let is_valid = |size: &usize| (8..=IN_FLIGHT_BYTES).contains(size) && size.is_multiple_of(8);
    ensure!(args.sizes.iter().all(is_valid), "a size is a multiple of 8 B, up to 8 MiB");
    let links = bare::Links::new(&args.sizes)?;
    pair::run(args.busy, |pair| {
        let mut links = Some(links);
        let open = |words: &String| {
            let mut contender = open(&args, words, &mut links, pair).context(words.clone())?;
            pair.barrier_while(|| contender.progress());
            Ok(contender)
        };
        let contenders = args.contenders.iter().map(open).collect::<Result<_>>()?;
        rounds::run(&args, pair, contenders)
    })
}

/// Starts the contender that `words` names, and connects it to the other rank's.
fn open(
    args: &Args,
    words: &str,
    links: &mut Option<bare::Links>,
    pair: &Pair,
) -> Result<Box<dyn Contender>> {
    Ok(match words {
        "ucp" => Box::new(ucp::Ucp::open(args.test, &args.transport, pair)?),
        "uct" => Box::new(uct::Uct::open(args.test, &args.transport, pair)?),
        "bare" => links.take().context("it is named twice")?.open(args.test, &args.transport, pair),
        _ => {
            let Some(path) = &args.plugin else { bail!("a contender in C needs --plugin") };
            Box::new(plugin::Plugin::open(path, words, args.test, &args.transport, pair)?)
        }
    })
}
