//! Connects queue pairs without holding up the async thread.
//!
//! On RoCE the step to RTR waits for the peer's Ethernet address, for seconds if none comes. So it runs on threads that
//! last as long as there is such work, and a GID that has failed is not tried again for a while.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ucs::{ErrorKind, Result, error, lock, spawn_thread};

/// So many peers that do not answer can be waited for before they delay others.
const THREADS: usize = 8;
const MEMORY: Duration = Duration::from_secs(60);

type Gid = [u8; 16];

struct Job {
    gid: Gid,
    connect: Box<dyn FnOnce() -> Result<()> + Send>,
    report: Box<dyn FnOnce(Result<()>) + Send>,
}

#[derive(Default)]
pub(super) struct Connector(Mutex<State>);

#[derive(Default)]
struct State {
    /// An entry for each GID that a thread works on, or that waits for one in `waiting`.
    jobs: HashMap<Gid, VecDeque<Job>>,
    waiting: VecDeque<Gid>,
    threads: usize,
    /// When each failed, and why.
    failed: HashMap<Gid, (Instant, String)>,
}

impl Connector {
    /// Refuses a GID that has failed lately.
    pub fn check(&self, gid: &Gid) -> Result<()> {
        match lock(&self.0).failed.get(gid).filter(|(when, _)| when.elapsed() < MEMORY) {
            Some((when, why)) => Err(error!(Unreachable, "{why} ({} s ago)", when.elapsed().as_secs())),
            None => Ok(()),
        }
    }

    /// Calls `connect`, unless its GID has failed by then, and `report` with the result.
    pub fn start(
        self: &Arc<Self>,
        gid: Gid,
        connect: impl FnOnce() -> Result<()> + Send + 'static,
        report: impl FnOnce(Result<()>) + Send + 'static,
    ) {
        let mut state = lock(&self.0);
        let is_new = !state.jobs.contains_key(&gid);
        if is_new && state.threads < THREADS {
            let connector = self.clone();
            match spawn_thread("rucx-connect", move || connector.run()) {
                Ok(_) => state.threads += 1,
                Err(_) if state.threads > 0 => {}
                Err(error) => {
                    drop((state, connect));
                    return report(Err(error));
                }
            }
        }
        state.waiting.extend(is_new.then_some(gid));
        state.jobs.entry(gid).or_default().push_back(Job { gid, connect: Box::new(connect), report: Box::new(report) });
    }

    fn run(&self) {
        let mut own = None;
        while let Some(Job { gid, connect, report }) = self.next_job(own) {
            own = Some(gid);
            let result = self.check(&gid).and_then(|()| {
                connect().inspect_err(|error| {
                    // These say nothing of the peer.
                    if !matches!(error.kind(), ErrorKind::Exhausted | ErrorKind::Cancelled) {
                        let failed = &mut lock(&self.0).failed;
                        failed.retain(|_, (when, _)| when.elapsed() < MEMORY);
                        failed.insert(gid, (Instant::now(), error.cause().to_owned()));
                    }
                })
            });
            report(result);
        }
    }

    /// The next job of a thread's `own` GID, or else of one that waits. With `None` the thread is to end.
    fn next_job(&self, mut own: Option<Gid>) -> Option<Job> {
        let state = &mut *lock(&self.0);
        while let Some(gid) = own.take().or_else(|| state.waiting.pop_front()) {
            match state.jobs.get_mut(&gid).and_then(VecDeque::pop_front) {
                None => drop(state.jobs.remove(&gid)),
                job => return job,
            }
        }
        state.threads -= 1;
        None
    }
}
