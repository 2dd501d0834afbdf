//! Initialisation, GPUs, contexts and the lifetimes of their objects.

use rucx_testkit::Exit;

use crate::*;

fn is_active(device: CUdevice) -> bool {
    made(|active| unsafe { cuDevicePrimaryCtxGetState(device, &mut 0, active) }) == 1
}

#[test]
fn nothing_works_before_init_or_in_a_forked_child() {
    start(with(""), |_| unsafe {
        let query = || {
            let (attribute, mut answer) = (CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 0u32);
            code(cuPointerGetAttributes(1, &attribute, &(&raw mut answer).cast(), 8))
        };
        assert_eq!(query(), CUDA_ERROR_NOT_INITIALIZED);
        cuInit(0).unwrap();
        assert_eq!(query(), 0);
        match libc::fork() {
            0 => libc::_exit((query() != 3 || code(cuInit(0)) != 3).into()),
            child => {
                let mut status = -1;
                libc::waitpid(child, &mut status, 0);
                assert_eq!(status, 0);
            }
        }
    })
    .join();
}

#[test]
fn visible_devices_choose_and_order_the_gpus() {
    let uuids = |settings, visible| {
        let child =
            start(with(settings).env("CUDA_VISIBLE_DEVICES", visible), |mut parent| unsafe {
                let count = if cuInit(0).is_ok() { made(|out| cuDeviceGetCount(out)) } else { 0 };
                let uuid = |device| made(|out| cuDeviceGetUuid_v2(out, device));
                parent.send(&(0..count).map(uuid).collect::<Vec<_>>());
            });
        { child }.recv::<Vec<[u8; 16]>>()
    };
    let all = uuids("gpus=3", "0,1,2");
    assert!(all.len() == 3 && all[0] != all[1]);
    assert_eq!(uuids("", "1,0"), [all[1], all[0]]);
    assert_eq!(uuids("", "1,2,0"), [all[1]]);
    assert!(uuids("", "").is_empty());
}

#[test]
fn a_primary_context_ends_with_its_last_reference_and_takes_its_memory() {
    start(with(""), |_| unsafe {
        let (first, second) = (Context::retain(1).unwrap(), Context::retain(1).unwrap());
        cuCtxPushCurrent_v2(first.raw()).unwrap();
        let pointer = device(LEN);
        drop(first);
        assert!(is_active(1) && !is_active(0));
        drop(second);
        assert!(!is_active(1));
        assert_eq!(attribute(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, pointer), 0);
        assert_eq!(code(cuCtxSynchronize()), 709);
        assert_eq!(code(cuDevicePrimaryCtxRelease_v2(1)), INVALID_CONTEXT);
    })
    .join();
}

#[test]
fn a_reset_ends_a_primary_contexts_objects_and_keeps_its_handle() {
    run(|| unsafe {
        let (context, stream) = (use_gpu(0), stream(0));
        assert_eq!((code(cuDevicePrimaryCtxReset_v2(0)), is_active(0)), (0, false));
        assert_eq!((use_gpu(0), is_active(0)), (context, true));
        assert_eq!(code(cuStreamQuery(stream)), INVALID_HANDLE);
    });
}

#[test]
fn a_context_is_current_to_one_thread_and_only_queries_need_none() {
    run(|| {
        let pointer = device(LEN);
        let thread = std::thread::spawn(move || {
            assert_eq!(code(unsafe { cuMemsetD8_v2(pointer, 0, LEN) }), INVALID_CONTEXT);
            assert_eq!(attribute(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, pointer), 2);
        });
        thread.join().unwrap();
    });
}

#[test]
fn streams_and_events_of_another_context_are_refused() {
    run(|| unsafe {
        let (foreign_stream, foreign_event) = (stream(0), event());
        use_gpu(1);
        assert_eq!(code(cuMemsetD8Async(device(LEN), 0, LEN, foreign_stream)), INVALID_HANDLE);
        assert_eq!(code(cuEventRecord(foreign_event, stream(0))), INVALID_HANDLE);
        cuStreamWaitEvent(stream(0), foreign_event, 0).unwrap();
    });
}

#[test]
fn a_destroyed_object_is_refused_and_can_end_the_process() {
    let misuse = |_| unsafe {
        use_gpu(0);
        let (stream, event) = (stream(0), event());
        cuStreamDestroy_v2(stream).and_then(|()| cuEventDestroy_v2(event)).unwrap();
        assert_eq!(code(cuStreamQuery(stream)), INVALID_HANDLE);
        assert_eq!(code(cuEventQuery(event)), INVALID_HANDLE);
        assert_eq!(calls(c"undefined"), 2);
    };
    start(with(""), misuse).join();
    assert_eq!(start(with("abort"), misuse).wait(), Exit::Signal(libc::SIGABRT));
}

#[test]
fn an_old_driver_cannot_set_flags() {
    start(with("old-driver"), |_| unsafe {
        use_gpu(0);
        assert!(made(|out| cuDriverGetVersion(out)) < 12_010);
        assert_eq!(code(cuCtxSetFlags(CU_CTX_SYNC_MEMOPS)), CUDA_ERROR_NOT_SUPPORTED);
    })
    .join();
}
