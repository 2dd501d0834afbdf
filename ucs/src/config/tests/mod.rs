//! Settings as people type them, and the manual that comes from the table.

use std::fmt::Write;
use std::time::Duration;

use super::*;

fn environment(variables: &[(&str, &str)]) -> Result<Config> {
    Config::from_vars(variables.iter().copied())
}

fn with(name: &str, value: &str) -> Config {
    Config::default().with(name, value).unwrap()
}

#[test]
fn the_program_beats_rucx_variables_which_beat_ucx_variables() {
    let both = [("RUCX_TLS", "tcp"), ("UCX_TLS", "no such thing")];
    for variables in [both, [both[1], both[0]]] {
        let config = environment(&variables).unwrap();
        assert_eq!(config.transports().names(), ["tcp"]);
        assert_eq!(config.with("tls", "self").unwrap().transports().names(), ["self"]);
    }
    let config = environment(&[("RUCX_TLS", " "), ("UCX_TLS", "sm"), ("UCX_SIZE", "3")]).unwrap();
    assert_eq!((config.transports().names(), config.size()), (&["shm"][..], None));
}

#[test]
fn a_setting_knows_whether_it_was_given() {
    assert!(!Config::default().is_set("UNEXPECTED_LIMIT"));
    let config = environment(&[("RUCX_UNEXPECTED_LIMIT", "256M")]).unwrap();
    assert!(config.is_set("UNEXPECTED_LIMIT"));
    assert!(!config.with("unexpected_limit", "").unwrap().is_set("UNEXPECTED_LIMIT"));
}

#[test]
fn sizes_times_and_flags_work_however_they_are_typed() {
    for text in ["8192", "8k", "8K", "8kb", " 8 KiB ", "\"8k\"", "' 8K '", "8192B", "8.0k"] {
        assert_eq!(with("UNEXPECTED_LIMIT", text).unexpected_limit(), 8192, "{text}");
        assert_eq!(with("RNDV_THRESH", text).rndv_thresh().bytes(true), Some(8192), "{text}");
    }
    assert_eq!(parse_size("1.5M").unwrap(), 3 << 19);
    assert_eq!(parse_size("INF").unwrap(), usize::MAX);
    for text in ["1.5", "1500ms", "1.5 S", "0.025m", "1500000us"] {
        assert_eq!(with("connect-timeout", text).connect_timeout(), Duration::from_millis(1500));
    }
    for (yes, no) in [("y", "N"), ("On", "OFF"), ("1", "0"), ("true", "'no'")] {
        assert!(with("IB_ATOMICS", yes).ib_atomics() && !with("IB_ATOMICS", no).ib_atomics());
    }
    let threshold = with("RNDV_THRESH", "Inter: inf, intra:auto,").rndv_thresh();
    assert_eq!((threshold.bytes(true), threshold.bytes(false)), (None, Some(usize::MAX)));
    assert_eq!(with("LOG_LEVEL", "DIAG").log_level(), LogLevel::Info);
}

/// For each setting that is parsed, a value that is not its default.
const SAMPLES: [(&str, &str); 19] = [
    ("TCP_PORT_RANGE", "40000-40100"),
    ("TCP_AF_PRIO", "inet6,inet"),
    ("TLS", "shm,tcp"),
    ("NET_DEVICES", "eth0,mlx5_0:1"),
    ("LOG_LEVEL", "debug"),
    ("CONNECT_TIMEOUT", "500ms"),
    ("FAILURE_TIMEOUT", "2m"),
    ("RNDV_THRESH", "intra:8k,inter:inf"),
    ("UNEXPECTED_LIMIT", "8kib"),
    ("IB_GID_INDEX", "3"),
    ("IB_PKEY", "0x8a01"),
    ("IB_SL", "3"),
    ("IB_TRAFFIC_CLASS", "98"),
    ("IB_FORK_INIT", "n"),
    ("IB_ATOMICS", "off"),
    ("IDLE_YIELD", "n"),
    ("ROOT", "[fd00::a]:7000"),
    ("RANK", "3"),
    ("SIZE", "4"),
];

#[test]
fn every_setting_means_the_same_with_any_trimmings() {
    let meaning = |name: &str, text: &str| {
        let config = environment(&[(name, text)]).unwrap_or_else(|error| panic!("{error}"));
        assert_eq!(config.warnings(), [""; 0]);
        format!("{:?}", config.inner.values).to_ascii_lowercase()
    };
    for (name, plain) in SAMPLES {
        let (name, upper) = (format!("RUCX_{name}"), plain.to_ascii_uppercase());
        let expected = meaning(&name, plain);
        assert_ne!(expected, meaning(&name, ""));
        let (spaced, each_quoted) = (plain.replace(',', " , "), plain.replace(',', "', '"));
        for text in [
            upper,
            spaced,
            format!("'{each_quoted}'"),
            format!("{plain},"),
            format!("\t\"{plain}\", \r"),
            format!("' {plain}, '"),
            format!("“{plain}”"),
            format!("\u{feff}{plain}\u{a0}\u{200b}"),
        ] {
            assert_eq!(meaning(&name, &text), expected, "{name}={text}");
        }
        assert_eq!(meaning(&format!(" {} ", name.to_ascii_lowercase()), plain), expected);
    }
}

#[test]
fn free_text_keeps_its_commas_and_lone_quotes() {
    assert_eq!(with("SECRET", " ',' ").secret(), Some(&b","[..]));
    assert_eq!(with("JOB", "it's mine',").job(), Some("it's mine',"));
}

#[test]
fn an_address_with_a_port_is_resolved_however_it_is_typed() {
    for text in ["127.0.0.1:80", " '127.0.0.1:80', ", "127.0.0.1 : 80"] {
        assert_eq!(resolve(text).unwrap(), ([127, 0, 0, 1], 80).into());
    }
    assert!(["[::1]:80", "LocalHost:80"].iter().all(|it| resolve(it).unwrap().ip().is_loopback()));
    for text in ["127.0.0.1", "::1:80", "tcp://localhost:80", "localhost:http", "[::1%\n]:80"] {
        assert!(resolve(text).unwrap_err().cause().starts_with(&format!("bad address {text:?}")));
    }
}

#[test]
fn hosts_may_be_names_or_addresses() {
    assert_eq!(with("ROOT", "node-1.lan").root(), Some(("node-1.lan", None)));
    assert_eq!(with("ROOT", " 127.0.0.1:80 ").root(), Some(("127.0.0.1", Some(80))));
    assert_eq!(with("ROOT", "[::1]:80").root(), Some(("::1", Some(80))));
    assert_eq!(with("ROOT", "fe80::1%eth0").root(), Some(("fe80::1%eth0", None)));
}

#[test]
fn transport_lists_follow_ucx() {
    let cases: [(&str, &[&str]); 8] = [
        (" SM , Self,", &["self", "shm"]),
        ("posix cuda_copy", &["shm"]),
        ("\\rc_x,ud:aux", &["rc"]),
        ("ib", &["rc", "ud"]),
        ("^tcp,^ib", &["self", "shm"]),
        ("^ posix,sysv,rc,ud", &["self", "tcp"]),
        ("^cma,xpmem,rc_x", &["self", "shm", "tcp", "rc", "ud"]),
        (",", &["self", "shm", "tcp", "rc", "ud"]),
    ];
    for (text, expected) in cases {
        let config = with("TLS", text);
        assert_eq!(config.transports().names(), expected, "{text}");
        assert_eq!(config.warnings(), [""; 0], "{text}");
    }
    assert!(with("TLS", "tpc,self").warnings()[0].contains("did you mean `tcp`"));
}

#[test]
fn device_lists_match_ports_and_whole_adapters() {
    let allowed = |text| {
        ["eth0", "mlx5_0:1", "mlx5_0:2"].map(|name| with("NET_DEVICES", text).allows_device(name))
    };
    assert_eq!(allowed("ALL"), [true; 3]);
    assert_eq!(allowed("MLX5_0:1, eth0,"), [true, true, false]);
    assert_eq!(allowed("eth0;mlx5_0:2"), [true, false, true]);
    assert_eq!(allowed("^mlx5_0"), [true, false, false]);
    assert_eq!(allowed("mlx5_[0-3]:1,eth[1-2]"), [false, true, false]);
    assert_eq!(allowed("^mlx5_0:[2-10]"), [true, true, false]);
    assert!(with("NET_DEVICES", "mlx5_*").warnings()[0].contains("matches no device"));
}

#[test]
fn a_network_that_rucx_lacks_has_a_stand_in() {
    for (text, expected, warnings) in [
        ("dc,sm,self", &["self", "shm", "rc"][..], 1),
        ("dc_x,rc", &["rc"], 0),
        ("srd", &["tcp"], 1),
        ("^dc,srd,ud", &["self", "shm", "tcp", "rc"], 0),
    ] {
        let config = with("TLS", text);
        assert_eq!((config.transports().names(), config.warnings().len()), (expected, warnings));
    }
}

#[test]
fn ports_and_timeouts_take_their_special_values() {
    for text in ["40000-40100", "40000 - 40100", "40000:40100", "40000 40100"] {
        assert_eq!(with("TCP_PORT_RANGE", text).tcp_port_range(), Some(40000..=40100));
    }
    assert_eq!(with("TCP_PORT_RANGE", "7").tcp_port_range(), Some(7..=7));
    assert_eq!(with("TCP_PORT_RANGE", "0-0").tcp_port_range(), None);
    assert_eq!(with("FAILURE_TIMEOUT", "Inf").failure_timeout(), Duration::MAX);
    assert_eq!(with("FAILURE_TIMEOUT", "1m").connect_timeout(), Duration::from_secs(62));
    assert_eq!(with("RNDV_THRESH", "-1").rndv_thresh().bytes(true), Some(usize::MAX));
}

#[test]
fn only_a_setting_of_ucx_that_would_move_traffic_gets_a_warning() {
    let warnings = |variable, value| environment(&[(variable, value)]).unwrap().warnings().len();
    assert_eq!(warnings("UCX_DC_MLX5_SL", "3") + warnings("UCX_RC_VERBS_PKEY", "0x8001"), 2);
    assert_eq!(warnings("UCX_IB_SL", "3") + warnings("UCX_DC_MLX5_SL", "AUTO"), 0);
    assert_eq!(warnings("UCX_MAX_RNDV_RAILS", "4"), 0);
}

#[test]
fn a_bad_value_is_refused_by_the_name_of_its_variable() {
    let cases = [
        ("UCX_TLS", "cuda_copy"),
        ("RUCX_TLS", "tcp,^sm"),
        ("RUCX_NET_DEVICES", "^all"),
        ("RUCX_NET_DEVICES", "eth[0-99999]"),
        ("UCX_TCP_PORT_RANGE", "40100-40000"),
        ("UCX_TCP_PORT_RANGE", "1-65536"),
        ("UCX_TCP_AF_PRIO", "ipx"),
        ("RUCX_CONNECT_TIMEOUT", ",5"),
        ("UCX_RNDV_THRESH", "8 kilos"),
        ("UCX_RNDV_THRESH", "8,192"),
        ("RUCX_UNEXPECTED_LIMIT", "-1"),
        ("RUCX_UNEXPECTED_LIMIT", "99999999999T"),
        ("RUCX_CONNECT_TIMEOUT", "0"),
        ("RUCX_IB_GID_INDEX", "256"),
        ("UCX_IB_PKEY", "12"),
        ("UCX_IB_PKEY", "0x8000"),
        ("UCX_IB_SL", "16"),
        ("RUCX_IB_ATOMICS", "maybe"),
        ("RUCX_ROOT", "node1:99999"),
        ("RUCX_ROOT", "[node1]:1"),
    ];
    for (variable, value) in cases {
        let error = environment(&[(variable, value)]).unwrap_err();
        assert_eq!(error.status(), Status::InvalidParam);
        assert!(error.cause().starts_with(&format!("{variable}={value:?}: ")), "{error}");
    }
}

#[test]
fn a_misspelt_variable_gets_the_nearest_name() {
    let config = environment(&[
        ("RUCX_TSL", "tcp"),
        ("RUCX_RNDV_THRESHOLD", "1"),
        ("RUCX_ZEBRA", "1"),
        ("RUCX_TEST_ROLE", "peer"),
        ("UCX_MM_SEG_SIZE", "32k"),
    ]);
    assert_eq!(
        config.unwrap().warnings(),
        [
            "RUCX_RNDV_THRESHOLD is not a setting; did you mean RUCX_RNDV_THRESH?",
            "RUCX_TSL is not a setting; did you mean RUCX_TLS?",
            "RUCX_ZEBRA is not a setting; `rucx info -c` lists them",
        ]
    );
    assert_eq!(Config::default().set("zebra", 1).unwrap_err().status(), Status::NoElem);
}

#[test]
fn the_secret_is_never_shown() {
    let config = environment(&[("RUCX_SECRET", "Hunter2"), ("RUCX_SECERT", "Hunter2")]).unwrap();
    assert_eq!(config.secret(), Some(&b"Hunter2"[..]));
    let shown = format!("{config:?} {:?}", config.warnings());
    assert!(shown.contains(HIDDEN) && !shown.contains("Hunter2"), "{shown}");
}

const TABLE_HEAD: &str = "| Variable | Default | Meaning | Values |\n|---|---|---|---|\n";

#[test]
fn the_manual_lists_exactly_the_table() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/settings.md");
    let manual = std::fs::read_to_string(path).unwrap();
    let (introduction, _) = manual.split_once(TABLE_HEAD).unwrap();
    let mut expected = format!("{introduction}{TABLE_HEAD}");
    for row in Setting::all() {
        let name = row.name();
        let ucx = if row.reads_ucx_variable() { format!(", `UCX_{name}`") } else { String::new() };
        let default = match row.default_text() {
            "" => "unset".to_owned(),
            text => format!("`{text}`"),
        };
        let (meaning, syntax) = (row.meaning(), row.syntax());
        writeln!(expected, "| `RUCX_{name}`{ucx} | {default} | {meaning} | {syntax} |").unwrap();
    }
    if std::env::var_os("RUCX_TEST_BLESS").is_some() {
        std::fs::write(path, &expected).unwrap();
    } else {
        let remedy = "RUCX_TEST_BLESS=1 cargo test -p rucx-ucs --lib config";
        assert!(manual == expected, "docs/settings.md is out of date; run `{remedy}`");
    }
}

#[test]
fn a_program_for_ucx_is_warned_of_what_it_would_be_in_the_environment() {
    let mut config = Config::default();
    config.set_as_ucx("MAX_RNDV_RAILS", "1").unwrap();
    assert!(config.warnings().is_empty());
    config.set_as_ucx("DC_MLX5_SL", "3").unwrap();
    config.set_as_ucx("TLS", "no_such_transport").unwrap();
    let [service_level, transports] = config.warnings() else { panic!("{:?}", config.warnings()) };
    assert!(service_level.contains("UCX_DC_MLX5_SL") && transports.contains("no_such_transport"));
    assert_eq!(
        config.set_as_ucx("RNDV_THRESH", "plenty").unwrap_err().status(),
        Status::InvalidParam
    );
}
