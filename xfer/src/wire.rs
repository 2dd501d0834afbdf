//! What engines say to each other. Each message is the header of an active message with no data.

use rucx_ucp::{Error, MAX_HEADER, RemoteKey, Result, Status};
use rucx_ucs::wire::{Reader, is_unprintable, put_block};

use crate::EngineId;

const MARK: u8 = b'X';
const VERSION: u8 = 3;

/// The longest name of an engine or of memory.
pub(crate) const MAX_NAME: usize = 255;
/// The most bytes in a notification: 16 MiB.
pub const MAX_NOTIFICATION: usize = 16 << 20;
/// The most bytes of a notification in one message. The rest of the header holds the other fields.
const MAX_FRAGMENT: usize = MAX_HEADER - 64;
/// The most registrations of an engine.
pub(crate) const MAX_MEMORIES: usize = 1 << 16;

/// A state of an engine's list of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ListVersion {
    pub(crate) engine: EngineId,
    /// It grows with each change.
    pub(crate) version: u64,
}

/// A part of a notification of `len` bytes. Most notifications have one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Fragment<'a> {
    /// The sender's job, which the acknowledgement names.
    pub(crate) job: u64,
    /// The version of the sender's list of memory.
    pub(crate) version: u64,
    pub(crate) len: usize,
    pub(crate) offset: usize,
    pub(crate) bytes: &'a [u8],
}

impl<'a> Fragment<'a> {
    /// How many fragments a notification of `len` bytes has.
    pub(crate) fn count(len: usize) -> usize {
        len.max(1).div_ceil(MAX_FRAGMENT)
    }

    /// The fragments of a notification. An empty one has one too.
    pub(crate) fn split(job: u64, version: u64, whole: &'a [u8]) -> impl Iterator<Item = Self> {
        let len = whole.len();
        (0..len.max(1)).step_by(MAX_FRAGMENT).map(move |offset| Self {
            job,
            version,
            len,
            offset,
            bytes: &whole[offset..len.min(offset + MAX_FRAGMENT)],
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Message<'a> {
    /// Target to caller: it has registered this memory, which takes its name over from any other.
    Published { id: u64, name: Option<&'a str>, key: RemoteKey },
    /// Target to caller: that memory has lost its name to another, which may be gone already.
    Replaced { id: u64 },
    /// Target to caller: that memory is gone.
    Withdrawn { id: u64 },
    /// Target to caller: the messages so far make up this version of the list.
    Listed(ListVersion),
    /// In either direction.
    Notify(Fragment<'a>),
    /// The acknowledgement of a whole notification, or its refusal.
    Notified { job: u64, queued: bool },
    /// Caller to target: asks for an answer behind all changes of its list so far.
    Sync { number: u64 },
    /// The answer to `Sync`.
    Synced { number: u64 },
}

impl<'a> Message<'a> {
    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        let start = |kind: u8, number: u64| [&[kind][..], &number.to_le_bytes()].concat();
        match self {
            Self::Published { id, name, key } => {
                let mut bytes = start(1, *id);
                put_block(&mut bytes, name.unwrap_or_default().as_bytes());
                [bytes, key.to_bytes()].concat()
            }
            Self::Withdrawn { id } => start(2, *id),
            Self::Listed(list) => {
                [start(3, list.engine.0), list.version.to_le_bytes().into()].concat()
            }
            &Self::Notify(Fragment { job, version, len, offset, bytes }) => {
                let fields = [job, version, len as u64, offset as u64].map(u64::to_le_bytes);
                [&[4], fields.as_flattened(), bytes].concat()
            }
            Self::Notified { job, queued } => start(5 + u8::from(*queued), *job),
            Self::Sync { number } => start(7, *number),
            Self::Synced { number } => start(8, *number),
            Self::Replaced { id } => start(9, *id),
        }
    }

    pub(crate) fn parse(bytes: &'a [u8]) -> Result<Self> {
        let mut reader = Reader::new(bytes, "engine's message");
        let (kind, number) = (reader.u8()?, reader.u64()?);
        Ok(match kind {
            1 => {
                let name = Some(read_name(&mut reader)?).filter(|name| !name.is_empty());
                Self::Published { id: number, name, key: RemoteKey::from_bytes(reader.rest())? }
            }
            2 => Self::Withdrawn { id: number },
            3 => Self::Listed(ListVersion { engine: EngineId(number), version: reader.u64()? }),
            4 => {
                let (version, len, offset) = (reader.u64()?, reader.u64()?, reader.u64()?);
                let bytes = reader.rest();
                if len > MAX_NOTIFICATION as u64 || offset.saturating_add(bytes.len() as u64) > len
                {
                    return Err(reader.malformed("is too long for a notification"));
                }
                let (len, offset) = (len as usize, offset as usize);
                Self::Notify(Fragment { job: number, version, len, offset, bytes })
            }
            5 | 6 => Self::Notified { job: number, queued: kind == 6 },
            7 => Self::Sync { number },
            8 => Self::Synced { number },
            9 => Self::Replaced { id: number },
            _ => return Err(reader.malformed("is of no known kind")),
        })
    }
}

/// The private data with which a caller dials.
pub(crate) fn hello(id: EngineId, name: &str) -> Vec<u8> {
    let mut bytes = [&[MARK, VERSION][..], &id.0.to_le_bytes()].concat();
    put_block(&mut bytes, name.as_bytes());
    bytes
}

/// The caller's id and name.
pub(crate) fn read_hello(bytes: &[u8]) -> Result<(EngineId, &str)> {
    let mut reader = Reader::new(bytes, "transfer engine's hello");
    reader.expect_format(MARK, VERSION)?;
    Ok((EngineId(reader.u64()?), read_name(&mut reader)?))
}

pub(crate) fn check_name(what: &str, name: &str) -> Result<()> {
    if (1..=MAX_NAME).contains(&name.len()) && !name.contains(is_unprintable) {
        return Ok(());
    }
    let cause = format!(
        "the name of {what} has 1 to {MAX_NAME} bytes and no control characters, unlike {name:?}"
    );
    Err(Error::new(Status::InvalidParam, cause))
}

fn read_name<'a>(reader: &mut Reader<'a>) -> Result<&'a str> {
    let name = str::from_utf8(reader.block()?)
        .ok()
        .filter(|name| name.is_empty() || check_name("", name).is_ok());
    name.ok_or_else(|| reader.malformed("holds an invalid name"))
}

#[cfg(test)]
mod tests {
    use rucx_ucp::{Access, Config, Context};

    use super::*;

    #[test]
    fn messages_survive_the_wire_and_no_truncation_of_a_key_does() {
        let key = Context::new(Config::default())
            .unwrap()
            .expose(vec![0; 4], Access::READ)
            .unwrap()
            .key();
        let published = Message::Published { id: 1, name: Some("kv"), key: key.clone() };
        let others = [
            Message::Published { id: 2, name: None, key },
            Message::Withdrawn { id: 3 },
            Message::Replaced { id: 3 },
            Message::Listed(ListVersion { engine: EngineId(7), version: 8 }),
            Message::Sync { number: 9 },
            Message::Synced { number: 10 },
            Message::Notify(Fragment { job: 4, version: 8, len: 9, offset: 7, bytes: b"ab" }),
            Message::Notified { job: 5, queued: false },
            Message::Notified { job: 6, queued: true },
        ];
        for message in others.iter().chain([&published]) {
            assert_eq!(&Message::parse(&message.to_bytes()).unwrap(), message);
        }
        let bytes = published.to_bytes();
        assert!((0..bytes.len()).all(|len| Message::parse(&bytes[..len]).is_err()));
    }

    #[test]
    fn a_name_that_could_forge_a_log_line_is_refused() {
        let id = EngineId(7);
        assert_eq!(read_hello(&hello(id, "node7:1")).unwrap(), (id, "node7:1"));
        assert_eq!(read_hello(&hello(id, "a\nb")).unwrap_err().status(), Status::InvalidAddr);
    }

    #[test]
    fn a_fragment_that_lies_outside_its_notification_is_refused() {
        for (len, offset) in [(1, 0), (9, 8), (9, usize::MAX), (MAX_NOTIFICATION + 1, 0)] {
            let message =
                Message::Notify(Fragment { job: 1, version: 1, len, offset, bytes: b"ab" });
            assert!(Message::parse(&message.to_bytes()).is_err(), "{len} {offset}");
        }
    }
}
