//! Filters that a case puts on its own system calls.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use super::Driven;

fn filter(calls: &[i64], listed: SeccompAction, others: SeccompAction) -> BpfProgram {
    let rules = calls.iter().map(|&call| (call, Vec::new())).collect();
    let architecture = std::env::consts::ARCH.try_into().unwrap();
    SeccompFilter::new(rules, others, listed, architecture).unwrap().try_into().unwrap()
}

/// Makes cross-memory attach fail in every thread of this process, as a container's default filter may.
pub fn forbid_cross_memory_attach() {
    forbid(&[libc::SYS_process_vm_readv, libc::SYS_process_vm_writev]);
}

/// Makes these system calls fail in every thread of this process.
pub(crate) fn forbid(calls: &[libc::c_long]) {
    let refuse = filter(calls, SeccompAction::Errno(libc::EPERM as u32), SeccompAction::Allow);
    seccompiler::apply_filter_all_threads(&refuse).unwrap();
}

/// Calls `round` many times, on a thread whose first system call ends the process with SIGSYS. It must be the
/// last thing that a case does, since the thread cannot end.
pub fn assert_no_system_call_per_round(mut round: impl FnMut() + Send + 'static) {
    const ROUNDS: usize = 10_000;
    let done = Arc::new(AtomicBool::new(false));
    let report = done.clone();
    std::thread::spawn(move || {
        (0..ROUNDS).for_each(|_| round());
        // Deadlines read the clock, which is a system call on some machines; a failure writes its message.
        let allowed = [libc::SYS_clock_gettime, libc::SYS_write];
        seccompiler::apply_filter(&filter(&allowed, SeccompAction::Allow, SeccompAction::KillProcess)).unwrap();
        (0..ROUNDS).for_each(|_| round());
        // Relaxed: it guards no data.
        report.store(true, Ordering::Relaxed);
        loop {
            std::hint::spin_loop();
        }
    });
    ().until("the filtered thread", |()| done.load(Ordering::Relaxed));
}
