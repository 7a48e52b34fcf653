//! `shunt rdma path`: asks the subnet what Shunt asks before it sends to an IPoIB neighbour.

use std::io::Write;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use shunt_netlink::{LinkKind, Netlink, RouteKind, RouteQuery};
use shunt_verbs::{PathQuery, SubnetPath};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// An address that an IPoIB or RoCE interface leads to
    address: IpAddr,
    /// How long to wait for the answer
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = super::seconds)]
    timeout: Duration,
}

impl Arguments {
    pub(super) fn run(self) -> Result<()> {
        let (address, mut netlink) = (self.address, Netlink::open()?);
        let route = netlink.route(&RouteQuery::to(address));
        let route = route.with_context(|| format!("there is no route to {address}"))?;
        ensure!(route.kind == RouteKind::Unicast, "{address} is not another host's address");
        let link = netlink.link(route.interface)?;
        let query = PathQuery {
            interface: link.index,
            infiniband: link.kind == LinkKind::Infiniband,
            source: route.source,
            destination: route.next_hop,
        };
        let hop = format!("{} on {}", route.next_hop, link.name);
        let SubnetPath { gid, lid, service_level, queue_key, .. } =
            query.ask(self.timeout).with_context(|| hop.clone())?;
        writeln!(
            std::io::stdout(),
            "{hop}: GID {gid}, LID {lid}, service level {service_level}, Q_Key {queue_key:#x}"
        )?;
        Ok(())
    }
}
