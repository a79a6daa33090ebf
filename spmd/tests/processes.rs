//! Jobs of real processes: the programs, and ranks that die or end the job.
//!
//! A test whose job needs a program of its own starts this binary again as the ranks.

mod common;

use std::process::Command;

use common::{Outcome, command, launcher, run};
use spmd::{Category, Error, Handler, Job, Message, op};

const RANK_MARK: &str = "SPMD_TEST_RANK";

/// In the test's own process, runs the job on each transport and judges it. In a rank, runs `body`.
fn job(size: usize, options: &[&str], body: fn(Job), judge: impl Fn(&Outcome) -> bool) {
    if std::env::var_os(RANK_MARK).is_some() {
        body(spmd::init().unwrap());
        std::process::exit(0);
    }
    for transport in ["shm", "tcp"] {
        let mut command = launcher(size);
        command.args(options).arg(std::env::current_exe().unwrap());
        command.args(["--exact", "--nocapture", std::thread::current().name().unwrap()]);
        let outcome = run(command.env(RANK_MARK, "1").env("UCX_TLS", transport));
        assert!(judge(&outcome), "on {transport}: {outcome:#?}");
    }
}

fn die() {
    rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL).unwrap();
}

#[test]
fn a_dead_rank_fails_its_collectives_and_the_rest_regroup() {
    let body = |job: Job| {
        let (world, spare) = (job.world(), job.world().duplicate().unwrap());
        let (living, segment) = (world.group().exclude([5]).unwrap(), job.attach(spmd::page_size()).unwrap());
        // Any call that the dying rank has not finished may fail, so it goes last.
        if job.rank() == 5 {
            (0..6).for_each(|_| _ = world.receive(None, 0, &mut [0u8]).unwrap());
            die();
        }
        world.send(5, 0, &[0u8]).unwrap();
        for outcome in [
            world.barrier(),
            spare.allreduce(&mut vec![1u64; 100_000], op::sum),
            world.receive(5, 0, &mut [0u8]).map(drop),
            job.named_barrier().pass(spmd::BarrierId::Anonymous),
            segment.put(5, 0, &[0u8]),
        ] {
            assert!(matches!(outcome, Err(Error::RankFailed(5))), "{outcome:?}");
        }
        let (rest, mut count) = (world.create_group(&living, 0).unwrap(), [1]);
        rest.allreduce(&mut count, op::sum).unwrap();
        println!("{count:?} survive");
        assert!(matches!(job.finish(), Err(Error::RankFailed(_))));
    };
    job(7, &["--keep-going"], body, |outcome| {
        outcome.code == Some(137)
            && outcome.stdout.matches("[6] survive").count() == 6
            && !outcome.stderr.contains("panick")
    });
}

#[test]
fn one_rank_ends_the_job_with_its_code_and_its_output() {
    let body = |job: Job| {
        if job.rank() == 2 {
            print!("last words");
            job.exit(42);
        }
        job.block_until(|| false).unwrap();
    };
    job(3, &[], body, |outcome| outcome.code == Some(42) && outcome.stdout.contains("last words"));
}

#[test]
fn a_clean_exit_lets_the_others_leave_their_barrier() {
    let body = |job: Job| {
        job.world().barrier().unwrap();
        println!("left");
        job.exit(0);
    };
    job(5, &[], body, |outcome| outcome.code == Some(0) && outcome.stdout.matches("left\n").count() == 5);
}

#[test]
fn a_job_that_is_dropped_unfinished_is_a_failure() {
    let body = |job: Job| {
        if job.rank() == 0 {
            job.block_until(|| false).unwrap();
        }
    };
    job(2, &[], body, |outcome| outcome.code == Some(1) && outcome.stderr.contains("rank 1 exited without finishing"));
}

#[test]
fn a_message_with_no_handler_ends_the_job() {
    let body = |job: Job| {
        job.request(0, Message::short(222)).unwrap();
        job.block_until(|| false).unwrap();
    };
    job(2, &[], body, |outcome| outcome.code == Some(1) && outcome.stderr.contains("no handler has index 222"));
}

#[test]
fn a_message_that_does_not_suit_its_handler_ends_the_job() {
    let body = |job: Job| {
        let [index] = job.register([Handler::request(Category::Short, 2, |_| ()).named("pair")]).unwrap();
        job.request(0, Message::short(index).arguments(&[1])).unwrap();
        job.block_until(|| false).unwrap();
    };
    job(1, &[], body, |outcome| outcome.code == Some(1) && outcome.stderr.contains("\"pair\""));
}

#[test]
fn a_handler_may_end_the_job() {
    let body = |job: Job| {
        let [index] = job.register([Handler::request(Category::Short, 0, |token| token.exit(9))]).unwrap();
        job.request(job.rank(), Message::short(index)).unwrap();
        job.block_until(|| false).unwrap();
    };
    job(2, &[], body, |outcome| outcome.code == Some(9));
}

const QUEUE_DEPTH: &str = env!("CARGO_BIN_EXE_rucx-queue-depth");

fn succeed(command: &mut Command) -> String {
    let outcome = run(command);
    assert_eq!(outcome.code, Some(0), "{outcome:#?}");
    outcome.stdout
}

#[test]
fn a_program_with_no_launcher_is_a_job_of_one() {
    assert_eq!(succeed(command(env!("CARGO_BIN_EXE_comm-idup")).args(["--sleep", "1"])), " No Errors\n");
}

#[test]
fn four_ranks_try_eighteen_kinds_of_team() {
    let output = succeed(launcher(4).args([env!("CARGO_BIN_EXE_comm-idup"), "--sleep", "5", "-v"]));
    assert_eq!((output.lines().count(), output.lines().last()), (19, Some(" No Errors")), "{output}");
    assert!(output.contains("merged halves: [[2, 3, 0, 1], []]") && output.contains("leaders: [[1], [3]]"));
}

#[test]
fn queue_depth_prints_its_tables() {
    let output = succeed(launcher(2).args([QUEUE_DEPTH, "1", "4", "16"]));
    assert_eq!(output.matches("\n--------------------\n\n               1       2       4\n1        ").count(), 19);
    // Five sizes in 14 tables, four in the 4 by value, and one for short requests.
    assert_eq!(output.lines().filter(|line| line.len() == 32 && line.contains('.')).count(), 14 * 5 + 4 * 4 + 1);

    let csv = succeed(launcher(2).args([QUEUE_DEPTH, "--csv", "-a", "-out", "-p", "-v", "-e", "1", "1", "2"]));
    let cells: Vec<_> = csv.lines().map(|line| line.rsplit_once(',').unwrap().0).collect();
    assert_eq!(cells, ["table,options,rank,bytes,depth", "7,pve,0,1,1", "7,pve,1,1,1", "7,pve,0,2,1", "7,pve,1,2,1"]);

    let skipped = run(launcher(3).arg(QUEUE_DEPTH));
    assert!(skipped.code == Some(0) && skipped.stderr.contains("WARNING"), "{skipped:?}");
}

#[test]
fn bad_usage_is_reported_once_with_code_1() {
    let (barrier, bench) = (env!("CARGO_BIN_EXE_barrier-conformance"), env!("CARGO_BIN_EXE_rucx-coll-bench"));
    for (words, cause) in [
        (&[QUEUE_DEPTH, "-a", "-f"][..], "exclude each other"),
        (&[QUEUE_DEPTH, "-x"], "unknown option \"-x\""),
        (&[QUEUE_DEPTH, "1", "1", "1", "1"], "more than three"),
        (&[QUEUE_DEPTH, "1", "1", "-5"], "MAX_SIZE is \"-5\""),
        (&[QUEUE_DEPTH, "-h"], "Usage"),
        (&[barrier, "-p"], "a value is required"),
        (&[barrier, "1", "2"], "unexpected argument '2'"),
        (&[bench, "-s", "12"], "not a multiple of 8"),
    ] {
        let outcome = run(launcher(3).args(words));
        assert!(outcome.code == Some(1) && outcome.stderr.matches(cause).count() == 1, "{outcome:#?}");
    }
}

#[test]
fn a_broken_environment_is_named() {
    const NO_SERVER: &str = env!("CARGO_TARGET_TMPDIR");
    for (variables, cause) in [
        (&[("PMI_FD", "900"), ("PMI_RANK", "0"), ("PMI_SIZE", "1")][..], "PMI_FD=900 is not an open"),
        (&[("PMI_FD", "1"), ("PMI_RANK", "2"), ("PMI_SIZE", "2")], "not below PMI_SIZE"),
        (&[("PMI_FD", "1"), ("PMI_RANK", "x")], "PMI_RANK=\"x\""),
        // The library looks for a server in that folder, which has none.
        (&[("PMIX_RANK", "0"), ("PMIX_SYSTEM_TMPDIR", NO_SERVER), ("TMPDIR", NO_SERVER)], "PMIx"),
        (&[("SLURM_STEP_NUM_TASKS", "3"), ("SLURM_PROCID", "0")], "use srun --mpi=pmix"),
        (&[("OMPI_COMM_WORLD_SIZE", "2")], "started by Open MPI"),
        (&[("UCX_TLS", "pigeon")], "UCX_TLS"),
    ] {
        let outcome = run(command(QUEUE_DEPTH).envs(variables.iter().copied()));
        assert!(outcome.code == Some(1) && outcome.stderr.contains(cause), "{outcome:#?}");
    }
}
