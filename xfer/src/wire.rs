//! What engines say to each other. Each message is the header of an active message with no data.

use rucx_ucp::{Error, RemoteKey, Result, Status};
use rucx_ucs::wire::{Reader, is_unprintable, put_block};

const MARK: u8 = b'X';

/// The longest name of an engine or of memory.
pub(crate) const MAX_NAME: usize = 255;
pub(crate) const MAX_NOTIFICATION: usize = 16 << 10;
/// The most registrations of an engine.
pub(crate) const MAX_MEMORIES: usize = 1 << 16;

/// A state of an engine's list of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ListVersion {
    /// The engine's random id.
    pub(crate) engine: u64,
    /// It grows by one with each `Published` and `Withdrawn` that follows.
    pub(crate) version: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Message<'a> {
    /// Served engine to caller: it has registered this memory.
    Published { id: u64, name: Option<&'a str>, key: RemoteKey },
    /// Served engine to caller: that memory is gone.
    Withdrawn { id: u64 },
    /// Served engine to caller: all that was registered at the time of connecting has been published.
    Ready(ListVersion),
    /// Caller to served engine, with the version of the caller's own list.
    Notify { job: u64, list: ListVersion, bytes: &'a [u8] },
    /// The answer to `Notify`.
    Notified { job: u64, queued: bool },
    /// Caller to served engine: asks for an answer behind all changes of its list so far.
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
            Self::Ready(list) => {
                [start(3, list.engine), list.version.to_le_bytes().into()].concat()
            }
            Self::Notify { job, list, bytes } => {
                let list = [list.engine, list.version].map(u64::to_le_bytes);
                [&start(4, *job), list.as_flattened(), bytes].concat()
            }
            Self::Notified { job, queued } => start(5 + u8::from(*queued), *job),
            Self::Sync { number } => start(7, *number),
            Self::Synced { number } => start(8, *number),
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
            3 => Self::Ready(ListVersion { engine: number, version: reader.u64()? }),
            4 => {
                let list = ListVersion { engine: reader.u64()?, version: reader.u64()? };
                if reader.rest().len() > MAX_NOTIFICATION {
                    return Err(reader.malformed("is too long for a notification"));
                }
                Self::Notify { job: number, list, bytes: reader.rest() }
            }
            5 | 6 => Self::Notified { job: number, queued: kind == 6 },
            7 => Self::Sync { number },
            8 => Self::Synced { number },
            _ => return Err(reader.malformed("is of no known kind")),
        })
    }
}

/// What a caller presents when it dials.
pub(crate) fn greeting(name: &str) -> Vec<u8> {
    let mut bytes = vec![MARK];
    put_block(&mut bytes, name.as_bytes());
    bytes
}

/// The caller's name.
pub(crate) fn read_greeting(bytes: &[u8]) -> Result<&str> {
    let mut reader = Reader::new(bytes, "engine's greeting");
    if reader.u8()? != MARK {
        return Err(reader.malformed("was not made by a transfer engine"));
    }
    read_name(&mut reader)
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
    name.ok_or_else(|| reader.malformed("holds a name that is none"))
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
            Message::Ready(ListVersion { engine: 7, version: 8 }),
            Message::Sync { number: 9 },
            Message::Synced { number: 10 },
            Message::Notify { job: 4, list: ListVersion { engine: 7, version: 8 }, bytes: b"" },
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
        assert_eq!(read_greeting(&greeting("node7:1")).unwrap(), "node7:1");
        assert_eq!(read_greeting(&greeting("a\nb")).unwrap_err().status(), Status::InvalidAddr);
    }
}
