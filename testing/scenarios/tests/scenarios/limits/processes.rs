//! 256 processes on one host.

use rucx_testkit::{heavy, patience, spawn};
use rucx_ucc::{Builder, Context, ReduceOp, UniqueId};
use rucx_ucp::{Address, Selector};

use super::scaling::assert_linear;
use super::setup::{config, worker};

fn processes() -> usize {
    heavy(256, 16)
}

#[test]
fn heavy_processes_talk_to_one() {
    assert_linear(processes(), (), |count, ()| {
        const ROUNDS: u64 = 20;
        let server = worker("shm");
        let start = |number| {
            spawn((number, server.address().to_bytes()), |_, (number, server): (u64, Vec<u8>)| {
                let endpoint =
                    worker("shm").connect(&Address::from_bytes(&server).unwrap()).unwrap();
                for round in 0..ROUNDS {
                    let mut answer = [0];
                    endpoint.send(number, &[round]).wait(patience()).unwrap();
                    endpoint.recv(number, &mut answer).wait(5 * patience()).unwrap();
                    assert_eq!(answer, [number + round]);
                }
            })
        };
        let callers = Vec::from_iter((0..count as u64).map(start));
        // A round is answered when all have asked, so all are alive at once.
        for _ in 0..ROUNDS {
            let claim = |_| server.claim(Selector::ANY).wait(5 * patience()).unwrap();
            for question in Vec::from_iter((0..count).map(claim)) {
                let (caller, mut round) = (question.endpoint().unwrap(), [0_u64]);
                let number = question.recv(&mut round).wait(patience()).unwrap().tag;
                caller.send(number, &[number + round[0]]).wait(patience()).unwrap();
            }
        }
        callers.into_iter().for_each(|caller| caller.join());
    });
}

/// The ranks of a host all map each other's memory, so the work is the number of pairs.
#[test]
fn heavy_processes_form_one_communicator() {
    assert_linear(processes().pow(2), (), |pairs, ()| {
        let (size, id) = (pairs.isqrt(), UniqueId::create(&config("shm")).unwrap().to_bytes());
        let start = |rank| {
            spawn((rank, size, id.to_vec()), |_, (rank, size, id): (usize, usize, Vec<u8>)| {
                let (id, patience) = (UniqueId::from_bytes(&id).unwrap(), 8 * patience());
                let builder = Builder::new(&Context::new(config("shm")).unwrap());
                let world = builder.join(&id, rank, size, patience).unwrap();
                assert_eq!(world.local_ranks().len(), size);
                for len in [1, 4096] {
                    let (mine, mut sums) = (vec![rank as u64; len], vec![0; len]);
                    world.all_reduce(&mine, &mut sums, ReduceOp::Sum).wait(patience).unwrap();
                    assert!(sums == vec![(size * (size - 1) / 2) as u64; len]);
                }
                world.destroy(patience).unwrap();
            })
        };
        Vec::from_iter((0..size).map(start)).into_iter().for_each(|rank| rank.join_long());
    });
}
