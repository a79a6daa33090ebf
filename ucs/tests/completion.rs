//! Completions.

use std::sync::mpsc;

use ucs::{Completion, ErrorKind};

#[test]
fn the_callback_runs_once_and_only_at_zero() {
    let (report, reports) = mpsc::channel();
    let mut completion = Completion::new(1).with_callback(move |result| report.send(result).unwrap());
    completion.add(1);
    assert!(!completion.finish(Ok(())));
    assert!(reports.try_recv().is_err());
    assert!(completion.finish(Ok(())));
    completion.add(1);
    assert!(completion.finish(Ok(())));
    assert_eq!(reports.try_iter().collect::<Vec<_>>(), [Ok(())]);
}

#[test]
fn the_first_error_stays() {
    let mut completion = Completion::new(4);
    for result in [Ok(()), Err(ErrorKind::TimedOut), Err(ErrorKind::Cancelled), Ok(())] {
        completion.finish(result.map_err(Into::into));
    }
    assert_eq!((completion.outstanding(), completion.result()), (0, Err(ErrorKind::TimedOut.into())));
}

#[test]
#[should_panic(expected = "more operations finished")]
fn finishing_too_often_is_caught() {
    Completion::new(0).finish(Ok(()));
}
