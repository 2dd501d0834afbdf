//! What only CUDA has: streams, and memory without an IPC handle. Each rank is a process whose
//! streams all share one hardware queue.
//!
//! The stand-in driver runs a stream only while a thread waits for it, so the tests do that first.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use std::{ptr, thread};

use rucx_sys::cuda as sys;
use rucx_testkit::{Log, Member, Process, patience, skip, until, watchdog};
use rucx_ucc::{
    Builder, Communicator, Config, Context, DataType, ErrorClass, Group, InPlace, MemoryKind,
    Operation, ReduceOp, Span, SpanMut, Status, UniqueId, View, ViewMut, ranks_to_blame,
};
use rucx_ucp::device::{Cuda, Device, Export};

const ONE_HOST: &str = "shm,self";
const A_HOST_EACH: &str = "tcp,self";

macro_rules! require_gpu {
    () => {
        if let Err(error) = Cuda::new() {
            skip!(hardware: error, "an NVIDIA GPU, or the stand-in driver");
        }
    };
}

macro_rules! require_kernels {
    () => {
        require_gpu!();
        if !has_kernels() {
            skip!(hardware: "the driver refuses every kernel", "one that compiles PTX");
        }
    };
}

fn has_kernels() -> bool {
    !std::env::var("CUDA_STAND_IN").is_ok_and(|words| words.contains("no-kernels"))
}

/// How often this process has called `function`, if the driver is the stand-in.
fn calls(function: &CStr) -> Option<u64> {
    use rucx_testkit::libc::{RTLD_LAZY, c_char, dlopen, dlsym};
    // SAFETY: the names are C strings, and the stand-in's function has this type.
    unsafe {
        let driver = dlopen(c"libcuda.so.1".as_ptr(), RTLD_LAZY);
        let count: Option<unsafe extern "C" fn(*const c_char) -> u64> =
            std::mem::transmute(dlsym(driver, c"rucx_stand_in_calls".as_ptr()));
        count.map(|count| count(function.as_ptr()))
    }
}

/// A process with a current context, a stream and a communicator, but no `set_device`.
struct Rank {
    communicator: Communicator,
    member: Member,
    stream: sys::CUstream,
    log: Log,
}

fn run(size: usize, transports: &str, role: impl Fn(&mut Rank) + Copy) {
    run_in(Process::new(), size, transports, role);
}

fn run_in(process: Process, size: usize, transports: &str, role: impl Fn(&mut Rank) + Copy) {
    let process = process.env("CUDA_DEVICE_MAX_CONNECTIONS", "1");
    Process::group(
        &vec![process; size],
        transports.to_owned(),
        move |mut member, transports: String| {
            let (_watchdog, log) = (watchdog(), Log::install());
            let config = Config::default().with("TLS", transports).unwrap();
            let context = Context::new(config.with("NET_DEVICES", "lo").unwrap()).unwrap();
            let id = (member.rank == 0).then(|| UniqueId::create(context.config()).unwrap());
            let ids = member.all_gather(&id.map(|id| id.to_bytes().to_vec()));
            let id = UniqueId::from_bytes(ids[0].as_ref().unwrap()).unwrap();
            let communicator =
                Builder::new(&context).join(&id, member.rank, member.size, patience()).unwrap();
            let gpu = sys::Context::retain(0).unwrap();
            // SAFETY: the context is retained until the process ends.
            unsafe { sys::cuCtxPushCurrent_v2(gpu.raw()) }.unwrap();
            std::mem::forget(gpu);
            role(&mut Rank { communicator, member, stream: new_stream(), log });
        },
    );
}

fn new_stream() -> sys::CUstream {
    let mut stream = ptr::null_mut();
    // SAFETY: the result goes to a writable variable.
    unsafe { sys::cuStreamCreate(&mut stream, sys::CU_STREAM_NON_BLOCKING) }.unwrap();
    stream
}

/// Bytes on the GPU that last as long as the process.
#[derive(Clone, Copy)]
struct Buffer {
    start: u64,
    len: usize,
}

impl Buffer {
    fn span_mut(self) -> SpanMut<'static> {
        let start = ptr::without_provenance_mut(self.start as usize);
        // SAFETY: the memory is never freed, and only the GPU touches it.
        unsafe { SpanMut::from_raw_parts(start, self.len, MemoryKind::Device(0)) }
    }

    fn span(self) -> Span<'static> {
        self.span_mut().as_span()
    }

    fn input(self) -> View<'static> {
        View::new(self.span(), DataType::U8)
    }

    fn output(self) -> ViewMut<'static> {
        ViewMut::new(self.span_mut(), DataType::U8)
    }

    /// It waits for no stream.
    fn read(self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        // SAFETY: both have this length.
        unsafe {
            sys::cuMemcpy(bytes.as_mut_ptr().expose_provenance() as u64, self.start, self.len)
        }
        .unwrap();
        bytes
    }

    /// Any stream sees the bytes afterwards.
    fn write(self, bytes: &[u8]) {
        assert_eq!(bytes.len(), self.len);
        // SAFETY: both have this length.
        unsafe {
            sys::cuMemcpy(self.start, bytes.as_ptr().expose_provenance() as u64, self.len).unwrap();
            sys::cuStreamSynchronize(ptr::null_mut()).unwrap();
        }
    }

    fn is_all(self, byte: u8) -> bool {
        self.read() == vec![byte; self.len]
    }
}

impl Rank {
    fn number(&self) -> u8 {
        self.communicator.rank() as u8
    }

    /// Memory from a pool has no IPC handle.
    fn allocate(&self, len: usize, is_pooled: bool) -> Buffer {
        let mut start = 0;
        // SAFETY: the result goes to a writable variable.
        unsafe {
            match is_pooled {
                true => sys::cuMemAllocAsync(&mut start, len, self.stream).unwrap(),
                false => sys::cuMemAlloc_v2(&mut start, len).unwrap(),
            }
        }
        let buffer = Buffer { start, len };
        // The driver loads its own kernels on first use, which waits for every stream.
        self.fill(buffer, 0xee);
        self.copy(Buffer { len: len / 2, ..buffer }, Buffer { start: start + len as u64 / 2, len });
        self.synchronize();
        buffer
    }

    fn fill(&self, buffer: Buffer, byte: u8) {
        // SAFETY: the buffer is never freed.
        unsafe { sys::cuMemsetD8Async(buffer.start, byte, buffer.len, self.stream) }.unwrap();
    }

    fn copy(&self, to: Buffer, from: Buffer) {
        // SAFETY: the buffers are never freed.
        unsafe { sys::cuMemcpyAsync(to.start, from.start, to.len, self.stream) }.unwrap();
    }

    /// Stops the stream here until the result is called.
    fn hold(&self) -> impl Fn() + use<> {
        let mut word = ptr::null_mut();
        // SAFETY: the word is pinned, aligned and never freed.
        let word = unsafe {
            sys::cuMemHostAlloc(&mut word, 4, 0).unwrap();
            word.cast::<u32>().write(0);
            sys::cuStreamWaitValue32_v2(self.stream, word.expose_provenance() as u64, 1, 0)
                .unwrap();
            AtomicU32::from_ptr(word.cast())
        };
        || word.store(1, SeqCst)
    }

    fn synchronize(&self) {
        // SAFETY: the stream is never destroyed.
        unsafe { sys::cuStreamSynchronize(self.stream) }.unwrap();
    }

    fn on_stream<'c, B, R>(&self, operation: Operation<'c, B, R>) -> Operation<'c, B, R> {
        // SAFETY: the stream is never destroyed.
        unsafe { operation.on_stream(self.stream) }
    }

    /// The first operation on a stream may wait for the GPU.
    fn warm_up(&self) {
        Cuda::ON_DEMAND.prepare(self.allocate(16, false).span().as_ptr()).unwrap();
        self.barrier_on_stream(&self.communicator);
    }

    fn duplicate(&self) -> Communicator {
        self.communicator.split(Some(0), 0, patience()).unwrap().unwrap()
    }

    fn barrier_on_stream(&self, communicator: &Communicator) {
        let request = self.on_stream(communicator.barrier()).start();
        self.synchronize();
        request.wait(patience()).unwrap();
    }

    /// The collectives that have gone by IPC since the last call.
    fn runs_on_gpu(&self) -> usize {
        let events = self.log.take_events().into_iter();
        events.filter(|event| event.text == "a collective has run on the GPU").count()
    }
}

/// Bytes that differ between ranks, and between any two chunks of a bounce buffer.
fn pattern(rank: usize, len: usize) -> Vec<u8> {
    let period = Vec::from_iter((0..251).map(|at| (at * (2 * rank + 1) + rank) as u8));
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}

/// Every even collective on three ranks, of which those in `pooled` have memory with no IPC handle.
fn check_collectives(rank: &Rank, block: usize, pooled: &[usize]) {
    const ROOT: usize = 1;
    let (c, me) = (&rank.communicator, rank.member.rank);
    let [input, output] = [(); 2].map(|()| rank.allocate(3 * block, pooled.contains(&me)));
    let part = |buffer: Buffer, index: usize| Buffer {
        start: buffer.start + (index * block) as u64,
        len: block,
    };
    let inputs = [0, 1, 2].map(|rank| pattern(rank, 3 * block));
    let block_of = |rank: usize, index: usize| &inputs[rank][index * block..][..block];
    let sums: [u8; 251] = std::array::from_fn(|at| {
        inputs.iter().fold(0_u8, |sum, input| sum.wrapping_add(input[at]))
    });
    let sums = sums.repeat((3 * block).div_ceil(sums.len()));
    let sum_of = |index: usize| &sums[index * block..][..block];
    let check = |name: &str, run: &dyn Fn() -> rucx_ucc::Result<()>, at: Buffer, is: &[u8]| {
        input.write(&inputs[me]);
        rank.fill(output, 0xee);
        rank.synchronize();
        run().unwrap();
        assert!(at.read() == is, "{name}, {block} B, pooled on {pooled:?}");
        assert_eq!(rank.runs_on_gpu(), usize::from(has_kernels()), "{name}");
    };

    let (sum, first) = (ReduceOp::Sum, part(output, 0));
    let all_reduce = || c.all_reduce(input.input(), output.output(), sum).wait(patience());
    check("all-reduce", &all_reduce, output, &sums[..3 * block]);
    let in_place = || c.all_reduce(InPlace, input.output(), sum).wait(patience());
    check("all-reduce in place", &in_place, input, &sums[..3 * block]);
    let in_place = || c.reduce_scatter(InPlace, input.output(), sum).wait(patience());
    check("reduce-scatter in place", &in_place, part(input, me), sum_of(me));
    let reduce = || c.reduce(part(input, 0).input(), first.output(), sum, ROOT).wait(patience());
    let untouched = vec![0xee; block];
    check("reduce", &reduce, first, if me == ROOT { sum_of(0) } else { &untouched });
    let broadcast = || c.broadcast(InPlace, input.output(), ROOT).wait(patience());
    check("broadcast", &broadcast, input, &inputs[ROOT]);
    let in_place = || c.all_gather(InPlace, input.output()).wait(patience());
    check("all-gather in place", &in_place, input, &[0, 1, 2].map(|it| block_of(it, it)).concat());
    let gather = || c.gather(part(input, 0).input(), output.output(), ROOT).wait(patience());
    let gathered =
        [0, 1, 2].map(|it| if me == ROOT { block_of(it, 0) } else { &untouched }).concat();
    check("gather", &gather, output, &gathered);
    let scatter = || c.scatter(input.input(), first.output(), ROOT).wait(patience());
    check("scatter", &scatter, first, block_of(ROOT, me));
    let all_to_all = || c.all_to_all(input.input(), output.output()).wait(patience());
    check("all-to-all", &all_to_all, output, &[0, 1, 2].map(|it| block_of(it, me)).concat());
}

#[test]
fn device_memory_without_a_handle_goes_through_a_bounce_buffer() {
    require_gpu!();
    run(3, ONE_HOST, |rank| {
        for pooled in [&[][..], &[0], &[1], &[0, 1, 2]] {
            check_collectives(rank, 100_001, pooled);
        }
        // Three such blocks exceed the bounce buffer.
        if has_kernels() {
            check_collectives(rank, 11_200_003, &[1, 2]);
        }
    });
}

#[test]
fn a_collective_on_a_device_stream_follows_earlier_work_and_precedes_later_work() {
    require_kernels!();
    for transports in [ONE_HOST, A_HOST_EACH] {
        run(2, transports, |rank| {
            rank.warm_up();
            for (len, is_pooled) in [(100, false), (100_000, false), (4_500_000, true)] {
                let [input, sum, seen] = [(); 3].map(|()| rank.allocate(len, is_pooled));
                let release = rank.hold();
                rank.fill(input, rank.number() + 1);
                let communicator = &rank.communicator;
                let first = rank
                    .on_stream(communicator.all_reduce(input.input(), sum.output(), ReduceOp::Sum))
                    .start();
                rank.copy(seen, sum);
                let second = rank
                    .on_stream(communicator.all_reduce(InPlace, seen.output(), ReduceOp::Product))
                    .start();
                rank.copy(input, seen);
                rank.member.barrier();
                assert!(!first.test_until(Duration::from_millis(20)));
                release();
                rank.synchronize();
                assert!(sum.is_all(3) && input.is_all(9));
                first.wait(patience()).0.and(second.wait(patience()).0).unwrap();
            }
        });
    }
}

#[test]
fn tagged_messages_and_uneven_collectives_keep_their_place_in_a_device_stream() {
    require_kernels!();
    for transports in [ONE_HOST, A_HOST_EACH] {
        run(2, transports, |rank| {
            rank.warm_up();
            for len in [100, 200_000] {
                let (c, counts) = (&rank.communicator, [len, len + 1]);
                let (mine, all) =
                    (rank.allocate(counts[c.rank()], false), rank.allocate(2 * len + 1, false));
                rank.fill(mine, rank.number() + 1);
                // The message is one byte shorter than its receive.
                let (send, receive) = match c.rank() {
                    0 => (Some(rank.on_stream(c.send_tagged(mine.input(), 1, 5)).start()), None),
                    _ => {
                        (None, Some(rank.on_stream(c.recv_tagged(mine.output(), None, 5)).start()))
                    }
                };
                let gather =
                    rank.on_stream(c.all_gather_v(mine.input(), all.output(), &counts)).start();
                rank.synchronize();
                assert!(all.read() == [vec![1; 2 * len], vec![2]].concat());
                gather.finish(patience()).unwrap();
                assert!(send.is_none_or(|send| send.finish(patience()).is_ok()));
                assert!(
                    receive.is_none_or(|receive| receive.finish(patience()).unwrap().count == len)
                );
            }
        });
    }
}

#[test]
fn a_collective_on_a_device_stream_goes_by_ipc() {
    require_kernels!();
    run(2, ONE_HOST, |rank| {
        let [buffer, spare] = [(); 2].map(|()| rank.allocate(1 << 20, false));
        rank.warm_up();
        // The stand-in opens no handle while a kernel runs, so this keeps one in the cache.
        let [_open, unused] = [buffer, spare].map(|buffer| {
            let export = Cuda::ON_DEMAND.export(buffer.span().as_ptr()).unwrap();
            let theirs =
                rank.member.all_gather(&export.to_bytes().to_vec()).remove(1 - rank.member.rank);
            // SAFETY: the other rank keeps its memory.
            unsafe { Cuda::ON_DEMAND.import(&Export::from_bytes(theirs.try_into().unwrap()), 0) }
                .unwrap()
        });
        // Rank 0 closes this handle while its kernel waits for rank 1, which must hold up no import.
        drop(unused);
        thread::sleep(Duration::from_millis(1700) * rank.number().into());
        rank.fill(buffer, rank.number() + 1);
        let sum = || {
            rank.on_stream(rank.communicator.all_reduce(InPlace, buffer.output(), ReduceOp::Sum))
        };
        let requests = [(); 5].map(|()| sum().start());
        rank.synchronize();
        requests.into_iter().for_each(|request| request.wait(patience()).0.unwrap());
        assert!(buffer.is_all(48));
        assert_eq!(rank.runs_on_gpu(), 5);
        rank.member.barrier();
    });
}

#[test]
fn a_bounce_buffer_serves_a_device_stream_until_the_communicator_is_suspended() {
    require_kernels!();
    run(2, ONE_HOST, |rank| {
        rank.warm_up();
        let (communicator, buffer) = (&rank.communicator, rank.allocate(100_000, true));
        let [allocated, freed] = [c"cuMemAlloc_v2", c"cuMemFree_v2"].map(calls);
        rank.fill(buffer, rank.number() + 1);
        let sum = || communicator.all_reduce(InPlace, buffer.output(), ReduceOp::Sum);
        let requests = [(); 2].map(|()| rank.on_stream(sum()).start());
        rank.synchronize();
        requests.into_iter().for_each(|request| request.wait(patience()).0.unwrap());
        sum().wait(patience()).unwrap();
        assert!(buffer.is_all(12));
        // The stand-in opens no handle while a kernel runs, so it stages those on a stream.
        assert!(rank.runs_on_gpu() >= if allocated.is_some() { 1 } else { 3 });
        assert_eq!(calls(c"cuMemAlloc_v2"), allocated.map(|count| count + 1));
        communicator.suspend(patience()).unwrap();
        assert_eq!(calls(c"cuMemFree_v2"), freed.map(|count| count + 1));

        // The other way round there is one buffer too.
        communicator.resume(patience()).unwrap();
        sum().wait(patience()).unwrap();
        let request = rank.on_stream(sum()).start();
        rank.synchronize();
        request.wait(patience()).0.unwrap();
        assert!(buffer.is_all(48));
        assert_eq!(calls(c"cuMemAlloc_v2"), allocated.map(|count| count + 2));
    });
}

#[test]
fn a_collective_on_a_device_stream_ends_while_the_program_is_blocked_in_the_driver() {
    require_kernels!();
    run(2, ONE_HOST, |rank| {
        rank.warm_up();
        let [buffer, spare] = [(); 2].map(|()| rank.allocate(4 << 20, false));
        rank.fill(buffer, rank.number() + 1);
        // Rank 0 is in the driver before any handle can be opened.
        thread::sleep(Duration::from_millis(100) * rank.number().into());
        let request = rank
            .on_stream(rank.communicator.all_reduce(InPlace, buffer.output(), ReduceOp::Max))
            .start();
        // SAFETY: nothing uses it.
        unsafe { sys::cuMemFree_v2(spare.start) }.unwrap();
        rank.synchronize();
        assert!(buffer.is_all(2));
        request.wait(patience()).0.unwrap();
    });
}

#[test]
fn a_group_of_messages_and_collectives_has_one_place_in_a_device_stream() {
    const LEN: usize = 4_300_000;
    require_kernels!();
    for transports in [ONE_HOST, A_HOST_EACH] {
        run(2, transports, |rank| {
            rank.warm_up();
            let [sent, received, seen, varied] = [(); 4].map(|()| rank.allocate(LEN, false));
            let gathered = rank.allocate(2 * LEN, false);
            let (communicator, release) = (&rank.communicator, rank.hold());
            let (peer, ranges) = (1 - communicator.rank(), [0..10, 20..30]);
            rank.fill(sent, rank.number());
            let mut group = Group::new();
            group.add(communicator.send(sent.input(), peer));
            group.add(communicator.all_gather(sent.input(), gathered.output()));
            group.add(communicator.all_to_all_v(sent.input(), &ranges, varied.output(), &ranges));
            group.add(communicator.recv(received.output(), peer));
            // SAFETY: the stream is never destroyed.
            unsafe { group.on_stream(rank.stream) };
            let request = group.start();
            rank.copy(seen, received);
            release();
            rank.synchronize();
            request.wait(patience()).unwrap();
            assert!(seen.is_all(peer as u8));
            assert!(gathered.read() == [vec![0; LEN], vec![1; LEN]].concat());
            assert_eq!(varied.read()[..40], [[0; 10], [0xee; 10], [1; 10], [0xee; 10]].concat());
        });
    }
}

#[test]
fn operations_on_two_device_streams_run_in_the_order_of_issue() {
    require_kernels!();
    run(2, ONE_HOST, |rank| {
        rank.warm_up();
        let (buffer, other, release) = (rank.allocate(64, false), new_stream(), rank.hold());
        rank.fill(buffer, rank.number() + 2);
        let reduce = |op| rank.communicator.all_reduce(InPlace, buffer.output(), op);
        let first = rank.on_stream(reduce(ReduceOp::Sum)).start();
        // SAFETY: the stream is never destroyed.
        let second = unsafe { reduce(ReduceOp::Product).on_stream(other) }.start();
        release();
        // SAFETY: as above.
        unsafe { sys::cuStreamSynchronize(other) }.unwrap();
        assert!(buffer.is_all(25));
        first.wait(patience()).0.and(second.wait(patience()).0).unwrap();
    });
}

#[test]
fn an_abort_releases_a_device_stream_whether_or_not_it_has_got_to_the_operation() {
    require_kernels!();
    for is_held in [false, true] {
        let role = |rank: &mut Rank| {
            rank.warm_up();
            let is_held = rank.member.size == 3;
            if rank.number() == 0 {
                let [buffer, later] = [(); 2].map(|()| rank.allocate(100_000, false));
                let (communicator, release) = (&rank.communicator, rank.hold());
                let sum = || communicator.all_reduce(InPlace, buffer.output(), ReduceOp::Sum);
                let requests = [(); 3].map(|()| rank.on_stream(sum()).start());
                rank.fill(later, 5);
                if is_held {
                    communicator.abort();
                }
                release();
                thread::scope(|scope| {
                    scope.spawn(|| {
                        thread::sleep(Duration::from_millis(50));
                        communicator.abort();
                    });
                    rank.synchronize();
                });
                for request in requests {
                    assert_eq!(request.wait(patience()).0.unwrap_err().status(), Status::Canceled);
                }
                assert!(buffer.is_all(0xee) && later.is_all(5));
            }
            rank.member.barrier();
        };
        run(2 + usize::from(is_held), ONE_HOST, role);
    }
}

#[test]
fn a_rank_that_dies_releases_the_device_streams_of_the_others() {
    require_kernels!();
    run(2, ONE_HOST, |rank| {
        let buffer = rank.allocate(1 << 20, false);
        let step = || {
            let max = rank.communicator.all_reduce(InPlace, buffer.output(), ReduceOp::Max);
            let request = rank.on_stream(max).start();
            rank.synchronize();
            request.wait(patience()).0
        };
        step().unwrap();
        if rank.number() == 1 {
            thread::spawn(|| {
                thread::sleep(Duration::from_millis(30));
                // SAFETY: it ends the process, and runs nothing on the way.
                unsafe { rucx_testkit::libc::_exit(0) }
            });
        }
        let error = std::iter::repeat_with(step).find_map(Result::err).unwrap();
        assert_eq!(ranks_to_blame(&error), [1], "{error}");
        assert!(buffer.is_all(0xee));
    });
}

#[test]
fn a_deadline_ends_the_wait_for_a_device_stream_and_the_communicator_can_go() {
    require_kernels!();
    run(1, ONE_HOST, |rank| {
        rank.warm_up();
        let other = rank.duplicate();
        rank.barrier_on_stream(&other);
        let release = rank.hold();
        let error = rank.on_stream(other.barrier()).wait(Duration::from_millis(50)).unwrap_err();
        assert_eq!(error.status(), Status::TimedOut);
        drop(other);
        release();
        rank.synchronize();
    });
}

#[test]
fn what_cannot_be_ordered_on_a_device_stream_is_refused_and_harms_nothing() {
    require_gpu!();
    run(2, ONE_HOST, |rank| {
        let buffer = rank.allocate(64, false);
        let (communicator, peer) = (&rank.communicator, 1 - rank.member.rank);
        if !has_kernels() {
            let error = rank.on_stream(communicator.barrier()).wait(patience()).unwrap_err();
            assert_eq!(error.status(), Status::Unsupported);
            return communicator.barrier().wait(patience()).unwrap();
        }
        let mut group = Group::new();
        group.add(rank.on_stream(communicator.barrier()));
        // SAFETY: the stream is never destroyed.
        group.add(unsafe { communicator.barrier().on_stream(new_stream()) });
        assert_eq!(
            ErrorClass::of(&group.wait(patience()).unwrap_err()),
            ErrorClass::InvalidArgument
        );

        let on_host = vec![0_u8; 64].leak();
        // SAFETY: the claim is refused before anything is touched.
        let false_claim =
            unsafe { Span::from_raw_parts(on_host.as_ptr(), 64, MemoryKind::Device(0)) };
        let send = communicator.send(View::new(false_claim, DataType::U8), peer);
        let error = rank.on_stream(send).wait(patience()).unwrap_err();
        assert_eq!(ErrorClass::of(&error), ErrorClass::InvalidArgument);

        let unordered = (peer == 1).then(|| communicator.recv(buffer.output(), peer).start());
        if unordered.is_some() {
            let error = rank.on_stream(communicator.barrier()).wait(patience()).unwrap_err();
            assert_eq!(ErrorClass::of(&error), ErrorClass::InvalidUsage);
        }
        rank.member.barrier();
        match unordered {
            Some(request) => until("the receive has ended", || request.test()),
            None => communicator.send(&[1_u8; 64], peer).wait(patience()).unwrap(),
        }
        rank.warm_up();
    });
}

#[test]
fn a_fault_earlier_in_a_device_stream_fails_the_operation_on_every_rank() {
    require_kernels!();
    // Without `abort`, the stand-in lives on after a fault.
    run_in(Process::new().env("CUDA_STAND_IN", "gpus=1"), 2, ONE_HOST, |rank| {
        let context = Arc::new(sys::Context::retain(0).unwrap());
        let module = sys::Module::load(&context, include_str!("../src/device/cuda/jobs.ptx"));
        let kernel = module.unwrap().kernel(c"rucx_serve").unwrap();
        rank.warm_up();
        rank.member.barrier();
        if rank.number() == 0 {
            let (release, null) = (rank.hold(), 0_u64);
            let shape = sys::Launch { grid: [1; 3], threads: 512, shared_bytes: 0 };
            // SAFETY: it reads address zero, which breaks only this process's context.
            unsafe { kernel.launch(shape, rank.stream, &[(&raw const null).cast(); 2]) }.unwrap();
            let request = rank.on_stream(rank.communicator.barrier()).start();
            release();
            let error = request.wait(patience()).unwrap_err();
            assert_eq!(ErrorClass::of(&error), ErrorClass::Device, "{error}");
        } else {
            let error = rank.communicator.barrier().wait(patience()).unwrap_err();
            assert_ne!(error.status(), Status::TimedOut, "{error}");
        }
        rank.member.barrier();
    });
}

#[test]
fn dropping_a_communicator_frees_nothing_while_another_is_on_a_device_stream() {
    require_kernels!();
    run(2, ONE_HOST, |rank| {
        rank.warm_up();
        let (first, buffer) = (rank.duplicate(), rank.allocate(100, false));
        // The first takes staging memory, and the second a bounce buffer.
        for buffer in [buffer, rank.allocate(100_000, true)] {
            first.all_reduce(InPlace, buffer.output(), ReduceOp::Max).wait(patience()).unwrap();
        }
        rank.barrier_on_stream(&first);
        rank.member.barrier();
        let frees = || [c"cuMemFreeHost", c"cuMemHostUnregister", c"cuMemFree_v2"].map(calls);
        let (before, release) = (frees(), rank.hold());
        let request = rank.on_stream(rank.communicator.barrier()).start();
        first.abort();
        drop(first);
        assert_eq!(frees(), before);
        release();
        rank.synchronize();
        request.wait(patience()).unwrap();

        // The next communicator takes over the job buffer, and frees the staging memory.
        let (second, registered) = (rank.duplicate(), calls(c"cuMemHostRegister_v2"));
        rank.barrier_on_stream(&second);
        assert_eq!(calls(c"cuMemHostRegister_v2"), registered);
        second.all_reduce(InPlace, buffer.output(), ReduceOp::Max).wait(patience()).unwrap();
        assert!(before[0].is_none() || frees()[0] > before[0]);
        rank.member.barrier();
    });
}

#[test]
fn a_communicator_can_be_dropped_after_a_reset_of_its_device_and_a_new_one_works() {
    require_kernels!();
    run(2, ONE_HOST, |rank| {
        let mut old = None;
        for _ in 0..2 {
            let (communicator, buffer) = (rank.duplicate(), rank.allocate(100_000, false));
            rank.fill(buffer, rank.number() + 1);
            rank.barrier_on_stream(&communicator);
            communicator
                .all_reduce(InPlace, buffer.output(), ReduceOp::Sum)
                .wait(patience())
                .unwrap();
            drop(old.replace(communicator));
            assert!(buffer.is_all(3));
            rank.member.barrier();
            // SAFETY: nothing from before is used again, and the context is retained for good.
            unsafe {
                sys::cuCtxPopCurrent_v2(&mut ptr::null_mut()).unwrap();
                sys::cuDevicePrimaryCtxReset_v2(0).unwrap();
                let gpu = Box::leak(Box::new(sys::Context::retain(0).unwrap()));
                sys::cuCtxPushCurrent_v2(gpu.raw()).unwrap();
            }
            rank.stream = new_stream();
            rank.member.barrier();
        }
        let old = old.unwrap();
        let error = rank.on_stream(old.barrier()).wait(patience()).unwrap_err();
        assert!(error.to_string().contains("was reset"), "{error}");
    });
}

#[test]
fn communicators_of_one_worker_do_not_mix_operations_on_and_off_a_device_stream() {
    require_kernels!();
    run(2, ONE_HOST, |rank| {
        rank.warm_up();
        let (other, buffer) = (rank.duplicate(), rank.allocate(64, false));
        let max = || other.all_reduce(InPlace, buffer.output(), ReduceOp::Max);
        let is_refused = |result: rucx_ucc::Result<()>| {
            result.is_err_and(|error| ErrorClass::of(&error) == ErrorClass::InvalidUsage)
        };
        let release = rank.hold();
        let request = rank.on_stream(rank.communicator.barrier()).start();
        assert!(is_refused(max().wait(patience())));
        assert!(is_refused(max().start().wait(patience()).0));
        other.barrier().wait(patience()).unwrap();
        release();
        rank.synchronize();
        max().wait(patience()).unwrap();
        request.wait(patience()).unwrap();

        let early = (rank.number() == 0).then(|| max().start());
        if early.is_some() {
            assert!(is_refused(rank.on_stream(rank.communicator.barrier()).wait(patience())));
        }
        rank.member.barrier();
        early.unwrap_or_else(|| max().start()).wait(patience()).0.unwrap();

        let mut group = Group::new();
        group.add(rank.on_stream(other.barrier()));
        group.add(rank.on_stream(rank.communicator.barrier()));
        let request = group.start();
        rank.synchronize();
        request.wait(patience()).unwrap();
    });
}
