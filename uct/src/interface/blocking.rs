//! One-sided calls that make progress until they are done.

use std::mem::take;

use ucs::{Result, View, ViewMut};

use super::backlog::Backlog;
use super::{Interface, Operations};
use crate::{Atomic, Endpoint, Event, RemoteKey, Reply, Status, Token};

const TOKEN: Token = Token(u64::MAX - 2);

/// Holds the events that are not ours, and leaves them for the owner's next progress.
struct Wait<'a> {
    interface: &'a mut Interface,
    others: Backlog,
}

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        *self.interface.parts().1 = take(&mut self.others);
    }
}

impl<'a> Wait<'a> {
    fn new(interface: &'a mut Interface) -> Self {
        Self { others: take(interface.parts().1), interface }
    }

    /// Makes progress, and gives our operation's result if that has come. With nothing to do, it sleeps or yields.
    fn step(&mut self, mut read: impl FnMut(Reply<'_>)) -> Option<Result<()>> {
        let mut ended = None;
        let count = self.interface.progress(|_, event| match event {
            Event::Completed { token: TOKEN, result } => ended = Some(result.map(&mut read)),
            other => self.others.push(other),
        });
        if count == 0
            && ended.is_none()
            && (self.interface.wakeup_descriptor().is_none() || self.interface.sleep(None).is_err())
        {
            std::thread::yield_now();
        }
        ended
    }

    fn start<T>(&mut self, mut call: impl FnMut(&mut Operations) -> Result<T>) -> Result<T> {
        loop {
            match call(self.interface) {
                Err(error) if error.would_block() => _ = self.step(|_| {}),
                result => return result,
            }
        }
    }

    fn finish(&mut self, mut read: impl FnMut(Reply<'_>)) -> Result<()> {
        loop {
            if let Some(result) = self.step(&mut read) {
                return result;
            }
        }
    }
}

/// Calls that make progress until they are done. While idle they sleep if the interface can, which ends an arming, and
/// otherwise yield. Other events are kept for the next [`progress`](Self::progress).
///
/// They use the token `u64::MAX - 2`, which no unfinished operation may have.
impl Interface {
    /// Writes any number of bytes at `offset` of the key's region. It does not flush.
    pub fn put_blocking<'a>(
        &mut self,
        endpoint: Endpoint,
        data: impl Into<View<'a>>,
        key: &RemoteKey,
        offset: u64,
    ) -> Result<()> {
        let (data, longest, mut wait) = (data.into(), self.attributes().rma.bcopy, Wait::new(self));
        if let Some(mut to) = wait.start(|to| to.mapped_destination(endpoint, key, offset, data.len()))? {
            to.copy_from(data);
            return Ok(());
        }
        (0..data.len()).step_by(longest).try_for_each(|at| {
            let part = data.part(at, longest);
            let pack = |mut out: ViewMut<'_>| {
                out.copy_from(part);
                Ok(())
            };
            wait.start(|to| to.put_bcopy(endpoint, part.len(), pack, key, offset + at as u64, None)).map(drop)
        })
    }

    /// Fills `to` from `offset` of the key's region.
    pub fn get_blocking<'a>(
        &mut self,
        endpoint: Endpoint,
        to: impl Into<ViewMut<'a>>,
        key: &RemoteKey,
        offset: u64,
    ) -> Result<()> {
        let (mut to, longest, mut wait) = (to.into(), self.attributes().rma.bcopy, Wait::new(self));
        if let Some(from) = wait.start(|from| from.mapped_source(endpoint, key, offset, to.len()))? {
            to.copy_from(from);
            return Ok(());
        }
        (0..to.len()).step_by(longest).try_for_each(|at| {
            let mut part = to.reborrow().part(at, longest);
            let len = part.len();
            match wait.start(|from| {
                from.get_bcopy(endpoint, len, |bytes| _ = part.copy_from(bytes), key, offset + at as u64, TOKEN)
            })? {
                Status::Done(()) => Ok(()),
                Status::InProgress => wait.finish(|reply| {
                    if let Reply::Data(bytes) = reply {
                        part.copy_from(bytes.into());
                    }
                }),
            }
        })
    }

    /// Applies an atomic operation at `offset` of the key's region, and gives the previous value.
    pub fn atomic_blocking(&mut self, endpoint: Endpoint, atomic: Atomic, key: &RemoteKey, offset: u64) -> Result<u64> {
        let (mut wait, mut previous) = (Wait::new(self), 0);
        match wait.start(|to| to.atomic_fetch(endpoint, atomic, key, offset, TOKEN))? {
            Status::Done(value) => previous = value,
            Status::InProgress => wait.finish(|reply| {
                if let Reply::Value(value) = reply {
                    previous = value;
                }
            })?,
        }
        Ok(previous)
    }

    /// [`flush`](Operations::flush), and the wait for it.
    pub fn flush_blocking(&mut self, endpoint: Endpoint) -> Result<()> {
        let mut wait = Wait::new(self);
        match wait.start(|to| to.flush(endpoint, TOKEN))? {
            Status::Done(()) => Ok(()),
            Status::InProgress => wait.finish(|_| {}),
        }
    }
}
