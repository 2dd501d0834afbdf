//! The kinds of memory, their bounds and their lifetimes.

use rucx_testkit::Exit;

use crate::*;

#[test]
fn device_memory_faults_on_the_cpu() {
    let mut child = start(with(""), |_| {
        use_gpu(0);
        load_byte(filled(1));
    });
    assert_eq!(child.wait(), Exit::Signal(libc::SIGSEGV));
}

#[test]
fn each_kind_has_its_attributes() {
    run(|| unsafe {
        let context = use_gpu(1).addr() as u64;
        let describe = |pointer| {
            [
                CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                CU_POINTER_ATTRIBUTE_IS_MANAGED,
                CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
                CU_POINTER_ATTRIBUTE_CONTEXT,
                CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            ]
            .map(|which| attribute(which, pointer))
        };
        let managed = made(|out| cuMemAllocManaged(out, LEN, CU_MEM_ATTACH_GLOBAL));
        let pooled = made(|out| cuMemAllocAsync(out, LEN, CU_STREAM_LEGACY));
        let mut own = [0u8; LEN];
        assert_eq!(describe(device(LEN) + 5), [2, 0, 1, context, 1]);
        assert_eq!((describe(managed), load_byte(managed)), ([2, 1, 0, context, 1], 0));
        assert_eq!(describe(pooled), [2, 0, 0, 0, 1]);
        assert_eq!(describe(pinned()), [1, 0, 0, context, 1]);
        assert_eq!(describe(own.as_ptr() as u64), [0; 5]);
        cuMemHostRegister_v2(own.as_mut_ptr().cast(), LEN, 0).unwrap();
        assert_eq!(describe(own.as_ptr() as u64), [1, 0, 0, context, 1]);
        assert_eq!(code(cuMemHostRegister_v2(own[8..].as_mut_ptr().cast(), 8, 0)), 712);
        for pointer in [managed, pooled] {
            let exported = cuIpcGetMemHandle(&mut CUipcMemHandle([0; 64]), pointer);
            assert_eq!(code(exported), CUDA_ERROR_INVALID_VALUE);
        }
    });
}

#[test]
fn a_freed_address_comes_back_with_another_id() {
    run(|| unsafe {
        let first = device(LEN);
        let id = attribute(CU_POINTER_ATTRIBUTE_BUFFER_ID, first);
        cuMemFree_v2(first).unwrap();
        assert_eq!(code(cuMemsetD8_v2(first, 0, 1)), CUDA_ERROR_INVALID_VALUE);
        assert_eq!(device(LEN), first);
        assert_ne!(attribute(CU_POINTER_ATTRIBUTE_BUFFER_ID, first), id);
    });
}

#[test]
fn a_copy_cannot_leave_its_allocation() {
    run(|| unsafe {
        let (first, adjacent, large) = (device(512), device(512), device(1024));
        assert_eq!(adjacent, first + 512);
        assert_eq!(code(cuMemcpy(large, first, 513)), CUDA_ERROR_INVALID_VALUE);
        assert_eq!(code(cuMemcpy(first + 1, large, 512)), CUDA_ERROR_INVALID_VALUE);
        assert_eq!(code(cuMemcpy(pinned(), large, LEN + 1)), CUDA_ERROR_INVALID_VALUE);
        cuMemcpy(first, large, 512).unwrap();
    });
}

#[test]
fn memory_that_queued_work_uses_cannot_be_given_up() {
    run(|| unsafe {
        let (mut own, stream, source) = ([0u8; LEN], stream(0), filled(7));
        let (own, pinned) = (own.as_mut_ptr().cast(), pinned());
        cuMemHostRegister_v2(own, LEN, 0).unwrap();
        cuMemcpyAsync(own as u64, source, LEN, stream).unwrap();
        cuMemcpyAsync(pinned, source, LEN, stream).unwrap();
        assert_eq!(code(cuMemHostUnregister(own)), ILLEGAL_STATE);
        assert_eq!(code(cuMemFreeHost(pinned as *mut c_void)), ILLEGAL_STATE);
        // This one synchronises.
        cuMemFree_v2(source).unwrap();
        assert_eq!(load_byte(pinned), 7);
        cuMemHostUnregister(own).and_then(|()| cuMemFreeHost(pinned as *mut c_void)).unwrap();
    });
}

#[test]
fn whole_pages_of_device_memory_have_a_descriptor() {
    run(|| unsafe {
        let (len, kind) = (2 << 20, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD);
        let (pointer, mut fd) = (device(len), -1);
        let mut get = |start, len| {
            code(cuMemGetHandleForAddressRange((&raw mut fd).cast(), start, len, kind, 0))
        };
        assert_eq!([get(pointer + 1, len), get(pointer, 2 * len), get(pointer, len)], [1, 1, 0]);
        assert_eq!(libc::close(fd), 0);
    });
}
