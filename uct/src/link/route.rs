//! Where an interface listens, as bytes for its address.

use std::net::IpAddr;

use rucx_ucs::Result;
use rucx_ucs::net::HostId;
use rucx_ucs::wire::Reader;
use sha2::{Digest, Sha256};

const UNIX: u8 = b'U';
const TCP: u8 = b'T';
const VERSION: u8 = 2;
/// Set in the byte in front of an IP address, whose other bits are its device's number.
const IPV6: u8 = 0x80;
pub(super) const MAX_DEVICE_NUMBER: u8 = IPV6 - 1;

/// A route ends with this checksum, so that a damaged one never sends packets to the wrong host.
pub(crate) fn checksum(bytes: &[u8]) -> [u8; 4] {
    let digest = Sha256::digest(bytes);
    std::array::from_fn(|index| digest[index])
}

/// IP addresses, each with a number that stands for its device.
pub(crate) type IpList = Vec<(u8, IpAddr)>;

#[derive(Debug)]
pub(crate) struct Route {
    pub(crate) host_id: HostId,
    pub(crate) listening: Listening,
}

#[derive(Debug)]
pub(crate) enum Listening {
    Unix(u64),
    Tcp { port: u16, addresses: IpList },
}

impl Route {
    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        let mut bytes =
            vec![if matches!(self.listening, Listening::Unix(_)) { UNIX } else { TCP }, VERSION];
        bytes.extend(self.host_id.to_bytes());
        match &self.listening {
            Listening::Unix(name) => bytes.extend(name.to_le_bytes()),
            Listening::Tcp { port, addresses } => {
                bytes.extend(port.to_le_bytes());
                put_ips(&mut bytes, addresses);
            }
        }
        bytes.extend(checksum(&bytes));
        bytes
    }

    pub(crate) fn parse(bytes: &[u8]) -> Result<Self> {
        let mut reader = Reader::new(bytes, "address");
        let mark = if bytes.first() == Some(&UNIX) { UNIX } else { TCP };
        reader.expect_format(mark, VERSION)?;
        let host_id = HostId::from_bytes(reader.array()?);
        let listening = if mark == UNIX {
            Listening::Unix(reader.u64()?)
        } else {
            Listening::Tcp { port: reader.u16()?, addresses: read_ips(&mut reader)? }
        };
        let (contents, rest) = bytes.split_at(bytes.len() - reader.rest().len());
        if rest != checksum(contents) {
            return Err(reader.malformed("is truncated or damaged"));
        }
        Ok(Self { host_id, listening })
    }
}

pub(crate) fn put_ips(bytes: &mut Vec<u8>, addresses: &IpList) {
    bytes.push(addresses.len() as u8);
    for &(device, ip) in addresses {
        match ip {
            IpAddr::V4(ip) => bytes.extend([device].into_iter().chain(ip.octets())),
            IpAddr::V6(ip) => bytes.extend([device | IPV6].into_iter().chain(ip.octets())),
        }
    }
}

pub(crate) fn read_ips(reader: &mut Reader<'_>) -> Result<IpList> {
    let count = reader.u8()?;
    let addresses = (0..count).map(|_| match reader.u8()? {
        device @ ..IPV6 => Ok((device, reader.array::<4>()?.into())),
        device => Ok((device & !IPV6, reader.array::<16>()?.into())),
    });
    addresses.collect()
}
