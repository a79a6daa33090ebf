//! The receiving half of a link.

use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;

use rustix::io::Errno;
use rustix::net::{self, RecvFlags};
use ucs::{Block, ErrorKind, Pool, Result, ViewMut, error};

use super::frame::{self, Deframer, GOODBYE, HURRY, LINE, PADDING, RECEIPT, RECEIPT_REQUEST, REJECTED};
use super::read_queue::Turn;
use crate::sys;
use crate::transport::Partial;

/// With fewer bytes to come, a frame is not worth reading in place.
const LEAST_REST: usize = 16 * 1024;
/// What one TCP segment holds on Ethernet.
const SEGMENT: usize = 1448;

/// What [`Receiver::next`] found.
#[derive(Debug, PartialEq)]
pub(super) enum Received {
    /// Its id and bytes, which stay until the receiver's next call.
    Frame(u8, NonNull<[u8]>),
    /// The peer asks for a receipt with this position.
    ReceiptRequest(u64),
    Receipt(u64),
    /// The turn is over, and a frame may be [read in place](Receiver::read_partial).
    Partial,
    /// The turn is over, and more may be waiting.
    Paused,
    /// The socket will report when there is more.
    Drained,
}

/// Whether the frame that has begun is to be read in place.
#[derive(Clone, Copy, Default, PartialEq)]
enum InPlace {
    #[default]
    Unasked,
    /// No frame's bytes are in use, until the receiver is next asked for one.
    Asked,
    Declined,
}

/// The count of a read, or `None` if the socket was empty.
fn count_of(read: Result<usize, Errno>) -> Result<Option<usize>> {
    match read {
        Ok(0) => Err(error!(PeerFailed, "its process ended, or it closed the connection by force")),
        Ok(count) => Ok(Some(count)),
        Err(Errno::AGAIN) => Ok(None),
        Err(Errno::INTR) => Ok(Some(0)),
        Err(error) => Err(error!(PeerFailed, "{error}")),
    }
}

pub(super) struct Receiver {
    /// Present while it holds bytes that have not been handed on.
    block: Option<Block>,
    deframer: Deframer,
    in_place: InPlace,
    /// The most bytes of one TCP segment, as far as it matters.
    segment: usize,
}

impl Default for Receiver {
    fn default() -> Self {
        Self { block: None, deframer: Deframer::default(), in_place: InPlace::Unasked, segment: SEGMENT }
    }
}

impl Receiver {
    /// Notes that its peer is on this host, where a segment holds a whole write.
    pub fn set_local(&mut self) {
        self.segment = usize::MAX;
    }

    /// Whether a read of `count` bytes took several segments.
    pub fn is_long(&self, count: usize) -> bool {
        count > self.segment
    }

    /// Gives the next frame of this turn, or the error that ends the link. It calls `on_read` if it has read bytes, with
    /// whether they took several segments. A long frame with the id `partial_id` is told of before it is whole.
    #[inline]
    pub fn next(
        &mut self,
        socket: &OwnedFd,
        pool: &mut Pool,
        turn: &mut Turn,
        partial_id: Option<u8>,
        mut on_read: impl FnMut(bool),
    ) -> Result<Received> {
        let block = match &mut self.block {
            Some(block) => block,
            empty => empty.insert(pool.get()?),
        };
        if self.in_place == InPlace::Asked {
            self.in_place = InPlace::Declined;
        }
        let end = loop {
            if turn.is_over() {
                break Received::Paused;
            }
            match self.deframer.next(block)? {
                Some((GOODBYE, _)) => return Err(ErrorKind::PeerClosed.into()),
                Some((REJECTED, _)) => return Err(error!(Rejected, "the listener's owner declined it")),
                Some((HURRY, _)) => _ = net::sockopt::set_tcp_quickack(socket, true),
                Some((PADDING, _)) => {}
                Some((RECEIPT_REQUEST, bytes)) => return frame::position(&block[bytes]).map(Received::ReceiptRequest),
                Some((RECEIPT, bytes)) => return frame::position(&block[bytes]).map(Received::Receipt),
                Some((id, bytes)) => {
                    turn.count_frame();
                    self.in_place = InPlace::Unasked;
                    return Ok(Received::Frame(id, NonNull::from(&block[bytes])));
                }
                None if self.in_place == InPlace::Unasked
                    && (self.deframer.partial(block)).is_some_and(|(id, partial, buffered)| {
                        Some(id) == partial_id && partial.len - buffered.len() >= LEAST_REST
                    }) =>
                {
                    self.in_place = InPlace::Asked;
                    break Received::Partial;
                }
                None if !turn.take_read() => break Received::Paused,
                None => {
                    let read = net::recv(socket, self.deframer.space(block), RecvFlags::DONTWAIT);
                    let Some(count) = count_of(read.map(|(count, _)| count))? else { break Received::Drained };
                    self.deframer.filled(count);
                    on_read(count > self.segment);
                }
            }
        };
        if self.deframer.is_empty() {
            self.deframer = Deframer::default();
            self.block.take().into_iter().for_each(|block| pool.put(block));
        }
        Ok(end)
    }

    /// The frame of which [`next`](Self::next) has just told.
    pub fn partial(&self) -> Option<Partial> {
        let block = self.block.as_ref().filter(|_| self.in_place == InPlace::Asked)?;
        self.deframer.partial(block).map(|(_, partial, _)| partial)
    }

    /// Moves that frame's data to `to`, as far as it has come, if there is room for all. Gives the count, and whether the socket
    /// may have more, or the error that ends the link.
    pub fn read_partial(&mut self, socket: &OwnedFd, mut to: ViewMut<'_>) -> (usize, Result<bool>) {
        let fits = self.partial().is_some_and(|partial| partial.len <= to.len());
        let Some(block) = self.block.as_mut().filter(|_| fits) else { return (0, Ok(true)) };
        let (id, partial, buffered) = self.deframer.partial(block).expect("it has just been found");
        let copied = to.copy_from((&block[buffered]).into());
        // With the next frame's padding and header in hand, that one can be read in place too.
        let parts = [to.part(copied, partial.len - copied), (&mut block[..2 * LINE]).into()];
        let read;
        (read, self.in_place) = match sys::receive_views(socket.as_fd(), parts) {
            // Our own copy may succeed where the kernel's cannot, as when a signal handler unprotects the page.
            Err(Errno::FAULT) => (Ok(Some(0)), InPlace::Declined),
            read => (count_of(read), InPlace::Unasked),
        };
        let taken = copied + if let Ok(Some(count)) = read { count } else { 0 };
        if let Some(beyond) = taken.checked_sub(partial.len) {
            self.deframer = Deframer::default();
            self.deframer.filled(beyond);
        } else {
            self.deframer = Deframer::beginning(block, id, partial.after(taken));
        }
        (taken.min(partial.len), read.map(|count| count.is_some()))
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::net::UnixStream;

    use super::super::frame::{BUFFER, HEADER, MAX_FRAME, header, padded_header};
    use super::*;
    use crate::transport::BATCH;

    #[test]
    fn only_a_long_read_from_another_host_counts_as_several_segments() {
        let reads = [(SEGMENT, false), (SEGMENT + 1, false), (SEGMENT + 1, true)].map(|(len, is_local)| {
            let ((near, mut far), mut pool) = (UnixStream::pair().unwrap(), Pool::new(BUFFER, 64).unwrap());
            let (mut receiver, mut found) = (Receiver::default(), None);
            if is_local {
                receiver.set_local();
            }
            far.write_all(&[&header(7, len - HEADER)[..], &vec![0; len - HEADER]].concat()).unwrap();
            receiver
                .next(&near.into(), &mut pool, &mut Turn::default(), None, |is_long| found = Some(is_long))
                .unwrap();
            found
        });
        assert_eq!(reads, [false, true, false].map(Some));
    }

    const DATA: u8 = 7;

    /// A receiver that is told of frames with the id `DATA`, on a socket.
    struct Rig {
        receiver: Receiver,
        socket: OwnedFd,
        peer: UnixStream,
        pool: Pool,
    }

    impl Rig {
        fn new() -> Self {
            let ((socket, peer), pool) = (UnixStream::pair().unwrap(), Pool::new(BUFFER, 64).unwrap());
            peer.set_nonblocking(true).unwrap();
            Self { receiver: Receiver::default(), socket: socket.into(), peer, pool }
        }

        fn next(&mut self) -> Received {
            self.receiver.next(&self.socket, &mut self.pool, &mut Turn::default(), Some(DATA), |_| {}).unwrap()
        }

        /// A copy of the frame that `next` has just given.
        fn bytes(&self, frame: NonNull<[u8]>) -> Vec<u8> {
            let block = self.receiver.block.as_ref().unwrap();
            block[frame.addr().get() - block.as_ptr().addr()..][..frame.len()].to_vec()
        }
    }

    fn frame_of(id: u8, offset: usize, data: &[u8]) -> Vec<u8> {
        let (head, len) = padded_header(id, 8, 8 + data.len());
        [&head[..len], &((offset as u64) << 32 | 5).to_le_bytes(), data].concat()
    }

    #[test]
    fn data_comes_once_and_in_order_however_it_is_cut_and_whichever_way_it_is_taken() {
        let (data, mut in_place) = (Vec::from_iter((0..1_000_000).map(|at| (at % 251) as u8)), 0);
        for seed in 0..40 {
            let (mut rng, mut rig, mut stream, mut offset) =
                (fastrand::Rng::with_seed(seed), Rig::new(), Vec::new(), 0);
            let mut some_len = |longest: usize| {
                let longest = [8, 200, longest][rng.usize(..3)];
                rng.usize(1..=longest)
            };
            while offset < data.len() {
                let len = some_len(MAX_FRAME - 8).min(data.len() - offset);
                stream.extend(frame_of(DATA + (some_len(4) % 4 == 0) as u8, offset, &data[offset..][..len]));
                offset += len;
            }
            let (mut unsent, mut found) = (&stream[..], Vec::<u8>::new());
            for _ in 0..100_000 {
                unsent = &unsent[rig.peer.write(&unsent[..some_len(100_000).min(unsent.len())]).unwrap_or(0)..];
                let expected = (found.len() as u64) << 32 | 5;
                match rig.next() {
                    Received::Frame(_, frame) => {
                        assert_eq!(
                            (rig.receiver.partial(), &rig.bytes(frame)[..8]),
                            (None, &expected.to_le_bytes()[..])
                        );
                        found.extend(&rig.bytes(frame)[8..]);
                    }
                    Received::Partial if some_len(8) % 8 > 0 => {
                        let Partial { word, len } = rig.receiver.partial().unwrap();
                        let mut to = vec![0; len + 1];
                        assert_eq!(rig.receiver.read_partial(&rig.socket, (&mut to[2..]).into()), (0, Ok(true)));
                        let (count, _) = rig.receiver.read_partial(&rig.socket, (&mut to).into());
                        assert_eq!((word, to[len]), (expected, 0));
                        found.extend(&to[..count]);
                        in_place += count;
                    }
                    Received::Drained if unsent.is_empty() => break,
                    _ => {}
                }
            }
            assert!(found == data, "seed {seed}: {} bytes came", found.len());
        }
        assert!(in_place > 5 * data.len(), "only {in_place} bytes were read in place");
    }

    #[test]
    #[allow(unsafe_code)]
    fn a_frame_that_the_kernel_cannot_store_comes_in_the_ordinary_way() {
        static READ_ONLY: [u8; 20_000] = [1; 20_000];
        let (mut rig, frame) = (Rig::new(), frame_of(DATA, 0, &[9; 20_000]));
        rig.peer.write_all(&frame[..LINE]).unwrap();
        assert_eq!(rig.next(), Received::Partial);
        rig.peer.write_all(&frame[LINE..]).unwrap();
        // SAFETY: no data is buffered, so only the kernel tries to write there.
        let to = unsafe { ViewMut::from_raw(READ_ONLY.as_ptr().cast_mut(), READ_ONLY.len()) };
        assert_eq!(rig.receiver.read_partial(&rig.socket, to), (0, Ok(true)));
        let Received::Frame(DATA, whole) = rig.next() else { panic!("the frame did not come") };
        assert!(rig.bytes(whole) == frame[LINE - 8..]);
    }

    #[test]
    fn a_peer_that_ends_within_a_frame_fails_the_read() {
        let (mut rig, mut to) = (Rig::new(), vec![0; 20_000]);
        rig.peer.write_all(&frame_of(DATA, 0, &[9; 20_000])[..LINE + 10]).unwrap();
        assert_eq!(rig.next(), Received::Partial);
        drop(rig.peer);
        let (count, end) = rig.receiver.read_partial(&rig.socket, (&mut to).into());
        assert_eq!((count, end.unwrap_err().kind()), (10, ErrorKind::PeerFailed));
    }

    #[test]
    fn a_flood_is_taken_in_turns_and_padding_is_dropped() {
        let ((near, mut far), mut pool) = (UnixStream::pair().unwrap(), Pool::new(BUFFER, 64).unwrap());
        let (socket, mut receiver) = (near.into(), Receiver::default());
        far.write_all(&[header(PADDING, 0), header(7, 0)].concat().repeat(2 * BATCH as usize + 1)).unwrap();
        let mut take_turn = || {
            let (mut turn, mut count) = (Turn::default(), 0);
            loop {
                match receiver.next(&socket, &mut pool, &mut turn, None, |_| {}) {
                    Ok(Received::Frame(7, _)) => count += 1,
                    end => return (count, end),
                }
            }
        };
        assert_eq!(take_turn(), (2 * BATCH, Ok(Received::Paused)));
        assert_eq!(take_turn(), (1, Ok(Received::Paused)));
        assert_eq!(take_turn(), (0, Ok(Received::Drained)));
        far.write_all(&header(GOODBYE, 0)).unwrap();
        assert_eq!(take_turn(), (0, Err(ErrorKind::PeerClosed.into())));
    }
}
