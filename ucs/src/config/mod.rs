//! Settings: what a program sets wins over `RUCX_<NAME>`, which wins over `UCX_<NAME>`,
//! which wins over `ucx.conf`.
//!
//! Letter case, stray spaces, quotes, trailing commas and empty values do no harm. A bad value is an
//! error that names its variable.
//!
//! ```
//! use rucx_ucs::Config;
//!
//! let config = Config::default().with("tls", "sm, self")?.with("unexpected_limit", "8 MiB")?;
//! assert!(config.allows_transport("shm") && !config.allows_transport("tcp"));
//! assert_eq!(config.unexpected_limit(), 8 << 20);
//! # Ok::<(), rucx_ucs::Error>(())
//! ```

mod file;
mod foreign;
mod kinds;
mod selection;
mod settings;
mod sources;
mod spelling;
#[cfg(test)]
mod tests;
mod transports;
mod units;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use kinds::Kind;
pub use kinds::{Admission, Families, LogLevel, Threshold};
pub use selection::{Devices, Transports};
use settings::{SETTINGS, Values};
pub use sources::Sources;
pub use spelling::clean;
use spelling::nearest_name;
pub use transports::{TransportInfo, canonical_transport};
pub(crate) use units::is_loopback_name;
pub use units::{parse_duration, parse_host, parse_host_and_port, parse_size, resolve};

use crate::{Error, Result, Status};

const HIDDEN: &str = "<hidden>";

/// What is wrong with a value, to follow the name of its variable.
type Problem = String;

/// One row of the table of settings.
#[derive(Debug)]
pub struct Setting {
    name: &'static str,
    default: &'static str,
    meaning: &'static str,
    syntax: fn() -> String,
    is_secret: bool,
    /// Strips the spaces and quotes around a value.
    trim: fn(&str) -> &str,
    reads_ucx_variable: bool,
    store: fn(&mut Values, &str, &mut Vec<String>) -> Result<(), Problem>,
}

impl Setting {
    /// Every setting, in the manual's order.
    pub fn all() -> &'static [Setting] {
        SETTINGS
    }

    /// The setting called `name`, in any letter case, with or without `RUCX_` or `UCX_`.
    pub fn find(name: &str) -> Option<&'static Setting> {
        position(name).map(|index| &SETTINGS[index])
    }

    /// Its name without a prefix, such as `TLS`.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Its default, as one would type it. Empty means unset.
    pub fn default_text(&self) -> &'static str {
        self.default
    }

    /// What it does.
    pub fn meaning(&self) -> &'static str {
        self.meaning.trim_start()
    }

    /// What values it takes.
    pub fn syntax(&self) -> String {
        (self.syntax)()
    }

    /// Whether `UCX_<NAME>` is read where `RUCX_<NAME>` is not set.
    pub fn reads_ucx_variable(&self) -> bool {
        self.reads_ucx_variable
    }
}

/// Where a setting's value came from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ValueSource {
    /// Nobody gave one.
    Default,
    /// The environment variable of this name.
    Variable(String),
    /// A line of a file, such as `ucx.conf`.
    File {
        /// The name that the line assigns to.
        variable: String,
        /// The file.
        path: PathBuf,
    },
    /// [`Config::set`] or [`Config::with`].
    Program,
}

/// The value of every setting. Clones are cheap.
#[derive(Clone)]
pub struct Config {
    inner: Arc<Inner>,
}

#[derive(Clone)]
struct Inner {
    values: Values,
    /// The text and origin of each row of the table.
    given: Vec<(String, ValueSource)>,
    /// The values of UCX's settings that rucx lacks, by their variables.
    foreign: BTreeMap<String, String>,
    warnings: Vec<String>,
}

impl Default for Config {
    /// The defaults, whatever the environment says.
    fn default() -> Self {
        let given =
            SETTINGS.iter().map(|row| (row.default.to_owned(), ValueSource::Default)).collect();
        let (foreign, warnings) = Default::default();
        let inner = Inner { values: Values::defaults(), given, foreign, warnings };
        Self { inner: Arc::new(inner) }
    }
}

impl Config {
    /// The defaults, changed by [`ucx.conf`](Sources::new) and by this process's environment.
    pub fn from_env() -> Result<Self> {
        Sources::new().read()
    }

    /// The defaults, changed by these environment variables alone.
    pub fn from_vars(
        variables: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>,
    ) -> Result<Self> {
        Sources::new().read_from(&[], variables)
    }

    /// Changes one setting. An empty value restores its default.
    ///
    /// Fails with [`Status::NoElem`] for an unknown name and [`Status::InvalidParam`] for a bad
    /// value, and then changes nothing.
    pub fn set(&mut self, name: &str, value: impl fmt::Display) -> Result<()> {
        let index =
            position(name).ok_or_else(|| Error::new(Status::NoElem, unknown_setting(name)))?;
        match (SETTINGS[index].trim)(&value.to_string()) {
            "" => self.store(index, SETTINGS[index].default, ValueSource::Default),
            text => self.store(index, text, ValueSource::Program),
        }
    }

    /// [`set`](Self::set), for a program that was written for UCX. UCX's other settings are
    /// [kept](Self::foreign_entries) and have no effect, with a warning if they decide where
    /// traffic goes. A list of transports or devices that rucx cannot use gets a warning too, as it
    /// does in the environment.
    pub fn set_as_ucx(&mut self, name: &str, value: &str) -> Result<()> {
        let Err(error) = self.set(name, value) else { return Ok(()) };
        let upper = clean(name).to_ascii_uppercase();
        let variable = format!("UCX_{}", upper.trim_start_matches("UCX_"));
        match error.status() {
            Status::NoElem if upper.starts_with("RUCX_") => self.warn(error.to_string()),
            Status::NoElem => {
                foreign::check(&variable, value)?;
                self.keep_foreign(variable, value);
            }
            _ if foreign::affects_routing(name) => {
                self.warn(format!("{error}; going on without it"))
            }
            _ => return Err(error),
        }
        Ok(())
    }

    /// [`set`](Self::set), for chains.
    pub fn with(mut self, name: &str, value: impl fmt::Display) -> Result<Self> {
        self.set(name, value).map(|()| self)
    }

    /// Whether the program, the environment or a file gave the setting `name` a value.
    pub fn is_set(&self, name: &str) -> bool {
        position(name).is_some_and(|index| self.inner.given[index].1 != ValueSource::Default)
    }

    /// Every setting with its value, as it was typed, and its origin. A secret's value is hidden.
    pub fn entries(&self) -> impl Iterator<Item = (&'static Setting, &str, &ValueSource)> {
        let given = &self.inner.given;
        SETTINGS.iter().zip(given).map(|(setting, (text, origin))| (setting, &**text, origin))
    }

    /// Each variable of UCX that was given a value and is no setting of rucx, with that value.
    pub fn foreign_entries(&self) -> impl Iterator<Item = (&str, &str)> {
        self.inner.foreign.iter().map(|(variable, value)| (&**variable, &**value))
    }

    /// What was ignored, such as a misspelt variable. Each has also been logged.
    pub fn warnings(&self) -> &[String] {
        &self.inner.warnings
    }

    /// Logs those [warnings](Self::warnings) that this process has not logged yet, such as the ones
    /// from before its log was started.
    pub fn log_warnings(&self) {
        self.warnings().iter().for_each(|warning| log_once(warning));
    }

    /// How long a step of connecting may go unanswered: `CONNECT_TIMEOUT`, or what `auto` makes of
    /// the failure timeout.
    pub fn connect_timeout(&self) -> Duration {
        let automatic = || Self::automatic_connect_timeout(self.failure_timeout());
        self.connect_timeout_setting().unwrap_or_else(automatic)
    }

    /// Long enough to outlast any outage that an established connection survives.
    pub(crate) fn automatic_connect_timeout(failure_timeout: Duration) -> Duration {
        /// About as long as TCP repeats a SYN.
        const UNLIMITED: Duration = Duration::from_secs(130);
        let timeout = failure_timeout.checked_add(Duration::from_secs(2));
        timeout.map_or(UNLIMITED, |timeout| timeout.max(Duration::from_secs(10)))
    }

    /// Whether `TLS` allows the transport called `name`.
    pub fn allows_transport(&self, name: &str) -> bool {
        self.transports().allows(name)
    }

    /// Whether `NET_DEVICES` allows the network device called `name`.
    pub fn allows_device(&self, name: &str) -> bool {
        self.net_devices().allows(name)
    }

    fn store(&mut self, index: usize, text: &str, origin: ValueSource) -> Result<()> {
        let setting = &SETTINGS[index];
        let shown = if setting.is_secret && !text.is_empty() { HIDDEN } else { text };
        let label = match &origin {
            ValueSource::Variable(variable) => format!("{variable}={shown:?}"),
            ValueSource::File { variable, path } => format!("{variable}={shown:?} in {path:?}"),
            _ => format!("{}={shown:?}", setting.name),
        };
        let inner = Arc::make_mut(&mut self.inner);
        let mut warnings = Vec::new();
        (setting.store)(&mut inner.values, text, &mut warnings).map_err(|problem| {
            let cause = format!("{label}: {problem}; expected {}", setting.syntax());
            Error::new(Status::InvalidParam, cause)
        })?;
        inner.given[index] = (shown.to_owned(), origin);
        for warning in warnings {
            self.warn(format!("{label}: {warning}"));
        }
        Ok(())
    }

    /// `variable` is in upper case.
    fn keep_foreign(&mut self, variable: String, value: &str) {
        foreign::warning(&variable, value).into_iter().for_each(|it| self.warn(it));
        Arc::make_mut(&mut self.inner).foreign.insert(variable, clean(value).into());
    }

    fn warn(&mut self, warning: String) {
        if !self.inner.warnings.contains(&warning) {
            log_once(&warning);
            Arc::make_mut(&mut self.inner).warnings.push(warning);
        }
    }
}

/// Logs each warning once, since a program may read its settings for every context that it makes.
fn log_once(warning: &str) {
    const REMEMBERED: usize = 256;
    static LOGGED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    // Waiting for the lock could hang a forked child.
    let is_new = || {
        LOGGED.try_lock().map_or(true, |mut logged| {
            !logged.contains(warning)
                && (logged.len() == REMEMBERED || logged.insert(warning.into()))
        })
    };
    if tracing::event_enabled!(tracing::Level::WARN) && is_new() {
        crate::log!(warn, "{warning}");
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.entries().map(|(row, text, _)| (row.name, text))).finish()
    }
}

fn bare_name(name: &str) -> String {
    let name = clean(name).to_ascii_uppercase().replace('-', "_");
    name.strip_prefix("RUCX_").or(name.strip_prefix("UCX_")).unwrap_or(&name).to_owned()
}

fn position(name: &str) -> Option<usize> {
    let name = bare_name(name);
    SETTINGS.iter().position(|setting| setting.name == name)
}

fn unknown_setting(name: &str) -> String {
    let hint = match nearest_name(&bare_name(name), SETTINGS.iter().map(Setting::name)) {
        Some(nearest) => format!("did you mean RUCX_{nearest}?"),
        None => "`rucx info -c` lists them".to_owned(),
    };
    format!("{} is not a setting; {hint}", name.escape_debug())
}
