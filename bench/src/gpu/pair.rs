//! The steps of a row in the origin and in the target: connect, measure in turns with the
//! reference, and then move one more batch into cleared memory and check it.

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use fastrand::Rng;
use rucx_ucp::{Config, MemoryKind, SpanMut};
use serde::{Deserialize, Serialize};

use crate::channel::{Channel, Child};
use crate::driver::{self, Reference};
use crate::memory;
use crate::rows::{Call, Row};
use crate::shape::Batch;
use crate::ucp::Ucp;
use crate::xfer::Xfer;

pub(crate) const ORIGIN: usize = 0;
pub(crate) const TARGET: usize = 1;
/// How long a call of rucx may take.
pub(crate) const PATIENCE: Duration = Duration::from_secs(15);
const TIME: Duration = Duration::from_millis(200);
const FEWEST_TURNS: usize = 5;

/// The medians of a row.
#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct Figures {
    pub(crate) seconds: f64,
    pub(crate) reference_seconds: Option<f64>,
    pub(crate) note: String,
}

/// One side of a connection, with its memory.
pub(crate) trait Link {
    fn memory(&mut self) -> SpanMut<'_>;

    /// In the origin, moves a batch. Making the list of pieces is part of it.
    fn transfer(&mut self, batch: &Batch) -> Result<()>;

    /// In the target, does its part of transfers until the origin calls `end_transfers`.
    fn serve(&mut self) -> Result<()> {
        Ok(())
    }

    fn end_transfers(&mut self) -> Result<()> {
        Ok(())
    }

    fn transport(&self) -> Option<&'static str>;
}

/// Runs the rows that the supervisor sends, until one fails.
pub(crate) fn origin(mut supervisor: Channel) -> Result<()> {
    let mut kept: Option<(Child, bool)> = None;
    while let Ok(row) = supervisor.receive::<Row>() {
        if row.call == Call::KindOf {
            supervisor.send(kind_of(&row))?;
            continue;
        }
        let needs_cuda = row.places[TARGET].needs_cuda();
        let reused = kept.take().filter(|&(_, has_cuda)| needs_cuda || !has_cuda);
        let mut target = reused.map_or_else(|| Child::spawn("target"), |it| Ok(it.0))?;
        let figures = lead(&row, &mut target.channel).map_err(|error| {
            let error = target.explain(error);
            // A failure of the target's shows here as a lost connection, and it has sent the cause.
            let cause = target.channel.set_timeout(Duration::from_millis(1));
            match cause.and_then(|()| target.channel.receive::<serde_json::Value>()) {
                Err(cause) if cause.to_string().starts_with(IN_TARGET) => {
                    anyhow!("{error:#}; {cause}")
                }
                _ => error,
            }
        });
        kept = figures.is_ok().then_some((target, needs_cuda));
        supervisor.send(figures)?;
    }
    Ok(())
}

const IN_TARGET: &str = "in the target";

/// Takes part in the rows that the origin sends, until one fails.
pub(crate) fn target(mut origin: Channel) -> Result<()> {
    while let Ok(row) = origin.receive::<Row>() {
        if let Err(error) = follow(&row, &mut origin) {
            return origin.send(Err::<(), _>(error.context(IN_TARGET)));
        }
    }
    Ok(())
}

fn connect(row: &Row, side: usize, channel: &mut Channel) -> Result<Box<dyn Link>> {
    let mut config = Config::from_env()?.with("NET_DEVICES", "lo")?;
    if row.is_tcp {
        config = config.with("TLS", "tcp")?;
    }
    let device = row.places[side].needs_cuda().then(driver::device).transpose()?;
    let mut link: Box<dyn Link> = match row.call {
        Call::Write | Call::Read => Box::new(Xfer::connect(row, side, config, device, channel)?),
        _ => Box::new(Ucp::connect(row, side, config, device, channel)?),
    };
    if !is_destination(row, side) {
        memory::fill(link.memory(), true)?;
    }
    channel.exchange(()).map(|()| link)
}

fn is_destination(row: &Row, side: usize) -> bool {
    row.is_read() == (side == ORIGIN)
}

fn lead(row: &Row, target: &mut Channel) -> Result<Figures> {
    target.send(Ok(row))?;
    let has_reference = row.has_bandwidth() && !row.is_tcp;
    let reference = has_reference.then(|| Reference::new(row)).transpose()?;
    let (mut link, mut rng) = (connect(row, ORIGIN, target)?, Rng::with_seed(2));

    let mut reference_times = Vec::new();
    let mut time = median(row, || {
        // Each run has a batch of its own, so that none finds its pieces in the GPU's cache.
        let mut draw = || row.shape.draw(&mut rng);
        // A GPU takes over 100 µs to switch between processes, so each timed run follows one of its kind.
        if let Some(reference) = &reference {
            reference_times.push(reference.time(&draw()).and_then(|_| reference.time(&draw()))?);
            link.transfer(&draw())?;
        }
        let batch = draw();
        let start = Instant::now();
        link.transfer(&batch).map(|()| start.elapsed())
    })?;
    if row.call == Call::PingPong {
        time /= 2;
    }
    link.end_transfers()?;

    let batch = row.shape.draw(&mut rng);
    target.send(Ok(&batch))?;
    verify(row, ORIGIN, &mut *link, &batch, target)?;
    let mut note = link.transport().unwrap_or_default().to_owned();
    if target.exchange(false)? && !row.places[TARGET].needs_cuda() {
        note += "; rucx initialised CUDA in the target";
    }
    let reference_seconds = reference_times.get_mut(1..).map(|it| middle(it).as_secs_f64());
    Ok(Figures { seconds: time.as_secs_f64(), reference_seconds, note })
}

fn follow(row: &Row, origin: &mut Channel) -> Result<()> {
    let mut link = connect(row, TARGET, origin)?;
    link.serve()?;
    let batch = origin.receive()?;
    verify(row, TARGET, &mut *link, &batch, origin)?;
    origin.exchange(driver::is_initialised()?).map(drop)
}

fn verify(
    row: &Row,
    side: usize,
    link: &mut dyn Link,
    batch: &Batch,
    other: &mut Channel,
) -> Result<()> {
    if is_destination(row, side) {
        memory::fill(link.memory(), false)?;
    }
    other.exchange(())?;
    match side {
        ORIGIN => link.transfer(batch).and_then(|()| link.end_transfers()),
        _ => link.serve(),
    }?;
    other.exchange(())?;
    if !is_destination(row, side) {
        return Ok(());
    }
    let pieces: Vec<_> = batch.iter().map(|piece| [piece[side], piece[1 - side]]).collect();
    memory::check(link.memory(), row.shape.item, &pieces)
}

fn kind_of(row: &Row) -> Result<Figures> {
    const CALLS: u32 = 1000;
    let (device, heap) = (driver::device()?, Box::new(0_u8));
    let time = median(row, || {
        let start = Instant::now();
        let is_host = (0..CALLS).all(|_| device.kind_of(black_box(&*heap)) == MemoryKind::Host);
        ensure!(is_host, "heap memory was taken for a GPU's");
        Ok(start.elapsed())
    })?;
    let seconds = time.as_secs_f64() / f64::from(CALLS);
    Ok(Figures { seconds, reference_seconds: None, note: String::new() })
}

/// The median of the times that `turn` reports. The first turn opens handles, and is left out.
fn median(row: &Row, mut turn: impl FnMut() -> Result<Duration>) -> Result<Duration> {
    turn()?;
    let (start, mut times) = (Instant::now(), vec![turn()?]);
    while !row.is_quick && (times.len() < FEWEST_TURNS || start.elapsed() < TIME) {
        times.push(turn()?);
    }
    Ok(middle(&mut times))
}

fn middle(times: &mut [Duration]) -> Duration {
    *times.select_nth_unstable(times.len() / 2).1
}
