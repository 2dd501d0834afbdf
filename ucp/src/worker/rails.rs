//! Which of a transport's devices a worker prefers, and how two workers pair theirs. No I/O happens here.
//!
//! Two workers rank their pairs alike, so dials that cross make one connection.

use std::path::Path;

/// The most pairs of one transport that a dial tries. Each that fails can take three seconds.
const MAX_PAIRS: usize = 16;

/// What a worker's address says about one of its adapters. Other devices have the default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Rail {
    /// Its place in the worker's order of its transport's devices; 0 is the best.
    pub(crate) preference: u8,
    /// Whether the worker has a faster one.
    pub(crate) is_slow: bool,
    /// Ports with the same number are probably on one subnet.
    pub(crate) subnet: u16,
}

/// Ranks one transport's devices by their cost, and then by whether they are near the thread's CPUs.
/// Workers with successive `turn`s begin with successive ones among equals.
pub(crate) fn preferences(devices: &[(f64, bool)], turn: usize) -> Vec<u8> {
    let mut order = Vec::from_iter(0..devices.len());
    order.sort_by(|&a, &b| {
        devices[a].0.total_cmp(&devices[b].0).then(devices[b].1.cmp(&devices[a].1))
    });
    for equals in order.chunk_by_mut(|&a, &b| devices[a] == devices[b]) {
        equals.rotate_left(turn % equals.len());
    }
    let mut places = vec![0; devices.len()];
    order.into_iter().zip(0..).for_each(|(device, place)| places[device] = place);
    places
}

/// How far two devices' folders under `/sys/devices` agree. More means a nearer common bridge.
pub(crate) fn shared_bridges(one: &Path, other: &Path) -> usize {
    one.components().zip(other.components()).take_while(|(one, other)| one == other).count()
}

fn all_pairs(own: &[Rail], peer: &[Rail]) -> Vec<(usize, usize)> {
    (0..own.len()).flat_map(|ours| (0..peer.len()).map(move |theirs| (ours, theirs))).collect()
}

/// The pairs of our devices and the peer's to try for a connection, best first. One side `leads`.
///
/// Within a subnet, each side gets the device that it prefers. Between subnets, and after a
/// failure, the n-th device is most likely to reach the peer's n-th.
pub(crate) fn ranked_pairs(own: &[Rail], peer: &[Rail], leads: bool) -> Vec<(usize, usize)> {
    let mut pairs = all_pairs(own, peer);
    let is_apart = |(ours, theirs): (usize, usize)| own[ours].subnet != peer[theirs].subnet;
    pairs.sort_by_key(|&pair @ (ours, theirs)| {
        let (here, there) = (own[ours], peer[theirs]);
        let preference = u16::from(here.preference) + u16::from(there.preference);
        let tie_break =
            if leads { (here.preference, ours, theirs) } else { (there.preference, theirs, ours) };
        let crosses_rails = is_apart(pair) && ours != theirs;
        let is_slow = here.is_slow || there.is_slow;
        // Speed comes before the subnet: a slow management network is often the only one with a
        // single subnet.
        (crosses_rails, is_slow, is_apart(pair), preference, tie_break)
    });
    if let [_, rest @ ..] = &mut pairs[..] {
        rest.sort_by_key(|&pair @ (ours, theirs)| {
            let sharers = own.iter().chain(peer).filter(|it| it.subnet == own[ours].subnet);
            ours != theirs && (is_apart(pair) || sharers.count() > 2)
        });
    }
    pairs.truncate(MAX_PAIRS);
    pairs
}

/// The pairs to stripe over, the preferred first. No device is in two, or in the pair that is
/// `taken`, and none is slow.
pub(crate) fn disjoint_pairs(
    own: &[Rail],
    peer: &[Rail],
    taken: Option<(usize, usize)>,
) -> Vec<(usize, usize)> {
    let (mut pairs, mut chosen) = (all_pairs(own, peer), Vec::<(usize, usize)>::new());
    pairs.sort_by_key(|&(ours, theirs)| (own[ours].subnet != peer[theirs].subnet, ours != theirs));
    for (ours, theirs) in pairs {
        let is_free = chosen.iter().chain(&taken).all(|pair| pair.0 != ours && pair.1 != theirs);
        if is_free && !own[ours].is_slow && !peer[theirs].is_slow {
            chosen.push((ours, theirs));
        }
    }
    chosen.sort_by_key(|&(ours, _)| own[ours].preference);
    chosen
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rails(devices: &[(u8, u16)]) -> Vec<Rail> {
        let rail = |&(preference, subnet)| Rail { preference, is_slow: false, subnet };
        devices.iter().map(rail).collect()
    }

    #[test]
    fn workers_take_turns_on_the_fast_adapters_near_them() {
        let devices = [(1.0, false), (1.0, true), (1.0, false), (1.0, true), (2.0, true)];
        assert_eq!(preferences(&devices, 0), [2, 0, 3, 1, 4]);
        assert_eq!(preferences(&devices, 1), [3, 1, 2, 0, 4]);
    }

    #[test]
    fn both_sides_rank_their_pairs_alike() {
        let one_subnet = [rails(&[(1, 7), (0, 7), (2, 7)]), rails(&[(2, 7), (1, 7), (0, 7)])];
        let routed = [rails(&[(1, 1), (0, 2)]), rails(&[(0, 3), (1, 4)])];
        let swapped = [rails(&[(0, 1), (1, 2)]), rails(&[(0, 2), (1, 1)])];
        for ([own, peer], best) in [
            (one_subnet, [(1, 2), (1, 1)]),
            (routed, [(1, 1), (0, 0)]),
            (swapped, [(0, 1), (1, 0)]),
        ] {
            let pairs = ranked_pairs(&own, &peer, true);
            assert_eq!((&pairs[..2], pairs.len()), (&best[..], own.len() * peer.len()));
            let mirrored = ranked_pairs(&peer, &own, false).into_iter().map(|(a, b)| (b, a));
            assert_eq!(pairs, Vec::from_iter(mirrored));
        }
    }

    #[test]
    fn stripes_follow_subnets_and_leave_slow_adapters_out() {
        let (mut own, peer) = (rails(&[(1, 1), (0, 2), (2, 3)]), rails(&[(0, 2), (1, 1), (2, 3)]));
        own[2].is_slow = true;
        assert_eq!(disjoint_pairs(&own, &peer, None), [(1, 0), (0, 1)]);
        let alike = rails(&[(0, 7), (1, 7), (2, 7)]);
        assert_eq!(disjoint_pairs(&alike, &alike, Some((0, 2))), [(1, 1), (2, 0)]);
    }

    #[test]
    fn an_adapter_behind_a_gpus_own_switch_is_nearest() {
        let gpu = "/sys/devices/pci0000:10/0000:10:01.0/0000:11:00.0/0000:12:00.0/0000:13:00.0";
        let adapters = [
            "/sys/devices/pci0000:80/0000:80:01.0/0000:81:00.0",
            "/sys/devices/pci0000:10/0000:10:02.0/0000:20:00.0",
            "/sys/devices/pci0000:10/0000:10:01.0/0000:11:00.0/0000:12:04.0/0000:14:00.0",
        ];
        assert_eq!(adapters.map(|it| shared_bridges(gpu.as_ref(), it.as_ref())), [3, 4, 6]);
    }
}
