//! Every UCP test of `ucx_perftest`, and its modes.

use anyhow::Result;

use super::{Case, Library, TRANSPORTS, Transport, new_port, prefix, start};
use crate::install::Peer;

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
    "tag_lat -U", "tag_bw -C", "tag_bw -z -s 65536", "tag_lat -e", "tag_lat -X",
    "tag_bw -D iov,iov -s 16,8192,70000", "tag_lat -D iov,contig -s 8,8",
    "tag_lat -I -E sleep", "tag_bw -I -E sleep -s 1048576", "ucp_am_lat -I -E sleep",
    "tag_bw -M multi", "tag_bw -T 2", "ucp_am_bw -H 64 -y -s 4096", "ucp_put_bw -B",
];

pub(super) fn cases() -> Vec<Case> {
    let sized = |tests: &'static [&str], sizes: [usize; 2]| {
        tests.iter().flat_map(move |test| sizes.map(|size| format!("{test} -s {size}")))
    };
    let modes = MODES.iter().map(|&mode| mode.to_owned());
    let tests = sized(TRANSFERS, [8, 1 << 20]).chain(sized(ATOMICS, [4, 8])).chain(modes);
    let on = |test: String, transport| {
        Case::new(format!("perftest/{transport}/{test}"), move |library| {
            run(library, transport, &test)
        })
    };
    tests.flat_map(|test| TRANSPORTS.map(|transport| on(test.clone(), transport))).collect()
}

fn run(library: &Library, transport: Transport, test: &str) -> Result<()> {
    let (program, port) = (prefix(Peer::Ompi)?.join("bin/ucx_perftest"), new_port());
    let side = || {
        let mut command = library.command(&program, transport);
        command.args(format!("-t {test} -n 100 -w 5 -p {port} -f").split(' '));
        command
    };
    let server = start(&mut side())?.listening_on(port)?;
    library.check(start(side().arg("127.0.0.1"))?.wait()?, transport, 1)?;
    server.finish().map(drop)
}
