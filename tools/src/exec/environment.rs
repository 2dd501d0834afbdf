//! The variables that make each client of UCX use `libucp`, here and on other hosts.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;

use rucx_ucs::Config;

/// Each value goes to the first name, unless the user has set any of the names, which are synonyms.
const DEFAULTS: [(&[&str], &str); 7] = [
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
    // Otherwise Intel MPI passes nothing to UCX within a host. MPICH's counterpart,
    // `MPIR_CVAR_NOLOCAL`, is left to the user, since it changes which ranks share a host.
    (&["I_MPI_FABRICS"], "ofi"),
    // With it, NIXL binds to the UCX in its wheel whatever is preloaded.
    (&["NIXL_UCX_DEEPBIND"], "0"),
];

/// libfabric's providers for UCX want a Mellanox adapter unless these name the devices.
const PROVIDER_DEVICES: [&str; 2] = ["FI_UCX_DEVICES", "FI_MLX_DEVICES"];

/// Open MPI's parameter for the variables that its ranks get.
const ENV_LIST: &str = "mca_base_env_list";
/// PMIx's, with its patterns for the same.
const PMIX_PATTERNS: &str = "PMIX_MCA_pmdl_ompi_include_envars";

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
    let mut arguments = arguments.to_vec();
    preload_in_options(&mut arguments, library);
    export_through_open_mpi(command, &mut arguments);
    command.args(arguments);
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

/// A launcher's option can give the ranks a preload of their own, which would replace ours.
fn preload_in_options(arguments: &mut [OsString], library: &Path) {
    for at in 1..arguments.len() {
        if !["-x", "-genv", "-env"].iter().any(|&option| arguments[at - 1] == option) {
            continue;
        }
        if let Some(given) = arguments[at].as_bytes().strip_prefix(b"LD_PRELOAD=") {
            let merged = preload(OsStr::from_bytes(given), library);
            arguments[at] = OsString::from_iter([OsStr::new("LD_PRELOAD="), &merged]);
        } else if arguments[at] == "LD_PRELOAD"
            && arguments[at - 1] != "-x"
            && let Some(given) = arguments.get_mut(at + 1)
        {
            *given = preload(given, library);
        }
    }
}

/// Hydra and `srun` give every rank the whole environment. Open MPI gives those on other hosts only
/// `OMPI_*` and what it is told to.
fn export_through_open_mpi(command: &mut Command, arguments: &mut [OsString]) {
    let variable = format!("OMPI_MCA_{ENV_LIST}");
    let separator = env::var(format!("{variable}_delimiter")).unwrap_or_else(|_| ";".into());
    let is_list = |pair: &[OsString]| pair[0].as_bytes().ends_with(b"mca") && pair[1] == ENV_LIST;
    let option = arguments.windows(2).position(is_list).and_then(|at| arguments.get_mut(at + 2));
    let list = option.as_deref().cloned().or_else(|| given(&variable));

    // What the user's list names is left to it, since it may give another value.
    let listed = list.as_deref().unwrap_or_default().to_string_lossy();
    let mut names = exported_names();
    names.retain(|name| listed.split(&separator).all(|it| it.split('=').next() != Some(name)));
    let extended = |list: Option<OsString>, separator: &str| {
        let items = list.into_iter().chain(names.iter().map(OsString::from));
        Vec::from_iter(items).join(OsStr::new(separator))
    };

    // Open MPI 5 leaves it to PMIx, which also covers the processes of `MPI_Comm_spawn`.
    let patterns = given(PMIX_PATTERNS).unwrap_or_else(|| "OMPI_*,OPAL_*".into());
    command.env(PMIX_PATTERNS, extended(Some(patterns), ","));

    // Open MPI 4 refuses to have both `-x` and the list. So the user's list is extended if there is
    // one, and otherwise the internal list that holds the `-x` lines of parameter files.
    if let Some(option) = option {
        *option = extended(list, &separator);
    } else if list.is_some() {
        command.env(variable, extended(list, &separator));
    } else {
        let internal = format!("{variable}_internal");
        command.env(&internal, extended(given(&internal), ";"));
    }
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
