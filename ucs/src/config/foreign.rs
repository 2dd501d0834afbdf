//! UCX's settings that rucx does not have. Most only tune UCX, and are ignored in silence. Those that
//! decide where traffic goes get a warning.

use super::{Setting, clean, parse_size};
use crate::Result;

/// The settings of UCP that take a size.
const SIZES: [&str; 15] = [
    "BCOPY_THRESH",
    "MIN_RMA_CHUNK_SIZE",
    "MIN_RNDV_CHUNK_SIZE",
    "RKEY_PTR_SEG_SIZE",
    "RMA_ZCOPY_MAX_SEG_SIZE",
    "RNDV_ALIGN_THRESH",
    "RNDV_MEMTYPE_DIRECT_SIZE",
    "RNDV_PIPELINE_SEND_THRESH",
    "RNDV_SEND_NBR_THRESH",
    "RNDV_THRESH_FALLBACK",
    "SEG_SIZE",
    "TM_FORCE_THRESH",
    "TM_MAX_BB_SIZE",
    "TM_THRESH",
    "ZCOPY_THRESH",
];

/// rucx's own settings that decide where traffic goes.
const HONOURED: [&str; 8] = [
    "TLS",
    "NET_DEVICES",
    "TCP_PORT_RANGE",
    "TCP_AF_PRIO",
    "IB_GID_INDEX",
    "IB_PKEY",
    "IB_SL",
    "IB_TRAFFIC_CLASS",
];

/// The suffix of each such setting, which follows a transport's prefix such as `IB_` or
/// `RC_VERBS_`, and the values that match what rucx does anyway. rucx supports the first three only
/// with the prefix `IB_`, for all transports at once.
const UNSUPPORTED: [(&str, &[&str]); 17] = [
    ("SL", &["auto", "0"]),
    ("TRAFFIC_CLASS", &["auto"]),
    ("PKEY", &["auto"]),
    ("SUBNET_PREFIX", &[]),
    ("ADDR_TYPE", &["auto"]),
    ("IS_GLOBAL", NO),
    ("FLID_ROUTE", YES),
    ("LID_PATH_BITS", &["0"]),
    ("ROCE_LOCAL_SUBNET", NO),
    ("ROCE_SUBNETS", &["all"]),
    ("ROCE_SUBNET_PREFIX_LEN", &["auto"]),
    ("ROCE_REACHABILITY_MODE", &["route"]),
    ("CM_SOURCE_ADDRESS", &[]),
    ("SHM_DEVICES", &["all", "memory"]),
    ("SINGLE_NET_DEVICE", NO),
    ("MAX_HCA_PER_GPU", &["inf", "auto"]),
    ("TCP_EP_BIND_SRC_ADDR", &["try", "y", "yes", "on", "1"]),
];
const YES: &[&str] = &["y", "yes", "on", "1"];
const NO: &[&str] = &["n", "no", "off", "0"];

fn harmless_values(variable: &str) -> Option<&'static [&'static str]> {
    let has_end = |end| variable.strip_suffix(end).is_some_and(|start| start.ends_with('_'));
    UNSUPPORTED.iter().find(|&&(end, _)| has_end(end)).map(|&(_, harmless)| harmless)
}

/// Whether `variable` decides where traffic goes, in rucx or in UCX.
pub(super) fn affects_routing(variable: &str) -> bool {
    Setting::find(variable).is_some_and(|setting| HONOURED.contains(&setting.name))
        || harmless_values(&variable.to_ascii_uppercase()).is_some()
}

/// Refuses an invalid size where UCX would, since programs rely on that to validate their users'
/// input.
pub(super) fn check(variable: &str, value: &str) -> Result<()> {
    let is_size = variable.strip_prefix("UCX_").is_some_and(|name| SIZES.contains(&name));
    // UCX reads a negative number as a huge one.
    let value = clean(value).trim_start_matches(['-', '+']);
    if !is_size || value.eq_ignore_ascii_case("auto") || value.parse::<u64>().is_ok() {
        return Ok(());
    }
    parse_size(value).map(drop).map_err(|error| error.context(variable))
}

/// The warning, if any, for an upper-case `variable` that is not a setting of rucx.
pub(super) fn warning(variable: &str, value: &str) -> Option<String> {
    let (harmless, value) = (harmless_values(variable)?, clean(value));
    let is_harmless = value.is_empty() || harmless.iter().any(|it| it.eq_ignore_ascii_case(value));
    (!is_harmless).then(|| {
        format!(
            "{}={value:?} is ignored, since rucx has no such setting; traffic may take another \
             path than on UCX",
            variable.escape_debug()
        )
    })
}
