//! Short active messages through uct's safe API, as `bench/peers/uct_contender.c` sends them.

use std::cell::Cell;
use std::rc::Rc;

use anyhow::{Result, ensure};
use rucx_bench::PATIENCE;
use rucx_ucs::Deadline;
use rucx_uct::{Address, ConnectOptions, Context, Endpoint, Interface};

use crate::pair::Pair;
use crate::work::{Contender, Test, Work};

const HANDLER: u8 = 0;

pub(crate) struct Uct {
    test: Test,
    is_origin: bool,
    interface: Interface,
    endpoint: Endpoint,
    /// How many messages have arrived in this run, and the sum of their headers.
    arrived: Rc<Cell<(u64, u64)>>,
}

impl Uct {
    pub(crate) fn open(test: Test, transport: &str, pair: &Pair) -> Result<Self> {
        ensure!(matches!(test, Test::AmLat | Test::AmStream), "it runs am_lat and am_stream");
        let context = Context::from_env()?;
        let (_, resource) =
            context.find_resource(transport, (transport == "tcp").then_some("lo"))?;
        let interface = context.worker()?.open_interface(&resource)?;
        let arrived = Rc::new(Cell::new((0, 0)));
        let tally = arrived.clone();
        interface.set_handler(HANDLER, move |message| {
            let (count, sum) = tally.get();
            tally.set((count + 1, sum + message.header()));
        });
        let peer = Address::from_bytes(&pair.exchange(&interface.address().to_bytes()))?;
        let endpoint = interface.connect_with(&peer, &ConnectOptions::new().pairing_key(1))?;
        endpoint.wait_connected(PATIENCE)?;
        Ok(Self { test, is_origin: pair.rank == 0, interface, endpoint, arrived })
    }

    #[inline(always)]
    fn send(&self, number: u64) -> Result<()> {
        let send = || self.endpoint.am_short(HANDLER, number, &[]);
        Ok(self.interface.worker().retry(Deadline::NEVER, send)?)
    }

    /// Waits for `count` messages whose headers add up to `sum`.
    #[inline(always)]
    fn receive(&self, count: u64, sum: u64) -> Result<()> {
        self.interface.worker().wait_until(Deadline::NEVER, || self.arrived.get().0 >= count)?;
        ensure!(self.arrived.take() == (count, sum), "the wrong messages arrived");
        Ok(())
    }
}

impl Contender for Uct {
    fn run(&mut self, work: Work, _: &mut [u8], _: &mut [u8]) -> Result<()> {
        ensure!(work.size == 8, "it sends 8 B");
        let window = work.window as u64;
        match (self.test, self.is_origin) {
            (Test::AmLat, true) => {
                work.numbers().try_for_each(|it| self.send(it).and_then(|()| self.receive(1, it)))
            }
            (Test::AmLat, false) => {
                work.numbers().try_for_each(|it| self.receive(1, it).and_then(|()| self.send(it)))
            }
            (_, true) => {
                work.numbers().try_for_each(|it| (0..window).try_for_each(|_| self.send(it)))
            }
            (_, false) => self.receive(work.windows * window, work.numbers().sum::<u64>() * window),
        }
    }

    fn progress(&mut self) {
        self.interface.worker().progress();
    }

    fn exposed(&self) -> Option<*mut u8> {
        None
    }
}
