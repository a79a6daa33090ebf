//! A reliable-connected queue pair, and the work requests that it takes.

use std::ffi::c_int;
use std::mem::{self, MaybeUninit};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ucs::{Error, ErrorKind, Result, error};

use super::abi::*;
use super::ibv::{BURST, Queues, checked, made, status_text};
use super::port::{Path, Port};
pub(super) use crate::transport::Remote;

/// The inline size that is asked for. A device may grant less.
pub(super) const INLINE: usize = 128;
/// A lost packet is sent again after 4.096 us * 2^18, about a second, and seven times at most.
const ACK_TIMEOUT: u8 = 18;
/// 0.64 ms. Credits leave the receiver without a buffer only for moments.
const RNR_DELAY: u8 = 12;

#[derive(Clone, Copy)]
pub(super) enum Work {
    /// With its immediate data.
    Send(u32),
    Write(Remote),
    Read(Remote),
    Add(Remote, u64),
    CompareSwap {
        word: Remote,
        expected: u64,
        new: u64,
    },
}

/// A request's bytes on this side.
pub(super) enum Local {
    /// Copied into the send queue, so that the device need not fetch them.
    Inline([u8; INLINE], usize),
    Registered(ibv_sge),
}

impl Local {
    #[inline]
    pub fn len(&self) -> usize {
        match self {
            Self::Inline(_, len) => *len,
            Self::Registered(bytes) => bytes.length as usize,
        }
    }
}

pub(super) struct Request {
    pub id: u64,
    pub work: Work,
    pub local: Local,
    pub signalled: bool,
    /// It starts only when earlier reads and atomics have finished.
    pub fenced: bool,
}

pub(super) struct QueuePair {
    raw: NonNull<ibv_qp>,
    pub number: u32,
    /// It may take receive buffers. Relaxed: the device orders the calls, and the last handle sees the last value.
    is_receiving: AtomicBool,
    queues: Arc<Queues>,
}

// SAFETY: libibverbs' calls are thread-safe.
unsafe impl Send for QueuePair {}
// SAFETY: as above.
unsafe impl Sync for QueuePair {}

fn attributes(state: u32) -> ibv_qp_attr {
    // SAFETY: the struct holds only numbers.
    ibv_qp_attr { qp_state: state, ..unsafe { mem::zeroed() } }
}

impl QueuePair {
    /// Makes one in the state INIT.
    pub fn new(queues: &Arc<Queues>, port: &Port, depth: u32, inline: usize) -> Result<Self> {
        let mut wanted = ibv_qp_init_attr {
            qp_context: ptr::null_mut(),
            send_cq: queues.cq,
            recv_cq: queues.cq,
            srq: queues.srq,
            cap: ibv_qp_cap {
                max_send_wr: depth,
                max_recv_wr: 0,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: inline as u32,
            },
            qp_type: IBV_QPT_RC,
            sq_sig_all: 0,
        };
        let context = &queues.context;
        // SAFETY: the queues are live, and the new queue pair holds them.
        let raw = unsafe { (context.library.ibv_create_qp)(context.pd.as_ptr(), &mut wanted) };
        let raw = made(raw, "making a queue pair")?;
        // SAFETY: it has just been made.
        let number = unsafe { raw.as_ref().qp_num };
        let pair = Self { raw, number, is_receiving: false.into(), queues: queues.clone() };
        queues.context.events.forget(pair.number);
        let mut access = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
        if queues.context.limits.atomic_cap != IBV_ATOMIC_NONE {
            access |= IBV_ACCESS_REMOTE_ATOMIC;
        }
        let init = attributes(IBV_QPS_INIT);
        pair.modify(
            ibv_qp_attr { port_num: port.number, pkey_index: port.partition_index, qp_access_flags: access, ..init },
            IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
            "initialising a queue pair",
        )?;
        Ok(pair)
    }

    fn modify(&self, mut attributes: ibv_qp_attr, mask: c_int, action: &str) -> Result<()> {
        let mask = mask | IBV_QP_STATE;
        // SAFETY: the queue pair is live.
        checked(
            unsafe { (self.queues.context.library.ibv_modify_qp)(self.raw.as_ptr(), &mut attributes, mask) },
            action,
        )
    }

    /// Goes through RTR to RTS. `first` are the first packet numbers, ours and the peer's. On RoCE
    /// this waits for the peer's Ethernet address.
    pub fn connect(&self, port: &Port, to: &Path, number: u32, first: [u32; 2]) -> Result<()> {
        check_peer(to.mtu, number, first[1])?;
        let mut receive = attributes(IBV_QPS_RTR);
        receive.path_mtu = port.path.mtu.min(to.mtu).into();
        (receive.dest_qp_num, receive.rq_psn) = (number, first[1]);
        (receive.max_dest_rd_atomic, receive.min_rnr_timer) = (port.path.reads, RNR_DELAY);
        (receive.ah_attr.dlid, receive.ah_attr.port_num) = (to.lid.get(), port.number);
        receive.ah_attr.sl = port.service_level;
        if port.path.is_global != 0 || to.is_global != 0 {
            let dgid = ibv_gid { raw: to.gid };
            receive.ah_attr.is_global = 1;
            receive.ah_attr.grh = ibv_global_route {
                dgid,
                flow_label: 0,
                sgid_index: port.gid_index,
                hop_limit: 64,
                traffic_class: port.traffic_class,
            };
        }
        let mask = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        let mask = mask | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
        self.modify(receive, mask, "finding a path to the peer's port")?;
        self.is_receiving.store(true, Ordering::Relaxed);

        let mut send = attributes(IBV_QPS_RTS);
        // For RNR, 7 means no limit.
        (send.timeout, send.retry_cnt, send.rnr_retry) = (ACK_TIMEOUT, 7, 7);
        (send.sq_psn, send.max_rd_atomic) = (first[0], port.path.reads.min(to.reads));
        let mask = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN;
        let started = self.modify(send, mask | IBV_QP_MAX_QP_RD_ATOMIC, "starting a queue pair");
        // A `halt` has come between the steps, which says nothing of the peer.
        started.map_err(
            |error| if self.is_receiving.load(Ordering::Relaxed) { error } else { ErrorKind::Cancelled.into() },
        )
    }

    /// Moves to the error state, in which nothing more is sent or received, and waits for the device to say so.
    pub fn halt(&self) {
        if self.is_receiving.swap(false, Ordering::Relaxed)
            && self.modify(attributes(IBV_QPS_ERR), 0, "halting a queue pair").is_ok()
        {
            self.queues.context.events.await_drained(&*self.queues.context, self.number);
        }
    }

    /// Posts requests, with one doorbell for each burst.
    ///
    /// # Safety
    /// The device may use their registered bytes until a later completion, or until this is dropped.
    pub unsafe fn post(&self, requests: &[Request]) -> Result<()> {
        for burst in requests.chunks(BURST) {
            let mut list = [const { MaybeUninit::<(ibv_send_wr, ibv_sge)>::uninit() }; BURST];
            let mut next = ptr::null_mut();
            for (place, request) in list.iter_mut().zip(burst.iter().rev()) {
                let (entry, bytes) = place.write(request.translate());
                (entry.next, entry.sg_list) = (next, bytes);
                next = entry;
            }
            // SAFETY: the list and the inline bytes live through the call, which copies them.
            let code = unsafe { (self.queues.post_send)(self.raw.as_ptr(), next, &mut ptr::null_mut()) };
            checked(code, "posting a request")?;
        }
        Ok(())
    }
}

impl Request {
    #[inline]
    fn translate(&self) -> (ibv_send_wr, ibv_sge) {
        let (bytes, inline) = match &self.local {
            Local::Inline(bytes, len) => {
                (ibv_sge { addr: bytes.as_ptr().expose_provenance() as u64, length: *len as u32, lkey: 0 }, *len > 0)
            }
            Local::Registered(bytes) => (*bytes, false),
        };
        // SAFETY: zeros are a valid request.
        let mut entry: ibv_send_wr = unsafe { mem::zeroed() };
        // To some devices an element of length zero means 2 GiB.
        (entry.wr_id, entry.num_sge) = (self.id, (bytes.length > 0).into());
        entry.send_flags = (u32::from(inline) * IBV_SEND_INLINE)
            | (u32::from(self.signalled) * IBV_SEND_SIGNALED)
            | (u32::from(self.fenced) * IBV_SEND_FENCE);
        let rdma = |opcode, at: Remote| (opcode, at.address, Operand { rkey: at.rkey }, 0, 0);
        let atomic =
            |opcode, at: Remote, compare_add, swap| (opcode, at.address, Operand { compare_add }, swap, at.rkey);
        (entry.opcode, entry.remote_addr, entry.operand, entry.swap, entry.atomic_rkey) = match self.work {
            Work::Send(immediate) => {
                entry.imm_data = immediate.to_be();
                (IBV_WR_SEND_WITH_IMM, 0, entry.operand, 0, 0)
            }
            Work::Write(to) => rdma(IBV_WR_RDMA_WRITE, to),
            Work::Read(from) => rdma(IBV_WR_RDMA_READ, from),
            Work::Add(word, operand) => atomic(IBV_WR_ATOMIC_FETCH_AND_ADD, word, operand, 0),
            Work::CompareSwap { word, expected, new } => atomic(IBV_WR_ATOMIC_CMP_AND_SWP, word, expected, new),
        };
        (entry, bytes)
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        if !self.queues.context.is_inherited() {
            self.halt();
            // SAFETY: the queue pair is ours.
            unsafe { (self.queues.context.library.ibv_destroy_qp)(self.raw.as_ptr()) };
        }
    }
}

/// The immediate data of a receive's completion.
pub(super) fn immediate(completion: &ibv_wc) -> u32 {
    u32::from_be(completion.imm_data)
}

/// What a failed completion means.
#[cold]
pub(super) fn completion_error(completion: &ibv_wc) -> Error {
    let text = status_text(completion.status);
    match completion.status {
        IBV_WC_REM_ACCESS_ERR => {
            error!(InvalidKey, "the peer's device refused a key ({text}): its region was dropped or revoked")
        }
        IBV_WC_RETRY_EXC_ERR => error!(PeerFailed, "its queue pair does not answer ({text})"),
        _ => error!(PeerFailed, "the queue pair is in error: {text} (vendor code {:#x})", completion.vendor_err),
    }
}

/// Refuses what a driver might cut to fit. The codes of MTUs begin at one, and both numbers have 24 bits.
fn check_peer(mtu: u8, number: u32, first_packet: u32) -> Result<()> {
    if mtu == 0 || (number | first_packet) >> 24 != 0 {
        return Err(error!(Protocol, "the peer offers MTU code {mtu}, queue pair {number} and packet {first_packet}"));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peers_numbers_must_fit_their_fields() {
        assert_eq!(check_peer(1, 0xFF_FFFF, 0xFF_FFFF), Ok(()));
        for (mtu, number, first_packet) in [(0, 1, 1), (3, 1 << 24, 1), (3, 1, 1 << 24)] {
            assert_eq!(check_peer(mtu, number, first_packet).unwrap_err().kind(), ErrorKind::Protocol);
        }
    }
}
