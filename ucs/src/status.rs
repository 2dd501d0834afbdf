//! UCX's status codes, with their numeric values and strings.

use std::fmt;
use std::ops::RangeInclusive;

const LINK_FAILURES: RangeInclusive<i8> = -59..=-40;
const ENDPOINT_FAILURES: RangeInclusive<i8> = -89..=-60;

macro_rules! statuses {
    ($($(#[$doc:meta])* $name:ident = $code:literal, $text:literal;)*) => {
        /// The outcome of an operation, numbered as in UCX.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        #[repr(i8)]
        pub enum Status {
            $($(#[$doc])* $name = $code,)*
        }

        /// A word-sized status. With a one-byte field, the compiler copies an `Error`, and any
        /// `Result` that holds one, in slow unaligned pieces.
        #[derive(Clone, Copy, PartialEq, Eq)]
        #[repr(isize)]
        pub(crate) enum WideStatus {
            $($name = $code,)*
        }

        impl WideStatus {
            #[inline]
            pub(crate) const fn of(status: Status) -> Self {
                match status {
                    $(Status::$name => Self::$name,)*
                }
            }

            #[inline]
            pub(crate) const fn narrow(self) -> Status {
                match self {
                    $(Self::$name => Status::$name,)*
                }
            }
        }

        impl Status {
            /// The status with this numeric value, if there is one.
            pub const fn from_code(code: i8) -> Option<Self> {
                match code {
                    $($code => Some(Self::$name),)*
                    _ => None,
                }
            }

            /// The text that UCX prints for this status.
            pub const fn as_str(self) -> &'static str {
                match self {
                    $(Self::$name => $text,)*
                }
            }
        }
    };
}

statuses! {
    /// The operation completed.
    Ok = 0, "Success";
    /// The operation has started and completes later.
    InProgress = 1, "Operation in progress";
    /// Nothing is waiting to be received.
    NoMessage = -1, "No pending message";
    /// A queue is full. Make progress and try again.
    NoResource = -2, "No resources are available to initiate the operation";
    /// A system call or a device failed, or a peer broke the protocol.
    IoError = -3, "Input/output error";
    /// Memory could not be allocated.
    NoMemory = -4, "Out of memory";
    /// An argument or a setting is wrong.
    InvalidParam = -5, "Invalid parameter";
    /// No transport reaches the peer.
    Unreachable = -6, "Destination is unreachable";
    /// An address or a remote key is malformed, unknown or revoked.
    InvalidAddr = -7, "Address not valid";
    /// The function does not exist in this implementation.
    NotImplemented = -8, "Function not implemented";
    /// The message is longer than the buffer.
    MessageTruncated = -9, "Message truncated";
    /// Nothing could be done.
    NoProgress = -10, "No progress";
    /// The buffer cannot hold the result.
    BufferTooSmall = -11, "Provided buffer is too small";
    /// The named object does not exist.
    NoElem = -12, "No such element";
    /// Some of several connections failed.
    SomeConnectsFailed = -13, "Failed to connect some of the requested endpoints";
    /// The named transport or device does not exist.
    NoDevice = -14, "No such device";
    /// The object is in use.
    Busy = -15, "Device is busy";
    /// The operation was cancelled.
    Canceled = -16, "Request canceled";
    /// A shared segment could not be made or mapped.
    ShmemSegment = -17, "Shared memory error";
    /// The object exists already.
    AlreadyExists = -18, "Element already exists";
    /// An access lies outside its region.
    OutOfRange = -19, "Index out of range";
    /// A deadline passed.
    TimedOut = -20, "Operation timed out";
    /// A limit of the process, or one of rucx's own, has been reached.
    ExceedsLimit = -21, "User-defined limit was reached";
    /// The transport or the memory cannot do this.
    Unsupported = -22, "Unsupported operation";
    /// The peer refused a connection, or a key does not allow the access.
    Rejected = -23, "Operation rejected by remote peer";
    /// The endpoint is not connected, or its peer closed it.
    NotConnected = -24, "Endpoint is not connected";
    /// The peer died.
    ConnectionReset = -25, "Connection reset by remote peer";
    /// A link or a port failed. The first code of the link-failure range.
    LinkFailure = -40, "Link failure";
    /// An endpoint failed. The first code of the endpoint-failure range.
    EndpointFailure = -60, "Endpoint failure";
    /// The peer's host stopped answering.
    EndpointTimeout = -80, "Endpoint timeout";
}

impl Status {
    /// UCX's numeric value.
    pub const fn code(self) -> i8 {
        self as i8
    }

    /// Whether this is a failure.
    pub const fn is_error(self) -> bool {
        self.code() < 0
    }

    /// Whether the code lies in UCX's link-failure range, -40 to -59.
    pub fn is_link_failure(self) -> bool {
        LINK_FAILURES.contains(&self.code())
    }

    /// Whether the code lies in UCX's endpoint-failure range, -60 to -89.
    pub fn is_endpoint_failure(self) -> bool {
        ENDPOINT_FAILURES.contains(&self.code())
    }

    /// Whether the peer died or can no longer be reached.
    pub fn is_peer_failure(self) -> bool {
        self == Self::ConnectionReset || self.is_link_failure() || self.is_endpoint_failure()
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn codes_are_those_of_ucx() {
        let known: Vec<i8> =
            (i8::MIN..=i8::MAX).filter(|&c| Status::from_code(c).is_some()).collect();
        let expected: Vec<i8> = [-80, -60, -40].into_iter().chain(-25..=1).collect();
        assert_eq!(known, expected);
        assert_eq!(Status::Unsupported.code(), -22);
        assert_eq!(Status::ConnectionReset.to_string(), "Connection reset by remote peer");
    }

    #[test]
    fn ranges_classify_failures() {
        assert!(Status::LinkFailure.is_link_failure());
        assert!(Status::EndpointTimeout.is_endpoint_failure());
        assert!(Status::EndpointTimeout.is_peer_failure());
        assert!(!Status::TimedOut.is_peer_failure());
        assert!(!Status::InProgress.is_error());
    }
}
