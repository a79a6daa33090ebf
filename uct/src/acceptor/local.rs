//! The Unix sockets of interfaces and domains: their names, and their files where a directory is configured.

use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use ucs::{Error, Result, Settings, fork};

/// The flags of every socket.
pub(crate) const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

fn socket_name(id: u64) -> String {
    format!("rucx-{id:016x}")
}

pub(crate) fn local_socket() -> io::Result<OwnedFd> {
    Ok(fork::private_socket(|| net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None))?)
}

/// Where the interface or domain `id` listens: in the configured directory, or else under an abstract name.
pub(crate) fn local_address(settings: &Settings, id: u64) -> io::Result<SocketAddrUnix> {
    Ok(match settings.shm_directory() {
        Some(directory) => SocketAddrUnix::new(directory.join(socket_name(id)))?,
        None => SocketAddrUnix::new_abstract_name(socket_name(id).as_bytes())?,
    })
}

/// Binds a socket to the [`local_address`] of `id`, and gives its file too if it has one.
pub(super) fn bind(settings: &Settings, id: u64) -> Result<(OwnedFd, Option<PathBuf>)> {
    let directory = settings.shm_directory().as_deref();
    let bind = || match directory {
        Some(directory) => sweep(directory).and_then(|()| bind_in(directory, id)),
        None => {
            local_socket().and_then(|socket| Ok(net::bind(&socket, &local_address(settings, id)?).map(|()| socket)?))
        }
    };
    let place = directory.map(|path| format!(" in RUCX_SHM_DIR={}", path.display())).unwrap_or_default();
    let socket = bind().map_err(|error| Error::system(format_args!("making a Unix socket{place}"), error))?;
    Ok((socket, directory.map(|directory| directory.join(socket_name(id)))))
}

/// Removes the sockets of dead processes.
fn sweep(directory: &Path) -> io::Result<()> {
    use std::os::unix::fs::FileTypeExt;

    for entry in std::fs::read_dir(directory)?.flatten() {
        if entry.file_name().to_string_lossy().starts_with("rucx-")
            && entry.file_type().is_ok_and(|kind| kind.is_socket())
            && let Ok(address) = SocketAddrUnix::new(entry.path())
            && net::connect(local_socket()?, &address) == Err(Errno::CONNREFUSED)
        {
            _ = std::fs::remove_file(entry.path());
        }
    }
    Ok(())
}

/// A socket that is bound and not yet listening looks dead to a sweeper, so it gets its name only afterwards.
/// A lock would do too, but then a stopped process could keep all others from starting.
fn bind_in(directory: &Path, id: u64) -> io::Result<OwnedFd> {
    loop {
        let (socket, draft) = (local_socket()?, directory.join(socket_name(ucs::random()?)));
        net::bind(&socket, &SocketAddrUnix::new(&draft)?)?;
        net::listen(&socket, i32::MAX)?;
        match std::fs::rename(&draft, directory.join(socket_name(id))) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            renamed => return renamed.map(|()| socket),
        }
    }
}
