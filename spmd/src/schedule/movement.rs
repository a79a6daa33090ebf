//! The collectives that only move data.

use super::{Area, Planner, Span, Step, powers_below};

/// How many peers a large all-to-all serves at once.
pub(super) const WINDOW: usize = 8;

/// One member's node in a binomial tree. Positions count from the root, so a subtree is a run of
/// positions.
#[derive(Clone, Copy)]
struct Tree {
    root: usize,
    size: usize,
    position: usize,
}

impl Tree {
    fn rank(self, position: usize) -> usize {
        (position + self.root) % self.size
    }

    fn parent(self) -> Option<usize> {
        (self.position != 0).then(|| self.rank(self.position & (self.position - 1)))
    }

    /// The size of the subtree at `position`.
    fn weight(self, position: usize) -> usize {
        match position {
            0 => self.size,
            _ => (self.size - position).min(1 << position.trailing_zeros()),
        }
    }

    /// The children's positions, nearest first.
    fn children(self) -> impl DoubleEndedIterator<Item = usize> {
        powers_below(self.weight(self.position)).map(move |distance| self.position + distance)
    }
}

impl Planner<'_> {
    fn tree(&self, root: usize) -> Tree {
        Tree { root, size: self.size, position: self.behind(root) }
    }

    /// Dissemination: each round doubles the number of members heard from.
    pub(super) fn barrier(&mut self) {
        let nothing = Span::whole(Area::Scratch, 0);
        for distance in powers_below(self.size) {
            self.exchange(self.ahead(distance), nothing, self.behind(distance), nothing);
        }
    }

    /// Small: down a tree. Large: a piece to each member down the tree, then round a ring.
    pub(super) fn broadcast(&mut self, root: usize, data: Span) {
        let (tree, large, size) = (self.tree(root), self.large, self.size);
        let edge = |position: usize| (data.len.div_ceil(size) * position).min(data.len);
        let pieces = |first, count| data.part(edge(first), edge(first + count) - edge(first));
        let share = |position| if large { pieces(position, tree.weight(position)) } else { data };
        if let Some(parent) = tree.parent() {
            self.receive(parent, share(tree.position));
            self.wait();
        }
        for child in tree.children().rev() {
            self.send(tree.rank(child), share(child));
        }
        if large {
            self.wait();
            for round in 0..size - 1 {
                let piece = |back: usize| pieces((tree.position + size - back) % size, 1);
                if self.ahead(1) != root {
                    self.send(self.ahead(1), piece(round));
                }
                if self.rank != root {
                    self.receive(self.behind(1), piece(round + 1));
                }
                self.wait();
            }
        }
    }

    /// Small: up a tree. Large: straight to the root. Only the root touches `all`.
    pub(super) fn gather(&mut self, root: usize, mine: Span, all: Span) {
        let (block, size) = (mine.len, self.size);
        if self.large {
            if self.rank != root {
                return self.send(root, mine);
            }
            self.copy(mine, all.blocks(block, root, 1));
            for peer in (0..size).filter(|&peer| peer != root) {
                self.receive(peer, all.blocks(block, peer, 1));
            }
            return;
        }
        let tree = self.tree(root);
        let held = self.scratch(block * tree.weight(tree.position));
        self.copy(mine, held.part(0, block));
        for child in tree.children() {
            self.receive(tree.rank(child), held.blocks(block, child - tree.position, tree.weight(child)));
        }
        self.wait();
        match tree.parent() {
            Some(parent) => self.send(parent, held),
            None => self.unrotate(block, held, all),
        }
    }

    /// A gather, run backwards.
    pub(super) fn scatter(&mut self, root: usize, all: Span, mine: Span) {
        let start = self.out.steps.len();
        self.gather(root, mine, all);
        let steps = &mut self.out.steps[start..];
        steps.reverse();
        for step in steps {
            *step = match *step {
                Step::Send(peer, span) => Step::Receive(peer, span),
                Step::Receive(peer, span) => Step::Send(peer, span),
                Step::Copy { from, to } => Step::Copy { from: to, to: from },
                other => other,
            };
        }
    }

    /// Puts blocks that begin with this member's own into rank order.
    fn unrotate(&mut self, block: usize, held: Span, all: Span) {
        let (rank, rest) = (self.rank, self.size - self.rank);
        self.copy(held.blocks(block, 0, rest), all.blocks(block, rank, rest));
        self.copy(held.blocks(block, rest, rank), all.blocks(block, 0, rank));
    }

    /// Small: Bruck's doubling. Large: round a ring, straight into place.
    pub(super) fn allgather(&mut self, mine: Span, all: Span) {
        let block = mine.len;
        if self.large {
            let of = |rank| all.blocks(block, rank, 1);
            self.copy(mine, of(self.rank));
            for round in 0..self.size - 1 {
                let (out, into) = (of(self.behind(round)), of(self.behind(round + 1)));
                self.exchange(self.ahead(1), out, self.behind(1), into);
            }
            return;
        }
        let held = self.scratch(all.len);
        self.copy(mine, held.part(0, block));
        for distance in powers_below(self.size) {
            let count = distance.min(self.size - distance);
            let (out, into) = (held.blocks(block, 0, count), held.blocks(block, distance, count));
            self.exchange(self.behind(distance), out, self.ahead(distance), into);
        }
        self.unrotate(block, held, all);
    }

    /// Small: Bruck's algorithm, in which a block travels by the binary digits of its distance.
    /// Large: each block goes straight to its owner.
    pub(super) fn alltoall(&mut self, block: usize, input: Span, output: Span) {
        let size = self.size;
        let one = |span: Span, index| span.blocks(block, index, 1);
        if self.large {
            for distance in 1..size {
                self.send(self.ahead(distance), one(input, self.ahead(distance)));
                self.receive(self.behind(distance), one(output, self.behind(distance)));
                if distance % WINDOW == 0 {
                    self.wait();
                }
            }
            return self.copy(one(input, self.rank), one(output, self.rank));
        }
        // The block that has `distance` to travel in all always rests where such a block ends up.
        let rank = self.rank;
        let resting = |distance: usize| one(output, (rank + size - distance) % size);
        for distance in 0..size {
            self.copy(one(input, self.ahead(distance)), resting(distance));
        }
        let (out, into) = (self.scratch(block * (size / 2)), self.scratch(block * (size / 2)));
        for digit in powers_below(size) {
            let moving = (0..size).filter(|distance| distance & digit != 0).enumerate();
            let len = block * moving.clone().count();
            for (slot, distance) in moving.clone() {
                self.copy(resting(distance), one(out, slot));
            }
            self.exchange(self.ahead(digit), out.part(0, len), self.behind(digit), into.part(0, len));
            for (slot, distance) in moving {
                self.copy(one(into, slot), resting(distance));
            }
        }
    }
}
