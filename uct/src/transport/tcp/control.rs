//! tcp's packets on the control connection, which a full data socket cannot delay.

use std::time::Duration;

use rucx_ucs::Result;
use rucx_ucs::wire::Reader;

use crate::link::Packet;

const LOST: u8 = 0;
const DRAIN: u8 = 1;
const DRAINED: u8 = 2;
const CLOSING: u8 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Control {
    /// The sender's data socket has ended.
    Lost,
    /// Asks the receiver to read the first `len` bytes of the data socket, even if its worker is
    /// busy.
    Drain { len: u64 },
    /// The answer to `Drain`, once the bytes are in.
    Drained,
    /// The sender's data socket ends after `len` bytes. It last heard from the receiver's host
    /// `silence` ago, which counts towards the failure timeout.
    Closing { len: u64, silence: Duration },
}

impl Control {
    pub(super) fn pack(self) -> Packet {
        let (kind, words) = match self {
            Self::Lost => (LOST, vec![]),
            Self::Drain { len } => (DRAIN, vec![len]),
            Self::Drained => (DRAINED, vec![]),
            Self::Closing { len, silence } => (CLOSING, vec![len, silence.as_millis() as u64]),
        };
        let words = words.into_iter().flat_map(u64::to_le_bytes);
        Vec::from_iter([kind].into_iter().chain(words)).into()
    }

    pub(super) fn parse(packet: &Packet) -> Result<Self> {
        let mut reader = Reader::new(&packet.bytes, "tcp control packet");
        Ok(match reader.u8()? {
            LOST => Self::Lost,
            DRAIN => Self::Drain { len: reader.u64()? },
            DRAINED => Self::Drained,
            CLOSING => {
                Self::Closing { len: reader.u64()?, silence: Duration::from_millis(reader.u64()?) }
            }
            _ => return Err(reader.malformed("is of no known kind")),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_packet_is_parsed_whole_or_refused() {
        let closing = Control::Closing { len: u64::MAX, silence: Duration::from_millis(1500) };
        for control in [Control::Lost, Control::Drain { len: 7 }, Control::Drained, closing] {
            let mut packet = control.pack();
            assert_eq!(Control::parse(&packet).unwrap(), control);
            packet.bytes.pop();
            assert!(Control::parse(&packet).is_err());
        }
        assert!(Control::parse(&vec![9].into()).is_err());
    }
}
