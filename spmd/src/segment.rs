//! Segments, and one-sided access to them.

use std::fmt;
use std::sync::atomic::{Ordering, fence};
use std::sync::{Arc, OnceLock};

use ucp::{Access, Atomic, Buffer, Endpoint, ErrorKind, Operations, Region, RemoteKey, Request, Span, View, ViewMut};
use zerocopy::IntoBytes;

use crate::error::require;
use crate::runtime::{Peers, Purpose, Runtime, State, Ticket};
use crate::{Data, Error, Event, Implicit, Plain, Release, Result, Team, op};

/// The size of a page. A segment is a whole number of them.
pub fn page_size() -> usize {
    rustix::param::page_size()
}

/// The longest source that is copied rather than waited for.
const SHORT: usize = 256;

/// Every rank's segment.
pub(crate) struct Directory {
    region: Region,
    entries: Vec<Entry>,
}

struct Entry {
    len: usize,
    packed: Vec<u8>,
    /// Unpacked on first use, since that connects.
    key: OnceLock<RemoteKey>,
}

impl Directory {
    /// Collective. A failure on any rank is one on all.
    pub fn gather(team: &Team, len: usize) -> Result<Directory> {
        let allocate = || {
            require!(
                len != 0 && len.is_multiple_of(page_size()),
                "{len} bytes on rank {} are not a whole number of pages",
                team.rank()
            );
            Ok(team.runtime().context.allocate(len, Access::all())?)
        };
        let region = allocate();
        let mut packed = region.as_ref().map_or(Vec::new(), Region::pack_key);
        let sizes = team.start_allgather(vec![[len, packed.len()]])?.wait()?;
        let region = region?;
        if let Some(rank) = sizes.iter().position(|&[_, key]| key == 0) {
            return Err(Error::BadArgument(format!(
                "rank {rank} could not make a segment of {} bytes",
                sizes[rank][0]
            )));
        }
        let longest = sizes.iter().map(|&[_, key]| key).fold(0, op::max);
        packed.resize(longest, 0);
        let keys = team.start_allgather(packed)?.wait()?;
        let entry = |(&[len, key], packed): (&[usize; 2], &[u8])| Entry {
            len,
            packed: packed[..key].to_vec(),
            key: OnceLock::new(),
        };
        Ok(Directory { region, entries: sizes.iter().zip(keys.chunks(longest)).map(entry).collect() })
    }

    fn len_of(&self, rank: usize) -> Result<usize> {
        require!(rank < self.entries.len(), "rank {rank} is not in a job of {}", self.entries.len());
        Ok(self.entries[rank].len)
    }

    pub fn check(&self, rank: usize, offset: usize, len: usize) -> Result<()> {
        let size = self.len_of(rank)?;
        require!(
            offset <= size && len <= size - offset,
            "{len} bytes at {offset} do not lie in the segment of rank {rank}, which has {size}"
        );
        Ok(())
    }

    pub fn key(&self, worker: &mut Operations, peers: &Peers, rank: usize) -> Result<&RemoteKey> {
        let Entry { packed, key, .. } = &self.entries[rank];
        if let Some(key) = key.get() {
            return Ok(key);
        }
        let unpacked =
            worker.unpack_key(peers.endpoints[rank], packed).map_err(|error| peers.blame(Some(rank), error))?;
        Ok(key.get_or_init(|| unpacked))
    }
}

/// A place in a segment, within its bounds.
#[derive(Clone, Copy)]
pub(crate) struct Target<'a> {
    pub endpoint: Endpoint,
    pub key: &'a RemoteKey,
    pub offset: usize,
}

impl<'a> Target<'a> {
    /// The whole segment, if this process maps it. Access then takes no lock.
    fn mapped(self) -> Option<ViewMut<'a>> {
        self.key.is_mapped().then(|| self.key.view().ok())?
    }

    pub fn write_mapped(self, bytes: View<'_>) -> bool {
        let Some(memory) = self.mapped() else { return false };
        memory.part(self.offset, bytes.len()).copy_from(bytes);
        // The put counts as finished, so even a later load must not overtake it.
        fence(Ordering::SeqCst);
        true
    }

    fn read_mapped(self, mut into: ViewMut<'_>) -> bool {
        let Some(memory) = self.mapped() else { return false };
        into.copy_from(memory.into_view().part(self.offset, into.len()));
        // Acquire: pairs with the fence after the put that wrote these bytes.
        fence(Ordering::Acquire);
        true
    }

    pub fn put(self, worker: &mut Operations, source: Buffer) -> Request {
        worker.put(self.endpoint, source, self.key, self.offset as u64)
    }

    fn get(self, worker: &mut Operations, into: Buffer) -> Request {
        worker.get(self.endpoint, into, self.key, self.offset as u64)
    }

    /// Tells whether the worker took the bytes.
    fn try_put(self, worker: &mut Operations, bytes: View<'_>) -> ucp::Result<bool> {
        match worker.try_put(self.endpoint, bytes, self.key, self.offset as u64) {
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TooLarge) => Ok(false),
            sent => sent.map(|()| true),
        }
    }
}

/// The low `width` bytes of a native-endian integer.
fn low_bytes(width: usize) -> Result<std::ops::Range<usize>> {
    require!((1..=8).contains(&width), "a value has 1 to 8 bytes, not {width}");
    Ok(if cfg!(target_endian = "big") { 8 - width..8 } else { 0..width })
}

/// The job's segments: one range of memory per rank, which every rank can reach by offset.
///
/// Each operation comes in three forms: blocking, `start_` with an [`Event`], and `_implicit`,
/// which [`Job::wait_implicit`](crate::Job::wait_implicit) finishes. A finished put is visible to
/// later gets and to the target. Unfinished operations have no order. Nothing needs alignment but
/// atomics.
///
/// ```
/// spmd::Options::new().run_on_threads(2, |job| {
///     let segment = job.attach(spmd::page_size())?;
///     segment.put(1 - job.rank(), 0, &[job.rank() as u8 + 1])?;
///     job.world().barrier()?;
///     let mut byte = [0];
///     segment.local().read(0, &mut byte)?;
///     assert_eq!(byte, [2 - job.rank() as u8]);
///     Ok(())
/// })?;
/// # Ok::<(), spmd::Error>(())
/// ```
#[derive(Clone)]
pub struct Segment {
    pub(crate) runtime: Arc<Runtime>,
    pub(crate) directory: Arc<Directory>,
}

impl Segment {
    /// This rank's own segment. Peers may write it at any time, so it is never a slice.
    pub fn local(&self) -> &Region {
        &self.directory.region
    }

    /// The length of a rank's segment.
    pub fn len_of(&self, rank: usize) -> Result<usize> {
        self.directory.len_of(rank)
    }

    fn target(&self, rank: usize, offset: usize, len: usize) -> Result<Target<'_>> {
        let Segment { runtime, directory } = self;
        runtime.check()?;
        directory.check(rank, offset, len)?;
        let endpoint = runtime.peers.endpoint(rank)?;
        let key = match directory.entries[rank].key.get() {
            Some(key) => key,
            None => runtime.enter(|worker, _| directory.key(worker, &runtime.peers, rank))?,
        };
        Ok(Target { endpoint, key, offset })
    }

    fn event(&self, ticket: Option<Ticket>) -> Event {
        Event::new(&self.runtime, ticket, |_, _| Ok(()))
    }

    /// Starts a put, whose arrival becomes a part of the tally that `arrival` picks. With no
    /// ticket, it has arrived.
    fn begin_put(
        &self,
        rank: usize,
        offset: usize,
        data: Data<'_>,
        release: Release<'_>,
        arrival: fn(&mut State) -> Ticket,
    ) -> Result<Option<Ticket>> {
        let (runtime, target) = (&self.runtime, self.target(rank, offset, data.bytes.len())?);
        let (mut arrived, mut released) = (None, None);
        if !target.write_mapped(data.bytes) {
            let span = data.span.filter(|_| !matches!(release, Release::Now));
            // A short source is copied, so that a burst can leave in one write.
            let owned = span.map(|span| span.clone().into());
            let owned = owned.or_else(|| (data.bytes.len() <= SHORT).then(|| data.bytes.to_vec().into()));
            if owned.is_none() {
                runtime.lend_source(
                    Purpose::Served,
                    rank,
                    data.bytes,
                    |worker, source| [target.put(worker, source)],
                )?;
            }
            arrived = Some(runtime.enter(|worker, state| {
                let ticket = arrival(state);
                if let Some(source) = owned {
                    let tally = match release {
                        Release::Group => state.implicit_tally(Implicit::SOURCE),
                        Release::Event(_) => *released.insert(state.tally()),
                        _ => ticket,
                    };
                    let request = target.put(worker, source);
                    state.track(worker, request, Purpose::Served, Some(rank), Some(tally));
                }
                state.track_arrival(rank, ticket);
                Ok(ticket)
            })?);
        }
        if let Release::Event(event) = release {
            *event = self.event(released);
        }
        Ok(arrived)
    }

    /// Writes `data` at `offset` of a rank's segment, and returns when it is there.
    pub fn put<'a>(&self, rank: usize, offset: usize, data: impl Into<Data<'a>>) -> Result<()> {
        self.start_put(rank, offset, data, Release::Defer)?.wait()
    }

    /// Starts a [`put`](Self::put).
    pub fn start_put<'a>(
        &self,
        rank: usize,
        offset: usize,
        data: impl Into<Data<'a>>,
        release: Release<'_>,
    ) -> Result<Event> {
        if matches!(release, Release::Group) {
            return Err(release.refuse("a put with an event"));
        }
        Ok(self.event(self.begin_put(rank, offset, data.into(), release, State::tally)?))
    }

    /// Starts a [`put`](Self::put) of the kind [`Implicit::PUT`].
    pub fn put_implicit<'a>(
        &self,
        rank: usize,
        offset: usize,
        data: impl Into<Data<'a>>,
        release: Release<'_>,
    ) -> Result<()> {
        if matches!(release, Release::Event(_)) {
            return Err(release.refuse("an implicit put"));
        }
        self.begin_put(rank, offset, data.into(), release, |state| state.implicit_tally(Implicit::PUT)).map(drop)
    }

    /// [`start_put`](Self::start_put) with [`Release::Now`], unless that would have to wait. Then
    /// it does nothing, and gives `None`.
    pub fn try_put<'a>(&self, rank: usize, offset: usize, data: impl Into<Data<'a>>) -> Result<Option<Event>> {
        let bytes = data.into().bytes;
        let target = self.target(rank, offset, bytes.len())?;
        if target.write_mapped(bytes) {
            return Ok(Some(Event::default()));
        }
        let ticket = self.runtime.enter(|worker, state| {
            let taken = target.try_put(worker, bytes).map_err(|error| self.runtime.peers.blame(Some(rank), error))?;
            Ok(taken.then(|| state.tally()).inspect(|&ticket| state.track_arrival(rank, ticket)))
        })?;
        Ok(ticket.map(|ticket| self.event(Some(ticket))))
    }

    /// Fills `into` from `offset` of a rank's segment.
    pub fn get<T: Plain>(&self, rank: usize, offset: usize, into: &mut [T]) -> Result<()> {
        let into = into.as_mut_bytes();
        let target = self.target(rank, offset, into.len())?;
        if !target.read_mapped(into.into()) {
            self.runtime.lend_target(Purpose::Served, Some(rank), into, |worker, into| target.get(worker, into))?;
        }
        Ok(())
    }

    fn begin_get(
        &self,
        rank: usize,
        offset: usize,
        into: &Span,
        tally: fn(&mut State) -> Ticket,
    ) -> Result<Option<Ticket>> {
        let target = self.target(rank, offset, into.len())?;
        if target.read_mapped(into.view()) {
            return Ok(None);
        }
        self.runtime.enter(|worker, state| {
            let (request, ticket) = (target.get(worker, into.clone().into()), tally(state));
            state.track(worker, request, Purpose::Served, Some(rank), Some(ticket));
            Ok(Some(ticket))
        })
    }

    /// A [`get`](Self::get) into a span.
    pub fn get_into(&self, rank: usize, offset: usize, into: &Span) -> Result<()> {
        self.start_get(rank, offset, into)?.wait()
    }

    /// Starts a [`get_into`](Self::get_into). Many operations may share a span.
    pub fn start_get(&self, rank: usize, offset: usize, into: &Span) -> Result<Event> {
        Ok(self.event(self.begin_get(rank, offset, into, State::tally)?))
    }

    /// Starts a [`get_into`](Self::get_into) of the kind [`Implicit::GET`].
    pub fn get_implicit(&self, rank: usize, offset: usize, into: &Span) -> Result<()> {
        self.begin_get(rank, offset, into, |state| state.implicit_tally(Implicit::GET)).map(drop)
    }

    /// Puts the low `width` bytes of `value`, 1 to 8, as a native-endian integer of that width.
    pub fn put_value(&self, rank: usize, offset: usize, value: u64, width: usize) -> Result<()> {
        self.start_put_value(rank, offset, value, width)?.wait()
    }

    /// Starts a [`put_value`](Self::put_value).
    pub fn start_put_value(&self, rank: usize, offset: usize, value: u64, width: usize) -> Result<Event> {
        self.start_put(rank, offset, &value.to_ne_bytes()[low_bytes(width)?], Release::Now)
    }

    /// Starts a [`put_value`](Self::put_value) of the kind [`Implicit::PUT`].
    pub fn put_value_implicit(&self, rank: usize, offset: usize, value: u64, width: usize) -> Result<()> {
        self.put_implicit(rank, offset, &value.to_ne_bytes()[low_bytes(width)?], Release::Now)
    }

    /// Gets a native-endian integer of `width` bytes, 1 to 8, extended with zeros.
    pub fn get_value(&self, rank: usize, offset: usize, width: usize) -> Result<u64> {
        let mut bytes = [0u8; 8];
        self.get(rank, offset, &mut bytes[low_bytes(width)?])?;
        Ok(u64::from_ne_bytes(bytes))
    }

    fn word(&self, rank: usize, offset: usize, atomic: Atomic) -> Result<Target<'_>> {
        require!(offset.is_multiple_of(atomic.size()), "offset {offset} is not aligned to {} bytes", atomic.size());
        self.target(rank, offset, atomic.size())
    }

    /// Applies an atomic operation to an aligned word of a rank's segment, and gives its previous value.
    pub fn atomic(&self, rank: usize, offset: usize, atomic: Atomic) -> Result<u64> {
        self.start_atomic(rank, offset, atomic)?.wait()
    }

    /// Starts an [`atomic`](Self::atomic).
    pub fn start_atomic(&self, rank: usize, offset: usize, atomic: Atomic) -> Result<Event<u64>> {
        let target = self.word(rank, offset, atomic)?;
        if let Some(memory) = target.mapped() {
            return Ok(Event::done(Ok(atomic.apply(memory, offset)?)));
        }
        let fetch = |worker: &mut Operations| [worker.atomic_fetch(target.endpoint, atomic, target.key, offset as u64)];
        let ticket = self.runtime.post(Purpose::Served, Some(rank), fetch)?;
        Ok(Event::new(&self.runtime, Some(ticket), |_, outcome| Ok(outcome.value)))
    }

    /// Starts an [`atomic`](Self::atomic) of the kind [`Implicit::ATOMIC`], which gives no value.
    pub fn atomic_implicit(&self, rank: usize, offset: usize, atomic: Atomic) -> Result<()> {
        let target = self.word(rank, offset, atomic)?;
        if let Some(memory) = target.mapped() {
            return Ok(atomic.apply(memory, offset).map(drop)?);
        }
        self.runtime.enter(|worker, state| {
            let request = worker.atomic_post(target.endpoint, atomic, target.key, offset as u64);
            let ticket = state.implicit_tally(Implicit::ATOMIC);
            state.track(worker, request, Purpose::Served, Some(rank), Some(ticket));
            state.track_arrival(rank, ticket);
            Ok(())
        })
    }
}

impl fmt::Debug for Segment {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Segment({} bytes here)", self.local().len())
    }
}
