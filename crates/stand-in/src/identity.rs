//! A device's name and addresses, read from the sysfs tree that `scripts/with-model` builds.

use std::io;
use std::net::Ipv6Addr;
use std::path::Path;

use shunt_model::{Address, InterfacePort};
use shunt_netlink::{Link, LinkKind, Netlink};
use shunt_sys::{Errno, Result, file};

pub(crate) struct Identity {
    pub(crate) name: String,
    pub(crate) interface: String,
    pub(crate) address: Address,
    pub(crate) guid: [u8; 8],
}

impl Identity {
    pub(crate) fn read(directory: &Path, device: u32) -> Result<Self> {
        let class = directory.join("sys/class");
        let name = file::read_text(class.join(format!("infiniband_verbs/uverbs{device}/ibdev")))?;
        let root = class.join("infiniband").join(&name);
        let read = |path: &str| file::read_text(root.join(path));
        let interface = file::list(root.join("device/net"))?.pop().ok_or(Errno::NODEV)?;
        let number = |path: &str| {
            let digits = read(path)?.trim_start_matches("0x").replace(':', "");
            // An IPoIB address has 20 bytes, of which the last 8 tell ports apart.
            let last = digits.get(digits.len().saturating_sub(16)..).unwrap_or_default();
            u64::from_str_radix(last, 16).map_err(|_| Errno::INVAL)
        };
        let [_, _, mac @ ..] = number(&format!("device/net/{interface}/address"))?.to_be_bytes();
        let gids = (0..)
            .map_while(|index| read(&format!("ports/1/gids/{index}")).ok()?.parse().ok())
            .take_while(|gid: &Ipv6Addr| !gid.is_unspecified())
            .map(|gid| gid.octets())
            .collect();
        let address = Address { lid: number("ports/1/lid")? as u16, mac, gids };
        Ok(Self { guid: number("node_guid")?.to_be_bytes(), name, interface, address })
    }

    pub(crate) fn is_infiniband(&self) -> bool {
        self.address.lid != 0
    }

    /// A port on the interface and its VLANs as they are now, in the calling thread's namespace.
    pub(crate) fn open_port(&self, cable: Option<&Path>) -> io::Result<InterfacePort> {
        let config = |link: &Link| shunt_netdev::Config::new(link.index, link.mtu as usize);
        let links = Netlink::open()?.links()?;
        let own = links.iter().find(|link| link.name == self.interface).ok_or(Errno::NODEV)?;
        let mut port = InterfacePort::open(&config(own), cable)?;
        for link in &links {
            if let LinkKind::Vlan { id, parent: Some(parent) } = link.kind
                && [Some(own.index), own.master].contains(&Some(parent))
            {
                port.add_vlan(id, &config(link))?;
            }
        }
        Ok(port)
    }
}

/// Each address has two entries in the GID table, one for each version of RoCE.
pub(crate) fn is_roce_v2(gid_index: usize) -> bool {
    gid_index % 2 == 1
}
