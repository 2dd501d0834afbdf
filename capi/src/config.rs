//! `ucp_config_*`: rucx's settings, under the names and prefixes that UCX reads.

use std::collections::BTreeMap;
use std::env;
use std::ffi::{OsString, c_char};

use rucx_ucp::{Config, Result, Status};
use rucx_ucs::config::{LogLevel, Origin, clean};
use rucx_ucs::log_to_stderr;

use crate::bindings::*;
use crate::boundary::{into_handle, invalid, print, status, text};

/// The settings of the file, then the environment, then the variables that start with the prefix.
/// It also starts the log, at their level.
pub(crate) fn read(prefix: Option<String>, file: Option<String>) -> Result<Config> {
    // As in UCX, a file need not exist.
    let contents = file.as_ref().and_then(|path| std::fs::read(path).ok()).unwrap_or_default();
    let assigned = assignments(&contents).map_err(|error| error.context(file.unwrap_or_default()));
    let config = assigned.and_then(|file| {
        Config::from_vars(merge(file, env::vars_os().collect(), prefix.as_deref()))
    });
    log_to_stderr(config.as_ref().map_or(LogLevel::Warn, Config::log_level));
    config.inspect(|config| {
        static WARNED: std::sync::Once = std::sync::Once::new();
        WARNED.call_once(|| config.warnings().iter().for_each(|it| tracing::warn!("{it}")));
    })
}

type Variables = BTreeMap<OsString, OsString>;

/// The `NAME=value` lines of a file, which may also be one that a shell reads.
fn assignments(file: &[u8]) -> Result<Variables> {
    if file.contains(&0) {
        return Err(invalid("the file of settings is not UTF-8 text; save it as that"));
    }
    let assignment = |line: &str| {
        let (name, value) = line.split_once('=')?;
        let name = clean(name);
        // A comment after a value starts with a space.
        let ends = [" #", "\t#", " ;", "\t;"].map(|comment| value.find(comment));
        let value = &value[..ends.into_iter().flatten().min().unwrap_or(value.len())];
        Some((clean(name.strip_prefix("export ").unwrap_or(name)).into(), value.into()))
    };
    Ok(String::from_utf8_lossy(file).split(['\r', '\n']).filter_map(assignment).collect())
}

fn merge(mut variables: Variables, environment: Variables, prefix: Option<&str>) -> Variables {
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
            if clean(&name).to_ascii_uppercase().starts_with("RUCX_") {
                tracing::warn!("{error}");
            } else {
                tracing::debug!("ignoring UCX's setting {name}");
            }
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
        let merged = merge(assignments(file.as_bytes()).unwrap(), environment.into(), Some("MPI"));
        let values = ["UCX_A", "UCX_B", "UCX_C"].map(|name| &merged[&OsString::from(name)]);
        assert_eq!(values, ["1", "2", "3"]);
    }

    #[test]
    fn a_file_means_the_same_however_it_was_saved() {
        let files: [&[u8]; 4] = [
            b"\xef\xbb\xbfUCX_TLS=tcp\r\n",
            b"# r\xe9seau\rucx_tls = 'TCP'\r",
            b"[section]\nexport UCX_TLS=\"tcp\" # not sm\n",
            b"UCX_TLS=tcp ; not sm",
        ];
        for file in files {
            let config = Config::from_vars(assignments(file).unwrap()).unwrap();
            assert_eq!((config.transports().names(), config.warnings()), (&["tcp"][..], &[][..]));
        }
        assert!(assignments(b"\xff\xfeU\0C\0X\0").unwrap_err().cause().contains("UTF-8"));
    }
}
