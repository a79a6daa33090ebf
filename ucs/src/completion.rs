//! One outcome for many operations.

use std::fmt;

use crate::{Error, Result};

type Callback = Box<dyn FnOnce(Result<()>) + Send>;

/// Counts outstanding operations, keeps the first error, and calls back when none is left.
///
/// ```
/// use ucs::{Completion, ErrorKind};
///
/// let (report, outcome) = std::sync::mpsc::channel();
/// let mut completion = Completion::new(2).with_callback(move |result| report.send(result).unwrap());
/// assert!(!completion.finish(Err(ErrorKind::PeerFailed.into())));
/// assert!(completion.finish(Ok(())));
/// assert_eq!(outcome.try_recv().unwrap().unwrap_err().kind(), ErrorKind::PeerFailed);
/// ```
#[derive(Default)]
pub struct Completion {
    outstanding: usize,
    first_error: Option<Error>,
    callback: Option<Callback>,
}

impl Completion {
    /// A completion that waits for `outstanding` operations.
    #[inline]
    pub fn new(outstanding: usize) -> Self {
        Self { outstanding, first_error: None, callback: None }
    }

    /// Sets what [`finish`](Self::finish) calls, once, when the count reaches zero.
    pub fn with_callback(mut self, callback: impl FnOnce(Result<()>) + Send + 'static) -> Self {
        self.callback = Some(Box::new(callback));
        self
    }

    /// Waits for `count` more operations.
    #[inline]
    pub fn add(&mut self, count: usize) {
        self.outstanding += count;
    }

    /// Records the end of one operation, and tells whether it was the last.
    ///
    /// # Panics
    /// If no operation is outstanding.
    #[inline]
    pub fn finish(&mut self, result: Result<()>) -> bool {
        self.outstanding = self.outstanding.checked_sub(1).expect("more operations finished than were added");
        if let Err(error) = result {
            self.first_error.get_or_insert(error);
        }
        if self.outstanding == 0
            && let Some(callback) = self.callback.take()
        {
            callback(self.result());
        }
        self.outstanding == 0
    }

    /// How many operations have not finished.
    #[inline]
    pub fn outstanding(&self) -> usize {
        self.outstanding
    }

    /// The first error so far.
    #[inline]
    pub fn result(&self) -> Result<()> {
        self.first_error.clone().map_or(Ok(()), Err)
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Completion({} outstanding, {:?})", self.outstanding, self.result())
    }
}
