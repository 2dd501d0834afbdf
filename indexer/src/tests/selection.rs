//! Which keys come out, in what order, whatever the layout and the threads.

use half::bf16;
use rucx_testkit::{for_seeds, rng};

use super::case::{Case, LAYOUTS, Row, number};
use super::reference::{self, NAN};
use crate::{DType, Indexer, Inputs, Layout, QuantMode, Tensor};

/// One query and a key for each of `scores`, which are exact before the last rounding.
pub(super) fn with_scores(scores: &[f32]) -> Case {
    let mut case = Case::random(QuantMode::Fp8, 1, &[(1, 1)], &mut rng());
    let (sequence, one) = (&mut case.sequences[0], number(QuantMode::Fp8, 1.0));
    let head = &mut sequence.queries[0][0];
    head.elements.fill(0);
    (head.elements[0], head.scales, head.weight) = (0x38, one.clone(), one);
    sequence.keys = vec![head.clone(); scores.len()];
    for (key, score) in sequence.keys.iter_mut().zip(scores) {
        key.scales = number(QuantMode::Fp8, *score);
    }
    case.indexer = case.indexer.topk(scores.len().min(8192));
    case
}

#[test]
fn the_vendors_example_gives_its_published_result() {
    let (bytes, weights, ones) = (vec![0x38; 8 * 64 * 128], [0.01; 8 * 64], [1.0; 8 * 64]);
    let inputs = Inputs::new()
        .q(Tensor::e4m3(&[2, 4, 64, 128], &bytes))
        .k(Tensor::e4m3(&[2, 8, 1, 128], &bytes[..16 * 128]))
        .w(Tensor::f32(&[2, 4, 64], &weights))
        .q_descale(Tensor::f32(&[2, 4, 64], &ones))
        .k_descale(Tensor::f32(&[2, 8, 1], &ones[..16]));
    let indexer = Indexer::new().topk(512);
    assert!(indexer.select(&inputs).unwrap().values.is_none());
    let selection = indexer.return_value(true).select(&inputs).unwrap();
    assert_eq!(selection.shape, [2, 4, 1, 512]);
    let values = selection.values.unwrap().into_iter().map(bf16::to_bits);
    let expected =
        (0..8 * 512).map(|at| if at % 512 < 8 { (at % 512, 0x42A4) } else { (-1, 0xFF80) });
    assert!(selection.indices.into_iter().zip(values).eq(expected));
}

#[test]
fn scores_round_to_even_and_then_rank_with_nan_last_and_ties_by_position() {
    let half_step = 1.0 / 256.0;
    let scores =
        [f32::NAN, -f32::MAX, -0.0, 0.0, -1e-45, 1.0, 1.0 + half_step, 1.0 + 3.0 * half_step];
    let scores = [&scores[..], &[f32::MAX, f32::INFINITY, -2.0, 1e-40]].concat();
    let expected =
        [(8, 0x7F80), (7, 0x3F82), (5, 0x3F80), (6, 0x3F80), (11, 1), (2, 0), (3, 0), (4, 0)];
    let expected = [&expected[..], &[(10, 0xC000), (1, 0xFF80), (0, NAN), (9, NAN)]].concat();
    assert_eq!(with_scores(&scores).padded().select(), [expected]);
}

#[test]
fn one_long_query_selects_the_best_in_any_order_of_arrival() {
    const KEYS: usize = 150_000;
    let step = |at: usize| bf16::from_bits((0x1000 + at / 7) as u16).to_f32();
    let orders: [&dyn Fn(usize) -> f32; 4] =
        [&step, &|at| -step(at), &|_| 1.0, &|at| step(at * 7919 % KEYS)];
    for order in orders {
        let scores: Vec<_> = (0..KEYS).map(order).collect();
        let mut expected: Row =
            (0..).zip(scores.iter().map(|x| bf16::from_f32(*x).to_bits())).collect();
        expected.sort_by(|a, b| scores[b.0 as usize].total_cmp(&scores[a.0 as usize]));
        let mut call = with_scores(&scores).padded();
        for (topk, threads) in [(1, 3), (2048, 1), (2048, 2), (8192, 4)] {
            call.indexer = call.indexer.topk(topk).threads(threads);
            assert!(call.select() == [&expected[..topk]], "top {topk} on {threads} threads");
        }
    }
}

#[test]
fn neither_layout_nor_threads_nor_topk_changes_the_order() {
    for_seeds(2, |rng| {
        for &mode in QuantMode::ALL {
            let lengths =
                [(rng.usize(9..20), rng.usize(300..700)), (3, 0), (0, 9), (1, 2500), (30, 5)];
            let case = Case::random(mode, 32, &lengths, rng).causal(rng.usize(1..4), rng);
            let all = case.padded().select();
            reference::check(&case, &all);
            for ((layout_q, layout_k), threads) in LAYOUTS.into_iter().zip([7, 1, 2, 3]) {
                let (mut call, topk) = (case.lay_out(layout_q, layout_k, rng), rng.usize(1..300));
                call.indexer = call.indexer.threads(threads).topk(topk);
                let best: Vec<_> = all.iter().map(|row| &row[..topk.min(row.len())]).collect();
                assert!(call.select() == best, "{:?}", call.indexer);
            }
        }
    });
}

#[test]
fn lengths_default_to_the_room() {
    let mut call = Case::random(QuantMode::Fp8, 2, &[(2, 3), (2, 3)], &mut rng()).padded();
    call.tensors.retain(|name, _| !name.starts_with("seqused"));
    let selection = call.indexer.topk(64).select(&call.inputs()).unwrap();
    let room = call.tensors["k"].shape[1];
    for row in selection.indices.chunks(64) {
        assert_eq!(row.iter().position(|index| *index == -1), Some(room));
    }
}

#[test]
fn offsets_move_the_indices_but_not_the_filling() {
    let rng = &mut rng();
    let case = Case::random(QuantMode::Fp8, 2, &[(4, 10), (3, 2)], rng).causal(1, rng);
    for (layout_q, layout_k) in LAYOUTS {
        let mut call = case.lay_out(layout_q, layout_k, rng);
        let (mut expected, offsets) = (call.select(), [0, 1000, 7, i32::MAX - 9]);
        for (row, slot) in expected.iter_mut().zip(&call.rows) {
            row.iter_mut().for_each(|(index, _)| *index += offsets[slot % 4]);
        }
        call.put_offsets(&offsets);
        assert_eq!(call.select(), expected);
    }
}

#[test]
fn sequences_may_share_pages() {
    let rng = &mut rng();
    let mut case = Case::random(QuantMode::Int8, 4, &[(2, 70), (2, 70)], rng);
    let mut call = case.lay_out(Layout::Packed, Layout::Paged, rng);
    let table = &mut call.tensors.get_mut("block_table").unwrap().bytes;
    *table = table[..table.len() / 2].repeat(2);
    case.sequences[1].keys = case.sequences[0].keys.clone();
    reference::check(&case, &call.select());
}

#[test]
fn a_cache_of_interleaved_keys_and_scales_is_read_in_place_at_any_alignment() {
    for_seeds(6, |rng| {
        let case = Case::random(QuantMode::Fp8, 8, &[(2, 150), (1, 64)], rng);
        let call = case.lay_out(Layout::Packed, Layout::Paged, rng);
        let (k, scales) = (&call.tensors["k"], &call.tensors["k_descale"]);
        let size = k.shape[1];
        let pages = k.bytes.chunks(size * 128).zip(scales.bytes.chunks(size * DType::F32.bytes()));
        let mut memory = vec![0];
        pages.for_each(|(keys, scales)| memory.extend(keys.iter().chain(scales)));

        let apart = call.indexer.select(&call.inputs()).unwrap();
        let together = call.indexer.select(&call.inputs().fp8_cache(&memory[1..], size).unwrap());
        let together = together.unwrap();
        assert_eq!((apart.indices, apart.values), (together.indices, together.values));
        assert_eq!(call.inputs().fp8_cache(&memory, size).unwrap_err().name(), "k");
        assert_eq!(call.inputs().fp8_cache(&memory, 0).unwrap_err().name(), "k");
    });
}
