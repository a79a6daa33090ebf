//! When to ask the kernel what has arrived.
//!
//! A link that has all the traffic is read directly, which saves a system call per message. Others are
//! found through mio. After a long quiet spell the async thread takes over the watch, so that an idle
//! interface adds no system call to a progress loop.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use ucs::{AsyncContext, HandlerId};

use super::event::AsyncEvent;
use crate::inbox::Inbox;

const INBOX: Token = Token(usize::MAX);
/// Quiet rounds before the async thread takes over: some tens of milliseconds of spinning.
const PATIENCE: u32 = 1 << 16;
/// Reads in a row from one link that make it the hot one.
const STREAK: u32 = 4;
/// Quiet rounds after which no link is hot. A read that finds nothing costs more than a poll.
const COOLED: u32 = 1 << 10;
/// While there is a hot link, one round in this many looks at the others.
const POLL_PERIOD: u64 = 8;

pub(super) struct Readiness {
    poll: Poll,
    events: Events,
    /// The link that gave data last, and how often in a row.
    streak: (u32, u32),
    quiet_rounds: u32,
    watcher: Option<HandlerId>,
    context: AsyncContext,
    inbox: Arc<Inbox<AsyncEvent>>,
}

impl Readiness {
    pub fn new(context: &AsyncContext, inbox: &Arc<Inbox<AsyncEvent>>) -> io::Result<Self> {
        let poll = Poll::new()?;
        poll.registry().register(&mut SourceFd(&inbox.as_fd().as_raw_fd()), INBOX, Interest::READABLE)?;
        let (events, context, inbox) = (Events::with_capacity(256), context.clone(), inbox.clone());
        Ok(Self { poll, events, streak: (0, 0), quiet_rounds: 0, watcher: None, context, inbox })
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.poll.registry().as_fd()
    }

    pub fn add(&mut self, socket: BorrowedFd<'_>, link: u32) -> io::Result<()> {
        self.wake();
        let interest = Interest::READABLE | Interest::WRITABLE;
        self.poll.registry().register(&mut SourceFd(&socket.as_raw_fd()), Token(link as usize), interest)
    }

    /// Has another epoll set's events wake a sleeper.
    pub fn add_set(&mut self, set: BorrowedFd<'_>) -> io::Result<()> {
        self.poll.registry().register(&mut SourceFd(&set.as_raw_fd()), INBOX, Interest::READABLE)
    }

    pub fn remove(&mut self, socket: &OwnedFd) {
        _ = self.poll.registry().deregister(&mut SourceFd(&socket.as_raw_fd()));
        self.streak.1 = 0;
    }

    #[inline]
    pub fn is_parked(&self) -> bool {
        self.watcher.is_some()
    }

    /// Notes activity, and takes the watch back.
    #[inline]
    pub fn wake(&mut self) {
        self.quiet_rounds = 0;
        if let Some(watcher) = self.watcher.take() {
            self.context.remove(watcher);
        }
    }

    /// A read that `is_long`, of several segments, ends the streak. Direct reads that find nothing hold the socket's lock,
    /// which delays such data by more than a poll does.
    pub fn heard_from(&mut self, link: u32, is_long: bool) {
        self.wake();
        let earlier = if self.streak.0 == link { self.streak.1 } else { 0 };
        self.streak = (link, if is_long { 0 } else { earlier.saturating_add(1) });
    }

    /// The link to read directly in this round, in place of a poll.
    pub fn hot_link(&self, round: u64, links: usize) -> Option<u32> {
        let is_hot = self.streak.1 >= STREAK && self.quiet_rounds < COOLED;
        (is_hot && (links == 1 || !round.is_multiple_of(POLL_PERIOD))).then_some(self.streak.0)
    }

    /// Calls `found` with each link that has an event, and whether it is readable and writable.
    pub fn poll(&mut self, mut found: impl FnMut(u32, bool, bool)) {
        if self.poll.poll(&mut self.events, Some(Duration::ZERO)).is_ok() {
            for event in self.events.iter().filter(|event| event.token() != INBOX) {
                let readable = event.is_readable() || event.is_read_closed() || event.is_error();
                found(event.token().0 as u32, readable, event.is_writable());
            }
        }
    }

    /// Notes a round with nothing to send, and tells whether it is time to park.
    pub fn has_been_quiet(&mut self) -> bool {
        self.quiet_rounds = self.quiet_rounds.wrapping_add(1);
        self.quiet_rounds.is_multiple_of(PATIENCE)
    }

    /// Leaves the watch to the async thread. If that fails, we only go on polling.
    pub fn park(&mut self) {
        let inbox = self.inbox.clone();
        let on_readable = move |context: &AsyncContext, id| {
            context.remove(id);
            inbox.post(AsyncEvent::Readable);
        };
        self.watcher = (self.descriptor().try_clone_to_owned().ok())
            .and_then(|set| self.context.add_descriptor(Arc::new(set), ucs::Interest::Readable, on_readable).ok());
    }
}

impl Drop for Readiness {
    fn drop(&mut self) {
        self.wake();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_is_read_directly_from_its_fourth_read_until_it_has_been_quiet_or_read_much() {
        let mut readiness = Readiness::new(&AsyncContext::polled().unwrap(), &Inbox::new().unwrap()).unwrap();
        let hot = [1, 1, 2, 2, 2, 2].map(|link| (readiness.heard_from(link, false), readiness.hot_link(1, 2)).1);
        assert_eq!(hot, [None, None, None, None, None, Some(2)]);
        assert_eq!([1, 2].map(|links| readiness.hot_link(POLL_PERIOD, links)), [Some(2), None]);
        let cooled = (1..PATIENCE).find(|_| !readiness.has_been_quiet() && readiness.hot_link(1, 2).is_none());
        assert_eq!(cooled, Some(COOLED));
        let hot = [false, true, false].map(|is_long| (readiness.heard_from(2, is_long), readiness.hot_link(1, 2)).1);
        assert_eq!(hot, [Some(2), None, None]);
    }
}
