//! A process that may have 64 descriptors.

use std::fs::File;

use rustix::process::Resource;
use ucp::{Context, ErrorKind, Result, Worker};

use super::host::*;
use super::traffic::*;
use crate::harness::{Driven, Run, assert_error, pattern, suites};
use crate::threads::fixture::await_sleep;

suites! {
    #[on(SOCKETS)] fault_descriptor_test {
        cycles_leave_none_behind,
        caller_runs_out,
        callee_runs_out,
        every_start_up_failure_names_the_limit,
        #[on(SHM)] too_many_in_flight_only_delays,
    }
}

const LIMIT: u64 = 64;

/// Both sides are limited, and both ways of meeting take turns.
fn cycles_leave_none_behind(run: &Run) {
    limit(Resource::Nofile, LIMIT);
    let echo = run.role("echo", |run, channel| {
        let mut echo = Echo::new(worker(run), LOOPBACK);
        echo.announce(&channel);
        channel.receive(&mut echo);
        let at_start = descriptors();
        channel.send(b"counted");
        channel.receive(&mut echo);
        echo.until("the server's descriptors to return", |_| descriptors() <= at_start);
    });
    let (mut server, mut client) = (Server::of(echo.spawn()), worker(run));
    let kept = server.join(&mut client, true);
    assert_echoes(&mut client, kept);
    server.process.send(b"count");
    server.process.receive(&mut ());
    let at_start = descriptors();
    for cycle in 0..run.size(150, 3000) {
        let endpoint = server.join(&mut client, cycle % 2 == 0);
        ask(&mut client, endpoint, 100).unwrap();
        close(&mut client, endpoint);
    }
    client.until("the client's descriptors to return", |_| descriptors() <= at_start);
    assert_echoes(&mut client, kept);
    server.process.send(b"count again");
    server.process.finish(&mut client);
}

fn caller_runs_out(run: &Run) {
    let echo = Echo::role(run);
    let ([server, other], mut client) = ([(); 2].map(|()| Server::of(echo.spawn())), worker(run));
    let mut held = vec![server.join(&mut client, true)];
    assert_echoes(&mut client, held[0]);
    let at_start = descriptors();
    limit(Resource::Nofile, LIMIT);
    let refusal = loop {
        let joined = client.connect_to(server.port, &[]);
        match joined.and_then(|endpoint| ask(&mut client, endpoint, 8).map(|()| endpoint)) {
            Ok(endpoint) => held.push(endpoint),
            refused => break refused,
        }
    };
    let by_address = other.join(&mut client, false);
    let filler: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
    assert_error(ask(&mut client, by_address, 8), ErrorKind::Exhausted, "ulimit -n");
    drop(filler);
    assert_error(refusal, ErrorKind::Exhausted, "ulimit -n");
    assert!(held.len() > 30, "only {} connections were made", held.len());
    held.iter().for_each(|&endpoint| ask(&mut client, endpoint, 40_000).unwrap());
    await_sleep();
    held.drain(1..).for_each(|endpoint| close(&mut client, endpoint));
    client.until("the descriptors to return", |_| descriptors() <= at_start);
    let again = server.join(&mut client, true);
    assert_echoes(&mut client, again);
}

/// A hundred clients send. Those for whom there is no room wait, and lose nothing.
fn callee_runs_out(run: &Run) {
    let echo = run.role("echo", |run, channel| {
        limit(Resource::Nofile, LIMIT);
        let mut echo = Echo::new(worker(run), LOOPBACK);
        echo.announce(&channel);
        channel.receive(&mut echo);
        await_sleep();
        channel.send(b"idle");
        channel.receive(&mut echo);
    });
    allow_descriptors(run, 1000);
    let log = Capture::new();
    let mut server =
        Server::of(echo.spawn_with(|command| _ = command.env_remove("UCX_LOG_LEVEL").stderr(log.stream())));
    let (mut first, context) = (worker(run), Context::new(run.settings()).unwrap());
    let existing = server.join(&mut first, false);
    assert_echoes(&mut first, existing);
    let call = |_| {
        let mut client = context.worker().build().unwrap();
        let endpoint = server.join(&mut client, false);
        (Question::new(&mut client, endpoint, 100), client)
    };
    let mut clients: Vec<_> = (0..100).map(call).collect();
    ().until("the server to name its limit", |()| log.text().contains("ulimit -n"));
    assert_echoes(&mut first, existing);
    server.process.send(b"rest");
    server.process.receive(&mut ());
    ().until("every client to be served", |()| {
        let is_served = |(question, client): &mut (Question, Worker)| {
            client.progress();
            question.has_ended(client)
        };
        clients.extract_if(.., is_served).for_each(|(question, mut client)| question.finish(&mut client).unwrap());
        clients.is_empty()
    });
}

/// The limit rises by one until a worker can be made and can reach itself.
fn every_start_up_failure_names_the_limit(run: &Run) {
    let (at_start, settings) = (descriptors(), run.with("UCX_LOG_LEVEL", "error").settings());
    let start = || -> Result<_> {
        let context = Context::new(settings.clone())?;
        Ok((context.worker().wakeup(true).build()?, context.allocate(8, ucp::Access::all())?))
    };
    let failures = (3..LIMIT).map_while(|allowed| {
        limit(Resource::Nofile, allowed);
        let failure = start().err();
        limit(Resource::Nofile, LIMIT);
        ().until("the descriptors to return", |()| descriptors() == at_start);
        failure
    });
    let failures: Vec<_> = failures.collect();
    assert!((5..30).contains(&failures.len()), "{failures:?}");
    failures.into_iter().for_each(|failure| assert_error::<()>(Err(failure), ErrorKind::Exhausted, "ulimit -n"));
}

/// Descriptors that a stopped peer has not received yet count against the sender's limit, unless that is root.
fn too_many_in_flight_only_delays(run: &Run) {
    const COUNT: u64 = LIMIT + 20;
    const USER: u32 = 65_533;
    let sender = run.role("sender", |run, channel| {
        become_user(USER);
        limit(Resource::Nofile, LIMIT);
        let (address, mut has_told) = (channel.receive(&mut ()), false);
        for tag in 0..COUNT {
            let mut sender = worker(run);
            let endpoint = connect(&mut sender, &address);
            let requests = [sender.tag_send(endpoint, tag, pattern(tag, 100)), sender.close(endpoint)];
            sender.settle();
            if !sender.is_finished(&requests[1]) && !std::mem::replace(&mut has_told, true) {
                channel.send(b"held up");
            }
            requests.into_iter().for_each(|request| alone(&mut sender, request).result.unwrap());
        }
    });
    let receiver = run.role("receiver", |run, channel| {
        become_user(USER);
        let mut receiver = worker(run);
        channel.send(&receiver.address().to_bytes());
        (0..COUNT).for_each(|tag| assert_eq!(receive_alone(&mut receiver, tag), pattern(tag, 100)));
    });
    let (mut sender, mut receiver) = (sender.spawn(), receiver.spawn());
    let address = receiver.receive(&mut ());
    receiver.stop();
    sender.send(&address);
    sender.receive(&mut ());
    receiver.resume();
    [sender, receiver].into_iter().for_each(|child| child.finish(&mut ()));
}
