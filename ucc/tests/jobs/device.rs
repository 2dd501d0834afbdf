//! Collectives on device memory. With CUDA, those of one host run on the GPU, and all else is staged.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use rucx_testkit::{Log, group, patience, pattern};
use rucx_ucc::{
    Builder, Communicator, Context, DataType, Error, InPlace, ReduceOp, Span, Status, View,
    ViewMut, ranks_to_blame,
};
use rucx_ucp::device::{self, Device, DeviceBuffer};

use crate::failure::with_child;
use crate::reference::{COLLECTIVES, Case, Collective, Memory, check_every_collective};
use crate::{A_HOST_EACH, ONE_HOST, context, each, join};

fn context_with_device(transports: &str) -> Context {
    let context = context(transports);
    context.set_device(device::for_tests()).unwrap();
    context
}

pub(crate) fn ranks(size: usize, transports: &str) -> Vec<Communicator> {
    let builder = Builder::new(&context_with_device(transports)).devices([0]);
    builder.all_in_process(size, patience()).unwrap()
}

pub(crate) fn upload(communicator: &Communicator, bytes: &[u8]) -> DeviceBuffer {
    DeviceBuffer::from_slice(communicator.context().device().unwrap(), 0, bytes).unwrap()
}

fn has_kernels(device: &Arc<dyn Device>) -> bool {
    device.name() == "cuda"
        && !std::env::var("CUDA_STAND_IN").is_ok_and(|it| it.contains("no-kernels"))
}

#[test]
fn buffers_on_a_device_are_never_touched() {
    for (size, transports) in [(1, ONE_HOST), (3, ONE_HOST), (3, A_HOST_EACH)] {
        each(ranks(size, transports), |communicator| {
            assert_eq!(communicator.device(), Some(0));
            check_every_collective(&communicator, Memory::Device, &[0, 3, 40_001]);
            crate::messages::check_on_device(&communicator);
        });
    }
}

#[test]
fn a_device_buffer_is_an_operand() {
    each(ranks(2, ONE_HOST), |communicator| {
        let bytes = |byte| upload(&communicator, &[byte; 64]);
        let (result, sums) =
            communicator.all_reduce(InPlace, bytes(3), ReduceOp::Sum).start().wait(patience());
        assert!(result.is_ok() && sums.to_vec().unwrap() == [6; 64]);
    });
}

#[test]
fn a_dropped_receive_into_a_device_buffer_loses_no_message() {
    for transports in [ONE_HOST, A_HOST_EACH] {
        let ranks = ranks(2, transports);
        // The drop comes before the message, in the middle of it, or after it.
        let pauses = [0, 100, 1000].map(Duration::from_micros).into_iter().chain([patience()]);
        for (pause, len) in pauses.flat_map(|pause| [64, 3 << 20].map(|len| (pause, len))) {
            for is_next_on_device in [false, true] {
                check_dropped_receive(&ranks, pause, len, is_next_on_device);
            }
        }
    }
}

fn check_dropped_receive(ranks: &[Communicator], pause: Duration, len: usize, on_device: bool) {
    let [sender, receiver] = ranks else { panic!("it takes two ranks") };
    let (message, zeros) = (pattern::bytes(7, len), || upload(receiver, &vec![0; len]));
    for tag in [None, Some(5)] {
        let send = match tag {
            None => sender.send(message.clone(), 1).start(),
            Some(tag) => sender.send_tagged(message.clone(), 1, tag).start(),
        };
        match tag {
            None => _ = receiver.recv(zeros(), 0).start().test_until(pause),
            Some(tag) => _ = receiver.recv_tagged(zeros(), Some(0), tag).start().test_until(pause),
        }
        let (mut device, mut host) = (zeros(), vec![0; len]);
        let next = if on_device { device.span_mut() } else { (&mut host).into() };
        let next = ViewMut::new(next, DataType::U8);
        match tag {
            None => receiver.recv(next, 0).wait(patience()).unwrap(),
            Some(tag) => _ = receiver.recv_tagged(next, Some(0), tag).wait(patience()).unwrap(),
        }
        assert!(message == if on_device { device.to_vec().unwrap() } else { host });
        send.finish(patience()).unwrap();
    }
}

#[test]
fn processes_read_each_others_device_memory_unless_one_has_host_memory() {
    group(3, (), |mut member, ()| {
        let (log, communicator) =
            (Log::install(), join(&mut member, &context_with_device(ONE_HOST)));
        let on_gpu = |memory| {
            check_every_collective(&communicator, memory, &[5003]);
            let events = log.take_events().into_iter();
            events.filter(|event| event.text == "a collective has run on the GPU").count()
        };
        let is_able = has_kernels(communicator.context().device().unwrap());
        assert_eq!(on_gpu(Memory::Device), if is_able { 2 * COLLECTIVES.len() } else { 0 });
        assert_eq!(on_gpu(Memory::DeviceAndHeap), 0);
        member.barrier();
    });
}

/// The ranks with host memory run these whole, and the others in three chunks or more.
#[test]
fn chunks_of_device_memory_fit_the_rounds_of_ranks_with_host_memory() {
    for (size, transports, len) in
        [(2, ONE_HOST, 2_300_000), (3, ONE_HOST, 2_300_000), (3, A_HOST_EACH, 8_500_000)]
    {
        each(ranks(size, transports), |communicator| {
            for (turn, collective) in COLLECTIVES.into_iter().enumerate() {
                let is_whole = turn < 2 || collective == Collective::Broadcast;
                let count = len / 8 / if is_whole { 1 } else { size } + 1;
                let (data_type, memory) = (DataType::I64, Memory::DeviceAndHeap);
                let (root, in_place) = (turn, (turn + size) % 2 == 0);
                Case { data_type, memory, root, in_place, ..Case::new(collective, count) }
                    .check(&communicator);
            }
        });
    }
}

#[test]
fn one_buffer_may_be_on_the_device_and_the_other_on_the_host() {
    const BLOCK: usize = 700_001;
    for transports in [ONE_HOST, A_HOST_EACH] {
        each(ranks(2, transports), |communicator| {
            let (mine, mut on_host) =
                (pattern::bytes(communicator.rank() as u64, BLOCK), vec![0; 2 * BLOCK]);
            let (input, mut output) =
                (upload(&communicator, &mine), upload(&communicator, &on_host));
            for (from, to) in
                [(input.span(), (&mut on_host).into()), ((&mine).into(), output.span_mut())]
            {
                let (from, to) = (View::new(from, DataType::U8), ViewMut::new(to, DataType::U8));
                communicator.all_gather(from, to).wait(patience()).unwrap();
            }
            let expected = [0, 1].map(|rank| pattern::bytes(rank, BLOCK)).concat();
            assert!(on_host == expected && output.to_vec().unwrap() == expected);
        });
    }
}

/// Random bits, among which are many zeros, infinities, NaNs and subnormal numbers of every type.
fn awkward_numbers(seed: u64, len: usize) -> Vec<u8> {
    let (mut rng, special) =
        (rucx_testkit::Rng::with_seed(seed), [0, 0x8000, 0x7c00, 0x7f80, 0x7ff0, 0xffff]);
    let mut halves = vec![0_u16; len.div_ceil(2)];
    for run in halves.chunks_mut(4) {
        match rng.u8(..4) {
            0 => *run.last_mut().unwrap() = special[rng.usize(..special.len())],
            // Of a like size, so that sums are rounded.
            1 => run.fill_with(|| 0x3f00 | rng.u16(..) & 0x80ff),
            _ => run.fill_with(|| rng.u16(..)),
        }
    }
    halves.into_iter().flat_map(u16::to_le_bytes).take(len).collect()
}

#[test]
fn a_device_gives_the_same_bits_as_the_host_at_any_alignment() {
    for transports in [ONE_HOST, A_HOST_EACH] {
        each(ranks(3, transports), |communicator| {
            for (turn, (data_type, op)) in crate::reference::reductions().enumerate() {
                let (rank, len) = (communicator.rank(), 6007 * data_type.bytes());
                let numbers = awkward_numbers((3 * turn + rank) as u64, len);
                let reduce = |input: Span<'_>, output: rucx_ucc::SpanMut<'_>| {
                    let (input, output) =
                        (View::new(input, data_type), ViewMut::new(output, data_type));
                    communicator.all_reduce(input, output, op).wait(patience()).unwrap();
                };
                let mut expected = vec![0; len];
                reduce((&numbers).into(), (&mut expected).into());

                let [before, skipped] = [turn + rank, turn / 2].map(|it| [0, 0, 1, 4, 6][it % 5]);
                let input = upload(&communicator, &[&vec![0; before], &numbers[..]].concat());
                let mut output = upload(&communicator, &vec![7; skipped + len + 1]);
                reduce(
                    input.span().slice(before, len).unwrap(),
                    output.span_mut().slice(skipped, len).unwrap(),
                );
                let expected = [&vec![7; skipped], &expected[..], &[7]].concat();
                assert!(output.to_vec().unwrap() == expected, "{op} of {data_type}");
            }
        });
    }
}

/// Frees its buffer as soon as a collective has failed. `between` follows each that has succeeded.
fn reduce_until_failure(communicator: &Communicator, mut between: impl FnMut()) -> Error {
    let (ones, sums) = (vec![1; 1 << 18], vec![communicator.size() as u8; 1 << 18]);
    loop {
        let mut buffer = upload(communicator, &ones);
        let view = ViewMut::new(buffer.span_mut(), DataType::U8);
        match communicator.all_reduce(InPlace, view, ReduceOp::Sum).wait(patience()) {
            Ok(()) => assert!(buffer.to_vec().unwrap() == sums),
            Err(error) => return error,
        }
        between();
    }
}

#[test]
fn a_rank_that_dies_amid_collectives_on_a_device_is_named_and_the_rest_go_on() {
    let (survivors, mut child) = with_child(2, ONE_HOST, |mut parent, communicator| {
        communicator.context().set_device(device::for_tests()).unwrap();
        reduce_until_failure(&communicator, || parent.send(&()));
    });
    survivors[0].context().set_device(device::for_tests()).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            each(survivors, |communicator| {
                let error = reduce_until_failure(&communicator, || {});
                assert_eq!(ranks_to_blame(&error), [2], "{error}");
                let smaller = communicator.shrink(&[], patience()).unwrap();
                Case { memory: Memory::Device, ..Case::new(Collective::AllReduce, 20_000) }
                    .check(&smaller);
            });
        });
        (0..3).for_each(|_| child.recv::<()>());
        child.kill();
    });
}

/// A kernel that read the freed memory would break the GPU for the later rounds.
#[test]
fn a_thread_may_free_its_device_memory_as_soon_as_it_has_aborted() {
    let _watchdog = rucx_testkit::watchdog();
    for round in 0..12 {
        let ranks = ranks(3, ONE_HOST);
        let (done, first) = std::sync::mpsc::channel();
        thread::scope(|scope| {
            for communicator in &ranks {
                let done = done.clone();
                scope.spawn(move || {
                    let error = reduce_until_failure(communicator, || done.send(()).unwrap());
                    assert!(
                        matches!(error.status(), Status::Canceled | Status::ConnectionReset),
                        "{error}"
                    );
                    assert_eq!(ranks_to_blame(&error), [1]);
                });
            }
            first.recv_timeout(patience()).unwrap();
            thread::sleep(std::time::Duration::from_micros(20) * (1 << round));
            ranks[1].abort();
        });
    }
}
