//! What seeds and fuzzers have found, each cut down to its cause: a seed tells another story once the library changes.

use std::time::Duration;

use ucp::{Cancel, Context, Endpoint, ErrorKind, Selector, Settings, Worker};

const PATIENCE: Duration = Duration::from_secs(60);

/// A worker, and its endpoint to itself.
fn lone_worker(transport: &str) -> (Worker, Endpoint) {
    let context = Context::new(Settings::default().with("UCX_TLS", transport).unwrap()).unwrap();
    let mut worker = context.worker().build().unwrap();
    let address = worker.address();
    let endpoint = worker.connect(&address).unwrap();
    (worker, endpoint)
}

#[test]
fn a_truncated_message_does_not_grow_by_being_put_back() {
    let (mut worker, endpoint) = lone_worker("self");
    worker.try_tag_send(endpoint, 1, &[7; 100]).unwrap();
    for room in [10, 200] {
        let dropped = worker.tag_recv(1, vec![0; room]);
        worker.wait_until(Some(PATIENCE), |worker| worker.is_finished(&dropped).then_some(())).unwrap();
    }
    let mut request = worker.tag_recv(1, vec![0; 200]);
    let outcome = worker.test(&mut request).unwrap();
    assert_eq!((outcome.result.unwrap_err().kind(), outcome.len, outcome.value), (ErrorKind::Truncated, 100, 10));
}

#[test]
fn a_receive_does_not_wait_again_for_an_endpoint_that_was_closed() {
    let [(mut sender, _), (mut receiver, _)] = ["sim"; 2].map(lone_worker);
    let (forth, back) = (sender.connect(&receiver.address()).unwrap(), receiver.connect(&sender.address()).unwrap());
    let send = sender.tag_send(forth, 1, vec![0; 1 << 20]);
    receiver.wait_until(Some(PATIENCE), |receiver| (sender.progress(), receiver.tag_probe(1)).1).unwrap();
    let mut request = receiver.tag_recv(Selector::tag(1).sent_by(back), vec![0; 1 << 20]);
    assert_eq!(sender.cancel(&send), Cancel::Cancelled);
    let _closing = receiver.close(back);
    let outcome = receiver.wait_until(Some(PATIENCE), |receiver| (sender.progress(), receiver.test(&mut request)).1);
    assert_eq!(outcome.unwrap().result.unwrap_err().kind(), ErrorKind::Cancelled);
}
