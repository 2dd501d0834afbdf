//! A prefill and decode service with sparse attention.
//!
//! The prefill server owns a pool of cache pages, and lends them to decoders. A decoder fetches only
//! the indexer's keys. At each step it picks the best rows, and reads just those in one transfer.
//!
//! This process is the server. It starts the decoders, kills one in mid-step, starts it again, and
//! checks that every page has come back.

mod cache;
mod decode;
mod prefill;

use std::process::{Child, Command, ExitCode};

use clap::Parser;
use rucx_examples::{Options, PATIENCE, check};
use rucx_xfer::{Engine, EngineOptions, Error, Event, Result};

use self::cache::PROMPT_PAGES;
use self::prefill::{Message, Server};

const DECODERS: u32 = 3;
const STEPS: u32 = 8;
/// Too few for all decoders at once, so some prompts wait for pages that come back.
const POOL_PAGES: usize = 2 * PROMPT_PAGES;

/// A prefill server and its decoders, one of which is killed and restarted.
#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    options: Options,
    /// Be a decoder of the server with this name
    #[arg(long, hide = true)]
    server: Option<String>,
    #[arg(long, hide = true, default_value_t = 0)]
    decoder: u32,
    #[arg(long, hide = true, default_value_t = STEPS)]
    steps: u32,
}

/// A decoder's process, which is killed if the server fails.
struct Decoder(Child);

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let outcome = match &arguments.options.transport {
        Some(transport) => run(&arguments, transport),
        None => ["shm", "tcp"].into_iter().try_for_each(|transport| run(&arguments, transport)),
    };
    outcome
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn run(arguments: &Arguments, transport: &str) -> Result<()> {
    let config = arguments.options.config()?.with("TLS", transport)?;
    rucx_ucs::log_to_stderr(config.log_level());
    let settings = EngineOptions::new().config(config);
    let Some(server) = &arguments.server else {
        let engine = Engine::with_options("127.0.0.1:0", &settings)?;
        return supervise(&engine, &arguments.options, transport);
    };
    // A restarted decoder has its predecessor's name, as a pod would.
    let settings = settings.advertise(decoder_name(arguments.decoder));
    let engine = Engine::with_options("127.0.0.1:0", &settings)?;
    decode::run(&engine, server, arguments.steps)
}

fn decoder_name(number: u32) -> String {
    format!("decoder-{number}:7000")
}

/// Runs the server until every decoder has finished, and puts decoder 0 through a crash.
fn supervise(engine: &Engine, options: &Options, transport: &str) -> Result<()> {
    let mut server = Server::new(engine, POOL_PAGES)?;
    let start = |number, steps| Decoder::start(engine.name(), options, transport, number, steps);
    // It would decode for ever, so it is sure to hold pages when it is killed.
    let mut victim = start(0, u32::MAX)?;
    let mut decoders =
        (1..DECODERS).map(|number| start(number, STEPS)).collect::<Result<Vec<_>>>()?;
    let (mut killed, mut departures) = (None, 0);

    while departures < DECODERS + 1 {
        let event = engine.wait_event(PATIENCE)?;
        departures += u32::from(matches!(event, Event::CallerDisconnected { .. }));
        let reclaimed = server.handle(&event)?;
        match event {
            Event::Notification(note)
                if killed.is_none()
                    && note.from == decoder_name(0)
                    && Message::parse(&note.bytes) == Some(Message::Decoding) =>
            {
                victim.0.kill().map_err(|error| Error::os("kill a decoder", error))?;
                killed = note.caller;
                // The server may hear of the new one before it hears that the old one has died.
                decoders.push(start(0, STEPS)?);
            }
            Event::CallerConnected(caller)
                if killed.as_ref().is_some_and(|it| it.name() == caller.name()) =>
            {
                let is_new = killed.as_ref().is_some_and(|it| it.engine_id() != caller.engine_id());
                check(is_new, "the restarted decoder passes for the killed one")?;
                println!("{transport}: {caller} has taken its predecessor's place");
            }
            Event::CallerDisconnected { caller, error } if killed.as_ref() == Some(&caller) => {
                check(error.is_some(), "the killed decoder seems to have left in good order")?;
                check(reclaimed == PROMPT_PAGES, "the killed decoder's pages were not reclaimed")?;
                println!(
                    "{transport}: {caller} has died, and its {reclaimed} pages are free again"
                );
            }
            Event::CallerDisconnected { error: Some(error), .. } => return Err(error),
            Event::CallerDisconnected { .. } => {
                check(reclaimed == 0, "a decoder left without releasing its pages")?;
            }
            _ => {}
        }
    }

    decoders.iter_mut().try_for_each(Decoder::join)?;
    check(server.has_every_page(), "a page has been lost, or freed twice")?;
    println!("{transport}: all {POOL_PAGES} pages are back");
    Ok(())
}

impl Decoder {
    fn start(
        server: &str,
        options: &Options,
        transport: &str,
        number: u32,
        steps: u32,
    ) -> Result<Self> {
        let started = std::env::current_exe().and_then(|program| {
            Command::new(program)
                .args(["--server", server, "--transport", transport])
                .args([format!("--decoder={number}"), format!("--steps={steps}")])
                .args(options.device.iter().map(|device| format!("--device={device}")))
                .spawn()
        });
        started.map(Self).map_err(|error| Error::os("start a decoder", error))
    }

    fn join(&mut self) -> Result<()> {
        let status = self.0.wait().map_err(|error| Error::os("wait for a decoder", error))?;
        check(status.success(), "a decoder has failed")
    }
}

impl Drop for Decoder {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}
