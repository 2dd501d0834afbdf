//! Each kernel's scores against the reference: on this CPU, and on the software model.

use std::io::{Write, stderr};
use std::time::Duration;

use rucx_testkit::{for_seeds, rng, skip};

use super::case::{Call, Case, Head, LAYOUTS, Row, number};
use super::reference::{self, NAN};
use crate::kernel::{Routines, models};
use crate::{Kernel, QuantMode};

/// What is tested: one mode of a kernel, of its model, or of a GPU.
#[derive(Clone, Copy)]
pub(super) struct Subject<'a> {
    pub(super) mode: QuantMode,
    pub(super) select: &'a dyn Fn(&Call) -> Vec<Row>,
}

fn checked(case: &Case, subject: Subject<'_>) -> Vec<Row> {
    let rows = (subject.select)(&case.padded());
    reference::check(case, &rows);
    rows
}

fn random_batches(subject: Subject<'_>) {
    for_seeds(12, |rng| {
        let heads = [1, 64, rng.usize(2..64)][rng.usize(..3)];
        let lengths: Vec<_> =
            (0..rng.usize(1..4)).map(|_| (rng.usize(..11), rng.usize(..110))).collect();
        let mut case = Case::random(subject.mode, heads, &lengths, rng);
        if rng.bool() {
            case = case.causal([1, 2, 4, 128][rng.usize(..4)], rng);
        }
        let (layout_q, layout_k) = LAYOUTS[rng.usize(..4)];
        reference::check(&case, &(subject.select)(&case.lay_out(layout_q, layout_k, rng)));
    });
}

/// One byte alone in its head cannot hide in the tolerance. Both signs pass the rectifier.
fn every_byte_alone(subject: Subject<'_>) {
    let (mode, rng) = (subject.mode, &mut rng());
    let mut case = Case::random(mode, 1, &[(2, 256), (256, 2)], rng);
    let alone = |byte: usize, head: &mut Head| {
        head.elements.fill(0);
        head.elements[byte * 37 % mode.head_bytes()] = byte as u8;
    };
    let [keys, queries] = &mut case.sequences[..] else { unreachable!() };
    keys.keys.iter_mut().enumerate().for_each(|(byte, key)| alone(byte, key));
    queries.queries.iter_mut().enumerate().for_each(|(byte, query)| alone(byte, &mut query[0]));
    for (sign, byte) in [0x13, 0x9B].into_iter().enumerate() {
        keys.queries[sign][0].elements.fill(byte);
        queries.keys[sign].elements.fill(byte);
    }
    checked(&case, subject);
}

fn largest_products(subject: Subject<'_>) {
    let mut case = Case::random(subject.mode, 64, &[(2, 2)], &mut rng());
    let extremes = match subject.mode {
        QuantMode::Fp8 | QuantMode::MxFp8 => [0x7E, 0xFE],
        QuantMode::Int8 => [0x7F, 0x80],
        QuantMode::HiFloat8 => [0x6E, 0xEE],
        QuantMode::MxFp4 => [0x77, 0xFF],
    };
    let sequence = &mut case.sequences[0];
    for (token, byte) in extremes.into_iter().enumerate() {
        let heads = sequence.queries[token].iter_mut().chain([&mut sequence.keys[token]]);
        heads.for_each(|head| head.elements.fill(byte));
    }
    checked(&case, subject);
}

fn opposite_block_scales_cancel(subject: Subject<'_>) {
    let mut case = Case::random(subject.mode, 3, &[(1, 20)], &mut rng());
    let sequence = &mut case.sequences[0];
    sequence.queries[0].iter_mut().for_each(|head| head.scales = vec![254, 0, 30, 225]);
    sequence.keys.iter_mut().for_each(|key| key.scales = vec![0, 254, 224, 30]);
    checked(&case, subject);
}

type Flaw = Box<dyn Fn(&mut Head)>;

/// Even where a rectifier, a zero or another infinity could swallow it.
fn whatever_is_not_finite_gives_nan(subject: Subject<'_>) {
    let mode = subject.mode;
    let mut flaws: Vec<Flaw> = Vec::new();
    for byte in (0..=255).filter(|byte| !reference::elements(mode, &[*byte])[0].is_finite()) {
        for at in [0, 41, 86, 127] {
            flaws.push(Box::new(move |head| head.elements[at] = byte));
        }
    }
    for value in [f32::INFINITY, f32::NEG_INFINITY, f32::from_bits(u32::MAX)] {
        flaws.push(Box::new(move |head| head.weight = number(mode, value)));
        if !mode.has_block_scales() {
            flaws.push(Box::new(move |head| head.scales = number(mode, value)));
        }
    }
    if mode.has_block_scales() {
        (0..4).for_each(|block| flaws.push(Box::new(move |head| head.scales[block] = 0xFF)));
    }
    let mut case = Case::random(mode, 6, &[(flaws.len() + 2, 2 * flaws.len())], &mut rng());
    let sequence = &mut case.sequences[0];
    sequence.queries[0].iter_mut().for_each(|head| head.elements.fill(0));
    for (at, flaw) in flaws.iter().enumerate() {
        flaw(&mut sequence.queries[at + 2][at % 6]);
        flaw(&mut sequence.keys[2 * at]);
    }
    let row = &checked(&case, subject)[1];
    assert!(row[0].1 != NAN && row[row.len() - 1].1 == NAN);
    for scales in [[f32::INFINITY, 1.0], [1.0, f32::NEG_INFINITY]] {
        checked(&Case { shared_scales: scales, ..case.clone() }, subject);
    }
}

fn equal_keys_tie(subject: Subject<'_>) {
    let rng = &mut rng();
    let mut case = Case::random(subject.mode, 64, &[(3, 101)], rng);
    let key = Head::random(subject.mode, rng);
    case.sequences[0].keys.fill(key);
    for row in checked(&case, subject) {
        assert!(row.iter().copied().eq((0..101).map(|position| (position, row[0].1))));
    }
}

pub(super) fn conforms(subject: Subject<'_>) {
    random_batches(subject);
    every_byte_alone(subject);
    largest_products(subject);
    whatever_is_not_finite_gives_nan(subject);
    equal_keys_tie(subject);
    if subject.mode.has_block_scales() {
        opposite_block_scales_cancel(subject);
    }
}

fn routines_conform(routines: Routines) {
    conforms(Subject { mode: routines.mode, select: &|call| call.select_with(routines) });
}

fn on_this_cpu(kernel: Kernel) {
    if !kernel.is_available() {
        skip!(hardware: "only its software model ran", format_args!("a CPU for the {kernel} kernel"));
    }
    for &mode in QuantMode::ALL {
        routines_conform(kernel.routines(mode).unwrap());
        assert!(kernel.measure_peak(mode, Duration::ZERO).unwrap().is_normal());
    }
    // Past the harness's capture, so that a log shows which kernels ran.
    writeln!(stderr(), "indexer: the {kernel} kernel ran on this CPU").unwrap();
}

fn on_the_model(kernel: Kernel) {
    for &mode in QuantMode::ALL {
        routines_conform(
            models(mode).into_iter().find(|(modelled, _)| *modelled == kernel).unwrap().1,
        );
    }
}

#[test]
fn the_portable_kernel_matches_the_reference() {
    on_this_cpu(Kernel::Portable);
}

#[test]
fn the_avx2_kernel_matches_the_reference() {
    on_this_cpu(Kernel::Avx2);
}

#[test]
fn the_avx512_kernel_matches_the_reference() {
    on_this_cpu(Kernel::Avx512);
}

#[test]
fn the_avx512_bf16_kernel_matches_the_reference() {
    on_this_cpu(Kernel::Avx512Bf16);
}

#[test]
fn the_model_of_the_avx512_kernel_matches_the_reference() {
    on_the_model(Kernel::Avx512);
}

#[test]
fn the_model_of_the_avx512_bf16_kernel_matches_the_reference() {
    on_the_model(Kernel::Avx512Bf16);
}
