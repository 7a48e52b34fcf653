//! Veth pairs, with both ends in one namespace or with a host at each end.

use crate::{Namespace, isolate, shell, wait_until};

/// The address of a pair's first end.
pub const NEAR_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
/// The address of its second end.
pub const FAR_MAC: [u8; 6] = [2, 0, 0, 0, 0, 2];

/// A veth pair to be made. Each array has the near end first.
#[derive(Clone, Copy, Debug)]
pub struct Veth<'a> {
    /// The interfaces' names.
    pub names: [&'static str; 2],
    /// Their indexes.
    pub indexes: [u32; 2],
    /// More arguments of `ip link add` for both ends, such as `mtu 9000`.
    pub options: &'a str,
    /// Whether the kernel gives each end a link-local IPv6 address.
    pub link_local: bool,
}

impl Veth<'_> {
    /// A pair with these names, the indexes 10 and 20, and the kernel's defaults.
    pub const fn named(near: &'static str, far: &'static str) -> Self {
        Self { names: [near, far], indexes: [10, 20], options: "", link_local: true }
    }

    /// Moves this thread to a new namespace that holds both ends, and waits until they are up.
    pub fn in_one_namespace(&self) {
        isolate();
        self.add(&Namespace::current());
        self.names.into_iter().for_each(|name| self.bring_up(name));
        self.names.into_iter().for_each(await_carrier);
    }

    /// Gives each end a new namespace, and waits until both are up. This thread moves to the near one.
    pub fn between_hosts(&self) -> Hosts {
        isolate();
        let namespaces = [Namespace::current(), Namespace::create()];
        let hosts = Hosts { namespaces, names: self.names };
        self.add(hosts.far());
        hosts.on_each(|name, _, _| self.bring_up(name));
        hosts.on_each(|name, _, _| await_carrier(name));
        hosts
    }

    fn add(&self, far_namespace: &Namespace) {
        let Self { names: [near, far], indexes: [near_index, far_index], options, .. } = self;
        let path = far_namespace.path();
        shell(&format!(
            "ip link add {near} index {near_index} address 2:0:0:0:0:1 {options} type veth \
             peer name {far} index {far_index} address 2:0:0:0:0:2 {options} netns {path}"
        ));
    }

    fn bring_up(&self, name: &str) {
        if !self.link_local {
            shell(&format!("ip link set {name} addrgenmode none"));
        }
        shell(&format!("ip link set {name} up"));
    }
}

/// Two namespaces that a veth pair joins. The near one is host 1, and the far one host 2.
#[derive(Debug)]
pub struct Hosts {
    namespaces: [Namespace; 2],
    names: [&'static str; 2],
}

impl Hosts {
    /// Host 1.
    pub fn near(&self) -> &Namespace {
        &self.namespaces[0]
    }

    /// Host 2.
    pub fn far(&self) -> &Namespace {
        &self.namespaces[1]
    }

    /// Calls `work` on each host, with its interface's name, its number and the other's number.
    pub fn on_each(&self, work: impl Fn(&str, u8, u8)) {
        self.near().run(|| work(self.names[0], 1, 2));
        self.far().run(|| work(self.names[1], 2, 1));
    }

    /// Gives host N the addresses `10.0.0.N` and `fd00::N`, and a permanent entry for its neighbour.
    pub fn with_addresses(self) -> Self {
        self.on_each(|name, own, other| {
            shell(&format!(
                "ip -batch - <<END
                 address add 10.0.0.{own}/24 dev {name}
                 address add fd00::{own}/64 dev {name} nodad
                 neighbour add 10.0.0.{other} dev {name} lladdr 2:0:0:0:0:{other}
                 neighbour add fd00::{other} dev {name} lladdr 2:0:0:0:0:{other}\nEND"
            ));
        });
        self.await_ready("fd00::");
        self
    }

    /// Waits until both ends are up, and each host can use its IPv6 address with this prefix. The
    /// kernel arranges both in the background.
    pub fn await_ready(&self, prefix: &str) {
        self.on_each(|name, own, _| {
            await_carrier(name);
            let route = format!("ip -6 route show table local {prefix}{own}");
            wait_until("the IPv6 address is usable", || !shell(&route).is_empty());
        });
    }
}

fn await_carrier(name: &str) {
    wait_until("the link is up", || shell(&format!("ip link show {name}")).contains("state UP"));
}
