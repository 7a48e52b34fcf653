//! Choosing and opening a port.

use std::cmp::Reverse;
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use shunt_verbs::devx::Firmware;
use shunt_verbs::{Context, Gid, Limits, Mtu, PeerAccess, PortStatus, ProtectionDomain, Sysfs};

use crate::devx::Card;
use crate::wait::Health;
use crate::{Buffer, DeviceBuffer, Endpoint, Error, Fabric, Result};

/// More outstanding RDMA READs than this gain nothing.
const MOST_READS: u32 = 16;

/// How queues are made and driven. On the wire the two are the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    /// Through libibverbs, on any RDMA device.
    Verbs,
    /// By firmware commands and direct access to the queues, on a ConnectX.
    Devx,
}

/// Which port to use. What is left out is discovered.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    /// The device's name.
    pub device: Option<String>,
    /// The port, counted from 1.
    pub port: Option<u8>,
    /// The GID to send from. On InfiniBand, naming one makes the ends address each other by GID.
    pub gid_index: Option<u8>,
    /// An MTU, no more than the port's.
    pub mtu: Option<Mtu>,
    /// A local address that is known to reach the peer. A port that has it as a GID is preferred.
    pub address: Option<IpAddr>,
}

/// An active port of an open device, and a protection domain for its buffers and connections.
#[derive(Debug)]
pub struct Adapter {
    device: String,
    pub(crate) port: u8,
    pub(crate) status: PortStatus,
    /// `None` on an Ethernet port while RoCE is off.
    pub(crate) gid: Option<Gid>,
    pub(crate) limits: Limits,
    pub(crate) context: Arc<Context>,
    pub(crate) domain: Arc<ProtectionDomain>,
    pub(crate) health: Arc<Health>,
    /// Present with [`Api::Devx`].
    pub(crate) card: Option<Card>,
}

impl Adapter {
    /// Opens the best active port that `selection` allows. If none opens, returns the best port's
    /// error.
    pub fn open(selection: &Selection, api: Api) -> Result<Self> {
        let sysfs = Sysfs::default();
        let all = sysfs.ports();
        let allowed = all.iter().filter(|(device, port)| {
            selection.device.as_ref().is_none_or(|name| name == device)
                && selection.port.is_none_or(|number| number == *port)
        });
        let mut candidates: Vec<_> = allowed
            .map(|(device, port)| (device, *port, selection.best_gid(sysfs.gids(device, *port))))
            .collect();
        candidates.sort_by_key(|(.., gid)| Reverse(gid.map(|gid| selection.rank(&gid))));
        let mut first_error = None;
        for (device, port, gid) in candidates {
            match Self::open_port(device, port, gid, selection, api) {
                Ok(adapter) => return Ok(adapter),
                Err(error) => first_error.get_or_insert(error),
            };
        }
        let known: Vec<_> = all.iter().map(|(name, port)| format!("{name} port {port}")).collect();
        Err(first_error.unwrap_or_else(|| {
            Error::Unsuitable(match known.is_empty() {
                true => "this host has no RDMA device".into(),
                false => format!("there is no such RDMA port; this host has {}", known.join(", ")),
            })
        }))
    }

    fn open_port(
        device: &str,
        port: u8,
        gid: Option<Gid>,
        selection: &Selection,
        api: Api,
    ) -> Result<Self> {
        let unsuitable = |fault: &str| Error::Unsuitable(format!("{device} port {port} {fault}"));
        if let (Some(index), None) = (selection.gid_index, gid) {
            return Err(unsuitable(&format!("has no GID at index {index}")));
        }
        let firmware = (api == Api::Devx).then(|| Firmware::open(device)).transpose()?;
        let context = match &firmware {
            Some(firmware) => Arc::clone(firmware.context()),
            None => Context::open(device)?,
        };
        let mut status = context.port(port)?;
        if !status.active {
            return Err(unsuitable("is not active"));
        }
        if selection.mtu.is_some_and(|mtu| mtu > status.mtu) {
            return Err(unsuitable(&format!("has an MTU of only {}", status.mtu.bytes())));
        }
        status.mtu = selection.mtu.unwrap_or(status.mtu);
        status.needs_gid |= status.ethernet || selection.gid_index.is_some();
        let roce_enabled = status.ethernet && gid.is_some();
        Ok(Self {
            device: device.to_owned(),
            port,
            status,
            gid,
            limits: context.limits()?,
            domain: ProtectionDomain::new(&context)?,
            health: Health::new(&context),
            card: firmware.map(|firmware| Card::query(firmware, roce_enabled)).transpose()?,
            context,
        })
    }

    /// Maps and registers `len` bytes.
    pub fn buffer(&self, len: usize, peers: PeerAccess) -> Result<Buffer> {
        Buffer::new(&self.domain, len, peers)
    }

    /// Allocates and registers at least `len` zeroed bytes of an mlx5 card's own memory.
    pub fn device_buffer(&self, len: usize, peers: PeerAccess) -> Result<DeviceBuffer> {
        DeviceBuffer::new(&self.domain, len, self.limits.device_memory, peers)
    }

    /// The device's name.
    pub fn device(&self) -> &str {
        &self.device
    }

    /// The port's number.
    pub fn port(&self) -> u8 {
        self.port
    }

    /// The index of the GID in use, if the port has one.
    pub fn gid_index(&self) -> Option<u8> {
        self.gid.map(|gid| gid.index)
    }

    /// The port's link protocol.
    pub fn fabric(&self) -> Fabric {
        match (self.status.ethernet, self.gid) {
            (false, _) => Fabric::InfiniBand,
            (true, Some(Gid { roce_v2: true, .. })) => Fabric::RoceV2,
            (true, _) => Fabric::RoceV1,
        }
    }

    /// The address of a queue pair on this port, with a fresh sequence number.
    pub(crate) fn endpoint(&self, queue: u32) -> Result<Endpoint> {
        let gid = self.gid.ok_or_else(|| {
            let (device, port) = (&self.device, self.port);
            Error::Unsuitable(format!("{device} port {port} has no GID; is RoCE turned off?"))
        })?;
        Ok(Endpoint {
            fabric: self.fabric(),
            lid: self.status.lid,
            gid: gid.address,
            needs_gid: self.status.needs_gid,
            mtu: self.status.mtu,
            reads: self.reads(),
            queue,
            psn: fastrand::u32(..=Endpoint::LARGEST_NUMBER),
        })
    }

    pub(crate) fn reads(&self) -> u8 {
        self.limits.reads.clamp(1, MOST_READS) as u8
    }
}

impl fmt::Display for Adapter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} port {}, ", self.device, self.port)?;
        match self.gid {
            _ if !self.status.ethernet => write!(f, "InfiniBand, LID {}", self.status.lid),
            Some(Gid { index, address, .. }) => {
                write!(f, "{}, GID {index} ({})", self.fabric(), address.to_canonical())
            }
            None => f.write_str("RoCE off"),
        }
    }
}

impl Selection {
    fn best_gid(&self, gids: Vec<Gid>) -> Option<Gid> {
        let allowed =
            gids.into_iter().filter(|gid| self.gid_index.is_none_or(|it| it == gid.index));
        allowed.min_by_key(|gid| Reverse(self.rank(gid)))
    }

    /// Ranks a GID by how likely it is to reach the peer; greater is better. Two hosts with the
    /// same configuration choose the same kind.
    fn rank(&self, gid: &Gid) -> [bool; 4] {
        let address = gid.address.to_canonical();
        let in_use = self.address.is_some_and(|used| used.to_canonical() == address);
        [in_use, gid.roce_v2, address.is_ipv4(), !gid.address.is_unicast_link_local()]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_gid_is_the_named_one_or_the_address_in_use_or_ipv4_over_roce_v2() {
        let addresses = ["fe80::1", "fd00::1", "::ffff:10.0.0.1", "::ffff:10.0.1.1"];
        let table = (0..8).map(|index| Gid {
            index,
            address: addresses[usize::from(index / 2)].parse().unwrap(),
            roce_v2: index % 2 == 1,
        });
        let choose = |gid_index, address: &str| {
            let selection =
                Selection { gid_index, address: address.parse().ok(), ..Default::default() };
            selection.best_gid(table.clone().collect()).map(|gid| gid.index)
        };
        assert_eq!(choose(None, "192.0.2.1"), Some(5));
        assert_eq!(choose(None, "::ffff:10.0.1.1"), Some(7));
        assert_eq!(choose(None, "fd00::1"), Some(3));
        assert_eq!(choose(Some(0), "fd00::1"), Some(0));
        assert_eq!(choose(Some(8), ""), None);
    }
}
