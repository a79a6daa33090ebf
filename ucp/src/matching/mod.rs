//! Tag matching.
//!
//! Both queues keep their newest entries in a list, where traffic that matches in order finds them at
//! the head. Entries that searches pass over again and again move to hash tables, one for each mask in use, so
//! that searches stay short, whatever the masks. Hashed entries are always older than listed ones.

mod index;
mod trie;

use std::collections::VecDeque;

use foldhash::HashMap;

use self::index::Index;
use self::trie::Trie;
use crate::fifo::Fifo;

/// A search may pass over this many listed entries and leave them listed.
const TOLERATED: usize = 2;
/// Longer searches may pass over an entry this often, which costs about what hashing it does.
const PASSES: u8 = 96;
/// Unexpected messages are indexed under this many masks as soon as a receive uses one. Further masks share a trie, each
/// until its searches there have cost as much as an index would.
const EAGER_INDEXES: usize = 4;
/// The most indexes. A further one displaces the oldest.
const INDEXES: usize = 64;

/// What a message is matched by.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Label {
    pub tag: u64,
    /// Never zero in a message.
    pub source: u64,
}

/// What a receive accepts.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Pattern {
    pub tag: u64,
    pub mask: u64,
    /// Zero for any.
    pub source: u64,
}

/// The bits of a label that a pattern looks at.
type Class = (u64, bool);

impl Pattern {
    #[inline]
    pub fn accepts(&self, label: Label) -> bool {
        (self.tag ^ label.tag) & self.mask == 0 && (self.source == 0 || self.source == label.source)
    }

    fn class(&self) -> Class {
        (self.mask, self.source != 0)
    }

    fn label(&self) -> Label {
        Label { tag: self.tag, source: self.source }
    }
}

/// Counts the long searches of a list, for as long as it holds an entry that one of them has passed over.
#[derive(Default)]
struct Passes {
    count: u8,
    /// The order number of the newest such entry.
    newest: u64,
}

impl Passes {
    /// Counts a search that passed over the entries from `first` to `last`, and tells whether to hash those.
    fn are_too_many(&mut self, first: u64, last: u64) -> bool {
        self.count = if first > self.newest { 1 } else { self.count.saturating_add(1) };
        self.newest = self.newest.max(last);
        self.count > PASSES
    }
}

/// A receive that waits for a message.
#[derive(Clone, Copy)]
pub(crate) struct Entry<T> {
    /// Rises with each receive.
    pub order: u64,
    pub pattern: Pattern,
    pub item: T,
}

/// Receives that wait for a message.
pub(crate) struct Posted<T> {
    listed: Fifo<Entry<T>>,
    hashed: HashMap<u64, Entry<T>>,
    /// One for each class that has hashed receives.
    indexes: Vec<Index>,
    passes: Passes,
}

impl<T> Default for Posted<T> {
    fn default() -> Self {
        Self { listed: Fifo::default(), hashed: HashMap::default(), indexes: Vec::new(), passes: Passes::default() }
    }
}

impl<T: Copy> Posted<T> {
    #[inline]
    pub fn len(&self) -> usize {
        self.listed.len() + self.hashed.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.listed.is_empty() && self.indexes.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.listed.iter().chain(self.hashed.values()).map(|entry| &entry.item)
    }

    /// False if no receive accepts the message, and that is quick to see.
    #[inline]
    pub fn may_accept(&self, label: Label) -> bool {
        !self.listed.is_empty() || self.accepts_hashed(label)
    }

    /// The order number of the oldest hashed receive that accepts a message.
    fn first_hashed(&self, label: Label) -> Option<u64> {
        self.indexes.iter().filter_map(|index| index.first(label)).min()
    }

    /// [`push`](Self::push), if that takes no call.
    #[inline(always)]
    pub fn try_push(&mut self, entry: Entry<T>) -> bool {
        self.listed.try_push(entry)
    }

    /// Adds a receive whose order number is the highest so far.
    #[inline]
    pub fn push(&mut self, entry: Entry<T>) {
        self.listed.push(entry);
    }

    /// Puts a receive back in its old place.
    pub fn restore(&mut self, entry: Entry<T>) {
        self.hash_oldest(self.listed.len());
        self.hash(entry);
    }

    /// The receives that are not hashed, oldest first.
    #[inline(always)]
    pub fn listed(&self) -> &[Entry<T>] {
        &self.listed
    }

    #[inline(always)]
    pub fn has_hashed(&self) -> bool {
        !self.indexes.is_empty()
    }

    #[inline(never)]
    pub fn accepts_hashed(&self, label: Label) -> bool {
        self.first_hashed(label).is_some()
    }

    /// Drops the first `count` of [those](Self::listed).
    #[inline(always)]
    pub fn skip(&mut self, count: usize) {
        self.listed.skip(count);
    }

    /// Drops one of them.
    #[inline(always)]
    pub fn remove_listed(&mut self, position: usize) {
        if position == 0 { self.skip(1) } else { _ = self.listed.remove(position) }
    }

    /// Takes the oldest receive that accepts a message.
    #[inline(always)]
    pub fn take_match(&mut self, label: Label) -> Option<Entry<T>> {
        match self.listed.first() {
            Some(first) if self.indexes.is_empty() && first.pattern.accepts(label) => self.listed.pop(),
            _ if self.indexes.is_empty() && self.listed.len() <= 1 => None,
            _ => self.search(label),
        }
    }

    #[inline(never)]
    fn search(&mut self, label: Label) -> Option<Entry<T>> {
        if let Some(order) = self.first_hashed(label) {
            return self.remove(order);
        }
        let passed = self.listed.iter().position(|entry| entry.pattern.accepts(label)).unwrap_or(self.listed.len());
        if passed > TOLERATED && self.passes.are_too_many(self.listed[0].order, self.listed[passed - 1].order) {
            self.hash_oldest(passed);
            return self.listed.pop();
        }
        self.listed.remove(passed)
    }

    pub fn remove(&mut self, order: u64) -> Option<Entry<T>> {
        if let Ok(position) = self.listed.binary_search_by_key(&order, |entry| entry.order) {
            // To close a gap in the middle would cost as much as the list is long, each time.
            if position.min(self.listed.len() - 1 - position) <= TOLERATED {
                return self.listed.remove(position);
            }
            self.hash_oldest(position + 1);
        }
        let entry = self.hashed.remove(&order)?;
        self.indexes.retain_mut(|index| {
            if index.class() == entry.pattern.class() {
                index.remove(entry.pattern.label(), order);
            }
            !index.is_empty()
        });
        Some(entry)
    }

    fn hash_oldest(&mut self, count: usize) {
        for _ in 0..count {
            if let Some(entry) = self.listed.pop() {
                self.hash(entry);
            }
        }
    }

    fn hash(&mut self, entry: Entry<T>) {
        let class = entry.pattern.class();
        let position = self.indexes.iter().position(|index| index.class() == class).unwrap_or_else(|| {
            self.indexes.push(Index::new(class));
            self.indexes.len() - 1
        });
        self.indexes[position].insert(entry.pattern.label(), entry.order);
        self.hashed.insert(entry.order, entry);
    }
}

/// A message that has no receive yet.
pub(crate) trait Waiting: Copy {
    /// Rises with each arrival.
    fn order(&self) -> u64;
    fn label(&self) -> Label;
}

/// Messages that wait for a receive.
pub(crate) struct Unexpected<T> {
    listed: Fifo<T>,
    hashed: HashMap<u64, T>,
    /// Each has every hashed message. They are built when a receive of their class first looks.
    indexes: VecDeque<Index>,
    /// It has every hashed message too, once a class with no index has looked.
    trie: Option<Trie>,
    /// The nodes that each such class has visited there.
    visits: HashMap<Class, usize>,
    passes: Passes,
}

impl<T> Default for Unexpected<T> {
    fn default() -> Self {
        Self {
            listed: Fifo::default(),
            hashed: HashMap::default(),
            indexes: VecDeque::new(),
            trie: None,
            visits: HashMap::default(),
            passes: Passes::default(),
        }
    }
}

#[derive(Clone, Copy)]
enum Found {
    Listed(usize),
    Hashed(u64),
}

impl<T: Waiting> Unexpected<T> {
    #[inline]
    pub fn len(&self) -> usize {
        self.listed.len() + self.hashed.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.listed.is_empty() && self.hashed.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.listed.iter().chain(self.hashed.values())
    }

    /// Adds a message whose order number is the highest so far.
    #[inline]
    pub fn push(&mut self, message: T) {
        self.listed.push(message);
    }

    /// Puts a message back in its old place.
    pub fn restore(&mut self, message: T) {
        self.hash_oldest(self.listed.len());
        self.hash(message);
    }

    /// The oldest message that `pattern` accepts.
    #[inline]
    pub fn peek_match(&mut self, pattern: &Pattern) -> Option<&T> {
        if self.is_first(pattern)? {
            return self.listed.first();
        }
        self.search(pattern).and_then(|found| self.at(found))
    }

    #[inline]
    pub fn take_match(&mut self, pattern: &Pattern) -> Option<T> {
        self.take_match_if(pattern, |_| true).flatten()
    }

    /// Shows the oldest message that `pattern` accepts to `take`, and takes it unless that declines. Gives `None` if
    /// there is no such message.
    #[inline(always)]
    pub fn take_match_if(&mut self, pattern: &Pattern, take: impl FnOnce(&T) -> bool) -> Option<Option<T>> {
        if self.is_first(pattern)? {
            return Some(if take(self.listed.first()?) { self.listed.pop() } else { None });
        }
        let found = self.search(pattern)?;
        Some(match found {
            _ if !take(self.at(found)?) => None,
            Found::Listed(position) => self.listed.remove(position),
            Found::Hashed(order) => self.remove(order),
        })
    }

    /// Shows the oldest message to `take`, if `pattern` accepts it and none is hashed, and takes it unless that declines.
    #[inline(always)]
    pub fn take_first_if(&mut self, pattern: &Pattern, take: impl FnOnce(&T) -> bool) -> Option<T> {
        let first = *self.listed.first().filter(|first| self.hashed.is_empty() && pattern.accepts(first.label()))?;
        take(&first).then(|| self.listed.skip(1)).map(|()| first)
    }

    /// Whether the head of the list is the match, or `None` if there are no messages.
    #[inline(always)]
    pub fn is_first(&self, pattern: &Pattern) -> Option<bool> {
        Some(self.hashed.is_empty() && pattern.accepts(self.listed.first()?.label()))
    }

    fn at(&self, found: Found) -> Option<&T> {
        match found {
            Found::Listed(position) => self.listed.get(position),
            Found::Hashed(order) => self.hashed.get(&order),
        }
    }

    fn search(&mut self, pattern: &Pattern) -> Option<Found> {
        if !self.hashed.is_empty()
            && let Some(order) = self.search_hashed(pattern)
        {
            return Some(Found::Hashed(order));
        }
        let position = self.listed.iter().position(|message| pattern.accepts(message.label()));
        let passed = position.unwrap_or(self.listed.len());
        if passed > TOLERATED && self.passes.are_too_many(self.listed[0].order(), self.listed[passed - 1].order()) {
            self.hash_oldest(passed);
            return position.map(|_| Found::Listed(0));
        }
        position.map(Found::Listed)
    }

    pub fn remove(&mut self, order: u64) -> Option<T> {
        if let Ok(position) = self.listed.binary_search_by_key(&order, T::order) {
            if position.min(self.listed.len() - 1 - position) <= TOLERATED {
                return self.listed.remove(position);
            }
            self.hash_oldest(position + 1);
        }
        let message = self.hashed.remove(&order)?;
        self.indexes.iter_mut().for_each(|index| index.remove(message.label(), order));
        self.trie.iter_mut().for_each(|trie| trie.remove(message.label(), order));
        if self.hashed.is_empty() {
            self.trie = None;
            self.indexes.truncate(EAGER_INDEXES);
        }
        Some(message)
    }

    fn search_hashed(&mut self, pattern: &Pattern) -> Option<u64> {
        let class = pattern.class();
        if let Some(index) = self.indexes.iter().find(|index| index.class() == class) {
            return index.first(pattern.label());
        }
        if self.indexes.len() >= EAGER_INDEXES {
            if self.visits.len() > 16 * INDEXES {
                self.visits.clear();
            }
            let trie = self.trie.get_or_insert_with(|| {
                let mut trie = Trie::default();
                oldest_first(&self.hashed).for_each(|(order, label)| trie.insert(label, order));
                trie
            });
            let ((found, visited), visits) = (trie.first(pattern), self.visits.entry(class).or_default());
            *visits += visited;
            if *visits <= 4 * self.hashed.len() {
                return found;
            }
            self.visits.remove(&class);
        }
        let mut index = Index::new(class);
        oldest_first(&self.hashed).for_each(|(order, label)| index.insert(label, order));
        self.indexes.truncate(INDEXES - 1);
        self.indexes.push_front(index);
        self.indexes[0].first(pattern.label())
    }

    fn hash_oldest(&mut self, count: usize) {
        for _ in 0..count {
            if let Some(message) = self.listed.pop() {
                self.hash(message);
            }
        }
    }

    fn hash(&mut self, message: T) {
        self.indexes.iter_mut().for_each(|index| index.insert(message.label(), message.order()));
        self.trie.iter_mut().for_each(|trie| trie.insert(message.label(), message.order()));
        self.hashed.insert(message.order(), message);
    }
}

fn oldest_first<T: Waiting>(messages: &HashMap<u64, T>) -> impl Iterator<Item = (u64, Label)> {
    let mut labels: Vec<_> = messages.iter().map(|(&order, message)| (order, message.label())).collect();
    labels.sort_unstable_by_key(|&(order, _)| order);
    labels.into_iter()
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    impl Waiting for (u64, Label) {
        fn order(&self) -> u64 {
            self.0
        }

        fn label(&self) -> Label {
            self.1
        }
    }

    /// A step's kind, a pattern, a label, and a number that picks an entry.
    fn steps() -> impl Strategy<Value = Vec<(u8, Pattern, Label, usize)>> {
        let mask = prop_oneof![3 => Just(u64::MAX), 2 => 0..16u64];
        let pattern = (0..16u64, mask, 0..3u64).prop_map(|(tag, mask, source)| Pattern { tag, mask, source });
        let label = (0..16u64, 1..3u64).prop_map(|(tag, source)| Label { tag, source });
        vec((0..10u8, pattern, label, 0..1000usize), 0..300)
    }

    fn accepts(pattern: Pattern, label: Label) -> bool {
        pattern.tag & pattern.mask == label.tag & pattern.mask && [0, label.source].contains(&pattern.source)
    }

    /// Takes the entry at `position` out of a naive list, and remembers it for putting back.
    fn take<T: Copy>(list: &mut Vec<T>, taken: &mut Vec<T>, position: Option<usize>) -> Option<T> {
        position.map(|position| list.remove(position)).inspect(|entry| taken.push(*entry))
    }

    #[test]
    fn messages_are_hashed_only_once_many_searches_have_passed_over_them() {
        let (mut unexpected, other) = (Unexpected::default(), Pattern { tag: 99, mask: !0, source: 0 });
        for round in 0..2 * u64::from(PASSES) {
            (0..50).for_each(|tag| unexpected.push((50 * round + tag, Label { tag, source: 1 })));
            assert!(unexpected.take_match(&other).is_none() && unexpected.hashed.is_empty());
            (0..50).for_each(|tag| assert!(unexpected.take_match(&Pattern { tag, ..other }).is_some()));
        }
        (0..50).for_each(|tag| unexpected.push((10_000 + tag, Label { tag, source: 1 })));
        (0..=PASSES).for_each(|_| assert!(unexpected.peek_match(&other).is_none()));
        assert_eq!(unexpected.hashed.len(), 50);
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn posted_receives_match_as_in_a_naive_list(steps in steps()) {
            let (mut posted, mut naive, mut taken) = (Posted::default(), Vec::new(), Vec::new());
            for (order, (kind, pattern, label, pick)) in (0u64..).zip(steps) {
                match kind {
                    0..5 => {
                        posted.push(Entry { order, pattern, item: order });
                        naive.push((order, pattern));
                    }
                    5..8 => {
                        let position = naive.iter().position(|&(_, pattern)| accepts(pattern, label));
                        let first = posted.listed().first().filter(|entry| kind == 5 && !posted.accepts_hashed(label) && entry.pattern.accepts(label)).copied();
                        let found = first.inspect(|_| posted.skip(1)).or_else(|| posted.take_match(label)).map(|entry| entry.item);
                        prop_assert_eq!(found, take(&mut naive, &mut taken, position).map(|entry| entry.0));
                    }
                    8 => if let Some((order, _)) = pick.checked_rem(naive.len()).map(|position| naive.remove(position)) {
                        prop_assert_eq!(posted.remove(order).map(|entry| entry.item), Some(order));
                    },
                    _ => if let Some((order, pattern)) = taken.pop() {
                        posted.restore(Entry { order, pattern, item: order });
                        naive.insert(naive.partition_point(|entry| entry.0 < order), (order, pattern));
                    },
                }
                prop_assert_eq!(posted.listed.len() + posted.hashed.len(), naive.len());
            }
        }

        #[test]
        fn unexpected_messages_match_as_in_a_naive_list(steps in steps()) {
            let (mut unexpected, mut naive, mut taken) = (Unexpected::default(), Vec::new(), Vec::new());
            for (order, (kind, pattern, label, pick)) in (0u64..).zip(steps) {
                let position = naive.iter().position(|&(_, label)| accepts(pattern, label));
                match kind {
                    0..4 => {
                        unexpected.push((order, label));
                        naive.push((order, label));
                    }
                    4 | 5 => prop_assert_eq!(unexpected.peek_match(&pattern), position.map(|position| &naive[position])),
                    6 | 7 => prop_assert_eq!(unexpected.take_match(&pattern), take(&mut naive, &mut taken, position)),
                    8 => if let Some(entry) = pick.checked_rem(naive.len()).map(|position| naive.remove(position)) {
                        prop_assert_eq!(unexpected.remove(entry.0), Some(entry));
                    },
                    _ => if let Some(entry) = taken.pop() {
                        unexpected.restore(entry);
                        naive.insert(naive.partition_point(|other| other.0 < entry.0), entry);
                    },
                }
                prop_assert_eq!(unexpected.len(), naive.len());
            }
        }
    }
}
