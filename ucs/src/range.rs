//! Ranges as callers write them.

use std::ops::{Bound, RangeBounds};

use crate::{Result, error};

/// Where a range of something with `whole` bytes begins, and its length. It may lie past the end.
pub fn offset_and_len(range: impl RangeBounds<usize>, whole: usize) -> Result<(usize, usize)> {
    let offset = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => whole.max(offset),
    };
    let len =
        end.checked_sub(offset).ok_or_else(|| error!(InvalidArgument, "the range {offset}..{end} is reversed"))?;
    Ok((offset, len))
}
