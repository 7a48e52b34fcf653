//! Translates a rule's expressions (`linux/netfilter/nf_tables.h`) into steps.

use std::sync::Arc;

use shunt_netlink::message::Attributes;

use super::loads::{self, Loaded, NFT_CT_MARK, NFT_META_MARK, NFTA_CT_KEY, NFTA_META_KEY};
use super::set::Set;
use crate::ObjectionKind::Translates;
use crate::bits::{WIDTH, padded};
use crate::rules::{Family, Lookup, Needs, Operator, SetRef, Step, Test, Value, Verdict};
use crate::xtables::Extension;

pub(super) const NFTA_EXPR_NAME: u16 = 1;
const NFTA_EXPR_DATA: u16 = 2;
pub(super) const NFTA_DATA_VALUE: u16 = 1;
const NFTA_DATA_VERDICT: u16 = 2;
const NFTA_VERDICT_CODE: u16 = 1;
const NFTA_VERDICT_CHAIN: u16 = 2;

/// Where most expressions that load a value name its register.
const DREG: u16 = 1;
const NFT_REG_VERDICT: u32 = 0;
/// The flag of `lookup` that inverts it.
const INVERTED: u32 = 1;

/// Registers are this many slots of four bytes.
const SLOTS: usize = 16;

/// Whether an expression only observes.
pub(super) fn is_inert(name: &[u8]) -> bool {
    matches!(name, b"counter" | b"log" | b"last")
}

/// The verdict in a run of `NFTA_DATA_*` attributes.
pub(super) fn verdict(data: Attributes<'_>) -> Option<Verdict> {
    let verdict = data.nested(NFTA_DATA_VERDICT);
    let chain = || verdict.text(NFTA_VERDICT_CHAIN).unwrap_or_default().into();
    Some(match verdict.big_endian(NFTA_VERDICT_CODE)? as i32 {
        0 => Verdict::Drop("drop"),
        1 => Verdict::Accept,
        -1 | -2 => Verdict::Continue,
        -3 => Verdict::Jump(chain()),
        -4 => Verdict::Goto(chain()),
        -5 => Verdict::Return,
        _ => Verdict::Queue,
    })
}

/// Follows what each register holds, so that a step can name the value itself.
pub(super) struct Translator<'a> {
    family: Family,
    find_set: &'a mut dyn FnMut(&[u8]) -> Option<Arc<Set>>,
    registers: [Option<Loaded>; SLOTS],
    steps: Vec<Step>,
    needs: Needs,
}

impl<'a> Translator<'a> {
    pub(super) fn new(
        family: Family,
        find_set: &'a mut dyn FnMut(&[u8]) -> Option<Arc<Set>>,
    ) -> Self {
        let (registers, steps, needs) = Default::default();
        Self { family, find_set, registers, steps, needs }
    }

    /// What the rules so far need.
    pub(super) fn needs(&self) -> Needs {
        self.needs
    }

    pub(super) fn rule(&mut self, expressions: Attributes<'_>) -> Box<[Step]> {
        self.registers = Default::default();
        for (_, expression) in expressions.iter() {
            let expression = Attributes::new(expression);
            let name = expression.text(NFTA_EXPR_NAME).unwrap_or_default();
            if self.expression(name, expression.nested(NFTA_EXPR_DATA)).is_none() {
                self.steps.push(Step::varies(&String::from_utf8_lossy(name)));
                self.registers = Default::default();
            }
        }
        self.steps.drain(..).collect()
    }

    /// `None` if it is a statement that changes packets, or is not understood.
    fn expression(&mut self, name: &[u8], data: Attributes<'_>) -> Option<()> {
        let word = || String::from_utf8_lossy(name).into();
        let is_load = data.bytes(DREG).is_some();
        self.needs.tracking |= matches!(name, b"ct" | b"connlimit" | b"nat" | b"masq" | b"redir");
        self.needs.routes |= name == b"fib";
        match name {
            _ if is_inert(name) => Some(()),
            b"payload" => self.load(data, DREG, "payload", loads::payload(data)),
            b"meta" if is_load => self.load(data, DREG, "meta", loads::meta(data)),
            b"ct" if is_load => self.load(data, DREG, "ct", loads::connection(data, self.family)),
            b"exthdr" if is_load => self.load(data, DREG, "exthdr", loads::extension(data)),
            b"fib" => self.load(data, DREG, "fib", loads::fib(data)),
            b"xfrm" => self.load(data, DREG, "ipsec", Some((Value::Absent, WIDTH))),
            b"numgen" => self.load(data, DREG, "numgen", Some((Value::Unknown("numgen"), 4))),
            b"rt" => self.load(data, DREG, "rt", None),
            b"osf" => self.load(data, DREG, "osf", None),
            b"hash" => self.load(data, 2, "hash", Some((Value::Unknown("hash"), 4))),
            b"socket" => self.load(data, 2, "socket", None),
            b"tunnel" => self.load(data, 2, "tunnel", None),
            b"inner" => {
                self.registers = Default::default();
                self.require(Test::Unknown(word()))
            }
            b"immediate" => self.immediate(data),
            b"bitwise" => self.bitwise(data),
            b"byteorder" => self.byteorder(data),
            b"cmp" => self.compare(data),
            b"range" => self.range(data),
            b"lookup" => self.lookup(data),
            b"limit" | b"quota" | b"connlimit" => self.require(Test::Unknown(word())),
            b"dynset" => self.dynset(data),
            b"objref" => self.object(data),
            b"meta" => self.set_meta(data),
            b"ct" => self.set_connection(data),
            b"exthdr" => (!loads::may_have_extension(data)).then_some(()),
            b"notrack" => self.push(Step::Untrack),
            b"reject" => self.push(Step::Verdict(Verdict::Drop("reject"))),
            b"nat" | b"masq" | b"redir" => self.push(Step::Object(Translates, word())),
            b"match" | b"target" => self.extension(name == b"match", data),
            _ => None,
        }
    }

    fn push(&mut self, step: Step) -> Option<()> {
        self.steps.push(step);
        Some(())
    }

    fn require(&mut self, test: Test) -> Option<()> {
        if test == Test::Always(true) { Some(()) } else { self.push(Step::Match(test)) }
    }

    /// Stores a value in the register that the attribute `register` names. A load that is not
    /// understood gives an unknown value that is called `word`.
    fn load(
        &mut self,
        data: Attributes<'_>,
        register: u16,
        word: &'static str,
        loaded: Option<Loaded>,
    ) -> Option<()> {
        let start = slot(data.big_endian(register)?)?;
        let (value, len) = match loaded {
            Some((_, len)) if len > WIDTH => (Value::Unknown(word), len),
            loaded => loaded.unwrap_or((Value::Unknown(word), WIDTH)),
        };
        let end = start + len.div_ceil(4);
        for (other, held) in self.registers.iter_mut().enumerate() {
            held.take_if(|(_, len)| other < end && start < other + len.div_ceil(4));
        }
        *self.registers.get_mut(start)? = Some((value, len));
        Some(())
    }

    /// The value of `len` bytes in the register that the attribute `register` names.
    fn read(&self, data: Attributes<'_>, register: u16, len: usize) -> Option<Value> {
        Some(match self.registers.get(slot(data.big_endian(register)?)?)? {
            Some((value, held)) if len <= held.next_multiple_of(4) => value.clone(),
            _ => Value::Unknown("register"),
        })
    }

    fn immediate(&mut self, data: Attributes<'_>) -> Option<()> {
        const DATA: u16 = 2;
        if data.big_endian(DREG)? == NFT_REG_VERDICT {
            return self.push(Step::Verdict(verdict(data.nested(DATA))?));
        }
        let bytes = constant(data, DATA)?;
        self.load(data, DREG, "immediate", Some((Value::constant(bytes), bytes.len())))
    }

    fn bitwise(&mut self, data: Attributes<'_>) -> Option<()> {
        const SREG: u16 = 1;
        const DREG: u16 = 2;
        const LEN: u16 = 3;
        const MASK: u16 = 4;
        const XOR: u16 = 5;
        const OP: u16 = 6;
        const DATA: u16 = 7;
        const SREG2: u16 = 8;
        let len = data.big_endian(LEN)? as usize;
        let source = self.read(data, SREG, len)?;
        let operand = |kind| constant(data, kind).map(Value::constant);
        let second = || operand(DATA).or_else(|| self.read(data, SREG2, len));
        let distance = || Some(u32::from_ne_bytes(*constant(data, DATA)?.first_chunk()?) as i8);
        let value = match data.big_endian(OP).unwrap_or(0) {
            0 => source.with(Operator::And, operand(MASK)?).with(Operator::Xor, operand(XOR)?),
            1 if len <= 4 => Value::Shift { of: source.into(), left: distance()? },
            2 if len <= 4 => Value::Shift { of: source.into(), left: distance()?.wrapping_neg() },
            3 => source.with(Operator::And, second()?),
            4 => source.with(Operator::Or, second()?),
            5 => source.with(Operator::Xor, second()?),
            _ => Value::Unknown("bitwise"),
        };
        self.load(data, DREG, "bitwise", Some((value, len)))
    }

    fn byteorder(&mut self, data: Attributes<'_>) -> Option<()> {
        const SREG: u16 = 1;
        const DREG: u16 = 2;
        const LEN: u16 = 4;
        const SIZE: u16 = 5;
        let len = data.big_endian(LEN)? as usize;
        let size = data.big_endian(SIZE).filter(|size| matches!(size, 2 | 4 | 8))? as u8;
        let source = self.read(data, SREG, len)?;
        // The kernel converts whole numbers only, so one byte stays as it is.
        let value =
            if len < size.into() { source } else { Value::Swap { of: source.into(), size } };
        self.load(data, DREG, "byteorder", Some((value, len)))
    }

    fn compare(&mut self, data: Attributes<'_>) -> Option<()> {
        const OP: u16 = 2;
        const DATA: u16 = 3;
        let value = constant(data, DATA)?;
        let (least, most) = ([0; WIDTH].get(..value.len())?, [0xff; WIDTH].get(..value.len())?);
        match data.big_endian(OP)? {
            0 => self.require_range(data, value, value, false),
            1 => self.require_range(data, value, value, true),
            2 => self.require_range(data, value, most, true),
            3 => self.require_range(data, least, value, false),
            4 => self.require_range(data, least, value, true),
            5 => self.require_range(data, value, most, false),
            _ => None,
        }
    }

    fn range(&mut self, data: Attributes<'_>) -> Option<()> {
        const OP: u16 = 2;
        const FROM: u16 = 3;
        const TO: u16 = 4;
        let inverted = data.big_endian(OP)? != 0;
        self.require_range(data, constant(data, FROM)?, constant(data, TO)?, inverted)
    }

    fn require_range(
        &mut self,
        data: Attributes<'_>,
        low: &[u8],
        high: &[u8],
        inverted: bool,
    ) -> Option<()> {
        const SREG: u16 = 1;
        let (of, len) = (self.read(data, SREG, low.len())?, low.len() as u8);
        self.require(Test::Range { of, len, low: padded(low), high: padded(high), inverted })
    }

    fn lookup(&mut self, data: Attributes<'_>) -> Option<()> {
        const SET: u16 = 1;
        const SREG: u16 = 2;
        const DREG: u16 = 3;
        const FLAGS: u16 = 5;
        let (lookup, set) = self.lookup_in(data.text(SET)?, data.big_endian(SREG)?)?;
        let inverted = data.big_endian(FLAGS).unwrap_or(0) & INVERTED != 0;
        match data.big_endian(DREG) {
            None => self.require(Test::InSet { lookup, inverted }),
            Some(NFT_REG_VERDICT) => self.push(Step::Dispatch(lookup)),
            Some(_) => {
                self.require(Test::InSet { lookup: lookup.clone(), inverted })?;
                self.load(data, DREG, "map", Some((Value::Mapped(lookup), set.data_len)))
            }
        }
    }

    /// A lookup of the key that starts in `register`.
    fn lookup_in(&mut self, name: &[u8], register: u32) -> Option<(Box<Lookup>, Arc<Set>)> {
        let set = (self.find_set)(name)?;
        let (start, mut offset, mut key) = (slot(register)?, 0, Vec::new());
        while offset < set.key_len {
            let held = self.registers.get(start + offset / 4)?.clone();
            let (value, len) = held.unwrap_or((Value::Unknown("register"), 4));
            let len = len.next_multiple_of(4).clamp(4, WIDTH).min(set.key_len - offset);
            key.push((value, len as u8));
            offset += len;
        }
        let reference = match set.is_anonymous() {
            true => SetRef::Anonymous(set.clone()),
            false => SetRef::Named(name.into()),
        };
        Some((Lookup { set: reference, key: key.into() }.into(), set))
    }

    /// The rule goes on only if the set has room and the element's own limit allows it.
    fn dynset(&mut self, data: Attributes<'_>) -> Option<()> {
        const SET: u16 = 1;
        const EXPR: u16 = 7;
        self.needs.tracking |= data.nested(EXPR).text(NFTA_EXPR_NAME) == Some(b"connlimit");
        self.push(Step::WriteSet(data.text(SET)?.into()))?;
        self.require(Test::Unknown("dynamic set".into()))
    }

    /// A named counter, quota or the like, or a map of them.
    fn object(&mut self, data: Attributes<'_>) -> Option<()> {
        const TYPE: u16 = 1;
        const SET_SREG: u16 = 3;
        const SET: u16 = 4;
        let mut kind = data.big_endian(TYPE);
        if let Some(name) = data.text(SET) {
            let (lookup, set) = self.lookup_in(name, data.big_endian(SET_SREG)?)?;
            self.require(Test::InSet { lookup, inverted: false })?;
            kind = set.object_type;
        }
        // From `NFT_OBJECT_*`. Counters and conntrack's timeouts change no verdict.
        match kind? {
            1 | 7 => Some(()),
            2 => self.require(Test::Unknown("quota".into())),
            3 => self.push(Step::varies("ct helper")),
            4 => self.require(Test::Unknown("limit".into())),
            5 => self.require(Test::Unknown("connlimit".into())),
            _ => None,
        }
    }

    fn set_meta(&mut self, data: Attributes<'_>) -> Option<()> {
        const SREG: u16 = 3;
        const NFT_META_NFTRACE: u32 = 12;
        match data.big_endian(NFTA_META_KEY)? {
            NFT_META_MARK => self.push(Step::SetMark(self.read(data, SREG, 4)?)),
            NFT_META_NFTRACE => Some(()),
            _ => None,
        }
    }

    fn set_connection(&mut self, data: Attributes<'_>) -> Option<()> {
        const SREG: u16 = 4;
        const NFT_CT_EVENTMASK: u32 = 18;
        match data.big_endian(NFTA_CT_KEY)? {
            NFT_CT_MARK => {
                self.needs.sets_connection_mark = true;
                self.push(Step::SetConnectionMark(self.read(data, SREG, 4)?))
            }
            NFT_CT_EVENTMASK => Some(()),
            _ => None,
        }
    }

    /// A match or a target that iptables-nft has left to xtables.
    fn extension(&mut self, is_match: bool, data: Attributes<'_>) -> Option<()> {
        const NAME: u16 = 1;
        const REVISION: u16 = 2;
        const INFO: u16 = 3;
        let revision = data.big_endian(REVISION)? as u8;
        let extension = Extension::new(self.family, data.text(NAME)?, revision, data.bytes(INFO)?);
        self.needs.add(extension.needs());
        if is_match {
            return self.require(extension.as_match());
        }
        self.steps.extend(extension.as_target());
        Some(())
    }
}

fn constant(data: Attributes<'_>, kind: u16) -> Option<&[u8]> {
    data.nested(kind).bytes(NFTA_DATA_VALUE)
}

/// Registers 1 to 4 have sixteen bytes each. Those from 8 on are the same bytes, four at a time.
fn slot(register: u32) -> Option<usize> {
    match register as usize {
        wide @ 1..=4 => Some((wide - 1) * 4),
        narrow => narrow.checked_sub(8),
    }
}
