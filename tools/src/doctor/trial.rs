//! One measurement between two hosts, with tagged messages from ordinary memory.
//!
//! In each round the client says how many large messages follow, sends them, and is answered.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rucx_ucp::{Config, Context, Endpoint, Worker};
use serde::{Deserialize, Serialize};

/// How long one step may take.
pub(super) const TIMEOUT: Duration = Duration::from_secs(60);
const LATENCY_TIME: Duration = Duration::from_millis(200);
const BANDWIDTH_TIME: Duration = Duration::from_millis(500);
/// The large messages of one round.
const WINDOW: u8 = 8;
/// Sent in place of a round's count, to end the trial.
const END: u8 = u8::MAX;
const SMALL: u64 = 1;
const LARGE: u64 = 2;

#[derive(Serialize, Deserialize)]
pub(super) struct Figures {
    /// Half of the median round trip.
    pub(super) latency_us: f64,
    pub(super) gigabits: f64,
}

/// A worker with only this transport, on `device` or on all that the settings allow.
pub(super) fn open(config: &Config, transport: &str, device: Option<&str>) -> Result<Worker> {
    let mut config = config.clone().with("TLS", transport)?;
    device.map_or(Ok(()), |device| config.set("NET_DEVICES", device))?;
    Ok(Context::new(config)?.worker()?)
}

fn connect(worker: &Worker, address: &str) -> Result<Endpoint> {
    let endpoint = worker.connect(&address.parse()?)?;
    endpoint.connected().wait(TIMEOUT)?;
    Ok(endpoint)
}

fn contents(size: usize) -> Vec<u8> {
    (0..size).map(|index| (index % 251) as u8).collect()
}

/// The client's side.
pub(super) fn measure(worker: &Worker, server: &str, size: usize) -> Result<Figures> {
    let (endpoint, mut buffers) = (connect(worker, server)?, vec![contents(size); WINDOW.into()]);
    let mut round = |count: u8| {
        let (start, mut answer) = (Instant::now(), [0_u8; 8]);
        endpoint.send(SMALL, &[count; 8]).wait(TIMEOUT)?;
        let sends = buffers.drain(..usize::from(count)).map(|it| endpoint.send(LARGE, it).start());
        for send in Vec::from_iter(sends) {
            let (outcome, buffer) = send.wait(TIMEOUT);
            outcome?;
            buffers.push(buffer);
        }
        endpoint.recv(SMALL, &mut answer).wait(TIMEOUT)?;
        ensure!(answer[0] == count, "a message of {size} bytes arrived damaged");
        Ok(start.elapsed())
    };
    let mut median = |count, time| -> Result<f64> {
        // The first round registers the buffers, and has their contents checked.
        round(count)?;
        let (start, mut times) = (Instant::now(), vec![round(count)?]);
        while start.elapsed() < time {
            times.push(round(count)?);
        }
        times.sort();
        Ok(times[times.len() / 2].as_secs_f64())
    };
    let latency_us = median(0, LATENCY_TIME)? / 2.0 * 1e6;
    let gigabits = f64::from(WINDOW) * size as f64 * 8e-9 / median(WINDOW, BANDWIDTH_TIME)?;
    endpoint.send(SMALL, &[END; 8]).wait(TIMEOUT)?;
    Ok(Figures { latency_us, gigabits })
}

/// The server's side.
pub(super) fn serve(worker: &Worker, client: &str, size: usize) -> Result<()> {
    let (endpoint, mut buffers) = (connect(worker, client)?, vec![vec![0; size]; WINDOW.into()]);
    let mut unchecked = Some(contents(size));
    loop {
        let mut answer = [0_u8; 8];
        endpoint.recv(SMALL, &mut answer).wait(TIMEOUT)?;
        let count @ ..=WINDOW = answer[0] else { return Ok(()) };
        let receives =
            buffers.drain(..usize::from(count)).map(|it| endpoint.recv(LARGE, it).start());
        for receive in Vec::from_iter(receives) {
            let (outcome, buffer) = receive.wait(TIMEOUT);
            outcome?;
            buffers.push(buffer);
        }
        if unchecked.take_if(|_| count > 0).is_some_and(|it| buffers.iter().any(|got| *got != it)) {
            answer[0] = END;
        }
        endpoint.send(SMALL, &answer).wait(TIMEOUT)?;
    }
}
