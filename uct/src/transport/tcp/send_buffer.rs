//! A link's unwritten bytes, which the owner appends to with no lock while the async thread may be writing them.
//!
//! ```text
//! 0         start          end
//! | written | unwritten    | the owner's |
//! ```
//! The block is private to the owner until it is [shared](SendBuffer::share). Then it lies under a mutex, together
//! with `start`, until the owner finds everything written and takes it back. Only the owner moves `end`.

use std::ptr::NonNull;
use std::slice;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering, compiler_fence};
use std::sync::{Arc, Mutex};

use ucs::{Block, Pool, Result, lock};

/// The owner's side.
pub(super) struct SendBuffer {
    /// The block's bytes, wherever the block is. It is empty if there is none.
    memory: Memory,
    end: usize,
    private: Option<Held>,
    shared: Arc<Shared>,
}

/// The async thread's side.
pub(super) struct Consumer(Arc<Shared>);

#[derive(Default)]
struct Shared {
    end: AtomicUsize,
    /// The consumer will look within the timer's delay, so an append needs to do no more. It is a hint, so `Relaxed`.
    is_watched: AtomicBool,
    held: Mutex<Option<Held>>,
}

struct Held {
    /// Reached only through `memory`, since a reference to it would cover both sides' bytes.
    block: Block,
    memory: Memory,
    start: usize,
}

#[derive(Clone, Copy)]
struct Memory(NonNull<[u8]>);

// SAFETY: it is only an address, and the module's rules say who may use which of the bytes.
unsafe impl Send for Memory {}

impl Memory {
    const NONE: Self = Self(NonNull::slice_from_raw_parts(NonNull::dangling(), 0));
}

impl Held {
    /// Shows the bytes up to `end` to `take`, which counts those that it is done with. Gives the count left.
    fn consume(&mut self, end: usize, take: impl FnOnce(&[u8]) -> usize) -> usize {
        let len = end - self.start;
        // SAFETY: we hold the block, `end` lies in it, and the owner writes only from `end` on while we do.
        let bytes = unsafe { slice::from_raw_parts(self.memory.0.cast::<u8>().as_ptr().add(self.start), len) };
        self.start += take(bytes).min(len);
        end - self.start
    }
}

impl SendBuffer {
    pub fn new() -> (Self, Consumer) {
        let shared = Arc::new(Shared::default());
        (Self { memory: Memory::NONE, end: 0, private: None, shared: shared.clone() }, Consumer(shared))
    }

    /// How much of the block is used. It is zero once the owner has found everything written.
    #[inline]
    pub fn used(&self) -> usize {
        self.end
    }

    /// Takes a block, if it has none.
    #[inline]
    pub fn reserve(&mut self, pool: &mut Pool) -> Result<()> {
        if self.memory.0.is_empty() {
            let mut block = pool.get()?;
            self.memory = Memory(NonNull::from(&mut *block));
            self.private = Some(Held { block, memory: self.memory, start: 0 });
        }
        Ok(())
    }

    /// Gives the block back, if nothing is in it.
    #[inline]
    pub fn release(&mut self, pool: &mut Pool) {
        if let Some(held) = self.private.take_if(|_| self.end == 0) {
            self.memory = Memory::NONE;
            pool.put(held.block);
        }
    }

    /// Adds `len` bytes that `fill` writes, for which there must be room. If that fails, nothing is added.
    #[inline(always)]
    pub fn append(&mut self, len: usize, fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<()> {
        assert!(len <= self.memory.0.len() - self.end);
        // SAFETY: the bytes lie in the block, which only our own calls give up. Nobody else reads past `end`.
        fill(unsafe { slice::from_raw_parts_mut(self.memory.0.cast::<u8>().as_ptr().add(self.end), len) })?;
        self.end += len;
        // Release: pairs with the load in `Consumer::consume`.
        self.shared.end.store(self.end, Ordering::Release);
        Ok(())
    }

    /// Lets the consumer see the bytes, of which there must be some, and all that follow them.
    pub fn share(&mut self) {
        if let Some(held) = self.private.take() {
            *lock(&self.shared.held) = Some(held);
        }
    }

    /// Whether the consumer will soon see what has been appended.
    ///
    /// With no fence, this may say true although the consumer's look has just missed the last append. So the consumer
    /// always looks again after it has cleared the flag, and does so until the block is no longer shared.
    #[inline(always)]
    pub fn is_watched(&self) -> bool {
        compiler_fence(Ordering::SeqCst);
        self.shared.is_watched.load(Ordering::Relaxed)
    }

    /// Shows the unwritten bytes to `take`, which counts those that it has written. Tells whether none are left; then
    /// the block is private again, and empty.
    pub fn consume(&mut self, take: impl FnOnce(&[u8]) -> usize) -> bool {
        let left = match &mut self.private {
            Some(held) => held.consume(self.end, take),
            None => {
                let mut shared = lock(&self.shared.held);
                let left = shared.as_mut().map_or(0, |held| held.consume(self.end, take));
                self.private = shared.take_if(|_| left == 0);
                left
            }
        };
        if let (0, Some(held)) = (left, &mut self.private) {
            (held.start, self.end) = (0, 0);
            // Relaxed: the consumer reads it only after the next `share`, under the mutex.
            self.shared.end.store(0, Ordering::Relaxed);
        }
        left == 0
    }
}

impl Consumer {
    /// Shows the unwritten bytes to `take`, which counts those that it has written. Gives the count left, or `None`
    /// if the block is not shared.
    pub fn consume(&self, take: impl FnOnce(&[u8]) -> usize) -> Option<usize> {
        // Acquire: pairs with the store in `append`.
        lock(&self.0.held).as_mut().map(|held| held.consume(self.0.end.load(Ordering::Acquire), take))
    }

    /// Sets what [`SendBuffer::is_watched`] says.
    pub fn set_watched(&self, is_watched: bool) {
        self.0.is_watched.store(is_watched, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn put(buffer: &mut SendBuffer, bytes: &[u8]) {
        let fill = |out: &mut [u8]| {
            out.copy_from_slice(bytes);
            Ok(())
        };
        buffer.append(bytes.len(), fill).unwrap();
    }

    fn take(seen: &Mutex<Vec<u8>>, bytes: &[u8], most: usize) -> usize {
        lock(seen).extend(bytes.iter().take(most));
        most
    }

    #[test]
    fn the_consumer_sees_a_block_only_while_it_is_shared() {
        let ((mut buffer, consumer), mut pool) = (SendBuffer::new(), Pool::new(16, 1).unwrap());
        let seen = Mutex::default();
        buffer.reserve(&mut pool).unwrap();
        put(&mut buffer, b"abc");
        assert_eq!(consumer.consume(<[u8]>::len), None);
        assert!(!buffer.consume(|bytes| take(&seen, bytes, 1)));
        buffer.share();
        assert!(buffer.append(2, |_| Err(ucs::ErrorKind::InvalidArgument.into())).is_err());
        put(&mut buffer, b"de");
        buffer.release(&mut pool);
        assert_eq!(consumer.consume(|bytes| take(&seen, bytes, 3)), Some(1));
        assert!(buffer.consume(|bytes| take(&seen, bytes, 9)));
        assert_eq!((consumer.consume(<[u8]>::len), buffer.used()), (None, 0));
        assert_eq!(*lock(&seen), b"abcde");
    }

    #[test]
    fn two_threads_take_each_byte_once_and_in_order() {
        const COUNT: u32 = if cfg!(miri) { 200 } else { 100_000 };
        let ((mut buffer, consumer), mut pool) = (SendBuffer::new(), Pool::new(64, 1).unwrap());
        let seen = Mutex::default();
        std::thread::scope(|scope| {
            let owner = scope.spawn(|| {
                for number in 1..=COUNT {
                    buffer.reserve(&mut pool).unwrap();
                    put(&mut buffer, &number.to_le_bytes());
                    buffer.share();
                    if number.is_multiple_of(10) {
                        assert!(buffer.consume(|bytes| take(&seen, bytes, 64)));
                        buffer.release(&mut pool);
                    }
                }
            });
            while !owner.is_finished() {
                consumer.consume(|bytes| take(&seen, bytes, 3));
            }
        });
        assert!(lock(&seen).iter().copied().eq((1..=COUNT).flat_map(u32::to_le_bytes)));
    }
}
