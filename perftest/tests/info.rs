//! `rucx-info`.

mod common;

use serde_json::Value;

fn info(line: &str) -> common::Outcome {
    common::start_program(env!("CARGO_BIN_EXE_rucx-info"), line).finish()
}

#[test]
fn each_flag_shows_its_part() {
    assert_eq!(info("-v").succeeds().stdout, format!("# Library version: {}\n", env!("CARGO_PKG_VERSION")));
    let devices = info("UCX_TLS=^tcp -d").succeeds().stdout;
    assert!(devices.contains("Transport: shm") && !devices.contains("Transport: tcp"), "{devices}");
    let (plain, full) = (info("UCX_RNDV_THRESH=4k -c").succeeds().stdout, info("-cf").succeeds().stdout);
    assert!(plain.contains("UCX_RNDV_THRESH=4k\n") && !plain.contains('#'), "{plain}");
    assert!(ucs::Settings::ALL.iter().all(|setting| full.contains(setting.name) && full.contains(setting.meaning)));
}

#[test]
fn json_has_every_part_and_follows_the_settings() {
    let all: Value = serde_json::from_str(&info("UCX_TLS=tcp UCX_RNDV_THRESH=4k --json").succeeds().stdout).unwrap();
    assert_eq!((&all["version"], &all["devices"][0]["device"]), (&1.into(), &"lo".into()));
    assert_eq!(all["settings"].as_array().unwrap().len(), ucs::Settings::ALL.len());
    assert!(all["protocols"][0]["rows"].as_array().unwrap().iter().any(|row| row["first"] == 4096), "{all}");
}

#[test]
fn a_bad_setting_or_flag_is_named() {
    info("UCX_RNDV_THRESH=big -c").fails(1, "UCX_RNDV_THRESH");
    info("-Z").fails(2, "-Z");
}

#[test]
fn the_check_fails_if_no_rdma_port_may_be_used() {
    info("UCX_TLS=tcp --check").fails(1, "no RDMA port is usable");
}
