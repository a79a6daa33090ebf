//! The host side of the GPU API. It is exported so that clients link, and it makes no object.

use crate::abi::*;
use crate::status::unsupported;

fn refuse() -> Status {
    unsupported("the device API").status()
}

#[unsafe(no_mangle)]
extern "C" fn ucp_device_local_mem_list_create(_params: Opaque, _out: Opaque) -> Status {
    refuse()
}

#[unsafe(no_mangle)]
extern "C" fn ucp_device_remote_mem_list_create(_params: Opaque, _out: Opaque) -> Status {
    refuse()
}

#[unsafe(no_mangle)]
extern "C" fn ucp_device_counter_init(_worker: Opaque, _params: Opaque, _counter: Opaque) -> Status {
    refuse()
}

#[unsafe(no_mangle)]
extern "C" fn ucp_device_counter_read(_worker: Opaque, _params: Opaque, _counter: Opaque) -> u64 {
    refuse();
    0
}

#[unsafe(no_mangle)]
extern "C" fn ucp_device_get_mem_list_length(_list: Opaque) -> u32 {
    refuse();
    0
}

#[unsafe(no_mangle)]
extern "C" fn ucp_device_mem_list_release(_list: Opaque) {}
