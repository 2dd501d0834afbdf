//! A file's tensors as the operator's inputs. PyTorch saves some with another type or shape than the
//! operator's, and those are converted, which never changes a value.

use std::borrow::Cow;

use anyhow::{Result, bail, ensure};
use rucx_indexer::{DType, ErrorKind, QuantMode, Tensor};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

/// Stands for an `I64` that does not fit. The operator refuses it wherever it is used, and entries
/// that are not used may hold anything.
const TOO_WIDE: i32 = i32::MIN;

pub(super) struct Input<'a> {
    pub(super) name: String,
    dtype: DType,
    shape: Vec<usize>,
    bytes: Cow<'a, [u8]>,
    /// The first value that became [`TOO_WIDE`].
    too_wide: Option<i64>,
}

impl<'a> Input<'a> {
    pub(super) fn read(file: &SafeTensors<'a>, name: String, mode: QuantMode) -> Result<Self> {
        let view = file.tensor(&name)?;
        let dtype = dtype(&name, view.dtype(), mode)?;
        let (shape, bytes) = (view.shape().into(), view.data().into());
        let mut input = Self { name, dtype, shape, bytes, too_wide: None };
        match view.dtype() {
            Dtype::I64 => input.narrow(),
            Dtype::F4 => input.count_pairs()?,
            _ => {}
        }
        if input.shape.is_empty() {
            let scaled =
                input.name.strip_suffix("_descale").and_then(|name| file.tensor(name).ok());
            input
                .broadcast(scaled.and_then(|scaled| scale_shape(&scaled, mode)).unwrap_or(vec![1]));
        }
        Ok(input)
    }

    pub(super) fn tensor(&self) -> Tensor<'_> {
        Tensor::new(self.dtype, &self.shape, &self.bytes)
    }

    /// What the user must know to understand `error`, if it is about this input.
    pub(super) fn note_on(&self, error: &rucx_indexer::Error) -> Option<String> {
        let is_meant = error.kind() == ErrorKind::Value && error.name() == self.name;
        let value = self.too_wide.filter(|_| is_meant)?;
        Some(format!(
            "{} holds {value}, which does not fit in 32 bits and is read as {TOO_WIDE}",
            self.name
        ))
    }

    fn narrow(&mut self) {
        let values = self.bytes.as_chunks().0.iter().map(|&bytes| i64::from_le_bytes(bytes));
        self.too_wide = values.clone().find(|&value| i32::try_from(value).is_err());
        let narrowed = values.map(|value| i32::try_from(value).unwrap_or(TOO_WIDE));
        self.bytes = narrowed.flat_map(i32::to_le_bytes).collect();
    }

    /// The last axis of `F4` counts numbers, and the operator's counts the bytes that hold two each.
    fn count_pairs(&mut self) -> Result<()> {
        let Self { name, shape, .. } = self;
        let expected = rucx_indexer::HEAD_DIM;
        ensure!(
            shape.last() == Some(&expected),
            "{name} is F4 of shape {shape:?}, expected a last axis of {expected}"
        );
        shape.pop();
        shape.push(expected / 2);
        Ok(())
    }

    /// Repeats the one element of a 0-d tensor.
    fn broadcast(&mut self, shape: Vec<usize>) {
        self.bytes = self.bytes.repeat(shape.iter().product()).into();
        self.shape = shape;
    }
}

fn dtype(name: &str, dtype: Dtype, mode: QuantMode) -> Result<DType> {
    let is_scale = name.ends_with("_descale");
    Ok(match dtype {
        Dtype::F8_E4M3 => DType::E4M3,
        Dtype::I8 => DType::I8,
        Dtype::U8 => DType::U8,
        Dtype::F16 => DType::F16,
        Dtype::F32 => DType::F32,
        Dtype::I32 => DType::I32,
        Dtype::I64 if !is_scale && !["q", "k", "w"].contains(&name) => DType::I32,
        Dtype::F4 if mode == QuantMode::MxFp4 && !is_scale && name != "w" => DType::U8,
        Dtype::F8_E8M0 if mode.scale_dtype() == DType::U8 && !["q", "k", "w"].contains(&name) => {
            DType::U8
        }
        Dtype::F4 => bail!("{name} has dtype F4, which is only for q and k when quant_mode is 5"),
        Dtype::F8_E8M0 => {
            bail!("{name} has dtype F8_E8M0, which is only for scales when quant_mode is 3 or 5")
        }
        _ => {
            let expected = match name {
                "q" | "k" => mode.element_dtype(),
                "w" => mode.weight_dtype(),
                _ if is_scale => mode.scale_dtype(),
                _ => bail!(
                    "{name} has dtype {dtype}, but inputs besides q, k, w and their scales are I32 or I64"
                ),
            };
            bail!("{name} has dtype {dtype}, expected {expected} when quant_mode is {}", mode as u8)
        }
    })
}

/// The shape of the scales of `q` or `k`, unless one scale serves all of it.
fn scale_shape(scaled: &TensorView<'_>, mode: QuantMode) -> Option<Vec<usize>> {
    // An empty tensor's other axes are not bounded by the size of the file.
    let (_, heads) = scaled.shape().split_last().filter(|_| !scaled.data().is_empty())?;
    match mode {
        QuantMode::HiFloat8 => None,
        QuantMode::MxFp8 | QuantMode::MxFp4 => Some([heads, &[2, 2]].concat()),
        _ => Some(heads.into()),
    }
}
