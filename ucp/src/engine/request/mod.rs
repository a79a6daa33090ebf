//! Requests: their table, their deadlines, and who is told of their ends. It knows nothing of protocols.

mod list;
mod slot;
mod tokens;

use std::collections::BTreeSet;
use std::mem::{ManuallyDrop, forget, replace, take};
use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use foldhash::HashMap;
use ucs::{Error, Result, error};

pub use self::list::RequestList;
pub use self::slot::{Barrier, Notify, Op, Posting, Slot};
pub use self::tokens::{Filled, Finish, Tokens};
use crate::ids::{ChannelId, RequestId};
use crate::inbox::WorkerInbox;
use crate::request::{HandlePool, RequestHandle};
use crate::table::PerId;
use crate::{Buffer, Outcome, Request};

/// The unfinished requests that use one channel.
#[derive(Default)]
struct Users {
    count: usize,
    list: RequestList,
}

pub struct Requests {
    slots: Vec<Slot>,
    /// Heads the list of free slots, which ends with the one to be added.
    next_id: RequestId,
    users: PerId<ChannelId, Users>,
    deadlines: BTreeSet<(Instant, RequestId)>,
    handles: HandlePool,
    tokens: Tokens,
    /// How many slots hold a waker, and the wakers of those that have finished.
    wakers: usize,
    woken: Vec<Waker>,
    /// Rises whenever some have finished.
    finishes: u64,
    /// What each request that is settling has ended as.
    settling: HashMap<RequestId, Op>,
}

impl Requests {
    pub fn new(inbox: Arc<WorkerInbox>) -> Self {
        let (slots, users, deadlines, tokens, woken, settling) = Default::default();
        let (next_id, handles) = (RequestId(0), HandlePool::new(inbox));
        Self { slots, next_id, users, deadlines, handles, tokens, wakers: 0, woken, finishes: 0, settling }
    }

    /// The id that the next `insert` gives, to be a transport's token before it is known to be needed.
    #[inline]
    pub fn next_id(&self) -> RequestId {
        self.next_id
    }

    #[inline]
    pub fn has_free_slot(&self) -> bool {
        self.next_id.index() < self.slots.len()
    }

    #[cold]
    fn grow(&mut self) {
        self.slots.push(Slot::free(self.slots.len()));
    }

    #[inline(always)]
    pub fn insert(&mut self, op: Op, buffer: Buffer, len: usize) -> &mut Slot {
        // Nothing that owns memory is live across a call, which would put it on the stack for the unwinder.
        let (buffer, index) = (ManuallyDrop::new(buffer), self.next_id.index());
        if !self.has_free_slot() {
            self.grow();
        }
        let slot = &mut self.slots[index];
        (self.next_id, slot.op) = (slot.posting.next, op);
        // A free slot owns nothing, so there is nothing to drop.
        forget(replace(&mut slot.outcome, Outcome::new(Ok(()), ManuallyDrop::into_inner(buffer), len)));
        slot
    }

    /// Makes a request that uses a channel.
    #[inline]
    pub fn begin(&mut self, channel: ChannelId, op: Op, buffer: Buffer, len: usize) -> RequestId {
        let id = self.insert(op, buffer, len).id;
        self.join_channel(id, channel);
        id
    }

    /// Frees a slot that notifies nobody.
    #[inline(always)]
    pub fn remove(&mut self, id: RequestId) -> Outcome {
        let slot = &mut self.slots[id.index()];
        (slot.id, slot.op) = (id.successor(), Op::Free);
        slot.posting.next = replace(&mut self.next_id, slot.id);
        let Outcome { ref mut result, ref mut buffer, len, tag, source, value } = slot.outcome;
        Outcome { result: replace(result, Ok(())), buffer: take(buffer), len, tag, source, value }
    }

    /// The slot of a request that may have been freed since.
    #[inline]
    pub fn get(&mut self, id: RequestId) -> Option<&mut Slot> {
        self.slots.get_mut(id.index()).filter(|slot| slot.id == id)
    }

    /// What a request is doing, unless it has ended.
    pub fn pending(&self, id: RequestId) -> Option<Op> {
        let slot = self.slots.get(id.index()).filter(|slot| slot.id == id && !slot.is_finished())?;
        (!matches!(slot.op, Op::Free | Op::Settling)).then_some(slot.op)
    }

    /// The slot of a request that exists, or `None` for the end of a list, with the queue for its token.
    #[inline]
    pub fn listed(&mut self, id: RequestId) -> Option<(&mut Slot, &mut Tokens)> {
        Some((self.slots.get_mut(id.index())?, &mut self.tokens))
    }

    /// Looks at every slot, so it is for counters and panics.
    pub fn all(&self) -> impl Iterator<Item = &Slot> {
        self.slots.iter().filter(|slot| slot.op != Op::Free)
    }

    #[inline]
    pub fn join_channel(&mut self, id: RequestId, channel: ChannelId) {
        let (slots, users) = (&mut self.slots, self.users.at(channel));
        slots[id.index()].channel = Some(channel);
        if users.count == 0 {
            users.list.clear();
        }
        users.count += 1;
        users.list.push(id, |other| is_user(slots, *other, channel));
    }

    #[inline]
    pub fn leave_channel(&mut self, id: RequestId) {
        if let Some(channel) = self[id].channel.take() {
            self.users.at(channel).count -= 1;
        }
    }

    /// How many unfinished requests use a channel.
    pub fn count_on(&self, channel: ChannelId) -> usize {
        self.users.get(channel).map_or(0, |users| users.count)
    }

    /// Those requests, oldest first. A receive that has lost one message and matched another is there twice.
    pub fn on_channel(&self, channel: ChannelId) -> Vec<RequestId> {
        let listed = self.users.get(channel).into_iter().flat_map(|users| users.list.iter());
        listed.filter(|&id| is_user(&self.slots, id, channel)).collect()
    }

    pub fn forget_channel(&mut self, channel: ChannelId) {
        let users = self.users.take(channel);
        debug_assert_eq!(users.count, 0, "a request outlives its channel");
    }

    /// Ends a request for which no protocol keeps anything, unless it has ended already.
    pub fn finish(&mut self, id: RequestId, result: Result<()>) {
        if self.pending(id).is_some() {
            (self[id].op, self[id].outcome.result) = (Op::Finished, result);
            self.report(id);
        }
    }

    /// [`finish`](Self::finish), made short for each send of a batch. It declines any other request.
    #[inline(always)]
    pub fn finish_awaiting(&mut self, id: RequestId) -> bool {
        let is_awaiting = self.get(id).is_some_and(|slot| slot.op == Op::Awaiting);
        if is_awaiting {
            self.succeed(id);
        }
        is_awaiting
    }

    /// [`finish`](Self::finish), for a request that is known to be unfinished, and whose result is good so far.
    #[inline(always)]
    pub fn succeed(&mut self, id: RequestId) {
        self[id].op = Op::Finished;
        self.report(id);
    }

    /// Tells whoever waits that a request's slot now says that it has finished.
    #[inline]
    pub fn report(&mut self, id: RequestId) {
        self.leave_channel(id);
        if self[id].buffer().staged().is_some() {
            return self.settle(id);
        }
        self.finishes += 1;
        if self[id].is_awaited() {
            self.report_to_waiter(id);
        }
    }

    /// Holds back the end of a request until the device has finished with its buffer. If its result changes to a
    /// failure meanwhile, call this again.
    #[cold]
    pub fn settle(&mut self, id: RequestId) {
        let ended_as = replace(&mut self[id].op, Op::Settling);
        self.settling.entry(id).or_insert(ended_as);
        let Outcome { buffer, result, .. } = &self[id].outcome;
        if let Some((buffer, status)) = buffer.staged().and_then(|job| job.end(Some(id), result)) {
            self.on_settled(id, buffer, status);
        }
    }

    pub fn on_settled(&mut self, id: RequestId, buffer: Buffer, status: Result<()>) {
        self[id].op = self.settling.remove(&id).expect("it is settling");
        let outcome = self[id].outcome();
        (outcome.buffer, outcome.result) = (buffer, status.and(outcome.result.clone()));
        self.report(id);
    }

    pub fn has_settling(&self) -> bool {
        !self.settling.is_empty()
    }

    /// What a request is doing, or what it has ended as if it is settling.
    pub fn op_past_settling(&self, id: RequestId) -> Op {
        if self[id].op == Op::Settling { self.settling[&id] } else { self[id].op }
    }

    /// Has a request that is settling end as one that has taken no message, with `error`.
    pub fn fail_settling(&mut self, id: RequestId, error: Error) {
        self.settling.insert(id, Op::Finished);
        self[id].outcome.result = Err(error);
        self.settle(id);
    }

    #[inline(never)]
    pub fn report_to_waiter(&mut self, id: RequestId) {
        match self[id].take_token() {
            Some(finish) => self.tokens.push(finish),
            None => self.report_with_care(id),
        }
    }

    #[inline(never)]
    fn report_with_care(&mut self, id: RequestId) {
        self.set_deadline(id, None);
        match self.set_notify(id, Notify::Nobody) {
            Notify::Nobody => {}
            Notify::Token(token) => self.tokens.push(Finish::Watched(token)),
            Notify::Raw(token) => self.tokens.push(Finish::Adopted(token, id)),
            Notify::Waker(waker) => self.woken.push(waker),
            Notify::Detached => drop(self.remove(id)),
            Notify::Group(group) => {
                let result = self.remove(id).result;
                self.finish_member(group, result);
            }
        }
    }

    /// Has a group wait for one more request, which gives up its handle.
    pub fn add_member(&mut self, group: RequestId, mut member: Request) {
        if let Op::Group { left } = &mut self[group].op {
            *left += 1;
        }
        match self.test(&mut member) {
            Some(outcome) => self.finish_member(group, outcome.result),
            None => self.redeem(member).into_iter().for_each(|id| drop(self.set_notify(id, Notify::Group(group)))),
        }
    }

    /// A group ends with its last member, and with the first error.
    pub fn finish_member(&mut self, group: RequestId, result: Result<()>) {
        let Some(Slot { op: Op::Group { left }, outcome, .. }) = self.get(group) else { return };
        (*left, outcome.result) = (*left - 1, outcome.result.clone().and(result));
        if *left == 0 {
            let result = outcome.result.clone();
            self.finish(group, result);
        }
    }

    #[inline]
    pub fn set_notify(&mut self, id: RequestId, notify: Notify) -> Notify {
        self.wakers += usize::from(matches!(notify, Notify::Waker(_)));
        let before = replace(&mut self[id].notify, notify);
        self.wakers -= usize::from(matches!(before, Notify::Waker(_)));
        before
    }

    /// Has `waker` called when the request finishes, if it has not.
    pub fn set_waker(&mut self, request: &Request, waker: &Waker) {
        if let Some(id) = self.unfinished(request) {
            self.set_notify(id, Notify::Waker(waker.clone()));
        }
    }

    /// Lets an unfinished request go on with no handle.
    pub fn detach(&mut self, id: RequestId) {
        self.set_notify(id, Notify::Detached);
    }

    #[inline]
    pub fn tokens(&mut self) -> &mut Tokens {
        &mut self.tokens
    }

    pub fn has_tokens(&self) -> bool {
        !self.tokens.is_empty()
    }

    #[inline]
    pub fn note_finished(&mut self) {
        self.finishes += 1;
    }

    /// A number that changes when a request finishes. Many calls besides progress can finish one.
    #[inline]
    pub fn finishes(&self) -> u64 {
        self.finishes
    }

    pub fn has_wakers(&self) -> bool {
        self.wakers > 0
    }

    #[inline]
    pub fn woken(&mut self) -> &mut Vec<Waker> {
        &mut self.woken
    }

    /// Has every request's waker called, though it has not finished.
    pub fn wake_all(&mut self) {
        for slot in self.slots.iter_mut().filter(|slot| matches!(slot.notify, Notify::Waker(_))) {
            if let Notify::Waker(waker) = replace(&mut slot.notify, Notify::Nobody) {
                self.woken.push(waker);
            }
        }
        self.wakers = 0;
    }

    pub fn set_deadline(&mut self, id: RequestId, deadline: Option<Instant>) {
        if let Some(earlier) = replace(&mut self[id].deadline, deadline) {
            self.deadlines.remove(&(earlier, id));
        }
        self.deadlines.extend(deadline.map(|deadline| (deadline, id)));
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|&(deadline, _)| deadline)
    }

    pub fn take_overdue(&mut self, now: Instant) -> Option<RequestId> {
        let &(_, id) = self.deadlines.first().filter(|(deadline, _)| *deadline <= now)?;
        self.set_deadline(id, None);
        Some(id)
    }

    /// The user's handle. A sleeping worker hears of its drop only if it is `urgent`.
    #[inline]
    pub fn handle(&mut self, id: RequestId, urgent: bool) -> RequestHandle {
        self.handles.issue(id, urgent)
    }

    #[inline]
    pub fn issued(&self, handle: &RequestHandle) -> bool {
        self.handles.issued(handle)
    }

    /// Takes back a request's handle, if it has one of ours, so that its drop is not reported.
    #[inline]
    pub fn redeem(&mut self, mut request: Request) -> Option<RequestId> {
        request.redeem(&mut self.handles)
    }

    /// The id of a request of ours that has not finished.
    #[inline(always)]
    pub fn unfinished(&self, request: &Request) -> Option<RequestId> {
        let handle = request.handle()?;
        (self.issued(handle) && !self[handle.id()].is_finished()).then_some(handle.id())
    }

    #[inline(always)]
    pub fn test(&mut self, request: &mut Request) -> Option<Outcome> {
        let Some(handle) = request.handle() else { return Some(request.take_ready().unwrap_or_else(misused)) };
        if !self.issued(handle) {
            return Some(misused());
        }
        if !self[handle.id()].is_finished() {
            return None;
        }
        request.redeem(&mut self.handles).map(|id| self.remove(id))
    }

    /// Gives any request a slot, so that a slow path returns a small value and the fast path beside it can keep
    /// its request in registers.
    pub fn handle_of(&mut self, mut request: Request) -> RequestHandle {
        let outcome = request.take_ready();
        request.into_handle().unwrap_or_else(|| self.finished(outcome.unwrap_or_else(misused)))
    }

    /// Makes a request that has this outcome.
    pub fn finished(&mut self, outcome: Outcome) -> RequestHandle {
        let slot = self.insert(Op::Finished, Buffer::empty(), 0);
        slot.outcome = outcome;
        let id = slot.id;
        self.handle(id, false)
    }

    /// [`finished`](Self::finished), for an outcome whose buffer a device may still be filling.
    pub fn stored(&mut self, outcome: Outcome) -> RequestHandle {
        let handle = self.finished(outcome);
        self.report(handle.id());
        handle
    }

    pub fn check_invariants(&self) {
        for (channel, users) in self.users.iter() {
            let using: Vec<_> = self.all().filter(|slot| slot.channel == Some(channel)).collect();
            assert_eq!(using.len(), users.count, "the requests of {channel:?} are miscounted");
            let listed = foldhash::HashSet::from_iter(users.list.iter());
            assert!(using.iter().all(|slot| !slot.is_finished() && listed.contains(&slot.id)), "{channel:?} lost one");
        }
        let count = |wanted: fn(&Slot) -> bool| self.slots.iter().filter(|slot| wanted(slot)).count();
        assert_eq!(count(|slot| slot.deadline.is_some()), self.deadlines.len(), "a deadline has no request");
        assert_eq!(count(|slot| matches!(slot.notify, Notify::Waker(_))), self.wakers, "wakers are miscounted");
        assert_eq!(count(|slot| (slot.is_finished() || slot.op == Op::Free) && slot.is_awaited()), 0, "unreported");
    }
}

fn is_user(slots: &[Slot], id: RequestId, channel: ChannelId) -> bool {
    slots[id.index()].id == id && slots[id.index()].channel == Some(channel)
}

#[inline(always)]
fn misused() -> Outcome {
    #[cold]
    fn error() -> Error {
        error!(InvalidArgument, "the request's outcome was taken already, or it is another worker's")
    }
    Outcome::new(Err(error()), Buffer::empty(), 0)
}

/// The slot of a request that is known to exist.
impl Index<RequestId> for Requests {
    type Output = Slot;

    #[inline]
    fn index(&self, id: RequestId) -> &Slot {
        &self.slots[id.index()]
    }
}

impl IndexMut<RequestId> for Requests {
    #[inline]
    fn index_mut(&mut self, id: RequestId) -> &mut Slot {
        &mut self.slots[id.index()]
    }
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroU32;
    use std::time::Duration;

    use ucs::ErrorKind;

    use super::*;
    use crate::ids::Id;

    fn requests() -> Requests {
        Requests::new(WorkerInbox::new(false).unwrap())
    }

    #[test]
    fn a_channel_knows_its_unfinished_requests_and_no_others() {
        let (mut requests, [ours, other]) = (requests(), [NonZeroU32::MIN, NonZeroU32::new(2).unwrap()].map(Id::new));
        let ids = [ours, other, ours, ours].map(|channel| requests.begin(channel, Op::Awaiting, Buffer::empty(), 0));
        requests.finish(ids[2], Ok(()));
        assert_eq!((requests.count_on(ours), requests.on_channel(ours)), (2, vec![ids[0], ids[3]]));
        requests.check_invariants();
    }

    #[test]
    fn a_group_ends_with_its_last_member_and_its_first_error() {
        let mut requests = requests();
        let [group, member] =
            [Op::Group { left: 1 }, Op::Awaiting].map(|op| requests.insert(op, Buffer::empty(), 0).id);
        let pending = Request::pending(requests.handle(member, false));
        requests.add_member(group, pending);
        requests.add_member(group, Request::failed(ErrorKind::InvalidKey.into(), Buffer::empty()));
        requests.finish_member(group, Ok(()));
        assert!(requests.pending(group).is_some());
        requests.finish(member, Err(ErrorKind::PeerFailed.into()));
        assert_eq!((requests.pending(group), requests.remove(group).result), (None, Err(ErrorKind::InvalidKey.into())));
    }

    #[test]
    fn only_unfinished_requests_become_overdue() {
        let (mut requests, now) = (requests(), Instant::now());
        let ids = [2, 0, 1].map(|seconds| {
            let id = requests.insert(Op::Awaiting, Buffer::empty(), 0).id;
            requests.set_deadline(id, Some(now + Duration::from_secs(seconds)));
            id
        });
        requests.finish(ids[1], Ok(()));
        let overdue = std::iter::from_fn(|| requests.take_overdue(now + Duration::from_secs(1)));
        assert_eq!(overdue.collect::<Vec<_>>(), [ids[2]]);
    }
}
