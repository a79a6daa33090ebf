//! The checks on a collective's arguments.

use crate::error::{Error, Result, require};
use crate::membership::Membership;
use crate::schedule::{Kind, Root, Shape};

/// Checks a collective's arguments, given the lengths of its buffers in elements. With no
/// output yet, it also says how long one must be.
#[inline(always)]
pub(super) fn shape<T>(
    membership: &Membership,
    kind: Kind,
    input: usize,
    output: Option<usize>,
) -> Result<(Shape, usize)> {
    let (peers, is_inter) = (membership.peers().len(), membership.place().remote.is_some());
    let is_root = match kind {
        Kind::Broadcast(root) | Kind::Reduce(root) | Kind::Gather(root) | Kind::Scatter(root) => match root {
            Root::Rank(rank) => membership.peer(rank)? == membership.me(),
            _ if is_inter => root == Root::Here,
            _ => return Err(Error::BadArgument(format!("Root::{root:?} needs an inter-team"))),
        },
        Kind::Scan if is_inter => return Err(Error::Misuse("an inter-team has no scan")),
        _ => false,
    };
    let (block, needed) = match (kind, output.unwrap_or(0)) {
        (Kind::Gather(_), output) if !is_root => (input, output),
        (Kind::Gather(_) | Kind::Allgather, _) => (input, input * peers),
        (Kind::Alltoall, _) => {
            require!(input.is_multiple_of(peers), "{input} elements do not divide among {peers} ranks");
            (input / peers, input)
        }
        (Kind::Scatter(_), block) if is_root => {
            require!(input == block * peers, "{input} elements are not {block} for each of {peers} ranks");
            (block, block)
        }
        (_, output) => (output, output),
    };
    let output = output.unwrap_or(needed);
    require!(output == needed, "the result has {needed} elements, and its buffer {output}");
    Ok((Shape { kind, block: block * size_of::<T>(), unit: size_of::<T>().max(1) }, needed))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::membership::example;

    #[test]
    fn buffers_are_measured_against_the_other_side() {
        let team = example(0, [&[0, 1], &[2, 3, 4]]);
        let of = |kind, input| shape::<u32>(&team, kind, input, None).map(|(shape, output)| (shape.block, output)).ok();
        assert_eq!([of(Kind::Allgather, 2), of(Kind::Alltoall, 6)], [Some((8, 6)); 2]);
        assert_eq!([Root::Here, Root::Beside].map(|root| of(Kind::Gather(root), 2)), [Some((8, 6)), Some((8, 0))]);
        assert_eq!([of(Kind::Alltoall, 4), of(Kind::Scan, 0), of(Kind::Gather(Root::Rank(3)), 2)], [None; 3]);
    }
}
