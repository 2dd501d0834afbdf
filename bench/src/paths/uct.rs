//! Short messages and idle progress, through uct's safe API.

use std::cell::Cell;
use std::rc::Rc;

use anyhow::{Result, ensure};
use rucx_bench::{IdlePeers, PATIENCE};
use rucx_uct::Context;

use crate::counter::{Counter, SMALL};

pub(crate) fn paths(counter: &Counter) -> Result<()> {
    for transport in ["shm", "tcp"] {
        let context = Context::from_env()?;
        let (sender, receiver) = (context.worker()?, context.worker()?);
        let interface = receiver.open_interface(transport)?;
        let endpoint = sender.open_interface(transport)?.connect(interface.address())?;
        let latest = Rc::new(Cell::new(u64::MAX));
        let seen = latest.clone();
        interface.set_handler(0, move |message| seen.set(message.header()));
        sender.retry(PATIENCE, || endpoint.am_short(0, 0, &[]))?;
        receiver.wait_until(PATIENCE, || latest.get() == 0)?;

        let path = format!("uct/{transport}/am_short");
        counter.path(&path, ["send", "deliver"], SMALL, |[send, deliver], number| {
            sender.progress();
            send.run(|| endpoint.am_short(0, number, &[]))?;
            deliver.run(|| receiver.progress());
            while latest.get() != number {
                ensure!(sender.progress() + receiver.progress() > 0, "a message is lost");
            }
            Ok(())
        })?;
    }

    let peers = IdlePeers::connect("shm", 16)?;
    counter.path("uct/shm/idle", ["progress"], SMALL, |[step], _| {
        step.run(|| peers.worker().progress());
        Ok(())
    })
}
