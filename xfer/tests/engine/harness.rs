//! Engines on one protocol, in this process or in a child.

use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use rucx_testkit::{Child, Server, patience, pattern};
use rucx_xfer::device::{self, Device, DeviceBuffer};
use rucx_xfer::{
    Config, Engine, EngineOptions, Memory, MemoryOptions, Protocol, RemoteMemory, Storage,
};

pub(crate) const ANY_PORT: &str = "127.0.0.1:0";

/// A name that is still free after a restart: a loopback address of its own, and a port below those
/// that the kernel gives to other sockets.
pub(crate) fn restartable() -> String {
    static NEXT: AtomicU8 = AtomicU8::new(1);
    let [low, high, ..] = std::process::id().to_le_bytes();
    format!("127.{}.{low}.{}:17391", high.max(1), NEXT.fetch_add(1, Relaxed))
}

/// A protocol, and the device of each side.
#[derive(Clone, Debug)]
pub(crate) struct Setup {
    pub(crate) protocol: Protocol,
    ports: Option<[&'static str; 2]>,
    device: Arc<dyn Device>,
}

/// Where a test's memory comes from.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Backing {
    Heap,
    Allocated,
    Device,
}

pub(crate) struct Pair {
    pub(crate) near: Engine,
    pub(crate) far: Engine,
    pub(crate) setup: Setup,
}

fn options(protocol: Protocol, port: Option<&str>) -> EngineOptions {
    let config = Config::default().with("NET_DEVICES", port.unwrap_or("all")).unwrap();
    EngineOptions::new().config(config).protocols([protocol]).timeout(patience())
}

impl Setup {
    pub(crate) fn new(protocol: Protocol, ports: Option<[&'static str; 2]>) -> Self {
        Self { protocol, ports, device: device::for_tests() }
    }

    pub(crate) fn on_device(self, device: Arc<dyn Device>) -> Self {
        Self { device, ..self }
    }

    pub(crate) fn options(&self, side: usize) -> EngineOptions {
        options(self.protocol, self.ports.map(|ports| ports[side])).device(self.device.clone())
    }

    pub(crate) fn engine(&self, side: usize) -> Engine {
        Engine::with_options(ANY_PORT, &self.options(side)).unwrap()
    }

    /// Two engines, the near one connected to the far one.
    pub(crate) fn pair(self) -> Pair {
        let (near, far) = (self.engine(0), self.engine(1));
        near.connect(far.name(), patience()).unwrap();
        Pair { near, far, setup: self }
    }

    pub(crate) fn storage(&self, engine: &Engine, backing: Backing, bytes: &[u8]) -> Storage {
        match backing {
            Backing::Heap => bytes.to_vec().into(),
            Backing::Device => DeviceBuffer::from_slice(&self.device, 0, bytes).unwrap().into(),
            Backing::Allocated => {
                let mut buffer = engine.allocate(bytes.len()).unwrap();
                buffer.copy_from_slice(bytes);
                buffer.into()
            }
        }
    }

    /// A process with an engine at `name` and `len` patterned bytes named `cache`, and that engine's name.
    pub(crate) fn target(&self, name: &str, len: usize) -> (Child, String) {
        let argument = (
            self.protocol.to_string(),
            self.ports.map(|ports| ports[1].to_owned()),
            name.to_owned(),
            len,
        );
        let mut child = rucx_testkit::spawn(
            argument,
            |mut parent, (protocol, port, name, len): (String, Option<String>, String, usize)| {
                let engine = Engine::with_options(
                    &name,
                    &options(protocol.parse().unwrap(), port.as_deref()),
                )
                .unwrap();
                let memory =
                    engine.register(pattern::bytes(1, len), MemoryOptions::named("cache")).unwrap();
                parent.send(engine.name());
                let (mut server, mut state) = (Server::new(parent), (engine, memory));
                while server.serve(&mut state) {
                    std::thread::sleep(std::time::Duration::from_millis(2));
                }
            },
        );
        let name = child.recv();
        (child, name)
    }
}

/// Runs a future on tokio, and fails if it has not ended in time.
pub(crate) fn block_on<T>(future: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime.block_on(async {
        // Biased towards the timer: its wake-up must not rescue a future whose own was lost.
        let mut timer = std::pin::pin!(tokio::time::sleep(patience()));
        let mut future = std::pin::pin!(future);
        std::future::poll_fn(|context| {
            assert!(timer.as_mut().poll(context).is_pending(), "the future was never woken");
            future.as_mut().poll(context)
        })
        .await
    })
}

impl Pair {
    pub(crate) fn peer(&self) -> &str {
        self.far.name()
    }

    pub(crate) fn local(&self, backing: Backing, bytes: &[u8]) -> Memory {
        self.near
            .register(self.setup.storage(&self.near, backing, bytes), MemoryOptions::private())
            .unwrap()
    }

    pub(crate) fn remote(
        &self,
        name: &str,
        backing: Backing,
        bytes: &[u8],
    ) -> (Memory, RemoteMemory) {
        let memory = self
            .far
            .register(self.setup.storage(&self.far, backing, bytes), MemoryOptions::named(name))
            .unwrap();
        (memory, self.near.find_memory(self.peer(), name, patience()).unwrap())
    }
}
