//! Messages and remote accesses, from 8 B to 4 MiB: rucx with its defaults, against UCX at its best.

use crate::bench::programs;
use crate::bench::row::Target::{self, Control, NearAndFar, Times};
use crate::bench::row::{Group, Identity, LIBUCP, Method, RUST, Role, Row, Unit, size_name};
use crate::install::Peer;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const SIZES: [usize; 9] = [8, 256, KIB, 2 * KIB, 8 * KIB, 64 * KIB, 256 * KIB, MIB, 4 * MIB];

/// The tests of both transports, and those that differ from them only over shm.
const TESTS: [&str; 7] =
    ["tag_lat", "tag_bw", "am_lat", "am_bw", "put_heap", "get_heap", "fadd_heap"];
const ALLOCATED_TESTS: [&str; 3] = ["put_allocated", "get_allocated", "fadd_allocated"];

/// What chooses the transport, and leaves the rest to the defaults.
const SHM: &str = "UCX_TLS=sm,self";
const TCP: &str = "UCX_TLS=tcp UCX_NET_DEVICES=lo";

fn target(name: &str) -> Target {
    match name {
        "shm/tag_lat/8" => NearAndFar(1.1, 1.0),
        "shm/tag_bw/8" => Times(1.5),
        // rucx checks the bounds, and that the key has not been revoked.
        "shm/put_allocated/8" | "shm/fadd_allocated/8" => Times(0.9),
        "shm/uct_bw/8" => Times(2.0),
        "tcp/tag_bw/8" | "tcp/am_bw/8" | "tcp/uct_bw/8" => Times(5.0),
        _ if name.contains("busy") => Times(1.0 / 1.5),
        _ if name.contains("control") => Control,
        _ => Times(1.0),
    }
}

/// UCX's defaults, and the tunings that can be best for a test.
fn ucx_settings(transport: &str, test: &str) -> Vec<(&'static str, String)> {
    if transport == "shm" {
        // The default has cross-memory attach. With segments of 64k, UCX 1.22 hangs or loses data.
        let tuned = "UCX_TLS=posix,self UCX_MM_SEG_SIZE=32k";
        return vec![("UCX default", SHM.into()), ("UCX tuned", tuned.into())];
    }
    let segments = |size| format!("{TCP} UCX_TCP_TX_SEG_SIZE={size} UCX_TCP_RX_SEG_SIZE={size}");
    let eager = |size| segments(size) + " UCX_RNDV_THRESH=inf";
    // A large eager active message is put together in a buffer of UCX's, at a third of the speed.
    let is_active = test.starts_with("am");
    let third =
        if is_active { ("UCX rendezvous", segments("1m")) } else { ("UCX 256k", eager("256k")) };
    vec![("UCX default", TCP.into()), ("UCX tuned", eager("1m")), third]
}

type Contenders = Vec<(Identity, String)>;

fn ucx(label: &'static str, role: Role, settings: &str) -> (Identity, String) {
    let library = Peer::Ompi.find().unwrap_or_default().join("lib/libucp.so.0");
    ((label, role, Some(Peer::Ompi)), format!("{settings} ucp_contender@{}", library.display()))
}

fn bare() -> (Identity, String) {
    (("bare", Role::Limit, None), "bare".into())
}

fn ucp_contenders(transport: &str, test: &str) -> Contenders {
    let (settings, library) = (ucx_settings(transport, test), programs::built("libucp.so"));
    let libucp = format!("{} ucp_contender@{}", settings[0].1, library.display());
    // Its loops are built against UCX's headers.
    let ours = [
        ((LIBUCP, Role::Ours, Some(Peer::Ompi)), libucp),
        ((RUST, Role::Ours, None), "ucp".into()),
    ];
    let peers = settings.iter().map(|(label, settings)| ucx(label, Role::Peer, settings));
    ours.into_iter().chain(peers).chain([bare()]).collect()
}

fn uct_contenders() -> Contenders {
    let peer = (("UCX", Role::Peer, Some(Peer::Ompi)), "uct_contender".into());
    vec![((RUST, Role::Ours, None), "uct".into()), peer, bare()]
}

/// The rows `TRANSPORT/SERIES/SIZE`, which `rucx-turns FLAGS` measures.
fn group(
    transport: &str,
    series: &str,
    flags: &str,
    sizes: &[usize],
    contenders: Contenders,
) -> Group {
    let row = |&bytes: &usize| {
        let name = format!("{transport}/{series}/{}", size_name(bytes));
        let unit = match bytes {
            _ if flags.contains("_lat") || flags.starts_with("fadd") => Unit::MICROS,
            ..KIB => Unit::MILLION_PER_S,
            _ => Unit::GB_PER_S,
        };
        Row { target: Some(target(&name)), name, unit, bytes }
    };
    // Beside a busy neighbour the turns are longer, so the rounds need more time.
    let time_share = if flags.contains("--busy") { 8.0 } else { 1.0 };
    let method = Method::Turns { flags: format!("{flags} -x {transport}"), time_share, contenders };
    Group { rows: sizes.iter().map(row).collect(), method }
}

pub(super) fn groups() -> Vec<Group> {
    let mut groups = Vec::new();
    for (transport, defaults, more) in [("shm", SHM, &ALLOCATED_TESTS[..]), ("tcp", TCP, &[])] {
        for &test in TESTS.iter().chain(more) {
            let sizes = if test.starts_with("fadd") { &SIZES[..1] } else { &SIZES };
            groups.push(group(transport, test, test, sizes, ucp_contenders(transport, test)));
        }
        let twice = || {
            vec![ucx("UCX again", Role::Ours, defaults), ucx("UCX default", Role::Peer, defaults)]
        };
        groups.extend([
            group(transport, "uct_lat", "am_lat", &[8], uct_contenders()),
            group(transport, "uct_bw", "am_stream", &[8], uct_contenders()),
            group(transport, "control_lat", "tag_lat", &[8], twice()),
            group(transport, "control_bw", "tag_bw", &[MIB], twice()),
        ]);
    }
    let mut libraries = ucp_contenders("shm", "tag_lat");
    libraries.retain(|(who, _)| who.1 != Role::Limit);
    groups.push(group("shm", "busy", "tag_lat --busy", &[8, 2 * KIB, 64 * KIB], libraries));
    groups
}
