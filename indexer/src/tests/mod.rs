//! The operator against its contract. These are unit tests only so that they can put the software
//! model of a kernel in its place.

mod case;
#[cfg(feature = "cuda")]
mod cuda;
mod errors;
mod planning;
mod reference;
mod scores;
mod selection;

#[global_allocator]
static ALLOCATOR: rucx_testkit::CountingAllocator = rucx_testkit::CountingAllocator;
