//! Choosing and opening an interface's device.

use shunt_model::{Card, InterfacePort};
use shunt_netdev::{PacketDevice, XdpDevice};
use shunt_netlink::{Link, LinkKind};
use shunt_settings::{DeviceChoice, Settings};

use crate::attachment::Attachments;
use crate::error::Cause;
use crate::{Backend, DeviceKind, OpenError, depth, model};

impl Backend {
    /// Whether [`open`](Self::open) is worth trying. It loads nothing and opens no device.
    ///
    /// An interface that the user named is always worth it, if only to learn what is wrong.
    pub fn eligible(link: &Link, settings: &Settings) -> bool {
        check(link, settings).is_ok()
            && (is_named(link, settings)
                || link.kind != LinkKind::Infiniband && Self::has_card(link))
    }

    /// Whether an RDMA card is behind `link`, and can carry its frames.
    pub fn has_card(link: &Link) -> bool {
        Attachments::of(link).is_ok()
    }

    /// Opens the device that `settings` ask for. `auto` takes `mlx5`, else `verbs`, else `packet`,
    /// but `packet` only on an interface that the user named. `xdp` falls back to `packet` too.
    pub fn open(link: &Link, settings: &Settings) -> Result<Self, OpenError> {
        Self::open_and_explain(link, settings, 0).map(|(device, _)| device)
    }

    /// As [`open`](Self::open), and if it falls back to `packet`, says why. A card's queue is
    /// made deep enough for UDP sockets whose buffers take `backlog` bytes, if that can be done.
    pub fn open_and_explain(
        link: &Link,
        settings: &Settings,
        backlog: usize,
    ) -> Result<(Self, Option<String>), OpenError> {
        let mut fallback = None;
        choose(link, settings, backlog, &mut fallback)
            .map(|device| (device, fallback))
            .map_err(|cause| OpenError { interface: link.name.clone(), cause })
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
    fallback: &mut Option<String>,
) -> Result<Backend, Cause> {
    check(link, settings)?;
    let card = || depth::open_card(link, settings, backlog);
    let netdev = netdev_config(link, settings);
    let packet = || Ok(Backend::new(DeviceKind::Packet, PacketDevice::open(&netdev)?));
    let mut fall_back = |cause: Cause| {
        tracing::warn!("{}: trying the packet device, because: {cause}", link.name);
        *fallback = Some(cause.to_string());
        packet()
    };
    match settings.device {
        DeviceChoice::Auto if is_named(link, settings) && link.kind != LinkKind::Infiniband => {
            card().or_else(|cause| {
                if matches!(cause, Cause::Card(shunt_qp_mgr::OpenError::NoCard)) {
                    packet()
                } else {
                    fall_back(cause)
                }
            })
        }
        DeviceChoice::Auto | DeviceChoice::Mlx5 | DeviceChoice::Verbs => card(),
        DeviceChoice::Packet => packet(),
        DeviceChoice::Xdp => XdpDevice::open(&netdev)
            .map(|device| Backend::new(DeviceKind::Xdp, device))
            .or_else(|cause| fall_back(cause.into())),
        DeviceChoice::Model => {
            let port = InterfacePort::open(&netdev, settings.model_cable.as_deref())?;
            model::open(Card::new(Default::default(), port)?, settings)
        }
    }
}

fn netdev_config(link: &Link, settings: &Settings) -> shunt_netdev::Config {
    const MOST_RECEIVE_MEMORY: usize = 1 << 30;
    let defaults = shunt_netdev::Config::new(link.index, link.mtu as usize);
    let receive_memory = settings.memory.map(|all| (all / 4 * 3).min(MOST_RECEIVE_MEMORY));
    shunt_netdev::Config {
        receive_slots: settings.receive_queue as usize,
        receive_memory: receive_memory.unwrap_or(defaults.receive_memory),
        send_slots: settings.send_queue as usize,
        ..defaults
    }
}
