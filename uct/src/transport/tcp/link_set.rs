//! A list of link numbers, in which none stands twice.
//!
//! A link that ends is not searched for. Its number stays until the list's next walk drops it, so ending a link costs
//! nothing here and moves no other. If a new link has the number by then, that one gets a needless look.

#[derive(Default)]
pub(super) struct LinkSet {
    numbers: Vec<u32>,
    is_member: Vec<bool>,
}

impl LinkSet {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.numbers.is_empty()
    }

    #[inline]
    pub fn numbers(&self) -> &[u32] {
        &self.numbers
    }

    /// Adds a number at the end, unless it is there.
    #[inline]
    pub fn insert(&mut self, number: u32) {
        if self.is_member.len() <= number as usize {
            self.is_member.resize(number as usize + 1, false);
        }
        if !std::mem::replace(&mut self.is_member[number as usize], true) {
            self.numbers.push(number);
        }
    }

    /// Removes the number at `position`, and puts the last one there.
    pub fn swap_remove(&mut self, position: usize) {
        self.is_member[self.numbers.swap_remove(position) as usize] = false;
    }

    pub fn retain(&mut self, mut keep: impl FnMut(u32) -> bool) {
        self.numbers.retain(|&number| {
            self.is_member[number as usize] = keep(number);
            self.is_member[number as usize]
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_stands_once_and_can_come_back() {
        let mut set = LinkSet::default();
        [5, 0, 5, 2, 9].into_iter().for_each(|number| set.insert(number));
        set.swap_remove(0);
        set.retain(|number| number != 0);
        [0, 2, 5].into_iter().for_each(|number| set.insert(number));
        assert_eq!(set.numbers(), [9, 2, 0, 5]);
    }
}
