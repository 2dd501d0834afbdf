//! The one error type of every layer.

use std::borrow::Cow;
use std::sync::Arc;
use std::{fmt, io};

use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit};

use crate::Status;
use crate::status::WideStatus;

/// A result whose error is rucx's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

type Source = Arc<dyn std::error::Error + Send + Sync>;

/// A failure: a status for programs, a cause for people, and the underlying error.
///
/// An error made from a bare [`Status`] does not allocate, and no clone does.
#[derive(Clone)]
pub struct Error {
    status: WideStatus,
    detail: Option<Arc<Detail>>,
}

struct Detail {
    cause: Cow<'static, str>,
    source: Option<Source>,
}

impl Error {
    /// An error that names its cause and, where there is one, the remedy.
    #[cold]
    pub fn new(status: Status, cause: impl Into<Cow<'static, str>>) -> Self {
        Self::with_detail(status, cause.into(), None)
    }

    /// The failure of a system call while trying to do `action`, such as `"listen on port 80"`.
    ///
    /// Running out of file descriptors becomes [`Status::ExceedsLimit`], with its value and the
    /// remedy.
    #[cold]
    pub fn os(action: impl fmt::Display, source: impl Into<io::Error>) -> Self {
        let source = source.into();
        let mut cause = format!("cannot {action}: {source}");
        let status = match source.raw_os_error().map(Errno::from_raw) {
            Some(Errno::EMFILE | Errno::ETOOMANYREFS) => {
                if let Ok((limit, _)) = getrlimit(Resource::RLIMIT_NOFILE) {
                    cause += &format!(
                        "; RLIMIT_NOFILE is {limit}, raise it (`ulimit -n`, the hard limit too) or close endpoints"
                    );
                }
                Status::ExceedsLimit
            }
            Some(Errno::ENFILE | Errno::ENOSPC) => Status::ExceedsLimit,
            Some(Errno::ENOMEM | Errno::ENOBUFS) => Status::NoMemory,
            Some(Errno::ECONNRESET | Errno::EPIPE | Errno::ECONNABORTED) => Status::ConnectionReset,
            Some(Errno::ECONNREFUSED | Errno::ENETUNREACH | Errno::EHOSTUNREACH) => {
                Status::Unreachable
            }
            Some(Errno::ETIMEDOUT) => Status::EndpointTimeout,
            Some(Errno::EADDRINUSE) => Status::Busy,
            Some(Errno::EADDRNOTAVAIL) => Status::InvalidAddr,
            Some(Errno::ENOSYS | Errno::EOPNOTSUPP | Errno::EAFNOSUPPORT) => Status::Unsupported,
            _ => Status::IoError,
        };
        Self::with_detail(status, cause.into(), Some(Arc::new(source)))
    }

    /// Attaches the error that led to this one.
    #[must_use]
    pub fn with_source(self, source: impl std::error::Error + Send + Sync + 'static) -> Self {
        Self::with_detail(self.status(), self.cause().to_owned().into(), Some(Arc::new(source)))
    }

    /// The same cause under another status.
    #[must_use]
    pub fn with_status(self, status: Status) -> Self {
        Self { status: WideStatus::of(status), ..self }
    }

    /// Puts `context` in front of the cause.
    #[must_use]
    pub fn context(self, context: impl fmt::Display) -> Self {
        let source = self.detail.as_ref().and_then(|detail| detail.source.clone());
        Self::with_detail(self.status(), format!("{context}: {self}").into(), source)
    }

    /// The code to match on.
    #[inline]
    pub fn status(&self) -> Status {
        self.status.narrow()
    }

    /// Whether the operation only has to be tried again after some progress.
    #[inline]
    pub fn is_no_resource(&self) -> bool {
        self.status() == Status::NoResource
    }

    /// Whether a dial failed because a host answered that nothing listens there, which a silent or
    /// unreachable host never does.
    pub fn is_refused(&self) -> bool {
        let source = self.detail.as_ref().and_then(|detail| detail.source.as_ref());
        let os_error = source.and_then(|source| source.downcast_ref::<io::Error>());
        os_error.is_some_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
    }

    /// Makes this summary of several dials count as [refused](Self::is_refused) if one of them was.
    #[must_use]
    pub fn refused_if_any<'a>(self, dials: impl IntoIterator<Item = &'a Self>) -> Self {
        match dials.into_iter().any(Self::is_refused) {
            true => self.with_source(io::Error::from(Errno::ECONNREFUSED)),
            false => self,
        }
    }

    /// What went wrong, for a person. It includes the text of a failed system call.
    pub fn cause(&self) -> &str {
        self.detail.as_ref().map_or(self.status().as_str(), |detail| &detail.cause)
    }

    fn with_detail(status: Status, cause: Cow<'static, str>, source: Option<Source>) -> Self {
        Self { status: WideStatus::of(status), detail: Some(Arc::new(Detail { cause, source })) }
    }
}

impl From<Status> for Error {
    #[inline]
    fn from(status: Status) -> Self {
        Self { status: WideStatus::of(status), detail: None }
    }
}

impl From<Error> for io::Error {
    /// Keeps the error, which `io::Error::downcast` gives back.
    fn from(error: Error) -> Self {
        let kind = match error.status() {
            Status::TimedOut => io::ErrorKind::TimedOut,
            Status::NoResource => io::ErrorKind::WouldBlock,
            Status::NoMemory => io::ErrorKind::OutOfMemory,
            Status::InvalidParam => io::ErrorKind::InvalidInput,
            Status::Unsupported => io::ErrorKind::Unsupported,
            Status::Unreachable => io::ErrorKind::HostUnreachable,
            Status::NotConnected => io::ErrorKind::NotConnected,
            status if status.is_peer_failure() => io::ErrorKind::ConnectionReset,
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.cause())
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.status(), self.cause())
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.detail.as_ref()?.source.as_deref()?)
    }
}

#[cfg(test)]
mod tests {
    use std::error::Error as _;

    use super::*;

    #[test]
    fn spent_descriptors_name_the_limit_and_the_remedy() {
        let error = Error::os("open a socket", Errno::EMFILE).context("rank 2");
        assert_eq!(error.status(), Status::ExceedsLimit);
        assert!(error.cause().starts_with("rank 2: cannot open a socket"), "{error}");
        assert!(error.cause().contains("ulimit -n"), "{error}");
        assert!(error.source().unwrap().is::<io::Error>());
    }

    #[test]
    fn a_bare_status_prints_its_text() {
        assert_eq!(Error::from(Status::Busy).to_string(), "Device is busy");
    }
}
