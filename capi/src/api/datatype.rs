//! Making and querying datatypes.

use std::ptr;

use crate::abi::*;
use crate::state::datatype::Data;
use crate::state::generic;
use crate::status::{invalid, to_status};

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_dt_create_generic(ops: *const ucp_generic_dt_ops_t, context: Opaque, out: *mut u64) -> Status {
    // SAFETY: the C contract.
    unsafe { out.write(generic::create(ops.read(), context)) };
    UCS_OK
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_dt_destroy(datatype: u64) {
    // SAFETY: the C contract.
    unsafe { generic::destroy(datatype) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_dt_query(datatype: u64, attr: *mut ucp_datatype_attr_t) -> Status {
    // SAFETY: the C contract.
    to_status(|| unsafe {
        let buffer = get!(attr.buffer if UCP_DATATYPE_ATTR_FIELD_BUFFER);
        let count = get!(attr.count if UCP_DATATYPE_ATTR_FIELD_COUNT).unwrap_or(1);
        let data = Data::new(buffer.unwrap_or(ptr::dangling()), count, datatype);
        set!(attr.packed_size if UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE => {
            if buffer.is_none() && data.element().is_none() {
                return Err(invalid("the size of this datatype depends on a buffer"));
            }
            data.packed_len()?
        });
        Ok(())
    })
}
