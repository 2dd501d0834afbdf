//! What an error means to a collective: its class, and the ranks that are to blame.

use std::fmt;

use rucx_ucs::bootstrap::Ranks;
use rucx_ucs::wire::Reader;
use rucx_ucs::{Error, Result, Status};

/// NCCL's classes of result. The discriminants are those of `ncclResult_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorClass {
    /// A copy or a kernel failed on a device.
    Device = 1,
    /// A system call failed, or a limit of the system was reached.
    System = 2,
    /// rucx broke one of its own rules.
    Internal = 3,
    /// An argument is wrong. Nothing was started, and the communicator still works.
    InvalidArgument = 4,
    /// The calls do not fit together: the ranks disagree, or the communicator has been ended.
    InvalidUsage = 5,
    /// Another rank died, left, gave up or did not show up in time.
    Remote = 6,
    /// The operation has not finished yet.
    InProgress = 7,
}

impl ErrorClass {
    /// The class of any error of rucx.
    pub fn of(error: &Error) -> Self {
        if let Some(blame) = Blame::of(error) {
            return blame.class;
        }
        match error.status() {
            Status::InProgress => Self::InProgress,
            Status::InvalidParam | Status::InvalidAddr | Status::OutOfRange => {
                Self::InvalidArgument
            }
            Status::Canceled
            | Status::Busy
            | Status::NoResource
            | Status::NoElem
            | Status::AlreadyExists => Self::InvalidUsage,
            Status::NotConnected | Status::Unreachable | Status::Rejected | Status::TimedOut => {
                Self::Remote
            }
            status if status.is_peer_failure() => Self::Remote,
            Status::IoError
            | Status::NoMemory
            | Status::NoDevice
            | Status::ShmemSegment
            | Status::ExceedsLimit
            | Status::Unsupported => Self::System,
            _ => Self::Internal,
        }
    }

    /// The class in words.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Device => "device error",
            Self::System => "system error",
            Self::Internal => "internal error",
            Self::InvalidArgument => "invalid argument",
            Self::InvalidUsage => "invalid usage",
            Self::Remote => "remote error",
            Self::InProgress => "operation in progress",
        }
    }

    /// `error`, in this class and blamed on `ranks`.
    #[cold]
    pub(crate) fn blame(self, ranks: &[usize], error: Error) -> Error {
        error.with_source(Blame { class: self, ranks: ranks.to_vec() })
    }
}

impl fmt::Display for ErrorClass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// The ranks that `error` is about: those that died, left, aborted, disagreed or were waited for.
pub fn ranks_to_blame(error: &Error) -> &[usize] {
    Blame::of(error).map_or(&[], |blame| &blame.ranks)
}

#[derive(Debug)]
struct Blame {
    class: ErrorClass,
    ranks: Vec<usize>,
}

impl Blame {
    fn of(error: &Error) -> Option<&Self> {
        std::error::Error::source(error)?.downcast_ref()
    }
}

impl fmt::Display for Blame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.class.fmt(f)
    }
}

impl std::error::Error for Blame {}

/// Ascending ranks in words, such as `ranks 1, 4-7`.
pub(crate) fn name_ranks(ranks: &[usize]) -> String {
    Ranks::new(ranks.iter().copied()).to_string()
}

#[cold]
pub(crate) fn invalid_argument(cause: String) -> Error {
    Error::new(Status::InvalidParam, cause)
}

#[cold]
pub(crate) fn invalid_usage(cause: &'static str) -> Error {
    ErrorClass::InvalidUsage.blame(&[], Error::new(Status::InvalidParam, cause))
}

/// Rank `peer` did `theirs`, where this rank, `rank`, did `ours`.
#[cold]
pub(crate) fn disagreement(peer: usize, theirs: &str, rank: usize, ours: &str) -> Error {
    let cause = format!("the ranks disagree: rank {peer} {theirs}, but rank {rank} {ours}");
    let ranks = [peer.min(rank), peer.max(rank)];
    ErrorClass::InvalidUsage.blame(&ranks, Error::new(Status::InvalidParam, cause))
}

#[cold]
pub(crate) fn timeout(awaited: &[usize]) -> Error {
    let cause = match awaited {
        [] => "timed out".to_owned(),
        _ => format!("timed out waiting for {}", name_ranks(awaited)),
    };
    ErrorClass::Remote.blame(awaited, Error::new(Status::TimedOut, cause))
}

#[cold]
pub(crate) fn aborted(rank: usize) -> Error {
    let error = Error::new(Status::Canceled, format!("rank {rank} aborted the communicator"));
    ErrorClass::InvalidUsage.blame(&[rank], error)
}

#[cold]
pub(crate) fn canceled() -> Error {
    Error::new(Status::Canceled, "the receive was cancelled, and has taken no message")
}

#[cold]
pub(crate) fn nobody_left() -> Error {
    Error::new(Status::NotConnected, "every other rank has left the communicator")
}

#[cold]
pub(crate) fn panicked() -> Error {
    ErrorClass::Internal.blame(&[], Error::new(Status::IoError, "a thread panicked inside rucx"))
}

/// The connection to `peer` ended with `error`.
#[cold]
pub(crate) fn lost(peer: usize, error: Error) -> Error {
    let error = match error.status() {
        Status::NotConnected => {
            Error::new(Status::NotConnected, format!("rank {peer} has left the communicator"))
        }
        status if status.is_peer_failure() => error.context(format_args!("rank {peer} has died")),
        Status::Unreachable => error.context(format_args!("cannot reach rank {peer}")),
        _ => return error.context(format_args!("rank {peer}")),
    };
    ErrorClass::Remote.blame(&[peer], error)
}

/// What a rank tells the others when its communicator fails, so that they all name the first cause.
pub(crate) mod notice {
    use super::*;

    const MAX_LEN: usize = 512;
    const MAX_RANKS: usize = 32;

    pub(crate) fn encode(error: &Error, rank: usize) -> Vec<u8> {
        let (status, class, cause, ranks) = match (error.status(), ranks_to_blame(error)) {
            (_, []) => {
                let cause = format!("rank {rank} failed: {error}");
                (Status::ConnectionReset, ErrorClass::Remote, cause, &[rank][..])
            }
            (Status::Canceled, ranks) => {
                (Status::ConnectionReset, ErrorClass::Remote, error.to_string(), ranks)
            }
            (status, ranks) => (status, ErrorClass::of(error), error.to_string(), ranks),
        };
        let ranks = &ranks[..ranks.len().min(MAX_RANKS)];
        let is_remote = class == ErrorClass::Remote;
        let mut bytes = vec![status.code() as u8, is_remote.into(), ranks.len() as u8];
        bytes.extend(ranks.iter().flat_map(|&rank| (rank as u32).to_le_bytes()));
        bytes.extend(cause.bytes());
        bytes.truncate(MAX_LEN);
        bytes
    }

    /// The error that `peer` reports in a communicator of `size` ranks.
    pub(crate) fn decode(bytes: &[u8], peer: usize, size: usize) -> Error {
        let parse = || -> Result<Error> {
            let mut reader = Reader::new(&bytes[..bytes.len().min(MAX_LEN)], "notice of a failure");
            let [code, is_remote, count] = reader.array()?;
            let ranks = (0..count).map(|_| Ok(reader.u32()? as usize));
            let mut ranks = ranks.collect::<Result<Vec<_>>>()?;
            ranks.retain(|&rank| rank < size);
            let status = Status::from_code(code as i8).filter(|status| status.code() < 0);
            let cause = rucx_ucs::wire::printable(reader.rest());
            let class = if is_remote == 0 { ErrorClass::InvalidUsage } else { ErrorClass::Remote };
            Ok(class.blame(&ranks, Error::new(status.unwrap_or(Status::ConnectionReset), cause)))
        };
        parse().unwrap_or_else(|error| lost(peer, error.with_status(Status::ConnectionReset)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn relay(error: &Error) -> Error {
        notice::decode(&notice::encode(error, 1), 1, 8)
    }

    fn summary(error: &Error) -> (Status, ErrorClass, &[usize], &str) {
        (error.status(), ErrorClass::of(error), ranks_to_blame(error), error.cause())
    }

    #[test]
    fn a_relayed_failure_keeps_its_first_cause() {
        let died = lost(3, Status::ConnectionReset.into());
        for error in [died, timeout(&[2, 3, 4]), disagreement(2, "passed 1", 1, "passed 2")] {
            assert_eq!(summary(&relay(&relay(&error))), summary(&error));
        }
    }

    #[test]
    fn a_local_failure_is_remote_to_the_others() {
        let expected = |cause| (Status::ConnectionReset, ErrorClass::Remote, &[1][..], cause);
        assert_eq!(summary(&relay(&aborted(1))), expected("rank 1 aborted the communicator"));
        let no_memory = Error::from(Status::NoMemory);
        assert_eq!(ErrorClass::of(&no_memory), ErrorClass::System);
        assert_eq!(summary(&relay(&no_memory)), expected("rank 1 failed: Out of memory"));
    }

    #[test]
    fn the_text_of_a_notice_is_escaped() {
        let error = notice::decode(b"\xe7\x01\x00gone\n\x1b[2J", 1, 2);
        assert_eq!(error.cause(), r"gone\n\u{1b}[2J");
    }

    #[test]
    fn any_bytes_are_a_failure() {
        let mut rng = rucx_testkit::rng();
        for len in 0..200 {
            let error = notice::decode(&Vec::from_iter((0..len).map(|_| rng.u8(..12))), 1, 8);
            assert!(error.status().code() < 0);
            assert!(ranks_to_blame(&error).iter().all(|&rank| rank < 8));
        }
    }
}
