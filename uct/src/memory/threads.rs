//! What `/proc` says of the threads that write by cross-memory attach.

use std::cell::Cell;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, io};

use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};

use super::claims::{State, Writer};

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
    thread_local!(static KNOWN: Cell<Option<Writer>> = const { Cell::new(None) });
    // A forked child has its parent's value, and another id.
    let id = rustix::thread::gettid().as_raw_nonzero().get() as u32;
    match KNOWN.get().filter(|known| known.id() == id) {
        Some(known) => Ok(known),
        None => read(id).map(|(writer, _)| writer).inspect(|&writer| KNOWN.set(Some(writer))),
    }
}

/// In doubt, a writer counts as running.
pub(super) fn state(writer: Writer) -> State {
    let id = writer.id();
    let is_frozen =
        || fs::read_to_string(format!("/proc/{id}/task/{id}/wchan")).is_ok_and(|at| FREEZERS.contains(&&*at));
    match read(id) {
        Ok((found, _)) if found != writer => State::Gone,
        Ok((_, b'Z' | b'X')) => State::Gone,
        Ok((_, b'T' | b't')) => State::Stopped,
        Ok((_, b'S' | b'D')) if is_frozen() => State::Stopped,
        // `/proc` may hide a thread that lives.
        Err(_) if Pid::from_raw(id as i32).is_none_or(|id| test_kill_process(id) == Err(Errno::SRCH)) => State::Gone,
        _ => State::Running,
    }
}

/// The thread that has an id now, and the letter of its state.
fn read(id: u32) -> io::Result<(Writer, u8)> {
    let line = fs::read(format!("/proc/{id}/task/{id}/stat"))?;
    // The name, in parentheses, may hold any bytes.
    let after_name = line.rsplit(|&byte| byte == b')').next().and_then(|rest| str::from_utf8(rest).ok());
    let mut fields = after_name.unwrap_or_default().split_ascii_whitespace();
    let (letter, started) = (fields.next(), fields.nth(18).and_then(|field| field.parse().ok()));
    let (letter, started) = letter.zip(started).ok_or(io::ErrorKind::InvalidData)?;
    Ok((Writer::new(id, started), letter.as_bytes()[0]))
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use rustix::process::{Signal, WaitId, WaitIdOptions, kill_process, waitid};

    use super::*;

    #[test]
    fn a_thread_is_told_from_an_earlier_one_with_its_id() {
        let named = std::thread::Builder::new().name(") Z 1 (".into());
        let states = named.spawn(|| [current().unwrap(), Writer::new(current().unwrap().id(), 0)].map(state));
        assert_eq!(states.unwrap().join().unwrap(), [State::Running, State::Gone]);
    }

    #[test]
    fn a_process_is_seen_to_stop_and_to_die() {
        let mut child = Command::new("sleep").arg("60").spawn().unwrap();
        let (id, (writer, _)) = (Pid::from_child(&child), read(child.id()).unwrap());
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
