//! `ucp_mem_h` and `ucp_rkey_h`.

use std::ffi::{c_char, c_int};

use libc::FILE;
use rustix::param::page_size;
use ucp::{Access, RemoteKey};

use crate::abi::*;
use crate::convert::{from_handle, into_block, into_handle, packed, print_comment, string};
use crate::state::context::Context;
use crate::state::endpoints::Endpoint;
use crate::state::key::Key;
use crate::state::region::Region;
use crate::status::{Failure, Result, invalid, or_default, to_status, unsupported};
use crate::worker::Worker;

struct Memory {
    region: Region,
    /// As the caller knows it, which for an empty region may be null.
    address: Opaque,
}

fn access(protection: Option<u32>) -> Access {
    let allows = |bit| protection.is_none_or(|bits| bits & bit != 0);
    match (allows(UCP_MEM_MAP_PROT_REMOTE_READ), allows(UCP_MEM_MAP_PROT_REMOTE_WRITE)) {
        (true, true) => Access::all(),
        (true, false) => Access::READ,
        // C has no bit for atomics.
        (false, true) => Access::WRITE | Access::ATOMIC,
        (false, false) => Access::empty(),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_mem_map(
    context: &Context,
    params: *const ucp_mem_map_params_t,
    out: *mut *mut Memory,
) -> Status {
    // SAFETY: the C contract, by which registered memory stays until `ucp_mem_unmap`.
    to_status(|| unsafe {
        if (*params).field_mask & UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER != 0 {
            return Err(unsupported("exported memory handles"));
        }
        let memory_type = get!(params.memory_type if UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE);
        let address = get!(params.address if UCP_MEM_MAP_PARAM_FIELD_ADDRESS).unwrap_or_default();
        let len = get!(params.length if UCP_MEM_MAP_PARAM_FIELD_LENGTH).ok_or_else(|| invalid("no length to map"))?;
        let flags = get!(params.flags if UCP_MEM_MAP_PARAM_FIELD_FLAGS).unwrap_or(0);
        if flags & UCP_MEM_MAP_LOCK != 0 && flags & UCP_MEM_MAP_NONBLOCK != 0 {
            return Err(invalid("UCP_MEM_MAP_LOCK and UCP_MEM_MAP_NONBLOCK exclude each other"));
        }
        let access = access(get!(params.prot if UCP_MEM_MAP_PARAM_FIELD_PROT));
        let engine = context.engine();
        if let Some((region, address)) = Region::on_gpu(context, memory_type, address, len, flags, access)? {
            out.write(into_handle(Memory { region, address }));
            return Ok(());
        }
        let region = match (flags & UCP_MEM_MAP_ALLOCATE != 0, flags & UCP_MEM_MAP_FIXED != 0) {
            (false, false) => engine.register_raw(address.cast(), len, access)?,
            // An empty window should not cost a descriptor.
            (true, false) if len == 0 => engine.register_raw(address.cast(), 0, access)?,
            (true, false) => engine.allocate(len, access)?,
            (true, true) if !address.is_null() && address.addr().is_multiple_of(page_size()) => {
                engine.allocate_at(address.addr(), len, access)?
            }
            _ => return Err(invalid("UCP_MEM_MAP_FIXED needs UCP_MEM_MAP_ALLOCATE and the address of a page")),
        };
        let address = if region.is_allocated() { region.view().as_ptr().cast() } else { address };
        out.write(into_handle(Memory { region: Region::Host(region), address }));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_mem_unmap(_context: &Context, memory: *mut Memory) -> Status {
    to_status(|| {
        // SAFETY: the C contract.
        unsafe { from_handle(memory) }.ok_or_else(|| invalid("a null memory handle"))?.region.revoke();
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_mem_query(memory: &Memory, attr: *mut ucp_mem_attr_t) -> Status {
    // SAFETY: the C contract.
    unsafe {
        set!(attr.address if UCP_MEM_ATTR_FIELD_ADDRESS => memory.address);
        set!(attr.length if UCP_MEM_ATTR_FIELD_LENGTH => memory.region.len());
        set!(attr.mem_type if UCP_MEM_ATTR_FIELD_MEM_TYPE => memory.region.memory_type());
    }
    UCS_OK
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_mem_advise(
    _context: &Context,
    memory: &Memory,
    params: *const ucp_mem_advise_params_t,
) -> Status {
    // SAFETY: the C contract. The advice changes no contents, and its range is checked.
    to_status(|| unsafe {
        let (Some(address), Some(len), Some(advice)) = (
            get!(params.address if UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS),
            get!(params.length if UCP_MEM_ADVISE_PARAM_FIELD_LENGTH),
            get!(params.advice if UCP_MEM_ADVISE_PARAM_FIELD_ADVICE),
        ) else {
            return Err(invalid("advice needs an address, a length and a kind"));
        };
        let end = address.addr().checked_sub(memory.address.addr()).and_then(|offset| offset.checked_add(len));
        if end.is_none_or(|end| end > memory.region.len()) {
            return Err(invalid("advice about memory outside the region"));
        }
        let advice = match advice {
            UCP_MADV_NORMAL => libc::MADV_NORMAL,
            UCP_MADV_WILLNEED => libc::MADV_WILLNEED,
            _ => return Err(invalid(format_args!("advice number {advice}"))),
        };
        let slack = address.addr() % page_size();
        if len > 0
            && matches!(memory.region, Region::Host(_))
            && libc::madvise(address.wrapping_byte_sub(slack), len + slack, advice) != 0
        {
            return Err(ucp::Error::system("madvise", std::io::Error::last_os_error()).into());
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_mem_print_info(wanted: *const c_char, _context: &Context, stream: *mut FILE) {
    // SAFETY: the C contract.
    or_default(|| unsafe {
        let wanted = string(wanted).unwrap_or_default();
        print_comment(
            stream,
            &format!("UCP memory ({wanted}): rucx allocates host memory, as a memfd that local peers map"),
        );
    });
}

/// # Safety
/// Both pointers are writable.
unsafe fn pack(memory: &Memory, out: *mut Opaque, len: *mut usize) -> Result<()> {
    let bytes = memory.region.pack_key();
    // SAFETY: the caller's promise.
    unsafe {
        out.write(into_block(&bytes, 0)?);
        len.write(bytes.len());
    }
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_rkey_pack(_context: &Context, memory: &Memory, out: *mut Opaque, len: *mut usize) -> Status {
    // SAFETY: the C contract.
    to_status(|| unsafe { pack(memory, out, len) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_memh_pack(
    memory: &Memory,
    params: *const ucp_memh_pack_params_t,
    out: *mut Opaque,
    len: *mut usize,
) -> Status {
    // SAFETY: the C contract.
    to_status(|| unsafe {
        match get!(params.flags if UCP_MEMH_PACK_PARAM_FIELD_FLAGS).unwrap_or(0) & UCP_MEMH_PACK_FLAG_EXPORT {
            0 => pack(memory, out, len),
            _ => Err(unsupported("exported memory handles")),
        }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_rkey_buffer_release(block: Opaque) {
    // SAFETY: by the C contract, `pack` made it.
    unsafe { libc::free(block) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_memh_buffer_release(block: Opaque, _params: Opaque) {
    // SAFETY: by the C contract, `pack` made it.
    unsafe { libc::free(block) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_rkey_unpack(endpoint: &Endpoint, bytes: *const u8, out: *mut *mut Key) -> Status {
    // SAFETY: the C contract.
    to_status(|| unsafe {
        let bytes = packed(bytes, RemoteKey::PREFIX, RemoteKey::packed_len)?;
        let engine = Worker::of(endpoint).lock().engine.unpack_key(endpoint.id(), bytes)?;
        out.write(into_handle(Key::new(engine, bytes)));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_rkey_destroy(key: *mut Key) {
    // SAFETY: the C contract.
    or_default(|| drop(unsafe { from_handle(key) }));
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_rkey_ptr(key: &Key, address: u64, out: *mut Opaque) -> Status {
    to_status(|| {
        let (key, offset) = key.locate(address);
        // Clients ask in order to find out, so neither answer is logged.
        let view = key.view().map_err(|_| Failure::new(UCS_ERR_UNREACHABLE))?;
        let offset = usize::try_from(offset).ok().filter(|&offset| offset < view.len());
        let offset = offset.ok_or(Failure::new(UCS_ERR_INVALID_ADDR))?;
        // SAFETY: the C contract.
        unsafe { out.write(view.as_ptr().wrapping_add(offset).cast()) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_rkey_compare(
    _worker: Opaque,
    one: &Key,
    other: &Key,
    params: *const ucp_rkey_compare_params_t,
    out: *mut c_int,
) -> Status {
    // SAFETY: the C contract.
    to_status(|| unsafe {
        if out.is_null() || (!params.is_null() && (*params).field_mask != 0) {
            return Err(invalid("comparing keys needs a place for the result, and an empty field mask"));
        }
        out.write(one.packed().cmp(other.packed()) as c_int);
        Ok(())
    })
}
