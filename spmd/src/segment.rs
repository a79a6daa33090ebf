//! Segments, and one-sided access to them.

use std::fmt;
use std::sync::Arc;

use ucp::{Atomic, Operations, Region, Span};
use zerocopy::IntoBytes;

use crate::data::{Data, Release};
use crate::error::{Result, require};
use crate::event::Event;
use crate::lend;
use crate::op::Plain;
use crate::runtime::{CounterId, Counters, Implicit, Purpose, Runtime, peer_error};
use crate::segment_table::{SegmentTable, Target};

/// The longest source that is copied rather than waited for.
const SHORT: usize = 256;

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
    runtime: Arc<Runtime>,
    segments: Arc<SegmentTable>,
}

impl Segment {
    pub(crate) fn new(runtime: Arc<Runtime>, segments: Arc<SegmentTable>) -> Segment {
        Segment { runtime, segments }
    }

    /// This rank's own segment. Peers may write it at any time, so it is never a slice.
    pub fn local(&self) -> &Region {
        self.segments.local()
    }

    /// The length of a rank's segment.
    pub fn len_of(&self, rank: usize) -> Result<usize> {
        self.segments.len_of(rank)
    }

    fn target(&self, rank: usize, offset: usize, len: usize) -> Result<Target<'_>> {
        self.segments.target(&self.runtime, rank, offset, len)
    }

    fn event(&self, counter: Option<CounterId>) -> Event {
        Event::new(&self.runtime, counter, |_, _| Ok(()))
    }

    /// Starts a put, whose arrival becomes a part of the counter that `arrival` picks. With no
    /// counter, it has arrived.
    fn begin_put(
        &self,
        rank: usize,
        offset: usize,
        data: Data<'_>,
        release: Release<'_>,
        arrival: fn(&mut Counters) -> CounterId,
    ) -> Result<Option<CounterId>> {
        let (runtime, target) = (&self.runtime, self.target(rank, offset, data.bytes().len())?);
        let (mut arrived, mut released) = (None, None);
        if !target.write_mapped(data.bytes()) {
            let span = data.span().filter(|_| !matches!(release, Release::Now));
            // A short source is copied, so that a burst can leave in one write.
            let owned = span.map(|span| span.clone().into());
            let owned = owned.or_else(|| (data.bytes().len() <= SHORT).then(|| data.bytes().to_vec().into()));
            if owned.is_none() {
                lend::source(runtime, Purpose::OneSided, rank, data.bytes(), |worker, source| {
                    [target.put(worker, source)]
                })?;
            }
            arrived = Some(runtime.enter(|worker, state| {
                let counter = arrival(state.counters());
                if let Some(source) = owned {
                    let on_release = match release {
                        Release::Group => state.counters().implicit(Implicit::SOURCE),
                        Release::Event(_) => *released.insert(state.counters().create()),
                        _ => counter,
                    };
                    let request = target.put(worker, source);
                    state.track(worker, request, Purpose::OneSided, Some(rank), on_release);
                }
                state.track_arrival(rank, counter);
                Ok(counter)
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
        Ok(self.event(self.begin_put(rank, offset, data.into(), release, Counters::create)?))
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
        self.begin_put(rank, offset, data.into(), release, |counters| counters.implicit(Implicit::PUT)).map(drop)
    }

    /// [`start_put`](Self::start_put) with [`Release::Now`], unless that would have to wait. Then
    /// it does nothing, and gives `None`.
    pub fn try_put<'a>(&self, rank: usize, offset: usize, data: impl Into<Data<'a>>) -> Result<Option<Event>> {
        let bytes = data.into().bytes();
        let target = self.target(rank, offset, bytes.len())?;
        if target.write_mapped(bytes) {
            return Ok(Some(Event::default()));
        }
        let counter = self.runtime.enter(|worker, state| {
            let taken = target.try_put(worker, bytes).map_err(|error| peer_error(Some(rank), error))?;
            Ok(taken.then(|| state.counters().create()).inspect(|&counter| state.track_arrival(rank, counter)))
        })?;
        Ok(counter.map(|counter| self.event(Some(counter))))
    }

    /// Fills `into` from `offset` of a rank's segment.
    pub fn get<T: Plain>(&self, rank: usize, offset: usize, into: &mut [T]) -> Result<()> {
        let into = into.as_mut_bytes();
        let target = self.target(rank, offset, into.len())?;
        if !target.read_mapped(into.into()) {
            lend::target(&self.runtime, Purpose::OneSided, Some(rank), into, |worker, into| target.get(worker, into))?;
        }
        Ok(())
    }

    fn begin_get(
        &self,
        rank: usize,
        offset: usize,
        into: &Span,
        pick: fn(&mut Counters) -> CounterId,
    ) -> Result<Option<CounterId>> {
        let target = self.target(rank, offset, into.len())?;
        if target.read_mapped(into.view()) {
            return Ok(None);
        }
        self.runtime.enter(|worker, state| {
            let (request, counter) = (target.get(worker, into.clone().into()), pick(state.counters()));
            state.track(worker, request, Purpose::OneSided, Some(rank), counter);
            Ok(Some(counter))
        })
    }

    /// A [`get`](Self::get) into a span.
    pub fn get_into(&self, rank: usize, offset: usize, into: &Span) -> Result<()> {
        self.start_get(rank, offset, into)?.wait()
    }

    /// Starts a [`get_into`](Self::get_into). Many operations may share a span.
    pub fn start_get(&self, rank: usize, offset: usize, into: &Span) -> Result<Event> {
        Ok(self.event(self.begin_get(rank, offset, into, Counters::create)?))
    }

    /// Starts a [`get_into`](Self::get_into) of the kind [`Implicit::GET`].
    pub fn get_implicit(&self, rank: usize, offset: usize, into: &Span) -> Result<()> {
        self.begin_get(rank, offset, into, |counters| counters.implicit(Implicit::GET)).map(drop)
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
        let fetch = |worker: &mut Operations| [target.atomic_fetch(worker, atomic)];
        let counter = self.runtime.post(Purpose::OneSided, Some(rank), fetch)?;
        Ok(Event::new(&self.runtime, Some(counter), |_, outcome| Ok(outcome.value)))
    }

    /// Starts an [`atomic`](Self::atomic) of the kind [`Implicit::ATOMIC`], which gives no value.
    pub fn atomic_implicit(&self, rank: usize, offset: usize, atomic: Atomic) -> Result<()> {
        let target = self.word(rank, offset, atomic)?;
        if let Some(memory) = target.mapped() {
            return Ok(atomic.apply(memory, offset).map(drop)?);
        }
        self.runtime.enter(|worker, state| {
            let request = target.atomic_post(worker, atomic);
            let counter = state.counters().implicit(Implicit::ATOMIC);
            state.track(worker, request, Purpose::OneSided, Some(rank), counter);
            state.track_arrival(rank, counter);
            Ok(())
        })
    }
}

impl fmt::Debug for Segment {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Segment({} bytes here)", self.local().len())
    }
}
