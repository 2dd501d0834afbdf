//! The control messages of two-sided reads.

use crate::transport::rc::wire::CONTROL;

/// The marker byte, the kind, two 32-bit fields and a 64-bit one.
const LEN: usize = 18;

/// Bytes in one of the server's windows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct WindowRange {
    pub(crate) window: u32,
    pub(crate) address: u64,
    pub(crate) len: u32,
}

/// The reader numbers its data queue pairs by `generation`, so it can ignore answers about old ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Control {
    /// The reader has made a queue pair, which replaces any earlier one.
    Open { generation: u32, queue_pair: u32, sequence: u32 },
    /// The server's end of it is ready.
    Opened { generation: u32, queue_pair: u32 },
    /// Asks for the bytes of the oldest receive that has not been asked for.
    Read(WindowRange),
    /// The reader has dropped its end.
    Close,
    /// The server has dropped its end, or could not make it.
    Failed { generation: u32 },
}

impl Control {
    pub(crate) fn pack(self) -> [u8; LEN] {
        let (kind, first, second, third) = match self {
            Self::Open { generation, queue_pair, sequence } => {
                (0, generation, queue_pair, sequence.into())
            }
            Self::Opened { generation, queue_pair } => (1, generation, queue_pair, 0),
            Self::Read(WindowRange { window, address, len }) => (2, window, len, address),
            Self::Close => (3, 0, 0, 0),
            Self::Failed { generation } => (4, generation, 0, 0),
        };
        let mut bytes = [CONTROL; LEN];
        bytes[1] = kind;
        bytes[2..6].copy_from_slice(&first.to_le_bytes());
        bytes[6..10].copy_from_slice(&second.to_le_bytes());
        bytes[10..].copy_from_slice(&third.to_le_bytes());
        bytes
    }

    /// `None` if it is malformed.
    pub(crate) fn parse(bytes: &[u8]) -> Option<Self> {
        let &[CONTROL, kind, ref fields @ ..] = bytes else { return None };
        let (first, rest) = fields.split_first_chunk()?;
        let (second, third) = rest.split_first_chunk()?;
        let (first, second) = (u32::from_le_bytes(*first), u32::from_le_bytes(*second));
        let third = u64::from_le_bytes(third.try_into().ok()?);
        Some(match kind {
            0 => Self::Open { generation: first, queue_pair: second, sequence: third as u32 },
            1 => Self::Opened { generation: first, queue_pair: second },
            2 => Self::Read(WindowRange { window: first, len: second, address: third }),
            3 => Self::Close,
            4 => Self::Failed { generation: first },
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_survives_the_wire_and_no_other_length_parses() {
        for control in [
            Control::Open { generation: 1, queue_pair: 2, sequence: 3 },
            Control::Opened { generation: 4, queue_pair: 5 },
            Control::Read(WindowRange { window: 6, address: u64::MAX, len: 7 }),
            Control::Close,
            Control::Failed { generation: 8 },
        ] {
            let bytes = [&control.pack()[..], &[0]].concat();
            for len in 0..=bytes.len() {
                assert_eq!(Control::parse(&bytes[..len]), (len == LEN).then_some(control));
            }
        }
    }
}
