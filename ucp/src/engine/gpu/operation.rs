//! A put or a get on GPU regions, as its initiator posts it and as its target checks it.

use ucs::{Result, error};
use uct::{Access, RemoteKey};
use zerocopy::little_endian::U64;

use crate::Batch;
use crate::buffer::{Layout, revoked};
use crate::gpu::{GpuDomain, token_of};
use crate::limits::GPU_BLOCKS;
use crate::wire::gpu::Entry;

pub struct Operation {
    pub is_put: bool,
    pub blocks: Vec<Entry>,
    /// The id and header of the active message that is to follow it.
    pub notification: Option<(u32, Vec<u8>)>,
}

fn needs(is_put: bool) -> Access {
    if is_put { Access::WRITE } else { Access::READ }
}

impl Operation {
    /// Checks every block against a buffer of `size` bytes and its key.
    pub fn new(is_put: bool, key: &RemoteKey, batch: &Batch, size: usize) -> Result<Self> {
        batch.check(size, key, needs(is_put))?;
        let blocks = batch.blocks(key).map(|(block, key)| {
            let token =
                token_of(key).ok_or_else(|| error!(InvalidArgument, "a batch names both GPU and host regions"))?;
            Ok([token, block.remote, block.len as u64].map(U64::new))
        });
        let blocks: Vec<_> = blocks.collect::<Result<_>>()?;
        if blocks.len() > GPU_BLOCKS {
            return Err(error!(TooLarge, "{} blocks of GPU regions; the limit is {GPU_BLOCKS}", blocks.len()));
        }
        Ok(Self { is_put, blocks, notification: batch.clone().into_notification() })
    }
}

/// Where a peer's blocks lie, if their regions' tokens, rights and bounds allow them all.
pub fn check(domain: &GpuDomain, is_put: bool, blocks: &[Entry]) -> Result<Layout> {
    let mut layout = Layout::default();
    for run in blocks.chunk_by(|one, other| one[0] == other[0]) {
        let region = domain.region(run[0][0].get()).ok_or_else(revoked)?;
        let (size, needed) = (region.buffer.len() as u64, needs(is_put));
        if !region.access.contains(needed) {
            return Err(error!(
                AccessDenied,
                "the operation needs {needed:?}, and the region grants {:?}", region.access
            ));
        }
        for [_, offset, len] in run.iter().map(|block| block.map(U64::get)) {
            if offset > size || len > size - offset {
                return Err(error!(OutOfBounds, "{len} bytes at offset {offset} of a region of {size} bytes"));
            }
            layout.push_region(&region, offset, len as usize)?;
        }
    }
    Ok(layout)
}
