//! Two processes send a short active message back and forth, and print its latency.
//!
//! `cargo run --release --example am_pingpong [-- --transport tcp]`

use std::cell::Cell;
use std::process::ExitCode;
use std::rc::Rc;
use std::time::{Duration, Instant};

use rucx_examples::{Options, PATIENCE, check, run_pair, swap};
use rucx_ucs::bootstrap::Bootstrap;
use rucx_uct::{Address, ConnectOptions, Context, Result};

/// The id of our one handler.
const BALL: u8 = 0;
/// The header that ends the exchange. All others count the rounds.
const STOP: u64 = u64::MAX;

fn main() -> ExitCode {
    run_pair(play)
}

fn play(options: &Options, job: &mut Bootstrap) -> Result<()> {
    let context = Context::from_env()?;
    let transport = options.transport.as_deref().unwrap_or("shm");
    let (_, resource) = context.find_resource(transport, options.device.as_deref())?;
    let worker = context.worker()?;
    let interface = worker.open_interface(&resource)?;

    // A handler runs inside the worker's progress, on this thread.
    let arrived = Rc::new(Cell::new(None));
    let inbox = arrived.clone();
    interface.set_handler(BALL, move |message| inbox.set(Some(message.header())));

    // Both sides connect with the same key, and so share one connection.
    let peer = Address::from_bytes(&swap(job, &interface.address().to_bytes())?)?;
    let endpoint = interface.connect_with(&peer, &ConnectOptions::new().pairing_key(1))?;

    // A send never blocks. While it finds no resource, `retry` makes progress and tries again.
    let send = |header| worker.retry(PATIENCE, || endpoint.am_short(BALL, header, &[]));
    let receive = || {
        worker.wait_until(PATIENCE, || arrived.get().is_some())?;
        Ok::<_, rucx_uct::Error>(arrived.take().unwrap_or(STOP))
    };

    if job.rank() == 1 {
        loop {
            match receive()? {
                STOP => return Ok(()),
                round => send(round)?,
            }
        }
    }

    let mut rounds = 0;
    let mut play_for = |time| {
        let (start, first) = (Instant::now(), rounds);
        while start.elapsed() < time {
            for _ in 0..100 {
                rounds += 1;
                send(rounds)?;
                check(receive()? == rounds, "the wrong message came back")?;
            }
        }
        Ok::<_, rucx_uct::Error>(start.elapsed().as_secs_f64() / (rounds - first) as f64)
    };
    play_for(Duration::from_millis(50))?; // Connects, and warms the caches.
    let round_trip = play_for(Duration::from_millis(500))?;
    println!("{resource}: {:.3} µs one way, over {rounds} round trips", round_trip / 2.0 * 1e6);
    send(STOP)?;
    // The peer closes its end once it has the last message.
    worker.wait_until(PATIENCE, || job.size() == 1 || endpoint.check_connected().is_err())
}
