//! What the environment asks for, read by the first `cuInit`.

use std::env;

/// The comma-separated words of `CUDA_STAND_IN`, and `CUDA_VISIBLE_DEVICES`.
#[derive(Debug, Default)]
pub(crate) struct Settings {
    /// For each ordinal, its GPU among those of the host. `gpus=N` sets how many the host has.
    pub(crate) visible: Vec<u8>,
    /// `no-peer-access`: a GPU cannot open a handle to another's memory.
    pub(crate) no_peer_access: bool,
    /// `old-driver`: release 12.0, which has no `cuCtxSetFlags`.
    pub(crate) old_driver: bool,
    /// `no-kernels`: no PTX can be loaded.
    pub(crate) no_kernels: bool,
}

impl Settings {
    /// Fails with the word that it does not know.
    pub(crate) fn from_env() -> Result<Self, String> {
        let (mut settings, mut gpus) = (Self::default(), 2);
        for word in words() {
            match word.as_str() {
                "no-peer-access" => settings.no_peer_access = true,
                "old-driver" => settings.old_driver = true,
                "no-kernels" => settings.no_kernels = true,
                "abort" => {}
                _ => gpus = word.strip_prefix("gpus=").and_then(|n| n.parse().ok()).ok_or(word)?,
            }
        }
        settings.visible = match env::var("CUDA_VISIBLE_DEVICES") {
            // The list ends before its first entry that names no GPU.
            Ok(list) => (list.split(','))
                .map_while(|entry| entry.trim().parse().ok().filter(|&gpu| gpu < gpus))
                .collect(),
            Err(_) => (0..gpus).collect(),
        };
        Ok(settings)
    }
}

/// `abort`: undefined behaviour ends the process, since a destructor would ignore an error.
pub(crate) fn aborts() -> bool {
    words().iter().any(|word| word == "abort")
}

fn words() -> Vec<String> {
    let list = env::var("CUDA_STAND_IN").unwrap_or_default();
    list.split(',').filter(|word| !word.is_empty()).map(str::to_owned).collect()
}
