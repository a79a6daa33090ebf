//! The numbers and layouts of libibverbs, under their C names. `tests/verbs/layout.rs` checks them against `verbs.h`.
//!
//! Enums are plain numbers, since a newer library may give one that is not listed.
#![allow(non_camel_case_types, dead_code, reason = "these are C's names, and a layout needs all its fields")]

use std::ffi::{c_char, c_int, c_void};

macro_rules! constants {
    ($($type:ty: $($name:ident = $value:expr),+;)+) => {
        $($(pub const $name: $type = $value;)+)+

        #[cfg(test)]
        pub const CONSTANTS: &[(&str, i64)] = &[$($((stringify!($name), $name as i64),)+)+];
    };
}

/// A C struct's name, its size unless only its beginning is declared, and each field's C name, offset and size.
#[cfg(test)]
pub type Layout = (&'static str, Option<usize>, &'static [(&'static str, usize, usize)]);

/// Declares structs. One that ends in `..` is only read through the library's pointers, and so needs no later fields.
/// `as` gives a member of a union its C name. A field that begins with `_` only takes up room.
macro_rules! structs {
    ($($name:ident { $($field:ident $(as $c_name:literal)?: $type:ty),* $(; $more:tt)? })+) => {
        $(
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub struct $name {
                $(pub $field: $type,)*
            }
        )+

        #[cfg(test)]
        pub const STRUCTS: &[Layout] = &[$((
            stringify!($name),
            if stringify!($($more)?).is_empty() { Some(size_of::<$name>()) } else { None },
            &[$(([$($c_name,)? stringify!($field)][0], std::mem::offset_of!($name, $field), size_of::<$type>()),)*],
        ),)+];
    };
}

constants! {
    c_int: IBV_TRANSPORT_IB = 0;
    c_int: IBV_ACCESS_LOCAL_WRITE = 1, IBV_ACCESS_REMOTE_WRITE = 2, IBV_ACCESS_REMOTE_READ = 4,
        IBV_ACCESS_REMOTE_ATOMIC = 8, IBV_ACCESS_ON_DEMAND = 1 << 6;
    u64: IBV_ODP_SUPPORT = 1, IBV_ODP_SUPPORT_IMPLICIT = 2;
    u32: IBV_ODP_SUPPORT_SEND = 1, IBV_ODP_SUPPORT_WRITE = 4, IBV_ODP_SUPPORT_READ = 8;
    c_int: IBV_QP_STATE = 1, IBV_QP_ACCESS_FLAGS = 1 << 3, IBV_QP_PKEY_INDEX = 1 << 4, IBV_QP_PORT = 1 << 5,
        IBV_QP_AV = 1 << 7, IBV_QP_PATH_MTU = 1 << 8, IBV_QP_TIMEOUT = 1 << 9, IBV_QP_RETRY_CNT = 1 << 10,
        IBV_QP_RNR_RETRY = 1 << 11, IBV_QP_RQ_PSN = 1 << 12, IBV_QP_MAX_QP_RD_ATOMIC = 1 << 13,
        IBV_QP_MIN_RNR_TIMER = 1 << 15, IBV_QP_SQ_PSN = 1 << 16, IBV_QP_MAX_DEST_RD_ATOMIC = 1 << 17,
        IBV_QP_DEST_QPN = 1 << 20;
    u32: IBV_ATOMIC_NONE = 0, IBV_ATOMIC_HCA = 1, IBV_ATOMIC_GLOB = 2;
    u32: IBV_PORT_INIT = 2, IBV_PORT_ARMED = 3, IBV_PORT_ACTIVE = 4;
    u8: IBV_QPF_GRH_REQUIRED = 1, IBV_LINK_LAYER_ETHERNET = 2;
    u32: IBV_GID_TYPE_IB = 0, IBV_GID_TYPE_ROCE_V2 = 2;
    u32: IBV_QPT_RC = 2, IBV_QPS_INIT = 1, IBV_QPS_RTR = 2, IBV_QPS_RTS = 3, IBV_QPS_ERR = 6;
    u32: IBV_WR_RDMA_WRITE = 0, IBV_WR_SEND_WITH_IMM = 3, IBV_WR_RDMA_READ = 4, IBV_WR_ATOMIC_CMP_AND_SWP = 5,
        IBV_WR_ATOMIC_FETCH_AND_ADD = 6;
    u32: IBV_SEND_FENCE = 1, IBV_SEND_SIGNALED = 2, IBV_SEND_INLINE = 8;
    u32: IBV_WC_SUCCESS = 0, IBV_WC_WR_FLUSH_ERR = 5, IBV_WC_REM_ACCESS_ERR = 10, IBV_WC_RETRY_EXC_ERR = 12;
    u32: IBV_EVENT_CQ_ERR = 0, IBV_EVENT_QP_FATAL = 1, IBV_EVENT_QP_REQ_ERR = 2, IBV_EVENT_QP_ACCESS_ERR = 3,
        IBV_EVENT_DEVICE_FATAL = 8, IBV_EVENT_PORT_ACTIVE = 9, IBV_EVENT_PORT_ERR = 10, IBV_EVENT_LID_CHANGE = 11,
        IBV_EVENT_PKEY_CHANGE = 12, IBV_EVENT_SRQ_ERR = 14, IBV_EVENT_QP_LAST_WQE_REACHED = 16,
        IBV_EVENT_GID_CHANGE = 18;
}

/// A C union with 64-bit members, which are what aligns it.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub struct ibv_gid {
    pub raw: [u8; 16],
}

type Unused = *const c_void;
pub type PollCq = unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int;
pub type NotifyCq = unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int;
pub type PostReceive = unsafe extern "C" fn(*mut ibv_srq, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int;
pub type PostSend = unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int;
pub type QueryDevice = unsafe extern "C" fn(*mut ibv_context, *const c_void, *mut ibv_device_attr_ex, usize) -> c_int;

/// A context whose `abi_compat` is all ones ends a `verbs_context`, which grows at its beginning. These are how many
/// words before the context lie that struct's size and its [`QueryDevice`].
pub const WORDS_TO_SIZE: usize = 1;
pub const WORDS_TO_QUERY_DEVICE: usize = 13;

structs! {
    ibv_device { _ops: [Unused; 2], node_type: c_int, transport_type: c_int; .. }
    ibv_context_ops {
        _before: [Unused; 11], poll_cq: Option<PollCq>, req_notify_cq: Option<NotifyCq>, _between: [Unused; 7],
        post_srq_recv: Option<PostReceive>, _queue_pairs: [Unused; 4], post_send: Option<PostSend>,
        _after: [Unused; 6]
    }
    ibv_context {
        device: *mut ibv_device, ops: ibv_context_ops, cmd_fd: c_int, async_fd: c_int, num_comp_vectors: c_int,
        mutex: libc::pthread_mutex_t, abi_compat: usize
    }
    ibv_pd { context: *mut ibv_context; .. }
    ibv_cq { context: *mut ibv_context; .. }
    ibv_srq { context: *mut ibv_context; .. }
    ibv_comp_channel { context: *mut ibv_context, fd: c_int; .. }
    ibv_qp { context: *mut ibv_context, _owners: [Unused; 5], handle: u32, qp_num: u32; .. }
    ibv_mr { _owners: [Unused; 2], addr: *mut c_void, length: usize, handle: u32, lkey: u32, rkey: u32 }
    ibv_device_attr {
        fw_ver: [c_char; 64], _guids: [u64; 2], max_mr_size: u64, page_size_cap: u64, _vendor: [u32; 3],
        max_qp: c_int, max_qp_wr: c_int, _elements: [c_int; 4], max_cqe: c_int, max_mr: c_int, max_pd: c_int,
        max_qp_rd_atom: c_int, _reads: [c_int; 2], max_qp_init_rd_atom: c_int, max_ee_init_rd_atom: c_int,
        atomic_cap: u32, _datagrams: [c_int; 11], max_srq: c_int, max_srq_wr: c_int, max_srq_sge: c_int,
        max_pkeys: u16, local_ca_ack_delay: u8, phys_port_cnt: u8
    }
    ibv_odp_caps { general_caps: u64, rc_odp_caps as "per_transport_caps.rc_odp_caps": u32, _others: [u32; 2] }
    ibv_device_attr_ex { orig_attr: ibv_device_attr, comp_mask: u32, odp_caps: ibv_odp_caps; .. }
    ibv_port_attr {
        state: u32, max_mtu: u32, active_mtu: u32, gid_tbl_len: c_int, port_cap_flags: u32, max_msg_sz: u32,
        _counters: [u32; 2], pkey_tbl_len: u16, lid: u16, sm_lid: u16, _subnet: [u8; 5], active_width: u8,
        active_speed: u8, phys_state: u8, link_layer: u8, flags: u8, port_cap_flags2: u16
    }
    ibv_gid_entry { gid: ibv_gid, gid_index: u32, port_num: u32, gid_type: u32, ndev_ifindex: u32 }
    ibv_async_event { qp as "element.qp": *mut ibv_qp, event_type: u32 }
    ibv_wc {
        wr_id: u64, status: u32, opcode: u32, vendor_err: u32, byte_len: u32, imm_data: u32, qp_num: u32,
        src_qp: u32, wc_flags: u32, pkey_index: u16, slid: u16, sl: u8, dlid_path_bits: u8
    }
    ibv_sge { addr: u64, length: u32, lkey: u32 }
    ibv_recv_wr { wr_id: u64, next: *mut ibv_recv_wr, sg_list: *mut ibv_sge, num_sge: c_int }
    ibv_send_wr {
        wr_id: u64, next: *mut ibv_send_wr, sg_list: *mut ibv_sge, num_sge: c_int, opcode: u32, send_flags: u32,
        imm_data: u32, remote_addr as "wr.rdma.remote_addr": u64, operand as "wr.atomic.compare_add": Operand,
        swap as "wr.atomic.swap": u64, atomic_rkey as "wr.atomic.rkey": u32, _other_kinds: [u64; 7]
    }
    ibv_srq_attr { max_wr: u32, max_sge: u32, srq_limit: u32 }
    ibv_srq_init_attr { srq_context: *mut c_void, attr: ibv_srq_attr }
    ibv_qp_cap { max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32, max_inline_data: u32 }
    ibv_qp_init_attr {
        qp_context: *mut c_void, send_cq: *mut ibv_cq, recv_cq: *mut ibv_cq, srq: *mut ibv_srq, cap: ibv_qp_cap,
        qp_type: u32, sq_sig_all: c_int
    }
    ibv_global_route { dgid: ibv_gid, flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8 }
    ibv_ah_attr {
        grh: ibv_global_route, dlid: u16, sl: u8, src_path_bits: u8, static_rate: u8, is_global: u8, port_num: u8
    }
    ibv_qp_attr {
        qp_state: u32, cur_qp_state: u32, path_mtu: u32, path_mig_state: u32, qkey: u32, rq_psn: u32, sq_psn: u32,
        dest_qp_num: u32, qp_access_flags: c_int, cap: ibv_qp_cap, ah_attr: ibv_ah_attr, alt_ah_attr: ibv_ah_attr,
        pkey_index: u16, alt_pkey_index: u16, en_sqd_async_notify: u8, sq_draining: u8, max_rd_atomic: u8,
        max_dest_rd_atomic: u8, min_rnr_timer: u8, port_num: u8, timeout: u8, retry_cnt: u8, rnr_retry: u8,
        alt_port_num: u8, alt_timeout: u8, rate_limit: u32
    }
}

/// What follows a request's remote address: the key of a read or write, or an atomic's first operand.
#[derive(Clone, Copy)]
#[repr(C)]
pub union Operand {
    pub rkey: u32,
    pub compare_add: u64,
}
