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

const UCP: &[&str] = &[
    "-t tag_lat",
    "-t tag_lat -s 1M",
    "-t tag_lat -s 5000 -C -U",
    "-t tag_lat -s 3,0,70000,9 -i 71000 -D iov,iov",
    "-t tag_bw",
    "-t tag_bw -s 20k -U",
    "-t tag_bw -s 300k -O 4 -z",
    "-t tag_bw -s 100:5 -D contig,iov",
    "-t tag_sync_lat",
    "-t tag_sync_bw -s 2k",
    "-t ucp_am_lat",
    "-t ucp_am_lat -s 1M -H 40",
    "-t ucp_am_bw -H 3 -y",
    "-t ucp_am_bw -s 100k:3 -D iov,iov",
    "-t stream_lat",
    "-t stream_lat -s 70k -r recv_data",
    "-t stream_bw -s 1000:3 -i 1024 -D iov,iov",
    "-t stream_bw -s 300k -r recv_data -O 4",
    "-t ucp_put_bw",
    "-t ucp_put_bw -s 150k:2 -i 160k -D iov",
    "-t ucp_get",
    "-t ucp_get -s 150k:2 -D iov -O 4",
    "-t ucp_add",
    "-t ucp_fadd",
    "-t ucp_fadd -s 4 -O 8",
    "-t ucp_swap",
    "-t ucp_cswap",
    "-t ucp_cswap -s 4",
    "-t ucp_put_lat",
    "-t ucp_put_lat -s 30,7,0 -i 40 -D iov",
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

#[test]
fn ucp_on_shm() {
    check("ucp-shm", UCP, "UCX_TLS=shm --local");
}

#[test]
fn ucp_on_tcp() {
    check("ucp-tcp", UCP, "UCX_TLS=tcp --local -e");
}

#[test]
fn ucp_in_one_process() {
    check("ucp-self", UCP, "-l");
}

#[test]
fn ucp_asleep_with_heap_memory() {
    check("ucp-shm-asleep", UCP, "UCX_TLS=shm --local --heap -I -E sleep");
    check("ucp-tcp-asleep", UCP, "UCX_TLS=tcp --local --heap -E sleep");
    run("--local -t ucp_put_lat -E sleep").fails(255, "wakes nobody");
}

#[test]
fn ucp_in_threads_with_shared_workers() {
    check("ucp-threads", UCP, "--local -T 2 -M multi");
    let csv = run("--local -t tag_bw -T 3 -n 10 -w 0 -f -v").succeeds().stdout;
    assert_eq!(csv.lines().map(|line| line.split(',').count()).collect::<Vec<_>>(), [8, 4]);
}

#[test]
fn ucp_with_a_target_that_makes_no_calls() {
    let one_sided: Vec<_> = UCP.iter().copied().filter(|test| test.contains("ucp_") && !test.contains("am_")).collect();
    check("ucp-passive", &one_sided, "--local -o");
}

#[test]
fn messages_may_be_empty() {
    for test in ["tag_lat", "tag_sync_bw", "ucp_am_bw"] {
        run(&format!("--local -t {test} -s 0 -n 40 -w 0 -V")).succeeds();
    }
}

#[test]
fn the_tour_covers_both_transports_whatever_the_environment_says() {
    let rows = run("UCX_TLS=self --local --seconds 0.01 -w 1 --json").succeeds().json();
    let paths: Vec<_> = rows.iter().map(|row| &row["path"].as_str().unwrap()[..3]).collect();
    assert_eq!(paths, ["shm", "tcp"].repeat(4));
    let table = run("--local --seconds 0.01 -w 1").succeeds().stdout;
    assert_eq!(table.lines().filter(|line| line.contains("   -t ")).count(), 4, "{table}");
}
