//! What a device is opened with.

use shunt_sys::file;

use crate::OpenError;

/// A device's interface and sizes. Start from [`Config::new`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Config {
    /// The interface, in the calling thread's network namespace.
    pub ifindex: u32,
    /// Its MTU.
    pub mtu: usize,
    /// How many frames can wait to be received; rounded up, then cut to fit `receive_memory`.
    pub receive_slots: usize,
    /// The most bytes that the receive slots may take.
    pub receive_memory: usize,
    /// How many frames can wait to be sent; more than 1,024 counts as 1,024.
    pub send_slots: usize,
    /// How many flows can be steered at once. Each slot costs 16 bytes until it is used.
    pub max_flows: u32,
    /// Whether `packet` sends straight to the driver while the driver keeps up. Such frames miss
    /// the interface's queueing discipline, tc egress programs and `tcpdump`.
    pub bypass_qdisc: bool,
    /// Whether `packet` uses tcx where the kernel has it. Otherwise it uses nftables.
    pub use_tcx: bool,
    /// Whether to use offload headers for merged datagrams where the kernel supports that (Linux
    /// 6.2). Otherwise such datagrams go through the overflow socket, and tcx is not used.
    pub use_udp_offload_headers: bool,
    /// Whether `xdp` treats any driver as it does one with zero-copy: it polls the driver, and sends
    /// through AF_XDP. In copy mode that is slower.
    pub always_drive: bool,
    /// As [`shunt_device::Capabilities::whole_groups`].
    pub whole_groups: bool,
}

impl Config {
    /// The defaults for an interface.
    pub fn new(ifindex: u32, mtu: usize) -> Self {
        Self {
            ifindex,
            mtu,
            receive_slots: 2048,
            receive_memory: 8 << 20,
            send_slots: 64,
            max_flows: 65_536,
            bypass_qdisc: true,
            use_tcx: true,
            use_udp_offload_headers: true,
            always_drive: false,
            whole_groups: false,
        }
    }

    pub(crate) fn checked(&self) -> Result<Self, OpenError> {
        let refuse = |rule| Err(OpenError::Config(rule));
        if !(68..=65_535).contains(&self.mtu) {
            return refuse("the MTU must be from 68 to 65535");
        }
        if !(1 << 17..=1 << 30).contains(&self.receive_memory) {
            return refuse("the receive memory must be from 128 KiB to 1 GiB");
        }
        if self.receive_slots == 0 || self.send_slots == 0 || self.max_flows == 0 {
            return refuse("the numbers of slots and of flows must not be 0");
        }
        if self.ifindex == 0 || i32::try_from(self.ifindex).is_err() {
            return Err(OpenError::NoInterface(self.ifindex));
        }
        let use_udp_offload_headers = self.use_udp_offload_headers && kernel_is_at_least([6, 2]);
        Ok(Self {
            send_slots: self.send_slots.min(1024),
            use_tcx: self.use_tcx && use_udp_offload_headers,
            use_udp_offload_headers,
            ..*self
        })
    }
}

/// A kernel whose version cannot be parsed is assumed to be recent.
pub(crate) fn kernel_is_at_least(version: [u32; 2]) -> bool {
    let Ok(release) = file::read_text(c"/proc/sys/kernel/osrelease") else { return true };
    release.split(['.', '-']).map_while(|part| part.parse::<u32>().ok()).ge(version)
}
