//! IPsec's policies (`linux/xfrm.h`).

use shunt_netlink::message::{self, NLM_F_DUMP, Request};
use shunt_netlink::socket::{self, Socket};
use shunt_sys::Result;

use crate::fields::Fields;
use crate::rules::End::{Destination, Source};
use crate::rules::{Check, Family, Field, Test};
use crate::subscription::Subscription;
use crate::{Direction, Objection, ObjectionKind};

const XFRMNLGRP_EXPIRE: i32 = 2;
const XFRMNLGRP_POLICY: i32 = 4;
const XFRM_MSG_GETPOLICY: u16 = 0x15;
const XFRM_MSG_EXPIRE: u16 = 0x18;
const XFRM_MSG_GETDEFAULT: u16 = 0x28;
const XFRMA_TMPL: u16 = 5;
const XFRMA_MARK: u16 = 21;
const XFRMA_IF_ID: u16 = 31;
const XFRM_POLICY_ALLOW: u8 = 0;
const XFRM_USERPOLICY_BLOCK: u8 = 1;

pub(crate) struct Ipsec {
    announcements: Subscription,
    checks: Vec<Check>,
    is_stale: bool,
}

impl Ipsec {
    pub(crate) fn new(announcements: Subscription) -> Self {
        Self { announcements, checks: Vec::new(), is_stale: true }
    }

    pub(crate) fn checks(&self) -> &[Check] {
        &self.checks
    }

    pub(crate) fn drain(&mut self) {
        // The expiry of a security association changes no policy.
        let has_lost = self.announcements.drain(|kind, _| self.is_stale |= kind != XFRM_MSG_EXPIRE);
        self.is_stale |= has_lost;
    }

    /// Returns whether the policies have changed.
    pub(crate) fn update(&mut self) -> Result<bool> {
        if !self.is_stale {
            return Ok(false);
        }
        self.announcements.join(&[XFRMNLGRP_POLICY, XFRMNLGRP_EXPIRE])?;
        // Policies change too seldom to keep a descriptor for reading them.
        let mut socket = Socket::open(socket::XFRM)?;
        let mut checks =
            socket.dump(&mut Request::new(XFRM_MSG_GETPOLICY, NLM_F_DUMP, ()), check)?;
        checks.extend(blocked_by_default(&mut socket));
        self.is_stale = false;
        Ok(std::mem::replace(&mut self.checks, checks) != self.checks)
    }
}

/// Linux has default policies from 5.15 on.
fn blocked_by_default(socket: &mut Socket) -> impl Iterator<Item = Check> + use<> {
    let mut request = Request::new(XFRM_MSG_GETDEFAULT, 0, [0u8; 3]);
    let defaults = socket.get(&mut request, |body| body.first_chunk().copied());
    let [input, _forward, output] = defaults.unwrap_or_default();
    let blocked = [(Direction::In, input), (Direction::Out, output)].into_iter();
    blocked.filter(|&(_, default)| default == XFRM_USERPOLICY_BLOCK).map(|(direction, _)| {
        let objection =
            Objection::new(ObjectionKind::Ipsec, "ip xfrm policy getdefault (block)".into());
        Check { direction, test: Test::Always(true), objection }
    })
}

/// Reads `struct xfrm_userpolicy_info`. `None` if the policy leaves local flows as they are.
fn check(body: &[u8]) -> Option<Check> {
    let (info, attributes) = message::split::<[u8; 168]>(body)?;
    let info = Fields(&info);
    // The policies of single sockets follow the three directions of the others.
    let (direction, word) = match info.u8(160)? % 3 {
        0 => (Direction::In, "in"),
        1 => (Direction::Out, "out"),
        _ => return None,
    };
    let is_bypass = info.u8(161)? == XFRM_POLICY_ALLOW && attributes.bytes(XFRMA_TMPL).is_none();
    let is_for_xfrm_interface = attributes.get::<u32>(XFRMA_IF_ID).is_some_and(|id| id != 0);
    if is_bypass || is_for_xfrm_interface {
        return None;
    }
    let mut tests = Vec::new();
    if let Some(family) = Family::from_number(info.u16(40)? as u8) {
        tests.push(Test::equals(Field::Family, &[family as u8]));
    }
    for (end, address, prefix, port) in [(Destination, 0, 42, 32), (Source, 16, 43, 36)] {
        let mask = !u128::MAX.checked_shr(info.u8(prefix)?.into()).unwrap_or(0);
        tests.push(Test::masked(
            Field::Address(end),
            &mask.to_be_bytes(),
            info.bytes(address, 16)?,
        ));
        tests.push(Test::masked(Field::Port(end), info.bytes(port + 2, 2)?, info.bytes(port, 2)?));
    }
    if let protocol @ 1.. = info.u8(44)? {
        tests.push(Test::equals(Field::Protocol, &[protocol]));
    }
    // The firewall may mark an arriving packet before IPsec looks at it.
    if let Some([mark, mask]) = attributes.get::<[[u8; 4]; 2]>(XFRMA_MARK)
        && direction == Direction::Out
    {
        tests.push(Test::masked(Field::Mark, &mask, &mark));
    }
    let rule = format!("ip xfrm policy index {} dir {word}", info.u32(156)?);
    let objection = Objection::new(ObjectionKind::Ipsec, rule);
    Some(Check { direction, test: Test::all(tests), objection })
}
