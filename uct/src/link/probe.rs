//! The handshake step that tests a data path, such as an RDMA one, which the control connection
//! does not use.
//!
//! The two sides exchange reports in rounds, and send test packets in between. A round counts only
//! when the peer has answered, so a peer that is stopped or busy is waited for.

use std::time::Duration;

use rucx_ucs::net::{Channel, Io, Kind, MAX_BODY_BYTES};
use rucx_ucs::{Error, Result};

use super::{Negotiator, Opaque, Packet};

/// With their pauses, the rounds take about two seconds.
pub(crate) const ROUNDS: usize = 22;

/// One side of a test of a path.
pub(crate) trait Probe: Send {
    /// The report for the peer: this side's address, and whether a test packet has arrived.
    fn report(&mut self) -> Result<Packet>;

    /// Sends a test packet, unless the peer has received one. True once packets have passed both
    /// ways.
    fn handle_report(&mut self, report: Packet) -> Result<bool>;

    /// Ends a test that has not succeeded, and says why.
    fn give_up(&mut self) -> Error;
}

/// The dialler's part.
pub(super) async fn run(io: &Io, channel: &mut Channel, mut probe: Box<dyn Probe>) -> Result<()> {
    for round in 0..ROUNDS {
        // The first round only exchanges addresses.
        if round > 1 {
            io.sleep(Duration::from_millis(1 << (round - 2).min(7))).await;
        }
        channel.send(Kind::Control, &[&probe.report()?.bytes], &[])?;
        let report = channel.receive(io, MAX_BODY_BYTES).await?.expect(Kind::Control)?;
        if probe.handle_report(report)? {
            return Ok(());
        }
    }
    Err(probe.give_up())
}

/// The acceptor's part: answers the dialler's reports, if it sends any, until it confirms.
pub(super) async fn answer_until_confirmed(
    io: &Io,
    channel: &mut Channel,
    negotiator: &dyn Negotiator,
    session: &mut Opaque,
) -> Result<()> {
    let mut frame = channel.receive(io, MAX_BODY_BYTES).await?;
    if frame.kind == Kind::Control
        && let Some(mut probe) = negotiator.probe(session, true)?
    {
        for _ in 0..ROUNDS {
            probe.handle_report(frame.expect(Kind::Control)?)?;
            channel.send(Kind::Control, &[&probe.report()?.bytes], &[])?;
            frame = channel.receive(io, MAX_BODY_BYTES).await?;
            if frame.kind != Kind::Control {
                break;
            }
        }
    }
    frame.expect(Kind::Confirm).map(drop)
}
