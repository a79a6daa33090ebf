//! How other threads reach a worker: dropped requests, alarms, signals, and the descriptor to sleep on.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use rustix::event::epoll;
use ucs::fork::Origin;
use ucs::{Bell, Error, Result, error, lock};

/// The flags are hints and so `Relaxed`: `mail`'s lock orders what they stand for, and a sleeper is
/// woken by `bell`, which is rung after they are set.
pub(crate) struct WorkerInbox {
    attention: AtomicBool,
    abandoned: AtomicBool,
    mail: Mutex<Mail>,
    sleep: Option<Sleep>,
    pub origin: Origin,
}

#[derive(Default)]
struct Mail {
    abandoned: Vec<u64>,
    alarm: Option<Instant>,
    ringing: Ringing,
}

/// Why the bell is readable. Each reason covers those before it.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
enum Ringing {
    #[default]
    Silent,
    /// The worker's own thread has given it work since it was armed.
    ForWork,
    ForSignal,
}

struct Sleep {
    /// Holds `bell` and each transport's descriptor.
    set: OwnedFd,
    bell: Bell,
}

impl Sleep {
    fn add(&self, descriptor: BorrowedFd<'_>) -> rustix::io::Result<()> {
        epoll::add(&self.set, descriptor, epoll::EventData::new_u64(0), epoll::EventFlags::IN)
    }
}

fn no_descriptor(error: rustix::io::Errno) -> Error {
    Error::system("making the wake-up descriptor", error)
}

impl WorkerInbox {
    pub fn new(wakeup: bool) -> Result<Arc<Self>> {
        let open = || {
            let set = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(no_descriptor)?;
            let sleep = Sleep { set, bell: Bell::new()? };
            sleep.add(sleep.bell.as_fd()).map(|()| sleep).map_err(no_descriptor)
        };
        let sleep = wakeup.then(open).transpose()?;
        Ok(Arc::new(Self {
            attention: false.into(),
            abandoned: false.into(),
            mail: Mutex::default(),
            sleep,
            origin: Origin::here(),
        }))
    }

    pub fn watch(&self, interface: &uct::Interface) -> Result<()> {
        self.sleep.as_ref().map_or(Ok(()), |sleep| sleep.add(interface.descriptor()?).map_err(no_descriptor))
    }

    pub fn can_sleep(&self) -> bool {
        self.sleep.is_some()
    }

    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        let sleep = self
            .sleep
            .as_ref()
            .ok_or_else(|| error!(Unsupported, "sleeping needs wakeup(true) on the worker's builder"))?;
        Ok(sleep.set.as_fd())
    }

    fn ring(&self, reason: Ringing) {
        let mut mail = lock(&self.mail);
        if let Some(sleep) = self.sleep.as_ref().filter(|_| mail.ringing < reason)
            && std::mem::replace(&mut mail.ringing, reason) == Ringing::Silent
        {
            sleep.bell.ring();
        }
    }

    pub fn signal(&self) {
        self.ring(Ringing::ForSignal);
    }

    /// Ends a sleep. Unlike a signal, it does not make the next arming fail.
    pub fn end_sleep(&self) {
        self.ring(Ringing::ForWork);
    }

    pub fn is_signalled(&self) -> bool {
        lock(&self.mail).ringing == Ringing::ForSignal
    }

    /// Whether there has been a signal since the last call.
    pub fn take_signal(&self) -> bool {
        let mut mail = lock(&self.mail);
        let reason = std::mem::take(&mut mail.ringing);
        self.sleep.iter().filter(|_| reason != Ringing::Silent).for_each(|sleep| sleep.bell.silence());
        reason == Ringing::ForSignal
    }

    /// Makes the next progress count as activity.
    pub fn call_attention(&self) {
        self.attention.store(true, Ordering::Relaxed);
        self.signal();
    }

    #[inline]
    pub fn wants_attention(&self) -> bool {
        self.attention.load(Ordering::Relaxed)
    }

    pub fn take_attention(&self) -> Option<Instant> {
        let mut mail = lock(&self.mail);
        self.attention.store(false, Ordering::Relaxed);
        mail.alarm.take()
    }

    pub fn ring_alarm(&self, at: Instant) {
        let mut mail = lock(&self.mail);
        mail.alarm = mail.alarm.max(Some(at));
        drop(mail);
        self.call_attention();
    }

    #[cold]
    pub fn abandon(&self, id: u64, urgent: bool) {
        // The bell is the parent's too.
        if self.origin.is_inherited() {
            return;
        }
        let mut mail = lock(&self.mail);
        mail.abandoned.push(id);
        self.abandoned.store(true, Ordering::Relaxed);
        self.attention.store(true, Ordering::Relaxed);
        drop(mail);
        if urgent {
            self.signal();
        }
    }

    #[inline]
    pub fn has_abandoned(&self) -> bool {
        self.abandoned.load(Ordering::Relaxed)
    }

    #[cold]
    pub fn take_abandoned(&self) -> Vec<u64> {
        let mut mail = lock(&self.mail);
        self.abandoned.store(false, Ordering::Relaxed);
        std::mem::take(&mut mail.abandoned)
    }
}

/// Wakes a worker from any thread.
#[derive(Clone)]
pub struct Signal(pub(crate) Arc<WorkerInbox>);

impl Signal {
    /// Ends the worker's sleep, or else makes its next [`arm`](crate::Worker::arm) say false. No signal is lost.
    pub fn raise(&self) {
        self.0.signal();
    }
}

impl std::fmt::Debug for Signal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Signal")
    }
}
