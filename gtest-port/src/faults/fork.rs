//! A process that forks while it has connections.

use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use ucp::{Access, ErrorKind, Role, Selector};
use uct::{Interface, MemoryDomain};

use super::host::*;
use super::traffic::*;
use crate::harness::{Driven, Run, assert_error, suites};
use crate::protocol::fixture::context;
use crate::threads::fixture::sleeper;

suites! {
    #[on(PROCESSES)] fault_fork_test {
        child_keeps_everything = |run| outlive_parent(run, Habit::Keeps),
        child_drops_and_starts_anew = |run| outlive_parent(run, Habit::Drops),
        child_execs = |run| outlive_parent(run, Habit::Execs),
        #[on(SOCKETS)] drops_leave_a_sleeping_parent_alone,
        #[on(SOCKETS)] drops_wait_for_no_thread,
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Habit {
    Keeps,
    Drops,
    Execs,
}

/// The child lives until the case ends, which closes the socket that is its standard output.
fn outlive_parent(run: &Run, habit: Habit) {
    let parent = run.role("parent", |run, channel| {
        let mut parent = worker(run);
        let peer = meet(&mut parent, &channel);
        let (listener, region) =
            (parent.listen(LOOPBACK).unwrap(), parent.context().allocate(8, Access::all()).unwrap());
        region.write(0, b"parent's").unwrap();
        exercise(&mut parent, peer);
        let pending = parent.tag_recv(9, any_size());
        if fork().is_none() {
            let lifeline = std::io::stdout().as_fd().try_clone_to_owned().unwrap();
            if habit == Habit::Execs {
                channel.send(b"forked");
                panic!("{}", Command::new("cat").stdin(lifeline).exec());
            }
            if habit == Habit::Drops {
                drop((pending, region, listener, parent));
                let mut child = worker(run);
                let peer = meet(&mut child, &channel);
                exercise(&mut child, peer);
                close(&mut child, peer);
            }
            channel.send(b"forked");
            _ = UnixStream::from(lifeline).read(&mut [0]);
            leave(0);
        }
        assert_eq!(bytes(alone(&mut parent, pending)), b"go on");
        exercise(&mut parent, peer);
        swap(&mut parent, peer, 10, region.pack_key());
        swap(&mut parent, peer, 11, listener.local_address().to_string().into());
        let client = parent.accept(next_request(&listener)).unwrap();
        exercise(&mut parent, client);
        channel.send(b"done");
        parent.until("the end", |_| false);
    });
    let ((lifeline, held), mut worker) = (UnixStream::pair().unwrap(), worker(run));
    let mut parent = parent.spawn_with(|command| _ = command.stdout(OwnedFd::from(held)));
    let address = parent.receive(&mut ());
    parent.send(&worker.address().to_bytes());
    let peer = connect(&mut worker, &address);
    exercise(&mut worker, peer);
    if habit == Habit::Drops {
        worker.settle();
        let child = greet(&mut worker, &mut parent);
        exercise(&mut worker, child);
        close(&mut worker, child);
    }
    parent.receive(&mut worker);

    worker.tag_send_blocking(peer, 9, b"go on").unwrap();
    exercise(&mut worker, peer);
    let key = swap(&mut worker, peer, 10, Vec::new());
    let key = worker.unpack_key(peer, &key).unwrap();
    let get = worker.get(peer, vec![0; 8], &key, 0);
    assert_eq!(bytes(alone(&mut worker, get)), b"parent's");
    let port = socket_address(&swap(&mut worker, peer, 11, Vec::new()));
    let server = worker.connect_to(port, &[]).unwrap();
    exercise(&mut worker, server);
    parent.receive(&mut worker);

    drop(parent);
    for endpoint in [peer, server] {
        let never = worker.tag_recv(Selector::ANY.sent_by(endpoint), vec![0; 8]);
        assert_error(alone(&mut worker, never).result, ErrorKind::PeerFailed, "");
        worker.abort(endpoint).unwrap();
    }
    // The child does not keep the door open either.
    let anew = connect(&mut worker, &address);
    let refusal = ask(&mut worker, anew, 8).unwrap_err();
    assert!(refusal.kind() == ErrorKind::Unreachable && !refusal.cause().contains("no answer"), "{refusal}");
    lifeline.set_nonblocking(true).unwrap();
    assert!((&lifeline).read(&mut [0]).is_err(), "the child ended before its parent's death was noticed");
}

/// The descriptor that a worker sleeps on is shared with the child.
fn drops_leave_a_sleeping_parent_alone(run: &Run) {
    let mut sides = Sides::unused(sleeper(run), worker(run));
    sides.assert_works();
    let pending = [sides.near.tag_recv(1, any_size()), sides.send(2, LARGE)];
    let Some(child) = fork() else {
        follow_parent();
        drop((pending, sides));
        leave(0);
    };
    reap(child, &mut sides);
    sides.until("the parent to be able to sleep", |sides| {
        sides.near.arm().unwrap() && {
            let descriptor = sides.near.descriptor().unwrap();
            poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&Timespec::default())) == Ok(0)
        }
    });
    sides.expect(2, 2, LARGE);
    sides.assert_works();
}

/// At the fork a progress thread is inside a handler, and so holds its worker. The child has no such thread.
fn drops_wait_for_no_thread(run: &Run) {
    let (shared, mut sender) = (context(run).worker().build_shared().unwrap(), worker(run));
    let domain = MemoryDomain::new(run.settings()).unwrap();
    let served = Interface::builder(&domain, run.transport).wakeup(true).open().unwrap().serve().unwrap();
    let ((enter, entered), (release, released)) = (std::sync::mpsc::channel(), std::sync::mpsc::channel());
    shared.lock().set_am_handler(1, move |_, _| {
        enter.send(()).unwrap();
        released.recv().unwrap()
    });
    let endpoint = sender.connect(&shared.lock().address()).unwrap();
    let future = shared.post(|worker| worker.tag_recv(1, any_size()));
    shared.progress_thread(Role::Receive).spawn().unwrap();
    sender.am_send_blocking(endpoint, 1, &[], b"").unwrap();
    sender.until("the handler", |_| entered.try_recv().is_ok());
    let Some(child) = fork() else {
        follow_parent();
        drop(future);
        drop((shared, served, domain, sender));
        Sides::new(run).assert_clean();
        leave(0);
    };
    reap(child, &mut ());
    release.send(()).unwrap();
    sender.tag_send_blocking(endpoint, 1, b"after").unwrap();
    assert_eq!(bytes(crate::threads::fixture::block_on(future)), b"after");
}
