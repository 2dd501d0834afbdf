//! All-gather-v and reduce-scatter-v.

use rucx_testkit::patience;
use rucx_ucc::{Communicator, DataType, ErrorClass, InPlace, ReduceOp, View, ViewMut};

use crate::device::upload;
use crate::{A_HOST_EACH, ONE_HOST, device, each, near_and_far};

/// Empty, equal, short enough to be padded, and too long for that.
const COUNTS: [[usize; 4]; 6] = [
    [0; 4],
    [700; 4],
    [3, 0, 1, 2],
    [1, 8192, 0, 900],
    [8193, 0, 5, 70_001],
    [0, 40_000, 39_999, 1],
];

/// The elements of block `block` on `rank`.
fn block(rank: usize, block: usize, count: usize) -> impl Iterator<Item = u32> {
    (0..count).map(move |index| ((rank + 1) * (7 * index + block + 1)) as u32)
}

/// This rank's block, the gathered blocks, this rank's input to a reduce-scatter, and its sums.
fn buffers(communicator: &Communicator, counts: &[usize]) -> [Vec<u32>; 4] {
    let (rank, size) = (communicator.rank(), communicator.size());
    let blocks = || counts.iter().copied().enumerate();
    [
        block(rank, rank, counts[rank]).collect(),
        blocks().flat_map(|(index, count)| block(index, index, count)).collect(),
        blocks().flat_map(|(index, count)| block(rank, index, count)).collect(),
        block(size * (size + 1) / 2 - 1, rank, counts[rank]).collect(),
    ]
}

pub(crate) fn check_uneven(c: &Communicator) {
    for counts in COUNTS {
        let counts = &Vec::from_iter(counts.into_iter().cycle().take(c.size()));
        let [mine, gathered, input, sums] = buffers(c, counts);
        let start: usize = counts[..c.rank()].iter().sum();
        let own = start..start + mine.len();

        let mut output = vec![9; gathered.len()];
        c.all_gather_v(&mine, &mut output, counts).wait(patience()).unwrap();
        assert!(output == gathered, "{counts:?}");
        output.fill(9);
        output[own.clone()].copy_from_slice(&mine);
        c.all_gather_v(InPlace, &mut output, counts).wait(patience()).unwrap();
        assert!(output == gathered, "{counts:?}");

        let (mut output, sum) = (vec![9; sums.len()], ReduceOp::Sum);
        c.reduce_scatter_v(&input, &mut output, counts, sum).wait(patience()).unwrap();
        assert!(output == sums, "{counts:?}");
        let (mut buffer, mut expected) = (input.clone(), input);
        expected[own].copy_from_slice(&sums);
        c.reduce_scatter_v(InPlace, &mut buffer, counts, sum).wait(patience()).unwrap();
        assert!(buffer == expected, "{counts:?}");
    }
}

#[test]
fn blocks_of_any_length_are_gathered_and_reduced_in_place_and_not() {
    for size in [1, 2, 4] {
        near_and_far(size, |c| check_uneven(&c));
    }
}

#[test]
fn uneven_blocks_on_a_device_are_gathered_and_reduced() {
    for transports in [ONE_HOST, A_HOST_EACH] {
        each(device::ranks(4, transports), |c| {
            for counts in &COUNTS[1..] {
                let [mine, gathered, input, sums] = buffers(&c, counts)
                    .map(|numbers| Vec::from_iter(numbers.into_iter().flat_map(u32::to_ne_bytes)));
                for (input, expected, gathers) in [(mine, gathered, true), (input, sums, false)] {
                    let (input, mut output) =
                        (upload(&c, &input), upload(&c, &vec![9; expected.len()]));
                    let from = View::new(input.span(), DataType::U32);
                    let to = ViewMut::new(output.span_mut(), DataType::U32);
                    let operation = match gathers {
                        true => c.all_gather_v(from, to, counts),
                        false => c.reduce_scatter_v(from, to, counts, ReduceOp::Sum),
                    };
                    operation.wait(patience()).unwrap();
                    assert!(output.to_vec().unwrap() == expected, "{counts:?}");
                }
            }
        });
    }
}

#[test]
fn ranks_that_disagree_on_the_counts_all_fail_before_any_output_is_written() {
    near_and_far(3, |c| {
        let counts = if c.rank() == 2 { [1, 2, 3] } else { [2, 1, 3] };
        let mut output = [9; 6];
        let result =
            c.all_gather_v(&vec![0; counts[c.rank()]], &mut output, &counts).wait(patience());
        let error = result.unwrap_err();
        assert!(error.cause().contains("passed counts with checksum"), "{error}");
        assert_eq!((ErrorClass::of(&error), output), (ErrorClass::InvalidUsage, [9; 6]));
    });
}
