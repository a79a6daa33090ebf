//! A receiver's side of back-pressure on active messages: it counts what the program keeps of each peer's.

use std::sync::{Arc, Mutex};

use ucs::lock;

use crate::engine::connection::Connections;
use crate::ids::{ChannelId, PeerId};
use crate::inbox::WorkerInbox;
use crate::limits::RECORD;
use crate::table::PerId;
use crate::wire::Control;

/// What is kept of one peer's messages. Any thread may drop them.
struct Account {
    source_id: u64,
    limit: usize,
    held: Mutex<usize>,
    inbox: Arc<WorkerInbox>,
}

impl Account {
    fn may_resume(&self, held: usize) -> bool {
        held <= self.limit / 2
    }
}

/// One message's part of an account.
pub struct Charge(Arc<Account>, usize);

impl Drop for Charge {
    fn drop(&mut self) {
        let (account, mut held) = (&self.0, lock(&self.0.held));
        let before = *held;
        *held -= self.1;
        drop(held);
        // The bell is the parent's too.
        if account.may_resume(before - self.1) && !account.may_resume(before) && !account.inbox.origin.is_inherited() {
            account.inbox.call_attention();
        }
    }
}

#[derive(Default)]
pub struct Kept {
    limit: Option<usize>,
    accounts: PerId<PeerId, Option<Arc<Account>>>,
    /// The channels that have been told to pause. One may have ended since.
    paused: Vec<(ChannelId, Arc<Account>)>,
}

impl Kept {
    #[inline]
    pub fn limit(&self) -> Option<usize> {
        self.limit
    }

    /// Messages that are kept already stay on their old accounts.
    pub fn set_limit(&mut self, limit: usize) {
        (self.limit, self.accounts) = (Some(limit), PerId::default());
    }

    /// Counts a message of `len` bytes, and has its peer pause if too much is kept.
    pub fn charge(
        &mut self,
        net: &mut Connections,
        inbox: &Arc<WorkerInbox>,
        peer: PeerId,
        len: usize,
    ) -> Option<Charge> {
        let (limit, source_id, cost) = (self.limit?, net.peers[peer].source_id(), len + RECORD);
        let place = self.accounts.at(peer);
        place.take_if(|account| account.source_id != source_id);
        let account =
            place.get_or_insert_with(|| Arc::new(Account { source_id, limit, held: 0.into(), inbox: inbox.clone() }));
        let mut held = lock(&account.held);
        *held += cost;
        if *held > limit {
            for &channel in net.peers[peer].channels() {
                if net.channels[channel].set_peer_paused(true) {
                    net.channels.notify(channel, Control::Pause);
                    self.paused.push((channel, account.clone()));
                }
            }
        }
        Some(Charge(account.clone(), cost))
    }

    /// Lets the peers go on whose messages have been dropped.
    pub fn resume(&mut self, net: &mut Connections) {
        for (id, account) in self.paused.extract_if(.., |(_, account)| account.may_resume(*lock(&account.held))) {
            let channel = net.channels.get_mut(id).filter(|channel| channel.source_id() == account.source_id);
            if channel.is_some_and(|channel| channel.set_peer_paused(false)) {
                net.channels.notify(id, Control::Resume);
            }
        }
    }
}
