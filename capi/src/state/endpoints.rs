//! `ucp_ep_h`, and a worker's table of them.
//!
//! The engine has one endpoint for each peer, and each C endpoint is one hold on it, with streams of its own.

use std::cell::{Cell, OnceCell};
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ffi::CString;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use ucp::EndpointInfo;
use ucp::raw::{CachedEndpoint, RawOperations};

use crate::abi::*;
use crate::convert::{from_handle, into_handle, name};

/// How many endpoints a worker keeps after their end, for the sake of handlers that were given them.
const RETIRED: usize = 4096;

/// Who may hold the pointer, and so when it can be freed.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Role {
    /// The client made it, and will close it.
    Own,
    /// The same, but a handler was given it for replies, and cannot know when it is closed.
    OwnAndReply,
    /// Made for a handler's reply, so the client need not close it.
    Reply,
    /// The same, after its peer's end. It gives errors, and has no hold on the engine.
    Departed,
    /// It reaches its peer for as long as another endpoint does, and gives errors from then on.
    Closed,
}

/// The numbers of the engine's streams that an endpoint uses.
#[derive(Clone, Copy, Default)]
pub(crate) struct Streams {
    pub read: u64,
    pub written: u64,
}

pub(crate) struct Endpoint {
    worker: Opaque,
    cached: CachedEndpoint,
    /// Also the error handler's argument: the two share a place in UCX.
    user_data: Cell<Opaque>,
    handler: Cell<Option<ErrorCallback>>,
    name: Cell<Option<Name>>,
    /// Where a client dialled, or where a server was dialled from.
    remote: Option<SocketAddr>,
    /// `None` unless it was made from an address, for a context with streams. It then has the first both ways.
    streams: Option<Streams>,
    role: Cell<Role>,
    /// Its index in [`Peer::own`].
    position: Cell<usize>,
    /// Its key in [`Endpoints::failed`], from when its error handler became due; zero until then.
    failure: Cell<u64>,
    /// One more than [`Endpoint::direct_below`], or zero until that is known.
    direct_limit: AtomicUsize,
    is_to_self: AtomicBool,
    /// The transport's name and the device's, which C borrows.
    names: OnceCell<[CString; 2]>,
}

impl Endpoint {
    #[inline]
    pub(crate) fn worker_handle(&self) -> Opaque {
        self.worker
    }

    #[inline]
    pub(crate) fn id(&self) -> ucp::Endpoint {
        self.cached.endpoint()
    }

    /// What the engine's short sends take. The worker has to be locked.
    #[inline]
    pub(crate) fn cached(&self) -> &CachedEndpoint {
        &self.cached
    }

    pub(crate) fn name(&self) -> Name {
        self.name.get().unwrap_or_else(|| name(&format!("{self:p}")))
    }

    pub(crate) fn set_name(&self, text: &str) {
        self.name.set(Some(name(text)));
    }

    pub(crate) fn remote_socket(&self) -> Option<SocketAddr> {
        self.remote
    }

    pub(crate) fn streams(&self) -> Option<Streams> {
        self.streams
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.role.get() == Role::Closed
    }

    pub(crate) fn user_data(&self) -> Opaque {
        self.user_data.get()
    }

    pub(crate) fn set_user_data(&self, user_data: Opaque) {
        self.user_data.set(user_data);
    }

    pub(crate) fn error_handler(&self) -> Option<ErrorCallback> {
        self.handler.get()
    }

    pub(crate) fn set_error_handler(&self, handler: Option<ErrorCallback>) {
        self.handler.set(handler);
    }

    /// The names last as long as the endpoint.
    pub(crate) fn transport_entry(&self, info: &EndpointInfo) -> ucp_transport_entry_t {
        let names = [info.transport.to_string(), info.devices.join(",")];
        let [transport, device] = self.names.get_or_init(|| names.map(|name| CString::new(name).unwrap_or_default()));
        ucp_transport_entry_t { transport_name: transport.as_ptr(), device_name: device.as_ptr() }
    }

    /// Messages below this size are first offered to the engine without a request.
    #[inline]
    pub(crate) fn direct_below(&self) -> usize {
        // Relaxed: only a hint, since the engine checks each message itself.
        self.direct_limit.load(Ordering::Relaxed).saturating_sub(1)
    }

    #[inline]
    pub(crate) fn is_to_self(&self) -> bool {
        // Relaxed, here and below: as above.
        self.is_to_self.load(Ordering::Relaxed)
    }

    pub(crate) fn set_to_self(&self, is_to_self: bool) {
        self.is_to_self.store(is_to_self, Ordering::Relaxed);
    }

    /// False while a send that finished at once would not have left this process, since its connection is being made.
    pub(crate) fn may_finish_at_once(&self, engine: &mut ucp::Worker) -> bool {
        engine.is_established(self.id()) != Ok(false)
    }

    #[inline]
    pub(crate) fn learn_direct_limit(&self, engine: &mut ucp::Worker) {
        if self.direct_limit.load(Ordering::Relaxed) == 0
            && self.may_finish_at_once(engine)
            && let Ok(info) = engine.endpoint_info(self.id())
        {
            // On TCP only sends that have a request are coalesced.
            let below = if info.transport == ucp::Transport::Tcp { 0 } else { info.immediate_below };
            self.direct_limit.store(below.saturating_add(1), Ordering::Relaxed);
        }
    }
}

/// The open C endpoints that lead to one peer.
#[derive(Default)]
struct Peer {
    own: Vec<*mut Endpoint>,
    reply: Option<*mut Endpoint>,
}

impl Peer {
    fn endpoints(&self) -> impl Iterator<Item = *mut Endpoint> {
        self.own.iter().copied().chain(self.reply)
    }
}

/// A worker's C endpoints, which it owns.
#[derive(Default)]
pub(crate) struct Endpoints {
    open: HashMap<ucp::Endpoint, Peer>,
    /// Those that have ended but that a handler may still hold, oldest first.
    retired: VecDeque<*mut Endpoint>,
    /// Those of them that were made for replies, since more of a departed peer's messages may be waiting.
    departed: HashMap<ucp::Endpoint, *mut Endpoint>,
    /// Those whose error handlers are due, in the order of their failures.
    failed: BTreeMap<u64, (*mut Endpoint, Status)>,
    failures: u64,
    /// How many endpoints with streams have been made to each worker's id.
    made: HashMap<u64, u64>,
    /// The open ones of those, by the stream that they read.
    readers: HashMap<(ucp::Endpoint, u64), *mut Endpoint>,
    /// The first failure of an operation to each peer that no request has reported.
    unreported: HashMap<ucp::Endpoint, Status>,
}

fn allocate(
    worker: Opaque,
    id: ucp::Endpoint,
    remote: Option<SocketAddr>,
    streams: Option<Streams>,
    role: Role,
    position: usize,
) -> *mut Endpoint {
    let (user_data, handler, name, failure, direct_limit, is_to_self, names) = Default::default();
    let (role, position) = (role.into(), position.into());
    into_handle(Endpoint {
        worker,
        cached: CachedEndpoint::new(id),
        user_data,
        handler,
        name,
        remote,
        streams,
        role,
        position,
        failure,
        direct_limit,
        is_to_self,
        names,
    })
}

impl Endpoints {
    /// The streams of a new endpoint to a worker. As in UCX, the nth that each of two workers makes to the other
    /// form a pair. A worker's endpoint to itself is its own pair, unless it is `crossed` with the next.
    pub(crate) fn next_streams(&mut self, worker_id: u64, crossed: bool) -> Streams {
        let made = self.made.entry(worker_id).or_default();
        let read = std::mem::replace(made, *made + 1);
        Streams { read, written: read ^ u64::from(crossed) }
    }

    /// Wraps the client's hold on the engine's endpoint.
    pub(crate) fn add(
        &mut self,
        worker: Opaque,
        id: ucp::Endpoint,
        remote: Option<SocketAddr>,
        streams: Option<Streams>,
    ) -> *mut Endpoint {
        let own = &mut self.open.entry(id).or_default().own;
        let endpoint = allocate(worker, id, remote, streams, Role::Own, own.len());
        own.push(endpoint);
        self.readers.extend(streams.map(|streams| ((id, streams.read), endpoint)));
        endpoint
    }

    /// An endpoint to this peer. The client's own come first, since they carry its user data.
    fn find(&self, id: ucp::Endpoint) -> Option<*mut Endpoint> {
        let peer = self.open.get(&id)?;
        peer.own.last().copied().or(peer.reply)
    }

    /// The endpoint that reads a stream.
    pub(crate) fn reader(&self, id: ucp::Endpoint, stream: u64) -> Option<*mut Endpoint> {
        // SAFETY: an open endpoint is live.
        let first = || self.find(id).filter(|&endpoint| stream == 0 && unsafe { (*endpoint).streams.is_none() });
        self.readers.get(&(id, stream)).copied().or_else(first)
    }

    /// The `reply_ep` for a message from `id`.
    pub(crate) fn for_reply(&mut self, worker: Opaque, engine: &mut ucp::Worker, id: ucp::Endpoint) -> *mut Endpoint {
        if let Some(endpoint) = self.find(id) {
            // SAFETY: an open endpoint is live.
            unsafe { &(*endpoint).role }.update(|role| if role == Role::Own { Role::OwnAndReply } else { role });
            return endpoint;
        }
        if let Some(&endpoint) = self.departed.get(&id) {
            return endpoint;
        }
        let endpoint = allocate(worker, id, None, None, Role::Reply, 0);
        self.open.entry(id).or_default().reply = Some(endpoint);
        // The sender may have gone already, and then the engine will not report its end.
        if engine.keep(id).and_then(|()| engine.status(id)).is_err() {
            self.retire_reply(engine, id);
        }
        endpoint
    }

    /// The client has closed an endpoint. True if it had a hold on the engine's, which is now the caller's to give up.
    ///
    /// # Safety
    /// It is one of these, is not closed, and the client does not use it again.
    pub(crate) unsafe fn remove(&mut self, endpoint: *mut Endpoint) -> bool {
        // SAFETY: the caller's promise. Open endpoints are live, and what is freed is on no list.
        unsafe {
            let (id, position) = ((*endpoint).id(), (*endpoint).position.get());
            let role = (*endpoint).role.replace(Role::Closed);
            if role == Role::Departed {
                self.departed.remove(&id);
                return false;
            }
            self.failed.remove(&(*endpoint).failure.get());
            (*endpoint).streams.map(|streams| self.readers.remove(&(id, streams.read)));
            let peer = self.open.get_mut(&id).expect("the endpoint is open");
            if role == Role::Reply {
                peer.reply = None;
            } else {
                peer.own.swap_remove(position);
                peer.own.get(position).inspect(|&&moved| (*moved).position.set(position));
            }
            if peer.endpoints().next().is_none() {
                self.open.remove(&id);
            }
            if role == Role::Own { drop(from_handle(endpoint)) } else { self.retire(endpoint) }
        }
        true
    }

    /// Gives up the endpoint that was made for replies to a peer that has ended. Nobody else would close it.
    fn retire_reply(&mut self, engine: &mut ucp::Worker, id: ucp::Endpoint) {
        let Some(peer) = self.open.get_mut(&id) else { return };
        let Some(endpoint) = peer.reply.take() else { return };
        if peer.own.is_empty() {
            self.open.remove(&id);
            self.unreported.remove(&id);
        }
        _ = engine.abort(id);
        // SAFETY: it was open until now.
        unsafe { (*endpoint).role.set(Role::Departed) };
        self.departed.insert(id, endpoint);
        self.retire(endpoint);
    }

    /// Keeps an endpoint that is no longer open, until it is the oldest of too many.
    fn retire(&mut self, endpoint: *mut Endpoint) {
        if self.retired.len() == RETIRED {
            // SAFETY: it came from `allocate`, and now leaves the only lists that it is on.
            let oldest = self.retired.pop_front().and_then(|oldest| unsafe { from_handle(oldest) });
            oldest
                .filter(|oldest| oldest.role.get() == Role::Departed)
                .map(|oldest| self.departed.remove(&oldest.id()));
        }
        self.retired.push_back(endpoint);
    }

    /// The peer has ended, so its endpoints' error handlers are due. False if one of the client's has none.
    pub(crate) fn note_end(&mut self, engine: &mut ucp::Worker, id: ucp::Endpoint, status: Status) -> bool {
        let mut is_handled = true;
        for endpoint in self.open.get(&id).into_iter().flat_map(Peer::endpoints).collect::<Vec<_>>() {
            // SAFETY: an open endpoint is live.
            unsafe {
                match ((*endpoint).handler.get(), (*endpoint).role.get()) {
                    (Some(_), _) => self.fail(endpoint, status),
                    (None, Role::Reply) => self.retire_reply(engine, id),
                    (None, _) => is_handled = false,
                }
            }
        }
        is_handled
    }

    /// Makes an endpoint's error handler due, unless it has been before.
    ///
    /// # Safety
    /// The endpoint is one of these, and is open.
    pub(crate) unsafe fn fail(&mut self, endpoint: *mut Endpoint, status: Status) {
        // SAFETY: the caller's promise.
        let failure = unsafe { &(*endpoint).failure };
        if failure.get() == 0 {
            self.failures += 1;
            failure.set(self.failures);
            self.failed.insert(self.failures, (endpoint, status));
        }
    }

    #[inline]
    pub(crate) fn has_failed(&self) -> bool {
        !self.failed.is_empty()
    }

    /// An open endpoint whose error handler is due.
    pub(crate) fn next_failed(&mut self) -> Option<(*mut Endpoint, Status)> {
        self.failed.pop_first().map(|(_, failed)| failed)
    }

    pub(crate) fn note_unreported(&mut self, id: ucp::Endpoint, status: Status) {
        if self.open.contains_key(&id) {
            self.unreported.entry(id).or_insert(status);
        }
    }

    /// For one peer, or for all.
    #[inline]
    pub(crate) fn take_unreported(&mut self, id: Option<ucp::Endpoint>) -> Option<Status> {
        if self.unreported.is_empty() { None } else { self.remove_unreported(id) }
    }

    #[cold]
    fn remove_unreported(&mut self, id: Option<ucp::Endpoint>) -> Option<Status> {
        match id {
            Some(id) => self.unreported.remove(&id),
            None => std::mem::take(&mut self.unreported).into_values().min(),
        }
    }
}

impl Drop for Endpoints {
    fn drop(&mut self) {
        for endpoint in self.open.values().flat_map(Peer::endpoints).chain(self.retired.iter().copied()) {
            // SAFETY: each came from `allocate`, is on one list, and its worker is going.
            drop(unsafe { from_handle(endpoint) });
        }
    }
}

#[cfg(test)]
mod tests {
    use std::ptr::null_mut;

    use super::*;

    fn engine_and_peer() -> (ucp::Worker, ucp::Endpoint) {
        let mut settings = ucp::Settings::default();
        settings.set("UCX_TLS", "self").unwrap();
        let mut engine = ucp::Context::new(settings).unwrap().worker().build().unwrap();
        let address = engine.address();
        let id = engine.connect(&address).unwrap();
        (engine, id)
    }

    #[test]
    fn error_handlers_are_due_once_and_only_for_open_endpoints() {
        let ((mut engine, id), mut endpoints) = (engine_and_peer(), Endpoints::default());
        extern "C" fn handler(_: Opaque, _: Opaque, _: Status) {}
        let made = [(); 5].map(|()| endpoints.add(null_mut(), id, None, None));
        // SAFETY: each is live, and is removed once.
        unsafe {
            made.iter().for_each(|&endpoint| (*endpoint).set_error_handler(Some(handler)));
            // The last takes the first one's position.
            assert!(endpoints.remove(made[0]) && endpoints.remove(made[4]));
            assert!(endpoints.note_end(&mut engine, id, UCS_ERR_CONNECTION_RESET));
            assert!(endpoints.remove(made[2]));
        }
        let mut due: Vec<_> = std::iter::from_fn(|| endpoints.next_failed()).map(|(endpoint, _)| endpoint).collect();
        due.sort_by_key(|endpoint| made.iter().position(|other| other == endpoint));
        assert_eq!(due, [made[1], made[3]]);
        endpoints.note_end(&mut engine, id, UCS_ERR_CONNECTION_RESET);
        assert!(!endpoints.has_failed());
    }

    #[test]
    fn messages_that_outlive_their_sender_share_one_retired_endpoint() {
        let ((mut engine, id), mut endpoints) = (engine_and_peer(), Endpoints::default());
        engine.abort(id).unwrap();
        let [first, second] = [(); 2].map(|()| endpoints.for_reply(null_mut(), &mut engine, id));
        assert_eq!(first, second);
        assert_eq!((endpoints.open.len(), endpoints.retired.len()), (0, 1));
        // SAFETY: it is retired, and so still live.
        assert!(!unsafe { endpoints.remove(first) });
    }
}
