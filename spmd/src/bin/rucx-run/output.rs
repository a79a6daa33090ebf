//! Forwards the ranks' output by whole lines.
//!
//! It has a thread of its own, so that a reader who stalls holds up neither signals nor PMI.

use std::fs::File;
use std::io::{self, PipeWriter, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::thread::{self, JoinHandle};

use rustix::event::{PollFd, PollFlags, poll};

/// A longer line is forwarded in pieces.
const MAX_LINE: usize = 1 << 20;

/// Our own stdout or stderr.
struct Sink {
    file: File,
    /// The rank whose line is written in part.
    open_line: Option<usize>,
}

impl Sink {
    fn write(&mut self, rank: usize, text: &[u8], label: bool) -> io::Result<()> {
        let mut out = Vec::with_capacity(text.len() + 1);
        for line in text.split_inclusive(|&byte| byte == b'\n') {
            if self.open_line != Some(rank) {
                if self.open_line.is_some() {
                    out.push(b'\n');
                }
                if label {
                    write!(out, "[{rank}] ")?;
                }
            }
            out.extend(line);
            self.open_line = (!line.ends_with(b"\n")).then_some(rank);
        }
        let mut rest = &out[..];
        while !rest.is_empty() {
            match self.file.write(rest) {
                Ok(written) => rest = &rest[written..],
                // Whoever shares the descriptor may have made it non-blocking.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    poll(&mut [PollFd::new(&self.file, PollFlags::OUT)], None)?;
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

/// One rank's stdout or stderr.
struct Source {
    pipe: File,
    rank: usize,
    sink: usize,
    held: Vec<u8>,
}

impl Source {
    /// Reads once, forwards the complete lines, and tells how many bytes came.
    fn pump(&mut self, sink: &mut Sink, label: bool) -> io::Result<usize> {
        let mut chunk = [0; 64 * 1024];
        let count = self.pipe.read(&mut chunk)?;
        let before = self.held.len();
        self.held.extend(&chunk[..count]);
        let end = match chunk[..count].iter().rposition(|&byte| byte == b'\n') {
            Some(last) => before + last + 1,
            None if count == 0 || self.held.len() > MAX_LINE => self.held.len(),
            None => 0,
        };
        sink.write(self.rank, &self.held[..end], label)?;
        self.held.drain(..end);
        Ok(count)
    }

    /// Forwards what the pipe holds now. A process that left the job's group may keep it open.
    fn drain(&mut self, sink: &mut Sink, label: bool) -> io::Result<()> {
        let mut left = rustix::io::ioctl_fionread(&self.pipe)? as usize;
        while left > 0 {
            left = left.saturating_sub(self.pump(sink, label)?);
        }
        sink.write(self.rank, &self.held, label)
    }
}

/// The forwarding thread.
pub struct Forwarder {
    stop: PipeWriter,
    thread: JoinHandle<io::Result<()>>,
}

impl Forwarder {
    /// `pipes` holds each rank's stdout and stderr.
    pub fn start(pipes: Vec<[OwnedFd; 2]>, label: bool) -> io::Result<Forwarder> {
        let sink = |fd: OwnedFd| Sink { file: fd.into(), open_line: None };
        let mut sinks =
            [sink(io::stdout().as_fd().try_clone_to_owned()?), sink(io::stderr().as_fd().try_clone_to_owned()?)];
        let mut sources = Vec::new();
        for (rank, pair) in pipes.into_iter().enumerate() {
            for (sink, pipe) in pair.into_iter().enumerate() {
                sources.push(Source { pipe: pipe.into(), rank, sink, held: Vec::new() });
            }
        }
        let (stopped, stop) = io::pipe()?;
        let thread = thread::Builder::new().spawn(move || {
            let mut outcome = Ok(());
            let mut note = |error: io::Error| {
                // A reader who has seen enough is no failure. The rank's own pipe closes in turn.
                if error.kind() != io::ErrorKind::BrokenPipe {
                    outcome = Err(error);
                }
            };
            loop {
                let fds = sources.iter().map(|source| source.pipe.as_fd()).chain([stopped.as_fd()]);
                let mut fds: Vec<_> = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
                rustix::io::retry_on_intr(|| poll(&mut fds, None))?;
                let mut ready: Vec<_> = fds.iter().map(|fd| !fd.revents().is_empty()).collect();
                if ready.pop() == Some(true) {
                    break;
                }
                let mut ready = ready.into_iter();
                sources.retain_mut(|source| {
                    ready.next() != Some(true)
                        || source.pump(&mut sinks[source.sink], label).map_err(&mut note).is_ok_and(|count| count > 0)
                });
            }
            for source in &mut sources {
                source.drain(&mut sinks[source.sink], label).unwrap_or_else(&mut note);
            }
            outcome
        })?;
        Ok(Forwarder { stop, thread })
    }

    /// Forwards the rest, once the ranks have ended. Fails if any output was lost.
    pub fn finish(self) -> io::Result<()> {
        drop(self.stop);
        self.thread.join().expect("the forwarder does not panic")
    }
}
