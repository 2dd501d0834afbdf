//! An echo server on tokio, with a task for each client. The runtime sleeps when there is no traffic.

use std::process::ExitCode;

use rucx_examples::{check, run_pair, swap};
use rucx_ucp::{Context, Endpoint, Error, Listener, Result, Selector, Shared, Status, Worker};

/// What a peer can make this process allocate.
const LONGEST: usize = 16 << 20;
const LENGTHS: [usize; 4] = [0, 12, 40_000, 3 << 20];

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
        let serving = runtime.spawn(serve_one_client(listener));
        runtime.block_on(async {
            call(&worker, &String::from_utf8_lossy(&server)).await?;
            serving.await.expect("the server does not panic")
        })?;
        println!("rank {} got {} messages back", job.rank(), LENGTHS.len());
        Ok(())
    })
}

/// A real server would loop over `accept`, and spawn `echo` for each endpoint.
async fn serve_one_client(listener: Listener<Shared>) -> Result<()> {
    match echo(listener.accept().await?).await {
        Err(error) if error.status() == Status::NotConnected => Ok(()),
        ended => ended,
    }
}

/// Sends each message back under its tag, until the client closes or dies.
async fn echo(client: Endpoint<Shared>) -> Result<()> {
    loop {
        let (info, bytes) = client.recv_vec(Selector::ANY, LONGEST).await?;
        client.send(info.tag, bytes).await.0?;
    }
}

async fn call(worker: &Worker<Shared>, server: &str) -> Result<()> {
    let server = worker.dial(server)?;
    for (tag, len) in (0..).zip(LENGTHS) {
        let (sent, bytes) = server.send(tag, (0..len).map(|n| n as u8).collect::<Vec<_>>()).await;
        sent?;
        let (_, echo) = server.recv_vec(tag, LONGEST).await?;
        check(echo == bytes, "the echo differs")?;
    }
    server.close().await
}
