//! `rucx info`.

use serde_json::Value;

use crate::{Outcome, rucx};

#[test]
fn every_transport_is_described_or_its_absence_explained() {
    let output = Outcome::of(rucx("info -d --json").env("UCX_TLS", "^self")).success();
    let report: Value = serde_json::from_str(&output).unwrap();
    let list = |value: &Value| value.as_array().unwrap().clone();
    let resources: Vec<_> =
        list(&report["domains"]).iter().flat_map(|it| list(&it["resources"])).collect();
    let find = |name: &str| resources.iter().find(|it| it["transport"] == name);
    let shm = find("shm").unwrap();
    assert_eq!((&shm["device"], &shm["excluded_by"]), (&"memory".into(), &Value::Null));
    assert!(shm["am"]["max_short"].as_u64().unwrap() >= 8);
    assert_eq!(find("self").unwrap()["excluded_by"], "TLS");
    for missing in list(&report["missing"]) {
        assert!(find(missing["transport"].as_str().unwrap()).is_none());
        assert_ne!(missing["reason"], "");
    }

    let text = Outcome::of(&mut rucx("info -d -t posix")).success();
    assert!(text.contains("Transport: shm, device: memory") && !text.contains("Transport: self"));
    Outcome::of(&mut rucx("info -d -t pigeon")).assert_fails(1, "shm/memory");
}

#[test]
fn settings_show_their_origin_but_no_secret() {
    for arguments in ["info -c", "info -c --json"] {
        let variables = [("RUCX_SECRET", "hunter2"), ("UCX_RNDV_THRESH", "17k")];
        let output = Outcome::of(rucx(arguments).envs(variables)).success();
        assert!(output.contains("17k") && output.contains("256M"), "{output}");
        assert!(!output.contains("hunter2"));
    }
}

#[test]
fn a_closed_pipe_ends_it_quietly_and_a_full_disk_does_not() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let outcome = Outcome::of(rucx("info -c").stdout(writer));
    assert_eq!((outcome.status, &*outcome.stderr), (Some(0), ""));
    let full = std::fs::File::create("/dev/full").unwrap();
    Outcome::of(rucx("info -v").stdout(full)).assert_fails(1, "No space left");
}

#[test]
fn settings_can_be_filtered_and_their_defaults_commented_out() {
    let output = Outcome::of(rucx("info -caf -C -F ucx_ib_").env("UCX_IB_SL", "3")).success();
    let set = Vec::from_iter(output.lines().filter(|it| !it.is_empty() && !it.starts_with('#')));
    assert_eq!(set, ["RUCX_IB_SL=3"]);
    assert!(output.contains("# RUCX_IB_PKEY=auto") && !output.contains("RUCX_TLS"), "{output}");
}

#[test]
fn ucp_objects_are_described_as_the_flags_of_ucx_info_ask() {
    let report = |flags: &str| -> Value {
        let mut command = rucx(&format!("info --json -u tarmwe -n 8 -N 2 {flags}"));
        serde_json::from_str(&Outcome::of(command.env("RUCX_NET_DEVICES", "lo")).success()).unwrap()
    };
    for (flags, transport) in [
        ("", "self"),
        ("-P intra", "shm"),
        ("-D net", "tcp"),
        ("-D shm", "shm"),
        ("-P intra -A 127.0.0.1", "shm"),
    ] {
        assert_eq!(report(&format!("-e {flags}"))["endpoint"]["transport"], transport, "{flags}");
    }
    let all = report("-spw -m 4k,host -D shm");
    assert_eq!(all["context"]["resources"], serde_json::json!(["shm/memory"]));
    assert!(all["worker"]["address_len"].as_u64() > all["worker"]["network_address_len"].as_u64());
    assert!(all["memory"]["len"] == 4096 && all["memory"]["mappable_by_peers"] == true);
    assert!(all["system"]["page_size"].as_u64() >= Some(4096) && all["domains"].is_null());
    let text = Outcome::of(rucx("info -e -P intra").env("RUCX_TLS", "self,shm")).success();
    assert!(text.contains("shm/memory") && text.contains("  not self"), "{text}");
}

#[test]
fn a_peer_on_another_host_is_reached_over_the_network() {
    rucx_testkit::sandbox((), |()| {
        let [near, _far] = rucx_testkit::Host::pair_at(["fd00::1/64", "fd00::2/64"]);
        let text = near.enter(|| Outcome::of(rucx("info -e -P inter").env("RUCX_TLS", "shm,tcp")));
        let text = text.success();
        assert!(text.contains(" tcp\n") && text.contains("  not shm"), "{text}");
    });
}

#[test]
fn the_other_flags_of_ucx_info_are_refused_with_the_reason() {
    for (flags, cause) in [
        ("-b", "-b does not apply to rucx: every build"),
        ("-vy", "-y does not apply"),
        ("-T", "-T does not apply"),
        ("-M", "-M does not apply"),
        ("-p -u tx", "DPUs"),
        ("-m 4k,rocm", "host, cuda and cuda-managed"),
    ] {
        Outcome::of(&mut rucx(&format!("info {flags}"))).assert_fails(2, cause);
    }
}
