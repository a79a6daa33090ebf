//! The client's side of PMI-1, by which a launcher introduces the ranks of a job to each other.

mod wire;

use std::env;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::{FromRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::version::{self, VERSION};
use crate::error::{Error, Result};
use wire::{MAX_LINE, field};

/// A connection to the launcher.
#[derive(Debug)]
pub(crate) struct Client {
    stream: BufReader<UnixStream>,
    rank: usize,
    size: usize,
    store: String,
    /// The most characters in one value.
    max_value: usize,
}

fn fail(reason: impl Into<String>) -> Error {
    Error::Launcher(reason.into())
}

fn number<T: std::str::FromStr>(name: &str) -> Result<T> {
    let text = env::var(name).map_err(|_| fail(format!("PMI_FD is set, but {name} is not")))?;
    let parsed = text.trim().parse();
    parsed.map_err(|_| fail(format!("{name}={text:?} is not a number")))
}

#[allow(unsafe_code)]
fn is_stream_socket(fd: RawFd) -> bool {
    let (mut kind, mut len) = (0, size_of::<libc::c_int>() as libc::socklen_t);
    // SAFETY: the call accepts any descriptor number, and `kind` has the `len` bytes promised.
    let status = unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_TYPE, (&raw mut kind).cast(), &mut len) };
    status == 0 && kind == libc::SOCK_STREAM
}

/// Whether a client has taken the socket over.
static TAKEN: AtomicBool = AtomicBool::new(false);

/// Whether `PMI_FD` is for this process. An inner launcher passes an outer one's variable on, but not its socket.
pub(super) fn has_socket() -> bool {
    // Relaxed, here and in `adopt`: it guards no data.
    TAKEN.load(Ordering::Relaxed) || number("PMI_FD").is_ok_and(is_stream_socket)
}

/// Takes over the socket that the launcher left open, and hides it from child processes.
#[allow(unsafe_code)]
fn adopt(fd: RawFd) -> Result<UnixStream> {
    if TAKEN.swap(true, Ordering::Relaxed) {
        return Err(Error::Misuse("a process can join its job only once"));
    }
    // SAFETY: the call accepts any descriptor number.
    if !is_stream_socket(fd) || unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) } != 0 {
        return Err(fail(format!("PMI_FD={fd} is not an open stream socket")));
    }
    // SAFETY: the launcher opened it for the PMI client alone, and `TAKEN` admits one client.
    Ok(unsafe { UnixStream::from_raw_fd(fd) })
}

impl Client {
    /// Connects by the socket in `PMI_FD`.
    pub fn connect() -> Result<Client> {
        let (rank, size) = (number("PMI_RANK")?, number("PMI_SIZE")?);
        if rank >= size {
            return Err(fail(format!("PMI_RANK={rank} is not below PMI_SIZE={size}")));
        }
        Client::handshake(adopt(number("PMI_FD")?)?, rank, size)
    }

    pub(crate) fn handshake(stream: UnixStream, rank: usize, size: usize) -> Result<Client> {
        // The flag is shared with whoever made the socket.
        stream.set_nonblocking(false).map_err(|error| fail(format!("the launcher's socket: {error}")))?;
        let mut client = Client { stream: BufReader::new(stream), rank, size, store: String::new(), max_value: 0 };
        client.call("init pmi_version=1 pmi_subversion=1", "response_to_init")?;
        let limits = client.call("get_maxes", "maxes")?;
        // A launcher need not name its limits.
        let limit = field(&limits, "vallen_max").unwrap_or("64");
        client.max_value = match limit.parse::<usize>() {
            // The limit counts C's terminator, and Hydra holds a whole line to about the same.
            Ok(limit @ 64..) => limit.min(1024) / 2,
            _ => return Err(fail(format!("unusable vallen_max={limit}"))),
        };
        client.store = client.ask("get_my_kvsname", "my_kvsname", "kvsname")?;
        Ok(client)
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn size(&self) -> usize {
        self.size
    }

    fn send(&mut self, command: &str) -> Result<()> {
        let line = format!("cmd={command}\n");
        let sent = self.stream.get_ref().write_all(line.as_bytes());
        sent.map_err(|error| fail(format!("cannot send `{command}`: {error}")))
    }

    fn call(&mut self, command: &str, expected: &str) -> Result<String> {
        self.send(command)?;
        let mut line = String::new();
        let read = (&mut self.stream).take(MAX_LINE as u64).read_line(&mut line);
        read.map_err(|error| fail(format!("no answer to `{command}`: {error}")))?;
        if !line.ends_with('\n') {
            return Err(fail(format!("no complete answer to `{command}`")));
        }
        if field(&line, "cmd") != Some(expected) || field(&line, "rc").is_some_and(|rc| rc != "0") {
            return Err(fail(format!("`{command}` was answered with {:?}", line.trim())));
        }
        Ok(line)
    }

    fn ask(&mut self, command: &str, expected: &str, key: &str) -> Result<String> {
        let line = self.call(command, expected)?;
        let value = field(&line, key).map(str::to_owned);
        value.ok_or_else(|| fail(format!("the answer to `{command}` has no {key}")))
    }

    /// Publishes `mine` and returns what every rank published, in rank order.
    pub fn exchange(&mut self, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
        // A value may take several keys. The full stop marks its end.
        let text = format!("{VERSION}:{}.", hex::encode(mine));
        for (part, start) in (0..text.len()).step_by(self.max_value).enumerate() {
            let value = &text[start..text.len().min(start + self.max_value)];
            let (store, rank) = (&self.store, self.rank);
            let put = format!("put kvsname={store} key=rucx-{rank}-{part} value={value}");
            self.call(&put, "put_result")?;
        }
        self.barrier()?;
        (0..self.size).map(|rank| self.fetch(rank)).collect()
    }

    fn fetch(&mut self, rank: usize) -> Result<Vec<u8>> {
        let mut text = String::new();
        for part in 0.. {
            let get = format!("get kvsname={} key=rucx-{rank}-{part}", self.store);
            let value = self.ask(&get, "get_result", "value")?;
            text += &value;
            if value.is_empty() || text.len() > MAX_LINE {
                return Err(fail(format!("the address of rank {rank} has no end")));
            }
            if text.ends_with('.') {
                break;
            }
        }
        let (version, digits) = text.trim_end_matches('.').split_once(':').unwrap_or_default();
        version::check(rank, version)?;
        hex::decode(digits).map_err(|error| fail(format!("the address of rank {rank}: {error}")))
    }

    pub fn barrier(&mut self) -> Result<()> {
        self.call("barrier_in", "barrier_out").map(drop)
    }

    /// Tells the launcher that this rank ends in good order.
    pub fn finalize(&mut self) -> Result<()> {
        self.call("finalize", "finalize_ack").map(drop)
    }

    /// Asks the launcher to end the job, and gives it `grace` to.
    pub fn abort(&mut self, code: u8, grace: Duration) {
        if self.send(&format!("abort exitcode={code}")).is_ok()
            && self.stream.get_ref().set_read_timeout(Some(grace)).is_ok()
        {
            // This read goes on after a signal.
            let _ = self.stream.skip_until(b'\n');
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GREETING: &str = "cmd=response_to_init rc=0\n\
        cmd=maxes kvsname_max=256 keylen_max=64 vallen_max=64\n\
        cmd=my_kvsname kvsname=s\n";

    /// A client whose launcher gives these answers, and the launcher's end.
    fn scripted(answers: &str) -> (Result<Client>, UnixStream) {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        theirs.write_all(answers.as_bytes()).unwrap();
        theirs.shutdown(std::net::Shutdown::Write).unwrap();
        (Client::handshake(ours, 0, 1), theirs)
    }

    #[test]
    fn a_long_value_travels_in_parts() {
        let put = "cmd=put_result rc=0\n";
        let (client, mut launcher) = scripted(&format!(
            "{GREETING}{put}{put}cmd=barrier_out tag=0\n\
             cmd=get_result rc=0 msg=success value=1:0a\r\ncmd=get_result value=0b.\n"
        ));
        assert_eq!(client.unwrap().exchange(&[0xee; 16]).unwrap(), [[10, 11]]);
        let mut heard = String::new();
        launcher.read_to_string(&mut heard).unwrap();
        let first = format!("key=rucx-0-0 value=1:{}\n", "e".repeat(30));
        assert!(heard.contains(&first), "{heard}");
        assert!(heard.contains("key=rucx-0-1 value=ee.\n"), "{heard}");
    }

    #[test]
    fn bad_answers_name_their_cause() {
        let entered = format!("{GREETING}cmd=put_result rc=0\ncmd=barrier_out\n");
        for (answers, cause) in [
            (String::new(), "no complete answer to `init"),
            ("HTTP/1.1 400\n".into(), "HTTP/1.1 400"),
            ("cmd=response_to_init\ncmd=maxes vallen_max=3\n".into(), "vallen_max=3"),
            ("cmd=response_to_init\ncmd=maxes\ncmd=my_kvsname\n".into(), "no kvsname"),
            (format!("{entered}cmd=get_result value=\n"), "has no end"),
            (format!("{GREETING}cmd=put_result rc=-1 msg=full\n"), "full"),
            (format!("{entered}cmd=get_result value=2:00.\n"), "version \"2\""),
            (format!("{entered}cmd=get_result value=1:zz.\n"), "address of rank 0"),
        ] {
            let (client, _launcher) = scripted(&answers);
            let error = client.and_then(|mut client| client.exchange(&[1])).unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        }
    }
}
