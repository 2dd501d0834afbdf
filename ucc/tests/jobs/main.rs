//! Real jobs: ranks in processes and threads, on one host and on several.

mod collectives;
mod device;
mod failure;
mod in_place;
mod lifecycle;
mod memory;
mod messages;
mod network;
mod reference;
mod requests;
mod resources;
mod sharing;
mod shrink;
mod tagged;
mod uneven;

use std::thread;

use rucx_testkit::{Member, patience, watchdog};
use rucx_ucc::{Builder, Communicator, Config, Context, UniqueId};

/// Settings under which ranks share memory.
const ONE_HOST: &str = "shm,self";
/// Settings under which each rank counts as a host.
const A_HOST_EACH: &str = "tcp,self";

fn context(transports: &str) -> Context {
    let config = Config::default().with("TLS", transports).unwrap();
    let config = config.with("CONNECT_TIMEOUT", format!("{}s", patience().as_secs())).unwrap();
    Context::new(config.with("NET_DEVICES", "lo").unwrap()).unwrap()
}

fn ranks(size: usize, transports: &str) -> Vec<Communicator> {
    Builder::new(&context(transports)).all_in_process(size, patience()).unwrap()
}

/// Runs `role` on a thread for each of `ranks`.
fn each(ranks: Vec<Communicator>, role: impl Fn(Communicator) + Sync) {
    let _watchdog = watchdog();
    thread::scope(|scope| {
        for communicator in ranks {
            scope.spawn(|| role(communicator));
        }
    });
}

/// Runs `role` on `size` threads, first on one host and then on a host each.
fn near_and_far(size: usize, role: impl Fn(Communicator) + Sync) {
    for transports in [ONE_HOST, A_HOST_EACH] {
        each(ranks(size, transports), &role);
    }
}

/// Forms a communicator of a group of processes, as NCCL's users do.
fn join(member: &mut Member, context: &Context) -> Communicator {
    let id = (member.rank == 0).then(|| UniqueId::create(context.config()).unwrap());
    let ids = member.all_gather(&id.map(|id| id.to_bytes().to_vec()));
    let id = UniqueId::from_bytes(ids[0].as_ref().unwrap()).unwrap();
    Builder::new(context).join(&id, member.rank, member.size, patience()).unwrap()
}
