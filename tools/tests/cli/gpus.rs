//! GPUs in `rucx info`, `rucx doctor` and `rucx perftest`, on the stand-in driver.

use std::process::Command;

use rucx_testkit::TempDir;
use serde_json::{Value, json};

use crate::{Outcome, RUCX, rucx};

/// Runs `command` on a host with two GPUs. Any misuse of the driver aborts it.
fn on_stand_in(command: &mut Command) -> Outcome {
    // Cargo builds it beside this test, as a dependency.
    let library = std::env::current_exe().unwrap().with_file_name("libcuda_stand_in.so");
    assert!(library.exists(), "{library:?} is missing");
    let folder = TempDir::new();
    std::os::unix::fs::symlink(library, folder.path().join("libcuda.so.1")).unwrap();
    if command.get_envs().all(|(name, _)| name != "CUDA_VISIBLE_DEVICES") {
        command.env_remove("CUDA_VISIBLE_DEVICES");
    }
    Outcome::of(command.env("LD_LIBRARY_PATH", folder.path()).env("CUDA_STAND_IN", "abort,gpus=2"))
}

fn doctor() -> Command {
    let mut command = rucx("doctor");
    command.env("RUCX_TLS", "shm").env("HOME", "/nonexistent/home");
    command
}

#[test]
fn info_and_doctor_name_the_driver_and_each_gpu() {
    let report: Value =
        serde_json::from_str(&on_stand_in(&mut rucx("info --json")).success()).unwrap();
    let second = json!({
        "ordinal": 1,
        "name": "rucx CUDA stand-in",
        "uuid": "GPU-72756378-2073-7461-6e64-2d696e202301",
        "compute_capability": "9.0",
        "multiprocessors": 4,
    });
    assert_eq!((&report["cuda"]["version"], &report["cuda"]["gpus"][1]), (&json!("12.4"), &second));
    let text = on_stand_in(&mut rucx("info")).success();
    assert!(text.contains("CUDA driver: 12.4\n\n  GPU 0: rucx CUDA stand-in\n"), "{text}");
    let text = on_stand_in(&mut doctor()).success();
    assert!(text.lines().any(|it| it.starts_with("ok") && it.contains("GPU 1")), "{text}");
}

#[test]
fn a_missing_gpu_is_explained_and_fails_only_what_needs_it() {
    let hidden = |mut command: Command| on_stand_in(command.env("CUDA_VISIBLE_DEVICES", ""));
    let text = hidden(rucx("info")).success();
    assert!(text.contains("No CUDA: cuInit") && text.contains("CUDA_VISIBLE_DEVICES is"), "{text}");
    let text = hidden(doctor()).success();
    assert!(text.lines().any(|it| it.starts_with("skipped  cuda")), "{text}");
    hidden(rucx("perftest --pair -t tag_lat -m cuda")).assert_fails(1, "-m cuda needs a GPU");
    hidden(rucx("perftest -l -t tag_bw -n 3 -m host")).success();
}

/// The tests check their payloads themselves, and the CPU faults on the stand-in's memory.
fn assert_reports(command: &mut Command, arguments: &str) {
    command.args(["-n", "3", "-w", "2", "-E", "sleep", "--json"]).args(arguments.split(' '));
    let Outcome { status, stdout, stderr } = on_stand_in(command);
    assert_eq!(status, Some(0), "{arguments}: {stderr}");
    let last: Value = serde_json::from_str(stdout.lines().last().unwrap()).unwrap();
    assert_eq!(last["iterations"], 3, "{arguments}");
}

const MEMORY_TYPES: [&str; 3] = ["cuda", "host,cuda", "cuda,host"];

#[test]
fn ucp_moves_gpu_memory() {
    for test in ["tag_lat", "tag_sync_bw", "stream_bw", "ucp_am_bw", "ucp_put_bw", "ucp_get"] {
        for types in MEMORY_TYPES {
            let arguments = format!("-t {test} -m {types} -s 0 -s 13 -s 1M");
            assert_reports(&mut rucx("perftest --pair"), &arguments);
        }
    }
    assert_reports(&mut rucx("perftest --pair"), "-t tag_bw -m cuda -D iov -s 100,70K -x tcp");
}

#[test]
fn the_engine_moves_gpu_memory() {
    for types in MEMORY_TYPES {
        assert_reports(&mut rucx("perftest --pair"), &format!("-t xfer_blocks -m {types}"));
    }
}

#[test]
fn collectives_move_gpu_memory() {
    for test in ["allreduce", "allgather", "reduce_scatter", "alltoall", "broadcast"] {
        for types in MEMORY_TYPES {
            let arguments = format!("-t {test} -m {types} -s 64K");
            assert_reports(rucx("run -n 2").args([RUCX, "perftest"]), &arguments);
        }
    }
}

#[test]
fn other_tests_refuse_gpu_memory() {
    for arguments in
        ["-l -t am_lat", "-l -t ucp_fadd", "--pair -t ucp_put_lat", "-t indexer_decode"]
    {
        let outcome = Outcome::of(&mut rucx(&format!("perftest {arguments} -m host,cuda")));
        outcome.assert_fails(2, "only host memory");
    }
    Outcome::of(&mut rucx("perftest -l -t tag_bw -m host,host,host")).assert_fails(2, "-m takes");
    Outcome::of(&mut rucx("perftest -l -t tag_bw -m rocm")).assert_fails(2, "host, cuda");
}
