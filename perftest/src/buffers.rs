//! A thread's two buffers, and the checking of `-V`.
//!
//! Without `-V` every iteration uses the same bytes. With it each iteration of a round has a slot of its
//! own, which is filled before the round and checked after it, so the loops only differ by an offset.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Context, Result, bail};
use ucp::GpuBuffer;
use uct::{Atomic, AtomicOp, Region, Span, View, ViewMut};

use crate::catalog::{Operation, Pattern};
use crate::params::Job;
use crate::rounds::Role;

/// The memory for slots, unless the window needs more.
const SLOT_BYTES: usize = 8 << 20;
/// Past this, the window is not filled.
const MAX_SLOT_BYTES: usize = 256 << 20;
const MAX_SLOTS: usize = 4096;

/// How each of a test's buffers is divided. Both have one step, so an offset means the same on either side.
pub struct Slots {
    step: usize,
    count: usize,
    validate: bool,
}

impl Slots {
    pub fn of(job: &Job) -> Self {
        let pieces = [job.send_layout, job.receive_layout].into_iter().flat_map(|layout| job.pieces(layout));
        let step = pieces.map(|piece| piece.end).fold(1, usize::max).next_multiple_of(64);
        let wanted = (SLOT_BYTES / step).min(MAX_SLOTS).max(job.window).next_power_of_two();
        let count = if job.validate { wanted.min(1 << (MAX_SLOT_BYTES / step).max(1).ilog2()) } else { 1 };
        Self { step, count, validate: job.validate }
    }

    /// The length of one buffer.
    pub fn bytes(&self) -> usize {
        self.step * self.count
    }

    /// The most iterations of one round.
    pub fn round_limit(&self) -> u64 {
        if self.validate { self.count as u64 } else { u64::MAX }
    }
}

/// A region, divided into slots.
#[derive(Clone)]
pub struct Buffer {
    pub region: Region,
    /// With `-m cuda`, the memory that operations use. The region is then its copy, for filling and checking.
    pub gpu: Option<GpuBuffer>,
    /// Where a message's bytes lie in a slot.
    pub pieces: Vec<Range<usize>>,
    step: usize,
    slots: usize,
}

impl Buffer {
    /// Where the slot of iteration `n` begins. `V` is whether there are several.
    #[inline(always)]
    pub fn offset<const V: bool>(&self, n: u64) -> usize {
        self.slot::<V>(n) * self.step
    }

    #[inline(always)]
    pub fn slot<const V: bool>(&self, n: u64) -> usize {
        if V { n as usize & (self.slots - 1) } else { 0 }
    }

    /// The first `len` bytes of the slot of iteration `n`.
    #[inline(always)]
    pub fn view<const V: bool>(&self, n: u64, len: usize) -> ViewMut<'_> {
        self.region.view().part(self.offset::<V>(n), len)
    }

    /// The first `len` bytes of each slot.
    pub fn spans(&self, len: usize) -> Result<Vec<Span>> {
        (0..self.slots).map(|slot| Ok(self.region.span(slot * self.step..slot * self.step + len)?)).collect()
    }

    /// The byte at `index` of the slot of iteration `n`.
    #[inline(always)]
    pub fn byte<const V: bool>(&self, n: u64, index: usize) -> Result<Byte<'_>> {
        let at = self.offset::<V>(n) + index;
        Ok(Byte { word: self.region.word32(at & !3)?, index: at & 3 })
    }

    /// Keeps the value that an atomic operation fetched.
    #[inline(always)]
    pub fn store<const V: bool>(&self, n: u64, value: u64) -> uct::Result<()> {
        // Relaxed: only this thread reads it.
        self.region.word64(self.offset::<V>(n))?.store(value.to_le(), Ordering::Relaxed);
        Ok(())
    }

    fn upload(&self) -> Result<()> {
        Ok(self.gpu.iter().try_for_each(|gpu| gpu.write(0, &self.region.view().into_view().to_vec()))?)
    }

    fn download(&self) -> Result<()> {
        let Some(gpu) = &self.gpu else { return Ok(()) };
        let mut bytes = vec![0; gpu.len()];
        Ok(gpu.read(0, &mut bytes).and_then(|()| self.region.write(0, &bytes))?)
    }

    /// Copies one byte of the slot of iteration `n` between the region and the GPU.
    #[cold]
    pub fn copy_byte<const V: bool>(&self, gpu: &GpuBuffer, n: u64, index: usize, to_gpu: bool) -> uct::Result<()> {
        let (at, mut byte) = (self.offset::<V>(n) + index, [0]);
        match to_gpu {
            true => self.region.read(at, &mut byte).and_then(|()| gpu.write(at, &byte)),
            false => gpu.read(at, &mut byte).and_then(|()| self.region.write(at, &byte)),
        }
    }

    /// Writes the message of iteration `n` into its pieces.
    pub fn scatter<const V: bool>(&self, n: u64, mut message: View<'_>) {
        for piece in &self.pieces {
            let len = self.region.view().part(self.offset::<V>(n) + piece.start, piece.len()).copy_from(message);
            message = message.part(len, usize::MAX);
        }
    }

    /// Joins the pieces of the message of iteration `n`.
    pub fn gather<const V: bool>(&self, n: u64, mut message: ViewMut<'_>) {
        for piece in &self.pieces {
            let from = self.region.view().part(self.offset::<V>(n) + piece.start, piece.len());
            let len = message.copy_from(from.into_view());
            message = message.part(len, usize::MAX);
        }
    }
}

/// One byte of a region, to poll or to mark.
#[derive(Clone, Copy)]
pub struct Byte<'a> {
    word: &'a AtomicU32,
    index: usize,
}

impl Byte<'_> {
    #[inline(always)]
    pub fn get(self) -> u8 {
        // Relaxed: the data around it is read only after a flush and a message on the control connection.
        (u32::from_le(self.word.load(Ordering::Relaxed)) >> (8 * self.index)) as u8
    }

    /// Whether the put or the sum of iteration `n` has arrived. With `V` the slot was zero before it.
    #[inline(always)]
    pub fn shows<const V: bool>(self, n: u64) -> bool {
        if V { self.get() != 0 } else { self.get() == n as u8 }
    }

    /// Sets it, and its neighbours in the word.
    #[inline(always)]
    pub fn set(self, value: u8) {
        self.word.store(u32::from_ne_bytes([value; 4]), Ordering::Relaxed);
    }
}

/// Whose bytes a pattern stands for.
#[derive(Clone, Copy)]
enum Origin {
    Client = 1,
    Server,
    /// A word before an atomic operation.
    Word,
}

/// The message of iteration `n`. It differs by iteration, position and origin, and neither end is zero.
fn pattern(origin: Origin, n: u64, message: &mut [u8]) {
    let mix = |value: u64| (value ^ value >> 31).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let seed = mix(n << 2 | origin as u64);
    for (index, chunk) in (0..).zip(message.chunks_mut(8)) {
        chunk.copy_from_slice(&mix(mix(seed).wrapping_add(index)).to_be_bytes()[..chunk.len()]);
    }
    message.first_mut().into_iter().for_each(|byte| *byte |= 1);
    message.last_mut().into_iter().for_each(|byte| *byte |= 1);
}

fn word(origin: Origin, n: u64, size: usize) -> u64 {
    let mut bytes = [0; 8];
    pattern(origin, n, &mut bytes[..size]);
    u64::from_le_bytes(bytes)
}

/// As in UCX, the server takes the first GPU and the client the second, if there are two.
fn allocate_on_gpu(len: usize, role: Role) -> Result<GpuBuffer> {
    let count = ucp::raw::gpus().context("-m cuda")?.len();
    Ok(GpuBuffer::allocate(u32::from(role == Role::Client && count > 1), len)?)
}

pub struct Buffers<'a> {
    /// What this side sends, and what a get reads. Fetched words replace their operands here.
    pub source: Buffer,
    /// Where messages, puts and gets land, and the words of atomic operations.
    pub sink: Buffer,
    round_limit: u64,
    job: &'a Job,
    role: Role,
}

impl<'a> Buffers<'a> {
    pub fn new(allocate: impl Fn(usize) -> uct::Result<Region>, job: &'a Job, role: Role) -> Result<Self> {
        let sides = [(job.send_layout, job.on_gpu[0]), (job.receive_layout, job.on_gpu[1])];
        let slots = Slots::of(job);
        let len = slots.bytes();
        let [source, sink] = sides.map(|(layout, is_on_gpu)| -> Result<_> {
            let region = allocate(len)?;
            if !job.lazy_pages {
                (0..len).step_by(rustix::param::page_size()).try_for_each(|at| region.write(at, &[0]))?;
            }
            let gpu = is_on_gpu.then(|| allocate_on_gpu(len, role)).transpose()?;
            Ok(Buffer { region, gpu, pieces: job.pieces(layout), step: slots.step, slots: slots.count })
        });
        Ok(Self { source: source?, sink: sink?, round_limit: slots.round_limit(), job, role })
    }

    /// The most iterations of one round.
    pub fn round_limit(&self) -> u64 {
        self.round_limit
    }

    /// The buffer that the peer's one-sided operations reach.
    pub fn target(&self) -> &Buffer {
        if self.job.definition.operation == Operation::Get { &self.source } else { &self.sink }
    }

    /// The atomic operation of iteration `n`. Without `-V` it has the operands that UCX uses: `plain`, and zero.
    #[inline(always)]
    pub fn atomic<const V: bool>(&self, op: AtomicOp, n: u64, size: usize, plain: u64) -> Atomic {
        let (mut operand, mut expected) = (plain, 0);
        if V {
            let mut bytes = [0; 8];
            self.source.gather::<V>(n, (&mut bytes).into());
            (operand, expected) = (u64::from_le_bytes(bytes), word(Origin::Word, n, size));
        }
        if size == 8 { Atomic::new(op, operand, expected) } else { Atomic::new(op, operand as u32, expected as u32) }
    }

    /// Our origin, and the peer's.
    fn origins(&self) -> (Origin, Origin) {
        match self.role {
            Role::Client => (Origin::Client, Origin::Server),
            Role::Server => (Origin::Server, Origin::Client),
            Role::Both => (Origin::Client, Origin::Client),
        }
    }

    /// Whether the words of atomic operations start as a pattern. In a ping-pong they start as zero, to be polled.
    fn has_words(&self) -> bool {
        self.job.definition.operation.is_atomic() && self.job.definition.pattern != Pattern::PingPong
    }

    /// Fills the slots of a round.
    pub fn prepare(&self, round: Range<u64>) -> Result<()> {
        let mut message = vec![0; self.job.size];
        for n in round {
            pattern(self.origins().0, n, &mut message);
            if self.job.corrupt == Some(n) {
                message[self.job.size / 2] ^= 0x10;
            }
            self.source.scatter::<true>(n, (&message).into());
            message.fill(0);
            if self.has_words() {
                pattern(Origin::Word, n, &mut message);
            }
            self.sink.scatter::<true>(n, (&message).into());
        }
        self.source.upload().and(self.sink.upload())
    }

    /// Checks what a round has left in the slots.
    pub fn verify(&self, round: Range<u64>) -> Result<()> {
        self.sink.download()?;
        let (operation, size) = (self.job.definition.operation, self.job.size);
        let (initiates, responds) = (self.role != Role::Server, self.role != Role::Client);
        let receives = match operation {
            _ if self.job.definition.pattern == Pattern::PingPong => true,
            Operation::Get => initiates,
            _ => responds,
        };
        let fetches = initiates && operation.is_atomic() && operation != Operation::Add;
        let (mut expected, mut found) = (vec![0; size], vec![0; size]);
        let mut compare = |what: &str, buffer: &Buffer, n: u64, expected: &[u8]| {
            buffer.gather::<true>(n, (&mut found).into());
            if found != expected {
                let at = found.iter().zip(expected).take_while(|(found, expected)| found == expected).count();
                let (found, expected) = (found[at], expected[at]);
                bail!(
                    "validation failed: byte {at} of the {what} of iteration {n} is {found:#04x}, not {expected:#04x}"
                );
            }
            Ok(())
        };
        let peer = self.origins().1;
        for n in round {
            if receives {
                pattern(peer, n, &mut expected);
                if self.has_words() && matches!(operation, Operation::Add | Operation::FetchAdd) {
                    let sum = word(peer, n, size).wrapping_add(word(Origin::Word, n, size));
                    expected.copy_from_slice(&sum.to_le_bytes()[..size]);
                }
                compare("data", &self.sink, n, &expected)?;
            }
            if fetches {
                pattern(Origin::Word, n, &mut expected);
                compare("fetched word", &self.source, n, &expected)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_differ_by_iteration_origin_and_position() {
        let mut words = std::collections::HashSet::new();
        for (origin, n) in [Origin::Client, Origin::Server].into_iter().flat_map(|o| (1..100).map(move |n| (o, n))) {
            let mut message = [0; 256];
            pattern(origin, n, &mut message);
            assert!(message.chunks(8).all(|word| words.insert(word.to_vec())));
        }
    }
}
