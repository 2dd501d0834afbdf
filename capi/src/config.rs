//! `ucp_config_*`: rucx's settings, under the names and prefixes that UCX reads.

use std::collections::BTreeMap;
use std::env;
use std::ffi::{OsString, c_char};

use rucx_ucp::{Config, Result, Status};
use rucx_ucs::config::{LogLevel, Origin};
use rucx_ucs::log_to_stderr;

use crate::bindings::*;
use crate::boundary::{into_handle, print, status, text};

/// The settings of the file, then the environment, then the variables that start with the prefix.
/// It also starts the log, at their level.
pub(crate) fn read(prefix: Option<String>, file: Option<String>) -> Result<Config> {
    let file = file.and_then(|path| std::fs::read_to_string(path).ok()).unwrap_or_default();
    let config = Config::from_vars(merge(&file, env::vars_os().collect(), prefix.as_deref()));
    log_to_stderr(config.as_ref().map_or(LogLevel::Warn, Config::log_level));
    config.inspect(|config| {
        static WARNED: std::sync::Once = std::sync::Once::new();
        WARNED.call_once(|| config.warnings().iter().for_each(|it| tracing::warn!("{it}")));
    })
}

type Variables = BTreeMap<OsString, OsString>;

fn merge(file: &str, environment: Variables, prefix: Option<&str>) -> Variables {
    let lines = file.lines().filter_map(|line| line.split_once('='));
    let mut variables: Variables =
        lines.map(|(name, value)| (name.trim().into(), value.into())).collect();
    variables.extend(environment.clone());
    variables.extend(environment.into_iter().filter_map(|(name, value)| {
        Some((name.to_str()?.strip_prefix(prefix?)?.strip_prefix('_')?.into(), value))
    }));
    variables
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
    status(|| match (*config).set(&name, value) {
        // UCX has hundreds more, which programs set to tune it.
        Err(error) if error.status() == Status::NoElem => {
            tracing::debug!("ignoring UCX's setting {name}");
            Ok(())
        }
        result => result,
    })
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
        let is_comment = wants(UCS_CONFIG_PRINT_COMMENT_DEFAULT) && *origin == Origin::Default;
        let comment = if is_comment { "# " } else { "" };
        let prefix = if setting.reads_ucx_variable() { "UCX" } else { "RUCX" };
        print(stream, &format!("{comment}{prefix}_{}={value}\n", setting.name()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_beats_the_environment_which_beats_the_file() {
        let file = "# UCX_C=0\nUCX_A=1\n UCX_B =1\nUCX_C=1";
        let environment = [("UCX_B", "2"), ("UCX_C", "2"), ("MPI_UCX_C", "3")];
        let environment = environment.map(|(name, value)| (name.into(), value.into()));
        let merged = merge(file, environment.into(), Some("MPI"));
        let values = ["UCX_A", "UCX_B", "UCX_C"].map(|name| &merged[&OsString::from(name)]);
        assert_eq!(values, ["1", "2", "3"]);
    }
}
