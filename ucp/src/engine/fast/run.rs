//! A *run* is the frames that wait in one ring, which are taken in one loop.

use uct::raw::{Intake, Run};

use super::deliver::{Deliveries, Fills, Taken, charge, take_frame};
use crate::engine::connection::{ChannelPath, Path, cost};
use crate::engine::parts::{Likely, Parts};
use crate::engine::request::Finish;
use crate::ids::TransportId;
use crate::matching::Label;
use crate::{Traffic, wire};

/// Synchronous messages and their answers come a few at a time, where a stream of them fills a run.
const FEW: usize = 8;

/// Takes the whole messages at the head of a ring. Any that needs more care is left to become an event.
#[inline(always)]
pub fn on_run(parts: &mut Parts, transport: TransportId, endpoint: uct::Endpoint, mut run: Run<'_>) {
    let Some(channel) = parts.net.channel_at(transport, endpoint) else { return };
    let at = &ChannelPath { channel, path: Path { transport, endpoint } };
    parts.shortcut.expect(None);
    let took_any = match run.first() {
        (wire::TAG, is_short) if !parts.receives.posted().listed().is_empty() => {
            match is_short && !parts.receives.posted().has_hashed() {
                true => deliver_raw::<true>(parts, at, &mut run),
                false => deliver_raw::<false>(parts, at, &mut run),
            }
        }
        (wire::TAG, _) if !parts.receives.posted().has_line() => false,
        (wire::TAG, true) if parts.receives.posted().are_in_line() => deliver_expected::<true>(parts, at, &mut run),
        (wire::TAG, _) => deliver_expected::<false>(parts, at, &mut run),
        (wire::AM, true) => queue_short_messages(parts, at, &mut run),
        (wire::AM, false) => false,
        (wire::STREAM | wire::START | wire::MATCHED, _) => return take_singly(parts, at, &mut run),
        _ => return,
    };
    if !took_any {
        take_mixed(parts, at, &mut run);
    }
}

/// Gives messages to the receives at the head of the line, for as long as that needs no care. Tells whether it gave any.
#[inline(never)]
fn deliver_expected<const SHORT: bool>(parts: &mut Parts, at: &ChannelPath, run: &mut Run<'_>) -> bool {
    let Parts { receives, requests, net, shortcut, .. } = parts;
    let Some(channel) = net.channels.get_mut(at.channel).filter(|channel| !channel.counts_arrivals()) else {
        return false;
    };
    let posted = receives.posted();
    let mut all = Deliveries::begin(posted, channel);
    run.take_all_of::<SHORT>(
        wire::TAG,
        #[inline(always)]
        |bytes: &[u8]| match all.deliver::<SHORT>(posted, requests, channel, bytes) {
            true if !all.has_receives() => Intake::Last,
            is_delivered => is_delivered.into(),
        },
    );
    let count = all.end(posted, channel);
    shortcut.expect((count == 1).then_some((Likely::Expected, *at)));
    if count > 0 {
        requests.note_finished();
    }
    count > 0
}

/// [`deliver_expected`], for raw receives.
#[inline(never)]
fn deliver_raw<const SHORT: bool>(parts: &mut Parts, at: &ChannelPath, run: &mut Run<'_>) -> bool {
    let Parts { receives, requests, net, shortcut, .. } = parts;
    let Some(channel) = net.channels.get_mut(at.channel).filter(|channel| !channel.counts_arrivals()) else {
        return false;
    };
    let (mut all, tokens) = (Fills::begin(receives.posted(), channel), requests.tokens());
    run.take_all_of::<SHORT>(
        wire::TAG,
        #[inline(always)]
        |bytes: &[u8]| match all.fill::<SHORT>(bytes, |filled| tokens.try_push(Finish::Filled(filled))) {
            true if !all.has_receives() => Intake::Last,
            is_filled => is_filled.into(),
        },
    );
    let received = all.end();
    receives.posted().skip(received.count as usize);
    charge(channel, received);
    if received.count == 1 {
        shortcut.expect(Some((Likely::Expected, *at)));
        shortcut.note_lone_fill(at.channel, channel.frames_sent());
    }
    if received.count > 0 {
        requests.note_finished();
    }
    received.count > 0
}

/// Queues short active messages, for as long as that needs no call. Tells whether it queued any.
#[inline(never)]
fn queue_short_messages(parts: &mut Parts, at: &ChannelPath, run: &mut Run<'_>) -> bool {
    let Some(channel) = parts.net.channels.get_mut(at.channel).filter(|channel| !channel.counts_arrivals()) else {
        return false;
    };
    let (mut filler, mut bytes) = (parts.receives.mailbox().filler(), 0);
    run.take_all_of::<true>(
        wire::AM,
        #[inline(always)]
        |frame| {
            let Some((word, rest)) = wire::split_word(frame) else { return Intake::Declined };
            filler.add(channel.source(), word, rest).map(|len| bytes += len as u64).is_some().into()
        },
    );
    let count = filler.end() as u64;
    channel.counts().received().merge(Traffic { count, bytes });
    parts.shortcut.expect((count == 1).then_some((Likely::Active, *at)));
    count > 0
}

#[inline(never)]
fn take_singly(parts: &mut Parts, at: &ChannelPath, run: &mut Run<'_>) {
    let mut count = 0;
    if parts.net.channels.get(at.channel).is_some_and(|channel| !channel.counts_arrivals()) {
        run.take_while(|frame, bytes| {
            let taken = take_frame(parts, at.channel, frame, bytes);
            if let Some(Taken::Synchronous(answer)) = taken {
                parts.net.channels.notify(at.channel, answer);
            }
            taken.inspect(|_| count += 1).is_some().into()
        });
    }
    parts.shortcut.expect(matches!(count, 1..=FEW).then_some((Likely::Other, *at)));
}

#[inline(never)]
fn take_mixed(parts: &mut Parts, at: &ChannelPath, run: &mut Run<'_>) {
    let Parts { receives, requests, net, .. } = parts;
    let Some(channel) = net.channels.get_mut(at.channel).filter(|channel| !channel.counts_arrivals()) else { return };
    let (source, source_id, allowance) = (channel.source(), channel.source_id(), channel.credit().allowance());
    let (mut spent, mut received, quota) =
        (0, Traffic::default(), receives.quota(requests, at.channel).unwrap_or(u64::MAX));
    run.take_while(
        #[inline(always)]
        |frame, bytes| {
            let Some((key, rest)) = wire::split_word(bytes) else { return Intake::Declined };
            if frame == wire::TAG && spent + cost(rest.len()) <= allowance {
                spent += cost(rest.len());
                received.add(rest.len());
                let is_matched = receives.on_tagged(requests, net, source, Label { tag: key, source: source_id }, rest);
                let is_last =
                    if is_matched { receives.posted().is_empty() } else { receives.ends_turn(requests, rest.len()) };
                return if is_last || received.count >= quota { Intake::Last } else { Intake::Taken };
            }
            let added = (frame == wire::AM).then(|| receives.mailbox().add_copy(source, key, rest)).flatten();
            added.map(|len| received.add(len)).is_some().into()
        },
    );
    let channel = &mut net.channels[at.channel];
    channel.credit().charge_allowed(spent);
    channel.counts().received().merge(received);
    let likely = match (received.count, spent) {
        _ if received.count >= quota => Some(Likely::Backlog),
        (1, 0) => Some(Likely::Active),
        (1, _) => Some(Likely::Other),
        _ => None,
    };
    parts.shortcut.expect(likely.map(|likely| (likely, *at)));
}
