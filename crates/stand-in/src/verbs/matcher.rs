//! Flow rules in the card's own format (`mlx5_ib_create_flow_matcher` and `raw_fs_rule_add`).

use std::net::IpAddr;

use shunt_device::{Delivery, Protocol};
use shunt_model::{QpKind, Rule, Vlan};
use shunt_sys::{Errno, Result};

use super::flow::{Fields, Filter, add_rule, hold_rule};
use crate::context::Context;
use crate::mailbox::Job;
use crate::objects::Object;
use crate::request::{DRIVER, Request};

// Offsets in `fte_match_set_lyr_2_4`, in bytes.
const ETHER_TYPE: usize = 0x30 / 8;
const DESTINATION_MAC: usize = 0x40 / 8;
const VLAN: usize = 0x70 / 8;
const PROTOCOL: usize = 0x80 / 8;
const FLAGS: usize = 0x90 / 8;
const TCP_PORTS: usize = 0xa0 / 8;
const UDP_PORTS: usize = 0xe0 / 8;
const ADDRESSES: [usize; 2] = [0x100 / 8, 0x180 / 8];
const LEN: usize = 0x200 / 8;
const CVLAN_TAG: u16 = 0x8000;

/// A mask for the outer headers, and a priority.
#[derive(Clone, Copy)]
pub(crate) struct Matcher {
    mask: [u8; LEN],
    priority: u16,
}

pub(crate) fn create_matcher(context: &mut Context, request: &mut Request) -> Result<()> {
    const OUTER_HEADERS: u8 = 1;
    let [mask, priority, criteria] = [1, 2, 3].map(|attribute| DRIVER + attribute);
    if !context.settings.matchers {
        return Err(Errno::PROTONOSUPPORT);
    } else if request.input::<u8>(criteria) != OUTER_HEADERS {
        return Err(Errno::OPNOTSUPP);
    }
    let matcher = Matcher { mask: request.input(mask), priority: request.input(priority) };
    request.set_handle(DRIVER, context.objects.insert(Object::Matcher(matcher), &[]));
    Ok(())
}

pub(crate) fn create_matched_flow(context: &mut Context, job: &mut Job) -> Result<()> {
    hold_rule(context)?;
    context.begin_call()?;
    let [values, qp, matcher, tag] = [1, 2, 4, 6].map(|attribute| DRIVER + attribute);
    let uses = [job.request.handle(qp)?, job.request.handle(matcher)?];
    let (qp, kind) = context.objects.destination(uses[0])?;
    let (Some(Object::Matcher(Matcher { mask, priority })), QpKind::RawPacket) =
        (context.objects.get(uses[1]), kind)
    else {
        return Err(Errno::INVAL);
    };
    if !job.may_use_raw_packets {
        return Err(Errno::PERM);
    }
    let values: [u8; LEN] = job.request.input(values);
    // `check_valid_spec` in Linux.
    if values.iter().zip(mask).any(|(value, mask)| value & !mask != 0) {
        return Err(Errno::INVAL);
    }
    let matches = fields(&Filter { values: &values, masks: &mask })?.matches()?;
    let rule =
        Rule { matches, delivery: Delivery::Exclusive, tag: job.request.input(tag), priority };
    job.request.set_handle(DRIVER, add_rule(context, rule, qp, &uses)?);
    Ok(())
}

fn fields(filter: &Filter<'_>) -> Result<Fields> {
    let number = |offset| Ok::<_, Errno>(filter.field(offset)?.map(u16::from_be_bytes));
    let (protocol, ports) = match filter.field(PROTOCOL)? {
        Some([6]) => (Protocol::Tcp, TCP_PORTS),
        Some([17]) => (Protocol::Udp, UDP_PORTS),
        _ => return Err(Errno::OPNOTSUPP),
    };
    let vlan = match [FLAGS, VLAN].map(|offset| filter.raw(offset).map(u16::from_be_bytes)) {
        [[_, 0], [_, 0]] => Vlan::Any,
        [[0, CVLAN_TAG], [_, 0]] => Vlan::Untagged,
        [[CVLAN_TAG, CVLAN_TAG], [id, 0x0fff]] => Vlan::Id(id),
        _ => return Err(Errno::OPNOTSUPP),
    };
    let ether_type = number(ETHER_TYPE)?;
    let address = |offset| match ether_type {
        Some(0x0800) => Ok(filter.field::<4>(offset + 12)?.map(IpAddr::from)),
        Some(0x86dd) => Ok(filter.field::<16>(offset)?.map(IpAddr::from)),
        _ => Err(Errno::OPNOTSUPP),
    };
    Ok(Fields {
        mac: filter.field(DESTINATION_MAC)?,
        ether_type,
        vlan,
        addresses: [address(ADDRESSES[0])?, address(ADDRESSES[1])?],
        ports: [number(ports)?, number(ports + 2)?],
        protocol: Some(protocol),
        tag: 0,
    })
}
