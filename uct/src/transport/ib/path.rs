//! The addresses of ports, and the choice of a path between two of them. No I/O happens here.
//!
//! The choice is symmetric: two ports that know each other's address pick the same pair of GIDs.

use std::cmp::Reverse;
use std::fmt;
use std::net::Ipv6Addr;

use rucx_sys as sys;
use rucx_ucs::wire::Reader;
use rucx_ucs::{Error, Result, Status};

const MARK: u8 = b'P';
const VERSION: u8 = 2;
/// An address carries at most this many GIDs, the preferred ones.
const MAX_GIDS: usize = 8;
const HOP_LIMIT: u8 = 64;
/// The bit of a partition key that marks a full member.
pub(super) const FULL_MEMBER: u16 = 0x8000;
/// DSCP 26, which RoCE fabrics usually keep lossless, with the ECN-capable bit set.
const ROCE_V2_TRAFFIC_CLASS: u8 = 106;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fabric {
    InfiniBand { lid: u16, needs_grh: bool },
    Ethernet,
    Efa,
}

/// A port's partition, service level and traffic class. A peer learns only the partition key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct PortService {
    pub(super) partition_key: u16,
    /// Where that key is in the port's table.
    pub(super) partition_index: u16,
    pub(super) level: u8,
    /// `None` leaves it to the kind of GID.
    pub(super) traffic_class: Option<u8>,
}

impl Default for PortService {
    fn default() -> Self {
        Self { partition_key: 0xffff, partition_index: 0, level: 0, traffic_class: None }
    }
}

/// The port and the partition that a queue pair is bound to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LocalPort {
    pub(super) number: u8,
    pub(super) partition_index: u16,
}

/// From least to most preferred.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum GidKind {
    InfiniBand,
    RoceV1,
    RoceV2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Gid {
    pub(super) index: u8,
    pub(super) kind: GidKind,
    pub(super) address: Ipv6Addr,
}

impl Gid {
    fn is_ipv4(&self) -> bool {
        self.address.to_ipv4_mapped().is_some()
    }

    /// Greater is better: RoCE v2 first, then an address that can be routed, then IPv4.
    fn preference(&self) -> (GidKind, bool, bool) {
        let link_local = match self.address.to_ipv4_mapped() {
            Some(address) => address.is_link_local(),
            None => self.address.is_unicast_link_local(),
        };
        (self.kind, !link_local, self.is_ipv4())
    }

    /// The LID by which InfiniBand routers forward to this port's switch, if its prefix names one.
    fn floating_lid(&self) -> Option<u16> {
        match self.address.segments() {
            [0xfec0, 0, lid, ..] if lid != 0 => Some(lid),
            _ => None,
        }
    }

    fn common_prefix_bits(&self, other: &Self) -> u32 {
        (self.address.to_bits() ^ other.address.to_bits()).leading_zeros()
    }
}

/// All that a peer needs to know to reach a port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct PortAddress {
    fabric: Fabric,
    mtu_code: u8,
    gids: Vec<Gid>,
    pub(super) service: PortService,
}

impl PortAddress {
    pub(super) fn new(fabric: Fabric, mtu_code: u8, mut gids: Vec<Gid>) -> Self {
        match fabric {
            Fabric::Ethernet => gids.sort_by_key(|gid| Reverse(gid.preference())),
            Fabric::InfiniBand { .. } | Fabric::Efa => gids.truncate(1),
        }
        gids.truncate(MAX_GIDS);
        Self { fabric, mtu_code, gids, service: PortService::default() }
    }

    /// The port's largest packet payload.
    pub(crate) fn mtu(&self) -> usize {
        128 << self.mtu_code
    }

    /// A hash of the subnet of the best GID. A GID has no netmask, so IPv4 counts as a /24.
    pub(super) fn subnet(&self) -> u16 {
        let Gid { address, .. } = self.gids[0];
        let prefix = &address.octets()[..if self.gids[0].is_ipv4() { 15 } else { 8 }];
        let [low, high, ..] = crate::link::route::checksum(prefix);
        u16::from_le_bytes([low, high]) ^ u16::from(self.fabric == Fabric::Ethernet)
    }

    pub(crate) fn write(&self, out: &mut Vec<u8>) {
        let (fabric, lid) = match self.fabric {
            Fabric::Ethernet => (0, 0),
            Fabric::Efa => (3, 0),
            Fabric::InfiniBand { lid, needs_grh } => (1 + u8::from(needs_grh), lid),
        };
        out.extend([MARK, VERSION, fabric]);
        out.extend(lid.to_le_bytes());
        out.extend(self.service.partition_key.to_le_bytes());
        out.extend([self.mtu_code, self.gids.len() as u8]);
        for gid in &self.gids {
            out.extend([gid.index, gid.kind as u8]);
            out.extend(gid.address.octets());
        }
    }

    pub(crate) fn read(reader: &mut Reader<'_>) -> Result<Self> {
        reader.expect_format(MARK, VERSION)?;
        let fabric = match (reader.u8()?, reader.u16()?) {
            (0, _) => Fabric::Ethernet,
            (3, _) => Fabric::Efa,
            (code @ (1 | 2), lid) => Fabric::InfiniBand { lid, needs_grh: code == 2 },
            _ => return Err(reader.malformed("names an unknown fabric")),
        };
        let service = PortService { partition_key: reader.u16()?, ..PortService::default() };
        let [mtu_code, count] = reader.array()?;
        if !(sys::IBV_MTU_256..=sys::IBV_MTU_4096).contains(&mtu_code.into()) {
            return Err(reader.malformed("has an impossible MTU"));
        }
        if !(1..=MAX_GIDS).contains(&count.into()) {
            return Err(reader.malformed("has no GID, or too many"));
        }
        let gids = (0..count).map(|_| {
            let [index, kind] = reader.array()?;
            let kinds = [GidKind::InfiniBand, GidKind::RoceV1, GidKind::RoceV2];
            let kind = kinds.get(usize::from(kind)).copied();
            let kind = kind.ok_or_else(|| reader.malformed("has a GID of an unknown kind"))?;
            Ok(Gid { index, kind, address: reader.array()?.into() })
        });
        Ok(Self { fabric, mtu_code, gids: gids.collect::<Result<_>>()?, service })
    }

    /// The path from this port, which has the number `port`, to `peer`; or why there is none.
    pub(crate) fn path_to(&self, port: u8, peer: &Self) -> Result<Path> {
        let unreachable = |cause: String| Error::new(Status::Unreachable, cause);
        let (lid, (source, destination), global) = match (self.fabric, peer.fabric) {
            (
                Fabric::InfiniBand { needs_grh: here, .. },
                Fabric::InfiniBand { lid, needs_grh: there },
            ) => {
                let (source, destination) = (self.gids[0], peer.gids[0]);
                let other_subnet = source.common_prefix_bits(&destination) < 64;
                let lid = match (other_subnet, source.floating_lid(), destination.floating_lid()) {
                    (false, ..) => lid,
                    // Such prefixes end with the number of their subnet.
                    (_, Some(_), Some(floating)) => {
                        let subnet = |gid: Gid| gid.address.segments()[3];
                        if subnet(source) == subnet(destination) { lid } else { floating }
                    }
                    _ => {
                        return Err(unreachable(format!(
                            "this port ({self}) and the peer's ({peer}) have different subnet \
                             prefixes, and no floating LID leads from one subnet to the other"
                        )));
                    }
                };
                (lid, (source, destination), here || there || other_subnet)
            }
            (Fabric::Ethernet, Fabric::Ethernet) => {
                let pair = self.best_pair(peer).ok_or_else(|| {
                    unreachable(format!(
                        "no GID of this port ({self}) has the RoCE version and IP family of one \
                         of the peer's ({peer}); check IB_GID_INDEX on both sides"
                    ))
                })?;
                (0, pair, true)
            }
            (Fabric::Efa, Fabric::Efa) => (0, (self.gids[0], peer.gids[0]), true),
            (here, there) => {
                return Err(unreachable(format!(
                    "this port is on {here} and the peer's on {there}"
                )));
            }
        };
        self.check_partition(peer).map_err(unreachable)?;
        let PortService { partition_index, level, traffic_class, .. } = self.service;
        let usual_class = if source.kind == GidKind::RoceV2 { ROCE_V2_TRAFFIC_CLASS } else { 0 };
        let gids = global.then_some((source.index, destination.address));
        Ok(Path {
            port: LocalPort { number: port, partition_index },
            lid,
            gids,
            mtu_code: self.mtu_code.min(peer.mtu_code),
            service_level: level,
            traffic_class: traffic_class.unwrap_or(usual_class),
        })
    }

    fn check_partition(&self, peer: &Self) -> Result<(), String> {
        let (here, there) = (self.service.partition_key, peer.service.partition_key);
        let problem = if here | FULL_MEMBER != there | FULL_MEMBER {
            "name different partitions"
        } else if (here | there) & FULL_MEMBER == 0 {
            "are both those of limited members"
        } else {
            return Ok(());
        };
        Err(format!(
            "this port's partition key ({here:#06x}) and the peer's ({there:#06x}) {problem}; \
             check IB_PKEY on both sides"
        ))
    }

    fn best_pair(&self, peer: &Self) -> Option<(Gid, Gid)> {
        let pairs = self.gids.iter().flat_map(|&own| peer.gids.iter().map(move |&its| (own, its)));
        pairs.filter(|(own, its)| own.preference() == its.preference()).max_by_key(|(own, its)| {
            let same_on_both_sides = (own.address.min(its.address), own.address.max(its.address));
            (own.preference(), own.common_prefix_bits(its), Reverse(same_on_both_sides))
        })
    }
}

impl fmt::Display for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::InfiniBand { .. } => "InfiniBand",
            Self::Ethernet => "RoCE",
            Self::Efa => "EFA",
        })
    }
}

impl fmt::Display for PortAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let gids = self.gids.iter().map(|gid| format!("{:?} {}", gid.kind, gid.address));
        f.write_str(&gids.collect::<Vec<_>>().join(", "))
    }
}

/// The path from a local port to a peer's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Path {
    pub(super) port: LocalPort,
    lid: u16,
    /// The index of the local GID and the peer's GID, where packets need a routing header.
    gids: Option<(u8, Ipv6Addr)>,
    mtu_code: u8,
    service_level: u8,
    traffic_class: u8,
}

impl Path {
    /// The largest packet payload that both ports take.
    pub(crate) fn mtu(&self) -> usize {
        128 << self.mtu_code
    }

    pub(super) fn mtu_code(&self) -> sys::ibv_mtu {
        self.mtu_code.into()
    }

    pub(super) fn attributes(&self) -> sys::ibv_ah_attr {
        let mut attributes = sys::ibv_ah_attr {
            dlid: self.lid,
            port_num: self.port.number,
            sl: self.service_level,
            ..Default::default()
        };
        if let Some((source_index, destination)) = self.gids {
            attributes.is_global = 1;
            attributes.grh.dgid.raw = destination.octets();
            attributes.grh.sgid_index = source_index;
            attributes.grh.hop_limit = HOP_LIMIT;
            attributes.grh.traffic_class = self.traffic_class;
        }
        attributes
    }

    /// The kernel reports a neighbour that does not answer as a timeout.
    pub(super) fn as_unreachable(error: Error) -> Error {
        match error.status() {
            Status::EndpointTimeout => error.with_status(Status::Unreachable),
            _ => error,
        }
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.gids {
            Some((index, destination)) => write!(f, "GID {destination} (local GID index {index})"),
            None => write!(f, "LID {}", self.lid),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::GidKind::{InfiniBand, RoceV1, RoceV2};
    use super::*;

    fn port(fabric: Fabric, mtu_code: u8, gids: &[(GidKind, &str)]) -> PortAddress {
        let gid = |(index, &(kind, address)): (u8, &(GidKind, &str))| Gid {
            index,
            kind,
            address: address.parse().unwrap(),
        };
        PortAddress::new(fabric, mtu_code, (0..).zip(gids).map(gid).collect())
    }

    fn roce(gids: &[(GidKind, &str)]) -> PortAddress {
        port(Fabric::Ethernet, 5, gids)
    }

    fn infiniband(lid: u16, needs_grh: bool, gid: &str) -> PortAddress {
        port(Fabric::InfiniBand { lid, needs_grh }, 5, &[(InfiniBand, gid)])
    }

    fn chosen(from: &PortAddress, to: &PortAddress) -> (u8, String) {
        let (index, destination) = from.path_to(1, to).unwrap().gids.unwrap();
        (index, destination.to_string())
    }

    #[test]
    fn roce_v2_on_the_shared_network_is_chosen_by_both_sides() {
        let here = roce(&[
            (RoceV1, "fe80::1"),
            (RoceV2, "fe80::1"),
            (RoceV1, "::ffff:10.1.0.1"),
            (RoceV2, "::ffff:192.168.0.1"),
            (RoceV2, "::ffff:10.1.0.1"),
        ]);
        let there = roce(&[(RoceV1, "fe80::2"), (RoceV2, "fe80::2"), (RoceV2, "::ffff:10.1.0.2")]);
        assert_eq!(chosen(&here, &there), (4, "::ffff:10.1.0.2".into()));
        assert_eq!(chosen(&there, &here), (2, "::ffff:10.1.0.1".into()));

        let old = roce(&[(RoceV1, "fe80::3")]);
        assert_eq!(chosen(&here, &old), (0, "fe80::3".into()));
    }

    #[test]
    fn a_tie_is_broken_alike_on_both_sides() {
        let here = roce(&[(RoceV2, "::ffff:10.1.0.1"), (RoceV2, "::ffff:10.2.0.1")]);
        let there = roce(&[(RoceV2, "::ffff:10.2.0.2"), (RoceV2, "::ffff:10.1.0.2")]);
        assert_eq!(chosen(&here, &there), (0, "::ffff:10.1.0.2".into()));
        assert_eq!(chosen(&there, &here), (1, "::ffff:10.1.0.1".into()));
    }

    #[test]
    fn infiniband_goes_by_lid_unless_a_routing_header_is_needed() {
        let here = infiniband(3, false, "fe80::1");
        let local = here.path_to(2, &infiniband(7, false, "fe80::2")).unwrap().attributes();
        assert_eq!((local.dlid, local.is_global, local.port_num), (7, 0, 2));
        let routed = here.path_to(2, &infiniband(7, true, "fe80::2")).unwrap().attributes();
        assert_eq!((routed.dlid, routed.is_global), (7, 1));
    }

    #[test]
    fn another_subnet_is_reached_only_by_a_floating_lid() {
        let way = |from, to| {
            let path = infiniband(3, false, from).path_to(1, &infiniband(7, false, to));
            path.map(|path| (path.attributes().dlid, path.attributes().is_global))
        };
        assert_eq!(way("fec0:0:20:1::1", "fec0:0:30:2::2").unwrap(), (0x30, 1));
        assert_eq!(way("fec0:0:20:1::1", "fec0:0:30:1::2").unwrap(), (7, 1));
        for (from, to) in [("fe80::1", "fec0::2"), ("fec0:0:0:1::1", "fec0:0:30:2::2")] {
            for error in [way(from, to).unwrap_err(), way(to, from).unwrap_err()] {
                assert!(error.status() == Status::Unreachable && error.cause().contains("prefix"));
            }
        }
    }

    #[test]
    fn only_roce_v2_has_a_traffic_class_unless_one_is_set() {
        let marks = |port: &PortAddress| {
            let attributes = port.path_to(1, port).unwrap().attributes();
            (attributes.sl, attributes.grh.traffic_class)
        };
        for (mut port, class) in [
            (roce(&[(RoceV2, "fe80::1")]), 106),
            (roce(&[(RoceV1, "fe80::1")]), 0),
            (infiniband(1, true, "fe80::1"), 0),
        ] {
            assert_eq!(marks(&port), (0, class));
            port.service = PortService { level: 3, traffic_class: Some(98), ..port.service };
            assert_eq!(marks(&port), (3, 98));
        }
    }

    #[test]
    fn ports_must_share_a_partition_and_one_must_be_a_full_member() {
        let member = |partition_key| PortAddress {
            service: PortService { partition_key, ..PortService::default() },
            ..infiniband(1, false, "fe80::1")
        };
        let way = |here, there| member(here).path_to(1, &member(there));
        assert!(way(0x8001, 0x0001).is_ok() && way(0x0001, 0x8001).is_ok());
        assert!(way(0x8001, 0x8002).unwrap_err().cause().contains("different partitions"));
        assert!(way(0x7fff, 0x7fff).unwrap_err().cause().contains("limited members"));
    }

    #[test]
    fn the_smaller_mtu_counts() {
        let small = port(Fabric::Ethernet, 3, &[(RoceV2, "fe80::2")]);
        assert_eq!(roce(&[(RoceV2, "fe80::1")]).path_to(1, &small).unwrap().mtu(), 1024);
    }

    #[test]
    fn ports_with_nothing_in_common_say_why() {
        let here = roce(&[(RoceV2, "::ffff:10.1.0.1")]);
        for (peer, reason) in
            [(roce(&[(RoceV2, "fd00::2")]), "IP family"), (infiniband(1, false, "fe80::2"), "RoCE")]
        {
            let error = here.path_to(1, &peer).unwrap_err();
            assert!(error.status() == Status::Unreachable && error.cause().contains(reason));
        }
    }

    #[test]
    fn an_address_survives_the_wire_and_damage_never_panics() {
        let read = |bytes: &[u8]| PortAddress::read(&mut Reader::new(bytes, "port address"));
        for address in [infiniband(9, true, "fe80::9"), roce(&[(RoceV2, "fd00::2")])] {
            let mut bytes = Vec::new();
            address.write(&mut bytes);
            assert_eq!(read(&bytes).unwrap(), address);
            for position in 0..bytes.len() {
                assert_eq!(read(&bytes[..position]).unwrap_err().status(), Status::InvalidAddr);
                for value in [0, 0xff] {
                    let mut damaged = bytes.clone();
                    damaged[position] = value;
                    if let Ok(path) = read(&damaged).and_then(|peer| address.path_to(1, &peer)) {
                        assert!((256..=4096).contains(&path.mtu()));
                    }
                }
            }
        }
    }
}
