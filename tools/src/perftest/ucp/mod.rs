//! The tests of ucp, through its safe API and with its default protocols.

mod link;
mod messages;
mod rma;

use super::one_sided::Kind;
use super::{Shape, Test};
use Shape::{PingPong, Stream};
use messages::Protocol;

#[rustfmt::skip]
pub(super) const TESTS: &[Test] = &[
    Test::paired("tag_lat", "UCP tag latency",
        |it| messages::run(it, Protocol::Tag, PingPong, 1)),
    Test::paired("tag_bw", "UCP tag bandwidth and rate",
        |it| messages::run(it, Protocol::Tag, Stream, 32)),
    Test::paired("tag_sync_lat", "UCP synchronous tag latency",
        |it| messages::run(it, Protocol::SyncTag, PingPong, 1)),
    Test::paired("tag_sync_bw", "UCP synchronous tag bandwidth and rate",
        |it| messages::run(it, Protocol::SyncTag, Stream, 32)),
    Test::paired("stream_lat", "UCP stream latency",
        |it| messages::run(it, Protocol::Bytes, PingPong, 1)),
    Test::paired("stream_bw", "UCP stream bandwidth",
        |it| messages::run(it, Protocol::Bytes, Stream, 1)),
    Test::paired("ucp_am_lat", "UCP active message latency",
        |it| messages::run(it, Protocol::Active, PingPong, 1)),
    Test::paired("ucp_am_bw", "UCP active message bandwidth and rate",
        |it| messages::run(it, Protocol::Active, Stream, 32)),
    Test::paired("ucp_put_lat", "UCP put latency", |it| rma::run(it, Kind::PutAndAnswer, 1)),
    Test::paired("ucp_put_bw", "UCP put bandwidth and rate", |it| rma::run(it, Kind::Put, 32)),
    Test::paired("ucp_get", "UCP get latency and bandwidth", |it| rma::run(it, Kind::Get, 1)),
    Test::paired("ucp_add", "UCP atomic add rate", |it| rma::run(it, Kind::Add, 1)),
    Test::paired("ucp_fadd", "UCP fetch-and-add latency", |it| rma::run(it, Kind::FetchAdd, 1)),
    Test::paired("ucp_swap", "UCP swap latency", |it| rma::run(it, Kind::Swap, 1)),
    Test::paired("ucp_cswap", "UCP compare-and-swap latency",
        |it| rma::run(it, Kind::CompareSwap, 1)),
];
