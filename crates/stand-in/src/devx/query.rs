//! Firmware commands that describe the card or a QP.

use std::net::Ipv6Addr;

use shunt_model::Card;

use super::fields::{Command, Field, MODIFIER, NUMBER, OPCODE, QP_LAG_PORT, Reply, qp};
use super::{BAD_OPCODE, Firmware, Refusal, demand};
use crate::identity::is_roce_v2;
use crate::objects::Qp;
use crate::verbs::state_number;

const QUERY_CAPABILITIES: u32 = 0x100;
const QUERY_QP: u32 = 0x50b;
const QUERY_ROCE_ADDRESS: u32 = 0x760;
const QUERY_LAG: u32 = 0x842;
const QUERY_TIS: u32 = 0x915;
const UNKNOWN: Refusal = Refusal(BAD_OPCODE, "the model does not know the command");
/// Where a query's result starts in its reply.
const RESULT: usize = 0x80;
const ROCE_ADDRESS_INDEX: Field = Field(0x40, 16);
const LAG_STATE: Field = Field(0x5d, 3);
/// The physical port that carries each LAG port's traffic.
const LAG_REMAP_2: Field = Field(0x74, 4);
const LAG_REMAP_1: Field = Field(0x7c, 4);

impl Firmware<'_> {
    pub(super) fn query_card(
        &mut self,
        command: Command<'_>,
        reply: &mut Reply,
    ) -> Result<(), Refusal> {
        const GENERAL: u32 = 0;
        const ROCE: u32 = 4;
        let fields = match (command.get(OPCODE), command.get(MODIFIER) >> 1) {
            (QUERY_CAPABILITIES, GENERAL) => self.general_capabilities(),
            (QUERY_CAPABILITIES, ROCE) => vec![
                (0x06, 1, self.settings.forced_loopback.into()), // fl_rc_qp_when_roce_enabled
                (0x1e, 2, self.settings.timestamp_format.into()), // qp_ts_format
            ],
            (QUERY_CAPABILITIES, _) => Vec::new(),
            (QUERY_ROCE_ADDRESS, _) => {
                self.roce_address(command.get(ROCE_ADDRESS_INDEX) as usize)?
            }
            (QUERY_LAG, _) => {
                let active =
                    |port: u8| if port == self.settings.failed_lag_port { 3 - port } else { port };
                reply.set(LAG_STATE, self.settings.lag.into());
                reply.set(LAG_REMAP_2, active(2).into());
                reply.set(LAG_REMAP_1, active(1).into());
                Vec::new()
            }
            _ => return Err(UNKNOWN),
        };
        fields
            .into_iter()
            .for_each(|(at, width, value)| reply.set(Field(RESULT + at, width), value));
        Ok(())
    }

    pub(super) fn query_object(
        &self,
        subject: Qp,
        command: Command<'_>,
        reply: &mut Reply,
    ) -> Result<(), Refusal> {
        demand(command.get(NUMBER) == subject.number, "the command names another object")?;
        match command.get(OPCODE) {
            QUERY_TIS => reply.set(Field(RESULT + 4, 4), subject.lag_port.into()),
            QUERY_QP => {
                reply.set(qp(0, 4), state_number(self.card, subject.number).into());
                reply.set(QP_LAG_PORT, subject.lag_port.into());
            }
            _ => return Err(UNKNOWN),
        }
        Ok(())
    }

    /// Offset, width and value, with the names of rdma-core's `mlx5_ifc.h`.
    fn general_capabilities(&self) -> Vec<(usize, usize, u32)> {
        let (settings, ethernet) = (self.settings, !self.identity.is_infiniband());
        vec![
            (0x088, 8, settings.most_wqes.ilog2()),       // log_max_qp_sz
            (0x093, 1, settings.isolated_vl.into()),      // isolate_vl_tc_new
            (0x09b, 5, 16),                               // log_max_qp
            (0x0c8, 8, (settings.most_cqes + 1).ilog2()), // log_max_cq_sz
            (0x0db, 5, 16),                               // log_max_cq
            (0x14a, 6, 4),                                // log_max_ra_req_qp
            (0x152, 1, settings.lag.into()),              // rts2rts_lag_tx_port_affinity
            (0x15a, 6, 4),                                // log_max_ra_res_qp
            (0x1b6, 2, ethernet.into()),                  // port_type
            (0x1b8, 8, 1),                                // num_ports
            (0x1c3, 5, 30),                               // log_max_msg
            (0x1fc, 4, 1),                                // cqe_version
            (0x21d, 1, ethernet.into()),                  // roce
            (0x260, 1, settings.card.blueflame.into()),   // bf
            (0x26b, 5, 9),                                // log_bf_reg_size
            (0x27c, 4, if settings.lag { 2 } else { 0 }), // num_lag_ports
            (0x290, 16, settings.largest_wqe.into()),     // max_wqe_sz_sq
            (0x2b0, 16, 512),                             // max_wqe_sz_rq
            (0x4e0, 32, Card::CLOCK_KHZ as u32),          // device_frequency_khz
        ]
    }

    fn roce_address(&self, index: usize) -> Result<Vec<(usize, usize, u32)>, Refusal> {
        let address = &self.identity.address;
        demand(address.lid == 0 && index < address.gids.len(), "roce_address_index names no GID")?;
        let gid = address.gids[index];
        let bytes = |start: usize, bytes: &[u8]| -> Vec<_> {
            (start..).step_by(8).zip(bytes).map(|(at, byte)| (at, 8, u32::from(*byte))).collect()
        };
        let kind = vec![
            (0xd4, 4, Ipv6Addr::from(gid).to_ipv4_mapped().is_none().into()), // roce_l3_type
            (0xd8, 8, if is_roce_v2(index) { 2 } else { 0 }),                 // roce_version
        ];
        Ok([bytes(0, &gid), bytes(0x90, &address.mac), kind].concat())
    }
}
