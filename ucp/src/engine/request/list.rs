//! A list of requests from which nothing has to be removed.

use crate::ids::RequestId;

/// Holds every request that belongs to it, and some that no longer do. Those are dropped before it grows.
#[derive(Default)]
pub struct RequestList(Vec<RequestId>);

impl RequestList {
    #[inline]
    pub fn push(&mut self, id: RequestId, belongs: impl FnMut(&RequestId) -> bool) {
        if self.0.len() == self.0.capacity() {
            self.make_room(belongs);
        }
        self.0.push(id);
    }

    #[cold]
    fn make_room(&mut self, belongs: impl FnMut(&RequestId) -> bool) {
        self.0.retain(belongs);
        self.0.reserve(self.0.len() + 8);
    }

    #[inline]
    pub fn clear(&mut self) {
        self.0.clear();
    }

    pub fn iter(&self) -> impl Iterator<Item = RequestId> {
        self.0.iter().copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_stays_as_small_as_what_belongs_to_it() {
        let mut list = RequestList::default();
        (0..10_000).for_each(|id| list.push(RequestId(id), |other| other.0 == 0 || other.0 + 10 > id));
        assert!(list.0.capacity() < 64 && list.iter().next() == Some(RequestId(0)));
    }
}
