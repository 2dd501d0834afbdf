//! What a send carries: one byte of returned credits and then, unless that is all, a message's id,
//! its 64-bit header and its payload. A first byte of [`CONTROL`] marks one of the transport's own messages.

/// The size of send and receive buffers: 8 KiB, and room for the headers of the layers above.
pub(super) const BUFFER_BYTES: usize = 8192 + 64;
pub(super) const HEADER_BYTES: usize = 10;
pub(super) const MAX_PAYLOAD: usize = BUFFER_BYTES - HEADER_BYTES;

/// How many messages and immediates may be on their way to a peer or undelivered there.
pub(super) const CREDITS: u8 = 60;
/// At this count, credits that no message has piggybacked are sent on their own. Such a send needs
/// no credit, and at most three can be outstanding, besides those that only wake the peer.
pub(super) const CREDIT_BATCH: u8 = CREDITS / 3;

/// No count of credits is this high.
pub(super) const CONTROL: u8 = 0xff;

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Message<'a> {
    pub(super) id: u8,
    pub(super) header: u64,
    pub(super) payload: &'a [u8],
}

#[inline]
pub(super) fn header(credits: u8, id: u8, header: u64) -> [u8; HEADER_BYTES] {
    let mut bytes = [credits; HEADER_BYTES];
    bytes[1] = id;
    bytes[2..].copy_from_slice(&header.to_le_bytes());
    bytes
}

/// The credits and the message in a send, or `None` if it is malformed.
#[inline]
pub(super) fn parse(bytes: &[u8]) -> Option<(u8, Option<Message<'_>>)> {
    match bytes {
        [] => None,
        &[credits] => Some((credits, None)),
        &[credits, id, ref rest @ ..] => {
            let (header, payload) = rest.split_first_chunk()?;
            Some((credits, Some(Message { id, header: u64::from_le_bytes(*header), payload })))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_send_is_credits_alone_or_has_a_whole_header() {
        let bytes = [&header(3, 7, 0x0102)[..], b"hi"].concat();
        assert_eq!(bytes, [3, 7, 2, 1, 0, 0, 0, 0, 0, 0, b'h', b'i']);
        assert_eq!(
            parse(&bytes),
            Some((3, Some(Message { id: 7, header: 0x0102, payload: b"hi" })))
        );
        for len in 0..HEADER_BYTES {
            assert_eq!(parse(&bytes[..len]), (len == 1).then_some((3, None)));
        }
    }
}
