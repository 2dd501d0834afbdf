//! The lightning indexer's reference case: which keys should each query attend to?
//!
//! Every element is 1, so each of 64 heads has a dot product of 128 with every key, and each score
//! is 64 · 0.01 · 128 = 81.92. Equal scores keep their order, and -1 fills the rest of a row.

use std::error::Error;

use rucx_indexer::{HEAD_DIM, Indexer, Inputs, QuantMode, Tensor, Workspace, bf16};

const BATCH: usize = 2;
const QUERIES: usize = 4;
const KEYS: usize = 8;
const HEADS: usize = 64;
const TOPK: usize = 512;
/// 1.0 in FP8 E4M3.
const ONE: u8 = 0x38;

fn main() -> Result<(), Box<dyn Error>> {
    let q = vec![ONE; BATCH * QUERIES * HEADS * HEAD_DIM];
    let k = vec![ONE; BATCH * KEYS * HEAD_DIM];
    let inputs = Inputs::new()
        .q(Tensor::e4m3(&[BATCH, QUERIES, HEADS, HEAD_DIM], &q))
        .k(Tensor::e4m3(&[BATCH, KEYS, 1, HEAD_DIM], &k))
        .w(Tensor::f32(&[BATCH, QUERIES, HEADS], &[0.01; BATCH * QUERIES * HEADS]))
        .q_descale(Tensor::f32(&[BATCH, QUERIES, HEADS], &[1.0; BATCH * QUERIES * HEADS]))
        .k_descale(Tensor::f32(&[BATCH, KEYS, 1], &[1.0; BATCH * KEYS]));

    // Plan and allocate once. The plan serves any data of these lengths.
    let indexer = Indexer::new().quant_mode(QuantMode::Fp8).topk(TOPK).return_value(true);
    let plan = indexer.plan(&inputs)?;
    let mut workspace = Workspace::new(&plan)?;
    let mut indices = vec![0; BATCH * QUERIES * TOPK];
    let mut values = vec![bf16::ZERO; indices.len()];

    // A run allocates nothing.
    plan.run(&inputs, &mut workspace, &mut indices, Some(&mut values))?;

    let first_ten: Vec<_> = indices[..10].iter().map(i32::to_string).collect();
    println!("indices: {}", first_ten.join(" "));
    println!("values: {:?}", &values[..10]);

    for (at, (&index, value)) in indices.iter().zip(&values).enumerate() {
        let place = at % TOPK;
        let expected = if place < KEYS { (place as i32, 82.0) } else { (-1, f32::NEG_INFINITY) };
        if (index, value.to_f32()) != expected {
            return Err(format!("output {at} is ({index}, {value}), not {expected:?}").into());
        }
    }
    Ok(())
}
