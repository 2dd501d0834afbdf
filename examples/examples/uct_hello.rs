//! Every step from a transport's name to a received message.
//!
//! `cargo run --release --example uct_hello [-- --transport rc --device mlx5_0:1]`

use std::cell::RefCell;
use std::process::ExitCode;
use std::rc::Rc;
use std::time::Instant;

use rucx_examples::{Options, PATIENCE, check, run_pair, swap};
use rucx_ucs::bootstrap::Bootstrap;
use rucx_uct::{Address, Capabilities, Context, EndpointAddress, InterfaceOptions, Result};

const GREETING_ID: u8 = 0;
const GREETING: &str = "Hello from the other side";

fn main() -> ExitCode {
    run_pair(hello)
}

fn hello(options: &Options, job: &mut Bootstrap) -> Result<()> {
    // A memory domain has resources: a transport on a device.
    let context = Context::from_env()?;
    let transport = options.transport.as_deref().unwrap_or("shm");
    let (domain, resource) = context.find_resource(transport, options.device.as_deref())?;

    // Headroom is space of our own in front of each message that we keep: here, for a time stamp.
    let worker = context.worker()?;
    let interface = worker.open_interface(InterfaceOptions::from(&resource).headroom(8))?;

    // A message is gone when its handler returns, unless the handler retains it.
    let (started, kept) = (Instant::now(), Rc::new(RefCell::new(None)));
    let inbox = kept.clone();
    interface.set_handler(GREETING_ID, move |message| {
        inbox.replace(Some(message.retain().map(|mut retained| {
            let micros = started.elapsed().as_micros() as u64;
            retained.headroom_mut().copy_from_slice(&micros.to_ne_bytes());
            retained
        })));
    });

    // Addresses are bytes, and travel by any means: here, the bootstrap.
    let peer = Address::from_bytes(&swap(job, &interface.address().to_bytes())?)?;
    interface.check_reachable(&peer)?;

    let capabilities = interface.attributes().capabilities;
    let endpoint = if capabilities.contains(Capabilities::CONNECT_TO_INTERFACE) {
        interface.connect(&peer)?
    } else {
        // Each side makes an endpoint, and connects it to the other's.
        let endpoint = interface.create_endpoint()?;
        let theirs = swap(job, &endpoint.address()?.to_bytes())?;
        endpoint.connect(&EndpointAddress::from_bytes(&theirs)?)?;
        endpoint
    };

    if job.rank() == job.size() - 1 {
        worker.retry(PATIENCE, || endpoint.am_bcopy(GREETING_ID, 0, &[GREETING.into()]))?;
        endpoint.flush(PATIENCE)?;
    }
    if job.rank() == 1 {
        return job.barrier(PATIENCE);
    }

    worker.wait_until(PATIENCE, || kept.borrow().is_some())?;
    let message = kept.take().expect("the handler has run")?;
    let micros = u64::from_ne_bytes(message.headroom().try_into().expect("it has 8 bytes"));
    let text = String::from_utf8_lossy(message.payload());
    println!(
        "Received {text:?} after {micros} µs, over {resource} in the domain {}",
        domain.name()
    );
    check(text == GREETING, "the wrong text arrived")?;
    drop(message); // Releases it.

    // The sender's flush may be waiting for an acknowledgement, which ours sends.
    interface.flush(PATIENCE)?;
    job.barrier(PATIENCE)
}
