//! The functions of `libucs` that programs reach through `libucp`.
//!
//! A library that CMake links with `ucx::ucp` names only `libucp.so.0`, and gets `libucs` as that
//! one's dependency. Ours cannot depend on it: the loader would take the system's copy before the
//! program's own, and a program with no UCX would not start. So these functions are defined here.

use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};
use std::io::Write;
use std::sync::{LazyLock, OnceLock};

use rucx_ucp::Status;

use crate::bindings::*;
use crate::boundary::text;
use crate::variadic::{self, Arguments};

/// `ucs_log_level_t`, in its order.
const LEVELS: [&str; 12] = [
    "FATAL", "ERROR", "WARN", "DIAG", "INFO", "DEBUG", "TRACE", "REQ", "DATA", "ASYNC", "FUNC",
    "POLL",
];

/// Takes the file, line, function, level, component and format.
type LogDispatch = unsafe extern "C" fn(
    *const c_char,
    c_uint,
    *const c_char,
    c_uint,
    *const c_void,
    *const c_char,
    ...
);

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucs_status_string(status: ucs_status_t) -> *const c_char {
    static TEXTS: LazyLock<Vec<CString>> = LazyLock::new(|| {
        let text = |code| Status::from_code(code).map_or("Unknown error", Status::as_str);
        (i8::MIN..=i8::MAX).map(|code| CString::new(text(code)).unwrap_or_default()).collect()
    });
    TEXTS[status.abs_diff(i8::MIN) as usize].as_ptr()
}

#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_log_dispatch() {
    variadic::forward_to!(dispatch)
}

/// Under the preload, this also gets the calls that were meant for a `libucs` in the process. They
/// go on to it, so that its log file and handlers work.
unsafe extern "C" fn dispatch(arguments: *const Arguments) {
    // Before any other call, since `%m` reads `errno`.
    let message = Arguments::format_after_six(arguments);
    let [file, line, function, level, component, _] = Arguments::first_six(arguments);
    let (line, level) = (line.addr() as c_uint, level.addr() as c_uint);
    match dispatch_of_libucs() {
        Some(theirs) => {
            let format = c"%s".as_ptr();
            theirs(file.cast(), line, function.cast(), level, component, format, message.as_ptr());
        }
        // The caller has compared the level with its own setting.
        None => {
            let level = LEVELS.get(level as usize).unwrap_or(&"PRINT");
            let path = text(file.cast()).unwrap_or_default();
            let file = path.rsplit('/').next().unwrap_or_default();
            let entry = format!("{file}:{line} {level}: {}\n", message.to_string_lossy());
            _ = std::io::stderr().write_all(entry.as_bytes());
        }
    }
}

/// The function of the first `libucs` that has been loaded, which then stays loaded.
unsafe fn dispatch_of_libucs() -> Option<LogDispatch> {
    static FOUND: OnceLock<LogDispatch> = OnceLock::new();
    FOUND.get().copied().or_else(|| {
        let path = loaded_libraries().into_iter().find(|path| is_libucs(path))?;
        // Python loads it with `RTLD_LOCAL`, where `RTLD_NEXT` does not look.
        let library = libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD).as_mut()?;
        let symbol = libc::dlsym(library, c"ucs_log_dispatch".as_ptr());
        let theirs = std::mem::transmute::<*mut c_void, Option<LogDispatch>>(symbol)?;
        Some(*FOUND.get_or_init(|| theirs))
    })
}

/// A wheel's copy has a name such as `libucs-1a2b3c4d.so.0.0.0`.
fn is_libucs(path: &CStr) -> bool {
    let name = path.to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    name.starts_with(b"libucs.so") || name.starts_with(b"libucs-")
}

unsafe fn loaded_libraries() -> Vec<CString> {
    unsafe extern "C" fn add(info: *mut libc::dl_phdr_info, _: usize, paths: *mut c_void) -> c_int {
        (*paths.cast::<Vec<CString>>()).push(CStr::from_ptr((*info).dlpi_name).into());
        0
    }
    let mut paths = Vec::<CString>::new();
    libc::dl_iterate_phdr(Some(add), (&raw mut paths).cast());
    paths
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_status_has_its_text() {
        // SAFETY: the function returns a string that lasts.
        let text = |status| unsafe { text(ucs_status_string(status)) }.unwrap();
        assert_eq!(
            [text(0), text(-9), text(99)],
            ["Success", "Message truncated", "Unknown error"]
        );
    }

    #[test]
    fn libucs_is_known_by_its_own_name_and_by_a_wheels() {
        let paths =
            [c"/lib/libucs.so.0", c"/a/libucs-1a2b.so.0.0.0", c"/lib/libucs_signal.so", c""];
        assert_eq!(paths.map(is_libucs), [true, true, false, false]);
    }
}
