//! One rank's handle on its job.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use ucp::{Access, Context, Settings, Span, WaitMode};

use crate::am::{self, Handler, Handlers, Message};
use crate::error::{Error, Result};
use crate::event::Event;
use crate::launcher::Launcher;
use crate::membership::{Member, Membership, context};
use crate::named::NamedBarrier;
use crate::op;
use crate::progress::{ProgressThread, Roles};
use crate::runtime::{Implicit, Runtime, ShmRounds};
use crate::segment::Segment;
use crate::segment_table::{SegmentTable, page_size};
use crate::sync::lock;
use crate::team::Team;

/// How long a clean [`Job::exit`] lets the other ranks catch up.
const EXIT_GRACE: Duration = Duration::from_secs(1);
/// A rank that only sends requests serves the network this often, or their replies would pile up.
const REQUESTS_PER_POLL: usize = 32;

/// This rank's part in a job. Threads share it by reference.
///
/// End it with [`finish`](Self::finish). To the launcher, a job that is only dropped has failed.
pub struct Job {
    runtime: Arc<Runtime>,
    handlers: Arc<Handlers>,
    world: Team,
    alone: Team,
    named_barrier: NamedBarrier,
    /// Teams of all ranks, which keep these two calls out of the world's order.
    attaching: Team,
    finishing: Team,
    roles: Roles,
    /// The deferred threads, until they are taken.
    threads: Option<Mutex<Option<Vec<ProgressThread>>>>,
    requests: AtomicUsize,
}

/// Sets up [`ShmRounds`] if they suit the job. Collective over all ranks: all get them, or none does.
fn share_memory_for_collectives(team: &Team) -> Result<()> {
    let (runtime, size) = (team.runtime(), team.size());
    if !ShmRounds::suit(size) || runtime.local_size() != size {
        return Ok(());
    }
    let pages = SegmentTable::gather(team, page_size())?;
    let key = |rank| runtime.enter(|worker, _| pages.key(worker, runtime.peers(), rank).cloned());
    let rounds = ShmRounds::new(team.rank(), pages.local().clone(), (0..size).map(key).collect::<Result<_>>()?);
    let mut mapped = [u8::from(rounds.is_some())];
    team.allreduce(&mut mapped, op::all)?;
    runtime.enter(|_, state| {
        rounds.into_iter().filter(|_| mapped == [1]).for_each(|rounds| state.use_shm_rounds(rounds));
        Ok(())
    })
}

impl Job {
    pub(crate) fn join(launcher: Launcher, settings: Settings, roles: Roles, defer: bool) -> Result<Job> {
        let (rank, size) = (launcher.rank(), launcher.size());
        let runtime = Arc::new(Runtime::new(Context::new(settings)?, launcher)?);
        let team = |ranks: std::ops::Range<usize>, context| {
            let members = ranks.map(|rank| Member { rank: rank as u32, context }).collect();
            Team::new(&runtime, Membership::new(rank, [members, Vec::new()]))
        };
        let mut threads = ProgressThread::for_roles(&runtime, roles);
        let handlers = Handlers::install(&runtime);
        let attaching = team(0..size, context::ATTACH);
        share_memory_for_collectives(&attaching)?;
        if !defer {
            threads.drain(..).try_for_each(ProgressThread::spawn)?;
        }
        Ok(Job {
            handlers,
            world: team(0..size, context::WORLD).named("world"),
            alone: team(rank..rank + 1, context::ALONE).named("self"),
            named_barrier: NamedBarrier::new(team(0..size, context::NAMED_BARRIER)),
            attaching,
            finishing: team(0..size, context::FINISH),
            roles,
            threads: defer.then(|| Mutex::new(Some(threads))),
            requests: AtomicUsize::new(0),
            runtime,
        })
    }

    /// This rank, from 0.
    pub fn rank(&self) -> usize {
        self.world.rank()
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.world.size()
    }

    /// The number of ranks whose host has this one's name.
    pub fn local_size(&self) -> usize {
        self.runtime.local_size()
    }

    /// The team of all ranks.
    pub fn world(&self) -> &Team {
        &self.world
    }

    /// The team of this rank only.
    pub fn alone(&self) -> &Team {
        &self.alone
    }

    /// The job's named barrier.
    pub fn named_barrier(&self) -> &NamedBarrier {
        &self.named_barrier
    }

    /// Gives this rank a segment of zeros, and returns when every rank has one. Collective, and
    /// once per job. `len` is a positive multiple of [`page_size`], and may differ between ranks.
    pub fn attach(&self, len: usize) -> Result<Segment> {
        let again = Error::Misuse("the job has a segment already");
        if self.handlers.segments().is_some() {
            return Err(again);
        }
        let segments = Arc::new(SegmentTable::gather(&self.attaching, len)?);
        if !self.handlers.attach(segments.clone()) {
            return Err(again);
        }
        // No long message may come before its handler can reply in kind.
        self.attaching.barrier()?;
        Ok(Segment::new(self.runtime.clone(), segments))
    }

    /// Page-aligned zeros on the heap, to be the local side of operations that outlast their calls.
    pub fn allocate(&self, len: usize) -> Result<Span> {
        let (mut bytes, padded) = (Vec::new(), len.saturating_add(page_size()));
        bytes.try_reserve_exact(padded).map_err(|_| Error::Resource("the heap has no room"))?;
        bytes.resize(padded, 0);
        let start = bytes.as_ptr().addr().wrapping_neg() % page_size();
        Ok(self.runtime.context().register(bytes, Access::empty())?.span(start..start + len)?)
    }

    /// Installs handlers on this rank, and gives their indices. Those with no fixed index take, in
    /// order, the highest that is free. On error none is installed.
    ///
    /// A peer must not send before this has returned, which a barrier can ensure.
    pub fn register<const N: usize>(&self, handlers: [Handler; N]) -> Result<[u8; N]> {
        self.runtime.check()?;
        self.handlers.register(handlers)
    }

    /// The longest payload of a medium message, for any peer and any number of arguments.
    pub fn max_medium(&self) -> usize {
        am::MAX_MEDIUM
    }

    /// The longest payload of a long message, for any peer and any number of arguments.
    pub fn max_long(&self) -> usize {
        am::MAX_LONG
    }

    /// Has the message's handler run on rank `to`, which may be this one. While there is no room,
    /// it serves the network.
    pub fn request(&self, to: usize, message: Message<'_>) -> Result<()> {
        // Relaxed: a miscount only shifts a poll.
        if self.requests.fetch_add(1, Ordering::Relaxed) % REQUESTS_PER_POLL == REQUESTS_PER_POLL - 1 {
            self.poll()?;
        }
        am::request(&self.runtime, self.handlers.segments(), to, message, true).map(drop)
    }

    /// A [`request`](Self::request), if it can leave at once and in one piece, which a long one
    /// never does. Otherwise it does nothing, and gives `false`.
    pub fn try_request(&self, to: usize, message: Message<'_>) -> Result<bool> {
        am::request(&self.runtime, self.handlers.segments(), to, message, false)
    }

    /// Serves the network once: runs handlers, and advances every operation.
    pub fn poll(&self) -> Result<()> {
        self.runtime.poll()
    }

    /// Serves the network until `condition` holds. It is checked whenever a handler has run or an
    /// operation has ended, on any thread, and otherwise only about twice a second.
    pub fn block_until(&self, condition: impl FnMut() -> bool) -> Result<()> {
        self.runtime.block_until(condition)
    }

    /// Chooses what this rank's waits do while nothing happens.
    pub fn set_wait_mode(&self, mode: WaitMode) -> Result<()> {
        self.runtime.check()?;
        self.runtime.worker().lock().set_wait_mode(mode);
        Ok(())
    }

    /// Waits for the calling thread's implicit operations of these kinds, and gives the first error.
    pub fn wait_implicit(&self, kinds: Implicit) -> Result<()> {
        let counters: Vec<_> = self
            .runtime
            .enter(|_, state| Ok(kinds.iter().filter_map(|kind| state.counters().take_implicit(kind)).collect()))?;
        let results: Vec<_> = counters.into_iter().map(|counter| self.runtime.finish(counter).map(drop)).collect();
        results.into_iter().collect()
    }

    /// Acts as [`wait_implicit`](Self::wait_implicit) and gives `true`, if that would not wait. It
    /// does not serve the network.
    pub fn test_implicit(&self, kinds: Implicit) -> Result<bool> {
        let done = self.runtime.enter(|_, state| {
            let counters = state.counters();
            Ok(kinds.iter().all(|kind| counters.find_implicit(kind).is_none_or(|counter| counters.is_done(counter))))
        })?;
        if done { self.wait_implicit(kinds).map(|()| true) } else { Ok(false) }
    }

    /// Gathers the implicit operations that this thread starts in `body` into one event. Implicit
    /// waits do not cover them. Regions do not nest.
    pub fn access_region(&self, body: impl FnOnce() -> Result<()>) -> Result<Event> {
        let counter = self.runtime.enter(|_, state| match state.counters().find_implicit(Implicit::empty()) {
            Some(_) => Err(Error::Misuse("this thread is in an access region already")),
            None => Ok(state.counters().implicit(Implicit::empty())),
        })?;
        // Made first and dropped last, so that the region closes before its counter goes, even in a panic.
        let event = Event::new(&self.runtime, Some(counter), |_, _| Ok(()));
        struct Close<'a>(&'a Runtime);
        impl Drop for Close<'_> {
            fn drop(&mut self) {
                let _ = self.0.enter(|_, state| Ok(state.counters().take_implicit(Implicit::empty())));
            }
        }
        let close = Close(&self.runtime);
        body()?;
        drop(close);
        Ok(event)
    }

    /// The threads that [`Options::defer_threads`](crate::Options::defer_threads) left to the program, which should start each.
    /// It fails without that option, and the second time.
    pub fn take_progress_threads(&self) -> Result<Vec<ProgressThread>> {
        let threads = self.threads.as_ref().ok_or(Error::Resource("progress threads were not deferred"))?;
        lock(threads).take().ok_or(Error::Misuse("the progress threads have been taken"))
    }

    /// Whether handlers may run on a progress thread, once all have started. It never changes.
    pub fn has_hidden_concurrency(&self) -> bool {
        self.roles.contains(Roles::RECEIVE)
    }

    /// Ends this rank's part in the job. Collective.
    ///
    /// It completes the rank's collectives, puts and gets, and serves the network until every rank
    /// has called it. Tagged messages and requests that nobody has waited for may be lost.
    pub fn finish(self) -> Result<()> {
        let met = self.runtime.leave(None).and_then(|_| self.finishing.barrier());
        let finalized = self.runtime.launcher().finalize(met.is_ok());
        met.and(finalized)
    }

    /// Ends the whole job, from one rank, and makes `code` the launcher's. Stdout is flushed.
    ///
    /// With code 0, the other ranks first get a second to reach their own end.
    pub fn exit(&self, code: u8) -> ! {
        if code == 0
            && self.final_barrier_within_grace().is_ok_and(|met| met)
            && self.runtime.launcher().finalize(true).is_ok()
        {
            std::process::exit(0);
        }
        self.runtime.launcher().abort(code)
    }

    fn final_barrier_within_grace(&self) -> Result<bool> {
        let deadline = Instant::now() + EXIT_GRACE;
        if !self.runtime.leave(Some(deadline))? {
            return Ok(false);
        }
        let mut barrier = self.finishing.start_barrier()?;
        while !barrier.is_done() {
            if Instant::now() > deadline {
                return Ok(false);
            }
            self.poll()?;
            thread::yield_now();
        }
        barrier.wait().map(|()| true)
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if self.runtime.shut_down() {
            self.handlers.clear(&self.runtime);
        }
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Job(rank {} of {})", self.rank(), self.size())
    }
}
