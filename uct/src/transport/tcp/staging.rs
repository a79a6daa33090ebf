//! Long writes through a stage: memory of ours, whose pages the socket borrows.
//!
//! An ordinary write has the kernel clear and fill pages that another core has just read, which is slow between distant
//! cores. A stage is filled with stores that go past the cache, and is [spliced](super::pipe). Each link times both.
//!
//! ```text
//! released        asked   end
//! | the socket may still use these | free, up to STAGE bytes past `released` |
//! ```
//! Within one host an acknowledged page may still wait in the peer's socket. So pages are used again only after a
//! receipt, which the peer sends with its next frame once it has read a request for one. To unmap a stage is safe at any time.

use std::io;
use std::os::fd::BorrowedFd;

use rustix::io::Errno;
use ucs::{Processor, Ticks, View};

use super::pipe::{BlockedSigpipe, PagePipe};
use crate::memory::Mapping;
use crate::sys;
use crate::transport::links::LinkName;
use crate::tuner::Tuner;

/// Shorter writes are never staged.
pub(super) const LONG_WRITE: usize = 32 * 1024;
const STAGE: usize = 8 << 20;
/// The most stages of an interface.
const STAGES: usize = 4;
/// A stage that is unused during so many bytes of other links' long writes may be replaced.
const IDLE_BYTES: u64 = 64 << 20;
/// The bytes for which one receipt is asked.
const RECEIPT_BYTES: u64 = 256 * 1024;
/// The bytes of one timing.
const TIMED_BYTES: usize = 1 << 20;
/// A near reader gets staged bytes from memory, and others from its cache. That is in no timing.
const STAGED_SURCHARGE: f32 = 1.15;
/// Four times a pipe's default, which gains a sixth. More gains nothing.
const PIPE_BYTES: usize = 256 * 1024;
/// Each piece begins at a multiple of this, so that it lies in as few pages as it can.
const PAGE: usize = 4096;

/// A link's choice between the two ways.
#[derive(Default)]
pub(super) struct WriteTuner {
    tuner: Tuner,
    bytes: usize,
    ticks: u64,
}

impl WriteTuner {
    fn add(&mut self, bytes: usize, ticks: u64) {
        (self.bytes, self.ticks) = (self.bytes + bytes, self.ticks + ticks);
        if self.bytes >= TIMED_BYTES {
            let surcharge = if self.tuner.uses_second() { STAGED_SURCHARGE } else { 1.0 };
            self.tuner.record(surcharge * self.ticks as f32 / self.bytes as f32, 2);
            (self.bytes, self.ticks) = (0, 0);
        }
    }
}

/// A ring for one link. A position is a byte's offset, modulo the size.
struct Stage {
    link: LinkName,
    memory: Mapping,
    /// The offset up to which it has pages.
    populated: usize,
    released: u64,
    asked: u64,
    end: u64,
    /// [`Staging::long_bytes`] at its last use.
    used_at: u64,
}

impl Stage {
    fn room(&self) -> usize {
        STAGE - (self.end - self.released) as usize
    }

    fn offset(&self) -> usize {
        (self.end % STAGE as u64) as usize
    }

    /// Takes the page faults for the next `len` bytes, so that no timing counts them.
    fn populate(&mut self, len: usize) {
        while self.populated < STAGE.min(self.offset() + len) {
            self.memory.view().part(self.populated, 1).copy_from((&[0]).into());
            self.populated += PAGE;
        }
    }

    /// Copies up to `limit` bytes of `parts` from `skip` on, as far as there is room, and gives the copy.
    fn fill(&self, parts: &[View<'_>], mut skip: usize, limit: usize) -> View<'_> {
        let (mut piece, mut len) = (self.memory.view().part(self.offset(), self.room().min(limit)), 0);
        for part in parts {
            len += piece.reborrow().part(len, usize::MAX).copy_uncached_from(part.part(skip, usize::MAX));
            skip = skip.saturating_sub(part.len());
        }
        piece.into_view().part(0, len)
    }

    /// Counts those of the `len` bytes that the socket took. The pipe may be left with others.
    fn write(
        &mut self,
        pipe: &mut PagePipe,
        socket: BorrowedFd<'_>,
        parts: &[View<'_>],
        len: usize,
    ) -> Result<usize, Errno> {
        let (mut written, mut sigpipe) = (0, BlockedSigpipe::new());
        while written < len && self.room() > 0 && pipe.is_empty() {
            let piece = self.fill(parts, written, pipe.capacity());
            let taken = match pipe.fill([piece]).and_then(|held| pipe.drain(socket, written + held < len, &mut sigpipe))
            {
                Ok(taken) => taken,
                Err(error @ (Errno::NOSYS | Errno::PERM | Errno::ACCESS | Errno::INVAL)) if written == 0 => {
                    return Err(error);
                }
                // The ordinary write that follows tells whether the socket is full or broken.
                Err(_) => break,
            };
            (self.end, written) = ((self.end + taken as u64).next_multiple_of(PAGE as u64), written + taken);
        }
        Ok(written)
    }
}

/// The stages of an interface.
#[derive(Default)]
pub(super) struct Staging {
    stages: Vec<Stage>,
    pipe: Option<PagePipe>,
    /// Staging cannot gain, or the system has refused something that it needs.
    is_refused: bool,
    /// Counts the bytes of all long writes.
    long_bytes: u64,
    /// No stage that is gone has had a later position, so a receipt for one cannot release a new one's bytes.
    last_position: u64,
}

impl Staging {
    /// Where a copy overwrites whole cache lines, the kernel's is as fast as a stage, and the trials would only cost.
    pub fn for_processor(processor: Processor) -> Self {
        Self { is_refused: processor.overwrites_lines(), ..Self::default() }
    }

    /// Writes like [`sys::send_views`], and counts the bytes. The count is short only if the socket is full or broken.
    pub fn write<const N: usize>(
        &mut self,
        (link, tuner): (LinkName, &mut WriteTuner),
        socket: BorrowedFd<'_>,
        mut parts: [View<'_>; N],
    ) -> usize {
        let len: usize = parts.iter().map(|part| part.len()).sum();
        if len < LONG_WRITE || self.is_refused {
            return sys::send_views(socket, parts).unwrap_or(0);
        }
        let stages = tuner.tuner.uses_second();
        let mut written = if stages { self.write_staged((link, tuner), socket, &parts, len).unwrap_or(0) } else { 0 };
        if written < len {
            let mut skip = written;
            for part in &mut parts {
                (*part, skip) = (part.part(skip, usize::MAX), skip.saturating_sub(part.len()));
            }
            let began = Ticks::now();
            written += sys::send_views(socket, parts).unwrap_or(0);
            if !stages {
                tuner.add(written, Ticks::now().since(began));
            }
        }
        self.long_bytes += written as u64;
        written
    }

    /// Writes as many of the `len` bytes as the stage and the socket take, and counts them.
    fn write_staged(
        &mut self,
        (link, tuner): (LinkName, &mut WriteTuner),
        socket: BorrowedFd<'_>,
        parts: &[View<'_>],
        len: usize,
    ) -> Option<usize> {
        let index = self.index_of(link).or_else(|| self.add_stage(link))?;
        let stage = Some(&mut self.stages[index]).filter(|stage| stage.room() > 0)?;
        // A lack of descriptors may pass.
        let mut pipe = self.pipe.take().or_else(|| PagePipe::new(PIPE_BYTES).ok())?;
        stage.used_at = self.long_bytes;
        stage.populate(len);
        let began = Ticks::now();
        let written = stage.write(&mut pipe, socket, parts, len).map_err(|error| self.refuse(&error.into())).ok()?;
        tuner.add(written, Ticks::now().since(began));
        // To close it is the cheapest way to empty it.
        self.pipe = Some(pipe).filter(PagePipe::is_empty);
        Some(written)
    }

    fn index_of(&self, link: LinkName) -> Option<usize> {
        self.stages.iter().position(|stage| stage.link == link)
    }

    #[cold]
    fn add_stage(&mut self, link: LinkName) -> Option<usize> {
        if self.stages.len() == STAGES {
            let idle = self.stages.iter().find(|stage| self.long_bytes - stage.used_at >= IDLE_BYTES)?;
            self.remove(idle.link);
        }
        let memory = Mapping::private(STAGE).map_err(|error| self.refuse(&error)).ok()?;
        tracing::debug!("tcp link {} has a stage", link.number);
        let start = self.last_position.next_multiple_of(STAGE as u64);
        let used_at = self.long_bytes;
        self.stages.push(Stage { link, memory, populated: 0, released: start, asked: start, end: start, used_at });
        Some(self.stages.len() - 1)
    }

    #[cold]
    fn refuse(&mut self, error: &io::Error) {
        tracing::debug!("tcp stages no more writes: {error}");
        *self = Self { is_refused: true, ..Self::default() };
    }

    /// Unmaps a link's stage. The kernel keeps those pages that it still needs.
    pub fn remove(&mut self, link: LinkName) {
        if let Some(index) = self.index_of(link) {
            self.last_position = self.last_position.max(self.stages.swap_remove(index).end);
        }
    }

    /// The position for which the link is to ask a receipt now, behind all that it has written.
    #[inline]
    pub fn take_request(&mut self, link: LinkName) -> Option<u64> {
        let stage =
            self.stages.iter_mut().find(|stage| stage.link == link && stage.end - stage.asked >= RECEIPT_BYTES)?;
        stage.asked = stage.end;
        Some(stage.asked)
    }

    /// The peer has read what was staged before `position`.
    pub fn on_receipt(&mut self, link: LinkName, position: u64) {
        if let Some(stage) = self.index_of(link).map(|index| &mut self.stages[index]) {
            stage.released = position.clamp(stage.released, stage.asked) / PAGE as u64 * PAGE as u64;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::net::{TcpListener, TcpStream};
    use std::os::fd::AsFd;
    use std::time::{Duration, Instant};

    use super::*;
    use crate::transport::links::Links;

    const PATIENCE: Duration = Duration::from_secs(60);

    fn connection() -> (TcpStream, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (near, far) = (TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0);
        near.set_nonblocking(true).unwrap();
        far.set_read_timeout(Some(PATIENCE)).unwrap();
        (near, far)
    }

    /// Writes as a link does that has found staging faster.
    fn write(staging: &mut Staging, link: LinkName, socket: &TcpStream, bytes: &[u8]) -> usize {
        let mut tuner = WriteTuner::default();
        (0..3).for_each(|_| tuner.add(TIMED_BYTES, u64::MAX));
        let (head, rest) = bytes.split_at(bytes.len().min(77));
        staging.write((link, &mut tuner), socket.as_fd(), [head.into(), View::EMPTY, rest.into()])
    }

    /// Writes `len` bytes while the peer reads them, and never sends a receipt.
    fn pass(staging: &mut Staging, link: LinkName, (near, far): &mut (TcpStream, TcpStream), mut len: usize) {
        let (mut bytes, began) = (vec![0; 1 << 20], Instant::now());
        while len > 0 {
            let written = write(staging, link, near, &bytes);
            far.read_exact(&mut bytes[..written]).unwrap();
            len = len.saturating_sub(written);
            assert!(began.elapsed() < PATIENCE);
        }
    }

    /// The peer reads only when the socket is full, so that many staged bytes wait in the kernel.
    #[test]
    fn bytes_arrive_unchanged_whether_receipts_are_prompt_late_or_missing() {
        let sent: Vec<u8> = (0..4 * STAGE as u32 / 4).flat_map(u32::to_le_bytes).collect();
        for (len, answers) in [(48_000, true), (1_000_003, true), (300_000, false)] {
            let (mut staging, link, (near, mut far)) = (Staging::default(), Links::default().insert(()), connection());
            let (mut written, mut read, mut requests, began) = (0, Vec::new(), Vec::new(), Instant::now());
            while read.len() < sent.len() {
                let bytes = &sent[written..sent.len().min(written + len)];
                let count = write(&mut staging, link, &near, bytes);
                written += count;
                requests.extend(staging.take_request(link).map(|position| (written, position)));
                if count < len {
                    (&mut far).take((written - read.len()).min(1 << 20) as u64).read_to_end(&mut read).unwrap();
                }
                let answered = requests.iter().filter(|&&(place, _)| answers && place <= read.len());
                answered.for_each(|&(_, position)| staging.on_receipt(link, position));
                assert!(began.elapsed() < PATIENCE);
            }
            assert!(read == sent, "writes of {len}");
            let staged = staging.stages[0].end as usize;
            assert!(if answers { staged > 2 * STAGE } else { staged == STAGE }, "{staged} in writes of {len}");
        }
    }

    #[test]
    fn a_receipt_releases_only_what_this_stage_has_asked_for() {
        let (mut staging, link, mut ends) = (Staging::default(), Links::default().insert(()), connection());
        pass(&mut staging, link, &mut ends, 2 * STAGE);
        let stale = staging.take_request(link).unwrap();
        staging.remove(link);
        pass(&mut staging, link, &mut ends, 2 * STAGE);
        staging.on_receipt(link, u64::MAX);
        let fresh = staging.take_request(link).unwrap();
        staging.on_receipt(link, stale);
        assert_eq!(staging.stages[0].room(), 0);
        staging.on_receipt(link, fresh);
        assert_eq!(staging.stages[0].room(), STAGE);
    }

    #[test]
    fn a_link_past_the_limit_gets_a_stage_when_one_has_been_idle() {
        let (mut staging, mut links, mut ends) = (Staging::default(), Links::default(), connection());
        let names: Vec<_> = (0..=STAGES).map(|_| links.insert(())).collect();
        names.iter().for_each(|&link| pass(&mut staging, link, &mut ends, 1));
        assert_eq!((staging.stages.len(), staging.index_of(names[STAGES])), (STAGES, None));
        pass(&mut staging, names[STAGES], &mut ends, IDLE_BYTES as usize + (2 << 20));
        assert_eq!((staging.stages.len(), staging.index_of(names[0])), (STAGES, None));
        assert!(staging.index_of(names[STAGES]).is_some());
    }

    #[test]
    fn a_receipt_comes_with_the_peers_next_frame_and_not_before() {
        use super::super::Tcp;
        use crate::transport::{Driver, Notices, Payload};

        let (domain, (near, far)) = (crate::MemoryDomain::new(Default::default()).unwrap(), connection());
        let [(mut sender, link), (mut receiver, back)] = [near, far].map(|socket| {
            let mut tcp = Tcp::open(&domain, Default::default(), &[], |_, _| Vec::new()).unwrap();
            tcp.resources.staging = Staging::for_processor(Processor::EarlierAmd);
            socket.set_nonblocking(true).unwrap();
            let link = tcp.add_accepted(std::sync::Arc::new(socket.into()));
            (tcp, link)
        });
        let (bytes, notices, began) = (vec![7; 100_000], &mut Notices::new(), Instant::now());
        while sender.resources.staging.stages.first().is_none_or(|stage| stage.released == 0) {
            _ = sender.send(link, 1, &[], Payload::Bytes((&bytes).into()), None);
            // Twice what a stage holds goes one way before anything else comes back.
            if sender.resources.staging.long_bytes > 2 * STAGE as u64 {
                _ = receiver.send(back, 1, &[], Payload::Bytes((&bytes).into()), None);
            }
            for tcp in [&mut receiver, &mut sender] {
                tcp.poll(notices);
                while let Some(frame) = tcp.next_frame(notices) {
                    assert_eq!((frame.id, frame.bytes.len()), (1, bytes.len()));
                }
            }
            assert!(notices.is_empty() && began.elapsed() < PATIENCE);
        }
        assert!(sender.resources.staging.long_bytes > 2 * STAGE as u64);
        sender.close(link, false, notices);
        assert!(sender.resources.staging.stages.is_empty());
    }
}
