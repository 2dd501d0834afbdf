//! The addresses of devices, interfaces and endpoints, and their form as bytes.

mod list;

use std::fmt;

use rucx_ucs::Result;
use rucx_ucs::wire::{Reader, put_block};

use crate::link::Identity;

const VERSION: u8 = 1;
const DEVICE: u8 = b'D';
const INTERFACE: u8 = b'I';
const ENDPOINT: u8 = b'E';

/// Where an interface is, and the random token that lets a peer connect to it.
#[derive(Clone, PartialEq, Eq)]
pub struct Address {
    pub(crate) transport: String,
    /// The encoded route: where the control connection goes.
    pub(crate) route: Vec<u8>,
    pub(crate) identity: Identity,
}

/// The address of an endpoint that waits to be connected to another.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EndpointAddress {
    pub(crate) interface: Address,
    pub(crate) nonce: u64,
}

impl Address {
    /// The name of the transport.
    pub fn transport(&self) -> &str {
        &self.transport
    }

    /// The random id of the interface's worker.
    pub fn worker_id(&self) -> u64 {
        self.identity.worker
    }

    /// The part that says where the device is.
    pub fn device_bytes(&self) -> Vec<u8> {
        let mut bytes = vec![DEVICE, VERSION];
        put_block(&mut bytes, self.transport.as_bytes());
        put_block(&mut bytes, &self.route);
        bytes
    }

    /// The part that says which interface it is.
    pub fn interface_bytes(&self) -> Vec<u8> {
        let Identity { worker, interface, token } = self.identity;
        [&[INTERFACE, VERSION], &worker.to_le_bytes()[..], &interface.to_le_bytes(), &token]
            .concat()
    }

    /// Both parts, one after the other.
    pub fn to_bytes(&self) -> Vec<u8> {
        [self.device_bytes(), self.interface_bytes()].concat()
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote. Bytes after its end are ignored.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Self::read(&mut Reader::new(bytes, "address"))
    }

    /// Reads the two parts.
    pub fn from_parts(device: &[u8], interface: &[u8]) -> Result<Self> {
        let (transport, route) = read_device(&mut Reader::new(device, "device address"))?;
        Ok(Self {
            transport,
            route,
            identity: read_interface(&mut Reader::new(interface, "interface address"))?,
        })
    }

    fn read(reader: &mut Reader<'_>) -> Result<Self> {
        let (transport, route) = read_device(reader)?;
        Ok(Self { transport, route, identity: read_interface(reader)? })
    }
}

fn read_device(reader: &mut Reader<'_>) -> Result<(String, Vec<u8>)> {
    reader.expect_format(DEVICE, VERSION)?;
    Ok((read_transport(reader)?, reader.block()?.to_vec()))
}

fn read_transport(reader: &mut Reader<'_>) -> Result<String> {
    const MAX_LEN: usize = 32;
    let transport = reader.block()?;
    if transport.len() > MAX_LEN || !transport.iter().all(u8::is_ascii_graphic) {
        return Err(reader.malformed("names no transport"));
    }
    Ok(String::from_utf8_lossy(transport).into_owned())
}

fn read_interface(reader: &mut Reader<'_>) -> Result<Identity> {
    reader.expect_format(INTERFACE, VERSION)?;
    Ok(Identity { worker: reader.u64()?, interface: reader.u64()?, token: reader.array()? })
}

impl fmt::Debug for Address {
    /// Leaves the token out.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}/{:016x}/{:016x}",
            self.transport, self.identity.worker, self.identity.interface
        )
    }
}

impl EndpointAddress {
    /// The address of the endpoint's interface.
    pub fn interface(&self) -> &Address {
        &self.interface
    }

    /// The address as bytes, its interface's included.
    pub fn to_bytes(&self) -> Vec<u8> {
        [&[ENDPOINT, VERSION], &self.nonce.to_le_bytes()[..], &self.interface.to_bytes()].concat()
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote. Bytes after its end are ignored.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let mut reader = Reader::new(bytes, "endpoint address");
        reader.expect_format(ENDPOINT, VERSION)?;
        Ok(Self { nonce: reader.u64()?, interface: Address::read(&mut reader)? })
    }
}

#[cfg(test)]
mod tests {
    use rucx_ucs::Status;

    use super::*;

    #[test]
    fn addresses_survive_as_bytes_and_no_truncation_does() {
        let identity = Identity { worker: 1, interface: 2, token: [3; 16] };
        let interface = Address { transport: "shm".into(), route: vec![4; 9], identity };
        let parts = Address::from_parts(&interface.device_bytes(), &interface.interface_bytes());
        assert_eq!(parts.unwrap(), interface);
        let address = EndpointAddress { interface, nonce: 5 };
        let bytes = address.to_bytes();
        assert_eq!(EndpointAddress::from_bytes(&bytes).unwrap(), address);
        assert_eq!(Address::from_bytes(&bytes).unwrap_err().status(), Status::InvalidAddr);
        for len in 0..bytes.len() {
            assert_eq!(
                EndpointAddress::from_bytes(&bytes[..len]).unwrap_err().status(),
                Status::InvalidAddr
            );
        }
    }
}
