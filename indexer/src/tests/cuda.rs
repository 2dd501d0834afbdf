//! The GPU against the reference and the CPU, and the checks and tables that need no GPU.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ptr;

use half::bf16;
use rucx_sys::cuda;
use rucx_testkit::{Rng, allocations, for_seeds, rng, skip};
use zerocopy::IntoBytes;

use super::case::{Call, Case, Head, LAYOUTS, Row, number};
use super::reference;
use super::scores::{Subject, conforms};
use super::selection::with_scores;
use crate::QuantMode::Fp8;
use crate::gpu::check_without_data;
use crate::gpu::driver::Buffer;
use crate::gpu::schedule::{PASS_RANKS, Schedule};
use crate::{
    ErrorKind, Gpu, GpuPointers, Indexer, Inputs, Layout, Mask, QuantMode, Result, Tensor,
};

/// GPU 0, or a skip. A GPU that is there and new enough must open.
macro_rules! require_gpu {
    () => {
        match Gpu::open(0) {
            Err(error) if !has_a_real_gpu() => {
                skip!(hardware: error, "an NVIDIA GPU of compute capability 8.9 or later")
            }
            opened => opened.unwrap(),
        }
    };
}

fn has_a_real_gpu() -> bool {
    let Ok(context) = cuda::Context::retain(0) else { return false };
    let attribute = |attribute| context.attribute(attribute).unwrap_or(0);
    let major = attribute(cuda::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
    let minor = attribute(cuda::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    // SAFETY: both names are C strings, and the driver is loaded already.
    let is_stand_in = unsafe {
        use rucx_testkit::libc::{RTLD_LAZY, dlopen, dlsym};
        let driver = dlopen(c"libcuda.so.1".as_ptr(), RTLD_LAZY);
        !dlsym(driver, c"rucx_stand_in_calls".as_ptr()).is_null()
    };
    (major, minor) >= (8, 9) && !is_stand_in
}

fn select(gpu: &mut Gpu, call: &Call) -> Vec<Row> {
    let selection = gpu.select(&call.indexer, &call.inputs()).unwrap();
    call.used_rows(selection.indices, selection.values.unwrap())
}

#[track_caller]
fn assert_fault<T>(result: Result<T>, kind: ErrorKind, name: &str) {
    let error = result.err().unwrap_or_else(|| panic!("{name} was accepted"));
    assert_eq!((error.kind(), error.name()), (kind, name), "{error}");
}

/// A batch of small integers. Its sums are exact in any order, so the CPU gives the same bits.
fn exact_case(heads: usize, lengths: &[(usize, usize)], rng: &mut Rng) -> Case {
    let mut case = Case::random(Fp8, heads, &vec![(0, 0); lengths.len()], rng);
    let mut head = |scale: f32| Head {
        elements: (0..128).map(|_| [0, 0x38, 0xB8, 0x40, 0xC0][rng.usize(..5)]).collect(),
        scales: number(Fp8, scale * f32::from(rng.i8(-1..8))),
        weight: number(Fp8, rng.i8(-2..3).into()),
    };
    for (sequence, &(queries, keys)) in case.sequences.iter_mut().zip(lengths) {
        sequence.queries = (0..queries).map(|_| (0..heads).map(|_| head(1.0)).collect()).collect();
        sequence.keys = (0..keys).map(|_| head(0.37)).collect();
    }
    case
}

#[test]
fn scores_match_the_reference() {
    let gpu = RefCell::new(require_gpu!());
    conforms(Subject { mode: Fp8, select: &|call| select(&mut gpu.borrow_mut(), call) });
}

/// The large products cancel, so the score shows what the sum lost of the small ones.
#[test]
fn small_products_are_not_lost_beside_large_ones() {
    let mut gpu = require_gpu!();
    let mut case = Case::random(Fp8, 1, &[(1, 0x7F)], &mut rng());
    let sequence = &mut case.sequences[0];
    sequence.queries[0][0].elements.fill(0x38);
    (sequence.queries[0][0].elements[0], sequence.queries[0][0].elements[127]) = (0x7E, 0x7E);
    for (byte, key) in (0..).zip(&mut sequence.keys) {
        key.elements.fill(byte);
        (key.elements[0], key.elements[127]) = (0x7E, 0xFE);
    }
    reference::check(&case, &select(&mut gpu, &case.padded()));
}

#[test]
fn every_number_of_heads_selects_as_on_the_cpu() {
    let (mut gpu, rng) = (require_gpu!(), &mut rng());
    for heads in 1..=64 {
        let mut call = exact_case(heads, &[(heads % 9 + 1, 200)], rng).padded();
        call.indexer = call.indexer.topk(heads * 4);
        assert_eq!(select(&mut gpu, &call), call.select(), "{heads} heads");
    }
}

#[test]
fn ragged_batches_select_as_on_the_cpu_in_every_layout() {
    let mut gpu = require_gpu!();
    for_seeds(24, |rng| {
        let mut upto = |limits: [usize; 3]| {
            let limit = limits[rng.usize(..3)];
            rng.usize(..limit)
        };
        let lengths = [(); 4].map(|()| (upto([2, 10, 90]), upto([3, 300, 12_000])));
        let topk = 1 + upto([8, 600, 8192]);
        let mut case = exact_case([3, 32, 64][rng.usize(..3)], &lengths, rng);
        if rng.bool() {
            case = case.causal([1, 2, 4, 128][rng.usize(..4)], rng);
        }
        let (layout_q, layout_k) = LAYOUTS[rng.usize(..4)];
        let mut call = case.lay_out(layout_q, layout_k, rng);
        call.indexer = call.indexer.topk(topk);
        call.put_offsets(&[0, 1000, 7, i32::MAX - 12_000]);
        assert!(select(&mut gpu, &call) == call.select(), "{lengths:?} {:?}", call.indexer);
    });
}

#[test]
fn a_long_query_selects_as_on_the_cpu_in_any_order_of_scores() {
    const KEYS: usize = 150_001;
    let mut gpu = require_gpu!();
    let step = |at: usize| bf16::from_bits((0x1000 + at / 7) as u16).to_f32();
    let any_bits = |at: usize| f32::from_bits((at as u32).wrapping_mul(0x9E37_79B9) & !0x7FFF);
    let mostly_nan = |at: usize| if at % 999 == 5 { -f32::MAX } else { f32::NAN };
    let orders: [&dyn Fn(usize) -> f32; 6] =
        [&step, &|at| -step(at), &|_| -0.0, &|at| step(at * 7919 % KEYS), &any_bits, &mostly_nan];
    for order in orders {
        let mut call = with_scores(&Vec::from_iter((0..KEYS).map(order))).padded();
        for topk in [1, 33, 2048, 8191, 8192] {
            call.indexer = call.indexer.topk(topk);
            assert!(select(&mut gpu, &call) == call.select(), "top {topk}");
        }
    }
}

/// With more rows than multiprocessors, `topk` decides how many threads a row gets.
#[test]
fn many_rows_select_as_on_the_cpu_with_a_large_topk() {
    let (mut gpu, rng) = (require_gpu!(), &mut rng());
    let mut call = exact_case(2, &[(300, 9000)], rng).causal(1, rng).padded();
    for topk in [1100, 4096, 4097, 8192] {
        call.indexer = call.indexer.topk(topk);
        assert!(select(&mut gpu, &call) == call.select(), "top {topk}");
    }
}

#[test]
fn a_batch_that_exceeds_the_workspace_is_taken_in_passes() {
    let (mut gpu, rng) = (require_gpu!(), &mut rng());
    let mut call = exact_case(1, &[(700, 40_000), (300, 30_000)], rng).causal(1, rng).padded();
    call.indexer = call.indexer.topk(100).threads(4);
    assert!(select(&mut gpu, &call) == call.select());
    assert!(gpu.workspace_bytes() <= 40 << 20, "{gpu:?}");
}

#[test]
fn vllms_cache_is_read_in_place_on_the_callers_stream() {
    let mut gpu = require_gpu!();
    let (context, mut stream) = (gpu.context.clone(), ptr::null_mut());
    // SAFETY: the result goes to a writable variable.
    let create = || unsafe { cuda::cuStreamCreate(&mut stream, cuda::CU_STREAM_NON_BLOCKING) };
    context.enter(create).unwrap();
    // SAFETY: the stream exists until the end of the test.
    let finish = || context.enter(|| unsafe { cuda::cuStreamSynchronize(stream) }).unwrap();
    for_seeds(6, |rng| {
        let case = exact_case(64, &[(2, 5000), (1, 64), (3, 1)], rng).causal(1, rng);
        let mut call = case.lay_out(Layout::Packed, Layout::Paged, rng);
        call.indexer = call.indexer.topk(200).return_value(false);
        let (k, scales) = (&call.tensors["k"], &call.tensors["k_descale"]);
        let size = k.shape[1];
        let pages = k.bytes.chunks(size * 128).zip(scales.bytes.chunks(size * 4));
        let cache = Vec::from_iter(pages.flat_map(|(keys, scales)| [keys, scales].concat()));
        let inputs = call.inputs().fp8_cache(&cache, size).unwrap();
        let expected = call.indexer.select(&inputs).unwrap().indices;
        assert_eq!(gpu.select(&call.indexer, &inputs).unwrap().indices, expected);

        let upload = |bytes: &[u8]| Buffer::copy_of(&context, bytes).unwrap();
        let [q, w, q_descale] =
            ["q", "w", "q_descale"].map(|name| upload(&call.tensors[name].bytes));
        let mut found = vec![-2; expected.len()];
        let (on_gpu, indices) = (upload(&cache), upload(found.as_bytes()));
        let pointers = GpuPointers::new()
            .q(q.address)
            .k(on_gpu.address)
            .w(w.address)
            .q_descale(q_descale.address)
            .k_descale(on_gpu.address + 128 * size as u64)
            .sparse_indices(indices.address);
        // SAFETY: the buffers have the planned shapes, and outlast the stream's work.
        unsafe {
            assert!(gpu.plan_raw(&call.indexer.topk(0), &inputs, stream).is_err());
            assert_fault(gpu.run_raw(&pointers, stream), ErrorKind::Plan, "plan");
            gpu.plan_raw(&call.indexer, &inputs, stream).unwrap();
            assert_fault(gpu.run_raw(&pointers.q(q.address + 8), stream), ErrorKind::Value, "q");
            finish();
            indices.read(found.as_mut_bytes()).unwrap();
            assert!(found.iter().all(|index| *index == -2), "a refused run wrote");
            assert_eq!(allocations(|| gpu.run_raw(&pointers, stream).unwrap()), 0);
        }
        finish();
        indices.read(found.as_mut_bytes()).unwrap();
        assert_eq!(found, expected);
    });
    // SAFETY: the stream is idle, and not used again.
    context.enter(|| unsafe { cuda::cuStreamDestroy_v2(stream) }).unwrap();
}

#[test]
fn wrong_inputs_are_refused_as_on_the_cpu_before_a_gpu_is_opened() {
    let rng = &mut rng();
    let case = Case::random(Fp8, 3, &[(2, 40), (3, 17)], rng).causal(4, rng);
    let mut valid = case.lay_out(Layout::Packed, Layout::Paged, rng);
    valid.put_offsets(&[5]);
    let on_no_gpu = |call: &Call| call.indexer.select_on_gpu(u16::MAX, &call.inputs());
    assert_fault(on_no_gpu(&valid), ErrorKind::Gpu, "gpu");
    for (name, tensor) in &valid.tensors {
        let mut call = valid.clone();
        let bytes = &mut call.tensors.get_mut(name).unwrap().bytes;
        match tensor.dtype {
            crate::DType::I32 => bytes.fill(0xFF),
            _ => bytes.push(0),
        }
        assert_eq!(on_no_gpu(&call).unwrap_err(), call.indexer.select(&call.inputs()).unwrap_err());
    }
    for &mode in &QuantMode::ALL[1..] {
        let call = Case::random(mode, 1, &[(1, 1)], rng).padded();
        assert_fault(on_no_gpu(&call), ErrorKind::Attribute, "quant_mode");
    }
}

#[test]
fn strides_and_pointers_must_be_aligned() {
    let rng = &mut rng();
    let call = Case::random(Fp8, 1, &[(1, 1)], rng).lay_out(Layout::Padded, Layout::Paged, rng);
    let check = |k_stride, scale_stride| {
        let k = Tensor::e4m3(&call.tensors["k"].shape, &[]).page_stride(k_stride);
        let scales = Tensor::f32(&call.tensors["k_descale"].shape, &[]).page_stride(scale_stride);
        check_without_data(&call.indexer, &call.inputs().k(k).k_descale(scales)).map(drop)
    };
    check(200_016, 5004).unwrap();
    assert_fault(check(200_008, 5004), ErrorKind::Shape, "k");
    assert_fault(check(200_016, 5002), ErrorKind::Shape, "k_descale");

    let all = GpuPointers::new().q(16).k(16).w(4).q_descale(4).k_descale(4).sparse_indices(4);
    let (without_values, with_values) = (Indexer::new(), Indexer::new().return_value(true));
    all.check(&without_values).unwrap();
    all.sparse_values(2).check(&with_values).unwrap();
    assert_fault(all.k(8).check(&without_values), ErrorKind::Value, "k");
    assert_fault(all.w(0).check(&without_values), ErrorKind::Missing, "w");
    assert_fault(all.check(&with_values), ErrorKind::Missing, "sparse_values");
    assert_fault(
        all.sparse_values(2).check(&without_values),
        ErrorKind::Unexpected,
        "sparse_values",
    );
}

#[test]
fn a_schedule_scores_each_tile_once_in_a_bounded_buffer() {
    for_seeds(40, |rng| {
        let (batch, queries, keys) = (rng.usize(1..6), rng.usize(1..40), 1 << rng.usize(..20));
        let [used_q, used_k] = [queries, keys]
            .map(|room| Vec::from_iter((0..batch).map(|_| rng.i32(0..=room as i32))));
        let inputs = Inputs::new()
            .q(Tensor::e4m3(&[batch, queries, 1, 128], &[]))
            .k(Tensor::e4m3(&[batch, keys, 1, 128], &[]))
            .w(Tensor::f32(&[batch, queries, 1], &[]))
            .q_descale(Tensor::f32(&[batch, queries, 1], &[]))
            .k_descale(Tensor::f32(&[batch, keys, 1], &[]))
            .seqused_q(Tensor::i32(&[batch], &used_q))
            .seqused_k(Tensor::i32(&[batch], &used_k));
        let indexer = Indexer::new().mask(Mask::Causal);
        let problem = check_without_data(&indexer, &inputs).unwrap();
        let schedule = Schedule::new(&indexer, &problem, rng.usize(1..200)).unwrap();
        assert!(schedule.ranks <= PASS_RANKS);
        let visits = schedule.visits();
        assert_eq!(visits.len(), batch * queries);
        for (row, visits) in visits.iter().enumerate() {
            let keys = problem.lengths.sequence(row / queries).visible(&indexer, row % queries);
            assert!(
                visits.len() * 16 >= keys && visits.iter().all(|count| *count == 1),
                "row {row}"
            );
        }
    });
}
