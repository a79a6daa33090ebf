//! One connection of a bond: a socket, which any thread may use, or a link of a device, which only the owner can.

use std::collections::VecDeque;
use std::io;
use std::net::IpAddr;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, RecvFlags, Shutdown, sockopt};
use ucs::{Error, HandlerId, Result, View, error};
use zerocopy::IntoBytes;

use super::super::frame::WINDOW;
use super::super::silence::Suspicion;
use super::incoming::{Incoming, Space};
use super::outgoing::Outgoing;
use super::record::{self, HEADER, Header};
use super::splice::{Splice, Splicer};
use crate::sys;

/// What one read takes while it is not known where the bytes belong.
const PROBE: usize = 4096;

/// A path's two addresses, ours first.
pub(crate) type Ends = (IpAddr, IpAddr);

/// A connected socket. The simulation has its own.
pub(crate) trait Pipe: AsFd + Send + Sync {
    fn send(&self, parts: [View<'_>; 3]) -> io::Result<usize>;

    /// For how long the peer's host has not answered.
    fn silence(&self) -> Duration;

    /// Whether the peer's host has all that was sent.
    fn is_delivered(&self) -> bool;

    /// Ends it. Unless it is `orderly`, what has not been delivered is dropped.
    fn close(&self, orderly: bool);
}

impl Pipe for OwnedFd {
    fn send(&self, parts: [View<'_>; 3]) -> io::Result<usize> {
        sys::send_views(self.as_fd(), parts)
    }

    fn silence(&self) -> Duration {
        sys::tcp_silence(self.as_fd())
    }

    fn is_delivered(&self) -> bool {
        sys::tcp_unacknowledged(self.as_fd()) == 0
    }

    fn close(&self, orderly: bool) {
        _ = if orderly {
            net::shutdown(self, Shutdown::Write)
        } else {
            sockopt::set_socket_linger(self, Some(Duration::ZERO))
        };
    }
}

/// Drops what has come on a socket, and tells whether that is the last.
pub(super) fn discard_input(pipe: &dyn Pipe) -> bool {
    let last = (0..256)
        .map(|_| net::recv(pipe, &mut [0; 16 * 1024], RecvFlags::DONTWAIT))
        .find(|read| !matches!(read, Ok((1.., _))));
    last != Some(Err(Errno::AGAIN))
}

/// Names a link of one of an interface's RDMA ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct DeviceLink {
    pub port: usize,
    pub link: u32,
}

/// The owner's devices, for as long as one of its calls lasts.
pub(super) trait DeviceSender {
    /// The longest slice in one record.
    fn longest_slice(&self, link: DeviceLink) -> usize;

    /// Sends a whole record, unless there is no room.
    fn send(&mut self, link: DeviceLink, header: &Header, slice: &[u8]) -> bool;
}

pub(super) type Devices<'a, 'b> = Option<&'a mut (dyn DeviceSender + 'b)>;

pub(super) enum Carrier {
    Socket(Socket),
    /// It carries no slices while it is in doubt: until the device has confirmed what it was given.
    Device {
        link: DeviceLink,
        is_in_doubt: bool,
    },
}

pub(super) struct Path {
    pub carrier: Carrier,
    /// Its place among the bond's rails.
    pub rail: usize,
    /// The slices that it was given, and that the peer may not have consumed.
    given: VecDeque<Range<u64>>,
}

impl Path {
    pub fn new(carrier: Carrier, rail: usize) -> Self {
        Self { carrier, rail, given: VecDeque::new() }
    }

    pub fn socket(&mut self) -> Option<&mut Socket> {
        if let Carrier::Socket(socket) = &mut self.carrier { Some(socket) } else { None }
    }

    pub fn is_socket(&self) -> bool {
        matches!(self.carrier, Carrier::Socket(_))
    }

    pub fn is_in_doubt(&self) -> bool {
        matches!(self.carrier, Carrier::Device { is_in_doubt: true, .. })
    }

    pub fn note_given(&mut self, slice: Range<u64>, consumed: u64) {
        while self.given.front().is_some_and(|oldest| oldest.end <= consumed) {
            self.given.pop_front();
        }
        match self.given.back_mut() {
            Some(last) if last.end == slice.start => last.end = slice.end,
            _ => self.given.push_back(slice),
        }
    }

    pub fn has_unconsumed(&self, consumed: u64) -> bool {
        self.given.iter().any(|slice| slice.end > consumed)
    }

    pub fn take_given(&mut self) -> VecDeque<Range<u64>> {
        std::mem::take(&mut self.given)
    }
}

pub(super) struct Socket {
    pipe: Arc<dyn Pipe>,
    /// It carries the slices alone, with no headers.
    is_plain: bool,
    /// The record that is being written: its header, how much of that is left, and what is left of its slice.
    leaving: (Header, usize, Range<u64>),
    /// Holds the next bytes of that slice, if they are on their way by reference.
    splice: Option<Splice>,
    /// The record that is being read: its header, how much of that has come, and what is missing of its slice.
    arriving: (Header, usize, Range<u64>),
    /// It has refused bytes, and has not reported room since.
    is_blocked: bool,
    /// It has sent a record since the last heartbeat was due.
    has_spoken: bool,
    /// The owner's epoll set has it.
    is_watched: bool,
    /// The async thread's wait for room.
    pub watcher: Option<HandlerId>,
    pub suspicion: Suspicion,
}

/// Why a socket cannot be read on.
pub(super) enum Broken {
    Lost(Error),
    /// The peer has broken the protocol.
    Violation(Error),
}

/// The count of bytes that a read has given.
fn receive(result: Result<usize, Errno>) -> Result<usize, Broken> {
    match result {
        Ok(0) => Err(Broken::Lost(error!(PeerFailed, "its process ended, or it closed the connection by force"))),
        Ok(count) => Ok(count),
        Err(Errno::AGAIN) => Ok(0),
        Err(error) => Err(Broken::Lost(error!(PeerFailed, "{error}"))),
    }
}

impl Socket {
    pub fn new(pipe: Arc<dyn Pipe>, is_plain: bool) -> Self {
        let (leaving, arriving, suspicion) = Default::default();
        Self {
            pipe,
            is_plain,
            leaving,
            splice: None,
            arriving,
            is_blocked: false,
            has_spoken: false,
            is_watched: false,
            watcher: None,
            suspicion,
        }
    }

    pub fn pipe(&self) -> &Arc<dyn Pipe> {
        &self.pipe
    }

    /// Gives the pipe the first time that it is called.
    pub fn take_unwatched(&mut self) -> Option<&dyn Pipe> {
        (!std::mem::replace(&mut self.is_watched, true)).then_some(&*self.pipe)
    }

    pub fn take_spoken(&mut self) -> bool {
        std::mem::take(&mut self.has_spoken)
    }

    pub fn is_blocked(&self) -> bool {
        self.is_blocked
    }

    pub fn unblock(&mut self) {
        self.is_blocked = false;
    }

    /// The rest of the slice of a record that is not wholly written.
    #[inline]
    pub fn unwritten(&self) -> Option<&Range<u64>> {
        let (_, header_left, slice) = &self.leaving;
        (*header_left > 0 || !slice.is_empty()).then_some(slice)
    }

    /// Begins a record. False if it has no room for any of it.
    pub fn begin(&mut self, header: Header, outgoing: &Outgoing, splicer: Option<&Splicer>) -> io::Result<bool> {
        if self.is_blocked || self.unwritten().is_some() {
            return Ok(false);
        }
        self.leaving = (header, if self.is_plain { 0 } else { HEADER }, header.slice());
        self.write(outgoing, splicer)?;
        if self.leaving.1 == HEADER {
            self.leaving = Default::default();
            return Ok(false);
        }
        self.has_spoken = true;
        Ok(true)
    }

    /// Writes what it can of the record that has begun.
    pub fn write(&mut self, outgoing: &Outgoing, splicer: Option<&Splicer>) -> io::Result<()> {
        while !self.is_blocked && self.unwritten().is_some() {
            let (header, header_left, slice) = &mut self.leaving;
            let (head, [first, second]) = (&header.as_bytes()[HEADER - *header_left..], outgoing.pieces(slice.clone()));
            // A plain socket's bytes are overwritten as soon as they are written, so the kernel must have its own.
            // Bytes that are in the pipe already must go from there, whatever the ring has grown into.
            let splicer = splicer.filter(|_| self.splice.is_some() || (!self.is_plain && outgoing.owns_pages()));
            let sent =
                splicer.and_then(|splicer| splicer.send(&mut self.splice, self.pipe.as_fd(), head, [first, second]));
            match sent.unwrap_or_else(|| self.pipe.send([head.into(), first.into(), second.into()])) {
                Ok(count) => {
                    slice.start += count.saturating_sub(*header_left) as u64;
                    *header_left = header_left.saturating_sub(count);
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.is_blocked = true,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Whether a slice has begun to arrive, and is not whole.
    pub fn is_in_slice(&self) -> bool {
        !self.arriving.2.is_empty()
    }

    /// Has the kernel acknowledge at once what has come.
    pub fn hurry(&self) {
        _ = sockopt::set_tcp_quickack(&self.pipe, true);
    }

    /// Reads once from a plain socket, unless `window` bytes wait to be consumed. Gives the count of bytes.
    pub fn read_plain(&self, incoming: &mut Incoming, window: u64) -> Result<u64, Broken> {
        let start = incoming.received();
        let room = window.saturating_sub(start - incoming.consumed()).min(WINDOW as u64);
        let Some(Space::Fill(place)) = (room > 0).then(|| incoming.space(start..start + room)) else { return Ok(0) };
        let count = receive(net::recv(&self.pipe, place, RecvFlags::DONTWAIT).map(|(count, _)| count))? as u64;
        incoming.filled(start..start + count);
        Ok(count)
    }

    /// Reads once, and tells whether there was anything. `on_header` checks each header before its slice is taken.
    pub fn read(
        &mut self,
        incoming: &mut Incoming,
        mut on_header: impl FnMut(&Incoming, &Header) -> Result<()>,
    ) -> Result<bool, Broken> {
        let (header, filled, slice) = &mut self.arriving;
        if slice.end - slice.start >= PROBE as u64
            && let Space::Fill(place) = incoming.space(slice.clone())
        {
            let count = receive(net::recv(&self.pipe, place, RecvFlags::DONTWAIT).map(|(count, _)| count))? as u64;
            if count > 0 {
                incoming.filled(slice.start..slice.start + count);
            }
            slice.start += count;
            return Ok(count > 0);
        }
        let mut probe = [std::mem::MaybeUninit::uninit(); PROBE];
        let read = net::recv(&self.pipe, &mut probe, RecvFlags::DONTWAIT).map(|((bytes, _), _)| &*bytes);
        let (count, mut bytes) = (receive(read.map(<[u8]>::len))?, read.unwrap_or_default());
        while !bytes.is_empty() {
            let missing = if slice.is_empty() { HEADER - *filled } else { (slice.end - slice.start) as usize };
            let piece;
            (piece, bytes) = bytes.split_at(missing.min(bytes.len()));
            if !slice.is_empty() {
                incoming.write(slice.start, piece);
                slice.start += piece.len() as u64;
                continue;
            }
            header.as_mut_bytes()[*filled..][..piece.len()].copy_from_slice(piece);
            *filled = (*filled + piece.len()) % HEADER;
            if *filled == 0 {
                on_header(incoming, header).map_err(Broken::Violation)?;
                *slice = header.slice();
                if header.flags & record::HURRY != 0 {
                    _ = sockopt::set_tcp_quickack(&self.pipe, true);
                }
            }
        }
        Ok(count > 0)
    }
}
