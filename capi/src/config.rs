//! `ucp_config_*`: rucx's settings, under the names and prefixes that UCX reads.

use std::ffi::c_char;

use rucx_ucp::{Config, Result};
use rucx_ucs::config::{LogLevel, Sources, ValueSource};
use rucx_ucs::log_to_stderr;

use crate::bindings::*;
use crate::boundary::{into_handle, print, status, text};

/// The settings of `ucx.conf`, then of the file, the environment and the variables that start with
/// the prefix. It also starts the log, at their level.
pub(crate) fn read(prefix: Option<String>, file: Option<String>) -> Result<Config> {
    let sources = prefix.into_iter().fold(Sources::new().replaces_ucx(true), Sources::prefix);
    let config = file.into_iter().fold(sources, Sources::file).read();
    log_to_stderr(config.as_ref().map_or(LogLevel::Warn, Config::log_level));
    config.inspect(Config::log_warnings)
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_config_read(
    prefix: *const c_char,
    file: *const c_char,
    config: *mut *mut Config,
) -> ucs_status_t {
    status(|| read(text(prefix), text(file)).map(|read| config.write(into_handle(read))))
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_config_release(config: *mut Config) {
    drop(Box::from_raw(config));
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_config_modify(
    config: *mut Config,
    name: *const c_char,
    value: *const c_char,
) -> ucs_status_t {
    let (name, value) = (text(name).unwrap_or_default(), text(value).unwrap_or_default());
    status(|| (*config).set_as_ucx(&name, &value))
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_config_print(
    config: *const Config,
    stream: *mut libc::FILE,
    title: *const c_char,
    flags: ucs_config_print_flags_t,
) {
    let wants = |flag| flags & flag != 0;
    if wants(UCS_CONFIG_PRINT_HEADER) {
        print(stream, &format!("\n#\n# {}\n#\n\n", text(title).unwrap_or_default()));
    }
    for (setting, value, origin) in (*config).entries().filter(|_| wants(UCS_CONFIG_PRINT_CONFIG)) {
        if wants(UCS_CONFIG_PRINT_DOC) {
            let (meaning, syntax) = (setting.meaning(), setting.syntax());
            print(stream, &format!("\n#\n# {meaning}\n#\n# syntax:    {syntax}\n#\n"));
        }
        let is_comment = wants(UCS_CONFIG_PRINT_COMMENT_DEFAULT) && *origin == ValueSource::Default;
        let comment = if is_comment { "# " } else { "" };
        let prefix = if setting.reads_ucx_variable() { "UCX" } else { "RUCX" };
        print(stream, &format!("{comment}{prefix}_{}={value}\n", setting.name()));
    }
    for (variable, value) in (*config).foreign_entries().filter(|_| wants(UCS_CONFIG_PRINT_CONFIG))
    {
        if wants(UCS_CONFIG_PRINT_DOC) {
            print(stream, "\n#\n# A setting of UCX, which has no effect on rucx.\n#\n");
        }
        // Programs read each line as one setting.
        print(stream, &(format!("{variable}={value}").replace(char::is_control, " ") + "\n"));
    }
}
