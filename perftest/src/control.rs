//! The connection on which client and server agree on tests. No measured byte crosses it.
//!
//! Each side sends one greeting line with its version, and then messages as lines of JSON. A thread reads
//! them, so a test that spins learns of them, and of the peer's death, from two atomic words.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::net::sockopt;
use serde::{Deserialize, Serialize};
use ucs::lock;

use crate::params::Params;

const GREETING: &str = "rucx-perftest protocol ";
const VERSION: &str = "1";
const MAX_LINE: u64 = 1 << 20;
/// A well-behaved peer has a few messages waiting for each thread.
const MAX_WAITING: usize = 4096;
/// Of those, the ones that start or end a test, each of which may fill a line.
const MAX_WAITING_LONG: usize = 8;
/// The longest address or key.
const MAX_BYTES: usize = 16 << 10;
/// How long a peer may take to answer a call or a greeting.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
pub enum Message {
    /// Starts a test.
    Run(Box<Params>),
    /// For the thread of this number.
    Step(usize, Step),
    /// Each side's last word on a test.
    Ended(Result<(), Failure>),
    /// The client has no more tests.
    Goodbye,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Step {
    /// An address or a key.
    Bytes(Vec<u8>),
    /// The client asks for this many iterations. None are asked for at the end.
    Round(u64),
    Ready,
    Done,
}

/// Why a side gave up a test.
#[derive(Serialize, Deserialize)]
pub struct Failure {
    pub cause: String,
    /// It only followed from the other side's stopping.
    pub secondary: bool,
}

/// The error of a wait that was cut short by a failure elsewhere.
#[derive(Debug)]
pub struct Interrupted;

impl std::fmt::Display for Interrupted {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the peer stopped the test")
    }
}

impl std::error::Error for Interrupted {}

#[derive(Default)]
struct Mail {
    messages: VecDeque<Message>,
    /// Why no more will come.
    closed: Option<String>,
    /// One of our own threads has failed.
    abandoned: bool,
    /// The workers of this test that sleep.
    sleepers: Vec<ucp::Signal>,
}

#[derive(Default)]
struct Mailbox {
    mail: Mutex<Mail>,
    changed: Condvar,
    /// Hints for those who spin; the lock orders the mail itself.
    changes: AtomicU64,
    alarm: AtomicBool,
}

impl Mailbox {
    fn change<T>(&self, change: impl FnOnce(&mut Mail) -> T) -> T {
        let mut mail = lock(&self.mail);
        let result = change(&mut mail);
        // Only the first ending is about the test that is running.
        let ending = mail.messages.iter().find(|message| matches!(message, Message::Ended(_)));
        let alarm = mail.abandoned || mail.closed.is_some() || matches!(ending, Some(Message::Ended(Err(_))));
        self.alarm.store(alarm, Ordering::Relaxed);
        self.changes.fetch_add(1, Ordering::Relaxed);
        self.changed.notify_all();
        mail.sleepers.iter().for_each(ucp::Signal::raise);
        result
    }

    fn fill(&self, reader: &mut impl BufRead) -> Result<()> {
        while let Some(line) = read_line(reader)? {
            let message = serde_json::from_slice(&line).context("it sent a bad message")?;
            if let Message::Step(_, Step::Bytes(bytes)) = &message {
                ensure!(bytes.len() <= MAX_BYTES, "it sent an address or key of {} bytes", bytes.len());
            }
            self.change(|mail| {
                mail.messages.push_back(message);
                let long = mail.messages.iter().filter(|message| !matches!(message, Message::Step(..))).count();
                ensure!(mail.messages.len() <= MAX_WAITING && long <= MAX_WAITING_LONG, "it sent too many messages");
                Ok(())
            })?;
        }
        Ok(())
    }
}

fn read_line(reader: &mut impl BufRead) -> Result<Option<Vec<u8>>> {
    let mut line = Vec::new();
    reader.take(MAX_LINE).read_until(b'\n', &mut line)?;
    ensure!((line.len() as u64) < MAX_LINE, "it sent a line of more than {MAX_LINE} bytes");
    Ok(line.ends_with(b"\n").then_some(line))
}

pub struct Control {
    /// Without one, messages come straight back.
    socket: Option<Mutex<File>>,
    mailbox: Arc<Mailbox>,
    /// What to call the other side.
    pub peer: &'static str,
}

impl Control {
    pub fn loopback() -> Self {
        Self { socket: None, mailbox: Arc::default(), peer: "process" }
    }

    pub fn connect(host: &str, port: u16, ipv6: bool) -> Result<Self> {
        let host = host.trim().trim_start_matches('[').trim_end_matches(']');
        let mut addresses: Vec<_> =
            (host, port).to_socket_addrs().with_context(|| format!("looking up {host:?}"))?.collect();
        addresses.sort_by_key(|address| address.is_ipv6() != ipv6);
        let mut failure = io::ErrorKind::NotFound.into();
        for address in addresses {
            match TcpStream::connect_timeout(&address, PATIENCE) {
                Ok(stream) => return Self::over_tcp(stream, "server").with_context(|| format!("calling {address}")),
                Err(error) => failure = error,
            }
        }
        bail!("no server at {host} port {port}: {failure}; start rucx-perftest there first, or use --local")
    }

    pub fn listen(port: u16, ipv6: bool) -> Result<TcpListener> {
        let any = if ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
        TcpListener::bind(SocketAddr::new(any, port)).with_context(|| format!("listening on port {port}"))
    }

    pub fn over_tcp(stream: TcpStream, peer: &'static str) -> Result<Self> {
        stream.set_nodelay(true)?;
        // A host that vanishes closes nothing.
        sockopt::set_socket_keepalive(&stream, true)?;
        sockopt::set_tcp_keepidle(&stream, Duration::from_secs(2))?;
        sockopt::set_tcp_keepintvl(&stream, Duration::from_secs(1))?;
        sockopt::set_tcp_user_timeout(&stream, 8000)?;
        Self::over(stream.into(), peer)
    }

    /// Greets the peer on a connected socket, and starts to read its messages.
    pub fn over(socket: OwnedFd, peer: &'static str) -> Result<Self> {
        let mut socket = File::from(socket);
        let mut reader = BufReader::new(socket.try_clone()?);
        sockopt::set_socket_timeout(&socket, sockopt::Timeout::Recv, Some(PATIENCE))?;
        socket.write_all(format!("{GREETING}{VERSION}\n").as_bytes())?;
        let greeting = read_line(&mut reader).ok().flatten().unwrap_or_default();
        let version = greeting.strip_prefix(GREETING.as_bytes());
        let version = version.with_context(|| format!("the {peer} does not answer as rucx-perftest does"))?;
        let version = String::from_utf8_lossy(version.trim_ascii());
        ensure!(version == VERSION, "the {peer} speaks protocol {version:?}, and this build speaks {VERSION:?}");
        sockopt::set_socket_timeout(&socket, sockopt::Timeout::Recv, None)?;

        let mailbox = Arc::<Mailbox>::default();
        let filled = mailbox.clone();
        ucs::spawn_thread("control", move || {
            let cause = filled.fill(&mut reader).map_or_else(|error| format!("{error:#}"), |()| "it hung up".into());
            filled.change(|mail| mail.closed = Some(cause));
        })?;
        Ok(Self { socket: Some(Mutex::new(socket)), mailbox, peer })
    }

    pub fn send(&self, message: Message) -> Result<()> {
        let Some(socket) = &self.socket else {
            self.mailbox.change(|mail| mail.messages.push_back(message));
            return Ok(());
        };
        let mut line = serde_json::to_vec(&message)?;
        line.push(b'\n');
        lock(socket).write_all(&line).map_err(|error| self.gone(&error.to_string()))
    }

    fn gone(&self, cause: &str) -> anyhow::Error {
        anyhow!("the {} is gone: {cause}", self.peer)
    }

    /// Sleeps until a message comes that is not a step, and discards the steps before it.
    pub fn receive(&self) -> Result<Message> {
        let find = |mail: &Mail| mail.messages.iter().position(|message| !matches!(message, Message::Step(..)));
        let idle = |mail: &mut Mail| find(mail).is_none() && mail.closed.is_none();
        drop(self.mailbox.changed.wait_while(lock(&self.mailbox.mail), idle).unwrap_or_else(PoisonError::into_inner));
        self.mailbox.change(|mail| {
            mail.abandoned = false;
            mail.sleepers.clear();
            let message = find(mail).and_then(|index| mail.messages.drain(..=index).next_back());
            message.ok_or_else(|| self.gone(mail.closed.as_deref().unwrap_or_default()))
        })
    }

    /// Calls `meanwhile` until the next step for thread `lane` comes.
    #[inline(always)]
    pub fn step(&self, lane: usize, mut meanwhile: impl FnMut() -> Result<()>) -> Result<Step> {
        loop {
            let seen = self.mailbox.changes.load(Ordering::Relaxed);
            if let Some(step) = self.take_step(lane)? {
                return Ok(step);
            }
            while self.mailbox.changes.load(Ordering::Relaxed) == seen {
                meanwhile()?;
            }
        }
    }

    fn take_step(&self, lane: usize) -> Result<Option<Step>> {
        let messages = &mut lock(&self.mailbox.mail).messages;
        let index = messages.iter().position(|message| matches!(message, Message::Step(to, _) if *to == lane));
        match index.and_then(|index| messages.remove(index)) {
            Some(Message::Step(_, step)) => Ok(Some(step)),
            _ => self.check().map(|()| None),
        }
    }

    /// Fails if the test cannot go on.
    pub fn check(&self) -> Result<()> {
        if self.mailbox.alarm.load(Ordering::Relaxed) { Err(Interrupted.into()) } else { Ok(()) }
    }

    /// Has a worker woken by every message and alarm, until the test ends.
    pub fn wake_on_change(&self, signal: ucp::Signal) {
        lock(&self.mailbox.mail).sleepers.push(signal);
    }

    /// Stops this side's other threads.
    pub fn abandon(&self) {
        self.mailbox.change(|mail| mail.abandoned = true);
    }

    pub fn is_closed(&self) -> bool {
        lock(&self.mailbox.mail).closed.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waiting_messages_are_bounded_in_number_and_length() {
        let bytes = |len| Message::Step(0, Step::Bytes(vec![0; len]));
        for (message, most) in
            [(bytes(0), MAX_WAITING), (bytes(MAX_BYTES + 1), 0), (Message::Ended(Ok(())), MAX_WAITING_LONG)]
        {
            let line = serde_json::to_string(&message).unwrap() + "\n";
            let fill = |count| Mailbox::default().fill(&mut line.repeat(count).as_bytes());
            assert!(fill(most).is_ok() && fill(most + 1).is_err(), "{most}");
        }
    }
}
