//! What a test is given, and the steps of every measurement: warm up, clear, run, check, report.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use rucx_ucs::Config;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::meter::{Measurement, Meter, Shape};
use super::options::Params;
use super::pairing::Peer;
use super::report::Report;
use super::{Options, Sides};

const WARMUP_TIME: Duration = Duration::from_millis(100);
const DEFAULT_ITERATIONS: u64 = 1_000_000;
const DEFAULT_TIME: Duration = Duration::from_secs(2);
const DEFAULT_SWEEP_TIME: Duration = Duration::from_millis(300);
/// However slow they are, a time limit allows this many iterations.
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
    /// Absent with `-l`, and for a test that pairs nothing.
    peer: Option<Peer>,
    report: Report,
    /// This is a server that a launcher or `--pair` started, whose client speaks for both.
    is_silent: bool,
    seed: u64,
}

impl Session {
    pub(super) fn open(mut options: Options, config: Config) -> Result<Self> {
        options.test.name.iter_mut().for_each(|name| name.make_ascii_lowercase());
        let sides = options.test.name.as_deref().map(super::find).transpose()?.map(|it| it.sides);
        let is_client = options.pair || options.loopback || options.server.is_some();
        if is_client && sides.is_none() {
            misuse!("name a test with -t; `rucx perftest --help` lists them");
        }
        if sides == Some(Sides::Own) && (options.pair || options.server.is_some()) {
            misuse!("this test has no server; for several ranks, start it with `rucx run -n N`");
        }
        let mut params = options.test.clone();
        let mut peer = None;
        if options.loopback || sides == Some(Sides::Own) {
            rucx_ucs::cpus::pin(&options.cpus)?;
        } else {
            let peer = peer.insert(Peer::meet(&options, &config)?);
            let theirs = peer.exchange(&params, None)?;
            if !peer.is_client() {
                let Params { transport, device, .. } = params;
                params = theirs;
                params.transport = transport.or(params.transport);
                params.device = device.or(params.device);
            }
        }
        let Some(name) = &params.name else { misuse!("name a test with -t") };
        let report = Report::new(name, options.format);
        let is_server = peer.as_ref().is_some_and(|peer| !peer.is_client());
        let is_silent = is_server && rucx_ucs::bootstrap::Launch::from_env(&config)?.is_some();
        Ok(Self {
            params,
            config,
            cpus: options.cpus,
            server: options.server,
            peer,
            report,
            is_silent,
            seed: 0,
        })
    }

    /// Ends the test on both sides: it has passed only if it has on each.
    pub(super) fn close(mut self, outcome: Result<()>) -> Result<ExitCode> {
        self.report.clear_progress();
        let Err(error) = outcome.and_then(|()| self.exchange(())) else {
            return Ok(ExitCode::SUCCESS);
        };
        let error = match &mut self.peer {
            Some(peer) => peer.share_failure(error),
            None => error,
        };
        if self.is_silent { Ok(ExitCode::FAILURE) } else { Err(error) }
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

    /// Gives `value` to the other side and returns the other side's, which makes it a barrier.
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
            ours = Some(Measurement { transport: transport.into(), ..meter.measurement() });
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
