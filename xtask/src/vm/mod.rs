//! `cargo xtask vm`: runs a program of the host in a QEMU guest that has Soft-RoCE devices.

mod image;
mod initramfs;

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::{self, Child, Command, ExitCode, Stdio};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use anyhow::{Context, Result, bail, ensure};

use self::image::Image;
use crate::paths;
use crate::shell::Run;

/// The Debian packages that the guest needs on the host.
pub(crate) const PACKAGES: &[&str] = &[
    "qemu-system-x86",
    "busybox-static",
    "kmod",
    "iproute2",
    "ibverbs-providers",
    "libibverbs-dev",
];

const TIMED_OUT: u8 = 124;
const GUEST_FAILED: u8 = 125;

/// Run a command as root in a throw-away guest with two Soft-RoCE devices.
///
/// The devices, rxe0 on veth0 (10.78.0.1) and rxe1 on veth1 (10.78.0.2), are joined by a virtual
/// cable. The guest has no other network and needs no KVM. It sees the host's files read-only and
/// starts in the current directory; what it writes to /tmp, /run and /dev/shm is discarded.
/// SOFTROCE_GUEST=1 is set, VERBS_SHIM_FOLDER holds the verbs shim, and the variables of Rust,
/// Cargo, rucx and UCX are passed on.
///
/// The exit status is the command's, 124 on a timeout, or 125 if the guest could not run it.
#[derive(clap::Args, Debug)]
#[command(after_help = "Example: cargo xtask vm -- target/release/rucx info -d")]
pub(crate) struct Args {
    /// Seconds allowed, boot included.
    #[arg(long, default_value_t = 600, value_parser = clap::value_parser!(u64).range(1..))]
    timeout: u64,
    /// Impair both directions of the cable, such as "loss 2% delay 1ms".
    #[arg(long, default_value = "", hide_default_value = true)]
    netem: String,
    /// The cable's Ethernet MTU. The default gives an RDMA MTU of 4096.
    #[arg(long, default_value_t = 4200)]
    mtu: u32,
    /// The guest's processors.
    #[arg(long, default_value_t = 2)]
    cpus: u32,
    /// The guest's memory in MiB.
    #[arg(long, default_value_t = 2048)]
    memory: u32,
    /// A Debian kernel package, or the path of its .deb [default: 6.12 where apt offers it].
    #[arg(long)]
    kernel: Option<String>,
    /// Also pass on this environment variable.
    #[arg(long, value_name = "NAME")]
    env: Vec<String>,
    /// Write the guest kernel's log to this file.
    #[arg(long, value_name = "FILE")]
    console: Option<PathBuf>,
    /// The program and its arguments.
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub(crate) fn run(args: &Args) -> ExitCode {
    ExitCode::from(boot(args).unwrap_or_else(|error| {
        eprintln!("vm: {error:#}");
        GUEST_FAILED
    }))
}

/// Fails, with the remedy, where this machine cannot boot the guest.
pub(crate) fn check_host() -> Result<()> {
    ensure!(cfg!(target_arch = "x86_64"), "the guest runs the host's programs, and is x86-64");
    let missing = crate::install::missing_debian(PACKAGES);
    ensure!(
        missing.is_empty(),
        "Debian packages are missing: `apt-get install {}`",
        missing.join(" ")
    );
    Ok(())
}

/// Makes the default kernel's image, where this machine can boot it.
pub(crate) fn prepare() -> Result<()> {
    if check_host().is_ok() { Image::get(None).map(drop) } else { Ok(()) }
}

fn boot(args: &Args) -> Result<u8> {
    check_host()?;
    let image = Image::get(args.kernel.as_deref())?;
    let scratch = Scratch::new("guest")?;
    let path = |name: &str| scratch.0.join(name);

    let files = [
        ("init".into(), include_bytes!("init.sh").into()),
        ("cable".into(), format!("{}\n{}\n", args.mtu, args.netem).into()),
        ("job".into(), job(args)?),
    ];
    let archives = [fs::read(&image.initramfs)?, initramfs::archive(&[], &files)?];
    fs::write(path("initramfs"), archives.concat())?;

    let console = std::path::absolute(args.console.clone().unwrap_or_else(|| path("console")))?;
    // With `setpriv`, the guest does not outlive this process, however that ends.
    let mut qemu = Command::new("setpriv");
    qemu.args(["--pdeathsig", "KILL", "qemu-system-x86_64", "-accel", "tcg", "-cpu", "max"])
        .args(["-nic", "none", "-nodefaults", "-display", "none", "-no-reboot"])
        .args(["-smp", &args.cpus.to_string(), "-m", &args.memory.to_string()])
        .args(["-initrd", "initramfs", "-kernel"])
        .arg(&image.kernel)
        .args(["-serial", &format!("file:{}", console.display())])
        .args(["-append", "console=ttyS0 loglevel=4 panic=-1 mitigations=off cryptomgr.notests"])
        .arg("-virtfs")
        .arg("local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap")
        .args(["-device", "virtio-serial-pci"]);
    for name in ["out", "err", "status"] {
        File::create(path(name))?;
        qemu.args(["-chardev", &format!("file,id={name},path={name}")]);
        qemu.args(["-device", &format!("virtserialport,chardev={name},name={name}")]);
    }
    let (mut out, mut err) = (File::open(path("out"))?, File::open(path("err"))?);
    qemu.current_dir(&scratch.0).stdin(Stdio::null());
    let mut guest = Guest(qemu.spawn().context("cannot start QEMU")?);

    let started = Instant::now();
    loop {
        let stopped = guest.0.try_wait()?.is_some();
        io::copy(&mut out, &mut io::stdout())?;
        io::copy(&mut err, &mut io::stderr())?;
        if stopped {
            break;
        }
        if started.elapsed().as_secs() >= args.timeout {
            eprintln!("vm: timed out after {} s", args.timeout);
            return Ok(TIMED_OUT);
        }
        thread::sleep(Duration::from_millis(50));
    }
    if let Ok(status) = fs::read_to_string(path("status"))?.trim().parse() {
        return Ok(status);
    }
    let log = fs::read(console).unwrap_or_default();
    let log = String::from_utf8_lossy(&log);
    let lines: Vec<_> = log.lines().collect();
    let tail = lines[lines.len().saturating_sub(40)..].join("\n");
    bail!("the guest stopped without an exit status\n{tail}")
}

/// Builds the verbs shim here, since the guest is slow and cannot write, and gives its folder.
pub(crate) fn build_shim() -> Result<String> {
    let folder = Command::new(paths::root().join("testing/verbs-shim/folder.sh")).read()?;
    Ok(folder.trim_end().to_owned())
}

/// A shell command that runs the program in this directory, with the variables that tests read.
fn job(args: &Args) -> Result<Vec<u8>> {
    const NAMES: [&str; 7] = ["PATH", "HOME", "LANG", "TERM", "NO_COLOR", "LD_LIBRARY_PATH", "CI"];
    const PREFIXES: [&str; 4] = ["RUST", "CARGO", "RUCX_", "UCX_"];

    let mut words: Vec<OsString> = ["exec", "env", "-i", "-C"].map(Into::into).into();
    words.extend([env::current_dir()?.into(), "SOFTROCE_GUEST=1".into()]);
    words.push(format!("VERBS_SHIM_FOLDER={}", build_shim()?).into());
    for (name, value) in env::vars_os() {
        let Some(text) = name.to_str() else { continue };
        if NAMES.contains(&text)
            || PREFIXES.iter().any(|prefix| text.starts_with(prefix))
            || args.env.iter().any(|wanted| wanted == text)
        {
            words.push([name, value].join(OsStr::new("=")));
        }
    }
    Ok(words.iter().chain(&args.command).map(|word| quote(word)).collect::<Vec<_>>().join(&b' '))
}

fn quote(word: &OsStr) -> Vec<u8> {
    let pieces: Vec<_> = word.as_bytes().split(|&byte| byte == b'\'').collect();
    [b"'", &pieces.join(&br"'\''"[..])[..], b"'"].concat()
}

/// QEMU, which is ended on drop.
struct Guest(Child);

impl Drop for Guest {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A temporary folder, which is removed on drop.
struct Scratch(PathBuf);

impl Scratch {
    fn new(purpose: &str) -> Result<Self> {
        let path = env::temp_dir().join(format!("rucx-{purpose}-{}", process::id()));
        let _ = fs::remove_dir_all(&path);
        fs::create_dir(&path).with_context(|| format!("cannot create {path:?}"))?;
        Ok(Self(path))
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quoted_word_reaches_the_program_unchanged() {
        let word = "it's $HOME `id` \"a\\b\"\n*";
        let script = [b"printf %s ", &quote(OsStr::new(word))[..]].concat();
        let output = Command::new("sh").arg("-c").arg(OsStr::from_bytes(&script)).output().unwrap();
        assert_eq!(output.stdout, word.as_bytes());
    }
}
