//! A worker that goes about its business while its peer misbehaves.

use std::sync::{Arc, Mutex};

use arbitrary::Arbitrary;
use ucp::{
    Access, Atomic, Batch, Buffer, Delivery, Endpoint, ErrorKind, Message, Region, RemoteKey, Request, Selector, Worker,
};

use crate::{Len, context};

#[derive(Arbitrary, Debug)]
pub enum Call {
    Progress,
    Send(u8, Len),
    SendSync(u8, Len),
    Active(u8, Len, bool),
    Receive(Option<u8>, Len, bool),
    ReceiveGrowing,
    Claim,
    Fetch(Len),
    Decline,
    Write(Len),
    Read(Len),
    Put(Len),
    Get(Len),
    Add,
    Fence,
    Flush,
    Cancel(u8),
    Forget(u8),
    Close,
    Watch(u8),
    /// So many short messages, which a receiver takes in runs.
    Burst(u8, u8),
    /// A put or a get of so many blocks, with a notification.
    Batch(bool, u8),
    Refuse,
    Discard(u8),
    Budget(Len),
}

pub struct User {
    pub worker: Worker,
    pub region: Region,
    peer: Option<(Endpoint, RemoteKey)>,
    requests: Vec<Request>,
    held: Arc<Mutex<Vec<Message>>>,
}

/// The length of the regions that [`Call`]s reach.
pub const REGION: usize = 1 << 15;

impl Default for User {
    fn default() -> Self {
        let (mut worker, held) = (context().worker().build().unwrap(), Arc::<Mutex<Vec<Message>>>::default());
        let announced = held.clone();
        worker.set_fallback_am_handler(move |_, mut message| {
            std::hint::black_box((message.header(), message.data()));
            announced.lock().unwrap().extend(message.take_rendezvous());
        });
        let region = context().register(vec![0; REGION], Access::all()).unwrap();
        Self { worker, region, peer: None, requests: Vec::new(), held }
    }
}

impl User {
    pub fn connect(&mut self, address: &ucp::Address, key: &[u8]) {
        let endpoint = self.worker.connect(address).unwrap();
        self.peer = Some((endpoint, self.worker.unpack_key(endpoint, key).unwrap()));
    }

    pub fn call(&mut self, call: &Call) {
        let (worker, (peer, key)) = (&mut self.worker, self.peer.as_ref().unwrap());
        let (peer, bytes) = (*peer, |len: Len| vec![7; len.get()]);
        let chosen = |index: u8| usize::from(index).checked_rem(self.requests.len());
        let request = match *call {
            Call::Progress => {
                _ = worker.progress();
                return;
            }
            Call::Send(tag, len) => worker.tag_send(peer, tag.into(), bytes(len)),
            Call::SendSync(tag, len) => worker.tag_send_sync(peer, tag.into(), bytes(len)),
            Call::Active(header, len, eager) => {
                let delivery = if eager { Delivery::Eager } else { Delivery::Rendezvous };
                worker.am_send_with(peer, 1, &vec![0; header.into()], bytes(len), delivery)
            }
            Call::Receive(tag, len, named) => {
                let selector = tag.map_or(Selector::ANY, |tag| Selector::tag(tag.into()));
                worker.tag_recv(if named { selector.sent_by(peer) } else { selector }, bytes(len))
            }
            Call::ReceiveGrowing => worker.tag_recv(Selector::ANY, Buffer::growing(Vec::new(), 1 << 18)),
            Call::Claim => return self.held.lock().unwrap().extend(worker.tag_claim(Selector::ANY)),
            Call::Fetch(len) => match self.held.lock().unwrap().pop() {
                Some(message) => worker.receive(message, bytes(len)),
                None => return,
            },
            Call::Decline => return drop(self.held.lock().unwrap().pop()),
            Call::Write(len) => worker.stream_send(peer, bytes(len)),
            Call::Read(len) => worker.stream_recv_exact(peer, bytes(len)),
            Call::Put(len) => worker.put(peer, bytes(len), key, 0),
            Call::Get(len) => worker.get(peer, bytes(len), key, 0),
            Call::Add => worker.atomic_fetch(peer, Atomic::add(1u64), key, 0),
            Call::Fence => {
                _ = worker.fence(peer);
                return;
            }
            Call::Flush => worker.flush(peer),
            Call::Cancel(index) => {
                _ = chosen(index).map(|index| worker.cancel(&self.requests[index]));
                return;
            }
            Call::Forget(index) => return drop(chosen(index).map(|index| self.requests.swap_remove(index))),
            Call::Watch(index) => {
                return chosen(index).into_iter().for_each(|index| worker.watch(&self.requests[index], 0));
            }
            Call::Burst(tag, count) => {
                return (0..count).for_each(|_| _ = worker.try_tag_send(peer, tag.into(), &[7; 8]));
            }
            Call::Batch(is_put, count) => {
                let (mut batch, buffer) = (Batch::new(), vec![7; 16 * usize::from(count)]);
                batch.push_strided(0, 0, 16, count.into(), 16, 64).notify(1, b"moved");
                if is_put {
                    worker.put_batch(peer, buffer, key, batch)
                } else {
                    worker.get_batch(peer, buffer, key, batch)
                }
            }
            Call::Refuse => {
                let message = self.held.lock().unwrap().pop();
                return message.into_iter().for_each(|message| worker.refuse(message, ErrorKind::TooLarge));
            }
            Call::Discard(tag) => return worker.tag_discard(Selector::tag(tag.into()).sent_by(peer), None),
            Call::Budget(len) => return worker.set_am_budget(len.get()),
            Call::Close => worker.close(peer),
        };
        self.requests.push(request);
    }

    /// Checks that whatever came, letting go of everything leaves the worker with no request.
    pub fn finish(mut self) {
        self.worker.progress();
        _ = self.worker.abort(self.peer.unwrap().0);
        self.worker.progress();
        self.requests.clear();
        // The handler may be given another message in any round.
        loop {
            self.held.lock().unwrap().clear();
            self.worker.progress();
            if self.held.lock().unwrap().is_empty() {
                break;
            }
        }
        let stats = self.worker.stats();
        assert!(stats.connections > 0 || stats.requests == 0, "{stats:?}");
    }
}
