//! Interfaces, and the devices that they would get.

use shunt_netlink::{Link, LinkKind, Netlink};
use shunt_settings::{DeviceChoice, Settings};
use shunt_verbs::{Port, Sysfs};

use super::findings::Findings;
use super::findings::Level::{Note, Problem};

/// A check's name, what is wrong with the interface, and the fix.
type Fault = (&'static str, String, String);

pub(super) fn check(settings: &Settings, findings: &mut Findings) {
    let listed = Netlink::open().and_then(|mut netlink| Ok((netlink.links()?, netlink)));
    match listed {
        Ok((links, mut netlink)) => interfaces(settings, &links, &mut netlink, findings),
        Err(error) => findings.add(
            Problem,
            "netlink",
            format!("cannot list interfaces: {error}"),
            "allow AF_NETLINK sockets: RestrictAddressFamilies= in a systemd unit",
        ),
    }
}

fn interfaces(settings: &Settings, links: &[Link], netlink: &mut Netlink, findings: &mut Findings) {
    let named = &settings.interfaces;
    for name in named.iter().filter(|name| !links.iter().any(|link| link.name == **name)) {
        let known: Vec<_> = links.iter().map(|link| &*link.name).collect();
        let fix = format!("name one of {}", known.join(", "));
        findings.add(Problem, "interface_missing", format!("there is no interface {name}"), fix);
    }
    let wanted = |link: &&Link| match named[..] {
        [] => link.kind != LinkKind::Loopback,
        _ => named.contains(&link.name),
    };
    let (mut usable, mut tested) = (0, Vec::new());
    for link in links.iter().filter(wanted) {
        let card = card(link, links);
        let fault = fault(link, links, netlink);
        if let Some((check, fault, fix)) =
            fault.or_else(|| missing_card(card.as_ref(), settings.device))
        {
            let level = if named.is_empty() { Note } else { Problem };
            findings.add(level, check, format!("{} {fault}", link.name), fix);
            continue;
        }
        usable += 1;
        describe_usable(link, card.as_ref(), settings, findings);
        if let Some(port) = card.filter(|port| !tested.contains(port)) {
            super::card::self_test(&port, findings);
            tested.push(port);
        }
    }
    if named.is_empty() && usable == 0 {
        let fix = "bring an Ethernet interface up and give it an address";
        findings.add(Problem, "no_interface", "no interface can be accelerated", fix);
    }
}

fn describe_usable(link: &Link, card: Option<&Port>, settings: &Settings, findings: &mut Findings) {
    let name = &link.name;
    let device = match settings.device {
        DeviceChoice::Auto if card.is_none() => DeviceChoice::Packet,
        chosen => chosen,
    };
    let why_name_it = match (card, device) {
        (None, _) => Some("has no RDMA card".into()),
        (_, DeviceChoice::Packet | DeviceChoice::Xdp | DeviceChoice::Model) => {
            Some(format!("would get the {device} device"))
        }
        _ => (link.kind == LinkKind::Infiniband).then(|| "is IPoIB".into()),
    };
    match (why_name_it.filter(|_| settings.interfaces.is_empty()), card) {
        (Some(why), _) => findings.add(
            Note,
            "interface_unnamed",
            format!("{name} {why}, so Shunt uses it only if it is named"),
            format!("shunt run --interface {name} -- PROGRAM"),
        ),
        (None, Some(Port { device, number, .. })) => {
            findings.ok("interface", format!("{name} is on the RDMA card {device}, port {number}"))
        }
        (None, None) => findings.ok("interface", format!("{name} can use the {device} device")),
    }
}

/// Reports a missing card for `mlx5` and `verbs`, which do not fall back to `packet`.
fn missing_card(card: Option<&Port>, device: DeviceChoice) -> Option<Fault> {
    (card.is_none() && matches!(device, DeviceChoice::Mlx5 | DeviceChoice::Verbs)).then(|| {
        let fault = format!("has no RDMA card, which SHUNT_DEVICE={device} needs");
        ("interface_card", fault, "unset SHUNT_DEVICE, or name the card's interface".into())
    })
}

fn fault(link: &Link, links: &[Link], netlink: &mut Netlink) -> Option<Fault> {
    let name = &link.name;
    let has_address = netlink.addresses(link.index).is_ok_and(|addresses| !addresses.is_empty());
    let master = links.iter().find(|other| Some(other.index) == link.master);
    Some(if matches!(link.kind, LinkKind::Loopback | LinkKind::Tunnel | LinkKind::Other) {
        let fault = "does not carry plain Ethernet or InfiniBand frames to another host";
        ("interface_kind", fault.into(), "name the NIC that the traffic uses".into())
    } else if !link.up {
        ("interface_down", "is down".into(), format!("ip link set {name} up"))
    } else if !link.running {
        ("interface_carrier", "has no carrier".into(), "check the cable and the far end".into())
    } else if let Some(Link { name: master, .. }) = master {
        ("interface_member", format!("belongs to {master}"), format!("name {master} instead"))
    } else if !has_address {
        (
            "interface_address",
            "has no address".into(),
            format!("ip address add ADDRESS/LENGTH dev {name}"),
        )
    } else {
        return None;
    })
}

/// The RDMA port under an interface, also through a VLAN and a bond.
fn card(link: &Link, links: &[Link]) -> Option<Port> {
    let beneath = |other: &&Link| match link.kind {
        LinkKind::Vlan { parent, .. } => parent == Some(other.index),
        LinkKind::Bond { .. } => other.master == Some(link.index),
        _ => false,
    };
    let own = Sysfs::default().port_of(&link.name, link.index);
    own.or_else(|| links.iter().filter(beneath).find_map(|lower| card(lower, links)))
}
