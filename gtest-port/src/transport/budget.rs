//! What a short operation may not cost: an allocation, or on shared memory a system call.

use uct::{Access, Atomic, Event, Status, Token};

use super::fixture::{Initiates, Initiator, Memory, Pair};
use crate::harness::{Run, Waiter, assert_no_allocation_per_round, assert_no_system_call_per_round, suites};

suites! {
    uct_budget_test {
        am_short_allocates_nothing = |run| assert_no_allocation_per_round(run, messages(run)),
        #[on(REAL)] one_sided_allocates_nothing = |run| {
            Memory::BOTH.into_iter().for_each(|memory| assert_no_allocation_per_round(run, one_sided(run, memory)));
        },
        #[on(MAPPING)] am_short_makes_no_system_call = |run| assert_no_system_call_per_round(messages(run)),
        #[on(MAPPING)] one_sided_makes_no_system_call = |run| assert_no_system_call_per_round(one_sided(run, Memory::Allocated)),
    }
}

/// Drives both sides without the fixture's log, which allocates.
struct Bare {
    pair: Pair,
    /// Messages at either side, and completions.
    events: u64,
}

impl Bare {
    fn new(run: &Run) -> Self {
        let mut pair = Pair::new(run);
        pair.assert_works();
        pair.flush().unwrap();
        Self { pair, events: 0 }
    }

    fn step(&mut self) -> usize {
        let mut count = |_: &mut _, event: Event<'_>| {
            assert!(matches!(event, Event::Message { .. } | Event::Completed { result: Ok(_), .. }));
            self.events += 1;
        };
        self.pair.receiver.interface.progress(&mut count) + self.pair.sender.node.interface.progress(&mut count)
    }

    /// Starts an operation, and waits for its completion and for `messages` messages.
    fn call<T>(&mut self, messages: u64, mut operation: impl FnMut(&mut Pair) -> uct::Result<Status<T>>) {
        let mut waiter = Waiter::new("a short operation");
        let status = loop {
            match operation(&mut self.pair) {
                Err(error) if error.would_block() => waiter.round(self.step()),
                result => break result.unwrap(),
            }
        };
        let expected = self.events + messages + u64::from(matches!(status, Status::InProgress));
        while self.events < expected {
            waiter.round(self.step());
        }
    }
}

/// A round is a message in each direction.
fn messages(run: &Run) -> impl FnMut() + Send + use<> {
    let mut bare = Bare::new(run);
    let (forth, back) = (bare.pair.sender.endpoint, bare.pair.back());
    move || {
        bare.call(1, |pair| pair.sender.node.interface.am_short(forth, 1, 2, b"ping", None));
        bare.call(1, |pair| pair.receiver.interface.am_short(back, 1, 2, b"pong", Some(Token(1))));
    }
}

/// A round is a put, an atomic, a get and a flush.
fn one_sided(run: &Run, memory: Memory) -> impl FnMut() + Send + use<> {
    let mut bare = Bare::new(run);
    let exposed = bare.pair.expose(memory, &[0; 16], Access::all());
    let Initiator { endpoint, .. } = bare.pair.sender;
    move || {
        let (_region, key) = &exposed;
        bare.call(0, |pair| pair.sender.node.interface.put_short(endpoint, b"12345678", key, 0, None));
        bare.call(0, |pair| pair.sender.node.interface.atomic_fetch(endpoint, Atomic::add(1u64), key, 8, Token(1)));
        bare.call(0, |pair| pair.sender.node.interface.get_short(endpoint, &mut [0; 8], key, 0, Token(2)));
        bare.call(0, |pair| pair.sender.node.interface.flush(endpoint, Token(3)));
    }
}
