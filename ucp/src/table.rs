//! Collections that are keyed by the ids of [`ids`](crate::ids). Every operation takes constant time.

use std::marker::PhantomData;
use std::num::NonZeroU32;
use std::ops::{Index, IndexMut};

use crate::ids::Id;

/// Owns things, and gives each an id. The id of a removed thing is used again.
pub(crate) struct Table<I, T> {
    /// The first stays empty, so that looking up `None` needs no branch of its own.
    entries: Vec<Option<T>>,
    free: Vec<I>,
}

impl<I, T> Default for Table<I, T> {
    fn default() -> Self {
        Self { entries: vec![None], free: Vec::new() }
    }
}

fn id_at<I: Id>(index: usize) -> I {
    I::new(u32::try_from(index).ok().and_then(NonZeroU32::new).expect("memory ends before the ids do"))
}

impl<I: Id, T> Table<I, T> {
    pub fn len(&self) -> usize {
        self.entries.len() - 1 - self.free.len()
    }

    /// The id that the next `insert` gives.
    pub fn next_id(&self) -> I {
        self.free.last().copied().unwrap_or_else(|| id_at(self.entries.len()))
    }

    #[inline]
    pub fn insert(&mut self, thing: T) -> I {
        let id = self.next_id();
        match self.free.pop() {
            Some(_) => self.entries[id.index()] = Some(thing),
            None => self.entries.push(Some(thing)),
        }
        id
    }

    #[inline]
    pub fn remove(&mut self, id: I) -> T {
        let thing = self.entries[id.index()].take().expect("the id is in use");
        self.free.push(id);
        thing
    }

    #[inline]
    pub fn get(&self, id: impl Into<Option<I>>) -> Option<&T> {
        self.entries.get(id.into().map_or(0, I::index))?.as_ref()
    }

    #[inline]
    pub fn get_mut(&mut self, id: impl Into<Option<I>>) -> Option<&mut T> {
        self.entries.get_mut(id.into().map_or(0, I::index))?.as_mut()
    }

    pub fn iter(&self) -> impl Iterator<Item = (I, &T)> {
        self.entries.iter().enumerate().filter_map(|(index, entry)| entry.as_ref().map(|thing| (id_at(index), thing)))
    }
}

impl<I: Id, T> Index<I> for Table<I, T> {
    type Output = T;

    #[inline]
    fn index(&self, id: I) -> &T {
        self.get(id).expect("the id is in use")
    }
}

impl<I: Id, T> IndexMut<I> for Table<I, T> {
    #[inline]
    fn index_mut(&mut self, id: I) -> &mut T {
        self.get_mut(id).expect("the id is in use")
    }
}

/// What one part keeps about each thing of another part's table. An entry begins as its default.
pub(crate) struct PerId<I, T>(Vec<T>, PhantomData<I>);

impl<I, T> Default for PerId<I, T> {
    fn default() -> Self {
        Self(Vec::new(), PhantomData)
    }
}

impl<I: Id, T: Default> PerId<I, T> {
    #[inline]
    pub fn get(&self, id: I) -> Option<&T> {
        self.0.get(id.index())
    }

    #[inline]
    pub fn at(&mut self, id: I) -> &mut T {
        if id.index() >= self.0.len() {
            self.grow(id);
        }
        &mut self.0[id.index()]
    }

    #[cold]
    fn grow(&mut self, id: I) {
        self.0.resize_with(id.index() + 1, T::default);
    }

    /// Leaves the default, for the next thing with this id.
    pub fn take(&mut self, id: I) -> T {
        self.0.get_mut(id.index()).map(std::mem::take).unwrap_or_default()
    }

    pub fn iter(&self) -> impl Iterator<Item = (I, &T)> {
        self.0.iter().enumerate().skip(1).map(|(index, entry)| (id_at(index), entry))
    }
}

/// A set that can be walked by position while it changes: a removed member's place goes to the last.
pub(crate) struct IdSet<I> {
    members: Vec<I>,
    positions: PerId<I, Option<u32>>,
}

impl<I> Default for IdSet<I> {
    fn default() -> Self {
        Self { members: Vec::new(), positions: PerId::default() }
    }
}

impl<I: Id> IdSet<I> {
    #[inline]
    pub fn members(&self) -> &[I] {
        &self.members
    }

    /// Tells whether it is new.
    pub fn insert(&mut self, id: I) -> bool {
        let position @ None = self.positions.at(id) else { return false };
        *position = Some(self.members.len() as u32);
        self.members.push(id);
        true
    }

    pub fn remove(&mut self, id: I) {
        let Some(position) = self.positions.take(id) else { return };
        self.members.swap_remove(position as usize);
        if let Some(&moved) = self.members.get(position as usize) {
            *self.positions.at(moved) = Some(position);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ids::PeerId;

    #[test]
    fn a_table_uses_its_ids_again_and_finds_nothing_for_none() {
        let mut table = Table::<PeerId, char>::default();
        let [first, second] = ['a', 'b'].map(|thing| table.insert(thing));
        assert_eq!((table.remove(first), table.get(first), table.get(None)), ('a', None, None));
        assert_eq!((table.next_id(), table.insert('c')), (first, first));
        assert_eq!(table.iter().collect::<Vec<_>>(), [(first, &'c'), (second, &'b')]);
    }

    #[test]
    fn a_set_agrees_with_a_naive_one() {
        let (mut set, mut naive, mut random) = (IdSet::default(), Vec::new(), fastrand::Rng::with_seed(1));
        for _ in 0..1000 {
            let id: PeerId = id_at(random.usize(1..20));
            naive.retain(|&other| other != id);
            if random.bool() {
                set.insert(id);
                naive.push(id);
            } else {
                set.remove(id);
            }
            assert!(set.members().len() == naive.len() && naive.iter().all(|id| set.members().contains(id)));
        }
    }
}
