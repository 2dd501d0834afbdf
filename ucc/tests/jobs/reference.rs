//! Runs a collective on any kind of buffer, and compares the result with scalar code.

use rucx_testkit::patience;
use rucx_ucc::{
    Bool, Communicator, Complex, DataType, Element, InPlace, Input, Output, ReduceOp, Span, View,
    ViewMut, bf16, f16,
};
use rucx_ucp::device::DeviceBuffer;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Collective {
    AllReduce,
    Reduce,
    ReduceScatter,
    Broadcast,
    Gather,
    Scatter,
    AllGather,
    AllToAll,
}

use Collective::*;

pub(crate) const REDUCTIONS: [Collective; 3] = [AllReduce, Reduce, ReduceScatter];
pub(crate) const COLLECTIVES: [Collective; 8] =
    [AllReduce, Reduce, ReduceScatter, Broadcast, Gather, Scatter, AllGather, AllToAll];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Memory {
    Heap,
    Allocated,
    Registered,
    Device,
    /// Allocated on even ranks, and on the heap on odd ones.
    Mixed,
    /// On the device on even ranks, and on the heap on odd ones.
    DeviceAndHeap,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Case {
    pub(crate) collective: Collective,
    pub(crate) data_type: DataType,
    pub(crate) op: ReduceOp,
    pub(crate) count: usize,
    /// Taken modulo the number of ranks.
    pub(crate) root: usize,
    pub(crate) in_place: bool,
    pub(crate) memory: Memory,
}

trait Sample: Element {
    fn sample(noise: u64, op: ReduceOp) -> Self;
    fn reduce(values: impl ExactSizeIterator<Item = Self>, op: ReduceOp) -> Self;
    fn append_to(self, bytes: &mut Vec<u8>);
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Sample for $type {
            fn sample(noise: u64, op: ReduceOp) -> Self {
                // An even factor would soon make every product zero.
                noise as Self | Self::from(op == ReduceOp::Product)
            }

            fn reduce(values: impl ExactSizeIterator<Item = Self>, op: ReduceOp) -> Self {
                let divisor = if op == ReduceOp::Average { values.len() as i128 } else { 1 };
                let total = values.reduce(match op {
                    ReduceOp::Product => Self::wrapping_mul,
                    ReduceOp::Max | ReduceOp::Maximum => Self::max,
                    ReduceOp::Min | ReduceOp::Minimum => Self::min,
                    ReduceOp::BitAnd => |a, b| a & b,
                    ReduceOp::BitOr => |a, b| a | b,
                    ReduceOp::BitXor => |a, b| a ^ b,
                    _ => Self::wrapping_add,
                });
                (i128::from(total.unwrap()) / divisor) as Self
            }

            fn append_to(self, bytes: &mut Vec<u8>) {
                bytes.extend_from_slice(&self.to_ne_bytes());
            }
        }
    )*};
}

integers!(i8, u8, i16, u16, i32, u32, i64, u64);

macro_rules! floats {
    ($($type:ty => $wide:ty, $narrow:expr);*) => {$(
        impl Sample for $type {
            /// Partial results are exact in `f32`, in any order, but not in 16 bits.
            fn sample(noise: u64, op: ReduceOp) -> Self {
                $narrow(match op {
                    ReduceOp::Product => [3.0, -1.5, 0.75, 1.25][noise as usize % 4],
                    _ => (noise % 4000) as $wide - 1000.0,
                })
            }

            fn reduce(values: impl ExactSizeIterator<Item = Self>, op: ReduceOp) -> Self {
                let divisor = if op == ReduceOp::Average { values.len() as $wide } else { 1.0 };
                let total = values.map(<$wide>::from).reduce(|a, b| match op {
                    ReduceOp::Product => a * b,
                    ReduceOp::Max | ReduceOp::Maximum => a.max(b),
                    ReduceOp::Min | ReduceOp::Minimum => a.min(b),
                    _ => a + b,
                });
                $narrow(total.unwrap() / divisor)
            }

            fn append_to(self, bytes: &mut Vec<u8>) {
                bytes.extend_from_slice(&self.to_ne_bytes());
            }
        }
    )*};
}

floats!(f16 => f32, f16::from_f32; bf16 => f32, bf16::from_f32; f32 => f32, f32::from; f64 => f64, f64::from);

impl Sample for Bool {
    fn sample(noise: u64, _: ReduceOp) -> Self {
        noise.is_multiple_of(2).into()
    }

    fn reduce(values: impl ExactSizeIterator<Item = Self>, op: ReduceOp) -> Self {
        let total = values.map(bool::from).reduce(|a, b| match op {
            ReduceOp::Sum | ReduceOp::Max | ReduceOp::Maximum | ReduceOp::BitOr => a || b,
            ReduceOp::BitXor => a != b,
            _ => a && b,
        });
        total.unwrap().into()
    }

    fn append_to(self, bytes: &mut Vec<u8>) {
        bytes.push(bool::from(self).into());
    }
}

impl<T: Sample> Sample for Complex<T>
where
    Self: Element,
{
    fn sample(noise: u64, op: ReduceOp) -> Self {
        Self { re: T::sample(noise, op), im: T::sample(noise >> 20, op) }
    }

    fn reduce(values: impl ExactSizeIterator<Item = Self>, op: ReduceOp) -> Self {
        let (re, im): (Vec<T>, Vec<T>) = values.map(|value| (value.re, value.im)).unzip();
        Self { re: T::reduce(re.into_iter(), op), im: T::reduce(im.into_iter(), op) }
    }

    fn append_to(self, bytes: &mut Vec<u8>) {
        self.re.append_to(bytes);
        self.im.append_to(bytes);
    }
}

/// Data repeats after this many elements, which keeps the reference quick. It is prime, so a piece
/// in the wrong place still shows.
const PERIOD: usize = 251;

impl Case {
    pub(crate) fn new(collective: Collective, count: usize) -> Self {
        let (data_type, op) = (DataType::F32, ReduceOp::Sum);
        Self { collective, data_type, op, count, root: 0, in_place: false, memory: Memory::Heap }
    }

    pub(crate) fn check(self, communicator: &Communicator) {
        match self.data_type {
            DataType::I8 => self.check_as::<i8>(communicator),
            DataType::U8 => self.check_as::<u8>(communicator),
            DataType::I32 => self.check_as::<i32>(communicator),
            DataType::U32 => self.check_as::<u32>(communicator),
            DataType::I64 => self.check_as::<i64>(communicator),
            DataType::U64 => self.check_as::<u64>(communicator),
            DataType::F16 => self.check_as::<f16>(communicator),
            DataType::Bf16 => self.check_as::<bf16>(communicator),
            DataType::F32 => self.check_as::<f32>(communicator),
            DataType::F64 => self.check_as::<f64>(communicator),
            DataType::I16 => self.check_as::<i16>(communicator),
            DataType::U16 => self.check_as::<u16>(communicator),
            DataType::Bool => self.check_as::<Bool>(communicator),
            DataType::ComplexF16 => self.check_as::<Complex<f16>>(communicator),
            DataType::ComplexF32 => self.check_as::<Complex<f32>>(communicator),
            DataType::ComplexF64 => self.check_as::<Complex<f64>>(communicator),
            other => panic!("no reference for {other}"),
        }
    }

    fn check_as<T: Sample>(self, communicator: &Communicator) {
        let (rank, size) = (communicator.rank(), communicator.size());
        let (root, block_len) = (self.root % size, self.count * size_of::<T>());
        let scatters = matches!(self.collective, ReduceScatter | Scatter | AllToAll);
        let gathers = matches!(self.collective, Gather | AllGather | AllToAll);
        let sample = |sender: usize, block: usize, index: usize| {
            let place = (((sender * 64 + block) * 256 + index) * 65_536 + self.count) as u64;
            let noise = place.wrapping_mul(0x9e37_79b9_7f4a_7c15);
            T::sample(
                (noise ^ noise >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9).rotate_left(23),
                self.op,
            )
        };
        let block = |element: &dyn Fn(usize) -> T| {
            let mut period = Vec::new();
            (0..PERIOD.min(self.count)).for_each(|index| element(index).append_to(&mut period));
            period.repeat(self.count.div_ceil(PERIOD))[..block_len].to_vec()
        };
        let blocks = |many: bool, one: &dyn Fn(usize) -> Vec<u8>| {
            Vec::from_iter((0..if many { size } else { 1 }).map(one)).concat()
        };
        let mine = if scatters { rank } else { 0 };
        let input = blocks(scatters, &|index| block(&|at| sample(rank, index, at)));
        let expected = blocks(gathers, &|index| match self.collective {
            AllReduce | Reduce | ReduceScatter => {
                block(&|at| T::reduce((0..size).map(|sender| sample(sender, mine, at)), self.op))
            }
            Broadcast | Scatter => block(&|at| sample(root, mine, at)),
            _ => block(&|at| sample(index, mine, at)),
        });

        // What the output holds beforehand, and the part of it that the call is to change.
        let in_place = self.in_place && self.collective != AllToAll;
        let (mut before, own) =
            (vec![0xee; expected.len()], rank * block_len..(rank + 1) * block_len);
        let mut changed = 0..expected.len();
        match (in_place, gathers, scatters) {
            (false, ..) => {}
            (true, true, _) => before[own].copy_from_slice(&input),
            (true, _, true) => (before, changed) = (input.clone(), own),
            (true, ..) => before.clone_from(&input),
        }
        let mut after = before.clone();
        if !matches!(self.collective, Reduce | Gather) || rank == root {
            after[changed].copy_from_slice(&expected);
        }
        let got = self.run_in_memory(communicator, (!in_place).then_some(input), before);
        let wrong =
            (got != after).then(|| got.iter().zip(&after).position(|(got, wanted)| got != wanted));
        assert_eq!(wrong, None, "first wrong byte of {self:?} on {communicator:?}");
    }

    /// The output after the call. It is followed by a byte that must not change.
    fn run_in_memory(
        self,
        communicator: &Communicator,
        input: Option<Vec<u8>>,
        mut output: Vec<u8>,
    ) -> Vec<u8> {
        let len = output.len();
        output.push(0x5a);
        let run = |input: Option<Span<'_>>, output: rucx_ucc::SpanMut<'_>| {
            let output = ViewMut::new(output.slice(0, len).unwrap(), self.data_type);
            match input {
                Some(input) => self.run(communicator, View::new(input, self.data_type), output),
                None => self.run(communicator, InPlace, output),
            }
        };
        let context = communicator.context();
        match (self.memory, communicator.rank() % 2) {
            (Memory::Heap, _) | (Memory::Mixed | Memory::DeviceAndHeap, 1) => {
                run(input.as_ref().map(Span::from), (&mut output).into())
            }
            (Memory::Device | Memory::DeviceAndHeap, _) => {
                let upload = |bytes: &[u8]| {
                    DeviceBuffer::from_slice(context.device().unwrap(), 0, bytes).unwrap()
                };
                let (input, mut on_device) = (input.as_deref().map(upload), upload(&output));
                run(input.as_ref().map(DeviceBuffer::span), on_device.span_mut());
                output = on_device.to_vec().unwrap();
            }
            _ => {
                let place = |bytes: &[u8]| {
                    let region = match self.memory {
                        Memory::Registered => context
                            .expose(vec![0; bytes.len()], rucx_ucp::Access::READ)
                            .map_err(Into::into),
                        _ => context.allocate(bytes.len(), rucx_ucp::Access::ALL),
                    };
                    region.inspect(|region| region.write(0, bytes).unwrap()).unwrap()
                };
                let (input, region) = (input.as_deref().map(place), place(&output));
                run(input.as_ref().map(|region| region.span()), region.span_mut());
                region.read(0, &mut output).unwrap();
            }
        }
        assert_eq!(output.pop(), Some(0x5a), "{self:?} wrote past its output");
        output
    }

    fn run<T>(self, communicator: &Communicator, input: impl Input<T>, output: impl Output<T>) {
        let root = self.root % communicator.size();
        let operation = match self.collective {
            AllReduce => communicator.all_reduce(input, output, self.op),
            Reduce => communicator.reduce(input, output, self.op, root),
            ReduceScatter => communicator.reduce_scatter(input, output, self.op),
            Broadcast => communicator.broadcast(input, output, root),
            Gather => communicator.gather(input, output, root),
            Scatter => communicator.scatter(input, output, root),
            AllGather => communicator.all_gather(input, output),
            AllToAll => communicator.all_to_all(input, output),
        };
        operation
            .wait(patience())
            .unwrap_or_else(|error| panic!("{self:?} on {communicator:?}: {error}"));
    }
}

/// Every collective at each count, in place and not. Roots and types take turns.
pub(crate) fn check_every_collective(
    communicator: &Communicator,
    memory: Memory,
    counts: &[usize],
) {
    let mut turn = 0;
    for (collective, &count) in
        COLLECTIVES.iter().flat_map(|&it| counts.iter().map(move |count| (it, count)))
    {
        for in_place in [false, true] {
            turn += 1;
            let data_type = DataType::ALL[turn * 3 % DataType::ALL.len()];
            let ops = ReduceOp::ALL.iter().filter(|op| op.supports(data_type));
            let op = *ops.cycle().nth(turn / 2).unwrap();
            Case { collective, data_type, op, count, root: turn, in_place, memory }
                .check(communicator);
        }
    }
}

/// Every type with every operation that it has.
pub(crate) fn reductions() -> impl Iterator<Item = (DataType, ReduceOp)> {
    let pairs = DataType::ALL.iter().flat_map(|&it| ReduceOp::ALL.iter().map(move |&op| (it, op)));
    pairs.filter(|&(data_type, op)| op.supports(data_type))
}

/// Every type with every operation, at each count. The three reductions take turns.
pub(crate) fn check_every_reduction(communicator: &Communicator, counts: &[usize]) {
    for (turn, (data_type, op)) in reductions().enumerate() {
        for (index, &count) in counts.iter().enumerate() {
            let collective = REDUCTIONS[(turn + index + communicator.size()) % 3];
            Case { data_type, op, root: turn, ..Case::new(collective, count) }.check(communicator);
        }
    }
}
