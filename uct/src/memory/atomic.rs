//! Atomic operations as values.

use std::sync::atomic::Ordering::SeqCst;

use ucs::{Result, ViewMut};

/// What an atomic operation does to its word. Arithmetic wraps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u8)]
pub enum AtomicOp {
    /// Adds the operand.
    Add,
    /// Keeps the operand's bits.
    And,
    /// Sets the operand's bits.
    Or,
    /// Flips the operand's bits.
    Xor,
    /// Stores the operand.
    Swap,
    /// Stores the operand if the word has the expected value. It never fails spuriously.
    CompareSwap,
}

impl AtomicOp {
    pub(crate) fn from_code(code: u8) -> Option<Self> {
        [Self::Add, Self::And, Self::Or, Self::Xor, Self::Swap, Self::CompareSwap].get(usize::from(code)).copied()
    }
}

/// `u32` or `u64`.
pub trait Word: Copy + Into<u64> + sealed::Sealed {}

impl Word for u32 {}
impl Word for u64 {}

mod sealed {
    pub trait Sealed {}
    impl Sealed for u32 {}
    impl Sealed for u64 {}
}

/// An operation with its operands. Their type gives the width of the word, which must be naturally aligned.
///
/// The previous value of a 32-bit word is reported zero-extended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Atomic {
    pub(crate) op: AtomicOp,
    pub(crate) wide: bool,
    pub(crate) operand: u64,
    pub(crate) expected: u64,
}

macro_rules! constructors {
    ($($name:ident $op:ident)+) => {$(
        #[doc = concat!("[`AtomicOp::", stringify!($op), "`].")]
        #[inline]
        pub fn $name<W: Word>(operand: W) -> Self {
            Self::new(AtomicOp::$op, operand, operand)
        }
    )+};
}

impl Atomic {
    /// Any operation. Only compare-and-swap uses `expected`.
    #[inline]
    pub fn new<W: Word>(op: AtomicOp, operand: W, expected: W) -> Self {
        Self { op, wide: size_of::<W>() == 8, operand: operand.into(), expected: expected.into() }
    }

    constructors!(add Add and And or Or xor Xor swap Swap);

    /// [`AtomicOp::CompareSwap`].
    #[inline]
    pub fn compare_swap<W: Word>(expected: W, new: W) -> Self {
        Self::new(AtomicOp::CompareSwap, new, expected)
    }

    /// The width of the word in bytes.
    #[inline]
    pub fn size(&self) -> usize {
        if self.wide { 8 } else { 4 }
    }

    /// Applies the operation to the word at `offset`, and gives the previous value.
    ///
    /// Every transport ends here, which makes operations on one word atomic with each other.
    #[inline(always)]
    pub fn apply(&self, memory: ViewMut<'_>, offset: usize) -> Result<u64> {
        macro_rules! apply {
            ($word:expr, $type:ty) => {{
                let (word, operand) = ($word, self.operand as $type);
                // SeqCst: each operation publishes, and sees, the puts around any other on this word.
                match self.op {
                    AtomicOp::Add => word.fetch_add(operand, SeqCst),
                    AtomicOp::And => word.fetch_and(operand, SeqCst),
                    AtomicOp::Or => word.fetch_or(operand, SeqCst),
                    AtomicOp::Xor => word.fetch_xor(operand, SeqCst),
                    AtomicOp::Swap => word.swap(operand, SeqCst),
                    AtomicOp::CompareSwap => word
                        .compare_exchange(self.expected as $type, operand, SeqCst, SeqCst)
                        .unwrap_or_else(|seen| seen),
                }
            }};
        }
        Ok(if self.wide { apply!(memory.word64(offset)?, u64) } else { apply!(memory.word32(offset)?, u32).into() })
    }
}
