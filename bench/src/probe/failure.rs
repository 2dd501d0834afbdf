//! How long a peer's death takes to reach the error callback.

use std::cell::RefCell;
use std::io::{Read, Write};
use std::process::{Command, Stdio};
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use rucx_bench::PATIENCE;
use rucx_uct::{Address, Context};

const KILLS: usize = 20;

/// The time from SIGKILL to the callback, for each of several peers, in ascending order.
pub(crate) fn killed_peer(transport: &str) -> Result<Vec<Duration>> {
    let worker = Context::from_env()?.worker()?;
    let interface = worker.open_interface(transport)?;
    let (greeted, ended) = (Rc::new(RefCell::new(false)), Rc::new(RefCell::new(None)));
    let (on_greeting, on_end) = (greeted.clone(), ended.clone());
    interface.set_handler(0, move |_| _ = on_greeting.replace(true));
    interface
        .on_disconnect(move |_, error| _ = on_end.replace(Some((Instant::now(), error.clone()))));

    let mut times = Vec::new();
    for _ in 0..KILLS {
        let mut command = Command::new(std::env::current_exe()?);
        let mut victim = command.arg("victim").stdin(Stdio::piped()).spawn()?;
        let sent =
            victim.stdin.take().context("no pipe")?.write_all(&interface.address().to_bytes());
        let met = worker.wait_until(PATIENCE, || greeted.take());
        let killed = Instant::now();
        victim.kill()?;
        let noticed = met.and_then(|()| worker.wait_until(PATIENCE, || ended.borrow().is_some()));
        victim.wait()?;
        sent?;
        noticed?;
        let (when, error) = ended.take().context("the callback did not run")?;
        ensure!(error.status().is_peer_failure(), "the death was reported as {error:?}");
        times.push(when - killed);
    }
    times.sort();
    Ok(times)
}

/// Sends a message to the address on standard input, and waits to be killed.
pub(crate) fn victim() -> Result<()> {
    let mut address = Vec::new();
    std::io::stdin().read_to_end(&mut address)?;
    let address = Address::from_bytes(&address)?;
    let worker = Context::from_env()?.worker()?;
    let endpoint = worker.open_interface(address.transport())?.connect(&address)?;
    worker.retry(PATIENCE, || endpoint.am_short(0, 0, &[]))?;
    Ok(worker.wait_until(PATIENCE, || endpoint.check_connected().is_err())?)
}
