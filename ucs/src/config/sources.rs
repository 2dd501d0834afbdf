//! Where settings come from: `ucx.conf` in UCX's folders, a file that the program names, and the
//! environment. A later source wins over an earlier one.

use std::collections::BTreeMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use super::settings::SETTINGS;
use super::{Config, ValueSource, clean, file, foreign, position, unknown_setting};
use crate::{Error, Result, Status};

const FILE_NAME: &str = "ucx.conf";
const SYSTEM_FOLDER: &str = "/etc/ucx";
/// Variables with this prefix belong to tests and tooling, and are not settings.
const RESERVED_PREFIX: &str = "RUCX_TEST_";
/// These settings control access. A file that rucx only finds, such as one in a shared working
/// directory, must not set them.
const NOT_FROM_FOUND_FILES: [&str; 6] = ["SECRET", "ADMIT", "ROOT", "JOB", "RANK", "SIZE"];

/// The sources of a [`Config`]. [`Config::from_env`] reads the default ones.
#[derive(Clone, Debug, Default)]
#[must_use = "nothing happens until `read`"]
pub struct Sources {
    file: Option<PathBuf>,
    prefix: Option<String>,
    replaces_ucx: bool,
}

impl Sources {
    /// `ucx.conf` in `/etc/ucx`, `$HOME`, `$UCX_CONFIG_DIR` and the working directory, and then the
    /// environment.
    pub fn new() -> Self {
        Self::default()
    }

    /// Also reads this file, if it exists, after the others and before the environment.
    pub fn file(self, path: impl Into<PathBuf>) -> Self {
        Self { file: Some(path.into()), ..self }
    }

    /// Gives `<prefix>_UCX_<NAME>` and `<prefix>_RUCX_<NAME>` the highest priority.
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        Self { prefix: Some(prefix.into()), ..self }
    }

    /// For a program that was built for UCX. This also reads `../etc/ucx/ucx.conf` from the folder
    /// of each UCX library in the process, and only warns of a `UCX_` value that rucx cannot use.
    pub fn replaces_ucx(self, replaces_ucx: bool) -> Self {
        Self { replaces_ucx, ..self }
    }

    /// Reads the sources.
    pub fn read(&self) -> Result<Config> {
        let mut folders = vec![PathBuf::from(SYSTEM_FOLDER)];
        if self.replaces_ucx {
            let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
            folders.extend(library_folders(&String::from_utf8_lossy(&maps)));
        }
        let named = ["HOME", "UCX_CONFIG_DIR"].into_iter().filter_map(env::var_os);
        folders.extend(named.map(PathBuf::from).chain([".".into()]));
        self.read_from(&folders, env::vars_os())
    }

    pub(super) fn read_from(
        &self,
        folders: &[PathBuf],
        environment: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>,
    ) -> Result<Config> {
        let mut given = Given::default();
        for path in folders.iter().map(|folder| folder.join(FILE_NAME)) {
            if let Err(error) = given.add_file(&path, false) {
                given.config.warn(format!("{error}; its settings are ignored"));
            }
        }
        self.file.iter().try_for_each(|path| given.add_file(path, true))?;
        given.layer += 1;
        for (name, value) in environment {
            given.add(&name.as_ref().to_string_lossy(), value.as_ref(), None);
        }
        self.prefix.iter().for_each(|prefix| given.promote(prefix));
        given.into_config(self.replaces_ucx)
    }
}

/// UCX's folder for settings beside each of its libraries that `maps` lists, `libucs` last.
fn library_folders(maps: &str) -> Vec<PathBuf> {
    let folder_of = |library: &str| {
        let mut paths = maps.lines().filter_map(|line| Some(Path::new(&line[line.find('/')?..])));
        let is_it = |name: &OsStr| name.as_encoded_bytes().starts_with(library.as_bytes());
        let path = paths.find(|path| path.file_name().is_some_and(is_it))?;
        Some(path.parent()?.join("../etc/ucx"))
    };
    ["libucp.so", "libucs.so"].into_iter().filter_map(folder_of).collect()
}

#[derive(Clone)]
struct Value {
    layer: usize,
    text: OsString,
    file: Option<PathBuf>,
}

/// The last value that the sources gave to each variable.
#[derive(Default)]
struct Given {
    variables: BTreeMap<String, Value>,
    layer: usize,
    /// The defaults, and the warnings so far.
    config: Config,
}

impl Given {
    fn add(&mut self, name: &str, text: &OsStr, file: Option<&Path>) {
        let value = Value { layer: self.layer, text: text.into(), file: file.map(Into::into) };
        self.variables.insert(name.into(), value);
    }

    fn add_file(&mut self, path: &Path, is_trusted: bool) -> Result<()> {
        let Some(text) = file::read(path)? else { return Ok(()) };
        self.layer += 1;
        for (number, line) in file::parse(&text) {
            let problem = match line {
                file::Line::Malformed => "it is not `NAME=value`".to_owned(),
                file::Line::Conditional(name) if foreign::affects_routing(name) => {
                    format!("rucx skips sections for one kind of machine, so set {name} outside it")
                }
                file::Line::Conditional(_) => continue,
                file::Line::Assignment(name, _) if !is_trusted && decides_access(name) => {
                    format!("{name} is read only from the environment")
                }
                file::Line::Assignment(name, value) => {
                    self.add(name, value.as_ref(), Some(path));
                    continue;
                }
            };
            self.config.warn(format!("line {number} of {path:?} is ignored: {problem}"));
        }
        Ok(())
    }

    fn promote(&mut self, prefix: &str) {
        let promoted = self.variables.iter().filter_map(|(name, value)| {
            let name = name.strip_prefix(prefix)?.strip_prefix('_')?;
            Some((name.to_owned(), Value { layer: self.layer + value.layer, ..value.clone() }))
        });
        let promoted = Vec::from_iter(promoted);
        self.variables.extend(promoted);
    }

    fn into_config(self, replaces_ucx: bool) -> Result<Config> {
        let mut config = self.config;
        // Only the winning variable is parsed, so that RUCX_TLS can override an invalid UCX_TLS.
        let mut chosen = vec![None; SETTINGS.len()];
        for (variable, value) in &self.variables {
            let (upper, text) =
                (clean(variable).to_ascii_uppercase(), value.text.to_string_lossy());
            let ours = upper.starts_with("RUCX_");
            if !(ours || upper.starts_with("UCX_")) || upper.starts_with(RESERVED_PREFIX) {
                continue;
            }
            match position(&upper) {
                Some(index) if ours || SETTINGS[index].reads_ucx_variable => {
                    if !(SETTINGS[index].trim)(&text).is_empty() {
                        let candidate = (value.layer, ours, *variable == upper, variable);
                        chosen[index] = chosen[index].max(Some(candidate));
                    }
                }
                None if ours => config.warn(unknown_setting(variable)),
                None => config.keep_foreign(upper, &text),
                // Ignored and not recorded: it may be a secret with the wrong prefix.
                Some(_) => {}
            }
        }
        for (index, choice) in chosen.into_iter().enumerate() {
            let Some((_, ours, _, variable)) = choice else { continue };
            match store(&mut config, index, clean(variable), &self.variables[variable]) {
                Err(error) if replaces_ucx && !ours => {
                    config.warn(format!("{error}; going on with the default"));
                }
                outcome => outcome?,
            }
        }
        Ok(config)
    }
}

fn store(config: &mut Config, index: usize, variable: &str, value: &Value) -> Result<()> {
    let invalid = || Error::new(Status::InvalidParam, format!("{variable} is not valid UTF-8"));
    let text = value.text.to_str().ok_or_else(invalid)?;
    let origin = match value.file.clone() {
        Some(path) => ValueSource::File { variable: variable.into(), path },
        None => ValueSource::Variable(variable.into()),
    };
    config.store(index, (SETTINGS[index].trim)(text), origin)
}

/// Whether `name`, with or without a program's prefix, is a setting that controls access.
fn decides_access(name: &str) -> bool {
    let name = name.to_ascii_uppercase();
    let setting = name.find("RUCX_").and_then(|start| position(&name[start..]));
    setting.is_some_and(|index| NOT_FROM_FOUND_FILES.contains(&SETTINGS[index].name))
}

#[cfg(test)]
mod tests {
    use rucx_testkit::TempDir;

    use super::*;

    /// Reads a `ucx.conf` for each of `files`, in that order.
    fn read(sources: Sources, files: &[&[u8]], environment: &[(&str, &str)]) -> Result<Config> {
        let folders = Vec::from_iter(files.iter().map(|_| TempDir::new()));
        for (folder, contents) in folders.iter().zip(files) {
            std::fs::write(folder.path().join(FILE_NAME), contents).unwrap();
        }
        let paths = Vec::from_iter(folders.iter().map(|folder| folder.path().to_owned()));
        sources.read_from(&paths, environment.iter().copied())
    }

    #[test]
    fn a_prefix_beats_the_environment_which_beats_later_and_then_earlier_files() {
        let files: [&[u8]; 2] = [
            b"UCX_IB_GID_INDEX=1\nRUCX_TLS=self\nRUCX_NET_DEVICES=a\nUCX_RNDV_THRESH=1",
            b"UCX_TLS=tcp\nUCX_NET_DEVICES=b",
        ];
        let environment =
            [("UCX_NET_DEVICES", "c"), ("RUCX_RNDV_THRESH", "2"), ("MPI_UCX_RNDV_THRESH", "3")];
        let config = read(Sources::new().prefix("MPI"), &files, &environment).unwrap();
        assert_eq!((config.ib_gid_index(), config.transports().names()), (Some(1), &["tcp"][..]));
        assert_eq!(config.net_devices().requested(), ["c"]);
        assert_eq!(config.rndv_thresh().bytes(true), Some(3));
    }

    #[test]
    fn a_file_means_the_same_however_it_was_saved() {
        let files: [&[u8]; 6] = [
            b"\xef\xbb\xbfUCX_TLS=tcp\r\n",
            b"# r\xe9seau\rucx_tls = 'TCP'\r",
            b"[site]\nexport UCX_TLS=\"tcp\" # not sm\n",
            b"UCX_TLS=sm\n\n;UCX_TLS=rc\n  UCX_TLS=tcp ; not sm",
            b"UCX_TLS: tcp",
            b"[Grace]\nCPU model=Grace\nUCX_RNDV_THRESH=0\nUCX_BCOPY_BW=1\n[all]\nUCX_TLS=tcp",
        ];
        for file in files {
            let config = read(Sources::new(), &[file], &[]).unwrap();
            assert_eq!((config.transports().names(), config.warnings()), (&["tcp"][..], &[][..]));
            assert!(!config.is_set("RNDV_THRESH"));
        }
    }

    #[test]
    fn what_a_file_cannot_do_is_named() {
        let cases: [(&[u8], &str); 5] = [
            (b"\xff\xfeU\0C\0X\0", "UTF-8"),
            (b"\nUCX_TLS tcp", "line 2"),
            (b"[AMD]\nCPU vendor=AMD\nUCX_TLS=tcp", "set UCX_TLS outside it"),
            (b"RUCX_ADMIT=anyone", "only from the environment"),
            (b"MPI_RUCX_SECRET=sesame", "only from the environment"),
        ];
        for (file, fact) in cases {
            let config = read(Sources::new().prefix("MPI"), &[file], &[]).unwrap();
            assert!(config.entries().all(|(_, _, origin)| *origin == ValueSource::Default));
            let [warning] = config.warnings() else { panic!("{:?}", config.warnings()) };
            assert!(warning.contains(fact) && warning.contains(FILE_NAME), "{warning}");
        }
        let error = read(Sources::new(), &[b"UCX_LOG_LEVEL=loud"], &[]).unwrap_err();
        assert!(error.cause().contains("UCX_LOG_LEVEL=\"loud\" in \"/"), "{error}");
    }

    #[test]
    fn no_value_of_ucx_stops_a_program_that_was_built_for_it() {
        let read = |name| read(Sources::new().replaces_ucx(true), &[], &[(name, "999")]);
        let config = read("UCX_IB_GID_INDEX").unwrap();
        assert_eq!((config.ib_gid_index(), config.warnings().len()), (None, 1));
        assert!(read("RUCX_IB_GID_INDEX").is_err());
    }

    #[test]
    fn the_folder_beside_a_library_is_found() {
        let maps = "7f00-7f01 r--p 00000000 fd:00 12 /opt/my ucx/lib/libucs.so.0.0.0\n\
                    7f01-7f02 rw-p 00000000 00:00 0 [heap]\n";
        assert_eq!(library_folders(maps), [Path::new("/opt/my ucx/lib/../etc/ucx")]);
    }
}
