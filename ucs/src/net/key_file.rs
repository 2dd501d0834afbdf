//! The per-user key file, which is the secret where `RUCX_SECRET` is not set.
//!
//! It is one line: `rucx-key-`, the format's version, a colon, and 64 hexadecimal digits. That line
//! is the secret, so `RUCX_SECRET=$(cat ~/.rucx/key)` can replace the file. Users store and copy
//! the file, so every later release must read version 1.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::sys::resource::{Resource, getrlimit};
use nix::unistd::geteuid;

use crate::config::clean;
use crate::wire::random;
use crate::{Error, Result, Status};

const PREFIX: &str = "rucx-key-";
const VERSION: u32 = 1;
const KEY_BYTES: usize = 32;
const MAX_FILE_BYTES: u64 = 4096;
const REPLACE: &str = "copy it again from another host, or delete it and rucx makes a new one";

/// Where this user's key file is, or would be: `.rucx/key` in the home directory.
pub fn path() -> Result<PathBuf> {
    let home = std::env::home_dir().filter(|home| home.is_absolute()).ok_or_else(|| {
        Error::new(Status::NoElem, "this user has no home directory for a key file; set HOME")
    })?;
    Ok(home.join(".rucx/key"))
}

/// The secret in the key file at `path`, which is made if there is none.
///
/// Any number of processes, on any hosts that share the folder, may call this at once and get the
/// same secret. A file that is damaged, or that others can read or write, is refused and left alone.
pub fn load_or_create(path: &Path) -> Result<String> {
    // Opening a FIFO must not block.
    let open = || File::options().read(true).custom_flags(nix::libc::O_NONBLOCK).open(path);
    let failed = |verb, error| Error::os(format_args!("{verb} the key file {path:?}"), error);
    let file = match open() {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            // Ignore the error unless the file is still missing: another process may have won the
            // race, and over NFS even a successful `link` can report an error.
            let created = create(path, &generate()?);
            open().map_err(|error| failed("make", created.err().unwrap_or(error)))?
        }
        opened => opened.map_err(|error| failed("read", error))?,
    };
    let invalid =
        |problem| Error::new(Status::InvalidParam, format!("the key file {path:?} {problem}"));
    check_metadata(&file.metadata().map_err(|error| failed("read", error))?).map_err(invalid)?;
    let mut bytes = Vec::new();
    file.take(MAX_FILE_BYTES).read_to_end(&mut bytes).map_err(|error| failed("read", error))?;
    parse(&bytes).map_err(invalid)
}

/// A short name for a key file's secret, by which people can compare hosts without showing it.
pub fn fingerprint(secret: &str) -> String {
    format!("{:08x}", super::digest(format!("fingerprint {secret}")) as u32)
}

fn generate() -> Result<String> {
    let digits: String = random::<KEY_BYTES>()?.map(|byte| format!("{byte:02x}")).concat();
    Ok(format!("{PREFIX}{VERSION}:{digits}\n"))
}

/// Writes a file of another name and links it into place. Unlike `O_EXCL`, `link` is atomic on
/// every version of NFS, and nobody can see the file half written.
fn create(path: &Path, contents: &str) -> io::Result<()> {
    // Writing past this limit would kill the process with SIGXFSZ.
    if getrlimit(Resource::RLIMIT_FSIZE)?.0 < contents.len() as u64 {
        return Err(ErrorKind::FileTooLarge.into());
    }
    let folder = path.parent().ok_or(ErrorKind::NotFound)?;
    // Under `sudo -E`, a folder of root's in a user's home would lock that user out.
    if folder.ancestors().find_map(|it| it.metadata().ok()).is_some_and(|it| is_foreign(&it)) {
        return Err(io::Error::other("the home directory is another user's; set HOME to root's"));
    }
    match DirBuilder::new().mode(0o700).create(folder) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
        _ => {}
    }
    let draft = path.with_extension(format!("{:016x}", u64::from_ne_bytes(random()?)));
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
    let written = file.write_all(contents.as_bytes()).and_then(|()| file.sync_all());
    drop(file);
    let linked = written.and_then(|()| fs::hard_link(&draft, path));
    linked.and(fs::remove_file(&draft))
}

/// Only root can open another user's private file. For anyone else, opening it proves ownership,
/// even where a network file system shows another owner.
fn is_foreign(metadata: &fs::Metadata) -> bool {
    geteuid().is_root() && metadata.uid() != 0
}

fn check_metadata(metadata: &fs::Metadata) -> Result<(), String> {
    let mode = metadata.mode() & 0o777;
    if !metadata.is_file() {
        Err("is not a regular file; remove it and rucx makes a new one".into())
    } else if mode & 0o077 != 0 {
        Err(format!("has mode {mode:04o}, so others can read or change it; run `chmod 600` on it"))
    } else if is_foreign(metadata) {
        Err(format!("belongs to user {}, not to root; set HOME to root's", metadata.uid()))
    } else if metadata.len() > MAX_FILE_BYTES {
        Err(format!("has {} bytes, which is too many for a key; {REPLACE}", metadata.len()))
    } else {
        Ok(())
    }
}

fn parse(bytes: &[u8]) -> Result<String, String> {
    let text = str::from_utf8(bytes).map_err(|_| format!("is not UTF-8 text; {REPLACE}"))?;
    let line = clean(text).to_ascii_lowercase();
    let fields = line.strip_prefix(PREFIX).and_then(|rest| rest.split_once(':'));
    let is_key =
        |key: &str| key.len() == 2 * KEY_BYTES && key.bytes().all(|it| it.is_ascii_hexdigit());
    match fields.map(|(version, key)| (version.parse(), key)) {
        Some((Ok(VERSION), key)) if is_key(key) => Ok(format!("{PREFIX}{VERSION}:{key}")),
        Some((Ok(VERSION), _)) => {
            Err(format!("does not end with {} hexadecimal digits; {REPLACE}", 2 * KEY_BYTES))
        }
        Some((Ok(version), _)) => Err(format!(
            "has format version {version}, and this rucx reads version {VERSION}; upgrade rucx"
        )),
        _ if line.is_empty() => Err(format!("is empty; {REPLACE}")),
        _ => Err(format!("does not start with `{PREFIX}{VERSION}:`; {REPLACE}")),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use rucx_testkit::TempDir;

    use super::*;

    const KEY: &str = "rucx-key-1:000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f";

    fn load(contents: impl AsRef<[u8]>, mode: u32) -> Result<String> {
        let home = TempDir::new();
        let path = home.path().join("key");
        fs::write(&path, &contents).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(mode)).unwrap();
        let outcome = load_or_create(&path);
        assert_eq!(fs::read(&path).unwrap(), contents.as_ref(), "the file was changed");
        outcome
    }

    /// Every later release must pass this test as it stands.
    #[test]
    fn a_file_of_version_1_gives_its_secret() {
        let file = b"rucx-key-1:000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f\n";
        assert_eq!(load(file, 0o600).unwrap().as_bytes(), &file[..75]);
    }

    #[test]
    fn a_copy_that_an_editor_or_a_terminal_has_touched_gives_the_same_secret() {
        let copies = ["{}", "{}\r\n", "{}\n\n", "\u{feff}{}\r\n", "  {} \n", "\"{}\"\n"];
        for copy in copies.map(|it| it.replace("{}", KEY)).into_iter().chain([KEY.to_uppercase()]) {
            assert_eq!(load(&copy, 0o400).unwrap(), KEY, "{copy:?}");
        }
    }

    #[test]
    fn a_bad_file_is_refused_by_name_and_its_key_is_not_shown() {
        let utf16 = format!("\u{feff}{KEY}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let cases: [(Vec<u8>, _, _); 9] = [
            (KEY.into(), 0o644, "has mode 0644"),
            (KEY.into(), 0o620, "chmod 600"),
            ("\n".into(), 0o600, "is empty"),
            (KEY[..60].into(), 0o600, "64 hexadecimal digits"),
            (format!("{KEY}\n{KEY}").into(), 0o600, "64 hexadecimal digits"),
            (KEY[11..].into(), 0o600, "does not start with `rucx-key-1:`"),
            (KEY.replace("-1:", "-2:").into(), 0o600, "version 2, and this rucx reads version 1"),
            (utf16, 0o600, "is not UTF-8"),
            (vec![b' '; 5000], 0o600, "has 5000 bytes"),
        ];
        for (contents, mode, problem) in cases {
            let cause = load(contents, mode).unwrap_err().to_string();
            assert!(cause.contains(problem) && cause.contains("/key\""), "{cause}");
            assert!(!cause.contains("0a0b0c"), "{cause}");
        }
    }

    #[test]
    fn racing_first_uses_agree_on_one_private_file() {
        for _ in 0..5 {
            let (home, start) = (TempDir::new(), std::sync::Barrier::new(8));
            let path = home.path().join(".rucx/key");
            let first_use = || (start.wait(), load_or_create(&path).unwrap()).1;
            let secrets = std::thread::scope(|scope| {
                [(); 8].map(|()| scope.spawn(first_use)).map(|thread| thread.join().unwrap())
            });
            let stored = fs::read_to_string(&path).unwrap();
            assert!(secrets.iter().all(|secret| format!("{secret}\n") == stored));
            assert_eq!(path.metadata().unwrap().mode() & 0o777, 0o600);
            assert_eq!(fs::read_dir(path.parent().unwrap()).unwrap().count(), 1);
        }
    }
}
