//! Telling GPU memory from the host's, at no cost to a process that has not loaded CUDA.
//!
//! A program may load the driver at any time, and pass a device pointer in its very next call. So each call reads one
//! word, which is zero while the driver is certainly absent. On a host with a GPU that word is the link from the last
//! library that was loaded to the next, which the loader fills in.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};

use ucp::Buffer;

use crate::abi::*;
use crate::status::{Result, unsupported};

static ABSENT: AtomicUsize = AtomicUsize::new(0);
static LOADED: AtomicUsize = AtomicUsize::new(1);
static UNKNOWN: AtomicUsize = AtomicUsize::new(1);
/// Leads to one of those, or to a link. Relaxed throughout: whoever passes a device pointer has seen the driver loaded.
static WORD: AtomicPtr<AtomicUsize> = AtomicPtr::new(ptr::from_ref(&ABSENT).cast_mut());

/// The public start of the loader's `struct link_map`.
#[repr(C)]
struct LinkMap {
    _base: usize,
    _name: *const c_char,
    _dynamic: *const c_void,
    next: AtomicUsize,
}

/// False if no address is GPU memory.
#[inline(always)]
pub(crate) fn is_possible() -> bool {
    // SAFETY: it leads to a static, or into a library's record that is never freed.
    unsafe { &*WORD.load(Ordering::Relaxed) }.load(Ordering::Relaxed) != 0
}

/// Compiles a call twice. The copy with `NO_GPU` runs while no address is GPU memory, and so pays for one check only.
macro_rules! twice {
    ($(#[$attribute:meta])* unsafe extern "C" fn $call:ident<const $no_gpu:ident: bool>
        ($($name:ident: $type:ty),* $(,)?) -> $result:ty $body:block) => {
        $(#[$attribute])*
        unsafe extern "C" fn $call($($name: $type),*) -> $result {
            #[inline(always)]
            unsafe fn body<const $no_gpu: bool>($($name: $type),*) -> $result $body

            #[cold]
            #[inline(never)]
            unsafe extern "C" fn with_gpu($($name: $type),*) -> $result {
                // SAFETY: the caller's promise.
                unsafe { body::<false>($($name),*) }
            }

            // SAFETY: the caller's promise.
            unsafe { if $crate::state::gpu::is_possible() { with_gpu($($name),*) } else { body::<true>($($name),*) } }
        }
    };
}
pub(crate) use twice;

/// The link after the last library, which from now on stays loaded.
fn last_link() -> Option<&'static AtomicUsize> {
    unsafe extern "C" fn note(library: *mut libc::dl_phdr_info, _: usize, name: *mut c_void) -> c_int {
        // SAFETY: the loader's record is valid during the call, and `name` is the string below.
        unsafe { *name.cast::<CString>() = CStr::from_ptr((*library).dlpi_name).into() };
        0
    }
    let (mut name, mut record) = (CString::default(), ptr::null::<LinkMap>());
    // SAFETY: nothing is loaded by these calls. The handle is never closed, so the record stays.
    unsafe {
        libc::dl_iterate_phdr(Some(note), (&raw mut name).cast());
        let handle = libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        (!handle.is_null() && libc::dlinfo(handle, libc::RTLD_DI_LINKMAP, (&raw mut record).cast()) == 0)
            .then(|| &(*record).next)
    }
}

/// Looks for the driver, and tells whether it is loaded. From then on [`is_possible`] notices it.
pub(crate) fn look_for_driver() -> bool {
    static PUBLISHING: Mutex<()> = Mutex::new(());
    if ptr::eq(WORD.load(Ordering::Relaxed), &LOADED) {
        return true;
    }
    // The link is found first, so that a driver which is loaded after the look fills it in.
    let absent = if ucp::raw::gpu_is_installed() { last_link().unwrap_or(&UNKNOWN) } else { &ABSENT };
    let word = if ucp::raw::gpu_is_loaded() { &LOADED } else { absent };
    let _one_at_a_time = ucs::lock(&PUBLISHING);
    if !ptr::eq(WORD.load(Ordering::Relaxed), &LOADED) {
        WORD.store(ptr::from_ref(word).cast_mut(), Ordering::Relaxed);
    }
    ptr::eq(WORD.load(Ordering::Relaxed), &LOADED)
}

#[inline]
pub(crate) fn holds(address: *const c_void) -> bool {
    #[cold]
    fn ask(address: usize) -> bool {
        look_for_driver() && ucp::raw::is_gpu_memory(address as u64)
    }
    is_possible() && ask(address.addr())
}

/// # Safety
/// The memory stays until the buffer's operation has completed.
pub(crate) unsafe fn buffer(start: *const c_void, len: usize) -> Result<Buffer> {
    // SAFETY: the caller's promise.
    Ok(unsafe { ucp::raw::gpu_memory_for_one_operation(start.addr() as u64, len) }?.into())
}

/// What a client says of some memory.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum MemoryType {
    Host,
    Cuda,
    Unknown,
}

impl MemoryType {
    /// "Unknown" is the last type, so its number grows with the version. In 1.13 it was 5.
    pub(crate) fn read(memory_type: c_int, api_minor: u32) -> Result<Self> {
        match memory_type {
            UCS_MEMORY_TYPE_HOST => Ok(Self::Host),
            UCS_MEMORY_TYPE_CUDA | UCS_MEMORY_TYPE_CUDA_MANAGED if look_for_driver() => Ok(Self::Cuda),
            UCS_MEMORY_TYPE_CUDA | UCS_MEMORY_TYPE_CUDA_MANAGED => {
                Err(unsupported("CUDA memory without the CUDA driver"))
            }
            _ if memory_type >= if api_minor >= 22 { UCS_MEMORY_TYPE_UNKNOWN } else { 5 } => Ok(Self::Unknown),
            _ => Err(unsupported("the memory of other devices than CUDA's")),
        }
    }
}
