//! Firmware commands that change a QP.

use shunt_model::{Access, Connection, QpState, Route};

use super::fields::{
    Command, Field, MIGRATED, MIGRATION, NUMBER, OPCODE, QP_LAG_PORT, QUEUE_COMMAND_LEN, qp,
};
use super::{BAD_INPUT_LENGTH, BAD_OPCODE, BAD_STATE, Firmware, Refusal, demand};
use crate::identity::is_roce_v2;
use crate::objects::Qp;

const RESET_TO_INIT: u32 = 0x502;
const INIT_TO_RTR: u32 = 0x503;
const RTR_TO_RTS: u32 = 0x504;
const RTS_TO_RTS: u32 = 0x505;
const TO_ERROR: u32 = 0x507;
const TO_RESET: u32 = 0x50a;
const MODIFY_TIS: u32 = 0x913;

const fn path(offset: usize, width: usize) -> Field {
    qp(0xc0 + offset, width)
}

const TIS_LAG_PORT: Field = Field(0x104, 4);
const MTU: Field = qp(0x40, 3);
const LOG_LARGEST_MESSAGE: Field = qp(0x43, 5);
const REMOTE_QP: Field = qp(0xa8, 24);
const RETRIES: Field = qp(0x38d, 3);
const RNR_RETRIES: Field = qp(0x390, 3);
const SEND_PSN: Field = qp(0x3c8, 24);
const REMOTE_READ: Field = qp(0x490, 1);
const REMOTE_WRITE: Field = qp(0x491, 1);
const RNR_TIMER: Field = qp(0x4a3, 5);
const RECEIVE_PSN: Field = qp(0x4a8, 24);
const FORCED_LOOPBACK: Field = path(0, 1);
const LID: Field = path(0x30, 16);
const TIMEOUT: Field = path(0x40, 5);
const SOURCE_INDEX: Field = path(0x48, 8);
const GID: Field = path(0x80, 0);
const UDP_SOURCE_PORT: Field = path(0x110, 16);
const PORT: Field = path(0x128, 8);
const MAC: Field = path(0x130, 0);

impl Firmware<'_> {
    pub(super) fn modify_object(
        &mut self,
        handle: u32,
        qp: Qp,
        command: Command<'_>,
    ) -> Result<(), Refusal> {
        demand(command.get(NUMBER) == qp.number, "the command names another object")?;
        let mut connection = *self.card.connection(qp.number)?;
        let (from, to) = match command.get(OPCODE) {
            MODIFY_TIS => return self.set_lag_port(handle, command.get(TIS_LAG_PORT)),
            RTS_TO_RTS => return self.set_lag_port(handle, command.get(QP_LAG_PORT)),
            TO_ERROR => return Ok(self.card.modify_qp(qp.number, QpState::Error)?),
            TO_RESET => return Ok(self.card.modify_qp(qp.number, QpState::Reset)?),
            RESET_TO_INIT..=RTR_TO_RTS if command.0.len() < QUEUE_COMMAND_LEN => {
                return Err(Refusal(BAD_INPUT_LENGTH, "the command is shorter than 272 bytes"));
            }
            RESET_TO_INIT => {
                demand(command.get(PORT) == 1, "vhca_port_num names no port")?;
                demand(command.get(MIGRATION) == MIGRATED, "pm_state is not migrated")?;
                connection.access = remote_access(command);
                (QpState::Reset, QpState::Init)
            }
            INIT_TO_RTR => {
                self.read_peer(command, &mut connection)?;
                (QpState::Init, QpState::ReadyToReceive)
            }
            RTR_TO_RTS => {
                connection.send_psn = command.get(SEND_PSN);
                connection.timeout = command.get(TIMEOUT) as u8;
                connection.retries = command.get(RETRIES) as u8;
                connection.rnr_retries = command.get(RNR_RETRIES) as u8;
                (QpState::ReadyToReceive, QpState::ReadyToSend)
            }
            _ => return Err(Refusal(BAD_OPCODE, "the model does not know the command")),
        };
        if self.card.qp_state(qp.number) != Some(from) {
            return Err(Refusal(BAD_STATE, "the QP is in the wrong state"));
        }
        self.card.modify_qp(qp.number, to)?;
        *self.card.connection(qp.number)? = connection;
        Ok(())
    }

    /// Takes from INIT2RTR what a QP needs to receive.
    fn read_peer(&self, command: Command<'_>, connection: &mut Connection) -> Result<(), Refusal> {
        demand(command.get(PORT) == 1, "vhca_port_num names no port")?;
        demand((1..=5).contains(&command.get(MTU)), "mtu is not from 1 to 5")?;
        let log_message = command.get(LOG_LARGEST_MESSAGE);
        demand((1..=30).contains(&log_message), "log_msg_max is not from 1 to 30")?;
        connection.access.0 |= remote_access(command).0;
        connection.route = self.devx_route(command)?;
        connection.mtu = 128 << command.get(MTU);
        connection.remote_qp = command.get(REMOTE_QP);
        connection.receive_psn = command.get(RECEIVE_PSN);
        connection.rnr_timer = command.get(RNR_TIMER) as u8;
        Ok(())
    }

    fn devx_route(&self, command: Command<'_>) -> Result<Route, Refusal> {
        if command.get(FORCED_LOOPBACK) == 1 {
            let allowed = self.identity.is_infiniband() || self.settings.forced_loopback;
            return demand(allowed, "the card cannot force loopback").map(|()| Route::Loopback);
        }
        if self.identity.is_infiniband() {
            return demand(command.get(LID) != 0, "rlid is 0")
                .map(|()| Route::Lid(command.get(LID) as u16));
        }
        let source = command.get(SOURCE_INDEX) as usize;
        demand(source < self.identity.address.gids.len(), "src_addr_index names no GID")?;
        let has_port = !is_roce_v2(source) || command.get(UDP_SOURCE_PORT) >= 0xc000;
        demand(has_port, "udp_sport is below 0xc000")?;
        Ok(Route::Roce { gid: command.bytes(GID), mac: command.bytes(MAC) })
    }

    fn set_lag_port(&mut self, handle: u32, port: u32) -> Result<(), Refusal> {
        demand(self.settings.lag && matches!(port, 1 | 2), "the card has no such LAG port")?;
        self.objects.qp(handle).into_iter().for_each(|qp| qp.lag_port = port as u8);
        Ok(())
    }
}

fn remote_access(command: Command<'_>) -> Access {
    Access(
        command.get(REMOTE_READ) * Access::REMOTE_READ.0
            + command.get(REMOTE_WRITE) * Access::REMOTE_WRITE.0,
    )
}
