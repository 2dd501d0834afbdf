//! Fuzzing rc's parsers.

use rucx_ucs::fuzzing::check_error;

use super::handshake::Greeting;
use super::two_sided::Control;
use super::wire;

pub(crate) fn parse(input: &[u8]) {
    let _ = Greeting::unpack(input).inspect_err(check_error);
    if let Some(control) = Control::parse(input) {
        assert_eq!(Control::parse(&control.pack()), Some(control));
    }
    if let Some((credits, Some(message))) = wire::parse(input) {
        let header = wire::header(credits, message.id, message.header);
        assert_eq!([&header, message.payload].concat(), input);
    }
}
