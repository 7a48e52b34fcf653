//! Connecting a reliable queue pair to its peer.

use crate::ffi::*;
use crate::{Path, QueuePair, Result};

/// The largest payload of a packet: 256, 512, 1024, 2048 or 4096 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mtu(u32);

impl Mtu {
    /// The MTU of that many bytes, if there is one.
    pub fn from_bytes(bytes: u32) -> Option<Self> {
        (1..=5).map(Self).find(|mtu| mtu.bytes() == bytes)
    }

    pub(crate) fn from_code(code: u32) -> Self {
        Self(code.clamp(1, 5))
    }

    /// Its size.
    pub fn bytes(self) -> u32 {
        128 << self.0
    }

    /// Its number in verbs and in firmware commands.
    pub fn code(self) -> u32 {
        self.0
    }
}

/// What one end of a reliable connection must know.
#[derive(Clone, Copy, Debug)]
pub struct Peering {
    /// The path to the peer.
    pub path: Path,
    /// The same at both ends.
    pub mtu: Mtu,
    /// The peer's queue pair.
    pub remote_queue: u32,
    /// The first packet sequence number (PSN) that this end sends.
    pub send_psn: u32,
    /// The first that the peer sends.
    pub receive_psn: u32,
    /// The most RDMA READs under way, the same at both ends.
    pub reads: u8,
}

impl Peering {
    /// A packet is sent again after 4.096 µs × 2 to this power: 67 ms.
    pub const ACK_TIMEOUT: u8 = 14;
    /// How often a packet is sent again. For a receiver that is not ready, it means for ever.
    pub const RETRIES: u8 = 7;
    /// InfiniBand's code for 0.64 ms, which a sender waits when the receiver is not ready.
    pub const RNR_TIMER: u8 = 12;
}

impl QueuePair {
    /// Takes a reliable queue pair from reset, through INIT and RTR, to RTS. The peer may then
    /// read and write the regions of its domain that allow it.
    pub fn connect(&self, peering: &Peering) -> Result<()> {
        let all = ibv_qp_attr {
            port_num: peering.path.port,
            qp_access_flags: IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
            ah_attr: peering.path.attributes(),
            path_mtu: peering.mtu.code(),
            dest_qp_num: peering.remote_queue,
            rq_psn: peering.receive_psn,
            max_dest_rd_atomic: peering.reads,
            min_rnr_timer: Peering::RNR_TIMER,
            sq_psn: peering.send_psn,
            max_rd_atomic: peering.reads,
            timeout: Peering::ACK_TIMEOUT,
            retry_cnt: Peering::RETRIES,
            rnr_retry: Peering::RETRIES,
            ..Default::default()
        };
        let init = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
        let peer = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN;
        let receiving = peer | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
        let retries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        let sending = retries | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC;
        for (action, qp_state, fields) in [
            ("bind a queue pair to its port (INIT)", IBV_QPS_INIT, init),
            ("connect a queue pair to its peer (RTR)", IBV_QPS_RTR, receiving),
            ("make a queue pair ready to send (RTS)", IBV_QPS_RTS, sending),
        ] {
            self.modify(action, ibv_qp_attr { qp_state, ..all }, IBV_QP_STATE | fields)?;
        }
        Ok(())
    }
}
