//! The CUDA driver and its GPUs, as `rucx info` and `rucx doctor` show them. No context is created.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int};

use rucx_sys::cuda;
use serde::Serialize;

#[derive(Serialize)]
pub(crate) struct Driver {
    /// The newest CUDA that it supports, such as `12.4`.
    pub(crate) version: String,
    pub(crate) gpus: Vec<Gpu>,
}

#[derive(Serialize)]
pub(crate) struct Gpu {
    pub(crate) ordinal: c_int,
    pub(crate) name: String,
    /// As `nvidia-smi` prints it, and `CUDA_VISIBLE_DEVICES` takes it.
    uuid: String,
    pub(crate) compute_capability: String,
    multiprocessors: c_int,
}

/// Fails with `CUDA_ERROR_NO_DEVICE` where there is no driver or no visible GPU.
pub(crate) fn survey() -> cuda::Result<Driver> {
    let (mut version, mut count) = (0, 0);
    // SAFETY: the results go to writable variables.
    unsafe {
        cuda::cuInit(0)?;
        cuda::cuDriverGetVersion(&mut version)?;
        cuda::cuDeviceGetCount(&mut count)?;
    }
    let gpus = (0..count).map(describe).collect::<cuda::Result<_>>()?;
    Ok(Driver { version: format!("{}.{}", version / 1000, version % 1000 / 10), gpus })
}

/// The cause of a failed [`survey`], with the setting that may have hidden the GPUs.
pub(crate) fn explain(error: cuda::Error) -> String {
    match std::env::var_os("CUDA_VISIBLE_DEVICES") {
        Some(value) if cuda::load() => format!("{error}; CUDA_VISIBLE_DEVICES is {value:?}"),
        _ => error.to_string(),
    }
}

fn describe(ordinal: c_int) -> cuda::Result<Gpu> {
    let (mut device, mut name, mut uuid) = (0, [0_u8; 256], [0; 16]);
    // SAFETY: the results go to writable variables, and the name's is longer than stated.
    unsafe {
        cuda::cuDeviceGet(&mut device, ordinal)?;
        cuda::cuDeviceGetName(name.as_mut_ptr().cast(), 255, device)?;
        cuda::cuDeviceGetUuid_v2(&mut uuid, device)?;
    }
    let attribute = |attribute| {
        let mut value = 0;
        // SAFETY: the result goes to a writable variable.
        unsafe { cuda::cuDeviceGetAttribute(&mut value, attribute, device) }.map(|()| value)
    };
    let major = attribute(cuda::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = attribute(cuda::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    let hex = format!("{:032x}", u128::from_be_bytes(uuid));
    let groups = ["GPU", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]];
    Ok(Gpu {
        ordinal,
        name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
        uuid: groups.join("-"),
        compute_capability: format!("{major}.{minor}"),
        multiprocessors: attribute(cuda::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
    })
}
