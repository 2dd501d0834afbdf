//! The options of engines and of registrations.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use rucx_ucp::device::Device;
use rucx_ucp::{Access, Config, Context, Error, Result, Status};
use rucx_ucs::config::clean;

/// A way of moving data that an engine may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Protocol {
    /// `shm`: shared memory, on one host.
    Shm,
    /// `tcp`.
    Tcp,
    /// `roce:host`: an RDMA adapter, RoCE or InfiniBand.
    RoceHost,
    /// `roce:device`: the same adapter. Under either name it reaches device memory directly where
    /// it can register it, and otherwise through host buffers.
    RoceDevice,
}

impl Protocol {
    const ALL: [Self; 4] = [Self::Shm, Self::Tcp, Self::RoceHost, Self::RoceDevice];

    /// Reads a list such as `shm,roce:host`.
    pub fn parse_list(list: &str) -> Result<Vec<Self>> {
        list.split(',').filter(|name| !clean(name).is_empty()).map(str::parse).collect()
    }

    /// Its name, and the transport that serves it.
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Shm => ("shm", "shm"),
            Self::Tcp => ("tcp", "tcp"),
            Self::RoceHost => ("roce:host", "rc"),
            Self::RoceDevice => ("roce:device", "rc"),
        }
    }
}

impl FromStr for Protocol {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL
            .into_iter()
            .find(|known| known.names().0.eq_ignore_ascii_case(clean(name)))
            .ok_or_else(|| {
                let supported = Self::ALL.map(|known| known.names().0).join(", ");
                Error::new(
                    Status::Unsupported,
                    format!("the protocol {name:?} is not supported; these are: {supported}"),
                )
            })
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.names().0)
    }
}

/// How to make an engine.
#[derive(Clone, Debug)]
pub struct EngineOptions {
    config: Option<Config>,
    protocols: Option<Vec<Protocol>>,
    device: Option<Arc<dyn Device>>,
    pub(crate) advertise: Option<String>,
    pub(crate) timeout: Duration,
    pub(crate) max_notifications: usize,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self {
            config: None,
            protocols: None,
            device: None,
            advertise: None,
            timeout: Duration::from_secs(30),
            max_notifications: 4096,
        }
    }
}

impl EngineOptions {
    /// The environment's settings, and every protocol that they allow.
    pub fn new() -> Self {
        Self::default()
    }

    /// These settings instead of the environment's.
    #[must_use]
    pub fn config(self, config: Config) -> Self {
        Self { config: Some(config), ..self }
    }

    /// Allows only these protocols. Each peer gets the fastest of them that reaches it.
    #[must_use]
    pub fn protocols(self, protocols: impl IntoIterator<Item = Protocol>) -> Self {
        Self { protocols: Some(protocols.into_iter().collect()), ..self }
    }

    /// A back end for device memory other than CUDA.
    #[must_use]
    pub fn device(self, device: Arc<dyn Device>) -> Self {
        Self { device: Some(device), ..self }
    }

    /// The engine's [name](crate::Engine::name), where peers reach it at another address than it listens on.
    /// It is `host:port`, or a host alone for the port that the engine got.
    #[must_use]
    pub fn advertise(self, name: impl Into<String>) -> Self {
        Self { advertise: Some(name.into()), ..self }
    }

    /// How long a [started](crate::Transfer::start) transfer may take, unless it says otherwise. The default is 30 s.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// How many notifications may wait unread before senders get an error. The default is 4,096.
    /// Together they may hold 256 MiB, or 64 KiB times `count` if that is more.
    #[must_use]
    pub fn max_notifications(self, count: usize) -> Self {
        Self { max_notifications: count, ..self }
    }

    pub(crate) fn context(&self) -> Result<Context> {
        let mut config = self.config.clone().map_or_else(Config::from_env, Ok)?;
        if let Some(protocols) = &self.protocols {
            if protocols.is_empty() {
                return Err(Error::new(
                    Status::InvalidParam,
                    "an engine needs at least one protocol",
                ));
            }
            config.set(
                "TLS",
                protocols.iter().map(|protocol| protocol.names().1).collect::<Vec<_>>().join(","),
            )?;
        }
        let context = Context::new(config)?;
        self.device.clone().map_or(Ok(()), |device| context.set_device(device))?;
        Ok(context)
    }
}

/// How to register memory. The default is no name, and every right.
#[derive(Clone, Debug)]
pub struct MemoryOptions {
    pub(crate) name: Option<String>,
    pub(crate) access: Access,
    pub(crate) replaces: bool,
}

impl Default for MemoryOptions {
    fn default() -> Self {
        Self { name: None, access: Access::ALL, replaces: false }
    }
}

impl MemoryOptions {
    /// Memory that peers [find](crate::Engine::find_memory) by this name, of 1 to 255 bytes.
    pub fn named(name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..Self::default() }
    }

    /// Memory for this engine's own transfers, of which peers never hear.
    pub fn private() -> Self {
        Self::default().access(Access::empty())
    }

    /// Takes the name over from any memory that has it, in one step: a peer that looks the name up
    /// always finds one of the two. The old memory stays registered, without a name, so transfers
    /// with it go on until its owner deregisters it.
    #[must_use]
    pub fn replace(self) -> Self {
        Self { replaces: true, ..self }
    }

    /// What peers may do. Only with [`Access::ALL`] does an allocation get the direct path.
    #[must_use]
    pub fn access(self, access: Access) -> Self {
        Self { access, ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn protocols_are_read_as_people_type_them_and_others_are_refused_with_the_list() {
        assert_eq!(
            Protocol::parse_list(" SHM, RoCE:Host,").unwrap(),
            [Protocol::Shm, Protocol::RoceHost]
        );
        for foreign in ["ub_ctp:device", "uboe", "ubg", "roce"] {
            let error = Protocol::parse_list(&format!("tcp,{foreign}")).unwrap_err();
            assert_eq!(error.status(), Status::Unsupported);
            assert!(
                error.cause().contains(foreign)
                    && error.cause().ends_with("shm, tcp, roce:host, roce:device"),
                "{error}"
            );
        }
    }
}
