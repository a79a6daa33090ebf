//! The CUDA driver, opened at run time. `ucp/tests/cuda/contract.c` checks what this assumes of it.

mod abi;

use std::collections::BTreeMap;
use std::ffi::{CStr, c_uint, c_void};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::path::Path;
use std::ptr;
use std::sync::{Mutex, OnceLock};
use std::task::Waker;

use libloading::os::unix::{Library, RTLD_LAZY};
use ucs::{Error, ErrorKind, Result, error, lock};
use uct::raw::Dmabuf;

use self::abi::*;
use super::driver::{Context, Copy, Driver, Extent, Handle, Mapping, Shared, Sharing};

/// The name without a version is the toolkit's stub.
const LIBRARY: &str = "libcuda.so.1";

static CUDA: OnceLock<Cuda> = OnceLock::new();

struct Cuda {
    functions: Functions,
    /// The primary contexts that we hold, by ordinal. They are never released.
    primaries: Mutex<BTreeMap<i32, Handle>>,
}

/// Makes a call, and turns its failure into an error that names it.
macro_rules! call {
    ($cuda:expr, $name:ident($($argument:expr),*)) => {
        $cuda.check(stringify!($name), ($cuda.functions.$name)($($argument),*))
    };
}

fn load(flags: i32) -> Result<&'static Cuda, libloading::Error> {
    if let Some(cuda) = CUDA.get() {
        return Ok(cuda);
    }
    // SAFETY: the driver's initialisers ask nothing of the caller, and the library of this name is the driver.
    let functions = unsafe { Functions::find(Library::open(Some(LIBRARY), flags)?.into())? };
    Ok(CUDA.get_or_init(|| Cuda { functions, primaries: Mutex::default() }))
}

/// The driver, if the process has loaded it. It loads and starts nothing.
pub fn loaded() -> Option<&'static dyn Driver> {
    load(RTLD_LAZY | libc::RTLD_NOLOAD).ok().map(|cuda| cuda as _)
}

/// Whether rucx has found the driver in this process.
pub fn is_loaded() -> bool {
    CUDA.get().is_some()
}

/// Whether a process on this host could come to use a GPU.
pub fn is_installed() -> bool {
    // The second is that of the Windows Subsystem for Linux.
    ["/dev/nvidiactl", "/dev/dxg", "/proc/driver/nvidia"].iter().any(|path| Path::new(path).exists())
        || std::env::var_os("CUDA_VISIBLE_DEVICES").is_some_and(|devices| !devices.is_empty())
}

/// Loads the driver and starts it.
pub fn open() -> Result<&'static dyn Driver> {
    let cuda = load(RTLD_LAZY).map_err(|error| {
        error!(Unsupported, "the CUDA driver cannot be loaded ({error}); it must be that of CUDA 11.3 or later")
    })?;
    // SAFETY: it has no conditions.
    unsafe { call!(cuda, cuInit(0)) }.map(|()| cuda as _)
}

fn pointer(handle: Handle) -> *mut c_void {
    ptr::with_exposed_provenance_mut(handle)
}

impl Cuda {
    fn check(&self, call: &str, code: CUresult) -> Result<()> {
        let kind = match code {
            CUDA_SUCCESS => return Ok(()),
            CUDA_ERROR_OUT_OF_MEMORY => ErrorKind::Exhausted,
            CUDA_ERROR_NO_DEVICE | CUDA_ERROR_NOT_SUPPORTED => ErrorKind::Unsupported,
            CUDA_ERROR_INVALID_VALUE | CUDA_ERROR_INVALID_DEVICE | CUDA_ERROR_INVALID_HANDLE => {
                ErrorKind::InvalidArgument
            }
            _ => ErrorKind::System,
        };
        let mut name = ptr::null();
        // SAFETY: the call gives a static string, or null.
        let name = unsafe {
            (self.functions.cuGetErrorName)(code, &mut name);
            if name.is_null() { c"an unknown error" } else { CStr::from_ptr(name) }
        };
        Err(Error::new(kind, format_args!("{call} gave {} ({code})", name.to_string_lossy())))
    }

    /// Makes calls with a context on top of this thread's stack.
    fn within<T>(&self, context: Context, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        // SAFETY: the driver gave the context, and a user's must outlast its memory's use here.
        unsafe { call!(self, cuCtxPushCurrent_v2(pointer(context.handle))) }?;
        // While any thread captures a graph, other modes forbid asking about an event, and that would spoil the capture.
        let mut mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: it only swaps a setting of this thread with `mode`.
        let mut swap_mode = || unsafe { (self.functions.cuThreadExchangeStreamCaptureMode)(&mut mode) };
        swap_mode();
        let result = calls();
        swap_mode();
        // SAFETY: it pops what was pushed above.
        unsafe { (self.functions.cuCtxPopCurrent_v2)(&mut ptr::null_mut()) };
        result
    }

    /// All are zero for an address that the driver does not know, and before it has been started.
    fn attributes<const N: usize>(&self, address: u64, mut names: [CUpointerAttribute; N]) -> [u64; N] {
        // Each is at most a word long, and lands in its low end.
        let mut values = [0u64; N];
        let mut places = values.each_mut().map(|value| ptr::from_mut(value).cast());
        // SAFETY: the arrays have `N` entries, and any address may be asked about.
        let code = unsafe {
            (self.functions.cuPointerGetAttributes)(N as c_uint, names.as_mut_ptr(), places.as_mut_ptr(), address)
        };
        if code == CUDA_SUCCESS { values } else { [0; N] }
    }

    /// Zero if the driver does not know the attribute.
    fn device_attribute(&self, context: Context, name: CUdeviceAttribute) -> c_uint {
        let (mut device, mut value) = (0, 0);
        // SAFETY: each writes one number.
        let asked = unsafe {
            call!(self, cuDeviceGet(&mut device, context.ordinal))
                .and_then(|()| call!(self, cuDeviceGetAttribute(&mut value, name, device)))
        };
        asked.map_or(0, |()| value as c_uint)
    }

    /// Whether the device's work sees RDMA writes with no flush.
    fn orders_rdma_writes(&self, context: Context) -> bool {
        self.device_attribute(context, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING)
            >= CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER
    }

    /// # Safety
    /// A context is current, and a chunk that may be shared begins at `start`.
    unsafe fn export_chunk(&self, start: u64) -> Result<OwnedFd> {
        let (mut chunk, mut descriptor) = (0, -1);
        // SAFETY: the caller's promise. The descriptor is new, and so is ours.
        let descriptor = unsafe {
            call!(self, cuMemRetainAllocationHandle(&mut chunk, pointer(start as usize)))?;
            let (place, kind) = ((&raw mut descriptor).cast(), CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
            let exported = call!(self, cuMemExportToShareableHandle(place, chunk, kind, 0));
            _ = call!(self, cuMemRelease(chunk));
            exported.map(|()| OwnedFd::from_raw_fd(descriptor))?
        };
        Ok(descriptor)
    }

    /// Maps chunks side by side, in the context that is current.
    fn map_chunks(&self, ordinal: i32, lengths: &[u64], descriptors: &[OwnedFd]) -> Result<Mapping> {
        let (total, mut start, mut mapped) = (lengths.iter().fold(0u64, |sum, &len| sum.saturating_add(len)), 0, 0);
        // SAFETY: the range is our own reservation, and the driver checks each descriptor and length.
        unsafe {
            call!(self, cuMemAddressReserve(&mut start, total as usize, 0, 0, 0))?;
            let mut at = start;
            let result = lengths.iter().zip(descriptors).try_for_each(|(&len, descriptor)| {
                let (mut chunk, number) = (0, pointer(descriptor.as_raw_fd() as usize));
                let kind = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
                call!(self, cuMemImportFromShareableHandle(&mut chunk, number, kind))?;
                let result = call!(self, cuMemMap(at, len as usize, 0, chunk, 0));
                // The mapping keeps the chunk.
                _ = call!(self, cuMemRelease(chunk));
                result.map(|()| (at, mapped) = (at + len, mapped + 1))
            });
            let access = CUmemAccessDesc {
                location_type: CU_MEM_LOCATION_TYPE_DEVICE,
                location_id: ordinal,
                flags: CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
            };
            let result = result.and_then(|()| call!(self, cuMemSetAccess(start, total as usize, &access, 1)));
            result.inspect_err(|_| self.unmap_chunks(start, &lengths[..mapped], total))?;
        }
        Ok(Mapping { start, chunks: lengths.to_vec() })
    }

    /// # Safety
    /// The chunks lie at the start of our reservation of `reserved` bytes, which nothing uses.
    unsafe fn unmap_chunks(&self, start: u64, lengths: &[u64], reserved: u64) {
        // SAFETY: the caller's promise.
        unsafe {
            lengths.iter().fold(start, |at, &len| {
                _ = call!(self, cuMemUnmap(at, len as usize));
                at + len
            });
            _ = call!(self, cuMemAddressFree(start, reserved as usize));
        }
    }
}

impl Driver for Cuda {
    fn devices(&self) -> Result<Vec<String>> {
        let mut count = 0;
        // SAFETY: it writes one number.
        unsafe { call!(self, cuDeviceGetCount(&mut count)) }?;
        let name = |ordinal| {
            let (mut device, mut name) = (0, [0u8; 256]);
            // SAFETY: they write one number, and less than all of `name`.
            unsafe {
                call!(self, cuDeviceGet(&mut device, ordinal))?;
                call!(self, cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
            }
            Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
        };
        (0..count).map(name).collect()
    }

    fn current_device(&self) -> Option<u32> {
        let mut current = 0;
        // SAFETY: it writes one number.
        unsafe { call!(self, cuCtxGetDevice(&mut current)) }.ok()?;
        let device = |ordinal| {
            let mut device = 0;
            // SAFETY: as above.
            unsafe { call!(self, cuDeviceGet(&mut device, ordinal)) }.ok().map(|()| device)
        };
        (0..).map_while(device).position(|device| device == current).map(|ordinal| ordinal as u32)
    }

    fn shared_context(&self, ordinal: i32) -> Result<Context> {
        let mut primaries = lock(&self.primaries);
        if let Some(&handle) = primaries.get(&ordinal) {
            return Ok(Context { handle, ordinal });
        }
        let (mut device, mut context) = (0, ptr::null_mut());
        // SAFETY: each writes one value.
        unsafe {
            call!(self, cuDeviceGet(&mut device, ordinal))?;
            call!(self, cuDevicePrimaryCtxRetain(&mut context, device))?;
        }
        Ok(Context { handle: *primaries.entry(ordinal).or_insert(context.expose_provenance()), ordinal })
    }

    fn owns(&self, address: u64) -> bool {
        let [kind, managed] =
            self.attributes(address, [CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED]);
        kind == u64::from(CU_MEMORYTYPE_DEVICE) || managed != 0
    }

    fn is_managed(&self, address: u64) -> bool {
        self.attributes(address, [CU_POINTER_ATTRIBUTE_IS_MANAGED]) != [0]
    }

    fn context_of(&self, address: u64) -> Result<Context> {
        match self.attributes(address, [CU_POINTER_ATTRIBUTE_CONTEXT, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL]) {
            // Virtual memory and pools belong to no context.
            [0, ordinal] => self.shared_context(ordinal as i32),
            [handle, ordinal] => Ok(Context { handle: handle as usize, ordinal: ordinal as i32 }),
        }
    }

    fn extent(&self, context: Context, address: u64) -> Result<Extent> {
        let names = [
            CU_POINTER_ATTRIBUTE_BUFFER_ID,
            CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
            CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES,
        ];
        self.within(context, || {
            let (mut start, mut len) = (0, 0);
            // The attributes of a range would give all that was reserved, and this gives one chunk.
            // SAFETY: it writes two numbers.
            unsafe { call!(self, cuMemGetAddressRange_v2(&mut start, &mut len, address)) }?;
            let [id, has_handle, kinds] = self.attributes(address, names);
            let sharing = match (has_handle, kinds & u64::from(CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR)) {
                (0, 0) => Sharing::Impossible,
                (0, _) => Sharing::Descriptor,
                _ => Sharing::Handle,
            };
            Ok(Extent { start, len: len as u64, id, sharing })
        })
    }

    fn allocate(&self, context: Context, len: usize) -> Result<u64> {
        let mut address = 0;
        // SAFETY: it writes one address.
        self.within(context, || unsafe { call!(self, cuMemAlloc_v2(&mut address, len)) }).map(|()| address)
    }

    unsafe fn free(&self, context: Context, address: u64) {
        // SAFETY: the caller's promise.
        _ = self.within(context, || unsafe { call!(self, cuMemFree_v2(address)) });
    }

    fn allocate_pinned(&self, context: Context, len: usize) -> Result<*mut u8> {
        let mut start = ptr::null_mut();
        // SAFETY: it writes one address.
        self.within(context, || unsafe { call!(self, cuMemHostAlloc(&mut start, len, 0)) }).map(|()| start.cast())
    }

    unsafe fn free_pinned(&self, context: Context, start: *mut u8) {
        // SAFETY: the caller's promise.
        _ = self.within(context, || unsafe { call!(self, cuMemFreeHost(start.cast())) });
    }

    fn create_stream(&self, context: Context) -> Result<Handle> {
        let mut stream = ptr::null_mut();
        // SAFETY: it writes one handle.
        self.within(context, || unsafe { call!(self, cuStreamCreate(&mut stream, CU_STREAM_NON_BLOCKING)) })?;
        Ok(stream.expose_provenance())
    }

    unsafe fn destroy_stream(&self, context: Context, stream: Handle) {
        // SAFETY: the caller's promise.
        _ = self.within(context, || unsafe { call!(self, cuStreamDestroy_v2(pointer(stream))) });
    }

    unsafe fn synchronize(&self, context: Context, stream: Handle) -> Result<()> {
        // SAFETY: the caller's promise.
        self.within(context, || unsafe { call!(self, cuStreamSynchronize(pointer(stream))) })
    }

    unsafe fn copy(&self, context: Context, stream: Handle, copies: &[Copy]) -> Result<()> {
        // SAFETY: the caller's promise.
        let copy = |&Copy { to, from, len }| unsafe { call!(self, cuMemcpyAsync(to, from, len, pointer(stream))) };
        self.within(context, || copies.iter().try_for_each(copy))
    }

    unsafe fn zero(&self, context: Context, stream: Handle, address: u64, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.within(context, || unsafe { call!(self, cuMemsetD8Async(address, 0, len, pointer(stream))) })
    }

    unsafe fn wake_after(&self, context: Context, stream: Handle, waker: Waker) -> Result<()> {
        unsafe extern "C" fn wake(_: CUstream, _: CUresult, waker: *mut c_void) {
            // SAFETY: it is the box from below, and a callback runs once.
            unsafe { Box::from_raw(waker.cast::<Waker>()) }.wake();
        }
        self.within(context, || {
            let waker = Box::into_raw(Box::new(waker));
            // Unlike a host function, a callback also runs after the device has failed.
            // SAFETY: the caller's promise. If the call fails, the box is still ours.
            unsafe {
                call!(self, cuStreamAddCallback(pointer(stream), wake, waker.cast(), 0))
                    .inspect_err(|_| drop(Box::from_raw(waker)))
            }
        })
    }

    fn create_event(&self, context: Context) -> Result<Handle> {
        let mut event = ptr::null_mut();
        // SAFETY: it writes one handle.
        self.within(context, || unsafe { call!(self, cuEventCreate(&mut event, CU_EVENT_DISABLE_TIMING)) })?;
        Ok(event.expose_provenance())
    }

    unsafe fn destroy_event(&self, context: Context, event: Handle) {
        // SAFETY: the caller's promise.
        _ = self.within(context, || unsafe { call!(self, cuEventDestroy_v2(pointer(event))) });
    }

    unsafe fn record(&self, context: Context, stream: Handle, event: Handle) -> Result<()> {
        // SAFETY: the caller's promise.
        self.within(context, || unsafe { call!(self, cuEventRecord(pointer(event), pointer(stream))) })
    }

    unsafe fn wait_for(&self, context: Context, stream: Handle, event: Handle) -> Result<()> {
        // SAFETY: the caller's promise.
        self.within(context, || unsafe { call!(self, cuStreamWaitEvent(pointer(stream), pointer(event), 0)) })
    }

    unsafe fn has_ended(&self, context: Context, event: Handle) -> Result<bool> {
        // SAFETY: the caller's promise.
        self.within(context, || match unsafe { (self.functions.cuEventQuery)(pointer(event)) } {
            CUDA_ERROR_NOT_READY => Ok(false),
            code => self.check("cuEventQuery", code).map(|()| true),
        })
    }

    /// The bytes are an IPC handle, or else the length of each descriptor's chunk.
    unsafe fn export(&self, context: Context, extents: &[Extent]) -> Result<Shared> {
        // SAFETY: the caller's promise.
        self.within(context, || unsafe {
            if let [Extent { start, sharing: Sharing::Handle, .. }] = *extents {
                let mut handle = CUipcMemHandle([0; 64]);
                call!(self, cuIpcGetMemHandle(&mut handle, start))?;
                return Ok(Shared { bytes: handle.0.to_vec(), descriptors: Vec::new() });
            }
            Ok(Shared {
                bytes: extents.iter().flat_map(|extent| extent.len.to_le_bytes()).collect(),
                descriptors: extents.iter().map(|extent| self.export_chunk(extent.start)).collect::<Result<_>>()?,
            })
        })
    }

    fn import(&self, context: Context, Shared { bytes, descriptors }: Shared) -> Result<Mapping> {
        let lengths = Vec::from_iter(bytes.as_chunks().0.iter().map(|&len| u64::from_le_bytes(len)));
        self.within(context, || match bytes.try_into() {
            Ok(handle) if descriptors.is_empty() => {
                let (mut start, flags) = (0, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
                // SAFETY: it writes one address, and checks the handle.
                unsafe { call!(self, cuIpcOpenMemHandle_v2(&mut start, CUipcMemHandle(handle), flags)) }?;
                Ok(Mapping { start, chunks: Vec::new() })
            }
            _ if lengths.len() == descriptors.len() => self.map_chunks(context.ordinal, &lengths, &descriptors),
            _ => Err(error!(Exhausted, "{} of {} descriptors came; see ulimit -n", descriptors.len(), lengths.len())),
        })
    }

    unsafe fn export_dmabuf(&self, context: Context, address: u64, len: usize, is_filled: bool) -> Result<Dmabuf> {
        let export = self.functions.cuMemGetHandleForAddressRange;
        let export =
            export.ok_or_else(|| error!(Unsupported, "the CUDA driver lacks cuMemGetHandleForAddressRange"))?;
        if self.device_attribute(context, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) == 0 {
            return Err(error!(Unsupported, "GPU {} does not export dmabufs", context.ordinal));
        }
        if self.is_managed(address) {
            return Err(error!(Unsupported, "managed memory has no dmabuf"));
        }
        let flushes = self.device_attribute(context, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS);
        if is_filled && !self.orders_rdma_writes(context) && flushes & CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST == 0
        {
            return Err(error!(Unsupported, "GPU {} neither orders nor flushes RDMA writes", context.ordinal));
        }
        let page = rustix::param::page_size();
        let (offset, mut descriptor) = (address % page as u64, -1);
        let (start, pages) = (address - offset, (offset as usize + len).next_multiple_of(page));
        // SAFETY: the caller's promise. The first call reads one number, and the second writes a new descriptor.
        self.within(context, || unsafe {
            // A program's `cuMemcpy` must have landed when it returns. Virtual memory has no such attribute.
            _ = call!(
                self,
                cuPointerSetAttribute(ptr::from_ref(&1u32).cast(), CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, address)
            );
            let code = export((&raw mut descriptor).cast(), start, pages, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0);
            self.check("cuMemGetHandleForAddressRange", code)?;
            Ok(Dmabuf { descriptor: OwnedFd::from_raw_fd(descriptor), offset, len })
        })
    }

    fn flush_rdma_writes(&self, context: Context) -> Result<()> {
        if self.orders_rdma_writes(context) {
            return Ok(());
        }
        let (target, scope) =
            (CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX, CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER);
        // SAFETY: it has no conditions.
        self.within(context, || unsafe { call!(self, cuFlushGPUDirectRDMAWrites(target, scope)) })
    }

    unsafe fn unmap(&self, context: Context, Mapping { start, chunks }: &Mapping) {
        // SAFETY: the caller's promise.
        _ = self.within(context, || unsafe {
            if chunks.is_empty() {
                return call!(self, cuIpcCloseMemHandle(*start));
            }
            self.unmap_chunks(*start, chunks, chunks.iter().sum());
            Ok(())
        });
    }
}
