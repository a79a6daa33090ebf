//! The side of a flow that copies from its peer's GPU memory. Only the destination's own process ever writes it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Poll, Waker};

use foldhash::HashMap;
use ucs::Result;

use crate::buffer::{COPIES, Staged};
use crate::gpu::{GpuDomain, Import, Piece};

/// The most pieces whose copies are under way.
const UNDER_WAY: usize = 8 * COPIES;

pub struct Pull {
    server: u64,
    /// Those whose copies have not been queued.
    pieces: VecDeque<Piece>,
    /// The bytes that have been named, and those that have been queued.
    named: usize,
    queued: usize,
    imports: HashMap<u64, Arc<Import>>,
}

impl Pull {
    pub fn new(server: u64) -> Self {
        Self { server, pieces: VecDeque::new(), named: 0, queued: 0, imports: HashMap::default() }
    }

    /// False if the piece is empty, or goes past the flow's `len` bytes.
    pub fn push(&mut self, piece: Piece, len: usize) -> bool {
        let fits = (1..=(len - self.named) as u64).contains(&piece.len);
        if fits {
            self.named += piece.len as usize;
            self.pieces.push_back(piece);
        }
        fits
    }

    /// Tells whether the device has all `len` bytes. After an error they have to come in frames.
    pub fn step(&mut self, job: &Staged, len: usize, domain: &GpuDomain, waker: &Waker) -> Result<bool> {
        let gpu = job.gpu().expect("only GPU memory pulls");
        if self.named < len {
            return Ok(false);
        }
        if self.imports.is_empty() {
            for piece in &self.pieces {
                if !self.imports.contains_key(&piece.id) {
                    self.imports
                        .insert(piece.id, Import::open(gpu, piece.id, |request| domain.ask(self.server, request))?);
                }
            }
        }
        if job.is_waiting() || job.landed().transpose()?.is_none() {
            return Ok(false);
        }
        if self.queued == len {
            return self.imports.values().try_for_each(|import| import.check_lease()).map(|()| true);
        }
        let mut room = UNDER_WAY;
        while let Some(&Piece { id, .. }) = self.pieces.front().filter(|_| room > 0) {
            let (import, mut sources) = (&self.imports[&id], Vec::new());
            while let Some(piece) = self.pieces.front().filter(|piece| piece.id == id && room > 0) {
                let Poll::Ready(address) = import.locate(piece.offset, piece.len, waker) else { return Ok(false) };
                sources.push((self.queued, address?, piece.len as usize));
                (self.queued, room) = (self.queued + piece.len as usize, room - 1);
                self.pieces.pop_front();
            }
            import.check_lease().and_then(|()| job.pull(import, &sources))?;
        }
        // A device that could not be given an event has failed, and will wake nobody.
        job.landed().transpose().map(|_| false)
    }
}
