//! An echo server on tokio, with a task for each client. The runtime sleeps when there is no traffic.
//!
//! Each rank runs a server, and many clients of the other rank's.

use std::process::ExitCode;

use rucx_examples::{check, run_pair, swap};
use rucx_ucp::{Context, Endpoint, Error, Listener, Result, Selector, Shared, Status, Worker};
use tokio::sync::mpsc::{self, UnboundedSender};
use tokio::task::JoinSet;

/// The longest message, which bounds what a peer can make this process allocate.
const LONGEST: usize = 16 << 20;
const CLIENTS: u8 = 16;

fn main() -> ExitCode {
    run_pair(|options, job| {
        // A worker that dials itself needs a real connection, so `self` alone will not do.
        let config = match options.transport.as_deref() {
            Some("self") => options.config()?.with("TLS", "self,shm")?,
            _ => options.config()?,
        };
        let worker = Context::new(config)?.shared_worker()?;
        let listener = worker.listen("127.0.0.1:0")?;
        let server = swap(job, listener.local_addr().to_string().as_bytes())?;

        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build();
        let runtime = runtime.map_err(|error| Error::os("start tokio", error))?;
        runtime.spawn(worker.clone().drive());
        let (report, mut sessions) = mpsc::unbounded_channel();
        runtime.spawn(serve(listener, report));
        runtime.block_on(async {
            run_clients(&worker, &String::from_utf8_lossy(&server)).await?;
            // This server stays until the other rank's clients are done.
            for _ in 0..CLIENTS {
                sessions.recv().await.expect("the server runs until the runtime ends")?;
            }
            Ok::<_, Error>(())
        })?;
        println!("rank {} has served {CLIENTS} clients at once", job.rank());
        Ok(())
    })
}

/// Takes clients for ever, and reports how each session ends. One that fails affects no other.
async fn serve(listener: Listener<Shared>, report: UnboundedSender<Result<()>>) {
    loop {
        let (client, report) = (listener.accept().await, report.clone());
        tokio::spawn(async move {
            report.send(match async { echo(client?).await }.await {
                Err(error) if error.status() == Status::NotConnected => Ok(()),
                ended => ended,
            })
        });
    }
}

/// Sends each message back under its tag, until the client closes or dies.
async fn echo(client: Endpoint<Shared>) -> Result<()> {
    loop {
        let (info, bytes) = client.recv_vec(Selector::ANY, LONGEST).await?;
        client.send(info.tag, bytes).await.0?;
    }
}

/// Every client is answered before any hangs up, which a server that took them in turn could not do.
async fn run_clients(worker: &Worker<Shared>, server: &str) -> Result<()> {
    let mut clients = JoinSet::new();
    for number in 0..CLIENTS {
        clients.spawn(call(worker.dial(server)?, number));
    }
    for answered in clients.join_all().await {
        answered?.close().await?;
    }
    Ok(())
}

/// All clients use the same tags, each with bytes of its own.
async fn call(server: Endpoint<Shared>, number: u8) -> Result<Endpoint<Shared>> {
    let long = if number == 0 { 3 << 20 } else { 40_000 };
    for (tag, len) in (0..).zip([0, 12, long]) {
        let (sent, bytes) =
            server.send(tag, Vec::from_iter((0..len).map(|n| n as u8 ^ number))).await;
        sent?;
        let (_, echo) = server.recv_vec(tag, LONGEST).await?;
        check(echo == bytes, "the echo differs")?;
    }
    Ok(server)
}
