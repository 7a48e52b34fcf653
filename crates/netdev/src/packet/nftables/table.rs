//! The nftables table that marks a device's exclusive frames.

use std::collections::BTreeMap;
use std::mem::offset_of;
use std::os::fd::{AsFd, BorrowedFd};

use shunt_device::{Delivery, Protocol};
use shunt_netlink::netfilter::{Bytes, Owner};
use shunt_sys::{Errno, Result};
use zerocopy::{Immutable, IntoBytes};

use crate::rules::Key;
use shunt_netlink::netfilter::encode::Comparison::{Equal, NotEqual};
use shunt_netlink::netfilter::encode::{
    Batch, Header, Meta, accept, go_to, load_constant, load_has_extension, load_header, load_meta,
    mask, require, require_member_of, store_meta,
};

const INGRESS: &str = "ingress";
const IPV4: &str = "ipv4";
const IPV6: &str = "ipv6";

/// A flow as a set holds it: each field is loaded on its own, and so fills whole registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Element {
    source: [u8; 16],
    destination: [u8; 16],
    source_port: [u8; 4],
    destination_port: [u8; 4],
    protocol: [u8; 4],
    is_ipv6_and_any_source: [u8; 4],
}

impl From<&Key> for Element {
    fn from(key: &Key) -> Self {
        let widen = |[a, b]: [u8; 2]| [a, b, 0, 0];
        Self {
            source: key.source,
            destination: key.destination,
            source_port: widen(key.source_port),
            destination_port: widen(key.destination_port),
            protocol: widen([key.protocol, 0]),
            is_ipv6_and_any_source: widen([key.is_ipv6, key.any_source]),
        }
    }
}

/// A table that lasts until the last copy of its socket closes (Linux 5.13).
#[derive(Debug)]
pub(super) struct Table {
    socket: Owner,
    name: String,
    /// The netlink socket's port id, which is unique among the tables' owners in the namespace.
    pub(super) mark: u32,
    flows: BTreeMap<Element, Delivery>,
}

impl Table {
    pub(super) fn new(interface: &str) -> Result<Self> {
        let socket = Owner::open()?;
        let (mark, name) = (socket.port()?, socket.table_name()?);
        let mut table = Self { socket, name, mark, flows: BTreeMap::new() };

        let mut batch = Batch::new(libc::NFPROTO_NETDEV, &table.name);
        batch.add_owned_table();
        for delivery in [Delivery::Exclusive, Delivery::Shared] {
            batch.add_set(set_of(delivery), size_of::<Element>());
        }
        add_flow_chain(&mut batch, false, mark);
        add_flow_chain(&mut batch, true, mark);
        add_ingress_chain(&mut batch, interface);
        table.socket.commit(batch.finish())?;
        Ok(table)
    }

    pub(super) fn get(&self, flow: Element) -> Option<Delivery> {
        self.flows.get(&flow).copied()
    }

    /// Adds, changes or removes a flow, in one step.
    pub(super) fn set(&mut self, flow: Element, delivery: Option<Delivery>) -> Result<()> {
        if self.get(flow) == delivery {
            return Ok(());
        }
        let mut batch = Batch::new(libc::NFPROTO_NETDEV, &self.name);
        if let Some(old) = self.get(flow) {
            batch.delete_element(set_of(old), flow.as_bytes());
        }
        if let Some(new) = delivery {
            batch.add_element(set_of(new), flow.as_bytes());
        }
        match self.socket.commit(batch.finish()) {
            // The watcher has removed the flow already: see `remove_through`.
            Err(Errno::NOENT) if delivery.is_none() => {}
            committed => committed?,
        }
        match delivery {
            Some(new) => self.flows.insert(flow, new),
            None => self.flows.remove(&flow),
        };
        Ok(())
    }
}

impl AsFd for Table {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Removes an exclusive flow from the table that `socket` owns, in a process with a copy of it.
pub(crate) fn remove_through(socket: BorrowedFd<'_>, key: &Key) -> Result<()> {
    let mut owner = Owner::duplicate(socket)?;
    let name = owner.table_name()?;
    let mut batch = Batch::new(libc::NFPROTO_NETDEV, &name);
    batch.delete_element(set_of(Delivery::Exclusive), Element::from(key).as_bytes());
    owner.commit(batch.finish())
}

fn set_of(delivery: Delivery) -> &'static str {
    match delivery {
        Delivery::Exclusive => "exclusive",
        Delivery::Shared => "shared",
    }
}

/// Sends the frames that a rule may match on to their family's chain.
fn add_ingress_chain(batch: &mut Batch<'_>, interface: &str) {
    const FRAGMENT_HEADER: u8 = 44;
    let [ipv4, ipv6] = [libc::ETH_P_IP, libc::ETH_P_IPV6].map(|it| (it as u16).to_be_bytes());
    let (tcp, udp) = ([Protocol::Tcp as u8], [Protocol::Udp as u8]);
    let meta_is = |key, bytes: &[u8]| [load_meta(0, key), require(Equal, bytes)].concat();
    let ip_byte_is =
        |at, byte: &[u8]| [load_header(0, Header::Ip, at, 1), require(Equal, byte)].concat();

    let for_another_host = [
        load_meta(0, Meta::PacketType),
        require(NotEqual, &[libc::PACKET_HOST]),
        require(NotEqual, &[libc::PACKET_MULTICAST]),
    ];
    let for_a_vlan = [
        load_header(0, Header::Ethernet, 12, 2),
        require(NotEqual, &ipv4),
        require(NotEqual, &ipv6),
        load_header(0, Header::Ethernet, 14, 2),
        mask([0x0f, 0xff]),
        require(NotEqual, &[0; 2]),
    ];
    let whole_ipv4 = [
        meta_is(Meta::EtherType, &ipv4),
        load_header(0, Header::Ip, 6, 2),
        mask([0x3f, 0xff]),
        require(Equal, &[0; 2]),
    ];
    let whole_ipv6 = [
        meta_is(Meta::EtherType, &ipv6),
        load_has_extension(FRAGMENT_HEADER),
        require(Equal, &[0]),
    ];

    batch.add_ingress_chain(INGRESS, interface);
    batch.add_rule(INGRESS, &[for_another_host.concat(), accept()]);
    batch.add_rule(INGRESS, &[for_a_vlan.concat(), accept()]);
    for (chain, whole, no_options) in [
        (IPV4, whole_ipv4.concat(), ip_byte_is(0, &[0x45])),
        (IPV6, whole_ipv6.concat(), ip_byte_is(6, &udp)),
    ] {
        batch.add_rule(INGRESS, &[meta_is(Meta::Transport, &tcp), whole.clone(), go_to(chain)]);
        batch.add_rule(INGRESS, &[meta_is(Meta::Transport, &udp), whole, no_options, go_to(chain)]);
    }
}

/// Looks a frame up, and diverts it if its rule is exclusive.
fn add_flow_chain(batch: &mut Batch<'_>, is_ipv6: bool, mark: u32) {
    let chain = if is_ipv6 { IPV6 } else { IPV4 };
    let divert = [
        store_meta(Meta::Mark, &mark.to_ne_bytes()),
        store_meta(Meta::PacketType, &[libc::PACKET_OTHERHOST]),
        accept(),
    ];
    batch.add_chain(chain);
    for (any_source, delivery, action) in [
        (false, Delivery::Exclusive, divert.concat()),
        (false, Delivery::Shared, accept()),
        (true, Delivery::Exclusive, divert.concat()),
    ] {
        let member = require_member_of(set_of(delivery));
        batch.add_rule(chain, &[load_element(is_ipv6, any_source), member, action]);
    }
}

fn load_element(is_ipv6: bool, any_source: bool) -> Bytes {
    let (addresses, len) = if is_ipv6 { (8, 16) } else { (12, 4) };
    let (source, destination) = (offset_of!(Element, source), offset_of!(Element, destination));
    let source_port = offset_of!(Element, source_port);
    let mut loads = vec![load_constant(source, &[0; 16]), load_constant(destination, &[0; 16])];
    if any_source {
        loads.push(load_constant(source_port, &[0; 4]));
    } else {
        loads.push(load_header(source, Header::Ip, addresses, len));
        loads.push(load_header(source_port, Header::Transport, 0, 2));
    }
    loads.extend([
        load_header(destination, Header::Ip, addresses + len, len),
        load_header(offset_of!(Element, destination_port), Header::Transport, 2, 2),
        load_meta(offset_of!(Element, protocol), Meta::Transport),
        load_constant(
            offset_of!(Element, is_ipv6_and_any_source),
            &[is_ipv6.into(), any_source.into(), 0, 0],
        ),
    ]);
    loads.concat()
}
