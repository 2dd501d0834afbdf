//! Several ranks on each of several hosts, and RDMA.

use rucx_testkit::{Host, Member, Process, Switch, group, patience, require_rdma, sandbox};
use rucx_ucc::{Communicator, Config, Context, Status, ranks_to_blame};

use crate::collectives::inexact_sums;
use crate::failure::check_disagreements;
use crate::messages::check_ring;
use crate::reference::{Case, Collective, Memory, check_every_collective, check_every_reduction};
use crate::tagged::check_tagged_ring;
use crate::uneven::check_uneven;
use crate::{join, ranks};

/// Rank `r` runs on `hosts[placement[r]]`, with the default settings.
fn across(hosts: &[Host], placement: &[usize], role: impl Fn(Member, Communicator) + Copy) {
    let processes = Vec::from_iter(placement.iter().map(|&host| Process::new().on(&hosts[host])));
    Process::group(&processes, placement.to_vec(), move |mut member, placement| {
        let communicator = join(&mut member, &Context::new(Config::default()).unwrap());
        let neighbours = (0..member.size).filter(|&rank| placement[rank] == placement[member.rank]);
        assert_eq!(communicator.local_ranks(), Vec::from_iter(neighbours));
        role(member, communicator);
    });
}

fn check_all(mut member: Member, communicator: Communicator) {
    check_every_reduction(&communicator, &[3, 4201]);
    check_every_collective(&communicator, Memory::Heap, &[0, 1, 1500, 17_001]);
    check_every_collective(&communicator, Memory::Allocated, &[17_001]);
    Case::new(Collective::AllReduce, 1_100_000).check(&communicator);
    check_ring(&communicator, 1 << 18);
    check_tagged_ring(&communicator, 1, 1 << 18);
    check_uneven(&communicator);
    let sums = inexact_sums(&communicator);
    assert!(member.all_gather(&sums).iter().all(|theirs| *theirs == sums));
}

#[test]
fn two_ranks_on_each_of_two_hosts() {
    sandbox((), |()| across(&Host::pair(), &[0, 0, 1, 1], check_all));
}

#[test]
fn uneven_hosts_with_interleaved_ranks() {
    sandbox((), |()| {
        let mut switch = Switch::new();
        across(&[0; 3].map(|_| switch.add_host()), &[0, 1, 0, 2, 1, 0], check_all);
    });
}

#[test]
fn a_disagreement_on_one_host_reaches_the_other() {
    sandbox((), |()| {
        across(&Host::pair(), &[0, 0, 1, 1], |_, communicator| {
            check_disagreements(&communicator, 3)
        })
    });
}

/// The "IPv6 only" scenario.
#[test]
fn a_group_forms_with_no_ipv4_at_all() {
    sandbox((), |()| {
        let hosts = Host::pair_at(["fd00:77::1/64", "fd00:77::2/64"]);
        hosts.iter().for_each(|host| drop(host.ip("address del 127.0.0.1/8 dev lo")));
        across(&hosts, &[0, 1, 0, 1], |_, communicator| {
            check_every_collective(&communicator, Memory::Heap, &[1, 17_001]);
        });
    });
}

/// Beyond 64 ranks, not all are connected at the start.
#[test]
fn a_large_job_connects_on_demand_and_relays_a_failure() {
    rucx_testkit::spawn((), |_, ()| {
        rucx_testkit::restrict::descriptors(16_384);
        let ranks = ranks(66, crate::A_HOST_EACH);
        crate::each(ranks, |communicator| {
            Case::new(Collective::AllReduce, 3).check(&communicator);
            // Ranks this far apart are not connected yet.
            check_tagged_ring(&communicator, 11, 3);
            // Rank 20 leaves a second communicator without ever having heard from rank 0.
            let second = communicator.split(Some(0), 0, patience()).unwrap().unwrap();
            let second = Some(second).filter(|second| second.rank() != 20);
            communicator.barrier().wait(patience()).unwrap();
            if let Some(second) = second.as_ref().filter(|second| second.rank() == 0) {
                let error = second.recv(&mut [0_u8], 20).wait(patience()).unwrap_err();
                assert_eq!(error.cause(), "rank 20 has left the communicator");
            }
            Case { root: 7, ..Case::new(Collective::Gather, 100) }.check(&communicator);
            // The barrier ends on rank 9 only when all have finished the gather.
            let mut outcome = communicator.barrier().wait(patience());
            if communicator.rank() == 9 {
                communicator.abort();
            }
            outcome = outcome.and_then(|()| communicator.barrier().wait(patience()));
            let error = outcome.unwrap_err();
            assert!(
                ranks_to_blame(&error) == [9] && error.status() != Status::TimedOut,
                "{error:?}"
            );
        });
    })
    .join_long();
}

#[test]
fn collectives_run_over_rc() {
    let ports = require_rdma!().map(String::from);
    group(3, ports, |mut member, ports| {
        let config = Config::default().with("TLS", "rc,self").unwrap();
        let config = config.with("NET_DEVICES", format!("{},lo", ports[member.rank % 2])).unwrap();
        let communicator = join(&mut member, &Context::new(config).unwrap());
        check_every_collective(&communicator, Memory::Heap, &[1, 20_001]);
        for collective in [Collective::AllReduce, Collective::AllToAll] {
            Case { memory: Memory::Registered, ..Case::new(collective, 100_000) }
                .check(&communicator);
        }
        check_ring(&communicator, 1 << 16);
        [1, 20_000, 1 << 18]
            .into_iter()
            .for_each(|count| check_tagged_ring(&communicator, 1, count));
    });
}
