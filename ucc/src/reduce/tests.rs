use half::{bf16, f16};
use rucx_testkit::{rng, skip};

use super::*;

fn reducer(
    set: InstructionSet,
    data_type: DataType,
    op: ReduceOp,
    from: Form,
    to: Form,
) -> Reducer {
    Reducer::new(set, data_type, op, 3).between(from, to)
}

fn fold(reducer: &Reducer, sources: &[Vec<u8>]) -> Vec<u8> {
    let len = sources[0].len() / reducer.source_size() * reducer.result_size();
    // One byte in, so that nothing is aligned, and one byte to spare behind.
    let (mut result, mut copy) = (vec![7; len + 2], vec![0; len]);
    let (into, also) =
        (WritableSpan::from(&mut result[1..=len]), WritableSpan::from(&mut copy[..]));
    reducer.fold(sources.len(), |index| Span::from(&sources[index]), into, Some(also));
    assert_eq!((result[0], &result[1..=len], result[len + 1]), (7, &copy[..], 7));
    copy
}

#[test]
fn every_16_bit_float_widens_exactly() {
    let all = Vec::from_iter((0..=u16::MAX).flat_map(u16::to_ne_bytes));
    for set in InstructionSet::available() {
        let widen = |data_type| {
            let wide = fold(
                &reducer(set, data_type, ReduceOp::Sum, Form::Element, Form::Partial),
                std::slice::from_ref(&all),
            );
            Vec::from_iter(wide.as_chunks().0.iter().map(|&bytes| u32::from_ne_bytes(bytes)))
        };
        let halves =
            Vec::from_iter((0..=u16::MAX).map(|bits| f16::from_bits(bits).to_f32().to_bits()));
        assert!(widen(DataType::F16) == halves, "{}", set.name);
        assert!(widen(DataType::Bf16).into_iter().eq((0..1 << 16).map(|bits| bits << 16)));
    }
}

#[test]
fn narrowing_rounds_to_nearest_even_around_boundaries() {
    let near_boundaries = (0..1_u32 << 20)
        .step_by(7)
        .flat_map(|top| [0, 1, 0xfff].map(|low| f32::from_bits(top << 12 | low)));
    let values = Vec::from_iter(near_boundaries);
    let source = [Vec::from_iter(values.iter().flat_map(|value| value.to_ne_bytes()))];
    let halves =
        Vec::from_iter(values.iter().flat_map(|&value| f16::from_f32(value).to_ne_bytes()));
    let brains =
        Vec::from_iter(values.iter().flat_map(|&value| bf16::from_f32(value).to_ne_bytes()));
    for set in InstructionSet::available() {
        let narrow = |data_type| {
            fold(&reducer(set, data_type, ReduceOp::Sum, Form::Partial, Form::Element), &source)
        };
        assert!(narrow(DataType::F16) == halves, "{}", set.name);
        assert!(narrow(DataType::Bf16) == brains, "{}", set.name);
    }
}

/// Random bytes include NaNs, infinities and subnormals. A single number takes the scalar path.
fn vectors_give_the_bits_of_scalar_code(set: InstructionSet) {
    let (mut rng, baseline) = (rng(), InstructionSet::available().last().unwrap());
    let pairs = DataType::ALL.iter().flat_map(|&it| ReduceOp::ALL.iter().map(move |&op| (it, op)));
    for (data_type, op) in pairs.filter(|&(data_type, op)| op.supports(data_type)) {
        for (count, sources) in [(0, 2), (1, 1), (67, 2), (130, 3), (1100, 2), (1100, 4)] {
            let random =
                |_| Vec::from_iter((0..count * data_type.bytes()).map(|_| rng.u8(..) | rng.u8(..)));
            let sources = Vec::from_iter((0..sources).map(random));
            let scalar = Reducer::new(baseline, data_type, op, 3);
            let one = |index| {
                Vec::from_iter(
                    sources
                        .iter()
                        .map(|bytes| bytes.chunks(data_type.bytes()).nth(index).unwrap().to_vec()),
                )
            };
            let expected = Vec::from_iter((0..count).flat_map(|index| fold(&scalar, &one(index))));
            let vector = Reducer::new(set, data_type, op, 3);
            assert!(fold(&vector, &sources) == expected, "{op} of {count} {data_type}");

            let partial = fold(&vector.between(Form::Element, Form::Partial), &sources);
            let finished = fold(&vector.between(Form::Partial, Form::Element), &[partial]);
            assert!(finished == expected, "{op} of {count} {data_type} in two stages");

            let mut last = sources[sources.len() - 1].clone();
            let in_place = WritableSpan::from(&mut last[..]);
            let source = |index: usize| {
                if index + 1 == sources.len() {
                    in_place.span()
                } else {
                    Span::from(&sources[index])
                }
            };
            vector.fold(sources.len(), source, in_place, None);
            assert!(last == expected, "{op} of {count} {data_type} in place");
        }
    }
}

#[test]
fn every_instruction_set_gives_the_same_bits() {
    InstructionSet::available()
        .filter(|set| set.name != "AVX-512")
        .for_each(vectors_give_the_bits_of_scalar_code);
}

#[test]
fn avx512_gives_the_same_bits() {
    match InstructionSet::available().find(|set| set.name == "AVX-512") {
        Some(set) => vectors_give_the_bits_of_scalar_code(set),
        None => {
            skip!(hardware: "this processor has no AVX-512", "one with AVX-512 F, BW, DQ and VL")
        }
    }
}

#[test]
fn integer_averages_truncate_for_any_number_of_ranks() {
    let mut rng = rng();
    for ranks in [1, 2, 3, 7, 127, 128, 255, 256, 1000, 65_536] {
        let average = |data_type, sums: Vec<u8>| {
            fold(
                &Reducer::new(InstructionSet::best(), data_type, ReduceOp::Average, ranks),
                &[sums],
            )
        };
        let bytes = Vec::from_iter(0..=u8::MAX);
        let signed = bytes.iter().map(|&byte| (i64::from(byte as i8) / ranks as i64) as u8);
        assert_eq!(average(DataType::I8, bytes.clone()), Vec::from_iter(signed));
        let sums = || (i16::MIN..=i16::MAX).step_by(257);
        let expected =
            sums().flat_map(|sum| ((i32::from(sum) / ranks as i32) as i16).to_ne_bytes());
        let sums = Vec::from_iter(sums().flat_map(i16::to_ne_bytes));
        assert_eq!(average(DataType::I16, sums), Vec::from_iter(expected));
        let words = [u32::MAX, u32::MAX / ranks as u32 * ranks as u32 - 1, rng.u32(..)];
        let expected = words.map(|word| (word / ranks as u32).to_ne_bytes()).concat();
        assert_eq!(average(DataType::U32, words.map(u32::to_ne_bytes).concat()), expected);
    }
}

#[test]
fn nan_loses_against_any_number() {
    let sources =
        [[f32::NAN, 1.0], [2.0, f32::NAN]].map(|pair| pair.map(f32::to_ne_bytes).concat());
    for op in [ReduceOp::Max, ReduceOp::Min] {
        let result = fold(&Reducer::new(InstructionSet::best(), DataType::F32, op, 2), &sources);
        assert_eq!(result, [2.0_f32, 1.0].map(f32::to_ne_bytes).concat());
    }
}

#[test]
fn a_nan_on_any_rank_is_the_maximum_and_the_minimum() {
    let nan = f32::NAN;
    let sources = [[-nan, 1.0, 1.0, 1.0], [2.0, -nan, 2.0, 3.0], [3.0, 3.0, -nan, 2.0]]
        .map(|numbers| numbers.map(f32::to_ne_bytes).concat());
    for (op, last) in [(ReduceOp::Maximum, 3.0), (ReduceOp::Minimum, 1.0)] {
        let result = fold(&Reducer::new(InstructionSet::best(), DataType::F32, op, 3), &sources);
        assert_eq!(result, [nan, nan, nan, last].map(f32::to_ne_bytes).concat());
    }
}

#[test]
fn the_sum_of_256_true_values_is_true() {
    let reducer = Reducer::new(InstructionSet::best(), DataType::Bool, ReduceOp::Sum, 256);
    assert_eq!(fold(&reducer, &vec![vec![1, 0]; 256]), [1, 0]);
}
