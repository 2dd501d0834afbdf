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
