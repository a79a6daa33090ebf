//! A *lease* is a Unix socket that stands for one mapping of one process's GPU memory in another.
//!
//! ```text
//! importer:  export's id, process's id  ->                  maps ... copies ...        unmaps, hangs up
//! exporter:                                  Grant  ->                           recalls by hanging up
//! ```
//! A thread of each process does its side, so no step needs a call by the program, and progress never waits for the
//! driver to map or unmap. The death of either side hangs up too.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::OnceLock;

use rustix::io::Errno;
use rustix::net::{self, RecvAncillaryMessage, RecvFlags, SendAncillaryMessage, SendFlags};
use ucs::{AsyncContext, Error, Result, error};

use super::driver::Shared;

/// The most chunks of one mapping. Their descriptors go in one packet.
pub const CHUNKS: usize = 128;
const LONGEST_PACKET: usize = 2048;

struct Service {
    events: AsyncContext,
    process: u64,
}

fn service() -> Result<&'static Service> {
    static SERVICE: OnceLock<Service> = OnceLock::new();
    match SERVICE.get() {
        Some(service) if service.events.is_inherited() => Err(error!(Unsupported, "a forked child cannot use a GPU")),
        Some(service) => Ok(service),
        None => {
            let service = Service { events: AsyncContext::threaded()?, process: ucs::random()? };
            Ok(SERVICE.get_or_init(|| service))
        }
    }
}

/// The thread that serves leases. Unlike a context's, its handlers may wait for the driver.
pub fn thread() -> Result<&'static AsyncContext> {
    service().map(|service| &service.events)
}

/// Tells processes apart, whatever their PID namespaces.
pub fn process_id() -> Result<u64> {
    service().map(|service| service.process)
}

/// An exporter's answer, with the length of the memory.
pub enum Grant {
    Shared(u64, Shared),
    /// For its own process: the address.
    Local(u64, u64),
    Refused(String),
}

impl Grant {
    /// Sends a kind (1 byte), a length (8) and a body.
    pub fn send(self, socket: &OwnedFd) -> io::Result<()> {
        let (kind, len, Shared { bytes, descriptors }) = match self {
            Self::Shared(len, shared) => (0, len, shared),
            Self::Local(len, start) => (1, len, Shared { bytes: start.to_le_bytes().into(), ..Shared::default() }),
            Self::Refused(why) => (2, 0, Shared { bytes: why.into(), ..Shared::default() }),
        };
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(CHUNKS))];
        let descriptors = Vec::from_iter(descriptors.iter().map(AsFd::as_fd));
        let mut control = net::SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(&descriptors));
        }
        let packet = [&[kind][..], &len.to_le_bytes(), &bytes].concat();
        net::sendmsg(socket, &[IoSlice::new(&packet)], &mut control, SendFlags::NOSIGNAL | SendFlags::DONTWAIT)?;
        Ok(())
    }

    /// `None` if it has not come.
    pub fn receive(socket: &OwnedFd) -> Option<Self> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(CHUNKS))];
        let (mut packet, mut control) = ([0; LONGEST_PACKET], net::RecvAncillaryBuffer::new(&mut space));
        let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
        let count = match net::recvmsg(socket, &mut [IoSliceMut::new(&mut packet)], &mut control, flags) {
            Ok(received) => received.bytes,
            Err(Errno::AGAIN) => return None,
            Err(error) => return Some(Self::Refused(Error::system("reading its answer", error).cause().to_owned())),
        };
        let mut descriptors = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(more) = message {
                descriptors.extend(more);
            }
        }
        let Some(([kind, len @ ..], body)) = packet[..count].split_first_chunk::<9>() else {
            return Some(Self::Refused("it has taken the memory back".to_owned()));
        };
        Some(match (kind, body.try_into()) {
            (0, _) => Self::Shared(u64::from_le_bytes(*len), Shared { bytes: body.to_vec(), descriptors }),
            (1, Ok(start)) => Self::Local(u64::from_le_bytes(*len), u64::from_le_bytes(start)),
            _ => Self::Refused(String::from_utf8_lossy(body).into_owned()),
        })
    }
}

/// Whether the other side has hung up. Nothing else is left to read by then.
pub fn has_hung_up(socket: &OwnedFd) -> bool {
    net::recv(socket, &mut [0; 1], RecvFlags::DONTWAIT | RecvFlags::PEEK) != Err(Errno::AGAIN)
}
