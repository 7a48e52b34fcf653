//! Modifying and querying a QP, with the kernel's rules on which attributes each transition takes.

use shunt_device::Pacing;
use shunt_model::{Access, Card, Connection, Error, Halves, QpKind, QpState, Route};
use shunt_sys::{Errno, Result};

use super::device::HIGHEST_RATE;
use super::{CORE_OUT, DRIVER_IN, core_input};
use crate::abi::{Destination, DriverModifyQp, ModifyQp, QpAttributes};
use crate::context::Context;
use crate::request::Request;

// Bits of `ibv_qp_attr_mask`.
const STATE: u32 = 1;
const CURRENT_STATE: u32 = 1 << 1;
const ACCESS: u32 = 1 << 3;
const PKEY: u32 = 1 << 4;
const PORT: u32 = 1 << 5;
const Q_KEY: u32 = 1 << 6;
const PATH: u32 = 1 << 7;
const MTU: u32 = 1 << 8;
const TIMEOUT: u32 = 1 << 9;
const RETRIES: u32 = 1 << 10;
const RNR_RETRIES: u32 = 1 << 11;
const RECEIVE_PSN: u32 = 1 << 12;
const READS_STARTED: u32 = 1 << 13;
const RNR_TIMER: u32 = 1 << 15;
const SEND_PSN: u32 = 1 << 16;
const READS_SERVED: u32 = 1 << 17;
const REMOTE_QP: u32 = 1 << 20;
const RATE_LIMIT: u32 = 1 << 25;

/// States by their numbers, which verbs and the firmware share.
const STATES: [(u8, QpState); 5] = [
    (0, QpState::Reset),
    (1, QpState::Init),
    (2, QpState::ReadyToReceive),
    (3, QpState::ReadyToSend),
    (6, QpState::Error),
];

pub(crate) fn state_number(card: &Card, qp: u32) -> u8 {
    let state = card.qp_state(qp);
    STATES.iter().find(|(_, named)| Some(*named) == state).map_or(0, |(number, _)| *number)
}

/// The attributes that a transition demands, and those that it also allows.
fn attributes(kind: QpKind, from: QpState, to: QpState) -> (u32, u32) {
    use QpKind::{Datagram, Ipoib, RawPacket, Reliable};
    use QpState::{Init, ReadyToReceive, ReadyToSend, Reset};
    match (kind, from, to) {
        (RawPacket, Reset, Init) => (PORT, 0),
        (RawPacket, _, ReadyToSend) => (0, RATE_LIMIT),
        (Ipoib { .. }, ..) => (0, CURRENT_STATE),
        (Datagram, Reset, Init) => (PKEY | PORT | Q_KEY, 0),
        (Datagram, _, Init) => (0, PKEY | PORT | Q_KEY),
        (Datagram, _, ReadyToReceive) => (0, PKEY | Q_KEY),
        (Datagram, ReadyToReceive, ReadyToSend) => (SEND_PSN, CURRENT_STATE | Q_KEY),
        (Datagram, _, ReadyToSend) => (0, CURRENT_STATE | Q_KEY),
        (Reliable { .. }, Reset, Init) => (PKEY | PORT | ACCESS, 0),
        (Reliable { .. }, _, Init) => (0, PKEY | PORT | ACCESS),
        (Reliable { .. }, _, ReadyToReceive) => {
            (PATH | MTU | REMOTE_QP | RECEIVE_PSN | READS_SERVED | RNR_TIMER, ACCESS | PKEY)
        }
        (Reliable { .. }, ReadyToReceive, ReadyToSend) => (
            TIMEOUT | RETRIES | RNR_RETRIES | SEND_PSN | READS_STARTED,
            CURRENT_STATE | ACCESS | RNR_TIMER,
        ),
        (Reliable { .. }, _, ReadyToSend) => (0, CURRENT_STATE | ACCESS | RNR_TIMER),
        _ => (0, 0),
    }
}

impl Context {
    pub(super) fn modify_qp(&mut self, request: &mut Request) -> Result<()> {
        let asked: ModifyQp = core_input(request);
        let has = |attribute| asked.mask & attribute != 0;
        let qp = *self.objects.qp(asked.handle)?;
        let from = self.card.qp_state(qp.number).ok_or(Errno::INVAL)?;
        let named =
            STATES.iter().find(|(number, _)| *number == asked.state).map(|(_, state)| *state);
        let to = if has(STATE) { named.ok_or(Errno::INVAL)? } else { from };
        let (demanded, allowed) = attributes(qp.kind, from, to);
        if asked.mask & !(STATE | allowed) != demanded
            || has(PORT) && asked.port != 1
            || has(PKEY) && asked.pkey_index > 1
            || has(MTU) && !(1..=5).contains(&asked.mtu)
            || has(RATE_LIMIT) && asked.rate_limit > HIGHEST_RATE
        {
            return Err(Errno::INVAL);
        }
        if has(RATE_LIMIT) && !self.settings.card.pacing {
            return Err(Errno::OPNOTSUPP);
        }
        // The kernel names the state that it believes each half of a raw QP to be leaving.
        let is_half_failed =
            matches!(self.card.failed_halves(qp.number), Some(Halves::SEND | Halves::RECEIVE));
        if is_half_failed && !qp.was_queried {
            return Err(Errno::INVAL);
        }
        self.objects.qp(asked.handle)?.was_queried = false;
        let route = has(PATH).then(|| self.route(&asked.destination)).transpose()?;

        self.card.modify_qp(qp.number, to).map_err(Error::errno)?;
        let connection = self.card.connection(qp.number).map_err(Error::errno)?;
        connection.route = route.unwrap_or(connection.route);
        copy_attributes(&asked, connection);
        if has(RATE_LIMIT) {
            let DriverModifyQp { burst, typical_packet, .. } = request.input(DRIVER_IN);
            self.pacing = Pacing { kilobits_per_second: asked.rate_limit, burst, typical_packet };
            self.card.set_rate_limit(qp.number, Some(self.pacing)).map_err(Error::errno)?;
        }
        if self.settings.lag && (from, to) == (QpState::Reset, QpState::Init) {
            self.last_lag_port = 3 - self.last_lag_port;
            self.objects.qp(asked.handle)?.lag_port = self.last_lag_port;
        }
        request.output(CORE_OUT, &[0_u32, 8]);
        Ok(())
    }

    pub(super) fn query_qp(&mut self, request: &mut Request) -> Result<()> {
        let qp = self.objects.qp(core_input(request))?;
        // `sqrq_state_to_qp_state` has no name for this pair of states.
        if self.card.failed_halves(qp.number) == Some(Halves::RECEIVE) {
            self.kernel_warnings += 1;
            self.complaints.push(
                "the kernel warns: a raw QP was queried with only its receive queue failed".into(),
            );
            return Err(Errno::INVAL);
        }
        qp.was_queried = true;
        let qp = *qp;
        let state = state_number(&self.card, qp.number);
        let connection = *self.card.connection(qp.number).map_err(Error::errno)?;
        let destination = match connection.route {
            Route::Loopback => Destination::default(),
            Route::Lid(lid) => Destination { lid, port: 1, ..Destination::default() },
            Route::Roce { gid, .. } => {
                Destination { gid, is_global: 1, port: 1, ..Default::default() }
            }
        };
        let attributes = QpAttributes {
            destination,
            limits: qp.limits,
            q_key: connection.q_key,
            receive_psn: connection.receive_psn,
            send_psn: connection.send_psn,
            remote_qp: connection.remote_qp,
            access: connection.access.0,
            state,
            current_state: state,
            mtu: (connection.mtu / 128).checked_ilog2().unwrap_or(0) as u8,
            rnr_timer: connection.rnr_timer,
            port: 1,
            timeout: connection.timeout,
            retries: connection.retries,
            rnr_retries: connection.rnr_retries,
            ..QpAttributes::default()
        };
        request.output(CORE_OUT, &attributes);
        Ok(())
    }

    fn route(&mut self, to: &Destination) -> Result<Route> {
        match self.identity.is_infiniband() {
            _ if to.port != 1 => Err(Errno::INVAL),
            true => Ok(Route::Lid(to.lid)),
            false if to.is_global == 0 => Err(Errno::INVAL),
            false => Ok(Route::Roce { gid: to.gid, mac: self.resolve(&to.gid, to.source_index)? }),
        }
    }
}

fn copy_attributes(asked: &ModifyQp, to: &mut Connection) {
    const LOW_24_BITS: u32 = 0xff_ffff;
    for attribute in (0..32).map(|bit| asked.mask & 1 << bit) {
        match attribute {
            ACCESS => to.access = Access(asked.access),
            Q_KEY => to.q_key = asked.q_key,
            MTU => to.mtu = 128 << asked.mtu,
            TIMEOUT => to.timeout = asked.timeout,
            RETRIES => to.retries = asked.retries,
            RNR_RETRIES => to.rnr_retries = asked.rnr_retries,
            RNR_TIMER => to.rnr_timer = asked.rnr_timer,
            RECEIVE_PSN => to.receive_psn = asked.receive_psn & LOW_24_BITS,
            SEND_PSN => to.send_psn = asked.send_psn & LOW_24_BITS,
            REMOTE_QP => to.remote_qp = asked.remote_qp & LOW_24_BITS,
            _ => {}
        }
    }
}
