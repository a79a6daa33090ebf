//! Strings, streams, handles, byte blocks and addresses across the boundary.

use std::borrow::Cow;
use std::ffi::{CStr, c_char};
use std::net::SocketAddr;
use std::{ptr, slice};

use libc::{FILE, sockaddr_storage};
use rustix::net::SocketAddrAny;
use ucp::Address;

use crate::abi::*;
use crate::status::{Failure, Result, invalid};

/// # Safety
/// `text` is null, or a C string that outlives the result.
pub(crate) unsafe fn string<'a>(text: *const c_char) -> Option<Cow<'a, str>> {
    // SAFETY: the caller's promise.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy())
}

/// An entity's name, cut to fit.
pub(crate) fn name(text: &str) -> Name {
    let mut name = [0; UCP_ENTITY_NAME_MAX];
    name[..UCP_ENTITY_NAME_MAX - 1].iter_mut().zip(text.bytes()).for_each(|(to, byte)| *to = byte as c_char);
    name
}

/// # Safety
/// `stream` is open for writing. It may have no descriptor.
pub(crate) unsafe fn print(stream: *mut FILE, text: &str) {
    // SAFETY: the caller's promise.
    unsafe { libc::fwrite(text.as_ptr().cast(), 1, text.len(), stream) };
}

/// Writes `lines` as comments.
///
/// # Safety
/// As for [`print()`].
pub(crate) unsafe fn print_comment(stream: *mut FILE, lines: &str) {
    // SAFETY: the caller's promise.
    lines.lines().for_each(|line| unsafe { print(stream, &format!("# {line}\n")) });
}

pub(crate) fn into_handle<T>(value: T) -> *mut T {
    Box::into_raw(Box::new(value))
}

/// Takes back what [`into_handle`] gave out.
///
/// # Safety
/// `handle` is null or came from there, and is not used again.
pub(crate) unsafe fn from_handle<T>(handle: *mut T) -> Option<Box<T>> {
    // SAFETY: the caller's promise.
    (!handle.is_null()).then(|| unsafe { Box::from_raw(handle) })
}

/// Copies bytes into a zeroed block of at least `room` bytes, for `free`.
pub(crate) fn into_block(bytes: &[u8], room: usize) -> Result<Opaque> {
    // SAFETY: the block is new, and long enough.
    unsafe {
        let block = ptr::NonNull::new(libc::calloc(room.max(bytes.len()), 1)).ok_or(Failure::new(UCS_ERR_NO_MEMORY))?;
        block.as_ptr().cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        Ok(block.as_ptr())
    }
}

/// An address or a key, for which C passes no length: `measure` finds it in the first `prefix` bytes.
///
/// # Safety
/// `start` is null, or leads to `prefix` bytes and, if those are ours, to as many as they say.
pub(crate) unsafe fn packed<'a>(
    start: *const u8,
    prefix: usize,
    measure: fn(&[u8]) -> ucp::Result<usize>,
) -> Result<&'a [u8]> {
    // SAFETY: the caller's promise.
    unsafe {
        let len = measure(if start.is_null() { &[] } else { slice::from_raw_parts(start, prefix) })?;
        Ok(slice::from_raw_parts(start, len))
    }
}

/// # Safety
/// As for [`packed`].
pub(crate) unsafe fn read_address(bytes: *const u8) -> Result<Address> {
    // SAFETY: the caller's promise.
    Ok(Address::from_bytes(unsafe { packed(bytes, Address::PREFIX, Address::packed_len) }?)?)
}

/// # Safety
/// The address has the length that it claims.
pub(crate) unsafe fn read_socket_address(socket: ucs_sock_addr_t) -> Result<SocketAddr> {
    let lengths = size_of::<libc::sockaddr_in>()..=size_of::<sockaddr_storage>();
    let refused = || invalid("the socket address is neither IPv4 nor IPv6");
    if socket.addr.is_null() || !lengths.contains(&(socket.addrlen as usize)) {
        return Err(refused());
    }
    // SAFETY: the caller's promise, and the length fits.
    unsafe { SocketAddrAny::read(socket.addr.cast(), socket.addrlen) }.try_into().map_err(|_| refused())
}

pub(crate) fn socket_address(address: SocketAddr) -> sockaddr_storage {
    let address = SocketAddrAny::from(address);
    // SAFETY: zeros are a valid storage, which holds an address of any family.
    unsafe {
        let mut storage: sockaddr_storage = std::mem::zeroed();
        (&raw mut storage).cast::<u8>().copy_from(address.as_ptr().cast(), address.addr_len() as usize);
        storage
    }
}
