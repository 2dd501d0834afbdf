//! The lightning indexer on arrays and tensors. `rucx.Indexer` makes the outputs, and calls this.
#![allow(unsafe_code)]

use std::sync::Mutex;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use rucx_indexer::{
    DType, ErrorKind, HEAD_DIM, Indexer, Inputs, QuantMode, Tensor, Workspace, bf16,
};
use rucx_ucp::{Error, MemoryKind, Status};

use crate::buffer::{Array, Integers, Number, WriteBuffer};
use crate::error::{invalid, raise};
use crate::lock;

/// The inputs that hold data. The others hold integers.
const DATA: [&str; 5] = ["q", "k", "w", "q_descale", "k_descale"];
/// The bytes of a key and its scale in the FP8 cache of DeepGEMM and vLLM.
const CACHE_ENTRY: usize = HEAD_DIM + DType::F32.bytes();

pub(crate) fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<IndexerCore>()
}

fn refused(error: rucx_indexer::Error) -> PyErr {
    let is_resource = error.kind() == ErrorKind::Resource;
    let status = if is_resource { Status::ExceedsLimit } else { Status::InvalidParam };
    raise(Error::new(status, error.to_string()))
}

/// An input, borrowed or copied.
enum Input {
    Data { array: Array, dtype: DType, page_stride: Option<usize> },
    Integers { shape: Vec<usize>, values: Vec<i32> },
}

impl Input {
    fn data(name: &str, object: &Bound<'_, PyAny>, mode: QuantMode) -> PyResult<Self> {
        let array = Array::of(object)?;
        if array.kind != MemoryKind::Host {
            let cause = format!("{name} is on a GPU, and from Python the indexer runs on the CPU");
            return Err(raise(Error::new(Status::Unsupported, cause)));
        }
        let is_element = matches!(name, "q" | "k");
        let dtype = match (array.number, array.element_bytes) {
            // NumPy has no FP8, so its bytes stand for it.
            (Number::Unsigned, 1) if is_element && mode != QuantMode::Int8 => mode.element_dtype(),
            (Number::Unsigned, 1) => DType::U8,
            (Number::E8M0, 1) if !is_element && mode.scale_dtype() == DType::U8 => DType::U8,
            (Number::E2M1Pair, 1) if is_element && mode == QuantMode::MxFp4 => DType::U8,
            (Number::E4M3, 1) => DType::E4M3,
            (Number::Signed, 1) => DType::I8,
            (Number::Float, 2) => DType::F16,
            (Number::Float, 4) => DType::F32,
            _ => {
                let expected = match name {
                    "q" | "k" => mode.element_dtype(),
                    "w" => mode.weight_dtype(),
                    _ => mode.scale_dtype(),
                };
                let found = object.getattr("dtype").map_or("unknown".into(), |it| it.to_string());
                return Err(invalid(format!("{name} has dtype {found}, expected {expected}")));
            }
        };
        let page_stride = match array.is_contiguous_from(0) {
            true => None,
            false
                if name.starts_with('k') && array.is_contiguous_from(1) && array.stride(0) > 0 =>
            {
                Some(array.stride(0).cast_unsigned())
            }
            false => return Err(invalid(format!("{name} is not contiguous in row-major order"))),
        };
        Ok(Self::Data { array, dtype, page_stride })
    }

    fn integers(name: &str, object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let Integers { shape, values } = Integers::of(name, object)?;
        let narrow = |value| {
            i32::try_from(value)
                .map_err(|_| invalid(format!("{name} holds {value}, which is no I32")))
        };
        Ok(Self::Integers {
            shape,
            values: values.into_iter().map(narrow).collect::<PyResult<_>>()?,
        })
    }

    fn tensor(&self) -> Tensor<'_> {
        match self {
            Self::Integers { shape, values } => Tensor::i32(shape, values),
            Self::Data { array, dtype, page_stride } => {
                let tensor = Tensor::new(*dtype, &array.shape, self.bytes());
                page_stride.map_or(tensor, |stride| tensor.page_stride(stride))
            }
        }
    }

    /// From its first element to the end of its last.
    fn bytes(&self) -> &[u8] {
        let Self::Data { array, page_stride, .. } = self else { return &[] };
        let len = match page_stride {
            Some(stride) => stride * (array.shape[0] - 1) + array.bytes_from(1),
            None => array.bytes_from(0),
        };
        // SAFETY: the elements lie in one allocation of host memory, which `array` keeps. A thread
        // that writes them meanwhile garbles the scores, which decide no address.
        if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(array.as_ptr(), len) } }
    }

    /// The keys in a page, if this is a whole FP8 cache.
    fn cache_page_size(&self) -> Option<usize> {
        match self {
            Self::Data { array, dtype: DType::E4M3, page_stride: None } => match array.shape[..] {
                [_, size, CACHE_ENTRY] | [_, size, 1, CACHE_ENTRY] => Some(size),
                _ => None,
            },
            _ => None,
        }
    }
}

/// An output as a slice of numbers for which any bits will do.
fn elements<'a, T>(name: &str, output: &'a mut WriteBuffer) -> PyResult<&'a mut [T]> {
    let start = output.as_ptr().cast::<T>();
    if output.len() == 0 {
        return Ok(&mut []);
    }
    if output.kind() != MemoryKind::Host || !start.is_aligned() {
        return Err(invalid(format!("{name} must be aligned memory of the host")));
    }
    // SAFETY: it is writable, aligned host memory, which `rucx.Indexer` has just made for this call.
    Ok(unsafe { std::slice::from_raw_parts_mut(start, output.len() / size_of::<T>()) })
}

/// The attributes of an indexer, and the memory and threads that its runs reuse.
#[pyclass(frozen, module = "rucx._native")]
struct IndexerCore {
    indexer: Indexer,
    mode: QuantMode,
    /// Each with the process that has its threads. The lock is taken only with the GIL, so no fork
    /// finds it held.
    idle: Mutex<Vec<(u32, Workspace)>>,
}

#[pymethods]
impl IndexerCore {
    #[new]
    fn new(attributes: Vec<(String, String)>, threads: usize) -> PyResult<Self> {
        let (mut indexer, mut mode) = (Indexer::new().threads(threads), QuantMode::Fp8);
        for (name, text) in &attributes {
            indexer.set(name, text).map_err(refused)?;
            if name == "quant_mode" {
                mode = text.parse().ok().and_then(QuantMode::from_number).unwrap_or(mode);
            }
        }
        Ok(Self { indexer, mode, idle: Mutex::default() })
    }

    /// Checks the inputs, which are given by name, and fills the outputs.
    fn run(
        &self,
        inputs: &Bound<'_, PyDict>,
        mut indices: WriteBuffer,
        mut values: Option<WriteBuffer>,
    ) -> PyResult<()> {
        let (py, mut given) = (inputs.py(), Vec::new());
        for (name, object) in inputs.iter().filter(|(_, object)| !object.is_none()) {
            let name: String = name.extract()?;
            let input = match DATA.contains(&&*name) {
                true => Input::data(&name, &object, self.mode)?,
                false => Input::integers(&name, &object)?,
            };
            given.push((name, input));
        }
        let has_key_scales = given.iter().any(|(name, _)| name == "k_descale");
        let mut inputs = Inputs::new();
        for (name, input) in &given {
            match input.cache_page_size().filter(|_| name == "k" && !has_key_scales) {
                Some(size) => inputs = inputs.fp8_cache(input.bytes(), size).map_err(refused)?,
                None => inputs.set(name, input.tensor()).map_err(refused)?,
            }
        }
        let indices = elements::<i32>("indices", &mut indices)?;
        let values =
            values.as_mut().map(|values| elements::<bf16>("values", values)).transpose()?;

        let process = std::process::id();
        let mut workspace =
            lock(&self.idle).pop().filter(|idle| idle.0 == process).map(|idle| idle.1);
        let ran = py.detach(|| {
            let plan = self.indexer.plan(&inputs)?;
            let workspace = match &mut workspace {
                Some(workspace) => workspace,
                None => workspace.insert(Workspace::new(&plan)?),
            };
            workspace.reserve(&plan)?;
            plan.run(&inputs, workspace, indices, values)
        });
        lock(&self.idle).extend(workspace.map(|workspace| (process, workspace)));
        ran.map_err(refused)
    }
}
