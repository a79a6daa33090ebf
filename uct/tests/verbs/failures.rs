//! Bad keys, dead peers and low limits.

use std::io::{Read, Write};

use rustix::process::{Pid, Resource, Rlimit, WaitOptions, setrlimit, waitpid};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use uct::*;

use crate::peer::*;

#[test]
#[ignore = "needs a verbs device"]
fn a_stale_key_fails_its_endpoint_alone() {
    let (mut initiator, endpoint, mut target) = pair();
    let accepted = target.drive(&mut [], |own| own.accepted.pop());
    let (other, stale, live) = (initiator.connect(&target), target.allocate(8), target.allocate(8));
    let (stale_key, live_key) = (initiator.key(endpoint, &stale), initiator.key(other, &live));
    stale.revoke();
    initiator.interface.put_short(endpoint, "too late", &stale_key, 0, None).unwrap();
    let error = initiator.flush(&mut [], endpoint).unwrap_err();
    assert!(error.kind() == ErrorKind::InvalidKey && error.cause().contains("remote access error"), "{error}");
    assert_eq!(initiator.end_of(&mut [], endpoint), error);
    assert_eq!(target.end_of(&mut [], accepted).kind(), ErrorKind::PeerFailed);
    assert_eq!(stale.view().into_view().to_vec(), [0; 8]);

    initiator.interface.put_short(other, "still on", &live_key, 0, None).unwrap();
    initiator.flush(&mut [], other).unwrap();
    assert_eq!(live.view().into_view().to_vec(), b"still on");
}

#[test]
#[ignore = "needs a verbs device"]
fn a_killed_peer_fails_its_endpoint_alone() {
    let Some(mut victim) = child("failures::a_killed_peer_fails_its_endpoint_alone", "100000000") else {
        let mut address = Vec::new();
        std::io::stdin().read_to_end(&mut address).unwrap();
        let mut peer = Peer::new(&domain(), Transport::Verbs);
        let region = peer.allocate(1 << 20);
        let endpoint = peer.interface.connect(&Address::from_bytes(&address).unwrap(), &[]).unwrap();
        peer.interface.am_zcopy(endpoint, 1, &[], &region.pack_key(), None).unwrap();
        return std::thread::sleep(PATIENCE);
    };
    let (mut survivor, other, mut bystander) = pair();
    victim.stdin.take().unwrap().write_all(&survivor.interface.address().to_bytes()).unwrap();
    let (key, endpoint) = (survivor.drive(&mut [], |own| own.messages.pop()), survivor.accepted[0]);
    let key = survivor.interface.unpack_key(endpoint, &key).unwrap();
    survivor.interface.atomic_fetch(endpoint, Atomic::add(1u32), &key, 0, Token(1)).unwrap();
    victim.kill().unwrap();
    victim.wait().unwrap();
    assert_eq!(survivor.end_of(&mut [], endpoint).kind(), ErrorKind::PeerFailed);
    assert_eq!(survivor.finish(&mut [], Token(1)).unwrap_err().kind(), ErrorKind::PeerFailed);

    survivor.interface.am_zcopy(other, 1, &[], "alive", None).unwrap();
    assert_eq!(bystander.drive(&mut [], |own| own.messages.pop()), b"alive");
}

#[test]
#[ignore = "needs a verbs device"]
fn a_callee_that_leaves_at_once_has_still_been_reached() {
    let (mut caller, mut callee) = (Peer::new(&domain(), Transport::Verbs), Peer::new(&domain(), Transport::Verbs));
    // Its end races with the last note of the set-up.
    for round in 0..1000 {
        let endpoint = caller.connect(&callee);
        let accepted = callee.drive(&mut [&mut caller], |own| own.accepted.pop());
        let (left, kind) = match round % 2 {
            0 => (callee.interface.close(accepted), ErrorKind::PeerClosed),
            _ => (callee.interface.abort(accepted), ErrorKind::PeerFailed),
        };
        left.unwrap();
        assert_eq!(caller.end_of(&mut [&mut callee], endpoint).kind(), kind, "in round {round}");
    }
}

#[test]
#[ignore = "needs a verbs device"]
#[allow(unsafe_code)]
fn a_forked_child_drops_its_handles_without_harm() {
    let (mut initiator, endpoint, mut target) = pair();
    let region = target.interface.domain().register(vec![0; 8], Access::all()).unwrap();
    let key = initiator.key(endpoint, &region);
    assert_eq!(initiator.fetch(&mut [], endpoint, Atomic::add(1u64), &key), 0);
    target.drive(&mut [], |own| own.accepted.pop());
    // SAFETY: the child only drops handles, and glibc's allocator is usable after a fork.
    let child = unsafe { libc::fork() };
    if child == 0 {
        drop((initiator, target, region));
        // SAFETY: it leaves without running the harness's exit handlers.
        unsafe { libc::_exit(0) };
    }
    let (_, status) = waitpid(Pid::from_raw(child), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0));
    // The parent's write must not move the page from under the device.
    region.write(0, &5u64.to_ne_bytes()).unwrap();
    assert_eq!(initiator.fetch(&mut [], endpoint, Atomic::add(1u64), &key), 5);
    assert_eq!(initiator.fetch(&mut [&mut target], endpoint, Atomic::swap(0u64), &key), 6);
}

#[test]
#[ignore = "needs a verbs device"]
fn an_abort_ends_reads_and_leaves_their_memory_alone() {
    let (mut initiator, endpoint, mut target) = pair();
    let (region, to) = (target.allocate(4 << 20), initiator.allocate(4 << 20));
    region.write(0, &vec![1; 4 << 20]).unwrap();
    let (key, accepted) = (initiator.key(endpoint, &region), target.drive(&mut [], |own| own.accepted.pop()));
    initiator.interface.get_zcopy(endpoint, &to.span(..).unwrap(), &key, 0, Token(1)).unwrap();
    initiator.interface.abort(endpoint).unwrap();
    let outcome = initiator.finish(&mut [], Token(1)).map(drop).map_err(|error| error.kind());
    assert!(matches!(outcome, Ok(()) | Err(ErrorKind::Cancelled)), "{outcome:?}");
    to.write(0, &vec![2; 4 << 20]).unwrap();
    assert_eq!(target.end_of(&mut [], accepted).kind(), ErrorKind::PeerFailed);
    assert!(to.view().into_view().to_vec().iter().all(|&byte| byte == 2));
}

#[test]
#[ignore = "needs a verbs device"]
fn a_low_limit_on_locked_memory_is_named_and_large_regions_are_copied() {
    if let Some(mut limited) =
        child("failures::a_low_limit_on_locked_memory_is_named_and_large_regions_are_copied", "rlimit")
    {
        return assert!(limited.wait().unwrap().success());
    }
    let mut rights = capabilities(None).unwrap();
    rights.effective -= CapabilitySet::IPC_LOCK;
    set_capabilities(None, rights).unwrap();
    let limit = |bytes| setrlimit(Resource::Memlock, Rlimit { current: Some(bytes), maximum: Some(8 << 20) }).unwrap();

    limit(64 << 10);
    let error = Interface::builder(&domain(), Transport::Verbs).open().unwrap_err();
    assert!(error.kind() == ErrorKind::Exhausted && error.cause().contains("ulimit -l is 64 KiB"), "{error}");
    Interface::builder(&domain(), Transport::Shm).open().unwrap();

    limit(8 << 20);
    let (mut initiator, endpoint, mut target) = pair();
    let (large, small) = (target.allocate(16 << 20), target.allocate(1 << 16));
    let (from, data) = (initiator.allocate(16 << 20), pattern(1 << 16, 0));
    from.write(0, &data).unwrap();
    for (region, by_message) in [(&large, true), (&small, false)] {
        let (key, span, before) =
            (initiator.key(endpoint, region), from.span(..1 << 16).unwrap(), initiator.counters());
        initiator.retry(&mut [&mut target], |own| own.put_zcopy(endpoint, &span, &key, 0, Token::IGNORED)).unwrap();
        initiator.flush(&mut [&mut target], endpoint).unwrap();
        assert!(region.view().part(0, 1 << 16).into_view().to_vec() == data);
        assert_eq!(initiator.counters().writes - before.writes, if by_message { 0 } else { 8 });
    }
}

#[test]
#[ignore = "needs a verbs device"]
#[allow(unsafe_code)]
fn the_key_of_a_loan_ends_with_its_regions_revocation() {
    use uct::raw::{RawOperations, Readable};
    let (mut reader, endpoint, mut lender) = pair();
    let (back, region) = (lender.drive(&mut [], |own| own.accepted.pop()), lender.allocate(8));
    region.write(0, b"not for ").unwrap();
    let loan = Readable::Loan(lender.interface.device().lend(back, region.view().into_view()).unwrap().loan());
    region.revoke();
    let mut to = [0; 8];
    // SAFETY: the bytes are not touched until the token is reported.
    unsafe { reader.interface.device().read_in_place(endpoint, (&mut to).into(), &loan, 0, Token(1)) }
        .unwrap()
        .unwrap();
    assert_eq!(reader.finish(&mut [], Token(1)).unwrap_err().kind(), ErrorKind::InvalidKey);
    assert_eq!(to, [0; 8]);
}
