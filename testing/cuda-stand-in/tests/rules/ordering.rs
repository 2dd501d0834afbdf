//! Work finishes as late as it may, and no later.

use crate::*;

#[test]
fn asynchronous_work_runs_at_the_second_query() {
    run(|| unsafe {
        let (source, host, stream, event) = (filled(7), pinned(), stream(0), event());
        cuEventQuery(event).unwrap();
        cuMemcpyAsync(host, source, LEN, stream)
            .and_then(|()| cuEventRecord(event, stream))
            .unwrap();
        cuMemsetD8Async(host, 8, LEN, stream).unwrap();
        assert_eq!((code(cuEventQuery(event)), load_byte(host)), (CUDA_ERROR_NOT_READY, 0));
        assert_eq!((code(cuEventQuery(event)), load_byte(host)), (0, 7));
        assert_eq!((code(cuStreamQuery(stream)), load_byte(host)), (CUDA_ERROR_NOT_READY, 7));
        assert_eq!((code(cuStreamQuery(stream)), load_byte(host)), (0, 8));
    });
}

/// Whether a memset, a copy within the GPU and one from pageable memory are done when they return.
fn synchronous_calls_are_done(prepare: impl Fn(u64)) -> [bool; 3] {
    let writes: [fn(u64, u64) -> Result; 3] = [
        |to, _| unsafe { cuMemsetD8_v2(to, 7, LEN) },
        |to, from| unsafe { cuMemcpyDtoD_v2(to, from, LEN) },
        |to, _| unsafe {
            let mut pageable = [7u8; LEN];
            let result = cuMemcpy(to, pageable.as_mut_ptr() as u64, LEN);
            pageable.as_mut_ptr().write_volatile(9);
            result
        },
    ];
    writes.map(|write| {
        let (to, from) = (device(LEN), filled(7));
        prepare(to);
        write(to, from).unwrap();
        let is_done = peek(to) == 7;
        unsafe { cuStreamSynchronize(CU_STREAM_LEGACY) }.unwrap();
        assert_eq!(peek(to), 7);
        is_done
    })
}

#[test]
fn synchronous_writes_are_late_without_sync_memops() {
    run(|| unsafe {
        assert_eq!(synchronous_calls_are_done(|_| ()), [false; 3]);
        let on = 1u32;
        let set = |to| {
            cuPointerSetAttribute((&raw const on).cast(), CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, to)
                .unwrap();
        };
        assert_eq!(synchronous_calls_are_done(set), [true; 3]);

        let earlier = device(LEN);
        cuMemsetD8_v2(earlier, 7, LEN).and_then(|()| cuCtxSetFlags(CU_CTX_SYNC_MEMOPS)).unwrap();
        assert_eq!(peek(earlier), 0, "the flag does not reach back");
        assert_eq!(synchronous_calls_are_done(|_| ()), [true; 3]);
    });
}

#[test]
fn the_legacy_stream_is_ordered_with_blocking_streams_only() {
    run(|| unsafe {
        for (flags, expected) in [(0, 7), (CU_STREAM_NON_BLOCKING, 0)] {
            let (stream, host, before, after) = (stream(flags), pinned(), device(LEN), device(LEN));
            cuMemsetD8_v2(before, 7, LEN).unwrap();
            cuMemcpyAsync(host, before, LEN, stream)
                .and_then(|()| cuStreamSynchronize(stream))
                .unwrap();
            assert_eq!(load_byte(host), expected);
            cuMemsetD8Async(after, 7, LEN, stream)
                .and_then(|()| cuMemcpy(host, after, LEN))
                .unwrap();
            assert_eq!(load_byte(host), expected);
        }
    });
}

#[test]
fn an_event_orders_what_preceded_its_record_and_no_more() {
    run(|| unsafe {
        let [producer, consumer] = [(); 2].map(|()| stream(CU_STREAM_NON_BLOCKING));
        let (pointer, host, event) = (device(LEN), pinned(), event());
        cuMemsetD8Async(pointer, 7, LEN, producer)
            .and_then(|()| cuEventRecord(event, producer))
            .unwrap();
        cuStreamWaitEvent(consumer, event, 0).unwrap();
        cuMemsetD8Async(pointer, 8, LEN, producer)
            .and_then(|()| cuEventRecord(event, producer))
            .unwrap();
        cuMemcpyAsync(host, pointer, LEN, consumer)
            .and_then(|()| cuStreamSynchronize(consumer))
            .unwrap();
        assert_eq!(load_byte(host), 7);
    });
}

#[test]
fn a_stream_waits_for_its_word_while_other_threads_go_on() {
    run(|| unsafe {
        let (stream, word, pointer) = (stream(CU_STREAM_NON_BLOCKING), pinned(), device(LEN));
        cuStreamWaitValue32_v2(stream, word, 1, CU_STREAM_WAIT_VALUE_GEQ).unwrap();
        cuMemsetD8Async(pointer, 7, LEN, stream).unwrap();
        assert!((0..10).all(|_| code(cuStreamQuery(stream)) == CUDA_ERROR_NOT_READY));
        assert_eq!(peek(pointer), 0);
        let writer = std::thread::spawn(move || {
            rucx_testkit::until("the wait", || calls(c"cuCtxSynchronize") == 1);
            use_gpu(0);
            cuMemsetD8Async(word, 1, 1, crate::stream(CU_STREAM_NON_BLOCKING)).unwrap();
        });
        cuCtxSynchronize().unwrap();
        assert_eq!(peek(pointer), 7);
        writer.join().unwrap();
    });
}
