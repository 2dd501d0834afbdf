//! Tests that need RDMA devices.
//!
//! Such a test begins with [`require_rdma!`](crate::require_rdma). Where there is no device it is
//! skipped, and `cargo xtask test` then runs it again in a guest with two Soft-RoCE devices.

use std::fs;
use std::path::Path;
use std::sync::OnceLock;

/// The reason for skipping that sends a test to the guest. `cargo xtask test` looks for this text.
pub const NO_DEVICE: &str = "no RDMA device";

/// Gives two RDMA ports, such as `["rxe0:1", "rxe1:1"]`, or skips the test.
#[macro_export]
macro_rules! require_rdma {
    () => {
        match $crate::rdma::ports() {
            Some(ports) => ports,
            None => $crate::skip!($crate::rdma::NO_DEVICE, "`cargo xtask test` runs it in a guest"),
        }
    };
}

/// The first two ports that were active when this process first asked; the same one twice if
/// there is only one.
pub fn ports() -> Option<[&'static str; 2]> {
    static ACTIVE: OnceLock<Vec<String>> = OnceLock::new();
    let active = ACTIVE.get_or_init(active_ports);
    let first = active.first()?;
    Some([first, active.get(1).unwrap_or(first)])
}

/// Whether the devices are Soft-RoCE, where a round trip can take ten milliseconds.
pub fn emulated() -> bool {
    ports().is_some_and(|[first, _]| first.starts_with("rxe"))
}

/// `full` rounds, or `fewer` where the devices are [`emulated`].
pub fn rounds<T>(full: T, fewer: T) -> T {
    if emulated() { fewer } else { full }
}

fn active_ports() -> Vec<String> {
    let class = Path::new("/sys/class/infiniband");
    let mut active = Vec::new();
    for device in entries(class) {
        let ports = class.join(&device).join("ports");
        for port in entries(&ports) {
            let state = fs::read_to_string(ports.join(&port).join("state")).unwrap_or_default();
            if state.trim_end().ends_with(" ACTIVE") {
                active.push(format!("{device}:{port}"));
            }
        }
    }
    active.sort();
    active
}

fn entries(folder: &Path) -> impl Iterator<Item = String> + use<> {
    let listing = fs::read_dir(folder).into_iter().flatten().flatten();
    listing.map(|entry| entry.file_name().to_string_lossy().into_owned())
}
