//! The flags and the output of the binary.

use std::path::Path;
use std::process::Command;

/// The exit code, and everything printed.
fn gtest(flags: &[&str]) -> (i32, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_rucx-gtest")).args(flags).env_clear().output().unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

fn report(name: &str, flags: &[&str]) -> (i32, String, String) {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join("reports").join(name);
    let (code, output) = gtest(&[flags, &[&format!("--gtest_output=xml:{}", path.display())]].concat());
    (code, output, std::fs::read_to_string(path).unwrap())
}

#[test]
fn filter_takes_positive_and_negative_patterns() {
    let filter = "--gtest_filter=s??/uct_amo_swap_test.*: tcp/*.fadd32-sim/*:*64";
    let expected = "shm/uct_amo_swap_test.\n  swap32\ntcp/uct_amo_fadd_fxor_test.\n  fadd32\n";
    assert_eq!(gtest(&["--gtest_list_tests", filter]), (0, expected.to_owned()));
    let (_, only_negative) = gtest(&["--gtest_list_tests", "--gtest_filter", "-s*"]);
    assert!(only_negative.starts_with("tcp/") && !only_negative.contains("shm/"));
}

#[test]
fn atomic_family_is_whole_on_every_transport() {
    for transport in ["self", "shm", "tcp", "sim"] {
        let (_, list) = gtest(&["--gtest_list_tests", &format!("--gtest_filter={transport}/uct_amo_*")]);
        for operation in ["add", "and", "or", "xor", "fadd", "fand", "for", "fxor", "swap", "cswap"] {
            for case in [32, 64].map(|width| format!("  {operation}{width}")) {
                assert!(list.lines().any(|line| line == case), "{transport} lacks {case}");
            }
        }
    }
}

#[test]
fn passing_run_prints_the_lines_of_gtest() {
    let flags = ["--gtest_filter=shm/uct_amo_cswap_test.cswap32", "--gtest_repeat=2", "--gtest_random_seed=41"];
    let (code, output, xml) = report("pass.xml", &flags);
    assert_eq!(code, 0, "{output}");
    for line in [
        "[==========] Running 1 test from 1 test suite.\n",
        "[ RUN      ] shm/uct_amo_cswap_test.cswap32\n",
        "[       OK ] shm/uct_amo_cswap_test.cswap32 (",
        "[  PASSED  ] 1 test.\n",
    ] {
        assert_eq!(output.matches(line).count(), 2, "{line:?} in {output}");
    }
    assert!(output.contains("seed of 41 ") && output.contains("seed of 42 "), "{output}");
    assert!(xml.contains(r#"<testsuite name="shm/uct_amo_cswap_test" tests="1" failures="0""#), "{xml}");
}

#[test]
fn case_past_its_deadline_fails_the_run() {
    let flags = ["--gtest_filter=tcp/uct_amo_swap_test.*", "--timeout=0.000001", "--gtest_fail_fast"];
    let (code, output, xml) = report("fail.xml", &flags);
    assert_eq!(code, 1, "{output}");
    assert!(output.contains("[  FAILED  ] tcp/uct_amo_swap_test.swap32\n\n 1 FAILED TEST\n"), "{output}");
    let mut reader = quick_xml::Reader::from_str(&xml);
    while reader.read_event().expect("well-formed XML") != quick_xml::events::Event::Eof {}
    assert!(xml.contains(r#"tests="1" failures="1""#) && xml.contains("<failure message="), "{xml}");
}

#[test]
fn bad_flags_are_named() {
    for (flag, cause) in [
        ("--gtest_filter=no_such_case", "no_such_case"),
        ("--gtest_output=json:report", "xml"),
        ("--gtest_output=xml:/dev/null/report.xml", "/dev/null/report.xml"),
        ("--gtest_repeat=often", "--gtest_repeat"),
        ("--scale=0", "above 0"),
        ("--gtest_fliter=*", "--gtest_filter"),
    ] {
        let (code, output) = gtest(&[flag]);
        assert!(code == 2 && output.contains(cause), "{flag} gave {code}: {output}");
    }
}
