//! Containers: little or no `/dev/shm`, namespaces, hidden file systems, and no privileges.

use std::fs;
use std::time::Duration;

use rustix::process::Resource;
use rustix::time::{ClockId, clock_gettime};
use ucp::{Access, ErrorKind, Protocol, Transport};

use super::host::*;
use super::traffic::*;
use crate::harness::{Driven, Role, Run, assert_bytes, assert_error, forbid, pattern, suites};

suites! {
    #[on(SOCKETS)] fault_container_test {
        #[on(SHM)] dev_shm_is_small = |run| eight_processes(run, || cover("/dev/shm")),
        #[on(SHM)] dev_shm_is_full = |run| eight_processes(run, fill_dev_shm),
        #[on(SHM)] dev_shm_is_absent = |run| eight_processes(run, || cover("/dev")),
        #[on(SHM)] namespaces_with_a_shared_directory = |run| namespaces(run, true),
        #[on(TCP)] namespaces_without_a_shared_directory = |run| namespaces(run, false),
        sys_is_hidden = |run| quiet_start(run, || cover("/sys")),
        #[on(TCP)] hundreds_of_devices = |run| quiet_start(run, || add_devices(run)),
        #[on(SHM)] one_side_has_no_proc,
        unprivileged_user_with_little_locked_memory,
        #[on(TCP)] vmsplice_is_forbidden = |run| long_messages_without(run, libc::SYS_vmsplice),
        #[on(TCP)] splice_is_forbidden = |run| long_messages_without(run, libc::SYS_splice),
        #[on(SHM)] file_size_limit_is_no_signal,
    }
}

/// Enough for the link to try a stage.
fn long_messages_without(run: &Run, call: libc::c_long) {
    forbid(&[call]);
    let mut sides = Sides::new(run);
    for round in 0..4 {
        let receive = sides.far.tag_recv(1, vec![0; 3 << 20]);
        let send = sides.near.tag_send(sides.forth, 1, pattern(round, 3 << 20));
        sides.near_outcome(send).result.unwrap();
        assert_bytes(&bytes(sides.far_outcome(receive)), &pattern(round, 3 << 20), "a message");
    }
}

fn fill_dev_shm() {
    cover("/dev/shm");
    assert_eq!(fs::write("/dev/shm/filler", vec![1; 2 << 20]).unwrap_err().kind(), std::io::ErrorKind::StorageFull);
}

/// Every pair exchanges data.
fn eight_processes(run: &Run, prepare: impl FnOnce()) {
    let rank = run.role("rank", |run, channel| {
        let mut worker = worker(run);
        channel.send(&worker.address().to_bytes());
        let peers = [(); 7].map(|()| connect(&mut worker, &channel.receive(&mut ())));
        peers[..run.size(2, 7)].iter().for_each(|&peer| exercise(&mut worker, peer));
        peers.into_iter().for_each(|peer| close(&mut worker, peer));
    });
    own_mounts(run);
    prepare();
    let mut ranks = [(); 8].map(|()| rank.spawn());
    let addresses = ranks.each_mut().map(|rank| rank.receive(&mut ()));
    for (number, rank) in ranks.iter().enumerate() {
        (1..8).for_each(|round| rank.send(&addresses[number ^ round]));
    }
    ranks.into_iter().for_each(|rank| rank.finish(&mut ()));
}

/// Each peer is process 1 and root of its own user, PID, IPC and network namespaces. They run one program with
/// different bytes, so a copy from "process 1" would succeed and be wrong.
fn namespaces(run: &Run, shares_directory: bool) {
    let run = run.with("UCX_TLS", "all").with("UCX_NET_DEVICES", "all");
    let run = run.with("RUCX_SHM_DIR", if shares_directory { "/dev/shm" } else { "" });
    let contained = run.role("contained", |run, channel| {
        unshare(run, libc::CLONE_NEWUSER | libc::CLONE_NEWPID | libc::CLONE_NEWIPC | libc::CLONE_NEWNET);
        for (file, text) in [("setgroups", "deny"), ("uid_map", "0 0 1"), ("gid_map", "0 0 1")] {
            fs::write(format!("/proc/self/{file}"), text).unwrap();
        }
        if let Some(child) = fork() {
            return reap(child, &mut ());
        }
        follow_parent();
        assert_eq!(std::process::id(), 1);
        channel.send(b"inside");
        configure(run, "eth0", str::from_utf8(&channel.receive(&mut ())).unwrap());
        await_carrier("eth0");
        let mut worker = worker(run);
        let peer = meet(&mut worker, &channel);
        let used = worker.endpoint_info(peer).unwrap().transport;
        exercise(&mut worker, peer);
        assert_eq!(used, if shares_directory { Transport::Shm } else { Transport::Tcp });
        assert_eq!(sent_by(&worker, |protocol| protocol == Protocol::Pull), 0);
        close(&mut worker, peer);
    });
    own_mounts(&run);
    own_network(&run);
    cover("/dev/shm");
    let mut pair = [contained.spawn(), contained.spawn()];
    pair.iter_mut().for_each(|child| _ = child.receive(&mut ()));
    ip(&run, &format!("link add name eth0 netns {} type veth peer name eth0 netns {}", pair[0].id(), pair[1].id()));
    pair.iter().zip(["192.0.2.1/24", "192.0.2.2/24"]).for_each(|(child, address)| child.send(address.as_bytes()));
    introduce(pair);
    assert_eq!(fs::read_dir("/dev/shm").unwrap().count(), 0);
}

fn add_devices(run: &Run) {
    let pairs = run.size(20, 150);
    let pair = |n| {
        let end = |(name, half)| format!("address add 10.{half}.{n}.1/24 dev {name}{n}\nlink set {name}{n} up\n");
        format!("link add name near{n} type veth peer name far{n}\n{}", [("near", 1), ("far", 2)].map(end).concat())
    };
    ip(run, &(0..pairs).map(pair).collect::<String>());
    await_carrier(&format!("far{}", pairs - 1));
}

/// The processor time is checked, which unlike the time that passes does not depend on other work.
fn quiet_start(run: &Run, prepare: impl FnOnce()) {
    let starter = run.role("starter", |run, channel| {
        let mut worker = worker(&run.with("UCX_NET_DEVICES", "all"));
        let spent = Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap();
        assert!(spent < Duration::from_secs(1), "starting took {spent:?}");
        let peer = meet(&mut worker, &channel);
        exercise(&mut worker, peer);
        close(&mut worker, peer);
    });
    own_mounts(run);
    own_network(run);
    prepare();
    let output = Capture::new();
    introduce([(); 2].map(|()| {
        starter.spawn_with(|command| {
            _ = command.env_remove("UCX_LOG_LEVEL").stdout(output.stream()).stderr(output.stream())
        })
    }));
    assert_eq!(output.text(), "");
}

/// Declares a role that prepares, and then meets another.
fn peer(run: &Run, name: &'static str, prepare: impl FnOnce(), transport: Transport) -> Role {
    run.role(name, |run, channel| {
        prepare();
        let mut worker = worker(run);
        let peer = meet(&mut worker, &channel);
        assert_eq!(worker.endpoint_info(peer).unwrap().transport, transport);
        exercise(&mut worker, peer);
        close(&mut worker, peer);
    })
}

/// That side cannot tell which host it is on.
fn one_side_has_no_proc(run: &Run) {
    let hide = || {
        own_mounts(run);
        cover("/proc");
    };
    let roles = [peer(run, "blind", hide, Transport::Shm), peer(run, "seeing", || {}, Transport::Shm)];
    own_mounts(run);
    introduce(roles.map(|role| role.spawn()));
}

fn unprivileged_user_with_little_locked_memory(run: &Run) {
    let confine = || {
        limit(Resource::Memlock, 64 << 10);
        become_user(65_534);
    };
    let user = peer(run, "user", confine, run.transport);
    introduce([user.spawn(), user.spawn()]);
}

/// Shared memory is a file, and growing a file past `ulimit -f` raises SIGXFSZ.
fn file_size_limit_is_no_signal(run: &Run) {
    limit(Resource::Fsize, 64 << 10);
    let mut sides = Sides::new(&run.with("UCX_TLS", "shm,tcp"));
    let info = sides.near.endpoint_info(sides.forth).unwrap();
    assert!(info.transport == Transport::Tcp && info.to_string().contains("ulimit -f"), "{info}");
    assert_error(sides.near.context().allocate(1 << 20, Access::all()), ErrorKind::TooLarge, "ulimit -f");
    sides.settle();
    sides.assert_clean();
}
