//! A compact encoding for the addresses of a worker's interfaces.
//!
//! They go into fixed fields, such as MPICH's 4 KiB, and a large host has dozens of interfaces. These
//! share their token, host and IP addresses, so each entry gives only what differs from the last.

use rucx_ucs::Result;
use rucx_ucs::net::HostId;
use rucx_ucs::wire::{Reader, put_block};

use super::{Address, read_transport};
use crate::link::Identity;
use crate::link::route::{IpList, Listening, Route, checksum, put_ips, read_ips};

bitflags::bitflags! {
    /// An entry's first byte, which says what follows, in this order.
    #[derive(Clone, Copy)]
    struct Fields: u8 {
        const TRANSPORT = 1;
        /// The worker's id and token.
        const WORKER = 1 << 1;
        /// The interface's id has eight bytes, not one.
        const LONG_ID = 1 << 2;
        const HOST = 1 << 3;
        const IPS = 1 << 4;
        const PORT = 1 << 5;
        const UNIX_NAME = 1 << 6;
        /// A route that this release cannot parse, kept as raw bytes.
        const OTHER_ROUTE = 1 << 7;
    }
}

/// The previous entry's fields, which an entry omits if they are unchanged.
#[derive(Default)]
struct Last {
    transport: String,
    worker: (u64, [u8; 16]),
    host: [u8; 16],
    ips: IpList,
}

/// Stores `value`, and says whether it is new.
fn update<T: PartialEq + Clone>(last: &mut T, value: &T) -> bool {
    let is_new = last != value;
    last.clone_from(value);
    is_new
}

impl Address {
    /// Several addresses as bytes. What they have in common, as one worker's do, appears once.
    pub fn list_to_bytes<'a>(addresses: impl IntoIterator<Item = &'a Self>) -> Vec<u8> {
        let (mut bytes, mut last) = (Vec::new(), Last::default());
        addresses.into_iter().for_each(|address| address.put_entry(&mut bytes, &mut last));
        bytes.extend(checksum(&bytes));
        bytes
    }

    /// Reads exactly what [`list_to_bytes`](Self::list_to_bytes) wrote, of at most 256 addresses.
    pub fn list_from_bytes(bytes: &[u8]) -> Result<Vec<Self>> {
        const MAX_ENTRIES: usize = 256;
        let (contents, sum) = bytes.split_at(bytes.len().saturating_sub(4));
        let (mut reader, mut last) = (Reader::new(contents, "address"), Last::default());
        let mut addresses = Vec::new();
        while !reader.rest().is_empty() && addresses.len() < MAX_ENTRIES {
            addresses.push(Self::read_entry(&mut reader, &mut last)?);
        }
        if sum != checksum(contents) || !reader.rest().is_empty() {
            return Err(reader.malformed("is truncated or damaged"));
        }
        Ok(addresses)
    }

    fn put_entry(&self, bytes: &mut Vec<u8>, last: &mut Last) {
        let Identity { worker, interface, token } = self.identity;
        let (start, mut fields) = (bytes.len(), Fields::empty());
        bytes.push(0);
        if update(&mut last.transport, &self.transport) {
            fields |= Fields::TRANSPORT;
            put_block(bytes, self.transport.as_bytes());
        }
        if update(&mut last.worker, &(worker, token)) {
            fields |= Fields::WORKER;
            bytes.extend(worker.to_le_bytes().into_iter().chain(token));
        }
        fields.set(Fields::LONG_ID, interface > u8::MAX.into());
        bytes.extend(
            &interface.to_le_bytes()[..if fields.contains(Fields::LONG_ID) { 8 } else { 1 }],
        );
        match Route::parse(&self.route) {
            Ok(Route { host_id, listening }) => {
                if update(&mut last.host, &host_id.to_bytes()) {
                    fields |= Fields::HOST;
                    bytes.extend(last.host);
                }
                match listening {
                    Listening::Tcp { port, addresses } => {
                        if update(&mut last.ips, &addresses) {
                            fields |= Fields::IPS;
                            put_ips(bytes, &addresses);
                        }
                        fields |= Fields::PORT;
                        bytes.extend(port.to_le_bytes());
                    }
                    Listening::Unix(name) => {
                        fields |= Fields::UNIX_NAME;
                        bytes.extend(name.to_le_bytes());
                    }
                }
            }
            Err(_) if self.route.is_empty() => {}
            Err(_) => {
                fields |= Fields::OTHER_ROUTE;
                put_block(bytes, &self.route);
            }
        }
        bytes[start] = fields.bits();
    }

    fn read_entry(reader: &mut Reader<'_>, last: &mut Last) -> Result<Self> {
        let fields = Fields::from_bits_retain(reader.u8()?);
        if fields.contains(Fields::TRANSPORT) {
            last.transport = read_transport(reader)?;
        }
        if fields.contains(Fields::WORKER) {
            last.worker = (reader.u64()?, reader.array()?);
        }
        let interface =
            if fields.contains(Fields::LONG_ID) { reader.u64()? } else { reader.u8()?.into() };
        if fields.contains(Fields::HOST) {
            last.host = reader.array()?;
        }
        if fields.contains(Fields::IPS) {
            last.ips = read_ips(reader)?;
        }
        let route =
            |listening| Route { host_id: HostId::from_bytes(last.host), listening }.to_bytes();
        let route = if fields.contains(Fields::PORT) {
            route(Listening::Tcp { port: reader.u16()?, addresses: last.ips.clone() })
        } else if fields.contains(Fields::UNIX_NAME) {
            route(Listening::Unix(reader.u64()?))
        } else if fields.contains(Fields::OTHER_ROUTE) {
            reader.block()?.to_vec()
        } else {
            Vec::new()
        };
        let identity = Identity { worker: last.worker.0, interface, token: last.worker.1 };
        Ok(Self { transport: last.transport.clone(), route, identity })
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv6Addr;

    use super::*;

    /// A worker with `rc` and `ud` on 16 ports, on a host with 32 addresses of IPv6.
    fn large_worker() -> Vec<Address> {
        let host_id = HostId::from_bytes([9; 16]);
        let ips = IpList::from_iter((0..32).map(|n| (n, Ipv6Addr::from([n; 16]).into())));
        let transports = ["self", "shm"].into_iter().chain(["rc"; 16]).chain(["ud"; 16]);
        let entry = |(transport, interface): (&str, u64)| {
            let listening = match transport {
                "self" => None,
                "shm" => Some(Listening::Unix(77)),
                _ => {
                    Some(Listening::Tcp { port: 40_000 + interface as u16, addresses: ips.clone() })
                }
            };
            let route = listening.map(|listening| Route { host_id, listening }.to_bytes());
            let identity = Identity { worker: 1, interface, token: [3; 16] };
            Address { transport: transport.into(), route: route.unwrap_or_default(), identity }
        };
        transports.chain(["tcp"]).zip(0..).map(entry).collect()
    }

    #[test]
    fn a_large_host_fits_in_a_kibibyte() {
        let bytes = Address::list_to_bytes(&large_worker());
        assert!(bytes.len() < 800, "{}", bytes.len());
        assert_eq!(Address::list_from_bytes(&bytes).unwrap(), large_worker());
    }

    #[test]
    fn unrelated_addresses_survive_and_no_damage_does() {
        let identity = Identity { worker: 2, interface: u64::MAX, token: [4; 16] };
        let mut addresses = large_worker()[..4].to_vec();
        addresses.insert(3, Address { transport: "new".into(), route: vec![1, 2], identity });
        let bytes = Address::list_to_bytes(&addresses);
        assert_eq!(Address::list_from_bytes(&bytes).unwrap(), addresses);
        for index in 0..bytes.len() {
            let mut damaged = bytes.clone();
            damaged[index] ^= 1;
            assert!(Address::list_from_bytes(&damaged).is_err());
            assert!(Address::list_from_bytes(&bytes[..index]).is_err());
        }
    }
}
