//! Memory that one thread may take away while others queue copies on it.

use std::sync::{Arc, Mutex, Weak};

use ucs::lock;

use super::driver::Stream;

#[derive(Default)]
pub struct Admission(Mutex<State>);

#[derive(Default)]
struct State {
    is_closed: bool,
    /// Those that have been admitted. A stream's owner waits for it before dropping it.
    streams: Vec<Weak<Stream>>,
}

impl Admission {
    /// Runs `action`, which may queue work on `stream`, unless the memory has been taken away.
    pub fn admit<T>(&self, stream: Option<&Arc<Stream>>, action: impl FnOnce() -> T) -> Option<T> {
        let State { is_closed: false, streams } = &mut *lock(&self.0) else { return None };
        if let Some(stream) = stream.filter(|new| !streams.iter().any(|known| known.as_ptr() == Arc::as_ptr(new))) {
            streams.retain(|known| known.strong_count() > 0);
            streams.push(Arc::downgrade(stream));
        }
        Some(action())
    }

    /// Admits nothing more, and waits for what was. Those streams hold only copies, which wait for nothing else.
    pub fn close(&self) {
        let mut state = lock(&self.0);
        state.is_closed = true;
        let streams = state.streams.clone();
        // Progress takes the lock, and must not wait.
        drop(state);
        streams.iter().filter_map(Weak::upgrade).for_each(|stream| _ = stream.synchronize());
    }
}
