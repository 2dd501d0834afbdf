//! A worker's address, which lists the addresses of its interfaces.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use rucx_ucs::wire::{Reader, put_block};
use rucx_ucs::{Error, Result, Status};

use crate::worker::rails::Rail;

/// UCX aborts on an address whose format it does not know. So it must read ours as one of its first
/// format, which it refuses as unreachable: this header byte, eight bytes that it skips as a
/// worker's id, and `0xff` for "no transports". None of UCX's own addresses has this header.
const MARK: u8 = 0x80;
const VERSION: u8 = 4;
/// The rest of the bytes that UCX reads, which follow the mark, the version and the length.
const FOR_UCX: [u8; 6] = *b"rucx\0\xff";

/// Where a worker is, with the random token that lets a peer connect to it.
///
/// It travels as [bytes](Self::to_bytes), or as the hexadecimal text that `Display` and `FromStr` use.
#[derive(Clone, PartialEq, Eq)]
pub struct Address {
    worker: u64,
    interfaces: Arc<[Entry]>,
}

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Entry {
    pub(crate) address: rucx_uct::Address,
    pub(crate) inter_node: bool,
    pub(crate) rail: Rail,
}

impl Address {
    pub(crate) fn new(worker: u64, interfaces: impl IntoIterator<Item = Entry>) -> Self {
        Self { worker, interfaces: interfaces.into_iter().collect() }
    }

    /// The random id of the worker.
    pub fn worker_id(&self) -> u64 {
        self.worker
    }

    /// The same address without the transports that stay within a host.
    #[must_use]
    pub fn network_only(&self) -> Self {
        Self::new(self.worker, self.interfaces.iter().filter(|entry| entry.inter_node).cloned())
    }

    /// The worker's interfaces on `transport`.
    pub(crate) fn on<'a>(&'a self, transport: &'a str) -> impl Iterator<Item = &'a Entry> {
        self.interfaces.iter().filter(move |entry| entry.address.transport() == transport)
    }

    /// The address as bytes, which carry their version and length.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = vec![MARK, VERSION];
        put_block(&mut bytes, &[&FOR_UCX, &self.to_body()[..]].concat());
        bytes
    }

    /// The bytes after the header, which a process need not keep for itself.
    pub(crate) fn to_body(&self) -> Vec<u8> {
        let mut body = Vec::new();
        let addresses = self.interfaces.iter().map(|entry| &entry.address);
        put_block(&mut body, &rucx_uct::Address::list_to_bytes(addresses));
        for entries in self.interfaces.chunks(8) {
            body.push(
                entries.iter().rfold(0, |bits, entry| bits << 1 | u8::from(entry.inter_node)),
            );
        }
        // Each interface's address has the id too.
        if self.interfaces.is_empty() {
            body.extend(self.worker.to_le_bytes());
        }
        for (Entry { rail, .. }, index) in self.interfaces.iter().zip(0..) {
            if *rail != Rail::default() {
                body.extend([index, rail.preference, rail.is_slow.into()]);
                body.extend(rail.subnet.to_le_bytes());
            }
        }
        body
    }

    /// The length of the address that starts with these four bytes.
    pub fn packed_len(start: [u8; 4]) -> Result<usize> {
        let mut reader = Reader::new(&start, "worker address");
        reader.expect_format(MARK, VERSION)?;
        Ok(start.len() + usize::from(reader.u16()?))
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote. Bytes after its end are ignored.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let mut outer = Reader::new(bytes, "worker address");
        outer.expect_format(MARK, VERSION)?;
        let body = outer.block()?.strip_prefix(&FOR_UCX);
        Self::from_body(body.ok_or_else(|| outer.malformed("was not made by rucx"))?)
    }

    /// Reads what [`to_body`](Self::to_body) wrote.
    pub(crate) fn from_body(body: &[u8]) -> Result<Self> {
        let mut body = Reader::new(body, "worker address");
        let addresses = rucx_uct::Address::list_from_bytes(body.block()?)?;
        let bits = body.bytes(addresses.len().div_ceil(8))?;
        let worker = addresses.first().map_or_else(|| body.u64(), |it| Ok(it.worker_id()))?;
        let interfaces = addresses.into_iter().enumerate().map(|(index, address)| Entry {
            address,
            inter_node: bits[index / 8] >> (index % 8) & 1 != 0,
            rail: Rail::default(),
        });
        let mut interfaces = Vec::from_iter(interfaces);
        while !body.rest().is_empty() {
            let ([index, preference, is_slow], subnet) = (body.array()?, body.u16()?);
            let entry = interfaces.get_mut(usize::from(index));
            let entry = entry.ok_or_else(|| body.malformed("ranks an interface that it lacks"))?;
            entry.rail = Rail { preference, is_slow: is_slow != 0, subnet };
        }
        Ok(Self::new(worker, interfaces))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_bytes().iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let digit = |byte: &u8| char::from(*byte).to_digit(16);
        let pairs = rucx_ucs::config::clean(text).as_bytes().chunks(2);
        let bytes: Option<Vec<u8>> =
            pairs.map(|pair| Some((digit(&pair[0])? << 4 | digit(pair.get(1)?)?) as u8)).collect();
        let malformed = || {
            Error::new(
                Status::InvalidAddr,
                "a worker address is an even number of hexadecimal digits",
            )
        };
        Self::from_bytes(&bytes.ok_or_else(malformed)?)
    }
}

impl fmt::Debug for Address {
    /// Leaves the token out.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let transports: Vec<_> =
            self.interfaces.iter().map(|entry| entry.address.transport()).collect();
        write!(f, "worker {:016x} on [{}]", self.worker, transports.join(", "))
    }
}
