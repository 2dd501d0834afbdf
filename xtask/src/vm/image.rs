//! The guest's kernel and first file system, made once from Debian's packages and cached.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::{Scratch, initramfs};
use crate::paths;
use crate::shell::Run;

/// The first that apt offers is used.
const KERNELS: [&str; 2] = ["linux-image-6.12-amd64", "linux-image-amd64"];
const BUSYBOX: &str = "/bin/busybox";
const MODULES: [&str; 10] = [
    "virtio_pci",
    "virtio_console",
    "9pnet_virtio",
    "9p",
    "overlay",
    "crc32_generic",
    "rdma_rxe",
    "rdma_ucm",
    "veth",
    "sch_netem",
];

pub(super) struct Image {
    pub(super) kernel: PathBuf,
    /// Busybox, and the modules numbered in the order in which they load.
    pub(super) initramfs: PathBuf,
}

impl Image {
    /// The image for a Debian kernel package, or for the path of its `.deb`.
    pub(super) fn get(package: Option<&str>) -> Result<Self> {
        let mut hasher = DefaultHasher::new();
        (package, MODULES).hash(&mut hasher);
        let folder = paths::cache(&format!("vm/{:016x}", hasher.finish()))?;

        let lock = File::create(folder.join("lock"))?;
        lock.lock()?;
        let image = Self { kernel: folder.join("vmlinuz"), initramfs: folder.join("initramfs") };
        let complete = folder.join("complete");
        if !complete.exists() {
            eprintln!("vm: preparing the guest's kernel in {}", folder.display());
            image.build(package)?;
            File::create(complete)?;
        }
        Ok(image)
    }

    fn build(&self, package: Option<&str>) -> Result<()> {
        let scratch = Scratch::new("image")?;
        let deb = match package {
            Some(path) if path.ends_with(".deb") => PathBuf::from(path),
            Some(package) => download(package, &scratch.0)?,
            None => {
                let offered = |name: &&str| tool("apt-cache").args(["show", name]).read().is_ok();
                let package = KERNELS.into_iter().find(offered);
                download(
                    package.context("apt offers no kernel; run `apt-get update`")?,
                    &scratch.0,
                )?
            }
        };
        let tree = scratch.0.join("kernel");
        tool("dpkg-deb").arg("-x").arg(&deb).arg(&tree).read()?;
        if !tree.join("lib").exists() {
            os::unix::fs::symlink("usr/lib", tree.join("lib"))?;
        }
        let release = only_entry(&tree.join("lib/modules"))
            .with_context(|| format!("{} holds no kernel modules", deb.display()))?;
        let release = release.file_name().unwrap_or_default().to_string_lossy();

        let mut files = vec![("bin/busybox".to_owned(), fs::read(BUSYBOX)?)];
        for (position, module) in load_order(&tree, &release)?.iter().enumerate() {
            let contents = if module.ends_with(".xz") {
                let unpacked = tool(BUSYBOX).arg("xzcat").arg(module).output()?;
                ensure!(unpacked.status.success(), "cannot unpack {module}");
                unpacked.stdout
            } else {
                fs::read(module)?
            };
            files.push((format!("modules/{position:03}.ko"), contents));
        }
        let folders = ["bin", "dev", "proc", "sys", "host", "scratch", "modules"];
        fs::write(&self.initramfs, initramfs::archive(&folders, &files)?)?;
        fs::copy(tree.join(format!("boot/vmlinuz-{release}")), &self.kernel)?;
        Ok(())
    }
}

/// Downloads `package`, or the kernel that it stands for, into the empty `folder`.
fn download(package: &str, folder: &Path) -> Result<PathBuf> {
    let depends = tool("apt-cache").args(["depends", package]).read()?;
    let kernel = depends
        .lines()
        .filter_map(|line| line.trim().strip_prefix("Depends: "))
        .find(|name| name.starts_with("linux-image-"))
        .unwrap_or(package);
    let arguments = ["-qq", "-o", "APT::Sandbox::User=root", "download", kernel];
    tool("apt-get")
        .args(arguments)
        .current_dir(folder)
        .read()
        .with_context(|| format!("cannot download {kernel}; try `apt-get update`"))?;
    only_entry(folder)
}

/// The files of [`MODULES`], each after those that it needs.
fn load_order(tree: &Path, release: &str) -> Result<Vec<String>> {
    tool("depmod").arg("-b").arg(tree).arg(release).read()?;
    let mut modprobe = tool("modprobe");
    modprobe.args(["-C", "/dev/null", "-d"]).arg(tree);
    modprobe.args(["-S", release, "--show-depends", "-a"]).args(MODULES);
    let listing = modprobe.read().context("the kernel lacks a module that the guest needs")?;
    let mut order = Vec::new();
    for line in listing.lines() {
        if let Some(file) = line.strip_prefix("insmod ").map(|file| file.trim().to_owned())
            && !order.contains(&file)
        {
            order.push(file);
        }
    }
    Ok(order)
}

fn only_entry(folder: &Path) -> Result<PathBuf> {
    Ok(fs::read_dir(folder)?.next().with_context(|| format!("{folder:?} is empty"))??.path())
}

fn tool(name: &str) -> Command {
    let mut command = Command::new(paths::program(name).unwrap_or_else(|| name.into()));
    command.env("LC_ALL", "C");
    command
}
