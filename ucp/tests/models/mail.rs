//! How other threads reach an interface and a worker: a flag that is only a hint, a lock, and a bell.

#[path = "../../../uct/src/inbox.rs"]
#[allow(dead_code)]
mod inbox;
#[path = "../../src/inbox.rs"]
#[allow(dead_code)]
mod worker_inbox;

use loom::thread::spawn;
use real_std::time::Instant;

use self::inbox::Inbox;
use self::worker_inbox::WorkerInbox;
use crate::{Bell, check};

#[test]
fn an_inbox_loses_no_item_and_no_wake_up() {
    check(|| {
        let (inbox, bell) = (Inbox::new().unwrap(), Bell::newest());
        let posters = [1, 2].map(|item| (item, inbox.clone())).map(|(item, inbox)| spawn(move || inbox.post(item)));
        let mut taken = Vec::new();
        while taken.len() < 2 {
            if inbox.is_filled() {
                taken.extend(inbox.take());
            } else {
                bell.wait();
            }
        }
        posters.into_iter().for_each(|poster| poster.join().unwrap());
        assert_eq!((taken.iter().sum::<u32>(), inbox.is_filled(), bell.is_ringing()), (3, false, false));
    });
}

#[test]
fn a_sleeping_worker_hears_of_an_alarm_and_of_a_dropped_receive() {
    let [alarm, abandon]: [fn(&WorkerInbox); 2] =
        [|inbox| inbox.ring_alarm(Instant::now()), |inbox| inbox.abandon(7, true)];
    // The last to come has nobody to make up for a wake-up that it loses.
    for calls in [[alarm, abandon], [abandon, alarm]] {
        check(move || {
            let (inbox, bell) = (WorkerInbox::new(true).unwrap(), Bell::newest());
            let theirs = inbox.clone();
            let other = spawn(move || calls.iter().for_each(|call| call(&theirs)));
            let (mut alarm, mut dropped) = (None, Vec::new());
            // `Worker::sleep`, and then progress.
            while alarm.is_none() || dropped.is_empty() {
                if !inbox.take_signal() && !inbox.wants_attention() {
                    bell.wait();
                }
                if inbox.wants_attention() {
                    alarm = alarm.or(inbox.take_attention());
                    if inbox.has_abandoned() {
                        dropped.extend(inbox.take_abandoned());
                    }
                }
            }
            other.join().unwrap();
            assert_eq!(dropped, [7]);
        });
    }
}
