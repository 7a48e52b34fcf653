//! RST2INIT, INIT2RTR and RTR2RTS.

use shunt_mlx5::devx::{Command, MIGRATED, Opcode, input, path, qp};
use shunt_verbs::{AddressHandle, GlobalPath, Peering};

use super::Queues;
use crate::{Adapter, Fabric, Result};

/// RoCE v2's UDP source ports start here. The low bits are entropy for the switches' ECMP hash.
const FIRST_UDP_PORT: u32 = 0xc000;

/// The details of a path that DevX must give the firmware. With verbs, the kernel supplies them.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Route {
    /// Back into the card, without reaching the port.
    ForcedLoopback,
    InfiniBand,
    Roce {
        next_hop: [u8; 6],
        over_udp: bool,
    },
}

impl Route {
    pub(crate) fn new(
        adapter: &Adapter,
        peering: &Peering,
        next_hop: Option<[u8; 6]>,
    ) -> Result<Self> {
        if adapter.fabric() == Fabric::InfiniBand {
            return Ok(Self::InfiniBand);
        }
        let find = || AddressHandle::next_hop(&adapter.domain, &peering.path);
        let next_hop = next_hop.map_or_else(find, Ok)?;
        Ok(Self::Roce { next_hop, over_udp: adapter.fabric() == Fabric::RoceV2 })
    }
}

impl Queues {
    pub(crate) fn connect(&self, peering: &Peering, route: Route) -> Result<()> {
        let command = |opcode, fields: &[_]| -> Result<_> {
            let mut command = Command::new(opcode, fields)?;
            command.set(input::QPN, self.number())?;
            command.set(path::VHCA_PORT_NUM, peering.path.port)?;
            Ok(command)
        };
        let log_reads = peering.reads.max(1).ilog2();
        let init = [(qp::PM_STATE, MIGRATED), (qp::RRE, 1), (qp::RWE, 1)];
        let receiving = [
            (qp::MTU, peering.mtu.code()),
            (qp::LOG_MSG_MAX, self.log_largest_message),
            (qp::REMOTE_QPN, peering.remote_queue),
            (qp::NEXT_RCV_PSN, peering.receive_psn),
            (qp::LOG_RRA_MAX, log_reads),
            (qp::MIN_RNR_NAK, Peering::RNR_TIMER.into()),
        ];
        let sending = [
            (qp::NEXT_SEND_PSN, peering.send_psn),
            (qp::LOG_SRA_MAX, log_reads),
            (qp::RETRY_COUNT, Peering::RETRIES.into()),
            (qp::RNR_RETRY, Peering::RETRIES.into()),
            (path::ACK_TIMEOUT, Peering::ACK_TIMEOUT.into()),
        ];
        let mut receiving = command(Opcode::InitToReceiving, &receiving)?;
        self.address(&mut receiving, peering, route)?;
        self.pair.modify(&command(Opcode::ResetToInit, &init)?)?;
        self.pair.modify(&receiving)?;
        Ok(self.pair.modify(&command(Opcode::ReceivingToSending, &sending)?)?)
    }

    fn address(&self, command: &mut Command, peering: &Peering, route: Route) -> Result<()> {
        match route {
            Route::ForcedLoopback => return Ok(command.set(path::FL, true)?),
            Route::InfiniBand => {
                command.set(path::RLID, peering.path.lid)?;
                command.set(path::GRH, peering.path.global.is_some())?;
            }
            Route::Roce { next_hop: [a, b, c, d, e, f], over_udp } => {
                command.set(path::RMAC, u64::from_be_bytes([0, 0, a, b, c, d, e, f]))?;
                if over_udp {
                    let port = (self.number() ^ peering.remote_queue) as u16;
                    command.set(path::UDP_SPORT, FIRST_UDP_PORT | u32::from(port))?;
                }
            }
        }
        if let Some(GlobalPath { gid, source_index }) = peering.path.global {
            command.set(path::RGID_RIP, gid.to_bits())?;
            command.set(path::SRC_ADDR_INDEX, source_index)?;
            command.set(path::HOP_LIMIT, GlobalPath::HOP_LIMIT)?;
        }
        Ok(())
    }
}
