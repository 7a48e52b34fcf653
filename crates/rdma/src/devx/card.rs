//! What the firmware says that a card can do.

use std::sync::Arc;

use shunt_mlx5::devx::{
    Command, GENERAL_CAPABILITIES, Opcode, ROCE_CAPABILITIES, general, input, roce,
};
use shunt_mlx5::wqe::LARGEST_QUEUE;
use shunt_verbs::devx::Firmware;

use crate::Result;

/// A device that is open for DevX, and its capabilities.
#[derive(Debug)]
pub(crate) struct Card {
    pub(super) firmware: Arc<Firmware>,
    /// The most blocks in a send queue, WQEs in a receive queue, and entries in a completion queue.
    pub(super) largest_queue: u32,
    /// In bytes.
    pub(super) largest_wqe: u32,
    pub(super) log_largest_message: u32,
    /// The size of each of a register's two BlueFlame buffers, or 0.
    pub(super) blueflame_size: u32,
    pub(super) forced_loopback: bool,
    pub(super) isolated_vl: bool,
    /// The value for `ts_format` in a queue pair's context.
    pub(super) timestamp_format: u32,
}

impl Card {
    pub(crate) fn query(firmware: Arc<Firmware>, roce_enabled: bool) -> Result<Self> {
        const FREE_RUNNING: u32 = 0;
        const DEFAULT_FORMAT: u32 = 1;
        let query = |kind| -> Result<_> {
            let command = Command::new(Opcode::QueryCapabilities, &[(input::OP_MOD, kind)])?;
            Ok(firmware.query(&command)?)
        };
        let all = query(GENERAL_CAPABILITIES)?;
        let has_roce = general::ROCE.get(&all) == 1;
        let of_roce = if has_roce { query(ROCE_CAPABILITIES)? } else { Vec::new() };
        let forced_loopback = match roce_enabled {
            true => roce::FL_RC_QP_WHEN_ROCE_ENABLED.get(&of_roce),
            false => {
                general::FL_RC_QP_WHEN_ROCE_DISABLED.get(&all)
                    | roce::FL_RC_QP_WHEN_ROCE_DISABLED.get(&of_roce)
            }
        };
        let formats = match has_roce {
            true => roce::QP_TS_FORMAT.get(&of_roce),
            false => general::SQ_TS_FORMAT.get(&all),
        };
        let log_largest = general::LOG_MAX_QP_SZ.get(&all).min(general::LOG_MAX_CQ_SZ.get(&all));
        Ok(Self {
            largest_queue: 1 << log_largest.min(LARGEST_QUEUE.ilog2()),
            largest_wqe: general::MAX_WQE_SZ_SQ.get(&all),
            log_largest_message: general::LOG_MAX_MSG.get(&all),
            blueflame_size: (general::BF.get(&all) << general::LOG_BF_REG_SIZE.get(&all)) / 2,
            forced_loopback: forced_loopback == 1,
            isolated_vl: general::ISOLATE_VL_TC_NEW.get(&all) == 1,
            // A card that has only the free-running clock rejects the "default" format.
            timestamp_format: if formats == FREE_RUNNING { FREE_RUNNING } else { DEFAULT_FORMAT },
            firmware,
        })
    }
}
