//! A job's memory as an RDMA device reaches it, with no copy: one piece of GPU memory, registered as a dmabuf.

use ucs::{Result, error};
use uct::Access;
use uct::raw::{DmabufCache, DmabufRange};

use super::layout::{Layout, Owner, Place, Segment};
use crate::gpu::{Gpu, GpuBuffer, GpuDomain};

#[derive(Default)]
pub struct InPlace {
    /// The registrations of memory that nothing vouches for beyond this operation.
    cache: DmabufCache,
    /// The handle whose registration serves, once it has been chosen.
    whole: Option<GpuBuffer>,
    /// The GPU, from the start of an RDMA read into its memory until that has been flushed.
    unflushed: Option<Gpu>,
    was_refused: bool,
}

impl InPlace {
    /// Finds or makes the registration of all the layout's bytes, or else says why there is none.
    pub fn register(
        &mut self,
        interface: &mut uct::Operations,
        domain: &GpuDomain,
        layout: &Layout,
        is_filled: bool,
    ) -> Result<DmabufRange> {
        let Some((Segment { place: Place::Gpu { address, .. }, .. }, [Owner::Buffer(buffer)])) =
            layout.segments(0..layout.len()).next().filter(|all| all.len == layout.len()).zip(Some(layout.owners()))
        else {
            return Err(error!(Unsupported, "the buffer is not one piece of GPU memory"));
        };
        let whole = self.whole.get_or_insert_with(|| {
            // A region vouches for a C pointer into it. A source's key opens all of it, so it must grant reading.
            let around = || domain.around(buffer, if is_filled { Access::empty() } else { Access::READ });
            (!buffer.is_lasting()).then(around).flatten().unwrap_or_else(|| buffer.clone())
        });
        Ok(whole.register(interface, &self.cache, is_filled)?.skip(address - whole.address()))
    }

    pub fn note_filling(&mut self, gpu: Option<Gpu>) {
        self.unflushed = gpu;
    }

    /// Has the GPU see what RDMA reads have brought. They must have ended.
    pub fn flush(&mut self) -> Result<()> {
        self.unflushed.take().map_or(Ok(()), |gpu| gpu.driver.flush_rdma_writes(gpu.context))
    }

    /// Tells whether it is the first. Later ones only follow from that.
    pub fn note_refusal(&mut self) -> bool {
        !std::mem::replace(&mut self.was_refused, true)
    }
}

impl Drop for InPlace {
    fn drop(&mut self) {
        if self.unflushed.is_some_and(|gpu| !gpu.is_inherited()) {
            _ = self.flush();
        }
    }
}
