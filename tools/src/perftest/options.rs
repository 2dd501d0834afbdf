//! The flags of `rucx perftest`.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::builder::{PossibleValue, PossibleValuesParser};
use clap::{ValueEnum, value_parser};
use rucx_ucs::config::{parse_duration, parse_size};
use serde::{Deserialize, Serialize};

use super::ucx_flags::UcxFlags;

const LARGEST_MESSAGE: usize = 1 << 40;
const MOST_PIECES: usize = 1 << 16;

const EXAMPLES: &str = "\
Examples:
  rucx perftest --pair -t am_lat -x shm      both sides on this host
  rucx perftest --pair -t tag_bw -s 8..64M   a sweep of sizes
  rucx perftest                              on node1, wait for a client
  rucx perftest node1 -t tag_lat             on node2, be that client";

/// Measure latency, bandwidth and message rate
///
/// Takes ucx_perftest's test names and flags. Without SERVER it waits for a client, and runs the
/// test that the client names. Payloads are checked outside the timed part.
#[derive(Clone, Debug, clap::Args)]
#[command(after_help = EXAMPLES, args_override_self = true)]
pub(crate) struct Options {
    /// The host where `rucx perftest` waits, with an optional port
    pub(super) server: Option<String>,

    /// Start both sides on this host, on two cores
    #[arg(long, conflicts_with_all = ["server", "loopback"])]
    pub(super) pair: bool,

    /// Communicate with this process itself
    #[arg(short, conflicts_with = "server")]
    pub(super) loopback: bool,

    /// The TCP port on which the two sides meet
    #[arg(short, default_value_t = 13337, value_parser = value_parser!(u16).range(1..))]
    pub(super) port: u16,

    /// Reach SERVER over IPv6
    #[arg(short = '6')]
    pub(super) ipv6: bool,

    /// The CPUs to run on. With --pair, the server takes the first and the client the second
    #[arg(short, value_name = "LIST", value_delimiter = ',')]
    pub(super) cpus: Vec<usize>,

    /// Run each line of FILE: a name, and then a test's flags. Several files run in every combination
    #[arg(short = 'b', value_name = "FILE")]
    pub(super) batches: Vec<PathBuf>,

    #[command(flatten)]
    pub(super) test: Params,

    #[command(flatten, next_help_heading = "Output")]
    pub(super) format: Format,
}

/// What to measure. The client sends it to the server.
#[derive(Clone, Debug, clap::Args, Serialize, Deserialize)]
pub(super) struct Params {
    /// The test to run
    #[arg(short = 't', value_name = "TEST", value_parser = test_names(), ignore_case = true)]
    pub(super) name: Option<String>,

    /// Message size: 64K; a sweep that doubles, 8..64M; or one message's pieces, 16,48 or 1K:16.
    /// May be repeated [default: 8]
    #[arg(short = 's', value_name = "SIZE", value_parser = parse_sizes)]
    sizes: Vec<Sweep>,

    /// Iterations [default: 1000000, or as many as fit in --time]
    #[arg(short = 'n', value_name = "COUNT", value_parser = value_parser!(u64).range(1..1 << 56))]
    pub(super) iterations: Option<u64>,

    /// About how long to run each size, instead of -n [default: 2s, or 0.3s in a sweep]
    #[arg(long, value_parser = parse_duration, conflicts_with = "iterations")]
    pub(super) time: Option<Duration>,

    /// Warm-up iterations, cut short after 0.1 s
    #[arg(short, value_name = "COUNT", default_value_t = 10_000)]
    pub(super) warmup: u64,

    /// The transport. For tests above UCT, it stands for RUCX_TLS
    #[arg(short = 'x')]
    pub(super) transport: Option<String>,

    /// The device, such as memory, eth0 or mlx5_0:1. Above UCT, it stands for RUCX_NET_DEVICES
    #[arg(short)]
    pub(super) device: Option<String>,

    /// Data layout. UCP tests take one for the sender and one for the receiver
    #[arg(short = 'D', value_name = "LAYOUT", value_delimiter = ',', ignore_case = true)]
    pub(super) layouts: Vec<Layout>,

    /// With -D iov or zcopy: the distance between the starts of a message's pieces
    #[arg(short = 'i', value_name = "SIZE", default_value = "0", value_parser = parse_length)]
    pub(super) stride: usize,

    /// The most operations in flight [default: 32 for most bandwidth tests, otherwise 1]
    #[arg(short = 'O', value_name = "COUNT", value_parser = value_parser!(u32).range(..=1 << 20))]
    outstanding: Option<u32>,

    /// am_bw: the most messages that the receiver has not acknowledged
    #[arg(short = 'W', value_name = "COUNT", default_value_t = 127)]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    pub(super) window: u32,

    /// Active messages: header size. UCT counts it in the size [default: 8]; UCP does not [0]
    #[arg(short = 'H', value_name = "SIZE", value_parser = parse_length)]
    pub(super) header: Option<usize>,

    /// UCP active messages: copy the data of each to the receiver's memory
    #[arg(short = 'y')]
    pub(super) copies_messages: bool,

    /// Puts, gets and atomics: the target makes no progress. This implies --allocated
    #[arg(short = 'o')]
    pub(super) passive_target: bool,

    /// The percentile to print in place of the median
    #[arg(short = 'R', value_name = "RANK", default_value_t = 50.0, value_parser = parse_rank)]
    pub(super) percentile: f64,

    /// How to wait
    #[arg(short = 'E', value_name = "MODE", default_value = "poll", ignore_case = true)]
    pub(super) wait: WaitMode,

    /// Tag tests: probe before each receive, so that every message is unexpected
    #[arg(short = 'U')]
    pub(super) unexpected: bool,

    /// Tag tests: receive with a wildcard tag
    #[arg(short = 'C')]
    pub(super) wildcard: bool,

    /// Memory type: one for both sides, or the sender's and the receiver's [default: host]
    #[arg(short = 'm', value_name = "TYPE", value_delimiter = ',', ignore_case = true)]
    memory_types: Vec<MemoryType>,

    /// Use host memory that rucx allocated instead of the heap
    #[arg(long)]
    pub(super) allocated: bool,

    /// Threads, for tests that compute
    #[arg(short = 'T', value_name = "COUNT", value_parser = value_parser!(u16).range(1..=4096))]
    pub(super) threads: Option<u16>,

    #[command(flatten, next_help_heading = "Indexer tests")]
    #[serde(flatten)]
    pub(super) indexer: IndexerParams,

    #[command(flatten, next_help_heading = "Accepted as ucx_perftest's, with no effect")]
    #[serde(skip)]
    _ucx_flags: UcxFlags,
}

#[derive(Clone, Debug, clap::Args, Serialize, Deserialize)]
pub(super) struct IndexerParams {
    /// The number of queries, instead of the test's own
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..=1 << 16))]
    pub(super) queries: Option<u32>,

    /// The number of keys, instead of the test's own
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..=1 << 25))]
    pub(super) keys: Option<u32>,

    /// 1 FP8, 2 INT8, 3 MXFP8, 4 HiFloat8 or 5 MXFP4
    #[arg(long, value_name = "MODE", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u8).range(1..=5))]
    pub(super) quant_mode: u8,

    /// The instructions to use [default: the first that this CPU has]
    #[arg(long, value_name = "NAME")]
    #[arg(value_parser = Vec::from_iter(rucx_indexer::Kernel::ALL.iter().map(|kernel| kernel.name())))]
    pub(super) kernel: Option<String>,
}

#[derive(Clone, Copy, Debug, clap::Args)]
pub(super) struct Format {
    /// Print only the final figures
    #[arg(short)]
    pub(super) final_only: bool,

    /// Separate thousands in the table
    #[arg(short = 'N')]
    pub(super) groups_digits: bool,

    /// UCP tests: also say which paths the endpoint has, and why it has no others
    #[arg(short = 'X')]
    pub(super) extra_info: bool,

    /// Print no message if a test fails
    #[arg(short)]
    pub(super) quiet: bool,

    /// Print CSV
    #[arg(short = 'v', conflicts_with = "json")]
    pub(super) csv: bool,

    /// Print one line of JSON for each result
    #[arg(long)]
    pub(super) json: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub(super) enum Layout {
    /// UCT: inline (the default, where the message fits)
    Short,
    /// UCT: gathered by copy; the same as bcopy
    Shortiov,
    /// UCT: copied
    Bcopy,
    /// UCT: zero-copy
    Zcopy,
    /// UCP: one buffer (the default)
    Contig,
    /// UCP: the pieces that -s lists
    Iov,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
enum MemoryType {
    /// The CPU's memory
    Host,
    /// The memory of the first visible NVIDIA GPU
    Cuda,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub(super) enum WaitMode {
    /// Call progress in a loop
    Poll,
    /// Sleep until something happens
    Sleep,
}

/// The lengths of one message's pieces.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Size(pub(super) Vec<usize>);

impl Size {
    pub(super) fn bytes(&self) -> usize {
        self.0.iter().fold(0, |sum, &piece| sum.saturating_add(piece))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Sweep(Vec<Size>);

impl Params {
    /// Each message size that `-s` gives.
    pub(super) fn sizes(&self) -> Vec<Size> {
        let sizes: Vec<_> = self.sizes.iter().flat_map(|sweep| sweep.0.clone()).collect();
        if sizes.is_empty() { vec![Size(vec![8])] } else { sizes }
    }

    /// Whether `-m` puts the sender's memory on the GPU, and the receiver's.
    pub(super) fn on_gpu(&self) -> anyhow::Result<[bool; 2]> {
        let types = match self.memory_types[..] {
            [] => [MemoryType::Host; 2],
            [both] => [both; 2],
            [sender, receiver] => [sender, receiver],
            _ => misuse!("-m takes one memory type for the sender and one for the receiver"),
        };
        Ok(types.map(|it| it == MemoryType::Cuda))
    }

    /// For a test that has no use for `-T`.
    pub(super) fn expect_one_thread(&self) -> anyhow::Result<()> {
        if self.threads.is_some_and(|threads| threads > 1) {
            misuse!("this test runs on one thread; leave out -T");
        }
        Ok(())
    }

    /// For a test that times its own runs: whether those since `began` satisfy `-n` or `--time`.
    pub(super) fn is_enough(
        &self,
        runs: usize,
        began: Instant,
        fewest: usize,
        default_time: Duration,
    ) -> bool {
        match self.iterations {
            Some(iterations) => runs as u64 >= iterations,
            None => runs >= fewest && began.elapsed() >= self.time.unwrap_or(default_time),
        }
    }

    /// `-O`, or the test's own `default`.
    pub(super) fn outstanding(&self, default: usize) -> usize {
        self.outstanding.filter(|&count| count > 0).map_or(default, |count| count as usize)
    }
}

fn test_names() -> PossibleValuesParser {
    super::tests().map(|test| PossibleValue::new(test.name).help(test.about)).into()
}

fn parse_length(text: &str) -> Result<usize, String> {
    let bytes = parse_size(text).map_err(|error| error.to_string())?;
    (bytes <= LARGEST_MESSAGE).then_some(bytes).ok_or("the largest size is 1T".into())
}

fn parse_rank(text: &str) -> Result<f64, &'static str> {
    let rank = text.trim().parse().ok().filter(|rank| (0.0..=100.0).contains(rank));
    rank.ok_or("a percentile is a number from 0 to 100")
}

fn parse_sizes(text: &str) -> Result<Sweep, String> {
    if let Some((first, last)) = text.split_once("..") {
        let (first, last) = (parse_length(first)?, parse_length(last.trim_start_matches('='))?);
        if first > last {
            return Err("a sweep goes from the smaller size to the larger".into());
        }
        let next = |&size: &usize| (size < last).then(|| (size * 2).clamp(1, last));
        let sizes = std::iter::successors(Some(first), next);
        return Ok(Sweep(sizes.map(|size| Size(vec![size])).collect()));
    }
    let mut pieces = Vec::new();
    for item in text.trim_end_matches([',', ' ']).split(',') {
        let (length, count) = item.split_once(':').unwrap_or((item, "1"));
        let count = count.trim().parse().ok();
        let count = count.filter(|count| (1..=MOST_PIECES - pieces.len()).contains(count));
        let count = count.ok_or(format!("a message has 1 to {MOST_PIECES} pieces"))?;
        pieces.extend(std::iter::repeat_n(parse_length(length)?, count));
    }
    Ok(Sweep(vec![Size(pieces)]))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sizes(text: &str) -> Vec<Vec<usize>> {
        parse_sizes(text).unwrap().0.into_iter().map(|size| size.0).collect()
    }

    #[test]
    fn sizes_may_be_sweeps_or_pieces() {
        assert_eq!(sizes("0..4"), [[0], [1], [2], [4]]);
        assert_eq!(sizes("1k..3 KiB"), [[1024], [2048], [3072]]);
        assert_eq!(sizes("16, 1K:2,"), [[16, 1024, 1024]]);
        for bad in ["", "8..4", "inf", "8:0", "8:99999999", "8..", "eight"] {
            assert!(parse_sizes(bad).is_err(), "{bad}");
        }
    }
}
