//! What a program does with the CUDA driver beside rucx, and the controls of its stand-in.

use std::ffi::{CStr, CString, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU32, Ordering};

use ucp::GpuBuffer;

fn symbol(name: &CStr) -> *mut c_void {
    // SAFETY: both take strings.
    let symbol = unsafe { libc::dlsym(libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW), name.as_ptr()) };
    assert!(!symbol.is_null(), "the driver has no {name:?}");
    symbol
}

/// Calls a function whose arguments are all integers or pointers, and gives its result.
fn call<const N: usize>(name: &CStr, given: [usize; N]) -> usize {
    let mut words = [0; 5];
    words[..N].copy_from_slice(&given);
    // SAFETY: such a function ignores further arguments. Each caller in this file passes what `cuda.h` asks for.
    unsafe {
        let function: extern "C" fn(usize, usize, usize, usize, usize) -> usize = std::mem::transmute(symbol(name));
        function(words[0], words[1], words[2], words[3], words[4])
    }
}

#[track_caller]
fn check<const N: usize>(name: &CStr, given: [usize; N]) {
    assert_eq!(call(name, given) as u32, 0, "{name:?}");
}

fn place<T>(value: &mut T) -> usize {
    std::ptr::from_mut(value).expose_provenance()
}

/// Calls a function whose first argument is the place for its result.
#[track_caller]
fn make(name: &CStr, [first, second, third, fourth]: [usize; 4]) -> usize {
    let mut made = 0usize;
    check(name, [place(&mut made), first, second, third, fourth]);
    made
}

/// Makes the primary context of the first device this thread's.
pub fn enter_context() {
    check(c"cuInit", [0]);
    check(c"cuCtxPushCurrent_v2", [make(c"cuDevicePrimaryCtxRetain", [0; 4])]);
}

pub fn current_context() -> usize {
    make(c"cuCtxGetCurrent", [0; 4])
}

pub fn has_context(device: usize) -> bool {
    let (mut flags, mut is_active) = (0u32, 0i32);
    check(c"cuDevicePrimaryCtxGetState", [device, place(&mut flags), place(&mut is_active)]);
    is_active != 0
}

/// Runs `action` while a graph is being captured, in the mode that restricts every thread.
pub fn while_capturing(action: impl FnOnce()) {
    let stream = make(c"cuStreamCreate", [1, 0, 0, 0]);
    check(c"cuStreamBeginCapture_v2", [stream, 0]);
    action();
    check(c"cuStreamEndCapture", [stream, place(&mut 0usize)]);
}

/// Whether an allocation has `CU_POINTER_ATTRIBUTE_SYNC_MEMOPS`.
pub fn synchronizes_copies(address: u64) -> bool {
    let mut value = 0usize;
    check(c"cuPointerGetAttributes", [1, place(&mut 6u32), place(&mut place(&mut value)), address as usize]);
    value != 0
}

/// The length of a chunk of virtual memory.
pub const CHUNK: usize = 2 << 20;

/// The ways in which a program allocates.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Allocator {
    Plain,
    /// Chunks of virtual memory that may be shared by descriptor, and those that may not.
    Virtual,
    PrivateVirtual,
    Pool,
    Managed,
}

impl Allocator {
    /// Memory that is never freed. It comes after [`enter_context`].
    pub fn allocate(self, len: usize) -> u64 {
        let address = match self {
            Self::Plain => make(c"cuMemAlloc_v2", [len, 0, 0, 0]),
            Self::Managed => make(c"cuMemAllocManaged", [len, 1, 0, 0]),
            Self::Pool => make(c"cuMemAllocAsync", [len, 0, 0, 0]),
            Self::Virtual | Self::PrivateVirtual => {
                let len = len.next_multiple_of(CHUNK);
                let start = make(c"cuMemAddressReserve", [len, 0, 0, 0]);
                // Pinned, the kinds of handle, and on device zero.
                let mut properties = [1, u32::from(self == Self::Virtual), 1, 0, 0, 0, 0, 0];
                for at in (start..start + len).step_by(CHUNK) {
                    let chunk = make(c"cuMemCreate", [CHUNK, place(&mut properties), 0, 0]);
                    check(c"cuMemMap", [at, CHUNK, 0, chunk, 0]);
                    check(c"cuMemRelease", [chunk]);
                }
                check(c"cuMemSetAccess", [start, len, place(&mut [1u32, 0, 3]), 1]);
                start
            }
        };
        check(c"cuStreamSynchronize", [0]);
        address as u64
    }

    /// A buffer of such memory that holds `bytes`, and begins inside a chunk.
    pub fn buffer(self, bytes: &[u8]) -> GpuBuffer {
        // SAFETY: it is never freed.
        let buffer = unsafe { GpuBuffer::from_raw(self.allocate(bytes.len() + 100) + 100, bytes.len()) }.unwrap();
        buffer.write(0, bytes).unwrap();
        buffer
    }
}

/// # Safety
/// It is from [`Allocator::Plain`], and no handle names it any more.
pub unsafe fn free(address: u64) {
    check(c"cuMemFree_v2", [address as usize]);
}

/// A program's stream, whose work is held up until it is [let go](Self::let_go). It comes after [`enter_context`].
pub struct Producer {
    pub stream: *mut c_void,
    word: &'static AtomicU32,
}

impl Producer {
    /// Its work is to fill `memory` with `value`.
    pub fn filling(memory: &GpuBuffer, value: u8) -> Self {
        let (stream, word) = (make(c"cuStreamCreate", [1, 0, 0, 0]), make(c"cuMemHostAlloc", [4096, 0, 0, 0]));
        // SAFETY: the pinned memory is never freed, and the device only reads it.
        let held = unsafe { AtomicU32::from_ptr(std::ptr::with_exposed_provenance_mut(word)) };
        held.store(0, Ordering::Relaxed);
        check(c"cuStreamWaitValue32_v2", [stream, word, 1, 0]);
        check(c"cuMemsetD8Async", [memory.address() as usize, value.into(), memory.len(), stream]);
        Self { stream: null_mut::<c_void>().with_addr(stream), word: held }
    }

    /// An event that stands for its work.
    pub fn event(&self) -> *mut c_void {
        let event = make(c"cuEventCreate", [2, 0, 0, 0]);
        check(c"cuEventRecord", [event, self.stream.addr()]);
        null_mut::<c_void>().with_addr(event)
    }

    /// What lets it go, from any thread.
    pub fn trigger(&self) -> impl FnOnce() + Send + use<> {
        let word = self.word;
        // Release: pairs with the device's read.
        move || word.store(1, Ordering::Release)
    }

    pub fn let_go(&self) {
        self.trigger()();
    }
}

pub mod stand_in {
    use super::*;

    #[derive(Clone, Copy)]
    pub enum Count {
        CopiedOnDevice,
        Imports,
        Mapped,
        PinnedBytes,
        Allocations,
        PendingCopies,
        /// The dmabufs that adapters have registered so far, and those that they have now.
        Registrations,
        Registered,
    }

    pub fn count(what: Count) -> usize {
        call(c"stand_in_count", [what as usize])
    }

    /// While it holds, no copy is made, so a call that waits for the device hangs.
    pub fn hold(holds: bool) {
        call(c"stand_in_hold", [holds.into()]);
    }

    /// Has a call fail from now on. An empty name ends that.
    pub fn fail(name: &str, code: usize) {
        call(c"stand_in_fail", [CString::new(name).unwrap().as_ptr().expose_provenance(), code]);
    }

    /// Whether the GPU sees an adapter's writes with no flush, and whether it offers one.
    pub fn order_rdma(is_ordered: bool, flushes: bool) {
        call(c"stand_in_order_rdma", [is_ordered.into(), flushes.into()]);
    }

    /// Fails the device for good.
    pub fn fault() {
        call(c"stand_in_fault", []);
    }
}
