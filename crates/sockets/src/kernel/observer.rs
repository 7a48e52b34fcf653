//! The real [`Observer`]: the sockets through which the reviewer hears of changes.

use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd};

use shunt_netlink::{Change, Conntrack, Entry, Link, Mac, Monitor, Netlink, Timeouts};
use shunt_policy::{Flow, Reader};
use shunt_ring::Backend;
use shunt_sys::Result;

use super::icmp::Icmp;
use super::{Advice, Observer};
use crate::network::remote_of;
use crate::{Host, SleepList};

/// A tracking entry is refreshed once it has lost a tenth of its time, or this many seconds.
const MOST_LOST_SECONDS: u32 = 5;

pub(super) struct LinuxObserver {
    host: &'static Host,
    monitor: Monitor,
    reader: Reader,
    icmp: Icmp,
    netlink: Netlink,
    conntrack: Conntrack,
    /// Opened once a flow is tracked.
    timeouts: Option<Timeouts>,
}

impl LinuxObserver {
    pub(super) fn open(host: &'static Host) -> Result<Self> {
        let is_used = Box::new(|link: &Link| Backend::eligible(link, host.settings()));
        let (monitor, reader, icmp) = (Monitor::routing()?, Reader::open(is_used)?, Icmp::open()?);
        let (netlink, conntrack) = (Netlink::open()?, Conntrack::open()?);
        Ok(Self { host, monitor, reader, icmp, netlink, conntrack, timeouts: None })
    }

    pub(super) fn reader(&self) -> &Reader {
        &self.reader
    }
}

// A request that fails here is made again by the next pass.
impl Observer for LinuxObserver {
    fn watch_during(&self, sleep: &mut SleepList) {
        for fd in [self.monitor.as_fd(), self.reader.as_fd()] {
            sleep.watch(fd.as_raw_fd(), libc::POLLIN);
        }
        self.icmp.watch_during(sleep);
    }

    fn take_changes(&mut self, report: &mut dyn FnMut(Change)) {
        self.monitor.drain(report);
    }

    fn take_advice(&mut self, report: &mut dyn FnMut(Advice)) {
        self.icmp.drain(report);
    }

    fn repeat(&mut self, advice: &Advice) {
        self.icmp.repeat(advice);
    }

    fn follow_policy(&mut self, is_thorough: bool) -> bool {
        self.timeouts.iter_mut().filter(|_| is_thorough).for_each(Timeouts::reread);
        let has_changed = self.reader.follow(is_thorough);
        if has_changed {
            self.host.namespace().replace_policy(self.reader.policy());
        }
        has_changed
    }

    fn use_neighbour(
        &mut self,
        interface: u32,
        address: IpAddr,
        confirmed: Option<Mac>,
    ) -> Option<Mac> {
        confirmed
            .filter(|&mac| self.netlink.confirm_neighbour(interface, address, mac) == Ok(true))
            .or_else(|| self.netlink.use_neighbour(interface, address).ok()?)
    }

    fn keep_tracked(&mut self, flow: &Flow, entry: &Entry) {
        let full =
            self.timeouts.get_or_insert_with(Timeouts::open).after_packet(flow.protocol, entry);
        if let Some(remote) = remote_of(flow)
            && entry.timeout < full - (full / 10).min(MOST_LOST_SECONDS)
        {
            let _ = self.conntrack.refresh((flow.protocol, flow.local, remote), entry, full);
        }
    }

    fn untrack(&mut self, flow: &Flow) {
        let _ =
            remote_of(flow).map(|remote| self.conntrack.delete(flow.protocol, flow.local, remote));
    }
}
