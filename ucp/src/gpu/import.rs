//! Other processes' GPU memory in this one. A mapping is kept until its owner recalls it or dies, or room is needed.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};
use std::time::Instant;

use rustix::net::{self, Shutdown};
use ucs::{Error, Interest, Result, error, lock};

use super::admission::Admission;
use super::driver::{Gpu, Handle, Mapping};
use super::lease::{self, Grant};
use crate::limits::GPU_MAPPINGS;

/// By the export's id and our context, each with the time of its last use.
type Imports = BTreeMap<(u64, Handle), (Arc<Import>, Instant)>;

static IMPORTS: Mutex<Imports> = Mutex::new(BTreeMap::new());

/// How many [`Importer`]s each context has.
static IMPORTERS: Mutex<BTreeMap<Handle, usize>> = Mutex::new(BTreeMap::new());

/// A worker's use of a context. The mappings there end with the last, since the program may then destroy it.
pub struct Importer(Gpu);

impl Importer {
    pub fn new(gpu: Gpu) -> Self {
        *lock(&IMPORTERS).entry(gpu.context.handle).or_default() += 1;
        Self(gpu)
    }
}

impl Drop for Importer {
    fn drop(&mut self) {
        if self.0.is_inherited() {
            return;
        }
        let (context, mut importers) = (self.0.context.handle, lock(&IMPORTERS));
        if *importers.entry(context).and_modify(|count| *count -= 1).or_default() == 0 {
            importers.remove(&context);
            let ours =
                |(key, (import, _)): (&(u64, Handle), &(Arc<Import>, _))| (key.1 == context).then(|| import.clone());
            let imports = Vec::from_iter(lock(&IMPORTS).iter().filter_map(ours));
            imports.iter().for_each(|import| import.end(recalled()));
        }
    }
}

enum State {
    /// With those to be told of the answer.
    Asked(Vec<Waker>),
    /// Memory of this process has no mapping.
    Usable {
        start: u64,
        len: u64,
        mapping: Option<Mapping>,
    },
    Ended(Error),
}

pub struct Import {
    gpu: Gpu,
    export: u64,
    socket: Arc<OwnedFd>,
    admission: Admission,
    state: Mutex<State>,
    /// Held while the driver maps or unmaps it. Progress never takes it.
    changing: Mutex<()>,
}

fn recalled() -> Error {
    error!(Cancelled, "its owner has taken the memory back")
}

impl Import {
    /// Finds a mapping, or starts to make one. `ask` sends two words to the owner, and gives the socket.
    pub fn open(gpu: Gpu, export: u64, ask: impl FnOnce([u64; 2]) -> Result<OwnedFd>) -> Result<Arc<Self>> {
        let (thread, mut imports) = (lease::thread()?, lock(&IMPORTS));
        if let Some((import, used)) = imports.get_mut(&(export, gpu.context.handle)) {
            *used = Instant::now();
            return Ok(import.clone());
        }
        if imports.len() >= GPU_MAPPINGS {
            // This table and the thread hold each.
            let idle = imports.iter().filter(|(_, (import, _))| Arc::strong_count(import) == 2);
            let oldest = idle.min_by_key(|(_, (_, used))| *used).map(|(key, _)| *key);
            let (oldest, _) = oldest
                .and_then(|key| imports.remove(&key))
                .ok_or_else(|| error!(Exhausted, "all {GPU_MAPPINGS} mappings of GPU memory are in use"))?;
            // The thread takes this for a recall.
            _ = net::shutdown(&oldest.socket, Shutdown::Read);
        }
        let (socket, state) = (Arc::new(ask([export, lease::process_id()?])?), Mutex::new(State::Asked(Vec::new())));
        let (admission, changing) = Default::default();
        let import = Arc::new(Self { gpu, export, socket: socket.clone(), admission, state, changing });
        let served = import.clone();
        thread.add_descriptor(socket, Interest::Readable, move |thread, id| {
            if let Err(error) = served.read_socket() {
                served.end(error);
                thread.remove(id);
            }
        })?;
        imports.insert((export, gpu.context.handle), (import.clone(), Instant::now()));
        Ok(import)
    }

    /// An error ends the mapping.
    fn read_socket(&self) -> Result<()> {
        let _changing = lock(&self.changing);
        if matches!(*lock(&self.state), State::Asked(_)) {
            self.set(match Grant::receive(&self.socket) {
                None => return Ok(()),
                Some(Grant::Refused(why)) => return Err(error!(Unsupported, "its owner cannot share it: {why}")),
                Some(Grant::Local(len, start)) => State::Usable { start, len, mapping: None },
                Some(Grant::Shared(len, shared)) => {
                    let mapping = self.gpu.driver.import(self.gpu.context, shared)?;
                    State::Usable { start: mapping.start, len, mapping: Some(mapping) }
                }
            });
        }
        self.check_lease()
    }

    fn set(&self, state: State) -> Option<Mapping> {
        let before = std::mem::replace(&mut *lock(&self.state), state);
        match before {
            State::Asked(wakers) => wakers.into_iter().for_each(Waker::wake),
            State::Usable { mapping, .. } => return mapping,
            State::Ended(_) => {}
        }
        None
    }

    fn end(&self, error: Error) {
        let _changing = lock(&self.changing);
        let mapping = self.set(State::Ended(error));
        self.admission.close();
        // SAFETY: the copies that used it have ended, and no more are admitted.
        mapping.iter().for_each(|mapping| unsafe { self.gpu.driver.unmap(self.gpu.context, mapping) });
        // It stays listed until now, so that the last importer waits for the unmapping.
        let (key, mut imports) = ((self.export, self.gpu.context.handle), lock(&IMPORTS));
        if imports.get(&key).is_some_and(|(import, _)| std::ptr::eq(&**import, self)) {
            imports.remove(&key);
        }
        _ = net::shutdown(&self.socket, Shutdown::Both);
    }

    /// Where a range of it lies here. While the owner's answer is awaited, `waker` hears of that.
    pub fn locate(&self, offset: u64, count: u64, waker: &Waker) -> Poll<Result<u64>> {
        Poll::Ready(match &mut *lock(&self.state) {
            State::Asked(wakers) => {
                if !wakers.iter().any(|other| other.will_wake(waker)) {
                    wakers.push(waker.clone());
                }
                return Poll::Pending;
            }
            State::Usable { start, len, .. } if offset <= *len && count <= *len - offset => Ok(*start + offset),
            State::Usable { len, .. } => Err(error!(OutOfBounds, "{count} bytes at {offset} of a mapping of {len}")),
            State::Ended(error) => Err(error.clone()),
        })
    }

    /// Copies from it must be admitted here.
    pub fn admission(&self) -> &Admission {
        &self.admission
    }

    /// Succeeds if its owner has vouched for the memory up to now, so that what has been copied from it is right.
    pub fn check_lease(&self) -> Result<()> {
        if lease::has_hung_up(&self.socket) { Err(recalled()) } else { Ok(()) }
    }
}
