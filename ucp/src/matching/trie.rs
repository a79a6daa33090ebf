//! A crit-bit tree of entries by label, which answers a pattern of any mask.
//!
//! A search goes both ways only at a bit that its mask ignores, and passes over branches that hold nothing older than
//! what it has found.

use slab::Slab;

use super::{Label, Pattern};

/// The tag, the source and the order number, of which the first bits that differ decide.
type Key = [u64; 3];

fn key_of(label: Label, order: u64) -> Key {
    [label.tag, label.source, order]
}

fn bit_of(key: &Key, position: usize) -> usize {
    (key[position / 64] >> (63 - position % 64)) as usize & 1
}

/// The position of the first bit in which two keys differ, of those in `mask`.
fn first_difference(one: &Key, other: &Key, mask: &Key) -> Option<usize> {
    let differences = (0..3).map(|word| (word, (one[word] ^ other[word]) & mask[word]));
    differences.filter(|&(_, bits)| bits != 0).map(|(word, bits)| 64 * word + bits.leading_zeros() as usize).next()
}

struct Node {
    /// The key of its oldest entry.
    oldest: Key,
    /// Its entries agree before this position. A leaf's is past the key's end.
    position: usize,
    children: [usize; 2],
}

const LEAF: usize = 192;

#[derive(Default)]
pub struct Trie {
    nodes: Slab<Node>,
    root: Option<usize>,
}

impl Trie {
    pub fn insert(&mut self, label: Label, order: u64) {
        let key = key_of(label, order);
        let leaf = self.nodes.insert(Node { oldest: key, position: LEAF, children: [0; 2] });
        self.root = Some(self.root.map_or(leaf, |root| self.insert_at(root, leaf, &key)));
    }

    /// Gives the node that takes the place of `at`.
    fn insert_at(&mut self, at: usize, leaf: usize, key: &Key) -> usize {
        let Node { oldest, position, mut children } = self.nodes[at];
        let differs = first_difference(&oldest, key, &[u64::MAX; 3]).expect("order numbers differ");
        let oldest = if key[2] < oldest[2] { *key } else { oldest };
        if differs < position {
            children = if bit_of(key, differs) == 0 { [leaf, at] } else { [at, leaf] };
            return self.nodes.insert(Node { oldest, position: differs, children });
        }
        let side = bit_of(key, position);
        children[side] = self.insert_at(children[side], leaf, key);
        self.nodes[at] = Node { oldest, position, children };
        at
    }

    /// Removes an entry that it has.
    pub fn remove(&mut self, label: Label, order: u64) {
        self.root = self.root.and_then(|root| self.remove_at(root, &key_of(label, order)));
    }

    fn remove_at(&mut self, at: usize, key: &Key) -> Option<usize> {
        let Node { position, mut children, .. } = self.nodes[at];
        if position == LEAF {
            self.nodes.remove(at);
            return None;
        }
        let side = bit_of(key, position);
        let Some(child) = self.remove_at(children[side], key) else {
            self.nodes.remove(at);
            return Some(children[1 - side]);
        };
        children[side] = child;
        let [one, other] = children.map(|child| self.nodes[child].oldest);
        self.nodes[at] = Node { oldest: if one[2] < other[2] { one } else { other }, position, children };
        Some(at)
    }

    /// The oldest entry that `pattern` accepts, and the count of nodes that it took to find out.
    pub fn first(&self, pattern: &Pattern) -> (Option<u64>, usize) {
        let (wanted, mask) = (key_of(pattern.label(), 0), [pattern.mask, if pattern.source == 0 { 0 } else { !0 }, 0]);
        let (mut found, mut visited, mut stack) = (None, 0, Vec::from_iter(self.root));
        while let Some(at) = stack.pop() {
            let Node { oldest, position, children } = &self.nodes[at];
            visited += 1;
            match first_difference(oldest, &wanted, &mask) {
                _ if found.is_some_and(|found| found < oldest[2]) => {}
                None => found = Some(oldest[2]),
                Some(differs) if differs < *position => {}
                Some(_) if bit_of(&mask, *position) == 0 => stack.extend(children),
                Some(_) => stack.push(children[bit_of(&wanted, *position)]),
            }
        }
        (found, visited)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_search_visits_few_of_many_entries() {
        let mut trie = Trie::default();
        (0..1 << 14).for_each(|tag| trie.insert(Label { tag, source: 1 }, tag));
        // Each mask ignores other bits of the tag 0x2AAA.
        for (mask, first, most) in [(!0, 0x2AAA, 15), (!0x7F, 0x2A80, 15), (!0x3000, 0xAAA, 60), (0, 0, 1)] {
            let (found, visited) = trie.first(&Pattern { tag: 0x2AAA, mask, source: 0 });
            assert!(found == Some(first) && visited <= most, "{mask:x}: {found:?} after {visited}");
        }
    }
}
