//! What needs several kinds of device, or one that fails.

use super::*;

/// Workers on two of the stand-in's devices, and the receiver's context.
pub fn between(devices: [&str; 2], transports: &str) -> (Pair, Context) {
    let settings = Settings::default().with("UCX_TLS", transports).unwrap().with("RUCX_TCP_TIMEOUT", "2s").unwrap();
    let contexts = devices.map(|device| {
        Context::new(settings.clone().with("UCX_NET_DEVICES", &format!("lo,{device}:1")).unwrap()).unwrap()
    });
    let [mut sender, receiver] = contexts.each_ref().map(|context| context.worker().build().unwrap());
    let endpoint = sender.connect(&receiver.address()).unwrap();
    (Pair { sender, receiver, endpoint }, contexts[1].clone())
}

#[test]
#[ignore = "needs the stand-in"]
fn what_was_queued_for_a_peer_that_verbs_cannot_reach_goes_over_tcp() {
    for (devices, cause) in [
        (["ib", "ib_second"], None),
        (["ib", "roce"], Some("RoCE v2")),
        (["roce", "roce_unrouted"], Some("no route")),
        (["roce_mute", "roce"], Some("finding a path")),
        (["roce", "roce_mute"], Some("finding a path")),
        (["ib", "ib_far"], Some("no packet")),
    ] {
        let (mut pair, context) = between(devices, "tcp,verbs");
        let region = context.allocate(100, Access::all()).unwrap();
        let key = pair.sender.unpack_key(pair.endpoint, &region.pack_key()).unwrap();
        let lengths = [8, LEN, 0, 5000].repeat(5);
        let sends: Vec<_> = lengths.iter().map(|&len| pair.send(len)).collect();
        let put = pair.sender.put(pair.endpoint, pattern(100), &key, 0);
        let flush = pair.sender.flush(pair.endpoint);
        // The other side connects at the same time.
        let back = pair.receiver.connect(&pair.sender.address()).unwrap();
        let (answer, mut answered) = (pair.receiver.tag_send(back, 2, pattern(3)), pair.sender.tag_recv(2, vec![0; 3]));
        for (send, len) in sends.into_iter().zip(lengths) {
            let received = pair.receive(send, vec![0; len]).into_result().unwrap();
            assert!(received.buffer.into_vec().unwrap() == pattern(len), "{devices:?}");
        }
        for mut request in [put, flush] {
            pair.until(|pair| pair.sender.test(&mut request)).result.unwrap();
        }
        assert_eq!(region.view().into_view().to_vec(), pattern(100));
        assert_eq!(pair.until(|pair| pair.sender.test(&mut answered)).buffer.into_vec().unwrap(), pattern(3));
        pair.receiver.wait(answer).result.unwrap();

        let info = pair.sender.endpoint_info(pair.endpoint).unwrap();
        assert_eq!(info.transport, if cause.is_some() { Transport::Tcp } else { Transport::Verbs }, "{devices:?}");
        assert!(cause.is_none_or(|cause| info.passed_over[0].1.cause().contains(cause)), "{devices:?}: {info}");
    }
}

#[test]
#[ignore = "needs the stand-in"]
fn a_sleeper_is_woken_to_send_and_to_close_on_either_transport() {
    for device in ["roce", "roce_mute"] {
        let (mut pair, _) = between(["roce", device], "tcp,verbs");
        let (send, close) = (pair.send(8), pair.sender.close(pair.endpoint));
        for request in [send, close] {
            pair.sender.set_deadline(&request, Instant::now() + Duration::from_secs(60));
            pair.sender.wait(request).result.unwrap();
        }
        assert_eq!(pair.until(|pair| pair.receiver.tag_probe(1)).len, 8);
    }
}

#[test]
#[ignore = "needs the stand-in"]
fn first_sends_need_no_further_call_while_verbs_is_being_tried() {
    let (mut pair, _) = between(["roce", "roce"], "tcp,verbs");
    let lengths = [8, 20_000, 0];
    let _sends = lengths.map(|len| pair.send(len));
    for len in lengths {
        let receive = pair.receiver.tag_recv(1, vec![0; len]);
        pair.receiver.set_deadline(&receive, Instant::now() + Duration::from_secs(20));
        assert!(pair.receiver.wait(receive).into_result().unwrap().buffer.into_vec().unwrap() == pattern(len));
    }
}

#[test]
#[ignore = "needs the stand-in"]
fn frames_that_verbs_had_taken_go_over_tcp_once() {
    let (mut pair, _) = between(["ib", "ib_far"], "tcp,verbs");
    let source = region(pair.sender.context(), LEN);
    let scattered = Buffer::parts(vec![pattern(60_000).into()]);
    let cancelled = pair.sender.tag_send(pair.endpoint, 1, source.span(1..).unwrap());
    assert_eq!(pair.sender.cancel(&cancelled), Cancel::Cancelled);
    // The last fills the connection with long frames, and has more.
    let buffers = [source.span(..).unwrap().into(), pattern(1).into(), scattered];
    let sends = buffers.map(|buffer: Buffer| (buffer.len(), pair.sender.tag_send(pair.endpoint, 1, buffer)));
    for (len, send) in sends {
        let received = pair.receive(send, Buffer::growing(Vec::new(), LEN)).into_result().unwrap();
        assert!(received.buffer.into_vec().unwrap() == pattern(len), "{len}");
    }
    assert_eq!(pair.receiver.stats().unexpected_messages, 0);
}

#[test]
#[ignore = "needs the stand-in"]
fn without_tcp_the_peer_is_unreachable() {
    let (mut pair, _) = between(["roce", "roce_mute"], "verbs");
    let mut send = pair.send(8);
    assert_eq!(pair.until(|pair| pair.sender.test(&mut send)).result.unwrap_err().kind(), ErrorKind::Unreachable);
}

fn tell(device: &str, what: &str) {
    let fabric = std::path::Path::new(&std::env::var_os("SYSFS_PATH").unwrap()).join("stand-in");
    assert!(std::process::Command::new(fabric).args(["--tell", device, what]).status().unwrap().success());
}

/// The target's port is down, so the device keeps each request until it is up.
#[test]
#[ignore = "needs the stand-in"]
fn a_buffer_comes_back_only_when_the_device_has_finished_with_it() {
    for (is_get, is_forced) in [(true, false), (false, false), (true, true), (false, true)] {
        let (mut pair, context) = between(["ib", "ib_flaky"], "verbs");
        let (ours, theirs) = (region(pair.sender.context(), LEN), region(&context, LEN));
        let key = pair.key(&theirs);
        tell("ib_flaky", "down");
        let (all, to) = (ours.span(..).unwrap(), pair.endpoint);
        let mut request = if is_get { pair.sender.get(to, all, &key, 0) } else { pair.sender.put(to, all, &key, 0) };
        pair.sender.transmit();
        if is_forced {
            pair.sender.abort(to).unwrap();
        } else {
            // The second deadline shows that the first has been dealt with.
            let idle = pair.sender.tag_recv(9, Vec::new());
            [&request, &idle].into_iter().for_each(|each| pair.sender.set_deadline(each, Instant::now()));
            pair.sender.wait(idle).result.unwrap_err();
            assert!(!pair.sender.is_finished(&request));
            tell("ib_flaky", "up");
        }
        let error = pair.until(|pair| pair.sender.test(&mut request)).result.unwrap_err();
        assert_eq!(error.kind(), if is_forced { ErrorKind::Cancelled } else { ErrorKind::TimedOut });

        ours.write(0, &vec![7; LEN]).unwrap();
        tell("ib_flaky", "up");
        // The stand-in tries all stalled requests at once, so these wait for any of the first endpoint's.
        let (mut second, second_context) = between(["ib", "ib_flaky"], "verbs");
        let word = region(&second_context, 8);
        let second_key = second.key(&word);
        tell("ib_flaky", "down");
        let mut stalled = second.sender.get(second.endpoint, vec![0; 8], &second_key, 0);
        second.sender.transmit();
        tell("ib_flaky", "up");
        second.until(|pair| pair.sender.test(&mut stalled)).result.unwrap();
        assert!(bytes(&ours) == vec![7; LEN] && bytes(&theirs) == pattern(LEN), "{is_get} {is_forced}");
    }
}

#[test]
#[ignore = "needs the stand-in"]
fn paging_on_demand_spares_registrations_unless_it_is_turned_off() {
    for (choice, registrations) in [("y", 0), ("n", 2)] {
        let settings = Settings::default().with("UCX_TLS", "verbs").unwrap().with("RUCX_IB_ODP", choice).unwrap();
        let context = Context::new(settings.with("UCX_NET_DEVICES", "lo,ib_odp:1").unwrap()).unwrap();
        let [mut sender, receiver] = [(); 2].map(|()| context.worker().build().unwrap());
        let (endpoint, target) =
            (sender.connect(&receiver.address()).unwrap(), context.allocate(LEN, Access::all()).unwrap());
        let mut pair = Pair { sender, receiver, endpoint };
        let (key, before, mut back) = (pair.key(&target), pair.counters()[0], vec![0; LEN]);
        pair.sender.put_blocking(endpoint, &pattern(LEN), &key, 0).unwrap();
        pair.sender.get_blocking(endpoint, &mut back, &key, 0).unwrap();
        assert!(back == pattern(LEN));
        let after = pair.counters()[0];
        assert_eq!((after.registrations - before.registrations, after.copied), (registrations, before.copied));
    }
}
