//! Settings: what a program sets wins over `RUCX_<NAME>`, which wins over `UCX_<NAME>`.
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

mod kinds;
mod selection;
mod settings;
mod spelling;
#[cfg(test)]
mod tests;
mod units;

use std::ffi::OsStr;
use std::fmt;
use std::sync::Arc;

use kinds::Kind;
pub use kinds::{Admission, LogLevel, Threshold};
pub use selection::{Devices, Transports, canonical_transport};
use settings::{SETTINGS, Values};
pub use spelling::clean;
use spelling::nearest_name;
pub use units::{parse_duration, parse_host, parse_host_and_port, parse_size, resolve};

use crate::{Error, Result, Status};

/// Variables with this prefix belong to tests and tooling, and are not settings.
const RESERVED_PREFIX: &str = "RUCX_TEST_";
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
    /// Drops what is not part of a value.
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
pub enum Origin {
    /// Nobody gave one.
    Default,
    /// The environment variable of this name.
    Variable(String),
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
    given: Vec<(String, Origin)>,
    warnings: Vec<String>,
}

impl Default for Config {
    /// The defaults, whatever the environment says.
    fn default() -> Self {
        let given = SETTINGS.iter().map(|row| (row.default.to_owned(), Origin::Default)).collect();
        let inner = Inner { values: Values::defaults(), given, warnings: Vec::new() };
        Self { inner: Arc::new(inner) }
    }
}

impl Config {
    /// The defaults, changed by this process's environment.
    pub fn from_env() -> Result<Self> {
        Self::from_vars(std::env::vars_os())
    }

    /// The defaults, changed by these environment variables.
    pub fn from_vars(
        variables: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>,
    ) -> Result<Self> {
        let mut config = Self::default();
        // Only the winning variable is parsed, so that RUCX_TLS can stand in for a bad UCX_TLS.
        let mut chosen = vec![None; SETTINGS.len()];
        for (variable, value) in variables {
            let variable = variable.as_ref().to_string_lossy();
            let upper = clean(&variable).to_ascii_uppercase();
            let ours = upper.starts_with("RUCX_");
            if !(ours || upper.starts_with("UCX_")) || upper.starts_with(RESERVED_PREFIX) {
                continue;
            }
            let value = value.as_ref();
            match position(&upper) {
                Some(index) if ours || SETTINGS[index].reads_ucx_variable => {
                    let priority = (ours, variable == upper);
                    if !(SETTINGS[index].trim)(&value.to_string_lossy()).is_empty() {
                        let candidate = Some((priority, variable.into_owned(), value.to_owned()));
                        chosen[index] = chosen[index].take().max(candidate);
                    }
                }
                None if ours => config.warn(unknown_setting(&variable)),
                _ => {}
            }
        }
        for (index, choice) in chosen.into_iter().enumerate() {
            let Some((_, variable, value)) = choice else { continue };
            let value = value.to_str().ok_or_else(|| {
                Error::new(Status::InvalidParam, format!("{} is not valid UTF-8", clean(&variable)))
            })?;
            config.store(
                index,
                (SETTINGS[index].trim)(value),
                Origin::Variable(clean(&variable).into()),
            )?;
        }
        Ok(config)
    }

    /// Changes one setting. An empty value restores its default.
    ///
    /// Fails with [`Status::NoElem`] for an unknown name and [`Status::InvalidParam`] for a bad
    /// value, and then changes nothing.
    pub fn set(&mut self, name: &str, value: impl fmt::Display) -> Result<()> {
        let index =
            position(name).ok_or_else(|| Error::new(Status::NoElem, unknown_setting(name)))?;
        match (SETTINGS[index].trim)(&value.to_string()) {
            "" => self.store(index, SETTINGS[index].default, Origin::Default),
            text => self.store(index, text, Origin::Program),
        }
    }

    /// [`set`](Self::set), for chains.
    pub fn with(mut self, name: &str, value: impl fmt::Display) -> Result<Self> {
        self.set(name, value).map(|()| self)
    }

    /// Whether the program or the environment gave the setting `name` a value.
    pub fn is_set(&self, name: &str) -> bool {
        position(name).is_some_and(|index| self.inner.given[index].1 != Origin::Default)
    }

    /// Every setting with its value, as it was typed, and its origin. A secret's value is hidden.
    pub fn entries(&self) -> impl Iterator<Item = (&'static Setting, &str, &Origin)> {
        let given = &self.inner.given;
        SETTINGS.iter().zip(given).map(|(setting, (text, origin))| (setting, &**text, origin))
    }

    /// What was ignored, such as a misspelt variable. Each has also been logged.
    pub fn warnings(&self) -> &[String] {
        &self.inner.warnings
    }

    /// Whether `TLS` allows the transport called `name`.
    pub fn allows_transport(&self, name: &str) -> bool {
        self.transports().allows(name)
    }

    /// Whether `NET_DEVICES` allows the network device called `name`.
    pub fn allows_device(&self, name: &str) -> bool {
        self.net_devices().allows(name)
    }

    fn store(&mut self, index: usize, text: &str, origin: Origin) -> Result<()> {
        let setting = &SETTINGS[index];
        let shown = if setting.is_secret && !text.is_empty() { HIDDEN } else { text };
        let label = match &origin {
            Origin::Variable(variable) => format!("{variable}={shown:?}"),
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

    fn warn(&mut self, warning: String) {
        tracing::warn!("{warning}");
        Arc::make_mut(&mut self.inner).warnings.push(warning);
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
