//! The fuzz targets of the transports.

use rucx_ucs::fuzzing::check_error;
use rucx_ucs::wire::Reader;

use super::ib::PortAddress;
pub use super::shm::fuzzing::ring;
pub use super::tcp::fuzzing::tcp;
pub use super::ud::fuzzing::datagrams;

/// Parses what rc and ud say to a peer. Acting on it would need an adapter.
pub fn greetings(input: &[u8]) {
    super::rc::fuzzing::parse(input);
    super::ud::fuzzing::parse(input);
    let mut reader = Reader::new(input, "pair of ports");
    if let [Ok(here), Ok(there)] = [(); 2].map(|()| PortAddress::read(&mut reader)) {
        let [out, back] = [(&here, &there), (&there, &here)]
            .map(|(from, to)| from.path_to(1, to).inspect_err(check_error).map(|path| path.mtu()));
        assert_eq!(out.ok(), back.ok(), "both sides must come to the same conclusion");
    }
}
