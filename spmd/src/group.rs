//! Ordered sets of ranks.

use std::collections::HashSet;

use crate::error::{Result, require};

/// An ordered set of the job's ranks. It is a local value: making one involves no other rank.
///
/// Methods take *positions* in the group, as a team's ranks are.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Group(Vec<usize>);

impl Group {
    pub(crate) fn new(members: Vec<usize>) -> Group {
        Group(members)
    }

    /// The members, as ranks of the job.
    pub fn members(&self) -> &[usize] {
        &self.0
    }

    /// The number of members.
    pub fn size(&self) -> usize {
        self.0.len()
    }

    /// The position of a rank of the job, if it is a member.
    pub fn position(&self, job_rank: usize) -> Option<usize> {
        self.0.iter().position(|&member| member == job_rank)
    }

    /// The members at these positions, in the order given. Any iterator will do:
    /// `(0..n).step_by(2)`, `(a..=b).rev()`, or a chain of them.
    ///
    /// Fails if a position is out of range or repeated.
    pub fn include(&self, positions: impl IntoIterator<Item = usize>) -> Result<Group> {
        let (size, mut seen) = (self.size(), HashSet::new());
        let member = |position| {
            require!(position < size, "position {position} is not in a group of {size}");
            require!(seen.insert(position), "position {position} is repeated");
            Ok(self.0[position])
        };
        positions.into_iter().map(member).collect::<Result<_>>().map(Group)
    }

    /// The members at all other positions. Fails like [`include`](Group::include).
    pub fn exclude(&self, positions: impl IntoIterator<Item = usize>) -> Result<Group> {
        Ok(self.difference(&self.include(positions)?))
    }

    /// These members, then those of `other` that are new.
    pub fn union(&self, other: &Group) -> Group {
        Group([&self.0[..], &other.difference(self).0].concat())
    }

    /// The members that are also in `other`, in this group's order.
    pub fn intersection(&self, other: &Group) -> Group {
        self.difference(&self.difference(other))
    }

    /// The members that are not in `other`.
    pub fn difference(&self, other: &Group) -> Group {
        let other: HashSet<_> = other.0.iter().collect();
        Group(self.0.iter().filter(|member| !other.contains(member)).copied().collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn positions_are_not_job_ranks() {
        let group = Group(vec![7, 5, 3, 1]);
        assert_eq!(group.include((0..4).rev().step_by(2)).unwrap().members(), [1, 5]);
        assert_eq!(group.exclude([3, 0]).unwrap().members(), [5, 3]);
        assert_eq!((group.position(3), group.position(0)), (Some(2), None));
    }

    #[test]
    fn set_operations_keep_the_left_order() {
        let (left, right) = (Group(vec![4, 2, 0]), Group(vec![0, 1, 4]));
        assert_eq!(left.union(&right).members(), [4, 2, 0, 1]);
        assert_eq!(left.intersection(&right).members(), [4, 0]);
        assert_eq!(left.difference(&right).members(), [2]);
    }

    #[test]
    fn bad_positions_are_refused_at_once() {
        let group = Group(vec![4, 2]);
        assert!(group.include(0..).unwrap_err().to_string().contains("position 2 is not in"));
        assert!(group.exclude([1, 1]).unwrap_err().to_string().contains("repeated"));
    }
}
