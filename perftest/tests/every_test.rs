//! Every test and layout, on every transport: plain, validated, and with a wrong byte.

mod common;

use common::{run, write};

const UCT: &[&str] = &[
    "-t am_lat",
    "-t am_lat -D shortiov -s 3,9,20 -i 32",
    "-t am_lat -D bcopy -s 1",
    "-t am_lat -D zcopy -s 5000 -H 24",
    "-t am_bw -s 41",
    "-t am_bw -W 1",
    "-t am_bw -D bcopy -s 4k -W 8",
    "-t am_bw -D zcopy -s 16k -O 4",
    "-t put_lat -s 1",
    "-t put_lat -D bcopy -s 301",
    "-t put_lat -D zcopy -s 300k",
    "-t put_bw",
    "-t put_bw -D bcopy -s 4k",
    "-t put_bw -D zcopy -s 300k",
    "-t get",
    "-t get_bw -D bcopy -s 4k",
    "-t get_bw -D zcopy -s 300k",
    "-t add_lat",
    "-t add_lat -s 4",
    "-t add_mr",
    "-t fadd",
    "-t fadd -s 4 -O 8",
    "-t swap",
    "-t cswap",
    "-t cswap -s 4",
];

/// Runs `tests` as one batch, three times.
fn check(name: &str, tests: &[&str], flags: &str) {
    write(name, tests.iter().map(|test| format!("{} {test}\n", test.replace([' ', '-'], ""))).collect::<String>());
    let flags = format!("{flags} -b {name} --json");
    for validate in [false, true] {
        let rows = run(&format!("{flags} -w 3 -n 40 {}", if validate { "-V" } else { "" })).succeeds().json();
        assert_eq!(rows.len(), tests.len());
        for row in rows {
            assert!(row["iterations"] == 40 && row["validated"] == validate, "{row}");
            assert!(row["messages_per_s"].as_f64().unwrap() > 0.0, "{row}");
        }
    }
    let all = format!("{0} of {0} tests failed", tests.len());
    for row in run(&format!("{flags} -w 0 -n 4 -V --corrupt 3")).fails(255, &all).json() {
        let error = row["error"].as_str().unwrap();
        assert!(error.contains("validation failed") && error.contains("iteration 3 "), "{row}");
    }
}

#[test]
fn uct_on_shm() {
    check("uct-shm", UCT, "--local -x posix -d memory");
}

#[test]
fn uct_on_shm_with_heap_memory() {
    check("uct-heap", UCT, "--local -x shm -d memory --heap -B");
}

#[test]
fn uct_on_tcp() {
    check("uct-tcp", UCT, "--local -x tcp -d lo");
}

#[test]
fn uct_in_one_process() {
    check("uct-self", UCT, "-l -x self -d memory");
}

#[test]
fn uct_with_a_target_that_makes_no_calls() {
    let one_sided: Vec<_> = UCT.iter().copied().filter(|test| !test.contains("am_")).collect();
    check("uct-passive", &one_sided, "--local -x shm -d memory -o");
    run("--local -t fadd -x tcp -d lo -o").fails(255, "-o needs memory that the peer maps");
}

#[test]
fn slots_and_sequence_bytes_wrap_around() {
    for test in ["am_bw -n 10000 -V", "fadd -n 10000 -V", "put_lat -n 600", "add_lat -n 600"] {
        run(&format!("--local -x shm -d memory -w 0 -t {test}")).succeeds();
    }
}
