//! Owners of libibverbs' contexts, registrations and queues.
//!
//! A forked child shares these objects with its parent, so it lets go of them without destroying them.

use std::ffi::{CStr, c_char, c_int};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{fmt, io, mem};

use rustix::process::{Resource, getrlimit};
use ucs::{Error, Result, View, error};

use super::abi::*;
use super::events::{DeviceEvent, EventSource, Events};
use super::library::{self, Library};
use crate::Access;

/// Names the limit on locked memory where that is the likely cause: queues and registrations count against it.
fn failure(action: impl fmt::Display, error: io::Error) -> Error {
    match (error.raw_os_error(), getrlimit(Resource::Memlock).current) {
        (Some(libc::ENOMEM | libc::EPERM), Some(limit)) => {
            error!(Exhausted, "{action}: {error}; raise the limit on locked memory (ulimit -l is {} KiB)", limit >> 10)
        }
        _ => Error::system(action, error),
    }
}

/// For calls that give an object, or null and `errno`.
pub(super) fn made<T>(object: *mut T, action: impl fmt::Display) -> Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(|| failure(action, io::Error::last_os_error()))
}

/// For calls that give zero or an error number.
pub(super) fn checked(code: c_int, action: &str) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(failure(action, io::Error::from_raw_os_error(code.abs()))) }
}

/// # Safety
/// `text` is null or a C string.
unsafe fn string(text: *const c_char) -> String {
    // SAFETY: the caller's promise.
    if text.is_null() { String::new() } else { unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned() }
}

pub(super) fn status_text(status: u32) -> String {
    // SAFETY: the call takes any number, and gives a static string.
    library::load().map_or(String::new(), |library| unsafe { string((library.ibv_wc_status_str)(status)) })
}

fn set_nonblocking(descriptor: BorrowedFd<'_>) -> Result<()> {
    rustix::io::ioctl_fionbio(descriptor, true).map_err(|error| Error::system("preparing an event channel", error))
}

/// An open device with its protection domain.
pub(super) struct Context {
    raw: NonNull<ibv_context>,
    pub library: &'static Library,
    pub pd: NonNull<ibv_pd>,
    pub name: String,
    pub limits: ibv_device_attr,
    pub events: Events,
    /// Relaxed: it is only a count.
    registrations: AtomicU64,
    process: u32,
}

// SAFETY: libibverbs' calls are thread-safe.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    /// Opens the kernel's devices whose names `wanted` accepts. A host that has none loads no library.
    pub fn open_all(wanted: impl Fn(&str) -> bool) -> Vec<(String, Result<Self>)> {
        let names = library::kernel_devices().into_iter().filter(|name| wanted(name));
        names.map(|name| (name.clone(), Self::open_named(name))).collect()
    }

    fn open_named(name: String) -> Result<Self> {
        let (library, mut count) = (library::load()?, 0);
        // SAFETY: the list has `count` devices, which stay valid until it is freed; opened ones stay valid beyond.
        unsafe {
            let list = made((library.ibv_get_device_list)(&mut count), "listing devices")?.as_ptr();
            let mut devices = std::slice::from_raw_parts(list, count as usize).iter().copied();
            let opened = match devices.find(|&device| string((library.ibv_get_device_name)(device)) == name) {
                None => Err(error!(
                    Unsupported,
                    "libibverbs has no provider for it, or its node in /dev/infiniband is missing; install ibverbs-providers or the vendor's, and give a container that folder"
                )),
                Some(device) if (*device).transport_type != IBV_TRANSPORT_IB => {
                    Err(error!(Unsupported, "it is neither InfiniBand nor RoCE; use tcp"))
                }
                Some(device) => Self::open(library, device, name),
            };
            (library.ibv_free_device_list)(list);
            opened
        }
    }

    /// # Safety
    /// `device` is from a list that has not been freed.
    unsafe fn open(library: &'static Library, device: *mut ibv_device, name: String) -> Result<Self> {
        // SAFETY: each call gets live objects, and zeros are valid attributes.
        unsafe {
            let raw = made((library.ibv_open_device)(device), format_args!("opening {name}"))?;
            let pd = made((library.ibv_alloc_pd)(raw.as_ptr()), "making a protection domain")
                .inspect_err(|_| _ = (library.ibv_close_device)(raw.as_ptr()))?;
            let mut context = Self {
                raw,
                library,
                pd,
                name,
                limits: mem::zeroed(),
                events: Events::default(),
                registrations: 0.into(),
                process: std::process::id(),
            };
            checked((library.ibv_query_device)(raw.as_ptr(), &mut context.limits), "querying a device")?;
            set_nonblocking(context.as_fd())?;
            Ok(context)
        }
    }

    pub fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }

    pub fn registrations(&self) -> u64 {
        self.registrations.load(Ordering::Relaxed)
    }

    /// Whether one registration can stand for all of this process's memory, in our own reads and writes.
    fn pages_on_demand(&self) -> bool {
        let (raw, words) = (self.raw.as_ptr(), self.raw.as_ptr().cast::<usize>());
        // SAFETY: each word is read only once the last has shown that it is there. Zeros are valid attributes, and the
        // call fills no more of them than it is told.
        let offered = unsafe {
            let needed = WORDS_TO_QUERY_DEVICE * size_of::<usize>() + size_of::<ibv_context>();
            if (*raw).abi_compat != usize::MAX || *words.sub(WORDS_TO_SIZE) < needed {
                return false;
            }
            let mut attributes: ibv_device_attr_ex = mem::zeroed();
            let query = *words.sub(WORDS_TO_QUERY_DEVICE).cast::<Option<QueryDevice>>();
            if query.is_none_or(|query| query(raw, ptr::null(), &mut attributes, size_of_val(&attributes)) != 0) {
                return false;
            }
            attributes.odp_caps
        };
        let general = IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT;
        let requests = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_WRITE | IBV_ODP_SUPPORT_READ;
        offered.general_caps & general == general && offered.rc_odp_caps & requests == requests
    }

    pub fn port(&self, number: u8) -> Result<ibv_port_attr> {
        // SAFETY: zeros are valid attributes, and the context is open.
        unsafe {
            let mut port = mem::zeroed();
            checked((self.library.ibv_query_port)(self.raw.as_ptr(), number, &mut port), "querying a port")
                .map(|()| port)
        }
    }

    /// The valid GIDs of all ports, of which there are at most `most`.
    pub fn gids(&self, most: usize) -> Result<Vec<ibv_gid_entry>> {
        // SAFETY: zeros are a valid entry, and the call writes at most `most`.
        unsafe {
            let mut entries = vec![mem::zeroed::<ibv_gid_entry>(); most];
            let count = (self.library._ibv_query_gid_table)(
                self.raw.as_ptr(),
                entries.as_mut_ptr(),
                most,
                0,
                size_of::<ibv_gid_entry>(),
            );
            checked(count.min(0) as c_int, "reading the GID table")?;
            entries.truncate(count as usize);
            Ok(entries)
        }
    }

    /// An entry of a port's table of partition keys.
    pub fn partition_key(&self, port: u8, index: u16) -> Option<u16> {
        let mut key = 0;
        // SAFETY: the context is open.
        let code = unsafe { (self.library.ibv_query_pkey)(self.raw.as_ptr(), port, index.into(), &mut key) };
        (code == 0).then(|| u16::from_be(key))
    }
}

impl EventSource for Context {
    fn name(&self) -> &str {
        &self.name
    }

    fn next_event(&self) -> Option<DeviceEvent> {
        // SAFETY: zeros are a valid event. Its type tells which element is set, and destroying
        // that element waits for the acknowledgement.
        unsafe {
            let mut event: ibv_async_event = mem::zeroed();
            if (self.library.ibv_get_async_event)(self.raw.as_ptr(), &mut event) != 0 {
                return None;
            }
            let kind = event.event_type;
            let names_a_pair = matches!(
                kind,
                IBV_EVENT_QP_FATAL | IBV_EVENT_QP_REQ_ERR | IBV_EVENT_QP_ACCESS_ERR | IBV_EVENT_QP_LAST_WQE_REACHED
            );
            let text = string((self.library.ibv_event_type_str)(kind));
            let read = DeviceEvent { kind, text, queue_pair: names_a_pair.then(|| (*event.qp).qp_num) };
            (self.library.ibv_ack_async_event)(&mut event);
            Some(read)
        }
    }
}

/// Readable when there is an incident.
impl AsFd for Context {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open as long as the context.
        unsafe { BorrowedFd::borrow_raw((*self.raw.as_ptr()).async_fd) }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if !self.is_inherited() {
            // SAFETY: everything made on the context holds it, so is gone.
            unsafe {
                (self.library.ibv_dealloc_pd)(self.pd.as_ptr());
                (self.library.ibv_close_device)(self.raw.as_ptr());
            }
        }
    }
}

/// A registration. The device reaches the bytes at the addresses from `base` up, until this is dropped.
pub(crate) struct Memory {
    raw: NonNull<ibv_mr>,
    pub base: u64,
    pub lkey: u32,
    pub rkey: u32,
    context: Arc<Context>,
}

// SAFETY: libibverbs' calls are thread-safe.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

impl Memory {
    /// Lets peers do what `remote` says, and with `filled`, lets our own requests write there.
    ///
    /// # Safety
    /// Bytes that peers may write must stay valid for that, with no reference to them, until this is dropped.
    pub(super) unsafe fn register(
        context: &Arc<Context>,
        bytes: View<'_>,
        base: u64,
        remote: Access,
        filled: bool,
    ) -> Result<Self> {
        let grants = [
            (filled || remote.intersects(Access::WRITE | Access::ATOMIC), IBV_ACCESS_LOCAL_WRITE),
            (remote.contains(Access::READ), IBV_ACCESS_REMOTE_READ),
            (remote.contains(Access::WRITE), IBV_ACCESS_REMOTE_WRITE),
            (remote.contains(Access::ATOMIC), IBV_ACCESS_REMOTE_ATOMIC),
        ];
        let flags = grants.iter().filter(|(granted, _)| *granted).fold(0, |all, (_, flag)| all | flag);
        Self::new(context, bytes.as_ptr().cast_mut(), bytes.len(), base, flags)
    }

    /// All of this process's memory, with no page pinned, if the device offers that. Peers get no right to it.
    /// The first is for sources and the second for destinations, since mlx5 faults every page of the second for writing.
    pub(super) fn on_demand(context: &Arc<Context>) -> Option<Result<[Arc<Self>; 2]>> {
        let all =
            |flags| Self::new(context, ptr::null_mut(), usize::MAX, 0, IBV_ACCESS_ON_DEMAND | flags).map(Arc::new);
        context.pages_on_demand().then(|| Ok([all(0)?, all(IBV_ACCESS_LOCAL_WRITE)?]))
    }

    /// Registers `len` bytes of a dmabuf: with `filled` for our own requests to write, and otherwise for peers to read.
    pub(super) fn of_dmabuf(
        context: &Arc<Context>,
        dmabuf: BorrowedFd<'_>,
        offset: u64,
        len: usize,
        base: u64,
        filled: bool,
    ) -> Result<Self> {
        let register = context.library.ibv_reg_dmabuf_mr;
        let register = register.ok_or_else(|| error!(Unsupported, "libibverbs lacks ibv_reg_dmabuf_mr"))?;
        let flags = if filled { IBV_ACCESS_LOCAL_WRITE } else { IBV_ACCESS_REMOTE_READ };
        context.registrations.fetch_add(1, Ordering::Relaxed);
        // SAFETY: the kernel checks the descriptor and the range, and keeps the dmabuf. Peers cannot write it.
        unsafe {
            let raw = NonNull::new(register(context.pd.as_ptr(), offset, len, base, dmabuf.as_raw_fd(), flags));
            // The limit on locked memory is no cause here: these are not the host's pages.
            let raw = raw.ok_or_else(io::Error::last_os_error).map_err(|error| {
                Error::system(format_args!("registering a dmabuf of {len} bytes with {}", context.name), error)
            })?;
            Ok(Self { raw, base, lkey: raw.as_ref().lkey, rkey: raw.as_ref().rkey, context: context.clone() })
        }
    }

    fn new(context: &Arc<Context>, start: *mut u8, len: usize, base: u64, flags: c_int) -> Result<Self> {
        context.registrations.fetch_add(1, Ordering::Relaxed);
        // SAFETY: the kernel checks the range. The device touches it only for requests, and for peers as `register` says.
        unsafe {
            let raw = (context.library.ibv_reg_mr_iova)(context.pd.as_ptr(), start.cast(), len, base, flags);
            let raw = made(raw, format_args!("registering {len} bytes with {}", context.name))?;
            Ok(Self { raw, base, lkey: raw.as_ref().lkey, rkey: raw.as_ref().rkey, context: context.clone() })
        }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if !self.context.is_inherited() {
            // SAFETY: the registration is ours. A request that still names it fails.
            unsafe { (self.context.library.ibv_dereg_mr)(self.raw.as_ptr()) };
        }
    }
}

/// A completion queue with its event channel, and a shared receive queue. Null stands for "not made yet".
pub(super) struct Queues {
    channel: *mut ibv_comp_channel,
    pub cq: *mut ibv_cq,
    pub srq: *mut ibv_srq,
    poll_cq: PollCq,
    req_notify_cq: NotifyCq,
    post_srq_recv: PostReceive,
    pub post_send: PostSend,
    pub context: Arc<Context>,
}

// SAFETY: libibverbs' calls are thread-safe.
unsafe impl Send for Queues {}
// SAFETY: as above.
unsafe impl Sync for Queues {}

/// Requests or completions in one call.
pub(super) const BURST: usize = 16;

impl Queues {
    pub fn new(context: &Arc<Context>, completions: u32, receives: u32) -> Result<Arc<Self>> {
        let (raw, none) = (context.raw.as_ptr(), ptr::null_mut());
        // SAFETY: the context is open, and its calls do not change.
        let ops = unsafe { (*raw).ops };
        let (Some(poll_cq), Some(req_notify_cq), Some(post_srq_recv), Some(post_send)) =
            (ops.poll_cq, ops.req_notify_cq, ops.post_srq_recv, ops.post_send)
        else {
            return Err(error!(Unsupported, "the provider of {} lacks a call that is needed", context.name));
        };
        let (channel, cq, srq) = (ptr::null_mut(), ptr::null_mut(), ptr::null_mut());
        let mut queues =
            Self { channel, cq, srq, poll_cq, req_notify_cq, post_srq_recv, post_send, context: context.clone() };
        let attr = ibv_srq_attr { max_wr: receives, max_sge: 1, srq_limit: 0 };
        // SAFETY: each call gets live objects.
        unsafe {
            queues.channel =
                made((context.library.ibv_create_comp_channel)(raw), "making a completion channel")?.as_ptr();
            let cq = (context.library.ibv_create_cq)(raw, completions as c_int, none, queues.channel, 0);
            queues.cq = made(cq, "making a completion queue")?.as_ptr();
            let srq = (context.library.ibv_create_srq)(
                context.pd.as_ptr(),
                &mut ibv_srq_init_attr { srq_context: none, attr },
            );
            queues.srq = made(srq, "making a shared receive queue")?.as_ptr();
        }
        set_nonblocking(queues.as_fd())?;
        Ok(Arc::new(queues))
    }

    /// Appends up to a burst of completions, and tells whether there may be more.
    #[inline]
    pub fn poll(&self, completions: &mut Vec<ibv_wc>) -> bool {
        completions.reserve(BURST);
        // SAFETY: the vector has room for a burst, and the call fills as many as it counts.
        unsafe {
            let count = (self.poll_cq)(self.cq, BURST as i32, completions.as_mut_ptr().add(completions.len())).max(0);
            completions.set_len(completions.len() + count as usize);
            count as usize == BURST
        }
    }

    /// Makes the channel unreadable until the next completion. One that is queued already does not count.
    pub fn arm(&self) -> bool {
        let (mut cq, mut unused) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the objects are live, and each event is acknowledged once.
        unsafe {
            while (self.context.library.ibv_get_cq_event)(self.channel, &mut cq, &mut unused) == 0 {
                (self.context.library.ibv_ack_cq_events)(cq, 1);
            }
            (self.req_notify_cq)(self.cq, 0) == 0
        }
    }

    /// Posts buffers to receive into. The address of each is the id of its completion.
    ///
    /// # Safety
    /// The buffers must be left alone until their completions.
    pub unsafe fn post_receives(&self, buffers: &mut [ibv_sge]) -> Result<()> {
        for burst in buffers.chunks_mut(BURST) {
            let mut list = [const { mem::MaybeUninit::<ibv_recv_wr>::uninit() }; BURST];
            let mut next = ptr::null_mut();
            for (request, buffer) in list.iter_mut().zip(burst) {
                next = request.write(ibv_recv_wr { wr_id: buffer.addr, next, sg_list: buffer, num_sge: 1 });
            }
            // SAFETY: the list lives through the call, which copies it.
            checked(unsafe { (self.post_srq_recv)(self.srq, next, &mut ptr::null_mut()) }, "posting receive buffers")?;
        }
        Ok(())
    }
}

/// The completion channel.
impl AsFd for Queues {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: `new` gives out only queues that have a channel.
        unsafe { BorrowedFd::borrow_raw((*self.channel).fd) }
    }
}

impl Drop for Queues {
    fn drop(&mut self) {
        if self.context.is_inherited() {
            return;
        }
        // SAFETY: queue pairs hold the queues, so are gone.
        unsafe {
            _ = NonNull::new(self.srq).map(|srq| (self.context.library.ibv_destroy_srq)(srq.as_ptr()));
            _ = NonNull::new(self.cq).map(|cq| (self.context.library.ibv_destroy_cq)(cq.as_ptr()));
            _ = NonNull::new(self.channel)
                .map(|channel| (self.context.library.ibv_destroy_comp_channel)(channel.as_ptr()));
        }
    }
}
