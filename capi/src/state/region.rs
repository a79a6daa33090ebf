//! What `ucp_mem_map` makes.

use std::ffi::{c_int, c_uint};
use std::ptr;

use ucp::{Access, GpuBuffer, GpuRegion};

use super::context::Context;
use super::gpu::{self, MemoryType};
use crate::abi::*;
use crate::status::{Result, unsupported};

pub(crate) enum Region {
    Host(ucp::Region),
    Gpu { region: GpuRegion, len: usize, memory_type: c_int },
}

impl Region {
    /// Registers or allocates GPU memory, and gives its address too. `None` if the call is about the host's.
    ///
    /// # Safety
    /// Memory that is registered stays until the region is dropped.
    pub(crate) unsafe fn on_gpu(
        context: &Context,
        memory_type: Option<c_int>,
        address: Opaque,
        len: usize,
        flags: c_uint,
        access: Access,
    ) -> Result<Option<(Self, Opaque)>> {
        let is_allowed = context.engine().settings().cuda();
        let said = memory_type.map_or(Ok(MemoryType::Unknown), |said| MemoryType::read(said, context.api_minor()))?;
        let buffer = match (said, flags & UCP_MEM_MAP_ALLOCATE != 0) {
            (MemoryType::Cuda, _) if !is_allowed => {
                return Err(unsupported("CUDA memory where UCX_TLS leaves out cuda"));
            }
            _ if len == 0 => return Ok(None),
            (MemoryType::Cuda, true) if memory_type == Some(UCS_MEMORY_TYPE_CUDA) && flags & UCP_MEM_MAP_FIXED == 0 => {
                let device = ucp::raw::current_gpu();
                GpuBuffer::allocate(
                    device.ok_or_else(|| unsupported("allocating CUDA memory with no current context"))?,
                    len,
                )?
            }
            (MemoryType::Cuda, true) => {
                return Err(unsupported("allocating managed memory, or at a fixed address of a GPU"));
            }
            // SAFETY: the caller's promise.
            (MemoryType::Cuda, false) => unsafe { GpuBuffer::from_raw(address.addr() as u64, len) }?,
            (MemoryType::Unknown, false) if is_allowed && gpu::holds(address) => {
                // SAFETY: as above.
                unsafe { GpuBuffer::from_raw(address.addr() as u64, len) }?
            }
            _ => return Ok(None),
        };
        let is_managed = ucp::raw::is_managed_memory(buffer.address());
        let memory_type = if is_managed { UCS_MEMORY_TYPE_CUDA_MANAGED } else { UCS_MEMORY_TYPE_CUDA };
        let address = ptr::with_exposed_provenance_mut(buffer.address() as usize);
        let region = context.engine().register_gpu(buffer, access - Access::ATOMIC)?;
        Ok(Some((Self::Gpu { region, len, memory_type }, address)))
    }

    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Host(region) => region.len(),
            Self::Gpu { len, .. } => *len,
        }
    }

    pub(crate) fn memory_type(&self) -> c_int {
        if let Self::Gpu { memory_type, .. } = self { *memory_type } else { UCS_MEMORY_TYPE_HOST }
    }

    pub(crate) fn pack_key(&self) -> Vec<u8> {
        match self {
            Self::Host(region) => region.pack_key(),
            Self::Gpu { region, .. } => region.pack_key(),
        }
    }

    pub(crate) fn revoke(&self) {
        match self {
            Self::Host(region) => region.revoke(),
            Self::Gpu { region, .. } => region.revoke(),
        }
    }
}
