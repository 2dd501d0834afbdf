//! Every UCP test of `ucx_perftest`, and its modes.

use std::fs;

use anyhow::{Result, bail, ensure};

use super::{
    Case, Library, Release, TRANSPORTS, Transport, folder, new_port, processes_with_traffic, start,
};
use crate::isolated::tail;

/// Each is run with a short and a long message.
#[rustfmt::skip]
const TRANSFERS: &[&str] = &[
    "tag_lat", "tag_bw", "tag_sync_lat", "tag_sync_bw", "ucp_put_lat", "ucp_put_bw", "ucp_get",
    "stream_lat", "stream_bw", "stream_lat -r recv_data", "stream_bw -r recv_data",
    "ucp_am_lat", "ucp_am_bw",
];
const ATOMICS: &[&str] = &["ucp_add", "ucp_fadd", "ucp_swap", "ucp_cswap"];
#[rustfmt::skip]
const MODES: &[&str] = &[
    "tag_lat -U", "tag_bw -C", "tag_bw -z -s 65536", "tag_lat -e",
    "tag_bw -D iov,iov -s 16,8192,70000", "tag_lat -D iov,contig -s 8,8",
    "tag_lat -I -E sleep", "tag_bw -I -E sleep -s 1048576", "ucp_am_lat -I -E sleep",
    "tag_bw -M multi", "tag_bw -T 2", "ucp_am_bw -H 64 -y -s 4096", "ucp_put_bw -B",
];

pub(super) fn cases() -> Vec<Case> {
    let sized = |tests: &[&str], sizes: [usize; 2]| -> Vec<_> {
        tests.iter().flat_map(|test| sizes.map(|size| format!("{test} -s {size}"))).collect()
    };
    let tests = [sized(TRANSFERS, [8, 1 << 20]), sized(ATOMICS, [4, 8])].concat();
    let modes = MODES.iter().map(|&mode| mode.to_owned()).collect();
    let batches = [
        (Release::Current, "tests", tests.clone()),
        (Release::Current, "modes", modes),
        (Release::Oldest, "tests", tests),
    ];
    let mut cases = Vec::new();
    for (release, name, tests) in batches {
        cases.extend(TRANSPORTS.map(|transport| {
            let tests = tests.clone();
            Case::new(format!("perftest/{release}/{transport}/{name}"), move |library| {
                run(library, release, transport, &tests)
            })
        }));
    }
    cases
}

/// Runs the tests as one batch, since the program takes most of a second to start.
fn run(library: &Library, release: Release, transport: Transport, tests: &[String]) -> Result<()> {
    let (program, port) = (release.prefix()?.join("bin/ucx_perftest"), new_port());
    let label = |test: &String| format!("<{}>", test.replace(' ', "_"));
    let batch = folder().join(format!("perftest-{}.batch", std::process::id()));
    // A line that ends in an option without a value garbles the next.
    let lines = tests.iter().map(|test| format!("{} -t {test} -n 100\n", label(test)));
    fs::create_dir_all(folder())?;
    fs::write(&batch, lines.collect::<String>())?;
    let side = || {
        let mut command = library.command(&program, transport);
        command.args(format!("-w 5 -p {port} -f -b").split(' ')).arg(&batch);
        command
    };
    let server = start(&mut side())?.listening_on(port)?;
    let client = start(side().arg("127.0.0.1"))?.wait()?;
    fs::remove_file(&batch)?;

    let has_figures = |test| {
        let figures = client.stdout.split_once(&label(test)).and_then(|(_, it)| it.lines().next());
        figures.is_some_and(|figures| figures.split_whitespace().next() == Some("100"))
    };
    if let Some(test) = tests.iter().find(|test| !has_figures(test)) {
        bail!("`{test}` has no result: {}{}", tail(&client.stdout), tail(&client.stderr));
    }
    // Each test has a context of its own.
    let logs = client.stderr.split("libucp is rucx");
    let carried = logs.filter(|log| processes_with_traffic(log, transport) > 0).count();
    ensure!(
        matches!(library, Library::Ucx) || carried >= tests.len(),
        "rucx carried {carried} of {} tests over {transport}: {}",
        tests.len(),
        tail(&client.stderr)
    );
    client.succeeded()?;
    server.finish().map(drop)
}
