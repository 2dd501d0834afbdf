//! Device memory in another process.

use rucx_testkit::{require_root, restrict};

use crate::*;

const NOBODY: u32 = 65534;

fn export(pointer: u64) -> Vec<u8> {
    made(|out| unsafe { cuIpcGetMemHandle(out, pointer) }).0.to_vec()
}

fn open(handle: &[u8]) -> Result<u64> {
    let (mut pointer, handle) = (0, CUipcMemHandle(handle.try_into().unwrap()));
    unsafe { cuIpcOpenMemHandle_v2(&mut pointer, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS) }
        .map(|()| pointer)
}

fn used_bytes() -> usize {
    let (mut free, mut total) = (0, 0);
    unsafe { cuMemGetInfo_v2(&mut free, &mut total) }.unwrap();
    total - free
}

/// Exports memory, and frees it while the importer has it open.
fn exporter(mut importer: Channel) {
    use_gpu(0);
    let pointer = filled(7);
    assert_eq!(open(&export(pointer)).unwrap_err().code(), INVALID_CONTEXT);
    importer.send(&export(pointer));
    importer.barrier();
    assert_eq!(peek(pointer), 8);
    unsafe { cuMemFree_v2(pointer) }.unwrap();
    assert_eq!(used_bytes(), LEN);
    importer.barrier();
    importer.barrier();
    assert_eq!(used_bytes(), 0);
}

fn importer(mut exporter: Child) {
    use_gpu(0);
    let handle: Vec<u8> = exporter.recv();
    let pointer = open(&handle).unwrap();
    assert_eq!((open(&handle), peek(pointer)), (Ok(pointer), 7));
    unsafe {
        cuIpcCloseMemHandle(pointer).and_then(|()| cuMemsetD8_v2(pointer, 8, LEN)).unwrap();
        assert_eq!(code(cuIpcCloseMemHandle(pointer)), ILLEGAL_STATE);
        cuCtxSynchronize().unwrap();
        exporter.barrier();
        exporter.barrier();
        assert_eq!(peek(pointer), 8);
        cuIpcCloseMemHandle(pointer).unwrap();
    }
    assert_eq!(open(&handle).unwrap_err().code(), INVALID_HANDLE);
    exporter.barrier();
    exporter.join();
}

#[test]
fn exported_memory_is_shared_and_lives_until_the_last_close() {
    start(with(""), |_| importer(start(with(""), exporter))).join();
}

#[test]
fn an_ordinary_user_can_share_memory() {
    require_root!();
    start(with(""), |_| {
        let exporter = start(with(""), |importer| {
            restrict::user(NOBODY);
            exporter(importer);
        });
        restrict::user(NOBODY);
        importer(exporter);
    })
    .join();
}

#[test]
fn another_gpu_opens_a_handle_only_with_peer_access() {
    let mut exporter = start(with(""), |mut parent| {
        use_gpu(0);
        parent.send(&export(filled(7)));
        parent.barrier();
    });
    let handle: Vec<u8> = exporter.recv();
    let opened_with = |settings, handle: &[u8]| {
        let mut importer = start(with(settings), |mut parent| {
            use_gpu(1);
            let opened = open(&parent.recv::<Vec<u8>>());
            parent.send(&opened.map(peek).map_err(Error::code));
        });
        importer.send(handle);
        importer.recv::<std::result::Result<u8, c_int>>()
    };
    assert_eq!(opened_with("", &handle), Ok(7));
    assert_eq!(opened_with("no-peer-access", &handle), Err(217));
    assert_eq!(opened_with("", &[0; 64]), Err(CUDA_ERROR_INVALID_VALUE));
    exporter.kill();
    assert_eq!(opened_with("", &handle), Err(INVALID_HANDLE));
}
