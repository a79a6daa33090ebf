//! Two ways to get the file that holds a local peer's allocated regions.
//!
//! Opening the owner's descriptor through `/proc` needs nothing of the owner. The system refuses that across PID
//! namespaces, and for an owner that may not be traced. Then the peer sends the file's id to the socket of the owner's
//! domain, and the owner's async thread answers with the descriptor.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{self, Mode, OFlags};
use rustix::net::{self, RecvFlags, SocketAddrUnix};

use super::arena::Arena;
use super::file::{Location, label};
use crate::acceptor::{Handshake, local_socket};
use crate::sys;

/// Opens the file through `/proc`. The process id may be a stranger's here, so the file's random name must prove it.
pub(super) fn open_through_proc(location: Location) -> io::Result<OwnedFd> {
    let name = format!("/memfd:{} (deleted)", label(location.file.get()));
    let check = |link: &str| match std::fs::read_link(link)? {
        target if target == Path::new(&name) => Ok(()),
        _ => Err(io::Error::other("the process id is not the owner's here")),
    };
    // Opening a stranger's pipe or device could wait or have effects, so nothing is opened before it is known.
    let theirs = format!("/proc/{}/fd/{}", location.process, location.descriptor);
    check(&theirs)?;
    let pinned = fs::open(&theirs, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let ours = format!("/proc/thread-self/fd/{}", pinned.as_raw_fd());
    check(&ours)?;
    if fs::fstat(&pinned)?.st_uid != rustix::process::geteuid().as_raw() {
        return Err(io::Error::other("the file is another user's"));
    }
    Ok(fs::open(&ours, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?)
}

/// Asks the domain at `address` for a file, without waiting. Gives the socket on which the answer will come.
pub(super) fn request(address: &SocketAddrUnix, file: u64) -> io::Result<OwnedFd> {
    let socket = local_socket()?;
    net::connect(&socket, address)?;
    sys::trusted_peer(socket.as_fd())?;
    sys::send(&socket, &file.to_le_bytes())?;
    Ok(socket)
}

/// Reads the answer to a [`request`].
pub(super) fn receive(socket: &OwnedFd) -> io::Result<OwnedFd> {
    Ok(sys::receive_descriptor(socket.as_fd(), &mut [0])?.1)
}

/// Answers requests.
pub(super) struct FileServer(pub Arc<Arena>);

impl Handshake for FileServer {
    type State = ();

    fn advance(&self, socket: &OwnedFd, (): &mut ()) -> io::Result<()> {
        let mut id = [0; 8];
        net::recv(socket, &mut id, RecvFlags::DONTWAIT)?;
        sys::trusted_peer(socket.as_fd())?;
        let file = self.0.descriptor(u64::from_le_bytes(id)).ok_or(io::ErrorKind::NotFound)?;
        sys::send_descriptor(socket.as_fd(), &[0], file.as_fd())
    }

    fn admit(&self, _: Arc<OwnedFd>, (): ()) {}
}

#[cfg(test)]
mod tests {
    use super::super::access::Access;
    use super::*;

    #[test]
    fn only_the_file_of_that_name_is_opened() {
        let arenas = [(); 2].map(|()| Arena::default());
        let [own, other] =
            arenas.each_ref().map(|arena| arena.allocate(1, Access::all(), 1, None).unwrap().entry().location());
        open_through_proc(own).unwrap();
        let refusal = open_through_proc(Location { descriptor: other.descriptor, ..own }).unwrap_err();
        assert!(refusal.to_string().contains("not the owner's"), "{refusal}");
    }
}
