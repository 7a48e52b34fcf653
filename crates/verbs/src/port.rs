//! Finds a network interface's RDMA device and port, by reading sysfs alone.

use std::net::Ipv6Addr;
use std::path::PathBuf;

use shunt_sys::file;

/// One port of an RDMA device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    /// The device's name, such as `mlx5_0`.
    pub device: String,
    /// The port, counted from 1.
    pub number: u8,
    /// The NUMA node that the card is attached to, if the machine has several.
    pub node: Option<u32>,
}

impl Port {
    /// Whether its device still has the name that the kernel gives one under hardware LAG.
    pub fn has_lag_name(&self) -> bool {
        self.device.contains("_bond_")
    }
}

/// An entry in a port's table of addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gid {
    /// Its place in the table.
    pub index: u8,
    /// The GID. On RoCE v2 it is an IP address, mapped if it is IPv4.
    pub address: Ipv6Addr,
    /// Whether it is for RoCE v2, not for RoCE v1 or InfiniBand.
    pub roce_v2: bool,
}

/// The kernel's description of RDMA devices.
#[derive(Clone, Debug)]
pub struct Sysfs {
    devices: PathBuf,
    interfaces: PathBuf,
}

impl Default for Sysfs {
    /// The tree that libibverbs reads: `$SYSFS_PATH`, or else `/sys`.
    fn default() -> Self {
        Self::at(std::env::var_os("SYSFS_PATH").unwrap_or_else(|| "/sys".into()).into())
    }
}

impl Sysfs {
    /// The tree mounted at `root`.
    pub fn at(root: PathBuf) -> Self {
        Self { devices: root.join("class/infiniband"), interfaces: root.join("class/net") }
    }

    /// Whether the host has no RDMA device at all.
    pub fn is_empty(&self) -> bool {
        self.device_names().is_empty()
    }

    /// The port behind a physical or virtual function's interface.
    ///
    /// The index must agree too, because sysfs may show another network namespace's interfaces.
    pub fn port_of(&self, interface: &str, index: u32) -> Option<Port> {
        self.device_names().into_iter().find_map(|device| {
            let read = |path: &str| file::read_text(self.devices.join(&device).join(path)).ok();
            let attribute = |name| read(&format!("device/net/{interface}/{name}"));
            attribute("ifindex").filter(|found| found.parse() == Ok(index))?;
            // A virtual function's representor is listed here too, but has no port.
            if attribute("phys_port_name").is_some_and(|name| name.contains("pf")) {
                return None;
            }
            let number = attribute("dev_port")
                .and_then(|port| port.parse::<u8>().ok()?.checked_add(1))
                .filter(|number| read(&format!("ports/{number}/state")).is_some());
            let node = read("device/numa_node").and_then(|node| node.parse().ok());
            Some(Port { number: number.unwrap_or(1), node, device })
        })
    }

    /// Whether `interface` is a PCI function of the card that has `port`.
    pub fn is_on_card(&self, interface: &str, port: &Port) -> bool {
        // A function's address is its card's, then a full stop and a number.
        let card = |owner: PathBuf| {
            let target = rustix::fs::readlink(owner.join("device"), Vec::new()).ok()?;
            let (_, function) = target.to_str().ok()?.rsplit_once('/')?;
            Some(function.rsplit_once('.')?.0.to_owned())
        };
        card(self.interfaces.join(interface))
            .is_some_and(|own| Some(own) == card(self.devices.join(&port.device)))
    }

    /// Whether `interface` is Hyper-V's synthetic NIC, which on Azure has a virtual function below it.
    pub fn is_netvsc(&self, interface: &str) -> bool {
        const CLASS: &str = "{f8615163-df3e-46c5-913f-f2d2f965ed0e}";
        file::read_text(self.interfaces.join(interface).join("device/class_id"))
            .is_ok_and(|it| it == CLASS)
    }

    /// An attribute of an interface on `port`, such as `mode` or `address`.
    pub fn attribute(&self, port: &Port, interface: &str, name: &str) -> Option<String> {
        let interfaces = self.devices.join(&port.device).join("device/net");
        file::read_text(interfaces.join(interface).join(name)).ok()
    }

    /// The file in which an mlx5 port counts the frames that found a receive queue out of buffers.
    pub fn out_of_buffer(&self, Port { device, number, .. }: &Port) -> PathBuf {
        self.devices.join(format!("{device}/ports/{number}/hw_counters/out_of_buffer"))
    }

    /// Every port of every device, in order, as the device's name and the port's number.
    pub fn ports(&self) -> Vec<(String, u8)> {
        let mut ports = Vec::new();
        for device in self.device_names() {
            let numbers = numbered(self.devices.join(&device).join("ports"));
            ports.extend(numbers.into_iter().map(|number| (device.clone(), number)));
        }
        ports.sort();
        ports
    }

    /// The entries in use in a port's table of addresses, in order.
    pub fn gids(&self, device: &str, port: u8) -> Vec<Gid> {
        let port = self.devices.join(device).join(format!("ports/{port}"));
        let entry = |index| {
            let read = |table| file::read_text(port.join(format!("{table}/{index}"))).ok();
            let address: Ipv6Addr = read("gids")?.parse().ok()?;
            let roce_v2 = read("gid_attrs/types")? == "RoCE v2";
            // An unused InfiniBand entry shows the subnet's prefix alone.
            (address.to_bits() as u64 != 0).then_some(Gid { index, address, roce_v2 })
        };
        numbered(port.join("gids")).into_iter().filter_map(entry).collect()
    }

    fn device_names(&self) -> Vec<String> {
        file::list(&self.devices).unwrap_or_default()
    }
}

/// The numbers that name a directory's entries, in order.
fn numbered(directory: PathBuf) -> Vec<u8> {
    let names = file::list(directory).unwrap_or_default();
    let mut numbers: Vec<u8> = names.iter().filter_map(|name| name.parse().ok()).collect();
    numbers.sort_unstable();
    numbers
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn interfaces_map_to_their_device_port_and_node() {
        let root = std::env::temp_dir().join(format!("shunt-sysfs-{}", std::process::id()));
        let sysfs = Sysfs::at(root.clone());
        assert!(sysfs.is_empty());
        for (path, text) in [
            ("mlx5_0/device/numa_node", "1"),
            ("mlx5_0/device/net/uplink/ifindex", "4"),
            ("mlx5_0/device/net/uplink/phys_port_name", "p0"),
            ("mlx5_0/device/net/representor/ifindex", "5"),
            ("mlx5_0/device/net/representor/phys_port_name", "pf0vf0"),
            ("mlx5_2/device/numa_node", "-1"),
            ("mlx5_2/device/net/vf/ifindex", "6"),
            ("mlx5_2/device/net/vf/dev_port", "1"),
            ("mlx4_0/device/net/second/ifindex", "7"),
            ("mlx4_0/device/net/second/dev_port", "1"),
            ("mlx4_0/ports/2/state", "4: ACTIVE"),
        ] {
            let path = sysfs.devices.join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, format!("{text}\n")).unwrap();
        }
        let port = |device: &str, number, node| Some(Port { device: device.into(), number, node });

        assert_eq!(sysfs.port_of("uplink", 4), port("mlx5_0", 1, Some(1)));
        assert_eq!(sysfs.port_of("vf", 6), port("mlx5_2", 1, None));
        assert_eq!(sysfs.port_of("second", 7), port("mlx4_0", 2, None));
        assert_eq!(sysfs.port_of("representor", 5), None);
        assert_eq!(sysfs.port_of("uplink", 9), None, "a namesake in another namespace");
        std::fs::remove_dir_all(root).unwrap();
    }
}
