//! The steering rules, in a map that BPF programs read.

use std::io;
use std::net::IpAddr;

use shunt_device::{Delivery, FlowKey, Protocol};
use shunt_sys::{Errno, HiddenFd};
use zerocopy::{FromZeros, Immutable, IntoBytes};

use crate::bpf::{Map, MapKind};
use crate::error::Step;
use crate::{Config, OpenError};

/// A flow as the map knows it. Fields are in the packet's own order and byte order; an IPv4
/// address fills the start of its field; what is unused is zero.
#[derive(Clone, Copy, FromZeros, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Key {
    pub(crate) source: [u8; 16],
    pub(crate) destination: [u8; 16],
    pub(crate) source_port: [u8; 2],
    pub(crate) destination_port: [u8; 2],
    pub(crate) protocol: u8,
    pub(crate) is_ipv6: u8,
    pub(crate) any_source: u8,
    /// Set in the second rule of a flow whose fragments are taken too.
    pub(crate) is_for_fragments: u8,
}

impl Key {
    pub(crate) fn new(flow: &FlowKey) -> io::Result<Self> {
        let (address, port) = flow.local;
        let mut key = Self::new_zeroed();
        (key.destination, key.destination_port) = (octets(address), port.to_be_bytes());
        (key.protocol, key.is_ipv6) = (flow.protocol as u8, address.is_ipv6().into());
        match flow.remote {
            None => key.any_source = 1,
            Some((source, port)) if source.is_ipv6() == address.is_ipv6() => {
                (key.source, key.source_port) = (octets(source), port.to_be_bytes());
            }
            Some(_) => {
                let problem = "a flow's addresses must be of one family";
                return Err(io::Error::new(io::ErrorKind::InvalidInput, problem));
            }
        }
        Ok(key)
    }
}

fn octets(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(address) => (u128::from(address.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(address) => address.octets(),
    }
}

/// The map's value for [`Delivery::Shared`].
pub(crate) const SHARED: i32 = 0;
/// The map's value for [`Delivery::Exclusive`].
pub(crate) const EXCLUSIVE: i32 = 1;

/// One device's rules.
#[derive(Debug)]
pub(crate) struct Rules {
    pub(crate) map: Map,
    /// As [`Config::whole_groups`].
    pub(crate) whole_groups: bool,
    capacity: u32,
}

impl Rules {
    pub(crate) fn new(config: &Config) -> Result<Self, OpenError> {
        let Config { max_flows: capacity, whole_groups, .. } = *config;
        let map = Map::new::<Key, u32>(MapKind::Hash, capacity);
        let map = map.privileged_step("create a BPF map", "CAP_BPF")?;
        Ok(Self { map, whole_groups, capacity })
    }

    /// The rules of a dispatcher's rings, whose values are the rings' indices.
    pub(crate) fn shared(map: HiddenFd, capacity: u32) -> Self {
        Self { map: Map::from_fd::<Key, u32>(map), whole_groups: false, capacity }
    }

    /// Adds a rule, or changes its delivery.
    pub(crate) fn insert(&self, key: &Key, delivery: Delivery) -> io::Result<()> {
        let value = if delivery == Delivery::Exclusive { EXCLUSIVE } else { SHARED };
        self.set(key, value as u32)
    }

    /// Adds the second rule of an exclusive UDP flow, which takes its fragments.
    pub(crate) fn insert_for_fragments(&self, key: &Key) -> io::Result<()> {
        self.insert(&Key { is_for_fragments: 1, ..*key }, Delivery::Exclusive)
    }

    pub(crate) fn set(&self, key: &Key, value: u32) -> io::Result<()> {
        self.map.insert(key.as_bytes(), value).map_err(|errno| match errno {
            Errno::TOOBIG => io::Error::new(
                io::ErrorKind::QuotaExceeded,
                format!("the device already steers its limit of {} flows", self.capacity),
            ),
            other => other.into(),
        })
    }

    pub(crate) fn remove(&self, key: &Key) -> io::Result<()> {
        if key.protocol == Protocol::Udp as u8 {
            let _ = self.map.remove(Key { is_for_fragments: 1, ..*key }.as_bytes());
        }
        Ok(self.map.remove(key.as_bytes())?)
    }
}
