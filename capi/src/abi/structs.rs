//! Structs and callback types. Handles that are opaque to C are plain pointers here.

use std::ffi::{c_char, c_int, c_uint, c_void};

use libc::{sockaddr, sockaddr_storage, socklen_t};

use super::UCP_ENTITY_NAME_MAX;

/// `ucs_status_t`, a packed enum. The upper bits of its register are undefined.
pub(crate) type Status = i8;
/// `void *`, and every opaque handle.
pub(crate) type Opaque = *mut c_void;
pub(crate) type Name = [c_char; UCP_ENTITY_NAME_MAX];

pub(crate) type RequestHook = unsafe extern "C" fn(request: Opaque);
pub(crate) type SendCallback = unsafe extern "C" fn(request: Opaque, Status);
pub(crate) type SendNbxCallback = unsafe extern "C" fn(request: Opaque, Status, user_data: Opaque);
pub(crate) type TagCallback = unsafe extern "C" fn(request: Opaque, Status, *mut ucp_tag_recv_info_t);
pub(crate) type TagNbxCallback = unsafe extern "C" fn(Opaque, Status, *const ucp_tag_recv_info_t, user_data: Opaque);
pub(crate) type LengthCallback = unsafe extern "C" fn(request: Opaque, Status, length: usize);
pub(crate) type LengthNbxCallback = unsafe extern "C" fn(request: Opaque, Status, length: usize, user_data: Opaque);
pub(crate) type ErrorCallback = unsafe extern "C" fn(arg: Opaque, ep: Opaque, Status);
/// Gets an endpoint (the accept handler) or a connection request (the connection handler).
pub(crate) type ListenerCallback = unsafe extern "C" fn(handle: Opaque, arg: Opaque);
pub(crate) type AmCallback =
    unsafe extern "C" fn(arg: Opaque, data: Opaque, length: usize, reply_ep: Opaque, flags: c_uint) -> Status;
pub(crate) type AmNbxCallback = unsafe extern "C" fn(
    arg: Opaque,
    header: *const c_void,
    header_length: usize,
    data: Opaque,
    length: usize,
    param: *const ucp_am_recv_param_t,
) -> Status;

structs! {
    [13] ucp_params_t {
        field_mask: u64, features: u64, request_size: usize, request_init: Option<RequestHook>,
        request_cleanup: Option<RequestHook>, tag_sender_mask: u64, mt_workers_shared: c_int,
        estimated_num_eps: usize, estimated_num_ppn: usize, name: *const c_char, [22] node_local_id: usize,
    }
    [13] ucp_lib_attr_t { field_mask: u64, max_thread_level: c_int }
    [13] ucp_context_attr_t {
        field_mask: u64, request_size: usize, thread_mode: c_int, memory_types: u64, name: Name,
        [22] device_counter_size: usize,
    }

    [13] ucp_worker_params_t {
        field_mask: u64, thread_mode: c_int, cpu_mask: [u64; 16], events: c_uint, user_data: Opaque,
        event_fd: c_int, flags: u64, name: *const c_char, am_alignment: usize, client_id: u64,
    }
    [13] ucp_worker_attr_t {
        field_mask: u64, thread_mode: c_int, address_flags: u32, address: Opaque, address_length: usize,
        max_am_header: usize, name: Name, max_debug_string: usize,
    }
    [13] ucp_worker_address_attr_t { field_mask: u64, worker_uid: u64 }

    [13] ucs_sock_addr_t { addr: *const sockaddr, addrlen: socklen_t }
    [13] ucp_listener_accept_handler_t { cb: Option<ListenerCallback>, arg: Opaque }
    [13] ucp_listener_conn_handler_t { cb: Option<ListenerCallback>, arg: Opaque }
    [13] ucp_listener_params_t {
        field_mask: u64, sockaddr: ucs_sock_addr_t, accept_handler: ucp_listener_accept_handler_t,
        conn_handler: ucp_listener_conn_handler_t,
    }
    [13] ucp_listener_attr_t { field_mask: u64, sockaddr: sockaddr_storage }
    [13] ucp_conn_request_attr_t { field_mask: u64, client_address: sockaddr_storage, client_id: u64 }

    [13] ucp_err_handler_t { cb: Option<ErrorCallback>, arg: Opaque }
    [13] ucp_ep_params_t {
        field_mask: u64, address: *const u8, err_mode: c_int, err_handler: ucp_err_handler_t, user_data: Opaque,
        flags: c_uint, sockaddr: ucs_sock_addr_t, conn_request: Opaque, name: *const c_char,
        local_sockaddr: ucs_sock_addr_t,
    }
    [22] ucp_transport_entry_t { transport_name: *const c_char, device_name: *const c_char }
    [22] ucp_transports_t { entries: *mut ucp_transport_entry_t, num_entries: c_uint, entry_size: usize }
    [13] ucp_ep_attr_t {
        field_mask: u64, name: Name, local_sockaddr: sockaddr_storage, remote_sockaddr: sockaddr_storage,
        [22] transports: ucp_transports_t, [22] user_data: Opaque,
    }
    [13] ucp_ep_evaluate_perf_param_t { field_mask: u64, message_size: usize }
    [13] ucp_ep_evaluate_perf_attr_t { field_mask: u64, estimated_time: f64 }

    [13] ucp_mem_map_params_t {
        field_mask: u64, address: Opaque, length: usize, flags: c_uint, prot: c_uint, memory_type: c_int,
        [22] exported_memh_buffer: *const c_void,
    }
    [13] ucp_mem_attr_t { field_mask: u64, address: Opaque, length: usize, mem_type: c_int }
    [13] ucp_mem_advise_params_t { field_mask: u64, address: Opaque, length: usize, advice: c_int }
    [22] ucp_rkey_compare_params_t { field_mask: u64 }
    [22] ucp_memh_pack_params_t { field_mask: u64, flags: u64 }

    [13] ucp_dt_iov_t { buffer: Opaque, length: usize }
    [13] ucp_generic_dt_ops_t {
        start_pack: Option<unsafe extern "C" fn(context: Opaque, buffer: *const c_void, count: usize) -> Opaque>,
        start_unpack: Option<unsafe extern "C" fn(context: Opaque, buffer: Opaque, count: usize) -> Opaque>,
        packed_size: Option<unsafe extern "C" fn(state: Opaque) -> usize>,
        pack: Option<unsafe extern "C" fn(state: Opaque, offset: usize, to: Opaque, room: usize) -> usize>,
        unpack: Option<unsafe extern "C" fn(state: Opaque, offset: usize, from: *const c_void, len: usize) -> Status>,
        finish: Option<unsafe extern "C" fn(state: Opaque)>,
    }
    [22] ucp_datatype_attr_t { field_mask: u64, packed_size: usize, buffer: *const c_void, count: usize }

    [13] ucp_request_param_t {
        op_attr_mask: u32, flags: u32, request: Opaque, cb: Opaque, datatype: u64, user_data: Opaque,
        reply_buffer: Opaque, memory_type: c_int, recv_info: Opaque, memh: Opaque,
        [22] remote_datatype: u64, [22] remote: *const c_void, [22] remote_count: usize,
    }
    [13] ucp_request_attr_t {
        field_mask: u64, debug_string: *mut c_char, debug_string_size: usize, status: Status, mem_type: c_int,
    }
    [13] ucp_tag_recv_info_t { sender_tag: u64, length: usize }
    [13] ucp_stream_poll_ep_t { ep: Opaque, user_data: Opaque, flags: c_uint, reserved: [u8; 16] }
    [13] ucp_am_handler_param_t { field_mask: u64, id: c_uint, flags: u32, cb: Option<AmNbxCallback>, arg: Opaque }
    [13] ucp_am_recv_param_t { recv_attr: u64, reply_ep: Opaque }
}
