//! Moving a rank off a core that it shares with another.
//!
//! Beside a thread that computes, the scheduler may put two ranks on one core and leave them there, since the loads then
//! balance as well as they can. But each round then takes two context switches, and half a core each would do far more.

use rustix::thread::{
    CpuSet, SecureComputingMode, sched_getaffinity, sched_getcpu, sched_setaffinity, secure_computing_mode,
};

/// Two ranks come last by turns, so this takes about a tenth of the time slice that a rank may have to wait on its new core.
const SHARED_ROUNDS: u32 = 32;

/// Of the rounds to which this rank has come last, counts those in a row in which another waited on its core.
#[derive(Default)]
pub(super) struct SharedRounds(u32);

impl SharedRounds {
    pub fn count(&mut self, is_shared: bool) {
        self.0 = if is_shared { SHARED_ROUNDS.min(self.0 + 1) } else { 0 };
    }

    /// Tells whether it is time to move, and if so counts afresh.
    #[inline]
    pub fn take_due(&mut self) -> bool {
        let is_due = self.0 == SHARED_ROUNDS;
        if is_due {
            self.0 = 0;
        }
        is_due
    }
}

/// Moves this thread to another core, if it may use one for each of `ranks`, and sets its affinity back. It may wait
/// for a time slice.
#[cold]
pub(super) fn migrate(ranks: usize) {
    if is_filtered() {
        return;
    }
    let core = sched_getcpu();
    let allowed = sched_getaffinity(None).ok().filter(|all| all.count() as usize >= ranks && core < CpuSet::MAX_CPU);
    let Some(allowed) = allowed else { return };
    let mut others = allowed;
    others.unset(core);
    // Where it is refused, the rank stays.
    _ = sched_setaffinity(None, &others).and_then(|()| sched_setaffinity(None, &allowed));
}

/// Common seccomp filters kill a process that sets its affinity.
fn is_filtered() -> bool {
    secure_computing_mode() != Ok(SecureComputingMode::Disabled)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_time_to_move_after_enough_shared_rounds_in_a_row() {
        let mut rounds = SharedRounds::default();
        let due = Vec::from_iter((1..=4 * SHARED_ROUNDS).filter(|&round| {
            rounds.count(round != SHARED_ROUNDS);
            rounds.take_due()
        }));
        assert_eq!(due, [2, 3, 4].map(|times| times * SHARED_ROUNDS));
    }

    #[test]
    fn a_thread_moves_only_if_each_rank_can_have_a_core_and_keeps_its_affinity() {
        let allowed = sched_getaffinity(None).unwrap();
        let cores = allowed.count() as usize;
        if cores < 2 {
            return eprintln!("skipped: it needs two cores");
        }
        // The scheduler moves it too, now and then.
        let mostly_moves = |ranks| {
            let has_moved = |_: &u32| {
                let before = sched_getcpu();
                migrate(ranks);
                sched_getcpu() != before
            };
            (0..40).filter(has_moved).count() > 20
        };
        assert_eq!([cores, cores + 1].map(mostly_moves), [!is_filtered(), false]);
        assert_eq!(sched_getaffinity(None).unwrap(), allowed);
    }
}
