//! NIXL, UCXX, Dask and vLLM: a Python program for each, under `rucx exec`.

use std::process::Command;

use anyhow::{Result, ensure};

use super::{Case, Library, TRANSPORTS, Transport, start};
use crate::install::Peer;
use crate::isolated::tail;
use crate::paths;
use crate::shell::Run;

const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

#[derive(Clone, Copy)]
struct Program {
    name: &'static str,
    peer: Peer,
    /// A file in `capi/tests`, and its arguments.
    script: &'static str,
    arguments: &'static [&'static str],
    /// How many of its processes communicate.
    processes: usize,
    /// The counters that a passive target must show in the log.
    served: &'static [&'static str],
}

const NIXL: Program = Program {
    name: "nixl",
    peer: Peer::Xfer,
    script: "nixl/transfers.py",
    arguments: &["DRAM"],
    processes: 2,
    served: &["peer_bytes_put", "peer_bytes_got"],
};
const UCXX: Program = Program {
    name: "ucxx",
    peer: Peer::Ucxx,
    script: "ucxx/echo.py",
    arguments: &[],
    processes: 2,
    served: &[],
};
const DASK: Program = Program { name: "dask", script: "ucxx/cluster.py", processes: 3, ..UCXX };
const VLLM: Program = Program {
    name: "vllm",
    peer: Peer::Vllm,
    script: "vllm/prefill_decode.py",
    arguments: &[MODEL],
    processes: 2,
    served: &["peer_bytes_got"],
};

pub(super) fn cases(full: bool) -> Vec<Case> {
    let mut runs =
        Vec::from_iter([NIXL, UCXX].into_iter().flat_map(|it| TRANSPORTS.map(|on| (it, on))));
    runs.push((DASK, Transport::Shm));
    if full {
        runs.extend([(DASK, Transport::Tcp), (VLLM, Transport::Shm)]);
    }
    let case = |(program, transport): (Program, Transport)| {
        let name = format!("python/{}/{transport}", program.name);
        Case::new(name, move |library| run(library, program, transport)).needing(program.peer)
    };
    runs.into_iter().map(case).flat_map(|case| case.with_control(full)).collect()
}

/// Puts vLLM's model into Hugging Face's cache.
pub(super) fn download_model() -> Result<()> {
    let script = "import sys, huggingface_hub as hub; \
                  hub.snapshot_download(sys.argv[1], allow_patterns=['*.json', '*.safetensors'])";
    Command::new(Peer::Vllm.prefix()?.join("bin/python")).args(["-c", script, MODEL]).run()
}

fn run(library: &Library, program: Program, transport: Transport) -> Result<()> {
    let mut python = library.exec(program.peer.prefix()?.join("bin/python"), transport);
    python.arg(paths::root().join("capi/tests").join(program.script)).args(program.arguments);
    python.envs([("OPENBLAS_NUM_THREADS", "1"), ("HF_HUB_OFFLINE", "1")]);
    // The wheels were installed without compiling them, since most of their modules go unused.
    python.env_remove("PYTHONDONTWRITEBYTECODE");
    let ended = start(&mut python)?.wait()?.succeeded()?;
    for counter in program.served {
        let field = format!(" {counter}=");
        let is_logged = ended.stderr.split(&field).skip(1).any(|value| !value.starts_with('0'));
        ensure!(
            matches!(library, Library::Ucx) || is_logged,
            "the target logged no {counter}:\n{}",
            tail(&ended.stderr)
        );
    }
    library.check(ended, transport, program.processes)
}
