//! The kernels of `jobs.cu` on NVIDIA GPUs, in the primary context of a GPU that the rank uses.
#![allow(unsafe_code)]

mod job_buffer;
mod kernels;
mod launcher;
mod own_stream;

use rucx_sys::cuda as sys;
use rucx_ucp::device::{Cuda, Device};
use rucx_ucs::{Error, Status};

pub(crate) use self::launcher::Launcher;
pub(super) use self::own_stream::OwnStream;

pub(super) fn is_back_end(device: &dyn Device) -> bool {
    device.address_space() == Cuda::ON_DEMAND.address_space()
}

fn error(error: sys::Error) -> Error {
    let status = match error.code() {
        sys::CUDA_ERROR_OUT_OF_MEMORY => Status::NoMemory,
        sys::CUDA_ERROR_NO_DEVICE | sys::CUDA_ERROR_INVALID_DEVICE => Status::NoDevice,
        _ => Status::IoError,
    };
    Error::new(status, error.to_string())
}
