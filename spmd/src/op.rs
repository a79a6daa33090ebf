//! The built-in reduction operations.
//!
//! An operation is any `Fn(T, T) -> T`. It must be associative, and need not be commutative: its
//! first argument always comes from lower ranks than its second.
//!
//! ```
//! use spmd::op;
//!
//! spmd::Options::new().run_on_threads(3, |job| {
//!     let mut total = [job.rank() as u64];
//!     job.world().allreduce(&mut total, op::sum)?;
//!     assert_eq!(total, [3]);
//!
//!     let mut first = [job.rank() as u64 + 10];
//!     job.world().allreduce(&mut first, |low, _high| low)?;
//!     assert_eq!(first, [10]);
//!     Ok(())
//! })?;
//! # Ok::<(), spmd::Error>(())
//! ```

use std::ops::{BitAnd, BitOr, BitXor};

use zerocopy::{FromBytes, Immutable, IntoBytes, Unalign};

/// A type that can travel as its bytes: numbers, arrays of them, and structures that derive
/// zerocopy's [`FromBytes`], [`IntoBytes`] and [`Immutable`].
pub trait Plain: FromBytes + IntoBytes + Immutable + Copy + Send + 'static {}

impl<T: FromBytes + IntoBytes + Immutable + Copy + Send + 'static> Plain for T {}

/// A type that [`sum`] and [`product`] apply to.
pub trait Number: Plain {
    /// Addition, which wraps for integers.
    fn plus(self, other: Self) -> Self;
    /// Multiplication, which wraps for integers.
    fn times(self, other: Self) -> Self;
}

macro_rules! numbers {
    ($plus:path, $times:path: $($number:ty)*) => {$(
        impl Number for $number {
            #[inline]
            fn plus(self, other: Self) -> Self {
                $plus(self, other)
            }
            #[inline]
            fn times(self, other: Self) -> Self {
                $times(self, other)
            }
        }
    )*};
}

numbers!(Self::wrapping_add, Self::wrapping_mul: u8 u16 u32 u64 u128 usize i8 i16 i32 i64 i128 isize);
numbers!(std::ops::Add::add, std::ops::Mul::mul: f32 f64);

/// The sum. Integers wrap.
pub fn sum<T: Number>(low: T, high: T) -> T {
    low.plus(high)
}

/// The product. Integers wrap.
pub fn product<T: Number>(low: T, high: T) -> T {
    low.times(high)
}

fn is_nan<T: PartialOrd>(value: &T) -> bool {
    value.partial_cmp(value).is_none()
}

/// The minimum. A NaN wins, so that it is not overlooked. Arrays compare element by element, so
/// `[value, rank]` also finds where the minimum is.
pub fn min<T: PartialOrd>(low: T, high: T) -> T {
    if high < low || is_nan(&high) { high } else { low }
}

/// The maximum. A NaN wins, so that it is not overlooked.
pub fn max<T: PartialOrd>(low: T, high: T) -> T {
    if high > low || is_nan(&high) { high } else { low }
}

/// Bitwise and.
pub fn bit_and<T: BitAnd<Output = T>>(low: T, high: T) -> T {
    low & high
}

/// Bitwise or.
pub fn bit_or<T: BitOr<Output = T>>(low: T, high: T) -> T {
    low | high
}

/// Bitwise exclusive or.
pub fn bit_xor<T: BitXor<Output = T>>(low: T, high: T) -> T {
    low ^ high
}

/// Logical and: 1 if neither is zero, else 0.
pub fn all<T: From<bool> + PartialEq>(low: T, high: T) -> T {
    T::from(low != T::from(false) && high != T::from(false))
}

/// Logical or: 1 if either is not zero, else 0.
pub fn any<T: From<bool> + PartialEq>(low: T, high: T) -> T {
    T::from(low != T::from(false) || high != T::from(false))
}

/// Combines `other` into `total`. The flag says that `other` comes from the lower ranks.
pub(crate) type Kernel = Box<dyn Fn(&mut [u8], &[u8], bool) + Send>;

/// Turns an operation on values into one on bytes. It allocates only if `op` captures something.
pub(crate) fn kernel<T: Plain>(op: impl Fn(T, T) -> T + Send + 'static) -> Kernel {
    Box::new(move |total, other, other_is_low| {
        let total = <[Unalign<T>]>::mut_from_bytes(total).expect("spans hold whole elements");
        let other = <[Unalign<T>]>::ref_from_bytes(other).expect("spans hold whole elements");
        let pairs = total.iter_mut().zip(other);
        if other_is_low {
            pairs.for_each(|(total, other)| *total = Unalign::new(op(other.get(), total.get())));
        } else {
            pairs.for_each(|(total, other)| *total = Unalign::new(op(total.get(), other.get())));
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integers_wrap() {
        assert_eq!((sum(250u8, 10), product(i32::MAX, 2)), (4, -2));
    }

    #[test]
    fn a_nan_wins_from_either_side() {
        for op in [min::<f64>, max] {
            assert!(op(f64::NAN, 1.0).is_nan() && op(1.0, f64::NAN).is_nan());
        }
        assert_eq!((min(2.0, 1.0), max(2.0, 1.0), min([5, 1], [5, 0])), (1.0, 2.0, [5, 0]));
    }

    #[test]
    fn logical_operations_differ_from_bitwise_ones() {
        assert_eq!([all(1, 2), all(0, 2), any(0, 2), any(0, 0)], [1, 0, 1, 0]);
        assert_eq!([bit_and(3, 6), bit_or(3, 6), bit_xor(3, 6)], [2, 7, 5]);
    }
}
