//! The timer that makes the async thread send what an interface's owner has held back and then left.
//!
//! An interface has one. Its owner sets it when a link begins to hold frames, and puts it off for as long as it
//! makes progress, so a stream never wakes the async thread. Once the timer has fired, the thread goes on looking at
//! links that still hold frames, ever more rarely.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use ucs::{AsyncContext, Error, HandlerId, Interest, Result, lock};

/// The longest that a frame is held back.
const DELAY: Duration = Duration::from_millis(1);
/// The longest pause between two looks at a link.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// The frames that a link holds back, as the async thread sees them.
pub(super) trait HeldFrames: Send + Sync {
    /// Sends what can be sent, and tells whether to look again later.
    fn send_overdue(self: Arc<Self>, events: &AsyncContext) -> bool;
}

pub(super) struct SendTimer {
    shared: Arc<Shared>,
    events: AsyncContext,
    handler: HandlerId,
    /// Frames have been held since the last call of `postpone`.
    is_in_use: bool,
    postponed: Instant,
}

struct Shared {
    /// A timer of the async context could not be put off without an allocation and a wake-up.
    descriptor: Arc<OwnedFd>,
    schedule: Mutex<Schedule>,
}

#[derive(Default)]
struct Schedule {
    links: Vec<Weak<dyn HeldFrames>>,
    /// The timer fires within [`DELAY`].
    is_imminent: bool,
    /// What it is set to when it has fired and links remain.
    pause: Duration,
}

impl SendTimer {
    pub fn new(events: &AsyncContext) -> Result<Self> {
        let descriptor = time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)
            .map_err(|error| Error::system("creating a timer", error))?;
        let shared = Arc::new(Shared { descriptor: Arc::new(descriptor), schedule: Mutex::default() });
        let fired = shared.clone();
        // Each expiry is an edge, so the descriptor need not be read.
        let handler = events
            .add_descriptor(shared.descriptor.clone(), Interest::Readable, move |events, _| fired.fire(events))?;
        Ok(Self { shared, events: events.clone(), handler, is_in_use: false, postponed: Instant::now() })
    }

    /// Makes the timer fire within [`DELAY`]. `link` is one that it does not look at yet.
    pub fn start(&mut self, link: Option<Weak<dyn HeldFrames>>) {
        let schedule = &mut *lock(&self.shared.schedule);
        if link.is_some() && schedule.links.len() == schedule.links.capacity() {
            // A timer that is put off for ever would keep every closed link.
            schedule.links.retain(|link| link.strong_count() > 0);
            schedule.links.reserve(schedule.links.len());
        }
        schedule.links.extend(link);
        if !std::mem::replace(&mut schedule.is_imminent, true) {
            (schedule.pause, self.postponed) = (DELAY, Instant::now());
            self.shared.set(DELAY);
        }
    }

    /// Notes that frames are held, so that the timer is worth putting off.
    #[inline]
    pub fn note_use(&mut self) {
        self.is_in_use = true;
    }

    /// Puts the timer off. The owner has just tried to send all that is held.
    #[inline]
    pub fn postpone(&mut self) {
        if std::mem::take(&mut self.is_in_use) {
            self.postpone_at(Instant::now());
        }
    }

    fn postpone_at(&mut self, now: Instant) {
        if now - self.postponed > DELAY * 3 / 4 {
            self.postponed = now;
            let schedule = lock(&self.shared.schedule);
            if schedule.is_imminent {
                self.shared.set(DELAY);
            }
        }
    }
}

impl Drop for SendTimer {
    fn drop(&mut self) {
        self.events.remove(self.handler);
    }
}

impl Shared {
    fn set(&self, delay: Duration) {
        let it_value = Timespec { tv_sec: delay.as_secs() as _, tv_nsec: delay.subsec_nanos() as _ };
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        // It fails only on bad arguments.
        _ = time::timerfd_settime(&self.descriptor, TimerfdTimerFlags::empty(), &once);
    }

    fn fire(&self, events: &AsyncContext) {
        let mut links = Vec::new();
        {
            let mut schedule = lock(&self.schedule);
            schedule.is_imminent = false;
            // The list keeps its capacity, so that the owner does not allocate again.
            links.append(&mut schedule.links);
        }
        links.retain(|link| link.upgrade().is_some_and(|link| link.send_overdue(events)));
        let mut schedule = lock(&self.schedule);
        schedule.links.append(&mut links);
        if let Some(pause) = schedule.next_pause() {
            self.set(pause);
        }
    }
}

impl Schedule {
    /// What to set the timer to after it has fired, unless the owner has set it meanwhile or nothing is held.
    fn next_pause(&mut self) -> Option<Duration> {
        let next = LONGEST_PAUSE.min(2 * self.pause);
        (!self.is_imminent && !self.links.is_empty()).then(|| std::mem::replace(&mut self.pause, next))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

    use super::*;

    /// Wants so many looks.
    struct Countdown(AtomicU32);

    impl HeldFrames for Countdown {
        fn send_overdue(self: Arc<Self>, _: &AsyncContext) -> bool {
            self.0.fetch_sub(1, Relaxed) > 1
        }
    }

    #[test]
    fn it_looks_until_nothing_is_held_and_then_stops() {
        let events = AsyncContext::polled().unwrap();
        let (mut timer, link) = (SendTimer::new(&events).unwrap(), Arc::new(Countdown(3.into())));
        timer.start(Some(Arc::downgrade(&link) as _));
        for left in [2, 1, 0] {
            assert_eq!(events.poll(Some(Duration::from_secs(60))), Ok(1));
            assert_eq!(link.0.load(Relaxed), left);
        }
        timer.postpone_at(Instant::now() + DELAY);
        assert_eq!(time::timerfd_gettime(&timer.shared.descriptor).unwrap().it_value, Timespec::default());
    }

    #[test]
    fn a_link_that_is_left_alone_costs_few_wake_ups() {
        let mut schedule = Schedule { links: vec![Weak::<Countdown>::new()], is_imminent: false, pause: DELAY };
        let pauses: Vec<_> = (0..12).map(|_| schedule.next_pause().unwrap().as_millis()).collect();
        assert_eq!(pauses, [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1000, 1000]);
    }

    #[test]
    fn closed_links_do_not_pile_up() {
        let mut timer = SendTimer::new(&AsyncContext::polled().unwrap()).unwrap();
        (0..1000).for_each(|_| timer.start(Some(Weak::<Countdown>::new())));
        assert!(lock(&timer.shared.schedule).links.len() <= 8);
    }
}
