//! Local peers' regions, mapped here. Nothing waits for a peer but [`PeerRegion::wait`].
//!
//! A region that cannot be mapped is reached by messages.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, OnceLock, Weak};
use std::task::Poll;
use std::time::Duration;

use foldhash::HashMap;
use rustix::net::{self, Shutdown, SocketAddrUnix};
use rustix::param::page_size;
use ucs::fork::Origin;
use ucs::{AsyncContext, Interest, ViewMut, lock};

use super::access::Access;
use super::file::{self, Description, Extent, Location, RECORD, Record, Windows};
use super::{sharing, threads, user_file};
use crate::inbox::Inbox;

/// Regions that stay mapped for later keys and offers, beyond those that keys hold.
const KEPT: usize = 256;

/// Gets an item when a file that it waits for has come, or been refused.
pub(crate) type Sleeper = Arc<Inbox<()>>;

/// Where the descriptor of a peer's file comes from.
enum Source {
    /// It is opened again for each new mapping, so that a peer costs no descriptor.
    Proc,
    /// The owner has to send it. The socket is present once it has been asked.
    Awaited(Option<Arc<OwnedFd>>),
    Held(Arc<OwnedFd>),
    Refused,
}

impl Source {
    fn open(&mut self, location: Location) -> io::Result<Arc<OwnedFd>> {
        match self {
            Self::Proc => sharing::open_through_proc(location).map(Arc::new).or_else(|error| {
                tracing::debug!("a peer is asked for its regions, since /proc does not give them: {error}");
                *self = Self::Awaited(None);
                self.open(location)
            }),
            Self::Awaited(_) => Err(io::ErrorKind::WouldBlock.into()),
            Self::Held(file) => Ok(file.clone()),
            Self::Refused => Err(io::Error::other("its owner did not send its file")),
        }
    }
}

struct PeerFile {
    state: Mutex<FileState>,
    answered: Condvar,
}

struct FileState {
    source: Source,
    windows: Windows,
    /// Known once the file has been open.
    stamp: Option<u64>,
    sleepers: Vec<Sleeper>,
}

impl PeerFile {
    fn new(source: Source) -> Arc<Self> {
        let state = FileState { source, windows: Windows::default(), stamp: None, sleepers: Vec::new() };
        Arc::new(Self { state: Mutex::new(state), answered: Condvar::new() })
    }

    /// Maps a region, or fails with `WouldBlock` and tells `sleeper` when to try again.
    fn map(&self, location: Location, token: u64, sleeper: Option<&Sleeper>) -> io::Result<Mapped> {
        let FileState { source, windows, stamp, sleepers } = &mut *lock(&self.state);
        let mut map = || {
            let record = map_record(windows, stamp, location, || source.open(location))?;
            let found = record.read(token).ok_or_else(|| io::Error::other("it has been revoked"))?;
            let len = usize::try_from(found.len).map_err(io::Error::other)?;
            let data = match found.source {
                file::Source::Allocated => windows.map(found.start, len, || source.open(location))?,
                file::Source::Sealed(name) => user_file::map_peers(location.process.get(), name, len)?,
                _ => return Err(io::Error::other("it is not in a file that peers may map")),
            };
            let shares_ids = matches!(source, Source::Proc) && threads::namespaces().is_ok();
            Ok(Mapped { record, data, access: found.access, shares_ids })
        };
        let mapped = map();
        if !matches!(source, Source::Awaited(_)) {
            // `mmap` too gives `EAGAIN`, at the limit on locked memory, and no waiting would cure that.
            return mapped.map_err(io::Error::other);
        }
        if let Some(sleeper) = sleeper
            && !sleepers.iter().any(|known| Arc::ptr_eq(known, sleeper))
        {
            sleepers.push(sleeper.clone());
        }
        mapped
    }

    /// Asks the owner for the file, if that is needed and has not been done.
    fn ask(self: &Arc<Self>, id: u64, owner: &Owner<'_>) {
        let mut state = lock(&self.state);
        let Source::Awaited(asked @ None) = &mut state.source else { return };
        let socket = owner.address.as_ref().ok_or(io::ErrorKind::InvalidInput.into());
        let socket = socket.and_then(|address| sharing::request(address, id)).map(Arc::new);
        *asked = socket.as_ref().ok().cloned();
        drop(state);
        let request = Request(Arc::downgrade(self));
        match socket {
            Ok(socket) => {
                _ = owner.events.add_descriptor(socket.clone(), Interest::Readable, move |events, handler| {
                    let answer = sharing::receive(&socket);
                    if !answer.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
                        request.end(answer);
                        events.remove(handler);
                    }
                })
            }
            Err(error) => request.end(Err(error)),
        }
    }
}

/// Maps a record, if it lies in a page of records.
fn map_record(
    windows: &mut Windows,
    stamp: &mut Option<u64>,
    location: Location,
    open: impl FnOnce() -> io::Result<Arc<OwnedFd>>,
) -> io::Result<Record> {
    let at = (location.record.get() % page_size() as u64) as usize;
    let open = || {
        let (file, mut first) = (open()?, [0; 8]);
        rustix::io::pread(&file, &mut first, 0)?;
        *stamp = Some(u64::from_ne_bytes(first));
        Ok(file)
    };
    let page = windows.map(location.record.get() - at as u64, page_size(), open)?;
    // Relaxed: it was written before any key led here.
    let found = page.view().word64(0).ok().map(|word| word.load(Ordering::Relaxed));
    if found != *stamp || at == 0 || !at.is_multiple_of(RECORD) {
        return Err(io::Error::other("the key does not lead to a record"));
    }
    Record::new(page.part(at, RECORD))
}

impl Drop for FileState {
    fn drop(&mut self) {
        // This ends the handler, which would otherwise wait for as long as the owner is stopped.
        if let Source::Awaited(Some(socket)) = &self.source {
            _ = net::shutdown(socket, Shutdown::Both);
        }
    }
}

/// A request for a file. If it is dropped unanswered, as when the async thread ends, that counts as a refusal.
struct Request(Weak<PeerFile>);

impl Request {
    fn end(&self, answer: io::Result<OwnedFd>) {
        let Some(file) = self.0.upgrade() else { return };
        let mut state = lock(&file.state);
        if matches!(state.source, Source::Awaited(_)) {
            let answer = answer.inspect_err(|error| tracing::info!("a peer did not send its regions' file: {error}"));
            state.source = answer.map_or(Source::Refused, |file| Source::Held(Arc::new(file)));
            state.sleepers.drain(..).for_each(|sleeper| sleeper.post(()));
            file.answered.notify_all();
        }
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        self.end(Err(io::ErrorKind::Interrupted.into()));
    }
}

/// A peer's region in this process's memory.
pub(crate) struct Mapped {
    record: Record,
    data: Extent,
    access: Access,
    /// Whether the owner knows this process by the same id.
    shares_ids: bool,
}

impl Mapped {
    /// Exactly the region's bytes.
    pub fn view(&self) -> ViewMut<'_> {
        self.data.view()
    }

    pub(super) fn access(&self) -> Access {
        self.access
    }

    /// The word that holds the region's token until it is revoked.
    pub(super) fn token(&self) -> &AtomicU64 {
        self.record.token()
    }
}

/// A peer's region, which is mapped, cannot be, or waits for its file.
pub(crate) struct PeerRegion {
    file: Arc<PeerFile>,
    location: Location,
    token: u64,
    outcome: OnceLock<Option<Mapped>>,
}

impl PeerRegion {
    /// Maps it if its file has come. A result that is ready never changes.
    pub fn poll(&self, sleeper: Option<&Sleeper>) -> Poll<Option<&Mapped>> {
        if let Some(outcome) = self.outcome.get() {
            return Poll::Ready(outcome.as_ref());
        }
        let mapped = match self.file.map(self.location, self.token, sleeper) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Poll::Pending,
            mapped => mapped.inspect_err(|error| tracing::info!("a peer's region is not mapped: {error}")),
        };
        Poll::Ready(self.outcome.get_or_init(|| mapped.ok()).as_ref())
    }

    /// Waits until [`poll`](Self::poll) is ready, or the time is up.
    fn wait(&self, timeout: Duration) {
        if self.outcome.get().is_none() {
            let is_awaited = |state: &mut FileState| matches!(state.source, Source::Awaited(_));
            drop(self.file.answered.wait_timeout_while(lock(&self.file.state), timeout, is_awaited));
        }
    }

    /// Whether it has been revoked, or could not be mapped.
    pub(super) fn is_useless(&self) -> bool {
        // Relaxed: only decides what a cache keeps.
        let is_live = |mapped: &Mapped| mapped.token().load(Ordering::Relaxed) == self.token;
        self.outcome.get().is_some_and(|outcome| !outcome.as_ref().is_some_and(is_live))
    }
}

/// A key's use of a region, which its owner can see from the first [`map`](Self::map) until the drop.
pub(super) struct Hold {
    region: Arc<PeerRegion>,
    counted: OnceLock<Origin>,
}

impl Hold {
    pub fn new(region: Arc<PeerRegion>) -> Arc<Self> {
        Arc::new(Self { region, counted: OnceLock::new() })
    }

    /// As [`PeerRegion::poll`].
    pub fn map(&self, sleeper: Option<&Sleeper>) -> Poll<Option<&Mapped>> {
        let count = |mapped: &&Mapped| {
            self.counted.get_or_init(|| {
                mapped.record.holders().add(self.region.token, std::process::id(), mapped.shares_ids);
                Origin::here()
            });
        };
        self.region.poll(sleeper).map(|mapped| mapped.inspect(count))
    }

    pub fn wait(&self, timeout: Duration) {
        self.region.wait(timeout);
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if self.counted.get().is_some_and(|origin| !origin.is_inherited())
            && let Poll::Ready(Some(mapped)) = self.region.poll(None)
        {
            mapped.record.holders().remove(self.region.token);
        }
    }
}

/// The domain that owns a region, and how to reach it.
pub(super) struct Owner<'a> {
    pub id: u64,
    /// The region's file, if the domain is our own.
    pub file: Option<Arc<OwnedFd>>,
    pub address: Option<SocketAddrUnix>,
    /// Ours, to receive the answer.
    pub events: &'a AsyncContext,
}

/// What a domain knows of its peers' memory.
#[derive(Default)]
pub(super) struct Peers(Mutex<Cache>);

#[derive(Default)]
struct Cache {
    /// By owner and id.
    files: HashMap<(u64, u64), Weak<PeerFile>>,
    /// By owner, location and token.
    regions: HashMap<(u64, Location, u64), Arc<PeerRegion>>,
}

impl Peers {
    /// A region that was attached lately.
    pub fn find(&self, owner: u64, location: Location, token: u64) -> Option<Arc<PeerRegion>> {
        lock(&self.0).regions.get(&(owner, location, token)).cloned()
    }

    /// Maps a region, or starts to.
    pub fn attach(&self, owner: &Owner<'_>, location: Location, token: u64) -> Arc<PeerRegion> {
        let file = lock(&self.0).file(owner, location.file.get());
        let region = Arc::new(PeerRegion { file, location, token, outcome: OnceLock::new() });
        if region.poll(None).is_pending() {
            region.file.ask(location.file.get(), owner);
        }
        lock(&self.0).keep(owner.id, region.clone());
        region
    }

    /// Maps a region, if that needs nothing of its owner. Only the caller keeps the mapping.
    pub fn map_at_once(&self, owner: &Owner<'_>, location: Location, token: u64) -> Option<Arc<PeerRegion>> {
        let file = lock(&self.0).file(owner, location.file.get());
        let region = PeerRegion { file, location, token, outcome: OnceLock::new() };
        matches!(region.poll(None), Poll::Ready(Some(_))).then(|| Arc::new(region))
    }

    /// [`map_at_once`](Self::map_at_once), for a board, which stays mapped for later keys.
    pub fn board(&self, owner: &Owner<'_>, location: Location, token: u64) -> Option<Arc<PeerRegion>> {
        self.find(owner.id, location, token).or_else(|| {
            self.map_at_once(owner, location, token).inspect(|board| lock(&self.0).keep(owner.id, board.clone()))
        })
    }

    /// Maps a region's record alone, if that needs nothing of its owner. Gives `None` if the region has been revoked.
    pub fn open_record(
        &self,
        owner: &Owner<'_>,
        location: Location,
        token: u64,
    ) -> io::Result<Option<(Record, Description)>> {
        let file = lock(&self.0).file(owner, location.file.get());
        let FileState { source, windows, stamp, .. } = &mut *lock(&file.state);
        let open = || match source {
            Source::Held(file) => Ok(file.clone()),
            _ => sharing::open_through_proc(location).map(Arc::new),
        };
        let record = map_record(windows, stamp, location, open)?;
        Ok(record.read(token).map(|description| (record, description)))
    }

    /// Lets go of a departed peer's memory, as far as no key holds it.
    pub fn forget(&self, owner: u64) {
        lock(&self.0).regions.retain(|(domain, ..), _| *domain != owner);
    }
}

impl Cache {
    fn file(&mut self, owner: &Owner<'_>, id: u64) -> Arc<PeerFile> {
        let known = self.files.get(&(owner.id, id)).and_then(Weak::upgrade);
        // A refusal may have come from a passing lack of descriptors.
        if let Some(file) = known.filter(|file| !matches!(lock(&file.state).source, Source::Refused)) {
            return file;
        }
        // The owner may have closed an earlier file, which only its revoked regions keep open here.
        self.regions.retain(|(domain, ..), region| *domain != owner.id || !region.is_useless());
        if self.files.len() == self.files.capacity() {
            self.files.retain(|_, file| file.strong_count() > 0);
        }
        let file = PeerFile::new(owner.file.clone().map_or(Source::Proc, Source::Held));
        self.files.insert((owner.id, id), Arc::downgrade(&file));
        file
    }

    fn keep(&mut self, owner: u64, region: Arc<PeerRegion>) {
        if self.regions.len() >= KEPT {
            let mut room = 0..KEPT / 2;
            self.regions.retain(|_, kept| !kept.is_useless() && room.next().is_some());
        }
        self.regions.insert((owner, region.location, region.token), region);
    }
}
