//! The flags of `ucx_perftest` that ask for what rucx does anyway, and those that it refuses.

use crate::refused::{Refused, Tool};

#[derive(Clone, Debug, Default, clap::Args)]
pub(super) struct UcxFlags {
    /// Handle peer failure, as rucx always does
    #[arg(short = 'e')]
    error_handling: bool,

    /// Enable wake-ups, which every worker has
    #[arg(short = 'I')]
    wakeup: bool,

    /// Register the buffers beforehand, as every test does
    #[arg(short = 'z')]
    preregistered: bool,

    /// A hint to register lazily. Only an adapter's registration touches pages, and that is never lazy
    #[arg(short = 'B')]
    nonblocking: bool,

    /// Check the payloads, as every test does
    #[arg(short = 'V')]
    validate: bool,

    /// The worker's thread mode: single or serialized
    #[arg(short = 'M', value_name = "MODE", value_parser = thread_mode)]
    thread_mode: Option<String>,

    /// Asynchronous progress: thread, thread_spinlock or thread_mutex
    #[arg(short = 'A', value_name = "MODE", value_parser = async_mode)]
    async_mode: Option<String>,

    /// How a stream is received: recv
    #[arg(short = 'r', value_name = "MODE", value_parser = receive_mode)]
    receive_mode: Option<String>,

    #[command(flatten)]
    refused: Refused<Self>,
}

impl Tool for UcxFlags {
    const REFUSED: &[(&str, &str)] = {
        const KERNELS: &str = "it is for tests in which a GPU kernel posts the operations";
        const DAEMON: &str = "it has no daemon on a DPU to hand operations to";
        &[
            ("-a DEVICE", KERNELS),
            ("-L LEVEL", KERNELS),
            ("-F SIZE", KERNELS),
            ("-Y MODE", KERNELS),
            ("-g IP", DAEMON),
            ("-G IP", DAEMON),
            ("--daemon-local IP", DAEMON),
            ("--daemon-remote IP", DAEMON),
            ("-K PORT", "the two sides meet over IP, not by InfiniBand's management datagrams"),
            ("-P MODE", "it needs no MPI, and two ranks of any launcher are the two sides"),
        ]
    };
}

fn thread_mode(text: &str) -> Result<String, String> {
    let reason =
        "these tests use a worker with no lock; `-t traffic_bw -T N` measures a shared one";
    one_of(text, &["single", "serialized"], ("multi", reason))
}

fn async_mode(text: &str) -> Result<String, String> {
    let reason = "rucx installs no signal handler, and always has a thread";
    one_of(text, &["thread", "thread_spinlock", "thread_mutex"], ("signal", reason))
}

fn receive_mode(text: &str) -> Result<String, String> {
    let reason =
        "the stream tests read into the caller's buffer; ucx_perftest on libucp has recv_data";
    one_of(text, &["recv"], ("recv_data", reason))
}

fn one_of(text: &str, taken: &[&str], (refused, reason): (&str, &str)) -> Result<String, String> {
    match text.to_ascii_lowercase() {
        mode if taken.contains(&&*mode) => Ok(mode),
        mode if mode == refused => Err(reason.into()),
        _ => Err(format!("expected {}", taken.join(" or "))),
    }
}
