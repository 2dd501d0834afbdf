//! The FP8 mode on an NVIDIA GPU: planning, and launching the kernels of `kernels.cu`.
//!
//! All that decides which memory a kernel touches comes from the host, where it is checked as for
//! the CPU. A run only launches.
#![allow(unsafe_code)]

pub(crate) mod driver;
mod host;
mod pointers;
pub(crate) mod schedule;

use std::ffi::c_void;
use std::sync::Arc;
use std::{fmt, ptr};

use rucx_sys::cuda::{self, CUdeviceptr, Context, Kernel, Launch, Module};
use zerocopy::IntoBytes;

use self::driver::{Buffer, Uploader, failed};
pub use self::pointers::GpuPointers;
use self::schedule::{GROUP, Pass, SCORE_WARPS, Schedule, TILE};
use crate::error::{fault, require};
use crate::indexer::TOPK;
use crate::problem::Problem;
use crate::{Indexer, Inputs, QuantMode, Result, Tensor};

/// The first compute capability that converts E4M3.
const OLDEST_GPU: (i32, i32) = (8, 9);
/// The shared memory that selecting needs for each of `topk`.
const SHARED_BYTES_PER_KEY: usize = 8;
/// The most of `topk` that one thread sorts.
const MAX_KEYS_PER_THREAD: usize = 8;
const _: () = assert!(*TOPK.end() <= 1024 * MAX_KEYS_PER_THREAD);

/// The parameter of every kernel.
#[derive(Clone, Copy)]
#[repr(C)]
struct Arguments {
    pointers: GpuPointers,
    rows: CUdeviceptr,
    tasks: CUdeviceptr,
    first_tasks: CUdeviceptr,
    pages: CUdeviceptr,
    ranks: CUdeviceptr,
    group_ranks: CUdeviceptr,
    k_stride: u64,
    k_descale_stride: u64,
    /// The reciprocal of the tiles in a page, in units of 2^-33 and rounded up. Multiplying by it
    /// divides any tile's number exactly. 0 if not paged.
    pages_per_tile: u64,
    page_size: u32,
    heads: u32,
    topk: u32,
    first_row: u32,
}

/// A plan whose tables are in the workspace.
struct Planned {
    indexer: Indexer,
    arguments: Arguments,
    passes: Vec<Pass>,
}

/// The indexer's kernels on one NVIDIA GPU, with a workspace and the latest plan.
///
/// It works in the GPU's primary context, as the CUDA runtime and PyTorch do. It serves one stream
/// at a time, and only [`QuantMode::Fp8`].
pub struct Gpu {
    pub(crate) context: Arc<Context>,
    processors: usize,
    score_32_heads: Kernel,
    score_64_heads: Kernel,
    select_best: Kernel,
    uploader: Uploader,
    workspace: Buffer,
    planned: Option<Planned>,
}

impl Gpu {
    /// Loads the driver, and has it compile the kernels for the GPU with this ordinal, which must
    /// have compute capability 8.9 or later.
    pub fn open(ordinal: u16) -> Result<Self> {
        let unusable = |error| fault!(Gpu, "gpu", "{ordinal} cannot be opened: {error}");
        let context = Arc::new(Context::retain(ordinal).map_err(unusable)?);
        let attribute = |attribute| context.attribute(attribute).map_err(unusable);
        let major = attribute(cuda::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = attribute(cuda::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        require!(
            (major, minor) >= OLDEST_GPU,
            Gpu,
            "gpu",
            "{ordinal} has compute capability {major}.{minor}, expected 8.9 (Ada, Hopper) or later"
        );
        let module = Module::load(&context, include_str!("kernels.ptx")).map_err(|error| {
            fault!(Gpu, "gpu", "{ordinal} cannot load kernels for CUDA 12.4 or later: {error}")
        })?;
        let kernel = |name| module.kernel(name).map_err(unusable);
        let select_best = kernel(c"select_best")?;
        let most = (SHARED_BYTES_PER_KEY * TOPK.end()) as i32;
        let limit = cuda::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the kernel is loaded in this context.
        let raise = || unsafe { cuda::cuFuncSetAttribute(select_best.raw(), limit, most) };
        context.enter(raise).map_err(unusable)?;
        Ok(Self {
            processors: attribute(cuda::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            score_32_heads: kernel(c"score_32_heads")?,
            score_64_heads: kernel(c"score_64_heads")?,
            select_best,
            uploader: Uploader::new(&context)?,
            workspace: Buffer::new(&context, 0)?,
            planned: None,
            context,
        })
    }

    /// The GPU memory that the workspace has now. It never shrinks.
    pub fn workspace_bytes(&self) -> usize {
        self.workspace.len
    }

    /// Checks `inputs`, and plans the runs that follow, such as every layer's in one step.
    ///
    /// Of `q`, `k`, `w` and the scales it reads only types, shapes and page strides, so their bytes
    /// may be empty. The strides must be multiples of 16 in `k`, and of 4 in `k_descale`. The `I32`
    /// inputs are read now, and go to the GPU in the order of `stream`. If the workspace must grow,
    /// it waits for the stream first. After an error there is no plan.
    ///
    /// # Safety
    ///
    /// `stream` must be a `CUstream` or `cudaStream_t` of this GPU's primary context, or null for
    /// the default stream, and not be capturing a graph. Work that `self` enqueued on one stream
    /// must finish before it uses another (`select` uses the default one), and before it is dropped.
    pub unsafe fn plan_raw(
        &mut self,
        indexer: &Indexer,
        inputs: &Inputs<'_>,
        stream: *mut c_void,
    ) -> Result<()> {
        self.planned = None;
        // SAFETY: passed on to the caller.
        unsafe { self.plan_checked(indexer, &check_without_data(indexer, inputs)?, stream) }
    }

    /// # Safety
    ///
    /// As for [`Self::plan_raw`].
    unsafe fn plan_checked(
        &mut self,
        indexer: &Indexer,
        problem: &Problem<'_>,
        stream: *mut c_void,
    ) -> Result<()> {
        self.planned = None;
        let Schedule { rows, tasks, first_tasks, pages, passes, ranks } =
            Schedule::new(indexer, problem, self.processors)?;
        let mut tables = Vec::new();
        let offsets = [rows.as_bytes(), tasks.as_bytes(), first_tasks.as_bytes(), pages.as_bytes()]
            .map(|table| {
                tables.extend_from_slice(table);
                tables.len() - table.len()
            });
        let ranks_offset = tables.len().next_multiple_of(256);
        let groups_offset = ranks_offset + ranks * size_of::<u16>();
        let needed = groups_offset + ranks / GROUP * size_of::<u16>();
        if needed > self.workspace.len {
            // SAFETY: the caller vouches for the stream.
            self.context.enter(|| unsafe { cuda::cuStreamSynchronize(stream) }).map_err(failed)?;
            // Leave room, so that the workspace is not reallocated at each decoding step.
            let len = needed.next_multiple_of(8 << 20);
            self.workspace = Buffer::new(&self.context, len)?;
        }
        // SAFETY: the caller vouches for the stream, and keeps `self` until its work is done.
        unsafe { self.uploader.upload(&self.workspace, tables, stream) }?;

        let address = |offset: usize| self.workspace.address + offset as u64;
        let [rows, tasks, first_tasks, pages] = offsets.map(address);
        let page_size = problem.keys.paging.map(|paging| paging.page_size);
        let arguments = Arguments {
            pointers: GpuPointers::new(),
            rows,
            tasks,
            first_tasks,
            pages,
            ranks: address(ranks_offset),
            group_ranks: address(groups_offset),
            k_stride: problem.keys.elements.page_stride as u64,
            k_descale_stride: problem.keys.scales.page_stride as u64,
            pages_per_tile: page_size.map_or(0, |size| (1u64 << 33).div_ceil((size / TILE) as u64)),
            page_size: page_size.unwrap_or(0) as u32,
            heads: problem.heads as u32,
            topk: indexer.topk as u32,
            first_row: 0,
        };
        self.planned = Some(Planned { indexer: *indexer, arguments, passes });
        Ok(())
    }

    /// Enqueues a run of the latest plan on `stream`. It neither allocates, copies nor waits.
    ///
    /// A graph may capture it, and be replayed until the next plan.
    ///
    /// # Safety
    ///
    /// Each pointer must be to memory that this GPU can reach, with the shape and stride that were
    /// planned; the outputs have `topk` elements for each query token. Until the run has finished,
    /// that memory must stay allocated, and nothing else may write it or read the outputs. `stream`
    /// is as for [`Self::plan_raw`], except that it may be capturing.
    pub unsafe fn run_raw(&mut self, pointers: &GpuPointers, stream: *mut c_void) -> Result<()> {
        let Some(Planned { indexer, arguments: planned, passes }) = &self.planned else {
            return Err(fault!(Plan, "plan", "is missing; call Gpu::plan_raw first"));
        };
        pointers.check(indexer)?;
        let score = if planned.heads <= 32 { &self.score_32_heads } else { &self.score_64_heads };
        for Pass { rows, shares } in passes {
            let arguments = Arguments {
                pointers: *pointers,
                first_tasks: planned.first_tasks + (shares.start * size_of::<u32>()) as u64,
                first_row: rows.start as u32,
                ..*planned
            };
            let launch = |kernel: &Kernel, blocks: usize, threads: usize, shared_bytes: usize| {
                let (threads, shared_bytes) = (threads as u32, shared_bytes as u32);
                let shape = Launch { grid: [blocks as u32, 1, 1], threads, shared_bytes };
                // SAFETY: the plan keeps the kernels within the workspace and the planned shapes,
                // and the caller vouches for the pointers and the stream.
                unsafe { kernel.launch(shape, stream, &[ptr::from_ref(&arguments).cast()]) }
                    .map_err(failed)
            };
            if !shares.is_empty() {
                launch(score, shares.len(), 32 * SCORE_WARPS, 0)?;
            }
            // Two smaller blocks fit a multiprocessor, and hide each other's latency.
            let is_small =
                rows.len() > self.processors && indexer.topk <= 512 * MAX_KEYS_PER_THREAD;
            let threads = if is_small { 512 } else { 1024 };
            launch(&self.select_best, rows.len(), threads, SHARED_BYTES_PER_KEY * indexer.topk)?;
        }
        Ok(())
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gpu")
            .field("indexer", &self.planned.as_ref().map(|planned| planned.indexer))
            .field("workspace_bytes", &self.workspace_bytes())
            .finish()
    }
}

fn check<'a>(indexer: &Indexer, inputs: &Inputs<'a>) -> Result<Problem<'a>> {
    indexer.check()?;
    require!(
        indexer.quant_mode == QuantMode::Fp8,
        Attribute,
        "quant_mode",
        "is {}, expected 1 (FP8) on a GPU; the other modes run only on the CPU",
        indexer.quant_mode as u8
    );
    Problem::check(indexer, inputs)
}

/// Checks inputs whose queries and keys the kernels are to read in place.
pub(crate) fn check_without_data<'a>(
    indexer: &Indexer,
    inputs: &Inputs<'a>,
) -> Result<Problem<'a>> {
    let mut inputs = *inputs;
    let Inputs { q, k, w, q_descale, k_descale, .. } = &mut inputs;
    for tensor in [q, k, w, q_descale, k_descale] {
        *tensor = tensor.map(Tensor::on_gpu);
    }
    let problem = check(indexer, &inputs)?;
    for (name, tensor, unit) in
        [("k", problem.keys.elements, 16), ("k_descale", problem.keys.scales, 4)]
    {
        let stride = tensor.page_stride;
        require!(
            stride.is_multiple_of(unit),
            Shape,
            name,
            "has a page stride of {stride} bytes, expected a multiple of {unit} on a GPU"
        );
    }
    Ok(problem)
}
