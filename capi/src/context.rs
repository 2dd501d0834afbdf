//! The library's version, and contexts.

use std::ffi::{c_char, c_uint};

use rucx_ucp::Config;

use crate::bindings::*;
use crate::boundary::{entity_name, into_handle, print_report, status, text};
use crate::registrations::Registrations;
use crate::state::request::{Request, UserSpace};
use crate::{config, gpu};

/// The release of UCX 1 whose API this is. 1.23 has the functions and structures of the bindings' 1.22,
/// and adds gets of lists.
const MINOR: c_uint = 23;

pub(crate) struct Context {
    pub(crate) inner: rucx_ucp::Context,
    pub(crate) registrations: Registrations,
    pub(crate) user_space: UserSpace,
    thread_mode: ucs_thread_mode_t,
    name: String,
}

/// What UCX calls one of rucx's transports.
pub(crate) fn ucx_name(transport: &str) -> &str {
    rucx_ucs::config::TransportInfo::find(transport).map_or(transport, |it| it.ucx_name())
}

/// Not in UCX: a program that finds this symbol runs on rucx.
#[unsafe(no_mangle)]
extern "C" fn rucx_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_get_version(
    major: *mut c_uint,
    minor: *mut c_uint,
    release: *mut c_uint,
) {
    (*major, *minor, *release) = (UCP_API_MAJOR, MINOR, 0);
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_get_version_string() -> *const c_char {
    const { assert!(UCP_API_MAJOR == 1 && UCP_API_MINOR <= MINOR && MINOR == 23) };
    c"1.23.0".as_ptr()
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_lib_query(attr: *mut ucp_lib_attr_t) -> ucs_status_t {
    answer!(attr.max_thread_level if UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL => UCS_THREAD_MODE_MULTI);
    UCS_OK
}

/// Every context has every feature, and needs none of the estimates.
#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_init_version(
    major: c_uint,
    minor: c_uint,
    params: *const ucp_params_t,
    config: *const Config,
    context: *mut ucp_context_h,
) -> ucs_status_t {
    status(|| {
        let config = config.as_ref().cloned().map_or_else(|| config::read(None, None), Ok)?;
        if major != UCP_API_MAJOR || minor > MINOR {
            tracing::warn!(
                "the program was built for UCX {major}.{minor}; libucp has the API of 1.{MINOR}"
            );
        }
        let inner = rucx_ucp::Context::new(config)?;
        gpu::look_for_drivers();
        tracing::info!("libucp is rucx {}", env!("CARGO_PKG_VERSION"));
        let user_space = UserSpace {
            len: given!(params.request_size if UCP_PARAM_FIELD_REQUEST_SIZE).unwrap_or(0),
            init: given!(params.request_init if UCP_PARAM_FIELD_REQUEST_INIT).flatten(),
            cleanup: given!(params.request_cleanup if UCP_PARAM_FIELD_REQUEST_CLEANUP).flatten(),
        };
        let thread_mode = match given!(params.mt_workers_shared if UCP_PARAM_FIELD_MT_WORKERS_SHARED)
        {
            None | Some(0) => UCS_THREAD_MODE_SINGLE,
            Some(_) => UCS_THREAD_MODE_MULTI,
        };
        let name = given!(params.name if UCP_PARAM_FIELD_NAME).and_then(|name| text(name));
        let name = name.unwrap_or_else(|| "rucx".into());
        let registrations = Registrations::default();
        context.write(into_handle(Context { inner, registrations, user_space, thread_mode, name }));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_cleanup(context: ucp_context_h) {
    drop(Box::from_raw(context));
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_context_query(
    context: ucp_context_h,
    attr: *mut ucp_context_attr_t,
) -> ucs_status_t {
    answer!(attr.request_size if UCP_ATTR_FIELD_REQUEST_SIZE => Request::SIZE);
    answer!(attr.thread_mode if UCP_ATTR_FIELD_THREAD_MODE => (*context).thread_mode);
    answer!(attr.memory_types if UCP_ATTR_FIELD_MEMORY_TYPES => gpu::memory_types());
    answer!(attr.name if UCP_ATTR_FIELD_NAME => entity_name(&(*context).name));
    answer!(attr.device_counter_size if UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE => size_of::<u64>());
    UCS_OK
}

/// Open MPI reads the lines of the resources to decide whether UCX is worth using.
#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_context_print_info(
    context: ucp_context_h,
    stream: *mut libc::FILE,
) {
    let resources = (*context).inner.resources();
    let lines = resources.iter().enumerate().map(|(index, resource)| {
        let (transport, device) = (ucx_name(resource.transport), &resource.device);
        format!(
            "resource {index:<2} :  md {index:<2} dev {index:<2} flags -- {transport}/{device}\n"
        )
    });
    let title = concat!("UCP context (rucx ", env!("CARGO_PKG_VERSION"), ")");
    print_report(stream, title, &lines.collect::<String>());
}
