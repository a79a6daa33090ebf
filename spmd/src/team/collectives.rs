//! The collectives' public forms, and the checks on their arguments.

use zerocopy::IntoBytes;

use super::Team;
use crate::error::require;
use crate::op::{Kernel, Plain, kernel};
use crate::schedule::{Kind, Root, Shape};
use crate::{Error, Event, Result};

impl Team {
    /// Returns once every member has entered. In an inter-team that covers both sides.
    pub fn barrier(&self) -> Result<()> {
        self.run::<u8>(Kind::Barrier, &[], &mut [], None)
    }

    /// Starts a [`barrier`](Self::barrier).
    pub fn start_barrier(&self) -> Result<Event> {
        let shape = self.shape::<u8>(Kind::Barrier, 0, Some(0))?.0;
        self.runtime.start_collective::<u8, _>(&self.roster, shape, vec![], vec![], None, |_, _| ())
    }

    /// Copies the root's `data` into everyone's. In an inter-team it goes to the other side only.
    pub fn broadcast<T: Plain>(&self, root: impl Into<Root>, data: &mut [T]) -> Result<()> {
        self.run(Kind::Broadcast(root.into()), &[], data, None)
    }

    /// Starts a [`broadcast`](Self::broadcast).
    pub fn start_broadcast<T: Plain>(&self, root: impl Into<Root>, data: Vec<T>) -> Result<Event<Vec<T>>> {
        self.start_in_place(Kind::Broadcast(root.into()), data, None)
    }

    /// Combines everyone's `data`, element by element, into the root's. The others keep theirs.
    /// In an inter-team the root gets the result over the other side. See [`op`](crate::op).
    pub fn reduce<T: Plain>(
        &self,
        root: impl Into<Root>,
        data: &mut [T],
        op: impl Fn(T, T) -> T + Send + 'static,
    ) -> Result<()> {
        self.run(Kind::Reduce(root.into()), &[], data, Some(kernel(op)))
    }

    /// Starts a [`reduce`](Self::reduce).
    pub fn start_reduce<T: Plain>(
        &self,
        root: impl Into<Root>,
        data: Vec<T>,
        op: impl Fn(T, T) -> T + Send + 'static,
    ) -> Result<Event<Vec<T>>> {
        self.start_in_place(Kind::Reduce(root.into()), data, Some(kernel(op)))
    }

    /// Combines everyone's `data`, element by element, into everyone's. In an inter-team each side
    /// gets the result over the other side.
    ///
    /// The order of combining depends on the team's size alone, so a sum of floats has the same
    /// bits on every rank and in every run.
    pub fn allreduce<T: Plain>(&self, data: &mut [T], op: impl Fn(T, T) -> T + Send + 'static) -> Result<()> {
        self.run(Kind::Allreduce, &[], data, Some(kernel(op)))
    }

    /// Starts an [`allreduce`](Self::allreduce).
    pub fn start_allreduce<T: Plain>(
        &self,
        data: Vec<T>,
        op: impl Fn(T, T) -> T + Send + 'static,
    ) -> Result<Event<Vec<T>>> {
        self.start_in_place(Kind::Allreduce, data, Some(kernel(op)))
    }

    /// Gives rank r the combination of `data` over ranks 0 to r. An inter-team has no scan.
    pub fn scan<T: Plain>(&self, data: &mut [T], op: impl Fn(T, T) -> T + Send + 'static) -> Result<()> {
        self.run(Kind::Scan, &[], data, Some(kernel(op)))
    }

    /// Starts a [`scan`](Self::scan).
    pub fn start_scan<T: Plain>(&self, data: Vec<T>, op: impl Fn(T, T) -> T + Send + 'static) -> Result<Event<Vec<T>>> {
        self.start_in_place(Kind::Scan, data, Some(kernel(op)))
    }

    /// Collects everyone's `mine`, in rank order, in the root's `all`, which the others ignore.
    /// An inter-team's root collects the other side, and its own `mine` only gives the length.
    pub fn gather<T: Plain>(&self, root: impl Into<Root>, mine: &[T], all: &mut [T]) -> Result<()> {
        self.run(Kind::Gather(root.into()), mine, all, None)
    }

    /// Starts a [`gather`](Self::gather). The result is empty except at the root.
    pub fn start_gather<T: Plain>(&self, root: impl Into<Root>, mine: Vec<T>) -> Result<Event<Vec<T>>> {
        self.start_apart(Kind::Gather(root.into()), mine)
    }

    /// Deals the root's `all`, which the others ignore, into everyone's `mine`. An inter-team's
    /// root deals to the other side, and its own `mine` only gives the length.
    pub fn scatter<T: Plain>(&self, root: impl Into<Root>, all: &[T], mine: &mut [T]) -> Result<()> {
        self.run(Kind::Scatter(root.into()), all, mine, None)
    }

    /// Starts a [`scatter`](Self::scatter), which gives `mine` back.
    pub fn start_scatter<T: Plain>(&self, root: impl Into<Root>, all: Vec<T>, mine: Vec<T>) -> Result<Event<Vec<T>>> {
        let shape = self.shape::<T>(Kind::Scatter(root.into()), all.len(), Some(mine.len()))?.0;
        self.runtime.start_collective(&self.roster, shape, all, mine, None, |_, mine| mine)
    }

    /// Collects everyone's `mine`, in rank order, in everyone's `all`. In an inter-team each side
    /// collects the other.
    pub fn allgather<T: Plain>(&self, mine: &[T], all: &mut [T]) -> Result<()> {
        self.run(Kind::Allgather, mine, all, None)
    }

    /// Starts an [`allgather`](Self::allgather).
    pub fn start_allgather<T: Plain>(&self, mine: Vec<T>) -> Result<Event<Vec<T>>> {
        self.start_apart(Kind::Allgather, mine)
    }

    /// Cuts `input` into one block per rank and sends block j to rank j, who stores the one from
    /// rank i as block i of `output`. In an inter-team the blocks cross between the sides.
    pub fn alltoall<T: Plain>(&self, input: &[T], output: &mut [T]) -> Result<()> {
        self.run(Kind::Alltoall, input, output, None)
    }

    /// Starts an [`alltoall`](Self::alltoall).
    pub fn start_alltoall<T: Plain>(&self, input: Vec<T>) -> Result<Event<Vec<T>>> {
        self.start_apart(Kind::Alltoall, input)
    }

    /// Checks a collective's arguments, given the lengths of its buffers in elements. With no
    /// output yet, it also says how long one must be.
    #[inline(always)]
    fn shape<T>(&self, kind: Kind, input: usize, output: Option<usize>) -> Result<(Shape, usize)> {
        let peers = self.peers().len();
        let is_root = match kind {
            Kind::Broadcast(root) | Kind::Reduce(root) | Kind::Gather(root) | Kind::Scatter(root) => match root {
                Root::Rank(rank) => self.peer(rank)? == self.roster.me(),
                _ if self.is_inter() => root == Root::Here,
                _ => return Err(Error::BadArgument(format!("Root::{root:?} needs an inter-team"))),
            },
            Kind::Scan if self.is_inter() => return Err(Error::Misuse("an inter-team has no scan")),
            _ => false,
        };
        let (block, needed) = match (kind, output.unwrap_or(0)) {
            (Kind::Gather(_), output) if !is_root => (input, output),
            (Kind::Gather(_) | Kind::Allgather, _) => (input, input * peers),
            (Kind::Alltoall, _) => {
                require!(input.is_multiple_of(peers), "{input} elements do not divide among {peers} ranks");
                (input / peers, input)
            }
            (Kind::Scatter(_), block) if is_root => {
                require!(input == block * peers, "{input} elements are not {block} for each of {peers} ranks");
                (block, block)
            }
            (_, output) => (output, output),
        };
        let output = output.unwrap_or(needed);
        require!(output == needed, "the result has {needed} elements, and its buffer {output}");
        Ok((Shape { kind, block: block * size_of::<T>(), unit: size_of::<T>().max(1) }, needed))
    }

    #[inline(always)]
    fn run<T: Plain>(&self, kind: Kind, input: &[T], output: &mut [T], kernel: Option<Kernel>) -> Result<()> {
        let shape = self.shape::<T>(kind, input.len(), Some(output.len()))?.0;
        self.runtime.run_collective(&self.roster, shape, input.as_bytes(), output.as_mut_bytes(), kernel)
    }

    fn start_in_place<T: Plain>(&self, kind: Kind, data: Vec<T>, kernel: Option<Kernel>) -> Result<Event<Vec<T>>> {
        let shape = self.shape::<T>(kind, 0, Some(data.len()))?.0;
        self.runtime.start_collective(&self.roster, shape, Vec::new(), data, kernel, |_, data| data)
    }

    fn start_apart<T: Plain>(&self, kind: Kind, input: Vec<T>) -> Result<Event<Vec<T>>> {
        let (shape, needed) = self.shape::<T>(kind, input.len(), None)?;
        let output = vec![T::new_zeroed(); needed];
        self.runtime.start_collective(&self.roster, shape, input, output, None, |_, output| output)
    }
}
