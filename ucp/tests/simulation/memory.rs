//! Buffers of every kind, and the checks that each comes back and is left alone from then on.

use std::sync::{Arc, LazyLock};

use fastrand::Rng;
use ucp::{Access, Buffer, Context, Region, Span};

pub const LONGEST: usize = 3 << 19;
const ARENA: usize = 4 << 20;
/// What a destination holds at first, and what every buffer is filled with once it is back.
pub const BLANK: u8 = 0xEE;

/// Faulting pages in again would take nearly half of each seed's time.
pub fn keep_freed_pages() {
    #[cfg(target_env = "gnu")]
    for limit in [libc::M_TRIM_THRESHOLD, libc::M_MMAP_THRESHOLD, libc::M_TOP_PAD] {
        // SAFETY: the call takes the allocator's lock, and only tunes it.
        unsafe { libc::mallopt(limit, 16 << 20) };
    }
}

/// The bytes of the message or put with this number.
pub fn content(number: usize, len: usize) -> &'static [u8] {
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut bytes = vec![0; LONGEST + 65_536];
        Rng::with_seed(0).fill(&mut bytes);
        bytes
    });
    &NOISE[number * 13 % 65_536..][..len]
}

pub fn is_blank(bytes: &[u8]) -> bool {
    bytes.chunks(1024).all(|chunk| *chunk == [BLANK; 1024][..chunk.len()])
}

/// What must come back.
pub enum Loan {
    Nothing,
    Vec(*const u8),
    Parts([*const u8; 2]),
    Span(Span),
    Shared(Arc<[u8]>),
}

#[derive(Default)]
pub struct Memory {
    arena: Option<Region>,
    used: usize,
    /// Buffers that came back. A late read of one sends wrong bytes, and a late write shows at the end.
    vectors: Vec<Vec<u8>>,
    spans: Vec<Span>,
    shared: Vec<Arc<[u8]>>,
}

impl Memory {
    pub fn with_arena(context: &Context) -> Self {
        Self { arena: Some(context.allocate(ARENA, Access::all()).unwrap()), ..Self::default() }
    }

    pub fn source(&mut self, random: &mut Rng, bytes: &[u8]) -> (Buffer, Loan) {
        if random.u8(..4) > 0 {
            return self.lend(random, bytes.to_vec());
        }
        let shared = Arc::<[u8]>::from(bytes);
        self.shared.push(shared.clone());
        (shared.clone().into(), Loan::Shared(shared))
    }

    pub fn destination(&mut self, random: &mut Rng, len: usize) -> (Buffer, Loan) {
        self.lend(random, vec![BLANK; len])
    }

    fn lend(&mut self, random: &mut Rng, mut bytes: Vec<u8>) -> (Buffer, Loan) {
        match (random.u8(..6), self.arena.as_ref().filter(|_| self.used + bytes.len() <= ARENA)) {
            (0 | 1, Some(arena)) => {
                let span = arena.span(self.used..self.used + bytes.len()).unwrap();
                arena.write(self.used, &bytes).unwrap();
                self.used += bytes.len();
                (span.clone().into(), Loan::Span(span))
            }
            (2, _) => {
                let tail = bytes.split_off(random.usize(..=bytes.len()));
                let loan = Loan::Parts([bytes.as_ptr(), tail.as_ptr()]);
                (Buffer::parts(vec![bytes.into(), tail.into()]), loan)
            }
            _ => {
                let loan = Loan::Vec(bytes.as_ptr());
                (bytes.into(), loan)
            }
        }
    }

    /// Checks that `buffer` is the one that was lent, and gives its bytes.
    pub fn take_back(&mut self, loan: &Loan, buffer: Buffer) -> Vec<u8> {
        const LOST: &str = "another buffer came back than the one given";
        match loan {
            Loan::Nothing => Vec::new(),
            &Loan::Vec(start) => {
                let bytes = buffer.into_vec().expect(LOST);
                assert_eq!(bytes.as_ptr(), start, "{LOST}");
                self.vectors.push(bytes);
                let kept = self.vectors.last_mut().unwrap();
                let bytes = kept.clone();
                kept.fill(BLANK);
                bytes
            }
            Loan::Parts(starts) => {
                let parts = starts.iter().zip(buffer.into_parts().expect(LOST));
                parts.map(|(&start, part)| self.take_back(&Loan::Vec(start), part)).collect::<Vec<_>>().concat()
            }
            Loan::Span(lent) => {
                let span = buffer.into_span().expect(LOST);
                assert_eq!((span.offset(), span.len()), (lent.offset(), lent.len()), "{LOST}");
                let bytes = span.view().into_view().to_vec();
                span.region().write(span.offset(), &vec![BLANK; span.len()]).unwrap();
                self.spans.push(span);
                bytes
            }
            Loan::Shared(lent) => {
                assert_eq!(buffer.view().map(|bytes| bytes.as_ptr()), Some(lent.as_ptr()), "{LOST}");
                lent.to_vec()
            }
        }
    }

    pub fn check_at_end(&self) {
        let untouched = self.vectors.iter().all(|bytes| is_blank(bytes))
            && self.spans.iter().all(|span| is_blank(&span.view().into_view().to_vec()));
        assert!(untouched, "a buffer was written after it had come back");
        assert!(self.shared.iter().all(|bytes| Arc::strong_count(bytes) == 1), "a worker still holds a buffer");
    }
}
