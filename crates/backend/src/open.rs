//! Choosing and opening an interface's device.

use shunt_model::{Card, InterfacePort};
use shunt_netdev::{Launcher, PacketDevice, XdpDevice};
use shunt_netlink::{Link, LinkKind};
use shunt_settings::{DeviceChoice, Profile, Settings};
use shunt_verbs::Sysfs;

use crate::attachment::{Attachments, all_links};
use crate::error::Cause;
use crate::{Backend, OpenError, depth, model};

/// A device, and why it is `packet` if another was wanted.
type Chosen = (Backend, Option<String>);

impl Backend {
    /// Whether [`open`](Self::open) is worth trying. It loads nothing and opens no device.
    ///
    /// An interface that the user named is always worth it, if only to learn what is wrong.
    pub fn eligible(link: &Link, settings: &Settings) -> bool {
        check(link, settings).is_ok()
            && (is_named(link, settings)
                || link.kind != LinkKind::Infiniband && Self::has_card(link))
    }

    /// As [`eligible`](Self::eligible), for a thread that may be in a `chroot`. One that cannot see
    /// sysfs cannot rule a card out.
    pub fn may_be_eligible(link: &Link, settings: &Settings) -> bool {
        let is_blind = || rustix::fs::access(c"/sys/class", rustix::fs::Access::EXISTS).is_err();
        Self::eligible(link, settings) || check(link, settings).is_ok() && is_blind()
    }

    /// Whether an RDMA card is behind `link`, and can carry its frames.
    pub fn has_card(link: &Link) -> bool {
        Attachments::of(link).is_ok()
    }

    /// Opens the device that `settings` ask for. `auto` takes `mlx5`, else `verbs`, else `packet`,
    /// but `packet` only on an interface that the user named. `xdp` falls back to `packet` too.
    pub fn open(link: &Link, settings: &Settings) -> Result<Self, OpenError> {
        Self::open_and_explain(link, settings, 0, None).map(|(device, _)| device)
    }

    /// As [`open`](Self::open), and if it falls back to `packet`, says why. A card's queue is
    /// made deep enough for UDP sockets whose buffers take `backlog` bytes, if that can be done.
    /// With a `launcher`, `packet` may lease its ring.
    pub fn open_and_explain(
        link: &Link,
        settings: &Settings,
        backlog: usize,
        launcher: Option<Launcher<'_>>,
    ) -> Result<Chosen, OpenError> {
        choose(link, settings, backlog, launcher)
            .map_err(|cause| OpenError { interface: link.name.clone(), cause })
    }

    /// Opens `packet` with a ring of the process's own, to replace one that was leased.
    pub fn open_own_ring(link: &Link, settings: &Settings) -> Option<Self> {
        let opened = PacketDevice::open(&netdev_config(link, settings))
            .inspect_err(|error| tracing::warn!("{}: keeping a leased ring: {error}", link.name));
        Some(Self::new(DeviceChoice::Packet, opened.ok()?))
    }

    /// Runs the mlx5 path on a software card of the caller's making.
    pub fn on_model(card: Card, settings: &Settings) -> Result<Self, OpenError> {
        model::open(card, settings)
            .map_err(|cause| OpenError { interface: "model".to_owned(), cause })
    }

    /// Opens `mlx5` or `verbs` for `link` as if the host's interfaces were `links`.
    pub fn on_card(link: &Link, links: &[Link], settings: &Settings) -> Result<Self, OpenError> {
        Attachments::among(link, links, &Default::default())
            .and_then(|attachments| attachments.open(settings))
            .map_err(|cause| OpenError { interface: link.name.clone(), cause })
    }
}

fn is_named(link: &Link, settings: &Settings) -> bool {
    settings.interfaces.contains(&link.name)
}

/// What can be ruled out without looking at the host.
fn check(link: &Link, settings: &Settings) -> Result<(), Cause> {
    if matches!(link.kind, LinkKind::Loopback | LinkKind::Tunnel | LinkKind::Other) {
        return Err(Cause::WrongKind);
    }
    let finds_cards = settings.interfaces.is_empty()
        && matches!(settings.device, DeviceChoice::Auto | DeviceChoice::Mlx5 | DeviceChoice::Verbs);
    if finds_cards || is_named(link, settings) { Ok(()) } else { Err(Cause::NotNamed) }
}

fn choose(
    link: &Link,
    settings: &Settings,
    backlog: usize,
    launcher: Option<Launcher<'_>>,
) -> Result<Chosen, Cause> {
    check(link, settings)?;
    let netdev = netdev_config(link, settings);
    let packet = || {
        let device = match launcher.filter(|_| backlog == 0 && may_lease(settings)) {
            Some(launcher) => PacketDevice::open_or_lease(&netdev, launcher),
            None => PacketDevice::open(&netdev),
        };
        device.map(|it| Backend::new(DeviceChoice::Packet, it))
    };
    let wanted = match settings.device {
        DeviceChoice::Auto | DeviceChoice::Mlx5 | DeviceChoice::Verbs => {
            depth::open_card(link, settings, backlog)
        }
        DeviceChoice::Packet => Ok(packet()?),
        DeviceChoice::Xdp => open_xdp(link, &netdev),
        DeviceChoice::Model => {
            let port = InterfacePort::open(&netdev, settings.model_cable.as_deref())?;
            model::open(Card::new(Default::default(), port)?, settings)
        }
    };
    let is_named_ethernet = is_named(link, settings) && link.kind != LinkKind::Infiniband;
    let takes_any = settings.device == DeviceChoice::Auto && is_named_ethernet;
    match wanted {
        Err(Cause::Card(shunt_qp_mgr::OpenError::NoCard)) if takes_any => Ok((packet()?, None)),
        Err(cause) if takes_any || settings.device == DeviceChoice::Xdp => {
            tracing::warn!("{}: trying the packet device, because: {cause}", link.name);
            Ok((packet()?, Some(cause.to_string())))
        }
        wanted => Ok((wanted?, None)),
    }
}

/// A bond and netvsc pass an XDP program down to their members, and let a socket bind. But the
/// kernel then drops each frame, because it arrived on another interface than the socket's.
fn open_xdp(link: &Link, config: &shunt_netdev::Config) -> Result<Backend, Cause> {
    let has_members = all_links()?.iter().any(|other| other.master == Some(link.index));
    // Both can get a member later.
    if has_members
        || matches!(link.kind, LinkKind::Bond { .. })
        || Sysfs::default().is_netvsc(&link.name)
    {
        return Err(Cause::XdpOverMembers);
    }
    Ok(Backend::new(DeviceChoice::Xdp, XdpDevice::open(config)?))
}

/// A leased ring is small, so settings that ask for more than the default rule it out.
fn may_lease(settings: &Settings) -> bool {
    settings.profile != Profile::Latency
        && settings.receive_queue <= Settings::default().receive_queue
}

fn netdev_config(link: &Link, settings: &Settings) -> shunt_netdev::Config {
    const MOST_RECEIVE_MEMORY: usize = 1 << 30;
    let defaults = shunt_netdev::Config::new(link.index, link.mtu as usize);
    let receive_slots = settings.receive_queue as usize;
    let receive_memory = match settings.memory {
        Some(all) => (all / 4 * 3).min(MOST_RECEIVE_MEMORY),
        // Whoever asks for a deeper queue wants the memory that it takes.
        None if receive_slots > defaults.receive_slots => MOST_RECEIVE_MEMORY,
        None => defaults.receive_memory,
    };
    shunt_netdev::Config {
        receive_slots,
        receive_memory,
        send_slots: settings.send_queue as usize,
        ..defaults
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_limit_on_memory_cuts_a_deep_receive_queue() {
        let (name, kind) = ("wire0".into(), LinkKind::Ethernet);
        let link = Link {
            index: 2,
            name,
            mac: [2; 6],
            mtu: 1500,
            up: true,
            running: true,
            kind,
            master: None,
        };
        let memory_for = |receive_queue, memory| {
            netdev_config(&link, &Settings { receive_queue, memory, ..Settings::default() })
                .receive_memory
        };

        assert_eq!(memory_for(2048, None), 8 << 20);
        assert!(memory_for(32_768, None) >= 32_768 * 16_384);
        assert_eq!(memory_for(32_768, Some(16 << 20)), 12 << 20);
    }
}
