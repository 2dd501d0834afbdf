//! `rucx perftest`. Runs are a few iterations long: they check their payloads, and no speed.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use serde_json::Value;

use crate::{Outcome, RUCX, reserve_port, rucx};

/// Sleeping keeps it quick on a machine with no core to spare.
const BRIEF: &str = "-n 30 -w 5 -E sleep";

/// The results of a run that must succeed.
#[track_caller]
pub(crate) fn results(arguments: &str) -> Vec<Value> {
    let outcome = Outcome::of(&mut rucx(&format!("perftest --json {BRIEF} {arguments}")));
    assert_eq!(outcome.status, Some(0), "{arguments}: {}", outcome.stderr);
    let results: Vec<Value> =
        outcome.stdout.lines().map(|it| serde_json::from_str(it).unwrap()).collect();
    assert!(!results.is_empty(), "{arguments}");
    for result in &results {
        let figure = |name: &str| result[name].as_f64().unwrap();
        assert!(
            figure("p99_us") >= figure("median_us") && figure("million_per_s") > 0.0,
            "{result}"
        );
        assert_eq!(result["iterations"], 30);
    }
    results
}

/// Runs each UCT test that `flags`' transport has the operations for, in each of its forms.
fn uct_tests(flags: &str, transport: &str) {
    let _watchdog = rucx_testkit::watchdog_after(rucx_testkit::patience() * 4);
    let info = Outcome::of(&mut rucx(&format!("info -d -t {transport} --json"))).success();
    let info: Value = serde_json::from_str(&info).unwrap();
    let attributes = &info["domains"][0]["resources"][0];
    let has = |list: &str, name: &str| attributes[list].as_array().unwrap().contains(&name.into());
    let mut runs = Vec::new();
    for test in ["am_lat", "am_bw", "put_lat", "put_bw", "get", "get_bw"] {
        for (form, size) in [("short", "13"), ("bcopy", "900"), ("zcopy", "100,801 -H 24 -W 3")] {
            let operation = test.split('_').next().unwrap();
            if has("capabilities", &format!("{operation}_{form}")) {
                runs.push((test, format!("-D {form} -s {size}")));
            }
        }
    }
    let atomics = [
        ("add_lat", "add"),
        ("add_mr", "add"),
        ("fadd", "add"),
        ("swap", "swap"),
        ("cswap", "compare_swap"),
    ];
    for (test, op) in atomics {
        for bytes in [4, 8].into_iter().filter(|bytes| has(&format!("atomics{}", bytes * 8), op)) {
            runs.push((test, format!("-s {bytes} -O {}", bytes / 4)));
        }
    }
    assert!(runs.len() >= 4, "{attributes}");
    // An emulator takes seconds to start each run, so it takes every other one.
    for (test, options) in runs.into_iter().step_by(rucx_testkit::rdma::rounds(1, 2)) {
        let result = &results(&format!("{flags} -x {transport} -t {test} {options}"))[0];
        assert_eq!((&result["test"], &result["transport"]), (&test.into(), &transport.into()));
    }
}

#[test]
fn uct_tests_run_on_self() {
    uct_tests("-l", "self");
}

#[test]
fn uct_tests_run_on_shm() {
    uct_tests("--pair", "shm");
}

#[test]
fn uct_tests_run_on_tcp() {
    uct_tests("--pair", "tcp");
}

#[test]
fn uct_tests_run_on_rc() {
    let [device, _] = rucx_testkit::require_rdma!();
    uct_tests(&format!("--pair -d {device}"), "rc");
}

fn ucp_tests(flags: &str, transport: &str) {
    let _watchdog = rucx_testkit::watchdog_after(rucx_testkit::patience() * 4);
    let sizes = "-s 1 -s 3000 -s 70001,200K";
    let groups = [
        (
            "tag_lat tag_bw tag_sync_lat tag_sync_bw stream_lat stream_bw ucp_am_lat ucp_am_bw",
            sizes,
        ),
        ("ucp_put_lat ucp_put_bw ucp_get", sizes),
        ("ucp_add ucp_fadd ucp_swap ucp_cswap", "-s 4 -s 8 -O 2"),
        ("tag_bw ucp_am_bw", "-s 0 -s 9,100K -D iov,contig -U -C -H 5 -e"),
        ("tag_lat ucp_get", "-s 64:20 -D iov"),
    ];
    for (tests, options) in groups {
        for test in tests.split(' ') {
            let results = results(&format!("{flags} -x {transport} -t {test} {options}"));
            assert_eq!(results.len(), options.matches("-s ").count());
            assert!(results.iter().all(|it| it["test"] == test && it["transport"] == transport));
        }
    }
}

#[test]
fn ucp_tests_run_on_self() {
    ucp_tests("-l", "self");
}

#[test]
fn ucp_tests_run_on_shm() {
    ucp_tests("--pair", "shm");
    ucp_tests("--pair --allocated", "shm");
}

#[test]
fn ucp_tests_run_on_tcp() {
    ucp_tests("--pair", "tcp");
}

#[test]
fn a_sweep_ends_at_the_limit_and_polling_works() {
    let sweep = results("--pair -t am_bw -x posix -d memory -s 8..1G -E poll -w 0");
    let sizes: Vec<_> = sweep.iter().map(|result| result["bytes"].as_u64().unwrap()).collect();
    assert!(sizes.len() > 10 && sizes.iter().enumerate().all(|(n, &bytes)| bytes == 8 << n));
}

fn server(port: u16, arguments: &str) -> Child {
    let mut server = rucx(&format!("perftest -p {port} {arguments}"));
    server.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

#[test]
fn a_server_runs_what_its_client_names_and_both_print_ucx_columns() {
    let _watchdog = rucx_testkit::watchdog();
    let (_holder, port) = reserve_port();
    let server = server(port, "-f -v");
    let client = format!("perftest 127.0.0.1 -p {port} -t AM_LAT -s 64 -f -v {BRIEF}");
    let figures = |csv: String| {
        let [header, line] = csv.lines().collect::<Vec<_>>()[..] else { panic!("{csv}") };
        assert!(header.starts_with("iterations,50.0_percentile_lat,avg_lat,overall_lat,avg_bw,"));
        let cells: Vec<f64> = line.split(',').map(|cell| cell.trim().parse().unwrap()).collect();
        assert_eq!((cells.len(), cells[0]), (8, 30.0));
        assert!((cells[5] - cells[7] * 64.0 / 1_048_576.0).abs() < 0.01, "{line}");
        cells
    };
    let ours = figures(Outcome::of(&mut rucx(&client)).success());
    let theirs = figures(Outcome::from(server.wait_with_output().unwrap()).success());
    // A time may reach the server with its last bit changed, and then round the other way.
    for (column, last_digit) in [0.0, 0.001, 0.001, 0.001, 0.01, 0.01, 1.0, 1.0].iter().enumerate()
    {
        assert!((ours[column] - theirs[column]).abs() <= 1.5 * last_digit, "{ours:?}, {theirs:?}");
    }
}

#[test]
fn two_hosts_find_a_transport_that_joins_them() {
    rucx_testkit::sandbox((), |()| {
        let [near, far] = rucx_testkit::Host::pair_at(["fd00::1/64", "fd00::2/64"]);
        for test in ["put_bw", "tag_bw"] {
            let (_holder, port) = far.enter(reserve_port);
            let server = far.enter(|| server(port, ""));
            let client = format!("[fd00::2]:{port} -6 -t {test} -s 100K");
            assert_eq!(near.enter(|| results(&client))[0]["transport"], "tcp");
            Outcome::from(server.wait_with_output().unwrap()).success();
        }
    });
}

#[test]
fn a_client_whose_server_dies_fails() {
    let _watchdog = rucx_testkit::watchdog();
    let (_holder, port) = reserve_port();
    let mut server = server(port, "");
    let endless = format!("perftest 127.0.0.1:{port} -t am_lat -n 9999999999 -w 0 -E sleep -v");
    let mut client = rucx(&endless).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let first_report = BufReader::new(client.stdout.as_mut().unwrap()).lines().nth(1);
    server.kill().and_then(|()| server.wait()).unwrap();
    assert!(first_report.is_some());
    Outcome::from(client.wait_with_output().unwrap()).assert_fails(1, "rucx: ");
}

#[test]
fn two_ranks_of_a_launcher_are_the_two_sides() {
    let mut command = rucx("run -n 2");
    command.arg(RUCX).args(format!("perftest -t put_bw --json {BRIEF}").split(' '));
    assert_eq!(Outcome::of(&mut command).success().lines().count(), 1);
}

#[test]
fn mistakes_get_one_message_that_names_the_cause() {
    for (arguments, status, cause) in [
        ("--pair", 2, "name a test"),
        ("--pair -t am_lat -s 4", 2, "less than the header"),
        ("--pair -t fadd -s 3", 2, "4 or 8 bytes"),
        ("--pair -t am_lat -D iov", 2, "short, bcopy or zcopy"),
        ("--pair -t am_lat -x shm -D short -s 1M", 1, "am_short on shm/memory takes at most"),
        ("--pair -t am_lat -x pigeon", 1, "shm/memory"),
        ("--pair -t am_lat -x self", 1, "only its own"),
        ("--pair -t am_lat -c 0,999", 1, "CPU [999]"),
        ("--pair -t put_bw -x shm -s 1T", 1, "bytes"),
    ] {
        let outcome = Outcome::of(&mut rucx(&format!("perftest {arguments}")));
        outcome.assert_fails(status, cause);
        assert_eq!(outcome.stderr.lines().count(), 1, "{}", outcome.stderr);
    }
    Outcome::of(&mut rucx("perftest -t am_late")).assert_fails(2, "am_lat");
}

#[test]
fn the_transfer_engine_moves_blocks_and_rows() {
    let runs = [("blocks", "tcp", "", 8 << 20), ("rows", "shm", "--allocated", 2048 * 656)];
    for (test, transport, flags, bytes) in runs {
        let results = results(&format!("--pair -t xfer_{test} -x {transport} {flags}"));
        assert!(results[0]["transport"] == transport && results[0]["bytes"] == bytes);
    }
    Outcome::of(&mut rucx("perftest -l -t xfer_bulk")).assert_fails(2, "--pair");
}
