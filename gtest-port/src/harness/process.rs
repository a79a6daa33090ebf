//! The processes of a case: its own, and the peers that it starts by running the binary again.

use std::io::ErrorKind;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::process::{self, Command};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, set_parent_process_death_signal, waitid};

use super::options::Options;
use super::{Driven, Run, Test, wait};

/// The exit status of a case that was skipped.
pub(super) const SKIPPED: i32 = 77;

/// A command that runs this binary as part of a case.
pub(super) fn command(case: &str, options: &Options) -> Command {
    // Unlike a path, this stays right when the binary is rebuilt during a run.
    let mut command = Command::new("/proc/self/exe");
    command.args([
        format!("--inside={case}"),
        format!("--gtest_random_seed={}", options.seed),
        format!("--scale={}", options.scale),
        format!("--timeout={}", options.timeout),
    ]);
    command.args(options.full.then_some("--full"));
    command
}

/// Runs a case, or one of its roles, in this process.
pub(super) fn run_inside(test: &Test, options: &Options) -> ! {
    set_parent_process_death_signal(Some(Signal::KILL)).expect("the process can follow its parent");
    wait::DEADLINE.get_or_init(|| Instant::now() + Duration::from_secs_f64(options.timeout));
    // A failure on any thread ends the case at once; the others might wait for that thread until the deadline.
    let print = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        print(panic);
        process::exit(1);
    }));
    (test.case.body)(&Run::new(test.transport, options).expect("the settings are valid"));
    assert_eq!(options.role, None, "the case did not declare the role");
    process::exit(0)
}

impl Run {
    /// Declares what a peer process does. Such a process runs the case from its start, and at this call turns
    /// into `body`, so declare roles before doing anything else.
    pub fn role(&self, name: &'static str, body: impl FnOnce(&Self, Channel)) -> Role {
        if self.options.role.as_deref() == Some(name) {
            let socket = std::io::stdin().as_fd().try_clone_to_owned().expect("standard input is the channel");
            body(self, Channel(socket.into()));
            process::exit(0);
        }
        Role { name, options: self.options.clone() }
    }
}

/// Starts peer processes.
pub struct Role {
    name: &'static str,
    options: Options,
}

impl Role {
    /// Starts one. It is killed when its handle is dropped, or when the calling thread ends.
    pub fn spawn(&self) -> Child {
        self.spawn_with(|_| {})
    }

    /// [`spawn`](Self::spawn), with its environment or output changed.
    pub fn spawn_with(&self, change: impl FnOnce(&mut Command)) -> Child {
        assert_eq!(self.options.role, None, "every role must be declared before any is started");
        let (near, far) = UnixDatagram::pair().expect("a socket pair");
        let mut command = command(self.options.inside.as_ref().expect("a case is running"), &self.options);
        change(&mut command);
        let process = command.args(["--role", self.name]).stdin(OwnedFd::from(far)).spawn().expect("a peer starts");
        Child { process, channel: Channel(near) }
    }
}

/// Carries addresses, keys and results between a case and one of its peers, beside the transport under test.
pub struct Channel(UnixDatagram);

impl Channel {
    /// The longest message.
    const LIMIT: usize = 64 << 10;

    /// Sends one message.
    #[track_caller]
    pub fn send(&self, bytes: &[u8]) {
        assert!(bytes.len() <= Self::LIMIT, "too long for the channel");
        self.0.send(bytes).expect("the other process is alive");
    }

    /// The next message, if it has come.
    pub fn try_receive(&self) -> Option<Vec<u8>> {
        let mut bytes = Vec::with_capacity(Self::LIMIT);
        let spare = rustix::buffer::spare_capacity(&mut bytes);
        match rustix::net::recv(&self.0, spare, rustix::net::RecvFlags::DONTWAIT) {
            Ok(_) => Some(bytes),
            Err(error) if error.kind() == ErrorKind::WouldBlock => None,
            Err(error) => panic!("reading the channel: {error}"),
        }
    }

    /// Waits for the next message, and drives `driven` meanwhile (`&mut ()` for nothing).
    #[track_caller]
    pub fn receive(&self, driven: &mut (impl Driven + ?Sized)) -> Vec<u8> {
        driven.wait_for("a word from the other process", |_| self.try_receive())
    }
}

/// A peer process.
pub struct Child {
    process: process::Child,
    channel: Channel,
}

impl Child {
    /// Its process id.
    pub fn id(&self) -> u32 {
        self.process.id()
    }

    /// Stops it, and returns once all its threads stand still.
    pub fn stop(&self) {
        let id = Pid::from_child(&self.process);
        kill_process(id, Signal::STOP).unwrap();
        waitid(WaitId::Pid(id), WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT).unwrap();
    }

    /// Lets it go on after [`stop`](Self::stop).
    pub fn resume(&self) {
        kill_process(Pid::from_child(&self.process), Signal::CONT).unwrap();
    }

    /// [`Channel::try_receive`].
    pub fn try_receive(&self) -> Option<Vec<u8>> {
        self.channel.try_receive()
    }

    /// [`Channel::send`].
    #[track_caller]
    pub fn send(&self, bytes: &[u8]) {
        self.channel.send(bytes);
    }

    /// [`Channel::receive`], which fails if the peer ends without sending.
    #[track_caller]
    pub fn receive(&mut self, driven: &mut (impl Driven + ?Sized)) -> Vec<u8> {
        driven.wait_for("a word from the peer process", |_| {
            let ended = self.process.try_wait().unwrap();
            let message = self.channel.try_receive();
            assert!(message.is_some() || ended.is_none(), "the peer process ended early: {ended:?}");
            message
        })
    }

    /// Waits for the peer to end, which it must do with success.
    #[track_caller]
    pub fn finish(mut self, driven: &mut (impl Driven + ?Sized)) {
        let status = driven.wait_for("the peer process to end", |_| self.process.try_wait().unwrap());
        assert!(status.success(), "the peer process failed: {status}");
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}
