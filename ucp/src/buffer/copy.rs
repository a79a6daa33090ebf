//! The one place where the engine copies to and from a user's memory. Each form of memory is one arm of `copy`.
//!
//! A transport copies by itself only memory that has a [`view`](Buffer::view).

use std::panic::{AssertUnwindSafe, catch_unwind};

use ucs::{Processor, Result, View, ViewMut, error};

use super::{Buffer, Datatype, Kind, read_only};

/// The bytes that pass through the stack at a time, between a datatype and memory that a peer may write.
const CHUNK: usize = 4096;

/// Which way bytes go, with their other end.
enum Transfer<'a> {
    Read(ViewMut<'a>),
    Write(View<'a>),
    /// A write that may have to be undone, and the read that undoes it.
    Receive(View<'a>),
    ReadBack(ViewMut<'a>),
}

impl Transfer<'_> {
    fn len(&self) -> usize {
        match self {
            Self::Read(out) | Self::ReadBack(out) => out.len(),
            Self::Write(bytes) | Self::Receive(bytes) => bytes.len(),
        }
    }

    fn part(&mut self, offset: usize, len: usize) -> Transfer<'_> {
        match self {
            Self::Read(out) => Transfer::Read(out.reborrow().part(offset, len)),
            Self::ReadBack(out) => Transfer::ReadBack(out.reborrow().part(offset, len)),
            Self::Write(bytes) => Transfer::Write(bytes.part(offset, len)),
            Self::Receive(bytes) => Transfer::Receive(bytes.part(offset, len)),
        }
    }
}

/// Moves bytes from `offset` of a buffer on. The range lies within the buffer.
fn copy(buffer: &mut Buffer, offset: usize, transfer: Transfer<'_>) -> Result<()> {
    match (buffer.0.boxed_mut(), transfer) {
        (Some(Kind::Parts { parts, ends, .. }), transfer) => copy_parts(parts, ends, offset, transfer),
        (Some(Kind::Packed { datatype, received, .. }), transfer) => {
            copy_packed(&mut **datatype, received, offset, transfer)
        }
        (Some(Kind::Staged(job)), transfer) => match transfer {
            Transfer::Read(out) => job.read_offset(offset, out),
            Transfer::Write(bytes) => job.write(offset, bytes, false),
            Transfer::Receive(bytes) => job.write(offset, bytes, true),
            Transfer::ReadBack(out) => job.read_back(out),
        },
        // Its job is over, or else it has no bytes.
        (Some(Kind::Gpu(memory)), Transfer::ReadBack(out)) => memory.read_into(offset, out),
        (Some(Kind::Gpu(_)), transfer) => {
            assert_eq!(transfer.len(), 0, "GPU memory is staged when it is posted");
            Ok(())
        }
        (_, Transfer::Read(mut out) | Transfer::ReadBack(mut out)) => {
            buffer.view().into_iter().for_each(|bytes| _ = out.copy_from(bytes.part(offset, usize::MAX)));
            Ok(())
        }
        (_, Transfer::Write(bytes) | Transfer::Receive(bytes)) => {
            buffer.view_mut().map(|out| _ = out.part(offset, usize::MAX).copy_from(bytes)).ok_or_else(read_only)
        }
    }
}

fn copy_parts(parts: &mut [Buffer], ends: &[usize], offset: usize, mut transfer: Transfer<'_>) -> Result<()> {
    let (len, mut done) = (transfer.len(), 0);
    for (part, &end) in parts.iter_mut().zip(ends).skip(ends.partition_point(|&end| end <= offset)) {
        let left = end - (offset + done);
        let (start, count) = (part.len() - left, left.min(len - done));
        copy(part, start, transfer.part(done, count))?;
        done += count;
        if done == len {
            break;
        }
    }
    Ok(())
}

/// A datatype need not be able to pack what it has unpacked, so a receive keeps a copy in `received`.
fn copy_packed(
    datatype: &mut dyn Datatype,
    received: &mut Vec<u8>,
    offset: usize,
    mut transfer: Transfer<'_>,
) -> Result<()> {
    let (len, mut chunk) = (transfer.len(), [0; CHUNK]);
    for done in (0..len).step_by(CHUNK) {
        let (at, chunk) = (offset + done, &mut chunk[..CHUNK.min(len - done)]);
        let is_kept = matches!(transfer, Transfer::Receive(_));
        match transfer.part(done, chunk.len()) {
            Transfer::Read(mut out) => {
                guarded(|| datatype.pack(at, chunk)).map(|()| _ = out.copy_from((&*chunk).into()))?
            }
            Transfer::ReadBack(mut out) => {
                let kept = received.get(at..at + chunk.len()).ok_or_else(|| no_memory(at + chunk.len()))?;
                out.copy_from(kept.into());
            }
            Transfer::Write(bytes) | Transfer::Receive(bytes) => {
                ViewMut::from(&mut *chunk).copy_from(bytes);
                received.truncate(at);
                // With no memory for the copy, only undoing the receive fails.
                if is_kept && received.len() == at && received.try_reserve(chunk.len()).is_ok() {
                    received.extend_from_slice(chunk);
                }
                guarded(|| datatype.unpack(at, chunk))?;
            }
        }
    }
    Ok(())
}

/// Runs a datatype's code. The engine is in mid-step, so a panic must not pass through it.
fn guarded(call: impl FnOnce() -> Result<()>) -> Result<()> {
    match catch_unwind(AssertUnwindSafe(call)) {
        Err(_) => Err(error!(InvalidArgument, "the datatype panicked")),
        Ok(Err(error)) if error.would_block() => Err(error!(InvalidArgument, "a datatype may not block")),
        Ok(result) => result,
    }
}

fn no_memory(len: usize) -> ucs::Error {
    error!(Exhausted, "no memory to keep {len} bytes for the next receive")
}

/// Each range lies within the buffer.
impl Buffer {
    /// Fills `out` with the bytes from `offset` on. With GPU memory it would block until the device has fetched them.
    pub(crate) fn read(&mut self, offset: usize, out: ViewMut<'_>) -> Result<()> {
        copy(self, offset, Transfer::Read(out))
    }

    /// Stores `bytes` from `offset` on.
    pub(crate) fn write(&mut self, offset: usize, bytes: View<'_>) -> Result<()> {
        copy(self, offset, Transfer::Write(bytes))
    }

    /// [`write`](Self::write), for a receive, which may be dropped.
    pub(crate) fn receive(&mut self, offset: usize, bytes: View<'_>) -> Result<()> {
        copy(self, offset, Transfer::Receive(bytes))
    }

    /// [`receive`](Self::receive), for one frame of a message of `total` bytes.
    pub(crate) fn receive_frame(&mut self, offset: usize, bytes: View<'_>, total: usize) -> Result<()> {
        match self.view_mut().filter(|_| total > Processor::get().uncached_from()) {
            Some(out) => _ = out.part(offset, usize::MAX).copy_uncached_from(bytes),
            None => self.receive(offset, bytes)?,
        }
        Ok(())
    }

    pub(super) fn read_back_into(&mut self, offset: usize, out: ViewMut<'_>) -> Result<()> {
        copy(self, offset, Transfer::ReadBack(out))
    }

    /// A copy of the first `len` bytes that it has received, to hand on to another receive.
    pub(crate) fn read_back(&mut self, len: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(len).map_err(|_| no_memory(len))?;
        bytes.resize(len, 0);
        self.read_back_into(0, (&mut bytes).into()).map(|()| bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Takes bytes, and cannot give them back.
    struct Sum(u64);

    impl Datatype for Sum {
        fn packed_len(&self) -> usize {
            3 * CHUNK
        }

        fn unpack(&mut self, _: usize, bytes: &[u8]) -> Result<()> {
            self.0 += bytes.iter().map(|&byte| u64::from(byte)).sum::<u64>();
            Ok(())
        }
    }

    #[test]
    fn frames_land_in_their_places_whether_or_not_they_pass_the_cache() {
        let bytes = Vec::from_iter((0..1000).map(|at| (at % 251) as u8));
        for total in [0, 1].map(|more| Processor::get().uncached_from() + more) {
            for mut buffer in [vec![0; 1000].into(), Buffer::parts(vec![vec![0; 9].into(), vec![0; 991].into()])] {
                for at in (0..1000).step_by(321) {
                    buffer.receive_frame(at, View::from(&bytes).part(at, 321), total).unwrap();
                }
                assert_eq!(buffer.read_back(1000).unwrap(), bytes);
            }
        }
    }

    #[test]
    fn what_was_received_can_be_read_back_from_every_form() {
        let mut buffer =
            Buffer::parts(vec![vec![0; 5].into(), Buffer::empty(), Buffer::packed(Sum(0)), vec![0; 9].into()]);
        for round in 0..2 {
            let bytes = Vec::from_iter((0..buffer.len()).map(|at| (at % 251 + round) as u8));
            (0..bytes.len())
                .step_by(5000)
                .for_each(|at| buffer.receive(at, View::from(&bytes).part(at, 5000)).unwrap());
            assert!(buffer.read_back(bytes.len()).unwrap() == bytes);
        }
    }
}
