//! What single calls cost, with both ends on one core: `cargo xtask bench micro [FILTER]`.

use std::cell::Cell;
use std::hint::black_box;
use std::rc::Rc;
use std::time::Duration;

use criterion::{BenchmarkId, Criterion, Throughput};
use rucx_bench::protocol::{Matching, Queue};
use rucx_bench::{IdlePeers, PATIENCE};
use rucx_uct::{Access, AtomicOp, Context, Endpoint, Interface, RemoteKey, Result, Width};

fn progress(criterion: &mut Criterion) -> Result<()> {
    let mut group = criterion.benchmark_group("progress with idle peers");
    for (transport, count) in [("shm", 1), ("shm", 256), ("tcp", 1), ("tcp", 256)] {
        let peers = IdlePeers::connect(transport, count)?;
        let id = BenchmarkId::new(transport, count);
        group.bench_function(id, |bencher| bencher.iter(|| peers.worker().progress()));
    }
    Ok(())
}

fn to_itself(context: &Context, transport: &str) -> Result<(Interface, Endpoint)> {
    let interface = context.worker()?.open_interface(transport)?;
    let endpoint = interface.connect(interface.address())?;
    endpoint.wait_connected(PATIENCE).map(|()| (interface, endpoint))
}

fn messages(criterion: &mut Criterion) -> Result<()> {
    let mut group = criterion.benchmark_group("send and deliver");
    for (transport, len) in [("self", 0), ("shm", 0), ("shm", 56), ("shm", 8192)] {
        let (interface, endpoint) = to_itself(&Context::from_env()?, transport)?;
        let latest = Rc::new(Cell::new(0));
        let seen = latest.clone();
        interface.set_handler(0, move |message| seen.set(message.header()));
        let (worker, payload) = (interface.worker(), vec![1; len]);
        let send = |number| match len {
            ..64 => endpoint.am_short(0, number, &payload),
            _ => endpoint.am_bcopy(0, number, &[(&payload).into()]),
        };
        group.bench_function(BenchmarkId::new(transport, len + 8), |bencher| {
            bencher.iter(|| {
                let number = latest.get() + 1;
                worker.retry(PATIENCE, || send(number)).unwrap();
                worker.wait_until(PATIENCE, || latest.get() == number).unwrap();
            });
        });
    }
    Ok(())
}

fn mapped_memory(criterion: &mut Criterion) -> Result<()> {
    let context = Context::from_env()?;
    let (interface, endpoint) = to_itself(&context, "shm")?;
    let region = context.expose(context.allocate(1 << 20)?, Access::ALL)?;
    let key = region.key();
    interface.worker().retry(PATIENCE, || endpoint.map(&key))?;

    let mut group = criterion.benchmark_group("mapped memory");
    let add = || endpoint.atomic_post(AtomicOp::Add(1), Width::U64, &key, 0).unwrap();
    group.bench_function("atomic add", |bencher| bencher.iter(add));
    let packed = key.to_bytes();
    group
        .bench_function("unpack a key", |it| it.iter(|| RemoteKey::from_bytes(black_box(&packed))));
    for len in [8_usize, 4096, 1 << 20] {
        let (source, mut arrived) = (vec![len.ilog2() as u8; len], vec![0; len]);
        let put = || endpoint.put_bcopy(&[(&source).into()], &key, 0);
        put().and_then(|()| region.read(0, &mut arrived))?;
        assert!(arrived == source, "the put is damaged");
        group.throughput(Throughput::Bytes(len as u64));
        group.bench_function(BenchmarkId::new("put", len), |it| it.iter(|| put().unwrap()));
    }
    Ok(())
}

fn matching(criterion: &mut Criterion) -> Result<()> {
    let mut group = criterion.benchmark_group("tag matching");
    group.sample_size(10);
    for depth in [10, 1000, 100_000] {
        let mut matching = Matching::new(depth)?;
        group.throughput(Throughput::Elements(depth as u64));
        for (name, queue) in [("posted", Queue::Posted), ("unexpected", Queue::Unexpected)] {
            let id = BenchmarkId::new(name, depth);
            group.bench_function(id, |it| it.iter(|| matching.fill_and_match(queue).unwrap()));
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_millis(700))
        .nresamples(10_000)
        .configure_from_args();
    for group in [progress, messages, mapped_memory, matching] {
        group(&mut criterion)?;
    }
    criterion.final_summary();
    Ok(())
}
