//! Access control: the credentials that each end of a connection holds, and requires of the other.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::{key_file, lock};
use crate::config::Admission;
use crate::{Config, Error, Result, Status};

/// How long the key file's contents are cached. A replaced file thus takes effect with no restart.
const KEY_FILE_LIFETIME: Duration = Duration::from_secs(1);
const REMEDIES: &str = "set RUCX_SECRET to the same value on both sides, or give both the same \
                        key file (~/.rucx/key), by a shared home directory or a copy";

/// What a connection is for. A proof for one service is not valid for another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Service {
    /// The interface of a `uct` worker.
    Interface,
    /// A listener on a named port, whose program accepts or rejects each client.
    Listener,
    /// A transfer engine.
    Engine,
    /// The root of a bootstrap.
    Bootstrap,
}

impl Service {
    pub(super) fn describe(code: u8) -> &'static str {
        let names = ["a worker's interface", "a listener", "a transfer engine", "a job's root"];
        names.get(usize::from(code)).unwrap_or(&"an unknown service")
    }
}

/// What a handshake authenticates with, besides a token. The acceptor chooses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum AuthMethod {
    Nothing,
    /// The kernel's credentials of a Unix socket.
    SameUser,
    /// The acceptor's `RUCX_SECRET`.
    Setting,
    /// The acceptor's key file.
    KeyFile,
}

impl AuthMethod {
    pub(super) fn from_code(code: u8) -> Option<Self> {
        [Self::Nothing, Self::SameUser, Self::Setting, Self::KeyFile]
            .get(usize::from(code))
            .copied()
    }

    pub(super) fn is_secret(self) -> bool {
        matches!(self, Self::Setting | Self::KeyFile)
    }
}

/// The reasons for which one end would skip the secret. Each applies only if both ends have it.
#[derive(Clone, Copy)]
pub(super) struct Exemptions {
    pub(super) same_user: bool,
    pub(super) admits_anyone: bool,
}

/// What one end of a connection can prove, and requires of the other end. Clones are cheap.
#[derive(Clone)]
pub struct Credentials {
    pub(super) service: Service,
    /// Tells one job's service from another's. It is no secret.
    pub(super) job: Arc<str>,
    token: Option<[u8; 16]>,
    /// `RUCX_SECRET`.
    setting: Option<Arc<[u8]>>,
    user: Option<User>,
}

#[derive(Clone)]
struct User {
    admits_anyone: bool,
    /// Read when a peer first needs it, so that work on one host needs no home directory.
    key_file: Arc<Mutex<Option<(Instant, String)>>>,
}

impl Credentials {
    /// Admits whoever knows `token`, which is random and travels in an address.
    pub fn token(service: Service, token: [u8; 16]) -> Self {
        Self { token: Some(token), ..Self::anyone(service) }
    }

    /// Admits anyone.
    pub fn anyone(service: Service) -> Self {
        Self { service, job: "".into(), token: None, setting: None, user: None }
    }

    /// Admits this user on this host, by the kernel's credentials, and whoever proves the secret:
    /// `RUCX_SECRET`, or else the [key file](key_file). `RUCX_ADMIT=anyone` on both ends turns the
    /// check off.
    pub fn user(service: Service, config: &Config) -> Self {
        let admits_anyone = config.admission() == Admission::Anyone;
        let user = Some(User { admits_anyone, key_file: Arc::default() });
        Self { user, ..Self::anyone(service).and_secret(config) }
    }

    /// Also requires `RUCX_SECRET`, if `config` has it.
    #[must_use]
    pub fn and_secret(self, config: &Config) -> Self {
        Self { setting: config.secret().map(Arc::from), ..self }
    }

    /// Admits only peers that name the same job.
    #[must_use]
    pub fn for_job(self, job: &str) -> Self {
        Self { job: job.into(), ..self }
    }

    pub(super) fn admits_same_user(&self) -> bool {
        self.user.is_some()
    }

    pub(super) fn exemptions(&self, is_same_user: bool) -> Exemptions {
        Exemptions {
            same_user: self.admits_same_user() && is_same_user,
            admits_anyone: self.user.as_ref().is_some_and(|user| user.admits_anyone),
        }
    }

    /// The method that the acceptor requires of a dialler.
    pub(super) fn choose(&self, ours: Exemptions, theirs: Exemptions) -> AuthMethod {
        match (&self.setting, &self.user) {
            _ if ours.same_user && theirs.same_user => AuthMethod::SameUser,
            _ if ours.admits_anyone && theirs.admits_anyone => AuthMethod::Nothing,
            (Some(_), _) => AuthMethod::Setting,
            (None, Some(_)) => AuthMethod::KeyFile,
            (None, None) => AuthMethod::Nothing,
        }
    }

    /// Fails unless the dialler's own rules allow the acceptor's choice, which rules out a downgrade.
    pub(super) fn approve(&self, method: AuthMethod, ours: Exemptions) -> Result<()> {
        let has_secret = self.setting.is_some() || self.user.is_some();
        let is_allowed = match method {
            AuthMethod::Nothing => ours.admits_anyone || !has_secret,
            AuthMethod::SameUser => ours.same_user,
            AuthMethod::Setting | AuthMethod::KeyFile => has_secret,
        };
        match (is_allowed, &self.user) {
            (true, _) => Ok(()),
            (false, Some(_)) => Err(self.denial("the peer offered no proof of the secret")),
            (false, None) if has_secret => Err(self.denial("RUCX_SECRET is set only on this side")),
            (false, None) => Err(self.denial("RUCX_SECRET is set only on the other side")),
        }
    }

    /// The key of the handshake's HMAC.
    pub(super) fn key(&self, method: AuthMethod) -> Result<Vec<u8>> {
        let secret = match (&self.setting, &self.user) {
            _ if !method.is_secret() => &[][..],
            (Some(setting), _) => setting,
            (None, Some(user)) => &user.key_file()?.into_bytes(),
            (None, None) => &[],
        };
        // The length keeps HMAC's padding from making two secrets equal.
        Ok([&self.token.unwrap_or_default()[..], &(secret.len() as u64).to_le_bytes(), secret]
            .concat())
    }

    /// The error for an acceptor's proof that did not verify with `method`.
    pub(super) fn mismatch(&self, method: AuthMethod) -> Error {
        let other = match self.service {
            Service::Bootstrap => "the root belongs to another job",
            _ => "another process answered, not the one that made this address",
        };
        let secrets = match (self.setting.is_some(), method) {
            (_, AuthMethod::Nothing | AuthMethod::SameUser) => {
                return Error::new(Status::Rejected, other);
            }
            (true, AuthMethod::Setting) => "RUCX_SECRET is not the same on both sides",
            (true, AuthMethod::KeyFile) => "RUCX_SECRET is set only on this side",
            (false, AuthMethod::Setting) => "RUCX_SECRET is set only on the other side",
            (false, AuthMethod::KeyFile) => "the two sides have different key files",
        };
        // The job's name has been compared already, but a unique id's token has not.
        match (self.service, self.token) {
            (Service::Bootstrap, Some(_)) => self.denial(format_args!("{secrets}, or {other}")),
            _ => self.denial(secrets),
        }
    }

    /// A refusal for `reason`, with the remedies that apply.
    pub(super) fn denial(&self, reason: impl fmt::Display) -> Error {
        let cause = match self.user {
            Some(_) => format!(
                "access denied: the peer is not this user on this host, and {reason}; {REMEDIES}"
            ),
            None => format!("access denied: {reason}; set it to the same value on both sides"),
        };
        Error::new(Status::Rejected, cause)
    }
}

impl User {
    fn key_file(&self) -> Result<String> {
        let cached = lock(&self.key_file).clone();
        if let Some((_, secret)) = cached.filter(|(read, _)| read.elapsed() < KEY_FILE_LIFETIME) {
            return Ok(secret);
        }
        let secret = key_file::load_or_create(&key_file::path()?)?;
        *lock(&self.key_file) = Some((Instant::now(), secret.clone()));
        Ok(secret)
    }
}

/// Leaves out the token and the secret, which must stay out of logs.
impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").field("service", &self.service).finish_non_exhaustive()
    }
}
