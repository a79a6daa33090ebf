//! Flags, batch files, output, and peers that are absent, foreign or dying.

mod common;

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};

use common::{run, run_capped, serve, start, write};

const SHM: &str = "-x posix -d memory -w 10";
const CSV: &str = "iterations,50.0_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr";

#[test]
fn a_server_needs_no_flags_and_ends_with_its_client() {
    let (server, port) = serve("");
    let client = run(&format!("localhost -p {port} -t am_lat {SHM} -s 32 -n 100 -f -v")).succeeds();
    assert!(server.finish().succeeds().stdout.contains("| Message size: 32 "));
    let (header, row) = client.stdout.trim().split_once('\n').unwrap();
    assert_eq!(header, CSV);
    let row: Vec<f64> = row.split(',').map(|field| field.parse().unwrap()).collect();
    assert_eq!((row.len(), row[0]), (8, 100.0));
    // Each is right to its last printed digit.
    assert!((row[5] - row[7] * 32.0 / 1_048_576.0).abs() < 0.01, "{row:?}");
    assert!((1e6 / (row[7] + 1.0) - 0.001..1e6 / (row[7] - 1.0) + 0.001).contains(&row[3]), "{row:?}");
}

#[test]
fn cma_is_shm_on_the_heap() {
    let rows = run("--local -t get -x cma -d memory -D zcopy -s 64k -n 10 -w 0 -V --json").succeeds().json();
    assert_eq!((&rows[0]["validated"], &rows[0]["heap"]), (&true.into(), &true.into()));
}

#[test]
fn the_table_has_the_columns_of_ucx_perftest() {
    let table = run(&format!("-l -t am_bw {SHM} -n 12345 -R 99.9 -N -X")).succeeds().stdout;
    let heading =
        "|    Stage     | # iterations | 99.9%ile | average | overall |  average |  overall |  average  |  overall  |";
    assert!(table.contains(heading) && table.contains("|       overhead (usec)        |"), "{table}");
    let row = table.lines().last().unwrap();
    assert!(row.starts_with("Final:                12,345 ") && row.ends_with("shm/memory messages"), "{row}");
    assert!(table.lines().filter(|line| line.starts_with(['+', '|'])).all(|line| line.len() == 108), "{table}");
}

#[test]
fn a_sweep_is_drawn_with_a_line_for_each_name() {
    write("drawn", "a<b&c -t tag_lat\nother -t tag_bw\n");
    run("-l -b drawn --sweep 6:24k:8 -n 20 -w 0 --plot drawn.svg").succeeds();
    let svg = std::fs::read_to_string(concat!(env!("CARGO_TARGET_TMPDIR"), "/drawn.svg")).unwrap();
    assert!(svg.starts_with("<svg") && svg.contains("a&lt;b&amp;c") && svg.contains("other"), "{svg}");
    assert_eq!(svg.matches("<circle").count(), 2 * 2 * 5, "two panels of two lines of five sizes");
    run("-l -t tag_lat --sweep 8:8 -n 5 --plot one.svg").succeeds();
    run("-l -t tag_lat --plot drawn.svg").fails(129, "--sweep");
    run("-l -t tag_lat --sweep 8:64 --plot absent/drawn.svg").fails(129, "absent/drawn.svg");
}

#[test]
fn batch_files_multiply_and_inherit() {
    write("outer", "\u{feff}# tests\r\n\r\n  a,\"b\t-t am_lat -n 5\r\n=put -t PUT_BW # the default -n\r\n");
    write("inner", "small -s 8\rlarge -s 16 -n 7");
    let csv = run(&format!("-l {SHM} -n 3 -b outer -b ./inner -f -v")).succeeds().stdout;
    let starts = [
        &format!("outer,inner,{CSV}"),
        r#""a,""b",small,5,"#,
        r#""a,""b",large,7,"#,
        "'=put,small,3,",
        "'=put,large,7,",
    ];
    assert_eq!(csv.lines().count(), starts.len());
    assert!(csv.lines().zip(starts).all(|(line, start)| line.starts_with(start)), "{csv}");
}

#[test]
fn a_failed_test_fails_its_batch_and_the_rest_still_run() {
    write("mixed", "gpu -m rocm\nlong -s 1M\ngood -s 8\n");
    let outcome = run(&format!("--local -t am_lat {SHM} -n 5 -b mixed --json"));
    let rows = outcome.fails(255, "gpu: -m rocm").fails(255, "long: -s 1048576").fails(255, "2 of 3").json();
    assert_eq!(rows.iter().map(|row| row["error"].is_string()).collect::<Vec<_>>(), [true, true, false]);
}

#[test]
fn a_bad_batch_file_is_refused_before_any_test() {
    let cases: [(&[u8], &str); 6] = [
        (b"ok -t am_lat\nbad -p 1\n", "line 2: unexpected argument '-p'"),
        (b"-t am_lat\n", "name comes first"),
        (b"nameless -s 8\n", "nameless has no -t"),
        (b"# nothing\n", "no tests"),
        (b"\xff\xfea\0", "not UTF-8"),
        (&b"a -t get\n".repeat(101), "10201 tests"),
    ];
    for (text, cause) in cases {
        write("bad", text);
        assert_eq!(run("-l -b bad -b bad").fails(129, cause).stdout, "");
    }
    run("-l -b absent").fails(129, "batch file absent");
    run("-l -b /dev/zero").fails(129, "longer than 1 MiB");
}

#[test]
fn the_last_of_each_flag_counts_across_files() {
    write("first", "a -t tag_lat -ttag_bw -VV -s 1,2 -s=3:2 --heap -D iov,iov -epeer -O 2 --seconds 100\n");
    write("second", "b -O 9 -O5 -e\n");
    let row = &run("-l -n 3 -w 0 -s 99 -b first -b second --json").succeeds().json()[0];
    let found = ["test", "size", "window", "validated", "heap", "iterations"].map(|key| row[key].to_string());
    assert_eq!(found, ["\"tag_bw\"", "6", "5", "true", "true", "3"]);
}

/// The cap, in MiB, for batch files. Each case would need more if every test kept a copy of the long part.
const CAP: usize = 256;

#[test]
fn tests_do_not_multiply_the_memory_of_a_line() {
    // Each is refused when its turn comes, which takes less time than to run it.
    write("refused", "a -m rocm\n".repeat(600));
    let long = "x".repeat(1 << 19);
    for line in ["list -s 1:65536".to_owned(), format!("value -d {long}"), long] {
        write("long", line);
        run_capped(CAP, "-l -q -t tag_lat -f -b long -b refused").fails(255, "");
    }
    write("long", "list -s 1:65536");
    run_capped(CAP, "-l -t tag_lat -f -b long -b refused").fails(255, "600 of 600 tests failed");
    write("long", "list -s 1:65536 -m rocm\n".repeat(600));
    run_capped(CAP, "-l -t tag_lat -f -b long").fails(255, "600 of 600 tests failed");
}

#[test]
fn too_many_tests_are_refused_before_the_other_files_are_read() {
    write("hundred", "a\n".repeat(101));
    run("-l -t tag_lat -b hundred -b hundred -b absent").fails(129, "10201 tests");
}

#[test]
fn a_plot_cuts_long_names() {
    write("wordy", "é".repeat(1000));
    write("twice", "a\nb");
    run("-l -t tag_lat -n 2 -w 0 -b wordy -b twice --sweep 8:16 --plot wordy.svg").succeeds();
    let svg = std::fs::read_to_string(concat!(env!("CARGO_TARGET_TMPDIR"), "/wordy.svg")).unwrap();
    assert_eq!(svg.matches(&format!("\n{}…\n", "é".repeat(200))).count(), 2 * 2, "two panels of two lines");
}

#[test]
fn a_test_that_cannot_have_its_memory_fails_and_the_rest_still_run() {
    write(
        "greedy",
        "heap --heap -s 1G\n\
         checked -V -s 300M\n\
         parts -D iov,iov -s 1:65536 -O 10000 -n 10000\n\
         headers -t ucp_am_bw -H 1M -s 1M -O 10000 -n 10000\n\
         threads -O 1048576 -n 0 -T 64\n\
         brief -D iov,iov -s 1:1024 -O 1048576\n",
    );
    let rows = run_capped(1024, "-l -t tag_bw -n 2 -w 0 -b greedy --json").fails(255, "5 of 6").json();
    assert!(rows[..5].iter().all(|row| row["error"].as_str().unwrap().contains("MiB of memory")), "{rows:?}");
}

#[test]
fn a_server_does_not_hoard_a_clients_messages() {
    let (ended, bytes) = (r#"{"Ended":{"Ok":null}}"#, format!(r#"{{"Step":[0,{{"Bytes":{:?}}}]}}"#, [0; 30_000]));
    let (server, port) = serve("");
    let mut client = TcpStream::connect(("127.0.0.1", port)).unwrap();
    // The server may hang up before the last byte.
    _ = write!(client, "rucx-perftest protocol 1\n{bytes}\n{ended}\n");
    server.finish().fails(255, "it sent an address or key of");
}

#[test]
fn a_sweep_gives_each_size_its_row_and_percentiles() {
    let rows = run(&format!("-l -t put_bw {SHM} --sweep 4:1k:4 --seconds 0.01 --json")).succeeds().json();
    assert_eq!(rows.iter().map(|row| row["size"].as_u64().unwrap()).collect::<Vec<_>>(), [4, 16, 64, 256, 1024]);
    for row in rows {
        assert_eq!(row["version"], 1);
        let ranks =
            ["min", "p50", "p90", "p99", "p99.9", "max"].map(|rank| row["percentiles_us"][rank].as_f64().unwrap());
        assert!(ranks.is_sorted() && ranks[5] > 0.0, "{row}");
    }
}

#[test]
fn bad_flags_are_refused_by_name() {
    let cases = [
        ("-t nothing", "nothing"),
        ("-t am_lat", "needs -x and -d"),
        ("-t am_lat -x pigeon -d memory", "pigeon"),
        ("-t am_lat -x shm -d memory -s 4", "less than the header"),
        ("-t fadd -x shm -d memory -s 16", "-s 4 or -s 8"),
        ("-t fadd -x shm -d memory -D zcopy", "-D"),
        ("-t am_bw -x shm -d memory -W 128", "-W 128"),
        ("-t tag_lat -s 5G", "4G"),
        ("-t tag_lat -s 64,64 -i 8", "overlap"),
        ("-t tag_lat -n many", "many"),
        ("-t tag_lat -R 101", "-R 101"),
        ("-t tag_lat -c 100000", "-c 100000"),
        ("-t tag_lat -m host,rocm", "-m host,rocm"),
        ("-t ucp_fadd -m cuda", "-m cuda is for"),
        ("-t tag_lat -T 2:4", "GPU"),
        ("-t tag_lat -A signal", "-A signal"),
        ("-t tag_lat -a cuda", "-a is"),
        ("-t tag_lat -L warp", "-L is"),
        ("-t tag_lat -F 4", "-F is"),
        ("-t tag_lat -Y single", "-Y is"),
        ("-t tag_lat -g 127.0.0.1", "-g names"),
        ("-t tag_lat --daemon-remote 127.0.0.1", "-G names"),
        ("-t tag_lat -K mlx5_0:1", "-K:"),
        ("-t tag_lat -P 1", "-P:"),
        ("-t tag_lat -S", "-S"),
        ("-t tag_lat --sweep 8:4", "FIRST <= LAST"),
        ("-t tag_lat 127.0.0.1", "cannot be used with"),
        ("", "name a test"),
    ];
    for (flags, cause) in cases {
        run(&format!("-l {flags}")).fails(129, cause);
    }
    run("UCX_TLS=pigeon -l -t tag_lat").fails(129, "UCX_TLS");
    run("-l -t am_lat -x tcp -d nowhere").fails(255, "nowhere");
    assert_eq!(run("-l -q").fails(129, "").stderr, "");
    assert!(run("-h").succeeds().stdout.contains("ucp_am_bw"));
}

#[test]
fn no_server_is_an_error() {
    // The calling end of a connection holds a port on which nothing listens.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let held = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    run(&format!("127.0.0.1 -p {} -t tag_lat", held.local_addr().unwrap().port())).fails(255, "no server at 127.0.0.1");
    run(&format!("-p {}", listener.local_addr().unwrap().port())).fails(255, "listening on port");
}

#[test]
fn another_program_or_version_is_named() {
    for (greeting, cause) in [("SSH-2.0\n", "does not answer as"), ("rucx-perftest protocol 99\n", "protocol \"99\"")] {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let client = start(&format!("127.0.0.1 -p {} -t tag_lat", listener.local_addr().unwrap().port()));
        std::thread::spawn(move || {
            let (mut stream, _) = listener.accept().unwrap();
            BufReader::new(&stream).read_line(&mut String::new()).unwrap();
            stream.write_all(greeting.as_bytes()).unwrap();
        });
        client.finish().fails(255, cause);
    }
}

#[test]
fn a_server_outlasts_a_stray_caller() {
    let (server, port) = serve("");
    TcpStream::connect(("127.0.0.1", port)).unwrap().write_all(b"GET / HTTP/1.0\r\n").unwrap();
    run(&format!("127.0.0.1 -p {port} -t get {SHM} -n 5")).succeeds();
    assert!(server.finish().succeeds().stderr.contains("turned away"));
}

#[test]
fn the_death_of_either_side_ends_the_other() {
    for (test, server_dies) in [
        ("put_lat -o", true),
        ("put_bw", true),
        ("am_lat", false),
        ("fadd -o", false),
        ("tag_lat -E sleep", true),
        ("tag_bw -T 2", false),
    ] {
        let (server, port) = serve("");
        let mut client = start(&format!("127.0.0.1 -p {port} -t {test} {SHM} -n 0"));
        client.line_with("[thread 0]");
        let (victim, survivor) = if server_dies { (server, client) } else { (client, server) };
        drop(victim);
        survivor.finish().fails(255, if server_dies { "the server is gone" } else { "the client is gone" });
    }
}

#[test]
fn a_slow_receiver_bounds_the_reported_bandwidth() {
    // The socket's buffers could take all of these 2 MB at once.
    for test in ["am_bw -x tcp -d lo -D zcopy", "tag_bw", "ucp_am_bw", "stream_bw"] {
        let flags = format!("UCX_TLS=tcp --local -t {test} -s 32k -n 64 -w 0 --receive-rate 10 --json");
        let bandwidth = run(&flags).succeeds().json()[0]["bandwidth_mb_s"].as_f64().unwrap();
        assert!(bandwidth <= 10.5, "{test}: {bandwidth}");
    }
}
