//! Two processes greet each other with a tagged message, over the best transport between them.

use std::process::ExitCode;

use rucx_examples::{PATIENCE, check, run_pair, swap};
use rucx_ucp::{Address, Context};

const GREETING: u64 = 7;

fn main() -> ExitCode {
    run_pair(|options, job| {
        let worker = Context::new(options.config()?)?.worker()?;
        let peer = Address::from_bytes(&swap(job, &worker.address().to_bytes())?)?;
        let endpoint = worker.connect(&peer)?;

        endpoint.send(GREETING, "hello, rucx").wait(PATIENCE)?;

        let mut buffer = [0_u8; 64];
        let received = endpoint.recv(GREETING, &mut buffer).wait(PATIENCE)?;
        let text = String::from_utf8_lossy(&buffer[..received.len]);
        check(text == "hello, rucx", "the greeting changed on its way")?;

        let transport = endpoint.info()?.transport.unwrap_or_default();
        println!("rank {} got {text:?} over {transport}", job.rank());
        endpoint.close().wait(PATIENCE)
    })
}
