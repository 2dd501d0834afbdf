//! What the conformance suite cannot say about the transports that use an RDMA adapter.

mod costs;
mod datagrams;
mod failures;
mod loss;
mod memory;
mod queues;
mod settings;
mod side;
mod vendors;

#[global_allocator]
static ALLOCATOR: rucx_testkit::CountingAllocator = rucx_testkit::CountingAllocator;

const TRANSPORTS: &[&str] = &["rc", "ud"];
