//! `rucx perftest` with the less common flags of `ucx_perftest`.

use std::process::Command;

use rucx_testkit::TempDir;

use crate::perftest::results;
use crate::{Outcome, rucx};

#[test]
fn flags_that_ask_for_what_rucx_does_anyway_are_taken() {
    results("-l -t stream_bw -e -I -z -B -V -M serialized -A thread_spinlock -r recv -m host");
}

#[test]
fn the_other_flags_are_refused_by_name_with_the_reason() {
    for (flags, cause) in [
        ("-a cuda:0", "-a does not apply to rucx: it is for tests in which a GPU kernel"),
        ("-L warp", "-L does not apply"),
        ("-F4", "-F does not apply"),
        ("-Y single", "-Y does not apply"),
        ("-g 127.0.0.1", "-g does not apply"),
        ("-G 127.0.0.1", "-G does not apply"),
        ("--daemon-local=127.0.0.1", "--daemon-local does not apply"),
        ("-K mlx5_0:1", "-K does not apply"),
        ("-P 0", "-P does not apply"),
        ("-M multi", "traffic_bw"),
        ("-A signal", "no signal handler"),
        ("-r recv_data", "the caller's buffer"),
        ("-R 101", "from 0 to 100"),
        ("-i 64", "needs -D iov"),
        ("-i 64 -D iov -s 65,1", "less than a piece of 65"),
    ] {
        Outcome::of(&mut rucx(&format!("perftest -l -t tag_bw {flags}"))).assert_fails(2, cause);
    }
}

#[test]
fn spread_pieces_and_copied_messages_arrive() {
    for test in ["tag_bw", "stream_lat", "ucp_am_bw -y", "ucp_put_lat", "ucp_get"] {
        results(&format!("--pair -x shm -t {test} -D iov -s 16,1000,5 -i 1K"));
    }
    results("--pair -x shm -t tag_lat -D contig,iov -s 16,1000,5 -i 1K");
    for test in ["am_bw", "put_lat", "get"] {
        results(&format!("--pair -x tcp -d lo -t {test} -D zcopy -s 16,1000,5 -i 1K"));
    }
}

#[test]
fn a_passive_target_is_measured_only_where_that_cannot_hang() {
    for test in ["put_bw", "get", "fadd", "ucp_put_bw", "ucp_get", "ucp_add", "ucp_cswap"] {
        results(&format!("--pair -o -x shm -t {test}"));
    }
    let run = |flags| Outcome::of(&mut rucx(&format!("perftest --pair -o {flags}")));
    for (outcome, cause) in [
        (run("-t ucp_get -x tcp -d lo"), "needs its target's progress"),
        (run("-t put_lat -x shm"), "the server answers"),
    ] {
        outcome.assert_fails(2, cause);
    }
}

#[test]
fn output_flags_change_what_is_printed() {
    let result = &results("--pair -t tag_lat -x shm -R 100")[0];
    assert!(
        result["percentile"] == 100.0 && result["percentile_us"] == result["p99_us"],
        "{result}"
    );
    let run = |flags| Outcome::of(&mut rucx(&format!("perftest -l -t tag_bw -w 0 -f {flags}")));
    assert!(run("-n 9 -v -R 99.5").success().starts_with("iterations,99.5_percentile_lat,"));
    let table = run("-n 1000 -s 12345 -N -R 90").success();
    assert!([" 12,345 ", " 1,000 ", "p90 µs"].iter().all(|it| table.contains(it)), "{table}");
    run("-n 9 -X").assert_fails(0, "self/memory");
    let quiet = run("-x pigeon -q");
    assert_eq!((quiet.status, &*quiet.stderr), (Some(1), ""));
}

fn with_batches(folder: &TempDir, flags: &str, files: &[(&str, &[u8])]) -> Command {
    let mut command = rucx(&format!("perftest -x shm -n 5 -w 0 -E sleep -f {flags}"));
    for (name, contents) in files {
        std::fs::write(folder.path().join(name), contents).unwrap();
        command.arg("-b").arg(folder.path().join(name));
    }
    command
}

#[test]
fn batch_files_run_in_every_combination_and_their_flags_win() {
    let folder = TempDir::new();
    let files: [(_, &[u8]); 2] = [
        (
            "tests",
            b"\xef\xbb\xbf# r\xe9seau\r\n\r\ntags -t TAG_BW\r\na,b\t-t am_lat -n 7 # UCT\r\n",
        ),
        ("sizes", b"  16 -s 16\r  64 -s 64"),
    ];
    let json = Outcome::of(&mut with_batches(&folder, "--pair -s 1K --json", &files)).success();
    let summary = |line| {
        let it: serde_json::Value = serde_json::from_str(line).unwrap();
        format!("{} {} {} {}", it["batch"][0], it["test"], it["bytes"], it["iterations"])
    };
    let expected = [
        r#""tags" "tag_bw" 16 5"#,
        r#""tags" "tag_bw" 64 5"#,
        r#""a,b" "am_lat" 16 7"#,
        r#""a,b" "am_lat" 64 7"#,
    ];
    assert_eq!(Vec::from_iter(json.lines().map(summary)), expected);

    let csv = Outcome::of(&mut with_batches(&folder, "--pair -v", &files)).success();
    let starts = ["tests,sizes,iterations,", "tags,16,", "tags,64,", "\"a,b\",16,", "\"a,b\",64,"];
    assert_eq!(csv.lines().count(), starts.len(), "{csv}");
    assert!(csv.lines().zip(starts).all(|(line, start)| line.starts_with(start)), "{csv}");
}

#[test]
fn a_mistake_in_a_batch_file_is_named_before_any_test_runs() {
    let folder = TempDir::new();
    let cases: [(&[u8], _); 7] = [
        (b"good -t tag_bw\r\nbad -t tag_bw -s many", "line 2 of"),
        (b"gpu -t tag_bw -a cuda", "-a does not apply"),
        (b"-t tag_bw", "starts with the test's name"),
        (b"# nothing\n", "names no test"),
        (b"\xff\xfea\0 \0-\0t\0", "UTF-8"),
        (b"good -t tag_bw\nnameless -s 8", "name a test"),
        (b"a -t tag_bw\nb -t allreduce", "cannot mix"),
    ];
    for (contents, cause) in cases {
        let outcome = Outcome::of(&mut with_batches(&folder, "--pair", &[("batch", contents)]));
        outcome.assert_fails(2, cause);
        assert_eq!(outcome.stdout, "");
    }
}
