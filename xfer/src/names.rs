//! The name that an engine advertises, and the several names that one peer can have.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::{Arc, PoisonError, RwLock, RwLockWriteGuard};

use rucx_ucp::{Config, Error, Result, Status};
use rucx_ucs::config::{clean, parse_host, parse_host_and_port};
use rucx_ucs::net::DeviceChoice;
use rustc_hash::FxHashMap;

use crate::wire::check_name;

/// The name of an engine that was told to listen on `listen`, and got `port`.
pub(crate) fn advertised(
    listen: &str,
    advertise: Option<&str>,
    port: u16,
    config: &Config,
) -> Result<String> {
    let (host, port) = match advertise {
        Some(name) => {
            let (host, its_port) =
                parse_host(name).map_err(|error| error.context("the advertised name"))?;
            if wildcard(host).is_some() {
                let cause =
                    format!("peers cannot connect to {name:?}: advertise a host's name or address");
                return Err(Error::new(Status::InvalidParam, cause));
            }
            (host, its_port.filter(|&port| port != 0).unwrap_or(port))
        }
        None => (parse_host_and_port(listen)?.0, port),
    };
    let name = match wildcard(host) {
        Some(any) => SocketAddr::new(best_address(any, config)?, port).to_string(),
        None => join(host, port),
    };
    check_name("an engine", &name).map(|()| name)
}

fn wildcard(host: &str) -> Option<IpAddr> {
    host.parse().ok().filter(IpAddr::is_unspecified)
}

/// The address of this host that others are likeliest to reach. A socket on `::` takes IPv4 too.
fn best_address(wildcard: IpAddr, config: &Config) -> Result<IpAddr> {
    let devices = DeviceChoice::for_control(config)?;
    let mut ranked = devices.advertised().into_iter().map(|(_, subnet)| subnet);
    // A link-local address means nothing without its scope, which differs from host to host.
    let best = ranked.find(|it| it.scope == 0 && (it.ip.is_ipv4() || wildcard.is_ipv6()));
    Ok(best.map_or(Ipv4Addr::LOCALHOST.into(), |subnet| subnet.ip))
}

fn join(host: &str, port: u16) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

/// One spelling for all the names that are the same without a look-up.
fn canonical(name: &str) -> String {
    let Ok((host, port)) = parse_host_and_port(name) else { return name.into() };
    let host = host.trim_end_matches('.').to_ascii_lowercase();
    match host.parse::<IpAddr>() {
        Ok(ip) => SocketAddr::new(ip.to_canonical(), port).to_string(),
        Err(_) if host == "localhost" => SocketAddr::from((Ipv4Addr::LOCALHOST, port)).to_string(),
        Err(_) => join(&host, port),
    }
}

/// Maps each known name of a peer to its key, which is the name that it was first connected under.
///
/// The engine's state changes it. Any thread reads it, without waiting for that state.
#[derive(Default)]
pub(crate) struct PeerNames(RwLock<FxHashMap<Arc<str>, Arc<str>>>);

impl PeerNames {
    /// The key of the peer with this name. An unknown name is its own key.
    pub(crate) fn resolve(&self, name: &str) -> Arc<str> {
        let (name, keys) = (clean(name), self.0.read().unwrap_or_else(PoisonError::into_inner));
        let key = keys.get(name).or_else(|| keys.get(&*canonical(name)));
        key.cloned().unwrap_or_else(|| name.into())
    }

    /// Makes every spelling of `name` lead to `key`.
    pub(crate) fn insert(&self, name: &Arc<str>, key: &Arc<str>) {
        self.write().extend([name.clone(), canonical(name).into()].map(|name| (name, key.clone())));
    }

    pub(crate) fn remove(&self, name: &str) {
        let mut keys = self.write();
        keys.remove(name);
        keys.remove(&*canonical(name));
    }

    fn write(&self) -> RwLockWriteGuard<'_, FxHashMap<Arc<str>, Arc<str>>> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_address_are_one_name() {
        let groups = [
            &[
                "127.0.0.1:7",
                "localhost:7",
                "LocalHost.:7",
                "[::ffff:127.0.0.1]:7",
                "127.0.0.1 : 7",
            ][..],
            &["[::1]:7", "[0:0:0:0:0:0:0:1]:7"],
            &["node7:7", "NODE7:7"],
            &["127.0.0.1:8"],
            &["127.0.0.2:7"],
        ];
        let names = PeerNames::default();
        for group in groups {
            let key = names.resolve(group[group.len() - 1]);
            assert_eq!(&*key, group[group.len() - 1]);
            names.insert(&key, &key);
            assert!(group.iter().all(|name| names.resolve(name) == key), "{group:?}");
        }
    }
}
