//! What rucx asks of a GPU's driver. Another vendor is one more implementation of [`Driver`].

use std::os::fd::OwnedFd;
use std::task::Waker;

use ucs::Result;
use ucs::fork::Origin;
use uct::raw::Dmabuf;

/// A driver's name for one of its objects.
pub type Handle = usize;

/// A device, with the context in which some memory lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Context {
    pub handle: Handle,
    pub ordinal: i32,
}

/// How another process can map an allocation.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sharing {
    /// By a handle of plain bytes. The owner must not free the memory while it is mapped.
    Handle,
    /// By a descriptor. Those that lie side by side can be mapped as one range.
    Descriptor,
    Impossible,
}

/// One allocation, or one chunk of a range that is made of several.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Extent {
    pub start: u64,
    pub len: u64,
    /// No other allocation of this process has had it, not even at the same address.
    pub id: u64,
    pub sharing: Sharing,
}

/// What another process needs to map some extents.
#[derive(Default)]
pub struct Shared {
    pub bytes: Vec<u8>,
    pub descriptors: Vec<OwnedFd>,
}

/// Another process's memory in this one.
#[derive(Clone, Debug)]
pub struct Mapping {
    pub start: u64,
    /// The lengths of its chunks, if it came as descriptors.
    pub chunks: Vec<u64>,
}

/// Addresses are those of the one space that the host and the devices share.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Copy {
    pub to: u64,
    pub from: u64,
    pub len: usize,
}

/// Any thread may make any call, and its current context is the same afterwards. Only those that say so wait for the device.
///
/// A call is `unsafe` if it takes a handle or an address: that must be live and of the context, and memory must stay
/// until the work that uses it has ended.
pub trait Driver: Sync {
    /// The name of each device. It makes no context.
    fn devices(&self) -> Result<Vec<String>>;
    /// The ordinal of the device of this thread's current context.
    fn current_device(&self) -> Option<u32>;
    /// The context that the users of a device share.
    fn shared_context(&self, ordinal: i32) -> Result<Context>;
    /// Whether an address is in device memory or managed memory. It makes no context.
    fn owns(&self, address: u64) -> bool;
    /// Whether it is in managed memory, which the processor can reach too.
    fn is_managed(&self, address: u64) -> bool;
    /// The context of an address that it owns.
    fn context_of(&self, address: u64) -> Result<Context>;
    fn extent(&self, context: Context, address: u64) -> Result<Extent>;

    fn allocate(&self, context: Context, len: usize) -> Result<u64>;
    /// It may wait.
    unsafe fn free(&self, context: Context, address: u64);
    /// Host memory that the device copies without the processor.
    fn allocate_pinned(&self, context: Context, len: usize) -> Result<*mut u8>;
    /// It may wait.
    unsafe fn free_pinned(&self, context: Context, start: *mut u8);

    /// A stream that is ordered with no other.
    fn create_stream(&self, context: Context) -> Result<Handle>;
    /// Its work goes on.
    unsafe fn destroy_stream(&self, context: Context, stream: Handle);
    /// It waits.
    unsafe fn synchronize(&self, context: Context, stream: Handle) -> Result<()>;
    /// It may wait if either side is host memory that is not pinned.
    unsafe fn copy(&self, context: Context, stream: Handle, copies: &[Copy]) -> Result<()>;
    unsafe fn zero(&self, context: Context, stream: Handle, address: u64, len: usize) -> Result<()>;
    /// Calls the waker when the stream's work so far has ended or failed. The waker must not use the driver.
    unsafe fn wake_after(&self, context: Context, stream: Handle, waker: Waker) -> Result<()>;

    fn create_event(&self, context: Context) -> Result<Handle>;
    unsafe fn destroy_event(&self, context: Context, event: Handle);
    /// Has the event stand for the stream's work so far.
    unsafe fn record(&self, context: Context, stream: Handle, event: Handle) -> Result<()>;
    /// Has the stream's later work wait for what the event stands for now.
    unsafe fn wait_for(&self, context: Context, stream: Handle, event: Handle) -> Result<()>;
    unsafe fn has_ended(&self, context: Context, event: Handle) -> Result<bool>;

    /// The extents lie side by side. Only those that are shared by descriptor come more than one at a time.
    unsafe fn export(&self, context: Context, extents: &[Extent]) -> Result<Shared>;
    /// It may wait. A process cannot import its own memory.
    fn import(&self, context: Context, shared: Shared) -> Result<Mapping>;
    /// It may wait.
    unsafe fn unmap(&self, context: Context, mapping: &Mapping);

    /// Prepares memory for an RDMA device to read, or to fill, and exports its pages. It may wait.
    unsafe fn export_dmabuf(&self, context: Context, address: u64, len: usize, is_filled: bool) -> Result<Dmabuf>;
    /// Has later work in the context see what RDMA devices have written to its memory. It may wait.
    fn flush_rdma_writes(&self, context: Context) -> Result<()>;
}

/// A context, with its driver.
#[derive(Clone, Copy)]
pub struct Gpu {
    pub driver: &'static dyn Driver,
    pub context: Context,
    origin: Origin,
}

impl Gpu {
    pub fn new(driver: &'static dyn Driver, context: Context) -> Self {
        Self { driver, context, origin: Origin::here() }
    }

    /// A forked child cannot use the driver, and what it drops is its parent's.
    pub fn is_inherited(self) -> bool {
        self.origin.is_inherited()
    }
}

/// A queue of work for a device.
pub struct Stream(Gpu, Handle);

impl Stream {
    pub fn new(gpu: Gpu) -> Result<Self> {
        gpu.driver.create_stream(gpu.context).map(|handle| Self(gpu, handle))
    }

    /// After an error, some of the copies may have been queued.
    ///
    /// # Safety
    /// The memory stays until the copies have ended, and no reference covers a destination meanwhile.
    pub unsafe fn copy(&self, copies: &[Copy]) -> Result<()> {
        // SAFETY: the stream is ours, and the caller answers for the memory.
        unsafe { self.0.driver.copy(self.0.context, self.1, copies) }
    }

    /// # Safety
    /// As for [`copy`](Self::copy).
    pub unsafe fn zero(&self, address: u64, len: usize) -> Result<()> {
        // SAFETY: as in `copy`.
        unsafe { self.0.driver.zero(self.0.context, self.1, address, len) }
    }

    /// Waits for its work. After an error the device does no more of it.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is ours.
        unsafe { self.0.driver.synchronize(self.0.context, self.1) }
    }

    pub fn wake_after(&self, waker: &Waker) -> Result<()> {
        // SAFETY: the stream is ours.
        unsafe { self.0.driver.wake_after(self.0.context, self.1, waker.clone()) }
    }

    pub fn wait_for(&self, event: &Event) -> Result<()> {
        // SAFETY: both are ours.
        unsafe { self.0.driver.wait_for(self.0.context, self.1, event.1) }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if !self.0.is_inherited() {
            // SAFETY: the stream is ours, and is not used again.
            unsafe { self.0.driver.destroy_stream(self.0.context, self.1) }
        }
    }
}

/// A point in a stream's work.
pub struct Event(Gpu, Handle);

impl Event {
    pub fn new(gpu: Gpu) -> Result<Self> {
        gpu.driver.create_event(gpu.context).map(|handle| Self(gpu, handle))
    }

    /// One that stands for the work of a user's stream so far.
    ///
    /// # Safety
    /// The stream is live.
    pub unsafe fn after_stream(gpu: Gpu, stream: Handle) -> Result<Self> {
        let event = Self::new(gpu)?;
        // SAFETY: the caller's promise. The driver refuses a stream of another context.
        unsafe { gpu.driver.record(gpu.context, stream, event.1) }.map(|()| event)
    }

    /// One that stands for what a user's event does now, whatever becomes of that.
    ///
    /// # Safety
    /// The event is live.
    pub unsafe fn after_event(gpu: Gpu, theirs: Handle) -> Result<Self> {
        let stream = Stream::new(gpu)?;
        // SAFETY: the caller's promise, and the stream is ours.
        unsafe { gpu.driver.wait_for(gpu.context, stream.1, theirs).and_then(|()| Self::after_stream(gpu, stream.1)) }
    }

    pub fn record(&self, stream: &Stream) -> Result<()> {
        // SAFETY: both are ours.
        unsafe { self.0.driver.record(self.0.context, stream.1, self.1) }
    }

    pub fn has_ended(&self) -> Result<bool> {
        // SAFETY: the event is ours.
        unsafe { self.0.driver.has_ended(self.0.context, self.1) }
    }

    /// Calls the waker when it has ended. That takes a stream of its own, so that no other work waits for it.
    pub fn wake_after(&self, waker: &Waker) -> Result<()> {
        let stream = Stream::new(self.0)?;
        stream.wait_for(self).and_then(|()| stream.wake_after(waker))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if !self.0.is_inherited() {
            // SAFETY: the event is ours, and is not used again.
            unsafe { self.0.driver.destroy_event(self.0.context, self.1) }
        }
    }
}
