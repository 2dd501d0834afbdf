//! The variables that make each client of UCX use `libucp`, here and on other hosts.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;

use rucx_ucs::Config;

/// Each value goes to the first name, unless the user has set any of the names, which are synonyms.
const DEFAULTS: [(&[&str], &str); 8] = [
    // Debian's and conda-forge's Open MPI 4 exclude UCX in their parameter files. `sm` serves the
    // windows of `MPI_Win_allocate_shared`.
    (&["OMPI_MCA_pml"], "ucx"),
    (&["OMPI_MCA_osc"], "sm,ucx"),
    // Otherwise Open MPI and its OpenSHMEM want UCX only with a Mellanox adapter.
    (&["OMPI_MCA_pml_ucx_tls", "OMPI_MCA_opal_common_ucx_tls", "OMPI_MCA_osc_ucx_tls"], "any"),
    (
        &[
            "OMPI_MCA_pml_ucx_devices",
            "OMPI_MCA_opal_common_ucx_devices",
            "OMPI_MCA_osc_ucx_devices",
        ],
        "any",
    ),
    (&["MPIR_CVAR_CH4_NETMOD", "MPICH_CH4_NETMOD", "MPIR_PARAM_CH4_NETMOD"], "ucx"),
    // Otherwise Intel MPI and MPICH pass nothing to UCX within a host.
    (&["I_MPI_FABRICS"], "ofi"),
    (
        &[
            "MPIR_CVAR_NOLOCAL",
            "MPIR_CVAR_NO_LOCAL",
            "MPICH_NOLOCAL",
            "MPICH_NO_LOCAL",
            "MPIR_PARAM_NOLOCAL",
            "MPIR_PARAM_NO_LOCAL",
        ],
        "1",
    ),
    // With it, NIXL binds to the UCX in its wheel whatever is preloaded.
    (&["NIXL_UCX_DEEPBIND"], "0"),
];

/// libfabric's providers for UCX want a Mellanox adapter unless these name the devices.
const PROVIDER_DEVICES: [&str; 2] = ["FI_UCX_DEVICES", "FI_MLX_DEVICES"];

/// Open MPI's parameter for the variables that its ranks get.
const ENV_LIST: &str = "mca_base_env_list";

/// Gives `command` its `arguments`, and the environment in which it runs on `library`.
pub(super) fn prepare(
    command: &mut Command,
    arguments: &[OsString],
    library: &Path,
    config: &Config,
) {
    command.env("LD_PRELOAD", preload(&env::var_os("LD_PRELOAD").unwrap_or_default(), library));
    for (names, value) in DEFAULTS {
        if !names.iter().any(|name| given(name).is_some()) {
            command.env(names[0], value);
        }
    }
    // The providers copy the value to `UCX_NET_DEVICES`, which would override `ucx.conf`.
    let devices = config.entries().find(|(setting, ..)| setting.name() == "NET_DEVICES");
    for name in PROVIDER_DEVICES.into_iter().filter(|name| given(name).is_none()) {
        command.envs(devices.map(|(_, value, _)| (name, value)));
    }
    export_through_open_mpi(command, arguments);
}

/// An empty value counts as none, as it does in rucx's own settings.
fn given(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

/// The user's libraries come first, as sanitizers and profilers need. Another `libucp` is replaced.
fn preload(given: &OsStr, library: &Path) -> OsString {
    let entries = given.as_bytes().split(|byte| b" :".contains(byte)).map(OsStr::from_bytes);
    let is_other = |entry: &&OsStr| {
        Path::new(entry).file_name().is_some_and(|name| !name.as_bytes().starts_with(b"libucp.so"))
    };
    Vec::from_iter(entries.filter(is_other).chain([library.as_os_str()])).join(OsStr::new(":"))
}

/// Hydra and `srun` give every rank the whole environment. Open MPI gives those on other hosts only
/// `OMPI_*` and what it is told to. This adds the `arguments`, since one of them may tell it so.
fn export_through_open_mpi(command: &mut Command, arguments: &[OsString]) {
    let names = exported_names();
    let mut extend = |variable: &str, default: Option<&str>, separator: &str| {
        let list = given(variable).or(default.map(OsString::from));
        command.env(variable, extended(list.as_deref(), &names, separator));
    };

    // Open MPI 5 leaves it to PMIx, which also covers the processes of `MPI_Comm_spawn`.
    extend("PMIX_MCA_pmdl_ompi_include_envars", Some("OMPI_*,OPAL_*"), ",");

    // Open MPI 4 refuses to have both `-x` and the list. So the user's list is extended if there is
    // one, and otherwise the internal list that holds the `-x` lines of parameter files.
    let variable = format!("OMPI_MCA_{ENV_LIST}");
    let separator = env::var(format!("{variable}_delimiter")).unwrap_or_else(|_| ";".into());
    let mut arguments = arguments.to_vec();
    let is_list = |pair: &[OsString]| pair[0].as_bytes().ends_with(b"mca") && pair[1] == ENV_LIST;
    if let Some(list) =
        arguments.windows(2).position(is_list).and_then(|at| arguments.get_mut(at + 2))
    {
        *list = extended(Some(list), &names, &separator);
    } else if given(&variable).is_some() {
        extend(&variable, None, &separator);
    } else {
        extend(&format!("{variable}_internal"), None, ";");
    }
    command.args(arguments);
}

/// The preload, and the settings of rucx and UCX. The launcher would send the secret in the clear.
fn exported_names() -> Vec<String> {
    let is_setting = |name: &String| {
        (name.starts_with("RUCX_") || name.starts_with("UCX_"))
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
            && !name.eq_ignore_ascii_case("RUCX_SECRET")
    };
    let settings =
        env::vars_os().filter_map(|(name, _)| name.into_string().ok()).filter(is_setting);
    ["LD_PRELOAD".to_owned()].into_iter().chain(settings).collect()
}

/// `list`, whose items are `NAME` or `NAME=value`, with those of `names` that it lacks.
fn extended(list: Option<&OsStr>, names: &[String], separator: &str) -> OsString {
    let text = list.unwrap_or_default().to_string_lossy();
    let lacks = |name: &&String| text.split(separator).all(|it| it.split('=').next() != Some(name));
    let added = names.iter().filter(lacks).map(OsStr::new);
    Vec::from_iter(list.into_iter().chain(added)).join(OsStr::new(separator))
}
