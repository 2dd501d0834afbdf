//! The rounds of a path's test, with a scripted path.

use super::*;

/// The dialler's private data selects its script. The acceptor's side stalls when a report says so.
pub(super) struct Scripted {
    /// The rounds until packets pass.
    rounds_left: usize,
    report: &'static [u8],
}

impl Scripted {
    pub(super) fn of(offer: Option<&[u8]>, is_asked: bool) -> Option<Box<dyn probe::Probe>> {
        let (rounds_left, report): (_, &[u8]) = match offer {
            _ if is_asked => (usize::MAX, b""),
            Some(b"dead path") => (usize::MAX, b""),
            Some(b"stalling peer") => (3, b"stall"),
            _ => return None,
        };
        Some(Box::new(Self { rounds_left, report }))
    }
}

impl probe::Probe for Scripted {
    fn report(&mut self) -> Result<Packet> {
        Ok(std::mem::take(&mut self.report).to_vec().into())
    }

    fn handle_report(&mut self, report: Packet) -> Result<bool> {
        if report.bytes == b"stall" {
            // Longer than all the rounds' pauses together.
            std::thread::sleep(Duration::from_secs(3));
        }
        self.rounds_left -= 1;
        Ok(self.rounds_left == 0)
    }

    fn give_up(&mut self) -> Error {
        Error::new(Status::Unreachable, "nothing passes")
    }
}

#[test]
fn a_dead_path_fails_the_dial_and_a_peer_that_stalls_is_waited_for() {
    let [a, b] = [(); 2].map(|()| Side::new(&Medium::Tcp { device: None, data_socket: false }));
    a.dial(&b.peer_address(), 1, b"dead path");
    assert_eq!(a.dial_failure().cause(), "nothing passes");

    a.dial(&b.peer_address(), 2, b"stalling peer");
    assert!(matches!(b.next(), LinkEvent::Up { key: 2, .. }));
    a.up();
}
