//! The initiator's side of cross-memory attach: checked copies to and from a local peer's registered region.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};
use std::task::Poll;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use ucs::{Error, Result, View, ViewMut, error};

use super::access::{Access, check, revoked};
use super::anonymous::Anonymity;
use super::claims::{self, Claim};
use super::file::{Description, Record, Source};
use super::gates::{Board, Header};
use super::peers::PeerRegion;
use super::process_memory::ProcessMemory;
use super::threads;
use crate::limits;
use crate::sys::{self, Range};

/// The kernel takes 1,024 ranges on each side, of which a write needs three for its mark and gate.
const RANGES: usize = 1024 - 3;
/// For how long a process id is taken to be the owner's. The system cannot give it to another that soon.
const PROOF_LASTS: Duration = Duration::from_millis(10);

/// `len` bytes, at the offset `local` of a buffer and `remote` of a region.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Block {
    /// The offset in the buffer.
    pub local: usize,
    /// The offset in the region.
    pub remote: u64,
    /// The number of bytes.
    pub len: usize,
}

/// A local peer's region that is reached by cross-memory attach.
pub(crate) struct Attached {
    record: Record,
    token: u64,
    description: Description,
    owner: Header,
    board: Arc<PeerRegion>,
    is_in_this_process: bool,
    anonymity: Anonymity,
}

impl Attached {
    pub(super) fn new(
        record: Record,
        token: u64,
        description: Description,
        board: Arc<PeerRegion>,
    ) -> io::Result<Self> {
        let owner = board_in(&board).ok_or_else(|| io::Error::other("the owner's board cannot be mapped"))?.header();
        if owner.namespaces != threads::namespaces()? {
            return Err(io::Error::other("the owner is in another PID or time namespace"));
        }
        let is_in_this_process = owner.process.cast_unsigned() == std::process::id();
        Ok(Self { record, token, description, owner, board, is_in_this_process, anonymity: Anonymity::default() })
    }

    /// Whether it is a file that may shrink, of which its owner would die in serving a message.
    pub fn may_shrink(&self) -> bool {
        matches!(self.description.source, Source::Unsealed)
    }

    /// Whether its owner is in a call of attach itself, or has made one since that was last `seen`.
    pub fn has_owner_attached(&self, seen: &mut u64) -> bool {
        board_in(&self.board).is_some_and(|board| board.has_attached(seen))
    }

    #[inline]
    fn is_anonymous(&self) -> bool {
        let Description { start, len, .. } = self.description;
        self.anonymity.is_proved(self.owner.process, start..start.saturating_add(len))
    }

    fn check_token(&self) -> Result<()> {
        // Relaxed: callers order it by fences.
        if self.record.token().load(Ordering::Relaxed) == self.token { Ok(()) } else { Err(revoked()) }
    }

    /// What comes of a page that the kernel cannot reach. The owner's own copy would reach a device's memory, and would
    /// die of a file that has shrunk.
    fn fault(&self) -> Result<bool> {
        if self.may_shrink() {
            return Err(error!(OutOfBounds, "the region's file has shrunk, or has no room for the page"));
        }
        Ok(false)
    }
}

fn board_in(region: &PeerRegion) -> Option<Board<'_>> {
    let Poll::Ready(mapped) = region.poll(None) else { return None };
    Board::new(mapped.filter(|board| board.access().is_empty())?.view())
}

/// What one connection knows of attaching to its peer.
#[derive(Default)]
pub(crate) struct Attachment {
    /// When the peer's secret was last found in its process.
    proved: Option<Instant>,
    is_lost: bool,
    refusal: Option<Error>,
    memory: ProcessMemory,
}

impl Attachment {
    pub fn is_lost(&self) -> bool {
        self.is_lost
    }

    /// Why a key, or the whole connection, has to do without.
    pub fn refusal(&self) -> Option<&Error> {
        self.refusal.as_ref()
    }

    /// Notes why one key has to do without.
    pub fn note(&mut self, why: &io::Error) {
        let refusal = sys::attach_refusal(why);
        tracing::info!("cross-memory attach is not used: {}", refusal.cause());
        self.refusal = Some(refusal);
    }

    /// Gives up the descriptor of short reads and writes.
    pub fn close_file(&mut self) {
        self.memory = ProcessMemory::Unavailable;
    }

    fn lose(&mut self, why: &io::Error) -> bool {
        self.is_lost = true;
        self.close_file();
        self.note(why);
        false
    }

    /// Whether the process id is the owner's, and we may attach to it.
    pub fn prove(&mut self, region: &Attached) -> bool {
        let now = Instant::now();
        if self.is_lost || self.proved.is_some_and(|proved| now - proved < PROOF_LASTS) {
            return !self.is_lost;
        }
        let (Header { process, area, secret, .. }, mut found) = (region.owner, [0; 8]);
        match sys::read_process(process, [(area as u64, (&mut found).into())]) {
            Ok(8) if u64::from_ne_bytes(found) == secret => self.proved = Some(now),
            other => return self.lose(&other.err().unwrap_or_else(|| io::Error::other("the process is not the peer"))),
        }
        true
    }
}

/// The ranges of one system call. It is kept between calls for its capacity alone.
#[derive(Default)]
pub(crate) struct Ranges {
    local: Vec<Range>,
    remote: Vec<Range>,
    bytes: usize,
    written: usize,
}

impl Ranges {
    /// The bytes that have been written since this was last asked, by calls of attach that failed too.
    pub fn take_written(&mut self) -> usize {
        std::mem::take(&mut self.written)
    }
}

/// Copies blocks with as few system calls as it can. A result of false means that they have to go by message, though
/// some may have been copied.
pub(crate) struct Copier<'a> {
    region: &'a Attached,
    attachment: &'a mut Attachment,
    ranges: &'a mut Ranges,
}

impl<'a> Copier<'a> {
    pub fn new(region: &'a Attached, attachment: &'a mut Attachment, ranges: &'a mut Ranges) -> Self {
        Self { region, attachment, ranges }
    }

    pub fn write<'v, B: IntoIterator<Item = Block>>(self, parts: impl Iterator<Item = (View<'v>, B)>) -> Result<bool> {
        let parts = parts.map(|(from, blocks)| (Range::new(from.as_ptr(), from.len()), blocks));
        // SAFETY: the views are readable for `'v`, which outlasts the call.
        unsafe { self.copy(parts, Access::WRITE) }
    }

    pub fn read<'v, B: IntoIterator<Item = Block>>(
        self,
        parts: impl Iterator<Item = (ViewMut<'v>, B)>,
    ) -> Result<bool> {
        let parts = parts.map(|(to, blocks)| (Range::new(to.as_ptr(), to.len()), blocks));
        // SAFETY: the views are writable for `'v`, which outlasts the call.
        unsafe { self.copy(parts, Access::READ) }
    }

    /// # Safety
    /// Until it returns, the buffers stay readable, and to `Access::READ` into them they are live [`ViewMut`]s.
    unsafe fn copy<B: IntoIterator<Item = Block>>(
        mut self,
        parts: impl Iterator<Item = (Range, B)>,
        needed: Access,
    ) -> Result<bool> {
        let Description { len: size, access, start, .. } = self.region.description;
        // SAFETY: the ranges are checked below to lie in the caller's buffers.
        let call =
            |this: &mut Self| unsafe { if needed == Access::WRITE { this.write_ranges() } else { this.read_ranges() } };
        self.begin();
        for (buffer, blocks) in parts {
            for Block { local, remote, len } in blocks {
                check(remote, len, needed, size, access)?;
                check(local as u64, len, Access::empty(), buffer.len as u64, Access::empty())?;
                let (here, there) = (buffer.address + local, start.wrapping_add(remote) as usize);
                // The kernel copies forwards, and would read what it has just written.
                if self.region.is_in_this_process && here.abs_diff(there) < len {
                    return Ok(false);
                }
                let mut done = 0;
                while done < len {
                    let Ranges { local: ours, remote: theirs, bytes, .. } = &mut *self.ranges;
                    if *bytes == limits::ATTACHED_CALL || ours.len().max(theirs.len()) == 2 + RANGES {
                        if !call(&mut self)? {
                            return Ok(false);
                        }
                        self.begin();
                        continue;
                    }
                    let len = (len - done).min(limits::ATTACHED_CALL - *bytes);
                    append(ours, Range { address: here + done, len });
                    append(theirs, Range { address: there.wrapping_add(done), len });
                    (*bytes, done) = (*bytes + len, done + len);
                }
            }
        }
        call(&mut self)
    }

    /// Each side begins with two places for what a write sends first.
    fn begin(&mut self) {
        for side in [&mut self.ranges.local, &mut self.ranges.remote] {
            side.clear();
            side.extend([Range::default(); 2]);
        }
        self.ranges.bytes = 0;
    }

    /// # Safety
    /// The local ranges are readable.
    unsafe fn write_ranges(&mut self) -> Result<bool> {
        static MARKS: [u8; 2] = [1, 0];
        let (region, Ranges { local, remote, bytes, written: total }) = (self.region, &mut *self.ranges);
        let board = board_in(&region.board).expect("`Attached::new` has mapped it");
        let writer = match threads::current() {
            Ok(writer) => writer,
            Err(error) => {
                self.attachment.note(&error);
                return Ok(false);
            }
        };
        if let ([from], [to]) = (&local[2..], &remote[2..])
            && let Some(memory) = self.attachment.memory.reach(&region.owner, to.len)
            && memory.may_write(*to, || region.is_anonymous())
            && let Some(claim) = Claim::take(board.claims().take(1), writer, region.token)
        {
            // SAFETY: the caller's promise.
            let from = unsafe { View::from_raw(std::ptr::with_exposed_provenance(from.address), from.len) };
            // SAFETY: the range lies in the region, and the token is checked after the claim.
            let is_written = region.check_token().is_ok() && unsafe { memory.write(&region.owner, to.address, from) };
            claim.release();
            if is_written {
                *total = total.wrapping_add(*bytes);
                return Ok(true);
            }
        }
        let [set, clear] = MARKS.each_ref().map(|mark| Range::new(mark, 1));
        local[..2].fill(set);
        local.push(clear);
        remote.push(Range::default());
        loop {
            region.check_token()?;
            if !self.attachment.prove(region) {
                return Ok(false);
            }
            let take = || Claim::take(board.claims(), writer, region.token);
            let Some(claim) = take().or_else(|| {
                board.claims().for_each(|word| claims::release_if_gone(word, threads::state));
                take()
            }) else {
                return Ok(false);
            };
            let [mark, gate] =
                [Header::mark, Header::gate].map(|at| Range { address: at(&region.owner, claim.index()), len: 1 });
            let last = remote.len() - 1;
            (remote[0], remote[1], remote[last]) = (mark, gate, mark);
            // SAFETY: the ranges lie in the region, whose owner keeps it while the claim holds and the gate is open.
            let written =
                region.check_token().map(|()| unsafe { sys::write_ranges(region.owner.process, local, remote) });
            let was_closed = claim.release();
            let written = written?;
            *total = total.wrapping_add(written.as_ref().map_or(0, |count| count.saturating_sub(2).min(*bytes)));
            match written {
                Ok(count) if count == *bytes + 3 => return Ok(true),
                // The region is revoked, or another is whose token has the same bits.
                Ok(..2) if was_closed => {}
                // The owner is short of mappings, and has closed every gate.
                Ok(..2) => return Ok(false),
                Ok(_) => return region.fault(),
                Err(error) => return Ok(self.attachment.lose(&error)),
            }
        }
    }

    /// A read needs no claim: it counts only if the region is still there afterwards.
    ///
    /// # Safety
    /// The local ranges lie in live [`ViewMut`]s.
    unsafe fn read_ranges(&mut self) -> Result<bool> {
        let (region, Ranges { local, remote, bytes, .. }, mut secret) = (self.region, &mut *self.ranges, 0u64);
        // SAFETY: the caller's promise. Only one view is in use at a time.
        let view = |to: &Range| unsafe { ViewMut::from_raw(std::ptr::with_exposed_provenance_mut(to.address), to.len) };
        region.check_token()?;
        let Header { process, area, secret: expected, .. } = region.owner;
        let is_read = match (&local[2..], &remote[2..]) {
            ([to], [from]) => (self.attachment.memory.reach(&region.owner, from.len))
                .is_some_and(|memory| memory.read(from.address, view(to))),
            _ => false,
        };
        // A recent proof would not do in place of the secret, since `execve` keeps the process id.
        local[1] = Range::new((&raw mut secret).cast(), 8);
        remote[1] = Range { address: area, len: 8 };
        // SAFETY: the caller's promise, and `secret` is ours.
        let attached = (!is_read).then(|| unsafe { sys::read_ranges(process, &local[1..], &remote[1..]) });
        // Pairs with the fence in `claims::exclude`: if we have read what the owner wrote after it, the token is gone.
        fence(Ordering::Acquire);
        region.check_token().inspect_err(|_| {
            // SAFETY: the caller's promise. What has been read may be the owner's later data.
            local[2..].iter().for_each(|to| unsafe { view(to).as_ptr().write_bytes(0, to.len) });
        })?;
        match attached {
            None => Ok(true),
            Some(Ok(count)) if secret == expected && count == *bytes + 8 => Ok(true),
            Some(Ok(_)) if secret == expected => region.fault(),
            Some(other) => Ok(self.attachment.lose(&other.err().unwrap_or_else(|| Errno::SRCH.into()))),
        }
    }
}

/// Adds a range, or lengthens the last one: the kernel looks each up by itself.
fn append(ranges: &mut Vec<Range>, range: Range) {
    match ranges[2..].last_mut() {
        Some(last) if last.address.wrapping_add(last.len) == range.address => last.len += range.len,
        _ => ranges.push(range),
    }
}
