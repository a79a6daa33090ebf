//! Progress that ends after one frame of the [likely](Likely) channel.
//!
//! It saves more than instructions. A look for a second frame would wait for a cache line that the sender holds.

use uct::raw::{Otherwise, RawOperations};

use super::deliver::{Deliveries, Fills, Taken, charge, deliver_to, foresee_answer, take_frame};
use crate::buffer::RawDestination;
use crate::engine::connection::{Channel, ChannelPath, Interfaces};
use crate::engine::parts::{Likely, Parts};
use crate::engine::recv::{Posted, SpareMessage};
use crate::engine::request::{Filled, Requests};
use crate::matching::Pattern;
use crate::wire::Control;
use crate::{Envelope, wire};

/// Gives a message to the receive at the head of the line.
/// Tells whether it did, or gives `None` if there is no frame to try.
#[inline(always)]
pub fn take_expected<const SHORT: bool>(parts: &mut Parts, interfaces: &mut Interfaces) -> Option<bool> {
    if SHORT && !parts.receives.posted().are_in_line() {
        return parts.shortcut.likely().map(|_| false);
    }
    take_likely::<SHORT>(
        parts,
        interfaces,
        Otherwise::Round,
        #[inline(always)]
        |posted, requests, channel, bytes| {
            let mut one = Deliveries::begin(posted, channel);
            one.deliver::<SHORT>(posted, requests, channel, bytes) && one.end(posted, channel) > 0
        },
    )
}

/// [`take_expected`], for a raw receive. Its end comes to `filled`, and is not queued. Without
/// `SHORT` it also takes a message for the line, if no raw receive waits.
#[inline(always)]
pub fn take_raw<const SHORT: bool>(
    parts: &mut Parts,
    interfaces: &mut Interfaces,
    filled: &mut Option<Filled>,
) -> Option<bool> {
    let posted = parts.receives.posted();
    if SHORT && posted.has_hashed() {
        return Some(false);
    }
    if !SHORT && posted.listed().is_empty() {
        return take_expected::<false>(parts, interfaces);
    }
    let otherwise = if posted.listed().len() > 1 { Otherwise::Run } else { Otherwise::Round };
    take_likely::<SHORT>(
        parts,
        interfaces,
        otherwise,
        #[inline(always)]
        |posted, requests, channel, bytes| {
            // It must not overtake the ends that are queued.
            let report = |it| !requests.has_tokens() && filled.replace(it).is_none();
            let mut one = Fills::begin(posted, channel);
            let is_filled = one.fill::<SHORT>(bytes, report);
            if is_filled {
                charge(channel, one.end());
                posted.skip(1);
            }
            is_filled
        },
    )
}

/// Offers the likely channel's next frame to `deliver`, if that is a tagged message.
#[inline(always)]
fn take_likely<const SHORT: bool>(
    parts: &mut Parts,
    interfaces: &mut Interfaces,
    otherwise: Otherwise,
    deliver: impl FnOnce(&mut Posted, &mut Requests, &mut Channel, &[u8]) -> bool,
) -> Option<bool> {
    let Parts { receives, requests, net, shortcut, inbox, .. } = parts;
    let (Likely::Expected, ChannelPath { channel: id, path }) = shortcut.likely()? else { return None };
    let channel = net.channels.get_mut(id)?;
    if channel.counts_arrivals() || inbox.wants_attention() {
        return None;
    }
    let interface = interfaces.get_mut(path.transport)?;
    // SAFETY: a handler of an interface's progress does not get `Interfaces`, so none is running.
    let is_taken = unsafe {
        interface.take_from_ring::<SHORT>(
            path.endpoint,
            otherwise,
            #[inline(always)]
            |frame, bytes| frame == wire::TAG && deliver(receives.posted(), requests, channel, bytes),
        )
    }?;
    if is_taken {
        shortcut.note_use();
        requests.note_finished();
    } else if !SHORT {
        shortcut.expect(None);
    }
    Some(is_taken)
}

/// Copies the likely channel's next message for a receive that is about to be posted, if no other receive or message
/// comes before those two.
#[inline(always)]
pub fn receive_from_ring<const SHORT: bool>(
    parts: &mut Parts,
    interfaces: &mut Interfaces,
    pattern: Pattern,
    to: RawDestination,
) -> Option<Envelope> {
    if !parts.receives.is_empty() || parts.inbox.has_abandoned() {
        return None;
    }
    let mut envelope = None;
    take_likely::<SHORT>(
        parts,
        interfaces,
        Otherwise::Nothing,
        #[inline(always)]
        |_, _, channel, bytes| {
            envelope = deliver_to(channel, pattern, to, bytes);
            envelope.is_some()
        },
    );
    envelope
}

/// Copies an active message into `spare`, past the mailbox. Tells whether it did, or gives `None` if there is no frame to
/// try.
#[inline(always)]
pub fn take_active<const SHORT: bool>(
    parts: &mut Parts,
    interfaces: &mut Interfaces,
    spare: &mut SpareMessage,
) -> Option<bool> {
    let Parts { receives, requests, net, shortcut, inbox, .. } = parts;
    let (Likely::Active, ChannelPath { channel, path }) = shortcut.likely()? else { return None };
    let channel = net.channels.get_mut(channel).filter(|channel| !channel.counts_arrivals())?;
    // It must not overtake what is queued.
    if receives.active_messages() > 0 || requests.has_tokens() || inbox.wants_attention() {
        return None;
    }
    // SAFETY: as in `take_likely`.
    let is_taken = unsafe {
        interfaces.get_mut(path.transport)?.take_from_ring::<SHORT>(
            path.endpoint,
            Otherwise::Round,
            #[inline(always)]
            |frame, bytes| {
                let (wire::AM, Some((word, rest))) = (frame, wire::split_word(bytes)) else { return false };
                let Some(len) = receives.mailbox().copy_into::<SHORT>(spare, channel.source(), word, rest) else {
                    return false;
                };
                channel.counts().received().add(len);
                true
            },
        )
    }?;
    if is_taken {
        shortcut.note_use();
    }
    Some(is_taken)
}

/// The first try has had the frame's cache lines fetched.
#[inline(never)]
fn take_longer_other(parts: &mut Parts, interfaces: &mut Interfaces) -> bool {
    take_other::<false>(parts, interfaces)
}

/// Answers the synchronous message at the head of a ring and then takes it, so that its sender goes on during the copy.
#[inline(never)]
fn answer_and_take(parts: &mut Parts, interfaces: &mut Interfaces, at: ChannelPath, answer: Control) {
    let is_answered = parts.net.channels.try_notify(interfaces, at.channel, answer);
    // SAFETY: as in `take_likely`.
    let is_taken = unsafe {
        interfaces[at.path.transport].take_from_ring::<false>(at.path.endpoint, Otherwise::Round, |frame, bytes| {
            take_frame(parts, at.channel, frame, bytes).is_some()
        })
    };
    if is_taken == Some(true) && !is_answered {
        parts.net.channels.notify_now(interfaces, at.channel, answer);
    }
    parts.shortcut.note_use();
}

/// Tells whether the user has messages to take that make a round needless.
#[inline(always)]
fn leave_to_backlog(parts: &mut Parts) -> bool {
    let is_needless = parts.receives.is_backlog_shrinking(&parts.requests);
    if is_needless {
        parts.shortcut.note_use();
    }
    is_needless
}

/// Takes a frame of any other kind, and tells whether it did, or whether that can wait. It may leave work for the rest of a round. With `SHORT` it
/// tries a longer frame out of line.
#[inline(always)]
pub fn take_other<const SHORT: bool>(parts: &mut Parts, interfaces: &mut Interfaces) -> bool {
    // The rest of a round reviews channels, and takes all of them to have been read.
    let likely = parts.shortcut.likely().filter(|_| parts.net.channels.under_review().is_empty());
    let Some((Likely::Active | Likely::Other, at @ ChannelPath { channel: id, path })) = likely else {
        return matches!(likely, Some((Likely::Backlog, _))) && leave_to_backlog(parts);
    };
    if parts.net.channels.get(id).is_none_or(Channel::counts_arrivals) {
        return false;
    }
    let (mut taken, mut answer) = (None, None);
    // SAFETY: as in `take_likely`.
    let is_taken = unsafe {
        interfaces[path.transport].take_from_ring::<SHORT>(
            path.endpoint,
            Otherwise::Round,
            #[inline(always)]
            |frame, bytes| {
                answer = if SHORT { None } else { foresee_answer(parts, id, frame, bytes) };
                if answer.is_none() {
                    taken = take_frame(parts, id, frame, bytes);
                }
                taken.is_some()
            },
        )
    };
    if let Some(answer) = answer {
        answer_and_take(parts, interfaces, at, answer);
        return true;
    }
    match taken {
        Some(Taken::Expected) => parts.shortcut.revise(Likely::Expected),
        Some(Taken::Synchronous(answer)) => parts.net.channels.notify_now(interfaces, id, answer),
        Some(Taken::Active) => parts.shortcut.revise(Likely::Active),
        Some(Taken::Other) => parts.shortcut.revise(Likely::Other),
        None if is_taken.is_none() => return false,
        None if SHORT => return take_longer_other(parts, interfaces),
        None => parts.shortcut.expect(None),
    }
    taken.inspect(|_| parts.shortcut.note_use()).is_some()
}
