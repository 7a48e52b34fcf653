//! Targets. The offsets are those of the structures in `linux/netfilter/xt_*.h`.

use super::Extension;
use crate::ObjectionKind::Translates;
use crate::rules::Field::{ConnectionMark, Mark};
use crate::rules::Operator::{And, Xor};
use crate::rules::{Field, Step, Value, Verdict};

const XT_CT_NOTRACK: u16 = 0x03;
const XT_CT_ZONE_MARK: u16 = 0x10;

impl Extension<'_> {
    /// `None` if it leaves steady packets alone.
    pub(crate) fn as_target(&self) -> Option<Step> {
        let step = match (self.name, self.revision) {
            _ if !self.is_for_ip() => None,
            // TCPMSS is for SYNs, and CHECKSUM fills in what would be filled in anyway.
            (b"LOG" | b"NFLOG" | b"TRACE" | b"AUDIT" | b"TCPMSS" | b"CHECKSUM", _) => return None,
            (b"REJECT", _) => Some(Step::Verdict(Verdict::Drop("REJECT"))),
            _ if self.translates() => Some(Step::Object(Translates, self.word())),
            _ if self.untracks() => Some(Step::Untrack),
            (b"CT", 0..=2) if self.has_no_zone_or_helper() == Some(true) => return None,
            (b"MARK", 2) => self.set_mark(),
            (b"CONNMARK", 1 | 2) => self.connmark(),
            _ => None,
        };
        step.or_else(|| Some(Step::varies(&self.word())))
    }

    pub(super) fn translates(&self) -> bool {
        matches!(self.name, b"DNAT" | b"SNAT" | b"MASQUERADE" | b"REDIRECT" | b"NETMAP")
    }

    pub(super) fn untracks(&self) -> bool {
        let has_flag = || self.info.u16(0).is_some_and(|flags| flags & XT_CT_NOTRACK != 0);
        self.name == b"NOTRACK" || (self.name == b"CT" && has_flag())
    }

    fn has_no_zone_or_helper(&self) -> Option<bool> {
        let (flags, zone, helper) = (self.info.u16(0)?, self.info.u16(2)?, self.info.text(12, 16)?);
        Some(flags & XT_CT_ZONE_MARK == 0 && zone == 0 && helper.is_empty())
    }

    fn set_mark(&self) -> Option<Step> {
        let kept = masked(Mark, !self.info.u32(4)?);
        Some(Step::SetMark(kept.with(Xor, Value::number(self.info.u32(0)?))))
    }

    fn connmark(&self) -> Option<Step> {
        let info = self.info;
        let (mark, connection_mask, packet_mask) = (info.u32(0)?, info.u32(4)?, info.u32(8)?);
        let (shift, mode) = match self.revision {
            1 => (0, info.u8(12)?),
            _ => (info.u8(13)?, info.u8(14)?),
        };
        let kept = masked(ConnectionMark, !connection_mask);
        Some(match (mode, shift) {
            (0, 0) => Step::SetConnectionMark(kept.with(Xor, Value::number(mark))),
            (1, 0) => Step::SetConnectionMark(kept.with(Xor, masked(Mark, packet_mask))),
            (2, 0) => {
                let restored = masked(ConnectionMark, connection_mask);
                Step::SetMark(masked(Mark, !packet_mask).with(Xor, restored))
            }
            _ => return None,
        })
    }
}

fn masked(field: Field, mask: u32) -> Value {
    Value::from(field).with(And, Value::number(mask))
}
