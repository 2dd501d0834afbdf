//! Every wrong input is an error that names it, never a panic.

use rucx_testkit::{for_seeds, rng};

use super::case::{Call, Case, LAYOUTS};
use crate::ErrorKind::{self, Attribute, Missing, Shape, Unexpected, Value};
use crate::Layout::{self, Packed, Padded, Paged};
use crate::{DType, Indexer, Inputs, Kernel, QuantMode, Result, Sizes, Tensor};

fn valid(mode: QuantMode, (layout_q, layout_k): (Layout, Layout)) -> Call {
    let rng = &mut rng();
    let case = Case::random(mode, 3, &[(2, 40), (3, 17)], rng).causal(4, rng);
    let mut call = case.lay_out(layout_q, layout_k, rng);
    call.put_offsets(&[5]);
    call
}

fn every_valid_call() -> impl Iterator<Item = Call> {
    QuantMode::ALL.iter().copied().flat_map(|mode| LAYOUTS.map(|layouts| valid(mode, layouts)))
}

#[track_caller]
fn assert_fault<T>(result: Result<T>, kind: ErrorKind, name: &str) {
    let error = result.err().unwrap_or_else(|| panic!("{name} was accepted"));
    assert_eq!((error.kind(), error.name()), (kind, name), "{error}");
    assert!(error.to_string().starts_with(name));
    assert_eq!(error.cann_status(), if kind == Missing { 161_001 } else { 161_002 });
}

#[track_caller]
fn assert_refused(call: &Call, change: impl FnOnce(&mut Call), kind: ErrorKind, name: &str) {
    let mut call = call.clone();
    change(&mut call);
    assert_fault(call.indexer.select(&call.inputs()), kind, name);
}

fn set_entry(call: &mut Call, name: &str, entry: usize, value: i32) {
    call.tensors.get_mut(name).unwrap().bytes.as_chunks_mut().0[entry] = value.to_le_bytes();
}

#[test]
fn each_required_tensor_is_missed() {
    for call in every_valid_call() {
        for name in call.tensors.keys() {
            let is_optional = matches!(*name, "seqused_q" | "output_idx_offset")
                || (*name == "seqused_k" && call.indexer.layout_k != Paged);
            if !is_optional {
                assert_refused(&call, |call| _ = call.tensors.remove(name), Missing, name);
            }
        }
    }
}

#[test]
fn tensors_of_another_layout_are_unexpected() {
    for call in every_valid_call() {
        for name in ["cu_seqlens_q", "cu_seqlens_k", "block_table"] {
            if !call.tensors.contains_key(name) {
                assert_refused(&call, |call| call.put_i32(name, &[3], [0; 3]), Unexpected, name);
            }
        }
    }
    assert_fault(Inputs::new().set("keys", Tensor::u8(&[], &[])), Unexpected, "keys");
}

#[test]
fn each_tensor_has_its_type_rank_and_size_checked() {
    for call in every_valid_call() {
        for (name, tensor) in &call.tensors {
            let refuse = |kind, dtype, shape: &[usize], bytes: &[u8]| {
                assert_refused(
                    &call,
                    |call| call.put(name, dtype, shape, bytes.into()),
                    kind,
                    name,
                );
            };
            let (dtype, shape, bytes) = (tensor.dtype, &tensor.shape[..], &tensor.bytes[..]);
            let other = if dtype == DType::U8 { DType::I8 } else { DType::U8 };
            refuse(ErrorKind::DType, other, shape, bytes);
            refuse(Shape, dtype, &[shape, &[1]].concat(), bytes);
            refuse(Shape, dtype, &[shape, &[1; 9]].concat(), bytes);
            refuse(Shape, dtype, &[], bytes);
            refuse(Shape, dtype, &[&[0], &shape[1..]].concat(), &[]);
            refuse(Shape, dtype, &vec![usize::MAX; shape.len()], bytes);
            refuse(Shape, dtype, shape, &bytes[1..]);
            refuse(Shape, dtype, shape, &bytes.repeat(2));
        }
    }
}

#[test]
fn sizes_beyond_the_contract_are_refused() {
    let zeros = |name, shape: &'static [usize]| {
        move |call: &mut Call| call.put(name, DType::E4M3, shape, vec![0; shape.iter().product()])
    };
    let (padded, paged) =
        (valid(QuantMode::Fp8, LAYOUTS[0]), valid(QuantMode::Fp8, (Packed, Paged)));
    assert_refused(&padded, zeros("q", &[2, 1, 65, 128]), Shape, "q");
    assert_refused(&padded, zeros("q", &[2, 1, 3, 64]), Shape, "q");
    assert_refused(&padded, zeros("q", &[65_536, 1, 1, 128]), Shape, "q");
    assert_refused(&padded, zeros("k", &[3, 50, 1, 128]), Shape, "k");
    assert_refused(&padded, zeros("k", &[2, 50, 2, 128]), Shape, "k");
    assert_refused(&paged, zeros("k", &[9, 24, 1, 128]), Shape, "k");
    assert_refused(&paged, zeros("k", &[1, 1040, 1, 128]), Shape, "k");
    assert_refused(&paged, |call| call.put_i32("cu_seqlens_q", &[1], [0]), Shape, "cu_seqlens_q");

    for (call, stride) in [(&padded, 1 << 20), (&paged, 16), (&paged, usize::MAX)] {
        let k = &call.tensors["k"];
        let shape = [2, k.shape[1], 1, 128];
        let inputs = call.inputs().k(Tensor::e4m3(&shape, &k.bytes).page_stride(stride));
        assert_fault(call.indexer.select(&inputs), Shape, "k");
    }
}

#[test]
fn values_out_of_range_are_refused() {
    let (packed, paged) =
        (valid(QuantMode::Fp8, (Packed, Packed)), valid(QuantMode::Fp8, (Padded, Paged)));
    let (pages, page_size) = (paged.tensors["k"].shape[0], paged.tensors["k"].shape[1]);
    let room = paged.tensors["block_table"].shape[1] * page_size;
    for (call, name, entry, value) in [
        (&packed, "cu_seqlens_q", 0, 1),
        (&packed, "cu_seqlens_q", 1, -1),
        (&packed, "cu_seqlens_k", 1, 1000),
        (&packed, "cu_seqlens_k", 2, 1000),
        (&packed, "seqused_q", 1, -1),
        (&packed, "seqused_k", 1, 20),
        (&paged, "seqused_q", 0, paged.tensors["q"].shape[1] as i32 + 1),
        (&paged, "seqused_k", 0, room as i32 + 1),
        (&paged, "cmp_residual_k", 0, -1),
        (&paged, "cmp_residual_k", 1, 4),
        (&paged, "block_table", 0, -1),
        (&paged, "block_table", 39 / page_size, pages as i32),
        (&paged, "output_idx_offset", 0, -1),
        (&paged, "output_idx_offset", 1, i32::MAX - 38),
    ] {
        assert_refused(call, |call| set_entry(call, name, entry, value), Value, name);
    }
    let mut call = paged;
    set_entry(&mut call, "output_idx_offset", 1, i32::MAX - 39);
    // This row is not used.
    set_entry(&mut call, "output_idx_offset", 2, -1);
    assert!(call.select()[1].iter().any(|(index, _)| *index == i32::MAX));
}

#[test]
fn any_integers_give_a_result_or_an_error() {
    let calls = LAYOUTS.map(|layouts| valid(QuantMode::Int8, layouts));
    let mut accepted = 0;
    for_seeds(2000, |rng| {
        let mut call = calls[rng.usize(..4)].clone();
        for tensor in call.tensors.values_mut().filter(|tensor| tensor.dtype == DType::I32) {
            if rng.u8(..4) == 0 {
                let value = [i32::MIN, i32::MAX, rng.i32(-1..5), rng.i32(0..70)][rng.usize(..4)];
                let entries = tensor.bytes.as_chunks_mut().0;
                entries[rng.usize(..entries.len())] = value.to_le_bytes();
            }
        }
        match call.indexer.select(&call.inputs()) {
            Ok(_) => accepted += 1,
            Err(error) => assert_eq!(error.kind(), Value, "{error}"),
        }
    });
    assert!(accepted < 2000);
}

#[test]
fn attributes_are_checked_as_values_and_as_text() {
    let call = valid(QuantMode::Fp8, LAYOUTS[0]);
    let mut indexer = call.indexer;
    let missing_kernels = Kernel::ALL.iter().copied().filter(|kernel| !kernel.is_available());
    let wrong = [
        (indexer.topk(0), "topk"),
        (indexer.topk(8193), "topk"),
        (indexer.cmp_ratio(0), "cmp_ratio"),
        (indexer.cmp_ratio(129), "cmp_ratio"),
        (indexer.threads(0), "threads"),
        (indexer.layouts(Paged, Paged), "layout_q"),
        (indexer.layouts(Padded, Packed), "layout_k"),
    ];
    for (indexer, name) in
        missing_kernels.map(|kernel| (indexer.kernel(kernel), "kernel")).chain(wrong)
    {
        assert_fault(indexer.select(&call.inputs()), Attribute, name);
        assert_fault(indexer.plan(&call.inputs()), Attribute, name);
    }
    for (name, right, wrong) in [
        ("topk", "8192", ["0", "8193", "2.5"]),
        ("quant_mode", "5", ["0", "6", "fp8"]),
        ("mask_mode", "0", ["1", "-3", ""]),
        ("cmp_ratio", "128", ["0", "129", "99999999999999999999999"]),
        ("layout_q", "TND", ["T N D", "BNSD", ""]),
        ("layout_k", "PA_BSND", ["PA", "0", "TND2"]),
        ("return_value", "0", ["2", "-1", "maybe"]),
    ] {
        assert_eq!(indexer.set(name, right), Ok(true));
        wrong.into_iter().for_each(|text| assert_fault(indexer.set(name, text), Attribute, name));
    }
    assert_eq!(indexer.set("format", "pt"), Ok(false));
    let expected = Indexer::new().topk(8192).quant_mode(QuantMode::MxFp4).cmp_ratio(128);
    assert_eq!(format!("{indexer:?}"), format!("{:?}", expected.layouts(Packed, Paged)));
    assert_fault("sse".parse::<Kernel>(), Attribute, "kernel");
}

#[test]
fn planning_from_sizes_checks_what_it_is_given() {
    let (indexer, none) = (Indexer::new(), Inputs::new());
    let sized = |batch, heads| Sizes::new(batch, heads).max_seqlen_q(4).max_seqlen_k(8);
    let too_long = none.seqused_k(Tensor::i32(&[1], &[9]));
    assert_fault(indexer.plan_from_sizes(sized(0, 1), &none), Shape, "batch");
    assert_fault(indexer.plan_from_sizes(sized(1, 65), &none), Shape, "heads");
    assert_fault(
        indexer.plan_from_sizes(sized(1, 1).max_seqlen_k(0), &none),
        Shape,
        "max_seqlen_k",
    );
    assert_fault(indexer.plan_from_sizes(Sizes::new(1, 1), &none), Attribute, "max_seqlen_q");
    assert_fault(indexer.plan_from_sizes(sized(1, 1), &too_long), Value, "seqused_k");
    assert_fault(indexer.topk(0).plan_from_sizes(sized(1, 1), &none), Attribute, "topk");
}
