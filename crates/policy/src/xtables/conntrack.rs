//! The `conntrack` match (`linux/netfilter/xt_conntrack.h`).

use super::Extension;
use super::matches::{option, port_range};
use crate::rules::End::{Destination, Source};
use crate::rules::{ESTABLISHED, Field, INVALID, NEW, RELATED, Test, UNTRACKED};

const STATE: u16 = 1 << 0;
const PROTOCOL: u16 = 1 << 1;
const FIRST_ADDRESS: u16 = 1 << 2;
const STATUS: u16 = 1 << 6;
const EXPIRES: u16 = 1 << 7;
const FIRST_PORT: u16 = 1 << 8;
const DIRECTION: u16 = 1 << 12;

const STATE_UNTRACKED: u32 = 0x100;
const IPS_SRC_AND_DST_NAT: u32 = 0x30;

impl Extension<'_> {
    pub(super) fn conntrack(&self) -> Option<Test> {
        let info = self.info;
        let (given, inverted) = (info.u16(146)?, info.u16(148)?);
        let flagged = |flag: u16, test| {
            option((given & flag != 0).into(), (inverted & flag != 0).into(), test)
        };
        let (states, status): (u32, u32) = match self.revision {
            1 => (info.u8(150)?.into(), info.u8(151)?.into()),
            _ => (info.u16(150)?.into(), info.u16(152)?.into()),
        };
        let untracked = if states & STATE_UNTRACKED != 0 { UNTRACKED } else { 0 };
        let plain = states & (INVALID | ESTABLISHED | RELATED | NEW) | untracked;
        let mut state = Test::has_any(Field::ConnectionState, plain);
        // The states SNAT and DNAT are the status bits, two places higher.
        let translations = states >> 2 & IPS_SRC_AND_DST_NAT;
        if translations != 0 {
            state = Test::any([state, Test::has_any(Field::ConnectionStatus, translations)]);
        }

        let mut details = vec![
            flagged(PROTOCOL, Test::equals(Field::Protocol, &[info.u16(136)? as u8])),
            flagged(STATUS, Test::has_any(Field::ConnectionStatus, status)),
            flagged(EXPIRES, self.unknown()),
            flagged(DIRECTION, Test::equals(Field::ConnectionDirection, &[0])),
        ];
        let parts = [(false, Source), (false, Destination), (true, Source), (true, Destination)];
        for (index, (of_reply, end)) in parts.into_iter().enumerate() {
            let len = self.family.address_len();
            let (address, mask) = (info.bytes(32 * index, len)?, info.bytes(32 * index + 16, len)?);
            let test = Test::masked(Field::TupleAddress { of_reply, end }, mask, address);
            details.push(flagged(FIRST_ADDRESS << index, test));

            let port = info.u16(138 + 2 * index)?;
            let (low, high) = match self.revision {
                3 => (port, info.u16(154 + 2 * index)?),
                _ => (u16::from_be(port), u16::from_be(port)),
            };
            let test = port_range(Field::TuplePort { of_reply, end }, low, high);
            details.push(flagged(FIRST_PORT << index, test));
        }

        // Without an entry only the state counts, and the match fails if none is given.
        let has_no_entry = Test::has_any(Field::ConnectionState, INVALID | UNTRACKED);
        Some(match (given & STATE != 0, Test::all(details)) {
            (true, Test::Always(true)) => flagged(STATE, state),
            (true, details) => {
                Test::all([flagged(STATE, state), Test::any([has_no_entry, details])])
            }
            (false, details) => Test::all([has_no_entry.inverted_if(true), details]),
        })
    }
}
