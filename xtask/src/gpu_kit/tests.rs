//! The kit's script, with shell scripts in place of the programs that it runs.

use super::*;

const GPU: &str = "printf 'CUDA driver: 12.4\\n\\n  GPU 0: Model 7\\n'";
const PASSES: &str = "echo 'test result: ok. 2 passed; 0 failed'";

/// The exit status and the report of a kit that has these programs.
fn run_script(programs: &[(&str, &str)], arguments: &str) -> (Option<i32>, String) {
    let test = std::thread::current().name().unwrap().replace(':', "-");
    let kit = std::env::temp_dir().join(format!("rucx-{test}-{}", std::process::id()));
    fs::create_dir_all(&kit).unwrap();
    for (name, body) in programs {
        // A file that this process wrote could still be open in another thread's child.
        let write = r#"mkdir -p "${0%/*}" && printf '#!/bin/sh\n%s\n' "$1" >"$0" && chmod +x "$0""#;
        Command::new("sh").args(["-c", write]).arg(kit.join(name)).arg(body).read().unwrap();
    }
    fs::write(kit.join("commit"), "0").unwrap();
    fs::write(kit.join("run"), SCRIPT).unwrap();
    let mut script = Command::new("bash");
    script.arg("run").args(arguments.split(' ')).current_dir(&kit);
    let path = format!("{}/bin:{}", kit.display(), std::env::var("PATH").unwrap());
    let status = script.env("PATH", path).output().unwrap().status;
    let report = fs::read_to_string(kit.join("gpu-kit-report.txt")).unwrap_or_default();
    fs::remove_dir_all(kit).unwrap();
    (status.code(), report)
}

#[test]
fn a_missed_target_and_a_skip_are_shown_and_are_no_failure() {
    let skips = format!("echo 'SKIPPED over::rc: no RDMA device; add one' >&2; {PASSES}");
    let programs = [
        ("bin/rucx", GPU),
        ("tests/device/suite", &skips),
        ("bin/indexer-bench", r#"echo '{"median_us": 20.0}'"#),
        ("bin/python3", r#"echo '{"median_us": 50.0}'"#),
    ];
    let (status, report) = run_script(&programs, "suite decode");
    assert_eq!(status, Some(0), "{report}");
    let summary = report.split_once("==== summary").unwrap().1;
    for part in ["2.50, target 3.0 MISSED", "1 x no RDMA", "2 passed, 0 failed, 1 skipped"] {
        assert!(summary.contains(part), "no {part:?} in {report}");
    }
    assert!(report.starts_with("On Model 7") && report.contains("over::rc"), "{report}");
}

#[test]
fn a_failed_crashed_or_empty_suite_fails_the_run_and_the_others_go_on() {
    let programs = [
        ("bin/rucx", GPU),
        ("tests/all/suite-a", "echo 'test wrong ... FAILED'; exit 101"),
        ("tests/all/suite-b", "kill -KILL $$"),
        ("tests/all/suite-c", "echo 'test result: ok. 0 passed; 0 failed'"),
        ("tests/all/suite-d", PASSES),
    ];
    let (status, report) = run_script(&programs, "suite");
    assert_eq!(status, Some(1), "{report}");
    for part in ["a: wrong", "b: exit status 137", "c: it ran no test", "2 passed, 3 failed"] {
        assert!(report.contains(part), "no {part:?} in {report}");
    }
    assert_eq!(run_script(&programs, "suite --skip suite").0, Some(2));
}

#[test]
fn pytests_results_are_counted() {
    let run = |last_lines: &str| {
        let python = format!(r#"[ "$1" = -c ] || {{ {last_lines}; }}"#);
        run_script(&[("bin/rucx", GPU), ("bin/python3", &python)], "test/python")
    };
    for (last_lines, status, totals) in [
        ("echo '7 passed, 9 deselected in 1s'", 0, "7 passed, 0 failed, 0 skipped"),
        (
            "echo 'FAILED a.py::b - no'; echo '1 failed, 6 passed in 1s'; exit 1",
            1,
            "6 passed, 1 failed",
        ),
        ("echo '7 skipped in 1s'", 0, "0 passed, 0 failed, 1 skipped"),
    ] {
        let (found, report) = run(last_lines);
        assert!(found == Some(status) && report.contains(totals), "{report}");
    }
}

#[test]
fn without_a_gpu_the_report_says_so_at_both_ends_and_has_no_speeds() {
    let benchmark = r#"[ "$1" = --quick ] && echo "$LD_LIBRARY_PATH" || echo 100 GB/s"#;
    let programs = [("bin/rucx", "echo 'No CUDA: none'"), ("bin/rucx-bench-gpu", benchmark)];
    let (status, report) = run_script(&programs, "bench/");
    assert_eq!(status, Some(0), "{report}");
    assert!(report.contains("/stand-in") && !report.contains("GB/s"), "{report}");
    let banner = report.lines().next().unwrap();
    assert!(banner.contains("STAND-IN") && report.trim_end().ends_with(banner), "{report}");
}
