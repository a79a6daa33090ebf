//! Handles to GPU memory.

use std::ffi::c_void;
use std::fmt;
use std::ops::RangeBounds;
use std::sync::{Arc, OnceLock};

use ucs::{Result, View, ViewMut, error};
use uct::raw::{DmabufCache, DmabufRange, RawOperations};

use super::driver::{Copy, Event, Gpu, Stream};
use super::export::Export;

/// Frees what [`GpuBuffer::allocate`] made.
struct Allocation(Gpu, u64);

impl Drop for Allocation {
    fn drop(&mut self) {
        if !self.0.is_inherited() {
            // SAFETY: every operation and mapping that uses the memory holds this.
            unsafe { self.0.driver.free(self.0.context, self.1) }
        }
    }
}

struct Memory {
    gpu: Gpu,
    start: u64,
    len: usize,
    /// Made when it is first shared. `None` if its owner vouches for it only until one operation has ended.
    exports: Option<OnceLock<Result<Vec<Arc<Export>>>>>,
    /// Dropped before the allocation. It stays empty if there are no `exports`.
    dmabufs: DmabufCache,
    allocation: Option<Arc<Allocation>>,
}

/// A range of CUDA memory. It converts into a [`Buffer`](crate::Buffer) for any send, receive, put or get.
///
/// Like a [`Span`](crate::Span) it is a handle: clones and slices name the same memory, which stays until the last has
/// gone, and many operations may use it at once. When a receive or a get has finished, its data is visible to all later
/// work on the device. Work that was queued before an operation is not waited for, unless
/// [`after_stream`](Self::after_stream) says so.
///
/// This has run only on a stand-in for the CUDA driver, and never on a GPU.
///
/// ```no_run
/// # fn send(worker: &mut ucp::Worker, endpoint: ucp::Endpoint) -> ucp::Result<()> {
/// let tensor = ucp::GpuBuffer::allocate(0, 1 << 20)?;
/// tensor.write(0, b"weights")?;
/// let request = worker.tag_send(endpoint, 7, tensor.clone());
/// worker.wait(request).result
/// # }
/// ```
#[derive(Clone)]
pub struct GpuBuffer {
    memory: Arc<Memory>,
    address: u64,
    len: usize,
    after: Vec<Arc<Event>>,
}

impl GpuBuffer {
    /// Allocates zeros in the primary context of the device with this ordinal. It loads the driver, and waits for the device.
    pub fn allocate(device: u32, len: usize) -> Result<Self> {
        let driver = super::open()?;
        let gpu = Gpu::new(driver, driver.shared_context(device.try_into().unwrap_or(i32::MAX))?);
        // The driver refuses to allocate nothing.
        let allocation = Allocation(gpu, driver.allocate(gpu.context, len.max(1))?);
        let (start, stream) = (allocation.1, Stream::new(gpu)?);
        // SAFETY: the memory is ours, and the work is waited for.
        unsafe { stream.zero(start, len.max(1)) }.and(stream.synchronize())?;
        let (exports, dmabufs) = (Some(OnceLock::new()), DmabufCache::default());
        Ok(Self::of(Memory { gpu, start, len, exports, dmabufs, allocation: Some(allocation.into()) }))
    }

    /// Wraps device or managed memory that something else has allocated. Any other address is an `InvalidArgument`.
    ///
    /// Peers on this host may keep it mapped until the last handle is dropped. That drop waits for them to unmap it, for
    /// up to [`GPU_RECALL`](crate::limits::GPU_RECALL).
    ///
    /// # Safety
    /// `len` bytes at `address` must stay allocated and mapped until the last handle has been dropped, which includes
    /// those that operations and regions hold. Their context must outlast every worker that has used them. No Rust
    /// reference may cover managed memory that is a destination.
    pub unsafe fn from_raw(address: u64, len: usize) -> Result<Self> {
        Self::borrowed(address, len, Some(OnceLock::new()))
    }

    /// [`from_raw`](Self::from_raw) for one operation. No mapping outlasts that.
    ///
    /// # Safety
    /// As for `from_raw`, but only until that operation has ended.
    pub(crate) unsafe fn for_one_operation(address: u64, len: usize) -> Result<Self> {
        Self::borrowed(address, len, None)
    }

    fn borrowed(start: u64, len: usize, exports: Option<OnceLock<Result<Vec<Arc<Export>>>>>) -> Result<Self> {
        let last = start.checked_add(len as u64).map(|end| if len == 0 { start } else { end - 1 });
        let driver = super::loaded()
            .filter(|driver| last.is_some_and(|last| driver.owns(start) && driver.owns(last)))
            .ok_or_else(|| error!(InvalidArgument, "the {len} bytes at {start:#x} are not GPU memory"))?;
        let gpu = Gpu::new(driver, driver.context_of(start)?);
        Ok(Self::of(Memory { gpu, start, len, exports, dmabufs: DmabufCache::default(), allocation: None }))
    }

    fn of(memory: Memory) -> Self {
        Self { address: memory.start, len: memory.len, memory: memory.into(), after: Vec::new() }
    }

    /// The device pointer of its first byte.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// A handle to a part of it.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let (offset, len) = ucs::offset_and_len(range, self.len)?;
        if offset + len > self.len {
            return Err(error!(OutOfBounds, "{len} bytes at {offset} of a buffer of {} bytes", self.len));
        }
        Ok(Self { address: self.address + offset as u64, len, ..self.clone() })
    }

    /// Has whatever is done through this handle wait for the work that is in a `CUstream` now. No thread waits for that.
    ///
    /// # Safety
    /// `stream` is a live stream of the memory's context, or one of CUDA's names for a default stream.
    pub unsafe fn after_stream(self, stream: *mut c_void) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Event::after_stream(self.gpu(), stream.expose_provenance()) }.map(|event| self.after(event))
    }

    /// The same, for the work that a `CUevent` stands for now. It may be recorded again or destroyed at once.
    ///
    /// # Safety
    /// `event` is a live event.
    pub unsafe fn after_event(self, event: *mut c_void) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Event::after_event(self.gpu(), event.expose_provenance()) }.map(|event| self.after(event))
    }

    fn after(mut self, event: Event) -> Self {
        self.after.retain(|earlier| earlier.has_ended() != Ok(true));
        self.after.push(event.into());
        self
    }

    /// Copies bytes out, and waits for that.
    pub fn read(&self, offset: usize, to: &mut [u8]) -> Result<()> {
        self.read_into(offset, to.into())
    }

    pub(crate) fn read_into(&self, offset: usize, to: ViewMut<'_>) -> Result<()> {
        self.copy_now(offset, to.len(), |from| Copy { to: to.as_ptr().expose_provenance() as u64, from, len: to.len() })
    }

    /// Copies bytes in, and waits until the device has them.
    pub fn write(&self, offset: usize, from: &[u8]) -> Result<()> {
        let from = View::from(from);
        self.copy_now(offset, from.len(), |to| Copy {
            to,
            from: from.as_ptr().expose_provenance() as u64,
            len: from.len(),
        })
    }

    fn copy_now(&self, offset: usize, len: usize, copy: impl FnOnce(u64) -> Copy) -> Result<()> {
        let address = self.slice(offset..offset.saturating_add(len))?.address;
        if len == 0 {
            return Ok(());
        }
        let stream = Stream::new(self.gpu())?;
        self.after.iter().try_for_each(|event| stream.wait_for(event))?;
        // SAFETY: the caller has borrowed both sides, and the copy is waited for.
        unsafe { stream.copy(&[copy(address)]) }.and(stream.synchronize())
    }

    pub(crate) fn gpu(&self) -> Gpu {
        self.memory.gpu
    }

    /// What must have ended before the memory is touched.
    pub(crate) fn awaited(&self) -> &[Arc<Event>] {
        &self.after
    }

    /// Whether something vouches for the memory beyond one operation.
    pub(crate) fn is_lasting(&self) -> bool {
        self.memory.exports.is_some()
    }

    /// Its registration with an RDMA device, which covers all the memory that it is a slice of. That is kept with the
    /// memory if something vouches for it, and otherwise in the operation's `own` cache.
    pub(crate) fn register(
        &self,
        interface: &mut uct::Operations,
        own: &DmabufCache,
        is_filled: bool,
    ) -> Result<DmabufRange> {
        let Memory { gpu, start, len, dmabufs, .. } = &*self.memory;
        // SAFETY: the handle keeps the memory.
        let export = || unsafe { gpu.driver.export_dmabuf(gpu.context, *start, *len, is_filled) };
        let whole =
            interface.device().register_dmabuf(if self.is_lasting() { dmabufs } else { own }, is_filled, &export)?;
        Ok(whole.skip(self.address - start))
    }

    /// The exports that cover it, in order. With `caches` they are kept even if nothing vouches for the memory.
    pub(crate) fn exports(&self, caches: bool) -> Result<Vec<Arc<Export>>> {
        let Memory { gpu, start, len, exports, allocation, .. } = &*self.memory;
        let make = || Export::covering(*gpu, *start, *len, allocation.clone().map(|allocation| allocation as _));
        match exports {
            Some(exports) => exports.get_or_init(make).clone(),
            None => make().inspect(|exports| exports.iter().filter(|_| caches).for_each(Export::cache)),
        }
    }
}

impl fmt::Debug for GpuBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GpuBuffer({} bytes at {:#x} on device {})", self.len, self.address, self.gpu().context.ordinal)
    }
}
