//! `rucx indexer`: runs the lightning indexer on a safetensors file.

mod tensors;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::thread::available_parallelism;

use anyhow::{Context, Result, anyhow, bail};
use rucx_indexer::{Indexer, Inputs, Kernel, Selection};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use zerocopy::IntoBytes;

use self::tensors::Input;
use crate::replace::replace_file;

const MOST_THREADS: u16 = 1024;

/// Select each query's best keys with the quantised lightning indexer
///
/// The input holds the tensors q, k, w, q_descale and k_descale, and as needed cu_seqlens_q,
/// cu_seqlens_k, seqused_q, seqused_k, cmp_residual_k, block_table and output_idx_offset.
/// PyTorch's float8_e8m0fnu, float4_e2m1fn_x2, int64 and 0-d tensors are read as it saves them.
///
/// Its metadata may set topk (2048), quant_mode (1), mask_mode (0), cmp_ratio (1), layout_q (BSND),
/// layout_k (BSND) and return_value (0). A near miss of these names is an error, and other
/// metadata is ignored.
#[derive(Debug, clap::Args)]
#[command(after_help = "Example:\n  rucx indexer --input in.safetensors --output out.safetensors")]
pub(crate) struct Args {
    /// The safetensors file to read
    #[arg(short, long, value_name = "FILE")]
    input: PathBuf,

    /// Where to write sparse_indices and, if return_value is 1, sparse_values
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,

    /// Threads. The result does not depend on them [default: one for each CPU]
    #[arg(short = 'T', long, value_name = "COUNT")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=i64::from(MOST_THREADS)))]
    threads: Option<u16>,

    /// avx512-bf16, avx512, avx2 or portable [default: the first that this CPU has]
    #[arg(long, value_name = "NAME")]
    kernel: Option<Kernel>,

    /// Run on this NVIDIA GPU, counted from 0, instead of the CPU. Only quant_mode 1 can
    #[arg(long, value_name = "N", conflicts_with_all = ["threads", "kernel"])]
    gpu: Option<u16>,
}

pub(crate) fn run(args: &Args) -> Result<ExitCode> {
    let cpus = available_parallelism().map_or(1, usize::from).min(MOST_THREADS.into());
    let indexer = Indexer::new()
        .threads(args.threads.map_or(cpus, usize::from))
        .kernel(args.kernel.unwrap_or_else(Kernel::best));
    let (input, output) = (args.input.display(), args.output.display());
    if is_same_file(&args.input, &args.output) {
        bail!("the output {output} is the same file as the input {input}; give --output another");
    }
    let file = fs::read(&args.input).with_context(|| format!("cannot read {input}"))?;
    let selection = select(indexer, args.gpu, &file).with_context(|| input.to_string())?;
    replace_file(&args.output, &serialise(&selection)?)
        .with_context(|| format!("cannot write {output}"))?;
    Ok(ExitCode::SUCCESS)
}

fn select(mut indexer: Indexer, gpu: Option<u16>, file: &[u8]) -> Result<Selection> {
    let (_, header) = SafeTensors::read_metadata(file).with_context(|| match file {
        [b'P', b'K', 3, 4, ..] => {
            "a zip archive, as `torch.save` writes; save it with `safetensors.torch.save_file`"
        }
        _ => "not a safetensors file",
    })?;
    let metadata = header.metadata().iter().flatten();
    indexer.set_from_metadata(metadata.map(|(name, text)| (name.as_str(), text.as_str())))?;
    let tensors = SafeTensors::deserialize(file).context("not a safetensors file")?;
    // `metadata` is CANN's plan, which never changes a result.
    let names = header.offset_keys().into_iter().filter(|name| name != "metadata");
    let given = names.map(|name| Input::read(&tensors, name, indexer.get_quant_mode()));
    let (given, mut inputs) = (given.collect::<Result<Vec<_>>>()?, Inputs::new());
    given.iter().try_for_each(|input| inputs.set(&input.name, input.tensor()))?;
    let selection = match gpu {
        Some(ordinal) => indexer.select_on_gpu(ordinal, &inputs),
        None => indexer.select(&inputs),
    };
    selection.map_err(|error| match given.iter().find_map(|input| input.note_on(&error)) {
        Some(note) => anyhow!("{error}; {note}"),
        None => error.into(),
    })
}

fn serialise(selection: &Selection) -> Result<Vec<u8>> {
    let Selection { shape, indices, values, .. } = selection;
    let view = |dtype, bytes| TensorView::new(dtype, shape.clone(), bytes);
    let mut tensors = vec![("sparse_indices", view(Dtype::I32, indices.as_bytes())?)];
    if let Some(values) = values {
        tensors.push(("sparse_values", view(Dtype::BF16, values.as_bytes())?));
    }
    Ok(safetensors::serialize(tensors, None)?)
}

/// By any path or link. A terminal or a socket can be both input and output.
fn is_same_file(input: &Path, output: &Path) -> bool {
    let identity = |path| {
        fs::metadata(path).ok().filter(fs::Metadata::is_file).map(|file| (file.dev(), file.ino()))
    };
    identity(input).is_some_and(|input| Some(input) == identity(output))
}
