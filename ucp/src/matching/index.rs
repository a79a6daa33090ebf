//! The order numbers of entries, rising, under the bits of their labels that one class of patterns looks at.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use foldhash::HashMap;

use super::{Class, Label};

enum Bucket {
    One(u64),
    Many(Box<Orders>),
}

/// A removed number is only marked, since closing the gap would cost as much as the list is long. The first is never one.
struct Orders {
    /// Each with whether it has been removed.
    all: VecDeque<(u64, bool)>,
    removed: usize,
}

impl Orders {
    fn insert(&mut self, order: u64) {
        if self.all.back().is_none_or(|&(last, _)| last < order) {
            return self.all.push_back((order, false));
        }
        match self.all.binary_search_by_key(&order, |entry| entry.0) {
            Ok(position) => self.removed -= usize::from(std::mem::take(&mut self.all[position].1)),
            Err(position) => self.all.insert(position, (order, false)),
        }
    }

    fn remove(&mut self, order: u64) {
        let is_first = self.all.front().is_some_and(|&(first, _)| first == order);
        let Ok(position) = (if is_first { Ok(0) } else { self.all.binary_search_by_key(&order, |entry| entry.0) })
        else {
            return;
        };
        self.removed += usize::from(!std::mem::replace(&mut self.all[position].1, true));
        while self.all.front().is_some_and(|&(_, is_removed)| is_removed) {
            self.all.pop_front();
            self.removed -= 1;
        }
        if self.removed > self.all.len() / 2 {
            self.all.retain(|&(_, is_removed)| !is_removed);
            self.removed = 0;
        }
    }
}

pub struct Index {
    class: Class,
    buckets: HashMap<Label, Bucket>,
}

impl Index {
    pub fn new(class: Class) -> Self {
        Self { class, buckets: HashMap::default() }
    }

    pub fn class(&self) -> Class {
        self.class
    }

    pub fn is_empty(&self) -> bool {
        self.buckets.is_empty()
    }

    fn key(&self, label: Label) -> Label {
        Label { tag: label.tag & self.class.0, source: if self.class.1 { label.source } else { 0 } }
    }

    pub fn first(&self, label: Label) -> Option<u64> {
        match self.buckets.get(&self.key(label))? {
            Bucket::One(order) => Some(*order),
            Bucket::Many(orders) => orders.all.front().map(|&(order, _)| order),
        }
    }

    pub fn insert(&mut self, label: Label, order: u64) {
        let bucket = match self.buckets.entry(self.key(label)) {
            Entry::Vacant(place) => {
                place.insert(Bucket::One(order));
                return;
            }
            Entry::Occupied(place) => place.into_mut(),
        };
        if let Bucket::One(other) = *bucket {
            *bucket = Bucket::Many(Box::new(Orders { all: [(other, false)].into(), removed: 0 }));
        }
        if let Bucket::Many(orders) = bucket {
            orders.insert(order);
        }
    }

    /// Removes an entry that it has.
    pub fn remove(&mut self, label: Label, order: u64) {
        let Entry::Occupied(mut bucket) = self.buckets.entry(self.key(label)) else { return };
        if let Bucket::Many(orders) = bucket.get_mut() {
            orders.remove(order);
            if !orders.all.is_empty() {
                return;
            }
        }
        bucket.remove();
    }
}
