//! Fuzzes what programs carry from one process to another: addresses, ids and keys.

use std::fmt::Debug;

use rucx_ucs::Result;
use rucx_ucs::bootstrap::UniqueId;
use rucx_ucs::fuzzing::check_error;
use rucx_uct::{Access, AtomicOp, EndpointAddress, RemoteKey, Width};

/// Parses `input`, and checks that writing the value and parsing that gives the same value.
fn round_trip<T: PartialEq + Debug, B: AsRef<[u8]>>(
    input: &[u8],
    parse: fn(&[u8]) -> Result<T>,
    write: fn(&T) -> B,
) -> Option<T> {
    let value = parse(input).inspect_err(check_error).ok()?;
    assert_eq!(parse(write(&value).as_ref()).unwrap(), value);
    Some(value)
}

/// The addresses of every layer, the routes inside them, and a job's unique id.
pub fn addresses(input: &[u8]) {
    round_trip(input, rucx_uct::Address::from_bytes, rucx_uct::Address::to_bytes);
    round_trip(input, EndpointAddress::from_bytes, EndpointAddress::to_bytes);
    round_trip(input, UniqueId::from_bytes, UniqueId::to_bytes);
    let parse_text = |text: &[u8]| String::from_utf8_lossy(text).parse::<rucx_ucp::Address>();
    round_trip(input, parse_text, ToString::to_string);
    if let Some(address) = round_trip(input, rucx_ucp::Address::from_bytes, |it| it.to_bytes()) {
        assert_eq!(parse_text(address.to_string().as_bytes()).unwrap(), address);
        let len = rucx_ucp::Address::packed_len(*input.first_chunk().unwrap()).unwrap();
        assert_eq!(rucx_ucp::Address::from_bytes(&input[..len]).unwrap(), address);
    }
    rucx_uct::fuzzing::route(input);
}

/// A remote key, and an access that is checked against it.
pub fn keys(input: &[u8]) {
    let Some((&access, packed)) = input.split_first_chunk::<{ AtomicOp::PACKED_LEN }>() else {
        return;
    };
    if let Some(op) = AtomicOp::from_bytes(access) {
        assert_eq!(AtomicOp::from_bytes(op.to_bytes()), Some(op));
    }
    let Some(key) = round_trip(packed, RemoteKey::from_bytes, RemoteKey::to_bytes) else { return };
    let [offset, len] = [1, 9].map(|at| u64::from_le_bytes(*access[at..].first_chunk().unwrap()));
    let rights = Access::from_bits_truncate(access[0]);
    let is_within = u128::from(offset) + u128::from(len) <= u128::from(key.len());
    let is_allowed = is_within && key.access().contains(rights);
    assert_eq!(key.check(offset, len as usize, rights).is_ok(), is_allowed);
    if key.check_atomic(offset, Width::U64).is_ok() {
        assert!(offset <= key.len() - 8 && (key.address() + offset).is_multiple_of(8));
    }
}
