//! What release 0.1 read is still read, and what it wrote is still written. The files in `release-0.1` are its own.

mod common;

use std::path::PathBuf;

use serde_json::Value;

fn stored(name: &str) -> String {
    std::fs::read_to_string(PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("tests/release-0.1").join(name)).unwrap()
}

/// Copies a stored file to a new folder where the programs run.
fn place(folder: &str, name: &str) {
    std::fs::create_dir_all(PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(folder)).unwrap();
    common::write(&format!("{folder}/{name}"), stored(name));
}

fn run_batch(folder: &str, flags: &str) -> common::Outcome {
    place(folder, "tests.batch");
    common::run(&format!("--local -n 20 -w 2 -b {folder}/tests.batch {flags}")).succeeds()
}

fn info(line: &str) -> common::Outcome {
    common::start_program(env!("CARGO_BIN_EXE_rucx-info"), line).finish().succeeds()
}

/// Whatever reads `old` can read `new`: it has every key, with a value of the same type.
fn assert_extends(new: &Value, old: &Value, path: &str) {
    assert_eq!(std::mem::discriminant(new), std::mem::discriminant(old), "{path} was {old}, and is {new}");
    match old {
        Value::Object(old) => {
            old.iter().for_each(|(key, old)| assert_extends(&new[key], old, &format!("{path}.{key}")))
        }
        Value::Array(old) => assert_extends(&new[0], &old[0], &format!("{path}[0]")),
        _ => {}
    }
}

#[test]
fn a_batch_file_gives_the_same_tests_in_the_same_json() {
    let (new, old) = (run_batch("released-json", "--json").json(), stored("results.json"));
    assert_eq!(new.len(), old.lines().count());
    for (new, old) in new.iter().zip(old.lines()) {
        let old: Value = serde_json::from_str(old).unwrap();
        assert_extends(new, &old, "");
        for key in ["version", "names", "test", "size", "window", "threads", "heap", "validated", "iterations"] {
            assert_eq!(new[key], old[key], "{key} of {}", old["names"]);
        }
    }
}

#[test]
fn csv_has_the_same_columns() {
    let (new, old) = (run_batch("released-csv", "-v -f").stdout, stored("results.csv"));
    let shape = |text: &str| {
        let row =
            |line: &str| Vec::from_iter(line.split(',').map(|cell| cell.parse().map_or(cell, |_: f64| "0"))).join(",");
        Vec::from_iter(text.lines().map(row))
    };
    assert_eq!(shape(&new), shape(&old));
}

#[test]
fn the_json_of_rucx_info_has_every_key() {
    let [new, old]: [Value; 2] =
        [info("UCX_TLS=tcp --json").stdout, stored("info.json")].map(|text| serde_json::from_str(&text).unwrap());
    assert_extends(&new, &old, "");
    assert_eq!(new["version"], old["version"]);
}

#[test]
fn a_settings_file_gives_the_same_values_and_no_warning() {
    place("released-settings", "ucx.conf");
    let (new, old) = (info("UCX_CONFIG_DIR=released-settings -c"), stored("ucx.conf"));
    let lost =
        Vec::from_iter(old.lines().filter(|old| !old.starts_with('#') && new.stdout.lines().all(|new| new != *old)));
    assert_eq!((lost, &*new.stderr), (Vec::new(), ""));
}
