//! Two processes draw tickets from one counter, and each signs its tickets' rows of a table.
//!
//! Rank 0 owns the memory. Its progress thread serves the accesses that need its help; over shared
//! memory none does.

use std::process::ExitCode;
use std::sync::atomic::Ordering::SeqCst;

use rucx_examples::{PATIENCE, check, run_pair};
use rucx_ucp::{Access, Address, AtomicOp, Context, RemoteKey};

const TICKETS_EACH: usize = 200;
/// The region: the next ticket, the number of rows signed, and then a byte for each ticket.
const NEXT: u64 = 0;
const SIGNED: u64 = 8;
const TABLE: u64 = 16;

fn main() -> ExitCode {
    run_pair(|options, job| {
        let context = Context::new(options.config()?)?;
        let worker = context.shared_worker()?;
        let tickets = TICKETS_EACH * job.size();
        let region = context.allocate(TABLE as usize + tickets, Access::ALL)?;
        let _server = worker.spawn_progress_thread()?;

        let owner = job.all_gather(&worker.address().to_bytes(), PATIENCE)?.swap_remove(0);
        let key = job.all_gather(&region.key().to_bytes(), PATIENCE)?.swap_remove(0);
        let endpoint = worker.connect(&Address::from_bytes(&owner)?)?;
        let key = RemoteKey::from_bytes(&key)?;

        let signature = [job.rank() as u8 + 1];
        for _ in 0..TICKETS_EACH {
            let ticket = endpoint.fetch(AtomicOp::Add(1), &key, NEXT).wait(PATIENCE)?;
            let sign = endpoint.put(&signature, &key, TABLE + ticket);
            sign.signal(AtomicOp::Add(1), &key, SIGNED).wait(PATIENCE)?;
        }
        endpoint.flush().wait(PATIENCE)?;

        if job.rank() == 0 {
            // A signal follows its data, so a full count means a full table.
            let signed = region.atomic_u64(SIGNED as usize)?;
            worker.wait_until(PATIENCE, || signed.load(SeqCst) == tickets as u64)?;
            let mut table = vec![0; tickets];
            region.read(TABLE as usize, &mut table)?;
            let drawn_by = |rank| table.iter().filter(|&&row| usize::from(row) == rank + 1).count();
            let is_fair = (0..job.size()).all(|rank| drawn_by(rank) == TICKETS_EACH);
            check(is_fair, "a ticket was drawn twice, or never")?;
            println!("{tickets} tickets were each drawn once");
        }
        job.barrier(PATIENCE)
    })
}
