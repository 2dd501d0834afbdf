//! What a test is given, and the steps of every measurement: warm up, clear, run, check, report.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use rucx_ucs::Config;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::batch::{self, Run};
use super::meter::{Measurement, Meter, Shape};
use super::options::Params;
use super::pairing::Peer;
use super::report::Report;
use super::{Options, Sides};

const WARMUP_TIME: Duration = Duration::from_millis(100);
const DEFAULT_ITERATIONS: u64 = 1_000_000;
const DEFAULT_TIME: Duration = Duration::from_secs(2);
const DEFAULT_SWEEP_TIME: Duration = Duration::from_millis(300);
/// The fewest iterations that a time limit allows, however slow they are.
const FEWEST_ITERATIONS: u64 = 4;

/// One side of a test at one size.
pub(super) trait Workload {
    /// Fills what is sent with the pattern of `seed`, and clears what receives it.
    fn prepare(&mut self, seed: u64) -> Result<()>;

    /// Runs `meter.iterations()` iterations. The client ticks the meter after each, and returns
    /// when all have taken effect.
    fn run(&mut self, meter: &mut Meter<'_>) -> Result<()>;

    /// Checks what the run since `prepare` has delivered.
    fn check(&mut self, seed: u64) -> Result<()>;

    /// Serves the other side while it finishes.
    fn progress(&mut self) -> Result<()>;
}

pub(super) struct Session {
    pub(super) params: Params,
    pub(super) config: Config,
    /// The value of `-c`.
    pub(super) cpus: Vec<usize>,
    /// SERVER, on a client that was given one.
    pub(super) server: Option<String>,
    /// The tests that this side has been given, and has not begun.
    runs: std::vec::IntoIter<Run>,
    /// A server's own `-x` and `-d`, which hold for its side.
    own_route: [Option<String>; 2],
    /// Absent with `-l`, and for a test that pairs nothing.
    peer: Option<Peer>,
    report: Report,
    /// This is a server that a launcher or `--pair` started, so only its client prints.
    is_silent: bool,
    seed: u64,
}

impl Session {
    pub(super) fn open(options: Options, config: Config) -> Result<Self> {
        let runs = batch::plan(&options.test, &options.batches)?;
        let sides_of = |run: &Run| Some(super::find(run.params.name.as_deref()?).ok()?.sides);
        let sides = sides_of(&runs[0]);
        let is_client = options.pair || options.loopback || options.server.is_some();
        if is_client && runs.iter().any(|run| sides_of(run).is_none()) {
            misuse!("name a test with -t; `rucx perftest --help` lists them");
        }
        let is_alone = sides == Some(Sides::Own);
        if runs.iter().any(|run| (sides_of(run) == Some(Sides::Own)) != is_alone) {
            misuse!("a batch cannot mix tests that have a server with tests that have none");
        }
        if is_alone && (options.pair || options.server.is_some()) {
            misuse!("this test has no server; for several ranks, start it with `rucx run -n N`");
        }
        let peer = if options.loopback || is_alone {
            rucx_ucs::cpus::pin(&options.cpus)?;
            None
        } else {
            Some(Peer::meet(&options, &config)?)
        };
        let is_server = peer.as_ref().is_some_and(|peer| !peer.is_client());
        let is_silent = is_server && rucx_ucs::bootstrap::Launch::from_env(&config)?.is_some();
        Ok(Self {
            params: options.test,
            config,
            cpus: options.cpus,
            server: options.server,
            runs: runs.into_iter(),
            own_route: Default::default(),
            peer,
            report: Report::new(options.format),
            is_silent,
            seed: 0,
        })
    }

    /// Moves on to the client's next test, if it has one. The last has then passed on both sides.
    pub(super) fn next_test(&mut self) -> Result<bool> {
        let ours = self.runs.next();
        let mut run = self.exchange(ours.clone())?;
        if self.is_client() {
            run = ours;
        } else if let Some(Run { params, .. }) = ours {
            self.own_route = [params.transport, params.device];
        }
        let Some(Run { labels, mut params }) = run else { return Ok(false) };
        let [transport, device] = self.own_route.clone();
        (params.transport, params.device) =
            (transport.or(params.transport), device.or(params.device));
        let Some(name) = &params.name else { misuse!("name a test with -t") };
        self.report.begin(name, labels, params.percentile);
        self.params = params;
        Ok(true)
    }

    /// Ends the session, and tells the other side of a failure.
    pub(super) fn close(mut self, outcome: Result<()>) -> Result<ExitCode> {
        self.report.clear_progress();
        let Err(error) = outcome else { return Ok(ExitCode::SUCCESS) };
        let error = match &mut self.peer {
            Some(peer) => peer.share_failure(error),
            None => error,
        };
        if self.is_silent || self.report.format.quiet { Ok(ExitCode::FAILURE) } else { Err(error) }
    }

    /// The value of `-t`.
    pub(super) fn test_name(&self) -> &str {
        self.params.name.as_deref().unwrap_or_default()
    }

    /// Whether this side starts the operations and times them. With `-l`, it is also the server.
    pub(super) fn is_client(&self) -> bool {
        self.peer.as_ref().is_none_or(Peer::is_client)
    }

    /// Whether this side is the target of the operations.
    pub(super) fn is_server(&self) -> bool {
        !self.peer.as_ref().is_some_and(Peer::is_client)
    }

    /// The settings, with `-x` and `-d` applied, for layers that choose their own transport.
    pub(super) fn restricted_config(&self) -> Result<Config> {
        let mut config = self.config.clone();
        if let Some(transport) = &self.params.transport {
            config.set("TLS", transport).context("-x")?;
        }
        if let Some(device) = self.params.device.as_ref().filter(|&device| device != "memory") {
            config.set("NET_DEVICES", device).context("-d")?;
        }
        Ok(config)
    }

    /// Sends `value` to the other side, and returns that side's value. It is also a barrier.
    pub(super) fn exchange<T: Serialize + DeserializeOwned>(&mut self, value: T) -> Result<T> {
        match &mut self.peer {
            Some(peer) => peer.exchange(&value, None),
            None => Ok(value),
        }
    }

    /// [`exchange`](Self::exchange), which calls `idle` over and over while it waits.
    pub(super) fn exchange_while<T: Serialize + DeserializeOwned>(
        &mut self,
        value: T,
        mut idle: impl FnMut() -> Result<()>,
    ) -> Result<T> {
        match &mut self.peer {
            Some(peer) => peer.exchange(&value, Some(&mut idle)),
            None => Ok(value),
        }
    }

    /// Tells the user something that is not a result.
    pub(super) fn remark(&self, text: &str) {
        if !self.is_silent {
            note!("rucx: {text}");
        }
    }

    /// A remark that `-X` asks for.
    pub(super) fn explain(&self, text: impl std::fmt::Display) {
        if self.report.format.extra_info {
            self.remark(&text.to_string());
        }
    }

    /// Prints a result.
    pub(super) fn report(&mut self, result: &Measurement) {
        if !self.is_silent {
            self.report.result(result);
        }
    }

    /// Times `workload`, whose iterations move `bytes` each, and reports it. Both sides call this.
    pub(super) fn measure(
        &mut self,
        transport: &str,
        bytes: usize,
        shape: Shape,
        workload: &mut dyn Workload,
    ) -> Result<()> {
        let iterations = self.warm_up(workload)?;
        self.prepare(workload)?;
        let mut ours = None;
        let is_client = self.is_client();
        let mut observer = |so_far: &Measurement| self.report.progress(so_far, iterations);
        let observer = is_client.then_some(&mut observer as _);
        let mut meter = Meter::new(iterations, shape, bytes, observer);
        if let Some(peer) = &mut self.peer {
            peer.exchange(&(), Some(&mut || Ok(())))?;
        }
        meter.start();
        workload.run(&mut meter)?;
        if is_client {
            let mut result = Measurement { transport: transport.into(), ..meter.measurement() };
            // The server needs no other sample.
            result.sorted_us = vec![result.percentile(self.params.percentile)];
            ours = Some(result);
        }
        let theirs = self.exchange_while(ours.clone(), || workload.progress())?;
        workload.check(self.seed)?;
        self.exchange(())?;
        self.report(&ours.or(theirs).context("the client sent no result")?);
        Ok(())
    }

    fn prepare(&mut self, workload: &mut dyn Workload) -> Result<()> {
        self.seed += 1;
        workload.prepare(self.seed)
    }

    /// Runs ever longer rounds, and returns the number of iterations that the client wants timed.
    fn warm_up(&mut self, workload: &mut dyn Workload) -> Result<u64> {
        let Params { iterations, time, warmup, .. } = self.params;
        let is_sweep = self.params.sizes().len() > 1;
        let budget = time.unwrap_or(if is_sweep { DEFAULT_SWEEP_TIME } else { DEFAULT_TIME });
        // Without -n, the warm-up also tells how many iterations fit in the time.
        let warmup = if iterations.is_some() { warmup } else { warmup.max(FEWEST_ITERATIONS) };
        let (mut done, mut spent, mut each_us) = (0, Duration::ZERO, f64::INFINITY);
        self.prepare(workload)?;
        loop {
            let has_time = spent < WARMUP_TIME.min(budget / 3) || done < 2;
            let round = if has_time { (done * 3).max(1).min(warmup - done) } else { 0 };
            let fitting = ((budget.as_secs_f64() * 1e6 / each_us) as u64).max(FEWEST_ITERATIONS);
            let most = if time.is_some() { 1 << 56 } else { DEFAULT_ITERATIONS };
            let plan = (round, iterations.unwrap_or(fitting.min(most)));
            let theirs = self.exchange_while(plan, || workload.progress())?;
            let (round, timed) = if self.is_client() { plan } else { theirs };
            if round == 0 {
                return Ok(timed);
            }
            let mut meter = Meter::new(round, Shape::Stream, 0, None);
            self.exchange_while((), || Ok(()))?;
            let start = std::time::Instant::now();
            workload.run(&mut meter)?;
            each_us = each_us.min(start.elapsed().as_secs_f64() * 1e6 / round as f64);
            (done, spent) = ((done + round).min(warmup), spent + start.elapsed());
        }
    }
}
