//! Fuzzes the settings and the other text that people type.

use rucx_ucs::Config;
use rucx_ucs::config::{Setting, clean, parse_duration, parse_host, parse_size};
use rucx_ucs::fuzzing::check_error;
use rucx_xfer::Protocol;

/// Any text as the value of each setting, as the name of one, and as a size, a time or a host.
pub fn settings(input: &[u8]) {
    let Some((&index, text)) = input.split_first() else { return };
    let text = &*String::from_utf8_lossy(text);
    let _ = parse_size(text).inspect_err(check_error);
    let _ = parse_duration(text).inspect_err(check_error);
    let _ = parse_host(text).inspect_err(check_error);
    let _ = Protocol::parse_list(text).inspect_err(check_error);
    let _ = Config::from_vars([(format!("RUCX_{text}"), "1")]).inspect_err(check_error);
    assert_eq!(clean(clean(text)), clean(text));

    let name = Setting::all()[usize::from(index) % Setting::all().len()].name();
    let meaning = |text: &str| {
        let config = Config::from_vars([(format!("RUCX_{name}"), text)]).inspect_err(|error| {
            check_error(error);
            assert!(error.cause().contains(name), "{error} does not name its variable");
        });
        config.ok().as_ref().map(values)
    };
    let plain = meaning(text);
    if !["SECRET", "JOB"].contains(&name) {
        assert_eq!(meaning(&format!(" \"{}\", ", text.to_ascii_uppercase())), plain);
    }
}

/// The values that are parsed, in a form that can be compared.
fn values(config: &Config) -> String {
    let lists =
        (config.transports(), config.net_devices(), config.tcp_port_range(), config.tcp_families());
    let times = (config.connect_timeout(), config.failure_timeout());
    let sizes = (config.rndv_thresh(), config.unexpected_limit());
    let choices =
        (config.log_level(), config.ib_gid_index(), config.ib_atomics(), config.admission());
    let job = (config.root(), config.rank(), config.size());
    format!("{:?}", (lists, times, sizes, choices, job)).to_ascii_lowercase()
}
