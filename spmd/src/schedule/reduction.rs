//! The collectives that combine data.
//!
//! Reduce and allreduce combine along one fixed tree over the ranks, whatever the root and the
//! algorithm, and keep the lower ranks on the left. So an operation need not commute, and a sum of
//! floats has the same bits on every rank, in every run and at every length.

use super::{Planner, Span, powers_below};

/// The bytes that a large scan passes on at a time.
const CHUNK: usize = if cfg!(test) { 24 } else { 64 * 1024 };

/// A hypercube over the members. The first `pairs` corners stand for two neighbours each, one of
/// whom sits out.
#[derive(Clone, Copy)]
struct Cube {
    corners: usize,
    pairs: usize,
    /// A rank that does not sit out.
    root: usize,
}

impl Cube {
    fn corner(self, rank: usize) -> usize {
        if rank < 2 * self.pairs { rank / 2 } else { rank - self.pairs }
    }

    fn rank(self, corner: usize) -> usize {
        match corner {
            _ if corner == self.corner(self.root) => self.root,
            _ if corner < self.pairs => 2 * corner,
            _ => corner + self.pairs,
        }
    }
}

impl Planner<'_> {
    fn cube(&self, root: usize) -> Cube {
        let corners = 1 << self.size.ilog2();
        Cube { corners, pairs: self.size - corners, root }
    }

    /// Combines each pair. Returns this member's corner and room for a peer's data, unless it
    /// sits out.
    fn fold(&mut self, cube: Cube, total: Span) -> Option<(usize, Span)> {
        let (corner, neighbour) = (cube.corner(self.rank), self.rank ^ 1);
        if cube.rank(corner) != self.rank {
            self.send(neighbour, total);
            self.wait();
            return None;
        }
        let other = self.scratch(total.len);
        if corner < cube.pairs {
            self.receive(neighbour, other);
            self.wait();
            self.combine(total, other, neighbour < self.rank);
        }
        Some((corner, other))
    }

    /// The part of `data` that `corner` answers for once it has been halved along `bit`.
    fn share(&self, data: Span, corner: usize, bit: usize) -> Span {
        powers_below(2 * bit).fold(data, |span, bit| {
            let low = span.len / self.unit / 2 * self.unit;
            if corner & bit == 0 { span.part(0, low) } else { span.part(low, span.len - low) }
        })
    }

    /// Recursive halving: each corner ends with the full result for its own share.
    fn reduce_scatter(&mut self, cube: Cube, corner: usize, total: Span, other: Span) {
        for bit in powers_below(cube.corners) {
            let (mine, theirs) = (self.share(total, corner, bit), self.share(total, corner ^ bit, bit));
            let (peer, other) = (cube.rank(corner ^ bit), other.part(0, mine.len));
            self.exchange(peer, theirs, peer, other);
            self.combine(mine, other, corner & bit != 0);
        }
    }

    /// Small: recursive doubling. Large: Rabenseifner's halving and doubling.
    pub(super) fn allreduce(&mut self, total: Span) {
        let cube = self.cube(0);
        let Some((corner, other)) = self.fold(cube, total) else {
            return self.receive(self.rank ^ 1, total);
        };
        if self.large {
            self.reduce_scatter(cube, corner, total, other);
            for bit in powers_below(cube.corners).rev() {
                let (mine, theirs) = (self.share(total, corner, bit), self.share(total, corner ^ bit, bit));
                let peer = cube.rank(corner ^ bit);
                self.exchange(peer, mine, peer, theirs);
            }
        } else {
            for bit in powers_below(cube.corners) {
                let peer = cube.rank(corner ^ bit);
                self.exchange(peer, total, peer, other);
                self.combine(total, other, corner & bit != 0);
            }
        }
        if corner < cube.pairs {
            self.send(self.rank ^ 1, total);
        }
    }

    /// Small: up a tree. Large: halving, then a gather. It spoils `total` away from the root.
    pub(super) fn reduce(&mut self, root: usize, total: Span) {
        let cube = self.cube(root);
        let Some((corner, other)) = self.fold(cube, total) else { return };
        let differs = |bit| (corner ^ cube.corner(root)) & bit != 0;
        if self.large {
            self.reduce_scatter(cube, corner, total, other);
            for bit in powers_below(cube.corners).rev() {
                let peer = cube.rank(corner ^ bit);
                if differs(bit) {
                    return self.send(peer, self.share(total, corner, bit));
                }
                self.receive(peer, self.share(total, corner ^ bit, bit));
                self.wait();
            }
        } else {
            for bit in powers_below(cube.corners) {
                let peer = cube.rank(corner ^ bit);
                if differs(bit) {
                    return self.send(peer, total);
                }
                self.receive(peer, other);
                self.wait();
                self.combine(total, other, corner & bit != 0);
            }
        }
    }

    /// Small: doubling distances. Large: a pipeline from each rank to the next.
    pub(super) fn scan(&mut self, total: Span) {
        let (rank, size) = (self.rank, self.size);
        if self.large {
            let chunk = CHUNK.next_multiple_of(self.unit);
            let room = self.scratch(chunk);
            for start in (0..total.len.max(1)).step_by(chunk) {
                let part = total.part(start, chunk.min(total.len - start));
                if rank > 0 {
                    let other = room.part(0, part.len);
                    self.receive(rank - 1, other);
                    self.wait();
                    self.combine(part, other, true);
                }
                if rank + 1 < size {
                    self.send(rank + 1, part);
                }
            }
            return;
        }
        let other = self.scratch(total.len);
        for distance in powers_below(size) {
            if rank + distance < size {
                self.send(rank + distance, total);
            }
            if rank >= distance {
                self.receive(rank - distance, other);
                self.wait();
                self.combine(total, other, true);
            }
        }
    }
}
