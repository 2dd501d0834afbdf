//! Modules, launches and the model of `rucx_copy`.

use std::sync::Arc;

use crate::*;

const PTX: &str = include_str!("../../../../ucp/src/device/cuda/copy.ptx");
const ILLEGAL_ADDRESS: c_int = 700;

fn module(ptx: &str) -> Result<Arc<Module>> {
    Module::load(&Arc::new(Context::retain(0).unwrap()), ptx)
}

/// Launches `warps` warps on a list of destinations, sources and lengths.
fn launch(ranges: &[[u64; 3]], warps: u32) -> Kernel {
    let kernel = module(PTX).unwrap().kernel(c"rucx_copy").unwrap();
    let (list, count) = (device(size_of_val(ranges)), ranges.len() as u32);
    let shape = Launch { grid: [warps, 1, 1], threads: 32, shared_bytes: 0 };
    let arguments = [(&raw const list).cast(), (&raw const count).cast()];
    unsafe {
        cuMemcpy(list, ranges.as_ptr() as u64, size_of_val(ranges)).unwrap();
        kernel.launch(shape, CU_STREAM_LEGACY, &arguments).unwrap();
    }
    kernel
}

#[test]
fn each_warp_copies_one_range_when_the_stream_runs() {
    run(|| {
        let (source, host, other) = (filled(7), pinned(), device(LEN));
        let _kernel = launch(&[[host, source, 3], [other, source, 1], [host + 9, source, 1]], 2);
        assert_eq!(load_byte(host), 0);
        unsafe { cuCtxSynchronize() }.unwrap();
        assert_eq!([2, 3, 9].map(|offset| load_byte(host + offset)), [7, 0, 0]);
        assert_eq!(peek(other), 7);
    });
}

#[test]
fn unreachable_memory_ruins_the_context() {
    fn faults(source: u64) {
        let _kernel = launch(&[[device(LEN), source, 8]], 1);
        assert_eq!(code(unsafe { cuCtxSynchronize() }), ILLEGAL_ADDRESS);
        assert_eq!(code(unsafe { cuMemAlloc_v2(&mut 0, 1) }), ILLEGAL_ADDRESS);
    }
    run(|| faults(PTX.as_ptr() as u64));
    run(|| faults(device(LEN) + LEN as u64 - 7));
    run(|| {
        use_gpu(1);
        let on_other_gpu = device(LEN);
        use_gpu(0);
        faults(on_other_gpu);
    });
}

#[test]
fn a_kernel_needs_its_ptx_and_a_model() {
    run(|| {
        let renamed = module(&PTX.replace("rucx_copy", "unmodelled")).unwrap();
        for name in [c"rucx_copy", c"unmodelled"] {
            assert_eq!(renamed.kernel(name).unwrap_err().code(), 500);
        }
    });
    start(with("no-kernels"), |_| assert_eq!(module(PTX).unwrap_err().code(), 222)).join();
}

#[test]
fn a_module_must_outlive_its_launches() {
    run(|| {
        drop(launch(&[[0; 3]], 1));
        assert_eq!(calls(c"undefined"), 1);
    });
}
