//! `rucx info -p`, `-w`, `-e` and `-m`: what a program gets from ucp under these settings.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context as _, Result};
use clap::ValueEnum;
use rucx_ucp::device::{DeviceBuffer, Placement};
use rucx_ucp::{Access, Config, Context, Endpoint, Worker};
use rucx_ucs::config::parse_size;
use serde_json::{Map, Value, json};

#[derive(Debug, clap::Args)]
#[group(id = "ucp")]
pub(super) struct Args {
    /// Show the transports and devices of a context
    #[arg(short = 'p')]
    context: bool,

    /// Show a worker
    #[arg(short = 'w')]
    worker: bool,

    /// Show the transport that an endpoint takes, and why it takes no other
    #[arg(short = 'e')]
    endpoint: bool,

    /// Allocate a region, such as 4K or 1M,cuda, and show it
    #[arg(short = 'm', value_name = "SIZE[,TYPE]", value_parser = parse_memory)]
    memory: Option<(usize, MemoryType)>,

    /// The transports to use, in place of RUCX_TLS
    #[arg(short = 'D', value_name = "TYPE", default_value = "all", ignore_case = true)]
    device_type: DeviceType,

    /// Where the peer of -e is
    #[arg(short = 'P', value_name = "PLACE", default_value = "self", ignore_case = true)]
    peer: Place,

    /// Connect the endpoint of -e through a listener on this address of this host
    #[arg(short = 'A', value_name = "IP")]
    listener: Option<IpAddr>,

    /// Changes nothing: -A takes either kind of address
    #[arg(short = '6')]
    ipv6: bool,

    /// Changes nothing: every context has the features a, r, t, s, m, w and e
    #[arg(short = 'u', value_name = "FEATURES", value_parser = parse_features)]
    features: Option<String>,

    /// Changes nothing: rucx needs no estimate of the endpoints
    #[arg(short = 'n', value_name = "COUNT")]
    endpoints: Option<u64>,

    /// Changes nothing: rucx needs no estimate of the endpoints on one host
    #[arg(short = 'N', value_name = "COUNT")]
    local_endpoints: Option<u64>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum DeviceType {
    /// All transports that the settings allow
    All,
    /// Shared memory
    Shm,
    /// The network transports
    Net,
    /// The transport from a worker to itself
    #[value(name = "self")]
    Loopback,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Place {
    /// The same worker
    #[value(name = "self")]
    Same,
    /// Another worker on this host
    Intra,
    /// Another worker on this host, reached over a network transport
    Inter,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum MemoryType {
    Host,
    Cuda,
    CudaManaged,
}

fn parse_memory(text: &str) -> Result<(usize, MemoryType), String> {
    let (size, kind) = text.split_once(',').unwrap_or((text, "host"));
    let kind = MemoryType::from_str(kind.trim(), true)
        .map_err(|_| "rucx has the memory types host, cuda and cuda-managed")?;
    Ok((parse_size(size).map_err(|error| error.to_string())?, kind))
}

fn parse_features(text: &str) -> Result<String, String> {
    match text.chars().find(|&feature| !"artsmwe".contains(feature)) {
        Some('x') => Err("rucx exports no memory handles, which are for DPUs".into()),
        Some('d') => Err("rucx has no operations for GPU kernels".into()),
        Some(other) => Err(format!("there is no feature {other:?}")),
        None => Ok(text.into()),
    }
}

impl Args {
    pub(super) fn shows_anything(&self) -> bool {
        self.context || self.worker || self.endpoint || self.memory.is_some()
    }

    /// The sections that were asked for.
    pub(super) fn describe(&self, config: &Config) -> Result<Map<String, Value>> {
        let context = Context::new(match self.device_type {
            DeviceType::All => config.clone(),
            DeviceType::Shm => config.clone().with("TLS", "shm")?,
            DeviceType::Net => config.clone().with("TLS", "^self,shm")?,
            DeviceType::Loopback => config.clone().with("TLS", "self")?,
        })?;
        let mut sections = Map::new();
        if self.context {
            let resources = Value::from_iter(context.resources().iter().map(ToString::to_string));
            sections.insert("context".into(), json!({ "resources": resources }));
        }
        if self.worker {
            let address = context.worker()?.address();
            let worker = json!({
                "address_len": address.to_bytes().len(),
                "network_address_len": address.network_only().to_bytes().len(),
            });
            sections.insert("worker".into(), worker);
        }
        if self.endpoint {
            sections.insert("endpoint".into(), self.endpoint(&context)?);
        }
        if let Some((len, kind)) = self.memory {
            sections.insert("memory".into(), memory(&context, len, kind).context("-m")?);
        }
        Ok(sections)
    }

    fn endpoint(&self, context: &Context) -> Result<Value> {
        let worker = context.worker()?;
        let peer = match self.peer {
            Place::Same => worker.clone(),
            Place::Intra | Place::Inter => context.worker()?,
        };
        let (endpoint, _accepted) = self.connect(&worker, &peer)?;
        let info = endpoint.info()?;
        let reason = |(name, why): &(String, rucx_ucp::Error)| (name.clone(), why.cause().into());
        Ok(json!({
            "transport": info.transport,
            "paths": Value::from_iter(info.paths.iter().map(|path| path.resource.to_string())),
            "rendezvous_threshold": info.rendezvous_threshold,
            "ruled_out": Map::from_iter(info.ruled_out.iter().map(reason)),
        }))
    }

    /// An endpoint that is connected, and the peer's if a listener made one.
    fn connect(&self, worker: &Worker, peer: &Worker) -> Result<(Endpoint, Option<Endpoint>)> {
        let patience = worker.context().config().connect_timeout();
        let (endpoint, accepted) = match (self.listener, self.peer) {
            (Some(ip), _) => {
                let listener = peer.listen(SocketAddr::new(ip, 0)).context("-A")?;
                (worker.dial(listener.local_addr())?, Some(listener.accept().wait(patience)?))
            }
            (None, Place::Inter) => (worker.connect(&peer.address().network_only())?, None),
            (None, _) => (worker.connect(&peer.address())?, None),
        };
        let deadline = std::time::Instant::now() + patience;
        // Wire-up may need the progress of either worker.
        while endpoint.connected().now()?.is_none() {
            anyhow::ensure!(std::time::Instant::now() < deadline, "the endpoint does not connect");
            peer.progress();
            worker.progress();
            std::thread::yield_now();
        }
        Ok((endpoint, accepted))
    }
}

#[allow(unsafe_code)]
fn memory(context: &Context, len: usize, kind: MemoryType) -> Result<Value> {
    let placement = match kind {
        MemoryType::Host => None,
        MemoryType::Cuda => Some(Placement::Device(0)),
        MemoryType::CudaManaged => Some(Placement::Managed(0)),
    };
    let mut on_gpu =
        placement.map(|place| DeviceBuffer::placed(context.device()?, place, len)).transpose()?;
    let region = match on_gpu.as_mut().map(DeviceBuffer::span_mut) {
        // SAFETY: the buffer has no other user, and is dropped after the region.
        Some(all) => unsafe { context.expose_raw(all.as_mut_ptr(), len, all.kind(), Access::ALL) },
        None => context.allocate(len, Access::ALL),
    }?;
    Ok(json!({
        "len": region.len(),
        "packed_key_len": region.key().to_bytes().len(),
        "mappable_by_peers": region.key().is_mappable(),
        "registered_with_adapter": region.span().is_attached(),
    }))
}
