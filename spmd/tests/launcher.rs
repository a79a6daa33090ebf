//! `rucx-run`, with shell scripts as ranks.

mod common;

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use common::{DEADLINE, Outcome, finish, launcher, run, set_disposition};
use rustix::process::{Pid, Signal, kill_process};

/// `pmi REQUEST` sends a request and leaves the answer in `$answer`. `meet` joins the job and
/// waits for all.
const PRELUDE: &str = r#"
pmi() { echo "cmd=$*" >&$PMI_FD; read -r answer <&$PMI_FD; }
meet() { pmi init pmi_version=1 pmi_subversion=1; pmi barrier_in; }
"#;

fn job(ranks: usize, options: &[&str], script: &str) -> Command {
    let mut command = launcher(ranks);
    command.args(options).args(["bash", "-c", &format!("{PRELUDE}{script}")]);
    command
}

fn sorted(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}

#[track_caller]
fn assert_ends(outcome: &Outcome, code: i32, report: &str) {
    assert_eq!(outcome.code, Some(code), "{outcome:?}");
    assert!(outcome.stderr.contains(report), "{outcome:?}");
}

fn is_running(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

/// Starts a job and returns its first `count` lines.
fn start(command: &mut Command, count: usize) -> (Child, String) {
    let mut child = command.spawn().unwrap();
    let lines = read_lines(&mut child, count);
    (child, lines)
}

fn read_lines(child: &mut Child, count: usize) -> String {
    let _watchdog = common::kill_at_deadline(child);
    let mut reader = BufReader::with_capacity(1, child.stdout.as_mut().unwrap());
    let mut lines = String::new();
    for _ in 0..count {
        reader.read_line(&mut lines).unwrap();
    }
    lines
}

#[test]
fn ranks_exchange_values() {
    let outcome = run(&mut job(
        3,
        &["--label"],
        "pmi init pmi_version=1; pmi put kvsname=s key=k$PMI_RANK value=v$PMI_RANK; pmi barrier_in
         pmi get kvsname=s key=k$(((PMI_RANK + 1) % PMI_SIZE)); echo ${answer##*=}
         pmi get kvsname=s key=absent; echo $answer >&2; pmi finalize",
    ));
    assert_eq!(sorted(&outcome.stdout), ["[0] v1", "[1] v2", "[2] v0"]);
    assert_ends(&outcome, 0, "[2] cmd=get_result rc=-1");
}

#[test]
fn lines_stay_whole() {
    let script = "for i in $(seq 300); do printf a$PMI_RANK; printf b; echo $PMI_RANK; done
                  head -c 200000 /dev/zero | tr '\\0' $PMI_RANK; echo; printf end$PMI_RANK";
    let outcome = run(&mut job(4, &[], script));
    let mut expected = String::new();
    for rank in 0..4 {
        expected += &format!("a{rank}b{rank}\n").repeat(300);
        expected += &format!("{}\nend{rank}\n", rank.to_string().repeat(200_000));
    }
    assert!(sorted(&outcome.stdout) == sorted(&expected));
}

#[test]
fn one_ranks_output_passes_unchanged() {
    let outcome = run(&mut job(1, &[], "head -c 3000000 /dev/zero"));
    assert!(outcome.stdout == "\0".repeat(3_000_000));
}

#[test]
fn arguments_after_the_program_are_its_own() {
    let outcome = run(launcher(1).args(["printf", "%s|", "-n", "a b", "--help", "$HOME"]));
    assert_eq!(outcome.stdout, "-n|a b|--help|$HOME|");
}

#[test]
fn only_rank_0_reads_the_input() {
    let mut child = job(3, &["-l"], "cat").stdin(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(b"one\ntwo\n").unwrap();
    assert_eq!(finish(child).stdout, "[0] one\n[0] two\n");
}

#[test]
fn the_first_failure_ends_everything() {
    for (act, code, report) in [
        ("exit 7", 7, "rank 1 exited with code 7"),
        ("kill -KILL $$", 137, "rank 1 was killed by signal 9"),
        ("pmi abort exitcode=9", 9, "rank 1 ended the job with code 9"),
        ("pmi abort exitcode=256", 1, "rank 1 ended the job with code 1"),
        ("pmi abort exitcode=0", 0, ""),
        ("exit 0", 1, "rank 1 exited without finishing"),
        ("pmi spawn", 1, "\"cmd=spawn\" is not supported"),
        ("pmi put key=k", 1, "has no value"),
        ("head -c 100000 /dev/zero >&$PMI_FD", 1, "a line is longer"),
        ("yes cmd=get_maxes >&$PMI_FD", 1, "does not read the answers"),
    ] {
        let script = format!("sleep 600 & echo $$ $!; meet; if ((PMI_RANK == 1)); then {act}; fi; wait");
        let outcome = run(&mut job(3, &[], &script));
        assert_ends(&outcome, code, report);
        let pids: Vec<_> = outcome.stdout.split_whitespace().collect();
        assert_eq!(pids.len(), 6);
        assert!(!pids.into_iter().any(is_running), "{act}");
    }
}

#[test]
fn a_rank_that_ignores_the_request_to_end_is_killed() {
    let outcome = run(&mut job(2, &[], "trap '' TERM; meet; ((PMI_RANK)) && exit 3; sleep 600"));
    assert_ends(&outcome, 3, "rank 1 exited");
}

#[test]
fn a_rank_that_never_joins_is_not_waited_for() {
    let outcome = run(&mut job(2, &[], "((PMI_RANK)) || meet"));
    assert_ends(&outcome, 1, "rank 1 has ended");
}

#[test]
fn keep_going_spares_the_others() {
    let script = "pmi init pmi_version=1; pmi put key=$PMI_RANK value=$$; pmi barrier_in
                  ((PMI_RANK)) && exit 4
                  pmi get key=1; while [[ -e /proc/${answer##*=} ]]; do sleep 0.01; done
                  pmi finalize; echo survived";
    let outcome = run(&mut job(2, &["--keep-going"], script));
    assert_ends(&outcome, 4, "rank 1 exited with code 4");
    assert_eq!(outcome.stdout, "survived\n");
}

// No rank of these two is a shell that traps: bash can lose a trapped signal, and can die of one that it inherits ignored.
#[test]
fn signals_reach_every_rank() {
    for signal in [Signal::USR1, Signal::TERM, Signal::HUP] {
        let (child, _) = start(&mut job(2, &["-k"], "echo ready; exec sleep 600"), 2);
        kill_process(Pid::from_child(&child), signal).unwrap();
        let (outcome, number) = (finish(child), signal.as_raw());
        for rank in 0..2 {
            assert_ends(&outcome, 128 + number, &format!("rank {rank} was killed by signal {number}"));
        }
    }
}

#[test]
fn a_signal_that_the_launcher_inherits_ignored_does_not_end_or_stop_the_job() {
    let (ignored, mut command) = ([Signal::HUP, Signal::INT, Signal::TERM, Signal::TSTP], launcher(1));
    set_disposition(&mut command, ignored.map(Signal::as_raw).into(), libc::SIG_IGN);
    let mut child = command.arg("cat").stdin(Stdio::piped()).spawn().unwrap();
    let echo = |child: &mut Child| {
        child.stdin.as_mut().unwrap().write_all(b"alive\n").unwrap();
        read_lines(child, 1)
    };
    assert_eq!(echo(&mut child), "alive\n");
    for signal in ignored.repeat(2) {
        kill_process(Pid::from_child(&child), signal).unwrap();
        // The launcher may pass the first line on before it has read the signal.
        assert_eq!([(); 2].map(|()| echo(&mut child)), ["alive\n"; 2], "after {signal:?}");
    }
    assert_ends(&finish(child), 0, "");
}

#[test]
fn nothing_outlives_a_killed_launcher() {
    let (mut child, pids) = start(&mut job(3, &[], "sleep 600 & echo $$ $!; wait"), 3);
    assert_eq!(pids.split_whitespace().filter(|pid| is_running(pid)).count(), 6);
    child.kill().unwrap();
    child.wait().unwrap();
    let began = Instant::now();
    while pids.split_whitespace().any(is_running) {
        assert!(began.elapsed() < DEADLINE, "{pids} still run");
        thread::sleep(Duration::from_millis(5));
    }
}

#[test]
fn a_reader_who_leaves_ends_the_job() {
    let (mut child, _) = start(launcher(2).arg("yes"), 1);
    drop(child.stdout.take());
    assert_ends(&finish(child), 141, "signal 13");
}

#[test]
fn lost_output_is_a_failure() {
    let full = fs::File::options().write(true).open("/dev/full").unwrap();
    assert_ends(&run(launcher(1).args(["echo", "x"]).stdout(full)), 125, "output was lost");
}

#[test]
fn binding_deals_out_the_allowed_cpus() {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let cpus = (0..rustix::thread::CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
    let expected: Vec<_> = (0..3).zip(cpus.cycle()).map(|(rank, cpu)| format!("[{rank}] {cpu}")).collect();
    let script = "grep Cpus_allowed_list /proc/self/status | cut -f2";
    assert_eq!(sorted(&run(&mut job(3, &["--bind", "-l"], script)).stdout), expected);
}

#[test]
fn bad_command_lines_name_the_cause() {
    assert_ends(&run(launcher(2).arg("./absent")), 127, "cannot start \"./absent\"");
    assert_ends(&run(launcher(2).arg("/")), 126, "cannot start \"/\"");
    assert_ends(&run(launcher(0).arg("true")), 2, "1..=4096");
    assert_ends(&run(launcher(5000).arg("true")), 2, "1..=4096");
    assert_ends(&run(&mut launcher(2)), 2, "PROGRAM");
}
