//! The library as a guest in a process: its signals, its output and its environment.

use std::mem::zeroed;
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use ucp::{Context, ErrorKind, Settings, WaitMode};

use super::host::*;
use super::traffic::*;
use crate::harness::{Driven, Run, assert_error, pattern, suites};
use crate::threads::fixture::thread_directories;

suites! {
    fault_guest_test {
        #[on(PROCESSES)] signals_fail_no_call_and_stay_as_they_were,
        #[on(SHM)] environment_is_read_as_typed,
        #[on(SOFTWARE)] last_handle_ends_the_thread,
    }
}

static TICKS: AtomicUsize = AtomicUsize::new(0);

extern "C" fn tick(_: libc::c_int) {
    TICKS.fetch_add(1, Relaxed);
}

/// Each signal's handler and flags, and whether this thread blocks it.
fn dispositions() -> Vec<(usize, libc::c_int, bool)> {
    // SAFETY: zeros are valid for both structures, and the calls only fill them.
    unsafe {
        let mut mask = zeroed();
        libc::pthread_sigmask(libc::SIG_BLOCK, null(), &mut mask);
        let describe = |signal| {
            let mut action: libc::sigaction = zeroed();
            libc::sigaction(signal, null(), &mut action);
            (action.sa_sigaction, action.sa_flags, libc::sigismember(&mask, signal) == 1)
        };
        (1..=libc::SIGRTMAX()).map(describe).collect()
    }
}

/// Makes SIGPIPE fatal, and interrupts system calls a thousand times a second with no restart.
fn become_unkind() {
    // SAFETY: the handler only counts, and zeros are valid for the rest.
    unsafe {
        // Whoever started the tests may have left signals blocked.
        check(libc::sigprocmask(libc::SIG_SETMASK, &zeroed(), null_mut()));
        libc::signal(libc::SIGPIPE, libc::SIG_DFL);
        let action = libc::sigaction { sa_sigaction: tick as *const () as usize, ..zeroed() };
        check(libc::sigaction(libc::SIGALRM, &action, null_mut()));
        let period = libc::timeval { tv_sec: 0, tv_usec: 1000 };
        check(libc::setitimer(
            libc::ITIMER_REAL,
            &libc::itimerval { it_interval: period, it_value: period },
            null_mut(),
        ));
    }
}

/// The library's threads, by name, with the signals that each blocks.
fn library_threads() -> Vec<(String, u64)> {
    let describe = |task: std::path::PathBuf| {
        let status = std::fs::read_to_string(task.join("status")).ok()?;
        let field = |key| status.lines().find_map(|line| line.strip_prefix(key)).map(str::trim);
        Some((field("Name:")?.to_owned(), u64::from_str_radix(field("SigBlk:")?, 16).ok()?))
    };
    let threads = thread_directories().into_iter().filter_map(describe);
    threads.filter(|(name, _)| name.starts_with("rucx-") && name != "rucx-gtest").collect()
}

/// The guest connects, sleeps and transfers, and then writes to a peer that has died.
fn signals_fail_no_call_and_stay_as_they_were(run: &Run) {
    let guest = run.role("guest", |run, channel| {
        let server = socket_address(&channel.receive(&mut ()));
        become_unkind();
        let before = dispositions();
        let context = Context::new(run.with("UCX_LOG_LEVEL", "trace").settings()).unwrap();
        let mut guest = context.worker().wakeup(true).build().unwrap();
        guest.set_wait_mode(WaitMode::Sleep);
        while TICKS.load(Relaxed) < run.size(100, 2000) {
            let endpoint = guest.connect_to(&*format!("localhost:{}", server.port()), &[]).unwrap();
            for len in SIZES {
                let mut answer = vec![0; len];
                guest.tag_send_blocking(endpoint, 1, &pattern(1, len)).unwrap();
                guest.tag_recv_blocking(1, &mut answer).unwrap();
                assert!(answer == pattern(1, len));
            }
            close(&mut guest, endpoint);
        }
        let peer = meet(&mut guest, &channel);
        (0..run.size(1, 10)).for_each(|_| exercise(&mut guest, peer));
        let doomed = guest.connect_to(server, &[]).unwrap();
        assert_echoes(&mut guest, doomed);
        channel.send(b"kill it");
        channel.receive(&mut ());
        // With no progress between them, so that the death is not yet known.
        (0..100).for_each(|_| _ = guest.try_am_send(doomed, 1, &[], &[0; 100]));
        assert_error(ask(&mut guest, doomed, LARGE), ErrorKind::PeerFailed, "");
        let threads = library_threads();
        let unblockable = 1 << (libc::SIGKILL - 1) | 1 << (libc::SIGSTOP - 1) | 0b111 << 31;
        assert!(
            !threads.is_empty() && threads.iter().all(|(_, blocked)| blocked | unblockable == u64::MAX),
            "{threads:x?}"
        );
        assert_eq!(dispositions(), before);
        drop((guest, context));
        assert_eq!(dispositions(), before);
    });
    let echo = run.role("echo", |run, channel| {
        let mut echo = Echo::new(crate::threads::fixture::sleeper(run), LOOPBACK);
        echo.announce(&channel);
        channel.receive(&mut echo);
        // Asleep, so that a sender on shared memory rings its socket.
        echo.until("the worker to arm", |echo| echo.worker.arm().unwrap());
        channel.send(b"armed");
        channel.receive(&mut ());
    });
    let (mut server, output) = (Server::of(echo.spawn()), Capture::new());
    let (mut guest, mut worker) = (guest.spawn_with(|command| _ = command.stdout(output.stream())), worker(run));
    guest.send(server.port.to_string().as_bytes());
    let peer = greet(&mut worker, &mut guest);
    (0..run.size(1, 10)).for_each(|_| exercise(&mut worker, peer));
    guest.receive(&mut worker);
    server.process.send(b"arm");
    server.process.receive(&mut ());
    drop(server);
    guest.send(b"killed");
    guest.finish(&mut worker);
    assert_eq!(output.text(), "");
}

fn environment_is_read_as_typed(run: &Run) {
    let reader = run.role("reader", |run, channel| {
        run.settings();
        let contexts = [(); 3].map(|()| Context::new(Settings::from_env().unwrap()).unwrap());
        let mut names: Vec<_> = contexts[0].devices().iter().map(|device| device.transport.name()).collect();
        names.retain(|&name| name != "verbs");
        channel.send(format!("{} {:?}", names.join(","), contexts[0].settings().rendezvous_threshold()).as_bytes());
    });
    for (transports, threshold, meaning) in [
        (" SM , tcp", "64k", "shm,tcp Some(65536)"),
        ("^tcp", "64KB", "self,shm Some(65536)"),
        ("", "auto", "self,shm,tcp None"),
        ("Self", "INF", &format!("self Some({})", usize::MAX)),
    ] {
        let log = Capture::new();
        let variables =
            [("UCX_TLS", transports), ("UCX_RNDV_THRESH", threshold), ("UCX_NET_DEVICES", "lo"), ("RUCX_SHM_CAM", "n")];
        let mut reader = reader.spawn_with(|command| _ = command.env_clear().envs(variables).stderr(log.stream()));
        assert_eq!(str::from_utf8(&reader.receive(&mut ())), Ok(meaning));
        reader.finish(&mut ());
        let log = log.text();
        assert!(
            log.lines().count() == 1 && log.contains("RUCX_SHM_CAM") && log.contains("nearest is RUCX_SHM_CMA"),
            "{log}"
        );
    }
}

/// A host may unload the library next, so the thread must not still be on its way out.
fn last_handle_ends_the_thread(run: &Run) {
    let at_start = descriptors();
    for _ in 0..20 {
        drop(worker(run));
        assert_eq!(descriptors(), at_start);
    }
    ().until("the threads to be gone", |()| library_threads().is_empty());
}
