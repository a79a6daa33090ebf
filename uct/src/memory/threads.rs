//! What `/proc` says of the threads that write by cross-memory attach.

use std::cell::Cell;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, io};

use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};
use ucs::fork::Origin;

use super::claims::{State, Writer};
use crate::sys;

const TIME_BITS: u32 = 12;

/// Where a thread sleeps while its control group is frozen. No system call sleeps there.
const FREEZERS: [&str; 3] = ["do_freezer_trap", "get_signal", "__refrigerator"];

/// The same for processes that see the same thread ids and start times.
pub(super) fn namespaces() -> io::Result<u64> {
    let own = format!("{}/task/{}", std::process::id(), rustix::thread::gettid().as_raw_nonzero());
    if fs::read_link("/proc/thread-self")? != Path::new(&own) {
        return Err(io::Error::other("/proc is that of another PID namespace"));
    }
    // Kernels before 5.6 have no time namespaces.
    let time = fs::metadata("/proc/thread-self/ns/time").map_or(0, |namespace| namespace.ino());
    Ok(fs::metadata("/proc/thread-self/ns/pid")?.ino() ^ time << 32)
}

/// The calling thread.
pub(super) fn current() -> io::Result<Writer> {
    thread_local!(static KNOWN: Cell<Option<(Writer, Origin)>> = const { Cell::new(None) });
    // A forked child has its parent's value, and another id.
    if let Some((known, _)) = KNOWN.get().filter(|(_, origin)| !origin.is_inherited()) {
        return Ok(known);
    }
    let (writer, _) = read(rustix::thread::gettid().as_raw_nonzero().get() as u32)?;
    KNOWN.set(Some((writer, Origin::here())));
    Ok(writer)
}

/// In doubt, a writer counts as running.
pub(super) fn state(writer: Writer) -> State {
    let id = writer.id();
    let is_frozen = || read_file(id, "wchan").is_ok_and(|at| FREEZERS.iter().any(|freezer| freezer.as_bytes() == at));
    match read(id) {
        Ok((found, _)) if !may_be_same(found, writer) => State::Gone,
        Ok((_, b'Z' | b'X')) => State::Gone,
        Ok((_, b'T' | b't')) => State::Stopped,
        Ok((_, b'S' | b'D')) if is_frozen() => State::Stopped,
        // `/proc` may hide a thread that lives.
        Err(_) if !exists(id) => State::Gone,
        _ => State::Running,
    }
}

pub(super) fn exists(id: u32) -> bool {
    Pid::from_raw(id as i32).is_some_and(|id| test_kill_process(id) != Err(Errno::SRCH))
}

/// A birth has bits of the thread's start time, and above them bits of its program's stack address, since `execve` keeps
/// the id and the time. Those are zero if the system does not show the address.
fn birth(started: u64, stack: u64) -> u64 {
    let stack = if stack == 0 { 0 } else { stack % 251 + 1 };
    (started % (1 << TIME_BITS)) | (stack << TIME_BITS)
}

fn may_be_same(one: Writer, other: Writer) -> bool {
    let [one, other] = [one, other].map(|writer| (writer.birth() % (1 << TIME_BITS), writer.birth() >> TIME_BITS));
    one == other || one.0 == other.0 && (one.1 == 0 || other.1 == 0)
}

/// A revocation must get its answer also in a process that has no descriptor left.
fn read_file(id: u32, name: &str) -> io::Result<Vec<u8>> {
    let path = format!("/proc/{id}/task/{id}/{name}");
    match fs::read(&path) {
        Err(error) if Errno::from_io_error(&error) == Some(Errno::MFILE) => sys::read_with_own_descriptors(path),
        read => read,
    }
}

/// The thread that has an id now, and the letter of its state.
fn read(id: u32) -> io::Result<(Writer, u8)> {
    let line = read_file(id, "stat")?;
    // The name, in parentheses, may hold any bytes.
    let after_name = line.rsplit(|&byte| byte == b')').next().and_then(|rest| str::from_utf8(rest).ok());
    let mut fields = after_name.unwrap_or_default().split_ascii_whitespace();
    let (letter, [started, stack]) = (fields.next(), [18, 5].map(|skipped| fields.nth(skipped)?.parse().ok()));
    let (letter, (started, stack)) = letter.zip(started.zip(stack)).ok_or(io::ErrorKind::InvalidData)?;
    Ok((Writer::new(id, birth(started, stack)), letter.as_bytes()[0]))
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use rustix::process::{Signal, WaitId, WaitIdOptions, kill_process, waitid};

    use super::*;

    #[test]
    fn a_thread_is_told_from_an_earlier_one_with_its_id() {
        let named = std::thread::Builder::new().name(") Z 1 (".into());
        let states = named.spawn(|| {
            let now = current().unwrap();
            [now, Writer::new(now.id(), now.birth() ^ 1)].map(state)
        });
        assert_eq!(states.unwrap().join().unwrap(), [State::Running, State::Gone]);
    }

    #[test]
    fn a_thread_is_told_from_the_program_that_it_ran_before() {
        let now = current().unwrap();
        let (started, stack) = (now.birth() % (1 << TIME_BITS), now.birth() >> TIME_BITS);
        let earlier = |stack: u64| state(Writer::new(now.id(), started | stack << TIME_BITS));
        assert_eq!([stack, stack % 251 + 1, 0].map(earlier), [State::Running, State::Gone, State::Running]);
    }

    #[test]
    fn a_process_is_seen_to_stop_and_to_die() {
        let mut child = Command::new("sleep").arg("60").spawn().unwrap();
        let (id, (found, _)) = (Pid::from_child(&child), read(child.id()).unwrap());
        // Its `execve` may not have settled the stack yet.
        let writer = Writer::new(found.id(), found.birth() % (1 << TIME_BITS));
        let asleep = state(writer);
        let [stopped, killed] =
            [(Signal::STOP, WaitIdOptions::STOPPED), (Signal::KILL, WaitIdOptions::EXITED)].map(|(signal, change)| {
                kill_process(id, signal).unwrap();
                waitid(WaitId::Pid(id), change | WaitIdOptions::NOWAIT).unwrap();
                state(writer)
            });
        child.wait().unwrap();
        assert_eq!(
            [asleep, stopped, killed, state(writer)],
            [State::Running, State::Stopped, State::Gone, State::Gone]
        );
    }
}
