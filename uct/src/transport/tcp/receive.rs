//! The receiving half of a link, and the order in which links are read.

use std::os::fd::OwnedFd;
use std::ptr::NonNull;

use rustix::io::Errno;
use rustix::net::{self, RecvFlags};
use ucs::{Block, ErrorKind, Pool, Result, error};

use super::frame::{self, Deframer, GOODBYE, HURRY, PADDING, RECEIPT, RECEIPT_REQUEST, REJECTED};
use super::link_set::LinkSet;
use crate::transport::BATCH;

/// What one TCP segment holds on Ethernet.
const SEGMENT: usize = 1448;

/// One link's share of a round: one read, and a number of frames.
#[derive(Default)]
pub(super) struct Turn {
    frames: u32,
    has_read: bool,
}

impl Turn {
    #[inline]
    pub fn is_over(&self) -> bool {
        self.frames == 2 * BATCH
    }

    /// A short read does not show that nothing else is waiting, but the next round will do for that.
    #[inline]
    pub fn count_frame(&mut self) {
        (self.frames, self.has_read) = (self.frames + 1, true);
    }

    /// Tells whether the turn's read is still to be had.
    #[inline]
    pub fn take_read(&mut self) -> bool {
        !std::mem::replace(&mut self.has_read, true)
    }
}

/// What [`Receiver::next`] found.
#[derive(Debug, PartialEq)]
pub(super) enum Received {
    /// Its id and bytes, which stay until the receiver's next call.
    Frame(u8, NonNull<[u8]>),
    /// The peer asks for a receipt with this position.
    ReceiptRequest(u64),
    Receipt(u64),
    /// The turn is over, and more may be waiting.
    Paused,
    /// The socket will report when there is more.
    Drained,
}

#[derive(Default)]
pub(super) struct Receiver {
    /// Present while it holds bytes that have not been handed on.
    block: Option<Block>,
    deframer: Deframer,
    is_local: bool,
}

impl Receiver {
    /// Notes that its peer is on this host, where a segment holds a whole write.
    pub fn set_local(&mut self) {
        self.is_local = true;
    }

    /// Gives the next frame of this turn, or the error that ends the link. It calls `on_read` if it has read bytes, with
    /// whether they took several segments.
    #[inline]
    pub fn next(
        &mut self,
        socket: &OwnedFd,
        pool: &mut Pool,
        turn: &mut Turn,
        mut on_read: impl FnMut(bool),
    ) -> Result<Received> {
        let block = match &mut self.block {
            Some(block) => block,
            empty => empty.insert(pool.get()?),
        };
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
                    return Ok(Received::Frame(id, NonNull::from(&block[bytes])));
                }
                None if !turn.take_read() => break Received::Paused,
                None => match net::recv(socket, self.deframer.space(block), RecvFlags::DONTWAIT) {
                    Ok((0, _)) => {
                        return Err(error!(PeerFailed, "its process ended, or it closed the connection by force"));
                    }
                    Ok((count, _)) => {
                        self.deframer.filled(count);
                        on_read(count > SEGMENT && !self.is_local);
                    }
                    Err(Errno::AGAIN) => break Received::Drained,
                    Err(Errno::INTR) => {}
                    Err(error) => return Err(error!(PeerFailed, "{error}")),
                },
            }
        };
        if self.deframer.is_empty() {
            self.deframer = Deframer::default();
            self.block.take().into_iter().for_each(|block| pool.put(block));
        }
        Ok(end)
    }
}

/// The links to read until they would block, since readiness is edge-triggered. A round gives each one turn.
#[derive(Default)]
pub(super) struct ReadQueue {
    links: LinkSet,
    cursor: usize,
    turn: Turn,
}

impl ReadQueue {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.links.is_empty()
    }

    pub fn insert(&mut self, link: u32) {
        self.links.insert(link);
    }

    #[inline]
    pub fn begin_round(&mut self) {
        (self.cursor, self.turn) = (0, Turn::default());
    }

    /// The link whose turn it is, unless the round is over.
    pub fn current(&mut self) -> Option<(u32, &mut Turn)> {
        Some((*self.links.numbers().get(self.cursor)?, &mut self.turn))
    }

    /// Goes on to the next link. This one has a turn in the next round if it `stays`.
    pub fn end_turn(&mut self, stays: bool) {
        if stays {
            self.cursor += 1;
        } else {
            self.links.swap_remove(self.cursor);
        }
        self.turn = Turn::default();
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::net::UnixStream;

    use super::super::frame::{BUFFER, HEADER, header};
    use super::*;

    #[test]
    fn a_round_visits_each_link_once_whichever_leave() {
        for leavers in 0..32u32 {
            let (mut queue, mut visited) = (ReadQueue::default(), Vec::new());
            (0..5).for_each(|link| queue.insert(link));
            while let Some((link, _)) = queue.current() {
                visited.push(link);
                queue.end_turn(leavers >> link & 1 == 0);
            }
            visited.sort_unstable();
            assert_eq!(
                (visited, queue.links.numbers().len()),
                (vec![0, 1, 2, 3, 4], 5 - leavers.count_ones() as usize)
            );
        }
    }

    #[test]
    fn only_a_long_read_from_another_host_counts_as_several_segments() {
        let reads = [(SEGMENT, false), (SEGMENT + 1, false), (SEGMENT + 1, true)].map(|(len, is_local)| {
            let ((near, mut far), mut pool) = (UnixStream::pair().unwrap(), Pool::new(BUFFER, 64).unwrap());
            let (mut receiver, mut found) = (Receiver { is_local, ..Receiver::default() }, None);
            far.write_all(&[&header(7, len - HEADER)[..], &vec![0; len - HEADER]].concat()).unwrap();
            receiver.next(&near.into(), &mut pool, &mut Turn::default(), |is_long| found = Some(is_long)).unwrap();
            found
        });
        assert_eq!(reads, [false, true, false].map(Some));
    }

    #[test]
    fn a_flood_is_taken_in_turns_and_padding_is_dropped() {
        let ((near, mut far), mut pool) = (UnixStream::pair().unwrap(), Pool::new(BUFFER, 64).unwrap());
        let (socket, mut receiver) = (near.into(), Receiver::default());
        far.write_all(&[header(PADDING, 0), header(7, 0)].concat().repeat(2 * BATCH as usize + 1)).unwrap();
        let mut take_turn = || {
            let (mut turn, mut count) = (Turn::default(), 0);
            loop {
                match receiver.next(&socket, &mut pool, &mut turn, |_| {}) {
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
