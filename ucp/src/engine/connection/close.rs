//! Closing a channel in good order, and deciding that neither side uses one.

use foldhash::HashMap;
use ucs::{Error, ErrorKind, Result};
use uct::Status;

use super::channels::Channels;
use super::path::Interfaces;
use super::peer::Peers;
use super::states::{CloseEvent, CloseStep, Usage};
use crate::Buffer;
use crate::engine::request::{Op, Requests};
use crate::ids::{ChannelId, RequestId};
use crate::wire::{Control, Release};

/// What a close waits for before it flushes.
#[derive(Clone, Copy, PartialEq)]
enum Patience {
    Requests,
    /// The same, but only sends that await their match were left at the last look.
    Waning,
    /// Not for sends that only await their match. The peer is then not told, since they may yet be received.
    Queues,
}

struct Close {
    request: RequestId,
    step: CloseStep,
    patience: Patience,
    /// The transport had no room for the next step, and will wake a sleeper when it has.
    is_blocked: bool,
    /// How many channels this worker had dialled when the endpoint was closed.
    dials: u64,
    /// What its flush covers.
    puts: u64,
    /// The first thing that went wrong.
    result: Result<()>,
}

/// What came of [`Closes::step`].
#[derive(PartialEq)]
pub enum Stepped {
    Blocked,
    Advanced,
    /// The request has finished.
    Closed,
}

/// The graceful closes that are under way.
#[derive(Default)]
pub struct Closes(HashMap<ChannelId, Close>);

/// Tells the peer that we have no more use for a channel.
pub fn release(peers: &mut Peers, channels: &mut Channels, id: ChannelId, dials: u64, is_forced: bool) -> Control {
    let peer = &mut peers[channels[id].peer()];
    let stays = peer.holds() > 0 && peer.sending().is_some_and(|sending| sending != id);
    peer.set_left(!stays);
    channels[id].release_here(if is_forced { Usage::Aborted } else { Usage::Released });
    tracing::debug!("{id:?} is released, {}", if is_forced { "by force" } else { "in good order" });
    Control::Release(Release { is_forced, stays, dials })
}

impl Closes {
    pub fn contains(&self, id: ChannelId) -> bool {
        self.0.contains_key(&id)
    }

    pub(super) fn begin(
        &mut self,
        requests: &mut Requests,
        channels: &mut Channels,
        id: ChannelId,
        dials: u64,
    ) -> RequestId {
        let request = requests.insert(Op::Close(id), Buffer::empty(), 0).id();
        let (step, patience) = (CloseStep::Finishing, Patience::Requests);
        self.0.insert(id, Close { request, step, patience, is_blocked: false, dials, puts: 0, result: Ok(()) });
        channels.review(id);
        request
    }

    /// Has a close stop waiting if at two looks in a row it `awaits_only_matches`. Tells whether to look again.
    pub fn review_patience(&mut self, id: ChannelId, awaits_only_matches: bool) -> bool {
        let Some(close) = self.0.get_mut(&id).filter(|close| close.step == CloseStep::Finishing) else { return false };
        close.patience = match (close.patience, awaits_only_matches) {
            (_, false) => Patience::Requests,
            (Patience::Requests, true) => Patience::Waning,
            (_, true) => Patience::Queues,
        };
        close.patience != Patience::Queues
    }

    /// Ends a close because its channel ends, and gives its `dials`. A peer that has left in good order wants nothing more.
    pub fn end(&mut self, requests: &mut Requests, id: ChannelId, error: &Error, lost_puts: bool) -> Option<u64> {
        let close = self.0.remove(&id)?;
        let is_harmless = error.kind() == ErrorKind::PeerClosed && !lost_puts;
        requests.finish(close.request, if is_harmless { close.result } else { Err(error.clone()) });
        Some(close.dials)
    }

    /// Whether a close could take its next step, and whether that has been refused for lack of room.
    pub fn is_due(&self, requests: &Requests, channels: &Channels, id: ChannelId) -> Option<bool> {
        let (close, channel) = (self.0.get(&id)?, &channels[id]);
        let is_quiet = match close.patience {
            Patience::Requests | Patience::Waning => requests.count_on(id) == 0,
            Patience::Queues => channel.queued().next().is_none(),
        };
        (is_quiet && channel.is_up() && !channel.has_control() && !close.step.awaits_transport())
            .then_some(close.is_blocked)
    }

    /// The transport has reported a flush or a drain.
    pub fn on_reported(&mut self, channels: &mut Channels, id: ChannelId, result: Result<()>) {
        // The channel's end follows, and only then is it known whether the peer had left, and what was lost.
        let is_ending =
            matches!(result.as_ref().map_err(Error::kind), Err(ErrorKind::PeerFailed | ErrorKind::PeerClosed));
        if let Some(close) = self.0.get_mut(&id).filter(|_| !is_ending) {
            channels[id].confirm_puts(close.puts, &result);
            (close.step, close.result) = (close.step.after(CloseEvent::Reported), close.result.clone().and(result));
        }
    }

    /// Takes the next step of a close that is due.
    pub fn step(
        &mut self,
        requests: &mut Requests,
        peers: &mut Peers,
        channels: &mut Channels,
        interfaces: &mut Interfaces,
        id: ChannelId,
    ) -> Stepped {
        let Some(close) = self.0.get_mut(&id) else { return Stepped::Blocked };
        let (path, token) = (channels[id].path(), close.request.token());
        // A connection from a listener is this endpoint's alone, so it is simply closed afterwards.
        let must_release = channels[id].usage().0 == Usage::Active && !peers[channels[id].peer()].met_at_listener();
        let status = match close.step {
            CloseStep::Finishing => {
                close.puts = channels[id].puts();
                close.result = close.result.clone().and(channels[id].take_refusal());
                if requests.count_on(id) == 0 {
                    close.patience = Patience::Requests;
                }
                interfaces[path.transport].flush(path.endpoint, token)
            }
            CloseStep::Flushed => {
                if must_release && close.patience == Patience::Requests {
                    let frame = release(peers, channels, id, close.dials, false);
                    channels.notify_now(interfaces, id, frame);
                }
                Ok(Status::InProgress)
            }
            CloseStep::Released => interfaces[path.transport].drain(path.endpoint, token),
            CloseStep::Flushing | CloseStep::Draining => return Stepped::Blocked,
            CloseStep::Done => {
                let Some(Close { request, result, dials, .. }) = self.0.remove(&id) else { return Stepped::Blocked };
                requests.finish(request, result);
                if must_release {
                    let rest = self.begin(requests, channels, id, dials);
                    requests.detach(rest);
                }
                return Stepped::Closed;
            }
        };
        close.is_blocked = status.as_ref().is_err_and(Error::would_block);
        if close.is_blocked {
            return Stepped::Blocked;
        }
        close.step = close.step.after(CloseEvent::Taken);
        tracing::debug!("the close of {id:?} is {:?}", close.step);
        if status != Ok(Status::InProgress) {
            self.on_reported(channels, id, status.map(drop));
        }
        Stepped::Advanced
    }

    pub(super) fn check_invariants(&self, channels: &Channels) {
        assert!(self.0.keys().all(|id| channels.under_review().contains(id)), "a close is not looked after");
    }
}
