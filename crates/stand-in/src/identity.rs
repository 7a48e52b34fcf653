//! Who a device is, read from the sysfs tree that `scripts/with-model` builds.

use std::net::Ipv6Addr;
use std::os::fd::AsRawFd;
use std::path::Path;

use rustix::net::{AddressFamily, SocketType};
use shunt_model::Address;
use shunt_sys::{Errno, Result, Transient, file, raw};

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

    /// The interface as it is now, in the calling thread's namespace.
    pub(crate) fn link(&self) -> Result<shunt_netdev::Config> {
        let socket =
            Transient::from(rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?);
        let index = rustix::net::netdevice::name_to_index(&socket, &self.interface)?;
        let mut request = [0_u8; size_of::<libc::ifreq>()];
        request.iter_mut().zip(self.interface.bytes()).for_each(|(to, from)| *to = from);
        let arguments =
            [socket.as_raw_fd() as usize, libc::SIOCGIFMTU as usize, request.as_mut_ptr() as usize];
        // SAFETY: the kernel writes within the request.
        unsafe { raw::syscall(libc::SYS_ioctl, arguments) }?;
        let mtu: u32 = crate::request::extend(&request[libc::IFNAMSIZ..]);
        Ok(shunt_netdev::Config::new(index, mtu as usize))
    }
}
