//! The progress loop, and sleeping.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use ucs::{Error, Result, error};

use super::rma::FLUSH_ALL;
use super::{Endpoint, Event, Interface, Operations, Reply, Token};
use crate::transport::{AnyDriver, Driver, Frame, Notice, Rings, Run, dispatch};
use crate::{limits, sys};

impl Interface {
    /// Receives, retries stalled sends and transmits, without blocking. It gives each event to `handler`,
    /// and returns how many things it did. The work of one call is bounded, and may end with the answer to a send.
    #[inline(always)]
    pub fn progress(&mut self, handler: impl FnMut(&mut Operations, Event<'_>)) -> usize {
        let core = &self.operations.core;
        let chores = core.notices.len() + core.stalled.len() + self.backlog.len() + usize::from(core.untried);
        match &core.driver {
            AnyDriver::Rings(rings) if chores == 0 => match rings.glance() {
                Some(link) => self.progress_from(link, handler),
                None => 0,
            },
            _ => self.progress_in_full(handler),
        }
    }

    /// In a dialogue the answer is all that has come, and the rest of a round can wait.
    #[inline(always)]
    fn progress_from(&mut self, link: u32, mut handler: impl FnMut(&mut Operations, Event<'_>)) -> usize {
        let Some(frame) = self.core.rings().and_then(|rings| rings.take_answer(link)) else {
            return self.progress_in_full(handler);
        };
        self.deliver(frame, &mut handler);
        if let Some(rings) = self.core.rings() {
            rings.end_answer();
        }
        1
    }

    /// [`progress`](Self::progress) that never ends at one answer.
    #[inline(never)]
    pub(crate) fn progress_in_full(&mut self, mut handler: impl FnMut(&mut Operations, Event<'_>)) -> usize {
        let stored = if self.backlog.is_empty() { 0 } else { self.deliver_backlog(&mut handler) };
        stored + self.run(&mut handler)
    }

    /// [`progress`](Self::progress) for a reader that deals with messages without the interface, and so can
    /// look up their endpoint once for many. Both callbacks get `state`.
    #[inline(always)]
    pub(crate) fn progress_in_runs<S>(
        &mut self,
        state: &mut S,
        mut reader: impl FnMut(&mut S, Endpoint, Run<'_>),
        handler: impl FnMut(&mut S, &mut Operations, Event<'_>),
    ) -> usize {
        let core = &mut self.operations.core;
        let mut count = 0;
        let quiet = match &mut core.driver {
            AnyDriver::Rings(rings) if self.backlog.is_empty() => {
                rings.begin_round(&mut core.notices);
                // A link's notice must come before its frames.
                core.notices.is_empty() && {
                    let more;
                    (count, more) = rings.skim(
                        #[inline(always)]
                        |link, run| {
                            let connection = &core.connections[link as usize];
                            if connection.failure.is_none() {
                                reader(state, Endpoint { link, generation: connection.generation }, run);
                            }
                        },
                    );
                    !more
                }
            }
            AnyDriver::Tcp(tcp) => tcp.is_at_rest() && core.notices.is_empty() && self.backlog.is_empty(),
            _ => false,
        };
        if quiet && !core.untried && core.stalled.is_empty() {
            return count;
        }
        count + self.progress_by_events(state, handler)
    }

    #[inline(always)]
    fn progress_by_events<S>(
        &mut self,
        state: &mut S,
        mut handler: impl FnMut(&mut S, &mut Operations, Event<'_>),
    ) -> usize {
        self.progress_in_full(
            #[inline(always)]
            move |operations, event| handler(state, operations, event),
        )
    }

    #[inline(never)]
    fn deliver_backlog(&mut self, handler: &mut dyn FnMut(&mut Operations, Event<'_>)) -> usize {
        let count = self.backlog.len();
        while let Some(stored) = self.backlog.pop_front() {
            handler(self, stored.event());
        }
        count
    }

    /// Prepares to sleep. If it returns true, [`descriptor`](Self::descriptor) becomes readable as soon as
    /// progress has something to do, or a send that would block may go. If false, that is so already.
    pub fn arm(&mut self) -> Result<bool> {
        self.descriptor()?;
        let core = &mut self.operations.core;
        Ok(self.backlog.is_empty() && core.arm())
    }

    /// A quick guess that it is time to call [`arm`](Self::arm), for a sleeper that polls a little first.
    pub(crate) fn is_ready(&mut self) -> bool {
        let core = &mut self.operations.core;
        !core.notices.is_empty() || core.untried || dispatch!(&mut core.driver, driver => driver.is_ready())
    }

    /// The descriptor to poll for reading after [`arm`](Self::arm). Never read it. It may be readable for no reason.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        dispatch!(&self.core.driver, driver => driver.descriptor())
            .ok_or_else(|| error!(Unsupported, "sleeping needs wakeup(true) on the builder"))
    }

    /// Arms, and sleeps until there may be something to do or the time is up.
    pub fn sleep(&mut self, timeout: Option<Duration>) -> Result<()> {
        if self.arm()? {
            sys::wait_readable([self.descriptor()?], timeout);
        }
        Ok(())
    }
}

impl super::Core {
    #[inline(always)]
    pub(super) fn rings(&mut self) -> Option<&mut Rings> {
        if let AnyDriver::Rings(rings) = &mut self.driver { Some(rings) } else { None }
    }

    pub(super) fn arm(&mut self) -> bool {
        self.notices.is_empty() && !self.untried && dispatch!(&mut self.driver, driver => driver.arm())
    }
}

impl Operations {
    #[inline(always)]
    pub(super) fn run(&mut self, handler: &mut impl FnMut(&mut Operations, Event<'_>)) -> usize {
        let mut count = 0;
        dispatch!(&mut self.core.driver, driver => driver.poll(&mut self.core.notices));
        if !self.core.notices.is_empty() {
            count += self.deliver_notices(handler);
        }
        loop {
            // Each driver's frame is taken apart by itself, so that the ring's stays in registers.
            let (link, id, bytes) = dispatch!(&mut self.core.driver, driver => {
                let Some(Frame { link, id, bytes }) = driver.next_frame(&mut self.core.notices) else { break };
                (link, id, bytes)
            });
            self.deliver(Frame { link, id, bytes }, handler);
            count += 1;
        }
        if self.core.untried || !self.core.stalled.is_empty() {
            count += self.retry_stalled();
        }
        self.transmit();
        if !self.core.notices.is_empty() {
            count += self.deliver_notices(handler);
        }
        count
    }

    /// Deals with the frame that the driver has just given.
    #[inline(always)]
    fn deliver(&mut self, Frame { link, id, bytes }: Frame, handler: &mut impl FnMut(&mut Operations, Event<'_>)) {
        // SAFETY: the driver keeps the bytes until it is next asked for frames, or their turn is ended. Only the
        // callers of this function do that, and the handler can neither reach them nor replace the driver.
        let bytes = unsafe { bytes.as_ref() };
        let connection = &self.core.connections[link as usize];
        if connection.failure.is_some() {
            return;
        }
        if id < limits::AM_IDS {
            let endpoint = Endpoint { link, generation: connection.generation };
            handler(self, Event::Message { endpoint, id, bytes });
        } else {
            self.deliver_one_sided(link, id, bytes, handler);
        }
    }

    #[inline(never)]
    fn deliver_one_sided(
        &mut self,
        link: u32,
        id: u8,
        bytes: &[u8],
        handler: &mut impl FnMut(&mut Operations, Event<'_>),
    ) {
        match self.core.on_one_sided(link, id, bytes) {
            Ok(None | Some((Token::IGNORED, _))) => {}
            Ok(Some((token, result))) => handler(self, Event::Completed { token, result }),
            Err(violation) => self.end_connection(link, violation),
        }
    }

    /// Fails a connection, and queues the event that follows those of its operations.
    #[cold]
    fn end_connection(&mut self, link: u32, error: Error) {
        let generation = self.core.connections[link as usize].generation;
        self.fail(link, error.clone());
        self.core.notices.push_back(Notice::Failed(Endpoint { link, generation }, error));
    }

    #[inline(never)]
    fn deliver_notices(&mut self, handler: &mut impl FnMut(&mut Operations, Event<'_>)) -> usize {
        let mut count = 0;
        while let Some(notice) = self.core.notices.pop_front() {
            count += 1;
            match notice {
                Notice::Completed(Token::IGNORED, _) => {}
                Notice::Completed(FLUSH_ALL, _) => self.core.draining = self.core.draining.saturating_sub(1),
                Notice::Completed(token, result) => {
                    handler(self, Event::Completed { token, result: result.map(|()| Reply::None) })
                }
                #[cfg(feature = "verbs")]
                Notice::Read(Token::IGNORED, _) | Notice::Fetched(Token::IGNORED, _) => {}
                #[cfg(feature = "verbs")]
                Notice::Read(token, bytes) => {
                    handler(self, Event::Completed { token, result: Ok(Reply::Data(&bytes)) });
                    if let crate::transport::AnyDriver::Verbs(verbs) = &mut self.core.driver {
                        verbs.recycle(bytes);
                    }
                }
                #[cfg(feature = "verbs")]
                Notice::Fetched(token, value) => {
                    handler(self, Event::Completed { token, result: Ok(Reply::Value(value)) })
                }
                Notice::Accepted { link, peer, domain, introduction } => {
                    let endpoint = self.core.add_connection(link, domain);
                    handler(self, Event::Accepted { endpoint, peer, introduction: &introduction });
                }
                Notice::Ended(link, _) if self.core.connections[link as usize].failure.is_some() => {}
                Notice::Ended(link, error) => self.end_connection(link, error),
                Notice::Failed(endpoint, error) => {
                    if self.core.find(endpoint).is_ok() {
                        handler(self, Event::Ended { endpoint, error });
                    }
                }
            }
        }
        count
    }
}
